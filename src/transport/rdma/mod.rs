//! Links through a network adapter, written once for every library that drives one.
//!
//! Puts and gets are the adapter's writes and reads, straight between the callers' pinned buffers.
//! Records and packed puts are sends, into receive buffers that all peers share, and the target
//! applies them. Where the adapter cannot be trusted with keys, transfers are [relayed](relay)
//! through buffers of the library's own. Whoever polls the adapter sorts its events into the links' mailboxes.

mod adapter;
mod bounce;
mod buffers;
mod chunks;
mod frame;
#[cfg(any(test, fuzzing))]
pub(crate) mod fuzz;
mod half;
mod incoming;
mod lease;
mod link;
mod mailbox;
mod message;
#[cfg(test)]
pub(super) mod mock;
mod outgoing;
mod relay;
mod send_queue;
mod solo;
#[cfg(test)]
mod tests;

use std::os::fd::BorrowedFd;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use arrayvec::ArrayVec;

pub use self::adapter::{
    Action, Adapter, Addressing, Capacity, DEEPEST_QUEUE, Event, Queue, QueueId, Receive, Target,
    UNANSWERED, Work,
};
use self::bounce::{BounceBuffer, BouncePool};
use self::buffers::Buffers;
use self::frame::Header;
pub use self::frame::LONGEST_FRAME;
use self::half::Half;
use self::lease::Lease;
use self::mailbox::{Arrival, Mail, Mailbox, Ticket};
pub use self::solo::{Solo, SoloHalf};
use super::{Attention, Device, HalfLink, Introduction, Transport, Tripwire};
use crate::error::{Fault, PinFailure, Refusal};
use crate::memory::{Extent, Pin, Pinner, Registry, Rights};
use crate::rank_set::{LocalRanks, NewsBoard};
use crate::settings::TransportKind;
use crate::sys::bytes::Source;
use crate::sys::lock::{Lock, poll_lock};
use crate::{Rank, log};

/// The receive buffers that a rank has unless the config or the device says otherwise.
pub const USUAL_RECEIVES: usize = 512;

/// Those that one peer can fill, with some to spare.
pub const SOLO_RECEIVES: usize = frame::WINDOW as usize + 2 * RECEIVE_BATCH;

/// Receive buffers go back to the adapter so many at a time.
pub const RECEIVE_BATCH: usize = 16;

/// Whether `fork` gives the child its own copy of each pinned page at once, as Linux does from 5.12.
/// Otherwise the parent's next write moves it to a new page, and the adapter keeps the old one.
pub fn does_fork_copy_pinned_pages() -> bool {
    let system = rustix::system::uname();
    let release = system.release().to_string_lossy();
    let mut numbers = release.split(|it: char| !it.is_ascii_digit()).map(|it| it.parse().ok());
    (numbers.next().flatten(), numbers.next().flatten()) >= (Some(5_u32), Some(12))
}

/// An adapter that is ready for use.
#[derive(Clone)]
pub struct Opened {
    /// The adapter.
    pub adapter: Arc<dyn Adapter>,
    /// How many receive buffers it takes.
    pub receives: usize,
    /// Whether registrations are to be pinned with it.
    pub pins: bool,
    /// Anything about it that is not as the program wished.
    pub caveat: Option<String>,
}

/// One rank's end of the transport.
pub struct Rdma {
    adapter: Arc<dyn Adapter>,
    receives: Buffers,
    receive_count: usize,
    /// The receive buffers that neither the adapter nor a link has. There is room for all.
    idle: Lock<Vec<u16>>,
    bounce_pool: Arc<BouncePool>,
    registry: &'static Registry,
    /// The registry's pins are this adapter's.
    pins: bool,
    timeout: Duration,
    polling: Lock<()>,
    mailboxes: Box<[OnceLock<Arc<Mailbox>>]>,
    news: NewsBoard,
    /// The peers with a link that the engine has yet to poll.
    unheard: LocalRanks,
}

impl Rdma {
    /// The transport for a job of `size`. A path gets `timeout` to show that it works.
    pub fn new(
        Opened { adapter, receives, pins, .. }: Opened,
        (size, registry): (u32, &'static Registry),
        timeout: Duration,
    ) -> Result<Self, PinFailure> {
        let transport = Self {
            receives: Buffers::new(receives, &*adapter)?,
            adapter,
            receive_count: receives,
            idle: Lock::new(Vec::with_capacity(receives)),
            bounce_pool: Arc::default(),
            registry,
            pins,
            timeout,
            polling: Lock::new(()),
            mailboxes: (0..size).map(|_| OnceLock::new()).collect(),
            news: NewsBoard::new(size),
            unheard: LocalRanks::new(size),
        };
        transport.give_back(0..receives as u16);
        Ok(transport)
    }

    /// A pin for our end of a transfer that may `write` to `bytes`: that of a registration, or else
    /// one of its own.
    fn pin_for_transfer(&self, bytes: Source<'_>, write: bool) -> Result<Arc<Pin>, Refusal> {
        let extent = Extent::new(bytes.address() as u64, bytes.len() as u64);
        let extent = extent.map_err(|_| Refusal::Unpinnable)?;
        let own = || {
            let pin = self.adapter.pin(extent, Rights { write, remote: false });
            pin.inspect_err(|failure| log!(Warn, "{failure}")).ok().map(Arc::new)
        };
        let borrowed = self.pins.then(|| self.registry.pin_around(extent, write));
        borrowed.flatten().or_else(own).ok_or(Refusal::Unpinnable)
    }

    fn bounce_buffer(&self, len: usize) -> Result<BounceBuffer, PinFailure> {
        self.bounce_pool.take(len, &*self.adapter)
    }

    fn mailbox(&self, peer: Rank) -> Option<&Arc<Mailbox>> {
        self.mailboxes.get(peer as usize)?.get()
    }

    fn frame(&self, Arrival { index, len }: Arrival) -> Source<'_> {
        self.receives.get(index.into()).as_source().part(0, len.into())
    }

    fn give_back(&self, buffers: impl Iterator<Item = u16>) {
        let mut idle = self.idle.lock();
        idle.extend(buffers);
        // With few buffers, none can be left waiting for a batch to fill.
        while idle.len() > (self.receive_count / 8).min(RECEIVE_BATCH - 1) {
            let receive = |&index: &u16| {
                // SAFETY: the adapter uses no receive buffer once it is stopped and the pin
                // dropped.
                let bytes = unsafe { self.receives.lend(index.into()) };
                Receive { index, bytes, key: self.receives.key() }
            };
            let batch = idle.iter().rev().take(RECEIVE_BATCH).map(receive);
            let batch: ArrayVec<_, RECEIVE_BATCH> = batch.collect();
            let (taken, before) = (self.adapter.post_receives(&batch), idle.len());
            idle.truncate(before - taken);
            if taken < batch.len() {
                break;
            }
        }
    }

    /// Adds to the mail of `peer`'s link, if it `is_addressee`. Says whether it was.
    fn deliver(
        &self,
        peer: Rank,
        is_addressee: impl FnOnce(Ticket) -> bool,
        write: impl FnOnce(&mut Mail),
    ) -> bool {
        let delivered =
            self.mailbox(peer).is_some_and(|mailbox| mailbox.deliver(is_addressee, write));
        if delivered {
            self.news.post(peer);
        }
        delivered
    }

    fn sort(&self, event: Event) {
        let of_queue = |id: QueueId| move |ticket: Ticket| ticket.queue() == id;
        match event {
            Event::Received { index, len } => {
                let arrival = Arrival { index, len: len.min(LONGEST_FRAME) as u16 };
                let delivered =
                    Header::split_off(self.frame(arrival)).is_some_and(|(header, _)| {
                        let shown = Ticket(header.ticket.get());
                        let write = |mail: &mut Mail| mail.arrivals.push_back(arrival);
                        self.deliver(shown.queue().peer(), |ticket| ticket == shown, write)
                    });
                if !delivered {
                    self.give_back([index].into_iter());
                }
            }
            Event::Done(id, slot) => {
                if self.mailbox(id.peer()).is_some_and(|it| it.deliver_done(id, slot)) {
                    self.news.post(id.peer());
                }
            }
            Event::Lent(id) => {
                self.deliver(id.peer(), of_queue(id), |mail| mail.lent = true);
            }
            Event::Failed(id, fault) => {
                self.deliver(id.peer(), of_queue(id), |mail| mail.fail(fault));
            }
            Event::Broken(fault) => {
                for peer in 0..self.mailboxes.len() as Rank {
                    self.deliver(peer, |_| true, |mail| mail.fail(fault));
                }
            }
        }
    }

    /// Sorts events until there are none, or as many as could have been waiting at the start.
    fn sort_all(&self) {
        let rounds = self.receive_count + DEEPEST_QUEUE;
        (0..rounds).take_while(|_| self.adapter.poll(&mut |event| self.sort(event))).count();
    }
}

impl Pinner for Rdma {
    fn pin(&self, extent: Extent, rights: Rights) -> Result<Pin, PinFailure> {
        self.adapter.pin(extent, rights)
    }

    fn release_finished(&self) {
        if let Some(_polling) = self.polling.try_lock() {
            self.sort_all();
        }
    }
}

impl Transport for Rdma {
    fn kind(&self) -> TransportKind {
        self.adapter.kind()
    }

    fn device(&self) -> Device {
        self.adapter.device()
    }

    fn prepare(self: Arc<Self>, with: Introduction) -> Result<Box<dyn HalfLink>, Fault> {
        Ok(Box::new(Half::new(self, with.peer, with.dialed)?))
    }

    fn poll(&self, news: &mut dyn FnMut(Rank)) {
        if let Some(_polling) = poll_lock(&self.polling) {
            self.sort_all();
        }
        self.news.drain(news);
    }

    fn catch_up(&self) {
        let _polling = self.polling.lock();
        self.sort_all();
    }

    fn has_unheard_peer(&self) -> bool {
        let mailbox = |peer: Rank| self.mailbox(peer);
        let is_sorted = self.polling.try_lock().map(|_polling| self.sort_all()).is_some();
        !is_sorted || self.unheard.iter().filter_map(mailbox).any(|mailbox| mailbox.is_tripped())
    }

    fn set_attention(&self, attention: Attention) {
        if attention == Attention::Asleep {
            self.adapter.arm();
            // What came before that will raise no alarm.
            self.catch_up();
        }
    }

    fn alarm(&self) -> BorrowedFd<'_> {
        self.adapter.alarm()
    }

    fn silence_alarm(&self) {
        self.adapter.silence_alarm(&mut |event| self.sort(event));
    }

    fn halt(&self) {
        self.adapter.stop();
    }
}

impl Drop for Rdma {
    fn drop(&mut self) {
        self.adapter.stop();
    }
}
