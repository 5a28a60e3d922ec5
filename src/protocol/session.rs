//! Using a peer's state under its lock, and searching the peers for an event.

use std::ops::{Deref, DerefMut};
use std::sync::atomic::Ordering::Relaxed;

use super::peer::{Peer, PeerState, Summary};
use super::{Engine, Host, Turn};
use crate::Rank;
use crate::sys::lock::Guard;

/// A peer's state, locked. When it ends, the rest of the process learns what changed.
pub struct Session<'a, H: Host> {
    engine: &'a Engine<H>,
    peer: &'a Peer,
    state: Guard<'a, PeerState>,
    /// Declared after the guard, so that nobody is woken only to find the lock held.
    notice: Notice<'a, H>,
}

struct Notice<'a, H: Host> {
    host: &'a H,
    /// If something changed, whether that left unfinished work.
    unfinished: Option<bool>,
}

impl<H: Host> Session<'_, H> {
    /// Polls the link, and says whether anything moved.
    pub fn service(&mut self) -> bool {
        self.peer.service(&mut self.state, &self.engine.host)
    }
}

impl<H: Host> Deref for Session<'_, H> {
    type Target = PeerState;

    fn deref(&self) -> &PeerState {
        &self.state
    }
}

impl<H: Host> DerefMut for Session<'_, H> {
    fn deref_mut(&mut self) -> &mut PeerState {
        &mut self.state
    }
}

impl<H: Host> Drop for Session<'_, H> {
    fn drop(&mut self) {
        self.notice.unfinished = self.engine.account(self.peer, &mut self.state);
    }
}

impl<H: Host> Drop for Notice<'_, H> {
    fn drop(&mut self) {
        if let Some(unfinished) = self.unfinished {
            self.host.changed(unfinished);
        }
    }
}

impl<H: Host> Engine<H> {
    pub(super) fn session<'a>(
        &'a self,
        peer: &'a Peer,
        state: Guard<'a, PeerState>,
    ) -> Session<'a, H> {
        Session { engine: self, peer, state, notice: Notice { host: &self.host, unfinished: None } }
    }

    pub(super) fn lock(&self, rank: Rank) -> Session<'_, H> {
        let peer = self.peer(rank);
        self.session(peer, peer.lock())
    }

    /// Goes round the active peers, polling those that are due, until `take` finds something at
    /// one whose summary has `wanted`. Only `only` is asked, if given; otherwise they take turns.
    /// `intercept` may find it in a link, and so save the polling.
    #[inline(always)]
    pub(super) fn search<T>(
        &self,
        only: Option<Rank>,
        turn: Turn,
        wanted: Summary,
        take: impl Fn(&Peer) -> Option<T>,
        intercept: impl Fn(&Peer) -> Option<T>,
    ) -> Option<(Rank, T)> {
        let turn = &self.turns[turn as usize];
        let mut gathered = false;
        loop {
            for (position, rank) in self.active.iter_after(turn.position.load(Relaxed)) {
                let Some(peer) = self.known_peer(rank) else { continue };
                let eligible = only.is_none_or(|only| only == rank);
                let ask = || (eligible && peer.summary().intersects(wanted)).then(|| take(peer))?;
                let mut found = ask();
                if found.is_none() && peer.is_due() {
                    found = if eligible { intercept(peer) } else { None };
                    if found.is_none() && self.try_service(peer) {
                        found = ask();
                    }
                }
                if let Some(found) = found {
                    if only.is_none() {
                        turn.position.store(position, Relaxed);
                        turn.rank.store(rank, Relaxed);
                    }
                    return Some((rank, found));
                }
            }
            if gathered || !(self.gather_news() | self.advance_collectives(false)) {
                return None;
            }
            gathered = true;
        }
    }

    /// Polls a link unless another thread has it, and says whether anything moved.
    #[inline(never)]
    pub(super) fn try_service(&self, peer: &Peer) -> bool {
        peer.poll_lock().is_some_and(|state| self.service(peer, state))
    }

    #[inline(always)]
    pub(super) fn service(&self, peer: &Peer, mut state: Guard<'_, PeerState>) -> bool {
        let moved = peer.service(&mut state, &self.host);
        let unfinished = self.account(peer, &mut state);
        drop(state);
        if let Some(unfinished) = unfinished {
            self.host.changed(unfinished);
        }
        moved
    }

    /// Brings what others see of a peer up to date. If something changed, says whether that left
    /// unfinished work.
    #[inline(always)]
    fn account(&self, peer: &Peer, state: &mut PeerState) -> Option<bool> {
        let (changed, stirred) = (state.take_changed(), state.books.inbox.stirred);
        if changed {
            self.enlist(state);
        }
        if stirred {
            state.books.inbox.stirred = false;
            self.collectives.stir(state.rank, !state.books.inbox.notices.is_empty());
        }
        let summary = peer.publish(state);
        if summary.contains(Summary::UNSENT) {
            self.host.expect_progress();
        }
        (changed | stirred).then_some(summary.contains(Summary::BUSY) | stirred)
    }
}
