//! The initiator's side: starting operations, in order, as far as there is room.

use std::hint::black_box;

use super::frame::{AWAITED, Kind, Tag};
use super::mapped::LARGEST_MAPPED;
use super::pending::Wait;
use super::pieces::Progress;
use super::route::check_pages;
use super::{Handler, Link, Status};
use crate::error::{Fault, Refusal};
use crate::rma::{Access, Data, Message, Operation, Queued, Token};
use crate::sys::bytes::Source;
use crate::sys::sync::rarely;

/// In a long stream of gets in frames, so many go through an adapter together.
const GETS_PER_SEND: usize = 16;

/// How far an operation has got, and by which route.
#[derive(Clone, Copy)]
pub enum Stage {
    /// Its access goes in frames of this length, from this offset on.
    Frames { offset: usize, fragment: usize },
    /// Its access goes through a mapping.
    Mapped { offset: usize },
    /// The target is to pull its put, but for so many bytes that have been written.
    Pull { written: usize },
    /// Its put is to be written in part, and then pulled.
    Split,
    /// Its access is to be a direct transfer.
    Direct,
    /// Its access is a transfer of pieces, which has routes of its own.
    Pieces(Progress),
    /// Only its message is left. It `is_awaited` if its access has yet to be acknowledged.
    Message { offset: usize, is_awaited: bool },
}

impl Stage {
    /// The start of a message that follows no frame of its own operation.
    pub const MESSAGE: Self = Self::Message { offset: 0, is_awaited: false };

    /// Whether some of `operation` has been done already.
    pub fn has_begun(self, operation: &Operation<'_>) -> bool {
        match self {
            Self::Message { offset, .. } => offset > 0 || operation.access.target().is_some(),
            Self::Frames { offset, .. } | Self::Mapped { offset } => offset > 0,
            Self::Pull { written } => written > 0,
            Self::Pieces(progress) => progress.has_begun(),
            Self::Split | Self::Direct => false,
        }
    }
}

/// Which cases a copy of the short path handles. The one that every short put takes is compiled
/// without the rarer ones, which would push its values out of the registers.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Cases {
    /// Frames and mappings, to a peer that is watched.
    Usual,
    /// Direct transfers too, and to any peer that is connected.
    All,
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
        self.try_post(operation, Cases::All, || token, handler)
            .map_or_else(|token| self.queue(operation, token(), handler), |_| Ok(()))
    }

    /// [`post`](Self::post) if the operation can be done in one step, as nearly every short one
    /// can, and says whether it has completed. Otherwise nothing has happened. The token is made
    /// only once it is needed.
    #[inline(always)]
    pub fn try_post<F: FnOnce() -> T>(
        &mut self,
        operation: Operation<'_>,
        cases: Cases,
        token: F,
        handler: &mut impl Handler<Token = T>,
    ) -> Result<bool, F> {
        let mut has_frame = true;
        let step = match self.route(operation) {
            Ok(Stage::Direct) if cases == Cases::All => {
                return self.try_post_direct(black_box(operation), token);
            }
            _ if !self.is_clear => Step::Blocked,
            Ok(Stage::Frames { fragment, .. }) => self.send_in_one_frame(operation, fragment),
            Ok(Stage::Message { .. }) => self.send_short_message(operation),
            Ok(Stage::Pull { .. }) => self.send_pull(operation, 0),
            Ok(Stage::Mapped { .. }) if !operation.is_packed() => {
                has_frame = operation.message.is_some();
                self.map_and_send(operation)
            }
            _ => Step::Blocked,
        };
        let has_completed = match step {
            Step::Done => {
                handler.completed(token(), Ok(()));
                true
            }
            Step::Awaits(wait) => {
                self.pending.push(token(), self.sequence.sent, wait);
                self.status |= self.status_while_pending();
                self.is_clear = !matches!(wait, Wait::Data(_));
                false
            }
            Step::Next(_) => {
                self.queue_message(operation.message, token());
                false
            }
            Step::Blocked | Step::Posted => return rarely(Err(token)),
        };
        if let Access::Put(Data::Stable(_), _) = operation.access {
            self.tuner.count_start();
        }
        if has_frame && self.channel.flush(true) {
            self.status |= Status::BUSY;
        }
        Ok(has_completed)
    }

    /// Does a whole access through a mapping, and sends its message if there is room.
    #[inline(always)]
    fn map_and_send(&mut self, Operation { access, message }: Operation<'_>) -> Step {
        let may_wait =
            |it: Message<'_>| it.body.bytes().is_empty() && self.backlog.reserve(1).is_ok();
        if !(message.is_none_or(may_wait) && self.try_mapped(access)) {
            return Step::Blocked;
        }
        self.has_only_mapped = message.is_none();
        match self.send_message(message, 0, false) {
            Step::Blocked => Step::Next(Stage::MESSAGE),
            sent => sent,
        }
    }

    /// Queues what is left of an operation whose access is done. There must be room.
    #[cold]
    fn queue_message(&mut self, message: Option<Message<'_>>, token: T) {
        let operation = Operation { access: Access::None, message }.into_owned();
        let operation = operation.expect("it has nothing to copy");
        self.withdrawable = self.backlog.push(Queued { operation, token }) + 1;
        self.settle();
    }

    #[inline(never)]
    fn queue(
        &mut self,
        operation: Operation<'_>,
        token: T,
        handler: &mut impl Handler<Token = T>,
    ) -> Result<(), Fault> {
        let is_direct = matches!(self.route(operation)?, Stage::Direct);
        let is_left_to_channel = is_direct && operation.access.as_transfer().is_some();
        if !is_left_to_channel && operation.len() <= LARGEST_MAPPED {
            check_pages(operation.access)?;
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
        self.is_clear = false;
    }

    /// Starts as much of the backlog as can go now, and says whether that was anything.
    pub fn send_queued(&mut self, handler: &mut impl Handler<Token = T>, may_batch: bool) -> bool {
        let has_moved = self.has_backlog() && self.advance_backlog(handler);
        if has_moved {
            self.channel.flush(may_batch);
        }
        self.settle();
        has_moved
    }

    /// Says whether anything moved. The caller flushes the channel.
    pub(super) fn advance_backlog(&mut self, handler: &mut impl Handler<Token = T>) -> bool {
        let (steps, sent) = (self.steps, self.sequence.sent);
        let may_start = self.is_connected()
            && (self.replay.len() == 0 || self.advance_replay(handler))
            && !self.is_gathering_gets();
        while may_start && let Some((position, queued)) = self.backlog.pop() {
            let mut stage = self.stage.take();
            let step = self.advance(queued.operation.get(), queued.token.is_reported(), &mut stage);
            // One that has come back to the backlog is routed a second time.
            if position >= self.counted {
                self.counted = position + 1;
                self.tuner.count_start();
            }
            if let Ok(Step::Blocked) = step {
                self.stage = stage;
                self.backlog.push_front(position, queued);
                break;
            }
            self.steps += 1;
            match step {
                Ok(Step::Awaits(wait)) => self.pending.push(queued.token, self.sequence.sent, wait),
                Ok(Step::Posted) => {
                    let sent_after = self.announce(queued.operation.get());
                    self.keep_transfer(position, queued, sent_after);
                    // A channel that copies with our own processor may have finished already.
                    self.retire_transfers(handler);
                }
                Ok(_) => handler.completed(queued.token, Ok(())),
                Err(refusal) => {
                    // It has no frame, so nothing may be held from before its report.
                    self.channel.flush(false);
                    handler.completed(queued.token, Err(refusal.into()));
                }
            }
        }
        self.steps > steps || self.sequence.sent > sent
    }

    /// Whether the backlog should wait for more gets, to share a send with them and have their replies
    /// share one too. The peer has enough to answer meanwhile, but the last few of a batch can take a
    /// second round trip.
    fn is_gathering_gets(&self) -> bool {
        self.pending.gets >= 2 * GETS_PER_SEND
            && self.capabilities.is_offloaded
            && self.backlog.len() < GETS_PER_SEND
            && !self.discards_outputs
            && self.backlog.iter().all(|it| matches!(it.operation.get().access, Access::Get(..)))
    }

    /// Takes `operation` from its `stage`, or from its beginning, as far as it can go now.
    pub(super) fn advance(
        &mut self,
        operation: Operation<'_>,
        is_reported: bool,
        stage: &mut Option<Stage>,
    ) -> Result<Step, Refusal> {
        loop {
            let step = match (operation.access, *stage) {
                (Access::Flush, _) => self.start_flush(),
                // Its id must not pass those of the transfers that are under way.
                (Access::Get(..), _) if self.discards_outputs => {
                    match self.transfers.holds_frames_back {
                        true => Step::Blocked,
                        false => Step::Done,
                    }
                }
                (_, None) => match self.route(operation)? {
                    Stage::Direct if is_reported || !self.is_flood(operation.access) => {
                        Step::Next(Stage::Direct)
                    }
                    Stage::Direct => {
                        check_pages(operation.access)?;
                        self.is_flooded = true;
                        Step::Next(self.in_frames(operation.access, 0))
                    }
                    other => check_pages(operation.access).map(|()| Step::Next(other))?,
                },
                (_, Some(Stage::Mapped { offset })) => self.step_mapped(operation, offset)?,
                (_, Some(Stage::Direct)) => self.post_direct(operation)?,
                (Access::Pieces(pieces), Some(Stage::Pieces(mut progress))) => {
                    let step = self.advance_pieces(pieces, operation.message, &mut progress)?;
                    *stage = Some(Stage::Pieces(progress));
                    step
                }
                (_, Some(_)) if !self.may_send_frame_of(operation) => Step::Blocked,
                (Access::Put(data, at), Some(Stage::Split)) => match self.transfers.is_empty() {
                    true => self.start_split(data.bytes(), at)?,
                    false => Step::Blocked,
                },
                (_, Some(stage)) => self.send_frame_of(operation, stage),
            };
            let Step::Next(next) = step else { return Ok(step) };
            self.steps += u64::from(stage.replace(next).is_some());
        }
    }

    fn may_send_frame_of(&self, Operation { access, message }: Operation<'_>) -> bool {
        // The message of a transfer could come between the frames of a long one.
        let may_pass =
            |it: Message<'_>| it.is_overdue && it.body.bytes().len() <= self.capabilities.frame_len;
        (message.is_some_and(may_pass) && !self.target.has_left)
            || self.may_send_frame(matches!(access, Access::Get(..)))
    }

    /// Whether a frame would overtake nothing. The peer reads the memory of a get only when it has
    /// room for the reply, so anything waits for that unless it `is_get` too.
    pub(super) fn may_send_frame(&self, is_get: bool) -> bool {
        (self.pending.gets == 0 || is_get)
            && !self.transfers.holds_frames_back
            && !self.target.has_left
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
}
