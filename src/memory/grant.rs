//! Keys, and the lock-free record against which they are checked.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicU64, fence};

use zerocopy::FromZeros;

use super::Extent;
use crate::error::Refusal;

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

    /// Stands for the adapter's key of a range that is not pinned.
    const UNPINNED: u64 = u64::MAX;

    /// The id's top two bits differ, so it is never 0 or all ones.
    pub(super) fn new(slot: u32, serial: u64) -> Self {
        let id = 1 << 62 | (serial << Self::SLOT_BITS) & (u64::MAX >> 2) | u64::from(slot);
        Self { id, token: 0 }.with_adapter_key(Self::UNPINNED)
    }

    /// The key with the same id, by which the adapter knows the range as `adapter_key`.
    pub fn with_adapter_key(self, adapter_key: u64) -> Self {
        Self { token: adapter_key ^ self.mask(), ..self }
    }

    /// The key by which the target's adapter knows the range. It is garbage if the key is.
    pub fn adapter_key(self) -> u64 {
        self.token ^ self.mask()
    }

    fn mask(self) -> u64 {
        let product = u128::from(self.id) * 0x9e37_79b9_7f4a_7c15;
        product as u64 ^ (product >> u64::BITS) as u64
    }

    /// The slot that a key's `id` names.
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
    /// The end of a transfer that has no data.
    pub const NOWHERE: Self = Self { address: 0, key: Key::NONE };
}

/// What one slot currently allows. It has one writer and any number of readers, in any process.
#[derive(FromZeros)]
#[repr(C)]
pub struct Grant {
    /// The key's id, or 0 while the slot allows nothing.
    id: AtomicU64,
    token: AtomicU64,
    start: AtomicU64,
    end: AtomicU64,
}

impl Grant {
    /// Allows access to `extent` under `key`. The slot must allow nothing so far.
    pub fn issue(&self, key: Key, extent: Extent) {
        // With the fence in `check`: whoever sees a new field also sees the old id gone.
        fence(Release);
        self.token.store(key.token, Relaxed);
        self.start.store(extent.start, Relaxed);
        self.end.store(extent.end, Relaxed);
        self.id.store(key.id, Release);
    }

    /// Allows nothing. An access that is announced after this will fail its check.
    pub fn revoke(&self) {
        self.id.store(0, SeqCst);
    }

    /// Checks an access of `len` bytes at `address`, and returns the key's other half and all that
    /// the key allows.
    #[inline]
    pub fn check(&self, id: u64, address: u64, len: u64) -> Result<(u64, Extent), Refusal> {
        // Acquires the fields that `issue` released, and follows the access's announcement.
        let before = self.id.load(SeqCst);
        let token = self.token.load(Relaxed);
        let (start, end) = (self.start.load(Relaxed), self.end.load(Relaxed));
        fence(Acquire);
        if id == 0 || before != id || self.id.load(Relaxed) != id {
            Err(Refusal::StaleKey)
        } else if address < start || address > end || len > end - address {
            Err(Refusal::OutOfRange)
        } else {
            Ok((token, Extent { start, end }))
        }
    }

    /// [`admits`](Self::admits) for an access that the owner will check again. It is cheaper, and
    /// may be wrong while the slot changes, or for a range that wraps.
    #[inline(always)]
    pub fn seems_to_admit(&self, remote: &Remote, len: u64) -> bool {
        self.id.load(Relaxed) == remote.key.id
            && self.token.load(Relaxed) == remote.key.token
            && self.start.load(Relaxed) <= remote.address
            && remote.address.wrapping_add(len) <= self.end.load(Relaxed)
    }

    /// Checks an access of `len` bytes against both halves of its key.
    #[inline]
    pub fn admits(&self, remote: Remote, len: u64) -> Result<(), Refusal> {
        let (token, _) = self.check(remote.key.id, remote.address, len)?;
        if token == remote.key.token { Ok(()) } else { Err(Refusal::StaleKey) }
    }
}
