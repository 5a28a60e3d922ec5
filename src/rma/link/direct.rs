//! Direct transfers, which the channel carries out without the peer's processor.

use std::collections::VecDeque;

use super::route::check_pages;
use super::send::{Stage, Step};
use super::{Handler, Link};
use crate::error::Refusal;
use crate::rma::{Access, Operation, Queued, Token};
use crate::transport::TransferEnd;

/// Those that the channel has taken, oldest first, each with its position in the backlog.
///
/// They are older than any operation that is pending, since none is posted until those have ended.
pub struct Transfers<T> {
    posted: VecDeque<(u64, Queued<T>)>,
    /// The oldest has landed, and its message has got this far.
    landed: Option<Stage>,
    /// A frame could overtake one of them, or its message.
    pub holds_frames_back: bool,
}

impl<T> Default for Transfers<T> {
    fn default() -> Self {
        Self { posted: VecDeque::new(), landed: None, holds_frames_back: false }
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
        self.posted.iter().map(|(_, queued)| queued)
    }

    /// Gives up on them all.
    pub fn abandon(self) -> impl Iterator<Item = T> {
        self.posted.into_iter().map(|(_, queued)| queued.token)
    }
}

impl<T: Token> Link<T> {
    /// Hands the access of `operation` to the channel.
    pub(super) fn post_direct(&mut self, operation: Operation<'_>) -> Result<Step, Refusal> {
        let (local, remote) =
            operation.access.as_transfer().expect("only a transfer goes directly");
        let may_post = self.may_bypass_frames()
            && !self.target.has_left
            && self.transfers.posted.try_reserve(1).is_ok();
        let is_announced = operation.message.is_some();
        match may_post.then(|| self.channel.post_transfer(local, remote, is_announced)) {
            Some(Ok(true)) => Ok(Step::Posted),
            Some(Ok(false)) | None => Ok(Step::Blocked),
            Some(Err(Refusal::Unpinnable)) => check_pages(operation.access)
                .map(|()| Step::Next(self.in_frames(operation.access, 0))),
            Some(Err(refusal)) => Err(refusal),
        }
    }

    /// Keeps an operation that has just been posted. Its message goes now if it cannot overtake it.
    pub(super) fn keep_transfer(
        &mut self,
        position: u64,
        mut queued: Queued<T>,
        handler: &mut impl Handler<Token = T>,
    ) {
        let operation = queued.operation.get();
        let is_ordered = self.capabilities.orders_frames_after_writes
            && matches!(operation.access, Access::Put(..))
            && !self.transfers.holds_frames_back;
        let fits = operation
            .message
            .as_ref()
            .is_none_or(|it| it.body.bytes().len() <= self.capabilities.frame_len);
        let message = Stage::MESSAGE;
        if is_ordered
            && fits
            && (operation.message.is_none()
                || matches!(self.send_frame_of(operation, message), Step::Done))
        {
            // It has not completed, so its loss would be reported as its own failure.
            self.unconfirmed -= u64::from(operation.message.is_some_and(|it| it.is_flushed));
            queued.operation.forget_message();
        } else {
            self.transfers.holds_frames_back = true;
        }
        self.transfers.posted.push_back((position, queued));
        // A channel that copies with our own processor may have finished already.
        self.retire_transfers(handler);
    }

    /// Completes the transfers that have ended, once their messages have gone.
    pub(super) fn retire_transfers(&mut self, handler: &mut impl Handler<Token = T>) {
        while !self.transfers.is_empty() {
            let end = match self.transfers.landed {
                Some(_) => TransferEnd::Landed,
                None => match self.channel.next_transfer_end() {
                    Some(end) => end,
                    None => return,
                },
            };
            let (position, oldest) = self.transfers.posted.pop_front().expect("there is one");
            let outcome = match end {
                TransferEnd::Landed if self.send_message_after_transfer(oldest.operation.get()) => {
                    Ok(())
                }
                TransferEnd::Landed => return self.transfers.posted.push_front((position, oldest)),
                TransferEnd::Refused(refusal) => Err(refusal),
                TransferEnd::Declined(offset) => {
                    for (position, later) in self.transfers.posted.drain(..).rev() {
                        self.backlog.push_front(position, later);
                    }
                    self.stage = None;
                    match check_pages(oldest.operation.get().access) {
                        Err(refusal) => Err(refusal),
                        Ok(()) => {
                            // A get starts again, since one frame asks for all of it.
                            let offset = if matches!(oldest.operation.get().access, Access::Put(..))
                            {
                                offset
                            } else {
                                0
                            };
                            self.stage =
                                Some(self.in_frames(oldest.operation.get().access, offset));
                            self.backlog.push_front(position, oldest);
                            break;
                        }
                    }
                }
            };
            self.steps += 1;
            handler.completed(oldest.token, outcome.map_err(Into::into));
        }
        self.transfers.holds_frames_back = false;
    }

    /// Says whether all of the message of the oldest transfer has gone, if it has one.
    fn send_message_after_transfer(&mut self, operation: Operation<'_>) -> bool {
        let mut stage = self.transfers.landed.take().unwrap_or(Stage::MESSAGE);
        while operation.message.is_some() {
            match (!self.target.has_left).then(|| self.send_frame_of(operation, stage)) {
                Some(Step::Next(next)) => stage = next,
                Some(Step::Done) => break,
                _ => {
                    self.transfers.landed = Some(stage);
                    return false;
                }
            }
        }
        true
    }
}
