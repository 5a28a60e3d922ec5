//! The target's side of a relayed transfer.
//!
//! Not every adapter can be trusted with a key that is wrong, or released in the middle of a copy.
//! So such an adapter only moves chunks between the two ends' [bounce buffers](super::bounce). The
//! initiator sends an [`Order`] for each chunk. The target checks the key and copies, as for a
//! packed put, and reads or writes the initiator's buffer.

use std::collections::btree_map::Entry;
use std::collections::{BTreeMap, VecDeque};

use zerocopy::little_endian::U64;
use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::Rdma;
use super::adapter::{Action, Target};
use super::bounce::{BounceBuffer, LONGEST_CHUNK};
use super::frame::Frame;
use super::send_queue::SendQueue;
use crate::error::{Fault, Refusal};
use crate::memory::Access;
use crate::sys::bytes::{Destination, Source};

/// The initiator's bounce buffer, as its adapter names it. It is the data of its message.
#[derive(Clone, Copy, Default, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Order {
    pub address: U64,
    pub key: U64,
    pub len: U64,
    /// The length of this chunk and all that follow it. The key must cover them all, so that a
    /// transfer that overruns changes nothing.
    pub rest: U64,
}

impl Order {
    fn parse(frame: &Frame<'_>, queue: &SendQueue) -> Result<Self, Fault> {
        let mut order = Self::default();
        if frame.data.len() == size_of::<Self>() {
            Destination::from(order.as_mut_bytes()).copy_from(frame.data);
        }
        let longest = LONGEST_CHUNK.min(queue.capacity.longest_transfer) as u64;
        let is_sound = (1..=order.rest.get().min(longest)).contains(&order.len.get());
        is_sound.then_some(order).ok_or(Fault::Protocol("it ordered a malformed transfer"))
    }

    fn len(&self) -> usize {
        self.len.get() as usize
    }

    fn target(&self) -> Target {
        Target { address: self.address.get(), key: self.key.get() }
    }

    /// Our memory that the chunk in `frame` is for.
    fn open(&self, frame: &Frame<'_>, hub: &Rdma) -> Result<Access<'static>, Refusal> {
        Ok(hub.registry.open(frame.header.remote(), self.rest.get())?.first(self.len()))
    }
}

/// A chunk that the adapter has been given.
struct Moving {
    buffer: BounceBuffer,
    /// The send queue's mark after its read or write.
    mark: u64,
}

impl Moving {
    /// There must be room in the `queue`.
    fn start(action: Action, buffer: BounceBuffer, queue: &mut SendQueue) -> Self {
        let bytes = buffer.bytes().as_source();
        // SAFETY: the buffer is recycled only once this work is done, and otherwise stays mapped
        // until the adapter has stopped.
        let bytes = unsafe { Source::new(bytes.address(), bytes.len()) };
        let mark = queue.stage(action, bytes, Some(buffer.memory().key()));
        queue.signal();
        Self { buffer, mark }
    }
}

/// Carries out one peer's orders. The adapter moves several chunks at once, but the copies to and
/// from the application's memory are made in the order of the frames.
#[derive(Default)]
pub struct Relay {
    /// The chunks of puts, by the number in their frames.
    fetches: BTreeMap<u16, Moving>,
    /// The chunks of gets, each with the count of the frames before its own.
    deliveries: VecDeque<(u64, Moving)>,
    awaits_room: bool,
}

impl Relay {
    /// Whether the next order needs nothing but room in the send queue.
    pub fn awaits_room(&self) -> bool {
        self.awaits_room
    }

    /// Starts reading the chunk of a put, if there is room. Its turn need not have come.
    pub fn fetch(
        &mut self,
        frame: &Frame<'_>,
        hub: &Rdma,
        queue: &mut SendQueue,
    ) -> Result<(), Fault> {
        if let Entry::Vacant(place) = self.fetches.entry(frame.header.number.get())
            && queue.has_room()
        {
            let order = Order::parse(frame, queue)?;
            let buffer = hub.bounce_buffer(order.len())?;
            place.insert(Moving::start(Action::Read(order.target()), buffer, queue));
        }
        Ok(())
    }

    /// Lands the chunk of a put, unless an `earlier` one was refused. It must be shown that `frame`
    /// again until it gives the outcome.
    pub fn land(
        &mut self,
        frame: &Frame<'_>,
        earlier: Option<Refusal>,
        hub: &Rdma,
        queue: &mut SendQueue,
    ) -> Result<Option<Result<(), Refusal>>, Fault> {
        self.fetch(frame, hub, queue)?;
        let fetch = self.fetches.entry(frame.header.number.get());
        self.awaits_room = matches!(fetch, Entry::Vacant(_));
        let Entry::Occupied(fetch) = fetch else { return Ok(None) };
        if !queue.has_reached(fetch.get().mark) {
            return Ok(None);
        }
        let (order, buffer) = (Order::parse(frame, queue)?, fetch.remove().buffer);
        let copy = || {
            order.open(frame, hub)?.destination()?.land(buffer.bytes().as_source());
            Ok(())
        };
        let outcome = earlier.map_or_else(copy, Err);
        buffer.recycle();
        Ok(Some(outcome))
    }

    /// Copies the chunk of a get and starts writing it. Its `frame` comes after so many that are
    /// `applied`, and must be shown again until this gives the outcome.
    pub fn deliver(
        &mut self,
        frame: &Frame<'_>,
        applied: u64,
        hub: &Rdma,
        queue: &mut SendQueue,
    ) -> Result<Option<Result<(), Refusal>>, Fault> {
        self.awaits_room = !queue.has_room();
        if self.awaits_room {
            return Ok(None);
        }
        let order = Order::parse(frame, queue)?;
        let buffer = hub.bounce_buffer(order.len())?;
        let copy = || order.open(frame, hub)?.source().map(|it| buffer.bytes().copy_from(it));
        let outcome = copy();
        match outcome {
            Ok(()) => {
                let delivery = Moving::start(Action::Write(order.target()), buffer, queue);
                self.deliveries.push_back((applied, delivery));
            }
            Err(_) => buffer.recycle(),
        }
        Ok(Some(outcome))
    }

    /// Recycles the chunks of gets that have been written.
    pub fn retire(&mut self, queue: &SendQueue) {
        while self.deliveries.front().is_some_and(|(_, oldest)| queue.has_reached(oldest.mark)) {
            self.deliveries.pop_front().into_iter().for_each(|(_, done)| done.buffer.recycle());
        }
    }

    /// The count of the frames before that of the oldest get that is still being written.
    pub fn oldest_delivery(&self) -> Option<u64> {
        self.deliveries.front().map(|&(applied, _)| applied)
    }
}
