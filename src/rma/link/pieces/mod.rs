//! Scattered and strided transfers, at the initiator.
//!
//! One stays first in the backlog while it takes one of three routes:
//!
//! - **Frames.** The target is sent its [`Layout`], and checks all of it. A put then sends the stream
//!   of its bytes, and a get is answered with that stream.
//! - **A mapping.** Each piece is a plain copy.
//! - **Direct.** The target is sent its layout only to approve it, and each piece is then a transfer.

mod direct;
mod target;

use std::mem;
use std::ops::Range;
use std::sync::Arc;

use zerocopy::IntoBytes;

pub use self::direct::DirectPieces;
use self::direct::LONGEST_AT_ONCE;
pub use self::target::Layouts;
use super::Link;
use super::frame::{AWAITED, Kind, MORE, Purpose, Tag, words_for};
use super::pending::{MOST_UNANSWERED, Wait};
use super::send::{Stage, Step};
use crate::error::Refusal;
use crate::memory::Right;
use crate::rma::pieces::{Entry, Layout};
use crate::rma::{Message, Pieces, Token};
use crate::sys::bytes::{Destination, Source};
use crate::sys::rows::copy_row;
use crate::transport::{Local, Reach};

/// After so many bytes of one stream, the rest is left to the next poll. A peer that keeps up would
/// otherwise hold a post, and the lock, until the end.
const BYTES_PER_POLL: usize = 1 << 20;

/// A shorter piece shares its cache line with bytes that the target is likely to be using.
const CACHE_LINE: usize = 64;

/// For fewer short pieces than this, a frame costs more than their cache lines.
const LEAST_WORTH_PACKING: usize = 64;

/// How far a transfer of pieces has got. The offsets are in its stream.
#[derive(Clone, Copy)]
pub enum Progress {
    /// The local pages are being checked, and nothing has moved.
    Checking { offset: usize },
    /// It goes through a mapping.
    Mapped { offset: usize },
    /// So many entries of the target's layout have been sent.
    Describing { sent: usize, purpose: Purpose },
    /// The stream of a put is being sent.
    Sending { offset: usize },
    /// The target has yet to say whether it allows the pieces.
    AwaitingApproval,
    /// The pieces are being handed to the channel.
    Direct { offset: usize },
}

impl Progress {
    /// Where it begins.
    pub const START: Self = Self::Checking { offset: 0 };

    /// The start of the route that needs only frames.
    fn in_frames(pieces: &Pieces) -> Self {
        Self::Describing {
            sent: 0,
            purpose: if pieces.is_get() { Purpose::Get } else { Purpose::Put },
        }
    }

    /// Whether the peer has been sent anything, or its memory used.
    pub fn has_begun(self) -> bool {
        !matches!(
            self,
            Self::Checking { .. } | Self::Mapped { offset: 0 } | Self::Describing { sent: 0, .. }
        )
    }

    /// How many bytes of the stream have gone.
    pub fn bytes_sent(self) -> usize {
        match self {
            Self::Mapped { offset } | Self::Sending { offset } | Self::Direct { offset } => offset,
            Self::Checking { .. } | Self::Describing { .. } | Self::AwaitingApproval => 0,
        }
    }

    /// Whether the step to the `next` is the last of this poll.
    fn must_pause_at(self, next: Self) -> bool {
        match (self, next) {
            (_, Self::Checking { .. }) => true,
            (Self::Describing { sent: before, .. }, Self::Describing { sent, .. }) => {
                must_pause(before * size_of::<Entry>()..sent * size_of::<Entry>())
            }
            // As with a contiguous put, the caller does all of a copy through a mapping.
            (_, Self::Mapped { .. }) => false,
            _ => must_pause(self.bytes_sent()..next.bytes_sent()),
        }
    }
}

/// Whether a `range` of a stream, which has just been sent, is the last of this poll.
pub fn must_pause(range: Range<usize>) -> bool {
    range.start / BYTES_PER_POLL < range.end / BYTES_PER_POLL
}

fn next(progress: Progress) -> Step {
    Step::Next(Stage::Pieces(progress))
}

/// The end of an access that needs no acknowledgement.
fn landed(message: Option<Message<'_>>) -> Step {
    if message.is_some() { Step::Next(Stage::MESSAGE) } else { Step::Done }
}

impl<T: Token> Link<T> {
    /// Takes `pieces` as far as they can go now, and keeps their `progress` up to date.
    #[inline(never)]
    pub(super) fn advance_pieces(
        &mut self,
        pieces: &Arc<Pieces>,
        message: Option<Message<'_>>,
        progress: &mut Progress,
    ) -> Result<Step, Refusal> {
        let is_abandoned = pieces.is_cancelled() || (pieces.is_get() && self.discards_outputs);
        loop {
            let step = match *progress {
                Progress::AwaitingApproval => self.take_approval()?,
                Progress::Direct { offset } => {
                    self.step_direct_pieces(pieces, offset, message, is_abandoned)?
                }
                Progress::Checking { .. }
                | Progress::Mapped { .. }
                | Progress::Describing { sent: 0, .. }
                    if is_abandoned =>
                {
                    // Its id must not pass those of the transfers that are under way.
                    if self.transfers.holds_frames_back { Step::Blocked } else { Step::Done }
                }
                Progress::Checking { offset } => self.check_pieces(pieces, offset, message)?,
                Progress::Mapped { offset } => self.map_pieces(pieces, offset, message)?,
                _ if !self.may_send_frame(pieces.is_get()) || !self.has_room_in_window() => {
                    Step::Blocked
                }
                _ if !self.pending.make_room() => Step::Blocked,
                _ if is_abandoned => self.send_early_end(),
                Progress::Describing { sent, purpose } => self.send_layout(pieces, sent, purpose),
                Progress::Sending { offset } => self.send_stream(pieces, offset, message),
            };
            let Step::Next(Stage::Pieces(next)) = step else { return Ok(step) };
            self.steps += 1;
            if mem::replace(progress, next).must_pause_at(next) {
                return Ok(Step::Blocked);
            }
        }
    }

    /// Checks the next of the pages that are in this process, and after the last chooses the route.
    fn check_pieces(
        &mut self,
        pieces: &Pieces,
        offset: usize,
        message: Option<Message<'_>>,
    ) -> Result<Step, Refusal> {
        let Pieces { map, local, remote, .. } = pieces;
        let range = map.local.next_check(offset);
        let (ours, theirs) =
            if pieces.is_get() { (Right::Write, Right::Read) } else { (Right::Read, Right::Write) };
        map.local.check_pages(local.bytes(), range.clone(), ours)?;
        if self.capabilities.is_loopback {
            let mut checked = Ok(());
            self.channel.with_mapped_extent(*remote, map.remote.extent_len(), &mut |there| {
                checked = map.remote.check_pages(there.as_source(), range.clone(), theirs);
            })?;
            checked?;
        }
        Ok(next(match range.end < map.len() {
            true => Progress::Checking { offset: range.end },
            false => self.route_pieces(pieces, message.is_some()),
        }))
    }

    fn route_pieces(&mut self, pieces: &Pieces, has_message: bool) -> Progress {
        let (layout, costs) = (&pieces.map.remote, self.channel.costs());
        let shortest = self.capabilities.shortest_direct_piece;
        match self.channel.reach(pieces.remote.key) {
            Reach::Mapped if self.capabilities.is_loopback => Progress::Mapped { offset: 0 },
            Reach::Mapped => {
                // Packed, short pieces cross between the caches in far fewer lines.
                let is_sparse = layout.mean_piece() < CACHE_LINE
                    && layout.extent_len() / 2 > layout.len()
                    && layout.count() >= LEAST_WORTH_PACKING;
                // Frames need the target's processor, so it must be polling, or be about to wait for
                // the message.
                match is_sparse && (costs.is_peer_polling || has_message) {
                    true => Progress::in_frames(pieces),
                    false => Progress::Mapped { offset: 0 },
                }
            }
            // An adapter refuses one transfer as a whole, so that needs no approval.
            Reach::Direct
                if layout.count() == 1
                    && layout.len() <= LONGEST_AT_ONCE
                    && !costs.has_direct_setup =>
            {
                Progress::Direct { offset: 0 }
            }
            // The round trip for the approval is repaid by a few such pieces.
            Reach::Direct if layout.mean_piece() >= shortest && layout.len() / 8 >= shortest => {
                let purpose =
                    if pieces.is_get() { Purpose::ApproveGet } else { Purpose::ApprovePut };
                Progress::Describing { sent: 0, purpose }
            }
            Reach::Direct | Reach::Frames => Progress::in_frames(pieces),
        }
    }

    /// Copies the next part of the stream through a mapping.
    fn map_pieces(
        &mut self,
        pieces: &Pieces,
        offset: usize,
        message: Option<Message<'_>>,
    ) -> Result<Step, Refusal> {
        if !(self.transfers.is_empty() && self.may_bypass_frames()) {
            return Ok(Step::Blocked);
        }
        let Pieces { map, local, remote, .. } = pieces;
        let end = map.len().min(offset + BYTES_PER_POLL);
        let mut copy = |there: Destination<'_>| {
            for (ours, theirs) in map.local.rows(offset..end).zip(map.remote.rows(offset..end)) {
                match *local {
                    Local::Put(here) => copy_row((there, theirs), (here, ours)),
                    Local::Get(here) => copy_row((here, ours), (there.as_source(), theirs)),
                }
            }
        };
        if !self.channel.with_mapped_extent(*remote, map.remote.extent_len(), &mut copy)? {
            return Ok(next(Progress::in_frames(pieces)));
        }
        self.traffic.towards(pieces.is_get()).mapped += (end - offset) as u64;
        Ok(if end < map.len() { next(Progress::Mapped { offset: end }) } else { landed(message) })
    }

    /// Sends the next frame of the target's layout, of which so many entries have been `sent`.
    fn send_layout(&mut self, pieces: &Arc<Pieces>, sent: usize, purpose: Purpose) -> Step {
        let (block, entries) = pieces.map.remote.description();
        let end = entries.len().min(sent + self.capabilities.frame_len / size_of::<Entry>());
        let tag = Tag::new(Kind::Layout, purpose as u8).with(MORE, end < entries.len());
        let is_sent = (purpose == Purpose::Put || self.pending.replies < MOST_UNANSWERED)
            && self.pending.make_room_for_layout(entries.len())
            && self.send(
                tag,
                words_for(block, pieces.remote),
                entries[sent..end].as_bytes().into(),
            );
        match purpose {
            _ if !is_sent => Step::Blocked,
            _ if end < entries.len() => next(Progress::Describing { sent: end, purpose }),
            Purpose::Put => next(Progress::Sending { offset: 0 }),
            Purpose::Get => Step::Awaits(self.pending.expect_stream(pieces)),
            Purpose::ApprovePut | Purpose::ApproveGet => {
                self.direct_pieces.expect_verdict();
                next(Progress::AwaitingApproval)
            }
        }
    }

    /// Sends the next frame of the stream of a put.
    fn send_stream(
        &mut self,
        pieces: &Pieces,
        offset: usize,
        message: Option<Message<'_>>,
    ) -> Step {
        let Pieces { map, local, remote, .. } = pieces;
        let (more, last) =
            (Tag::new(Kind::Scatter, 0).with(MORE, true), Tag::new(Kind::Scatter, 0));
        // A message with no body travels in the header of the last frame.
        let (last, word) = match message {
            None => (last.with(AWAITED, true), 0),
            Some(it) if it.body.bytes().is_empty() => {
                (last.with_message(it.kind).with(AWAITED, true), it.word)
            }
            Some(_) => (more, 0),
        };
        let words = [word, offset as u64, 0];
        self.prepare_staging();
        let Some(end) =
            self.send_gathered([more, last], words, (&map.local, local.bytes()), offset)
        else {
            return Step::Blocked;
        };
        self.count_write(remote.address, map.remote.extent_len());
        match () {
            () if end < map.len() => next(Progress::Sending { offset: end }),
            () if last.has(MORE) => Step::Next(Stage::Message { offset: 0, is_awaited: true }),
            () => Step::Awaits(Wait::Acknowledgement),
        }
    }

    /// Tells the target that no more of a layout, or of a stream, will follow.
    fn send_early_end(&mut self) -> Step {
        match self.send(Tag::new(Kind::Scatter, 0).with(AWAITED, true), [0; 3], Source::EMPTY) {
            true => Step::Awaits(Wait::Acknowledgement),
            false => Step::Blocked,
        }
    }

    /// Sends one frame with the stream of some `bytes` from this `offset` on, and gives the offset
    /// after it, unless there is no room. It has the tag `last` if it ends the stream.
    fn send_gathered(
        &mut self,
        [more, last]: [Tag; 2],
        words: [u64; 3],
        (layout, bytes): (&Layout, Source<'_>),
        offset: usize,
    ) -> Option<usize> {
        if offset == 0 && layout.len() > BYTES_PER_POLL {
            self.channel.set_copy_style(self.capabilities.long_stream_style);
        }
        let mut end = layout.len().min(offset + self.capabilities.copied_len);
        // The journal needs its copy in one place.
        let is_journaled = self.capabilities.is_replaceable;
        // A short frame had better share a system call with its neighbours.
        let is_long = end - offset > self.capabilities.frame_len && !is_journaled;
        let (shortest, part) =
            (self.capabilities.shortest_unpacked_piece, |at, len| bytes.part(at, len));
        let parts = is_long.then(|| layout.unpacked_parts(offset..end, shortest, part)).flatten();
        parts.iter().for_each(|it| end = offset + it.iter().map(|part| part.len()).sum::<usize>());
        let (tag, len) = (if end < layout.len() { more } else { last }, end - offset);
        let (header, fill) =
            (self.header(tag, words), |to: Destination<'_>| layout.gather(bytes, offset, to));
        let is_sent = match parts {
            Some(parts) => self.channel.send_parts(header, &parts),
            None if !self.must_stage() => self.channel.send_filled(header, len, &fill),
            None => return self.send_staged(tag, words, len, fill).then_some(end),
        };
        is_sent.then(|| self.count_frame(tag, len)).map(|()| end)
    }

    /// Sends a frame whose `len` bytes `fill` writes, over a channel that can only copy a body.
    fn send_staged(
        &mut self,
        tag: Tag,
        words: [u64; 3],
        len: usize,
        fill: impl FnOnce(Destination<'_>),
    ) -> bool {
        let mut staging = mem::take(&mut self.staging);
        fill((&mut staging[..len]).into());
        let is_sent = self.send(tag, words, staging[..len].into());
        self.staging = staging;
        is_sent
    }

    /// Makes sure that [`send_staged`](Self::send_staged) needs no memory, since a region may be
    /// open by then.
    fn prepare_staging(&mut self) {
        if self.must_stage() {
            self.staging.resize(self.capabilities.copied_len, 0);
        }
    }

    fn must_stage(&self) -> bool {
        !self.capabilities.fills_frames || self.capabilities.is_replaceable
    }
}
