//! Containers that take their memory straight from the kernel.
//!
//! Registration runs inside allocators' hooks, so what it keeps must not come from `malloc`.

use std::alloc::Layout;
use std::ffi::c_void;
use std::marker::PhantomData;
use std::ptr::{self, NonNull};
use std::sync::atomic::AtomicPtr;
use std::sync::atomic::Ordering::{AcqRel, Acquire};

use allocator_api2::alloc::{AllocError, Allocator};
use rustix::mm::{MapFlags, MremapFlags, ProtFlags, mmap_anonymous, mremap, munmap};
use zerocopy::FromZeros;

/// A vector in pages of its own.
pub type PageVec<T> = allocator_api2::vec::Vec<T, Pages>;

/// Allocates zeroed pages.
#[derive(Clone, Copy)]
pub struct Pages;

const SMALLEST_PAGE: usize = 4096;

fn block(
    start: rustix::io::Result<*mut c_void>,
    layout: Layout,
) -> Result<NonNull<[u8]>, AllocError> {
    let start = start.ok().and_then(|start| NonNull::new(start.cast())).ok_or(AllocError)?;
    Ok(NonNull::slice_from_raw_parts(start, layout.size()))
}

// SAFETY: each block is a mapping of its own, which lives until it is deallocated.
unsafe impl Allocator for Pages {
    fn allocate(&self, layout: Layout) -> Result<NonNull<[u8]>, AllocError> {
        if layout.align() > SMALLEST_PAGE {
            return Err(AllocError);
        }
        let access = ProtFlags::READ | ProtFlags::WRITE;
        // SAFETY: a new mapping at an address of the kernel's choice disturbs nothing.
        let start =
            unsafe { mmap_anonymous(ptr::null_mut(), layout.size(), access, MapFlags::PRIVATE) };
        block(start, layout)
    }

    /// The kernel moves the pages, so the old block and the new never exist together.
    unsafe fn grow(
        &self,
        start: NonNull<u8>,
        old: Layout,
        new: Layout,
    ) -> Result<NonNull<[u8]>, AllocError> {
        if new.align() > SMALLEST_PAGE {
            return Err(AllocError);
        }
        // SAFETY: the caller gives up a whole block that `allocate` mapped.
        let start =
            unsafe { mremap(start.as_ptr().cast(), old.size(), new.size(), MremapFlags::MAYMOVE) };
        block(start, new)
    }

    unsafe fn deallocate(&self, start: NonNull<u8>, layout: Layout) {
        // SAFETY: the caller gives back a whole block that `allocate` mapped.
        let _ = unsafe { munmap(start.as_ptr().cast(), layout.size()) };
    }
}

/// A zeroed value that is mapped when it is first needed, and then lasts as long as the process.
pub struct LazyPages<T>(AtomicPtr<T>);

impl<T: FromZeros + Sync> LazyPages<T> {
    /// One that is not mapped yet.
    pub const fn unmapped() -> Self {
        Self(AtomicPtr::new(ptr::null_mut()))
    }

    /// The value, if it is mapped.
    #[inline(always)]
    pub fn get(&self) -> Option<&T> {
        // SAFETY: the pointer is null, or to zeroes that are a valid value and are never unmapped.
        unsafe { self.0.load(Acquire).as_ref() }
    }

    /// The value, unless there is no memory for it.
    pub fn get_or_map(&self) -> Option<&T> {
        self.get().or_else(|| map_into(&self.0, Layout::new::<T>()).and_then(|()| self.get()))
    }
}

/// Points `place` at zeroed pages, unless another thread has done so first.
fn map_into<T>(place: &AtomicPtr<T>, layout: Layout) -> Option<()> {
    let block = Pages.allocate(layout).ok()?.cast::<u8>();
    if place.compare_exchange(ptr::null_mut(), block.as_ptr().cast(), AcqRel, Acquire).is_err() {
        // SAFETY: another thread won, so nobody has seen this block.
        unsafe { Pages.deallocate(block, layout) };
    }
    Some(())
}

const FIRST_SEGMENT: usize = 256;
const SEGMENTS: usize = 18;

/// A growing array of zeroed elements that never move, read without a lock.
pub struct StableArray<T> {
    /// Each segment is twice as long as the one before.
    segments: [AtomicPtr<T>; SEGMENTS],
    elements: PhantomData<T>,
}

impl<T> StableArray<T> {
    /// An array with no elements yet.
    pub const fn empty() -> Self {
        let segments = [const { AtomicPtr::new(ptr::null_mut()) }; SEGMENTS];
        Self { segments, elements: PhantomData }
    }

    #[inline]
    fn locate(index: u32) -> (usize, usize) {
        let position = index as usize + FIRST_SEGMENT;
        let segment = (position / FIRST_SEGMENT).ilog2() as usize;
        (segment, position - (FIRST_SEGMENT << segment))
    }

    fn layout(segment: usize) -> Layout {
        Layout::array::<T>(FIRST_SEGMENT << segment).expect("segments are far from overflowing")
    }
}

impl<T: FromZeros> StableArray<T> {
    /// The element at `index`, if the array has grown that far.
    #[inline]
    pub fn get(&self, index: u32) -> Option<&T> {
        let (segment, offset) = Self::locate(index);
        // Acquires the segment that `get_or_grow` released.
        let start = NonNull::new(self.segments.get(segment)?.load(Acquire))?;
        // SAFETY: the offset lies within the segment, whose zeroes are valid elements, and which
        // stays mapped until the array is dropped.
        Some(unsafe { start.add(offset).as_ref() })
    }

    /// The element at `index`, unless there is no memory for it.
    pub fn get_or_grow(&self, index: u32) -> Option<&T> {
        if self.get(index).is_none() {
            let (segment, _) = Self::locate(index);
            map_into(self.segments.get(segment)?, Self::layout(segment))?;
        }
        self.get(index)
    }
}

impl<T> Drop for StableArray<T> {
    fn drop(&mut self) {
        for (segment, start) in self.segments.iter_mut().enumerate() {
            if let Some(start) = NonNull::new(*start.get_mut()) {
                // SAFETY: `get_or_grow` allocated it with this layout, and no borrow is left.
                unsafe { Pages.deallocate(start.cast(), Self::layout(segment)) };
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::AtomicU32;
    use std::sync::atomic::Ordering::Relaxed;

    use super::*;

    #[test]
    fn elements_keep_their_place_and_value_as_the_array_grows() {
        let array = StableArray::<AtomicU32>::empty();
        assert!(array.get(0).is_none());
        let first = ptr::from_ref(array.get_or_grow(0).unwrap());
        for index in 0..10_000 {
            assert_eq!(array.get_or_grow(index).unwrap().swap(index, Relaxed), 0);
        }
        assert!((0..10_000).all(|index| array.get(index).unwrap().load(Relaxed) == index));
        assert_eq!(first, ptr::from_ref(array.get(0).unwrap()));
        assert!(array.get_or_grow(u32::MAX).is_none());
    }
}
