//! Locks that never allocate, so that an allocator's hook may take them.
//!
//! [`Mutex`] is the standard library's. [`Lock`] can be reset in the child of a `fork`, and releasing
//! it is a plain store. The standard mutex needs an atomic exchange there, which waits for the cache
//! miss of any store to a peer's ring just before it.

use std::cell::Cell;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicU8, AtomicU32};
use std::sync::{MutexGuard, PoisonError, TryLockError};
use std::time::Duration;
use std::{hint, thread};

use rustix::thread::futex::{self, Flags, Timespec};

use super::sync::{GRACE, light_fence};
use super::thread::sleep;

/// The standard library's mutex, without poisoning: the C boundary has turned any panic into an
/// error already, and later calls should still work.
#[derive(Default)]
pub struct Mutex<T>(std::sync::Mutex<T>);

impl<T> Mutex<T> {
    /// An unlocked mutex.
    pub const fn new(value: T) -> Self {
        Self(std::sync::Mutex::new(value))
    }

    /// Waits for the mutex.
    pub fn lock(&self) -> MutexGuard<'_, T> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Takes the mutex unless some thread has it.
    pub fn try_lock(&self) -> Option<MutexGuard<'_, T>> {
        match self.0.try_lock() {
            Ok(guard) => Some(guard),
            Err(TryLockError::Poisoned(poisoned)) => Some(poisoned.into_inner()),
            Err(TryLockError::WouldBlock) => None,
        }
    }
}

/// A value that one thread at a time may use.
pub type Lock<T> = lock_api::Mutex<RawLock, T>;

/// Access to the value in a [`Lock`].
pub type Guard<'a, T> = lock_api::MutexGuard<'a, RawLock, T>;

/// A [`Lock`] that its holder may take again.
pub type ReentrantLock<T> = lock_api::ReentrantMutex<RawLock, parking_lot::RawThreadId, T>;

/// The state of a [`Lock`].
pub struct RawLock {
    /// 1 or 0. Waiters sleep on it.
    held: AtomicU32,
    /// `try_lock` gives way to these, or a polling thread could starve a posting one.
    waiters: AtomicU32,
    /// Roughly how often `lock` has found waiters.
    overtakings: AtomicU8,
}

/// In a process that is bound to one processor, a thread that keeps meeting another at a lock has
/// preempted it, and would go on so for its whole time slice.
const MEETINGS_PER_YIELD: u8 = 32;

impl RawLock {
    /// Lets a waiter run while the lock is free.
    #[cold]
    fn give_way(&self) {
        let count = (self.overtakings.load(Relaxed) + 1) % MEETINGS_PER_YIELD;
        self.overtakings.store(count, Relaxed);
        if count == 0 {
            thread::yield_now();
        }
    }

    #[cold]
    fn lock_contended(&self) {
        const SPINS: u32 = 256;
        self.waiters.fetch_add(1, SeqCst);
        let mut tries = 0_u32;
        while self.held.load(Relaxed) != 0 || self.held.swap(1, Acquire) != 0 {
            if tries < SPINS {
                hint::spin_loop();
            } else {
                // An `unlock` that races with our arrival may miss us, so the first sleep is short.
                let limit = Timespec::try_from(GRACE).ok().filter(|_| tries == SPINS);
                let _ = futex::wait(&self.held, Flags::PRIVATE, 1, limit.as_ref());
            }
            tries = tries.saturating_add(1);
        }
        self.waiters.fetch_sub(1, Relaxed);
    }

    #[cold]
    fn wake_waiter(&self) {
        let _ = futex::wake(&self.held, Flags::PRIVATE, 1);
    }

    /// Unlocks in the child of a `fork`, where the waiters do not exist.
    pub fn reset_after_fork(&self) {
        self.waiters.store(0, Relaxed);
        self.held.store(0, Release);
    }
}

// SAFETY: only a swap that finds `held` 0 takes the lock, and it acquires what `unlock` released.
unsafe impl lock_api::RawMutex for RawLock {
    const INIT: Self =
        Self { held: AtomicU32::new(0), waiters: AtomicU32::new(0), overtakings: AtomicU8::new(0) };

    type GuardMarker = lock_api::GuardSend;

    #[inline(always)]
    fn lock(&self) {
        if self.waiters.load(Relaxed) != 0 {
            self.give_way();
        }
        if self.held.swap(1, Acquire) != 0 {
            self.lock_contended();
        }
    }

    #[inline(always)]
    fn try_lock(&self) -> bool {
        self.waiters.load(Relaxed) == 0 && self.held.swap(1, Acquire) == 0
    }

    #[inline(always)]
    unsafe fn unlock(&self) {
        self.held.store(0, Release);
        light_fence();
        if self.waiters.load(Relaxed) != 0 {
            self.wake_waiter();
        }
    }

    fn is_locked(&self) -> bool {
        self.held.load(Relaxed) != 0
    }
}

/// Unlocks `lock` in the child of a `fork`, and gives it a new `value` without dropping the old.
///
/// # Safety
/// The process must have one thread, which does not hold the lock.
pub unsafe fn replace_after_fork<T>(lock: &Lock<T>, value: T) {
    // SAFETY: whoever held the lock is gone, and what it left half done is never read.
    unsafe {
        lock.raw().reset_after_fork();
        lock.data_ptr().write(value);
    }
}

/// `try_lock` for a caller that will keep trying.
#[inline(always)]
pub fn poll_lock<T>(lock: &Lock<T>) -> Option<Guard<'_, T>> {
    let guard = lock.try_lock();
    if guard.is_none() {
        note_missed_lock();
    }
    guard
}

/// A caller that polls has found a lock held. This yields now and then, for the holder's sake.
#[cold]
#[inline(never)]
pub fn note_missed_lock() {
    thread_local! {
        static MISSES: Cell<u8> = const { Cell::new(0) };
    }
    MISSES.set((MISSES.get() + 1) % MEETINGS_PER_YIELD);
    if MISSES.get() == 0 {
        thread::yield_now();
    }
}

/// Waits for something that another thread is about to do: spins, then yields, then naps.
pub fn wait_until(mut done: impl FnMut() -> bool) {
    const SPINS: u32 = 128;
    const YIELDS: u32 = 128;
    const LONGEST_NAP_MICROS: u32 = 1000;
    let mut tries = 0_u32;
    while !done() {
        match tries.checked_sub(SPINS + YIELDS) {
            None if tries < SPINS => hint::spin_loop(),
            None => thread::yield_now(),
            Some(naps) => sleep(Duration::from_micros(naps.min(LONGEST_NAP_MICROS).into())),
        }
        tries = tries.saturating_add(1);
    }
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::AtomicBool;

    use rustix::thread::{CpuSet, sched_getcpu, sched_setaffinity};

    use super::*;

    /// The median of many counts, taken with all threads on one processor.
    fn median_on_one_processor(count: impl Fn() -> usize) -> usize {
        let mut only = CpuSet::new();
        only.set(sched_getcpu());
        sched_setaffinity(None, &only).unwrap();
        let mut counts = [(); 21].map(|()| count());
        counts.sort_unstable();
        counts[10]
    }

    #[test]
    fn polling_lets_a_holder_on_the_same_processor_finish() {
        let misses = median_on_one_processor(|| {
            let (lock, is_polled) = (Lock::new(()), AtomicBool::new(false));
            let held = lock.lock();
            thread::scope(|scope| {
                let poller = scope.spawn(|| {
                    is_polled.store(true, Relaxed);
                    (0..).position(|_: u64| poll_lock(&lock).is_some()).unwrap()
                });
                while !is_polled.load(Relaxed) {
                    thread::yield_now();
                }
                drop(held);
                poller.join().unwrap()
            })
        });
        assert!(misses < 2000, "{misses}");
    }

    #[test]
    fn locking_over_and_over_lets_a_waiter_on_the_same_processor_in() {
        let overtakings = median_on_one_processor(|| {
            let has_got_in = Lock::new(false);
            let held = has_got_in.lock();
            thread::scope(|scope| {
                scope.spawn(|| *has_got_in.lock() = true);
                // SAFETY: the lock's state is only read.
                while unsafe { has_got_in.raw() }.waiters.load(Relaxed) == 0 {
                    thread::yield_now();
                }
                drop(held);
                (0..).position(|_: u64| *has_got_in.lock()).unwrap()
            })
        });
        assert!(overtakings < 2000, "{overtakings}");
    }

    #[test]
    fn threads_that_lock_and_threads_that_try_exclude_each_other() {
        let total = Lock::new(0_u64);
        thread::scope(|scope| {
            for _ in 0..2 {
                scope.spawn(|| (0..50_000).for_each(|_| *total.lock() += 1));
                scope.spawn(|| {
                    for _ in 0..50_000 {
                        wait_until(|| total.try_lock().map(|mut total| *total += 1).is_some());
                    }
                });
            }
        });
        assert_eq!(total.into_inner(), 200_000);
    }
}
