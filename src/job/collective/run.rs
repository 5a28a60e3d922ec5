//! Carrying out one member's plan, as far as what has arrived allows.

use std::ops::Range;

use super::group::Members;
use super::inbox::{Inbox, Label};
use super::plan::{Merge, Pattern, Plan, Step};
use crate::Rank;
use crate::error::{Error, Fault};
use crate::job::Job;
use crate::job::flush::Flush;
use crate::job::id::Completion;
use crate::job::message::Message;
use crate::job::session::Continuation;
use crate::numeric::{Combine, Element, Operator};
use crate::rma::Payload;
use crate::sys::bytes::{Destination, Source};

/// What a plan depends on.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Shape {
    pub pattern: Pattern,
    /// Our position, and the number of members.
    pub place: (usize, usize),
    /// The bytes of each member's data.
    pub len: usize,
    pub element: Option<Element>,
    /// How a reduction combines the elements.
    pub operator: Option<Operator>,
}

/// Each contribution ends with its sender's [signature](Shape::signature).
const SIGNATURE_LEN: usize = size_of::<u64>();

impl Shape {
    fn reduction(&self) -> Option<(Element, Operator)> {
        self.element.zip(self.operator)
    }

    /// Only elements that are combined must not be divided.
    fn unit(&self) -> usize {
        self.reduction().map_or(1, |(element, _)| element.size())
    }

    /// All the arguments that the members must agree on. A count has 31 bits, a length 36, and a
    /// position 20.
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
        let data = match (self.element, self.operator) {
            (Some(element), Some(operator)) => {
                REDUCES | (operator as u64) << 56 | (element as u64) << 32
            }
            (Some(element), None) if element.size() > 1 => (element as u64) << 56,
            _ => 0,
        };
        kind << 60 | (root as u64) << 36 | data | (self.len / self.unit()) as u64
    }
}

/// In a signature: whether the data is combined, and if it is not, its type, or 0 for bytes.
const REDUCES: u64 = 1 << 63;
const COPIED_TYPE: u64 = 15 << 56;

/// Whether two members have the same arguments. Data that is only copied may be bytes to one member
/// and of any type to another.
#[inline]
pub fn signatures_agree(ours: u64, theirs: u64) -> bool {
    let is_bytes = |signature| signature & (REDUCES | COPIED_TYPE) == 0;
    ours == theirs || ((ours ^ theirs) & !COPIED_TYPE == 0 && (is_bytes(ours) || is_bytes(theirs)))
}

/// How many more times a run may look for a contribution before it is put aside. Putting it aside
/// and taking it up again cost more than a short collective on one host does.
#[derive(Clone, Copy)]
pub struct SpinBudget(u32);

impl SpinBudget {
    pub const NONE: Self = Self(0);
    pub const SOME: Self = Self(4096);

    /// Says whether `arrived` came true in time.
    #[inline(always)]
    fn spin(&mut self, arrived: impl Fn() -> bool) -> bool {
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
                shape.reduction().and_then(|(element, operator)| element.combiner(operator));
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
    pub fn advance(
        &mut self,
        job: &Job,
        members: &Members,
        label: Label,
        mut spins: SpinBudget,
    ) -> Result<bool, Fault> {
        if self.flush.awaited_peer().is_some() {
            let Some(outcome) = job.flush_outcome(&mut self.flush) else { return Ok(false) };
            outcome.map_err(|(rank, fault)| blame(rank, fault))?;
        }
        // Taking a lock waits for the stores of a send, so what the send saw is remembered.
        let mut silent = None;
        while let Some(partner) = self.partner().map(|position| members.rank_at(position)) {
            match self.plan.steps[self.next_step].clone() {
                Step::Send { bytes, .. } => {
                    let has_spoken =
                        self.with_signature(bytes, |bytes| job.contribute(partner, label, bytes))?;
                    silent = (!has_spoken).then_some(partner);
                }
                Step::Receive { bytes, merge, .. } => {
                    let is_silent = silent.take() == Some(partner);
                    let is_new = !std::mem::replace(&mut self.is_waiting, true);
                    let taken =
                        job.take_contribution(partner, label, (is_silent, is_new), &mut spins)?;
                    let Some((their_label, mut theirs)) = taken else { return Ok(false) };
                    self.is_waiting = false;
                    // Another label is left over from an earlier collective that did not match.
                    let agrees = |theirs: &[u8]| {
                        theirs.try_into().is_ok_and(|it| {
                            signatures_agree(self.signature, u64::from_le_bytes(it))
                        })
                    };
                    match theirs.split_at_mut_checked(bytes.len()) {
                        Some((data, signature)) if their_label == label && agrees(signature) => {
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

impl Job {
    /// Sends a copy of `bytes`, and says whether a contribution of the peer's is waiting. It needs
    /// no credit, so unprobed events never hold it up.
    #[inline(never)]
    fn contribute(&self, rank: Rank, label: Label, bytes: Source<'_>) -> Result<bool, Fault> {
        let (peer, message) = (self.worker.peer(rank), Message::Contribution { label, bytes });
        let count = |inbox: &mut Inbox| {
            inbox.sent += 1;
            inbox.has_contributions()
        };
        let at_once = self.worker.try_briefly(peer, |connection| {
            let change = connection.try_send(message)?;
            Some((count(&mut connection.session.collectives), change))
        });
        if let Some(has_spoken) = at_once {
            return Ok(has_spoken);
        }
        let connection = &mut *self.worker.lock_peer(peer);
        let sent =
            connection.reopen().and_then(|()| connection.send(message, Continuation::Nothing));
        sent.map_err(|error| blame_for(rank, error))?;
        Ok(count(&mut connection.session.collectives))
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
        spins: &mut SpinBudget,
    ) -> Result<Option<(Label, Payload)>, Fault> {
        let (peer, group) = (self.worker.peer(rank), label.group());
        let may_have_one =
            || !is_silent && self.worker.lock_peer(peer).session.collectives.has_contributions();
        if peer.signal().is_set_by_peer() && !may_have_one() {
            while spins.spin(|| peer.signal().is_ready()) {
                let connection = &mut *self.worker.lock_peer(peer);
                connection.poll_until(|session| session.collectives.has_contributions());
                if let taken @ Some(_) = connection.session.collectives.take_contribution(group) {
                    return Ok(taken);
                }
            }
        }
        let connection = &mut *self.worker.lock_peer(peer);
        if let taken @ Some(_) = connection.session.collectives.take_contribution(group) {
            return Ok(taken);
        }
        let reopened = if is_new { connection.reopen() } else { Ok(()) };
        let connected = reopened.and_then(|()| connection.open());
        connected.map(|_| None).map_err(|error| blame_for(rank, error))
    }
}
