//! Calls that the original lacks.

use std::ffi::{c_char, c_int};
use std::os::fd::AsRawFd;

use super::arguments::{Out, rank_or_any, read_timeout};
use super::boundary::{self, Call};
use super::probe::Probe;
use super::process::JOB;
use super::types::*;
use crate::error::Error;

/// This thread's last failure, in words, or an empty string if it has had none.
///
/// The library owns the text, which stays as it is until this thread's next call to Photon.
#[unsafe(no_mangle)]
pub extern "C" fn photon_last_error() -> *const c_char {
    boundary::last_error()
}

/// Points `*name` at the name of the transport to rank `proc`: "self", "shm", "verbs",
/// "fabric" or "tcp".
///
/// It connects to that rank if need be.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn photon_peer_transport(proc: c_int, name: *mut *const c_char) -> c_int {
    Call("photon_peer_transport").in_job(|job| {
        // SAFETY: the caller's pointer is null or writable.
        let name = unsafe { Out::required(name, "the name's pointer") }?;
        name.set(job.wait_transport(job.rank_of(proc)?)?.as_ptr());
        Ok(())
    })
}

/// Points `*reason` at a phrase that says why rank `proc` is reached by that transport.
///
/// It connects to that rank if need be.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn photon_peer_transport_reason(
    proc: c_int,
    reason: *mut *const c_char,
) -> c_int {
    Call("photon_peer_transport_reason").in_job(|job| {
        // SAFETY: the caller's pointer is null or writable.
        let reason = unsafe { Out::required(reason, "the reason's pointer") }?;
        let peer = job.rank_of(proc)?;
        job.wait_transport(peer).map(|_| reason.set(job.transport_reason(peer).as_ptr()))
    })
}

/// Returns `PHOTON_OK` until rank `proc` is known to be gone, and `PHOTON_ERROR` from then on. A
/// connection that has failed gives `PHOTON_ERROR` too, until another has been made.
///
/// It never waits, but it starts connecting to that rank, so that a later call will know.
#[unsafe(no_mangle)]
pub extern "C" fn photon_peer_status(proc: c_int) -> c_int {
    Call("photon_peer_status").in_job(|job| job.check_status(job.rank_of(proc)?))
}

/// Fills `*out` with what has passed between this rank and rank `proc`, and what is waiting.
///
/// It neither connects nor makes progress, and works for a rank that is gone. The target of a direct
/// transfer does not see it, so only the rank that posts one counts its bytes.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn photon_peer_counters(proc: c_int, out: *mut photon_counters_t) -> c_int {
    Call("photon_peer_counters").in_job(|job| {
        // SAFETY: the caller's pointer is null or writable.
        let out = unsafe { Out::required(out, "the counters' pointer") }?;
        out.set(job.counters(job.rank_of(proc)?).into());
        Ok(())
    })
}

/// Returns when all earlier puts and atomics to rank `proc` have landed, or those to every rank if
/// `proc` is `PHOTON_ANY_SOURCE`. It needs no call by the targets.
///
/// It gives `PHOTON_ERROR` if an earlier put, get or atomic with completion has failed, unless a
/// probe or another flush has reported that already.
#[unsafe(no_mangle)]
pub extern "C" fn photon_flush(proc: c_int) -> c_int {
    Call("photon_flush").in_job(|job| job.flush(rank_or_any(job, proc)?))
}

/// `photon_flush` that does not wait. `photon_test` or `photon_wait` gives its outcome.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn photon_post_flush(proc: c_int, request: *mut photon_rid) -> c_int {
    Call("photon_post_flush").in_job(|job| {
        // SAFETY: the caller's pointer is null or writable.
        let out = unsafe { Out::required(request, "the request's pointer") }?;
        out.set(0);
        out.set(job.post_flush(rank_or_any(job, proc)?)?.0);
        Ok(())
    })
}

/// `photon_probe_completion` that sleeps until there is an id, for at most `timeout_ms`.
///
/// -1 waits for ever. A time-out gives `PHOTON_OK` with flag 0. It gives `PHOTON_ERROR` if
/// `proc` is gone, or if it would wait for ever for any rank and all the others are gone.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn photon_wait_completion(
    proc: c_int,
    flag: *mut c_int,
    remaining: *mut c_int,
    id: *mut photon_cid,
    src: *mut c_int,
    cb: Option<unsafe extern "C" fn(id: photon_cid)>,
    flags: c_int,
    timeout_ms: c_int,
) -> c_int {
    Call("photon_wait_completion").run(|| {
        // SAFETY: the caller's pointers are null or writable, and its callback is a function.
        let probe = unsafe { Probe::begin(proc, flag, remaining, id, src, cb, flags) };
        let job = JOB.enter().ok_or(Error::NotInitialized)?;
        let timeout = read_timeout(timeout_ms)?;
        let probe = probe?;
        let peer = probe.peer(&job)?;
        let event = job.wait_event(peer, probe.queues, timeout);
        probe.count_remaining(&job, peer);
        // The callback may do anything, even finalize.
        drop(job);
        event?.map_or(Ok(()), |event| probe.report(event))
    })
}

/// Stores in `*fd` a descriptor for `poll`, `epoll` or an event loop. It is readable while
/// `photon_probe_completion` has an id or a failure to give, of any rank and of either queue, and
/// from then until a probe finds nothing. So probe until that happens, and then sleep on it.
///
/// Once `photon_probe`, `photon_probe_ledger` or `photon_test` has found nothing, the descriptor is
/// also readable while there is a message, an offer or an ended request, respectively.
///
/// Each call gives the same one, which `photon_finalize` closes. Do not read from it or close it.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn photon_completion_fd(fd: *mut c_int) -> c_int {
    Call("photon_completion_fd").in_job(|job| {
        // SAFETY: the caller's pointer is null or writable.
        let out = unsafe { Out::required(fd, "the descriptor's pointer") }?;
        job.completion_fd().map(|fd| out.set(fd.as_raw_fd()))
    })
}
