//! Channels through a network adapter, written once for every library that drives one.
//!
//! Frames are sends, into receive buffers that all peers share. Where the adapter can be trusted
//! with keys, direct transfers are its writes and reads, straight between the callers' pinned
//! buffers. Whichever thread polls the adapter dispatches its completions into the channels'
//! completion queues.

mod buffers;
mod channel;
mod completion_queue;
mod connecting;
mod driver;
#[cfg(test)]
pub mod mock;
mod send_queue;
mod transfers;

use std::os::fd::BorrowedFd;
use std::sync::{Arc, OnceLock};

use arrayvec::ArrayVec;
use zerocopy::little_endian::{U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use self::buffers::Buffers;
use self::completion_queue::{Arrival, ChannelKey, CompletionQueue, Completions};
use self::connecting::ConnectingChannel;
pub use self::driver::{
    Action, Adapter, Capacity, DEEPEST_QUEUE, Event, Queue, QueueId, Receive, UNANSWERED, Work,
};
use super::{Attention, Connecting, Device, Setup, Transport, WireHeader};
use crate::error::{Fault, PinFailure, Refusal};
use crate::memory::{Extent, Pin, Pinner, Registry, Rights};
use crate::peer_set::ReadySet;
use crate::settings::TransportKind;
use crate::sys::bytes::Source;
use crate::sys::lock::{Mutex, note_missed_lock};
use crate::{PeerId, log};

/// The size of a send or receive buffer, where long transfers do not go through them.
pub const USUAL_BUFFER: usize = 2048;

/// The receive buffers that a rank has unless the config or the device says otherwise.
pub const USUAL_RECEIVES: usize = 512;

/// The most frames that may be unacknowledged, which bounds how many of the peer's receive buffers
/// one sender can fill.
const WINDOW: u16 = 128;

/// The receive buffers that one peer can fill, with some to spare.
pub const DEDICATED_RECEIVES: usize = WINDOW as usize + 2 * RECEIVE_BATCH;

/// Receive buffers go back to the adapter so many at a time.
pub const RECEIVE_BATCH: usize = 16;

/// What precedes the body in a send. A change here needs a new
/// [`WIRE_VERSION`](crate::WIRE_VERSION).
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Prefix {
    /// The key that the receiver gave this channel while connecting. It identifies the sender, and
    /// nobody else knows it.
    channel_key: U64,
    /// How many frames the sender had sent before, since not every adapter keeps their order.
    number: U32,
    header: WireHeader,
}

impl Prefix {
    /// The prefix of `frame`, and its body.
    fn split_off(frame: Source<'_>) -> Option<(Self, Source<'_>)> {
        let (prefix, body) = frame.split(size_of::<Self>().min(frame.len()));
        Some((prefix.read()?, body))
    }
}

/// Whether `fork` gives the child its own copy of each pinned page at once, as Linux does from
/// 5.12. Otherwise the parent's next write moves it to a new page, and the adapter keeps the old
/// one.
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
    receives: Buffers,
    receive_count: usize,
    buffer_size: usize,
    /// The receive buffers that neither the adapter nor a channel has. It has capacity for all, so
    /// it never allocates.
    idle: Mutex<Vec<u16>>,
    /// The registry whose pins are this adapter's, if there is one.
    registry: Option<&'static Registry>,
    polling: Mutex<()>,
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
        let transport = Self {
            receives: Buffers::new(receives, buffer_size, &*adapter)?,
            adapter,
            receive_count: receives,
            buffer_size,
            idle: Mutex::new(Vec::with_capacity(receives)),
            registry: registry.filter(|_| pins),
            polling: Mutex::default(),
            completion_queues: (0..peers).map(|_| OnceLock::new()).collect(),
            ready: ReadySet::new(peers),
        };
        transport.repost(0..receives as u16);
        Ok(transport)
    }

    /// Makes our end of a channel that has the adapter to itself. Its peer can then use nothing
    /// but the windows that it is lent, and can starve nobody else of receive buffers.
    pub fn prepare_dedicated(opened: Opened, setup: Setup) -> Result<Box<dyn Connecting>, Fault> {
        Ok(Box::new(ConnectingChannel::new(Arc::new(Self::new(opened, 1, None)?), 0, setup, true)?))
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
        let borrowed = self.registry.and_then(|registry| registry.pin_around(extent, write));
        borrowed.or_else(own).ok_or(Refusal::Unpinnable)
    }

    fn frame(&self, Arrival { index, len }: Arrival) -> Source<'_> {
        self.receives.get(index.into()).as_source().part(0, len.into())
    }

    fn repost(&self, buffers: impl Iterator<Item = u16>) {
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
            // SAFETY: the buffers were idle, and `drop` stops the adapter before it frees them.
            let (taken, before) = (unsafe { self.adapter.post_receives(&batch) }, idle.len());
            idle.truncate(before - taken);
            if taken < batch.len() {
                break;
            }
        }
    }

    /// Has `deliver` add to the completion queue of `peer`, and says whether it did.
    fn deliver(&self, peer: PeerId, deliver: impl FnOnce(&CompletionQueue) -> bool) -> bool {
        let completion_queue = self.completion_queues.get(peer as usize).and_then(OnceLock::get);
        let is_delivered =
            completion_queue.is_some_and(|completion_queue| deliver(completion_queue));
        if is_delivered {
            self.ready.insert(peer);
        }
        is_delivered
    }

    fn dispatch(&self, event: Event) {
        let to_queue = |id: QueueId, write: &dyn Fn(&mut Completions)| {
            self.deliver(id.peer(), |it| {
                it.deliver(|channel_key| channel_key.queue() == id, write)
            });
        };
        match event {
            Event::Received { index, len } => {
                let arrival = Arrival { index, len: len.min(self.buffer_size) as u16 };
                let is_delivered =
                    Prefix::split_off(self.frame(arrival)).is_some_and(|(prefix, _)| {
                        let shown = ChannelKey(prefix.channel_key.get());
                        let write =
                            |completions: &mut Completions| completions.arrivals.push_back(arrival);
                        self.deliver(shown.queue().peer(), |it| {
                            it.deliver(|channel_key| channel_key == shown, write)
                        })
                    });
                if !is_delivered {
                    self.repost([index].into_iter());
                }
            }
            Event::Done(id, slot) => _ = self.deliver(id.peer(), |it| it.deliver_done(id, slot)),
            Event::Bound(id) => to_queue(id, &|completions| completions.is_bound = true),
            Event::Failed(id, fault) => to_queue(id, &|completions| completions.fail(fault)),
            Event::Broken(fault) => {
                for peer in 0..self.completion_queues.len() as PeerId {
                    self.deliver(peer, |it| {
                        it.deliver(|_| true, |completions| completions.fail(fault))
                    });
                }
            }
        }
    }

    /// Dispatches all the adapter's completions, after waiting for any other thread that is doing
    /// so.
    fn drain_completions(&self) {
        let _polling = self.polling.lock();
        self.dispatch_all();
    }

    /// Dispatches the adapter's completions. The number of rounds is bounded, so that a steady
    /// stream cannot keep the caller here.
    fn dispatch_all(&self) {
        let rounds = 0..self.receive_count + DEEPEST_QUEUE;
        rounds.take_while(|_| self.adapter.poll(&mut |event| self.dispatch(event))).count();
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

    fn poll(&self, ready: &mut dyn FnMut(PeerId)) {
        if !self.try_catch_up() {
            note_missed_lock();
        }
        self.ready.drain(ready);
    }

    fn try_catch_up(&self) -> bool {
        self.polling.try_lock().map(|_polling| self.dispatch_all()).is_some()
    }

    fn set_attention(&self, attention: Attention) {
        if attention == Attention::Asleep {
            self.adapter.arm();
            // A completion that came before arming causes no notification, so poll once more.
            self.drain_completions();
        }
    }

    fn event_fd(&self) -> Option<BorrowedFd<'_>> {
        Some(self.adapter.event_fd())
    }

    fn clear_event_fd(&self) {
        self.adapter.clear_event_fd(&mut |event| self.dispatch(event));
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
