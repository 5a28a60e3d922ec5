//! All that a worker polls besides its channels: the transports' shared queues, and the poll set.

use std::io;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::{Arc, OnceLock};

use super::shm::Shm;
use super::{Attention, PollSet, SocketNeed, Transport};
use crate::PeerId;
use crate::settings::TransportKind;
use crate::sys::poller::Poller;

/// A worker has at most one shared queue of each kind of transport.
pub struct Transports {
    by_kind: [OnceLock<Arc<dyn Transport>>; TransportKind::ALL.len()],
    /// Known by name, because every probe polls it.
    shm: OnceLock<Arc<Shm>>,
    poll_set: OnceLock<Arc<PollSet>>,
    /// A channel has been made that only a system call or a device can say anything about.
    has_slow_channels: AtomicBool,
}

impl Transports {
    /// The progress thread's poller reports their event descriptors by the tokens below this.
    pub const TOKENS: u64 = TransportKind::ALL.len() as u64 + 1;

    /// An empty set.
    pub fn new() -> Self {
        let (by_kind, shm, poll_set, has_slow_channels) = Default::default();
        Self { by_kind, shm, poll_set, has_slow_channels }
    }

    /// Starts polling `transport`, unless there is one of its kind already.
    pub fn add(&self, transport: &Arc<dyn Transport>, poller: &Poller) -> io::Result<()> {
        let index = transport.kind() as usize;
        if let Some(event_fd) = transport.event_fd().filter(|_| self.by_kind[index].get().is_none())
        {
            poller.add(event_fd, index as u64)?;
            let _ = self.by_kind[index].set(transport.clone());
            let any: Arc<dyn std::any::Any + Send + Sync> = transport.clone();
            let _ = any.downcast().map(|shm| self.shm.set(shm));
        }
        Ok(())
    }

    /// Gets ready for a channel of `transport`, in a worker of so many `peers`. One thread at a
    /// time calls this.
    pub fn prepare_for(
        &self,
        transport: &dyn Transport,
        peers: u32,
        poller: &Poller,
    ) -> io::Result<Option<Arc<PollSet>>> {
        if transport.socket_need() == SocketNeed::Local {
            return Ok(None);
        }
        if transport.event_fd().is_none() {
            self.open_poll_set(peers, poller)?;
        }
        self.has_slow_channels.store(true, SeqCst);
        Ok(self.poll_set.get().cloned())
    }

    /// Makes the poll set, unless there is one. One thread at a time calls this.
    pub fn open_poll_set(&self, peers: u32, poller: &Poller) -> io::Result<()> {
        if self.poll_set.get().is_none() {
            let poll_set = PollSet::new(peers)?;
            poller.add(poll_set.event_fd(), Self::TOKENS - 1)?;
            let _ = self.poll_set.set(Arc::new(poll_set));
        }
        Ok(())
    }

    fn iter(&self) -> impl Iterator<Item = &Arc<dyn Transport>> {
        self.by_kind.iter().filter_map(OnceLock::get)
    }

    /// Whether a poll that finds nothing only reads memory.
    pub fn are_cheap_to_poll(&self) -> bool {
        !self.has_slow_channels.load(Relaxed)
    }

    /// Whether a [`poll`](Self::poll) is known to find nothing.
    #[inline(always)]
    pub fn are_idle(&self) -> bool {
        self.are_cheap_to_poll() && self.shm.get().is_none_or(|shm| !shm.has_ready_peers())
    }

    /// See [`Transport::poll`].
    #[inline(always)]
    pub fn poll(&self, ready: &mut dyn FnMut(PeerId)) -> bool {
        if let Some(shm) = self.shm.get() {
            shm.poll(ready);
        }
        !self.are_cheap_to_poll() && self.poll_slow_ones(ready)
    }

    #[inline(never)]
    fn poll_slow_ones(&self, ready: &mut dyn FnMut(PeerId)) -> bool {
        if let Some(poll_set) = self.poll_set.get() {
            poll_set.poll(ready);
        }
        self.iter().fold(false, |any, each| each.poll(ready) | any)
    }

    /// See [`Transport::catch_up`].
    pub fn catch_up(&self) {
        self.iter().for_each(|each| each.catch_up());
    }

    /// See [`Transport::try_catch_up`].
    pub fn try_catch_up(&self) -> bool {
        self.iter().all(|each| each.try_catch_up())
    }

    /// See [`Transport::set_attention`].
    pub fn set_attention(&self, attention: Attention) {
        self.iter().for_each(|each| each.set_attention(attention));
        if let Some(poll_set) = self.poll_set.get() {
            poll_set.set_armed(attention == Attention::Asleep);
        }
    }

    /// Tells the peers that can see it at no cost that the application has begun to poll.
    pub fn note_polling(&self) {
        self.shm.get().iter().for_each(|shm| shm.set_polling(true));
    }

    /// Asks the peers that map our memory to send a frame when an atomic changes the word at `address`.
    pub fn await_word(&self, address: u64) {
        self.shm.get().iter().for_each(|shm| shm.await_word(address));
    }

    /// Clears the event descriptor that the poller has reported by `token`.
    pub fn clear_event_fd(&self, token: u64) {
        match self.by_kind.get(token as usize) {
            Some(transport) => transport.get().iter().for_each(|it| it.clear_event_fd()),
            None => self.poll_set.get().iter().for_each(|it| it.clear_event_fd()),
        }
    }

    /// Runs the `body` of the progress thread, so that peers which can see it know when that ends.
    pub fn show_life_during(&self, body: &mut dyn FnMut()) {
        match self.shm.get() {
            Some(shm) => shm.liveness().hold_during(body),
            None => body(),
        }
    }

    /// See [`Transport::halt`].
    pub fn halt(&self) {
        self.iter().for_each(|each| each.halt());
    }
}
