//! Progress that no particular call asks for: polling, and resting idle peers.

use super::peer::{Peer, PeerState, Summary};
use super::{Engine, Host};
use crate::Rank;
use crate::error::Fault;

/// A link that has been idle for this many calls of [`Engine::tend`] is no longer watched.
const IDLE_ROUNDS: u32 = 8;

/// Watching a link while the host dozes costs a system call, which this many changes repay.
const WORTH_ROUSING: u64 = 8;

/// How lively a peer has been, and so which of the engine's sets it is in.
#[derive(Default)]
pub struct Activity {
    /// The link has been polled since the last round.
    pub polled: bool,
    /// The number of whole rounds since anything happened, or since the link was unwatched.
    idle_rounds: u32,
    unwatched_changes: u64,
    /// The latest change was made through a mapping, and so gains nothing from a watched link.
    pub in_place: bool,
    /// Implies the three below.
    watched: bool,
    active: bool,
    engaged: bool,
    unconfirmed: bool,
}

impl Activity {
    #[inline]
    pub fn is_watched(&self) -> bool {
        self.watched
    }

    #[inline]
    pub fn stir(&mut self) {
        self.idle_rounds = 0;
    }

    /// A new link starts unwatched.
    pub fn link_ended(&mut self) {
        self.watched = false;
    }
}

fn set_watched(state: &mut PeerState, watched: bool) {
    if let Some(link) = state.link() {
        link.set_watched(watched);
        state.activity.watched = watched;
        (state.activity.idle_rounds, state.activity.unwatched_changes) = (0, 0);
    }
}

impl<H: Host> Engine<H> {
    /// Something has happened at a peer, so probes must visit it.
    #[inline(always)]
    pub(super) fn enlist(&self, state: &mut PeerState) {
        state.activity.stir();
        if !state.activity.watched {
            self.enlist_anew(state);
        }
    }

    #[cold]
    fn enlist_anew(&self, state: &mut PeerState) {
        if !std::mem::replace(&mut state.activity.engaged, true) {
            self.engaged.insert(state.rank);
        }
        if !std::mem::replace(&mut state.activity.unconfirmed, true) {
            self.unconfirmed.insert(state.rank);
        }
        // The insertion's fence pairs with the one that starts a doze: either `unwatch_all` finds
        // this peer, or the link is not watched below.
        if !std::mem::replace(&mut state.activity.active, true) {
            self.active.insert(state.rank);
        }
        state.activity.unwatched_changes +=
            u64::from(!std::mem::take(&mut state.activity.in_place));
        if !self.host.is_dozing() {
            set_watched(state, true);
        } else if state.activity.unwatched_changes >= WORTH_ROUSING && state.link().is_some() {
            set_watched(state, true);
            self.host.rouse();
        }
    }

    /// Makes the peers whose links have news active, and says whether there were any. It takes no
    /// peer's lock.
    #[inline(always)]
    pub(super) fn gather_news(&self) -> bool {
        let mut any = false;
        self.host.poll(&mut |rank| {
            // A link's news may come before the engine has the link, and is then found on arrival.
            if let Some(peer) = self.known_peer(rank) {
                peer.summon();
                // A watched peer stays active for rounds to come, in which it is polled.
                if !peer.summary().contains(Summary::CLEAR) {
                    self.active.insert(rank);
                }
                self.host.changed(true);
                any = true;
            }
        });
        any
    }

    fn active_peers(&self) -> impl Iterator<Item = &Peer> {
        self.active.iter().map(|rank| self.peer(rank))
    }

    /// Polls each link that is due, unless another thread has it. Says whether anything moved.
    pub fn progress(&self) -> bool {
        self.gather_news();
        let poll = |peer: &Peer| peer.is_due() && self.try_service(peer);
        self.active_peers().fold(false, |moved, peer| poll(peer) | moved)
            | self.advance_collectives(false)
    }

    /// Like [`progress`](Self::progress), but it waits for other threads rather than trust them to
    /// poll. After a false result, only a peer or a new call can give the engine anything to do.
    pub fn progress_thoroughly(&self) -> bool {
        self.gather_news();
        let poll = |peer: &Peer| peer.is_due() && self.service(peer, peer.lock());
        self.active_peers().fold(false, |moved, peer| poll(peer) | moved)
            | self.advance_collectives(true)
    }

    /// Applies the puts that have arrived, whose senders may have been told that they are done.
    ///
    /// An allocator's hook may call this while a thread with a peer's lock waits for that
    /// allocator. So it never allocates or blocks, and gives up on a lock when told to.
    pub fn apply_arrivals(&self, mut keep_trying: impl FnMut() -> bool) {
        // News that moves from a tripwire to its transport can slip between the looks of one pass.
        (0..2).for_each(|_| self.apply_arrivals_once(&mut keep_trying));
    }

    fn apply_arrivals_once(&self, keep_trying: &mut dyn FnMut() -> bool) {
        self.gather_news();
        for peer in self.active_peers().filter(|peer| peer.has_news()) {
            let mut state = peer.try_lock();
            while state.is_none() && keep_trying() {
                state = peer.try_lock();
            }
            if let Some(link) = state.as_mut().and_then(|state| state.link()) {
                link.apply_arrivals();
            }
        }
    }

    /// One round of housekeeping: polls the links that nobody else has, and lets idle peers drop
    /// out of sight. Rounds must be at least [`GRACE`](crate::sys::sync::GRACE) apart, and that far
    /// from [`unwatch_all`](Self::unwatch_all). Says whether anything moved.
    pub fn tend(&self) -> bool {
        self.gather_news();
        let mut moved = false;
        for peer in self.active_peers() {
            let Some(state) = peer.try_lock() else { continue };
            let mut state = self.session(peer, state);
            if !state.activity.polled && peer.is_due() && state.service() {
                moved = true;
            } else {
                self.age(peer, &mut state);
            }
            state.activity.polled = false;
        }
        moved | self.advance_collectives(false)
    }

    fn age(&self, peer: &Peer, state: &mut PeerState) {
        let activity = &mut state.activity;
        activity.idle_rounds = activity.idle_rounds.saturating_add(1);
        let (watched, idle_rounds) = (activity.watched, activity.idle_rounds);
        let ended = state.failure().is_some();
        if watched {
            if idle_rounds > IDLE_ROUNDS {
                set_watched(state, false);
            }
        } else if Summary::UNCONFIRMED.contains(state.summary())
            && self.active.remove_if(state.rank, || ended || !peer.has_news())
        {
            let engaged = !self.engaged.remove_if(state.rank, || state.books.live() == 0);
            let unconfirmed =
                !self.unconfirmed.remove_if(state.rank, || state.summary().is_empty());
            state.activity = Activity { engaged, unconfirmed, ..Activity::default() };
            state.trim();
        }
    }

    /// Whether some thread is carrying a transfer on at this moment.
    pub fn is_being_driven(&self) -> bool {
        self.active_peers().any(|peer| peer.summary().contains(Summary::BUSY) && peer.is_locked())
    }

    /// Stops watching every link. The host must be dozing already.
    pub fn unwatch_all(&self) {
        self.active.iter().for_each(|rank| set_watched(&mut self.lock(rank), false));
    }

    /// A peer towards which an accepted operation has not finished.
    pub fn unsent(&self) -> Option<Rank> {
        self.active.iter().find(|&rank| self.peer(rank).summary().contains(Summary::UNSENT))
    }

    /// Every such peer, with a number that changes whenever those operations move.
    pub fn outstanding(&self) -> impl Iterator<Item = (Rank, u64)> {
        self.active.iter().filter_map(|rank| {
            let state = self.peer(rank).lock();
            state.summary().contains(Summary::UNSENT).then(|| (rank, state.advances()))
        })
    }

    /// Repeats the questions to which a peer may by now have another answer. It is for about once
    /// a second, while [`Host::expect_progress`] holds. Says whether a collective is under way.
    pub fn remind_peers(&self) -> bool {
        for rank in self.active.iter() {
            let state = &mut *self.lock(rank);
            // A peer that was short of memory does not notice by itself when that ends.
            if state.books.allowance.shortage().is_some() && state.books.pipeline.is_empty() {
                state.books.allowance.forget_requests();
                state.follow_up();
            }
        }
        self.ask_late_members()
    }

    /// Ends every connection, and fails every later attempt at one.
    pub fn fail_everything(&self, fault: Fault) {
        (0..self.peers.len() as Rank).for_each(|rank| self.detach(rank, fault));
    }
}
