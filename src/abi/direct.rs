//! Transfers that the target is not told of.

use std::ffi::{c_int, c_void};

use super::arguments::{Direction, Out, address_of, minus_one_if_unregistered, place};
use super::boundary::{Call, with_runtime};
use super::types::*;
use crate::runtime::Runtime;
use crate::transport::Local;

/// # Safety
/// `rbuf` must be null or readable, and `request` null or writable.
unsafe fn post(
    call: Call,
    proc: c_int,
    local: Local,
    rbuf: photonBuffer,
    request: *mut photon_rid,
) -> c_int {
    call.run_with_codes(minus_one_if_unregistered, || {
        with_runtime(|Runtime { engine, .. }| {
            // SAFETY: the caller's condition.
            let out = unsafe { Out::required(request, "the request's pointer") }?;
            out.set(0);
            // SAFETY: the caller's condition.
            let remote = unsafe { place(rbuf, "the remote descriptor") }?;
            out.set(engine.post_direct(engine.rank_of(proc)?, local, remote)?.0);
            Ok(())
        })
    })
}

/// Puts a registered buffer at the address and key in `rbuf`. `flags` is ignored.
///
/// The request completes when the data has landed. It returns -1 for an unregistered buffer.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn photon_post_os_put_direct(
    proc: c_int,
    ptr: *mut c_void,
    size: u64,
    rbuf: photonBuffer,
    flags: c_int,
    request: *mut photon_rid,
) -> c_int {
    let _ = flags;
    // SAFETY: the caller keeps the buffer until the request completes, and its pointers are sound.
    unsafe {
        let local = Direction::Put.local(address_of(ptr), size);
        post(Call("photon_post_os_put_direct"), proc, local, rbuf, request)
    }
}

/// Gets from the address and key in `rbuf` into a registered buffer. `flags` is ignored.
///
/// The request completes when the data has arrived. It returns -1 for an unregistered buffer.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn photon_post_os_get_direct(
    proc: c_int,
    ptr: *mut c_void,
    size: u64,
    rbuf: photonBuffer,
    flags: c_int,
    request: *mut photon_rid,
) -> c_int {
    let _ = flags;
    // SAFETY: the caller keeps the buffer until the request completes, and its pointers are sound.
    unsafe {
        let local = Direction::Get.local(address_of(ptr), size);
        post(Call("photon_post_os_get_direct"), proc, local, rbuf, request)
    }
}
