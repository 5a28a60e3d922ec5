//! Turning an operation into frames, one at a time.

use super::frame::{AWAITED, FETCH, Kind, MORE, Tag, words_for};
use super::pending::{MOST_UNANSWERED, Wait};
use super::route::check_pages;
use super::send::{Stage, Step};
use super::{Link, Status};
use crate::memory::Remote;
use crate::rma::{Access, Data, Message, Operation, Token};
use crate::sys::bytes::Source;
use crate::transport::{Header, next_piece};

/// What is left to send of a put, or of an atomic that fetches nothing.
#[derive(Clone, Copy)]
pub struct Write<'a> {
    pub tag: Tag,
    pub data: Data<'a>,
    pub at: Remote,
    /// It completes only with the acknowledgement of its last frame.
    pub is_awaited: bool,
}

impl<'a> Write<'a> {
    /// That of `operation` from this `offset` on, if it has one.
    #[inline(always)]
    fn of(operation: Operation<'a>, offset: usize) -> Option<Self> {
        let (tag, data, at) = match operation.access {
            Access::Put(data, at) => (Tag::new(Kind::Put, 0), data, at),
            Access::Atomic(op, data, at) => (Tag::new(Kind::Atomic, op.code()), data, at),
            _ => return None,
        };
        let data = data.part(offset, data.bytes().len() - offset);
        Some(Self { tag, data, at: at.offset(offset), is_awaited: !operation.is_packed() })
    }

    /// Whether `message` can travel in the header of its last frame.
    #[inline(always)]
    fn can_carry(self, message: Option<Message<'_>>) -> bool {
        match message {
            Some(message) => self.tag.is(Kind::Put) && message.body.bytes().is_empty(),
            None => true,
        }
    }
}

impl<T: Token> Link<T> {
    /// Sends the next frame of `operation`.
    pub(super) fn send_frame_of(&mut self, operation: Operation<'_>, stage: Stage) -> Step {
        let (offset, fragment) = match stage {
            Stage::Frames { offset, fragment } => (offset, fragment),
            Stage::Message { .. } if matches!(operation.access, Access::Goodbye) => {
                let tag = Tag::new(Kind::Goodbye, 0).with(AWAITED, true);
                let is_sent = self.has_room_in_window() && self.send(tag, [0; 3], Source::EMPTY);
                return if is_sent { Step::Done } else { Step::Blocked };
            }
            Stage::Message { offset, is_awaited } => {
                return self.send_message(operation.message, offset, is_awaited);
            }
            Stage::Pull { written } => return self.send_pull(operation, written),
            Stage::Mapped { .. } | Stage::Split | Stage::Direct | Stage::Pieces(_) => {
                unreachable!("those stages send no frame here")
            }
        };
        let Some(write) = Write::of(operation, offset) else {
            return self.send_read(operation.access);
        };
        let rest = write.data.bytes().len();
        let (len, next) = match next_piece(rest, fragment) {
            len if len < rest => (len, Stage::Frames { offset: offset + len, fragment }),
            _ if write.can_carry(operation.message) => {
                return self.send_last_write(write, operation.message);
            }
            len => (len, Stage::Message { offset: 0, is_awaited: write.is_awaited }),
        };
        let piece = Write { data: write.data.part(0, len), ..write };
        let is_sent = self.send_write(piece, write.tag.with(MORE, true), rest as u64);
        if is_sent { Step::Next(next) } else { Step::Blocked }
    }

    /// Sends the access of `operation` and its message, if one frame of at most this `fragment`
    /// holds both.
    #[inline(always)]
    pub(super) fn send_in_one_frame(&mut self, operation: Operation<'_>, fragment: usize) -> Step {
        match Write::of(operation, 0) {
            _ if check_pages(operation.access).is_err() => Step::Blocked,
            Some(write) if write.data.bytes().len() > fragment => Step::Blocked,
            Some(write) if !write.can_carry(operation.message) => Step::Blocked,
            Some(write) => self.send_last_write(write, operation.message),
            None => self.send_read(operation.access),
        }
    }

    /// Sends `operation`, if it is only a message and one frame holds that.
    #[inline(always)]
    pub(super) fn send_short_message(&mut self, operation: Operation<'_>) -> Step {
        match operation {
            Operation { access: Access::None, message: Some(message) }
                if message.body.bytes().len() <= self.capabilities.frame_len =>
            {
                self.send_message(Some(message), 0, false)
            }
            _ => Step::Blocked,
        }
    }

    /// Ends an operation with the last frame of its `write`, which carries any `message`.
    #[inline(always)]
    pub(super) fn send_last_write(
        &mut self,
        write: Write<'_>,
        message: Option<Message<'_>>,
    ) -> Step {
        let (tag, word) = match message {
            Some(it) => (write.tag.with_message(it.kind), it.word),
            None => (write.tag, 0),
        };
        if !self.send_write(write, tag.with(AWAITED, write.is_awaited), word) {
            Step::Blocked
        } else if write.is_awaited {
            Step::Awaits(Wait::Acknowledgement)
        } else {
            self.unconfirmed += 1;
            Step::Done
        }
    }

    /// Sends all of `write` as one frame, and says whether there was room.
    #[inline(always)]
    fn send_write(&mut self, write: Write<'_>, tag: Tag, word: u64) -> bool {
        if !self.has_room_in_window() || (write.is_awaited && !self.pending.make_room()) {
            return false;
        }
        let words = words_for(word, write.at);
        let is_sent = match write.data {
            data if self.capabilities.is_replaceable => {
                self.send_and_keep(tag, words[0], (words[1], words[2]), data.bytes())
            }
            Data::Stable(bytes) if tag.is(Kind::Put) => {
                self.channel.send_in_place(self.header(tag, words), bytes)
            }
            data => self.channel.send(self.header(tag, words), data.bytes()),
        };
        if is_sent {
            self.count_frame(tag, write.data.bytes().len());
            self.count_write(write.at.address, write.data.bytes().len());
        }
        is_sent
    }

    /// The frame that was just sent writes within the `len` bytes at `address`.
    #[inline(always)]
    pub(super) fn count_write(&mut self, address: u64, len: usize) {
        self.sequence.last_access = self.sequence.sent;
        self.unapplied.note_write(self.sequence.sent, address, len);
        self.include_in_flushes();
    }

    /// Sends the one frame that asks for a get or a fetch.
    #[inline(always)]
    fn send_read(&mut self, access: Access<'_>) -> Step {
        let (tag, words, body, wait) = match access {
            Access::Get(into, from) => {
                let words = words_for(into.len() as u64, from);
                (Tag::new(Kind::Get, 0), words, Source::EMPTY, Wait::Data(into))
            }
            Access::Fetch(op, operands, at, into) => {
                let tag = Tag::new(Kind::Atomic, op.code()).with(FETCH, true);
                (tag, words_for(0, at), operands.bytes(), Wait::Value(into))
            }
            _ => unreachable!("any other access is a write, or has no frames"),
        };
        let is_sent = self.pending.replies < MOST_UNANSWERED
            && self.has_room_in_window()
            && self.pending.make_room()
            && self.send(tag, words, body);
        if is_sent { Step::Awaits(wait) } else { Step::Blocked }
    }

    /// Sends the frame of `message` that starts at this `offset` of its body. It `is_awaited` if it
    /// follows an access that has yet to be acknowledged.
    #[inline(always)]
    pub(super) fn send_message(
        &mut self,
        message: Option<Message<'_>>,
        offset: usize,
        is_awaited: bool,
    ) -> Step {
        let Some(Message { kind, word, body, is_flushed, .. }) = message else { return Step::Done };
        let total = body.bytes().len();
        let len = (total - offset).min(self.capabilities.frame_len);
        let is_last = offset + len == total;
        let tag = Tag::new(Kind::Message, kind).with(MORE, !is_last);
        let tag = tag.with(AWAITED, is_last && is_awaited);
        let is_sent = self.has_room_in_window()
            && (!is_awaited || self.pending.make_room())
            && self.send(tag, [word, total as u64, 0], body.bytes().part(offset, len));
        if !is_sent {
            return Step::Blocked;
        }
        if is_flushed {
            self.include_in_flushes();
            self.unconfirmed += u64::from(is_last && !is_awaited);
        }
        match (is_last, is_awaited) {
            (false, _) => Step::Next(Stage::Message { offset: offset + len, is_awaited }),
            (true, true) => Step::Awaits(Wait::Acknowledgement),
            (true, false) => Step::Done,
        }
    }

    /// Has a flush wait for the frame that was just sent.
    #[inline(always)]
    pub(super) fn include_in_flushes(&mut self) {
        self.sequence.last_flushed = self.sequence.sent;
        self.status |= Status::UNCONFIRMED;
    }

    /// Whether another frame may be sent. A peer that only receives sends no frame that could bring
    /// an acknowledgement, so a window that seems full may have been opened from the side.
    #[inline(always)]
    pub(super) fn has_room_in_window(&mut self) -> bool {
        self.sequence.has_room(self.capabilities.window) || self.reopen_window()
    }

    #[cold]
    fn reopen_window(&mut self) -> bool {
        self.read_side_acknowledgement() && self.sequence.has_room(self.capabilities.window)
    }

    #[inline(always)]
    pub(super) fn header(&self, tag: Tag, words: [u64; 3]) -> Header {
        Header { tag: tag.0, acknowledged: self.sequence.tellable() as u16, words }
    }

    #[inline(always)]
    pub(super) fn count_frame(&mut self, tag: Tag, body_len: usize) {
        #[cfg(test)]
        crate::testing::panic_point(crate::testing::Layer::Rma);
        self.traffic.sent.framed += body_len as u64;
        let sequence = &mut self.sequence;
        sequence.sent += 1;
        sequence.told = sequence.tellable();
        if tag.has(AWAITED) {
            sequence.last_awaited = sequence.sent;
        }
    }

    /// Sends one frame, whatever the window says, unless the channel has no room.
    #[inline(always)]
    pub(super) fn send(&mut self, tag: Tag, words: [u64; 3], body: Source<'_>) -> bool {
        let is_sent = match self.capabilities.is_replaceable {
            true => self.send_and_keep(tag, words[0], (words[1], words[2]), body),
            false => self.channel.send(self.header(tag, words), body),
        };
        if is_sent {
            self.count_frame(tag, body.len());
        }
        is_sent
    }

    /// Gives the channel a frame, and the journal a copy. The header comes in parts, which keeps it
    /// in registers on the caller's other path.
    #[cold]
    #[inline(never)]
    fn send_and_keep(
        &mut self,
        tag: Tag,
        first: u64,
        (second, last): (u64, u64),
        body: Source<'_>,
    ) -> bool {
        let header = self.header(tag, [first, second, last]);
        let is_sent = self.journal.make_room(body.len(), self.sequence.acknowledged)
            && (*self.channel).send(header, body);
        if is_sent {
            self.journal.keep(self.sequence.sent + 1, tag, header.words, body);
        }
        is_sent
    }
}
