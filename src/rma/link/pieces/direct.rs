//! Long pieces, each of which is a direct transfer.
//!
//! They begin once all earlier operations have ended, and nothing later starts before they have. So
//! whenever the channel hands one back or is replaced, all can simply be done again in frames.

use std::sync::Arc;

use super::{Progress, landed, next};
use crate::error::{Fault, Refusal};
use crate::rma::link::Link;
use crate::rma::link::frame::Tag;
use crate::rma::link::send::Step;
use crate::rma::{Access, Message, Pieces, Token};
use crate::transport::{Frame, Reach, TransferEnd};

/// An adapter may have to pin what it is given, and cannot be stopped. So a piece is cut to this
/// length, and a few such are given at a time, which keeps a post and a cancel short.
pub const LONGEST_AT_ONCE: usize = 4 << 20;
const MOST_RUNNING_BYTES: usize = 4 * LONGEST_AT_ONCE;

/// The state of the first operation in the backlog, if it takes this route.
#[derive(Default)]
pub struct DirectPieces {
    approval: Approval,
    /// How many pieces the channel has.
    running: usize,
    /// How many bytes it has been given since it last had none.
    given: usize,
    /// Why it is given no more.
    setback: Option<Setback>,
}

#[derive(Clone, Copy, Default)]
enum Approval {
    #[default]
    Unasked,
    Awaited,
    Answered(Option<Refusal>),
}

#[derive(Clone, Copy)]
enum Setback {
    Refused(Refusal),
    NeedsFrames,
}

impl DirectPieces {
    /// The target has been asked for its approval.
    pub(super) fn expect_verdict(&mut self) {
        self.approval = Approval::Awaited;
    }

    /// Whether the target owes a reply, which follows those to the pending operations.
    pub fn awaits_verdict(&self) -> bool {
        matches!(self.approval, Approval::Awaited)
    }

    /// Takes that reply.
    pub fn take_verdict(&mut self, frame: &Frame<'_>) -> Result<(), Fault> {
        if frame.body.len() + frame.missing > 0 {
            return Err(Fault::Protocol("it sends data that was not asked for"));
        }
        self.approval = Approval::Answered(Tag(frame.header.tag).refusal());
        Ok(())
    }

    /// The channel has dropped the pieces that it had.
    pub fn forget_running(&mut self) {
        if std::mem::take(&mut self.running) > 0 {
            self.setback.get_or_insert(Setback::NeedsFrames);
        }
    }
}

impl<T: Token> Link<T> {
    /// Whether the channel may still be using the local memory of `pieces`, even if they have been
    /// cancelled.
    pub fn is_using(&self, pieces: &Arc<Pieces>) -> bool {
        let first = self.backlog.front().map(|queued| queued.operation.get().access);
        self.direct_pieces.running > 0
            && matches!(first, Some(Access::Pieces(first)) if Arc::ptr_eq(first, pieces))
    }

    pub(super) fn take_approval(&mut self) -> Result<Step, Refusal> {
        let Approval::Answered(refusal) = self.direct_pieces.approval else {
            return Ok(Step::Blocked);
        };
        self.direct_pieces.approval = Approval::Unasked;
        refusal.map_or(Ok(next(Progress::Direct { offset: 0 })), Err)
    }

    /// Hands the channel the piece at this `offset` of the stream, or else waits for those that it has.
    pub(super) fn step_direct_pieces(
        &mut self,
        pieces: &Pieces,
        offset: usize,
        message: Option<Message<'_>>,
        is_abandoned: bool,
    ) -> Result<Step, Refusal> {
        if !(self.transfers.is_empty() && self.may_bypass_frames()) {
            return Ok(Step::Blocked);
        }
        self.retire_pieces();
        if offset < pieces.map.len() && !is_abandoned && self.direct_pieces.setback.is_none() {
            match self.post_piece(pieces, offset) {
                Ok(step) => return Ok(step),
                Err(setback) => self.direct_pieces.setback = Some(setback),
            }
        }
        if self.direct_pieces.running > 0 {
            return Ok(Step::Blocked);
        }
        match self.direct_pieces.setback.take() {
            _ if is_abandoned => Ok(Step::Done),
            Some(Setback::Refused(refusal)) => Err(refusal),
            Some(Setback::NeedsFrames) => Ok(next(Progress::in_frames(pieces))),
            None => Ok(landed(message)),
        }
    }

    fn post_piece(&mut self, pieces: &Pieces, offset: usize) -> Result<Step, Setback> {
        let Pieces { map, local, remote, .. } = pieces;
        if self.channel.reach(remote.key) != Reach::Direct {
            return Err(Setback::NeedsFrames);
        }
        let [(ours, len), (theirs, _)] = [&map.local, &map.remote]
            .map(|layout| layout.parts(offset..map.len()).next().expect("the stream goes on"));
        let len =
            if self.channel.costs().has_direct_setup { len } else { len.min(LONGEST_AT_ONCE) };
        let state = &mut self.direct_pieces;
        if state.running == 0 {
            state.given = 0;
        }
        // As with a put that a frame announces, nothing shows until all the pieces have landed.
        let posted = match self.target.has_left || state.given >= MOST_RUNNING_BYTES {
            true => Ok(false),
            false => self.channel.post_transfer(local.part(ours, len), remote.offset(theirs), true),
        };
        match posted {
            Ok(false) => Ok(Step::Blocked),
            Ok(true) => {
                (state.running, state.given) = (state.running + 1, state.given + len);
                self.traffic.towards(pieces.is_get()).direct += len as u64;
                Ok(next(Progress::Direct { offset: offset + len }))
            }
            Err(Refusal::Unpinnable) => Err(Setback::NeedsFrames),
            Err(refusal) => Err(Setback::Refused(refusal)),
        }
    }

    fn retire_pieces(&mut self) {
        let state = &mut self.direct_pieces;
        while state.running > 0
            && let Some(end) = self.channel.next_transfer_end()
        {
            self.steps += 1;
            match end {
                TransferEnd::Landed => state.running -= 1,
                TransferEnd::Refused(refusal) => {
                    (state.running, state.setback) =
                        (state.running - 1, Some(Setback::Refused(refusal)));
                }
                TransferEnd::Declined(_) => state.forget_running(),
            }
        }
    }
}
