//! What one peer has sent for the collectives, and how their lock's next holder learns of it.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use rustc_hash::FxHashMap;

use crate::Rank;
use crate::error::Fault;
use crate::peer_set::ReadySet;
use crate::rma::{Body, Payload, Wakeup};

/// The tag of a contribution's communicator, above the low bits of its collective's number.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Label(pub u64);

impl Label {
    pub const NUMBER: u64 = u16::MAX as u64;

    #[inline]
    pub fn new(group: u64, number: u64) -> Self {
        Self(group | number & Self::NUMBER)
    }

    #[inline]
    pub fn group(self) -> u64 {
        self.0 & !Self::NUMBER
    }
}

/// What one member tells another about a communicator.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Notice {
    Failure(Failure),
    Inquiry(Inquiry),
}

/// That a communicator's collectives fail from a certain one on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Failure {
    pub group: u64,
    pub from: u64,
    pub culprit: Rank,
    /// The culprit has other arguments, rather than having gone.
    pub is_mismatch: bool,
}

/// That the sender waits for the receiver's contribution to a collective.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Inquiry {
    pub group: u64,
    pub number: u64,
    /// The sender's arguments.
    pub signature: u64,
    /// How many contributions it has had from the receiver, in all communicators.
    pub received: u64,
}

#[derive(Default)]
pub struct Inbox {
    /// In the order of their arrival.
    contributions: VecDeque<(Label, Payload)>,
    /// By communicator, those that a search for another's has passed. No queue here is empty.
    passed_over: FxHashMap<u64, VecDeque<(Label, Payload)>>,
    /// How many contributions have gone each way over this connection.
    pub sent: u64,
    pub received: u64,
    pub notices: VecDeque<Notice>,
    /// By communicator, how many collectives the peer had joined when it left.
    pub joined: FxHashMap<u64, u64>,
}

impl Inbox {
    #[inline]
    pub fn add_contribution(&mut self, label: Label, body: Body<'_>) -> Result<(), Fault> {
        self.contributions.try_reserve(1).map_err(|_| Fault::Exhausted)?;
        self.contributions.push_back((label, body.into_payload()?));
        self.received += 1;
        Ok(())
    }

    pub fn add_notice(&mut self, notice: Notice) -> Result<(), Fault> {
        self.notices
            .try_reserve(1)
            .map(|()| self.notices.push_back(notice))
            .map_err(|_| Fault::Exhausted)
    }

    pub fn note_joined(&mut self, group: u64, count: u64) -> Result<(), Fault> {
        self.joined.try_reserve(1).map_err(|_| Fault::Exhausted)?;
        self.joined.insert(group, count);
        Ok(())
    }

    #[inline]
    pub fn has_contributions(&self) -> bool {
        !(self.contributions.is_empty() && self.passed_over.is_empty())
    }

    /// Whether there is a contribution to that communicator's collectives. If there is, the oldest
    /// is then at the front of a queue.
    #[inline]
    pub fn has_contribution_for(&mut self, group: u64) -> bool {
        while let Some(other) = self.contributions.front().map(|(label, _)| label.group()) {
            if other == group {
                return true;
            }
            self.passed_over.entry(other).or_default().extend(self.contributions.pop_front());
        }
        !self.passed_over.is_empty() && self.passed_over.contains_key(&group)
    }

    /// The oldest contribution to that communicator's collectives.
    #[inline]
    pub fn take_contribution(&mut self, group: u64) -> Option<(Label, Payload)> {
        if !self.has_contribution_for(group) {
            return None;
        }
        let Some(earlier) = self.passed_over.get_mut(&group) else {
            return self.contributions.pop_front();
        };
        let oldest = earlier.pop_front();
        if earlier.is_empty() {
            self.passed_over.remove(&group);
        }
        oldest
    }

    /// Forgets what belonged to a connection that has ended.
    pub fn disconnect(&mut self) {
        (self.sent, self.received) = (0, 0);
    }

    pub fn trim(&mut self, keep: usize) {
        self.contributions.shrink_to(keep);
    }
}

/// Says that something has happened that a collective may be waiting for. A thread that holds a
/// peer's lock cannot advance them itself, because their lock comes first.
pub struct Stimulus {
    is_raised: AtomicBool,
    /// The peers that have sent notices.
    notified_by: ReadySet,
    wakeup: Arc<Wakeup>,
}

impl Stimulus {
    pub fn new(size: u32, wakeup: Arc<Wakeup>) -> Self {
        Self { is_raised: AtomicBool::new(false), notified_by: ReadySet::new(size), wakeup }
    }

    #[inline]
    pub fn raise(&self) {
        self.is_raised.store(true, Release);
        self.wakeup.need_polling();
    }

    pub fn raise_for_notice(&self, sender: Rank) {
        self.notified_by.insert(sender);
        self.raise();
    }

    #[inline(always)]
    pub fn is_raised(&self) -> bool {
        self.is_raised.load(Relaxed)
    }

    /// Lowers it, and gives `visit` each peer that has sent a notice.
    pub(super) fn take(&self, visit: impl FnMut(Rank)) {
        self.is_raised.swap(false, Acquire);
        self.notified_by.drain(visit);
    }
}
