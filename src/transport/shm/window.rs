//! The peer's pool, mapped here, so that access to it is a plain copy.

use std::sync::atomic::Ordering::Acquire;

use super::channel::Channel;
use crate::error::Refusal;
use crate::memory::{Key, Remote};
use crate::sys::bytes::Destination;
use crate::sys::mapping::Mapping;

/// As much of the pool's file as existed when it was last needed.
#[derive(Default)]
pub struct Window {
    mapping: Option<Mapping>,
    /// The system would not map it.
    failed: bool,
}

impl Window {
    /// Whether `remote` seems to be in the peer's pool.
    #[inline]
    pub fn may_show(&self, channel: &Channel, remote: Remote) -> bool {
        !self.failed
            && channel
                .peer_board
                .place_in_pool(remote.key)
                .is_some_and(|place| place.load(Acquire) != 0)
    }

    /// Has `act` use the `len` bytes at `remote`, which the peer cannot release meanwhile. Says
    /// whether it did: they may not be in the pool, or that may not be mappable.
    pub fn with(
        &mut self,
        channel: &Channel,
        remote: Remote,
        len: usize,
        act: impl FnOnce(Destination<'_>),
    ) -> Result<bool, Refusal> {
        channel.touch(remote.key, || {
            let Some(offset) = offset_of(channel, remote, len)? else { return Ok(false) };
            self.failed = self.part(channel, offset, len).map(act).is_none();
            Ok(!self.failed)
        })
    }

    fn part(&mut self, channel: &Channel, offset: usize, len: usize) -> Option<Destination<'_>> {
        let end = offset.checked_add(len)?;
        if self.mapping.as_ref().is_none_or(|mapping| mapping.bytes().len() < end) {
            let pool = channel.peer_pool.lock();
            let pool = pool.as_ref()?;
            let size = usize::try_from(pool.size().ok()?).ok().filter(|&size| size >= end)?;
            self.mapping = Some(Mapping::of_file(pool, 0, size).ok()?.undumped());
        }
        Some(self.mapping.as_ref()?.bytes().part(offset, len))
    }
}

/// Checks an access, and gives its offset in the pool's file if it lies there.
fn offset_of(channel: &Channel, remote: Remote, len: usize) -> Result<Option<usize>, Refusal> {
    let (board, Remote { address, key: key @ Key { id, .. } }) = (&channel.peer_board, remote);
    let Some((grant, place)) = board.grant(key).zip(board.place_in_pool(key)) else {
        return Ok(None);
    };
    grant.admits(remote, len as u64)?;
    let start = place.load(Acquire).checked_sub(1);
    // The slot may have been given to another registration since the first look.
    let (_, whole) = grant.check(id, address, len as u64)?;
    Ok(start.map(|start| start.wrapping_add(address - whole.start) as usize))
}
