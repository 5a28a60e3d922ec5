//! The library's descriptors. None has the number of a standard stream, even if that is closed, and
//! the child of a `fork` keeps none.
//!
//! A program with a closed stream still prints to its number, which would corrupt a socket or a
//! memory file there. A child that held on to a control socket would hide its parent's death from
//! the peer.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, IntoRawFd, OwnedFd, RawFd};

use rustix::fs::{Mode, OFlags, fcntl_getfl, open};
use rustix::io::{Errno, fcntl_dupfd_cloexec};
use rustix::process::{Resource, getrlimit};

use super::lock::Lock;
use super::pages::{PageVec, Pages};
use super::stderr;

/// How many numbers belong to the standard streams.
const STANDARD: RawFd = 3;

/// Which descriptor numbers are ours. Whoever forks holds the lock, so the child sees no gap
/// between a descriptor's creation and its entry here.
pub static OPEN: Lock<Open> = Lock::new(Open {
    is_ours: PageVec::new_in(Pages),
    has_placeholder: [false; STANDARD as usize],
    reservations: 0,
});

/// The set of our descriptors.
pub struct Open {
    is_ours: PageVec<bool>,
    has_placeholder: [bool; STANDARD as usize],
    /// How many [`StandardReserved`] there are.
    reservations: usize,
}

impl Open {
    /// Takes charge of a descriptor that was created while this was locked.
    pub fn adopt(&mut self, fd: OwnedFd) -> io::Result<Fd> {
        let mut number = fd.into_raw_fd();
        // SAFETY: the descriptor is ours, and each use is its last.
        let close = |number| unsafe { rustix::io::close(number) };
        if number < STANDARD {
            // The program has closed a stream since the numbers were reserved.
            let moved = fcntl_dupfd_cloexec(by_number(number), STANDARD);
            close(number);
            number = moved?.into_raw_fd();
        }
        let index = number as usize;
        if index >= self.is_ours.len() {
            if self.is_ours.try_reserve(index + 1 - self.is_ours.len()).is_err() {
                close(number);
                return Err(io::ErrorKind::OutOfMemory.into());
            }
            self.is_ours.resize(index + 1, false);
        }
        self.is_ours[index] = true;
        Ok(Fd(number))
    }

    /// Closes them all.
    ///
    /// # Safety
    /// No existing [`Fd`] may be used or dropped afterwards.
    pub unsafe fn close_all(&mut self) {
        for (number, _) in self.is_ours.iter().enumerate().filter(|&(_, &ours)| ours) {
            // SAFETY: the descriptor is ours, and the caller promises that its `Fd` is not used
            // again.
            unsafe { rustix::io::close(number as RawFd) };
        }
        self.is_ours.clear();
        self.reservations = 0;
        self.remove_placeholders();
    }

    /// Opens a placeholder at the number of each closed standard stream. It uses `O_PATH`, so
    /// reading or writing it fails just as on a closed descriptor.
    fn add_placeholders(&mut self) {
        while (0..STANDARD).any(|number| fcntl_getfl(by_number(number)).is_err()) {
            // Without one, `adopt` still moves our own descriptors away.
            let Ok(placeholder) = open(c"/", OFlags::PATH | OFlags::CLOEXEC, Mode::empty()) else {
                return;
            };
            let number = placeholder.into_raw_fd();
            if number >= STANDARD {
                // SAFETY: it is ours, and not needed because the program has filled the gap.
                return unsafe { rustix::io::close(number) };
            }
            self.has_placeholder[number as usize] = true;
            if number == libc::STDERR_FILENO {
                stderr::note_closed();
            }
        }
    }

    fn remove_placeholders(&mut self) {
        for (number, has_one) in (0..).zip(std::mem::take(&mut self.has_placeholder)) {
            // The program may have put a stream of its own there meanwhile, with `dup2`.
            if has_one && fcntl_getfl(by_number(number)).is_ok_and(|it| it.contains(OFlags::PATH)) {
                // SAFETY: it is our placeholder.
                unsafe { rustix::io::close(number) };
            }
        }
    }
}

/// A descriptor that need not be open, or ours. It is only for asking about it and setting flags.
pub(super) fn by_number(number: RawFd) -> BorrowedFd<'static> {
    // SAFETY: if it is not open, the calls that are made on it only fail.
    unsafe { BorrowedFd::borrow_raw(number) }
}

/// While one of these exists, no new descriptor gets the number of a closed standard stream,
/// whichever library or thread creates it. Afterwards the streams are closed as before.
///
/// Making or dropping one takes the lock of [`OPEN`].
pub struct StandardReserved(());

impl StandardReserved {
    /// Fills each of those numbers with a placeholder.
    pub fn enter() -> Self {
        let mut open = OPEN.lock();
        open.reservations += 1;
        open.add_placeholders();
        Self(())
    }
}

impl Drop for StandardReserved {
    fn drop(&mut self) {
        let mut open = OPEN.lock();
        open.reservations = open.reservations.saturating_sub(1);
        if open.reservations == 0 {
            open.remove_placeholders();
        }
    }
}

/// An open descriptor. Unlike an `OwnedFd`, it closes with no cancellation point.
#[derive(Debug)]
pub struct Fd(RawFd);

impl Fd {
    /// The descriptor that `create` opens, which must neither block nor allocate.
    pub fn open(create: impl FnOnce() -> rustix::io::Result<OwnedFd>) -> io::Result<Self> {
        let _reserved = StandardReserved::enter();
        let mut open = OPEN.lock();
        open.adopt(create()?)
    }
}

impl AsFd for Fd {
    #[inline]
    fn as_fd(&self) -> BorrowedFd<'_> {
        // SAFETY: it stays open until this is dropped.
        unsafe { BorrowedFd::borrow_raw(self.0) }
    }
}

impl Drop for Fd {
    fn drop(&mut self) {
        let mut open = OPEN.lock();
        open.is_ours[self.0 as usize] = false;
        // SAFETY: the descriptor is not used again.
        unsafe { rustix::io::close(self.0) };
    }
}

/// Implements `AsFd` for a struct by way of one of its fields.
macro_rules! forward_as_fd {
    ($type:ty, $field:tt) => {
        impl std::os::fd::AsFd for $type {
            fn as_fd(&self) -> std::os::fd::BorrowedFd<'_> {
                std::os::fd::AsFd::as_fd(&self.$field)
            }
        }
    };
}
pub(crate) use forward_as_fd;

/// Whether `error` says that no more descriptors can be opened.
pub fn is_descriptor_limit(error: &io::Error) -> bool {
    matches!(Errno::from_io_error(error), Some(Errno::MFILE | Errno::NFILE))
}

/// `error` in words, with the limit and its value if the process is out of descriptors.
pub fn explain(error: io::Error) -> String {
    match (Errno::from_io_error(&error), getrlimit(Resource::Nofile).current) {
        (Some(Errno::MFILE), Some(limit)) => {
            format!("the limit of {limit} open files (ulimit -n) is reached")
        }
        _ => error.to_string(),
    }
}
