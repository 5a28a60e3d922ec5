//! Transfers that the target is not told of.

use std::ffi::{c_int, c_void};
use std::ops::Range;
use std::sync::Arc;

use super::arguments::{Direction, Out, address_of, minus_one_if_unregistered, place, read_array};
use super::boundary::{Call, with_job};
use super::types::*;
use crate::error::Error;
use crate::memory::Remote;
use crate::rma::{MOST_PIECES, Piece, PieceMap, Pieces};
use crate::transport::Local;

/// So many pieces in a row, of up to this length, are quicker as one scattered transfer.
const SHORTEST_RUN: usize = 16;
const LONGEST_IN_RUN: usize = 1 << 10;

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
        with_job(|job| {
            // SAFETY: the caller's condition.
            let out = unsafe { Out::required(request, "the request's pointer") }?;
            out.set(0);
            // SAFETY: the caller's condition.
            let remote = unsafe { place(rbuf, "the remote descriptor") }?;
            out.set(job.post_direct(job.rank_of(proc)?, local, remote)?.0);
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

/// A scattered transfer for each run of short `pieces` under one key, and the range that it replaces.
/// The last piece is in none, so that the last word of a put still lands last.
///
/// # Safety
/// A run may be posted only if its pieces are valid. It does not touch the gaps between them.
unsafe fn join_runs(
    pieces: &[(Local, Remote)],
    direction: Direction,
) -> Vec<(Range<usize>, Arc<Pieces>)> {
    let join = |run: &[(Local, Remote)]| {
        let map = PieceMap::listed(run.iter().map(|(local, remote)| Piece {
            local: local.bytes().address() as u64,
            remote: remote.address,
            size: local.bytes().len() as u64,
        }))?;
        let (ours, theirs) = (map.local_extent(0)?, map.remote_extent(0)?);
        // SAFETY: the caller's condition.
        let local = unsafe { direction.local(ours.start as usize, ours.size()) };
        Ok::<_, Error>(Pieces::new(map, local, Remote { address: theirs.start, ..run[0].1 }))
    };
    let is_short =
        |(local, _): &(Local, Remote)| (1..=LONGEST_IN_RUN).contains(&local.bytes().len());
    let runs = pieces[..pieces.len().saturating_sub(1)]
        .chunk_by(|it, next| is_short(it) && is_short(next) && it.1.key == next.1.key);
    let (mut joined, mut start) = (Vec::new(), 0);
    for run in runs.flat_map(|run| run.chunks(MOST_PIECES)) {
        // Pieces that cannot be joined go one by one, and so meet their own errors.
        if run.len() >= SHORTEST_RUN && joined.try_reserve(1).is_ok() {
            joined.extend(join(run).map(|it| (start..start + run.len(), it)));
        }
        start += run.len();
    }
    joined
}

/// # Safety
/// The arrays must be null or have `count` entries, each descriptor must be null or readable, and
/// `request` null or writable.
unsafe fn post_vectored(
    call: Call,
    (proc, direction): (c_int, Direction),
    (buffers, sizes, places, count): (*mut *mut c_void, *mut u64, *mut photonBuffer, c_int),
    request: *mut photon_rid,
) -> c_int {
    call.run_with_codes(minus_one_if_unregistered, || {
        // SAFETY: the caller's condition; it keeps the buffers until the request completes.
        with_job(|job| unsafe {
            let out = Out::required(request, "the request's pointer")?;
            out.set(0);
            let locals = read_array(buffers, count, "the array of buffers")?.zip(read_array(
                sizes,
                count,
                "the array of sizes",
            )?);
            let places = read_array(places, count, "the array of descriptors")?;
            let mut pieces = Vec::new();
            pieces.try_reserve_exact(places.len()).map_err(|_| Error::OutOfMemory)?;
            for ((buffer, size), remote) in locals.zip(places) {
                pieces.push((
                    direction.local(address_of(buffer), size),
                    place(remote, "a remote descriptor")?,
                ));
            }
            let runs = join_runs(&pieces, direction);
            out.set(job.post_vectored(job.rank_of(proc)?, &pieces, &runs)?.0);
            Ok(())
        })
    })
}

/// `photon_post_os_put_direct` for `nbuf` pieces, in order, under one request.
///
/// If any local piece is not registered, it returns -1 and nothing moves.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn photon_post_os_putv_direct(
    proc: c_int,
    ptr: *mut *mut c_void,
    size: *mut u64,
    rbuf: *mut photonBuffer,
    nbuf: c_int,
    flags: c_int,
    request: *mut photon_rid,
) -> c_int {
    let _ = flags;
    // SAFETY: the caller's arguments are as documented.
    unsafe {
        post_vectored(
            Call("photon_post_os_putv_direct"),
            (proc, Direction::Put),
            (ptr, size, rbuf, nbuf),
            request,
        )
    }
}

/// `photon_post_os_get_direct` for `nbuf` pieces, in order, under one request.
///
/// If any local piece is not registered, it returns -1 and nothing moves.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn photon_post_os_getv_direct(
    proc: c_int,
    ptr: *mut *mut c_void,
    size: *mut u64,
    rbuf: *mut photonBuffer,
    nbuf: c_int,
    flags: c_int,
    request: *mut photon_rid,
) -> c_int {
    let _ = flags;
    // SAFETY: the caller's arguments are as documented.
    unsafe {
        post_vectored(
            Call("photon_post_os_getv_direct"),
            (proc, Direction::Get),
            (ptr, size, rbuf, nbuf),
            request,
        )
    }
}
