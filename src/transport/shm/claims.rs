//! Sharing out the chunks of one large copy between its initiator and a helping target.
//!
//! The initiator claims from the front and the helper from the back, so neither waits for the
//! other to begin, and repeated transfers find their halves in the same caches.

use crate::sys::sync::AtomicU64;
use crate::sys::sync::Ordering::{AcqRel, Acquire, Relaxed, Release};

const CHUNK_BITS: u32 = 24;
const HELPER_FAILED: u64 = 1 << 63;

/// The most chunks that a copy may have.
pub const MOST_CHUNKS: u32 = (1 << CHUNK_BITS) - 1;

/// The state of the current copy in one direction.
#[derive(Default)]
#[repr(C)]
pub struct Claims {
    unclaimed: AtomicU64,
    /// How many chunks the helper has ended, and whether any of them failed.
    helped: AtomicU64,
}

/// The chunks `front..back` of the copy `job`.
#[derive(Clone, Copy)]
struct Unclaimed {
    job: u16,
    front: u32,
    back: u32,
}

impl Unclaimed {
    fn pack(self) -> u64 {
        (u64::from(self.job) << CHUNK_BITS | u64::from(self.front)) << CHUNK_BITS
            | u64::from(self.back)
    }

    fn unpack(word: u64) -> Self {
        let field = |position: u32| (word >> (position * CHUNK_BITS)) as u32 & MOST_CHUNKS;
        Self { job: field(2) as u16, front: field(1), back: field(0) }
    }
}

impl Claims {
    /// Starts the copy `job`, once the helper has finished with the one before.
    pub fn open(&self, job: u16, chunks: u32) {
        self.helped.store(0, Relaxed);
        self.unclaimed.store(Unclaimed { job, front: 0, back: chunks }.pack(), Release);
    }

    fn claim(&self, job: u16, take: impl Fn(Unclaimed) -> Unclaimed) -> Option<Unclaimed> {
        let step = |word| {
            let left = Unclaimed::unpack(word);
            (left.job == job && left.front < left.back).then(|| take(left).pack())
        };
        self.unclaimed.fetch_update(AcqRel, Acquire, step).ok().map(Unclaimed::unpack)
    }

    /// The initiator's next chunk.
    pub fn claim_front(&self, job: u16) -> Option<u32> {
        self.claim(job, |left| Unclaimed { front: left.front + 1, ..left }).map(|left| left.front)
    }

    /// The helper's next chunk, which it must end with [`report`](Self::report).
    pub fn claim_back(&self, job: u16) -> Option<u32> {
        self.claim(job, |left| Unclaimed { back: left.back - 1, ..left }).map(|left| left.back - 1)
    }

    /// Ends one of the helper's chunks. After a failure it claims no more.
    pub fn report(&self, succeeded: bool) {
        // Releases the copied bytes to `outcome`.
        self.helped.fetch_add(if succeeded { 1 } else { HELPER_FAILED + 1 }, Release);
    }

    /// Lets the helper claim no more, and returns the first chunk of those that it has.
    pub fn close(&self, job: u16) -> u32 {
        self.claim(job, |left| Unclaimed { front: left.back, ..left });
        Unclaimed::unpack(self.unclaimed.load(Acquire)).back
    }

    /// Once the helper has ended the `claimed` chunks that it had, whether they all succeeded.
    pub fn outcome(&self, claimed: u32) -> Option<bool> {
        let helped = self.helped.load(Acquire);
        (helped & !HELPER_FAILED >= u64::from(claimed)).then_some(helped & HELPER_FAILED == 0)
    }
}
