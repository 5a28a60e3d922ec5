//! The atomics of the lock-free protocols, which `--cfg loom` swaps for the model checker's.

#[cfg(loom)]
pub use loom::sync::atomic::{AtomicU32, AtomicU64, fence};
#[cfg(not(loom))]
pub use std::sync::atomic::{AtomicU32, AtomicU64, fence};

use std::ops::Deref;
pub use std::sync::atomic::Ordering;
use std::time::Duration;

/// Far longer than any processor keeps a store to itself.
pub const GRACE: Duration = Duration::from_millis(1);

/// Orders a store before a load, for the busy side of "store mine, then load yours".
///
/// A real fence would wait for the store's cache miss. This one only restrains the compiler, so
/// the load may give an old value while the store is still on its way. The rare side pays instead:
/// it fences, and looks once more after [`GRACE`], by when that store has arrived.
#[inline(always)]
pub fn light_fence() {
    std::sync::atomic::compiler_fence(Ordering::SeqCst);
}

/// Runs both, so that whoever sees a store of `last` also sees those of `first`, and all that this
/// thread stored before.
#[inline(always)]
pub fn store_in_order(first: impl FnOnce(), last: impl FnOnce()) {
    first();
    match publishing() {
        // Only a model that weakens the order on purpose gets here.
        Ordering::Relaxed => {}
        order => fence(order),
    }
    last();
}

#[cfg(loom)]
std::thread_local! {
    /// Lets a model show that it would catch a store that publishes too weakly.
    pub static IS_WEAKENED: std::cell::Cell<bool> = const { std::cell::Cell::new(false) };
}

/// The order of a store or a fence that publishes earlier stores.
#[inline(always)]
pub fn publishing() -> Ordering {
    #[cfg(loom)]
    if IS_WEAKENED.get() {
        return Ordering::Relaxed;
    }
    Ordering::Release
}

/// Keeps a value apart from its neighbours: processors fetch cache lines in pairs.
#[derive(Default)]
#[repr(C, align(128))]
pub struct Isolated<T>(pub T);

impl<T> Deref for Isolated<T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.0
    }
}

/// Hints that the cache line at `_address` is about to be read.
#[inline(always)]
pub fn prefetch(_address: usize) {
    // SAFETY: a prefetch never faults, and changes nothing that a program can see.
    #[cfg(not(miri))]
    unsafe {
        #[cfg(target_arch = "x86_64")]
        std::arch::asm!("prefetcht0 [{}]", in(reg) _address, options(nostack, readonly, preserves_flags));
        #[cfg(target_arch = "aarch64")]
        std::arch::asm!("prfm pldl1keep, [{}]", in(reg) _address, options(nostack, readonly, preserves_flags));
    }
}

/// [`prefetch`] into the second-level cache, which can have more misses outstanding than the first.
#[inline(always)]
pub fn prefetch_to_outer_cache(_address: usize) {
    // SAFETY: a prefetch never faults, and changes nothing that a program can see.
    #[cfg(not(miri))]
    unsafe {
        #[cfg(target_arch = "x86_64")]
        std::arch::asm!("prefetcht1 [{}]", in(reg) _address, options(nostack, readonly, preserves_flags));
        #[cfg(target_arch = "aarch64")]
        std::arch::asm!("prfm pldl2keep, [{}]", in(reg) _address, options(nostack, readonly, preserves_flags));
    }
}

/// Hints that the cache line at `_address` is about to be written.
#[inline(always)]
pub fn prefetch_for_writing(_address: usize) {
    // SAFETY: a prefetch never faults, and changes nothing that a program can see.
    unsafe {
        #[cfg(target_arch = "x86_64")]
        std::arch::asm!("prefetchw [{}]", in(reg) _address, options(nostack, readonly, preserves_flags));
        #[cfg(target_arch = "aarch64")]
        std::arch::asm!("prfm pstl1keep, [{}]", in(reg) _address, options(nostack, readonly, preserves_flags));
    }
}

/// Tells the compiler that this path is rare, so that it spends registers on the others.
#[inline(always)]
pub fn rarely<T>(value: T) -> T {
    // An empty function would be removed, and the hint with it.
    #[cold]
    #[inline(never)]
    fn cold() {
        std::hint::black_box(());
    }
    cold();
    value
}
