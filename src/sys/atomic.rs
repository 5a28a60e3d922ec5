//! Changing elements of a caller's memory atomically, among threads and among processes.

use std::ptr;
use std::sync::atomic::Ordering::{AcqRel, Acquire};
use std::sync::atomic::{AtomicU8, AtomicU16, AtomicU32, AtomicU64};

use super::bytes::Destination;

/// The one aligned word that `element` consists of.
#[inline(always)]
pub fn word<'a>(element: &'a Destination<'_>) -> &'a AtomicU64 {
    let address = element.as_source().address();
    assert!(element.len() == size_of::<u64>() && address.is_multiple_of(size_of::<u64>()));
    // SAFETY: the word is writable and aligned, and nothing else has a reference to it.
    unsafe { AtomicU64::from_ptr(ptr::with_exposed_provenance_mut(address)) }
}

/// Has `change` rewrite the bytes of `element` in one atomic step, and gives what it held before.
/// It may be asked several times. The element must be of 1, 2, 4 or 8 bytes, and aligned to that.
#[inline]
pub fn update(element: Destination<'_>, change: impl Fn(&mut [u8])) -> u64 {
    let address = element.as_source().address();
    assert!(address & (element.len() - 1) == 0);
    macro_rules! update_as {
        ($atomic:ty, $integer:ty) => {{
            // SAFETY: the element is writable and aligned, and nothing has a reference to it.
            let atomic = unsafe { <$atomic>::from_ptr(ptr::with_exposed_provenance_mut(address)) };
            let changed = |before: $integer| {
                let mut bytes = before.to_ne_bytes();
                change(&mut bytes);
                Some(<$integer>::from_ne_bytes(bytes))
            };
            let (Ok(before) | Err(before)) = atomic.fetch_update(AcqRel, Acquire, changed);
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
