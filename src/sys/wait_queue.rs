//! A futex on which threads sleep until another thread wakes them all.

use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU32};
use std::time::Duration;

use rustix::thread::futex::{self, Flags, Timespec};

/// The threads that are asleep, or about to be.
#[derive(Default)]
pub struct WaitQueue {
    /// Some thread has called `join` since the last wake-up.
    wanted: AtomicBool,
    wakings: AtomicU32,
}

/// A thread's notice that it may sleep. It then looks at its condition once more, and sleeps.
pub struct Waiter<'a> {
    sleepers: &'a WaitQueue,
    wakings: u32,
}

impl WaitQueue {
    /// Wakes every sleeper. It costs one load if there is none.
    #[inline]
    pub fn wake(&self) {
        if self.wanted.load(Relaxed) {
            self.wake_regardless();
        }
    }

    /// Wakes every sleeper, including any that is only now joining.
    #[cold]
    pub fn wake_regardless(&self) {
        self.wanted.store(false, SeqCst);
        self.wakings.fetch_add(1, SeqCst);
        let _ = futex::wake(&self.wakings, Flags::PRIVATE, i32::MAX as u32);
    }

    /// Whether any thread may be asleep.
    pub fn has_any(&self) -> bool {
        self.wanted.load(Relaxed)
    }

    /// Asks to be woken.
    pub fn join(&self) -> Waiter<'_> {
        // The count is read first. A waker that then clears `wanted` also changes the count, so the
        // futex wait returns at once.
        let wakings = self.wakings.load(SeqCst);
        self.wanted.store(true, SeqCst);
        Waiter { sleepers: self, wakings }
    }
}

impl Waiter<'_> {
    /// Sleeps for `at_most`, unless there is or has been a waking. Says whether there has.
    pub fn sleep(&self, at_most: Duration) -> bool {
        let (wakings, timeout) = (&self.sleepers.wakings, Timespec::try_from(at_most).ok());
        let _ = futex::wait(wakings, Flags::PRIVATE, self.wakings, timeout.as_ref());
        wakings.load(SeqCst) != self.wakings
    }
}
