//! What concerns the job as a whole: this rank's place in it, and the short forms of collectives.

use std::ffi::c_int;

use super::arguments::Out;
use super::boundary::Call;
use super::process::JOB;
use super::types::*;
use crate::api::world;
use crate::job::Pattern;

/// Returns this rank, from 0, or -1 if the library is not initialized.
#[unsafe(no_mangle)]
pub extern "C" fn photon_job_rank() -> c_int {
    JOB.enter().map_or(-1, |job| job.rank().cast_signed())
}

/// Returns the number of ranks, or -1 if the library is not initialized.
#[unsafe(no_mangle)]
pub extern "C" fn photon_job_size() -> c_int {
    JOB.enter().map_or(-1, |job| job.size().cast_signed())
}

/// Returns when every rank has called it, and all that they had posted before has landed.
///
/// It is a collective among all ranks, and each rank must join those in the same order.
#[unsafe(no_mangle)]
pub extern "C" fn photon_barrier() -> c_int {
    Call("photon_barrier").in_job(|job| job.join_world(Pattern::Barrier, None))
}

/// Has every rank allocate `size` zeroed bytes of its pool, and fills `all[r]` with rank r's.
///
/// `all` has room for `photon_job_size()` descriptors. It is a collective among all ranks, whose
/// sizes may differ. If one rank cannot allocate, all fail, and leave `all` as it was. Each rank
/// gives its own back with `photon_pool_free`, or leaves that to `photon_finalize`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn photon_pool_alloc_all(size: u64, all: *mut photon_buffer_t) -> c_int {
    Call("photon_pool_alloc_all").in_job(|job| {
        // SAFETY: the caller's array is null or writable.
        let first = unsafe { Out::required(all, "the array of descriptors") };
        for (rank, (at, size)) in world::allocate_all(job, first.map(|_| size))?.enumerate() {
            // SAFETY: the array is not null, and has an entry for each rank.
            unsafe { all.add(rank).write_unaligned(photon_buffer_t::new(at, size)) };
        }
        Ok(())
    })
}
