//! Searching the peers for an event.

use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;

use super::id::{Completion, Id};
use super::message::Message;
use super::session::{LOCAL_EVENTS, REMOTE_EVENTS, Session};
use super::{Connection, Job};
use crate::Rank;
use crate::rma::{Change, Peer, Status};
use crate::sys::sync::{Isolated, rarely};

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

/// What a look at one peer shows. Most probes need no more.
enum Glance {
    /// It had this id by value, which has been taken.
    Id(Rank, u64),
    /// No peer has anything.
    Nothing,
    /// No peer has anything, unless a device or the kernel says so.
    Unpolled,
    /// It takes a search to tell.
    Unknown,
}

/// For each kind of event, the position among the active peers at which one was last found. The
/// next search starts after it, so that no peer starves another.
#[derive(Default)]
pub struct Turns {
    local: Isolated<AtomicU32>,
    remote: Isolated<AtomicU32>,
    pub request: Isolated<AtomicU32>,
    pub send_request: Isolated<AtomicU32>,
}

impl Job {
    /// Makes some progress, and takes one event. A remote one must be from `sender`, if given.
    #[inline(always)]
    pub fn probe(&self, sender: Option<Rank>, queues: Queues) -> Option<Event> {
        self.probe_and(
            sender,
            queues,
            #[inline(always)]
            |event| event,
        )
    }

    /// [`probe`](Self::probe) that gives its result to `report`. That is inlined at each way out, and
    /// so knows at the commonest that the id is by value.
    #[inline(always)]
    pub fn probe_and<T>(
        &self,
        sender: Option<Rank>,
        queues: Queues,
        report: impl FnOnce(Option<Event>) -> T,
    ) -> T {
        let plain =
            |is_local, peer, id| Some(Event { is_local, peer, completion: Id::Value(id).into() });
        self.worker.note_polling();
        if queues.local {
            match self.glance::<true>(None) {
                Glance::Id(peer, id) => return report(plain(true, peer, id)),
                Glance::Nothing => {}
                Glance::Unpolled | Glance::Unknown => {
                    if let Some((peer, completion)) = self.search_local() {
                        return report(Some(Event { is_local: true, peer, completion }));
                    }
                }
            }
        }
        let mut glance = if queues.remote { self.glance::<false>(sender) } else { Glance::Nothing };
        if let Glance::Unpolled = glance {
            glance = self.poll_and_glance(sender);
        }
        match glance {
            Glance::Id(peer, id) => report(plain(false, peer, id)),
            Glance::Nothing | Glance::Unpolled => report(None),
            Glance::Unknown => {
                let found = self.search_remote(sender);
                report(found.map(|(peer, completion)| Event { is_local: false, peer, completion }))
            }
        }
    }

    /// Looks for a local event, or else a remote one, at the peer whose turn it is.
    #[inline(always)]
    fn glance<const IS_LOCAL: bool>(&self, only: Option<Rank>) -> Glance {
        let (turn, wanted) = if IS_LOCAL {
            (&self.turns.local, LOCAL_EVENTS)
        } else {
            (&self.turns.remote, REMOTE_EVENTS)
        };
        let worker = &self.worker;
        let (position, rank, has_others) = worker.active().next_after(turn.load(Relaxed));
        if let Some(peer) = worker.known_peer(rank) {
            let (status, is_eligible) = (peer.status(), only.is_none_or(|only| only == rank));
            let id = if status.intersects(wanted) && is_eligible {
                worker.try_briefly(
                    peer,
                    #[inline(always)]
                    |it| match IS_LOCAL && it.may_hold_next_local() {
                        true => None,
                        false => it.session.take_plain_id(IS_LOCAL),
                    },
                )
            } else if !(status.contains(Status::BUSY) || peer.signal().is_ready()) {
                return self.glance_elsewhere(has_others);
            } else if !IS_LOCAL && is_eligible {
                self.receive_plain_id(peer)
            } else {
                None
            };
            let Some(id) = id else { return rarely(Glance::Unknown) };
            if has_others && only.is_none() {
                turn.store(position, Relaxed);
            }
            return Glance::Id(rank, id);
        }
        self.glance_elsewhere(has_others)
    }

    /// The peer whose turn it is has nothing.
    #[inline(always)]
    fn glance_elsewhere(&self, has_other_peers: bool) -> Glance {
        match () {
            () if has_other_peers || self.shared.stimulus.is_raised() => Glance::Unknown,
            () if self.worker.has_nothing_to_gather() => Glance::Nothing,
            () => Glance::Unpolled,
        }
    }

    /// Polls the transports, and looks for a remote event if they have had anything.
    #[inline(never)]
    fn poll_and_glance(&self, sender: Option<Rank>) -> Glance {
        if self.worker.gather_ready() { self.glance::<false>(sender) } else { Glance::Nothing }
    }

    /// Takes in the puts that have come from `peer`, and takes the first one's id.
    #[inline(never)]
    fn receive_plain_id(&self, peer: &Peer<Session>) -> Option<u64> {
        let id = self.worker.try_briefly_if_free(
            peer,
            #[inline(always)]
            |connection| {
                let status = connection.try_receive(|it| !it.remote_events.is_empty())?;
                let id = connection.session.take_plain_id(false).map(|(id, _)| id);
                let (set, cleared) = match connection.session.remote_events.is_empty() {
                    true => (status, REMOTE_EVENTS),
                    false => (status | REMOTE_EVENTS, Status::empty()),
                };
                Some((id, Change { set, cleared, live: 0 }))
            },
        )?;
        self.wake_word_waiters();
        id
    }

    #[inline(never)]
    fn search_local(&self) -> Option<(Rank, Completion)> {
        self.search(None, &self.turns.local, LOCAL_EVENTS, Connection::take_local)
    }

    #[inline(never)]
    fn search_remote(&self, only: Option<Rank>) -> Option<(Rank, Completion)> {
        self.search(only, &self.turns.remote, REMOTE_EVENTS, Connection::take_remote)
    }

    /// Goes round the active peers, polling those that are due, until `take` finds something at one
    /// whose status has `wanted`. Only `only` is asked, if given; otherwise they take turns.
    #[inline(always)]
    pub(super) fn search<T>(
        &self,
        only: Option<Rank>,
        turn: &AtomicU32,
        wanted: Status,
        take: impl Fn(&mut Connection) -> Option<T>,
    ) -> Option<(Rank, T)> {
        let (worker, mut has_gathered) = (&self.worker, false);
        loop {
            for (position, rank) in worker.active().iter_after(turn.load(Relaxed)) {
                let Some(peer) = worker.known_peer(rank) else { continue };
                let is_eligible = only.is_none_or(|only| only == rank);
                let may_have_one = is_eligible && peer.status().intersects(wanted);
                if (may_have_one || peer.is_due())
                    && let Some(found) = self.visit(peer, is_eligible, wanted, &take)
                {
                    if only.is_none() {
                        turn.store(position, Relaxed);
                    }
                    return Some((rank, found));
                }
            }
            if has_gathered || !(worker.gather_ready() | self.advance_collectives(false)) {
                return None;
            }
            has_gathered = true;
        }
    }

    /// Has `take` look at a peer that `is_eligible`, and polls the peer unless that finds something.
    #[inline(never)]
    fn visit<T>(
        &self,
        peer: &Peer<Session>,
        is_eligible: bool,
        wanted: Status,
        take: &impl Fn(&mut Connection) -> Option<T>,
    ) -> Option<T> {
        let may_have_one = is_eligible && peer.status().intersects(wanted);
        let connection = &mut *if may_have_one {
            self.worker.lock_peer(peer)
        } else {
            self.worker.try_lock_peer(peer)?
        };
        if may_have_one && let found @ Some(_) = take(connection) {
            return found;
        }
        let is_for_ids = is_eligible && wanted == REMOTE_EVENTS;
        connection.poll_until(|session| is_for_ids && !session.remote_events.is_empty());
        if is_eligible { take(connection) } else { None }
    }

    /// Whether any put or get with completion is still live.
    pub(super) fn expects_local_event(&self) -> bool {
        self.worker.peers_with_live().any(|rank| {
            let session = &self.worker.lock(rank).session;
            session.unfinished > 0 || !session.local_events.is_empty()
        })
    }
}

impl Session {
    /// Takes the oldest id of a queue, if it is by value and taking it makes nothing due.
    #[inline(always)]
    fn take_plain_id(&mut self, is_local: bool) -> Option<(u64, Change)> {
        let (events, bit) = if is_local {
            (&mut self.local_events, LOCAL_EVENTS)
        } else {
            (&mut self.remote_events, REMOTE_EVENTS)
        };
        let id =
            events.front()?.as_plain().filter(|_| is_local || self.receiver.credits.can_defer())?;
        events.skip();
        let cleared = if events.is_empty() { bit } else { Status::empty() };
        if !is_local {
            self.receiver.credits.add(1);
            self.counts.taken += 1;
        }
        Some((id, Change { set: Status::empty(), cleared, live: -i32::from(is_local) }))
    }
}

impl Connection {
    /// Whether the frame of the oldest local event may be one that the channel is holding back. The
    /// program may tell the peer of that event by other means, and the peer then unregister its memory.
    #[inline(always)]
    fn may_hold_next_local(&mut self) -> bool {
        let held = self.link.completed_and_held() as usize;
        held > 0 && held >= self.session.local_events.len()
    }

    #[inline(always)]
    fn take_local(&mut self) -> Option<Completion> {
        if self.may_hold_next_local() {
            self.link.flush();
        }
        let session = &mut self.session;
        let completion = session.local_events.pop()?.explained(|| session.last_end);
        if completion.fault().is_some() {
            session.failures.error_event_probed();
        }
        Some(completion)
    }

    #[inline(always)]
    fn take_remote(&mut self) -> Option<Completion> {
        if let Some((id, _)) = self.session.take_plain_id(false) {
            return Some(Id::Value(id).into());
        }
        let completion = self.session.remote_events.pop()?;
        self.note_taken(Message::Id(completion.id()).charge());
        Some(completion)
    }

    /// The program has taken an event, which may be what the peer is waiting for.
    #[inline(always)]
    pub(super) fn note_taken(&mut self, charge: super::flow::Charge) {
        self.session.note_taken(charge);
        if self.session.outbox.is_due {
            self.send_due();
        }
    }
}
