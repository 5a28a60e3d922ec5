//! Noticing that a polling thread shares its processor with the one that it waits for.
//!
//! That can begin at any time, as when the system moves two ranks onto one processor. So a thread
//! that has long polled in vain yields, and times that to see whether another wanted to run.

use std::cell::Cell;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;
use std::thread;
use std::time::{Duration, Instant};

use crate::sys::thread::has_been_displaced;
use crate::sys::thread_slot::ThreadSlot;

/// The empty polls before a yield: some 30 µs of them, or as many as a yield costs.
const PATIENT: u32 = 2048;
const IMPATIENT: u32 = 64;

/// A poll that asks the kernel or a device counts as so many.
const SLOW_POLL: u32 = IMPATIENT;

/// Such a poll may take 50 ns or 5 µs, so a patient thread goes by the clock, which it reads once in
/// so many. A yield within a round trip would delay the answer.
const POLLS_PER_LOOK: u32 = 16;
const PATIENCE: Duration = Duration::from_micros(30);

/// A round trip may take longer than that, so each yield that finds nobody to run doubles the
/// patience, so many times.
const MOST_DOUBLINGS: u32 = 5;

thread_local! {
    /// When this thread first looked at the clock in its current run of empty polls.
    static FIRST_LOOK: Cell<Option<Instant>> = const { Cell::new(None) };
}

/// A yield that takes less has found nobody to run. One that takes more has let a thread compute,
/// and yielding sooner would only give that one more of our time.
const BRIEF_TURN: std::ops::Range<Duration> = Duration::from_micros(3)..Duration::from_micros(500);

/// After so many yields in a row that were no brief turns, the processor counts as ours again.
const YIELDS_TO_FORGET: u32 = 4;

/// Whether a worker's threads should give their processors up when they have nothing to do.
#[derive(Default)]
pub struct Crowding {
    /// The host had more ranks than processors when the job began.
    is_known: bool,
    /// The ranks could use more processor time than their cgroup allows.
    is_over_quota: bool,
    /// How many more yields it takes to forget the latest brief turn.
    memory: AtomicU32,
    /// How many yields in a row have found nobody to run, up to [`MOST_DOUBLINGS`].
    idle_yields: AtomicU32,
}

impl Crowding {
    /// That of a host which has more busy threads than processors, if that `is_known`.
    pub fn new(is_known: bool) -> Self {
        let memory = AtomicU32::new(if is_known { YIELDS_TO_FORGET } else { 0 });
        Self { is_known, memory, ..Self::default() }
    }

    /// That of ranks which could use more processor time than their cgroup allows.
    pub fn over_quota() -> Self {
        Self { is_over_quota: true, ..Self::new(true) }
    }

    /// Whether a wait should sleep rather than go on yielding. With a processor to spare, a yield
    /// returns at once and uses up the quota as spinning does.
    pub fn is_over_quota(&self) -> bool {
        self.is_over_quota
    }

    /// Whether a wait should yield rather than spin.
    #[inline(always)]
    pub fn is_crowded(&self) -> bool {
        self.is_known || self.memory.load(Relaxed) > 0
    }

    /// A poll has found something.
    #[inline(always)]
    pub fn note_success(&self) {
        ThreadSlot::own().empty_polls.store(0, Relaxed);
    }

    /// A poll has found nothing. It `is_cheap` if it has only read memory.
    #[inline(always)]
    pub fn note_empty_poll(&self, is_cheap: bool) {
        let polls = &ThreadSlot::own().empty_polls;
        let count = polls.load(Relaxed) + if is_cheap { 1 } else { SLOW_POLL };
        polls.store(count, Relaxed);
        let is_over = match is_cheap || self.is_crowded() {
            true => count >= IMPATIENT && count >= self.patience(),
            false => self.has_polled_for_long(count / SLOW_POLL),
        };
        if is_over {
            polls.store(0, Relaxed);
            self.yield_now();
        }
    }

    #[inline(always)]
    fn patience(&self) -> u32 {
        match self.memory.load(Relaxed) {
            0 if self.is_known => PATIENT / 2,
            0 => PATIENT,
            _ => IMPATIENT,
        }
    }

    /// Lets another thread run, and learns from how long that takes.
    #[cold]
    pub fn yield_now(&self) {
        let since = Instant::now();
        thread::yield_now();
        let turn = since.elapsed();
        // In a sandbox the call itself may take that long.
        let has_run_another = turn > BRIEF_TURN.start && (cfg!(miri) || has_been_displaced());
        self.learn(if has_run_another { turn } else { Duration::ZERO });
    }

    fn learn(&self, turn: Duration) {
        let is_wanted = BRIEF_TURN.contains(&turn) || (self.is_known && turn > BRIEF_TURN.start);
        let before = self.memory.load(Relaxed);
        let after = if is_wanted { YIELDS_TO_FORGET } else { before.saturating_sub(1) };
        if after != before {
            self.memory.store(after, Relaxed);
        }
        let before = self.idle_yields.load(Relaxed);
        let after = if turn.is_zero() { MOST_DOUBLINGS.min(before + 1) } else { 0 };
        if after != before {
            self.idle_yields.store(after, Relaxed);
        }
    }

    fn patience_by_the_clock(&self) -> Duration {
        PATIENCE * (1 << self.idle_yields.load(Relaxed))
    }

    /// Whether so many slow `polls` in a row have used up this thread's patience.
    #[inline]
    fn has_polled_for_long(&self, polls: u32) -> bool {
        if polls == POLLS_PER_LOOK {
            FIRST_LOOK.set(Some(Instant::now()));
        }
        polls > POLLS_PER_LOOK
            && polls.is_multiple_of(POLLS_PER_LOOK)
            && FIRST_LOOK.get().is_none_or(|since| since.elapsed() >= self.patience_by_the_clock())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_brief_turns_of_another_thread_show_crowding_and_it_passes() {
        let crowding = Crowding::default();
        let after = |micros: &[u64]| {
            micros.iter().for_each(|&it| crowding.learn(Duration::from_micros(it)));
            (crowding.is_crowded(), crowding.patience())
        };
        assert_eq!(after(&[0, 3000]), (false, PATIENT));
        assert_eq!(after(&[30]), (true, IMPATIENT));
        assert_eq!(after(&[0, 0, 0, 5, 0, 0, 3000]), (true, IMPATIENT));
        assert_eq!(after(&[0]), (false, PATIENT));
    }

    #[test]
    fn patience_grows_while_nobody_else_wants_the_processor() {
        let crowding = Crowding::default();
        let patience = [0, 0, 0, 0, 0, 0, 3000].map(|micros| {
            crowding.learn(Duration::from_micros(micros));
            crowding.patience_by_the_clock().as_micros()
        });
        assert_eq!(patience, [60, 120, 240, 480, 960, 960, 30]);
    }
}
