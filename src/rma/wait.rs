//! How a call waits: it polls, then yields between polls, and then sleeps.

use std::cell::Cell;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::compiler_fence;
use std::time::{Duration, Instant};

use super::Client;
use crate::sys::interruption;
use crate::sys::sync::GRACE;
use crate::sys::wait_queue::WaitQueue;

const SPIN: Duration = Duration::from_micros(50);
const YIELD: Duration = Duration::from_micros(500);
const POLLS_PER_CLOCK_READING: u32 = 16;

/// A sleeper looks at its condition this often, for those that also depend on the time.
pub const LONGEST_SLEEP: Duration = Duration::from_secs(1);

thread_local! {
    static IS_BETWEEN_POLLS: Cell<bool> = const { Cell::new(false) };
}

/// Whether this thread is yielding or sleeping in a wait, and so holds none of the library's locks.
/// It is for a signal handler that has interrupted the thread.
pub fn is_between_polls() -> bool {
    IS_BETWEEN_POLLS.get()
}

fn between_polls<T>(rest: impl FnOnce() -> T) -> T {
    let mark = |value| {
        compiler_fence(SeqCst);
        IS_BETWEEN_POLLS.set(value);
        compiler_fence(SeqCst);
    };
    mark(true);
    let result = rest();
    mark(false);
    result
}

/// Polls `client` and repeats `attempt`, until that gives a value or `timeout` has passed.
///
/// `waiters` must be woken by whatever `attempt` waits for. `attempt` is told whether the wait has
/// been long enough for a closer look at why.
pub fn poll_until<T>(
    client: &impl Client,
    waiters: &WaitQueue,
    timeout: Option<Duration>,
    attempt: impl FnMut(bool) -> Option<T>,
) -> Option<T> {
    poll_until_every(client, waiters, (timeout, LONGEST_SLEEP), attempt)
}

/// [`poll_until`] for something that may also happen with no waking. It never sleeps for longer than
/// `period`, and the `attempt` before each sleep is told to look closely.
pub fn poll_until_every<T>(
    client: &impl Client,
    waiters: &WaitQueue,
    (timeout, period): (Option<Duration>, Duration),
    mut attempt: impl FnMut(bool) -> Option<T>,
) -> Option<T> {
    let worker = client.worker();
    let (mut started, mut idle_since, mut reviewed) = (None, None, None);
    let mut polls = 0_u32;
    loop {
        worker.note_polling();
        if client.progress() {
            idle_since = None;
        }
        if let Some(value) = attempt(false) {
            return Some(value);
        }
        polls = polls.wrapping_add(1);
        if !(worker.crowding.is_crowded()
            || timeout.is_some()
            || polls.is_multiple_of(POLLS_PER_CLOCK_READING))
        {
            continue;
        }
        let now = Instant::now();
        let started = *started.get_or_insert(now);
        // Other traffic may keep the wait awake, and it must still look into its own case.
        if now - *reviewed.get_or_insert(now) > LONGEST_SLEEP / 8 {
            reviewed = Some(now);
            if let Some(value) = attempt(true) {
                return Some(value);
            }
        }
        if timeout.is_some_and(|timeout| now - started >= timeout) {
            return None;
        }
        match now - *idle_since.get_or_insert(now) {
            idle if idle < SPIN && !worker.crowding.is_crowded() => {}
            idle if idle < SPIN || (idle < YIELD && !worker.crowding.is_over_quota()) => {
                between_polls(|| worker.crowding.yield_now());
            }
            _ => {
                let deadline = timeout.map(|timeout| started + timeout);
                match sleep(client, waiters, (deadline, period), &mut attempt) {
                    Some(value) => return Some(value),
                    None => idle_since = None,
                }
            }
        }
    }
}

/// Sleeps until something happens, the `deadline` has passed, or `attempt` succeeds.
#[cold]
fn sleep<T>(
    client: &impl Client,
    waiters: &WaitQueue,
    (deadline, period): (Option<Instant>, Duration),
    attempt: &mut dyn FnMut(bool) -> Option<T>,
) -> Option<T> {
    let waiter = waiters.join();
    client.worker().wakeup().hand_over();
    // The first sleep is short, because a waker's fence is a light one.
    let mut limit = GRACE.min(period);
    loop {
        if let Some(value) = attempt(true) {
            return Some(value);
        }
        let left = deadline
            .map_or(Some(limit), |deadline| deadline.checked_duration_since(Instant::now()))?;
        if between_polls(|| waiter.sleep(limit.min(left))) {
            return None;
        }
        limit = period.min(interruption::longest_sleep());
    }
}
