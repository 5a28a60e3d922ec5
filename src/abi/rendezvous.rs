//! Offering buffers, taking offers, moving their data, and FIN.

use std::ffi::{c_int, c_void};

use super::arguments::{
    Direction, Out, address_of, check_request_flags, minus_one_if_unregistered,
};
use super::boundary::{Call, with_job};
use super::types::*;
use crate::error::Error;
use crate::job::Job;
use crate::job::{Ledger, RequestId, Wanted};
use crate::log;
use crate::sys::bytes::Source;

/// Stores the id of a new request, or 0 if there is none. Like the original, it only warns of
/// having nowhere to store it.
///
/// # Safety
/// `request` must be null or writable.
unsafe fn post(
    call: Call,
    request: *mut photon_rid,
    body: impl FnOnce(&Job) -> Result<RequestId, Error>,
) -> c_int {
    call.in_job(|job| {
        let posted = body(job);
        // SAFETY: the caller's condition.
        match (unsafe { Out::optional(request) }, posted) {
            (Some(out), _) => out.set(posted.map_or(0, |id| id.0)),
            (None, Ok(id)) => {
                log!(Warn, "{}: cannot return request {:#x} through NULL", call.0, id.0)
            }
            (None, Err(_)) => {}
        }
        posted.map(drop)
    })
}

/// Offers rank `proc` a registered buffer to put into. The request completes with its FIN.
///
/// With `PHOTON_ANY_SOURCE`, it first waits for a send request with `tag`, and offers the buffer
/// to the rank that sent it.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn photon_post_recv_buffer_rdma(
    proc: c_int,
    ptr: *mut c_void,
    size: u64,
    tag: c_int,
    request: *mut photon_rid,
) -> c_int {
    // SAFETY: the buffer is used only if it is registered; `request` is null or writable.
    unsafe {
        let buffer = Source::new(address_of(ptr), size as usize);
        post(Call("photon_post_recv_buffer_rdma"), request, |job| {
            let peer = if proc == PHOTON_ANY_SOURCE {
                job.key_of(buffer)?;
                job.wait_send_request(tag)?
            } else {
                job.rank_of(proc)?
            };
            job.post_buffer(peer, Ledger::Receive, buffer, tag)
        })
    }
}

/// Offers rank `proc` a registered buffer to get from. The request completes with its FIN.
///
/// Up to `cap.small_msg_size` bytes are sent eagerly, with the offer.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn photon_post_send_buffer_rdma(
    proc: c_int,
    ptr: *mut c_void,
    size: u64,
    tag: c_int,
    request: *mut photon_rid,
) -> c_int {
    // SAFETY: the buffer is used only if it is registered; `request` is null or writable.
    unsafe {
        let buffer = Source::new(address_of(ptr), size as usize);
        post(Call("photon_post_send_buffer_rdma"), request, |job| {
            job.post_buffer(job.rank_of(proc)?, Ledger::Send, buffer, tag)
        })
    }
}

/// Tells rank `proc` that `size` bytes are waiting for a buffer. It completes once that is sent.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn photon_post_send_request_rdma(
    proc: c_int,
    size: u64,
    tag: c_int,
    request: *mut photon_rid,
) -> c_int {
    // SAFETY: the caller's pointer is null or writable.
    unsafe {
        post(Call("photon_post_send_request_rdma"), request, |job| {
            job.post_send_request(job.rank_of(proc)?, size, tag)
        })
    }
}

/// # Safety
/// `request` must be null or writable.
unsafe fn wait_offer(call: Call, proc: c_int, wanted: Wanted, request: *mut photon_rid) -> c_int {
    call.in_job(|job| {
        // SAFETY: the caller's condition.
        let out = unsafe { Out::required(request, "the request's pointer") }?;
        out.set(0);
        out.set(job.wait_offer(job.rank_of(proc)?, wanted)?.0);
        Ok(())
    })
}

/// Waits for the oldest receive buffer from `proc` with `tag`, and stores a handle to it.
///
/// Any negative tag matches all. `size` is ignored.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn photon_wait_recv_buffer_rdma(
    proc: c_int,
    size: u64,
    tag: c_int,
    request: *mut photon_rid,
) -> c_int {
    let _ = size;
    let wanted = Wanted { ledger: Ledger::Receive, tag, size: None };
    // SAFETY: the caller's pointer is null or writable.
    unsafe { wait_offer(Call("photon_wait_recv_buffer_rdma"), proc, wanted, request) }
}

/// Waits for the oldest send buffer from `proc` with `tag` and `size`, and stores a handle to it.
///
/// Any negative tag matches all, and so does `PHOTON_ANY_SIZE`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn photon_wait_send_buffer_rdma(
    proc: c_int,
    size: u64,
    tag: c_int,
    request: *mut photon_rid,
) -> c_int {
    let size = Some(size).filter(|&size| size != PHOTON_ANY_SIZE as u64);
    let wanted = Wanted { ledger: Ledger::Send, tag, size };
    // SAFETY: the caller's pointer is null or writable.
    unsafe { wait_offer(Call("photon_wait_send_buffer_rdma"), proc, wanted, request) }
}

/// Waits for a send request with `tag` from any rank, and takes it. Any negative tag matches all.
#[unsafe(no_mangle)]
pub extern "C" fn photon_wait_send_request_rdma(tag: c_int) -> c_int {
    Call("photon_wait_send_request_rdma").in_job(|job| job.wait_send_request(tag).map(drop))
}

/// Puts a registered buffer into the one behind a handle, `remote_offset` bytes in.
///
/// The handle completes when the data has landed. `tag` is only kept for its status.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn photon_post_os_put(
    request: photon_rid,
    proc: c_int,
    ptr: *mut c_void,
    size: u64,
    tag: c_int,
    remote_offset: u64,
) -> c_int {
    // SAFETY: the caller keeps the buffer until the handle completes.
    let local = unsafe { Direction::Put.local(address_of(ptr), size) };
    Call("photon_post_os_put").in_job(|job| {
        job.post_transfer(RequestId(request), job.rank_of(proc)?, local, tag, remote_offset)
    })
}

/// Gets from the buffer behind a handle, `remote_offset` bytes in, into a registered one.
///
/// The handle completes when the data has arrived. It returns -1 for an unregistered buffer, and
/// -2 for a range that does not fit the offer.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn photon_post_os_get(
    request: photon_rid,
    proc: c_int,
    ptr: *mut c_void,
    size: u64,
    tag: c_int,
    remote_offset: u64,
) -> c_int {
    // SAFETY: the caller keeps the buffer until the handle completes.
    let local = unsafe { Direction::Get.local(address_of(ptr), size) };
    let codes = |error: &Error| match error {
        Error::Overrun { .. } => Some(-2),
        other => minus_one_if_unregistered(other),
    };
    Call("photon_post_os_get").run_with_codes(codes, || {
        with_job(|job| {
            job.post_transfer(RequestId(request), job.rank_of(proc)?, local, tag, remote_offset)
        })
    })
}

/// Completes the peer's request behind a handle, once the handle's transfers have ended.
///
/// With `PHOTON_REQ_COMPLETED` the handle is released at once. Otherwise it is released when its
/// transfer has been seen complete.
#[unsafe(no_mangle)]
pub extern "C" fn photon_send_FIN(request: photon_rid, proc: c_int, flags: c_int) -> c_int {
    Call("photon_send_FIN").in_job(|job| {
        check_request_flags(flags)?;
        job.send_fin(RequestId(request), job.rank_of(proc)?, flags & PHOTON_REQ_COMPLETED != 0)
    })
}
