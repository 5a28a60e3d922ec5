//! The half of a link that turns our operations into work, as room and order allow.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::Arc;

use zerocopy::IntoBytes;

use super::Rdma;
use super::adapter::{Action, Target};
use super::chunks::{Chunk, ChunkOrder, Relayed};
use super::frame::{Flags, Header, LONGEST_PAYLOAD, WINDOW, widen};
use super::incoming::Owed;
use super::lease::Lease;
use super::mailbox::{Mailbox, Ticket};
use super::message::{LAST_WORD, Message, next_piece};
use super::send_queue::SendQueue;
use crate::error::{Fault, Refusal};
use crate::memory::{Extent, Key, Pin, Remote, accessible};
use crate::sys::bytes::{Destination, Source};
use crate::transport::{Admission, Local, Operation, OwnedRecord, Record, Sink};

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
    /// Its last word is a write of its own, since the adapter may place one write in any order.
    has_last_word_apart: bool,
}

/// An operation that has started, and is all staged.
enum Started {
    /// It ends when the send queue reaches `mark`.
    Transfer { mark: u64 },
    /// It ends when its last frame is acknowledged. A relayed transfer has one for each chunk.
    Message { last_frame: u64, verdict: Result<(), Refusal>, chunk: Option<Chunk> },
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
    /// Declared first, so that it has stopped before the pin of the current transfer goes.
    pub queue: SendQueue,
    ticket: Ticket,
    /// One operation is staged at a time, which keeps the order. Its transfer goes first.
    transfer: Option<Transfer>,
    relayed: Option<Relayed>,
    message: Option<Message>,
    /// The message's data, and then its record's body.
    payload: Vec<u8>,
    started: VecDeque<Started>,
    /// The size of the bounce buffers of the chunks that have started.
    in_flight: usize,
    /// Why an earlier chunk of the oldest started transfer was refused.
    refused_chunk: Option<Refusal>,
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
            relayed: None,
            message: None,
            payload: Vec::new(),
            started: VecDeque::new(),
            in_flight: 0,
            refused_chunk: None,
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
    pub fn accept(
        &mut self,
        operation: &Operation<'_>,
        owed: &mut Owed,
        hub: &Rdma,
    ) -> Result<Admission, Refusal> {
        // Whoever hears that a put is finished may tell the target so, so it must be on its way.
        let would_linger =
            matches!(operation, Operation::Packed { .. }) && !self.may_stage_message();
        if self.transfer.is_some()
            || self.has_unstaged_message()
            || would_linger
            || self.is_peer_leaving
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
            // Only a packed put may be checked by its address alone.
            Operation::Transfer { remote: Remote { key: Key::NONE, .. }, .. } => {
                return Err(Refusal::StaleKey);
            }
            Operation::Transfer { local, remote, record }
                if self.queue.capacity.relay.is_some() =>
            {
                self.relay(local, remote, record)?;
            }
            // Unregistering waits for a transfer that has taken its pin, so one that would have to
            // wait for the peer is left with the caller.
            Operation::Transfer { local, .. } if !self.may_stage_piece(local, owed) => {
                return Ok(Admission::Full);
            }
            Operation::Transfer { local, remote, record } => {
                self.transfer = Some(self.plan(local, remote, record.is_some(), hub)?);
                if record.is_some() {
                    self.keep_message(Source::EMPTY, Remote::NOWHERE, record);
                }
            }
        }
        Ok(match operation {
            Operation::Send(_) | Operation::Packed { record: Some(_), .. } => Admission::Finished,
            _ => Admission::Started,
        })
    }

    fn has_unstaged_message(&self) -> bool {
        self.message.is_some() || self.relayed.is_some()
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

    /// Makes a transfer into messages for its target to act on.
    fn relay(
        &mut self,
        local: Local,
        to: Remote,
        record: Option<Record<'_>>,
    ) -> Result<(), Refusal> {
        match local {
            Local::Put(source) => accessible::check_read(source)?,
            Local::Get(destination) => accessible::check_write(destination)?,
        }
        match local {
            Local::Put(data) if data.len() <= LONGEST_FRAMED && !self.has_relayed_get() => {
                self.keep_message(data, to, record).is_awaited = true;
            }
            _ => self.relayed = Some(Relayed::new(local, to, record)),
        }
        Ok(())
    }

    /// Whether an earlier get may have yet to fill the source of a put.
    fn has_relayed_get(&self) -> bool {
        self.acknowledged < self.marks.get
    }

    /// Makes the next chunk of a relayed transfer the current message, and says whether it could.
    fn order_chunk(&mut self, hub: &Rdma) -> Result<bool, Fault> {
        let Some(relayed) = &self.relayed else { return Ok(false) };
        if self.message.is_some() || (relayed.is_put() && self.has_relayed_get()) {
            return Ok(false);
        }
        let relayed = self.relayed.as_mut().expect("it was there a moment ago");
        let next = relayed.next_chunk(self.in_flight, &self.queue.capacity, hub)?;
        let Some((chunk, ChunkOrder { kind, remote, order })) = next else { return Ok(false) };
        self.in_flight += chunk.size();
        let record = self.relayed.take_if(|_| chunk.is_last).and_then(|relayed| relayed.record);
        let record = record.as_ref().map(OwnedRecord::borrow);
        let message = self.keep_message(order.as_bytes().into(), remote, record);
        // Each chunk of a get has its own verdict, which says whether its buffer holds the data.
        message.is_continued = kind == Flags::PUT && !chunk.is_last;
        (message.order, message.is_awaited, message.chunk) = (kind, true, Some(chunk));
        Ok(true)
    }

    fn plan(
        &self,
        local: Local,
        remote: Remote,
        has_record: bool,
        hub: &Rdma,
    ) -> Result<Transfer, Refusal> {
        let (bytes, capacity) = (local.bytes(), &self.queue.capacity);
        let target = Target { address: remote.address, key: remote.key.adapter_key() };
        if target.key > capacity.largest_key {
            return Err(Refusal::StaleKey);
        }
        Extent::new(remote.address, bytes.len() as u64).map_err(|_| Refusal::OutOfRange)?;
        let is_get = matches!(local, Local::Get(_));
        let is_inline = !is_get && capacity.may_write_inline(bytes.len());
        let pin = match is_inline {
            true => accessible::check_read(bytes).map(|()| None)?,
            false => Some(hub.pin_for_transfer(bytes, is_get)?),
        };
        // A write to a loan stays whole where it can, so that a refused one changes nothing. A
        // probe could not see to that, because the loan may forbid reading.
        let may_probe = !is_get && !capacity.has_loans;
        let needs_probe = may_probe && bytes.len() > capacity.longest_transfer;
        // The target of a put with a record learns of it from that, and not from its last word.
        let has_last_word_apart = may_probe && !has_record;
        Ok(Transfer { local, target, pin, staged: 0, needs_probe, has_last_word_apart })
    }

    /// Stages what may go now: the current operation, and what is `owed` to the peer.
    ///
    /// It stops after one chunk, so that the peer can start on that while the next is copied, and
    /// says whether it did so.
    pub fn stage(&mut self, owed: &mut Owed, lease: &Lease) -> Result<bool, Fault> {
        self.stage_transfer(owed, &lease.mailbox);
        let has_ordered = self.order_chunk(&lease.hub)?;
        if self.transfer.is_none() {
            self.stage_message(owed);
        }
        // A message that had to wait may have been all that kept the next chunk back.
        let has_ordered = has_ordered || self.order_chunk(&lease.hub)?;
        while owed.is_pressing() && self.queue.has_room() {
            let verdict = owed.take_verdict().map(|(number, refusal)| Header {
                flags: Flags::VERDICT.bits(),
                kind: refusal as u8,
                word: number.into(),
                ..Header::default()
            });
            self.stage_frame(verdict.unwrap_or_default(), 0..0, owed);
        }
        if self.wants_flush && !self.has_unstaged_message() && self.may_stage() {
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
        Ok(has_ordered)
    }

    /// Whether work that follows would not overtake an earlier transfer. A message never counts as
    /// `is_ordered`, since it might then arrive after a write that had failed.
    fn may_follow_transfers(&self, is_read: bool, is_ordered: bool) -> bool {
        let write = if is_ordered { self.marks.long_write } else { self.marks.write };
        (is_read || self.queue.has_reached(self.marks.read))
            && (self.queue.capacity.in_order || self.queue.has_reached(write))
    }

    /// Whether the adapter keeps the pieces of a transfer behind earlier ones that are as short.
    fn is_ordered(&self, local: Local) -> bool {
        let capacity = &self.queue.capacity;
        local.bytes().len().min(capacity.longest_transfer) <= capacity.longest_ordered
    }

    fn may_stage_piece(&mut self, local: Local, owed: &mut Owed) -> bool {
        self.may_stage()
            && self.is_packed_applied(owed)
            && self.may_follow_transfers(matches!(local, Local::Get(_)), self.is_ordered(local))
    }

    fn stage_transfer(&mut self, owed: &mut Owed, mailbox: &Mailbox) {
        let Some(mut transfer) = self.transfer.take() else { return };
        let (total, is_get) =
            (transfer.local.bytes().len(), matches!(transfer.local, Local::Get(_)));
        let capacity = self.queue.capacity;
        while self.may_stage_piece(transfer.local, owed) {
            let at = |offset| Target {
                address: transfer.target.address + offset as u64,
                ..transfer.target
            };
            if std::mem::take(&mut transfer.needs_probe) {
                self.marks.read = self.queue.stage_probe(at(total - 1));
                self.queue.signal();
                continue;
            }
            let rest = total - transfer.staged;
            let len = match transfer.has_last_word_apart && rest > LAST_WORD {
                true => (rest - LAST_WORD).min(capacity.longest_transfer),
                false => next_piece(rest, capacity.longest_transfer),
            };
            let (action, latest) = match is_get {
                true => (Action::Read(at(transfer.staged)), &mut self.marks.read),
                false => (Action::Write(at(transfer.staged)), &mut self.marks.write),
            };
            let is_inline = !is_get && capacity.may_write_inline(len);
            let key = transfer.pin.as_ref().filter(|_| !is_inline).map(|pin| pin.local_key);
            *latest =
                self.queue.stage(action, transfer.local.bytes().part(transfer.staged, len), key);
            let mark = *latest;
            if !is_get && !self.is_ordered(transfer.local) {
                self.marks.long_write = mark;
            }
            transfer.staged += len;
            // Where work ends in order, the last piece's completion speaks for the others.
            if len == rest || !capacity.in_order {
                self.queue.signal();
                let pin = if len == rest { transfer.pin.take() } else { transfer.pin.clone() };
                pin.into_iter().for_each(|pin| mailbox.keep_pin(self.queue.latest_slot(), pin));
            }
            if len == rest {
                return self.started.push_back(Started::Transfer { mark });
            }
        }
        self.transfer = Some(transfer);
    }

    /// Whether the adapter may still be using the application's memory.
    pub fn has_direct_transfers(&self) -> bool {
        !self.queue.has_reached(self.marks.read.max(self.marks.write))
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
                let (last_frame, chunk) = (self.sent, message.chunk.take());
                self.started.push_back(Started::Message { last_frame, verdict: Ok(()), chunk });
            }
            self.message.take_if(|_| part.end == self.payload.len());
            self.stage_frame(header, part, owed);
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
        // The first frame each way is empty and tries the path. It is padded, so that a path whose
        // MTU is too small fails now, while another transport can still be chosen.
        let payload = if self.sent == 1 { &[0; LONGEST_PAYLOAD] } else { &self.payload[part] };
        self.queue.stage_frame(&header, payload)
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
                Started::Transfer { mark } if self.queue.has_reached(mark) => Ok(()),
                Started::Message { last_frame, verdict, .. } if self.acknowledged > last_frame => {
                    verdict
                }
                _ => return,
            };
            let Some(Started::Message { chunk: Some(chunk), .. }) = self.started.pop_front() else {
                sink.finished(outcome);
                continue;
            };
            let (refusal, is_last) = (self.refused_chunk.take().or(outcome.err()), chunk.is_last);
            self.in_flight -= chunk.size();
            chunk.finish(refusal.is_none());
            match is_last {
                true => sink.finished(refusal.map_or(Ok(()), Err)),
                false => self.refused_chunk = refusal,
            }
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
