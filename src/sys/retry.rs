//! Trying again what may pass.

use std::time::{Duration, Instant};

use super::thread;

/// How long one attempt to connect may go unanswered before it is made afresh. The kernel's own
/// repeats grow so far apart that they would miss the end of an outage.
pub const CONNECT_TIMEOUT: Duration = Duration::from_millis(2500);

/// The pause before the next attempt, which grows with the time already `spent`.
pub fn pause_after(spent: Duration) -> Duration {
    (spent / 8).clamp(Duration::from_millis(1), Duration::from_millis(500))
}

/// When to give up on the first of `count` addresses, so that each has a turn before `deadline`.
pub fn end_of_turn(deadline: Instant, count: usize) -> Instant {
    let now = Instant::now();
    now + (deadline.saturating_duration_since(now) / count.max(1) as u32).min(CONNECT_TIMEOUT)
}

/// Repeats `attempt` until `deadline`, for as long as it fails in a way that `may_pass`.
pub fn until<T, E>(
    deadline: Instant,
    may_pass: impl Fn(&E) -> bool,
    mut attempt: impl FnMut() -> Result<T, E>,
) -> Result<T, E> {
    let start = Instant::now();
    loop {
        let error = match attempt() {
            Err(error) if may_pass(&error) => error,
            outcome => return outcome,
        };
        let pause = pause_after(start.elapsed());
        let left = deadline.saturating_duration_since(Instant::now());
        // An attempt with almost no time would replace the real cause with a time-out.
        if left < 2 * pause {
            thread::sleep(left);
            return Err(error);
        }
        thread::sleep(pause);
    }
}
