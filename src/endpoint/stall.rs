//! Noticing that something has gone on for too long, so that it can be said once.

use std::time::{Duration, Instant};

/// A condition that is looked at now and then.
#[derive(Default)]
pub struct Stall {
    since: Option<Instant>,
    is_reported: bool,
}

impl Stall {
    /// The condition has ended.
    pub fn clear(&mut self) {
        *self = Self::default();
    }

    /// The condition holds. Gives for how long it has been seen to.
    pub fn age(&mut self) -> Duration {
        self.since.get_or_insert_with(Instant::now).elapsed()
    }

    pub fn is_reported(&self) -> bool {
        self.is_reported
    }

    /// The condition holds. True once, when it has for `timeout`.
    pub fn is_due(&mut self, timeout: Duration) -> bool {
        self.age() >= timeout && !std::mem::replace(&mut self.is_reported, true)
    }
}

/// Counts that rise while our operations move.
#[derive(Clone, Copy, Default)]
pub struct Progress {
    /// The records that the link has taken, and the transfers that it has finished.
    pub steps: u64,
    /// The link's position up to which the peer's host has acknowledged.
    pub acknowledged: u64,
    /// The bytes that have come in.
    pub received: u64,
}

impl Progress {
    /// Whether there has been progress since `earlier`. Incoming bytes count only if an answer
    /// `is_awaited`, which may be among them or behind them.
    pub fn is_past(self, earlier: Self, is_awaited: bool) -> bool {
        /// A peer cannot hold a caller for ever by trickling single bytes.
        const LEAST: u64 = 1 << 10;
        self.steps > earlier.steps
            || self.acknowledged >= earlier.acknowledged + LEAST
            || (is_awaited && self.received >= earlier.received + LEAST)
    }
}
