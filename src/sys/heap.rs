//! An allocator with an emergency reserve, so that running out of memory is an error and not an
//! abort.
//!
//! Whatever can be large is allocated fallibly. The many small allocations are not, and when
//! `malloc` fails they come from a reserve. While memory [is short](is_short), the library takes on
//! nothing new, so the reserve has only to finish what has begun.

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::UnsafeCell;
use std::hint::black_box;
use std::ptr;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use super::checkers::leaks;
use super::lock::Mutex;

const UNIT: usize = 128;
const UNITS: usize = 16 << 10;

/// A larger allocation must be a fallible one.
const LARGEST_SMALL: usize = 128 << 10;

/// The emergency reserve. Its pages cost nothing until they are used.
#[repr(align(128))]
struct Reserve(UnsafeCell<[[u8; UNIT]; UNITS]>);

// SAFETY: `TAKEN` gives each unit to one owner at a time.
unsafe impl Sync for Reserve {}

static RESERVE: Reserve = Reserve(UnsafeCell::new([[0; UNIT]; UNITS]));
static TAKEN: Mutex<[bool; UNITS]> = Mutex::new([false; UNITS]);
static HAS_FAILED: AtomicBool = AtomicBool::new(false);

/// Whether a small allocation has failed, and `malloc` has not recovered since.
#[inline]
pub fn is_short() -> bool {
    HAS_FAILED.load(Relaxed) && !has_recovered()
}

/// Whether memory [is short](is_short), and half of the reserve is in use too.
#[inline]
pub fn is_nearly_spent() -> bool {
    is_short() && TAKEN.lock().iter().filter(|&&is_taken| is_taken).count() > UNITS / 2
}

#[cold]
fn has_recovered() -> bool {
    let has_room = has_room_for(4 * LARGEST_SMALL);
    HAS_FAILED.store(!has_room, Relaxed);
    has_room
}

/// Whether so many bytes could be allocated now.
pub fn has_room_for(len: usize) -> bool {
    let mut trial = Vec::<u8>::new();
    let has_room = trial.try_reserve_exact(len).is_ok();
    black_box(trial);
    has_room
}

#[cold]
fn allocate_from_reserve(layout: Layout) -> *mut u8 {
    if layout.size() > LARGEST_SMALL || layout.align() > UNIT {
        return ptr::null_mut();
    }
    HAS_FAILED.store(true, Relaxed);
    let (count, mut taken, mut free) = (layout.size().div_ceil(UNIT), TAKEN.lock(), 0);
    let ends_room = |&is_taken: &bool| {
        free = if is_taken { 0 } else { free + 1 };
        free == count
    };
    let Some(last) = taken.iter().position(ends_room) else { return ptr::null_mut() };
    let first = last + 1 - count;
    taken[first..=last].fill(true);
    RESERVE.0.get().cast::<u8>().wrapping_add(first * UNIT)
}

/// The first unit of `block`, if it is of the reserve.
#[inline]
fn unit_of(block: *mut u8) -> Option<usize> {
    Some(block.addr().wrapping_sub(RESERVE.0.get().addr()) / UNIT).filter(|&unit| unit < UNITS)
}

/// The program's `malloc`, and the reserve behind it.
pub struct Heap;

// SAFETY: a block is the system's, or else whole units of the reserve that nobody else has.
unsafe impl GlobalAlloc for Heap {
    #[inline]
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        // SAFETY: the caller's conditions are the same.
        let block = unsafe { System.alloc(layout) };
        leaks::add(block);
        if block.is_null() { allocate_from_reserve(layout) } else { block }
    }

    #[inline]
    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        match unit_of(block) {
            Some(first) => TAKEN.lock()[first..][..layout.size().div_ceil(UNIT)].fill(false),
            None => {
                leaks::remove(block);
                // SAFETY: it is the system's.
                unsafe { System.dealloc(block, layout) }
            }
        }
    }

    unsafe fn realloc(&self, block: *mut u8, layout: Layout, size: usize) -> *mut u8 {
        // SAFETY: the caller's conditions, and a block outside the reserve is the system's.
        unsafe {
            if unit_of(block).is_none() {
                leaks::remove(block);
                let resized = System.realloc(block, layout, size);
                leaks::add(resized);
                if !resized.is_null() {
                    return resized;
                }
            }
            let moved = self.alloc(Layout::from_size_align_unchecked(size, layout.align()));
            if !moved.is_null() {
                ptr::copy_nonoverlapping(block, moved, layout.size().min(size));
                self.dealloc(block, layout);
            }
            moved
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_reserve_gives_separate_blocks_until_it_is_spent_and_takes_them_back() {
        let layout = Layout::from_size_align(LARGEST_SMALL - 1, UNIT).unwrap();
        let drawn = || Some(allocate_from_reserve(layout)).filter(|block| !block.is_null());
        for _ in 0..2 {
            let blocks = Vec::from_iter(std::iter::from_fn(drawn));
            assert_eq!(blocks.len(), UNITS * UNIT / LARGEST_SMALL);
            assert!(blocks.windows(2).all(|pair| pair[1].addr() - pair[0].addr() >= layout.size()));
            // SAFETY: each is ours, and of that layout.
            unsafe {
                blocks[0].write(7);
                let moved = Heap.realloc(blocks[0], layout, layout.size());
                assert_eq!((unit_of(moved), moved.read()), (None, 7));
                [moved].iter().chain(&blocks[1..]).for_each(|&block| Heap.dealloc(block, layout));
            }
        }
        assert!(!is_short());
    }
}
