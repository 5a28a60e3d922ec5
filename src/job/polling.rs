//! What a call does that polls and finds nothing.

use std::cell::Cell;
use std::thread;
use std::time::{Duration, Instant};

use super::{Awaited, Job};
use crate::log::{self, Level, Stuck};

/// Tells when the program has polled in vain for long enough to say what for.
#[derive(Default)]
pub struct Polling {
    /// When the program's activity was last measured, and what it was.
    latest: Option<(Instant, u64)>,
    stuck: Stuck,
}

impl Job {
    /// A poll for what is `awaited` has found nothing. Another rank may need this processor to
    /// change that.
    #[inline]
    pub fn found_nothing(&self, awaited: impl FnOnce() -> Awaited) {
        if log::enabled(Level::Info) && self.has_polled_in_vain() {
            self.explain(awaited());
        }
        if self.worker.is_crowded {
            self.give_way();
        }
    }

    /// True once, when the program has for a long time neither posted nor taken anything.
    #[cold]
    fn has_polled_in_vain(&self) -> bool {
        const PERIOD: Duration = Duration::from_millis(100);
        let Some(mut polling) = self.polling.try_lock() else { return false };
        if polling.latest.is_some_and(|(at, _)| at.elapsed() < PERIOD) {
            return false;
        }
        let reports = self.known_ranks().filter_map(|it| self.report_on(it));
        let activity = reports.map(|report| report.activity()).fold(0, u64::wrapping_add);
        if polling.latest.replace((Instant::now(), activity)).map(|it| it.1) != Some(activity) {
            polling.stuck = Stuck::default();
        }
        polling.stuck.is_due()
    }

    /// Yields once the empty polls have cost about as much as that will, and ever more rarely while
    /// nobody else wants the processor.
    #[inline(never)]
    fn give_way(&self) {
        const USUAL_PERIOD: u32 = 64;
        const LONGEST_PERIOD: u32 = 1024;
        const UNCONTESTED: Duration = Duration::from_micros(3);
        thread_local! {
            /// The polls until the next yield, and between the last two.
            static POLLS: Cell<(u32, u32)> = const { Cell::new((0, 0)) };
        }
        if !self.worker.is_cheap_to_poll() {
            return thread::yield_now();
        }
        POLLS.with(|polls| match polls.get() {
            (0, period) => {
                let since = Instant::now();
                thread::yield_now();
                let period = if since.elapsed() < UNCONTESTED { 2 * period } else { 0 };
                let period = period.clamp(USUAL_PERIOD, LONGEST_PERIOD);
                polls.set((period, period));
            }
            (left, period) => polls.set((left - 1, period)),
        });
    }
}
