//! A running rank: the engine, the thread that keeps it moving, and the calls that block.

#![forbid(unsafe_code)]

mod awaited;
mod driver;
mod leaving;
mod polling;
mod selection;
mod stalls;
mod startup;
mod station;
mod survey;
mod waiting;

use std::thread;
use std::time::{Duration, Instant};

pub use self::awaited::Awaited;
pub use self::driver::is_progress_thread;
pub use self::leaving::LeavingError;
use self::polling::Polling;
pub use self::startup::{Wishes, check_size, start};
pub use self::station::Station;
pub use self::survey::survey;
use crate::memory::{Pool, Registry};
use crate::protocol::Engine;
use crate::sys::lock::Lock;
use crate::sys::thread::Thread;
use crate::transport::Device;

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
    polling: Lock<Polling>,
}

impl Runtime {
    /// Notes that the application is polling, so that the progress thread keeps out of its way.
    #[inline]
    pub fn attend(&self) {
        self.engine.host().attend();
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

    fn stop_driver(&self) {
        self.engine.host().stop();
        if let Some(driver) = self.driver.lock().take() {
            driver.join();
        }
    }
}
