//! Where the application's threads and the progress thread leave word for each other.

use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicBool, fence};

use crate::Rank;
use crate::protocol::Host;
use crate::sys::lock::Lock;
use crate::sys::poller::Bell;
use crate::sys::sleepers::Sleepers;
use crate::sys::sync::{Isolated, light_fence};
use crate::transport::{Attention, Transports};

/// Something that only the progress thread can do.
pub(super) enum Errand {
    Connect(Rank),
    HangUp(Rank),
}

/// The engine's host in a real process. Its flags are read on every call and seldom written.
pub struct Station {
    pub(super) transports: Arc<Transports>,
    pub(super) bell: Bell,
    pub(super) sleepers: Sleepers,
    /// The application has polled since the progress thread last looked.
    attended: AtomicBool,
    dozing: AtomicBool,
    /// The bell has been rung during this doze.
    roused: AtomicBool,
    /// Something has waited for a peer since the progress thread last reviewed such things.
    expects_progress: AtomicBool,
    leaving: AtomicBool,
    evicting: AtomicBool,
    stopping: AtomicBool,
    errands: Isolated<Lock<Vec<Errand>>>,
}

impl Station {
    pub(super) fn new(transports: Arc<Transports>, bell: Bell) -> Self {
        Self {
            transports,
            bell,
            sleepers: Sleepers::default(),
            attended: false.into(),
            dozing: false.into(),
            roused: false.into(),
            expects_progress: false.into(),
            leaving: false.into(),
            evicting: false.into(),
            stopping: false.into(),
            errands: Isolated::default(),
        }
    }

    #[inline]
    pub(super) fn attend(&self) {
        if !self.is_attended() {
            self.begin_attending();
        }
    }

    /// The progress thread may be asleep or waiting for a processor, so peers are told from here.
    #[cold]
    fn begin_attending(&self) {
        self.attended.store(true, Relaxed);
        self.transports.shm().iter().for_each(|shm| shm.set_attended(true));
    }

    #[inline]
    pub(super) fn is_attended(&self) -> bool {
        self.attended.load(Relaxed)
    }

    pub(super) fn take_attended(&self) -> bool {
        self.attended.swap(false, Relaxed)
    }

    /// A thread that was polling is going to sleep, so the progress thread should take over now.
    pub(super) fn hand_over(&self) {
        self.attended.store(false, Relaxed);
        if !self.is_dozing() {
            self.bell.ring();
        }
    }

    pub(super) fn set_dozing(&self, dozing: bool) {
        if self.is_dozing() != dozing {
            self.roused.store(false, Relaxed);
            self.dozing.store(dozing, Relaxed);
            // With the fence after a peer becomes active: either we find that peer, or the thread
            // that made it active finds us dozing.
            fence(SeqCst);
        }
    }

    pub(super) fn expects_progress(&self) -> bool {
        self.expects_progress.load(SeqCst)
    }

    /// Runs a `review` of what is outstanding, which says whether anything still is.
    pub(super) fn review(&self, review: impl FnOnce() -> bool) {
        // Whatever the review misses is posted after this, and so sets the flag again.
        self.expects_progress.store(false, SeqCst);
        if review() {
            self.expects_progress.store(true, SeqCst);
        }
    }

    pub(super) fn begin_leaving(&self) {
        self.leaving.store(true, SeqCst);
    }

    #[inline]
    pub(super) fn is_leaving(&self) -> bool {
        self.leaving.load(SeqCst)
    }

    pub(super) fn evict(&self) {
        self.evicting.store(true, SeqCst);
        self.sleepers.wake_regardless();
    }

    pub(super) fn is_evicting(&self) -> bool {
        self.evicting.load(SeqCst)
    }

    pub(super) fn stop(&self) {
        self.stopping.store(true, Release);
        self.bell.ring();
    }

    pub(super) fn is_stopping(&self) -> bool {
        self.stopping.load(Acquire)
    }

    pub(super) fn take_errands(&self) -> Vec<Errand> {
        std::mem::take(&mut self.errands.lock())
    }

    fn leave(&self, errand: Errand) {
        self.errands.lock().push(errand);
        self.bell.ring();
    }
}

impl Host for Station {
    fn connect(&self, peer: Rank) {
        self.leave(Errand::Connect(peer));
    }

    fn hang_up(&self, peer: Rank) {
        self.leave(Errand::HangUp(peer));
    }

    #[inline(always)]
    fn poll(&self, news: &mut dyn FnMut(Rank)) {
        self.transports.poll(news);
    }

    #[inline]
    fn is_dozing(&self) -> bool {
        self.dozing.load(Relaxed)
    }

    fn rouse(&self) {
        // The progress thread may have to wait for a processor, and peers need not.
        if self.is_attended() {
            self.transports.set_attention(Attention::Application);
        }
        self.bell.ring();
    }

    #[inline]
    fn expect_progress(&self) {
        if !self.expects_progress.load(Relaxed)
            && !self.expects_progress.swap(true, SeqCst)
            && self.dozing.load(SeqCst)
        {
            self.bell.ring();
        }
    }

    #[inline]
    fn changed(&self, unfinished: bool) {
        light_fence();
        self.sleepers.wake();
        if unfinished && self.is_dozing() && !self.roused.swap(true, Relaxed) {
            self.bell.ring();
        }
    }
}
