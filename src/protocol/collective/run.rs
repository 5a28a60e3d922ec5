//! Carrying out one member's plan, as far as what has arrived allows.

use std::ops::Range;

use super::group::Members;
use super::plan::{Merge, Pattern, Plan, Step};
use crate::Rank;
use crate::error::{Error, Fault};
use crate::numeric::{Combine, Element, Operator};
use crate::protocol::flush::Flush;
use crate::protocol::id::Completion;
use crate::protocol::inbox::{Label, Parcel};
use crate::protocol::message::{Message, Scratch};
use crate::protocol::queue::{Chunks, Queued, Then};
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
    /// What a reduction combines, and how.
    pub reduction: Option<(Element, Operator)>,
}

/// Each contribution ends with its sender's [signature](Shape::signature).
const SIGNATURE_LEN: usize = size_of::<u64>();

impl Shape {
    /// Members may describe the same bytes by different types, unless they are combined.
    fn unit(&self) -> usize {
        self.reduction.map_or(1, |(element, _)| element.size())
    }

    /// All the arguments that the members must agree on, exactly. A count has 31 bits, a length 36,
    /// and a position 20.
    fn signature(&self) -> u64 {
        let (kind, root) = match self.pattern {
            Pattern::Barrier => (0, 0),
            Pattern::Broadcast { root } => (1, root),
            Pattern::Reduce { root } => (2, root),
            Pattern::Allreduce => (3, 0),
            Pattern::Scan => (4, 0),
            Pattern::Gather { root } => (5, root),
            Pattern::Allgather => (6, 0),
        };
        let reduction = self
            .reduction
            .map_or(0, |(element, operator)| (operator as u64) << 56 | (element as u64) << 32);
        kind << 60 | (root as u64) << 36 | reduction | (self.len / self.unit()) as u64
    }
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
    /// See [`Shape::signature`].
    pub signature: u64,
    /// What a barrier waits for before its first step.
    pub flush: Flush,
    next_step: usize,
    /// The next step is a receive that has already looked for its contribution in vain.
    is_waiting: bool,
    /// It was waiting at this step when [`late_partner`](Self::late_partner) last looked.
    seen_at: Option<usize>,
    /// A copy of the input, which becomes the result, and then room for a signature.
    pub work: Vec<u8>,
    combine: Option<Combine>,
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
            self.plan.make(shape.pattern, shape.place, shape.len, shape.unit());
            self.signature = shape.signature();
            self.combine =
                shape.reduction.and_then(|(element, operator)| element.combiner(operator));
            self.shape = Some(shape);
        }
        (self.next_step, self.is_waiting, self.seen_at) = (0, false, None);
        self.work.clear();
        self.work.try_reserve(self.plan.len + SIGNATURE_LEN).map_err(|_| Error::OutOfMemory)?;
        self.work.resize(self.plan.input_at, 0);
        input.into_iter().for_each(|input| input.append_to(&mut self.work));
        self.work.resize(self.plan.len + SIGNATURE_LEN, 0);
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
        self.plan.steps.get(self.next_step).map(Step::partner)
    }

    /// The members that any step concerns.
    pub fn partners(&self) -> impl Iterator<Item = usize> {
        self.plan.steps.iter().map(Step::partner)
    }

    /// The member whose contribution it waits for, if it did so at the last call too.
    pub fn late_partner(&mut self) -> Option<usize> {
        let step = self.is_waiting.then_some(self.next_step);
        let is_late = std::mem::replace(&mut self.seen_at, step) == step && self.is_waiting;
        self.partner().filter(|_| is_late)
    }

    /// Has `send` take these `bytes` with the signature after them. To save a copy, the signature
    /// stands in the working buffer meanwhile.
    #[inline(always)]
    fn with_signature<T>(&mut self, bytes: Range<usize>, send: impl FnOnce(Source<'_>) -> T) -> T {
        let (after, mut other) =
            (bytes.end..bytes.end + SIGNATURE_LEN, self.signature.to_le_bytes());
        self.work[after.clone()].swap_with_slice(&mut other);
        let outcome = send(self.work[bytes.start..after.end].into());
        self.work[after].copy_from_slice(&other);
        outcome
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
        label: Label,
        mut patience: Patience,
    ) -> Result<bool, Fault> {
        if self.flush.awaited_peer().is_some() {
            let Some(outcome) = engine.flush_outcome(&mut self.flush) else { return Ok(false) };
            outcome.map_err(|(rank, fault)| blame(rank, fault))?;
        }
        // Taking a lock waits for the stores of a send, so what the send saw is remembered.
        let mut silent = None;
        while let Some(partner) = self.partner().map(|position| members.rank_at(position)) {
            match self.plan.steps[self.next_step].clone() {
                Step::Send { bytes, .. } => {
                    let has_spoken = self.with_signature(bytes, |bytes| {
                        let quickly = engine.peer(partner).try_contribute(label, bytes);
                        quickly.map_or_else(|| engine.contribute(partner, label, bytes), Ok)
                    })?;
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
                    let Some((their_label, mut theirs)) = taken else { return Ok(false) };
                    self.is_waiting = false;
                    // Another label is left over from an earlier collective that did not match.
                    match theirs.split_at_mut_checked(bytes.len()) {
                        Some((data, signature))
                            if their_label == label
                                && *signature == self.signature.to_le_bytes() =>
                        {
                            merge_into(&mut self.work[bytes], data, merge, self.combine);
                        }
                        _ => return Err(Fault::Mismatch(partner)),
                    }
                }
            }
            self.next_step += 1;
        }
        if let Some(output) = self.output {
            let (later, first) = self.work[..self.plan.len].split_at(self.plan.result_at);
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
fn merge_into(ours: &mut [u8], theirs: &mut [u8], merge: Merge, combine: Option<Combine>) {
    match (merge, combine) {
        (Merge::OursFirst, Some(combine)) => return combine(ours, theirs),
        (Merge::TheirsFirst, Some(combine)) => combine(theirs, ours),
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
        state.books.contributions_sent += 1;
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
        let (peer, group) = (self.peer(rank), label.group());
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
