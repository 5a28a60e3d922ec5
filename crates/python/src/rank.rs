//! What a job shares with its regions, which keep it alive: making calls, and leaving.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};
use std::{mem, thread};

use photon::ErrorKind;
use pyo3::prelude::*;

use crate::error::{OrRaise, raise};
use crate::slot::{Slot, lock};
use crate::wait::{DropsDetached, interruptible, is_in_signal_handler, on_helper_thread};

pub struct Rank {
    job: Slot<DropsDetached<photon::Job>>,
    /// The regions that Python has dropped while a transfer was still using them. They are declared
    /// after the job, whose end ends those transfers.
    retired: Mutex<Vec<photon::Region>>,
    has_left: AtomicBool,
}

fn finalized(py: Python<'_>) -> PyErr {
    raise(py, ErrorKind::Disconnected, "the job has been finalized")
}

impl Rank {
    pub fn new(job: photon::Job) -> Self {
        Self {
            job: Slot::new(DropsDetached::new(job)),
            retired: Mutex::default(),
            has_left: AtomicBool::new(false),
        }
    }

    /// Makes a call without the GIL, which a signal or a finalize can end.
    pub fn call<T: Send>(
        &self,
        py: Python<'_>,
        call: impl FnOnce(&photon::Job) -> photon::Result<T> + Send,
    ) -> PyResult<T> {
        let job = self.job.get(py).ok_or_else(|| finalized(py))?;
        match interruptible(py, move || call(&job))? {
            Err(error) if error.kind() == ErrorKind::Unavailable && self.job.get(py).is_none() => {
                Err(finalized(py))
            }
            outcome => outcome.or_raise(py),
        }
    }

    /// Waits until no transfer uses `region`, unless there is no job left to wait with.
    pub fn wait_unused(&self, py: Python<'_>, region: &mut photon::Region) -> PyResult<()> {
        let Some(job) = self.job.get(py) else { return Ok(()) };
        interruptible(py, move || drop(job.wait_unused(region)))
    }

    /// Waits until no transfer uses `region`, and then ends the peers' access to it. If there is no
    /// job left, its end does that.
    pub fn revoke(&self, py: Python<'_>, region: &mut photon::Region) -> PyResult<()> {
        self.wait_unused(py, region)?;
        if let Some(_job) = self.job.get(py) {
            py.detach(|| region.revoke());
        }
        Ok(())
    }

    /// Drops `region`. If a transfer is still using it after `patience`, that is put off until a
    /// later flush or barrier, so a peer that is stopped cannot hold up a Python destructor.
    pub fn release(&self, py: Python<'_>, mut region: photon::Region, patience: Duration) {
        let is_unused = match self.job.get(py) {
            Some(job) => {
                let (deadline, region) = (Instant::now() + patience, &mut region);
                py.detach(move || {
                    photon::interruptible(
                        || Instant::now() >= deadline,
                        || job.wait_unused(region).is_ok(),
                    )
                })
            }
            None => self.has_left.load(Relaxed),
        };
        match is_unused {
            true => py.detach(|| drop(region)),
            false => lock(py, &self.retired).push(region),
        }
    }

    pub fn release_retired(&self, py: Python<'_>) {
        let retired = mem::take(&mut *lock(py, &self.retired));
        retired.into_iter().for_each(|region| self.release(py, region, Duration::ZERO));
    }

    pub fn finalize(&self, py: Python<'_>) -> PyResult<()> {
        let Some(job) = self.job.take(py) else { return Ok(()) };
        // The child of a fork has nothing to leave. Under a signal handler lies a call that still has
        // the job, and that finalizes it by letting go.
        if job.interrupt_waits().is_err() || is_in_signal_handler() {
            return Ok(());
        }
        let left = on_helper_thread(py, move || once_unshared(job).into_inner().finalize())?;
        self.has_left.store(true, Relaxed);
        self.release_retired(py);
        left.or_raise(py)
    }
}

/// Waits for the calls on other threads to return.
fn once_unshared<T>(mut shared: Arc<T>) -> T {
    loop {
        match Arc::try_unwrap(shared) {
            Ok(value) => return value,
            Err(still_shared) => shared = still_shared,
        }
        thread::sleep(Duration::from_millis(1));
    }
}
