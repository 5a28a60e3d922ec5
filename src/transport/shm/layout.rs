//! What is in the shared memory. A change here needs a new [`WIRE_VERSION`](crate::WIRE_VERSION).

use static_assertions::const_assert;

use super::awaited_words::AwaitedWords;
use super::claims::Claims;
use super::pull::Pulls;
use super::ring;
use super::wakeup::{ReadyPeers, Watch};
use crate::MOST_RANKS;
use crate::memory::{Grant, Key};
use crate::peer_set::words_for;
use crate::sys::liveness::Liveness;
use crate::sys::shared::Shareable;
use crate::sys::sync::{AtomicU32, AtomicU64, Isolated};

/// Peers can check the keys of this many registrations themselves. Any beyond are reached
/// through the ring, and checked by the target.
pub const PUBLISHED_SLOTS: usize = 1 << 18;

/// The most data in one frame.
pub const LONGEST_FRAGMENT: usize = 32 << 10;

/// The room in a ring for bodies that do not fit in their cells.
pub const BULK: usize = 4 << 20;

pub type Ring = ring::Ring<512, BULK>;

const_assert!(LONGEST_FRAGMENT <= Ring::LONGEST_BODY);

/// What a rank shows to all its peers. Only the pages that are used take up memory.
#[repr(C)]
pub struct Directory {
    /// Nonzero while the application is polling.
    pub is_polling: Isolated<AtomicU32>,
    /// The address of the rank's [`IdentityPage`](crate::sys::cross_memory::IdentityPage).
    pub identity_page: Isolated<AtomicU64>,
    /// The rank's progress thread holds it.
    pub liveness: Isolated<Liveness>,
    /// The words that its threads are asleep on.
    pub awaited_words: Isolated<AwaitedWords>,
    /// The ranks that have written to a ring which this rank was not watching.
    pub ready: ReadyPeers<{ words_for(MOST_RANKS) }>,
    grants: [Grant; PUBLISHED_SLOTS],
    places_in_pool: [AtomicU64; PUBLISHED_SLOTS],
}

impl Directory {
    /// The record against which `key` is checked, if it is published.
    #[inline]
    pub fn grant(&self, key: Key) -> Option<&Grant> {
        self.grants.get(Key::slot_of(key.id) as usize)
    }

    /// One more than the offset of that registration in the pool's file, or 0 if it is not there.
    #[inline]
    pub fn place_in_pool(&self, key: Key) -> Option<&AtomicU64> {
        self.places_in_pool.get(Key::slot_of(key.id) as usize)
    }
}

/// What one end of a channel shares with the other. Each end makes its own.
#[repr(C)]
pub struct Segment {
    /// Whether this end is watching the other's ring.
    pub watch: Isolated<Watch>,
    /// The fingerprint of the key under which this end is using the other's memory, or 0.
    pub key_in_use: Isolated<AtomicU64>,
    /// This end's current large copy.
    pub claims: Isolated<Claims>,
    pub pulls: Pulls,
    /// What this end sends.
    pub ring: Ring,
}

// SAFETY: both have C's layout, and hold only atomic integers and bytes in `UnsafeCell`s.
unsafe impl Shareable for Directory {}
// SAFETY: as above.
unsafe impl Shareable for Segment {}

/// The tag of a frame that asks its reader for [help](super::copy::Help) with a copy.
pub const HELP: u32 = u16::MAX as u32;
