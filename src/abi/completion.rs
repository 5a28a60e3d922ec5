//! Put and get with completion, and the probe for their ids.

use std::ffi::c_int;
use std::{panic, ptr};

use super::arguments::{Direction, Post, check_request_flags, place, read_id};
use super::boundary::Call;
use super::probe::Probe;
use super::process::RUNTIME;
use super::quick;
use super::types::*;
use crate::error::Error;
use crate::memory::{Extent, Key, Remote};
use crate::protocol::Ids;
use crate::runtime::{Awaited, Runtime};
use crate::sys::sync::rarely;

/// # Safety
/// As for the two entry points that call it.
#[inline(never)]
unsafe fn post(call: Call, direction: Direction, arguments: &Post) -> c_int {
    let Post { proc, size, lbuf, rbuf, local, remote, flags } = *arguments;
    call.in_job(|runtime @ Runtime { engine, .. }| {
        let (peer, limit) = (engine.rank_of(proc)?, engine.limits().id_len);
        check_request_flags(flags)?;
        // SAFETY: the caller's ids point to their bytes, its descriptors are null or readable, and
        // it keeps the local range until the operation is reported.
        unsafe {
            let ids = Ids {
                local: read_id(local, flags & PHOTON_REQ_PWC_NO_LCE == 0, limit)?,
                remote: read_id(remote, flags & PHOTON_REQ_PWC_NO_RCE == 0, limit)?,
            };
            let (here, there) = match size {
                0 => (Remote::NOWHERE, Remote::NOWHERE),
                _ => (place(lbuf, "the local descriptor")?, place(rbuf, "the remote descriptor")?),
            };
            if size > 0 && here.address == 0 {
                return Err(Error::Null("the local address"));
            }
            Extent::new(here.address, size)?;
            let local = (direction.local(here.address as usize, size), here.key != Key::NONE);
            runtime.post_paced(ids.local.is_some(), || {
                engine.transfer_with_completion(peer, local, there, ids)
            })
        }
    })
}

/// Puts `size` bytes from `lbuf` to `rbuf` on rank `proc`, and reports an id at each end.
///
/// `local` is reported here once the source may be reused, and `remote` there once the data is in
/// place, unless `PHOTON_REQ_PWC_NO_LCE` or `PHOTON_REQ_PWC_NO_RCE` suppresses them. The sizes in
/// the descriptors are ignored, and they may be NULL if `size` is 0. A local key of (0, 0) is
/// looked up. What cannot go now is queued. Only a post with no local id ever waits: at
/// `cap.max_rd` live requests, for the transport to drain.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn photon_put_with_completion(
    proc: c_int,
    size: u64,
    lbuf: photonBuffer,
    rbuf: photonBuffer,
    local: photon_cid,
    remote: photon_cid,
    flags: c_int,
) -> c_int {
    let arguments = Post { proc, size, lbuf, rbuf, local, remote, flags };
    // SAFETY: the caller's arguments are as documented.
    if let Ok(Some(())) = panic::catch_unwind(|| unsafe { quick::put::<true>(&arguments) }) {
        return PHOTON_OK;
    }
    // SAFETY: as above.
    rarely(unsafe { longer_put(&arguments) })
}

#[inline(never)]
unsafe fn longer_put(arguments: &Post) -> c_int {
    // SAFETY: the entry point's conditions.
    if let Ok(Some(())) = panic::catch_unwind(|| unsafe { quick::put::<false>(arguments) }) {
        return PHOTON_OK;
    }
    // SAFETY: as above.
    unsafe { post(Call("photon_put_with_completion"), Direction::Put, arguments) }
}

/// Gets `size` bytes from `rbuf` on rank `proc` into `lbuf`, and reports an id at each end.
///
/// `local` is reported here once the data has arrived, and `remote` there once it has been read.
/// The rest is as for `photon_put_with_completion`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn photon_get_with_completion(
    proc: c_int,
    size: u64,
    lbuf: photonBuffer,
    rbuf: photonBuffer,
    local: photon_cid,
    remote: photon_cid,
    flags: c_int,
) -> c_int {
    let arguments = Post { proc, size, lbuf, rbuf, local, remote, flags };
    // SAFETY: the caller's arguments are as documented.
    unsafe { post(Call("photon_get_with_completion"), Direction::Get, &arguments) }
}

/// Reports at most one completion id, without waiting.
///
/// `PHOTON_PROBE_EVQ` selects local ids, which come first, and `PHOTON_PROBE_LEDGER` remote ones,
/// from `proc` or from `PHOTON_ANY_SOURCE`. `*flag` says whether there was one. `*src` is the
/// sender of a remote id, and otherwise `proc`. `*remaining`, if not NULL, counts the live requests
/// to `proc`. `cb`, if not NULL, is called with the id, and may call Photon; a remote id always
/// reaches it by pointer.
///
/// An operation that failed gives `PHOTON_ERROR` with flag 0, its local id, and its peer in `*src`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn photon_probe_completion(
    proc: c_int,
    flag: *mut c_int,
    remaining: *mut c_int,
    request: *mut photon_cid,
    src: *mut c_int,
    cb: Option<unsafe extern "C" fn(id: photon_cid)>,
    flags: c_int,
) -> c_int {
    let plain = proc == PHOTON_ANY_SOURCE && remaining.is_null() && cb.is_none();
    // SAFETY: the caller's pointers are null or writable, and its callback is a function.
    unsafe {
        match flags {
            PHOTON_PROBE_EVQ if plain => quick_probe::<PHOTON_PROBE_EVQ>(flag, request, src),
            PHOTON_PROBE_LEDGER if plain => quick_probe::<PHOTON_PROBE_LEDGER>(flag, request, src),
            _ => any_probe(proc, flag, remaining, request, src, cb, flags),
        }
    }
}

/// The commonest probe. Anything but a hit is left to [`plain_probe`].
#[inline(always)]
unsafe fn quick_probe<const FLAGS: c_int>(
    flag: *mut c_int,
    id: *mut photon_cid,
    src: *mut c_int,
) -> c_int {
    // SAFETY: the entry point's conditions.
    let quickly = || unsafe { quick::take(FLAGS == PHOTON_PROBE_EVQ, flag, id, src) };
    if let Ok(Some(())) = panic::catch_unwind(quickly) {
        return PHOTON_OK;
    }
    // SAFETY: as above.
    unsafe { plain_probe::<FLAGS>(flag, id, src) }
}

/// [`probe`], compiled for the arguments that programs poll with.
#[inline(never)]
unsafe extern "C" fn plain_probe<const FLAGS: c_int>(
    flag: *mut c_int,
    id: *mut photon_cid,
    src: *mut c_int,
) -> c_int {
    // SAFETY: the entry point's conditions.
    probe(|| unsafe {
        Probe::begin(PHOTON_ANY_SOURCE, flag, ptr::null_mut(), id, src, None, FLAGS)
    })
}

/// [`probe`], compiled for all others.
#[inline(never)]
unsafe extern "C" fn any_probe(
    proc: c_int,
    flag: *mut c_int,
    remaining: *mut c_int,
    id: *mut photon_cid,
    src: *mut c_int,
    cb: Option<unsafe extern "C" fn(id: photon_cid)>,
    flags: c_int,
) -> c_int {
    // SAFETY: the entry point's conditions.
    probe(|| unsafe { Probe::begin(proc, flag, remaining, id, src, cb, flags) })
}

#[inline(always)]
fn probe(begin: impl FnOnce() -> Result<Probe, Error>) -> c_int {
    Call("photon_probe_completion").run(|| {
        let probe = begin()?;
        let Some(runtime) = RUNTIME.enter() else { return Ok(()) };
        let peer = probe.peer(&runtime)?;
        runtime.attend();
        let event = runtime.engine.probe(peer, probe.queues);
        probe.count_remaining(&runtime, peer);
        let Some(event) = event else {
            runtime.found_nothing(|| Awaited::Event(peer, probe.queues));
            return Ok(());
        };
        // The callback may do anything, even finalize.
        drop(runtime);
        probe.report(event)
    })
}
