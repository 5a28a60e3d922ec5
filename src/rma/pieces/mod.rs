//! Scattered and strided transfers, as a client describes them.

mod layout;
#[cfg(test)]
mod tests;

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use arrayvec::ArrayVec;

pub use self::layout::{Entry, Layout, MOST_DIMENSIONS, MOST_PIECES};
use crate::error::{BadPieces, Error};
use crate::memory::{Extent, Remote};
use crate::transport::Local;

/// One piece of a scattered transfer.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Piece {
    /// Its offset in the local memory.
    pub local: u64,
    /// Its offset in the peer's.
    pub remote: u64,
    /// How many bytes it has.
    pub size: u64,
}

/// One dimension of a strided transfer.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Stride {
    /// How often the dimensions within it are repeated.
    pub count: u64,
    /// The bytes from the start of one repetition to that of the next, in the local memory.
    pub local: i64,
    /// The same in the peer's.
    pub remote: i64,
}

/// Where each piece of a transfer lies at both ends, by offsets. Neighbours that follow each other at
/// both ends have been joined, and empty pieces dropped.
#[derive(Default)]
pub struct PieceMap {
    pub(super) local: Layout,
    pub(super) remote: Layout,
}

impl PieceMap {
    /// The map of a list of `pieces`.
    pub fn listed(pieces: impl ExactSizeIterator<Item = Piece>) -> Result<Self, Error> {
        if pieces.len() > MOST_PIECES {
            return Err(BadPieces::TooMany.into());
        }
        let (mut local, mut remote) = (entries_for(pieces.len())?, entries_for(pieces.len())?);
        // The latest piece, as far as it has been joined.
        let (mut last, mut len) = (None::<Piece>, 0_u64);
        for mut piece in pieces.filter(|piece| piece.size > 0) {
            len = len.checked_add(piece.size).ok_or(BadPieces::TooLong)?;
            let follows = |it: &Piece| {
                it.local.checked_add(it.size) == Some(piece.local)
                    && it.remote.checked_add(it.size) == Some(piece.remote)
            };
            if let Some(last) = last.filter(follows) {
                piece = Piece { size: last.size + piece.size, ..last };
                local.pop();
                remote.pop();
            }
            local.push(Entry::piece(piece.local, len));
            remote.push(Entry::piece(piece.remote, len));
            last = Some(piece);
        }
        Self::new(0, local, remote)
    }

    /// The map of blocks of `block` bytes, the first of which is at offset 0 at both ends. The
    /// innermost of the `strides` comes first.
    pub fn strided(
        mut block: u64,
        strides: impl ExactSizeIterator<Item = Stride>,
    ) -> Result<Self, Error> {
        if strides.len() > MOST_DIMENSIONS {
            return Err(BadPieces::Dimensions.into());
        }
        let mut strides: ArrayVec<_, MOST_DIMENSIONS> =
            strides.filter(|it| it.count != 1).collect();
        if block == 0 || strides.iter().any(|it| it.count == 0) {
            return Ok(Self::default());
        }
        while let Some(&Stride { count, local, remote }) = strides.first()
            && local == remote
            && u64::try_from(local) == Ok(block)
        {
            block = block.checked_mul(count).ok_or(BadPieces::TooLong)?;
            strides.remove(0);
        }
        let local = strides.iter().map(|it| Entry::dimension(it.count, it.local));
        let remote = strides.iter().map(|it| Entry::dimension(it.count, it.remote));
        Self::new(block, local.collect(), remote.collect())
    }

    fn new(block: u64, local: Vec<Entry>, remote: Vec<Entry>) -> Result<Self, Error> {
        Ok(Self { local: Layout::new(block, local)?, remote: Layout::new(block, remote)? })
    }

    /// How many bytes it moves.
    pub fn len(&self) -> usize {
        self.local.len()
    }

    /// Whether it moves none.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// From its lowest local byte to its highest, if the offsets count from `origin`.
    pub fn local_extent(&self, origin: u64) -> Result<Extent, Error> {
        extent_of(&self.local, origin, u64::MAX).ok_or(BadPieces::Overflow.into())
    }

    /// The same at the peer.
    pub fn remote_extent(&self, origin: u64) -> Result<Extent, Error> {
        extent_of(&self.remote, origin, u64::MAX).ok_or(BadPieces::Overflow.into())
    }

    /// Both extents, if the offsets count from these `origins` of buffers with these `lengths`. The
    /// local one comes first.
    pub fn extents_within(
        &self,
        origins: [u64; 2],
        lengths: [u64; 2],
    ) -> Result<[Extent; 2], Error> {
        let within = |layout: &Layout, end: usize| {
            extent_of(layout, origins[end], lengths[end]).ok_or_else(|| {
                let start = layout.lowest() + i128::from(origins[end]);
                let (is_local, len) = (end == 0, lengths[end]);
                match u64::try_from(start + layout.extent_len() as i128) {
                    _ if start < 0 => BadPieces::BeforeStart { is_local },
                    Ok(reached) => BadPieces::PastEnd { is_local, reached, len },
                    Err(_) => BadPieces::Overflow,
                }
            })
        };
        Ok([within(&self.local, 0)?, within(&self.remote, 1)?])
    }
}

fn entries_for(count: usize) -> Result<Vec<Entry>, Error> {
    let mut entries = Vec::new();
    entries.try_reserve_exact(count).map(|()| entries).map_err(|_| Error::OutOfMemory)
}

/// That of `layout` from `origin`, if it lies between 0 and `limit`.
fn extent_of(layout: &Layout, origin: u64, limit: u64) -> Option<Extent> {
    let start = u64::try_from(layout.lowest() + i128::from(origin)).ok()?;
    let end = start.checked_add(layout.extent_len() as u64).filter(|&end| end <= limit)?;
    Some(Extent { start, end })
}

/// A put or a get of pieces, which is ready to be posted as an [`Access`](super::Access).
///
/// Nothing moves unless both ends allow every piece. The pieces then take effect in their order, so
/// where destinations overlap the later one wins.
pub struct Pieces {
    pub(super) map: PieceMap,
    /// The local extent.
    pub(super) local: Local,
    /// The start of the remote one.
    pub(super) remote: Remote,
    is_cancelled: AtomicBool,
}

impl Pieces {
    /// The transfer of a `map` that is not empty. `local` is exactly its local extent, and `remote`
    /// the start of its remote one.
    pub fn new(map: PieceMap, local: Local, remote: Remote) -> Arc<Self> {
        assert!(!map.is_empty() && local.bytes().len() == map.local.extent_len());
        Arc::new(Self { map, local, remote, is_cancelled: AtomicBool::new(false) })
    }

    /// [`new`](Self::new) for offsets that count from the starts of `local`, and of the `remote_len`
    /// bytes at `remote`. It fails if a piece is outside either.
    pub fn within(
        map: PieceMap,
        local: Local,
        remote: Remote,
        remote_len: u64,
    ) -> Result<Arc<Self>, Error> {
        let [ours, theirs] =
            map.extents_within([0; 2], [local.bytes().len() as u64, remote_len])?;
        let local = local.part(ours.start as usize, ours.size() as usize);
        Ok(Self::new(map, local, remote.offset(theirs.start as usize)))
    }

    /// Whether it reads the peer's memory.
    pub fn is_get(&self) -> bool {
        matches!(self.local, Local::Get(_))
    }

    /// Has its link leave the local memory alone from now on, but for what an adapter
    /// [has already](super::Link::is_using). It still completes, with an outcome that means nothing.
    /// The caller must hold the peer's lock, which also orders this with the link's look.
    pub fn cancel(&self) {
        self.is_cancelled.store(true, Relaxed);
    }

    pub(super) fn is_cancelled(&self) -> bool {
        self.is_cancelled.load(Relaxed)
    }
}
