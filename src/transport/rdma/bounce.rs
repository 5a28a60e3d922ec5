//! Pinned buffers of the library's own, through which the data of relayed transfers passes.
//!
//! A provider cannot be made to give up one peer's work, and may never report the end of work for a
//! peer that has died. So it is given these buffers instead of the application's memory, and one
//! that it may still be using is set aside until the endpoint has been closed.

use std::sync::Arc;

use super::buffers::Buffers;
use super::frame::LONGEST_FRAME;
use crate::error::PinFailure;
use crate::memory::Pinner;
use crate::sys::bytes::Destination;
use crate::sys::lock::Lock;

/// The largest buffer. Sizes are powers of two.
pub const LONGEST_CHUNK: usize = 256 << 10;
const SHORTEST: usize = 4 << 10;
const SIZES: usize = (LONGEST_CHUNK / SHORTEST).ilog2() as usize + 1;

/// The most bytes that are kept for reuse in buffers of each size.
const MOST_IDLE: usize = 4 << 20;

/// The size of the buffer that holds `len` bytes.
pub fn size_for(len: usize) -> usize {
    len.next_power_of_two().max(SHORTEST)
}

/// The buffers that no link has. It must be dropped only after the adapter has stopped.
#[derive(Default)]
pub struct BouncePool {
    idle: [Lock<Vec<Buffers>>; SIZES],
    /// Those of links that ended in the middle of a transfer.
    abandoned: Lock<Vec<Buffers>>,
}

impl BouncePool {
    fn idle_of_size(&self, size: usize) -> &Lock<Vec<Buffers>> {
        &self.idle[(size / SHORTEST).ilog2() as usize]
    }

    /// A buffer for `len` bytes, which are at most [`LONGEST_CHUNK`].
    pub fn take(
        self: &Arc<Self>,
        len: usize,
        pinner: &dyn Pinner,
    ) -> Result<BounceBuffer, PinFailure> {
        let size = size_for(len);
        let reused = self.idle_of_size(size).lock().pop();
        let memory = reused.map_or_else(|| Buffers::for_peers(size / LONGEST_FRAME, pinner), Ok)?;
        Ok(BounceBuffer { memory: Some(memory), len, pool: self.clone() })
    }
}

/// A buffer that is in use. If it is dropped without being [recycled](Self::recycle), it stays
/// mapped and is never used again.
pub struct BounceBuffer {
    memory: Option<Buffers>,
    len: usize,
    pool: Arc<BouncePool>,
}

impl BounceBuffer {
    /// The memory and its keys.
    pub fn memory(&self) -> &Buffers {
        self.memory.as_ref().expect("only recycling and dropping take it")
    }

    /// As many bytes as were asked for.
    pub fn bytes(&self) -> Destination<'_> {
        self.memory().whole().part(0, self.len)
    }

    /// Gives it back, once neither adapter has any work left on it.
    pub fn recycle(mut self) {
        let (memory, size) = (self.memory.take(), size_for(self.len));
        let mut idle = self.pool.idle_of_size(size).lock();
        if idle.len() * size < MOST_IDLE {
            idle.extend(memory);
        }
    }
}

impl Drop for BounceBuffer {
    fn drop(&mut self) {
        if let Some(memory) = self.memory.take() {
            self.pool.abandoned.lock().push(memory);
        }
    }
}
