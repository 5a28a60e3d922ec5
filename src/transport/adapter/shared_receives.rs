//! Receive buffers that all peers share, for an adapter that has one endpoint for them all.

use arrayvec::ArrayVec;

use super::buffers::Buffers;
use super::completion_queue::Filled;
use super::driver::Adapter;
use crate::error::PinFailure;
use crate::sys::bytes::Source;
use crate::sys::lock::Lock;

/// They go back to the adapter so many at a time.
const RECEIVE_BATCH: usize = 16;

/// The adapter must be stopped before this is dropped.
pub struct SharedReceives {
    buffers: Buffers,
    /// Those that neither the adapter nor a channel has. It has capacity for all, so it never
    /// allocates.
    idle: Lock<Vec<u16>>,
}

impl SharedReceives {
    /// Posts so many buffers of `size` bytes each.
    pub fn new(count: usize, size: usize, adapter: &dyn Adapter) -> Result<Self, PinFailure> {
        let (buffers, idle) = (Buffers::new(count, size, adapter)?, Vec::with_capacity(count));
        let receives = Self { buffers, idle: Lock::new(idle) };
        receives.repost(0..count as u16, adapter);
        Ok(receives)
    }

    #[inline]
    pub fn bytes(&self, Filled { index, len }: Filled) -> Source<'_> {
        self.buffers.get(index.into()).as_source().part(0, len.into())
    }

    pub fn repost(&self, buffers: impl Iterator<Item = u16>, adapter: &dyn Adapter) {
        let mut idle = self.idle.lock();
        idle.extend(buffers);
        // With few buffers, none can be left waiting for a batch to fill.
        while idle.len() > (self.buffers.count() / 8).min(RECEIVE_BATCH - 1) {
            let batch = idle.iter().rev().take(RECEIVE_BATCH).map(|&it| self.buffers.receive(it));
            let batch: ArrayVec<_, RECEIVE_BATCH> = batch.collect();
            // SAFETY: the buffers were idle, and the adapter is stopped before they are freed.
            let (taken, before) = (unsafe { adapter.post_receives(&batch) }, idle.len());
            idle.truncate(before - taken);
            if taken < batch.len() {
                break;
            }
        }
    }
}
