//! A shared value that can be taken away while other threads are using it.
//!
//! Entering and leaving are plain stores to a cache line of the thread's own. Closing pays for
//! both sides: it forces a fence on every thread, and waits for those that are inside.

use std::marker::PhantomData;
use std::ops::Deref;
use std::ptr::{self, NonNull};
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicPtr, compiler_fence};

use super::lock::wait_until;
use super::membarrier::fence_all_threads;
use super::sync::rarely;
use super::thread_slot::ThreadSlot;

/// Whether this thread holds a [`Pass`], as it may in a signal handler or an allocator's hook.
pub fn is_inside() -> bool {
    ThreadSlot::own_if_taken().is_some_and(|slot| slot.passes.load(Relaxed) > 0)
}

/// Holds a value while open.
pub struct Gate<T> {
    value: AtomicPtr<T>,
    is_sealed: AtomicBool,
    owned: PhantomData<Arc<T>>,
}

/// Keeps a gate from closing, and gives access to its value.
pub struct Pass<'a, T> {
    value: NonNull<T>,
    _presence: Presence,
    gate: PhantomData<&'a T>,
}

struct Presence(&'static ThreadSlot);

impl Presence {
    #[inline(always)]
    fn announce(slot: &'static ThreadSlot) -> Self {
        slot.passes.store(slot.passes.load(Relaxed) + 1, Relaxed);
        // `fence_all_threads` makes a real fence of this when it matters.
        compiler_fence(SeqCst);
        Self(slot)
    }
}

impl Drop for Presence {
    #[inline]
    fn drop(&mut self) {
        self.0.passes.store(self.0.passes.load(Relaxed) - 1, Release);
    }
}

impl<T> Gate<T> {
    /// A gate with nothing behind it.
    pub const fn closed() -> Self {
        Self {
            value: AtomicPtr::new(ptr::null_mut()),
            is_sealed: AtomicBool::new(false),
            owned: PhantomData,
        }
    }

    /// Lets threads use `value`. The gate must be closed.
    pub fn open(&self, value: Arc<T>) {
        let before = self.value.swap(Arc::into_raw(value).cast_mut(), Release);
        assert!(before.is_null());
    }

    /// Whether there is a value.
    #[inline]
    pub fn is_open(&self) -> bool {
        !self.value.load(Relaxed).is_null()
    }

    /// Gives access to the value, if there is one.
    #[inline(always)]
    pub fn enter(&self) -> Option<Pass<'_, T>> {
        // Callers that keep trying a closed gate must not always look present to `close`.
        if self.is_open() { self.pass(ThreadSlot::own()) } else { None }
    }

    #[inline(always)]
    fn pass(&self, slot: &'static ThreadSlot) -> Option<Pass<'_, T>> {
        let presence = Presence::announce(slot);
        // Acquires the value that `open` released.
        let Some(value) = NonNull::new(self.value.load(Acquire)) else { return rarely(None) };
        Some(Pass { value, _presence: presence, gate: PhantomData })
    }

    /// Admits nobody else, calls `evict` to hurry those inside, and waits until they have left.
    pub fn close(&self, evict: impl FnOnce(&T)) -> Option<Arc<T>> {
        let value = NonNull::new(self.value.swap(ptr::null_mut(), SeqCst))?;
        // SAFETY: the gate's reference keeps the value alive.
        evict(unsafe { value.as_ref() });
        fence_all_threads();
        for slot in ThreadSlot::all() {
            // Acquires what the thread did before its `Presence` was dropped.
            wait_until(|| slot.passes.load(Acquire) == 0);
        }
        // SAFETY: this is the reference that `open` kept, and no pass to it is left.
        Some(unsafe { Arc::from_raw(value.as_ptr()) })
    }

    /// Admits nobody else, for a process that is exiting. It does not wait for those inside, so the
    /// value is never dropped.
    pub fn seal(&self) -> Option<&T> {
        self.is_sealed.store(true, SeqCst);
        // SAFETY: the reference that `open` kept is never given up now.
        NonNull::new(self.value.swap(ptr::null_mut(), SeqCst))
            .map(|value| unsafe { value.as_ref() })
    }

    /// Whether [`seal`](Self::seal) has been called.
    pub fn is_sealed(&self) -> bool {
        self.is_sealed.load(Relaxed)
    }

    /// Forgets the value and the other threads, in the child of a `fork`.
    pub fn abandon(&self) {
        self.value.store(ptr::null_mut(), Relaxed);
        ThreadSlot::vacate_others();
    }
}

impl<T> Deref for Pass<'_, T> {
    type Target = T;

    #[inline]
    fn deref(&self) -> &T {
        // SAFETY: `close` keeps the value until this thread's presence ends.
        unsafe { self.value.as_ref() }
    }
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::AtomicU32;
    use std::thread;

    use super::*;

    #[test]
    fn closing_waits_for_those_inside() {
        let gate = Gate::<AtomicU32>::closed();
        crate::sys::membarrier::prepare();
        for _ in 0..100 {
            gate.open(Arc::new(AtomicU32::new(0)));
            thread::scope(|scope| {
                for _ in 0..3 {
                    scope.spawn(|| {
                        while let Some(users) = gate.enter() {
                            assert!(is_inside());
                            users.fetch_add(1, Relaxed);
                            thread::yield_now();
                            users.fetch_sub(1, Relaxed);
                        }
                        assert!(!is_inside());
                    });
                }
                wait_until(|| gate.enter().unwrap().load(Relaxed) > 0);
                assert_eq!(gate.close(|_| ()).unwrap().load(Relaxed), 0);
            });
        }
        assert!(gate.close(|_| ()).is_none());
    }
}
