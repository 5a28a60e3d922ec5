//! A futex on which threads sleep until another thread wakes them all.

use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicU8, AtomicU32};
use std::time::Duration;

use rustix::thread::futex::{self, Flags, Timespec};

/// Some thread has called `join` since the last wake-up.
const SLEEPERS: u8 = 1;
/// See [`WaitQueue::add_observer`].
const OBSERVER: u8 = 2;

/// The threads that are asleep, or about to be.
#[derive(Default)]
pub struct WaitQueue {
    /// Who wants to hear from a waker.
    wanted: AtomicU8,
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
        if self.has_any() {
            self.wake_regardless();
        }
    }

    /// Wakes every sleeper, including any that is only now joining.
    #[cold]
    pub fn wake_regardless(&self) {
        self.wanted.fetch_and(!SLEEPERS, SeqCst);
        self.wakings.fetch_add(1, SeqCst);
        let _ = futex::wake(&self.wakings, Flags::PRIVATE, i32::MAX as u32);
    }

    /// Whether any thread may be asleep.
    #[inline]
    pub fn has_any(&self) -> bool {
        self.wanted.load(Relaxed) & SLEEPERS != 0
    }

    /// Makes [`is_wanted`](Self::is_wanted) true for good. A waker that must also tell something
    /// other than a thread then needs no second load to find that out.
    pub fn add_observer(&self) {
        self.wanted.fetch_or(OBSERVER, SeqCst);
    }

    /// Whether any thread may be asleep, or there is an observer.
    #[inline(always)]
    pub fn is_wanted(&self) -> bool {
        self.wanted.load(Relaxed) != 0
    }

    /// Asks to be woken.
    pub fn join(&self) -> Waiter<'_> {
        // The count is read first. A waker that then clears `wanted` also changes the count, so the
        // futex wait returns at once.
        let wakings = self.wakings.load(SeqCst);
        self.wanted.fetch_or(SLEEPERS, SeqCst);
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
