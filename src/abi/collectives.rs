//! Collectives, in the forms of Photon 1.1 and in those that the late forms' header calls.

use std::ffi::{c_int, c_void};
use std::ptr;

use super::arguments::{Out, address_of, check_request_flags, read_array, read_id};
use super::boundary::Call;
use super::share::{Arguments, Data, kind_of};
use super::types::*;
use crate::error::Error;
use crate::job::Job;
use crate::job::{Communicator, Intent, MOST_COMMUNICATORS, RequestId};

const _: () =
    assert!(PHOTON_COLL_COMM_FIRST as usize + MOST_COMMUNICATORS <= PHOTON_COLL_COMM_END as usize);

/// # Safety
/// `ranks` must be null or point to `count` values of type `int`.
unsafe fn communicator(job: &Job, ranks: *mut c_void, count: c_int) -> Result<Communicator, Error> {
    // The original's usual build never reads the list.
    if ranks.is_null() && count == 0 {
        return Ok(Communicator(0));
    }
    if usize::try_from(count).is_ok_and(|count| count > job.size() as usize) {
        return Err(Error::Invalid { what: "the number of ranks", value: count });
    }
    // SAFETY: the caller's condition.
    let ranks = unsafe { read_array(ranks.cast::<c_int>(), count, "the list of ranks") }?;
    let mut members = Vec::new();
    members.try_reserve_exact(ranks.len()).map_err(|_| Error::OutOfMemory)?;
    for rank in ranks {
        members.push(job.rank_of(rank)?);
    }
    job.communicator(members)
}

/// # Safety
/// An id with a size must point to that many bytes, and `request` must be null or writable.
#[inline]
unsafe fn init(
    job: &Job,
    on: Communicator,
    (kind, id): (photon_coll, photon_cid),
    request: *mut photon_rid,
    flags: c_int,
) -> Result<(), Error> {
    // SAFETY: the caller's condition.
    let out = unsafe { Out::required(request, "the request's pointer") }?;
    out.set(0);
    check_request_flags(flags)?;
    // SAFETY: the caller's condition.
    let id = unsafe { read_id(id, flags & PHOTON_REQ_PWC_NO_LCE == 0, job.limits().id_len) }?;
    out.set(job.intend_collective(Intent::new(on, kind_of(kind)?, id))?.0);
    Ok(())
}

/// Stores in `*c` the communicator of the `num_active` ranks in the `int` array `active`.
///
/// It involves no other rank, and the same list always gives the same handle. `total` is ignored.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn photon_collective_comm_create(
    active: *mut c_void,
    num_active: c_int,
    total: c_int,
    c: *mut photon_coll_comm,
) -> c_int {
    let _ = total;
    Call("photon_collective_comm_create").in_job(|job| {
        // SAFETY: the caller's list is readable, and its pointer null or writable.
        let (out, made) = unsafe {
            (
                Out::required(c, "the communicator's pointer")?,
                communicator(job, active, num_active)?,
            )
        };
        out.set(ptr::without_provenance_mut(PHOTON_COLL_COMM_FIRST as usize + made.0));
        Ok(())
    })
}

/// Makes a request for a collective among all ranks. `photon_collective_join` starts it.
///
/// `local` is reported by `photon_probe_completion` when it ends, unless `PHOTON_REQ_PWC_NO_LCE`
/// suppresses it.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn photon_collective_init(
    kind: photon_coll,
    local: photon_cid,
    request: *mut photon_rid,
    flags: c_int,
) -> c_int {
    // SAFETY: the caller's arguments are as documented.
    Call("photon_collective_init")
        .in_job(|job| unsafe { init(job, Communicator(0), (kind, local), request, flags) })
}

/// `photon_collective_init` among the ranks of a list, as `photon_collective_comm_create` takes it.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn photon_collective_init_new_comm(
    active: *mut c_void,
    num_active: c_int,
    total: c_int,
    kind: photon_coll,
    local: photon_cid,
    request: *mut photon_rid,
    flags: c_int,
) -> c_int {
    let _ = total;
    // SAFETY: the caller's arguments are as documented.
    Call("photon_collective_init_new_comm").in_job(|job| unsafe {
        init(job, communicator(job, active, num_active)?, (kind, local), request, flags)
    })
}

/// `photon_collective_init` among the ranks of `comm`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn photon_collective_init_on(
    comm: photon_coll_comm,
    kind: photon_coll,
    local: photon_cid,
    request: *mut photon_rid,
    flags: c_int,
) -> c_int {
    let on = Communicator(comm.addr().wrapping_sub(PHOTON_COLL_COMM_FIRST as usize));
    // SAFETY: the caller's arguments are as documented.
    Call("photon_collective_init_on")
        .in_job(|job| unsafe { init(job, on, (kind, local), request, flags) })
}

/// # Safety
/// The buffers must be as long as the collective needs, and the output must last until it ends.
#[inline]
unsafe fn join(call: Call, request: photon_rid, arguments: Arguments<'_>) -> c_int {
    call.in_job(|job| {
        // SAFETY: the caller's condition.
        let share = |kind, place| unsafe { arguments.share(kind, place) };
        job.join_collective(RequestId(request), share)
    })
}

/// Joins a collective, with `count` elements from each rank, and releases its request.
///
/// It is complete on return, unless its kind starts with I. The buffers need no registration, and
/// may be the same. `in` is copied during the call. `op` points to a `photon_coll_op`. The root is
/// the communicator's first rank. Each rank must join a communicator's collectives in one order.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn photon_collective_join(
    request: photon_rid,
    r#in: *mut c_void,
    out: *mut c_void,
    count: c_int,
    datatype: photon_datatype,
    op: *mut c_void,
) -> c_int {
    let data = |buffer| Data { address: address_of(buffer), count, datatype };
    // SAFETY: where it is needed, the caller's pointer is null or readable.
    let operator =
        || (!op.is_null()).then(|| unsafe { op.cast::<photon_coll_op>().read_unaligned() });
    let arguments =
        Arguments { input: data(r#in), output: data(out), root: 0, operator: &operator };
    // SAFETY: the caller's buffers are as documented.
    unsafe { join(Call("photon_collective_join"), request, arguments) }
}

/// `photon_collective_join` with the arguments of MPI's collectives.
///
/// `root` is a position in the communicator. A broadcast uses `in` on every rank. If `in` is
/// `(void *)-1`, this rank's data is where its result goes. What does not apply is ignored.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn photon_collective_join_typed(
    request: photon_rid,
    r#in: *mut c_void,
    out: *mut c_void,
    send_count: c_int,
    receive_count: c_int,
    send_type: photon_datatype,
    receive_type: photon_datatype,
    root: c_int,
    op: photon_coll_op,
) -> c_int {
    let input = Data { address: address_of(r#in), count: send_count, datatype: send_type };
    let output = Data { address: address_of(out), count: receive_count, datatype: receive_type };
    let arguments = Arguments { input, output, root, operator: &|| Some(op) };
    // SAFETY: the caller's buffers are as documented.
    unsafe { join(Call("photon_collective_join_typed"), request, arguments) }
}
