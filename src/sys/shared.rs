//! Memory that processes share. It has no name, so nothing is left behind when they end.

use std::ffi::CStr;
use std::io;
use std::ops::Deref;
use std::os::fd::AsFd;
use std::ptr::{self, NonNull};

use rustix::fs::{MemfdFlags, SealFlags, fcntl_add_seals, fstat, ftruncate, memfd_create};
use rustix::mm::{Advice, MapFlags, ProtFlags, madvise, mmap, munmap};
use rustix::process::{Resource, getrlimit};

use super::fd::Fd;

/// A type that can live in shared memory.
///
/// # Safety
/// It must have C's layout, be valid whatever its bytes are, and consist of atomics and
/// `UnsafeCell`s alone.
pub unsafe trait Shareable: Sync {}

/// A `T` in shared memory.
pub struct Shared<T: Shareable>(NonNull<T>);

// SAFETY: it only gives out `&T`, and `T` is `Sync`.
unsafe impl<T: Shareable> Send for Shared<T> {}
// SAFETY: as above.
unsafe impl<T: Shareable> Sync for Shared<T> {}

impl<T: Shareable> Shared<T> {
    /// A zeroed `T`, and the descriptor by which others map it. `label` shows in `/proc`.
    pub fn create(label: &CStr) -> io::Result<(Self, Fd)> {
        let size = size_of::<T>() as u64;
        // Growing a file past this limit raises a signal.
        if getrlimit(Resource::Fsize).current.is_some_and(|limit| limit < size) {
            return Err(io::Error::from_raw_os_error(libc::EFBIG));
        }
        let file =
            Fd::open(|| memfd_create(label, MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING))?;
        ftruncate(&file, size)?;
        fcntl_add_seals(&file, SealFlags::SHRINK | SealFlags::GROW | SealFlags::SEAL)?;
        Ok((Self::map(&file)?, file))
    }

    /// The `T` that another process created.
    pub fn map(file: impl AsFd) -> io::Result<Self> {
        let size = size_of::<T>();
        if fstat(&file)?.st_size != size as i64 {
            return Err(io::Error::from_raw_os_error(libc::EPROTO));
        }
        let access = ProtFlags::READ | ProtFlags::WRITE;
        // SAFETY: a new mapping at an address of the kernel's choice disturbs nothing, and the
        // advice applies to it alone.
        let start = unsafe {
            let start = mmap(ptr::null_mut(), size, access, MapFlags::SHARED, file, 0)?;
            // Neither a child nor a core file has a use for it, and neither is harmed by it.
            let _ = madvise(start, size, Advice::LinuxDontFork);
            let _ = madvise(start, size, Advice::LinuxDontDump);
            start
        };
        NonNull::new(start.cast()).map(Self).ok_or(io::ErrorKind::OutOfMemory.into())
    }
}

impl<T: Shareable> Deref for Shared<T> {
    type Target = T;

    #[inline]
    fn deref(&self) -> &T {
        // SAFETY: the mapping is aligned and as large as a `T`, which any bytes make valid.
        unsafe { self.0.as_ref() }
    }
}

impl<T: Shareable> Drop for Shared<T> {
    fn drop(&mut self) {
        // SAFETY: this is the mapping that `map` made, and no borrow of it is left.
        let _ = unsafe { munmap(self.0.as_ptr().cast(), size_of::<T>()) };
    }
}
