//! A lock that costs no atomic instruction while one thread keeps using it.
//!
//! An atomic instruction waits for the thread's earlier stores, and a store to a peer's ring is a
//! cache miss. So a thread that has taken the lock many times in a row becomes its *owner*, and then
//! enters with plain stores. Any other thread first revokes that, with a fence on all threads.

use std::cell::UnsafeCell;
use std::marker::PhantomData;
use std::ops::{Deref, DerefMut};
use std::ptr;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicPtr, compiler_fence};

use lock_api::RawMutex;

use super::checkers::sanitizers;
use super::lock::{RawLock, wait_until};
use super::thread_slot::{self, ThreadSlot};
use super::{membarrier, thread};

/// So many turns in a row make a thread the owner. They save about what one revocation costs.
const SHORTEST_RUN: u32 = 1 << 10;
const LONGEST_RUN: u32 = 1 << 20;

/// The owner of a lock that has none.
static NOBODY: ThreadSlot = ThreadSlot::vacant();

/// A value that one thread at a time may use. It never allocates.
#[repr(C)]
pub struct BiasedLock<T> {
    owner: AtomicPtr<ThreadSlot>,
    /// Every thread but the owner takes this.
    raw: RawLock,
    /// It is used under `raw`.
    history: UnsafeCell<History>,
    value: UnsafeCell<T>,
}

struct History {
    /// The thread that took `raw` last, and how many times in a row.
    thread: usize,
    run: u32,
    /// How long a run must be.
    enough: u32,
    /// The latest owner, if it may still be inside.
    revoked: Option<&'static ThreadSlot>,
}

// SAFETY: only the holder of a guard reaches the value, and there is one guard at a time.
unsafe impl<T: Send> Sync for BiasedLock<T> {}

/// Access to the value in a [`BiasedLock`].
pub struct BiasedGuard<'a, T> {
    lock: &'a BiasedLock<T>,
    /// That of this thread, if it has entered as the owner.
    slot: Option<&'static ThreadSlot>,
    stays_on_thread: PhantomData<*mut T>,
}

impl<T> BiasedLock<T> {
    /// An unlocked lock with no owner.
    #[inline(always)]
    pub fn new(value: T) -> Self {
        Self {
            owner: AtomicPtr::new(ptr::from_ref(&NOBODY).cast_mut()),
            raw: RawLock::INIT,
            history: History { thread: 0, run: 0, enough: SHORTEST_RUN, revoked: None }.into(),
            value: value.into(),
        }
    }

    /// Waits for the lock.
    #[inline(always)]
    pub fn lock(&self) -> BiasedGuard<'_, T> {
        let slot = self.enter_as_owner();
        if slot.is_none() {
            self.lock_raw();
        }
        BiasedGuard { lock: self, slot, stays_on_thread: PhantomData }
    }

    /// Takes the lock unless some thread has it, or is waiting for it.
    #[inline(always)]
    pub fn try_lock(&self) -> Option<BiasedGuard<'_, T>> {
        let slot = self.enter_as_owner();
        (slot.is_some() || self.try_lock_raw()).then(|| BiasedGuard {
            lock: self,
            slot,
            stays_on_thread: PhantomData,
        })
    }

    /// Whether some thread has it at this moment.
    pub fn is_locked(&self) -> bool {
        self.raw.is_locked() || self.is_entered_by(self.owner())
    }

    /// Whether taking it would cost any other thread than its owner a revocation.
    pub fn has_owner(&self) -> bool {
        !ptr::eq(self.owner(), &NOBODY)
    }

    #[inline(always)]
    fn owner(&self) -> &'static ThreadSlot {
        // SAFETY: it always points to a slot, and those are never freed.
        unsafe { &*self.owner.load(Relaxed) }
    }

    fn set_owner(&self, slot: &'static ThreadSlot) {
        self.owner.store(ptr::from_ref(slot).cast_mut(), Relaxed);
    }

    fn is_entered_by(&self, slot: &ThreadSlot) -> bool {
        // Acquires what the owner did before its guard was dropped.
        slot.entered_lock.load(Acquire) == ptr::from_ref(self).addr()
    }

    #[inline(always)]
    fn enter_as_owner(&self) -> Option<&'static ThreadSlot> {
        let slot = self.owner();
        if !slot.is_own() || slot.entered_lock.load(Relaxed) != 0 {
            return None;
        }
        slot.entered_lock.store(ptr::from_ref(self).addr(), Relaxed);
        // A revocation makes a real fence of this: either it sees us inside, or we see it.
        compiler_fence(SeqCst);
        if ptr::eq(self.owner.load(Acquire), slot) {
            return Some(slot);
        }
        slot.entered_lock.store(0, Release);
        None
    }

    #[cold]
    #[inline(never)]
    fn lock_raw(&self) {
        self.raw.lock();
        // SAFETY: we have just taken `raw`.
        unsafe {
            if self.has_owner() || (*self.history.get()).revoked.is_some() {
                self.await_owner();
            }
        }
    }

    /// # Safety
    /// The caller must hold `raw`.
    #[cold]
    #[inline(never)]
    unsafe fn await_owner(&self) {
        // SAFETY: the caller's condition.
        wait_until(|| unsafe { self.exclude_owner() });
    }

    #[inline(never)]
    fn try_lock_raw(&self) -> bool {
        if !self.raw.try_lock() {
            return false;
        }
        // SAFETY: we have just taken `raw`.
        unsafe {
            let is_free = self.exclude_owner();
            if !is_free {
                self.raw.unlock();
            }
            is_free
        }
    }

    /// Leaves the lock with no owner, and says whether the last one is outside.
    ///
    /// # Safety
    /// The caller must hold `raw`.
    #[inline(always)]
    unsafe fn exclude_owner(&self) -> bool {
        // SAFETY: the caller's condition.
        let history = unsafe { &mut *self.history.get() };
        if self.has_owner() {
            self.revoke(history);
        }
        history.revoked.take_if(|slot| !self.is_entered_by(slot));
        history.revoked.is_none()
    }

    #[cold]
    fn revoke(&self, history: &mut History) {
        let slot = self.owner();
        self.set_owner(&NOBODY);
        if !slot.is_own() {
            membarrier::fence_all_threads();
        }
        (history.revoked, history.run) = (Some(slot), 0);
        // The library's own thread comes seldom, and says nothing about how the program shares it.
        if !thread::is_ours() {
            history.enough = LONGEST_RUN.min(2 * history.enough);
        }
    }

    /// # Safety
    /// The caller must hold `raw`, and have finished with the value.
    #[cold]
    #[inline(never)]
    unsafe fn unlock_raw(&self) {
        // SAFETY: the caller's condition.
        let history = unsafe { &mut *self.history.get() };
        let thread = thread_slot::thread_pointer();
        history.run = if history.thread == thread { history.run + 1 } else { 0 };
        history.thread = thread;
        if history.run >= history.enough {
            history.run = 0;
            self.become_owner();
        }
        // SAFETY: the caller's condition.
        unsafe { self.raw.unlock() }
    }

    #[cold]
    #[inline(never)]
    fn become_owner(&self) {
        // The program's next call must not have to revoke what the progress thread has earned.
        if membarrier::is_available() && !(thread::is_ours() || sanitizers::checks_threads()) {
            self.set_owner(ThreadSlot::own());
        }
    }
}

impl<T> Deref for BiasedGuard<'_, T> {
    type Target = T;

    #[inline(always)]
    fn deref(&self) -> &T {
        // SAFETY: this is the only guard.
        unsafe { &*self.lock.value.get() }
    }
}

impl<T> DerefMut for BiasedGuard<'_, T> {
    #[inline(always)]
    fn deref_mut(&mut self) -> &mut T {
        // SAFETY: this is the only guard.
        unsafe { &mut *self.lock.value.get() }
    }
}

impl<T> Drop for BiasedGuard<'_, T> {
    #[inline(always)]
    fn drop(&mut self) {
        match self.slot {
            Some(slot) => slot.entered_lock.store(0, Release),
            // SAFETY: a guard with no slot holds `raw`.
            None => unsafe { self.lock.unlock_raw() },
        }
    }
}

#[cfg(all(test, not(miri)))]
mod tests {
    use std::hint::black_box;
    use std::sync::atomic::AtomicBool;

    use super::*;

    fn owned_lock() -> BiasedLock<u64> {
        membarrier::prepare();
        let lock = BiasedLock::new(0);
        (0..=SHORTEST_RUN).for_each(|_| drop(lock.lock()));
        assert_eq!(lock.has_owner(), !sanitizers::checks_threads());
        lock
    }

    #[test]
    fn an_owner_that_is_inside_keeps_others_and_itself_out() {
        let lock = owned_lock();
        let try_elsewhere =
            || std::thread::scope(|it| it.spawn(|| lock.try_lock().is_some()).join().unwrap());
        let guard = lock.lock();
        assert!(lock.is_locked() && !try_elsewhere() && !try_elsewhere());
        assert!(lock.try_lock().is_none() && !lock.has_owner());
        drop(guard);
        assert!(try_elsewhere());
    }

    #[test]
    fn no_change_is_lost_when_an_owner_is_revoked_at_full_speed() {
        for _ in 0..300 {
            let (lock, is_over) = (owned_lock(), AtomicBool::new(false));
            let add = || {
                let mut total = lock.lock();
                *total = (0..20).fold(*total, |it, _| black_box(it)) + 1;
            };
            let ours = std::thread::scope(|scope| {
                scope.spawn(|| ((0..100).for_each(|_| add()), is_over.store(true, Relaxed)));
                (0_u64..).take_while(|_| !is_over.load(Relaxed)).map(|_| add()).count() as u64
            });
            assert_eq!(*lock.lock(), ours + 100);
        }
    }
}
