//! The peer's pool, mapped here, so that access to it is a plain copy.

use std::sync::atomic::Ordering::{Acquire, Relaxed};

use super::layout::Directory;
use crate::error::Refusal;
use crate::memory::{Key, Remote};
use crate::sys::bytes::Destination;
use crate::sys::mapping::{Mapping, MemoryFile};
use crate::sys::sync::prefetch;

pub struct PeerPool {
    /// Unless the system would not map it.
    file: Option<MemoryFile>,
    /// As much of the file as existed when it was last needed.
    mapping: Option<Mapping>,
}

impl PeerPool {
    pub fn new(file: MemoryFile) -> Self {
        Self { file: Some(file), mapping: None }
    }

    /// Whether the registration of `key` seems to be in the pool.
    #[inline(always)]
    pub fn may_have(&self, directory: &Directory, key: Key) -> bool {
        directory.place_in_pool(key).is_some_and(|it| it.load(Acquire) != 0) && self.file.is_some()
    }

    /// Starts fetching the line at `remote`, and says whether that seems to be in the pool. An atomic
    /// instruction does not begin its own cache miss until all before it is done.
    #[inline(always)]
    pub fn prefetch(&self, directory: &Directory, Remote { address, key }: Remote) -> bool {
        let Some((grant, place)) = directory.grant(key).zip(directory.place_in_pool(key)) else {
            return false;
        };
        let place = place.load(Relaxed);
        if let Some(mapping) = &self.mapping {
            let offset = address.wrapping_sub(grant.start()).wrapping_add(place);
            prefetch(mapping.address().wrapping_add(offset as usize).wrapping_sub(1));
        }
        place != 0
    }

    /// Has `act` use the `len` bytes at `remote`. Says whether it did: they may not be in the pool,
    /// or that may not be mappable.
    #[inline(always)]
    pub fn with(
        &mut self,
        directory: &Directory,
        remote: Remote,
        len: usize,
        act: impl FnOnce(Destination<'_>),
    ) -> Result<bool, Refusal> {
        let Some(offset) = offset_of(directory, remote, len)? else { return Ok(false) };
        let end = offset.saturating_add(len);
        if self.mapping.as_ref().is_none_or(|mapping| mapping.bytes().len() < end) {
            self.map_up_to(end);
        }
        let Some(mapping) = &self.mapping else { return Ok(false) };
        act(mapping.bytes().part(offset, len));
        Ok(true)
    }

    /// Gives the file up unless it can be mapped that far.
    #[cold]
    fn map_up_to(&mut self, end: usize) {
        let map = |file: &MemoryFile| {
            let size = usize::try_from(file.size().ok()?).ok().filter(|&size| size >= end)?;
            Mapping::of_file(file, 0, size).ok().map(Mapping::undumped)
        };
        self.mapping = self.file.as_ref().and_then(map);
        self.file.take_if(|_| self.mapping.is_none());
    }
}

/// Checks an access, and gives its offset in the pool's file if it lies there.
#[inline(always)]
fn offset_of(
    directory: &Directory,
    Remote { address, key }: Remote,
    len: usize,
) -> Result<Option<usize>, Refusal> {
    let Some((grant, place)) = directory.grant(key).zip(directory.place_in_pool(key)) else {
        return Ok(None);
    };
    let whole = grant.check(key.fingerprint(), address, len as u64)?;
    let start = place.load(Acquire).checked_sub(1);
    // The slot may have been given to another registration since the check.
    if !grant.is_for(key.fingerprint()) {
        return Err(Refusal::StaleKey);
    }
    Ok(start.map(|start| start.wrapping_add(address - whole.start) as usize))
}
