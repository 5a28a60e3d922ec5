//! Carrying a link on over a new channel, after its own has failed.
//!
//! Both ends drop the old channel, and tell each other how many frames they have applied. Each then
//! sends the rest again, in their order, with the direct transfers that are not known to have landed
//! in their places among them. Those go in frames this time: a refused access may be what ended the
//! channel, and the target can refuse a frame at no cost to the others.

use std::collections::VecDeque;
use std::mem;

use super::frame::{FETCH, Kind};
use super::journal::Kept;
use super::pending::{MOST_UNANSWERED, Wait};
use super::route::check_pages;
use super::send::{Stage, Step};
use super::{Handler, Link};
use crate::error::Fault;
use crate::rma::{Access, Operation, Queued, Token};
use crate::transport::{AnyChannel, TransferEnd};

/// Something that was started on a channel which has failed.
enum Unfinished<T> {
    /// With the operation that it is the last frame of, if that waits for the peer's answer.
    Frame(Kept, Option<(T, Wait)>),
    /// A transfer or a flush, and how far it has got.
    Operation(Queued<T>, Option<Stage>),
}

/// What is to be sent again.
pub struct Replay<T> {
    /// It comes before the backlog.
    own: VecDeque<Unfinished<T>>,
    /// They come before any new reply.
    pub replies: VecDeque<Kept>,
}

impl<T> Default for Replay<T> {
    fn default() -> Self {
        Self { own: VecDeque::new(), replies: VecDeque::new() }
    }
}

impl<T> Replay<T> {
    /// How many frames and operations of our own are left.
    #[inline(always)]
    pub fn len(&self) -> usize {
        self.own.len()
    }

    pub fn tokens(&self) -> impl DoubleEndedIterator<Item = &T> {
        self.own.iter().filter_map(|unfinished| match unfinished {
            Unfinished::Frame(_, waiting) => waiting.as_ref().map(|(token, _)| token),
            Unfinished::Operation(queued, _) => Some(&queued.token),
        })
    }

    /// The token of each frame that waits for an answer, and what it waits for.
    pub fn waits_mut(&mut self) -> impl Iterator<Item = (&T, &mut Wait)> {
        self.own.iter_mut().filter_map(|unfinished| match unfinished {
            Unfinished::Frame(_, Some((token, wait))) => Some((&*token, wait)),
            _ => None,
        })
    }

    /// Gives up on them all.
    pub fn abandon(self) -> impl Iterator<Item = T> {
        self.own.into_iter().filter_map(|unfinished| match unfinished {
            Unfinished::Frame(_, waiting) => waiting.map(|(token, _)| token),
            Unfinished::Operation(queued, _) => Some(queued.token),
        })
    }
}

impl<T: Token> Link<T> {
    /// Whether it can outlive its channel.
    pub fn can_resume(&self) -> bool {
        self.capabilities.is_replaceable
    }

    /// Whether it is waiting for a new channel.
    pub fn is_suspended(&self) -> bool {
        self.is_suspended
    }

    /// Drops the channel, and has every operation wait until the link is resumed or disconnected.
    /// Says whether it could: a frame that has partly taken effect must not be sent again, and so
    /// must first be taken by a poll.
    pub fn suspend(&mut self) -> bool {
        if self.target.applied_ahead > self.sequence.applied {
            return false;
        }
        // A get that has ended must not be done again, since a later put may have started.
        for transfer in self.transfers.posted.iter_mut().filter(|it| it.landed.is_none()) {
            let Some(TransferEnd::Landed) = self.channel.next_transfer_end() else { break };
            transfer.landed = Some(Stage::MESSAGE);
        }
        self.direct_pieces.forget_running();
        // A frame that was waiting for memory will come again.
        (self.channel, self.is_suspended, self.target.is_starved) =
            (AnyChannel::disconnected(), true, false);
        self.settle();
        true
    }

    /// Goes on over a new `channel`, to a peer that has `applied` so many of our frames. A poll must
    /// follow. After an error it must be disconnected.
    pub fn resume(
        &mut self,
        channel: AnyChannel,
        applied: u64,
        handler: &mut impl Handler<Token = T>,
    ) -> Result<(), Fault> {
        if !(self.sequence.acknowledged..=self.sequence.sent).contains(&applied) {
            return Err(Fault::Protocol("it has lost count of our frames"));
        }
        if channel.capabilities().frame_len < self.capabilities.frame_len {
            return Err(Fault::NoPath);
        }
        self.collect_unfinished(applied, handler);
        self.sequence.rewind(applied);
        // The route that was chosen may not exist any more.
        let front = self.backlog.front().map(|queued| queued.operation.get());
        self.stage = self.stage.filter(|stage| front.is_some_and(|it| stage.has_begun(&it)));
        (self.is_suspended, self.draining) = (false, None);
        self.connect(channel);
        self.release();
        Ok(())
    }

    /// Puts all that comes after so many `applied` frames at the front of the replay.
    fn collect_unfinished(&mut self, applied: u64, handler: &mut impl Handler<Token = T>) {
        // Each has its place: a count of frames, and then frame, transfer or flush.
        let mut own = Vec::new();
        let mut superseded = Vec::new();
        for transfer in mem::take(&mut self.transfers).posted {
            // The peer has applied a frame that was sent after the write, so the write has landed.
            let is_proven = transfer.sent_after.is_some_and(|frames| frames < applied);
            let has_landed = transfer.landed.is_some() || is_proven;
            let has_message = transfer.queued.operation.get().message.is_some();
            let place = (transfer.sent_after.unwrap_or(u64::MAX), 1);
            if has_landed && (transfer.sent_after.is_some() || !has_message) {
                self.complete_transfer(transfer, Ok(()), handler);
                continue;
            }
            superseded.extend(transfer.sent_after.filter(|_| has_message).map(|it| it + 1));
            own.push((place, Unfinished::Operation(transfer.queued, transfer.landed)));
        }

        let mut waiting = VecDeque::new();
        for (frames, token, wait) in self.pending.take_after(applied) {
            if let Wait::Flush(_) = wait {
                let operation = Operation::from(Access::Flush).into_owned();
                let operation = operation.expect("it has nothing to copy");
                let flush = Unfinished::Operation(Queued { operation, token }, None);
                own.push(((frames, 2), flush));
            } else {
                waiting.push_back((frames, token, wait));
            }
        }

        let (mut replies, mut refusals) = (VecDeque::new(), VecDeque::new());
        for (number, frame) in mem::take(&mut self.journal).after(applied) {
            match frame.tag.kind() {
                Kind::Ack => refusals.extend(frame.tag.refusal().map(|it| (frame.words[0], it))),
                Kind::Reply => replies.push_back(frame),
                _ if superseded.contains(&number) => {}
                _ => {
                    let waiter = waiting.pop_front_if(|(frames, ..)| *frames == number);
                    let waiter = waiter.map(|(_, token, wait)| (token, wait));
                    own.push(((number, 0), Unfinished::Frame(frame, waiter)));
                }
            }
        }
        own.sort_by_key(|&(place, _)| place);
        prepend(own.into_iter().map(|(_, it)| it).collect(), &mut self.replay.own);
        prepend(replies, &mut self.replay.replies);
        prepend(refusals, &mut self.sequence.refusals);
    }

    /// Sends as much of the replay as can go now, and says whether that was all of it.
    #[cold]
    pub(super) fn advance_replay(&mut self, handler: &mut impl Handler<Token = T>) -> bool {
        while let Some(unfinished) = self.replay.own.pop_front() {
            let left = match unfinished {
                Unfinished::Frame(frame, waiter) => match self.send_again(&frame) {
                    true => waiter.and_then(|(token, wait)| {
                        self.pending.push(token, self.sequence.sent, wait);
                        None
                    }),
                    false => Some(Unfinished::Frame(frame, waiter)),
                },
                Unfinished::Operation(queued, stage) => self.start_again(queued, stage, handler),
            };
            if let Some(left) = left {
                self.replay.own.push_front(left);
                return false;
            }
            self.steps += 1;
        }
        true
    }

    fn send_again(&mut self, Kept { tag, words, body }: &Kept) -> bool {
        let is_read = tag.is_of_get() || tag.has(FETCH);
        let is_sent = self.may_send_frame(tag.is_of_get())
            && (!is_read || self.pending.replies < MOST_UNANSWERED)
            && self.has_room_in_window()
            && self.pending.make_room()
            && self.send(*tag, *words, body[..].into());
        if is_sent && !is_read && !tag.is(Kind::Goodbye) {
            self.include_in_flushes();
            if !tag.is(Kind::Message) {
                self.sequence.last_access = self.sequence.sent;
            }
        }
        is_sent
    }

    /// Gives it back if it must wait.
    fn start_again(
        &mut self,
        queued: Queued<T>,
        mut stage: Option<Stage>,
        handler: &mut impl Handler<Token = T>,
    ) -> Option<Unfinished<T>> {
        let operation = queued.operation.get();
        let checked = if stage.is_none() { check_pages(operation.access) } else { Ok(()) };
        stage.get_or_insert_with(|| self.in_frames(operation.access, 0));
        match checked.and_then(|()| self.advance(operation, true, &mut stage)) {
            Ok(Step::Blocked) => return Some(Unfinished::Operation(queued, stage)),
            Ok(Step::Awaits(wait)) => self.pending.push(queued.token, self.sequence.sent, wait),
            ended => handler.completed(queued.token, ended.map(drop).map_err(Fault::from)),
        }
        None
    }
}

fn prepend<T>(mut front: VecDeque<T>, queue: &mut VecDeque<T>) {
    front.append(queue);
    *queue = front;
}
