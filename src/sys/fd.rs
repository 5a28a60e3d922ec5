//! Descriptors that the child of a `fork` does not keep.
//!
//! A child that held on to a control socket would hide its parent's death from the peer.

use std::io;
use std::mem::ManuallyDrop;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};

use super::lock::Lock;
use super::pages::{PageVec, Pages};

/// Which descriptor numbers are ours. Whoever forks holds the lock, so the child sees no gap
/// between a descriptor's creation and its entry here.
pub static OPEN: Lock<Open> = Lock::new(Open(PageVec::new_in(Pages)));

/// The set of our descriptors.
pub struct Open(PageVec<bool>);

impl Open {
    /// Takes charge of a descriptor that was created while this was locked.
    pub fn adopt(&mut self, fd: OwnedFd) -> io::Result<Fd> {
        let number = fd.as_raw_fd() as usize;
        if number >= self.0.len() {
            let missing = number + 1 - self.0.len();
            self.0.try_reserve(missing).map_err(|_| io::ErrorKind::OutOfMemory)?;
            self.0.resize(number + 1, false);
        }
        self.0[number] = true;
        Ok(Fd(ManuallyDrop::new(fd)))
    }

    /// Closes them all.
    ///
    /// # Safety
    /// No existing [`Fd`] may be used or dropped afterwards.
    pub unsafe fn close_all(&mut self) {
        for (number, _) in self.0.iter().enumerate().filter(|&(_, &ours)| ours) {
            // SAFETY: the descriptor is ours, and its owner is never heard from again.
            unsafe { rustix::io::close(number as i32) };
        }
        self.0.clear();
    }
}

/// An open descriptor.
#[derive(Debug)]
pub struct Fd(ManuallyDrop<OwnedFd>);

impl Fd {
    /// The descriptor that `create` opens, which must neither block nor allocate.
    pub fn open(create: impl FnOnce() -> rustix::io::Result<OwnedFd>) -> io::Result<Self> {
        let mut open = OPEN.lock();
        open.adopt(create()?)
    }
}

impl AsFd for Fd {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

impl Drop for Fd {
    fn drop(&mut self) {
        let mut open = OPEN.lock();
        open.0[self.0.as_raw_fd() as usize] = false;
        // SAFETY: the descriptor is not used again.
        unsafe { ManuallyDrop::drop(&mut self.0) };
    }
}
