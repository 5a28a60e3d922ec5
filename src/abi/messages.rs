//! Two-sided messages, and the addresses that they go to.

use std::ffi::{c_int, c_void};

use super::arguments::{Out, address_of, lend, lend_mut, set_member};
use super::boundary::Call;
use super::types::*;
use crate::Rank;
use crate::error::Error;
use crate::job::RequestId;
use crate::job::{Awaited, Job};

/// # Safety
/// `addr` must be null or readable.
unsafe fn read_address(addr: photonAddr) -> Option<photon_addr_global_t> {
    // SAFETY: the caller's condition, and any bytes are valid there.
    (!addr.is_null()).then(|| unsafe { addr.read_unaligned().global })
}

fn rank_at(
    job: &Job,
    photon_addr_global_t { prefix, proc_id }: photon_addr_global_t,
) -> Result<Rank, Error> {
    let is_rank = prefix == 0 && proc_id < job.size() as u64;
    if is_rank { Ok(proc_id as Rank) } else { Err(Error::NotARank { prefix, proc_id }) }
}

/// Sends `size` bytes, which need no registration, to a rank. `flags` is ignored.
///
/// `addr->global.prefix` must be 0, and `addr->global.proc_id` is the rank. Messages from one rank
/// arrive in order. The request completes once the buffer may be reused, with no call by the
/// receiver.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn photon_send(
    addr: photonAddr,
    ptr: *mut c_void,
    size: u64,
    flags: c_int,
    request: *mut photon_rid,
) -> c_int {
    let _ = flags;
    // SAFETY: the caller's pointers are null or sound, and it keeps the buffer until the end.
    Call("photon_send").in_job(|job| unsafe {
        let out = Out::required(request, "the request's pointer")?;
        out.set(0);
        let peer = rank_at(job, read_address(addr).ok_or(Error::Null("the address"))?)?;
        out.set(job.send_message(peer, lend(address_of(ptr), size, "the buffer")?)?.0);
        Ok(())
    })
}

/// Describes the oldest message from a rank, and leaves it for `photon_recv`.
///
/// A NULL or all-zero `addr` means any rank, and those take turns. `*flag` says whether there is a
/// message. `*status` then has its source, its size and its request.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn photon_probe(
    addr: photonAddr,
    flag: *mut c_int,
    status: photonStatus,
) -> c_int {
    // SAFETY: the caller's pointers are null or sound.
    let (addr, flag, status) = unsafe {
        (read_address(addr), Out::required(flag, "the flag"), Out::required(status, "the status"))
    };
    Call("photon_probe").in_job(|job| {
        let flag = flag?;
        flag.set(0);
        let status = status?;
        let sender = addr
            .filter(|&addr| addr != Default::default())
            .map(|addr| rank_at(job, addr))
            .transpose()?;
        job.poll();
        let Some(message) = job.peek_message(sender) else {
            job.found_nothing(|| Awaited::Message(sender));
            return Ok(());
        };
        set_member!(
            status,
            src_addr.global,
            photon_addr_global_t { prefix: 0, proc_id: message.sender.into() }
        );
        set_member!(status, request, message.request.0);
        set_member!(status, size, message.size);
        set_member!(status, tag, 0);
        set_member!(status, count, 1);
        set_member!(status, error, 0);
        flag.set(1);
        Ok(())
    })
}

/// Copies the message that `photon_probe` showed into a buffer of `size` bytes. `flags` is ignored.
///
/// It is complete on return. If the buffer is too small, the message stays.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn photon_recv(
    request: photon_rid,
    ptr: *mut c_void,
    size: u64,
    flags: c_int,
) -> c_int {
    let _ = flags;
    Call("photon_recv").in_job(|job| {
        // SAFETY: the caller's buffer is writable.
        let buffer = unsafe { lend_mut(address_of(ptr), size, "the buffer") }?;
        job.receive(RequestId(request), buffer)
    })
}

/// Returns `PHOTON_OK` and changes nothing: there are no multicast groups to join.
#[unsafe(no_mangle)]
pub extern "C" fn photon_register_addr(addr: photonAddr, af: c_int) -> c_int {
    let _ = (addr, af);
    Call("photon_register_addr").in_job(|_| Ok(()))
}

/// Returns `PHOTON_OK` and changes nothing: there are no multicast groups to leave.
#[unsafe(no_mangle)]
pub extern "C" fn photon_unregister_addr(addr: photonAddr, af: c_int) -> c_int {
    let _ = (addr, af);
    Call("photon_unregister_addr").in_job(|_| Ok(()))
}
