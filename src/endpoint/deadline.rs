//! When to give up.

use std::time::{Duration, Instant};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Deadline(pub Instant);

impl Deadline {
    /// So long from now, or never.
    pub fn after(timeout: Option<Duration>) -> Self {
        const CENTURY: Duration = Duration::from_secs(100 * 365 * 24 * 60 * 60);
        Self(Instant::now() + timeout.unwrap_or(CENTURY))
    }

    /// This, or `interval` from now if that is sooner.
    pub fn at_most(self, interval: Duration) -> Self {
        self.min(Self::after(Some(interval)))
    }

    pub fn has_passed(self) -> bool {
        Instant::now() >= self.0
    }

    pub fn left(self) -> Duration {
        self.0.saturating_duration_since(Instant::now())
    }
}
