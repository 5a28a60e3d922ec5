//! How any thread can tell, with no lock and no write, whether a peer's channel is worth polling.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use super::shm::InboundSegment;

/// Belongs to one peer, and serves each of its channels in turn.
#[derive(Default)]
pub struct Signal {
    is_raised: AtomicBool,
    is_held: AtomicBool,
    is_poisoned: AtomicBool,
    is_polled: AtomicBool,
    /// Over shared memory, the ring itself shows whether a frame has come.
    pub(super) inbound: InboundSegment,
}

impl Signal {
    /// Asks for one poll, and releases earlier writes to the thread that makes it.
    #[inline]
    pub fn raise(&self) {
        self.is_raised.store(true, Release);
    }

    /// Asks for every poll, or no longer does.
    pub fn hold(&self, is_held: bool) {
        self.is_held.store(is_held, Relaxed);
    }

    /// A thread has panicked while it used the channel, which the next poll must therefore drop.
    pub fn poison(&self) {
        self.is_poisoned.store(true, Relaxed);
        self.raise();
    }

    /// See [`poison`](Self::poison).
    #[inline(always)]
    pub fn is_poisoned(&self) -> bool {
        self.is_poisoned.load(Relaxed)
    }

    /// Says whether it was poisoned, and makes it fit for another channel.
    pub fn take_poison(&self) -> bool {
        self.is_poisoned.swap(false, Relaxed)
    }

    /// Lowers it at the start of a poll, and says whether it was raised.
    #[inline(always)]
    pub fn take(&self) -> bool {
        if !self.is_polled.load(Relaxed) {
            self.is_polled.store(true, Relaxed);
        }
        self.is_raised.load(Relaxed) && self.is_raised.swap(false, Acquire)
    }

    /// Says whether there has been a poll since the last call.
    pub fn take_polled(&self) -> bool {
        self.is_polled.swap(false, Relaxed)
    }

    /// Whether a poll may find something.
    #[inline(always)]
    pub fn is_ready(&self) -> bool {
        self.inbound.has_frame() || self.is_raised.load(Relaxed) || self.is_held.load(Relaxed)
    }

    /// Whether the peer's own stores make it ready, with no thread of ours polling in between.
    #[inline]
    pub fn is_set_by_peer(&self) -> bool {
        self.inbound.is_attached()
    }
}
