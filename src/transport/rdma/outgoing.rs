//! The half of a link that turns our operations into work, as room and order allow.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::Arc;

use zerocopy::IntoBytes;

use super::Rdma;
use super::adapter::{Action, Addressing, Target};
use super::frame::{Flags, Header, LONGEST_PAYLOAD, WINDOW, widen};
use super::incoming::Owed;
use super::mailbox::Ticket;
use super::message::Message;
use super::relay::Order;
use super::send_queue::SendQueue;
use crate::error::{Fault, Refusal};
use crate::memory::{Extent, Key, Pin, Remote, Rights};
use crate::sys::bytes::{Destination, Source};
use crate::transport::{Admission, Local, Operation, Record, Sink};

/// Where transfers are relayed, a put that is no longer than this is quicker in frames.
const LONGEST_FRAMED: usize = 2 * LONGEST_PAYLOAD;

/// A put or get that is not all staged.
struct Transfer {
    local: Local,
    target: Target,
    /// None is needed for what goes inline.
    pin: Option<Arc<Pin>>,
    staged: usize,
    /// It is to be cut, and must not start unless its end is within the peer's registration too.
    needs_probe: bool,
}

/// An operation that has started, and is all staged.
enum Started {
    /// It ends when the send queue reaches `mark`, and needs its pin until then.
    Transfer { mark: u64, _pin: Option<Arc<Pin>> },
    /// It ends when its last frame is acknowledged.
    Message { last_frame: u64, verdict: Result<(), Refusal>, _pin: Option<Arc<Pin>> },
}

/// Counts of frames, or marks in the send queue, that later work may have to wait for.
#[derive(Default)]
struct Marks {
    /// Frames up to the latest that writes to the peer's memory.
    packed: u64,
    /// Frames up to the latest that asks to be acknowledged.
    prompted: u64,
    /// Frames up to the latest that orders a get.
    get: u64,
    write: u64,
    /// The latest write that is too long for the adapter to keep in order.
    long_write: u64,
    read: u64,
    /// The frame that ended the latest flush: its count, and its mark in the send queue.
    flush: (u64, u64),
}

pub struct Outgoing {
    /// Declared first, so that it has stopped before the transfers' pins go.
    pub queue: SendQueue,
    ticket: Ticket,
    /// One operation is staged at a time, which keeps the order. Its transfer goes first.
    transfer: Option<Transfer>,
    message: Option<Message>,
    /// The message's data, and then its record's body.
    payload: Vec<u8>,
    started: VecDeque<Started>,
    sent: u64,
    acknowledged: u64,
    marks: Marks,
    /// There has been a message since the last flush.
    unflushed: bool,
    wants_flush: bool,
    is_leaving: bool,
    is_peer_leaving: bool,
}

impl Outgoing {
    /// A new link counts as unflushed, so that its first flush tries the path.
    pub fn new(queue: SendQueue, ticket: Ticket) -> Self {
        Self {
            queue,
            ticket,
            transfer: None,
            message: None,
            payload: Vec::new(),
            started: VecDeque::new(),
            sent: 0,
            acknowledged: 0,
            marks: Marks::default(),
            unflushed: true,
            wants_flush: false,
            is_leaving: false,
            is_peer_leaving: false,
        }
    }

    /// Takes an operation on. [`stage`](Self::stage) does the rest.
    pub fn accept(&mut self, operation: &Operation<'_>, hub: &Rdma) -> Result<Admission, Refusal> {
        // Whoever hears that a put is finished may tell the target so, so it must be on its way.
        let would_linger =
            matches!(operation, Operation::Packed { .. }) && !self.may_stage_message();
        if self.transfer.is_some() || self.message.is_some() || would_linger || self.is_peer_leaving
        {
            return Ok(Admission::Full);
        }
        match *operation {
            Operation::Send(record) => {
                self.keep_message(Source::EMPTY, Remote::NOWHERE, Some(record));
            }
            Operation::Packed { data, to, record } => {
                self.keep_message(data, to, record).is_awaited = record.is_none();
            }
            Operation::Transfer { local, remote, record } => match self.queue.capacity.relay {
                Some(addressing) => self.relay(local, remote, record, (hub, addressing))?,
                None => {
                    self.transfer = Some(self.plan(local, remote, hub)?);
                    if record.is_some() {
                        self.keep_message(Source::EMPTY, Remote::NOWHERE, record);
                    }
                }
            },
        }
        Ok(match operation {
            Operation::Send(_) | Operation::Packed { record: Some(_), .. } => Admission::Finished,
            _ => Admission::Started,
        })
    }

    fn keep_message(
        &mut self,
        data: Source<'_>,
        to: Remote,
        record: Option<Record<'_>>,
    ) -> &mut Message {
        let body = record.map_or(Source::EMPTY, |record| record.body);
        self.payload.resize(data.len() + body.len(), 0);
        let (front, back) = self.payload.split_at_mut(data.len());
        Destination::from(front).copy_from(data);
        Destination::from(back).copy_from(body);
        let record = record.map(|record| (record.kind, record.word));
        self.unflushed = true;
        self.message.insert(Message::new(to, data.len(), record))
    }

    /// Makes a transfer into a message for its target to act on.
    fn relay(
        &mut self,
        local: Local,
        to: Remote,
        record: Option<Record<'_>>,
        (hub, addressing): (&Rdma, Addressing),
    ) -> Result<(), Refusal> {
        // The target would take that for a packed put, and check it by address.
        if to.key == Key::NONE {
            return Err(Refusal::StaleKey);
        }
        let (bytes, is_get) = (local.bytes(), matches!(local, Local::Get(_)));
        // An earlier get may have yet to fill the source.
        if !is_get && bytes.len() <= LONGEST_FRAMED && self.acknowledged >= self.marks.get {
            self.keep_message(bytes, to, record).is_awaited = true;
            return Ok(());
        }
        let pin = hub.pin(bytes, Rights { write: is_get, remote: true })?;
        let address = if addressing == Addressing::Virtual { bytes.address() as u64 } else { 0 };
        let order = Order {
            address: address.into(),
            key: pin.remote_key.into(),
            len: (bytes.len() as u64).into(),
        };
        let message = self.keep_message(order.as_bytes().into(), to, record);
        message.order = if is_get { Flags::GET } else { Flags::PUT };
        (message.is_awaited, message.pin) = (true, Some(pin));
        Ok(())
    }

    fn plan(&self, local: Local, remote: Remote, hub: &Rdma) -> Result<Transfer, Refusal> {
        let (bytes, capacity) = (local.bytes(), &self.queue.capacity);
        let target = Target { address: remote.address, key: remote.key.adapter_key() };
        if target.key > capacity.largest_key {
            return Err(Refusal::StaleKey);
        }
        Extent::new(remote.address, bytes.len() as u64).map_err(|_| Refusal::OutOfRange)?;
        let is_get = matches!(local, Local::Get(_));
        let is_inline = !is_get && capacity.in_order && bytes.len() <= capacity.longest_inline;
        let rights = Rights { write: is_get, remote: false };
        let pin = (!is_inline).then(|| hub.pin(bytes, rights)).transpose()?;
        let needs_probe = !is_get && bytes.len() > capacity.longest_transfer;
        Ok(Transfer { local, target, pin, staged: 0, needs_probe })
    }

    /// Stages all that may go now: the current operation, and what is `owed` to the peer.
    pub fn stage(&mut self, owed: &mut Owed) {
        let staged_transfer = self.stage_transfer(owed);
        if self.transfer.is_none() {
            self.stage_message(owed);
        }
        if staged_transfer {
            self.queue.signal();
        }
        while owed.is_pressing() && self.queue.has_room() {
            let verdict = owed.take_verdict().map(|(number, refusal)| Header {
                flags: Flags::VERDICT.bits(),
                kind: refusal as u8,
                word: number.into(),
                ..Header::default()
            });
            self.stage_frame(verdict.unwrap_or_default(), 0..0, owed);
        }
        if self.wants_flush && self.message.is_none() && self.may_stage() {
            // The first frame is the trial of the path, which needs the peer to have its link.
            let needs_answer = self.sent == 0 || !self.queue.capacity.in_order;
            let mut flags = if needs_answer { Flags::PROMPT } else { Flags::empty() };
            flags.set(Flags::LAST, needs_answer && self.is_leaving);
            let mark =
                self.stage_frame(Header { flags: flags.bits(), ..Header::default() }, 0..0, owed);
            self.queue.signal();
            (self.marks.flush, self.unflushed, self.wants_flush) =
                ((self.sent, mark), false, false);
        }
    }

    /// Whether work that follows would not overtake an earlier transfer. A message never counts as
    /// `is_ordered`, since it might then arrive after a write that had failed.
    fn may_follow_transfers(&self, is_read: bool, is_ordered: bool) -> bool {
        let write = if is_ordered { self.marks.long_write } else { self.marks.write };
        (is_read || self.queue.has_reached(self.marks.read))
            && (self.queue.capacity.in_order || self.queue.has_reached(write))
    }

    /// Says whether it staged any part.
    fn stage_transfer(&mut self, owed: &mut Owed) -> bool {
        let Some(mut transfer) = self.transfer.take() else { return false };
        let (total, is_get) =
            (transfer.local.bytes().len(), matches!(transfer.local, Local::Get(_)));
        let capacity = self.queue.capacity;
        let is_ordered = total.min(capacity.longest_transfer) <= capacity.longest_ordered;
        let mut any = false;
        while self.may_stage()
            && self.is_packed_applied(owed)
            && self.may_follow_transfers(is_get, is_ordered)
        {
            any = true;
            let at = |offset| Target {
                address: transfer.target.address + offset as u64,
                ..transfer.target
            };
            if std::mem::take(&mut transfer.needs_probe) {
                self.marks.read = self.queue.stage_probe(at(total - 1));
                continue;
            }
            let len = (total - transfer.staged).min(capacity.longest_transfer);
            let (action, latest) = match is_get {
                true => (Action::Read(at(transfer.staged)), &mut self.marks.read),
                false => (Action::Write(at(transfer.staged)), &mut self.marks.write),
            };
            let key = transfer.pin.as_ref().map(|pin| pin.local_key);
            *latest =
                self.queue.stage(action, transfer.local.bytes().part(transfer.staged, len), key);
            let mark = *latest;
            if !is_get && !is_ordered {
                self.marks.long_write = mark;
            }
            transfer.staged += len;
            if transfer.staged == total {
                self.started.push_back(Started::Transfer { mark, _pin: transfer.pin });
                return true;
            }
        }
        self.transfer = Some(transfer);
        any
    }

    /// The peer's processor applies a packed put, so the adapter could overtake it. If one may be
    /// unapplied, this makes sure that we will hear when it is not. There must be room.
    fn is_packed_applied(&mut self, owed: &mut Owed) -> bool {
        let applied = self.acknowledged >= self.marks.packed;
        if !applied && self.marks.prompted < self.marks.packed {
            self.stage_frame(
                Header { flags: Flags::PROMPT.bits(), ..Header::default() },
                0..0,
                owed,
            );
        }
        applied
    }

    fn may_stage(&self) -> bool {
        self.queue.has_room() && !self.is_peer_leaving
    }

    fn may_stage_message(&self) -> bool {
        self.may_stage()
            && self.sent - self.acknowledged < WINDOW
            && self.may_follow_transfers(false, false)
    }

    fn stage_message(&mut self, owed: &mut Owed) {
        while self.may_stage_message()
            && let Some(message) = &mut self.message
        {
            let (header, part) = message.next_frame(self.payload.len());
            if header.has(Flags::PROMPT) {
                let (last_frame, _pin) = (self.sent, message.pin.take());
                self.started.push_back(Started::Message { last_frame, verdict: Ok(()), _pin });
            }
            self.stage_frame(header, part, owed);
            self.message.take_if(|_| !header.has(Flags::MORE));
        }
    }

    fn stage_frame(&mut self, header: Header, part: Range<usize>, owed: &mut Owed) -> u64 {
        let header = Header {
            ticket: self.ticket.0.into(),
            number: (self.sent as u16).into(),
            acknowledged: (owed.tell() as u16).into(),
            ..header
        };
        self.sent += 1;
        if header.data_len > 0 {
            self.marks.packed = self.sent;
        }
        if header.has(Flags::GET) {
            self.marks.get = self.sent;
        }
        if header.has(Flags::PROMPT) {
            self.marks.prompted = self.sent;
        }
        self.queue.stage_frame(&header, &self.payload[part])
    }

    /// Acts on what the header of the peer's next frame says of ours.
    pub fn hear(&mut self, header: &Header, sink: &mut dyn Sink) -> Result<(), Fault> {
        let nonsense = Fault::Protocol("it answers a frame that was never sent");
        self.is_peer_leaving |= header.has(Flags::LAST);
        if header.has(Flags::VERDICT) {
            let refusal = Refusal::from_code(header.kind).ok_or(nonsense)?;
            let awaited = self.started.iter_mut().find_map(|started| match started {
                Started::Message { last_frame, verdict, .. } if header.word == *last_frame => {
                    Some(verdict)
                }
                _ => None,
            });
            awaited.map_or_else(|| sink.lost(refusal), |verdict| *verdict = Err(refusal));
        }
        self.acknowledged = widen(header.acknowledged, self.acknowledged);
        if self.acknowledged > self.sent {
            self.acknowledged = self.sent;
            return Err(nonsense);
        }
        Ok(())
    }

    /// Reports the operations that have ended.
    pub fn report(&mut self, sink: &mut dyn Sink) {
        while let Some(oldest) = self.started.front() {
            let outcome = match *oldest {
                Started::Transfer { mark, .. } if self.queue.has_reached(mark) => Ok(()),
                Started::Message { last_frame, verdict, .. } if self.acknowledged > last_frame => {
                    verdict
                }
                _ => return,
            };
            self.started.pop_front();
            sink.finished(outcome);
        }
    }

    pub fn was_answered(&self) -> bool {
        self.acknowledged > 0
    }

    /// Has the next flush silence the peer: libfabric's rxm crashes if a send arrives as it closes.
    pub fn part(&mut self) {
        (self.is_leaving, self.unflushed) = (true, true);
    }

    /// Has the next flush send a frame, though there has been no message.
    pub fn doubt(&mut self) {
        self.unflushed = true;
    }

    /// Says whether every message is at the peer, and if not has the next staging find out.
    pub fn flush(&mut self) -> bool {
        self.wants_flush = self.unflushed;
        let (frames, mark) = self.marks.flush;
        let arrived = self.acknowledged >= frames
            || (self.queue.capacity.in_order && self.queue.has_reached(mark));
        arrived && !self.unflushed
    }
}
