//! Messages in both directions, and the credits that bound them.
//!
//! A message is charged against two limits of its receiver's, one on their number and one on their
//! bytes, and is credited once it has been received. It is accepted only within both, so nothing
//! that was accepted ever waits for the peer's program.

use std::collections::VecDeque;
use std::fmt;

use super::terms::Terms;
use crate::error::Fault;
use crate::rma::{Body, CreditReturn, Credits, Payload};
use crate::sys::bytes::Destination;
use crate::sys::heap;

/// The memory that it takes to keep a message, besides its bytes.
const OVERHEAD: u64 = 128;

/// So many messages, with so many bytes in all.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Amount {
    pub messages: u64,
    pub bytes: u64,
}

impl FromIterator<usize> for Amount {
    fn from_iter<T: IntoIterator<Item = usize>>(lengths: T) -> Self {
        let add = |Self { messages, bytes }, len| Self {
            messages: messages + 1,
            bytes: bytes + len as u64,
        };
        lengths.into_iter().fold(Self::default(), add)
    }
}

impl fmt::Display for Amount {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let plural = if self.messages == 1 { "" } else { "s" };
        write!(out, "{} message{plural} ({} bytes)", self.messages, self.bytes)
    }
}

/// Why a message cannot be accepted yet.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Blocked {
    /// The peer holds as many messages as it allows.
    ReceiveDepth,
    /// It holds as many bytes as it allows.
    UnreceivedBytes,
    /// As many as we allow are waiting for the link.
    SendDepth,
    /// There is no memory for the copy.
    Memory,
}

impl Blocked {
    /// What a send that is blocked so waits for.
    pub fn awaited(self) -> &'static str {
        match self {
            Self::ReceiveDepth => "the peer to read its messages (receive_depth)",
            Self::UnreceivedBytes => "the peer to read its messages (PHOTON_MAX_UNRECEIVED)",
            Self::SendDepth => "the peer's host to take earlier messages (send_depth)",
            Self::Memory => "memory",
        }
    }
}

/// What one end may still send.
#[derive(Default)]
struct Allowance {
    messages: Credits,
    bytes: Credits,
}

impl Allowance {
    fn new(limit: Amount) -> Self {
        Self { messages: Credits::new(limit.messages), bytes: Credits::new(limit.bytes) }
    }

    fn check(&self) -> Result<(), Blocked> {
        match (self.messages.available(), self.bytes.available()) {
            (_, 0) => Err(Blocked::UnreceivedBytes),
            (0, _) => Err(Blocked::ReceiveDepth),
            _ => Ok(()),
        }
    }

    fn spend(&mut self, len: usize) {
        self.messages.spend(1);
        self.bytes.spend(len as u64 + OVERHEAD);
    }

    fn grant(&mut self, credit: Amount) {
        self.messages.grant(credit.messages);
        self.bytes.grant(credit.bytes);
    }
}

/// Whether a message of `len` bytes may take memory, with so many `others` in the same queue. One
/// short message at a time may come from the heap's reserve, so that a program that has run out of
/// memory can still say so.
fn may_allocate(len: usize, others: usize) -> bool {
    !heap::is_short() || (len <= 16 << 10 && others == 0)
}

/// The messages whose sends have returned, until they are known to be at the peer's host.
#[derive(Default)]
pub struct Outgoing {
    allowance: Allowance,
    depth: usize,
    /// The length of each, oldest first.
    lengths: VecDeque<usize>,
    /// For those that the channel has taken, how many frames had gone by then.
    ends: VecDeque<u64>,
    /// How many more the channel has taken since [`mark_ends`](Self::mark_ends).
    unmarked: usize,
    /// How many frames have been delivered, as long as that has concerned a message.
    pub delivered: u64,
}

impl Outgoing {
    pub fn new(terms: &Terms) -> Self {
        Self {
            allowance: Allowance::new(terms.their_limit),
            depth: terms.send_depth as usize,
            ..Self::default()
        }
    }

    pub fn is_empty(&self) -> bool {
        self.lengths.is_empty()
    }

    /// What of the peer's would hold the next message back.
    pub fn obstacle(&self) -> Option<Blocked> {
        // One that has ended has no depth, and no allowance either.
        self.allowance.check().err().filter(|_| self.depth > 0)
    }

    /// How many the channel has yet to take.
    fn queued(&self) -> usize {
        self.lengths.len() - self.ends.len() - self.unmarked
    }

    /// Fails unless the limits of both ends allow another message.
    pub fn check_room(&self) -> Result<(), Blocked> {
        self.allowance.check()?;
        if self.queued() < self.depth { Ok(()) } else { Err(Blocked::SendDepth) }
    }

    /// Makes sure that a message of `len` bytes can be [added](Self::add).
    pub fn reserve(&mut self, len: usize) -> Result<(), Blocked> {
        self.check_room()?;
        let queued = self.queued();
        let has_room = may_allocate(len, queued)
            && self.lengths.try_reserve(1).and(self.ends.try_reserve(queued + 1)).is_ok();
        if has_room { Ok(()) } else { Err(Blocked::Memory) }
    }

    pub fn add(&mut self, len: usize) {
        self.allowance.spend(len);
        self.lengths.push_back(len);
    }

    /// The channel has taken all of the next message.
    pub fn note_sent(&mut self) {
        self.unmarked += 1;
    }

    pub fn has_unmarked(&self) -> bool {
        self.unmarked > 0
    }

    /// The messages that the channel has taken are all within so many `frames`.
    pub fn mark_ends(&mut self, frames: u64) {
        self.ends.extend(std::iter::repeat_n(frames, std::mem::take(&mut self.unmarked)));
    }

    /// The peer's host has so many `frames`.
    pub fn note_delivered(&mut self, frames: u64) {
        if self.lengths.len() > self.ends.len()
            || self.ends.back().is_some_and(|&last| self.delivered < last)
        {
            self.delivered = frames;
        }
        self.forget(self.ends.partition_point(|&end| end <= frames));
    }

    /// The peer's program has received some.
    pub fn grant(&mut self, credit: Amount, limit: Amount) {
        self.allowance.grant(credit);
        let unreceived = limit.messages.saturating_sub(self.allowance.messages.available());
        self.forget(self.lengths.len().saturating_sub(unreceived as usize).min(self.ends.len()));
    }

    fn forget(&mut self, count: usize) {
        self.ends.drain(..count);
        self.lengths.drain(..count);
    }

    /// What may not have arrived.
    pub fn undelivered(&self) -> Amount {
        self.lengths.iter().copied().collect()
    }
}

/// The messages that have arrived, and that the program has yet to receive.
#[derive(Default)]
pub struct Incoming {
    /// The peer's, as we have counted it.
    allowance: Allowance,
    largest: u32,
    queue: VecDeque<Payload>,
    owed_messages: CreditReturn,
    owed_bytes: CreditReturn,
    /// How many the program has received.
    pub taken: u64,
}

impl Incoming {
    pub fn new(&Terms { our_limit, largest_message, .. }: &Terms) -> Self {
        Self {
            allowance: Allowance::new(our_limit),
            largest: largest_message,
            queue: VecDeque::new(),
            owed_messages: CreditReturn::new(our_limit.messages, 0),
            owed_bytes: CreditReturn::new(our_limit.bytes, 0),
            taken: 0,
        }
    }

    pub fn len(&self) -> usize {
        self.queue.len()
    }

    pub fn is_empty(&self) -> bool {
        self.queue.is_empty()
    }

    /// Fails unless the peer may send a message of `len` bytes, and it can be kept.
    pub fn check(&mut self, len: u64) -> Result<(), Fault> {
        if len > self.largest.into() {
            return Err(Fault::Protocol("a message is too long"));
        }
        self.allowance.check().map_err(|_| Fault::Protocol("it sends without a credit"))?;
        let has_room =
            may_allocate(len as usize, self.queue.len()) && self.queue.try_reserve(1).is_ok();
        if has_room { Ok(()) } else { Err(Fault::Exhausted) }
    }

    /// Takes a message, and keeps it if it `is_wanted`.
    pub fn add(&mut self, body: Body<'_>, is_wanted: bool) -> Result<(), Fault> {
        let len = body.bytes().len();
        if let Body::InFrame(_) = body {
            self.check(len as u64)?;
        }
        self.queue.extend(is_wanted.then(|| body.into_payload()).transpose()?);
        self.allowance.spend(len);
        Ok(())
    }

    /// The length of the oldest message, if there is one. If it fits, it is moved `into` there.
    pub fn take(&mut self, into: Destination<'_>) -> Option<usize> {
        let oldest = self.queue.front()?;
        let len = oldest.len();
        if len <= into.len() {
            into.part(0, len).copy_from(oldest[..].into());
            self.queue.pop_front();
            self.taken += 1;
            self.owed_messages.add(1);
            self.owed_bytes.add(len as u64 + OVERHEAD);
        }
        Some(len)
    }

    /// Credits go back in batches, unless the peer may be waiting for one.
    pub fn is_credit_due(&self) -> bool {
        let is_awaited = self.owed_messages.is_owed() && self.allowance.check().is_err();
        is_awaited || self.owed_messages.is_due() || self.owed_bytes.is_due()
    }

    /// Gives what the peer is to be credited with now.
    pub fn take_credit(&mut self) -> Amount {
        let credit = Amount { messages: self.owed_messages.take(), bytes: self.owed_bytes.take() };
        self.allowance.grant(credit);
        credit
    }

    /// Drops the messages, which nobody will receive.
    pub fn clear(&mut self) {
        self.queue = VecDeque::new();
    }
}
