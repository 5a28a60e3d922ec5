//! The bytes behind a region or a window, which a peer may change at any time.

use std::ffi::c_void;
use std::hint::black_box;
use std::ops::{Bound, RangeBounds};
use std::sync::atomic::Ordering::{Acquire, Release};
use std::sync::atomic::fence;
use std::{mem, process, ptr};

use super::{Error, Result};
use crate::sys::bytes::Destination;

/// Bytes that are only ever copied, and never referred to.
#[derive(Clone, Copy)]
pub struct Memory {
    address: usize,
    len: usize,
}

impl Memory {
    /// # Safety
    /// The bytes must be readable and writable, with no Rust reference to them in use, for as long
    /// as this exists and anything made from it is used.
    pub unsafe fn new(address: usize, len: usize) -> Self {
        Self { address, len }
    }

    /// # Safety
    /// As for [`new`](Self::new).
    pub unsafe fn of(bytes: &mut [u8]) -> Self {
        Self { address: bytes.as_mut_ptr().expose_provenance(), len: bytes.len() }
    }

    pub fn address(&self) -> usize {
        self.address
    }

    pub fn len(&self) -> usize {
        self.len
    }

    /// The bytes in `range`, for an operation that goes on after the call.
    ///
    /// # Safety
    /// The operation must end before the memory does.
    pub unsafe fn part(&self, range: impl RangeBounds<usize>) -> Result<Destination<'static>> {
        // SAFETY: the range is within our bytes, and the caller vouches for the time.
        self.slice(range).map(|it| unsafe { Destination::new(it.address, it.len) })
    }

    /// The bytes in `range`.
    pub fn slice(&self, range: impl RangeBounds<usize>) -> Result<Self> {
        let start = match range.start_bound() {
            Bound::Included(&start) => start,
            Bound::Excluded(&before) => before.saturating_add(1),
            Bound::Unbounded => 0,
        };
        let end = match range.end_bound() {
            Bound::Included(&last) => last.saturating_add(1),
            Bound::Excluded(&end) => end,
            Bound::Unbounded => self.len,
        };
        let backwards = || Error::invalid(format_args!("the range {start}..{end} runs backwards"));
        let len = end.checked_sub(start).ok_or_else(backwards)?;
        self.address_of(start, len).map(|address| Self { address, len })
    }

    fn address_of(&self, offset: usize, len: usize) -> Result<usize> {
        check_fit(offset as u64, len, self.len as u64).map(|()| self.address + offset)
    }

    pub fn read(&self, offset: usize, into: &mut [u8]) -> Result<()> {
        let from = ptr::with_exposed_provenance(self.address_of(offset, into.len())?);
        // SAFETY: both ranges are valid, and that long.
        unsafe { copy(from, into.as_mut_ptr(), into.len()) };
        // Whoever has seen the last word of a put must see the rest in a later read.
        fence(Acquire);
        Ok(())
    }

    pub fn write(&self, offset: usize, from: &[u8]) -> Result<()> {
        let to = ptr::with_exposed_provenance_mut(self.address_of(offset, from.len())?);
        // A peer that reads these bytes must then find our earlier writes too.
        fence(Release);
        // SAFETY: both ranges are valid, and that long.
        unsafe { copy(from.as_ptr(), to, from.len()) };
        Ok(())
    }
}

/// Fails unless `len` bytes at `offset` lie within the first `room`.
pub fn check_fit(offset: u64, len: usize, room: u64) -> Result<()> {
    if offset <= room && len as u64 <= room - offset {
        return Ok(());
    }
    Err(Error::invalid(format_args!("{len} bytes at offset {offset} do not fit in {room}")))
}

/// Copies by a call that the compiler cannot see into. It can then assume nothing about who else is
/// using the bytes, so a race gives a mixture of old and new ones, as it does with an adapter.
///
/// # Safety
/// Both ranges must be valid for `len` bytes.
unsafe fn copy(from: *const u8, to: *mut u8, len: usize) {
    type Move = unsafe extern "C" fn(*mut c_void, *const c_void, usize) -> *mut c_void;
    if len > 0 {
        // SAFETY: the caller's condition.
        unsafe { black_box(libc::memmove as Move)(to.cast(), from.cast(), len) };
    }
}

/// Runs a step that must end before borrowed memory goes back to its owner. A panic in it would be
/// a defect of the library's, and would leave a transfer writing to that memory, so it aborts.
pub fn without_unwinding<T>(step: impl FnOnce() -> T) -> T {
    struct Abort;
    impl Drop for Abort {
        fn drop(&mut self) {
            process::abort();
        }
    }
    let guard = Abort;
    let outcome = step();
    mem::forget(guard);
    outcome
}
