//! A cache line for each thread, which other threads can find.
//!
//! A shared library reaches a thread-local through a call to the loader, which would be a tenth of
//! the cost of a short put. So a thread takes the slot that its thread pointer hashes to, if it can.

use std::cell::Cell;
use std::sync::atomic::Ordering::{Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicU32, AtomicUsize};

use zerocopy::FromZeros;

use super::pages::StableArray;
use super::thread::AtExit;

#[derive(FromZeros)]
#[repr(C, align(128))]
pub struct ThreadSlot {
    /// How many passes the owner holds. Only it writes this.
    pub passes: AtomicU32,
    /// How long the owner has polled in vain. Only it uses this.
    pub empty_polls: AtomicU32,
    /// The address of the [`BiasedLock`](super::biased_lock::BiasedLock) that it is inside as the
    /// owner, or 0. Only it writes this.
    pub entered_lock: AtomicUsize,
    /// The thread, or 0.
    owner: AtomicUsize,
}

const HASH_BITS: u32 = 8;

static HASHED: [ThreadSlot; 1 << HASH_BITS] = [const { ThreadSlot::vacant() }; 1 << HASH_BITS];

/// For the threads that find their place taken.
static SPARE: StableArray<ThreadSlot> = StableArray::empty();

thread_local! {
    static OWN: Cell<Option<&'static ThreadSlot>> = const { Cell::new(None) };
}

/// Nonzero, and different for every thread that is alive.
#[inline(always)]
pub fn thread_pointer() -> usize {
    #[cfg(all(target_arch = "x86_64", not(miri)))]
    // SAFETY: the ABI keeps the thread pointer at this address.
    unsafe {
        let pointer;
        std::arch::asm!("mov {}, fs:0", out(reg) pointer, options(pure, nostack, nomem, preserves_flags));
        pointer
    }
    #[cfg(any(not(target_arch = "x86_64"), miri))]
    // SAFETY: this call has no conditions.
    unsafe {
        libc::pthread_self() as usize
    }
}

#[inline(always)]
fn hashed_slot(thread: usize) -> &'static ThreadSlot {
    const GOLDEN_RATIO: u32 = 0x9e37_79b9;
    &HASHED[((thread as u32).wrapping_mul(GOLDEN_RATIO) >> (u32::BITS - HASH_BITS)) as usize]
}

impl ThreadSlot {
    /// One that no thread has.
    pub const fn vacant() -> Self {
        Self {
            passes: AtomicU32::new(0),
            empty_polls: AtomicU32::new(0),
            entered_lock: AtomicUsize::new(0),
            owner: AtomicUsize::new(0),
        }
    }

    /// Whether it is this thread's.
    #[inline(always)]
    pub fn is_own(&self) -> bool {
        self.owner.load(Relaxed) == thread_pointer()
    }

    /// This thread's slot.
    #[inline(always)]
    pub fn own() -> &'static Self {
        let hashed = hashed_slot(thread_pointer());
        if hashed.is_own() { hashed } else { Self::own_by_thread_local() }
    }

    pub fn own_if_taken() -> Option<&'static Self> {
        OWN.get()
    }

    #[cold]
    #[inline(never)]
    fn own_by_thread_local() -> &'static Self {
        OWN.get().unwrap_or_else(Self::take)
    }

    pub fn all() -> impl Iterator<Item = &'static Self> {
        HASHED.iter().chain((0..).map_while(|index| SPARE.get(index)))
    }

    /// Frees the slots of the threads that a `fork` left behind.
    pub fn vacate_others() {
        let absent = |slot: &&Self| ![0, thread_pointer()].contains(&slot.owner.load(Relaxed));
        for slot in Self::all().filter(absent) {
            slot.passes.store(0, Relaxed);
            slot.entered_lock.store(0, Relaxed);
            slot.owner.store(0, Relaxed);
        }
    }

    fn take() -> &'static Self {
        static VACATE: AtExit =
            AtExit::new(|| OWN.take().iter().for_each(|slot| slot.owner.store(0, Release)));

        let thread = thread_pointer();
        let slot = std::iter::once(hashed_slot(thread))
            .chain((0..).map_while(|index| SPARE.get_or_grow(index)))
            .find(|slot| slot.owner.compare_exchange(0, thread, SeqCst, Relaxed).is_ok())
            .expect("there is no memory for another thread's state");
        OWN.set(Some(slot));
        VACATE.arm();
        slot
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;
    use std::sync::Barrier;
    use std::{ptr, thread};

    use super::*;

    #[test]
    fn more_threads_than_hashed_slots_each_keep_one_of_their_own() {
        const THREADS: usize = HASHED.len() + 20;
        let all_have_one = Barrier::new(THREADS);
        let take = || {
            let slot = ThreadSlot::own();
            all_have_one.wait();
            assert!(
                ptr::eq(slot, ThreadSlot::own())
                    && ThreadSlot::all().any(|other| ptr::eq(slot, other))
            );
            ptr::from_ref(slot).addr()
        };
        let slots: BTreeSet<usize> = thread::scope(|scope| {
            let threads = Vec::from_iter((0..THREADS).map(|_| scope.spawn(take)));
            threads.into_iter().map(|thread| thread.join().unwrap()).collect()
        });
        assert_eq!(slots.len(), THREADS);
    }
}
