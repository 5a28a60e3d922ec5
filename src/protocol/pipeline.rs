//! The operations towards one peer that are accepted and not yet finished, in order.

use std::collections::VecDeque;

use super::id::Completion;
use super::message::{Message, Scratch};
use crate::error::{Error, Refusal};
use crate::memory::Remote;
use crate::sys::bytes::Destination;
use crate::transport::{Admission, Link, Local, Operation, OwnedRecord};

/// What is to happen when an operation ends.
pub enum Then {
    Nothing,
    /// A put or get with completion is over. `spent` says whether it used a credit.
    Report {
        local: Option<Completion>,
        spent: bool,
    },
    /// A get is over, and its remote id is next.
    Announce {
        local: Option<Completion>,
        remote: Completion,
    },
    /// The data of the held event with this ticket has landed.
    Unblock(u64),
    /// One transfer of the request with this serial number is over.
    Request(u32),
}

enum Data {
    None,
    /// The bytes are in `Pipeline::staged`.
    Packed {
        len: usize,
        to: Remote,
    },
    Transfer {
        local: Local,
        remote: Remote,
    },
}

struct Queued {
    data: Data,
    record: Option<OwnedRecord>,
    then: Then,
}

#[derive(Default)]
pub struct Pipeline {
    /// What the link has not taken yet.
    backlog: VecDeque<Queued>,
    /// The data of the backlog's packed puts, from `staged_from` on.
    staged: Vec<u8>,
    staged_from: usize,
    /// What the link has started.
    started: VecDeque<Then>,
}

/// What came of offering the backlog's first operation to the link.
pub enum Submitted {
    /// There is none, or no room for it.
    Nothing,
    Started,
    Ended(Then, Result<(), Refusal>),
}

impl Pipeline {
    #[inline]
    pub fn has_backlog(&self) -> bool {
        !self.backlog.is_empty()
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        self.backlog.is_empty() && self.started.is_empty()
    }

    /// Makes room for one more in the backlog, whose length is the caller's choice.
    pub fn reserve(&mut self, operation: &Operation<'_>) -> Result<(), Error> {
        let staged = if let Operation::Packed { data, .. } = operation { data.len() } else { 0 };
        let reserved = self.backlog.try_reserve(1).and(self.staged.try_reserve(staged));
        reserved.map_err(|_| Error::OutOfMemory)
    }

    pub fn enqueue(&mut self, operation: &Operation<'_>, then: Then) {
        let (data, record) = match *operation {
            Operation::Send(record) => (Data::None, Some(record)),
            Operation::Transfer { local, remote, record } => {
                (Data::Transfer { local, remote }, record)
            }
            Operation::Packed { data, to, record } => {
                let start = self.staged.len();
                self.staged.resize(start + data.len(), 0);
                Destination::from(&mut self.staged[start..]).copy_from(data);
                (Data::Packed { len: data.len(), to }, record)
            }
        };
        self.backlog.push_back(Queued { data, record: record.map(OwnedRecord::from), then });
    }

    /// Queues a message whose fate nobody waits for.
    pub fn say(&mut self, message: Message<'_>) {
        self.enqueue(&Operation::Send(message.encode(&mut Scratch::default())), Then::Nothing);
    }

    #[inline]
    pub fn start(&mut self, then: Then) {
        self.started.push_back(then);
    }

    /// The oldest started operation has ended.
    #[inline]
    pub fn finish(&mut self) -> Option<Then> {
        self.started.pop_front()
    }

    pub fn submit_next(&mut self, link: &mut dyn Link) -> Submitted {
        let Some(next) = self.backlog.front() else { return Submitted::Nothing };
        let record = next.record.as_ref().map(OwnedRecord::borrow);
        let admission = link.submit(&match next.data {
            Data::None => Operation::Send(record.expect("an operation has data or a record")),
            Data::Transfer { local, remote } => Operation::Transfer { local, remote, record },
            Data::Packed { len, to } => {
                let data = self.staged[self.staged_from..][..len].into();
                Operation::Packed { data, to, record }
            }
        });
        if admission == Ok(Admission::Full) {
            return Submitted::Nothing;
        }
        let then = self.dequeue().expect("it was there a moment ago");
        if admission == Ok(Admission::Started) {
            self.start(then);
            return Submitted::Started;
        }
        Submitted::Ended(then, admission.map(drop))
    }

    /// Gives up the oldest operation, started or not.
    pub fn abandon(&mut self) -> Option<Then> {
        self.finish().or_else(|| self.dequeue())
    }

    fn dequeue(&mut self) -> Option<Then> {
        let Queued { data, then, .. } = self.backlog.pop_front()?;
        if let Data::Packed { len, .. } = data {
            self.staged_from += len;
            if 2 * self.staged_from >= self.staged.len() {
                self.staged.drain(..self.staged_from);
                self.staged_from = 0;
            }
        }
        Some(then)
    }

    /// Gives back the memory of a past burst.
    pub fn trim(&mut self, keep: usize) {
        self.backlog.shrink_to(keep);
        self.staged.shrink_to(keep);
        self.started.shrink_to(keep);
    }
}
