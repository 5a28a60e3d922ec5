//! What the engine does for a rank that is leaving the job.

use std::fmt::{self, Display};

use super::message::Message;
use super::peer::{Peer, PeerState};
use super::queue::Then;
use super::room::Charge;
use super::{Engine, Host};
use crate::Rank;
use crate::error::Fault;

/// What was accepted for one peer and has not reached it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Leftover {
    /// The operations that have not completed, and the bytes of those that have not begun.
    operations: usize,
    bytes: usize,
    /// At most so many puts, ids and messages have completed here without arriving.
    unconfirmed: u64,
}

impl Display for Leftover {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { operations, bytes, unconfirmed } = self;
        write!(out, "{operations} operations are left for it, with {bytes} bytes not sent yet")?;
        if *unconfirmed > 0 {
            write!(out, ", and up to {unconfirmed} that had completed here may not have arrived")?;
        }
        Ok(())
    }
}

impl Leftover {
    pub(super) fn is_anything(&self) -> bool {
        self.operations > 0 || self.unconfirmed > 0
    }
}

impl PeerState {
    pub(super) fn leftover(&self) -> Leftover {
        let books = &self.books;
        let held = books.allowance.held().filter(|event| !event.is_withdrawn());
        // A put whose id is held back is counted by that id.
        let others = books.pipeline.thens().filter(|then| !matches!(then, Then::Unblock(_)));
        let queued = books.pipeline.backlog().chain(books.allowance.held());
        let unconfirmed = books.unconfirmed().min(books.allowance.unreturned());
        let is_counted = |then: &&Then| matches!(then, Then::Report { spent: true, .. });
        Leftover {
            operations: held.count() + others.count(),
            bytes: queued.map(|operation| operation.bytes_left()).sum(),
            unconfirmed: unconfirmed
                .saturating_sub(books.pipeline.thens().filter(is_counted).count() as u64),
        }
    }
}

impl<H: Host> Engine<H> {
    /// Stops writing the results of collectives and atomics, since the program may have freed their
    /// buffers. It also stops waiting for credit, which only a peer's program can return.
    pub fn begin_leaving(&self) {
        self.forget_collective_outputs();
        for rank in self.active.iter() {
            let mut state = self.lock(rank);
            state.is_leaving = true;
            state.books.pipeline.forget_outputs();
            state.books.allowance.waive_credits();
            state.follow_up();
        }
    }

    /// Drops the messages that the program will never receive. Their senders may be leaving too,
    /// and waiting for the room.
    pub fn discard_messages(&self) {
        for rank in self.active.iter() {
            let mut state = self.lock(rank);
            while let Some(len) = state.books.inbox.messages.pop_front().map(|it| it.len()) {
                state.note_taken(Charge::message(len));
            }
        }
    }

    /// What was accepted for `peer` and has not reached it.
    pub fn leftover(&self, peer: Rank) -> Leftover {
        self.peer(peer).lock().leftover()
    }

    /// The living peers whose connections have failed with something left over, if the program has
    /// not been told of that.
    pub fn unreported_losses(&self) -> impl Iterator<Item = (Rank, Fault, Leftover)> {
        self.unconfirmed.iter().filter_map(|rank| {
            let state = self.peer(rank).lock();
            let (fault, leftover) = state.books.delivery.unreported().and(state.abandoned)?;
            Some((rank, fault, leftover))
        })
    }

    /// The peers that have a link, in order.
    pub fn connected_peers(&self) -> Vec<Rank> {
        let has_link = |peer: &Peer| peer.lock().link().is_some();
        (0..self.peers.len() as Rank)
            .filter(|&rank| self.known_peer(rank).is_some_and(has_link))
            .collect()
    }

    /// See [`Link::flush`](crate::transport::Link::flush). A peer that is gone needs nothing.
    pub fn drain_link(&self, peer: Rank) -> bool {
        let mut state = self.lock(peer);
        state.is_leaving = true;
        state.follow_up();
        !state.books.pipeline.has_backlog() && state.link().is_none_or(|link| link.flush())
    }

    /// Tells each of these `connected` peers that our end will be an orderly one. Nothing waits for
    /// that to go.
    pub fn say_farewell(&self, connected: &[Rank]) {
        self.report_joined(connected);
        for &peer in connected {
            let mut state = self.lock(peer);
            let books = &state.books;
            let unpaid = books.debt.unpaid(books.remote_events.len() + books.inbox.messages.len());
            let _ = state.send(Message::Farewell { unpaid }, Then::Nothing, &self.host);
            if let Some(link) = state.link() {
                link.part();
            }
        }
    }
}
