//! Keys, and the lock-free record against which they are checked.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicU64, fence};

use zerocopy::FromZeros;

use super::Extent;
use crate::error::Refusal;

const GOLDEN_RATIO: u64 = 0x9e37_79b9_7f4a_7c15;

/// Names one registration. Programs pass it between ranks as 16 opaque bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Key {
    /// The slot of the registration, below a serial number that tells the slot's uses apart.
    pub id: u64,
    /// The adapter's key, masked with a hash of the id so that it serves as a check word too.
    pub token: u64,
}

impl Key {
    /// The key that means "look it up".
    pub const NONE: Self = Self { id: 0, token: 0 };

    const SLOT_BITS: u32 = 24;

    /// How many slots a key can name.
    pub const SLOTS: u32 = 1 << Self::SLOT_BITS;

    /// The value that takes the place of the adapter's key when the range is not pinned.
    pub const UNPINNED: u64 = u64::MAX;

    /// The id's top two bits differ, so it is never 0 or all ones.
    pub(super) fn new(slot: u32, serial: u64) -> Self {
        let id = 1 << 62 | (serial << Self::SLOT_BITS) & (u64::MAX >> 2) | u64::from(slot);
        Self { id, token: 0 }.with_adapter_key(Self::UNPINNED)
    }

    /// This key, with `adapter_key` as the key by which the adapter knows the range.
    pub fn with_adapter_key(self, adapter_key: u64) -> Self {
        Self { token: adapter_key ^ self.mask(), ..self }
    }

    /// The key by which the target's adapter knows the range. An invalid key gives a meaningless
    /// value.
    pub fn adapter_key(self) -> u64 {
        self.token ^ self.mask()
    }

    fn mask(self) -> u64 {
        let product = u128::from(self.id) * u128::from(GOLDEN_RATIO);
        product as u64 ^ (product >> u64::BITS) as u64
    }

    /// Both halves folded into the one word that frames carry and grants hold. It keeps the id's
    /// slot, changes if either half does, and is 0 for [`NONE`](Self::NONE).
    #[inline(always)]
    pub fn fingerprint(self) -> u64 {
        self.id ^ (self.token.wrapping_mul(GOLDEN_RATIO) & u64::MAX << Self::SLOT_BITS)
    }

    /// The slot that a key's id or fingerprint names.
    #[inline]
    pub fn slot_of(id: u64) -> u32 {
        id as u32 % Self::SLOTS
    }
}

/// A place in a peer's registered memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Remote {
    /// The address in the peer's process.
    pub address: u64,
    /// The key of the registration around it.
    pub key: Key,
}

impl Remote {
    /// The remote end of a transfer that has no data.
    pub const NOWHERE: Self = Self { address: 0, key: Key::NONE };

    /// The place that is `bytes` further on in the same registration.
    #[inline(always)]
    pub fn offset(self, bytes: usize) -> Self {
        Self { address: self.address.wrapping_add(bytes as u64), ..self }
    }
}

/// The key and the range of the registration in one slot. It has one writer and any number of
/// readers, in any process.
#[derive(FromZeros)]
#[repr(C, align(32))]
pub struct Grant {
    /// The key's fingerprint, or 0 while the slot allows nothing.
    key: AtomicU64,
    start: AtomicU64,
    end: AtomicU64,
}

impl Grant {
    /// Allows access to `extent` under `key`. The slot must be unused or revoked.
    pub fn issue(&self, key: Key, extent: Extent) {
        // With the fence in `check`: whoever sees a new bound also sees the old key gone.
        fence(Release);
        self.start.store(extent.start, Relaxed);
        self.end.store(extent.end, Relaxed);
        self.key.store(key.fingerprint(), Release);
    }

    /// Invalidates the key. An access that counts itself as a user after this will fail its check.
    pub fn revoke(&self) {
        self.key.store(0, SeqCst);
    }

    /// Where its range starts, or has started.
    #[inline(always)]
    pub fn start(&self) -> u64 {
        self.start.load(Relaxed)
    }

    /// Whether it is still that of the key with this `fingerprint`, which has passed a check.
    #[inline(always)]
    pub fn is_for(&self, fingerprint: u64) -> bool {
        self.key.load(Relaxed) == fingerprint
    }

    /// Checks an access of `len` bytes at `address` under the key with this `fingerprint`, and
    /// returns the whole range that the key covers.
    #[inline(always)]
    pub fn check(&self, fingerprint: u64, address: u64, len: u64) -> Result<Extent, Refusal> {
        // Acquires the bounds that `issue` released, and is ordered after the store by which the
        // caller counted itself as a user.
        let before = self.key.load(SeqCst);
        let (start, end) = (self.start.load(Relaxed), self.end.load(Relaxed));
        fence(Acquire);
        if fingerprint == 0 || before != fingerprint || self.key.load(Relaxed) != fingerprint {
            Err(Refusal::StaleKey)
        } else if address < start || address > end || len > end - address {
            Err(Refusal::OutOfRange)
        } else {
            Ok(Extent { start, end })
        }
    }
}
