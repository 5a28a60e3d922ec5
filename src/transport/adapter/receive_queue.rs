//! The receiving side of a channel: its buffers, its completions, and the order of its frames.

use std::cell::Cell;
use std::collections::BTreeMap;
use std::mem;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use super::buffers::Buffers;
use super::completion_queue::{Arrival, ChannelKey, CompletionQueue, Completions, Filled};
use super::driver::{Queue, Receive};
use super::immediate::Previous;
use super::{AdapterTransport, Address, WINDOW};
use crate::PeerId;
use crate::error::{Fault, OsError, PinFailure};
use crate::sys::bytes::Source;
use crate::sys::random;
use crate::transport::{Frame, Signal, WireHeader};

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

pub struct ReceiveQueue {
    /// Unless the adapter has all peers share its buffers.
    own: Option<Buffers>,
    pub transport: Arc<AdapterTransport>,
    pub completion_queue: Arc<CompletionQueue>,
    /// Names this channel in completions, and in the frames that land in shared buffers.
    pub channel_key: ChannelKey,
    pub completions: Completions,
    /// How many of the oldest arrivals have been taken, and not yet given back.
    taken: usize,
    /// The number of the next frame.
    next: u32,
    /// The frame before that one, and the one that was last looked at.
    previous: Previous,
    peeked: Cell<Previous>,
    /// Copies of the frames that arrived early, by number. If they kept their receive buffers, none
    /// might be left for the frames that they overtook.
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
        let channel_key = completion_queue.open(index, u32::from_ne_bytes(random::bytes()?));
        let channel_key = channel_key.ok_or(Fault::Connect(OsError(libc::EISCONN)))?;
        let completions = Completions::with_room_for(transport.receive_count);
        let (taken, next, previous, peeked, early) = Default::default();
        transport.channels.fetch_add(1, Relaxed);
        Ok(Self {
            own,
            transport,
            completion_queue,
            channel_key,
            completions,
            taken,
            next,
            previous,
            peeked,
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

    /// Whether frames must carry an [`Address`].
    pub fn is_shared(&self) -> bool {
        self.own.is_none()
    }

    /// Whether any frame has been taken.
    pub fn has_heard(&self) -> bool {
        self.next > 0
    }

    /// Whether a frame has arrived that has not been taken.
    pub fn has_arrivals(&self) -> bool {
        self.completions.arrivals.len() > self.taken
    }

    /// The number of the frame that is so many arrivals `ahead` of the next, and its bytes from the
    /// header on, if it is in a shared buffer.
    fn shared_arrival(&self, ahead: usize) -> Option<(u32, Source<'_>)> {
        let &Arrival::Sent(filled) = self.completions.arrivals.get(self.taken + ahead)? else {
            return None;
        };
        Address::split_off(self.transport.shared.as_ref()?.frame(filled))
            .map(|(address, rest)| (address.number.get(), rest))
    }

    /// The frame that is so many `ahead` of the next, if it and all before it have arrived in order.
    #[inline(always)]
    fn frame(&self, ahead: usize, previous: Previous) -> Option<Result<Frame<'_>, Fault>> {
        let Some(own) = &self.own else {
            let (number, bytes) = self.shared_arrival(ahead)?;
            return (number == self.next.wrapping_add(ahead as u32)).then(|| parse(bytes));
        };
        Some(match *self.completions.arrivals.get(self.taken + ahead)? {
            Arrival::Sent(Filled { index, len }) => {
                parse(own.get(index.into()).as_source().part(0, len.into()))
            }
            Arrival::Immediate(data) => Ok(Frame::whole(previous.expand(data), Source::EMPTY)),
        })
    }

    #[inline]
    pub fn peek(&mut self) -> Result<Option<Frame<'_>>, Fault> {
        if self.is_shared() {
            self.set_early_frames_aside()?;
            if self.early.contains_key(&self.next) {
                return parse(self.early[&self.next][..].into()).map(Some);
            }
        }
        match self.frame(0, self.previous) {
            Some(frame) => frame.inspect(|it| self.peeked.set(it.header.into())).map(Some),
            None => self.completions.failure.map_or(Ok(None), Err),
        }
    }

    fn set_early_frames_aside(&mut self) -> Result<(), Fault> {
        while !self.early.contains_key(&self.next)
            && let Some((number, bytes)) = self.shared_arrival(0)
            && number != self.next
        {
            let copy = bytes.to_vec();
            if number.wrapping_sub(self.next) >= MOST_EARLY
                || self.early.insert(number, copy).is_some()
            {
                return Err(Fault::Protocol("a frame is far out of order"));
            }
            self.taken += 1;
            self.return_shared_buffers();
        }
        Ok(())
    }

    #[inline]
    pub fn advance(&mut self) {
        self.taken += usize::from(self.early.is_empty() || self.early.remove(&self.next).is_none());
        (self.next, self.previous) = (self.next.wrapping_add(1), self.peeked.get());
    }

    /// The frames that have arrived in order, without taking any.
    pub fn frames(&self) -> impl Iterator<Item = Frame<'_>> {
        (0..).scan(self.previous, |previous, ahead| {
            self.frame(ahead, *previous)?.ok().inspect(|frame| *previous = frame.header.into())
        })
    }

    /// Returns the buffers of the frames that have been taken, once they are enough for a batch.
    #[inline]
    pub fn repost(&mut self, queue: &mut dyn Queue) {
        match &self.own {
            Some(own) if self.taken >= own.count().div_ceil(8) => {
                let count = mem::take(&mut self.taken);
                self.completions.arrivals.drain(..count);
                // SAFETY: those are the oldest, and nothing refers to their frames any more.
                if let Err(fault) = unsafe { queue.repost_receives(count) } {
                    self.completions.fail(fault);
                }
            }
            Some(_) => {}
            None => self.return_shared_buffers(),
        }
    }

    fn return_shared_buffers(&mut self) {
        if let Some(shared) = self.transport.shared.as_ref().filter(|_| self.taken > 0) {
            let taken = self.completions.arrivals.drain(..mem::take(&mut self.taken));
            let indices = taken.filter_map(|arrival| match arrival {
                Arrival::Sent(filled) => Some(filled.index),
                Arrival::Immediate(_) => None,
            });
            shared.repost(indices, &*self.transport.adapter);
        }
    }
}

#[inline]
fn parse(bytes: Source<'_>) -> Result<Frame<'_>, Fault> {
    let (header, body) = bytes.split(size_of::<WireHeader>().min(bytes.len()));
    let header = header.read::<WireHeader>().ok_or(Fault::Protocol("a frame is too short"))?;
    Ok(Frame::whole(header.into(), body))
}

impl Drop for ReceiveQueue {
    fn drop(&mut self) {
        self.completion_queue.close(&mut self.completions);
        self.taken = self.completions.arrivals.len();
        self.return_shared_buffers();
        self.transport.channels.fetch_sub(1, Relaxed);
    }
}
