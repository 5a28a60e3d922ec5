//! A descriptor that tells a program's event loop when a call has something for it.

use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, fence};

use crate::sys::lock::Mutex;
use crate::sys::poller::Doorbell;

/// A descriptor that is readable whenever its owner's condition holds, and from then until the next
/// [`refresh`](Self::refresh). Its methods may be called under any other lock.
pub struct ReadyFd {
    doorbell: Doorbell,
    is_raised: AtomicBool,
    /// Held while the doorbell and the flag change, so that the two never disagree afterwards.
    changing: Mutex<()>,
}

impl ReadyFd {
    /// One that is not readable yet.
    pub fn new() -> io::Result<Self> {
        let (is_raised, changing) = Default::default();
        Ok(Self { doorbell: Doorbell::new()?, is_raised, changing })
    }

    /// Makes it readable. Whoever makes the condition true must call this afterwards.
    pub fn raise(&self) {
        // With the fence in `refresh`: either we see the flag cleared, or that sees the condition.
        fence(SeqCst);
        self.change(true, Doorbell::ring);
    }

    /// Makes it unreadable, unless the condition `is_ready`.
    pub fn refresh(&self, is_ready: impl FnOnce() -> bool) {
        // Clearing it even then gives an edge-triggered `epoll` a new edge.
        self.change(false, Doorbell::clear);
        fence(SeqCst);
        if is_ready() {
            self.change(true, Doorbell::ring);
        }
    }

    /// Makes it readable or not, for a condition that changes only under a lock which the caller holds.
    pub fn set(&self, is_ready: bool) {
        self.change(is_ready, if is_ready { Doorbell::ring } else { Doorbell::clear });
    }

    fn change(&self, is_raised: bool, act: fn(&Doorbell)) {
        if self.is_raised.load(Relaxed) != is_raised {
            let _changing = self.changing.lock();
            if self.is_raised.swap(is_raised, Relaxed) != is_raised {
                act(&self.doorbell);
            }
        }
    }
}

impl AsFd for ReadyFd {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.doorbell.as_fd()
    }
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::AtomicU32;
    use std::thread;
    use std::time::Duration;

    use super::*;
    use crate::sys::poller::Poller;

    fn is_readable_within(fd: &ReadyFd, timeout: Duration) -> bool {
        let (poller, mut is_readable) = (Poller::new().unwrap(), false);
        poller.add(fd, 0).unwrap();
        poller.wait(Some(timeout), |_| is_readable = true).unwrap();
        is_readable
    }

    #[test]
    fn it_is_readable_until_a_refresh_finds_the_condition_false() {
        let fd = ReadyFd::new().unwrap();
        assert!(!is_readable_within(&fd, Duration::ZERO));
        fd.raise();
        assert!(is_readable_within(&fd, Duration::ZERO));
        fd.refresh(|| true);
        assert!(is_readable_within(&fd, Duration::ZERO));
        fd.refresh(|| false);
        assert!(!is_readable_within(&fd, Duration::ZERO));
    }

    #[test]
    fn a_raise_that_races_with_a_refresh_is_not_lost() {
        const ROUNDS: u32 = 2000;
        let (fd, queued) = (ReadyFd::new().unwrap(), AtomicU32::new(0));
        thread::scope(|scope| {
            scope.spawn(|| {
                for _ in 0..ROUNDS {
                    queued.fetch_add(1, Relaxed);
                    fd.raise();
                    thread::yield_now();
                }
            });
            let mut taken = 0;
            while taken < ROUNDS {
                assert!(is_readable_within(&fd, Duration::from_secs(60)));
                taken += queued.swap(0, Relaxed);
                fd.refresh(|| queued.load(Relaxed) > 0);
            }
        });
        fd.refresh(|| false);
        assert!(!is_readable_within(&fd, Duration::ZERO));
    }
}
