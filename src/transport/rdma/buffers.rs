//! Pinned buffers of the library's own, one frame each.

use super::frame::LONGEST_FRAME;
use crate::error::{OsError, PinFailure};
use crate::memory::{Extent, Pin, Pinner, Rights};
use crate::sys::bytes::Destination;
use crate::sys::mapping::Mapping;

pub struct Buffers {
    /// Declared first, so that it is dropped before its memory.
    pin: Pin,
    memory: Mapping,
}

impl Buffers {
    pub fn new(count: usize, pinner: &dyn Pinner) -> Result<Self, PinFailure> {
        Self::pinned(count, Rights { write: true, remote: false }, pinner)
    }

    /// Buffers that a peer may read and write too.
    pub fn for_peers(count: usize, pinner: &dyn Pinner) -> Result<Self, PinFailure> {
        Self::pinned(count, Rights { write: true, remote: true }, pinner)
    }

    fn pinned(count: usize, rights: Rights, pinner: &dyn Pinner) -> Result<Self, PinFailure> {
        let len = (count * LONGEST_FRAME) as u64;
        let memory = Mapping::private(len as usize);
        let memory = memory.map_err(|_| PinFailure { len, cause: OsError(libc::ENOMEM) })?;
        let start = memory.bytes().as_source().address() as u64;
        Ok(Self { pin: pinner.pin(Extent { start, end: start + len }, rights)?, memory })
    }

    pub fn key(&self) -> u64 {
        self.pin.local_key
    }

    pub fn remote_key(&self) -> u64 {
        self.pin.remote_key
    }

    /// All of them, end to end.
    pub fn whole(&self) -> Destination<'_> {
        self.memory.bytes()
    }

    pub fn get(&self, index: usize) -> Destination<'_> {
        self.memory.bytes().part(index * LONGEST_FRAME, LONGEST_FRAME)
    }

    /// A buffer to give to the adapter.
    ///
    /// # Safety
    /// The adapter must have done with it before this is dropped.
    pub unsafe fn lend(&self, index: usize) -> Destination<'static> {
        // SAFETY: the caller's condition.
        unsafe { Destination::new(self.get(index).as_source().address(), LONGEST_FRAME) }
    }
}
