//! The half of a link that carries out our operations, by the best route for each.

use rustix::io::Errno;

use super::channel::{Channel, Obstacle};
use super::crossover::{self, Crossover};
use super::direct::{Direct, Plan, Step};
use super::layout::LONGEST_FRAGMENT;
use super::outbox::{Fragment, Outbox};
use super::ring::INLINE;
use super::window::Window;
use crate::error::{Fault, Refusal};
use crate::log;
use crate::memory::{Key, Remote};
use crate::sys::bytes::{Destination, Source};
use crate::transport::{Admission, Local, Operation, OwnedRecord, Record, Sink};

/// A target that begins to poll is asked for help if this much of a copy is left.
const WORTH_ASKING_LATE: usize = 128 << 10;

/// Below this, a second system call costs more than sharing the copy saves.
const SHORTEST_SHARED: usize = 24 << 10;

/// Shorter fragments would cost more in frames than they gain by overlapping the two copies.
const SHORTEST_FRAGMENT: usize = 4 << 10;

/// Up to this, a put is one frame, which the short path can write.
const LONGEST_WHOLE: usize = crossover::SHORTEST;

/// The most that is copied through a mapping while the peer is kept from releasing it.
const LARGEST_MAPPED: usize = 4 << 20;

/// A transfer that takes several steps. Only one is under way at a time, which keeps the order.
struct Current {
    local: Local,
    remote: Remote,
    record: Option<OwnedRecord>,
    stage: Stage,
}

impl Current {
    /// The stage that moves the rest through the ring from `offset` on, if the processor can use
    /// those pages of ours.
    fn ring_stage(&self, offset: usize) -> Result<Stage, Refusal> {
        let rest = self.local.part(offset, self.local.bytes().len() - offset);
        rest.check_pages().map(|()| Stage::Ring(offset))
    }
}

#[derive(Clone, Copy)]
enum Stage {
    /// Writing fragments, from this offset.
    Ring(usize),
    /// Waiting for the peer to apply earlier frames, which a direct copy would overtake.
    Fence,
    Direct(Direct),
    /// Copying to or from the peer's pool, from this offset.
    Mapped(usize),
    /// The data has landed, and the record is next.
    Landed,
}

enum Advance {
    Waited,
    Moved,
    /// Its last frame is written, and the outbox will report its end.
    HandedOver,
    Ended(Result<(), Refusal>),
}

#[derive(Default)]
pub struct Outgoing {
    outbox: Outbox,
    current: Option<Current>,
    /// The system does not let us copy to or from the peer.
    denied: bool,
    crossover: Crossover,
    last_job: u16,
    pub window: Window,
}

impl Outgoing {
    #[inline]
    pub fn is_busy(&self) -> bool {
        self.current.is_some() || self.outbox.is_waiting()
    }

    #[inline]
    pub fn submit(
        &mut self,
        channel: &Channel,
        operation: &Operation<'_>,
    ) -> Result<Admission, Refusal> {
        if self.current.is_some() {
            return Ok(Admission::Full);
        }
        let (written, admission) = match *operation {
            Operation::Send(record) => {
                (self.outbox.write_record(channel, record), Admission::Finished)
            }
            _ if operation.is_flush() => match self.outbox.has_unapplied() {
                true => (self.outbox.write_flush(channel), Admission::Started),
                false => (true, Admission::Finished),
            },
            // Nobody need be woken for it.
            Operation::Packed { data, to, record: None }
                if !self.outbox.has_unapplied()
                    && self.window.may_show(channel, to)
                    && self.window.with(channel, to, data.len(), |there| there.land(data))? =>
            {
                (true, Admission::Finished)
            }
            Operation::Packed { data, to, record } => {
                if to.key != Key::NONE {
                    check(channel, to, data.len())?;
                }
                let (fragment, admission) = match record {
                    Some(record) => (Fragment::Unawaited(record), Admission::Finished),
                    None => (Fragment::Last(None), Admission::Started),
                };
                (self.outbox.write_put(channel, data, to, fragment), admission)
            }
            Operation::Transfer { local, remote, record } => {
                return self.begin(channel, local, remote, record);
            }
        };
        Ok(if written { admission } else { Admission::Full })
    }

    #[inline(always)]
    pub fn try_write_short(
        &mut self,
        channel: &Channel,
        data: Source<'_>,
        to: Remote,
        word: u64,
    ) -> bool {
        data.len() <= INLINE
            && self.may_write_whole(channel, data, to)
            && self.outbox.write_short(channel, data, to, word)
    }

    #[inline(always)]
    pub fn try_send(&mut self, channel: &Channel, record: Record<'_>) -> bool {
        record.body.len() <= INLINE
            && self.current.is_none()
            && self.outbox.write_short_record(channel, record)
    }

    #[inline(always)]
    pub fn try_put(
        &mut self,
        channel: &Channel,
        data: Source<'_>,
        to: Remote,
        word: u64,
        packed: bool,
    ) -> Admission {
        let (fragment, admission) = match packed {
            true => (Fragment::Unawaited(Record::quick(word)), Admission::Finished),
            false if data.len() > LONGEST_WHOLE || !channel.is_attended() => {
                return Admission::Full;
            }
            false => (Fragment::Last(Some(Record::quick(word))), Admission::Started),
        };
        let is_written = self.may_write_whole(channel, data, to)
            && self.outbox.write_put(channel, data, to, fragment);
        if is_written { admission } else { Admission::Full }
    }

    #[inline(always)]
    fn may_write_whole(&self, channel: &Channel, data: Source<'_>, to: Remote) -> bool {
        self.current.is_none() && channel.peer_board.seems_to_admit(to, data.len())
    }

    pub fn try_mapped(
        &mut self,
        channel: &Channel,
        remote: Remote,
        len: usize,
        act: &mut dyn FnMut(Destination<'_>),
    ) -> Result<(), Refusal> {
        if self.current.is_some() {
            return Ok(());
        }
        if self.outbox.has_unapplied() {
            self.outbox.await_all(channel);
            return Ok(());
        }
        self.window.with(channel, remote, len, act).map(drop)
    }

    /// See [`Outbox::prepare_answer`].
    #[inline(always)]
    pub fn prepare_answer(&self, channel: &Channel, len: usize) {
        self.outbox.prepare_answer(channel, len);
    }

    /// The peer has written to us. Says whether we had written since it last did.
    #[inline]
    pub fn end_burst(&mut self) -> bool {
        std::mem::take(&mut self.outbox.in_burst)
    }

    #[inline(never)]
    fn begin(
        &mut self,
        channel: &Channel,
        local: Local,
        remote: Remote,
        record: Option<Record<'_>>,
    ) -> Result<Admission, Refusal> {
        let len = local.bytes().len();
        let direct_possible = check(channel, remote, len)? && !self.denied;
        let by_ring = match local {
            _ if self.window.may_show(channel, remote) => false,
            _ if !direct_possible => true,
            Local::Put(_) if channel.is_attended() => {
                self.crossover.favours_ring(channel, len, self.outbox.in_burst)
            }
            _ if len > LONGEST_WHOLE => false,
            // A direct copy would have to wait for the frames ahead of it.
            _ => channel.is_attended() || self.outbox.has_unapplied(),
        };
        if by_ring {
            local.check_pages()?;
        }
        let stage = if by_ring { Stage::Ring(0) } else { Stage::Fence };
        if let (Stage::Ring(_), Local::Put(data), ..=LONGEST_WHOLE) = (stage, local, len) {
            let written = self.outbox.write_put(channel, data, remote, Fragment::Last(record));
            return Ok(if written { Admission::Started } else { Admission::Full });
        }
        let record = record.map(OwnedRecord::from);
        match self.step(channel, Current { local, remote, record, stage }) {
            Advance::Ended(outcome) => outcome.map(|()| Admission::Finished),
            _ => Ok(Admission::Started),
        }
    }

    /// Says whether anything moved.
    #[inline(always)]
    pub fn poll(&mut self, channel: &Channel, sink: &mut dyn Sink) -> Result<bool, Fault> {
        let reclaimed = self.outbox.poll(channel, sink)?;
        Ok((self.current.is_some() && self.resume(channel, sink)) || reclaimed)
    }

    /// Nobody will poll for a while.
    pub fn rest(&mut self, channel: &Channel) {
        self.outbox.nudge(channel);
    }

    #[inline(never)]
    fn resume(&mut self, channel: &Channel, sink: &mut dyn Sink) -> bool {
        let Some(current) = self.current.take() else { return false };
        let advance = self.step(channel, current);
        if let Advance::Ended(outcome) = advance {
            sink.finished(outcome);
        }
        !matches!(advance, Advance::Waited)
    }

    /// Advances a transfer, and keeps it unless it needs no more steps.
    #[inline(always)]
    fn step(&mut self, channel: &Channel, mut current: Current) -> Advance {
        let advance = self.advance(channel, &mut current);
        if matches!(advance, Advance::Waited | Advance::Moved) {
            self.current = Some(current);
        }
        advance
    }

    fn advance(&mut self, channel: &Channel, current: &mut Current) -> Advance {
        loop {
            current.stage = match &mut current.stage {
                &mut Stage::Ring(offset) => return self.write_fragments(channel, current, offset),
                Stage::Fence if self.outbox.has_unapplied() => {
                    self.outbox.await_all(channel);
                    return Advance::Waited;
                }
                Stage::Fence if self.window.may_show(channel, current.remote) => {
                    match current.local.check_pages() {
                        Ok(()) => Stage::Mapped(0),
                        Err(refusal) => return Advance::Ended(Err(refusal)),
                    }
                }
                Stage::Fence => Stage::Direct(self.ask_for_help(channel, current)),
                &mut Stage::Mapped(offset) => match self.copy_mapped(channel, current, offset) {
                    Ok(stage) => stage,
                    Err(refusal) => return Advance::Ended(Err(refusal)),
                },
                // The target may have begun to poll since the copy did.
                &mut Stage::Direct(Direct::Alone(done @ 1..))
                    if current.local.bytes().len() - done > WORTH_ASKING_LATE
                        && channel.is_attended() =>
                {
                    current.local = current.local.part(done, current.local.bytes().len() - done);
                    current.remote.address += done as u64;
                    Stage::Direct(self.ask_for_help(channel, current))
                }
                Stage::Direct(direct) => {
                    match direct.step(channel, current.local, current.remote) {
                        Step::Waited => return Advance::Waited,
                        Step::Moved => return Advance::Moved,
                        Step::TailLeft(offset) => match current.ring_stage(offset) {
                            Ok(stage) => stage,
                            Err(refusal) => return Advance::Ended(Err(refusal)),
                        },
                        Step::Ended(Ok(())) => Stage::Landed,
                        Step::Ended(Err(Obstacle::Refused(why))) => {
                            return Advance::Ended(Err(why));
                        }
                        Step::Ended(Err(Obstacle::Denied(error))) => {
                            self.fall_back(channel, error);
                            match current.ring_stage(0) {
                                Ok(stage) => stage,
                                Err(refusal) => return Advance::Ended(Err(refusal)),
                            }
                        }
                    }
                }
                Stage::Landed => {
                    let record = current.record.as_ref().map(OwnedRecord::borrow);
                    let done =
                        record.is_none_or(|record| self.outbox.write_record(channel, record));
                    return if done { Advance::Ended(Ok(())) } else { Advance::Waited };
                }
            }
        }
    }

    /// Gives the next stage.
    fn copy_mapped(
        &mut self,
        channel: &Channel,
        current: &Current,
        offset: usize,
    ) -> Result<Stage, Refusal> {
        let rest = current.local.bytes().len() - offset;
        let len = rest.min(LARGEST_MAPPED);
        let remote = Remote { address: current.remote.address + offset as u64, ..current.remote };
        let copied = self.window.with(channel, remote, len, |there| {
            match current.local.part(offset, len) {
                Local::Put(source) => there.land(source),
                Local::Get(destination) => destination.land(there.as_source()),
            }
        })?;
        Ok(match copied {
            true if len == rest => Stage::Landed,
            true => Stage::Mapped(offset + len),
            false => Stage::Ring(offset),
        })
    }

    fn write_fragments(
        &mut self,
        channel: &Channel,
        current: &mut Current,
        from: usize,
    ) -> Advance {
        let total = current.local.bytes().len();
        // While the peer has earlier frames to read, the copies overlap without more cuts.
        let most_cuts = if self.outbox.has_unapplied() { 1 } else { 4 };
        let count =
            (total / SHORTEST_FRAGMENT).clamp(1, most_cuts).max(total.div_ceil(LONGEST_FRAGMENT));
        let longest = total.div_ceil(count).next_multiple_of(64);
        for offset in (from..total).step_by(longest) {
            let rest = total - offset;
            let address = current.remote.address.wrapping_add(offset as u64);
            let remote = Remote { address, ..current.remote };
            let written = match current.local.part(offset, rest.min(longest)) {
                Local::Get(into) => self.outbox.write_get(channel, into, remote, rest),
                Local::Put(data) if rest > longest => {
                    self.outbox.write_put(channel, data, remote, Fragment::Leading { rest })
                }
                Local::Put(data) => {
                    let record = current.record.as_ref().map(OwnedRecord::borrow);
                    self.outbox.write_put(channel, data, remote, Fragment::Last(record))
                }
            };
            if !written {
                current.stage = Stage::Ring(offset);
                return if offset > from { Advance::Moved } else { Advance::Waited };
            }
        }
        Advance::HandedOver
    }

    fn ask_for_help(&mut self, channel: &Channel, current: &Current) -> Direct {
        if current.local.bytes().len() >= SHORTEST_SHARED && channel.is_attended() {
            let job = self.last_job.wrapping_add(1);
            let plan = Plan::new(job, current.local);
            plan.open(channel);
            if self.outbox.write_help(channel, plan, current.local, current.remote) {
                self.last_job = job;
                return Direct::Sharing(plan);
            }
        }
        Direct::Alone(0)
    }

    #[cold]
    fn fall_back(&mut self, channel: &Channel, error: Errno) {
        self.denied = true;
        let peer = channel.peer;
        log!(
            Info,
            "process_vm_writev to rank {peer} is refused: {error}; copying through the ring"
        );
    }
}

/// Checks an access against the peer's board, and says whether that could be done.
#[inline]
fn check(channel: &Channel, remote: Remote, len: usize) -> Result<bool, Refusal> {
    let grant = channel.peer_board.grant(remote.key);
    grant.map_or(Ok(false), |grant| grant.admits(remote, len as u64).map(|()| true))
}
