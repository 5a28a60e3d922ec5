//! Scattered and strided puts and gets.

use std::ffi::c_int;

use super::arguments::{Direction, place, read_array};
use super::boundary::Call;
use super::completion::read_ids;
use super::types::*;
use crate::error::{BadPieces, Error};
use crate::memory::Remote;
use crate::rma::{MOST_PIECES, Piece, PieceMap, Stride};

/// A checked copy of a caller's list.
///
/// # Safety
/// `pieces` must be null or have `count` entries.
pub(super) unsafe fn read_pieces(
    pieces: *const photon_piece_t,
    count: u64,
) -> Result<PieceMap, Error> {
    if count > MOST_PIECES as u64 {
        return Err(BadPieces::TooMany.into());
    }
    // SAFETY: the caller's condition.
    let pieces = unsafe { read_array(pieces.cast_mut(), count as c_int, "the array of pieces") }?;
    PieceMap::listed(pieces.map(|photon_piece_t { local, remote, size }| Piece {
        local,
        remote,
        size,
    }))
}

/// # Safety
/// `strides` must be null or have an entry for each of the `dimensions`.
unsafe fn read_strides(
    block: u64,
    strides: *const photon_stride_t,
    dimensions: c_int,
) -> Result<PieceMap, Error> {
    // SAFETY: the caller's condition.
    let strides = unsafe { read_array(strides.cast_mut(), dimensions, "the array of strides") }?;
    let convert = |photon_stride_t { count, local, remote }| Stride { count, local, remote };
    PieceMap::strided(block, strides.map(convert))
}

/// # Safety
/// The descriptors must be null or readable, an id with a size must point to that many bytes, and the
/// local pieces must stay valid until the operation is reported.
unsafe fn post(
    call: Call,
    (proc, direction): (c_int, Direction),
    (lbuf, rbuf): (photonBuffer, photonBuffer),
    read_map: impl FnOnce() -> Result<PieceMap, Error>,
    (local, remote, flags): (photon_cid, photon_cid, c_int),
) -> c_int {
    // SAFETY: the caller's condition. The job accepts only a local extent that is registered.
    call.in_job(|job| unsafe {
        let (peer, ids, map) =
            (job.rank_of(proc)?, read_ids(job, local, remote, flags)?, read_map()?);
        let (here, there) = match map.is_empty() {
            true => (Remote::NOWHERE, Remote::NOWHERE),
            false => (place(lbuf, "the local descriptor")?, place(rbuf, "the remote descriptor")?),
        };
        let (ours, theirs) = (map.local_extent(here.address)?, map.remote_extent(there.address)?);
        let ours = (direction.local(ours.start as usize, ours.size()), Some(here.key));
        job.post_pieces(peer, map, ours, Remote { address: theirs.start, ..there }, ids)
    })
}

/// Puts up to 1,048,576 pieces from `lbuf` to `rbuf` on rank `proc`, as one operation.
///
/// The ids and `flags` are as for `photon_put_with_completion`. Only an id, or a flush, shows that
/// all the pieces have landed. The array is free again on return.
///
/// The pieces must lie in the registrations of the two keys, whatever the descriptors' sizes are. A
/// local key of (0, 0) is looked up. If either end refuses a piece, none moves. Where destinations
/// overlap, the later piece wins. Empty pieces are ignored, and if no others are left the
/// descriptors may be NULL.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn photon_put_pieces(
    proc: c_int,
    lbuf: photonBuffer,
    rbuf: photonBuffer,
    pieces: *const photon_piece_t,
    count: u64,
    local: photon_cid,
    remote: photon_cid,
    flags: c_int,
) -> c_int {
    // SAFETY: the caller's arguments are as documented.
    unsafe {
        let (call, map) = (Call("photon_put_pieces"), || read_pieces(pieces, count));
        post(call, (proc, Direction::Put), (lbuf, rbuf), map, (local, remote, flags))
    }
}

/// Gets pieces from `rbuf` on rank `proc` into `lbuf`, as one operation.
///
/// The ids are as for `photon_get_with_completion`, and the rest as for `photon_put_pieces`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn photon_get_pieces(
    proc: c_int,
    lbuf: photonBuffer,
    rbuf: photonBuffer,
    pieces: *const photon_piece_t,
    count: u64,
    local: photon_cid,
    remote: photon_cid,
    flags: c_int,
) -> c_int {
    // SAFETY: the caller's arguments are as documented.
    unsafe {
        let (call, map) = (Call("photon_get_pieces"), || read_pieces(pieces, count));
        post(call, (proc, Direction::Get), (lbuf, rbuf), map, (local, remote, flags))
    }
}

/// `photon_put_pieces` for blocks of `block` bytes that lie at regular distances.
///
/// The first block is at the addresses of the two descriptors. `strides` has an entry for each of
/// up to 32 `dimensions`, the innermost first. A stride may be negative or 0. The counts may multiply
/// to 67,108,864, and with no dimensions there is one block.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn photon_put_strided(
    proc: c_int,
    lbuf: photonBuffer,
    rbuf: photonBuffer,
    block: u64,
    strides: *const photon_stride_t,
    dimensions: c_int,
    local: photon_cid,
    remote: photon_cid,
    flags: c_int,
) -> c_int {
    // SAFETY: the caller's arguments are as documented.
    unsafe {
        let (call, map) = (Call("photon_put_strided"), || read_strides(block, strides, dimensions));
        post(call, (proc, Direction::Put), (lbuf, rbuf), map, (local, remote, flags))
    }
}

/// `photon_get_pieces` for blocks that are described as for `photon_put_strided`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn photon_get_strided(
    proc: c_int,
    lbuf: photonBuffer,
    rbuf: photonBuffer,
    block: u64,
    strides: *const photon_stride_t,
    dimensions: c_int,
    local: photon_cid,
    remote: photon_cid,
    flags: c_int,
) -> c_int {
    // SAFETY: the caller's arguments are as documented.
    unsafe {
        let (call, map) = (Call("photon_get_strided"), || read_strides(block, strides, dimensions));
        post(call, (proc, Direction::Get), (lbuf, rbuf), map, (local, remote, flags))
    }
}
