//! A running rank: the engine, the thread that keeps it moving, and the calls that block.

#![forbid(unsafe_code)]

mod awaited;
mod driver;
mod selection;
mod startup;
mod station;
mod survey;
mod waiting;

use std::cell::Cell;
use std::sync::Arc;
use std::thread;
use std::time::{Duration, Instant};

pub use self::driver::is_progress_thread;
pub use self::startup::{Wishes, check_size, start};
pub use self::station::Station;
pub use self::survey::survey;
use crate::log::Level;
use crate::memory::{Pool, Registry};
use crate::protocol::Engine;
use crate::sys::lock::Lock;
use crate::sys::thread::Thread;
use crate::transport::Device;
use crate::{Rank, log};

/// Everything that exists between `photon_init` and `photon_finalize`.
pub struct Runtime {
    /// The calls that do not block are the engine's.
    pub engine: Engine<Station>,
    /// Declared after the engine, whose links may be using its memory.
    pub pool: Pool,
    /// What this rank sends to other hosts through.
    pub device: Device,
    registry: &'static Registry,
    timeout: Duration,
    /// There are more ranks on this host than processors for them.
    crowded: bool,
    driver: Lock<Option<Thread>>,
}

impl Runtime {
    /// Notes that the application is polling, so that the progress thread keeps out of its way.
    #[inline]
    pub fn attend(&self) {
        self.engine.host().attend();
    }

    /// A poll has found nothing. Another rank may need this processor to change that.
    #[inline]
    pub fn found_nothing(&self) {
        if self.crowded {
            self.give_way();
        }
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
        if !self.engine.host().transports.are_cheap_to_poll() {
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

    /// Applies the puts that have arrived. A sender may have told us by other means that its put
    /// is complete, and so that its target may be unregistered.
    pub fn apply_arrivals(&self) {
        const PATIENCE: Duration = Duration::from_millis(100);
        let mut since = None;
        let mut keep_trying = || {
            thread::yield_now();
            since.get_or_insert_with(Instant::now).elapsed() < PATIENCE
        };
        // One end of a new link can use it a moment before the other has it.
        let transports = &self.engine.host().transports;
        while transports.iter().any(|transport| transport.has_unheard_peer()) && keep_trying() {}
        self.engine.apply_arrivals(keep_trying);
    }

    /// Makes the calls that are blocked, and any that would block, fail.
    pub fn evict(&self) {
        self.engine.host().evict();
    }

    /// Sends what was accepted, for as long as the time-out allows, and says goodbye.
    fn take_leave(&self) {
        /// Nothing depends on a farewell but the words of a peer's errors.
        const FOR_FAREWELLS: Duration = Duration::from_secs(1);
        let deadline = Instant::now() + self.timeout;
        self.engine.waive_credits();
        if let Some(peer) = self.wait_until_sent().or_else(|| self.wait_until_flushed(deadline)) {
            let seconds = self.timeout.as_secs_f64();
            log!(Warn, "leaving with operations that rank {peer} has not taken in {seconds} s");
        }
        self.log_counts();
        self.engine.say_farewell();
        self.wait_until_flushed(deadline.min(Instant::now() + FOR_FAREWELLS));
    }

    fn log_counts(&self) {
        for peer in (0..self.engine.size() as Rank).filter(|_| log::enabled(Level::Info)) {
            if let Some(standing) = self.engine.standing(peer) {
                log!(Info, "rank {peer}: {standing}");
            }
        }
    }

    /// Leaves the job as the process exits. Other threads may still be in calls.
    pub fn exit(&self) {
        self.take_leave();
        self.engine.host().transports.iter().for_each(|transport| transport.halt());
    }

    /// Leaves the job. No other call may be under way.
    pub fn finalize(self: Arc<Self>) {
        let deadline = Instant::now() + self.timeout;
        self.take_leave();
        self.apply_arrivals();
        // The progress thread is still needed here, to notice a peer that dies in our memory.
        if !self.registry.clear(Some(deadline)) {
            log!(
                Warn,
                "leaving while a stopped peer is in the middle of a copy to or from our memory"
            );
        }
        self.stop_driver();
    }

    fn stop_driver(&self) {
        self.engine.host().stop();
        if let Some(driver) = self.driver.lock().take() {
            driver.join();
        }
    }
}
