//! How the application's threads and the progress thread wake each other.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicBool, fence};
use std::{io, mem};

use super::Status;
use super::status_fd::StatusFd;
use crate::PeerId;
use crate::sys::lock::Mutex;
use crate::sys::poller::Doorbell;
use crate::sys::sync::{Isolated, light_fence};
use crate::sys::wait_queue::WaitQueue;

/// What a thread that holds a peer's lock leaves to wire-up, whose lock comes before that one.
pub(super) enum Request {
    Connect(PeerId),
    /// Its channel has failed, and its link waits for another.
    Replace(PeerId),
    /// With how many of the peer's frames had been applied.
    HangUp(PeerId, u64),
}

/// Its flags are read on every call, and seldom written.
pub struct Wakeup {
    /// Wakes the progress thread.
    pub(super) doorbell: Doorbell,
    /// The application's threads that sleep until anything happens.
    pub waiters: WaitQueue,
    /// The descriptor that its event loop sleeps on instead, if it has asked for one.
    pub(super) status_fd: StatusFd,
    /// The application has polled since the progress thread last looked.
    is_polled: AtomicBool,
    /// The progress thread is asleep, or about to be, and counts on no channel being watched.
    is_asleep: AtomicBool,
    /// The doorbell has been rung during this sleep.
    is_woken: AtomicBool,
    /// Something has waited for a peer since the progress thread last reviewed such things.
    needs_review: AtomicBool,
    /// A frame is waiting for memory.
    is_starved: AtomicBool,
    is_stopping: AtomicBool,
    requests: Isolated<Mutex<Vec<Request>>>,
}

impl Wakeup {
    /// That of a new worker.
    pub fn new() -> io::Result<Self> {
        let (
            waiters,
            is_polled,
            is_asleep,
            is_woken,
            needs_review,
            is_starved,
            is_stopping,
            requests,
        ) = Default::default();
        Ok(Self {
            doorbell: Doorbell::new()?,
            status_fd: StatusFd::default(),
            waiters,
            is_polled,
            is_asleep,
            is_woken,
            needs_review,
            is_starved,
            is_stopping,
            requests,
        })
    }

    /// Something has happened that a waiting thread may want, and has left a peer with this `status`.
    #[inline(always)]
    pub fn wake_waiters(&self, status: Status) {
        light_fence();
        if self.waiters.is_wanted() {
            self.wake_threads_and_descriptor(status);
        }
    }

    #[cold]
    #[inline(never)]
    fn wake_threads_and_descriptor(&self, status: Status) {
        self.waiters.wake();
        self.status_fd.note(status);
    }

    /// There is work that somebody must poll for.
    #[inline(always)]
    pub fn need_polling(&self) {
        light_fence();
        if self.is_asleep() && !self.is_woken.swap(true, Relaxed) {
            self.doorbell.ring();
        }
    }

    /// Something is waiting for a peer, so the client's [`review`](super::Client::review) is due.
    #[inline(always)]
    pub fn need_review(&self) {
        if !self.needs_review.load(Relaxed)
            && !self.needs_review.swap(true, SeqCst)
            && self.is_asleep.load(SeqCst)
        {
            self.doorbell.ring();
        }
    }

    /// Has the progress thread look at its timers and its callbacks.
    pub fn interrupt(&self) {
        self.doorbell.ring();
    }

    pub(super) fn is_review_needed(&self) -> bool {
        self.needs_review.load(SeqCst)
    }

    /// Runs a `review`, which says whether another will be needed.
    pub(super) fn review(&self, review: impl FnOnce() -> bool) {
        // Whatever the review misses is posted after this, and so sets the flag again.
        self.needs_review.store(false, SeqCst);
        if review() {
            self.needs_review.store(true, SeqCst);
        }
    }

    #[inline(always)]
    pub(super) fn is_polled(&self) -> bool {
        self.is_polled.load(Relaxed)
    }

    /// Gives what it was.
    pub(super) fn set_polled(&self, is_polled: bool) -> bool {
        self.is_polled.swap(is_polled, Relaxed)
    }

    /// A thread that was polling is going to sleep, so the progress thread should take over now.
    pub fn hand_over(&self) {
        self.set_polled(false);
        if !self.is_asleep() {
            self.doorbell.ring();
        }
    }

    #[inline(always)]
    pub(super) fn is_asleep(&self) -> bool {
        self.is_asleep.load(Relaxed)
    }

    pub(super) fn set_asleep(&self, is_asleep: bool) {
        if self.is_asleep() != is_asleep {
            self.is_woken.store(false, Relaxed);
            self.is_asleep.store(is_asleep, Relaxed);
            // With the fence after a peer becomes active: either we find that peer, or the thread
            // that made it active finds us asleep.
            fence(SeqCst);
        }
    }

    pub(super) fn note_starved(&self) {
        self.is_starved.store(true, Relaxed);
        self.need_polling();
    }

    pub(super) fn take_starved(&self) -> bool {
        self.is_starved.load(Relaxed) && self.is_starved.swap(false, Relaxed)
    }

    pub(super) fn stop(&self) {
        self.is_stopping.store(true, Release);
        self.doorbell.ring();
    }

    pub(super) fn is_stopping(&self) -> bool {
        self.is_stopping.load(Acquire)
    }

    pub(super) fn request(&self, request: Request) {
        self.requests.lock().push(request);
        self.doorbell.ring();
    }

    pub(super) fn take_requests(&self) -> Vec<Request> {
        mem::take(&mut self.requests.lock())
    }
}
