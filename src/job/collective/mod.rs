//! Collectives: asking for one, joining it, and moving them all along.
//!
//! Whoever makes progress advances them, so one that does not block needs no further call. When one
//! fails, word of that spreads among the members, and none waits for another in vain.

mod failure;
mod group;
mod inbox;
mod intents;
mod plan;
mod run;

use std::collections::VecDeque;
use std::sync::Arc;

use rustc_hash::FxHashMap;

use self::group::{Group, Members};
pub use self::inbox::{Failure, Inbox, Inquiry, Label, Notice, Stimulus};
pub use self::intents::Intent;
use self::intents::Intents;
pub use self::plan::Pattern;
use self::run::{Run, Shape, SpinBudget};
use super::Job;
use super::flush::Flush;
use super::id::Completion;
use super::requests::{Class, Request, RequestId};
use super::session::Continuation;
use crate::Rank;
use crate::error::{Error, Fault};
use crate::numeric::{Element, Operator};
use crate::rma::Status;
use crate::sys::bytes::{Destination, Source};
use crate::sys::heap;
use crate::sys::lock::{Guard, Lock, poll_lock};

/// Stands for the peer in the id of a collective's request.
const NO_PEER: Rank = 1 << 29;

/// The most communicators that a rank may have.
pub const MOST_COMMUNICATORS: usize = 1 << 20;

/// A run with a larger buffer is not kept for the next.
const LARGEST_KEPT: usize = 256 << 10;

/// Names a communicator. The world is 0.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Communicator(pub usize);

/// What a member brings to a collective.
pub struct Share<'a> {
    /// What is to be done.
    pub pattern: Pattern,
    /// Whether the caller will wait for it.
    pub is_blocking: bool,
    /// The bytes of each member's data.
    pub len: usize,
    /// Our data, if we have any. It is copied during the call.
    pub input: Option<Source<'a>>,
    /// For the result, if we get one. The caller keeps it until the collective ends.
    pub output: Option<Destination<'static>>,
    /// The type of the data, unless there is none.
    pub element: Option<Element>,
    /// How a reduction combines it. The operation must be one that the type has.
    pub operator: Option<Operator>,
}

/// Names a collective that its caller waits for.
#[derive(Clone, Copy)]
pub struct CollectiveId(Communicator, u64);

#[derive(Default)]
struct Table {
    groups: Vec<Group>,
    by_members: FxHashMap<Arc<[Rank]>, Communicator>,
    by_tag: FxHashMap<u64, Communicator>,
    intents: Intents,
    /// The groups that have runs.
    busy: Vec<Communicator>,
    /// By tag, the [`Group::failure`] of communicators that this rank has yet to make.
    early_failures: FxHashMap<u64, (u64, Fault)>,
    spare: Option<Box<Run>>,
    /// The flushes of every rank that requests stand for, with those requests' serial numbers.
    /// Like collectives they involve many peers, and so are advanced along with them.
    flushes: VecDeque<(u32, Flush)>,
}

pub struct Collectives {
    /// It is taken before any peer's lock.
    table: Lock<Table>,
}

impl Collectives {
    pub fn new(rank: Rank, size: u32) -> Self {
        let world = Group::new(Members::World(size), rank);
        let by_tag = FxHashMap::from_iter([(world.tag, Communicator(0))]);
        let table = Table { groups: vec![world], by_tag, ..Table::default() };
        Self { table: Lock::new(table) }
    }
}

impl Job {
    /// The communicator of these ranks, in this order. The same list always gives the same one.
    pub fn communicator(&self, ranks: Vec<Rank>) -> Result<Communicator, Error> {
        if ranks.iter().copied().eq(0..self.size()) {
            return Ok(Communicator(0));
        }
        let table = &mut *self.collectives.table.lock();
        if let Some(&known) = table.by_members.get(&ranks[..]) {
            return Ok(known);
        }
        if !heap::has_room_for(2 * size_of_val(&ranks[..])) {
            return Err(Error::OutOfMemory);
        }
        let mut sorted = ranks.clone();
        sorted.sort_unstable();
        if ranks.is_empty() || sorted.windows(2).any(|pair| pair[0] == pair[1]) {
            return Err(Error::Collective(
                "a communicator needs at least one rank, and none twice",
            ));
        }
        if table.groups.len() == MOST_COMMUNICATORS {
            return Err(Error::Collective("there is no room for another communicator"));
        }
        let maps = table.by_members.try_reserve(1).and(table.by_tag.try_reserve(1));
        if heap::is_short() || table.groups.try_reserve(1).and(maps).is_err() {
            return Err(Error::OutOfMemory);
        }
        let (ranks, communicator) = (Arc::from(ranks), Communicator(table.groups.len()));
        let mut group = Group::new(Members::Listed(Arc::clone(&ranks)), self.rank);
        group.failure = table.early_failures.remove(&group.tag);
        table.by_tag.insert(group.tag, communicator);
        table.groups.push(group);
        table.by_members.insert(ranks, communicator);
        Ok(communicator)
    }

    /// Makes the request for a collective. Nothing is sent until it is joined.
    #[inline]
    pub fn intend_collective(&self, intent: Intent) -> Result<RequestId, Error> {
        let table = &mut *self.collectives.table.lock();
        let group = table
            .groups
            .get(intent.communicator.0)
            .ok_or(Error::Collective("there is no such communicator"))?;
        group.position.ok_or(Error::Collective("this rank is not in the communicator"))?;
        if table.intents.len() >= self.limits.requests as usize {
            return Err(Error::TooManyRequests { peer: self.rank, limit: self.limits.requests });
        }
        Ok(RequestId::new(NO_PEER, table.intents.insert(intent)?))
    }

    /// Releases the request of a collective that was never joined, and says whether `id` was one.
    pub(super) fn cancel_collective(&self, id: RequestId) -> bool {
        id.peer() == NO_PEER && self.collectives.table.lock().intents.remove(id.serial()).is_some()
    }

    /// Joins a collective. `share` is told its kind, our position and the number of members. After
    /// an error nothing has changed. A blocking one that has not succeeded yet gives an id for
    /// [`has_collective_ended`](Self::has_collective_ended). It first gives its
    /// neighbours on this host a few microseconds.
    #[inline]
    pub(super) fn start_collective<'a>(
        &self,
        id: RequestId,
        share: impl FnOnce(u32, (usize, usize)) -> Result<Share<'a>, Error>,
    ) -> Result<Option<CollectiveId>, Error> {
        let table = &mut *self.collectives.table.lock();
        let intent = table.intents.get(id.serial()).filter(|_| id.peer() == NO_PEER);
        let intent = intent.ok_or(id.error("is not a collective that is waiting to be joined"))?;
        let (communicator, group) = (intent.communicator, &mut table.groups[intent.communicator.0]);
        let place = (group.position.expect("only a member has a request"), group.members.len());
        let Share { pattern, is_blocking, len, input, output, element, operator } =
            share(intent.kind, place)?;

        if heap::is_short() || table.busy.try_reserve(1).is_err() {
            return Err(Error::OutOfMemory);
        }
        let mut run = table.spare.take().unwrap_or_default();
        run.prepare(Shape { pattern, place, len, element, operator }, input)?;
        group.runs.try_reserve(1).map_err(|_| Error::OutOfMemory)?;
        run.flush = Flush::default();
        match &group.members {
            _ if pattern != Pattern::Barrier => {}
            Members::World(_) => {
                self.add_to_flush(&mut run.flush, self.worker.unconfirmed_peers())?
            }
            Members::Listed(ranks) => self.add_to_flush(&mut run.flush, ranks.iter().copied())?,
        }
        if intent.id.is_some() || !is_blocking {
            let connection = &mut *self.worker.lock(self.rank);
            connection.session.admit()?;
            connection.session.unfinished += 1;
        }

        if group.needs_barrier(pattern, len) {
            run.add_barrier();
        }
        run.id = table.intents.remove(id.serial()).and_then(|intent| intent.id);
        (run.output, run.is_blocking) = (output, is_blocking);
        let number = group.joined();
        group.runs.push_back(run);
        if group.runs.len() == 1 {
            let spins = if is_blocking && !self.worker.crowding.is_crowded() {
                SpinBudget::SOME
            } else {
                SpinBudget::NONE
            };
            self.advance_group(group, &mut table.spare, spins);
            if !group.runs.is_empty() {
                table.busy.push(communicator);
                self.worker.wakeup().need_review();
            } else if group.failure.is_none() {
                return Ok(None);
            }
        }
        Ok(is_blocking.then_some(CollectiveId(communicator, number)))
    }

    /// Whether a collective has ended, or else why it failed.
    #[inline]
    pub(super) fn has_collective_ended(
        &self,
        CollectiveId(communicator, number): CollectiveId,
    ) -> Result<bool, Error> {
        let group = &self.collectives.table.lock().groups[communicator.0];
        let fault = group.fault_of(number).filter(|_| number < group.ended);
        fault.map_or(Ok(number < group.ended), |fault| Err(Error::CollectiveFailed(fault)))
    }

    /// The rank whose contribution the communicator of a collective needs next.
    pub(super) fn awaited_member(
        &self,
        CollectiveId(communicator, _): CollectiveId,
    ) -> Option<Rank> {
        self.collectives.table.lock().groups[communicator.0].awaited_member()
    }

    /// The same for some collective that is under way, if there is any.
    pub(super) fn any_awaited_member(&self) -> Option<Rank> {
        let table = self.collectives.table.lock();
        table.busy.iter().find_map(|communicator| table.groups[communicator.0].awaited_member())
    }

    /// Lets the collectives that are under way go on for the other members' sake alone.
    pub(super) fn forget_collective_outputs(&self) {
        let table = &mut *self.collectives.table.lock();
        for communicator in &table.busy {
            table.groups[communicator.0].runs.iter_mut().for_each(|run| run.output = None);
        }
    }

    /// The caller of a collective has stopped waiting, so its output must not be written.
    pub(super) fn abandon_collective(&self, CollectiveId(communicator, number): CollectiveId) {
        let group = &mut self.collectives.table.lock().groups[communicator.0];
        let run =
            number.checked_sub(group.ended).and_then(|index| group.runs.get_mut(index as usize));
        run.into_iter().for_each(|run| run.output = None);
    }

    /// Advances the collectives if anything has happened for them, and says whether it had. Unless
    /// it `is_thorough`, it leaves that to a thread that has their lock.
    #[inline(always)]
    pub(super) fn advance_collectives(&self, is_thorough: bool) -> bool {
        let table = &self.collectives.table;
        let lock = || if is_thorough { Some(table.lock()) } else { poll_lock(table) };
        self.shared.stimulus.is_raised() && lock().map(|table| self.advance_all(table)).is_some()
    }

    #[inline(never)]
    fn advance_all(&self, mut table: Guard<'_, Table>) {
        let table = &mut *table;
        self.shared.stimulus.take(|peer| self.take_notices(peer, table));
        table.busy.retain(|communicator| {
            let group = &mut table.groups[communicator.0];
            self.advance_group(group, &mut table.spare, SpinBudget::NONE);
            !group.runs.is_empty()
        });
        self.advance_flushes(table);
        self.worker.wakeup().wake_waiters(Status::empty());
    }

    /// Starts a flush under a request of this rank's own, which ends with no further call.
    pub(super) fn post_background_flush(&self, peer: Option<Rank>) -> Result<RequestId, Error> {
        let table = &mut *self.collectives.table.lock();
        table.flushes.try_reserve(1).map_err(|_| Error::OutOfMemory)?;
        let flush = self.begin_flush(peer)?;
        let id = self.issue(self.rank, Request::awaiting(Class::Transfer, 0, 0), |_, _| Ok(()))?;
        table.flushes.push_back((id.serial(), flush));
        self.advance_flushes(table);
        Ok(id)
    }

    fn advance_flushes(&self, table: &mut Table) {
        while let Some((serial, flush)) = table.flushes.front_mut()
            && let Some(outcome) = self.flush_outcome(flush)
        {
            let connection = &mut *self.worker.lock(self.rank);
            match outcome {
                Ok(()) => connection.session.succeed(Continuation::Request(*serial)),
                Err((peer, fault)) => {
                    connection
                        .session
                        .requests
                        .update(*serial, |request| request.culprit = Some(peer));
                    connection.session.fail(Continuation::Request(*serial), fault);
                }
            }
            connection.send_due();
            table.flushes.pop_front();
        }
    }

    #[inline(always)]
    fn advance_group(&self, group: &mut Group, spare: &mut Option<Box<Run>>, spins: SpinBudget) {
        loop {
            let known_fault = group.fault_of(group.ended);
            let Some(run) = group.runs.front_mut() else { return };
            let label = Label::new(group.tag, group.ended);
            let fault = match known_fault
                .map_or_else(|| run.advance(self, &group.members, label, spins), Err)
            {
                Ok(false) => return,
                outcome => outcome.err(),
            };
            let mut run = group.runs.pop_front().expect("it was there a moment ago");
            if let Some(fault) = fault {
                group.fail_from(group.ended, fault);
                self.spread_failure(group, run.dependents());
            }
            group.ended += 1;
            if run.id.is_some() || !run.is_blocking {
                self.report_collective(run.id.take(), fault, run.is_blocking);
            }
            *spare = Some(run).filter(|run| run.work.capacity() <= LARGEST_KEPT);
        }
    }

    /// Its event is among those of operations to this rank itself.
    fn report_collective(&self, id: Option<Completion>, fault: Option<Fault>, is_blocking: bool) {
        let connection = &mut *self.worker.lock(self.rank);
        match fault {
            None => connection
                .session
                .succeed(Continuation::Report { local: id, has_spent_credit: false }),
            Some(_) if is_blocking => connection
                .session
                .succeed(Continuation::Report { local: None, has_spent_credit: false }),
            Some(fault) => connection
                .session
                .fail(Continuation::Report { local: id, has_spent_credit: false }, fault),
        }
        connection.send_due();
    }
}
