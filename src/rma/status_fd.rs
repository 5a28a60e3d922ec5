//! One descriptor for a whole worker, which is readable while any peer has certain bits of status.

use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::OnceLock;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicU8, fence};

use super::{ReadyFd, Session, Status, Worker};
use crate::sys::lock::Mutex;
use crate::sys::membarrier;

#[derive(Default)]
pub struct StatusFd {
    fd: OnceLock<ReadyFd>,
    /// The bits that make it readable. None is ever taken away.
    reported: AtomicU8,
    /// Held while it is opened, so that no thread is given it before it works.
    opening: Mutex<()>,
}

impl StatusFd {
    /// A peer has just been given this `status`.
    pub fn note(&self, status: Status) {
        let Some(fd) = self.fd.get() else { return };
        // With the fence in `ReadyFd::refresh`: either we see a bit that has just been added, or
        // that sees the status.
        fence(SeqCst);
        if status.intersects(self.reported()) {
            fd.raise();
        }
    }

    fn reported(&self) -> Status {
        Status::from_bits_retain(self.reported.load(Relaxed))
    }
}

impl<S: Session> Worker<S> {
    /// The descriptor, which the first call opens. From now on it also reports the bits of `status`.
    pub fn status_fd(&self, status: Status) -> io::Result<BorrowedFd<'_>> {
        let StatusFd { fd, opening, .. } = &self.wakeup().status_fd;
        let _opening = opening.lock();
        let fd = match fd.get() {
            Some(fd) => fd,
            None => {
                let new = ReadyFd::new()?;
                let fd = fd.get_or_init(|| new);
                self.wakeup().waiters.add_observer();
                // Wakers have no fence of their own until they see the observer.
                membarrier::fence_all_threads();
                fd
            }
        };
        self.refresh_status_fd(status);
        Ok(fd.as_fd())
    }

    /// Makes the descriptor readable for good, which wakes whoever sleeps on a duplicate of it. No
    /// call may follow.
    pub fn end_status_fd(&self) {
        self.wakeup().status_fd.fd.get().into_iter().for_each(ReadyFd::raise);
    }

    /// A call has found nothing of the sort that `status` stands for, and its program may now sleep
    /// on the descriptor, if there is one. That reports this sort too from now on.
    pub fn refresh_status_fd(&self, status: Status) {
        let status_fd = &self.wakeup().status_fd;
        let Some(fd) = status_fd.fd.get() else { return };
        if !status_fd.reported().contains(status) {
            status_fd.reported.fetch_or(status.bits(), Relaxed);
        }
        fd.refresh(|| self.peers_with(status_fd.reported()).next().is_some());
        self.wakeup().hand_over();
    }
}
