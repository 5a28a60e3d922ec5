//! How a rank learns of news that it is not watching for.
//!
//! There are three levels, each dearer for the sender than the one before:
//! 1. The rank watches the pair's ring. The sender reads a flag that rarely changes.
//! 2. It does not. The sender also adds itself to the rank's set of callers.
//! 3. The rank is asleep. The sender also rings its bell, a system call.

use crate::Rank;
use crate::rank_set::{RankSet, words_for};
use crate::sys::sync::Ordering::{Relaxed, SeqCst};
use crate::sys::sync::{AtomicU32, AtomicU64, Isolated, fence, light_fence};

/// Whether one end of a pair watches for news. At first it does not.
#[derive(Default)]
#[repr(transparent)]
pub struct Watch(AtomicU32);

impl Watch {
    /// Whoever stops watching must look once more, as [`light_fence`] explains.
    pub fn set(&self, watched: bool) {
        self.0.store(watched.into(), Relaxed);
        fence(SeqCst);
    }

    /// Whether news that was just published will be seen without a call.
    #[inline]
    pub fn will_notice(&self) -> bool {
        light_fence();
        self.0.load(Relaxed) != 0
    }
}

/// One rank's set of callers, and its wish to be woken. All zeroes is awake with no callers.
#[repr(C)]
pub struct Doorbell<const WORDS: usize> {
    /// The number of the current sleep, or 0 if the bell need not be rung.
    sleep: Isolated<AtomicU32>,
    summary: Isolated<AtomicU64>,
    callers: [AtomicU64; WORDS],
}

impl<const WORDS: usize> Doorbell<WORDS> {
    /// Whether any rank has news.
    #[inline]
    pub fn has_callers(&self) -> bool {
        self.summary.load(Relaxed) != 0
    }

    /// The ranks with news, in a job of `size`.
    #[inline]
    pub fn callers(&self, size: u32) -> RankSet<'_> {
        RankSet::new(&self.summary, &self.callers[..words_for(size)])
    }

    /// Asks callers to ring. The owner then looks at the callers once more, and may sleep.
    /// `number` is nonzero, and differs from one sleep to the next.
    pub fn arm(&self, number: u32) {
        // A swap, because loom does not order a plain store against the exchange in `call`.
        self.sleep.swap(number, Relaxed);
        // With the fence in `call`: either the caller sees this, or the owner sees the caller.
        fence(SeqCst);
    }

    /// Spares callers the ringing.
    pub fn disarm(&self) {
        self.sleep.store(0, Relaxed);
    }

    /// Says that `caller` has news, and uses `ring` if the owner may be asleep.
    #[cold]
    pub fn call(&self, size: u32, caller: Rank, ring: impl FnOnce()) {
        self.callers(size).insert(caller);
        fence(SeqCst);
        let sleep = self.sleep.load(Relaxed);
        if sleep != 0 {
            // Ring first: a caller that stops in between must not have silenced the others.
            ring();
            let _ = self.sleep.compare_exchange(sleep, 0, Relaxed, Relaxed);
        }
    }
}

#[cfg(all(test, loom))]
impl<const WORDS: usize> Default for Doorbell<WORDS> {
    fn default() -> Self {
        let callers = std::array::from_fn(|_| AtomicU64::default());
        Self { sleep: Isolated::default(), summary: Isolated::default(), callers }
    }
}
