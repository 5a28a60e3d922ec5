//! How a rank learns of a frame in a ring that it is not watching.
//!
//! There are three levels, each dearer for the sender than the one before:
//! 1. The rank watches the pair's ring. The sender reads a flag that rarely changes.
//! 2. It does not. The sender also adds itself to the rank's set of ready peers.
//! 3. The rank is asleep. The sender also rings its doorbell, a system call.

use crate::Rank;
use crate::peer_set::{PeerBitmap, words_for};
use crate::sys::sync::Ordering::{Relaxed, SeqCst};
use crate::sys::sync::{AtomicU32, AtomicU64, Isolated, fence, light_fence};

/// Whether one end of a pair watches the other's ring. At first it does not.
#[derive(Default)]
#[repr(transparent)]
pub struct Watch(AtomicU32);

impl Watch {
    /// Whoever stops watching must look once more, as [`light_fence`] explains.
    pub fn set(&self, watched: bool) {
        self.0.store(watched.into(), Relaxed);
        fence(SeqCst);
    }

    /// Whether a frame that was just published will be seen without further ado.
    #[inline]
    pub fn will_notice(&self) -> bool {
        light_fence();
        self.0.load(Relaxed) != 0
    }
}

/// The peers that have written to one rank, and its wish to be woken. All zeroes is awake, with none.
#[repr(C)]
pub struct ReadyPeers<const WORDS: usize> {
    /// The number of the current sleep, or 0 if the doorbell need not be rung.
    sleep: Isolated<AtomicU32>,
    summary: Isolated<AtomicU64>,
    peers: [AtomicU64; WORDS],
}

impl<const WORDS: usize> ReadyPeers<WORDS> {
    fn bitmap(&self, size: u32) -> PeerBitmap<'_> {
        PeerBitmap::new(&self.summary, &self.peers[..words_for(size)])
    }

    #[inline(always)]
    pub fn is_empty(&self) -> bool {
        self.summary.load(Relaxed) == 0
    }

    /// Takes each peer of a job of `size` out, and gives it to `visit`.
    #[inline(always)]
    pub fn drain(&self, size: u32, visit: &mut dyn FnMut(Rank)) {
        if !self.is_empty() {
            self.drain_some(size, visit);
        }
    }

    #[cold]
    fn drain_some(&self, size: u32, visit: &mut dyn FnMut(Rank)) {
        self.bitmap(size).drain(visit);
    }

    /// Asks peers to ring. The owner then drains the set once more, and may sleep. `number` is
    /// nonzero, and differs from one sleep to the next.
    pub fn arm(&self, number: u32) {
        // A swap, because loom does not order a plain store against the exchange in `insert`.
        self.sleep.swap(number, Relaxed);
        // With the fence in `insert`: either the peer sees this, or the owner sees the peer.
        fence(SeqCst);
    }

    /// Spares peers the ringing.
    pub fn disarm(&self) {
        self.sleep.store(0, Relaxed);
    }

    /// Adds `peer`, and uses `ring` if the owner may be asleep.
    #[cold]
    pub fn insert(&self, size: u32, peer: Rank, ring: impl FnOnce()) {
        self.bitmap(size).insert(peer);
        fence(SeqCst);
        let sleep = self.sleep.load(Relaxed);
        if sleep != 0 {
            // Ringing comes first. Otherwise a peer that is stopped in between would have told the
            // others that they need not ring.
            ring();
            let _ = self.sleep.compare_exchange(sleep, 0, Relaxed, Relaxed);
        }
    }
}

#[cfg(all(test, loom))]
impl<const WORDS: usize> Default for ReadyPeers<WORDS> {
    fn default() -> Self {
        let peers = std::array::from_fn(|_| AtomicU64::default());
        Self { sleep: Isolated::default(), summary: Isolated::default(), peers }
    }
}
