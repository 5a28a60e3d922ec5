//! Copying to and from another process's memory.

use std::sync::atomic::Ordering::Release;
use std::sync::atomic::fence;
use std::{io, ptr};

use rustix::io::Errno;
use rustix::process::Pid;

use super::bytes::{Destination, Source};
use super::checkers::valgrind;
use super::mapping::Mapping;
use super::random;

/// Masks an address to a page of any size.
const PAGE_ALIGNED: usize = !0xffff;

type Call = unsafe extern "C" fn(
    libc::pid_t,
    *const libc::iovec,
    libc::c_ulong,
    *const libc::iovec,
    libc::c_ulong,
    libc::c_ulong,
) -> isize;

/// A page at a random address, by which others can tell this process from one that has taken over
/// its number.
pub struct IdentityPage(Mapping);

impl IdentityPage {
    /// A new one.
    pub fn new() -> io::Result<Self> {
        // Programs, heaps, libraries and sanitizers keep to the ends of the address space.
        let span = Mapping::private(1)?.address().next_power_of_two() / 4;
        let hint = span + usize::from_ne_bytes(random::bytes()?) % span;
        Mapping::private_near(hint & PAGE_ALIGNED, 1).map(Self)
    }

    /// Where it is. Under Valgrind it is hidden, so that every copy by a peer fails: what they
    /// wrote would still count as uninitialized.
    pub fn address(&self) -> u64 {
        if valgrind::is_running() { 0 } else { self.0.address() as u64 }
    }
}

/// Another process. Each copy begins with a byte at its [`IdentityPage`], in the same system call.
/// So if the process id has been reused, or the process has called `exec`, the copy fails before it
/// has changed anything.
#[derive(Clone, Copy)]
pub struct Process {
    /// Its number.
    pub id: Pid,
    /// The address of its identity page.
    pub identity_page: u64,
}

impl Process {
    /// Copies `local` to its address `remote`.
    pub fn write(self, local: Source<'_>, remote: u64) -> Result<(), Errno> {
        // SAFETY: this call only reads the local range.
        unsafe { self.copy(libc::process_vm_writev, local, remote, 0) }
    }

    /// [`write`](Self::write) whose last word becomes visible last, and after all earlier stores.
    ///
    /// The kernel keeps no order within one remote range. But it unpins each range's pages, which
    /// is a full barrier, before it begins the next, so the word has a range of its own.
    pub fn land(self, local: Source<'_>, remote: u64) -> Result<(), Errno> {
        fence(Release);
        // SAFETY: this call only reads the local range.
        unsafe { self.copy(libc::process_vm_writev, local, remote, size_of::<u64>()) }
    }

    /// Fills `local` from its address `remote`.
    pub fn read(self, local: Destination<'_>, remote: u64) -> Result<(), Errno> {
        // SAFETY: a `Destination` may be written.
        unsafe { self.copy(libc::process_vm_readv, local.as_source(), remote, 0) }
    }

    /// [`read`](Self::read) from whichever process has the id now.
    pub fn read_unverified(self, local: Destination<'_>, remote: u64) -> Result<(), Errno> {
        let (here, there) = (
            vector(local.as_source().address(), local.len()),
            vector(remote as usize, local.len()),
        );
        // SAFETY: a `Destination` may be written, and the kernel checks `there`.
        match unsafe { libc::process_vm_readv(self.id.as_raw_pid(), &here, 1, &there, 1, 0) } {
            moved if moved.cast_unsigned() == local.len() => Ok(()),
            // That tells the causes of a failure apart, and carries on after a short read.
            _ => self.read(local, remote),
        }
    }

    /// The last `tail` bytes are a remote range of their own.
    ///
    /// # Safety
    /// `local` must allow the access that `call` makes.
    unsafe fn copy(
        self,
        call: Call,
        local: Source<'_>,
        remote: u64,
        tail: usize,
    ) -> Result<(), Errno> {
        let (mut byte, mut done) = (0_u8, 0);
        let byte = (&raw mut byte).expose_provenance();
        loop {
            let part = |start: usize, from, to| vector(start.wrapping_add(from), to - from);
            let (end, remote) = (local.len(), remote as usize);
            let split = end.saturating_sub(tail).max(done);
            let here = [vector(byte, 1), part(local.address(), done, end)];
            let there = [
                vector(self.identity_page as usize, 1),
                part(remote, done, split),
                part(remote, split, end),
            ];
            let parts = if split < end { 3 } else { 2 };
            // SAFETY: `here` is our byte and part of `local`, and the kernel checks `there`.
            let copy = || unsafe {
                call(self.id.as_raw_pid(), here.as_ptr(), 2, there.as_ptr(), parts, 0)
            };
            match valgrind::unreported(copy) {
                moved @ 1.. if done + moved as usize > local.len() => return Ok(()),
                0 | 1 => return Err(Errno::FAULT),
                moved @ 2.. => done += moved as usize - 1,
                _ => match Errno::from_io_error(&io::Error::last_os_error()) {
                    Some(Errno::INTR) => {}
                    Some(Errno::FAULT) => return Err(Errno::SRCH),
                    error => return Err(error.unwrap_or(Errno::IO)),
                },
            }
        }
    }
}

fn vector(start: usize, iov_len: usize) -> libc::iovec {
    libc::iovec { iov_base: ptr::with_exposed_provenance_mut(start), iov_len }
}

/// Whether the system keeps us out of the memory of the process `id`.
pub fn is_refused(id: Pid) -> bool {
    // Permission is checked first, so a failure to find the identity page means that access is
    // allowed.
    let outcome = Process { id, identity_page: 0 }.read(Destination::from(&mut [][..]), 0);
    !matches!(outcome, Ok(()) | Err(Errno::SRCH))
}

#[cfg(test)]
mod tests {
    use rustix::process::getpid;

    use super::*;

    #[test]
    fn landing_copies_every_length_whole() {
        let identity_page = IdentityPage::new().unwrap();
        let process = Process { id: getpid(), identity_page: identity_page.address() };
        let data = Vec::from_iter(1..=20_u8);
        for len in 0..=data.len() {
            let mut memory = [0_u8; 21];
            let address = memory.as_mut_ptr().expose_provenance() as u64;
            assert_eq!(process.land(data[..len].into(), address), Ok(()));
            assert_eq!(Source::from(&memory[..=len]).to_vec(), [&data[..len], &[0]].concat());
        }
    }

    #[test]
    fn a_process_without_the_identity_page_is_neither_written_nor_read() {
        let (identity_page, mut memory) = (IdentityPage::new().unwrap(), [0_u8; 4]);
        let process = Process { id: getpid(), identity_page: identity_page.address() };
        let address = memory.as_mut_ptr().expose_provenance() as u64;
        assert_eq!(process.write(b"ours"[..].into(), address), Ok(()));
        assert_eq!(process.write(b"ours"[..].into(), 8), Err(Errno::FAULT));
        drop(identity_page);
        let mut copy = [0; 4];
        assert_eq!(process.write(b"lost"[..].into(), address), Err(Errno::SRCH));
        assert_eq!(process.read((&mut copy[..]).into(), address), Err(Errno::SRCH));
        assert_eq!((Source::from(&memory[..]).to_vec(), copy), (b"ours".into(), [0; 4]));
    }
}
