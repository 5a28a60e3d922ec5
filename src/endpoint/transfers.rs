//! The reads and writes of one endpoint, from their posting until the program has done with them.

use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use rustc_hash::FxHashMap;

use super::Error;
use crate::error::{self, Fault};
use crate::rma::Pieces;

/// The most that an endpoint keeps, and the most that its link may have under way. One that was
/// cancelled stays in the link until the peer has answered.
pub const MOST_TRANSFERS: usize = 1 << 16;

/// Names a transfer. None is 0, and no two in a process are the same, so one that is stale or
/// belongs to another endpoint is an error.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct TransferId(pub u64);

/// How a transfer has ended.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Outcome {
    Done,
    Failed(Fault),
    Cancelled,
}

/// Who waits for a transfer.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Mode {
    /// The call that has begun it.
    Blocking,
    /// Later calls, or an event loop.
    Posted,
}

/// What a transfer is.
pub struct Description {
    pub is_read: bool,
    pub mode: Mode,
    /// Only a transfer that has these can be cancelled.
    pub pieces: Option<Arc<Pieces>>,
}

impl Description {
    fn is_blocking_read(&self) -> bool {
        self.is_read && self.mode == Mode::Blocking
    }
}

struct Entry {
    description: Description,
    /// The outcome that it will have whatever the link reports, since it has been told to stop.
    stopped_with: Option<Outcome>,
    outcome: Option<Outcome>,
    /// It was posted and has ended, and the program has yet to hear so.
    is_unseen: bool,
}

#[derive(Default)]
pub struct Transfers {
    entries: FxHashMap<TransferId, Entry>,
    /// How many have ever been added.
    pub begun: u64,
    /// How many the link has yet to report.
    pub under_way: usize,
    /// How many of those are the reads of blocking calls.
    pub blocking_reads: usize,
    unseen: usize,
}

impl Transfers {
    /// Adds one, which the link must then [report](Self::complete).
    pub fn add(&mut self, description: Description) -> Result<TransferId, Error> {
        static NEXT: AtomicU64 = AtomicU64::new(1);
        if self.entries.len().max(self.under_way) >= MOST_TRANSFERS {
            return Err(Error::TooManyTransfers);
        }
        self.entries.try_reserve(1).map_err(|_| error::Error::OutOfMemory)?;
        self.begun += 1;
        self.under_way += 1;
        self.blocking_reads += usize::from(description.is_blocking_read());
        let id = TransferId(NEXT.fetch_add(1, Relaxed));
        let entry = Entry { description, stopped_with: None, outcome: None, is_unseen: false };
        self.entries.insert(id, entry);
        Ok(id)
    }

    /// The link has done with one.
    pub fn complete(&mut self, id: TransferId, outcome: Result<(), Fault>) {
        self.under_way -= 1;
        // A cancel gives a transfer its outcome without waiting for this.
        let Some(entry) = self.entries.get_mut(&id).filter(|it| it.outcome.is_none()) else {
            return;
        };
        self.blocking_reads -= usize::from(entry.description.is_blocking_read());
        let reported = outcome.map_or_else(Outcome::Failed, |()| Outcome::Done);
        entry.outcome = Some(entry.stopped_with.unwrap_or(reported));
        entry.is_unseen = entry.description.mode == Mode::Posted;
        entry.description.pieces = None;
        self.unseen += usize::from(entry.is_unseen);
    }

    /// How many the program has yet to be told the end of, or the link to report.
    pub fn live(&self) -> usize {
        self.under_way + self.unseen
    }

    /// Whether a posted one has ended, and the program has yet to hear so.
    pub fn has_unseen_end(&self) -> bool {
        self.unseen > 0
    }

    /// The entry of one that was begun in this `mode`. If it has ended, that has now been seen.
    fn see(&mut self, id: TransferId, mode: Mode) -> Result<&mut Entry, Error> {
        let entry = self.entries.get_mut(&id).filter(|it| it.description.mode == mode);
        let entry = entry.ok_or(Error::NoSuch("transfer of this endpoint"))?;
        self.unseen -= usize::from(std::mem::take(&mut entry.is_unseen));
        Ok(entry)
    }

    /// How one has ended, if it has.
    pub fn outcome(&mut self, id: TransferId, mode: Mode) -> Result<Option<Outcome>, Error> {
        self.see(id, mode).map(|entry| entry.outcome)
    }

    /// Stops one that was posted, and says whether it has ended. It has not for as long as an adapter
    /// `is_using` its memory.
    pub fn cancel(
        &mut self,
        id: TransferId,
        is_using: impl FnOnce(&Arc<Pieces>) -> bool,
    ) -> Result<bool, Error> {
        let entry = self.see(id, Mode::Posted)?;
        if entry.outcome.is_none() {
            entry.stop(Outcome::Cancelled);
            if !entry.description.pieces.as_ref().is_some_and(is_using) {
                (entry.outcome, entry.description.pieces) = (entry.stopped_with, None);
            }
        }
        Ok(entry.outcome.is_some())
    }

    /// Stops the reads, and the writes too unless they `precede_messages`, which would otherwise
    /// arrive without them.
    pub fn stop_for_close(&mut self, precede_messages: bool) {
        for entry in self.entries.values_mut() {
            let Description { is_read, pieces, .. } = &entry.description;
            if *is_read || (pieces.is_some() && !precede_messages) {
                entry.stop(Outcome::Failed(Fault::Left));
            }
        }
    }

    /// Drops one that was begun in this `mode`, and has ended.
    pub fn forget(&mut self, id: TransferId, mode: Mode) {
        if self.see(id, mode).is_ok() {
            self.entries.remove(&id);
        }
    }

    /// Gives back the memory of a past burst.
    pub fn trim(&mut self, keep: usize) {
        self.entries.shrink_to(keep);
    }
}

impl Entry {
    fn stop(&mut self, outcome: Outcome) {
        self.stopped_with.get_or_insert(outcome);
        self.description.pieces.iter().for_each(|pieces| pieces.cancel());
    }
}
