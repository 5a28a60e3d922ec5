//! Ending a job's waits early, as a language's runtime must to answer Ctrl-C.

use super::{Job, Region, Result};
use crate::sys::interruption;

/// Runs `calls`, and lets `should_stop` end the waits of the [`Job`] calls among them.
///
/// A wait that has begun to sleep asks it on this thread, with no lock held: after a signal, and
/// otherwise at least every 50 ms. If it says so, the call fails with
/// [`Interrupted`](crate::ErrorKind::Interrupted). What the call has started carries on, so an
/// atomic may still be applied, and the rank still counts as having joined a collective.
///
/// [`Job::init`], [`Job::finalize`] and the drop of a region do not ask it.
///
/// ```
/// # let job = photon::Job::init()?;
/// let error = photon::interruptible(|| true, || job.wait()).unwrap_err();
/// assert_eq!(error.kind(), photon::ErrorKind::Interrupted);
/// # Ok::<(), photon::Error>(())
/// ```
pub fn interruptible<T>(should_stop: impl Fn() -> bool, calls: impl FnOnce() -> T) -> T {
    interruption::with_check(&should_stop, calls)
}

impl Job {
    /// Waits until this rank's puts and gets that use `region` have ended, well or badly. Dropping the
    /// region does that too, but this can be interrupted.
    pub fn wait_unused(&self, region: &mut Region) -> Result<()> {
        self.call(|state| region.wait_unused(state))
    }

    /// Makes the calls that are waiting on other threads fail with
    /// [`Unavailable`](crate::ErrorKind::Unavailable), and any later one that would wait. It is for
    /// a program that needs those threads to let go of the job, so as to finalize it.
    pub fn interrupt_waits(&self) -> Result<()> {
        self.call(|state| {
            state.job.interrupt_waits();
            Ok(())
        })
    }
}
