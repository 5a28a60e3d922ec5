//! Carrying out one member's plan, as far as what has arrived allows.

use std::hash::BuildHasher;

use rustc_hash::FxBuildHasher;

use super::group::Members;
use super::plan::{Merge, Pattern, Plan, Step};
use crate::Rank;
use crate::error::{Error, Fault};
use crate::numeric::Combine;
use crate::protocol::flush::Flush;
use crate::protocol::id::Completion;
use crate::protocol::inbox::{Label, Parcel};
use crate::protocol::message::{Message, Scratch};
use crate::protocol::pipeline::{Chunks, Queued, Then};
use crate::protocol::{Engine, Host};
use crate::sys::bytes::{Destination, Source};
use crate::transport::LONGEST_RECORD;

/// What a plan depends on.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Shape {
    pub pattern: Pattern,
    /// Our position, and the number of members.
    pub place: (usize, usize),
    /// The bytes of each member's data.
    pub len: usize,
    /// The bytes of each element.
    pub unit: usize,
}

/// How many more times a run may look for a contribution before it is put aside. Putting it aside
/// and taking it up again cost more than a short collective on one host does.
#[derive(Clone, Copy)]
pub struct Patience(u32);

impl Patience {
    pub const NONE: Self = Self(0);
    pub const SOME: Self = Self(4096);

    /// Says whether `arrived` came true in time.
    #[inline(always)]
    fn spend(&mut self, arrived: impl Fn() -> bool) -> bool {
        while self.0 > 0 {
            self.0 -= 1;
            if arrived() {
                return true;
            }
        }
        false
    }
}

/// A collective that has been joined. Later ones use its buffers again, and its plan if that fits.
#[derive(Default)]
pub struct Run {
    plan: Plan,
    /// What the plan is for, unless it has been added to.
    shape: Option<Shape>,
    /// A digest of the arguments that all members must agree on.
    signature: u16,
    /// What a barrier waits for before its first step.
    pub flush: Flush,
    next_step: usize,
    /// The next step is a receive that has already looked for its contribution in vain.
    is_waiting: bool,
    /// A copy of the input, which becomes the result.
    pub work: Vec<u8>,
    pub combine: Option<Combine>,
    pub output: Option<Destination<'static>>,
    /// The id to report, unless it is suppressed.
    pub id: Option<Completion>,
    /// Its caller waits for it, and so hears of a failure directly.
    pub is_blocking: bool,
}

impl Run {
    /// Makes it ready for its first step.
    #[inline(always)]
    pub fn prepare(&mut self, shape: Shape, input: Option<Source<'_>>) -> Result<(), Error> {
        if self.shape != Some(shape) {
            let Shape { pattern, place, len, unit } = shape;
            self.plan.make(pattern, place, len, unit);
            self.signature = FxBuildHasher.hash_one((pattern, len, unit)) as u16;
            self.shape = Some(shape);
        }
        (self.next_step, self.is_waiting) = (0, false);
        self.work.clear();
        if self.plan.len == 0 {
            return Ok(());
        }
        self.work.try_reserve(self.plan.len).map_err(|_| Error::OutOfMemory)?;
        self.work.resize(self.plan.input_at, 0);
        input.into_iter().for_each(|input| input.append_to(&mut self.work));
        self.work.resize(self.plan.len, 0);
        Ok(())
    }

    /// Makes it end in a barrier.
    pub fn add_barrier(&mut self) {
        self.plan.add_barrier();
        self.shape = None;
    }

    /// The member that the next step concerns.
    #[inline]
    pub fn partner(&self) -> Option<usize> {
        self.plan
            .steps
            .get(self.next_step)
            .map(|(Step::Send { to: it, .. } | Step::Receive { from: it, .. })| *it)
    }

    /// Those that the rest of the plan would send to.
    pub fn dependents(&self) -> impl Iterator<Item = usize> {
        self.plan.steps[self.next_step..].iter().filter_map(|step| match step {
            Step::Send { to, .. } => Some(*to),
            Step::Receive { .. } => None,
        })
    }

    /// Takes every step that it can, and says whether that was all.
    #[inline(always)]
    pub fn advance<H: Host>(
        &mut self,
        engine: &Engine<H>,
        members: &Members,
        tag: u64,
        mut patience: Patience,
    ) -> Result<bool, Fault> {
        if self.flush.awaited_peer().is_some() {
            let Some(outcome) = engine.flush_outcome(&mut self.flush) else { return Ok(false) };
            outcome.map_err(|(rank, fault)| blame(rank, fault))?;
        }
        let label = Label(tag | u64::from(self.signature));
        // Taking a lock waits for the stores of a send, so what the send saw is remembered.
        let mut silent = None;
        while let Some(partner) = self.partner().map(|position| members.rank_at(position)) {
            match self.plan.steps[self.next_step].clone() {
                Step::Send { bytes, .. } => {
                    let bytes = self.work[bytes].into();
                    let has_spoken = match engine.peer(partner).try_contribute(label, bytes) {
                        Some(has_spoken) => has_spoken,
                        None => engine.contribute(partner, label, bytes)?,
                    };
                    silent = (!has_spoken).then_some(partner);
                }
                Step::Receive { bytes, merge, .. } => {
                    let is_silent = silent.take() == Some(partner);
                    let is_new = !std::mem::replace(&mut self.is_waiting, true);
                    let taken = engine.take_contribution(
                        partner,
                        label,
                        (is_silent, is_new),
                        &mut patience,
                    )?;
                    let Some((their_label, theirs)) = taken else { return Ok(false) };
                    self.is_waiting = false;
                    if their_label != label || theirs.len() != bytes.len() {
                        return Err(Fault::Mismatch(partner));
                    }
                    merge_into(&mut self.work[bytes], theirs, merge, self.combine);
                }
            }
            self.next_step += 1;
        }
        if let Some(output) = self.output {
            let (later, first) = self.work.split_at(self.plan.result_at);
            output.part(0, first.len()).copy_from(first.into());
            output.part(first.len(), later.len()).copy_from(later.into());
        }
        Ok(true)
    }
}

/// Why a collective fails when its connection to the member `rank` has ended with `fault`.
fn blame(rank: Rank, fault: Fault) -> Fault {
    if fault.is_final() { Fault::Member(rank) } else { fault }
}

/// The same, for the `error` of a post to that member.
fn blame_for(rank: Rank, error: Error) -> Fault {
    if let Error::Peer { fault, .. } = error { blame(rank, fault) } else { Fault::Exhausted }
}

#[inline]
fn merge_into(ours: &mut [u8], mut theirs: Parcel, merge: Merge, combine: Option<Combine>) {
    match (merge, combine) {
        (Merge::OursFirst, Some(combine)) => return combine(ours, &theirs),
        (Merge::TheirsFirst, Some(combine)) => combine(&mut theirs, ours),
        _ => {}
    }
    Destination::from(ours).copy_from(theirs[..].into());
}

impl<H: Host> Engine<H> {
    /// Sends a copy of `bytes`, and says whether a contribution of the peer's is waiting. It needs
    /// no credit, so unprobed events never hold it up.
    #[inline(never)]
    fn contribute(&self, rank: Rank, label: Label, bytes: Source<'_>) -> Result<bool, Fault> {
        let state = &mut *self.lock(rank);
        let mut send = || {
            state.reopen()?;
            if bytes.len() <= LONGEST_RECORD {
                return state.send(
                    Message::Contribution { label, bytes },
                    Then::Nothing,
                    &self.host,
                );
            }
            let label = Message::Contribution { label, bytes: Source::EMPTY };
            let parcel = Queued::record(label.encode(&mut Scratch::default()), Then::Nothing)
                .after(Chunks::copy_of(bytes)?);
            state.transport(&self.host)?;
            state.books.pipeline.reserve(1, 0)?;
            state.books.pipeline.push(parcel);
            state.follow_up();
            Ok(())
        };
        send().map_err(|error| blame_for(rank, error))?;
        Ok(state.books.inbox.has_contributions())
    }

    /// The peer's next contribution to the communicator of `label`. If there is none yet, makes
    /// sure that we hear of the peer's end. One that `is_silent` had sent none a moment ago. If
    /// the wait `is_new`, an earlier failure to connect does not count.
    #[inline(always)]
    fn take_contribution(
        &self,
        rank: Rank,
        label: Label,
        (is_silent, is_new): (bool, bool),
        patience: &mut Patience,
    ) -> Result<Option<(Label, Parcel)>, Fault> {
        let (peer, group) = (self.peer(rank), label.0 & !Label::SIGNATURE);
        if peer.shares_memory() && (is_silent || !peer.lock().books.inbox.has_contributions()) {
            while patience.spend(|| peer.has_news()) {
                if let Some(parcel) = peer.try_take_contribution(label) {
                    return Ok(Some((label, parcel)));
                }
                self.service(peer, peer.lock());
                if let parcel @ Some(_) = peer.lock().books.inbox.take_contribution(group) {
                    return Ok(parcel);
                }
            }
        }
        let state = &mut *peer.lock();
        if let parcel @ Some(_) = state.books.inbox.take_contribution(group) {
            return Ok(parcel);
        }
        let reopened = if is_new { state.reopen() } else { Ok(()) };
        let connected = reopened.and_then(|()| state.transport(&self.host));
        connected.map(|_| None).map_err(|error| blame_for(rank, error))
    }
}
