//! Collectives among all ranks that are built on an allgather. The C interface uses them too.

use std::mem::ManuallyDrop;

use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes};

use super::job::output;
use crate::error::Error;
use crate::job::{Job, Pattern};
use crate::memory::{Key, Remote};

/// Every rank's items, one after another in rank order.
pub fn allgather<T: FromBytes + IntoBytes + Immutable>(
    job: &Job,
    ours: &[T],
) -> Result<Vec<T>, Error> {
    let (mut all, len) = (Vec::new(), ours.len().saturating_mul(job.size() as usize));
    all.try_reserve_exact(len).map_err(|_| Error::OutOfMemory)?;
    all.resize_with(len, T::new_zeroed);
    // A panic leaks it, since the collective might then go on writing.
    let mut all = ManuallyDrop::new(all);
    // SAFETY: a collective that blocks writes nothing after it has returned, even with an error.
    let buffers = (ours.as_bytes().into(), unsafe { output(all.as_mut_slice().as_mut_bytes()) });
    let joined = job.join_world(Pattern::Allgather, Some(buffers));
    let all = ManuallyDrop::into_inner(all);
    joined.map(|()| all)
}

/// What a rank tells the others of its allocation. It is all zeroes if there is none.
#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Allocation {
    address: u64,
    size: u64,
    key: [u64; 2],
}

/// Allocates `size` zeroed bytes of the pool on every rank or on none, and gives each rank's place
/// and size. A rank that has an error in place of its size still joins, so that the others hear.
pub fn allocate_all(
    job: &Job,
    size: Result<u64, Error>,
) -> Result<impl Iterator<Item = (Remote, u64)> + use<>, Error> {
    let ours = size.and_then(|size| Ok((job.pool.allocate_separate(size)?, size)));
    let told = match ours {
        Ok((Remote { address, key }, size)) => {
            Allocation { address, size, key: [key.id, key.token] }
        }
        Err(_) => Allocation::new_zeroed(),
    };
    let all = allgather(job, &[told]);
    let (place, _) = ours?;
    let all = all.and_then(|all| match all.iter().position(|it| it.address == 0) {
        Some(rank) => Err(Error::AllocationFailed { rank: rank as u32 }),
        None => Ok(all),
    });
    let all = all.inspect_err(|_| _ = job.pool.free(place, || ()))?;
    Ok(all.into_iter().map(|Allocation { address, size, key: [id, token] }| {
        (Remote { address, key: Key { id, token } }, size)
    }))
}
