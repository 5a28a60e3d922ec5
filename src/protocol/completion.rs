//! Put and get with completion, and the probe that reports their ids.

use super::books::LocalEvent;
use super::id::{CompletionId, Id};
use super::peer::{PeerState, Summary};
use super::pipeline::Then;
use super::{Engine, Host, Turn};
use crate::Rank;
use crate::error::{Error, Fault, Refusal};
use crate::memory::{Key, Remote};
use crate::transport::{Local, Operation, Record};

/// The ids that an operation is to report.
#[derive(Clone, Copy, Debug)]
pub struct Ids<'a> {
    /// To this rank, unless suppressed.
    pub local: Option<Id<'a>>,
    /// To the peer, unless suppressed.
    pub remote: Option<Id<'a>>,
}

/// Which events a probe wants.
#[derive(Clone, Copy, Debug)]
pub struct Queues {
    /// The ends of our own operations. They come first.
    pub local: bool,
    /// The ids that peers have sent.
    pub remote: bool,
}

/// What a probe found.
#[derive(Debug, PartialEq, Eq)]
pub enum Event {
    /// An operation of ours has completed.
    Local(CompletionId),
    /// One of this peer's has.
    Remote(Rank, CompletionId),
    /// An operation of ours towards this peer has failed.
    Failed(Rank, CompletionId, Box<Fault>),
}

impl<H: Host> Engine<H> {
    /// Puts or gets `local`, which may be empty. Unless `has_key`, it must be registered.
    #[inline]
    pub fn transfer_with_completion(
        &self,
        peer: Rank,
        (local, has_key): (Local, bool),
        remote: Remote,
        ids: Ids<'_>,
    ) -> Result<(), Error> {
        let len = local.bytes().len();
        let packed =
            matches!(local, Local::Put(_)) && len <= self.limits.packed_len && ids.remote.is_some();
        if len > 0 && !packed {
            if !has_key {
                self.key_of(local.bytes())?;
            }
            self.check_key(peer, remote)?;
        }
        let local_id = ids.local.map(CompletionId::from);
        self.with_peer(peer, |state| {
            state.check_reachable()?;
            state.admit()?;
            state.books.unfinished += 1;
            let posted = match (local, ids.remote) {
                (Local::Put(_), Some(id)) if len > 0 => {
                    self.put_and_tell(state, local, packed, remote, local_id, id)
                }
                (_, Some(id)) if len == 0 => self.send_event(
                    state,
                    id.record(),
                    Then::Report { local: local_id, spent: true },
                ),
                (_, remote_id) => {
                    let then = match remote_id {
                        Some(id) => Then::Announce { local: local_id, remote: id.into() },
                        None => Then::Report { local: local_id, spent: false },
                    };
                    self.transfer(state, local, remote, then)
                }
            };
            posted.inspect_err(|_| state.books.unfinished -= 1)
        })
    }

    #[inline]
    pub(super) fn check_key(&self, peer: Rank, remote: Remote) -> Result<(), Error> {
        let fault = Refusal::StaleKey.into();
        if remote.key == Key::NONE { Err(Error::Peer { peer, fault }) } else { Ok(()) }
    }

    /// Posts a transfer that has no record. An empty one is over at once.
    #[inline]
    pub(super) fn transfer(
        &self,
        state: &mut PeerState,
        local: Local,
        remote: Remote,
        then: Then,
    ) -> Result<(), Error> {
        if local.bytes().is_empty() {
            state.books.succeed(then);
            state.follow_up();
            return Ok(());
        }
        state.post(&Operation::Transfer { local, remote, record: None }, then, &self.host)
    }

    #[inline]
    fn put_and_tell(
        &self,
        state: &mut PeerState,
        local: Local,
        packed: bool,
        remote: Remote,
        local_id: Option<CompletionId>,
        id: Id<'_>,
    ) -> Result<(), Error> {
        let report = Then::Report { local: local_id, spent: true };
        let allowance = &mut state.books.allowance;
        let (record, then) = if allowance.spend() {
            (Some(id.record()), report)
        } else {
            let ticket = allowance.next_ticket();
            allowance.hold(id.record().into(), report, true);
            (None, Then::Unblock(ticket))
        };
        let operation = if packed {
            Operation::Packed { data: local.bytes(), to: remote, record }
        } else {
            Operation::Transfer { local, remote, record }
        };
        state.post(&operation, then, &self.host).inspect_err(|_| match record {
            Some(_) => state.books.allowance.refund(),
            None => state.books.allowance.withdraw_latest(),
        })
    }

    /// Sends a record that the peer holds until it is probed.
    #[inline]
    pub(super) fn send_event(
        &self,
        state: &mut PeerState,
        record: Record<'_>,
        then: Then,
    ) -> Result<(), Error> {
        if state.books.allowance.spend() {
            let posted = state.post(&Operation::Send(record), then, &self.host);
            return posted.inspect_err(|_| state.books.allowance.refund());
        }
        state.books.allowance.hold(record.into(), then, false);
        state.follow_up();
        Ok(())
    }

    /// Makes some progress, and takes one event. A remote one must be from `sender`, if given.
    #[inline]
    pub fn probe(&self, sender: Option<Rank>, queues: Queues) -> Option<Event> {
        if queues.local {
            let take = |state: &mut PeerState| state.books.local_events.pop_front();
            match self.search(None, Turn::Local, Summary::LOCAL_EVENTS, take) {
                Some((_, LocalEvent { id, fault: None })) => return Some(Event::Local(id)),
                Some((peer, LocalEvent { id, fault: Some(fault) })) => {
                    return Some(Event::Failed(peer, id, fault));
                }
                None => {}
            }
        }
        if !queues.remote {
            return None;
        }
        let take = |state: &mut PeerState| {
            state.books.remote_events.pop_front().inspect(|_| state.event_probed())
        };
        let (peer, id) = self.search(sender, Turn::Remote, Summary::REMOTE_EVENTS, take)?;
        Some(Event::Remote(peer, id))
    }
}

impl PeerState {
    /// One of the peer's events has been taken, so its credit is owed.
    #[inline]
    pub(super) fn event_probed(&mut self) {
        if self.books.debt.probed(&mut self.books.pipeline) {
            self.follow_up();
        }
    }
}
