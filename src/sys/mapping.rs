//! Memory whose size is not known in advance: a file that grows, and mappings of its parts.

use std::ffi::CStr;
use std::io;
use std::ptr;

use rustix::fs::{
    FallocateFlags, MemfdFlags, SealFlags, fallocate, fcntl_add_seals, fcntl_get_seals, fstat,
    fstatfs, ftruncate, memfd_create,
};
use rustix::mm::{Advice, MapFlags, ProtFlags, madvise, mmap, mmap_anonymous, munmap};
use rustix::process::{Resource, getrlimit};

use super::bytes::Destination;
use super::fd::{Fd, forward_as_fd};

/// A file in memory. It has no name, and never shrinks, so no mapping of it can lose its pages.
pub struct MemoryFile(Fd);

impl MemoryFile {
    /// An empty one. `label` shows in `/proc`.
    pub fn create(label: &CStr) -> io::Result<Self> {
        let file =
            Fd::open(|| memfd_create(label, MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING))?;
        fcntl_add_seals(&file, SealFlags::SHRINK | SealFlags::SEAL)?;
        Ok(Self(file))
    }

    /// Its length in bytes.
    pub fn size(&self) -> io::Result<u64> {
        Ok(fstat(self)?.st_size as u64)
    }

    /// Makes it at least `size` bytes long. Only the pages that are used take up memory.
    pub fn grow(&self, size: u64) -> io::Result<()> {
        // Growing a file past this limit raises a signal.
        if getrlimit(Resource::Fsize).current.is_some_and(|limit| limit < size) {
            return Err(io::Error::from_raw_os_error(libc::EFBIG));
        }
        if self.size()? < size { Ok(ftruncate(self, size)?) } else { Ok(()) }
    }

    /// Gives the memory of a part back to the system. It reads as zeroes afterwards.
    pub fn discard(&self, offset: u64, len: u64) {
        // Failure costs only memory.
        let _ =
            fallocate(self, FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE, offset, len);
    }
}

/// Another process's file. That process need not be trusted, so this refuses a file that could
/// shrink or run out of huge pages: either would make an access to its mapping raise `SIGBUS`.
impl TryFrom<Fd> for MemoryFile {
    type Error = io::Error;

    fn try_from(file: Fd) -> io::Result<Self> {
        let is_safe = fcntl_get_seals(&file)?.contains(SealFlags::SHRINK)
            && fstatfs(&file)?.f_type == libc::TMPFS_MAGIC;
        if is_safe { Ok(Self(file)) } else { Err(io::Error::from_raw_os_error(libc::EPROTO)) }
    }
}

forward_as_fd!(MemoryFile, 0);

/// Adds a line with `label` to `/proc/self/maps`, for good. It costs no memory and no descriptor.
pub fn show_in_memory_map(label: &CStr) -> io::Result<()> {
    let file = MemoryFile::create(label)?;
    // SAFETY: a new mapping at an address of the kernel's choice disturbs nothing.
    unsafe { mmap(ptr::null_mut(), 1, ProtFlags::empty(), MapFlags::PRIVATE, &file, 0) }?;
    Ok(())
}

/// Pages that a peer or a device may write at any time. The child of a `fork` does not have them.
pub struct Mapping {
    address: usize,
    len: usize,
}

impl Mapping {
    const ACCESS: ProtFlags = ProtFlags::READ.union(ProtFlags::WRITE);

    /// `len` zeroed bytes of this process's own.
    pub fn private(len: usize) -> io::Result<Self> {
        Self::private_near(0, len)
    }

    /// The same, at the address `hint` if that is free.
    pub fn private_near(hint: usize, len: usize) -> io::Result<Self> {
        let hint = ptr::without_provenance_mut(hint);
        // SAFETY: a new mapping at an address of the kernel's choice disturbs nothing.
        let start = unsafe { mmap_anonymous(hint, len, Self::ACCESS, MapFlags::PRIVATE) }?;
        Ok(Self::adopt(start, len))
    }

    /// The `len` bytes of `file` from `offset` on, which it must have.
    pub fn of_file(file: &MemoryFile, offset: u64, len: usize) -> io::Result<Self> {
        if offset.checked_add(len as u64).is_none_or(|end| file.size().is_ok_and(|size| end > size))
        {
            return Err(io::Error::from_raw_os_error(libc::EPROTO));
        }
        // SAFETY: as in `private`.
        let start =
            unsafe { mmap(ptr::null_mut(), len, Self::ACCESS, MapFlags::SHARED, file, offset) }?;
        Ok(Self::adopt(start, len))
    }

    fn adopt(start: *mut std::ffi::c_void, len: usize) -> Self {
        // After a fork, copy-on-write could move this process to new pages while the adapter keeps
        // using the old ones.
        // SAFETY: the advice applies to this mapping alone.
        let _ = unsafe { madvise(start, len, Advice::LinuxDontFork) };
        Self { address: start.expose_provenance(), len }
    }

    /// Makes the same addresses show the start of `file`. Other threads may be reading them.
    ///
    /// # Safety
    /// The file's bytes must be valid for whoever reads the mapping.
    pub unsafe fn replace(&self, file: &MemoryFile) -> io::Result<()> {
        if file.size()? < self.len as u64 {
            return Err(io::Error::from_raw_os_error(libc::EPROTO));
        }
        let start = ptr::with_exposed_provenance_mut(self.address);
        // SAFETY: each call changes this mapping alone. Failed advice costs only memory.
        unsafe {
            mmap(start, self.len, Self::ACCESS, MapFlags::SHARED | MapFlags::FIXED, file, 0)
                .inspect_err(|_| self.blank_out())?;
            let _ = madvise(start, self.len, Advice::LinuxDontFork);
            let _ = madvise(start, self.len, Advice::LinuxDontDump);
        }
        Ok(())
    }

    /// Frees the pages but keeps the addresses readable, since other threads may still read them.
    /// They then read zeroes.
    ///
    /// # Safety
    /// Nothing may write to it afterwards.
    pub unsafe fn blank_out(&self) {
        let (start, flags) = (ptr::with_exposed_provenance_mut(self.address), MapFlags::FIXED);
        // SAFETY: it replaces this mapping alone. Failure costs only memory.
        let _ =
            unsafe { mmap_anonymous(start, self.len, ProtFlags::READ, MapFlags::PRIVATE | flags) };
    }

    /// Keeps it out of core dumps, since dumping it would allocate every page.
    pub fn undumped(self) -> Self {
        // SAFETY: the advice applies to this mapping alone.
        let _ = unsafe {
            madvise(ptr::with_exposed_provenance_mut(self.address), self.len, Advice::LinuxDontDump)
        };
        self
    }

    /// Where it starts, which is on a page boundary.
    #[inline]
    pub fn address(&self) -> usize {
        self.address
    }

    /// All of it.
    #[inline]
    pub fn bytes(&self) -> Destination<'_> {
        // SAFETY: the mapping lasts as long as the borrow.
        unsafe { Destination::new(self.address, self.len) }
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        // SAFETY: this is the whole of a mapping that we made, and no borrow of it is left.
        let _ = unsafe { munmap(ptr::with_exposed_provenance_mut(self.address), self.len) };
    }
}
