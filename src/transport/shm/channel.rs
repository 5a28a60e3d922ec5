//! One end of a connection over shared memory: a ring each way.

use std::hint::black_box;
use std::time::{Duration, Instant};

use zerocopy::IntoBytes;

use super::inbound::Attachment;
use super::lap::{Growth, Style};
use super::layout::{HELP, LONGEST_FRAGMENT, Segment};
use super::pacing::{self, Pacing};
use super::ring::{self, IN_FIRST_LINE, INLINE, Reader, Writer};
use super::trusted::TrustedPeer;
use crate::error::{Fault, Refusal};
use crate::memory::{Extent, Key, Remote, Right};
use crate::settings::TransportKind;
use crate::sys::bytes::{Destination, Source};
use crate::sys::shared::Shared;
use crate::sys::sync::{prefetch, prefetch_for_writing, rarely};
use crate::transport::{
    Capabilities, Channel, Costs, Frame, Header, Local, NO_PULLS, Reach, TransferEnd, WakePeer,
};

/// In a burst, the writer asks for cache lines this far ahead of their use.
const CELLS_AHEAD: u16 = 16;
const BYTES_AHEAD: u32 = 2 << 10;

/// For less than this, the fence after uncached stores costs more than they can save.
const SHORTEST_UNCACHED: usize = 1 << 10;

/// Shorter fragments would cost more in frames than they gain by overlapping the two copies.
const SHORTEST_FRAGMENT: usize = 4 << 10;

/// Each direct piece takes a system call, and a shorter one is not shared between the two ends.
const SHORTEST_DIRECT_PIECE: usize = 128 << 10;

/// What a channel has of its peer besides the rings.
pub(super) enum Peer {
    /// A rank of the same job, whose memory we may use.
    Trusted(Box<TrustedPeer>),
    /// Only a way to wake it.
    Isolated(WakePeer),
}

/// The channel over shared memory.
#[repr(align(128))]
pub struct ShmChannel {
    ours: Shared<Segment>,
    theirs: Attachment,
    peer: Peer,

    writer: Writer,
    /// We have written since the peer last did.
    in_burst: bool,
    stall: Stall,
    style: Style,
    growth: Growth,

    reader: Reader,
    /// How many more frames this poll may take.
    frames_left: u16,
    pacing: Pacing,
    /// The count that was last given to `release`.
    acknowledged: u16,
}

impl ShmChannel {
    pub(super) fn new(ours: Shared<Segment>, theirs: Attachment, peer: Peer) -> Self {
        Self {
            ours,
            theirs,
            peer,
            writer: Writer::default(),
            in_burst: false,
            stall: Stall::default(),
            style: Style::default(),
            growth: Growth::default(),
            reader: Reader::default(),
            frames_left: 0,
            pacing: Pacing::default(),
            acknowledged: 0,
        }
    }

    /// [`Channel::with_mapped`], in a form that can be inlined.
    #[inline(always)]
    pub fn with_pool(
        &mut self,
        remote: Remote,
        len: usize,
        act: impl FnOnce(Destination<'_>),
    ) -> Result<bool, Refusal> {
        let Peer::Trusted(peer) = &mut self.peer else { return Ok(false) };
        peer.with_pool(&self.ours, remote, len, act)
    }

    /// Makes sure that the peer notices what was just published.
    #[inline(always)]
    fn announce(&self) {
        if !self.theirs.watch.will_notice() {
            self.wake_peer();
        }
    }

    #[cold]
    #[inline(never)]
    fn wake_peer(&self) {
        match &self.peer {
            Peer::Trusted(peer) => peer.wake(),
            Peer::Isolated(wake) => wake(),
        }
    }

    /// Writes a frame whose body fits in its cell.
    #[inline(always)]
    fn write_short(&mut self, tag: u32, words: [u64; 3], body: Source<'_>) -> bool {
        self.writer.write(
            &self.ours.ring,
            tag,
            words,
            body.len(),
            #[inline(always)]
            |to| to.copy_from(body),
        )
    }

    /// Writes a frame of any length, and first takes room back if it must.
    #[inline(never)]
    fn write(&mut self, tag: u32, words: [u64; 3], body: Source<'_>) -> bool {
        let (len, is_cached) = (body.len(), self.style != Style::Uncached);
        let is_written =
            self.write_with(tag, words, len, |to| match is_cached || len < SHORTEST_UNCACHED {
                true => to.copy_from(body),
                false => to.stream_from(body),
            });
        if is_written && is_cached && len > INLINE {
            let ahead = if self.in_burst { BYTES_AHEAD } else { 0 };
            self.writer.prepare_body(&self.ours.ring, ahead, len);
        }
        is_written
    }

    /// [`write`](Self::write) for a body of `len` bytes that `fill` writes.
    #[inline(always)]
    fn write_with(
        &mut self,
        tag: u32,
        words: [u64; 3],
        len: usize,
        fill: impl Fn(Destination<'_>),
    ) -> bool {
        while !self.writer.write(&self.ours.ring, tag, words, len, &fill) {
            if !self.reclaim().0 {
                return false;
            }
        }
        true
    }

    /// See [`Writer::reclaim`]. Looking costs a cache miss, so it is only done for a reason.
    #[inline]
    fn reclaim(&mut self) -> (bool, u16) {
        let (has_moved, acknowledged) = self.writer.reclaim(&self.ours.ring);
        if has_moved {
            self.stall = Stall::default();
        } else if self.stall.has_lasted() {
            self.wake_progress_thread();
        }
        (has_moved, acknowledged)
    }

    /// Wakes the progress thread of a peer whose application has just stopped polling, sooner than
    /// that thread would notice by itself.
    #[cold]
    fn wake_progress_thread(&mut self) {
        if let Peer::Trusted(peer) = &self.peer
            && !(self.writer.is_empty() || self.stall.has_woken_peer)
            && peer.is_polling()
        {
            self.stall.has_woken_peer = true;
            peer.ring_doorbell();
        }
    }

    /// Lets a batch of a stream gather, and starts fetching it.
    #[inline(never)]
    fn await_batch(&mut self) {
        let (ring, first) = (&self.theirs.ring, self.reader.next());
        let (batch, awaited) = self.pacing.batch();
        if ring.has(first) && self.pacing.wait(|| ring.has(first.wrapping_add(awaited - 1))) {
            // That word is the address of a put or an atomic, which is likely to miss too.
            match self.peer {
                Peer::Trusted(_) => {
                    ring.fetch(first, batch, |to| prefetch_for_writing(to as usize))
                }
                Peer::Isolated(_) => ring.fetch(first, batch, |it| _ = black_box(it)),
            }
            self.frames_left = batch;
        }
    }

    /// Does one step of our direct copy, and one of the peer's.
    #[inline(never)]
    fn step_copies(&mut self) -> bool {
        let Self { ours, theirs, writer, peer: Peer::Trusted(peer), .. } = self else {
            return false;
        };
        peer.share_copy(ours, |peer, words, plan| {
            let plan = Source::from(plan.as_bytes());
            writer.reclaim(&ours.ring);
            let is_sent =
                writer.write(&ours.ring, HELP, words, plan.len(), |to| to.copy_from(plan));
            if !theirs.watch.will_notice() {
                peer.wake();
            }
            is_sent
        });
        let (has_copied, has_helped) = (peer.step_copy(ours), peer.step_help(theirs));
        if has_helped {
            self.announce();
        }
        has_copied || has_helped
    }
}

impl Channel for ShmChannel {
    fn capabilities(&self) -> Capabilities {
        Capabilities {
            overlap_len: Some(SHORTEST_FRAGMENT),
            copy_styles: Style::COUNT,
            // In a short ring, each end keeps waiting for the other, and may fall asleep.
            long_stream_style: Style::Long as u8,
            fills_frames: true,
            shortest_direct_piece: SHORTEST_DIRECT_PIECE,
            has_side_acknowledgements: true,
            ..Capabilities::frames_only(TransportKind::Shm.c_name(), LONGEST_FRAGMENT)
        }
    }

    #[inline(always)]
    fn send(&mut self, Header { tag, acknowledged, words }: Header, body: Source<'_>) -> bool {
        let tag = u32::from(acknowledged) << 16 | u32::from(tag);
        let is_written = match body.len() {
            ..=INLINE => {
                self.write_short(tag, words, body) || rarely(&mut *self).write(tag, words, body)
            }
            _ => self.write(tag, words, body),
        };
        if !is_written {
            return false;
        }
        if self.in_burst {
            // Then no lock has to wait for the store. In a conversation the peer is about to read
            // those cells, and had better keep them.
            self.writer.prepare_cell(&self.ours.ring, CELLS_AHEAD, body.len());
        }
        self.in_burst = true;
        true
    }

    #[inline(always)]
    fn send_in_place(&mut self, header: Header, body: Source<'static>) -> bool {
        self.send(header, body)
    }

    fn send_filled(&mut self, header: Header, len: usize, fill: &dyn Fn(Destination<'_>)) -> bool {
        let tag = u32::from(header.acknowledged) << 16 | u32::from(header.tag);
        let is_written = self.write_with(tag, header.words, len, fill);
        self.in_burst |= is_written;
        if !is_written && matches!(self.peer, Peer::Trusted(_)) {
            // A rank that goes on to compute leaves what does not fit to its progress thread, and its
            // peer then waits for that to wake.
            self.writer.lap = self.writer.lap.max(self.growth.lap_for_pieces());
        }
        is_written
    }

    #[inline(always)]
    fn flush(&mut self, _: bool) -> bool {
        self.announce();
        false
    }

    #[inline(always)]
    fn progress(&mut self, _: bool) -> bool {
        self.frames_left = pacing::BATCH;
        if self.pacing.is_streaming() {
            self.await_batch();
        }
        self.is_busy() && self.step_copies()
    }

    #[inline(always)]
    fn receive(&mut self) -> Result<Option<Frame<'_>>, Fault> {
        if self.frames_left == 0 {
            return Ok(None);
        }
        let mut next = self.reader.peek(&self.theirs.ring)?;
        if next.is_some_and(|frame| frame.tag as u16 == HELP as u16) {
            next =
                take_requests(&mut self.reader, &self.theirs, &mut self.peer, self.acknowledged)?;
        }
        let Some(frame) = next else { return Ok(None) };
        let (tag, acknowledged, len) =
            (frame.tag as u16, (frame.tag >> 16) as u16, frame.body.len());
        if self.in_burst {
            // In a conversation, the cache misses of this body can pass while it is checked, and
            // that of our answer while the application decides on one.
            if len > IN_FIRST_LINE {
                let start = frame.body.address();
                (0..len.min(BYTES_AHEAD as usize)).step_by(64).for_each(|at| prefetch(start + at));
            }
            self.writer.prepare_cell(&self.ours.ring, 0, len);
        }
        self.pacing.extend_run(len);
        Ok(Some(Frame::whole(Header { tag, acknowledged, words: frame.words }, frame.body)))
    }

    #[inline(always)]
    fn advance(&mut self) {
        self.reader.advance();
        self.frames_left -= 1;
        if self.reader.is_at_milestone(&self.theirs.ring) {
            self.reader.release(&self.theirs.ring, self.acknowledged);
            self.announce();
        }
    }

    #[inline(always)]
    fn release(&mut self, acknowledged: u16, is_awaited: bool) {
        self.acknowledged = acknowledged;
        self.reader.release(&self.theirs.ring, acknowledged);
        self.theirs.await_frame(self.reader.next());
        if is_awaited {
            self.announce();
        }
        self.pacing.set_awaited(is_awaited);
        if std::mem::take(&mut self.in_burst) {
            self.pacing.end_run();
        }
    }

    #[inline]
    fn acknowledged(&mut self) -> Option<u16> {
        if matches!(self.peer, Peer::Trusted(_))
            && self.ours.pulls.owes_piece_to(&self.theirs.pulls)
        {
            // SAFETY: the peer is trusted.
            unsafe { self.ours.pulls.give_piece_to(&self.theirs.pulls) };
            self.announce();
        }
        let (_, acknowledged) = self.reclaim();
        (!self.theirs.ring.has(self.reader.next())).then_some(acknowledged)
    }

    /// In a conversation the peer is about to write the next cell, and looking at it would cost a
    /// cache miss.
    #[inline(always)]
    fn expects_more(&self) -> bool {
        !self.in_burst
    }

    fn look_ahead(&mut self, visit: &mut dyn FnMut(Frame<'_>) -> bool) {
        // The writer cannot lap frames that are not released, so this ends.
        let mut reader = self.reader.clone();
        while let Ok(Some(frame)) = reader.peek(&self.theirs.ring) {
            let header = Header { tag: frame.tag as u16, acknowledged: 0, words: frame.words };
            if header.tag != HELP as u16 && !visit(Frame::whole(header, frame.body)) {
                return;
            }
            reader.advance();
        }
    }

    #[inline(always)]
    fn is_busy(&self) -> bool {
        matches!(&self.peer, Peer::Trusted(peer) if peer.is_copying())
    }

    fn set_watched(&mut self, watched: bool) {
        self.ours.watch.set(watched);
        if !watched && self.stall.polls > 0 {
            self.wake_progress_thread();
        }
    }

    #[inline(always)]
    fn check(&self, address: u64, key: Key, len: usize) -> Result<Extent, Refusal> {
        if let Peer::Trusted(peer) = &self.peer {
            peer.check(address, key, len)
        } else {
            Ok(Extent::ALL)
        }
    }

    #[inline(always)]
    fn reach(&self, key: Key) -> Reach {
        if let Peer::Trusted(peer) = &self.peer { peer.reach(key) } else { Reach::Frames }
    }

    #[inline(always)]
    fn costs(&mut self) -> Costs {
        let Peer::Trusted(peer) = &self.peer else { return Costs::default() };
        Costs {
            has_direct_setup: true,
            is_peer_polling: peer.is_polling(),
            can_peer_pull: self.theirs.pulls.is_allowed(),
        }
    }

    #[inline(always)]
    fn set_copy_style(&mut self, style: u8) {
        if style != self.style as u8 {
            self.style = Style::from_repr(style).unwrap_or_default();
            self.writer.lap = self.growth.lap(self.style);
        }
    }

    fn pull(
        &mut self,
        into: Destination<'_>,
        address: u64,
    ) -> Result<Result<bool, Refusal>, Fault> {
        let Peer::Trusted(peer) = &mut self.peer else { return Err(NO_PULLS) };
        let pulled = peer.pull((&self.ours, &self.theirs), into, address);
        // The program should hear of this put before the next long copy begins.
        self.frames_left = 1;
        Ok(pulled)
    }

    fn time_in_direct_burst(&self) -> Duration {
        if let Peer::Trusted(peer) = &self.peer { peer.time_in_burst() } else { Duration::ZERO }
    }

    fn with_mapped(
        &mut self,
        remote: Remote,
        len: usize,
        _: Right,
        act: &mut dyn FnMut(Destination<'_>),
    ) -> Result<bool, Refusal> {
        self.with_pool(remote, len, act)
    }

    #[inline(always)]
    fn take_word_waiter(&mut self, address: u64, len: usize) -> bool {
        matches!(&self.peer, Peer::Trusted(peer) if peer.awaited_words().take(address, len))
    }

    fn post_transfer(&mut self, local: Local, remote: Remote, _: bool) -> Result<bool, Refusal> {
        let Peer::Trusted(peer) = &mut self.peer else { return Ok(false) };
        let has_begun = peer.begin_copy(local, remote);
        if has_begun {
            self.step_copies();
        }
        Ok(has_begun)
    }

    fn write_now(&mut self, bytes: Source<'_>, remote: Remote) -> Result<bool, Refusal> {
        let Peer::Trusted(peer) = &mut self.peer else { return Ok(false) };
        peer.write_now(&self.ours, bytes, remote)
    }

    fn next_transfer_end(&mut self) -> Option<TransferEnd> {
        if let Peer::Trusted(peer) = &mut self.peer { peer.take_copy_end() } else { None }
    }

    fn abandon_gets(&mut self) {
        if let Peer::Trusted(peer) = &mut self.peer {
            peer.abandon_get();
        }
    }
}

/// Takes the requests for help that come next, and gives the frame behind them. Only the latest can
/// be for a copy that is still under way, and the next poll helps with that.
#[inline(never)]
fn take_requests<'a>(
    reader: &mut Reader,
    theirs: &'a Attachment,
    peer: &mut Peer,
    acknowledged: u16,
) -> Result<Option<ring::Frame<'a>>, Fault> {
    let Peer::Trusted(peer) = peer else {
        return Err(Fault::Protocol("it asks for help with a copy"));
    };
    loop {
        match reader.peek(&theirs.ring)? {
            Some(frame) if frame.tag as u16 == HELP as u16 => {
                peer.accept_request(frame.words, frame.body)?
            }
            other => {
                reader.release(&theirs.ring, acknowledged);
                theirs.await_frame(reader.next());
                // The writer may be asleep, and waiting for the room.
                if !theirs.watch.will_notice() {
                    peer.wake();
                }
                return Ok(other);
            }
        }
        reader.advance();
    }
}

impl Drop for ShmChannel {
    fn drop(&mut self) {
        // The buffer of our copy is about to be given back, so the peer must take no more of it.
        if let Peer::Trusted(peer) = &self.peer {
            peer.withdraw_request(&self.ours);
            self.ours.pulls.close();
        }
    }
}

/// A run of looks at our ring in which no frame had come back.
#[derive(Default)]
struct Stall {
    polls: u32,
    since: Option<Instant>,
    has_woken_peer: bool,
}

impl Stall {
    const POLLS_PER_CLOCK_READING: u32 = 64;
    const PATIENCE: Duration = Duration::from_micros(100);

    #[inline]
    fn has_lasted(&mut self) -> bool {
        self.polls = self.polls.wrapping_add(1);
        self.polls.is_multiple_of(Self::POLLS_PER_CLOCK_READING)
            && self.since.get_or_insert_with(Instant::now).elapsed() > Self::PATIENCE
    }
}
