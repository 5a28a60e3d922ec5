//! Values that processes share. They have no name, so nothing is left behind when those end.

use std::ffi::CStr;
use std::marker::PhantomData;
use std::ops::Deref;
use std::{io, ptr};

use super::mapping::{Mapping, MemoryFile};

/// A type that can live in shared memory.
///
/// # Safety
/// It must have C's layout, be valid whatever its bytes are, and consist of atomics and
/// `UnsafeCell`s alone.
pub unsafe trait Shareable: Sync {}

/// A `T` in shared memory.
pub struct Shared<T: Shareable>(Mapping, PhantomData<T>);

impl<T: Shareable> Shared<T> {
    /// A zeroed `T`, and the file by which others map it. `label` shows in `/proc`.
    pub fn create(label: &CStr) -> io::Result<(Self, MemoryFile)> {
        let file = MemoryFile::create(label)?;
        file.grow(size_of::<T>() as u64)?;
        Ok((Self::map(&file)?, file))
    }

    /// The `T` that another process created.
    pub fn map(file: &MemoryFile) -> io::Result<Self> {
        Ok(Self(Mapping::of_file(file, 0, size_of::<T>())?.undumped(), PhantomData))
    }

    /// Shows the `T` in another `file` at the same address.
    pub fn replace(&self, file: &MemoryFile) -> io::Result<()> {
        // SAFETY: any bytes make a valid `T`.
        unsafe { self.0.replace(file) }
    }

    /// See [`Mapping::blank_out`].
    ///
    /// # Safety
    /// As for that.
    pub unsafe fn blank_out(&self) {
        // SAFETY: the caller's condition, and zeroes are a valid `T`.
        unsafe { self.0.blank_out() };
    }
}

impl<T: Shareable> Deref for Shared<T> {
    type Target = T;

    #[inline]
    fn deref(&self) -> &T {
        // SAFETY: the mapping is aligned and as large as a `T`, which any bytes make valid.
        unsafe { &*ptr::with_exposed_provenance(self.0.address()) }
    }
}
