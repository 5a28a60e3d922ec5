//! Delivering what was sent when the process exits with endpoints open.
//!
//! Other threads keep running during `exit`.

use std::cell::Cell;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::time::Duration;

use super::Endpoint;
use crate::sys::lock::wait_until;
use crate::sys::thread;

static HAS_BEGUN: AtomicBool = AtomicBool::new(false);
static HAS_FINISHED: AtomicBool = AtomicBool::new(false);

thread_local! {
    static IS_EXITING_THREAD: Cell<bool> = const { Cell::new(false) };
}

/// Whether the process is exiting. No endpoint then takes on anything new.
pub fn has_begun() -> bool {
    // An endpoint that `run` does not find was added under a lock after this was set.
    HAS_BEGUN.load(Relaxed)
}

/// Closes the endpoints that `open` gives, all at the same time as `meanwhile` runs.
pub fn run(open: impl FnOnce() -> Vec<Arc<Endpoint>>, meanwhile: impl FnOnce()) {
    IS_EXITING_THREAD.set(true);
    HAS_BEGUN.store(true, SeqCst);
    let closing = open();
    closing.iter().for_each(|endpoint| endpoint.start_closing());
    meanwhile();
    closing.iter().for_each(|endpoint| endpoint.finish_exiting());
    HAS_FINISHED.store(true, Relaxed);
}

/// Keeps a thread from hearing that the exit has closed its endpoint. Many programs answer a failed
/// call with `exit` or `abort`, which would cut the delivery short and change the exit status.
pub fn hold_other_thread() {
    /// The process has normally ended by then. If not, a later destructor may be joining the
    /// thread.
    const REST_OF_EXIT: Duration = Duration::from_secs(2);
    if has_begun() && !IS_EXITING_THREAD.get() {
        wait_until(|| HAS_FINISHED.load(Relaxed));
        thread::sleep(REST_OF_EXIT);
    }
}

/// The child of a `fork` is not exiting, whatever its parent was doing.
pub fn reset_after_fork() {
    HAS_BEGUN.store(false, Relaxed);
    HAS_FINISHED.store(false, Relaxed);
}
