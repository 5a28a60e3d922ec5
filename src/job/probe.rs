//! Searching the peers for an event.

use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;

use super::id::Completion;
use super::message::Message;
use super::session::{LOCAL_EVENTS, REMOTE_EVENTS};
use super::{Connection, Job};
use crate::Rank;
use crate::rma::Status;
use crate::sys::sync::Isolated;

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
        self.worker.note_polling();
        if queues.local
            && let Some((peer, completion)) =
                self.search(None, &self.turns.local, LOCAL_EVENTS, Connection::take_local)
        {
            return Some(Event { is_local: true, peer, completion });
        }
        if !queues.remote {
            return None;
        }
        let (peer, completion) =
            self.search(sender, &self.turns.remote, REMOTE_EVENTS, Connection::take_remote)?;
        Some(Event { is_local: false, peer, completion })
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
                let mut connection = match may_have_one {
                    true => worker.lock_peer(peer),
                    false if !peer.is_due() => continue,
                    false => match worker.try_lock_peer(peer) {
                        Some(connection) => connection,
                        None => continue,
                    },
                };
                let mut found = may_have_one.then(|| take(&mut connection)).flatten();
                if found.is_none() {
                    let is_for_ids = is_eligible && wanted == REMOTE_EVENTS;
                    connection
                        .poll_until(|session| is_for_ids && !session.remote_events.is_empty());
                    found = is_eligible.then(|| take(&mut connection)).flatten();
                }
                if let Some(found) = found {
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

    /// Whether any put or get with completion is still live.
    pub(super) fn expects_local_event(&self) -> bool {
        self.worker.peers_with_live().any(|rank| {
            let session = &self.worker.lock(rank).session;
            session.unfinished > 0 || !session.local_events.is_empty()
        })
    }
}

impl Connection {
    #[inline(always)]
    fn take_local(&mut self) -> Option<Completion> {
        let session = &mut self.session;
        let completion = session.local_events.pop()?.explained(|| session.last_end);
        if completion.fault().is_some() {
            session.failures.error_event_probed();
        }
        Some(completion)
    }

    #[inline(always)]
    fn take_remote(&mut self) -> Option<Completion> {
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
