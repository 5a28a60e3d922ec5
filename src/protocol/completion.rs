//! Put and get with completion, and the probe that reports their ids.

use std::sync::atomic::Ordering::Relaxed;

use super::id::{Completion, Id};
use super::message::Message;
use super::peer::{Peer, PeerState, Summary};
use super::queue::{Queued, Then};
use super::room::Lane;
use super::{Engine, Host, Turn};
use crate::Rank;
use crate::error::{Error, Refusal};
use crate::memory::{Key, Remote};
use crate::sys::bytes::Source;
use crate::sys::sync::rarely;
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
#[derive(Debug)]
pub struct Event {
    /// Whether it is from the local queue.
    pub is_local: bool,
    /// The other end of the operation.
    pub peer: Rank,
    /// Its id.
    pub completion: Completion,
}

impl<H: Host> Engine<H> {
    /// The commonest case of [`transfer_with_completion`](Self::transfer_with_completion), by a
    /// shorter path: a put with ids by value. False means that nothing was done, for any reason.
    #[inline(always)]
    pub fn try_put(
        &self,
        peer: Rank,
        (data, has_key): (Source<'static>, bool),
        to: Remote,
        local: Option<u64>,
        remote: u64,
    ) -> bool {
        let packed = data.len() <= self.limits.packed_len;
        let Some(peer) = self.known_peer(peer).filter(|_| has_key || packed) else {
            return rarely(false);
        };
        if !peer.try_put(data, to, packed, local, remote) {
            return false;
        }
        // The link is watched, so the progress thread is not dozing.
        self.host.changed(false);
        true
    }

    /// [`try_put`](Self::try_put) by a yet shorter path, for a few words over shared memory.
    #[inline(always)]
    pub fn try_short_put(
        &self,
        peer: Rank,
        data: Source<'_>,
        to: Remote,
        local: Option<u64>,
        remote: u64,
    ) -> Option<()> {
        let peer = self.known_peer(peer).filter(|_| data.len() <= self.limits.packed_len)?;
        peer.try_short_put(data, to, local, remote)?;
        self.host.changed(false);
        Some(())
    }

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
                self.check_registered(peer, local.bytes())?;
            }
            self.check_key(peer, remote)?;
        } else {
            self.check_pages(peer, local)?;
        }
        let local_id = ids.local.map(Completion::from);
        let state = &mut *self.lock(peer);
        state.reopen()?;
        state.admit()?;
        state.books.unfinished += 1;
        let posted = match (local, ids.remote) {
            (Local::Put(_), Some(id)) if len == 0 => {
                self.send_event(state, id.record(), Then::Report { local: local_id, spent: true })
            }
            (Local::Put(data), Some(id)) if state.books.allowance.spend(id.record()) => {
                let put = put(data, remote, packed, Some(id.record()));
                let posted =
                    state.post(&put, Then::Report { local: local_id, spent: true }, &self.host);
                if posted.is_err() {
                    state.books.allowance.refund();
                }
                posted
            }
            (Local::Put(data), Some(id)) => {
                self.put_ahead_of_id(state, put(data, remote, packed, None), local_id, id)
            }
            (Local::Get(_), Some(id)) => state.books.make_room_to_announce().and_then(|()| {
                // An empty get may end at once, and its id then needs a connection.
                state.transport(&self.host)?;
                let then = Then::Announce { local: local_id, remote: id.into() };
                self.transfer(state, local, remote, then)
            }),
            (_, None) => {
                self.transfer(state, local, remote, Then::Report { local: local_id, spent: false })
            }
        };
        if let Err(error) = posted {
            state.books.unfinished -= 1;
            return Err(error);
        }
        Ok(())
    }

    /// Checks the caller's bytes before the engine copies them. A link checks those of a transfer.
    #[inline]
    pub(super) fn check_pages(&self, peer: Rank, local: Local) -> Result<(), Error> {
        local.check_pages().map_err(|refusal| Error::Peer { peer, fault: refusal.into() })
    }

    #[inline]
    pub(super) fn check_key(&self, peer: Rank, remote: Remote) -> Result<(), Error> {
        let fault = Refusal::StaleKey.into();
        if remote.key == Key::NONE { Err(Error::Peer { peer, fault }) } else { Ok(()) }
    }

    /// Posts a transfer that has no record. An empty put is over at once, and an empty get when
    /// the earlier puts have landed.
    pub(super) fn transfer(
        &self,
        state: &mut PeerState,
        local: Local,
        remote: Remote,
        then: Then,
    ) -> Result<(), Error> {
        match local {
            _ if !local.bytes().is_empty() => {
                state.post(&Operation::Transfer { local, remote, record: None }, then, &self.host)
            }
            Local::Get(_) => state.confirm(then, &self.host),
            Local::Put(_) => {
                state.books.succeed(then);
                state.follow_up();
                Ok(())
            }
        }
    }

    /// With no credit for the id, the data goes alone.
    #[cold]
    fn put_ahead_of_id(
        &self,
        state: &mut PeerState,
        put: Operation<'_>,
        local: Option<Completion>,
        id: Id<'_>,
    ) -> Result<(), Error> {
        let allowance = &mut state.books.allowance;
        allowance.reserve(Lane::Ids, 1)?;
        let id = Queued::record(id.record(), Then::Report { local, spent: true });
        let ticket = allowance.hold(Lane::Ids, id.blocked());
        state.post(&put, Then::Unblock(ticket), &self.host).inspect_err(|_| {
            state.books.allowance.unblock(ticket, false);
            state.follow_up();
        })
    }

    /// Sends a record that the peer holds until its program takes it.
    pub(super) fn send_event(
        &self,
        state: &mut PeerState,
        record: Record<'_>,
        then: Then,
    ) -> Result<(), Error> {
        if !state.books.allowance.spend(record) {
            let lane = Message::charge(record, 0).lane;
            return self.hold_event(state, lane, Queued::record(record, then));
        }
        state.post(&Operation::Send(record), then, &self.host).inspect_err(|_| {
            if Message::needs_credit(record) {
                state.books.allowance.refund();
            }
        })
    }

    /// Queues an event to go once there is credit and room for it.
    pub(super) fn hold_event(
        &self,
        state: &mut PeerState,
        lane: Lane,
        event: Queued,
    ) -> Result<(), Error> {
        state.transport(&self.host)?;
        state.books.allowance.reserve(lane, 1)?;
        state.books.allowance.hold(lane, event);
        state.follow_up();
        Ok(())
    }

    /// The commonest case of [`probe`](Self::probe), by a shorter path: a plain id from the peer
    /// that had the last one. `None` means that nothing was done, for any reason.
    #[inline(always)]
    pub fn try_take(&self, local: bool) -> Option<(Rank, u64)> {
        let turn = if local { Turn::Local } else { Turn::Remote };
        let rank = self.turns[turn as usize].rank.load(Relaxed);
        Some((rank, self.known_peer(rank)?.try_take(local)?))
    }

    /// Makes some progress, and takes one event. A remote one must be from `sender`, if given.
    #[inline(always)]
    pub fn probe(&self, sender: Option<Rank>, queues: Queues) -> Option<Event> {
        let take_remote = |peer: &Peer| {
            let (completion, credits_due) = peer.take_remote()?;
            if credits_due {
                self.return_credits(peer);
            }
            Some(completion)
        };
        let receive = |peer: &Peer| Some(Id::Value(peer.try_receive()?).into());
        if queues.local
            && let Some((peer, completion)) =
                self.search(None, Turn::Local, Summary::LOCAL_EVENTS, Peer::take_local, |_| None)
        {
            return Some(Event { is_local: true, peer, completion });
        }
        if !queues.remote {
            return None;
        }
        let (peer, completion) =
            self.search(sender, Turn::Remote, Summary::REMOTE_EVENTS, take_remote, receive)?;
        Some(Event { is_local: false, peer, completion })
    }

    /// Whether any put or get with completion is still live.
    pub fn expects_local_event(&self) -> bool {
        self.engaged.iter().any(|rank| {
            let books = &self.peer(rank).lock().books;
            books.unfinished > 0 || !books.local_events.is_empty()
        })
    }

    #[cold]
    fn return_credits(&self, peer: &Peer) {
        self.session(peer, peer.lock()).return_credits();
    }
}

#[inline(always)]
fn put<'a>(
    data: Source<'static>,
    to: Remote,
    packed: bool,
    record: Option<Record<'a>>,
) -> Operation<'a> {
    if packed {
        Operation::Packed { data, to, record }
    } else {
        Operation::Transfer { local: Local::Put(data), remote: to, record }
    }
}
