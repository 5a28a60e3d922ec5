//! A cache line for each thread, which other threads can find.
//!
//! A shared library reaches a thread-local through a call to the loader, which would be a tenth of
//! the cost of a short put. So a thread sits, if it can, where its thread pointer hashes to.

use std::cell::Cell;
use std::sync::atomic::Ordering::{Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicU32, AtomicUsize};

use zerocopy::FromZeros;

use super::checkers::sanitizers;
use super::pages::StableArray;
use super::thread::AtExit;

#[derive(FromZeros)]
#[repr(C, align(128))]
pub struct ThreadSlot {
    /// How many passes the owner holds. Only it writes this.
    pub passes: AtomicU32,
    /// The thread, or 0.
    owner: AtomicUsize,
}

const HASH_BITS: u32 = 8;

static HASHED: [ThreadSlot; 1 << HASH_BITS] =
    [const { ThreadSlot { owner: AtomicUsize::new(0), passes: AtomicU32::new(0) } };
        1 << HASH_BITS];

/// For the threads that find their place taken.
static SPARE: StableArray<ThreadSlot> = StableArray::empty();

thread_local! {
    static OWN: Cell<Option<&'static ThreadSlot>> = const { Cell::new(None) };
}

/// Nonzero, and different for every thread that is alive.
#[inline(always)]
fn thread_pointer() -> usize {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: the ABI keeps the thread pointer at this address.
    unsafe {
        let pointer;
        std::arch::asm!("mov {}, fs:0", out(reg) pointer, options(nostack, readonly, preserves_flags));
        pointer
    }
    #[cfg(not(target_arch = "x86_64"))]
    // SAFETY: this call has no conditions.
    unsafe {
        libc::pthread_self() as usize
    }
}

#[inline(always)]
fn hashed_seat(thread: usize) -> &'static ThreadSlot {
    const GOLDEN_RATIO: u32 = 0x9e37_79b9;
    &HASHED[((thread as u32).wrapping_mul(GOLDEN_RATIO) >> (u32::BITS - HASH_BITS)) as usize]
}

impl ThreadSlot {
    /// This thread's seat.
    #[inline(always)]
    pub fn own() -> &'static Self {
        Self::own_if_hashed().unwrap_or_else(Self::own_by_thread_local)
    }

    #[inline(always)]
    pub fn own_if_hashed() -> Option<&'static Self> {
        let thread = thread_pointer();
        Some(hashed_seat(thread)).filter(|seat| seat.owner.load(Relaxed) == thread)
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

    /// Frees the seats of the threads that a `fork` left behind.
    pub fn vacate_others() {
        let absent = |seat: &&Self| ![0, thread_pointer()].contains(&seat.owner.load(Relaxed));
        for seat in Self::all().filter(absent) {
            seat.passes.store(0, Relaxed);
            seat.owner.store(0, Relaxed);
        }
    }

    fn take() -> &'static Self {
        static VACATE: AtExit =
            AtExit::new(|| OWN.take().iter().for_each(|seat| seat.owner.store(0, Release)));

        let thread = thread_pointer();
        // The short paths tell ThreadSanitizer nothing, and are not taken without a hashed seat.
        let hashed = Some(hashed_seat(thread)).filter(|_| !sanitizers::checks_threads());
        let seat = hashed
            .into_iter()
            .chain((0..).map_while(|index| SPARE.get_or_grow(index)))
            .find(|seat| seat.owner.compare_exchange(0, thread, SeqCst, Relaxed).is_ok())
            .expect("there is no memory for another thread's state");
        OWN.set(Some(seat));
        VACATE.arm();
        seat
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;
    use std::sync::Barrier;
    use std::{ptr, thread};

    use super::*;

    #[test]
    fn more_threads_than_hashed_seats_each_keep_one_of_their_own() {
        const THREADS: usize = HASHED.len() + 20;
        let all_seated = Barrier::new(THREADS);
        let sit = || {
            let seat = ThreadSlot::own();
            all_seated.wait();
            assert!(
                ptr::eq(seat, ThreadSlot::own())
                    && ThreadSlot::all().any(|other| ptr::eq(seat, other))
            );
            ptr::from_ref(seat).addr()
        };
        let seats: BTreeSet<usize> = thread::scope(|scope| {
            let threads = Vec::from_iter((0..THREADS).map(|_| scope.spawn(sit)));
            threads.into_iter().map(|thread| thread.join().unwrap()).collect()
        });
        assert_eq!(seats.len(), THREADS);
    }
}
