//! One peer: its state under a lock, and what can be seen of it without the lock.

mod quick;
mod state;

use std::sync::OnceLock;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicU64};

use bitflags::bitflags;

pub use self::state::{Outlook, PeerState};
use super::{Host, Limits};
use crate::Rank;
use crate::memory::Registry;
use crate::sys::lock::{Guard, Lock, poll_lock};
use crate::transport::AnyTripwire;

bitflags! {
    /// What a peer has, as of the last time that its lock was released.
    #[derive(Clone, Copy, PartialEq, Eq)]
    pub struct Summary: u32 {
        const LOCAL_EVENTS = 1;
        const REMOTE_EVENTS = 1 << 1;
        const OFFERS = 1 << 2;
        const ENDED_TRANSFERS = 1 << 3;
        const ENDED_POSTS = 1 << 4;
        /// Work that polling can advance.
        const BUSY = 1 << 5;
        /// Accepted operations that have not finished.
        const UNSENT = 1 << 6;
        /// The link is watched, and nothing is queued ahead of a new operation.
        const CLEAR = 1 << 7;
        const MESSAGES = 1 << 8;
        /// Events that are not known to have arrived, or a failure that a flush should report.
        const UNCONFIRMED = 1 << 9;
    }
}

const ONE_LIVE: u64 = 1 << 32;

const fn bit(flag: Summary) -> u64 {
    flag.bits() as u64
}

#[repr(C, align(128))]
pub struct Peer {
    /// The number of live requests, above the summary.
    published: AtomicU64,
    /// The transport has said that the link has news.
    summoned: AtomicBool,
    /// The peer has been connected more than once, so the tripwire is `later_tripwire`.
    is_reconnected: AtomicBool,
    /// That of the first link. It is read without a lock, and so can never be replaced.
    tripwire: OnceLock<AnyTripwire>,
    state: Lock<PeerState>,
    /// The ids of the keys that our ends of the latest transfers were found under, newest first.
    pub recent_keys: [AtomicU64; 4],
    later_tripwire: Lock<Option<AnyTripwire>>,
}

impl Peer {
    #[cold]
    pub fn new(
        rank: Rank,
        limits: &Limits,
        peer_limit: u32,
        registry: &'static Registry,
    ) -> Box<Self> {
        Box::new(Self {
            published: AtomicU64::new(0),
            summoned: AtomicBool::new(false),
            is_reconnected: AtomicBool::new(false),
            tripwire: OnceLock::new(),
            later_tripwire: Lock::new(None),
            recent_keys: Default::default(),
            state: Lock::new(PeerState::new(rank, limits, peer_limit, registry)),
        })
    }

    pub fn set_tripwire(&self, tripwire: AnyTripwire) {
        if let Err(tripwire) = self.tripwire.set(tripwire) {
            *self.later_tripwire.lock() = Some(tripwire);
            self.is_reconnected.store(true, Release);
        }
    }

    #[inline]
    pub fn summary(&self) -> Summary {
        Summary::from_bits_retain(self.published.load(Acquire) as u32)
    }

    #[inline]
    pub fn live(&self) -> u32 {
        (self.published.load(Acquire) >> 32) as u32
    }

    #[inline(always)]
    pub fn publish(&self, state: &PeerState) -> Summary {
        let summary = state.summary();
        // Releases finished transfers to a caller that sees `remaining` fall.
        self.published.store(u64::from(state.books.live()) * ONE_LIVE + bit(summary), Release);
        summary
    }

    pub fn summon(&self) {
        self.summoned.store(true, Release);
    }

    /// Whether the link may have something that it has not yet been polled for.
    #[inline(always)]
    pub fn has_news(&self) -> bool {
        if self.is_reconnected.load(Relaxed) {
            return self.later_link_has_news();
        }
        self.summoned.load(Relaxed) || self.tripwire.get().is_some_and(|wire| wire.is_tripped())
    }

    /// It never waits, because an allocator's hook may ask. A needless poll does no harm.
    #[cold]
    fn later_link_has_news(&self) -> bool {
        self.summoned.load(Relaxed)
            || self
                .later_tripwire
                .try_lock()
                .is_none_or(|wire| wire.iter().any(|it| it.is_tripped()))
    }

    /// Whether [`has_news`](Self::has_news) follows the peer's own stores, with no poll between.
    #[inline]
    pub fn shares_memory(&self) -> bool {
        matches!(self.tripwire.get(), Some(AnyTripwire::Shm(_)))
    }

    /// Whether polling the link may achieve something.
    #[inline(always)]
    pub fn is_due(&self) -> bool {
        self.summary().contains(Summary::BUSY) || self.has_news()
    }

    #[inline]
    pub fn lock(&self) -> Guard<'_, PeerState> {
        self.state.lock()
    }

    #[inline]
    pub fn try_lock(&self) -> Option<Guard<'_, PeerState>> {
        self.state.try_lock()
    }

    /// See [`poll_lock`].
    #[inline]
    pub fn poll_lock(&self) -> Option<Guard<'_, PeerState>> {
        poll_lock(&self.state)
    }

    pub fn is_locked(&self) -> bool {
        self.state.is_locked()
    }

    /// Polls the link, and says whether anything moved.
    #[inline(always)]
    pub fn service(&self, state: &mut PeerState, host: &impl Host) -> bool {
        if self.summoned.load(Relaxed) {
            self.summoned.swap(false, Acquire);
        }
        state.service(host)
    }
}
