//! Waking a peer whose provider has no descriptor to sleep on, and which therefore polls ever more
//! rarely while it is idle.

use std::mem;
use std::time::Duration;

use rustix::time::{ClockId, clock_gettime};

use crate::transport::WakePeer;

/// After so long without a frame, a peer's pauses have grown to a millisecond.
const IDLE: Duration = Duration::from_millis(4);

/// Each wake-up is a system call, so a rank that sends to thousands of peers wakes only so many in
/// each [`IDLE`]. The others find their frames at their next poll.
const MOST_IN_A_ROW: u8 = 32;

/// A clock that is cheap enough to read at each post.
pub fn coarse_now() -> Duration {
    clock_gettime(ClockId::MonotonicCoarse).try_into().unwrap_or_default()
}

/// Limits the wake-ups of all peers together.
#[derive(Default)]
pub struct WakeBudget {
    since: Duration,
    spent: u8,
}

impl WakeBudget {
    pub fn spend(&mut self, now: Duration) -> bool {
        if now.saturating_sub(self.since) > IDLE {
            *self = Self { since: now, spent: 0 };
        }
        self.spent = self.spent.saturating_add(1);
        self.spent <= MOST_IN_A_ROW
    }
}

pub struct Waker {
    pub wake: WakePeer,
    pub last_send: Duration,
}

impl Waker {
    /// Notes a send, and says whether the peer may have been idle before it.
    pub fn note_send(&mut self, now: Duration) -> bool {
        now.saturating_sub(mem::replace(&mut self.last_send, now)) > IDLE
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_stream_wakes_nobody_and_a_broadcast_only_a_few() {
        let mut waker = Waker { wake: std::sync::Arc::new(|| ()), last_send: Duration::ZERO };
        let wakes = [1, 2, 3, 5, 6].map(|periods| waker.note_send(IDLE * periods));
        assert_eq!(wakes, [false, false, false, true, false]);

        let mut budget = WakeBudget::default();
        let mut woken = |periods| (0..1000).filter(|_| budget.spend(IDLE * periods)).count();
        assert_eq!([2, 3, 4].map(&mut woken), [32, 0, 32]);
    }
}
