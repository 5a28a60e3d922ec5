//! Carrying out one member's plan, as far as what has arrived allows.

use super::group::Members;
use super::plan::{Merge, Plan, Step};
use crate::Rank;
use crate::error::{Error, Fault};
use crate::numeric::Combine;
use crate::protocol::id::Completion;
use crate::protocol::inbox::{Label, Parcel};
use crate::protocol::message::{Message, Scratch};
use crate::protocol::pipeline::{Chunks, Queued, Then};
use crate::protocol::{Engine, Host};
use crate::sys::bytes::{Destination, Source};
use crate::transport::LONGEST_RECORD;

/// A collective that has been joined. Its buffers are used again by later ones.
#[derive(Default)]
pub struct Run {
    pub plan: Plan,
    /// A digest of the arguments that all members must agree on.
    pub signature: u16,
    pub next_step: usize,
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
    /// The member that the next step concerns.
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
    #[inline]
    pub fn advance<H: Host>(
        &mut self,
        engine: &Engine<H>,
        members: &Members,
        tag: u64,
    ) -> Result<bool, Fault> {
        let label = Label(tag | u64::from(self.signature));
        while let Some(partner) = self.partner().map(|position| members.rank_at(position)) {
            match self.plan.steps[self.next_step].clone() {
                Step::Send { bytes, .. } => {
                    engine.contribute(partner, label, self.work[bytes].into()).map_err(
                        |error| match error {
                            Error::OutOfMemory => Fault::Exhausted,
                            _ => Fault::Member(partner),
                        },
                    )?;
                }
                Step::Receive { bytes, merge, .. } => {
                    let Some((their_label, theirs)) = engine.take_contribution(partner, tag)?
                    else {
                        return Ok(false);
                    };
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
    /// Sends a copy of `bytes`. It needs no credit, so unprobed events never hold it up.
    #[inline]
    fn contribute(&self, peer: Rank, label: Label, bytes: Source<'_>) -> Result<(), Error> {
        if bytes.len() <= LONGEST_RECORD {
            return self.lock(peer).send(
                Message::Contribution { label, bytes },
                Then::Nothing,
                &self.host,
            );
        }
        let label = Message::Contribution { label, bytes: Source::EMPTY };
        let parcel = Queued::record(label.encode(&mut Scratch::default()), Then::Nothing)
            .after(Chunks::copy_of(bytes)?);
        let state = &mut *self.lock(peer);
        state.transport(&self.host)?;
        state.books.pipeline.push(parcel);
        state.follow_up();
        Ok(())
    }

    /// If there is none yet, makes sure that we hear of the peer's end.
    #[inline]
    fn take_contribution(&self, peer: Rank, group: u64) -> Result<Option<(Label, Parcel)>, Fault> {
        let state = &mut *self.peer(peer).lock();
        match state.books.inbox.take_contribution(group) {
            None => state.transport(&self.host).map(|_| None).map_err(|_| Fault::Member(peer)),
            parcel => Ok(parcel),
        }
    }
}
