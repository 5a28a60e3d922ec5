//! The descriptors of all a worker's channels, in one `epoll` set.

use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU32};
use std::time::Duration;

use crate::PeerId;
use crate::peer_set::ReadySet;
use crate::sys::lock::Mutex;
use crate::sys::poller::{Doorbell, Poller};

/// Names the peers whose descriptors are ready.
pub struct PollSet {
    descriptors: Poller,
    /// How many descriptors it has. With none, a poll makes no system call.
    count: AtomicU32,
    /// The peers that have asked for a poll although their descriptors may not be ready.
    reminders: ReadySet,
    doorbell: Doorbell,
    /// Watches the doorbell, and the descriptors only while the progress thread sleeps: a message
    /// should not wake that thread when the application is about to read it.
    event_fd: Poller,
    is_armed: AtomicBool,
    arming: Mutex<()>,
}

impl PollSet {
    /// An empty set for so many `peers`.
    pub fn new(peers: u32) -> io::Result<Self> {
        let (event_fd, doorbell, descriptors) = (Poller::new()?, Doorbell::new()?, Poller::new()?);
        event_fd.add(&doorbell, 0)?;
        event_fd.add(&descriptors, 0)?;
        event_fd.mute(&descriptors, 0)?;
        Ok(Self {
            descriptors,
            count: AtomicU32::new(0),
            reminders: ReadySet::new(peers),
            doorbell,
            event_fd,
            is_armed: AtomicBool::new(false),
            arming: Mutex::default(),
        })
    }

    /// Names `peer` whenever `descriptor` is readable.
    pub fn add(&self, descriptor: impl AsFd, peer: PeerId) -> io::Result<()> {
        self.descriptors.add(descriptor, peer.into())?;
        self.count.fetch_add(1, Relaxed);
        Ok(())
    }

    /// Changes whether it is named when the descriptor is writable too.
    pub fn want_writable(
        &self,
        descriptor: impl AsFd,
        peer: PeerId,
        wanted: bool,
    ) -> io::Result<()> {
        self.descriptors.want_writable(descriptor, peer.into(), wanted)
    }

    /// Undoes [`add`](Self::add).
    pub fn remove(&self, descriptor: impl AsFd) {
        self.descriptors.remove(descriptor);
        self.count.fetch_sub(1, Relaxed);
    }

    /// Names `peer` once. It does not allocate.
    pub fn remind(&self, peer: PeerId) {
        self.reminders.insert(peer);
        self.doorbell.ring();
    }

    pub(super) fn poll(&self, ready: &mut dyn FnMut(PeerId)) {
        self.reminders.drain(&mut *ready);
        if self.count.load(Relaxed) > 0 {
            // It fails only for a defect, and the event descriptor then keeps the progress thread
            // trying.
            let _ = self.descriptors.wait(Some(Duration::ZERO), |peer| ready(peer as PeerId));
        }
    }

    /// Changes whether a ready descriptor makes the event descriptor readable.
    pub(super) fn set_armed(&self, wanted: bool) {
        if wanted || self.is_armed.load(Relaxed) {
            let _arming = self.arming.lock();
            if self.is_armed.swap(wanted, Relaxed) != wanted {
                // Neither can fail for a descriptor that is in the set.
                let _ = match wanted {
                    true => self.event_fd.want_writable(&self.descriptors, 0, false),
                    false => self.event_fd.mute(&self.descriptors, 0),
                };
            }
        }
    }

    pub(super) fn event_fd(&self) -> BorrowedFd<'_> {
        self.event_fd.as_fd()
    }

    pub(super) fn clear_event_fd(&self) {
        self.doorbell.clear();
    }
}
