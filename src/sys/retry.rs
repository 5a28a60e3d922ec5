//! Retrying operations whose failure may be temporary.

use std::io;
use std::time::{Duration, Instant};

use super::poller::Doorbell;
use super::{fd, thread};
use crate::error::{OsError, SetupError};

/// How long one attempt to connect may go unanswered before it is made afresh. The kernel's own
/// repeats grow so far apart that they would miss the end of an outage.
pub const CONNECT_TIMEOUT: Duration = Duration::from_millis(2500);

/// The pause before the next attempt, which grows with the time already `spent`.
pub fn pause_after(spent: Duration) -> Duration {
    (spent / 8).clamp(Duration::from_millis(1), Duration::from_millis(500))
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

/// Repeats `attempt` until `deadline`, for as long as it fails for lack of descriptors.
pub fn while_out_of_descriptors<T>(
    deadline: Instant,
    attempt: impl FnMut() -> io::Result<T>,
) -> io::Result<T> {
    until(deadline, fd::is_descriptor_limit, attempt)
}

/// Waits until `count` more descriptors could be opened. It is for a step that cannot be repeated,
/// or that would not report a shortage.
pub fn wait_for_descriptors(deadline: Instant, count: usize) -> io::Result<()> {
    let open_all = || (0..count).map(|_| Doorbell::new()).collect::<io::Result<Vec<_>>>();
    while_out_of_descriptors(deadline, open_all).map(drop)
}

/// Has `open` open a network library, once enough descriptors are free for that or `deadline` has
/// passed. Such a library hides a shortage, and may even settle for another device because of one.
pub fn once_descriptors_are_free<T>(
    deadline: Instant,
    open: impl FnOnce() -> Result<T, SetupError>,
) -> Result<T, SetupError> {
    const ENOUGH: usize = 16;
    let waited = wait_for_descriptors(deadline, ENOUGH).map_err(OsError::from);
    open().map_err(|error| match waited {
        Ok(()) => error,
        Err(cause) => SetupError(format!("{error}; few descriptors are free: {cause}")),
    })
}
