//! A running rank: the engine, the thread that keeps it moving, and the calls that block.

#![forbid(unsafe_code)]

mod driver;
mod startup;
mod station;
mod waiting;

use std::sync::Arc;
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use parking_lot::Mutex;

pub use self::startup::start;
pub use self::station::Station;
use crate::log;
use crate::memory::Registry;
use crate::protocol::Engine;
use crate::transport::Transport;

/// Everything that exists between `photon_init` and `photon_finalize`.
pub struct Runtime {
    /// The calls that do not block are the engine's.
    pub engine: Engine<Station>,
    registry: &'static Registry,
    timeout: Duration,
    /// There are more ranks on this host than processors for them.
    crowded: bool,
    driver: Mutex<Option<JoinHandle<()>>>,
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
            thread::yield_now();
        }
    }

    /// Applies the puts that have arrived. A sender may have told us by other means that its put
    /// is complete, and so that its target may be unregistered.
    pub fn apply_arrivals(&self) {
        const PATIENCE: Duration = Duration::from_millis(100);
        // An allocator's hook on that thread may have been reached with a peer's lock held.
        if driver::is_this_thread() {
            return;
        }
        let mut since = None;
        let mut keep_trying = || {
            thread::yield_now();
            since.get_or_insert_with(Instant::now).elapsed() < PATIENCE
        };
        // One end of a new link can use it a moment before the other has it.
        while self.engine.host().transport.has_unheard_peer() && keep_trying() {}
        self.engine.apply_arrivals(keep_trying);
    }

    /// Makes the calls that are blocked, and any that would block, fail.
    pub fn evict(&self) {
        self.engine.host().evict();
    }

    /// Sends what was accepted, for as long as the time-out allows, and says goodbye.
    pub fn take_leave(&self) {
        self.engine.waive_credits();
        if !self.wait_until_sent()
            && let Some(peer) = self.engine.unsent()
        {
            let seconds = self.timeout.as_secs_f64();
            log!(Warn, "leaving with operations that rank {peer} has not taken in {seconds} s");
        }
        self.engine.say_farewell();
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
            // The thread catches its own panics.
            let _ = driver.join();
        }
    }
}
