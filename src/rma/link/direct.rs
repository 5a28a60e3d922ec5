//! Direct transfers, which the channel carries out without the peer's processor.

use std::collections::VecDeque;

use super::route::check_pages;
use super::send::{Stage, Step};
use super::{Handler, Link};
use crate::error::Refusal;
use crate::rma::{Access, Operation, Queued, Token};
use crate::transport::TransferEnd;

/// An operation that the channel has taken.
pub struct Transfer<T> {
    /// That which it had in the backlog.
    position: u64,
    pub queued: Queued<T>,
    /// How many frames had been sent before it, if it is a write that later frames cannot overtake.
    /// Its message, if it has one, was then the next frame.
    pub sent_after: Option<u64>,
    /// It has landed, and its message has got this far.
    pub landed: Option<Stage>,
}

/// They are older than any operation that is pending, since none is posted until those have ended.
pub struct Transfers<T> {
    /// Oldest first.
    pub posted: VecDeque<Transfer<T>>,
    /// A frame could overtake one of them, or its message.
    pub holds_frames_back: bool,
}

impl<T> Default for Transfers<T> {
    fn default() -> Self {
        Self { posted: VecDeque::new(), holds_frames_back: false }
    }
}

impl<T> Transfers<T> {
    #[inline(always)]
    pub fn is_empty(&self) -> bool {
        self.posted.is_empty()
    }

    pub fn len(&self) -> usize {
        self.posted.len()
    }

    pub fn iter(&self) -> impl DoubleEndedIterator<Item = &Queued<T>> {
        self.posted.iter().map(|transfer| &transfer.queued)
    }

    /// Gives up on them all.
    pub fn abandon(self) -> impl Iterator<Item = T> {
        self.posted.into_iter().map(|transfer| transfer.queued.token)
    }
}

impl<T: Token> Link<T> {
    /// Hands the access of `operation` to the channel.
    #[inline(always)]
    pub(super) fn post_direct(&mut self, operation: Operation<'_>) -> Result<Step, Refusal> {
        if !self.may_bypass_frames()
            || self.target.has_left
            || self.transfers.posted.try_reserve(1).is_err()
        {
            return Ok(Step::Blocked);
        }
        let is_posted = match (operation.access, operation.access.as_transfer()) {
            (_, Some((local, remote))) => {
                match self.channel.post_transfer(local, remote, operation.message.is_some()) {
                    Err(Refusal::Unpinnable) => {
                        check_pages(operation.access)?;
                        return Ok(Step::Next(self.in_frames(operation.access, 0)));
                    }
                    posted => posted?,
                }
            }
            (Access::Put(data, remote), None) => {
                check_pages(operation.access)?;
                self.channel.post_copied_write(data.bytes(), remote)
            }
            _ => unreachable!("only a put or a get goes directly"),
        };
        if is_posted {
            self.direct_packed_puts = match operation.access.as_transfer() {
                None => self.direct_packed_puts.saturating_sub(1),
                Some(_) => self.direct_packed_puts_in_a_row(),
            };
        }
        Ok(if is_posted { Step::Posted } else { Step::Blocked })
    }

    /// [`try_post`](Self::try_post) for an operation that an adapter is to carry out. It is given a
    /// copy of `operation`, so that the caller's can stay in registers on its other paths.
    #[inline(never)]
    pub(super) fn try_post_direct<F: FnOnce() -> T>(
        &mut self,
        operation: Operation<'_>,
        token: F,
    ) -> Result<bool, F> {
        let must_wait = self.has_backlog() || self.has_unapplied_frames();
        let is_general = self.discards_outputs || self.channel.costs().has_direct_setup;
        let is_next = !(must_wait || is_general)
            && self.reserve(1).is_ok()
            // The bytes of a packed put are about to be copied.
            && (operation.access.as_transfer().is_some() || check_pages(operation.access).is_ok());
        let Some(Ok(owned)) = is_next.then(|| operation.into_owned()) else { return Err(token) };
        if !matches!(self.post_direct(operation), Ok(Step::Posted)) {
            return Err(token);
        }
        let (position, sent_after) = (self.backlog.skip_position(), self.announce(operation));
        self.keep_transfer(position, Queued { operation: owned, token: token() }, sent_after);
        self.steps += 1;
        self.channel.flush(true);
        self.settle();
        Ok(false)
    }

    /// Sends the message of an `operation` that has just been posted, if that cannot overtake it.
    /// Gives its [`Transfer::sent_after`].
    #[inline(always)]
    pub(super) fn announce(&mut self, operation: Operation<'_>) -> Option<u64> {
        let is_ordered = self.capabilities.orders_frames_after_writes
            && matches!(operation.access, Access::Put(..))
            && !self.transfers.holds_frames_back;
        let fits = operation
            .message
            .as_ref()
            .is_none_or(|it| it.body.bytes().len() <= self.capabilities.frame_len);
        let sent = self.sequence.sent;
        let is_announced = is_ordered
            && fits
            && matches!(self.send_message(operation.message, 0, false), Step::Done);
        // It has not completed, so its loss would be reported as its own failure.
        let is_counted = is_announced && operation.message.is_some_and(|it| it.is_flushed);
        self.unconfirmed -= u64::from(is_counted);
        is_announced.then_some(sent)
    }

    #[inline(always)]
    pub(super) fn keep_transfer(
        &mut self,
        position: u64,
        queued: Queued<T>,
        sent_after: Option<u64>,
    ) {
        self.transfers.holds_frames_back |= sent_after.is_none();
        self.transfers.posted.push_back(Transfer { position, queued, sent_after, landed: None });
    }

    /// Completes the transfers that have ended, once their messages have gone.
    pub(super) fn retire_transfers(&mut self, handler: &mut impl Handler<Token = T>) {
        while let Some(oldest) = self.transfers.posted.front() {
            let landed = oldest.landed.map(|_| TransferEnd::Landed);
            let Some(end) = landed.or_else(|| self.channel.next_transfer_end()) else { return };
            let mut oldest = self.transfers.posted.pop_front().expect("there is one");
            let outcome = match end {
                TransferEnd::Landed if self.send_message_after(&mut oldest) => Ok(()),
                TransferEnd::Landed => return self.transfers.posted.push_front(oldest),
                TransferEnd::Refused(refusal) => Err(refusal),
                TransferEnd::Declined(offset) => {
                    for Transfer { position, queued, .. } in self.transfers.posted.drain(..).rev() {
                        self.backlog.push_front(position, queued);
                    }
                    self.stage = None;
                    let access = oldest.queued.operation.get().access;
                    match check_pages(access) {
                        Err(refusal) => Err(refusal),
                        Ok(()) => {
                            // A get starts again, since one frame asks for all of it.
                            let offset = if matches!(access, Access::Put(..)) { offset } else { 0 };
                            self.traffic.sent.direct += offset as u64;
                            self.stage = Some(self.in_frames(access, offset));
                            self.backlog.push_front(oldest.position, oldest.queued);
                            break;
                        }
                    }
                }
            };
            self.steps += 1;
            self.complete_transfer(oldest, outcome, handler);
        }
        self.transfers.holds_frames_back = false;
    }

    pub(super) fn complete_transfer(
        &mut self,
        Transfer { queued, sent_after, .. }: Transfer<T>,
        outcome: Result<(), Refusal>,
        handler: &mut impl Handler<Token = T>,
    ) {
        // From now on nothing else would report the loss of a message that has gone ahead.
        let Operation { access, message } = queued.operation.get();
        self.unconfirmed += u64::from(sent_after.and(message).is_some_and(|it| it.is_flushed));
        if let (Ok(()), Some((_, len))) = (outcome, access.target()) {
            self.traffic.of(access).direct += len as u64;
        }
        handler.completed(queued.token, outcome.map_err(Into::into));
    }

    /// Says whether all of the message of a `transfer` that has landed has gone, if it has one.
    fn send_message_after(&mut self, transfer: &mut Transfer<T>) -> bool {
        let (operation, stage) =
            (transfer.queued.operation.get(), transfer.landed.get_or_insert(Stage::MESSAGE));
        while operation.message.is_some() && transfer.sent_after.is_none() {
            match (!self.target.has_left).then(|| self.send_frame_of(operation, *stage)) {
                Some(Step::Next(next)) => *stage = next,
                Some(Step::Done) => break,
                _ => return false,
            }
        }
        true
    }
}
