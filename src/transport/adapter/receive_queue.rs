//! The receiving side of a channel: its buffers, its completions, and the order of its frames.

use std::cell::Cell;
use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::{iter, mem};

use super::buffers::Buffers;
use super::completion_queue::{Arrival, ChannelKey, CompletionQueue, Completions, Filled};
use super::driver::{Queue, Receive};
use super::immediate::Previous;
use super::{AdapterTransport, Address, WINDOW, bundle};
use crate::PeerId;
use crate::error::{Fault, OsError, PinFailure};
use crate::sys::bytes::Source;
use crate::sys::random;
use crate::sys::sync::rarely;
use crate::transport::{Frame, Signal};

/// How far out of order a healthy peer's frames can be. It covers the peer's window of frames and
/// its answers to ours.
const MOST_EARLY: u32 = 4 * WINDOW as u32;

/// The fewest buffers that a queue of its own has.
pub const FEWEST_RECEIVES: usize = 8;

/// How many buffers a new channel gets while so many `others` exist. Most ranks talk to a few
/// peers, and one that talks to thousands could not pin as much for each.
fn share_among(others: usize) -> usize {
    match others {
        ..8 => 128,
        8..32 => 64,
        32..128 => 32,
        128..1024 => 16,
        1024.. => FEWEST_RECEIVES,
    }
}

/// As many buffers as can be pinned, of the `wanted` number.
fn pin_buffers(transport: &AdapterTransport, wanted: usize) -> Result<Buffers, PinFailure> {
    Buffers::new(wanted, transport.buffer_size, &*transport.adapter).or_else(|failure| {
        if wanted > FEWEST_RECEIVES { pin_buffers(transport, wanted / 2) } else { Err(failure) }
    })
}

/// The place of a frame. All counts wrap.
#[derive(Clone, Copy, Default)]
struct Cursor {
    /// The number of its arrival in the completion queue. A send that came early has none.
    arrival: u32,
    /// How many sends came before its own, if the buffers are shared.
    number: u32,
    /// Where it starts in a [bundle](super::bundle), unless it is the first.
    offset: u16,
    previous: Previous,
}

pub struct ReceiveQueue {
    /// Unless the adapter has all peers share its buffers.
    own: Option<Buffers>,
    pub transport: Arc<AdapterTransport>,
    pub completion_queue: Arc<CompletionQueue>,
    /// Names this channel in completions, and in the sends that land in shared buffers.
    pub channel_key: ChannelKey,
    pub completions: Completions,
    /// The count of arrivals that this poll goes up to.
    arrived: u32,
    /// The count of those whose buffers have been given back.
    returned: u32,
    /// Buffers go back once there are so many.
    batch: u32,
    /// The next frame, and the one after that which was last looked at.
    next: Cursor,
    after_peeked: Cell<Cursor>,
    /// Copies of the sends that arrived early, by number. If they kept their receive buffers, none
    /// might be left for those that they overtook.
    early: BTreeMap<u32, Vec<u8>>,
}

impl ReceiveQueue {
    /// Opens the completion queue with this `index`.
    pub fn open(
        transport: Arc<AdapterTransport>,
        index: PeerId,
        signal: Arc<Signal>,
    ) -> Result<Self, Fault> {
        let wanted = share_among(transport.channels.load(Relaxed)).min(transport.receive_count);
        let own =
            transport.shared.is_none().then(|| pin_buffers(&transport, wanted)).transpose()?;
        let new_queue = || Arc::new(CompletionQueue::new(transport.receive_count, signal));
        let completion_queue =
            transport.completion_queues[index as usize].get_or_init(new_queue).clone();
        let (random, dispatcher) =
            (u32::from_ne_bytes(random::bytes()?), transport.dispatcher.lock());
        let (channel_key, arrived) =
            (completion_queue.open(&dispatcher, index, random), completion_queue.arrived());
        drop(dispatcher);
        let channel_key = channel_key.ok_or(Fault::Connect(OsError(libc::EISCONN)))?;
        let (completions, after_peeked, early) = Default::default();
        transport.channels.fetch_add(1, Relaxed);
        Ok(Self {
            batch: own.as_ref().map_or(1, |own| own.count().div_ceil(8) as u32),
            own,
            transport,
            completion_queue,
            channel_key,
            completions,
            arrived,
            returned: arrived,
            next: Cursor { arrival: arrived, ..Cursor::default() },
            after_peeked,
            early,
        })
    }

    /// Its own buffers, for a queue that must be dropped before this is.
    pub fn own_receives(&self) -> impl Iterator<Item = Receive> {
        self.own.iter().flat_map(|own| (0..own.count() as u16).map(|index| own.receive(index)))
    }

    /// How many frames the peer may leave unacknowledged. A quarter of its own buffers are kept for
    /// acknowledgements, and for those that wait to go back in a batch. So a sender is never told
    /// that the receiver is not ready.
    pub fn window(&self) -> u16 {
        self.own.as_ref().map_or(WINDOW, |own| (own.count() - own.count() / 4) as u16)
    }

    /// Whether sends must carry an [`Address`].
    pub fn is_shared(&self) -> bool {
        self.own.is_none()
    }

    /// Takes in what has been dispatched so far.
    pub fn collect(&mut self) {
        // In this order, a failure never comes ahead of the arrivals before it.
        self.completion_queue.collect(&mut self.completions);
        self.collect_arrivals();
    }

    #[inline(always)]
    pub fn collect_arrivals(&mut self) {
        self.arrived = self.completion_queue.arrived();
    }

    /// Whether a frame has arrived that has not been taken. One that came early may not count.
    #[inline(always)]
    pub fn has_arrivals(&self) -> bool {
        self.next.arrival != self.arrived
    }

    /// Whether the next [`peek`](Self::peek) may give anything.
    #[inline(always)]
    pub fn may_have_frames(&self) -> bool {
        self.has_arrivals() || !self.early.is_empty()
    }

    #[inline(always)]
    fn arrival(&self, number: u32) -> Option<Arrival> {
        (number != self.arrived).then(|| self.completion_queue.arrival(number))
    }

    /// The number of the send that is this `arrival`, and its bytes after the address, if it is in a
    /// shared buffer.
    #[inline(always)]
    fn shared_send(&self, arrival: u32) -> Option<(u32, Source<'_>)> {
        let Arrival::Sent(filled) = self.arrival(arrival)? else { return None };
        let (address, rest) =
            self.transport.shared.as_ref()?.bytes(filled).split_value::<Address>()?;
        Some((address.number.get(), rest))
    }

    /// The frame `at` a place, if it has arrived, and the place of the next.
    #[inline(always)]
    fn frame(&self, at: Cursor) -> Option<Result<(Frame<'_>, Cursor), Fault>> {
        let mut after =
            Cursor { arrival: at.arrival.wrapping_add(1), number: at.number.wrapping_add(1), ..at };
        let send = match &self.own {
            Some(own) => match self.arrival(at.arrival)? {
                Arrival::Sent(Filled { index, len }) => {
                    own.get(index.into()).as_source().part(0, len.into())
                }
                Arrival::Immediate(data) => {
                    let header = at.previous.expand(data);
                    after.previous = header.into();
                    return Some(Ok((Frame::whole(header, Source::EMPTY), after)));
                }
            },
            None => match self.early_send(at.number) {
                Some(copy) => {
                    after.arrival = at.arrival;
                    copy
                }
                None => self.shared_send(at.arrival).filter(|&(it, _)| it == at.number)?.1,
            },
        };
        Some(bundle::frame_at(send, at.offset.into()).map(|(frame, offset)| {
            let (offset, previous) = (offset as u16, frame.header.into());
            (frame, Cursor { offset, previous, ..if offset == 0 { after } else { at } })
        }))
    }

    #[inline(always)]
    fn early_send(&self, number: u32) -> Option<Source<'_>> {
        let early = (!self.early.is_empty()).then(|| rarely(&self.early))?;
        early.get(&number).map(|copy| copy[..].into())
    }

    /// The next frame, unless none has arrived.
    #[inline(always)]
    pub fn peek(&mut self) -> Option<Result<Frame<'_>, Fault>> {
        if self.is_shared()
            && self.shared_send(self.next.arrival).is_some_and(|(it, _)| it != self.next.number)
            && let Err(fault) = self.set_early_sends_aside()
        {
            return Some(Err(fault));
        }
        Some(self.frame(self.next)?.map(|(frame, after)| {
            self.after_peeked.set(after);
            frame
        }))
    }

    #[cold]
    fn set_early_sends_aside(&mut self) -> Result<(), Fault> {
        while !self.early.contains_key(&self.next.number)
            && let Some((number, bytes)) = self.shared_send(self.next.arrival)
            && number != self.next.number
        {
            let copy = bytes.to_vec();
            if number.wrapping_sub(self.next.number) >= MOST_EARLY
                || self.early.insert(number, copy).is_some()
            {
                return Err(Fault::Protocol("a frame is far out of order"));
            }
            self.next.arrival = self.next.arrival.wrapping_add(1);
            self.return_shared_buffers();
        }
        Ok(())
    }

    /// Moves past what [`peek`](Self::peek) gave.
    #[inline(always)]
    pub fn advance(&mut self) {
        let number = self.next.number;
        self.next = self.after_peeked.get();
        if !self.early.is_empty() && self.next.number != number {
            self.forget_early_send(number);
        }
    }

    #[cold]
    #[inline(never)]
    fn forget_early_send(&mut self, number: u32) {
        self.early.remove(&number);
    }

    /// The frames that have arrived in order, without taking any.
    pub fn frames(&self) -> impl Iterator<Item = Frame<'_>> {
        let mut at = self.next;
        iter::from_fn(move || {
            let frame;
            (frame, at) = self.frame(at)?.ok()?;
            Some(frame)
        })
    }

    /// Returns the buffers of the frames that have been taken, once they are enough for a batch.
    #[inline(always)]
    pub fn repost(&mut self, queue: &mut dyn Queue) {
        if self.next.arrival.wrapping_sub(self.returned) >= self.batch {
            self.repost_now(queue);
        }
    }

    #[inline(never)]
    fn repost_now(&mut self, queue: &mut dyn Queue) {
        if self.is_shared() {
            return self.return_shared_buffers();
        }
        let count = self.next.arrival.wrapping_sub(self.returned);
        self.returned = self.next.arrival;
        // SAFETY: those are the oldest, and nothing refers to their frames any more.
        if let Err(fault) = unsafe { queue.repost_receives(count as usize) } {
            self.completions.fail(fault);
        }
    }

    fn return_shared_buffers(&mut self) {
        let Some(shared) = &self.transport.shared else { return };
        let first = mem::replace(&mut self.returned, self.next.arrival);
        let taken = (0..self.returned.wrapping_sub(first)).map(|it| first.wrapping_add(it));
        let indices = taken.filter_map(|number| match self.completion_queue.arrival(number) {
            Arrival::Sent(filled) => Some(filled.index),
            Arrival::Immediate(_) => None,
        });
        shared.repost(indices, &*self.transport.adapter);
    }
}

impl Drop for ReceiveQueue {
    fn drop(&mut self) {
        self.completion_queue.release_pins();
        self.next.arrival = self.completion_queue.close(&self.transport.dispatcher.lock());
        self.return_shared_buffers();
        self.transport.channels.fetch_sub(1, Relaxed);
    }
}
