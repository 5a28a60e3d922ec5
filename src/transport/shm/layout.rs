//! What is in the shared memory. A change here needs a new [`WIRE_VERSION`](crate::WIRE_VERSION).

use static_assertions::const_assert;

use super::claims::Claims;
use super::doorbell::{Doorbell, Watch};
use super::ring;
use crate::MOST_RANKS;
use crate::error::Refusal;
use crate::memory::{Grant, Key, Remote};
use crate::rank_set::words_for;
use crate::sys::shared::Shareable;
use crate::sys::sync::{AtomicU32, AtomicU64, Isolated};
use crate::transport::{LONGEST_PACKED, LONGEST_RECORD, Record};

/// Peers can check the keys of this many registrations themselves. Any beyond are reached
/// through the ring, and checked by the target.
pub const PUBLISHED_SLOTS: usize = 1 << 18;

/// The most data in one frame.
pub const LONGEST_FRAGMENT: usize = 32 << 10;

/// The room in a ring for bodies that do not fit in their cells.
pub const BULK: usize = 128 << 10;

pub type Ring = ring::Ring<512, BULK>;

const_assert!(LONGEST_FRAGMENT + LONGEST_RECORD <= Ring::LONGEST_BODY);
const_assert!(LONGEST_PACKED <= LONGEST_FRAGMENT);

/// What a rank shows to all its peers. Only the pages that are used take up memory.
#[repr(C)]
pub struct Board {
    /// Nonzero while the application is polling.
    pub attended: Isolated<AtomicU32>,
    /// The address of the rank's [`Landmark`](crate::sys::cross_memory::Landmark).
    pub landmark: Isolated<AtomicU64>,
    pub doorbell: Doorbell<{ words_for(MOST_RANKS) }>,
    grants: [Grant; PUBLISHED_SLOTS],
    places_in_pool: [AtomicU64; PUBLISHED_SLOTS],
}

impl Board {
    /// The record against which `key` is checked, if it is published.
    #[inline]
    pub fn grant(&self, key: Key) -> Option<&Grant> {
        self.grants.get(Key::slot_of(key.id) as usize)
    }

    /// [`Grant::seems_to_admit`], for a key that is published.
    #[inline(always)]
    pub fn seems_to_admit(&self, remote: Remote, len: usize) -> bool {
        // The grant in the place of one that is not has another id.
        self.grants[remote.key.id as usize % PUBLISHED_SLOTS].seems_to_admit(&remote, len as u64)
    }

    /// One more than the offset of that registration in the pool's file, or 0 if it is not there.
    #[inline]
    pub fn place_in_pool(&self, key: Key) -> Option<&AtomicU64> {
        self.places_in_pool.get(Key::slot_of(key.id) as usize)
    }
}

/// What a rank shares with one peer.
#[repr(C)]
pub struct Side {
    pub flags: Isolated<Flags>,
    /// The id of the key under which this rank is copying to or from the other's memory, or 0.
    pub touching: Isolated<AtomicU64>,
    /// This rank's current large copy.
    pub claims: Isolated<Claims>,
    /// What this rank sends.
    pub ring: Ring,
}

/// Read on every message and rarely written.
#[repr(C)]
pub struct Flags {
    pub watch: Watch,
    /// Nonzero once the other rank has refused a frame of this one's.
    pub refused: AtomicU32,
}

// SAFETY: both have C's layout, and hold only atomic integers and bytes in `UnsafeCell`s.
unsafe impl Shareable for Board {}
// SAFETY: as above.
unsafe impl Shareable for Side {}

/// What a frame asks of its reader. The words are given for each.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Kind {
    /// Nothing but what the tag says: the record's word.
    Bare,
    /// Write the body, less the record's, to memory: the record's word, the address, the key.
    /// Before the last fragment, the first word is the length of the rest, this one included.
    Write,
    /// Fill the body from memory: the length of the rest, the address, the key.
    Read,
    /// Help with the copy that the body describes: the writer's address, the address, the key.
    Help,
}

/// A frame's kind, flags and verdict in the low byte; its record's kind and length above.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Tag(pub u32);

impl Tag {
    const RECORD: u32 = 1 << 2;
    const MORE: u32 = 1 << 3;
    const AWAITED: u32 = 1 << 4;
    const VERDICT_SHIFT: u32 = 5;

    /// That of a whole put with a quick record.
    pub const QUICK: Self = Self::new(Kind::Write).with_record(Record::QUICK, 0);

    #[inline]
    pub const fn new(kind: Kind) -> Self {
        Self(kind as u32)
    }

    #[inline]
    pub fn kind(self) -> Kind {
        [Kind::Bare, Kind::Write, Kind::Read, Kind::Help][self.0 as usize % 4]
    }

    /// The body ends with that of a record.
    #[inline]
    pub const fn with_record(self, kind: u8, len: usize) -> Self {
        Self(self.0 | Self::RECORD | (kind as u32) << 8 | (len as u32) << 16)
    }

    #[inline]
    pub fn record(self) -> Option<(u8, usize)> {
        (self.0 & Self::RECORD != 0).then_some(((self.0 >> 8) as u8, (self.0 >> 16) as usize))
    }

    /// More fragments of the same transfer follow.
    #[inline]
    pub fn with_more(self) -> Self {
        Self(self.0 | Self::MORE)
    }

    #[inline]
    pub fn has_more(self) -> bool {
        self.0 & Self::MORE != 0
    }

    /// The writer waits for the frame to come back.
    #[inline]
    pub fn awaited(self) -> Self {
        Self(self.0 | Self::AWAITED)
    }

    #[inline]
    pub fn is_awaited(self) -> bool {
        self.0 & Self::AWAITED != 0
    }

    /// The reader would not do it.
    pub fn refused(self, refusal: Refusal) -> Self {
        Self(self.0 | (refusal as u32) << Self::VERDICT_SHIFT)
    }

    pub fn verdict(self) -> Result<(), Refusal> {
        Refusal::from_code(self.0 as u8 >> Self::VERDICT_SHIFT).map_or(Ok(()), Err)
    }
}
