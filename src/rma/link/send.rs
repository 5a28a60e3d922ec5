//! The initiator's side: starting operations, in order, as far as there is room.

use super::frame::{AWAITED, FETCH, Kind, MORE, Tag, WITH_MESSAGE, words_for};
use super::pending::{MOST_UNANSWERED, Wait};
use super::route::check_pages;
use super::{Handler, Link, Status};
use crate::error::{Fault, Refusal};
use crate::memory::Right;
use crate::rma::{Access, Data, Operation, Queued, Token};
use crate::sys::bytes::{Destination, Source};
use crate::sys::sync::rarely;
use crate::transport::{Header, next_piece};

/// The most that is copied through a mapping at once, while the peer is kept from releasing it.
const LARGEST_MAPPED: usize = 4 << 20;

/// How far an operation has got, and by which route.
#[derive(Clone, Copy)]
pub enum Stage {
    /// Its access goes in frames of this length, from this offset on.
    Frames { offset: usize, fragment: usize },
    /// Its access goes through a mapping.
    Mapped { offset: usize },
    /// Its access is to be a direct transfer.
    Direct,
    /// Only its message is left. It `is_awaited` if its access has yet to be acknowledged.
    Message { offset: usize, is_awaited: bool },
}

impl Stage {
    /// Whether some of `operation` has been done already.
    pub fn has_begun(self, operation: &Operation<'_>) -> bool {
        match self {
            Self::Message { offset, .. } => offset > 0 || operation.access.target().is_some(),
            Self::Frames { offset, .. } | Self::Mapped { offset } => offset > 0,
            Self::Direct => false,
        }
    }
}

/// What came of one step of an operation.
pub enum Step {
    /// Nothing: it must wait for room, or for earlier operations.
    Blocked,
    /// This stage is next.
    Next(Stage),
    /// It is all sent, and complete once this has come.
    Awaits(Wait),
    /// The channel has taken it as a direct transfer.
    Posted,
    /// It is complete.
    Done,
}

impl<T: Token> Link<T> {
    /// Starts `operation`, or queues it behind the earlier ones. After an error nothing of it
    /// remains. Otherwise `handler` gets the `token` back when it completes, which may be during
    /// this call.
    #[inline]
    pub fn post(
        &mut self,
        operation: Operation<'_>,
        token: T,
        handler: &mut impl Handler<Token = T>,
    ) -> Result<(), Fault> {
        self.try_post(operation, || token, handler)
            .or_else(|token| self.queue(operation, token(), handler))
    }

    /// [`post`](Self::post) if the operation can leave now as one frame, as nearly every short one
    /// can. Otherwise nothing has happened. The token is made only once it is needed.
    #[inline(always)]
    pub fn try_post<F: FnOnce() -> T>(
        &mut self,
        operation: Operation<'_>,
        token: F,
        handler: &mut impl Handler<Token = T>,
    ) -> Result<(), F> {
        let step = match self.route(&operation) {
            Ok(stage)
                if self.is_clear
                    && self.fits_one_frame(&operation, stage)
                    && check_pages(&operation.access).is_ok() =>
            {
                self.send_frame_of(&operation, stage)
            }
            _ => Step::Blocked,
        };
        if let Step::Blocked = step {
            return rarely(Err(token));
        }
        if self.channel.flush(true) {
            self.status |= Status::BUSY;
        }
        if let Step::Awaits(wait) = step {
            self.pending.push(token(), self.sequence.sent, wait);
            self.status |= self.status_while_pending();
            self.is_clear = !matches!(wait, Wait::Data(_));
        } else {
            handler.completed(token(), Ok(()));
        }
        Ok(())
    }

    #[inline(always)]
    fn fits_one_frame(&self, Operation { access, message }: &Operation<'_>, stage: Stage) -> bool {
        let body_len = message.as_ref().map(|message| message.body.bytes().len());
        match (stage, access) {
            (Stage::Frames { fragment, .. }, Access::Put(data, _)) => {
                data.bytes().len() <= fragment && body_len.is_none_or(|len| len == 0)
            }
            (Stage::Frames { fragment, .. }, Access::Atomic(_, data, _)) => {
                data.bytes().len() <= fragment && body_len.is_none()
            }
            (Stage::Frames { .. }, _) => true,
            (_, Access::None) => body_len <= Some(self.capabilities.frame_len),
            _ => false,
        }
    }

    #[inline(never)]
    fn queue(
        &mut self,
        operation: Operation<'_>,
        token: T,
        handler: &mut impl Handler<Token = T>,
    ) -> Result<(), Fault> {
        let stage = self.route(&operation)?;
        let is_one_copy = matches!(stage, Stage::Mapped { .. })
            && operation.message.is_none()
            && operation.len() <= LARGEST_MAPPED;
        if !matches!(stage, Stage::Direct) && operation.len() <= LARGEST_MAPPED {
            check_pages(&operation.access)?;
        }
        let is_first = self.backlog.is_empty() && !self.has_unapplied_frames();
        if is_one_copy
            && is_first
            && let Step::Done = self.copy_mapped(&operation, 0)?
        {
            self.has_only_mapped = true;
            handler.completed(token, Ok(()));
            return Ok(());
        }
        self.reserve(1)?;
        self.push(Queued { operation: operation.into_owned()?, token });
        self.send_queued(handler, true);
        Ok(())
    }

    /// Makes sure that so many more operations can be [pushed](Self::push).
    pub fn reserve(&mut self, count: usize) -> Result<(), Fault> {
        // Direct transfers may come back to the backlog.
        self.backlog.reserve(count + self.transfers.len())
    }

    /// Queues an operation for which there is room. [`send_queued`](Self::send_queued) must follow.
    pub fn push(&mut self, queued: Queued<T>) {
        self.backlog.push(queued);
    }

    /// Starts as much of the backlog as can go now, and says whether that was anything.
    pub fn send_queued(&mut self, handler: &mut impl Handler<Token = T>, may_batch: bool) -> bool {
        let has_moved = self.advance_backlog(handler);
        if has_moved {
            self.channel.flush(may_batch);
        }
        self.settle();
        has_moved
    }

    /// Says whether anything moved. The caller flushes the channel.
    pub(super) fn advance_backlog(&mut self, handler: &mut impl Handler<Token = T>) -> bool {
        let (steps, sent) = (self.steps, self.sequence.sent);
        while self.is_connected()
            && let Some((position, queued)) = self.backlog.pop()
        {
            let mut stage = self.stage.take();
            let step = self.advance(&queued.operation.get(), &mut stage);
            if let Ok(Step::Blocked) = step {
                self.stage = stage;
                self.backlog.push_front(position, queued);
                break;
            }
            self.steps += 1;
            match step {
                Ok(Step::Awaits(wait)) => self.pending.push(queued.token, self.sequence.sent, wait),
                Ok(Step::Posted) => self.keep_transfer(position, queued, handler),
                ended => handler.completed(queued.token, ended.map(drop).map_err(Fault::from)),
            }
        }
        self.steps > steps || self.sequence.sent > sent
    }

    /// Takes `operation` from its `stage`, or from its beginning, as far as it can go now.
    fn advance(
        &mut self,
        operation: &Operation<'_>,
        stage: &mut Option<Stage>,
    ) -> Result<Step, Refusal> {
        loop {
            let step = match (&operation.access, *stage) {
                (Access::Flush, _) => self.start_flush(),
                (Access::Get(..), _) if self.discards_outputs => Step::Done,
                (_, None) => match self.route(operation)? {
                    Stage::Direct => Step::Next(Stage::Direct),
                    other => check_pages(&operation.access).map(|()| Step::Next(other))?,
                },
                (_, Some(Stage::Mapped { offset })) => self.copy_mapped(operation, offset)?,
                (_, Some(Stage::Direct)) => self.post_direct(operation)?,
                (access, Some(_)) if !self.may_send_frame(access) => Step::Blocked,
                (_, Some(stage)) => self.send_frame_of(operation, stage),
            };
            let Step::Next(next) = step else { return Ok(step) };
            self.steps += u64::from(stage.replace(next).is_some());
        }
    }

    /// Whether a frame of `access` would overtake nothing. The peer reads the memory of a get only
    /// when it has room for the reply, so anything but another get waits for that.
    pub(super) fn may_send_frame(&self, access: &Access<'_>) -> bool {
        (self.pending.gets == 0 || matches!(access, Access::Get(..)))
            && !self.transfers.holds_frames_back
            && !self.target.has_left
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

    /// Sends the next frame of `operation`.
    #[inline(always)]
    pub(super) fn send_frame_of(&mut self, operation: &Operation<'_>, stage: Stage) -> Step {
        let Operation { access, message } = operation;
        let (offset, fragment, is_awaited) = match stage {
            Stage::Frames { offset, fragment } => (offset, fragment, !operation.is_packed()),
            Stage::Message { offset, is_awaited } => {
                (offset, self.capabilities.frame_len, is_awaited)
            }
            Stage::Mapped { .. } | Stage::Direct => unreachable!("those stages send no frame"),
        };
        if !self.has_room_in_window() || (is_awaited && !self.pending.make_room()) {
            return Step::Blocked;
        }
        let last = if is_awaited { Step::Awaits(Wait::Acknowledgement) } else { Step::Done };
        let (tag, words, body, step) = match (stage, access) {
            (Stage::Frames { .. }, Access::Put(data, at) | Access::Atomic(_, data, at)) => {
                let rest = data.bytes().len() - offset;
                let len = next_piece(rest, fragment);
                let tag = match access {
                    Access::Atomic(op, ..) => Tag::new(Kind::Atomic, op.code()),
                    _ => Tag::new(Kind::Put, 0),
                };
                let (tag, word, step) = match message {
                    _ if len < rest => (
                        tag,
                        rest as u64,
                        Step::Next(Stage::Frames { offset: offset + len, fragment }),
                    ),
                    None => (tag, 0, last),
                    Some(it) if tag.is(Kind::Put) && it.body.bytes().is_empty() => {
                        (Tag::new(Kind::Put, it.kind).with(WITH_MESSAGE, true), it.word, last)
                    }
                    Some(_) => {
                        (tag, rest as u64, Step::Next(Stage::Message { offset: 0, is_awaited }))
                    }
                };
                (tag, words_for(word, at.offset(offset)), data.bytes().part(offset, len), step)
            }
            (Stage::Frames { .. }, _) if self.pending.replies == MOST_UNANSWERED => {
                return Step::Blocked;
            }
            (Stage::Frames { .. }, &Access::Get(into, from)) => (
                Tag::new(Kind::Get, 0),
                words_for(into.len() as u64, from),
                Source::EMPTY,
                Step::Awaits(Wait::Data(into)),
            ),
            (Stage::Frames { .. }, Access::Fetch(op, operands, at, into)) => {
                let tag = Tag::new(Kind::Atomic, op.code()).with(FETCH, true);
                (tag, words_for(0, *at), operands.bytes(), Step::Awaits(Wait::Value(*into)))
            }
            (_, Access::Goodbye) => {
                (Tag::new(Kind::Goodbye, 0).with(AWAITED, true), [0; 3], Source::EMPTY, Step::Done)
            }
            _ => {
                let Some(message) = message else { return Step::Done };
                let (body, tag) = (message.body.bytes(), Tag::new(Kind::Message, message.kind));
                let end = body.len().min(offset + fragment);
                let step = if end < body.len() {
                    Step::Next(Stage::Message { offset: end, is_awaited })
                } else {
                    last
                };
                (tag, [message.word, body.len() as u64, 0], body.part(offset, end - offset), step)
            }
        };
        let tag = tag
            .with(MORE, matches!(step, Step::Next(_)))
            .with(AWAITED, matches!(step, Step::Awaits(Wait::Acknowledgement)));
        let is_sent = match (stage, access) {
            (Stage::Frames { .. }, Access::Put(Data::Stable(data), _)) => {
                let header = self.header(tag, words);
                self.channel.send_in_place(header, data.part(offset, body.len()))
                    && self.count_frame(tag)
            }
            _ => self.send(tag, words, body),
        };
        if !is_sent {
            return Step::Blocked;
        }
        let (is_write, sent) = (
            matches!(stage, Stage::Frames { .. }) && !tag.is(Kind::Get) && !tag.has(FETCH),
            self.sequence.sent,
        );
        if is_write {
            self.sequence.last_access = sent;
        }
        if is_write || message.as_ref().is_some_and(|message| message.is_flushed) {
            self.sequence.last_flushed = sent;
            self.unconfirmed += u64::from(matches!(step, Step::Done));
            self.status |= Status::UNCONFIRMED;
        }
        step
    }

    #[inline(always)]
    fn header(&self, tag: Tag, words: [u64; 3]) -> Header {
        Header { tag: tag.0, acknowledged: self.sequence.tellable() as u16, words }
    }

    /// Gives true, for the sake of `&&`.
    #[inline(always)]
    fn count_frame(&mut self, tag: Tag) -> bool {
        #[cfg(test)]
        crate::testing::panic_point(crate::testing::Layer::Rma);
        let sequence = &mut self.sequence;
        sequence.sent += 1;
        sequence.told = sequence.tellable();
        if tag.has(AWAITED) {
            sequence.last_awaited = sequence.sent;
        }
        true
    }

    /// Sends one frame, whatever the window says, unless the channel has no room.
    #[inline(always)]
    pub(super) fn send(&mut self, tag: Tag, words: [u64; 3], body: Source<'_>) -> bool {
        let header = self.header(tag, words);
        self.channel.send(header, body) && self.count_frame(tag)
    }

    /// Makes sure that we will hear when the peer has applied so many `frames`, and says whether so.
    pub(super) fn request_acknowledgement(&mut self, frames: u64) -> bool {
        if self.sequence.acknowledged < frames {
            self.read_side_acknowledgement();
        }
        self.sequence.acknowledged.max(self.sequence.last_awaited) >= frames
            || (!self.target.has_left
                && self.send(Tag::new(Kind::Ack, 0).with(AWAITED, true), [0; 3], Source::EMPTY))
    }

    fn start_flush(&mut self) -> Step {
        let frames = self.sequence.last_flushed;
        // The messages of direct transfers may have yet to be sent.
        let may_start = !self.transfers.holds_frames_back
            && self.pending.make_room()
            && self.request_acknowledgement(frames);
        match may_start {
            true if self.sequence.acknowledged >= frames
                && self.pending.is_empty()
                && self.transfers.is_empty() =>
            {
                Step::Done
            }
            true => Step::Awaits(Wait::Flush(frames)),
            false => Step::Blocked,
        }
    }

    /// Whether the peer may have yet to apply a frame that touches its memory.
    #[inline(always)]
    pub(super) fn has_unapplied_frames(&self) -> bool {
        self.sequence.acknowledged < self.sequence.last_access || !self.pending.is_empty()
    }

    /// Whether the peer's memory may be used without frames, which that would otherwise overtake.
    pub(super) fn may_bypass_frames(&mut self) -> bool {
        self.request_acknowledgement(self.sequence.last_access);
        !self.has_unapplied_frames()
    }

    /// Does the next part of an access through a mapping.
    fn copy_mapped(&mut self, operation: &Operation<'_>, offset: usize) -> Result<Step, Refusal> {
        let (remote, total) = operation.access.target().expect("only an access is mapped");
        if !(self.transfers.is_empty() && self.may_bypass_frames()) {
            return Ok(Step::Blocked);
        }
        // A copy within this process may overlap itself, and so cannot be cut.
        let len = next_piece(
            total - offset,
            if self.capabilities.is_loopback { total } else { LARGEST_MAPPED },
        );
        let is_wanted = !self.discards_outputs;
        let mut act = |there: Destination<'_>| match &operation.access {
            Access::Put(data, _) => there.land(data.bytes().part(offset, len)),
            Access::Get(into, _) if is_wanted => into.part(offset, len).land(there.as_source()),
            Access::Atomic(op, operands, _) => {
                _ = op.apply(operands.bytes().part(offset, len), there)
            }
            Access::Fetch(op, operands, _, into) => {
                let previous = op.apply(operands.bytes(), there);
                is_wanted.then(|| into.copy_from(previous.to_ne_bytes()[..].into()));
            }
            _ => {}
        };
        let right = if let Access::Get(..) = operation.access { Right::Read } else { Right::Write };
        Ok(match self.channel.with_mapped(remote.offset(offset), len, right, &mut act)? {
            false => Step::Next(self.in_frames(&operation.access, offset)),
            true if offset + len < total => Step::Next(Stage::Mapped { offset: offset + len }),
            true if operation.message.is_some() => {
                Step::Next(Stage::Message { offset: 0, is_awaited: false })
            }
            true => Step::Done,
        })
    }
}
