//! A fence that one thread forces on all the others, so that they need none of their own.

use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, fence};

use rustix::thread::{MembarrierCommand, membarrier};

use super::sync::GRACE;
use super::thread::sleep;

static IS_AVAILABLE: AtomicBool = AtomicBool::new(false);

/// Readies the process for [`fence_all_threads`]. It is quickest while there is one thread.
pub fn prepare() {
    if !(is_available() || cfg!(miri)) {
        let is_registered = membarrier(MembarrierCommand::RegisterPrivateExpedited).is_ok();
        IS_AVAILABLE.store(is_registered, Relaxed);
    }
}

/// Whether [`fence_all_threads`] takes only microseconds.
pub fn is_available() -> bool {
    IS_AVAILABLE.load(Relaxed)
}

/// Acts as a full fence on every thread of the process. Where the system refuses that, it waits
/// for far longer than any processor keeps a store to itself.
pub fn fence_all_threads() {
    fence(SeqCst);
    if !(is_available() && membarrier(MembarrierCommand::PrivateExpedited).is_ok()) {
        IS_AVAILABLE.store(false, Relaxed);
        sleep(10 * GRACE);
    }
    fence(SeqCst);
}
