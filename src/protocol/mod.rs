//! What the calls mean: requests, rendezvous, completion ids, atomics, messages and collectives,
//! written once for every transport.
//!
//! The [`Engine`] owns no thread, socket or clock, and none of its calls blocks. Each peer has a
//! lock of its own, and a summary that can be read without it, so a probe visits only the peers
//! that are active and locks only those with something to do.

#![forbid(unsafe_code)]

mod atomics;
mod books;
mod collective;
mod completion;
mod credits;
mod direct;
mod flush;
#[cfg(any(test, fuzzing))]
pub(crate) mod fuzz;
mod id;
mod inbox;
mod leaving;
mod limits;
mod message;
mod messages;
mod offers;
mod peer;
mod pipeline;
mod queue;
mod rendezvous;
mod requests;
mod room;
mod roster;
mod session;
mod standing;
#[cfg(test)]
mod tests;
mod upkeep;

use std::ffi::CStr;
use std::sync::OnceLock;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;

pub use self::atomics::{Atomic, Change};
use self::collective::Collectives;
pub use self::collective::{Communicator, Intent, MOST_COMMUNICATORS, Pattern, Share, Ticket};
pub use self::completion::{Event, Ids, Queues};
pub use self::flush::Flush;
pub use self::id::{Completion, Id};
pub use self::leaving::Leftover;
pub use self::limits::Limits;
pub use self::messages::Envelope;
pub use self::offers::{Label, Ledger, Wanted};
pub use self::peer::Outlook;
use self::peer::Peer;
pub use self::requests::{Class, RequestId, Status};
use self::roster::Roster;
pub use self::standing::Standing;
use crate::Rank;
use crate::error::{Error, Fault};
use crate::memory::Registry;
use crate::rank_set::LocalRanks;
use crate::sys::sync::Isolated;
use crate::transport::AnyLink;
use crate::transport::loopback::Loopback;

/// What the engine needs from the world. None of these may wait.
pub trait Host {
    /// Asks for a link to `peer`. [`Engine::attach`] or [`Engine::detach`] answers.
    fn connect(&self, peer: Rank);

    /// The link to `peer` has failed, and the peer should hear of it.
    fn hang_up(&self, peer: Rank);

    /// Names the peers whose links have news that no watched tripwire shows.
    fn poll(&self, news: &mut dyn FnMut(Rank));

    /// Whether the progress thread counts on every link being unwatched.
    fn is_dozing(&self) -> bool;

    /// Ends the doze: a link is being watched after all.
    fn rouse(&self);

    /// Something has happened that a waiter may want. If `unfinished`, it has left work that
    /// somebody must poll for.
    fn changed(&self, unfinished: bool);

    /// An operation or a collective is waiting for a peer. The host should look at
    /// [`Engine::outstanding`] and call [`Engine::remind_peers`] now and then, until none is.
    fn expect_progress(&self) {}
}

/// One rank's state towards all its peers.
pub struct Engine<H> {
    rank: Rank,
    limits: Limits,
    /// How many unprobed events each rank will hold from one peer.
    event_limits: Box<[u32]>,
    registry: &'static Registry,
    host: H,
    /// A peer costs memory only from its first use.
    peers: Box<[OnceLock<Box<Peer>>]>,
    /// The peers that a probe visits: all with work or events, and those that lately had some.
    active: Roster,
    /// Includes every peer with live requests.
    engaged: LocalRanks,
    /// Includes every peer that a flush of all must visit.
    unconfirmed: LocalRanks,
    /// For each [`Turn`].
    turns: [Isolated<LastFound>; 4],
    /// This many of the ranks after ours are known to be gone.
    departed: AtomicU32,
    /// The first rank whose message a probe of any would show.
    next_sender: AtomicU32,
    collectives: Collectives,
}

/// Where an event was last found. The next search starts after it, so that no peer starves another.
#[derive(Default)]
struct LastFound {
    position: AtomicU32,
    rank: AtomicU32,
}

/// The kinds of event that take turns among the peers.
#[derive(Clone, Copy)]
enum Turn {
    Local,
    Remote,
    Request,
    Notice,
}

impl<H: Host> Engine<H> {
    /// The engine of `rank`, in a job whose ranks have these values of [`Limits::requests`].
    pub fn new(
        rank: Rank,
        limits: Limits,
        event_limits: Box<[u32]>,
        registry: &'static Registry,
        host: H,
    ) -> Self {
        let size = event_limits.len() as u32;
        let engine = Self {
            rank,
            limits,
            event_limits,
            registry,
            host,
            peers: (0..size).map(|_| OnceLock::new()).collect(),
            active: Roster::new(size),
            engaged: LocalRanks::new(size),
            unconfirmed: LocalRanks::new(size),
            turns: Default::default(),
            departed: AtomicU32::new(0),
            next_sender: AtomicU32::new(0),
            collectives: Collectives::new(rank, size),
        };
        engine.attach(rank, AnyLink::Other(Box::new(Loopback::new(registry))));
        engine
    }

    /// This rank.
    pub fn rank(&self) -> Rank {
        self.rank
    }

    /// The number of ranks.
    pub fn size(&self) -> usize {
        self.peers.len()
    }

    /// The host that it was given.
    #[inline]
    pub fn host(&self) -> &H {
        &self.host
    }

    /// The limits that it was given.
    #[inline]
    pub fn limits(&self) -> &Limits {
        &self.limits
    }

    /// `rank`, if the job has one of that number.
    #[inline]
    pub fn rank_of(&self, rank: i32) -> Result<Rank, Error> {
        let size = self.peers.len() as u32;
        Rank::try_from(rank)
            .ok()
            .filter(|&rank| rank < size)
            .ok_or(Error::NoSuchRank { rank, size })
    }

    /// Starts using `link` for `peer`.
    pub fn attach(&self, peer: Rank, link: AnyLink) {
        let mut state = self.lock(peer);
        if state.wants_link() {
            link.tripwire().into_iter().for_each(|wire| self.peer(peer).set_tripwire(wire));
            state.attach(link);
        } else if state.is_lost {
            self.host.hang_up(peer);
        }
    }

    /// Notes why the link to `peer` is by the transport that it is.
    pub fn note_reason(&self, peer: Rank, reason: &'static CStr) {
        self.peer(peer).lock().reason = reason;
    }

    /// What was noted, once there is a link.
    pub fn reason(&self, peer: Rank) -> &'static CStr {
        self.peer(peer).lock().reason
    }

    /// Takes in what `peer` had sent, and fails whatever still needs it.
    pub fn detach(&self, peer: Rank, fault: Fault) {
        self.lock(peer).detach(fault);
    }

    /// The name of the transport to `peer`, once there is a link. It asks for one if need be.
    pub fn transport_to(&self, peer: Rank) -> Result<Option<&'static CStr>, Error> {
        self.lock(peer).transport(&self.host)
    }

    /// Lets the next use of `peer` connect afresh, if its connection failed for a reason that may
    /// pass. A post does this itself, and a wait must do it once, when it begins.
    pub fn reopen(&self, peer: Rank) {
        // A peer that is gone for good may still have left something to take.
        let _ = self.lock(peer).reopen();
    }

    /// Fails if `peer` is gone, or if its connection has failed and no other has been made since.
    /// It asks for a connection if there is none.
    pub fn check_status(&self, peer: Rank) -> Result<(), Error> {
        let state = &mut *self.lock(peer);
        state.reopen()?;
        let failure = state.books.end.filter(|_| state.link().is_none());
        state.transport(&self.host)?;
        failure.map_or(Ok(()), |fault| Err(state.error(fault)))
    }

    /// Fails if there are other ranks, and all are out of reach. It connects to one that is not
    /// known to be, so that the answer will change when that one goes. With `reopen`, earlier
    /// failures that may pass do not count.
    pub fn check_not_alone(&self, reopen: bool) -> Result<(), Error> {
        let size = self.peers.len() as u32;
        let mut passing = None;
        for offset in self.departed.load(Relaxed)..size - 1 {
            let peer = (self.rank + 1 + offset) % size;
            if reopen {
                self.reopen(peer);
            }
            match self.transport_to(peer) {
                Err(error @ Error::Peer { fault, .. }) if !fault.is_final() => {
                    passing = Some(error)
                }
                Err(Error::Peer { .. }) if passing.is_none() => {
                    self.departed.fetch_max(offset + 1, Relaxed);
                }
                Err(Error::Peer { .. }) => {}
                _ => return Ok(()),
            }
        }
        if size > 1 { Err(passing.unwrap_or(Error::Alone)) } else { Ok(()) }
    }

    /// Whether there is room for another request to `peer`.
    pub fn outlook(&self, peer: Rank) -> Outlook {
        self.peer(peer).lock().outlook()
    }

    /// The number of live requests to `peer`, or to all.
    #[inline]
    pub fn remaining(&self, peer: Option<Rank>) -> u64 {
        let live = |rank| self.known_peer(rank).map_or(0, |peer| peer.live().into());
        peer.map_or_else(|| self.engaged.iter().map(live).sum(), live)
    }

    #[inline(always)]
    fn known_peer(&self, rank: Rank) -> Option<&Peer> {
        self.peers.get(rank as usize)?.get().map(Box::as_ref)
    }

    #[inline]
    fn peer(&self, rank: Rank) -> &Peer {
        self.peers[rank as usize].get_or_init(|| {
            Peer::new(rank, &self.limits, self.event_limits[rank as usize], self.registry)
        })
    }
}
