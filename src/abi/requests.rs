//! Testing and waiting for requests, and looking at offers.

use std::ffi::c_int;

use super::arguments::{Out, rank_or_any, set_member};
use super::boundary::{Call, with_job};
use super::types::*;
use crate::error::Error;
use crate::job::{Awaited, Job};
use crate::job::{Class, Ledger, RequestId, RequestStatus};
use crate::{Rank, log};

fn describe(status: &Out<photon_status_t>, peer: Rank, tag: c_int, size: u64) {
    set_member!(status, src_addr.global.proc_id, peer.into());
    set_member!(status, tag, tag);
    set_member!(status, size, size);
}

/// Sets `*flag` to 1 and fills `*status` if a request is complete, and `*flag` to 0 if not.
///
/// `*kind`, if not NULL, is 1 for a posted buffer and 0 for any other request. A complete request
/// is released, except a handle that still owes its FIN; a released one gives flag 0. After
/// `photon_init`, every error is -1, and a request that failed is released.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn photon_test(
    request: photon_rid,
    flag: *mut c_int,
    kind: *mut c_int,
    status: photonStatus,
) -> c_int {
    // SAFETY: the caller's pointers are null or writable.
    let (flag, kind, status) = unsafe {
        (Out::required(flag, "the flag"), Out::optional(kind), Out::required(status, "the status"))
    };
    let test = |job: &Job| {
        let (flag, id) = (flag?, RequestId(request));
        let set_kind =
            |class| kind.iter().for_each(|kind| kind.set((class == Class::Posted).into()));
        flag.set(0);
        set_kind(Class::Transfer);
        job.poll();
        // With nowhere to report a completion, the request is kept for a better call.
        match job.test(id, status.is_ok())? {
            RequestStatus::Complete { class, tag, size } => {
                set_kind(class);
                let status = status?;
                describe(&status, id.other_end(), tag, size);
                set_member!(status, count, 1);
                set_member!(status, error, 0);
                job.found_something();
                flag.set(1);
            }
            RequestStatus::Pending(class) => {
                set_kind(class);
                job.found_nothing(|| Awaited::Request(id, Some(class)));
            }
            RequestStatus::Unknown => job.found_nothing(|| Awaited::Request(id, None)),
        }
        Ok(())
    };
    Call("photon_test").run_with_codes(|_| Some(-1), || with_job(test))
}

/// Waits for a request to end, and releases it. A released one gives `PHOTON_OK` at once.
///
/// A handle that this releases can still be given to `photon_send_FIN`.
#[unsafe(no_mangle)]
pub extern "C" fn photon_wait(request: photon_rid) -> c_int {
    Call("photon_wait").in_job(|job| job.wait_request(RequestId(request)))
}

/// Withdraws and releases a request of which nothing has left this rank. `flags` is ignored.
///
/// That may be a send, a direct transfer, a posted buffer or a collective that was never joined.
/// If it has begun or ended, this gives `PHOTON_ERROR` and changes nothing.
#[unsafe(no_mangle)]
pub extern "C" fn photon_cancel(request: photon_rid, flags: c_int) -> c_int {
    let _ = flags;
    Call("photon_cancel").in_job(|job| job.cancel(RequestId(request)))
}

/// # Safety
/// The pointers must be null or writable.
unsafe fn wait_any(call: Call, class: Class, proc: *mut c_int, request: *mut photon_rid) -> c_int {
    call.in_job(|job| {
        // SAFETY: the caller's condition.
        let (proc, request) = unsafe {
            (
                Out::required(proc, "the rank's pointer")?,
                Out::required(request, "the request's pointer")?,
            )
        };
        if class == Class::Posted && job.remaining(None) == 0 {
            log!(Warn, "{}: no buffer is posted, so only another thread can end this wait", call.0);
        }
        let (id, outcome) = job.wait_any(class)?;
        proc.set(id.peer().cast_signed());
        request.set(id.0);
        outcome
    })
}

/// Waits for any transfer or send request to end, releases it, and stores its peer and its id.
///
/// They are stored for one that failed too, which gives `PHOTON_ERROR`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn photon_wait_any(ret_proc: *mut c_int, ret_req: *mut photon_rid) -> c_int {
    // SAFETY: the caller's pointers are null or writable.
    unsafe { wait_any(Call("photon_wait_any"), Class::Transfer, ret_proc, ret_req) }
}

/// Like `photon_wait_any`, for the FIN of any posted buffer.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn photon_wait_any_ledger(
    ret_proc: *mut c_int,
    ret_req: *mut photon_rid,
) -> c_int {
    // SAFETY: the caller's pointers are null or writable.
    unsafe { wait_any(Call("photon_wait_any_ledger"), Class::Posted, ret_proc, ret_req) }
}

/// Describes the oldest offer from `proc` in a ledger, and leaves it there.
///
/// With `PHOTON_ANY_SOURCE`, the lowest rank comes first. If there is none, it sets `*flag` to 0
/// and returns `PHOTON_ERROR`, and prints nothing.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn photon_probe_ledger(
    proc: c_int,
    flag: *mut c_int,
    ledger: c_int,
    status: photonStatus,
) -> c_int {
    // SAFETY: the caller's pointers are null or writable.
    let (flag, status) =
        unsafe { (Out::required(flag, "the flag"), Out::required(status, "the status")) };
    Call("photon_probe_ledger").in_job(|job| {
        let flag = flag?;
        flag.set(0);
        let ledger = match ledger {
            PHOTON_SEND_LEDGER => Ledger::Send,
            PHOTON_RECV_LEDGER => Ledger::Receive,
            value => return Err(Error::Invalid { what: "the ledger", value }),
        };
        let peer = rank_or_any(job, proc)?;
        job.poll();
        let Some((peer, offer)) = job.peek_offer(peer, ledger) else {
            job.found_nothing(|| Awaited::AnyOffer(peer));
            return Err(Error::EmptyLedger);
        };
        let status = status?;
        describe(&status, peer, offer.tag, offer.size);
        set_member!(status, request, RequestId::new(job.rank(), offer.serial).0);
        flag.set(1);
        Ok(())
    })
}
