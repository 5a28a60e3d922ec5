//! The connections to all peers, and polling those that are active.
//!
//! Each peer has a lock of its own, and a status that can be read without it. So a poll visits only
//! the peers that are active, and locks only those with something to do.

use std::io;
use std::sync::{Arc, OnceLock};
use std::thread;
use std::time::{Duration, Instant};

use super::active_set::ActiveSet;
use super::connection::Activity;
use super::{Connection, Crowding, Locked, Peer, Session, Status, Wakeup};
use crate::PeerId;
use crate::error::Fault;
use crate::peer_set::PeerSet;
use crate::sys::lock::{Mutex, note_missed_lock, wait_until};
use crate::sys::membarrier;
use crate::sys::poller::Poller;
use crate::sys::thread::Thread;
use crate::transport::{Attention, Transport, Transports};
use crate::wireup::{Tokens, Wireup};

/// A channel that has been idle for this many rounds of [`Worker::tend`] is no longer watched.
const IDLE_ROUNDS: u32 = 8;

/// Watching a channel while the progress thread sleeps costs a system call, which this many changes repay.
const WORTH_WAKING: u64 = 8;

/// An idle peer keeps room for so many of each thing.
const KEPT: usize = 256;

/// The poller reports the progress thread's doorbell and the socket for `photon-info` by these
/// tokens, and wire-up's sockets by those above.
pub(super) const DOORBELL: u64 = Transports::TOKENS;
pub(super) const INSPECTOR: u64 = DOORBELL + 1;

/// The transports, the connections and the progress thread of one client.
pub struct Worker<S: Session> {
    /// A peer costs memory only from its first use.
    peers: Box<[OnceLock<Box<Peer<S>>>]>,
    new_session: Box<dyn Fn(PeerId) -> S + Send + Sync>,
    /// The peers that a poll visits: all with work or events, and those that lately had some.
    active: ActiveSet,
    /// Includes every peer with live operations.
    with_live: PeerSet,
    /// Includes every peer that a flush of all must visit.
    unconfirmed: PeerSet,
    /// Includes every peer that may be using a channel which we have yet to be given.
    pub(super) connecting: PeerSet,
    pub(super) transports: Transports,
    wakeup: Arc<Wakeup>,
    pub(super) poller: Arc<Poller>,
    /// It is locked before any peer.
    pub(super) wireup: Mutex<Wireup>,
    pub(super) thread: Mutex<Option<Thread>>,
    /// Whether its threads must share their processors.
    pub crowding: Crowding,
}

impl<S: Session> Worker<S> {
    /// A worker for up to `capacity` peers, each of which gets a `new_session` at its first use.
    pub fn new(
        capacity: u32,
        wakeup: Arc<Wakeup>,
        new_session: impl Fn(PeerId) -> S + Send + Sync + 'static,
    ) -> io::Result<Self> {
        membarrier::prepare();
        let poller = Arc::new(Poller::new()?);
        poller.add(&wakeup.doorbell, DOORBELL)?;
        Ok(Self {
            peers: (0..capacity).map(|_| OnceLock::new()).collect(),
            new_session: Box::new(new_session),
            active: ActiveSet::new(capacity),
            with_live: PeerSet::new(capacity),
            unconfirmed: PeerSet::new(capacity),
            connecting: PeerSet::new(capacity),
            transports: Transports::new(),
            wakeup,
            wireup: Mutex::new(Wireup::new(Tokens::new(poller.clone(), INSPECTOR + 1))),
            poller,
            thread: Mutex::default(),
            crowding: Crowding::default(),
        })
    }

    /// Starts polling `transport`.
    pub fn add_transport(&self, transport: &Arc<dyn Transport>) -> io::Result<()> {
        self.transports.add(transport, &self.poller)
    }

    /// Opens the descriptors that all sockets share now, rather than for the first of them.
    pub fn open_poll_set(&self) -> io::Result<()> {
        self.transports.open_poll_set(self.capacity(), &self.poller)
    }

    /// How many peers it may have.
    #[inline(always)]
    pub fn capacity(&self) -> u32 {
        self.peers.len() as u32
    }

    /// See [`Wakeup`].
    #[inline(always)]
    pub fn wakeup(&self) -> &Wakeup {
        &self.wakeup
    }

    // Peers

    /// The peer with this `id`, if it has been used.
    #[inline(always)]
    pub fn known_peer(&self, id: PeerId) -> Option<&Peer<S>> {
        self.peers.get(id as usize)?.get().map(Box::as_ref)
    }

    /// The peer with this `id`, which must be below the capacity.
    #[inline(always)]
    pub fn peer(&self, id: PeerId) -> &Peer<S> {
        self.known_peer(id).unwrap_or_else(|| self.add_peer(id))
    }

    #[cold]
    #[inline(never)]
    fn add_peer(&self, id: PeerId) -> &Peer<S> {
        self.peers[id as usize]
            .get_or_init(|| Peer::new(id, (self.new_session)(id), self.wakeup.clone()))
    }

    /// Locks the peer with this `id`.
    #[inline(always)]
    pub fn lock(&self, id: PeerId) -> Locked<'_, S> {
        self.lock_peer(self.peer(id))
    }

    /// Locks `peer`.
    #[inline(always)]
    pub fn lock_peer<'a>(&'a self, peer: &'a Peer<S>) -> Locked<'a, S> {
        Locked::new(self, peer, peer.connection.lock())
    }

    /// Locks `peer` unless another thread has it, for a caller that will keep trying.
    #[inline(always)]
    pub fn try_lock_peer<'a>(&'a self, peer: &'a Peer<S>) -> Option<Locked<'a, S>> {
        let Some(guard) = peer.connection.try_lock() else {
            note_missed_lock();
            return None;
        };
        Some(Locked::new(self, peer, guard))
    }

    /// See [`ActiveSet`].
    #[inline(always)]
    pub fn active(&self) -> &ActiveSet {
        &self.active
    }

    fn active_peers(&self) -> impl Iterator<Item = &Peer<S>> {
        self.active.iter().map(|id| self.peer(id))
    }

    /// Includes every peer with live operations.
    #[inline]
    pub fn peers_with_live(&self) -> impl Iterator<Item = PeerId> {
        self.with_live.iter()
    }

    /// Includes every peer that has any status.
    #[inline]
    pub fn unconfirmed_peers(&self) -> impl Iterator<Item = PeerId> {
        self.unconfirmed.iter()
    }

    /// The active peers that have some of this `status`.
    pub fn peers_with(&self, status: Status) -> impl Iterator<Item = PeerId> {
        self.active.iter().filter(move |&id| self.peer(id).status().intersects(status))
    }

    /// Something has happened at a peer whose channel is not watched, so polls must visit it.
    #[cold]
    #[inline(never)]
    pub(super) fn activate(&self, connection: &mut Connection<S>) {
        let Connection { peer, activity, link, .. } = connection;
        if !std::mem::replace(&mut activity.has_live, true) {
            self.with_live.insert(*peer);
        }
        if !std::mem::replace(&mut activity.is_unconfirmed, true) {
            self.unconfirmed.insert(*peer);
        }
        // The insertion's fence pairs with the one with which the progress thread goes to sleep:
        // either `unwatch_all` finds this peer, or its channel is not watched below.
        if !std::mem::replace(&mut activity.is_active, true) {
            self.active.insert(*peer);
        }
        activity.unwatched_changes += u64::from(!link.take_only_mapped());
        // A busy link has to wake the progress thread anyway, so watching it then costs nothing more.
        let is_worth_waking = activity.unwatched_changes >= WORTH_WAKING
            || (link.has_work_in_adapter() && link.status().contains(Status::BUSY));
        if !self.wakeup.is_asleep() {
            set_watched(connection, true);
        } else if is_worth_waking && link.is_connected() {
            set_watched(connection, true);
            // The progress thread may have to wait for a processor, and peers need not.
            if self.wakeup.is_polled() {
                self.transports.set_attention(Attention::Application);
            }
            self.wakeup.need_polling();
        }
    }

    /// Must follow any work or event that a [brief use](Self::try_briefly) adds to a peer whose
    /// channel is not watched.
    #[cold]
    #[inline(never)]
    pub fn activate_briefly(&self, connection: &mut Connection<S>) {
        self.activate(connection);
        // The progress thread locks each active peer before it sleeps, and so sees the new status.
        if connection.link.status().contains(Status::BUSY) {
            self.wakeup.need_polling();
        }
    }

    // Polling

    /// Notes that the application is polling, so that the progress thread keeps out of its way.
    #[inline(always)]
    pub fn note_polling(&self) {
        if !self.wakeup.is_polled() {
            self.begin_polling();
        }
    }

    /// The progress thread may be asleep or waiting for a processor, so peers are told from here.
    #[cold]
    fn begin_polling(&self) {
        self.wakeup.set_polled(true);
        self.transports.note_polling();
    }

    /// A call that polls has found nothing. Another thread may need this processor to change that.
    #[inline(always)]
    pub fn note_empty_poll(&self) {
        self.crowding.note_empty_poll(self.transports.are_cheap_to_poll());
    }

    /// See [`Transports::await_word`].
    pub fn await_word(&self, address: u64) {
        self.transports.await_word(address);
    }

    /// Makes the peers active whose channels have become ready, and says whether there were any. It
    /// takes no peer's lock.
    #[inline(always)]
    pub fn gather_ready(&self) -> bool {
        let mut any = false;
        let has_signalled = self.transports.poll(&mut |id| {
            self.note_ready(id);
            any = true;
        });
        any | has_signalled
    }

    /// Whether [`gather_ready`](Self::gather_ready) is known to find nothing.
    #[inline(always)]
    pub fn has_nothing_to_gather(&self) -> bool {
        self.transports.are_idle()
    }

    /// Has the next poll visit a peer.
    pub(super) fn note_ready(&self, id: PeerId) {
        if let Some(peer) = self.known_peer(id) {
            peer.signal.raise();
            self.active.insert(id);
            self.wakeup.need_polling();
        }
    }

    /// Polls each link that is due, and says whether anything moved. If it `is_thorough`, it waits for
    /// other threads rather than trust them to poll.
    pub fn poll_links(&self, is_thorough: bool) -> bool {
        self.gather_ready();
        let lock =
            |peer| if is_thorough { Some(self.lock_peer(peer)) } else { self.try_lock_peer(peer) };
        let due = self.active_peers().filter(|peer| peer.is_due());
        due.fold(false, |has_moved, peer| lock(peer).is_some_and(|mut it| it.poll()) | has_moved)
    }

    /// Applies the puts that have arrived. A sender may have told us by other means that its put is
    /// complete, and so that its target may be unregistered.
    ///
    /// An allocator's hook may call this while a thread with a peer's lock waits for that allocator.
    /// So it never allocates, and gives up on a lock after a while. A put that it misses is refused.
    pub fn apply_arrivals(&self) {
        const PATIENCE: Duration = Duration::from_millis(100);
        let mut since = None;
        let mut keep_trying = || {
            thread::yield_now();
            since.get_or_insert_with(Instant::now).elapsed() < PATIENCE
        };
        // One end of a new channel can use it a moment before the other has it.
        let is_early = || self.connecting.iter().any(|id| self.peer(id).signal.is_ready());
        while (!self.transports.try_catch_up() || is_early()) && keep_trying() {}
        // A peer that is being unwatched can slip between the looks of one pass.
        for _ in 0..2 {
            self.gather_ready();
            for peer in self.active_peers().filter(|peer| peer.is_due()) {
                let mut connection = peer.connection.try_lock();
                while connection.is_none() && keep_trying() {
                    connection = peer.connection.try_lock();
                }
                if let Some(Connection { link, session, .. }) = connection.as_deref_mut() {
                    link.apply_arrivals(session);
                }
            }
        }
    }

    // Housekeeping, for the progress thread

    /// One round: polls the links that nobody else has, and lets idle peers drop out of sight. Rounds
    /// must be at least [`GRACE`](crate::sys::sync::GRACE) apart, and that far from
    /// [`unwatch_all`](Self::unwatch_all). Says whether anything moved.
    ///
    /// Unless it `visits_all`, it spares the peers whose locks it would have to take from an owner.
    pub(super) fn tend(&self, visits_all: bool) -> bool {
        self.gather_ready();
        let mut has_moved = false;
        for peer in self.active_peers() {
            let is_neglected = !peer.signal.take_polled() && peer.is_due();
            if peer.connection.has_owner() && !(is_neglected || visits_all) {
                continue;
            }
            let Some(guard) = peer.connection.try_lock() else { continue };
            let connection = &mut *Locked::new(self, peer, guard);
            if is_neglected && connection.poll() {
                has_moved = true;
            } else {
                self.age(peer, connection);
            }
            peer.signal.take_polled();
        }
        has_moved
    }

    fn age(&self, peer: &Peer<S>, connection: &mut Connection<S>) {
        let (id, activity) = (connection.peer, &mut connection.activity);
        activity.idle_rounds = activity.idle_rounds.saturating_add(1);
        let (status, live) = connection.session.summary();
        let status = status | connection.link.status();
        if activity.is_watched {
            if activity.idle_rounds > IDLE_ROUNDS {
                set_watched(connection, false);
            }
        } else if Status::UNCONFIRMED.contains(status)
            && self
                .active
                .remove_if(id, || !(peer.signal.is_ready() && connection.link.is_connected()))
        {
            let has_live = !self.with_live.remove_if(id, || live == 0);
            let is_unconfirmed = !self.unconfirmed.remove_if(id, || status.is_empty());
            connection.activity = Activity { has_live, is_unconfirmed, ..Activity::default() };
            connection.link.trim(KEPT);
            connection.session.trim(KEPT);
        }
    }

    /// Whether some thread is carrying a transfer on at this moment.
    pub(super) fn is_being_driven(&self) -> bool {
        self.active_peers()
            .any(|peer| peer.status().contains(Status::BUSY) && peer.connection.is_locked())
    }

    /// Stops watching every channel. The progress thread must have said that it is asleep.
    pub(super) fn unwatch_all(&self) {
        self.active.iter().for_each(|id| set_watched(&mut self.lock(id), false));
    }

    // The end

    /// Ends every connection, and fails every later attempt at one.
    pub(super) fn fail_everything(&self, fault: Fault) {
        (0..self.capacity()).for_each(|id| self.lock(id).detach(fault));
    }

    /// Gives the progress thread a moment to finish every operation, and says whether it did. It takes
    /// no lock, so it serves a signal handler that exits from inside a call.
    pub fn settle(&self) -> bool {
        let deadline = Instant::now() + Duration::from_secs(1);
        let is_settled = || self.peers_with(Status::BUSY | Status::UNFINISHED).next().is_none();
        self.wakeup.hand_over();
        wait_until(|| is_settled() || Instant::now() > deadline);
        is_settled()
    }

    /// Has the libraries under the transports stop, for a process that is exiting.
    pub fn halt_transports(&self) {
        self.transports.halt();
    }

    /// Ends the progress thread, and closes every socket that wire-up has.
    pub fn stop(&self) {
        self.wakeup.stop();
        let thread = self.thread.lock().take();
        thread.into_iter().for_each(Thread::join);
        self.wireup.lock().shut_down();
    }
}

fn set_watched<S: Session>(connection: &mut Connection<S>, is_watched: bool) {
    if connection.link.is_connected() {
        connection.link.channel().set_watched(is_watched);
        let activity = &mut connection.activity;
        (activity.is_watched, activity.idle_rounds, activity.unwatched_changes) =
            (is_watched, 0, 0);
    }
}
