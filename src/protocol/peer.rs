//! One peer: its connection and its books under a lock, and what can be seen without the lock.

use std::ffi::CStr;
use std::mem;
use std::sync::OnceLock;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicU64};

use bitflags::bitflags;

use super::Host;
use super::books::Books;
use super::id::{Completion, Id};
use super::message::{Message, Scratch};
use super::pipeline::{Submitted, Then};
use super::requests::Class;
use super::upkeep::Activity;
use crate::error::{Error, Fault};
use crate::memory::Remote;
use crate::sys::bytes::Source;
use crate::sys::lock::{Guard, Lock};
use crate::transport::{Admission, AnyLink, AnyTripwire, Link, Operation};
use crate::{Rank, log};

bitflags! {
    /// What a peer has, as of the last time that its lock was released.
    #[derive(Clone, Copy, PartialEq, Eq)]
    pub struct Summary: u32 {
        const LOCAL_EVENTS = 1;
        const REMOTE_EVENTS = 1 << 1;
        const OFFERS = 1 << 2;
        const ENDED_TRANSFERS = 1 << 3;
        const ENDED_POSTS = 1 << 4;
        /// Work that polling can advance.
        const BUSY = 1 << 5;
        /// Accepted operations that have not finished.
        const UNSENT = 1 << 6;
        /// The link is watched, and nothing is queued ahead of a new operation.
        const CLEAR = 1 << 7;
    }
}

const ONE_LIVE: u64 = 1 << 32;

const fn bit(flag: Summary) -> u64 {
    flag.bits() as u64
}

#[repr(C, align(128))]
pub struct Peer {
    /// The number of live requests, above the summary.
    published: AtomicU64,
    /// The transport has said that the link has news.
    summoned: AtomicBool,
    tripwire: OnceLock<AnyTripwire>,
    state: Lock<PeerState>,
}

impl Peer {
    #[cold]
    pub fn new(rank: Rank, own_limit: u32, peer_limit: u32) -> Box<Self> {
        let state = PeerState {
            rank,
            limit: own_limit,
            connection: Connection::Unopened,
            books: Books::new(own_limit, peer_limit),
            activity: Activity::default(),
            changed: false,
        };
        Box::new(Self {
            published: AtomicU64::new(0),
            summoned: AtomicBool::new(false),
            tripwire: OnceLock::new(),
            state: Lock::new(state),
        })
    }

    pub fn set_tripwire(&self, tripwire: AnyTripwire) {
        self.tripwire.get_or_init(|| tripwire);
    }

    #[inline]
    pub fn summary(&self) -> Summary {
        Summary::from_bits_retain(self.published.load(Acquire) as u32)
    }

    #[inline]
    pub fn live(&self) -> u32 {
        (self.published.load(Acquire) >> 32) as u32
    }

    #[inline(always)]
    pub fn publish(&self, state: &PeerState) -> Summary {
        let summary = state.summary();
        // Releases finished transfers to a caller that sees `remaining` fall.
        self.published.store(u64::from(state.books.live()) * ONE_LIVE + bit(summary), Release);
        summary
    }

    /// Does what [`PeerState::post`] would for the commonest put, if nothing is in its way.
    ///
    /// This and the two below know just how they change the summary, and so need not work it out.
    #[inline(always)]
    pub fn try_put(
        &self,
        data: Source<'static>,
        to: Remote,
        packed: bool,
        local: Option<u64>,
        remote: u64,
    ) -> bool {
        let state = &mut *self.lock();
        let (books, mut word) = (&mut state.books, self.published.load(Relaxed));
        let clear = word & bit(Summary::CLEAR) != 0 && word / ONE_LIVE < state.limit.into();
        let Connection::Open(link) = &mut state.connection else { return false };
        if !(clear && books.allowance.has_credit()) {
            return false;
        }
        match (link.try_put(data, to, remote, packed), local) {
            (Admission::Full, _) => return false,
            (Admission::Finished, None) => {}
            (Admission::Finished, Some(id)) => {
                books.local_events.push(Id::Value(id).into());
                word = (word + ONE_LIVE) | bit(Summary::LOCAL_EVENTS);
            }
            (Admission::Started, _) => {
                books.start_quick_put(local);
                word = (word + ONE_LIVE) | bit(Summary::BUSY) | bit(Summary::UNSENT);
            }
        }
        books.allowance.use_credit();
        state.activity.stir();
        self.published.store(word, Release);
        true
    }

    #[inline(always)]
    pub fn take_local(&self) -> Option<Completion> {
        let events = &mut self.lock().books.local_events;
        let completion = events.pop()?;
        let emptied = if events.is_empty() { bit(Summary::LOCAL_EVENTS) } else { 0 };
        self.published.store(self.published.load(Relaxed) - ONE_LIVE - emptied, Release);
        Some(completion)
    }

    /// Also says whether it is time to return credits.
    #[inline(always)]
    pub fn take_remote(&self) -> Option<(Completion, bool)> {
        let books = &mut self.lock().books;
        let completion = books.remote_events.pop()?;
        let emptied = if books.remote_events.is_empty() { bit(Summary::REMOTE_EVENTS) } else { 0 };
        self.published.store(self.published.load(Relaxed) - emptied, Release);
        Some((completion, books.debt.probed()))
    }

    pub fn summon(&self) {
        self.summoned.store(true, Release);
    }

    /// Whether the link may have something that it has not yet been polled for.
    #[inline(always)]
    pub fn has_news(&self) -> bool {
        self.summoned.load(Relaxed) || self.tripwire.get().is_some_and(|wire| wire.is_tripped())
    }

    /// Whether polling the link may achieve something.
    #[inline(always)]
    pub fn is_due(&self) -> bool {
        self.summary().contains(Summary::BUSY) || self.has_news()
    }

    #[inline]
    pub fn lock(&self) -> Guard<'_, PeerState> {
        self.state.lock()
    }

    #[inline]
    pub fn try_lock(&self) -> Option<Guard<'_, PeerState>> {
        self.state.try_lock()
    }

    /// Polls the link, and says whether anything moved.
    #[inline(always)]
    pub fn service(&self, state: &mut PeerState, host: &impl Host) -> bool {
        if self.summoned.load(Relaxed) {
            self.summoned.swap(false, Acquire);
        }
        state.service(host)
    }
}

enum Connection {
    Unopened,
    Opening,
    Open(AnyLink),
    Ended(Fault),
}

pub struct PeerState {
    pub rank: Rank,
    limit: u32,
    /// Something has happened under the lock as it is held now.
    changed: bool,
    pub activity: Activity,
    connection: Connection,
    pub books: Books,
}

#[inline(always)]
fn when(holds: bool, flag: Summary) -> Summary {
    if holds { flag } else { Summary::empty() }
}

impl PeerState {
    #[inline(always)]
    pub fn summary(&self) -> Summary {
        let books = &self.books;
        let (busy, clear) = match &self.connection {
            Connection::Open(link) => (
                books.pipeline.has_backlog() || link.is_busy(),
                self.activity.is_watched() && !self.has_follow_ups(),
            ),
            _ => (false, false),
        };
        when(!books.local_events.is_empty(), Summary::LOCAL_EVENTS)
            | when(!books.remote_events.is_empty(), Summary::REMOTE_EVENTS)
            | when(!books.offers.is_empty(), Summary::OFFERS)
            | when(books.requests.has_ended(Class::Transfer), Summary::ENDED_TRANSFERS)
            | when(books.requests.has_ended(Class::Posted), Summary::ENDED_POSTS)
            | when(busy, Summary::BUSY)
            | when(!books.pipeline.is_empty() | books.allowance.holds_any(), Summary::UNSENT)
            | when(clear, Summary::CLEAR)
    }

    #[inline]
    pub fn take_changed(&mut self) -> bool {
        mem::take(&mut self.changed)
    }

    pub fn link(&mut self) -> Option<&mut (dyn Link + 'static)> {
        match &mut self.connection {
            Connection::Open(link) => Some(&mut **link),
            _ => None,
        }
    }

    pub fn error(&self, fault: impl Into<Fault>) -> Error {
        Error::Peer { peer: self.rank, fault: fault.into() }
    }

    /// Fails if the peer is gone.
    #[inline]
    pub fn check_reachable(&self) -> Result<(), Error> {
        match self.connection {
            Connection::Ended(fault) => Err(self.error(fault)),
            _ => Ok(()),
        }
    }

    /// Counts on there being one more live request, if that is allowed.
    #[inline]
    pub fn admit(&mut self) -> Result<(), Error> {
        if self.books.live() >= self.limit {
            return Err(Error::TooManyRequests { peer: self.rank, limit: self.limit });
        }
        self.changed = true;
        Ok(())
    }

    /// Asks for a connection if there is none, and gives the name of its transport if there is.
    pub fn transport(&mut self, host: &impl Host) -> Result<Option<&'static CStr>, Error> {
        if let Connection::Unopened = self.connection {
            self.connection = Connection::Opening;
            host.connect(self.rank);
        }
        self.check_reachable().map(|()| self.link().map(|link| link.name()))
    }

    /// Starts an operation, or queues it behind the earlier ones. After an error nothing of it
    /// remains, and `then` does not happen.
    #[inline]
    pub fn post(
        &mut self,
        operation: &Operation<'_>,
        then: Then,
        host: &impl Host,
    ) -> Result<(), Error> {
        self.changed = true;
        if let Connection::Open(link) = &mut self.connection
            && !self.books.pipeline.has_backlog()
        {
            match link.submit(operation) {
                Err(refusal) => return Err(self.error(refusal)),
                Ok(Admission::Started) => self.books.pipeline.start(then),
                Ok(Admission::Finished) => self.books.succeed(then),
                Ok(Admission::Full) => return self.queue(operation, then, host),
            }
            if self.has_follow_ups() {
                self.flush();
            }
            return Ok(());
        }
        self.queue(operation, then, host)
    }

    #[inline(never)]
    fn queue(
        &mut self,
        operation: &Operation<'_>,
        then: Then,
        host: &impl Host,
    ) -> Result<(), Error> {
        self.transport(host)?;
        self.books.pipeline.reserve(operation)?;
        self.books.pipeline.enqueue(operation, then);
        self.service(host);
        Ok(())
    }

    pub fn send(
        &mut self,
        message: Message<'_>,
        then: Then,
        host: &impl Host,
    ) -> Result<(), Error> {
        self.post(&Operation::Send(message.encode(&mut Scratch::default())), then, host)
    }

    #[inline]
    fn has_follow_ups(&self) -> bool {
        self.books.pipeline.has_backlog() || self.books.allowance.holds_any()
    }

    /// Hands the link as much of what waits as it will take, and says whether that was anything.
    #[inline(never)]
    fn flush(&mut self) -> bool {
        let books = &mut self.books;
        let mut moved = false;
        match &mut self.connection {
            Connection::Open(link) => loop {
                books.allowance.release(&mut books.pipeline);
                match books.pipeline.submit_next(&mut **link) {
                    Submitted::Nothing => break,
                    Submitted::Started => {}
                    Submitted::Ended(then, outcome) => books.conclude(then, outcome),
                }
                moved = true;
            },
            Connection::Unopened | Connection::Opening => {
                books.allowance.release(&mut books.pipeline)
            }
            // Only messages that nobody waits for get this far.
            Connection::Ended(_) => while books.pipeline.abandon().is_some() {},
        }
        self.changed |= moved;
        moved
    }

    pub fn return_credits(&mut self) {
        self.books.debt.pay(&mut self.books.pipeline);
        self.follow_up();
    }

    /// Does what a change to the books has left to do.
    pub fn follow_up(&mut self) {
        self.changed = true;
        self.flush();
    }

    #[inline(always)]
    fn service(&mut self, host: &impl Host) -> bool {
        self.activity.polled = true;
        let polled = match &mut self.connection {
            Connection::Open(link) => link.poll(&mut self.books),
            _ => Ok(false),
        };
        match polled {
            Ok(moved) => {
                let moved = (self.has_follow_ups() && self.flush()) || moved;
                self.changed |= moved;
                moved
            }
            Err(fault) => {
                host.hang_up(self.rank);
                self.end(fault);
                true
            }
        }
    }

    pub fn attach(&mut self, link: AnyLink) {
        if let Connection::Unopened | Connection::Opening = self.connection {
            log!(Debug, "reaching rank {} by {}", self.rank, link.name().to_string_lossy());
            self.connection = Connection::Open(link);
            self.follow_up();
        }
    }

    pub fn detach(&mut self, fault: Fault) {
        if let Connection::Open(link) = &mut self.connection {
            while link.poll(&mut self.books) == Ok(true) {}
        }
        let left = fault == Fault::Died && self.books.said_farewell;
        self.end(if left { Fault::Left } else { fault });
    }

    #[cold]
    fn end(&mut self, fault: Fault) {
        if !matches!(self.connection, Connection::Ended(_)) {
            log!(Info, "rank {} is out of reach: {fault}", self.rank);
            self.connection = Connection::Ended(fault);
            self.books.fail_all(fault);
            self.changed = true;
        }
    }
}
