//! Channels through a network adapter, written once for every library that drives one.
//!
//! Frames are sends, into receive buffers of the channel's own, or into some that all peers share.
//! Where the adapter can be trusted with keys, direct transfers are its writes and reads, straight between the callers' pinned
//! buffers. Whichever thread polls the adapter dispatches its completions into the channels'
//! completion queues.

mod bounce;
mod buffers;
mod bundle;
mod channel;
mod completion_queue;
mod connecting;
mod driver;
mod frame_sender;
mod holding;
mod immediate;
#[cfg(test)]
pub mod mock;
mod receive_queue;
mod send_queue;
mod shared_receives;
#[cfg(test)]
pub mod timed;
mod transfers;

use std::os::fd::BorrowedFd;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU32, AtomicUsize};
use std::sync::{Arc, OnceLock};

use zerocopy::little_endian::{U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use self::buffers::Buffers;
use self::completion_queue::{Arrival, ChannelKey, CompletionQueue, Dispatcher, Filled};
use self::connecting::ConnectingChannel;
pub use self::driver::{
    Action, Adapter, Capacity, DEEPEST_QUEUE, Event, FLUSHED, Queue, QueueId, Receive, Target,
    UNANSWERED, Work,
};
use self::receive_queue::FEWEST_RECEIVES;
use self::shared_receives::SharedReceives;
use super::{Attention, Connecting, Device, Setup, Transport};
use crate::error::{Fault, PinFailure, Refusal};
use crate::memory::{Extent, Pin, Pinner, RecentPins, Registry, Rights};
use crate::peer_set::ReadySet;
use crate::settings::TransportKind;
use crate::sys::bytes::Source;
use crate::sys::lock::{Lock, poll_lock};
use crate::sys::sync::rarely;
use crate::{PeerId, memory};

/// The size of a send or receive buffer, where long transfers do not go through them.
pub const USUAL_BUFFER: usize = 2048;

/// The receive buffers that a rank has where all its peers share them.
pub const USUAL_RECEIVES: usize = 512;

/// The most frames that may be unacknowledged, which bounds how many of the peer's shared receive
/// buffers one sender can fill.
const WINDOW: u16 = 128;

/// What starts a send that lands in a shared buffer. A change here needs a new
/// [`WIRE_VERSION`](crate::WIRE_VERSION).
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Address {
    /// The key that the receiver gave this channel while connecting. It identifies the sender, and
    /// nobody else knows it.
    channel_key: U64,
    /// How many sends came before, since such an adapter may not keep their order.
    number: U32,
}

/// Whether `fork` gives the child its own copy of each pinned page at once, as Linux does from
/// 5.12. Otherwise the parent's next write moves it to a new page, and the adapter keeps the old
/// one.
pub fn does_fork_copy_pinned_pages() -> bool {
    crate::sys::host::linux_version() >= (5, 12)
}

/// An adapter that is ready for use.
#[derive(Clone)]
pub struct Opened {
    /// The adapter.
    pub adapter: Arc<dyn Adapter>,
    /// How many receive buffers it takes: in all if they are shared, and otherwise for each queue.
    pub receives: usize,
    /// The size of each.
    pub buffer_size: usize,
    /// Whether registrations are to be pinned with it.
    pub pins: bool,
    /// A warning, if it is not what the program's config asked for.
    pub caveat: Option<String>,
}

/// An adapter, and what its channels share.
pub struct AdapterTransport {
    adapter: Arc<dyn Adapter>,
    shared: Option<SharedReceives>,
    receive_count: usize,
    buffer_size: usize,
    /// How many exist, or are being made.
    channels: AtomicUsize,
    /// The registry whose pins are this adapter's, if there is one.
    registry: Option<&'static Registry>,
    /// Which of the [rails](super::rails) it is.
    rail: usize,
    dispatcher: Lock<Dispatcher>,
    /// How often the dispatcher has polled the adapter.
    polls: AtomicU32,
    completion_queues: Box<[OnceLock<Arc<CompletionQueue>>]>,
    ready: ReadySet,
}

impl AdapterTransport {
    /// A transport for up to `peers` peers.
    pub fn new(
        Opened { adapter, receives, buffer_size, pins, .. }: Opened,
        peers: u32,
        registry: Option<&'static Registry>,
    ) -> Result<Self, PinFailure> {
        let shared = match adapter.shares_receives() {
            true => Some(SharedReceives::new(receives, buffer_size, &*adapter)?),
            // One that cannot pin enough for any channel had better be passed over now.
            false => Buffers::new(2 * FEWEST_RECEIVES, buffer_size, &*adapter).map(|_| None)?,
        };
        Ok(Self {
            shared,
            adapter,
            receive_count: receives,
            buffer_size,
            channels: AtomicUsize::new(0),
            registry: registry.filter(|_| pins),
            rail: 0,
            dispatcher: Lock::default(),
            polls: AtomicU32::new(0),
            completion_queues: (0..peers).map(|_| OnceLock::new()).collect(),
            ready: ReadySet::new(peers),
        })
    }

    /// Makes our end of a channel that has the adapter to itself. Its peer can then use nothing
    /// but the windows that it is lent.
    pub fn prepare_dedicated(opened: Opened, setup: Setup) -> Result<Box<dyn Connecting>, Fault> {
        Ok(Box::new(ConnectingChannel::new(Arc::new(Self::new(opened, 1, None)?), 0, setup, true)?))
    }

    /// This transport, as the rail with this `number`.
    pub fn on_rail(mut self, number: usize) -> Self {
        self.rail = number;
        self
    }

    /// This adapter's pin of a registration around `extent`, for a transfer that may `write`.
    pub fn registered_pin(
        &self,
        extent: Extent,
        write: bool,
        recent: &mut RecentPins,
    ) -> Option<Arc<Pin>> {
        recent.around(extent, write, self.registry?)?.on_rail(self.rail, &*self.adapter)
    }

    /// This adapter's pin of the registration whose key has this `fingerprint`, and its range.
    pub fn pin_of(&self, fingerprint: u64) -> Option<(Arc<Pin>, Extent)> {
        let (pin, extent) = self.registry?.pin_of(fingerprint)?;
        Some((pin.on_rail(self.rail, &*self.adapter)?, extent))
    }

    /// A pin for our end of a transfer that may `write` to `bytes`: that of a registration, or else
    /// one of its own.
    fn pin_for_transfer(
        &self,
        bytes: Source<'_>,
        write: bool,
        recent: &mut RecentPins,
    ) -> Result<Arc<Pin>, Refusal> {
        let extent = Extent::new(bytes.address() as u64, bytes.len() as u64);
        let extent = extent.map_err(|_| Refusal::Unpinnable)?;
        let own = || {
            let pin = self.adapter.pin(extent, Rights { write, remote: false });
            pin.map_err(memory::warn_of_copying).ok().map(Arc::new)
        };
        self.registered_pin(extent, write, recent).or_else(own).ok_or(Refusal::Unpinnable)
    }

    /// Has `add` add to the completion queue of `peer`, if that has a channel whose key shows that it
    /// `is_recipient`. Says whether so.
    #[inline(always)]
    fn deliver(
        &self,
        dispatcher: &Dispatcher,
        peer: PeerId,
        is_recipient: impl FnOnce(ChannelKey) -> bool,
        add: impl FnOnce(&CompletionQueue),
    ) -> bool {
        let queue = self.completion_queues.get(peer as usize).and_then(OnceLock::get);
        let Some(queue) = queue.filter(|it| it.channel_key(dispatcher).is_some_and(is_recipient))
        else {
            return false;
        };
        add(queue);
        if !queue.is_watched.load(Relaxed) {
            rarely(&self.ready).insert(peer);
        }
        true
    }

    #[inline(always)]
    fn deliver_to(&self, dispatcher: &Dispatcher, id: QueueId, add: impl FnOnce(&CompletionQueue)) {
        self.deliver(dispatcher, id.peer(), |key| key.queue() == id, add);
    }

    #[inline(always)]
    fn dispatch(&self, dispatcher: &Dispatcher, event: Event) {
        let (id, arrival) = match event {
            Event::Arrived(id, index, len) => (id, Arrival::Sent(Filled { index, len })),
            Event::Notified(id, immediate) => (id, Arrival::Immediate(immediate)),
            Event::Received { index, len } => {
                let len = len.min(self.buffer_size) as u16;
                return self.dispatch_shared(dispatcher, Filled { index, len });
            }
            _ => return self.dispatch_outcome(dispatcher, event),
        };
        self.deliver_to(dispatcher, id, |it| it.add_arrival(dispatcher, arrival));
    }

    /// Dispatches an event that is no arrival.
    #[inline(never)]
    fn dispatch_outcome(&self, dispatcher: &Dispatcher, event: Event) {
        match event {
            Event::Done(id, slot) => self.deliver_to(dispatcher, id, |it| it.add_done(slot)),
            Event::Bound(id) => {
                self.deliver_to(dispatcher, id, |it| it.add(|it| it.is_bound = true))
            }
            Event::Failed(id, fault) => {
                self.deliver_to(dispatcher, id, |it| it.add(|it| it.fail(fault)))
            }
            Event::Broken(fault) => {
                for peer in 0..self.completion_queues.len() as PeerId {
                    self.deliver(dispatcher, peer, |_| true, |it| it.add(|it| it.fail(fault)));
                }
            }
            Event::Arrived(..) | Event::Notified(..) | Event::Received { .. } => {}
        }
    }

    /// Gives a send in a shared buffer to the channel whose key it shows, or else drops it.
    #[inline(never)]
    fn dispatch_shared(&self, dispatcher: &Dispatcher, filled: Filled) {
        let Some(shared) = &self.shared else { return };
        let address = shared.bytes(filled).split_value::<Address>();
        let is_delivered = address.is_some_and(|(address, _)| {
            let shown = ChannelKey(address.channel_key.get());
            let add = |it: &CompletionQueue| it.add_arrival(dispatcher, Arrival::Sent(filled));
            self.deliver(dispatcher, shown.queue().peer(), |key| key == shown, add)
        });
        if !is_delivered {
            shared.repost([filled.index].into_iter(), &*self.adapter);
        }
    }

    /// Dispatches an event that no poll has given.
    fn report(&self, event: Event) {
        self.dispatch(&self.dispatcher.lock(), event);
    }

    /// Dispatches the adapter's completions, and says whether there were any. The number of rounds
    /// is bounded, so that a steady stream cannot keep the caller here.
    #[inline(always)]
    fn dispatch_all(&self, dispatcher: &Dispatcher) -> bool {
        self.polls.store(self.polls.load(Relaxed).wrapping_add(1), Relaxed);
        let mut any = false;
        let mut dispatch = |event| {
            any = true;
            self.dispatch(dispatcher, event);
        };
        if self.adapter.poll(&mut dispatch) {
            let mut rounds = rarely(0..self.receive_count + DEEPEST_QUEUE);
            rounds.all(|_| self.adapter.poll(&mut dispatch));
        }
        any
    }
}

impl Pinner for AdapterTransport {
    fn pin(&self, extent: Extent, rights: Rights) -> Result<Pin, PinFailure> {
        self.adapter.pin(extent, rights)
    }

    fn release_finished(&self) {
        self.try_catch_up();
    }
}

impl Transport for AdapterTransport {
    fn kind(&self) -> TransportKind {
        self.adapter.kind()
    }

    fn device(&self) -> Device {
        self.adapter.device()
    }

    fn prepare(self: Arc<Self>, setup: Setup) -> Result<Box<dyn Connecting>, Fault> {
        Ok(Box::new(ConnectingChannel::new(self, setup.peer, setup, false)?))
    }

    #[inline(always)]
    fn poll(&self, ready: &mut dyn FnMut(PeerId)) -> bool {
        let any = poll_lock(&self.dispatcher).is_some_and(|it| self.dispatch_all(&it));
        self.ready.drain(ready);
        any
    }

    fn catch_up(&self) {
        self.dispatch_all(&self.dispatcher.lock());
    }

    fn try_catch_up(&self) -> bool {
        self.dispatcher.try_lock().map(|it| self.dispatch_all(&it)).is_some()
    }

    fn set_attention(&self, attention: Attention) {
        if attention == Attention::Asleep {
            self.adapter.arm();
            // A completion that came before arming causes no notification, so poll once more.
            self.catch_up();
        }
    }

    fn event_fd(&self) -> Option<BorrowedFd<'_>> {
        Some(self.adapter.event_fd())
    }

    fn clear_event_fd(&self) {
        self.adapter.clear_event_fd(&mut |event| self.report(event));
    }

    fn halt(&self) {
        self.adapter.stop();
    }
}

impl Drop for AdapterTransport {
    fn drop(&mut self) {
        self.adapter.stop();
    }
}
