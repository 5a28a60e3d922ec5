//! A rank of a job: requests, rendezvous, completion ids, messages and collectives.
//!
//! A [`Job`] is a client of [`rma`](crate::rma). It says what the ranks' messages mean, and keeps
//! what has arrived until the program asks for it. Every call that blocks does so through `waiting`.

#![forbid(unsafe_code)]

mod atomics;
mod awaited;
mod collective;
mod completion;
mod direct;
mod directory;
mod fallback;
mod flow;
mod flush;
mod id;
mod inspection;
mod leaving;
mod limits;
mod message;
mod messages;
mod offers;
mod peers;
mod pieces;
mod polling;
mod probe;
mod rendezvous;
mod report;
mod requests;
mod serial_table;
mod session;
mod startup;
#[cfg(test)]
mod tests;
mod waiting;
mod word;

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU32};
use std::time::Duration;

pub use self::atomics::Atomic;
pub use self::awaited::Awaited;
use self::collective::{Collectives, Stimulus};
pub use self::collective::{Communicator, Intent, MOST_COMMUNICATORS, Pattern, Share};
pub use self::completion::Ids;
use self::directory::Directory;
pub use self::id::{Completion, Id};
use self::inspection::BlockedCalls;
pub use self::limits::Limits;
pub use self::offers::{Ledger, Wanted};
use self::polling::Polling;
use self::probe::Turns;
pub use self::probe::{Event, Queues};
pub use self::requests::{Class, RequestId, RequestStatus};
use self::session::Session;
pub use self::startup::{Config, check_size};
pub use self::word::{Comparison, Condition};
use crate::error::Error;
use crate::log::{self, Level};
use crate::memory::{Pool, Registry};
use crate::rma::{self, Client, Page, Worker};
use crate::transport::in_memory::Loopback;
use crate::transport::{AnyChannel, Device};
use crate::wireup::{Authenticated, ListenerId, Notice, Plan, Wireup};
use crate::{PeerId, Rank};

type Connection = rma::Connection<Session>;

/// Everything that one rank has between `photon_init` and `photon_finalize`.
pub struct Job {
    worker: Worker<Session>,
    /// Declared after the worker, whose channels may be using its memory.
    pub pool: Pool,
    /// What this rank sends to other hosts through.
    pub device: Device,
    rank: Rank,
    limits: Limits,
    registry: &'static Registry,
    directory: Directory,
    shared: Arc<Shared>,
    turns: Turns,
    /// This many of the ranks after ours are known to be gone.
    departed: AtomicU32,
    /// The first rank whose message a probe of any would show.
    next_sender: AtomicU32,
    collectives: Collectives,
    /// `photon_finalize` is waiting for the calls on other threads to return.
    is_interrupted: AtomicBool,
    polling: parking_lot::Mutex<Polling>,
    /// A poll that finds nothing has more to do: the log explains long waits, or the program has a
    /// [descriptor](Self::completion_fd).
    follows_empty_polls: AtomicBool,
    /// How many threads [wait for a word](Self::wait_for_word).
    word_waiters: AtomicU32,
    blocked_calls: BlockedCalls,
}

/// What the job shares with each peer's session.
struct Shared {
    is_leaving: AtomicBool,
    stimulus: Stimulus,
}

impl Job {
    /// A rank that can reach only itself so far. Each rank holds as many unprobed events from one
    /// peer as its entry in `event_limits` says.
    fn new(
        limits: Limits,
        event_limits: Box<[u32]>,
        directory: Directory,
        registry: &'static Registry,
    ) -> std::io::Result<Self> {
        let (rank, size) = (directory.rank, event_limits.len() as u32);
        let wakeup = Arc::new(rma::Wakeup::new()?);
        let stimulus = Stimulus::new(size, wakeup.clone());
        let shared = Arc::new(Shared { is_leaving: AtomicBool::new(false), stimulus });
        let for_sessions = shared.clone();
        let worker = Worker::new(size, wakeup, move |peer| {
            Session::new(peer, &limits, event_limits[peer as usize], registry, for_sessions.clone())
        })?;
        directory.transports.iter().try_for_each(|transport| worker.add_transport(transport))?;
        worker.lock(rank).attach(AnyChannel::new(Loopback::new(registry)));
        Ok(Self {
            worker,
            pool: Pool::new(registry, directory.transports.pool_file()),
            device: directory.transports.device(),
            rank,
            limits,
            registry,
            directory,
            shared,
            turns: Turns::default(),
            departed: AtomicU32::new(0),
            next_sender: AtomicU32::new(0),
            collectives: Collectives::new(rank, size),
            is_interrupted: AtomicBool::new(false),
            polling: Default::default(),
            follows_empty_polls: AtomicBool::new(log::enabled(Level::Info)),
            word_waiters: AtomicU32::new(0),
            blocked_calls: BlockedCalls::default(),
        })
    }

    /// This rank.
    pub fn rank(&self) -> Rank {
        self.rank
    }

    /// The number of ranks.
    #[inline(always)]
    pub fn size(&self) -> u32 {
        self.worker.capacity()
    }

    /// The limits that it was given.
    #[inline(always)]
    pub fn limits(&self) -> &Limits {
        &self.limits
    }

    /// `rank`, if the job has one of that number.
    #[inline(always)]
    pub fn rank_of(&self, rank: i32) -> Result<Rank, Error> {
        let size = self.size();
        Some(rank.cast_unsigned()).filter(|&it| it < size).ok_or(Error::NoSuchRank { rank, size })
    }

    /// The program is looking for something: does what work there is, without waiting.
    #[inline]
    pub fn poll(&self) {
        self.worker.note_polling();
        self.progress();
    }

    /// See [`Worker::apply_arrivals`].
    pub fn apply_arrivals(&self) {
        self.worker.apply_arrivals();
    }

    fn timeout(&self) -> Duration {
        self.directory.timeout
    }
}

impl Client for Job {
    type Session = Session;

    #[inline(always)]
    fn worker(&self) -> &Worker<Session> {
        &self.worker
    }

    fn dial(&self, peer: PeerId, wireup: &mut Wireup) {
        self.directory.dial(peer, wireup);
    }

    fn admit(&self, _: ListenerId, caller: &Authenticated) -> Option<(PeerId, Plan)> {
        self.directory.admit(caller)
    }

    fn connected(&self, connection: &mut Connection, is_local: bool) {
        let transport = connection.link.transport().unwrap_or_default();
        connection.session.reason = self.directory.reason_for(connection.peer, transport, is_local);
    }

    fn notice(&self, notice: Notice) {
        directory::log_notice(notice);
    }

    #[inline(always)]
    fn advance(&self, is_thorough: bool) -> bool {
        self.advance_collectives(is_thorough)
    }

    fn review(&self) -> bool {
        self.review_operations() | self.ask_late_members()
    }

    fn describe(&self, page: &mut Page) {
        self.describe_rank(page);
    }

    fn describe_peer(&self, connection: &Connection, page: &mut Page) -> bool {
        let is_used = connection.peer != self.rank || connection.session.counts.posted > 0;
        is_used.then(|| inspection::describe_peer(connection, page)).is_some()
    }

    fn review_period(&self) -> Duration {
        (self.timeout() / 8).min(Duration::from_secs(1))
    }
}
