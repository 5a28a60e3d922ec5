//! Put and get with completion, and the probe for their ids.

use std::ffi::c_int;
use std::ptr;

use super::arguments::{check_request_flags, place, read_id};
use super::boundary::{Call, with_job};
use super::probe::Probe;
use super::process::JOB;
use super::types::*;
use crate::error::Error;
use crate::job::{Ids, Job};
use crate::memory::{Extent, Key, Remote};
use crate::sys::bytes::{Destination, Source};

/// The ids of a put or a get.
///
/// # Safety
/// An id with a size must point to that many bytes.
#[inline(always)]
pub(super) unsafe fn read_ids<'a>(
    job: &Job,
    local: photon_cid,
    remote: photon_cid,
    flags: c_int,
) -> Result<Ids<'a>, Error> {
    check_request_flags(flags)?;
    let limit = job.limits().id_len;
    // SAFETY: the caller's condition.
    unsafe {
        Ok(Ids {
            local: read_id(local, flags & PHOTON_REQ_PWC_NO_LCE == 0, limit)?,
            remote: read_id(remote, flags & PHOTON_REQ_PWC_NO_RCE == 0, limit)?,
        })
    }
}

/// The two ends of a put or a get of `size` bytes.
///
/// # Safety
/// The descriptors must be null or readable.
#[inline(always)]
unsafe fn read_ends(
    size: u64,
    lbuf: photonBuffer,
    rbuf: photonBuffer,
) -> Result<(Remote, Remote), Error> {
    if size == 0 {
        return Ok((Remote::NOWHERE, Remote::NOWHERE));
    }
    // SAFETY: the caller's condition.
    let (here, there) =
        unsafe { (place(lbuf, "the local descriptor")?, place(rbuf, "the remote descriptor")?) };
    if here.address == 0 {
        return Err(Error::Null("the local address"));
    }
    Extent::new(here.address, size).map(|_| (here, there))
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
    // SAFETY: the caller's arguments are as documented.
    PUT.stop_panics(move || unsafe {
        match flags {
            PHOTON_REQ_NIL if local.size | remote.size == 0 => {
                put_plainly(proc, size, lbuf, rbuf, local.value, remote.value)
            }
            _ => put_any(proc, size, lbuf, rbuf, local, remote, flags),
        }
    })
}

const PUT: Call = Call("photon_put_with_completion");

/// The commonest arguments get a copy of the code in which they are constants.
#[inline(never)]
unsafe fn put_plainly(
    proc: c_int,
    size: u64,
    lbuf: photonBuffer,
    rbuf: photonBuffer,
    local: u64,
    remote: u64,
) -> c_int {
    let by_value = |value| photon_cid { value, size: 0 };
    // SAFETY: the entry point's conditions.
    unsafe { put(proc, size, lbuf, rbuf, by_value(local), by_value(remote), PHOTON_REQ_NIL) }
}

#[inline(never)]
unsafe fn put_any(
    proc: c_int,
    size: u64,
    lbuf: photonBuffer,
    rbuf: photonBuffer,
    local: photon_cid,
    remote: photon_cid,
    flags: c_int,
) -> c_int {
    // SAFETY: the entry point's conditions.
    unsafe { put(proc, size, lbuf, rbuf, local, remote, flags) }
}

#[inline(always)]
unsafe fn put(
    proc: c_int,
    size: u64,
    lbuf: photonBuffer,
    rbuf: photonBuffer,
    local: photon_cid,
    remote: photon_cid,
    flags: c_int,
) -> c_int {
    // SAFETY: the entry point's conditions. The caller keeps the local range until the operation is
    // reported.
    let posted = with_job(
        #[inline(always)]
        move |job| unsafe {
            let (peer, ids) = (job.rank_of(proc)?, read_ids(job, local, remote, flags)?);
            let (here, there) = read_ends(size, lbuf, rbuf)?;
            let data = (Source::new(here.address as usize, size as usize), here.key != Key::NONE);
            job.put_with_completion(peer, data, there, ids)
        },
    );
    PUT.code_of(posted, |_| None)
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
    // SAFETY: the caller's arguments are as documented, and it keeps the local range until the
    // operation is reported.
    Call("photon_get_with_completion").in_job(|job| unsafe {
        let (peer, ids) = (job.rank_of(proc)?, read_ids(job, local, remote, flags)?);
        let (here, there) = read_ends(size, lbuf, rbuf)?;
        let into = (Destination::new(here.address as usize, size as usize), here.key != Key::NONE);
        job.get_with_completion(peer, into, there, ids)
    })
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
    // The commonest arguments get a copy of the code in which they are constants.
    let is_plain = remaining.is_null() && cb.is_none() && proc == PHOTON_ANY_SOURCE;
    // SAFETY: the caller's pointers are null or writable, and its callback is a function.
    unsafe {
        match flags {
            PHOTON_PROBE_EVQ if is_plain => probe_plainly::<PHOTON_PROBE_EVQ>(flag, request, src),
            PHOTON_PROBE_LEDGER if is_plain => {
                probe_plainly::<PHOTON_PROBE_LEDGER>(flag, request, src)
            }
            _ => probe_any(proc, flag, remaining, request, src, cb, flags),
        }
    }
}

#[inline(never)]
unsafe extern "C" fn probe_plainly<const FLAGS: c_int>(
    flag: *mut c_int,
    id: *mut photon_cid,
    src: *mut c_int,
) -> c_int {
    // SAFETY: the entry point's conditions.
    probe(
        #[inline(always)]
        move || unsafe {
            Probe::begin(PHOTON_ANY_SOURCE, flag, ptr::null_mut(), id, src, None, FLAGS)
        },
    )
}

#[inline(never)]
unsafe extern "C" fn probe_any(
    proc: c_int,
    flag: *mut c_int,
    remaining: *mut c_int,
    id: *mut photon_cid,
    src: *mut c_int,
    cb: Option<unsafe extern "C" fn(id: photon_cid)>,
    flags: c_int,
) -> c_int {
    // SAFETY: the entry point's conditions.
    probe(
        #[inline(always)]
        move || unsafe { Probe::begin(proc, flag, remaining, id, src, cb, flags) },
    )
}

#[inline(always)]
fn probe(begin: impl FnOnce() -> Result<Probe, Error>) -> c_int {
    Call("photon_probe_completion").run(
        #[inline(always)]
        || {
            let probe = begin()?;
            let Some(job) = JOB.enter() else { return Ok(()) };
            let peer = probe.peer(&job)?;
            if probe.has_callback() {
                let event = job.probe(peer, probe.queues);
                probe.note_outcome(&job, peer, event.is_some());
                // The callback may do anything, even finalize.
                drop(job);
                return event.map_or(Ok(()), |event| probe.report(event));
            }
            job.probe_and(
                peer,
                probe.queues,
                #[inline(always)]
                |event| {
                    probe.note_outcome(&job, peer, event.is_some());
                    let Some(event) = event else { return Ok(()) };
                    probe.report(event)
                },
            )
        },
    )
}
