//! Keeping leak checkers from reporting memory that the library still uses.
//!
//! A process may end while the library's threads are running, and in the child of a `fork` their
//! stacks are gone. A checker then finds no pointer to many blocks, or only one into their middle.
//! So under a checker every block is listed. The addresses stay inverted until such an end, so that
//! a real leak is still found after `photon_finalize`.

use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use super::{sanitizers, valgrind};
use crate::sys::lock::{Lock, Mutex};
use crate::sys::pages::{PageVec, Pages};

const BUCKETS: usize = 251;

static BLOCKS: [Lock<PageVec<usize>>; BUCKETS] =
    [const { Lock::new(PageVec::new_in(Pages)) }; BUCKETS];

/// Each address is XORed with this when it is listed: all ones until [`reveal`], and then 0.
static MASK: AtomicUsize = AtomicUsize::new(usize::MAX);

#[inline]
fn is_checked() -> bool {
    sanitizers::checks_leaks() || valgrind::is_running()
}

/// Lists a block that has been allocated.
#[inline]
pub fn add(block: *mut u8) {
    #[cold]
    fn list(address: usize) {
        let mut bucket = BLOCKS[address % BUCKETS].lock();
        if bucket.try_reserve(1).is_ok() {
            bucket.push(address ^ MASK.load(Relaxed));
        }
        if MASK.load(Relaxed) == 0 {
            sanitizers::ignore_leak(address);
        }
    }
    if is_checked() && !block.is_null() {
        list(block.addr());
    }
}

/// Takes a block off the list, before it is freed.
#[inline]
pub fn remove(block: *mut u8) {
    #[cold]
    fn unlist(address: usize) {
        let mut bucket = BLOCKS[address % BUCKETS].lock();
        if let Some(index) = bucket.iter().rposition(|&it| it == address || it == !address) {
            bucket[index] = 0;
            bucket.swap_remove(index);
        }
    }
    if is_checked() {
        unlist(block.addr());
    }
}

/// Has every block of the library's count as reachable from now on.
pub fn reveal() {
    if is_checked() && MASK.swap(0, Relaxed) != 0 {
        for bucket in &BLOCKS {
            // Only an inverted address has its highest bit set.
            let mut bucket = bucket.lock();
            bucket.iter_mut().for_each(|entry| *entry = (*entry).min(!*entry));
            bucket.iter().for_each(|&address| sanitizers::ignore_leak(address));
        }
    }
}

/// [`reveal`] in the child of a `fork`.
///
/// # Safety
/// This must be the only thread.
pub unsafe fn reveal_after_fork() {
    for bucket in BLOCKS.iter().filter(|_| is_checked()) {
        // SAFETY: whoever held the lock is gone, and what it left half done is never read.
        unsafe {
            if bucket.is_locked() {
                bucket.data_ptr().write(PageVec::new_in(Pages));
            }
            bucket.raw().reset_after_fork();
        }
    }
    reveal();
}

/// Records a pointer to a block that is never freed.
pub fn keep_reachable<T>(block: *const T) {
    static KEPT: Mutex<PageVec<usize>> = Mutex::new(PageVec::new_in(Pages));
    if is_checked() {
        KEPT.lock().push(block.addr());
        sanitizers::ignore_leak(block.addr());
    }
}
