//! One end of the protocol between two peers, over any channel.
//!
//! An operation passes through up to two of three queues. It waits in the *backlog* until it can
//! start. It is then among the *transfers* if the channel carries it out directly, or *pending* if it
//! has gone in frames and needs the peer's answer. Nothing here waits or locks.

mod direct;
mod frame;
mod framing;
mod journal;
mod mapped;
mod pending;
mod pieces;
mod pull;
mod receive;
mod reply;
mod resume;
mod route;
mod send;
mod sequence;
mod state;
mod tuner;

use std::mem;

use bitflags::bitflags;

use self::direct::Transfers;
use self::journal::Journal;
use self::pending::Pending;
use self::pieces::DirectPieces;
use self::pull::Unapplied;
use self::receive::Target;
pub use self::receive::{Body, Payload, Received, payload_of};
use self::resume::Replay;
pub use self::send::Cases;
use self::send::Stage;
use self::sequence::Sequence;
use self::state::Traffic;
pub use self::state::Unfinished;
use self::tuner::Tuner;
use super::{Access, Queue, Queued, Token};
use crate::error::{Fault, PinFailure, Refusal};
use crate::memory::{Extent, Key, MemoryWindow, Permission, Region, Right};
use crate::transport::{AnyChannel, Capabilities};

/// Takes what a link has to report, and says what its peer may use.
pub trait Handler {
    /// What it attaches to an operation.
    type Token: Token;

    /// Opens the memory that allows the peer this `right` to `len` bytes at `address`, under the key
    /// with this `fingerprint`. It must not allocate.
    fn open(
        &self,
        fingerprint: u64,
        address: u64,
        len: u64,
        right: Right,
    ) -> Result<Region, Refusal>;

    /// An empty buffer with room for a message of `len` bytes, which takes several frames.
    fn allocate(&mut self, kind: u8, len: u64) -> Result<Vec<u8>, Fault>;

    /// The peer's next message. After [`Fault::Exhausted`], here or from `allocate`, it is offered
    /// again later. Any other error ends the connection.
    fn received(&mut self, message: Received<'_>) -> Result<(), Fault>;

    /// Whether it would take a message of this `kind`, with no body, by
    /// [`received_word`](Self::received_word).
    fn has_room_for_word(&self, _kind: u8) -> bool {
        false
    }

    /// Takes the word of such a message, without allocating.
    fn received_word(&mut self, _word: u64) {}

    /// An operation has ended.
    fn completed(&mut self, token: Self::Token, outcome: Result<(), Fault>);

    /// The target has refused a packed put that was already reported as complete.
    fn lost(&mut self, _: Refusal) {}
}

bitflags! {
    /// How things stand with a peer. A session may use the bits that have no name here.
    #[derive(Clone, Copy, Debug, PartialEq, Eq)]
    pub struct Status: u8 {
        /// Polling can advance something, whatever the signal says.
        const BUSY = 1;
        /// Some operations have not completed.
        const UNFINISHED = 1 << 1;
        /// Something that a flush waits for may not have been acknowledged.
        const UNCONFIRMED = 1 << 2;
    }
}

const UNCHECKED: (Key, Extent) = (Key::NONE, Extent::ALL);

/// A flood is over once the last operations that were pending have been fewer than this.
const LEAST_IN_A_FLOOD: usize = 8;

/// See the [module](self).
pub struct Link<T> {
    channel: AnyChannel,
    capabilities: Capabilities,
    /// Nothing is ahead of a new frame.
    is_clear: bool,
    status: Status,
    sequence: Sequence,
    traffic: Traffic,
    /// At most so many operations have completed here, and are not known to have arrived.
    unconfirmed: u64,
    /// Tells a stream from a conversation.
    sent_at_last_arrival: u64,
    /// Short puts that nobody waits for keep coming, and go in frames.
    is_flooded: bool,
    /// So many more packed puts may be direct transfers.
    direct_packed_puts: u8,
    /// The key of the latest packed put, and the range that it was found to allow.
    checked: (Key, Extent),
    /// This poll has delivered a message.
    has_delivered: bool,
    /// An operation has just been done through a mapping, and has left nothing to poll for.
    has_only_mapped: bool,
    discards_outputs: bool,
    /// Counts the steps of the operations that did not go at once.
    steps: u64,
    /// How many frames [`is_drained`](Self::is_drained) is waiting for.
    draining: Option<u64>,

    backlog: Queue<T>,
    /// That of the first in the backlog, once it has a route.
    stage: Option<Stage>,
    /// What is before this position in the backlog is the rest of an operation whose access is done.
    withdrawable: u64,
    transfers: Transfers<T>,
    direct_pieces: DirectPieces,
    /// Where pieces are packed for a channel that cannot have that done in its own frame.
    staging: Vec<u8>,
    pending: Pending<T>,
    target: Target,
    unapplied: Unapplied,
    tuner: Tuner,
    /// The tuner has counted what is before this position in the backlog.
    counted: u64,
    journal: Journal,
    replay: Replay<T>,
    is_suspended: bool,
}

impl<T: Token> Default for Link<T> {
    /// A link with no channel, in which operations wait.
    fn default() -> Self {
        let channel = AnyChannel::disconnected();
        Self {
            capabilities: channel.capabilities(),
            channel,
            is_clear: false,
            status: Status::empty(),
            sequence: Sequence::default(),
            traffic: Traffic::default(),
            unconfirmed: 0,
            sent_at_last_arrival: 0,
            is_flooded: false,
            direct_packed_puts: 0,
            checked: UNCHECKED,
            has_delivered: false,
            has_only_mapped: false,
            discards_outputs: false,
            steps: 0,
            draining: None,
            backlog: Queue::default(),
            stage: None,
            withdrawable: 0,
            transfers: Transfers::default(),
            direct_pieces: DirectPieces::default(),
            staging: Vec::new(),
            pending: Pending::default(),
            target: Target::default(),
            unapplied: Unapplied::default(),
            tuner: Tuner::default(),
            counted: 0,
            journal: Journal::default(),
            replay: Replay::default(),
            is_suspended: false,
        }
    }
}

impl<T: Token> Link<T> {
    /// Starts using `channel`. A poll must follow.
    pub fn connect(&mut self, channel: AnyChannel) {
        (self.capabilities, self.channel) = (channel.capabilities(), channel);
        // Without a channel, any key has passed.
        self.checked = UNCHECKED;
        self.direct_packed_puts = self.direct_packed_puts_in_a_row();
        if self.capabilities.copy_styles > 1 {
            self.tuner = Tuner::new(route::usual_route);
        }
        self.settle();
    }

    /// Drops the channel, after which nothing touches the application's memory, and fails every
    /// operation with `fault`. A new channel may follow.
    pub fn disconnect(&mut self, fault: Fault, handler: &mut impl Handler<Token = T>) {
        let (discards_outputs, traffic) = (self.discards_outputs, self.traffic_so_far());
        let fresh = Self { discards_outputs, traffic, ..Self::default() };
        let Self { channel, sequence, mut backlog, transfers, pending, replay, .. } =
            mem::replace(self, fresh);
        drop(channel);
        // A flush has nothing to report if the peer had everything when it left.
        let mut is_intact = fault == Fault::Left
            && sequence.acknowledged >= sequence.last_flushed
            && replay.len() == 0;
        let mut fail = |token, is_flush: bool, matters: bool| {
            is_intact &= is_flush || !matters;
            handler.completed(token, if is_flush && is_intact { Ok(()) } else { Err(fault) });
        };
        transfers.abandon().for_each(|token| fail(token, false, true));
        pending.abandon().for_each(|(token, is_flush)| fail(token, is_flush, true));
        replay.abandon().for_each(|token| fail(token, false, true));
        while let Some((_, Queued { operation, token })) = backlog.pop() {
            let operation = operation.get();
            let matters = operation.access.target().is_some()
                || operation.message.is_some_and(|it| it.is_flushed);
            fail(token, matches!(operation.access, Access::Flush), matters);
        }
    }

    /// Whether it has a channel.
    #[inline(always)]
    pub fn is_connected(&self) -> bool {
        self.capabilities.window > 0
    }

    /// The channel, for what only some can do.
    pub fn channel(&mut self) -> &mut AnyChannel {
        &mut self.channel
    }

    /// The name of the channel's transport, if there is one.
    pub fn transport(&self) -> Option<&'static std::ffi::CStr> {
        self.is_connected().then_some(self.capabilities.name)
    }

    /// How things stand.
    #[inline(always)]
    pub fn status(&self) -> Status {
        self.status
    }

    /// Does a bounded amount of work, for us and for the peer, and says whether there was any. After
    /// an error it must be disconnected.
    ///
    /// `is_signalled` says whether the channel's signal had been raised. Once the handler has
    /// `enough`, further frames may be left for the next poll.
    #[inline(always)]
    pub fn poll<H: Handler<Token = T>>(
        &mut self,
        is_signalled: bool,
        handler: &mut H,
        enough: impl Fn(&H) -> bool,
    ) -> Result<bool, Fault> {
        let has_progressed = self.channel.progress(is_signalled);
        // The application is likely to answer a message, and the acknowledgement then goes with that.
        // So one that a message has made due waits until the next poll.
        let may_defer = !self.is_acknowledgement_due();
        self.has_delivered = false;
        let received = self.receive(handler, enough);
        let has_work =
            self.status.intersects(Status::BUSY | Status::UNFINISHED) || self.owes_frames();
        let has_worked = has_work && self.work(handler, has_progressed, may_defer);
        if !has_work && self.channel.is_busy() {
            self.status |= Status::BUSY;
        }
        Ok(received? | has_progressed | has_worked)
    }

    /// Completes and sends what the frames that have arrived allow, and says whether that was anything.
    #[inline(never)]
    fn work(
        &mut self,
        handler: &mut impl Handler<Token = T>,
        has_progressed: bool,
        may_defer: bool,
    ) -> bool {
        self.steps += u64::from(has_progressed && !self.transfers.is_empty());
        let (steps, sent) = (self.steps, self.sequence.sent);
        self.send_replies(handler);
        if !self.transfers.is_empty() {
            self.retire_transfers(handler);
        }
        self.complete_pending(handler);
        if (!self.pending.is_empty() || self.has_backlog()) && self.read_side_acknowledgement() {
            self.complete_pending(handler);
        }
        if self.has_backlog() {
            self.advance_backlog(handler);
        }
        if !(may_defer && self.has_delivered) {
            self.send_acknowledgement();
        }
        let has_moved = self.steps > steps || self.sequence.sent > sent;
        if has_moved {
            self.channel.flush(false);
        }
        self.settle();
        has_moved
    }

    #[inline(always)]
    fn complete_pending(&mut self, handler: &mut impl Handler<Token = T>) {
        if self.transfers.is_empty() && !self.pending.is_empty() {
            // A peer that acknowledges what it cannot have had must not release the caller's memory.
            let acknowledged =
                self.sequence.acknowledged.min(self.sequence.sent - self.channel.frames_in_use());
            let before = self.pending.len();
            while let Some((token, outcome)) = self.pending.pop_ended(acknowledged) {
                self.steps += 1;
                handler.completed(token, outcome);
            }
            self.is_flooded &= !self.pending.is_empty() || before >= LEAST_IN_A_FLOOD;
        }
    }

    /// Says whether the channel had one.
    #[inline(always)]
    fn read_side_acknowledgement(&mut self) -> bool {
        self.channel.acknowledged().map(|count| self.sequence.acknowledge(count)).is_some()
    }

    #[inline(always)]
    fn is_acknowledgement_due(&self) -> bool {
        self.sequence.is_acknowledgement_due(self.capabilities.window)
    }

    /// Whether the peer is owed a refusal, a reply or an acknowledgement. A refusal holds the
    /// acknowledgement back, which keeps that due.
    #[inline(always)]
    fn owes_frames(&self) -> bool {
        self.is_acknowledgement_due()
            || !self.target.replies.is_empty()
            || !self.replay.replies.is_empty()
    }

    /// An acknowledgement that comes in a frame raises the signal, and one that does not must be
    /// polled for.
    #[inline(always)]
    fn status_while_pending(&self) -> Status {
        if self.capabilities.has_side_acknowledgements {
            Status::UNFINISHED | Status::BUSY
        } else {
            Status::UNFINISHED
        }
    }

    /// Works out afresh what the short paths rely on.
    #[inline]
    fn settle(&mut self) {
        let (target, has_backlog) = (&self.target, self.has_backlog());
        self.is_clear = !(has_backlog
            | (self.pending.gets > 0)
            | self.transfers.holds_frames_back
            | target.has_left);
        let mut status =
            if self.pending.is_empty() { Status::empty() } else { self.status_while_pending() };
        if has_backlog | !self.transfers.is_empty() {
            status |= Status::UNFINISHED;
            status.set(
                Status::BUSY,
                self.is_connected() && (has_backlog || self.transfers.holds_frames_back),
            );
        }
        let has_frame_waiting = target.is_starved | target.layouts.is_checking();
        if self.owes_frames() | has_frame_waiting | self.channel.is_busy() {
            status |= Status::BUSY;
        }
        self.status = status;
        self.settle_confirmation();
    }

    /// Notes whether the peer has acknowledged all that a flush waits for.
    #[inline(always)]
    fn settle_confirmation(&mut self) {
        let is_confirmed =
            self.sequence.acknowledged >= self.sequence.last_flushed && self.replay.len() == 0;
        self.status.set(Status::UNCONFIRMED, !is_confirmed);
        if is_confirmed {
            self.unconfirmed = 0;
        }
    }

    // What is under way

    /// The tokens of the operations that have not completed, the latest first.
    pub fn tokens(&self) -> impl Iterator<Item = &T> {
        let (backlog, transfers) = (self.backlog.iter().rev(), self.transfers.iter().rev());
        backlog
            .map(|it| &it.token)
            .chain(self.replay.tokens().rev())
            .chain(self.pending.tokens().rev())
            .chain(transfers.map(|it| &it.token))
    }

    /// How many bytes the operations in the backlog have yet to send.
    pub fn unsent_bytes(&self) -> usize {
        let sent = match self.stage {
            Some(
                Stage::Frames { offset, .. }
                | Stage::Mapped { offset }
                | Stage::Message { offset, .. },
            ) => offset,
            Some(Stage::Pieces(progress)) => progress.bytes_sent(),
            _ => 0,
        };
        self.backlog.iter().map(|queued| queued.operation.get().len()).sum::<usize>() - sent
    }

    /// At most how many operations have completed here while their frames are
    /// [held back](crate::transport::Channel::held_frames).
    #[inline(always)]
    pub fn completed_and_held(&mut self) -> u64 {
        let held = if self.status.contains(Status::BUSY) { self.channel.held_frames() } else { 0 };
        // Only an operation that a flush waits for completes before its frame has arrived.
        u64::from(held).saturating_sub(self.sequence.sent - self.sequence.last_flushed)
    }

    /// Whether its channel is an adapter's, and has transfers under way or wants polling.
    #[inline(always)]
    pub fn has_work_in_adapter(&self) -> bool {
        self.capabilities.is_offloaded
            && (self.status.contains(Status::BUSY) || !self.transfers.is_empty())
    }

    /// Whether any operation has yet to be all sent.
    #[inline(always)]
    pub fn has_backlog(&self) -> bool {
        !self.backlog.is_empty() || self.replay.len() > 0
    }

    /// At most how many operations have completed here, and are not known to have arrived.
    pub fn unconfirmed(&self) -> u64 {
        let frames = self.sequence.last_flushed.saturating_sub(self.sequence.acknowledged);
        self.unconfirmed.min(frames + self.replay.len() as u64)
    }

    /// Whether a flush would have anything to wait for.
    pub fn needs_flush(&self) -> bool {
        self.status.contains(Status::UNFINISHED)
            || self.sequence.acknowledged < self.sequence.last_flushed
    }

    /// A number that goes up whenever our operations move. A peer cannot keep it rising by
    /// trickling single bytes, or with traffic of its own.
    pub fn advances(&self) -> u64 {
        self.steps
            + self.sequence.acknowledged.min(self.sequence.last_flushed)
            + (self.pending.bytes_received >> 10)
    }

    /// How many frames have been sent.
    pub fn frames_sent(&self) -> u64 {
        self.sequence.sent
    }

    /// How many of the peer's have been applied or refused.
    pub fn frames_applied(&self) -> u64 {
        self.sequence.applied
    }

    /// Of those, how many come before any refusal that the peer may not have had.
    pub fn frames_accepted(&self) -> u64 {
        self.sequence.unconfirmed_refusal().map_or(self.sequence.tellable(), |frames| frames - 1)
    }

    /// The peer has said by other means that it has applied so many of our `frames`.
    pub fn acknowledge(&mut self, frames: u64) {
        self.sequence.acknowledged = frames.clamp(self.sequence.acknowledged, self.sequence.sent);
        self.settle();
    }

    /// How many of ours would reach the peer if this process ended now.
    pub fn frames_delivered(&mut self) -> u64 {
        self.sequence
            .sent
            .saturating_sub(self.channel.undelivered())
            .max(self.sequence.acknowledged)
    }

    /// Asks the peer to acknowledge so many `frames` soon.
    pub fn hurry(&mut self, frames: u64) {
        self.request_acknowledgement(frames);
        self.flush();
    }

    /// Starts the frames on their way that the channel is holding back in the hope of more.
    pub fn flush(&mut self) {
        self.channel.flush(false);
        self.settle();
    }

    /// See [`Channel::bind_window`](crate::transport::Channel::bind_window).
    pub fn bind_window(
        &mut self,
        extent: Extent,
        permission: Permission,
    ) -> Option<Result<MemoryWindow, PinFailure>> {
        self.channel.bind_window(extent, permission).inspect(|_| self.flush())
    }

    /// Whether all that was posted would reach the peer if this process ended now. If not, it hurries
    /// that on. What is sent meanwhile does not prolong it.
    pub fn is_drained(&mut self) -> bool {
        if !self.is_connected() || self.target.has_left {
            return true;
        }
        if self.has_backlog() {
            return false;
        }
        let frames = *self.draining.get_or_insert(self.sequence.sent);
        let is_drained = self.frames_delivered() >= frames;
        if is_drained {
            self.draining = None;
        } else {
            self.hurry(frames);
        }
        is_drained
    }

    /// Whether the peer has said goodbye.
    #[inline(always)]
    pub fn has_peer_left(&self) -> bool {
        self.target.has_left
    }

    /// Whether the next frame is waiting for memory.
    #[inline(always)]
    pub fn is_starved(&self) -> bool {
        self.target.is_starved
    }

    /// Says, once, whether the latest operation has needed nothing of the peer.
    pub(super) fn take_only_mapped(&mut self) -> bool {
        mem::take(&mut self.has_only_mapped)
    }

    // Changing what is under way

    /// The positions of the operations of a `request` of which nothing has gone.
    pub fn unstarted(&mut self, request: u32) -> Result<std::ops::Range<u64>, Fault> {
        let has_begun = self
            .stage
            .zip(self.backlog.front())
            .is_some_and(|(stage, it)| stage.has_begun(&it.operation.get()));
        let first = self.withdrawable.max(self.backlog.start() + u64::from(has_begun));
        self.backlog.positions_of(request).map(|all| all.start.max(first)..all.end)
    }

    /// Takes out an operation that [`unstarted`](Self::unstarted) has named.
    pub fn withdraw(&mut self, position: u64) -> Queued<T> {
        self.stage.take_if(|_| position == self.backlog.start());
        let queued = self.backlog.withdraw(position);
        self.settle();
        queued
    }

    /// From now on gets and fetches end without writing their results, since the program may have
    /// freed those buffers. Only an adapter cannot be stopped.
    pub fn discard_outputs(&mut self) {
        self.discards_outputs = true;
        self.channel.abandon_gets();
    }

    /// The fetch of this `request` carries on, but does not write its result.
    pub fn discard_value(&mut self, request: u32) {
        let is_it = |token: &T| token.request() == Some(request);
        let sent = self.pending.waits_mut().chain(self.replay.waits_mut());
        sent.filter(|(token, _)| is_it(token)).for_each(|(_, wait)| wait.discard_value());
        let queued = self.backlog.iter_mut().filter(|queued| is_it(&queued.token));
        queued.for_each(|queued| queued.operation.discard_value());
    }

    /// Gives back the memory of a past burst.
    pub fn trim(&mut self, keep: usize) {
        self.backlog.trim(keep);
        self.pending.trim(keep);
        self.staging = Vec::new();
        self.journal.trim(self.sequence.acknowledged);
        (self.is_flooded, self.checked) = (false, UNCHECKED);
        if !self.has_unapplied_frames() {
            self.unapplied = Unapplied::default();
        }
    }
}
