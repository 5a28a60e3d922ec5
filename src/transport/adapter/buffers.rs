//! Pinned buffers of the library's own, one frame each.

use super::driver::Receive;
use crate::error::{OsError, PinFailure};
use crate::memory::{Extent, Pin, Pinner, Rights};
use crate::sys::bytes::Destination;
use crate::sys::mapping::Mapping;

pub struct Buffers {
    /// Declared first, so that it is dropped before its memory.
    pin: Pin,
    memory: Mapping,
    count: usize,
    size: usize,
}

impl Buffers {
    /// So many buffers of `size` bytes each.
    pub fn new(count: usize, size: usize, pinner: &dyn Pinner) -> Result<Self, PinFailure> {
        let (len, rights) = ((count * size) as u64, Rights { write: true, remote: false });
        let memory = Mapping::private(len as usize);
        let memory = memory.map_err(|_| PinFailure { len, cause: OsError(libc::ENOMEM) })?;
        let start = memory.address() as u64;
        Ok(Self {
            pin: pinner.pin(Extent { start, end: start + len }, rights)?,
            memory,
            count,
            size,
        })
    }

    pub fn count(&self) -> usize {
        self.count
    }

    pub fn key(&self) -> u64 {
        self.pin.local_key
    }

    #[inline]
    pub fn get(&self, index: usize) -> Destination<'_> {
        self.memory.bytes().part(index * self.size, self.size)
    }

    /// A buffer for the adapter to fill. Whoever posts it must see that it outlives that.
    pub fn receive(&self, index: u16) -> Receive {
        // SAFETY: nothing but the unsafe functions that post it use the bytes of a `Receive`.
        Receive { index, bytes: unsafe { self.lend(index.into()) }, key: self.key() }
    }

    /// A buffer to give to the adapter.
    ///
    /// # Safety
    /// The adapter must have stopped using the buffer before `self` is dropped.
    #[inline]
    pub unsafe fn lend(&self, index: usize) -> Destination<'static> {
        // SAFETY: the caller's condition.
        unsafe { Destination::new(self.get(index).as_source().address(), self.size) }
    }
}
