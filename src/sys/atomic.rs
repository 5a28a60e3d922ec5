//! Reading and changing elements of a caller's memory atomically, among threads and among processes.

use std::ptr;
use std::sync::atomic::Ordering::{Acquire, Relaxed, SeqCst};
use std::sync::atomic::{AtomicI32, AtomicI64, AtomicU8, AtomicU16, AtomicU32, AtomicU64, fence};

use super::bytes::{Destination, Source};

/// An atomic integer.
///
/// # Safety
/// Any bytes must be a value of it, and it must only ever access them atomically.
pub unsafe trait Integer {}

macro_rules! integers {
    ($($atomic:ty),*) => {$(
        // SAFETY: it is one of the standard library's.
        unsafe impl Integer for $atomic {}
    )*};
}

integers!(AtomicU8, AtomicU16, AtomicI32, AtomicU32, AtomicI64, AtomicU64);

/// Panics unless `bytes` are exactly one aligned `A`.
#[inline(always)]
fn pointer_to<A: Integer>(bytes: Source<'_>) -> *const A {
    assert!(bytes.len() == size_of::<A>() && bytes.address().is_multiple_of(size_of::<A>()));
    ptr::with_exposed_provenance(bytes.address())
}

/// The one aligned integer that `element` consists of.
#[inline(always)]
pub fn view<'a, A: Integer>(element: &'a Destination<'_>) -> &'a A {
    // SAFETY: it is writable and aligned, and nothing else has a reference to it.
    unsafe { &*pointer_to(element.as_source()) }
}

/// Reads an aligned `word` of 4 or 8 bytes, and acquires what was stored before it.
#[inline]
pub fn load(word: Source<'_>) -> u64 {
    // SAFETY: it is readable and aligned, and a relaxed load is allowed even on a read-only page.
    let value = unsafe {
        match word.len() {
            4 => (*pointer_to::<AtomicU32>(word)).load(Relaxed).into(),
            _ => (*pointer_to::<AtomicU64>(word)).load(Relaxed),
        }
    };
    fence(Acquire);
    value
}

/// Has `change` rewrite the bytes of `element` in one atomic step, and gives what it held before.
/// It may be asked several times. The element must be of 1, 2, 4 or 8 bytes, and aligned to that.
#[inline]
pub fn update(element: Destination<'_>, change: impl Fn(&mut [u8])) -> u64 {
    macro_rules! update_as {
        ($atomic:ty, $integer:ty) => {{
            let changed = |before: $integer| {
                let mut bytes = before.to_ne_bytes();
                change(&mut bytes);
                Some(<$integer>::from_ne_bytes(bytes))
            };
            let (Ok(before) | Err(before)) =
                view::<$atomic>(&element).fetch_update(SeqCst, SeqCst, changed);
            u64::from(before)
        }};
    }
    match element.len() {
        1 => update_as!(AtomicU8, u8),
        2 => update_as!(AtomicU16, u16),
        4 => update_as!(AtomicU32, u32),
        8 => update_as!(AtomicU64, u64),
        len => panic!("no atomic has {len} bytes"),
    }
}
