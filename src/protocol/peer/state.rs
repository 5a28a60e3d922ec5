//! A peer's connection, and how operations pass between its books and its link.

use std::ffi::CStr;
use std::{iter, mem};

use super::Summary;
use crate::error::{Error, Fault};
use crate::memory::Registry;
use crate::protocol::books::Books;
use crate::protocol::message::{Message, Scratch};
use crate::protocol::pipeline::Submitted;
use crate::protocol::queue::Then;
use crate::protocol::requests::{Class, Request, RequestId};
use crate::protocol::room::Charge;
use crate::protocol::upkeep::Activity;
use crate::protocol::{Host, Leftover, Limits, Standing};
use crate::sys::heap;
use crate::transport::{Admission, AnyLink, Link, Operation};
use crate::{Rank, log};

pub(super) enum Connection {
    Unopened,
    Opening,
    Open(AnyLink),
    /// Unless the peer [is lost](PeerState::is_lost), the next post opens another.
    Ended(Fault),
}

/// Whether there is room for another request to a peer.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Outlook {
    /// There is.
    Room,
    /// There will be once the transport has drained.
    Draining,
    /// Not until a program has probed.
    Full,
}

pub struct PeerState {
    pub rank: Rank,
    limit: u32,
    /// So many requests may be live without another look at the limit, or more room for their ids.
    pub(super) room: u64,
    /// Why the link is by the transport that it is.
    pub reason: &'static CStr,
    /// Something has happened under the lock as it is held now.
    changed: bool,
    pub activity: Activity,
    pub(super) connection: Connection,
    pub books: Books,
    /// The connection has ended, and no other will follow it.
    pub is_lost: bool,
    /// This rank is leaving, so the program will not hear of a failure from a probe or a wait.
    pub is_leaving: bool,
    /// What was left over when a connection last failed without the peer having ended, and why.
    pub abandoned: Option<(Fault, Leftover)>,
    /// Counts the polls and submissions in which anything moved.
    moves: u64,
}

#[inline(always)]
fn when(holds: bool, flag: Summary) -> Summary {
    if holds { flag } else { Summary::empty() }
}

impl PeerState {
    pub(super) fn new(
        rank: Rank,
        limits: &Limits,
        peer_limit: u32,
        registry: &'static Registry,
    ) -> Self {
        Self {
            rank,
            limit: limits.requests,
            room: 0,
            reason: c"the peer is this rank itself",
            connection: Connection::Unopened,
            books: Books::new(limits, peer_limit, registry),
            activity: Activity::default(),
            changed: false,
            is_lost: false,
            is_leaving: false,
            abandoned: None,
            moves: 0,
        }
    }

    #[inline(always)]
    pub fn summary(&self) -> Summary {
        let books = &self.books;
        let (busy, clear) = match &self.connection {
            Connection::Open(link) => (
                books.pipeline.has_backlog() | books.pipeline.has_lost_something || link.is_busy(),
                self.activity.is_watched() && !self.has_follow_ups(),
            ),
            _ => (false, false),
        };
        let unconfirmed = (books.unconfirmed() > 0) | books.delivery.unreported().is_some();
        when(!books.local_events.is_empty(), Summary::LOCAL_EVENTS)
            | when(!books.remote_events.is_empty(), Summary::REMOTE_EVENTS)
            | when(books.offers.len() > 0, Summary::OFFERS)
            | when(books.requests.has_ended(Class::Transfer), Summary::ENDED_TRANSFERS)
            | when(books.requests.has_ended(Class::Posted), Summary::ENDED_POSTS)
            | when(!books.inbox.messages.is_empty(), Summary::MESSAGES)
            | when(busy, Summary::BUSY)
            | when(!books.pipeline.is_empty() | books.allowance.holds_any(), Summary::UNSENT)
            | when(clear, Summary::CLEAR)
            | when(unconfirmed, Summary::UNCONFIRMED)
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

    /// Why the connection has ended, unless another has been asked for since.
    #[inline]
    pub fn failure(&self) -> Option<Fault> {
        if let Connection::Ended(fault) = self.connection { Some(fault) } else { None }
    }

    /// Fails if the peer is gone for good. Any other failure of its connection is forgotten, so
    /// that the next use connects afresh.
    #[inline]
    pub fn reopen(&mut self) -> Result<(), Error> {
        match self.failure() {
            Some(fault) if self.is_lost => return Err(self.error(fault)),
            Some(_) => self.connection = Connection::Unopened,
            None => {}
        }
        Ok(())
    }

    /// Makes a request, and has `post` start its operation.
    pub fn issue(
        &mut self,
        request: Request,
        post: impl FnOnce(&mut Self, u32) -> Result<(), Error>,
    ) -> Result<RequestId, Error> {
        self.admit()?;
        let serial = self.books.requests.add(request)?;
        post(self, serial).inspect_err(|_| self.books.requests.withdraw(serial))?;
        Ok(RequestId::new(self.rank, serial))
    }

    /// Counts on there being one more live request, if that is allowed.
    #[inline]
    pub fn admit(&mut self) -> Result<(), Error> {
        if self.books.live() >= self.limit {
            return Err(Error::TooManyRequests { peer: self.rank, limit: self.limit });
        }
        self.books.make_room_for_request()?;
        self.reckon_room();
        self.books.posted += 1;
        self.changed = true;
        Ok(())
    }

    #[inline]
    fn reckon_room(&mut self) {
        self.room = (self.books.local_events.capacity() as u64).min(self.limit.into());
    }

    /// Gives back the memory of a past burst.
    pub fn trim(&mut self) {
        self.books.trim();
        self.reckon_room();
    }

    pub fn standing(&self) -> Standing {
        let books = &self.books;
        Standing {
            connection: match &self.connection {
                Connection::Unopened | Connection::Opening => Ok(None),
                Connection::Open(link) => Ok(Some(link.name())),
                Connection::Ended(fault) => Err(*fault),
            },
            posted: books.posted - books.offers_taken,
            failed: books.failed,
            live: books.live(),
            taken: books.debt.total() + books.offers_taken,
            untaken: books.remote_events.len() + books.offers.len() + books.inbox.messages.len(),
            shortage: books.allowance.shortage(),
        }
    }

    /// Asks for a connection if there is none, and gives the name of its transport if there is.
    pub fn transport(&mut self, host: &impl Host) -> Result<Option<&'static CStr>, Error> {
        if let Connection::Unopened = self.connection {
            if heap::is_short() {
                return Err(Error::OutOfMemory);
            }
            self.connection = Connection::Opening;
            host.connect(self.rank);
        }
        match self.failure() {
            Some(fault) => Err(self.error(fault)),
            None => Ok(self.link().map(|link| link.name())),
        }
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
            && self.books.pipeline.is_clear()
        {
            match link.submit(operation) {
                Err(refusal) => return Err(self.error(refusal)),
                Ok(Admission::Started) => self.books.pipeline.start(then),
                Ok(Admission::Finished) => {
                    if !self.activity.is_watched() {
                        self.activity.in_place =
                            operation.silent_target().is_some_and(|at| link.maps(at));
                    }
                    self.books.succeed(then);
                }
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
        self.books.pipeline.reserve(1, operation.packed_len())?;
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
        !self.books.pipeline.is_clear() || self.books.allowance.holds_any()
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
                    Submitted::Moved => {}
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
        self.note_moved(moved)
    }

    #[inline(always)]
    fn note_moved(&mut self, moved: bool) -> bool {
        self.changed |= moved;
        self.moves += u64::from(moved);
        moved
    }

    /// A number that changes whenever the operations to the peer move. Other traffic does not count
    /// while events are held back, since it brings those no nearer to going.
    pub fn advances(&self) -> u64 {
        let allowance = &self.books.allowance;
        allowance.released() + if allowance.shortage().is_some() { 0 } else { self.moves }
    }

    pub fn return_credits(&mut self) {
        self.books.debt.pay(&mut self.books.pipeline);
        self.grant_room();
    }

    pub fn grant_room(&mut self) {
        self.books.grant_room();
        self.follow_up();
    }

    /// The program has taken a message or a send request.
    pub fn note_taken(&mut self, charge: Charge) {
        if self.books.debt.probed() | self.books.budget.remove(charge) {
            self.return_credits();
        }
    }

    /// Whether another request would be admitted, or will be once the link has carried out what is
    /// queued, with no call by either program.
    pub fn outlook(&self) -> Outlook {
        let frees_its_place = |then: &Then| match then {
            Then::Report { local, .. } | Then::Announce { local, .. } => local.is_none(),
            // Its id is next, and may be one that reports nothing here.
            Then::Unblock(_) => self.books.allowance.shortage().is_none(),
            _ => false,
        };
        match () {
            () if self.books.live() < self.limit => Outlook::Room,
            () if self.books.pipeline.thens().any(frees_its_place) => Outlook::Draining,
            () => Outlook::Full,
        }
    }

    /// Does what a change to the books has left to do.
    pub fn follow_up(&mut self) {
        self.changed = true;
        self.flush();
    }

    #[inline(always)]
    pub(super) fn service(&mut self, host: &impl Host) -> bool {
        self.activity.polled = true;
        let polled = match &mut self.connection {
            Connection::Open(_) if self.books.pipeline.has_lost_something => Err(Fault::Exhausted),
            Connection::Open(link) => link.poll(&mut self.books),
            _ => Ok(false),
        };
        match polled {
            Ok(moved) => {
                let moved = (self.has_follow_ups() && self.flush()) || moved;
                self.note_moved(moved)
            }
            Err(fault) => {
                host.hang_up(self.rank);
                self.end(fault);
                true
            }
        }
    }

    /// Whether a new link would be used.
    pub fn wants_link(&mut self) -> bool {
        self.reopen().is_ok() && self.link().is_none()
    }

    pub fn attach(&mut self, link: AnyLink) {
        log!(Debug, "reaching rank {} by {}", self.rank, link.name().to_string_lossy());
        self.connection = Connection::Open(link);
        self.follow_up();
    }

    pub fn detach(&mut self, fault: Fault) {
        if let Connection::Open(link) = &mut self.connection {
            let mut polls = iter::repeat_with(|| link.poll(&mut self.books));
            // If the link has failed, that is why the peer hung up.
            if let Some(Err(failure @ Fault::Adapter(_))) = polls.find(|moved| *moved != Ok(true)) {
                return self.end(failure);
            }
        }
        self.end(fault);
    }

    #[cold]
    fn end(&mut self, fault: Fault) {
        if self.is_lost || (self.failure().is_some() && !fault.is_final()) {
            return;
        }
        // Its link fails in one way or another when it goes.
        let left = self.books.said_farewell && fault != Fault::Internal;
        let fault = if left { Fault::Left } else { fault };
        let was_open = self.link().is_some();
        let may_have_lost = self.books.unconfirmed() > 0;
        // A pair's queue pair is not made a second time.
        self.is_lost =
            fault.is_final() || (was_open && matches!(fault, Fault::Adapter(_) | Fault::Pin(_)));
        let has_ended = matches!(fault, Fault::Left | Fault::Died | Fault::Absent);
        self.abandoned = (!has_ended).then(|| (fault, self.leftover()));
        self.abandoned.take_if(|(_, leftover)| !leftover.is_anything());
        log!(Info, "rank {} is out of reach: {fault}", self.rank);
        // This drops the link, after which no transfer can touch the program's buffers.
        self.connection = Connection::Ended(fault);
        if (may_have_lost && self.is_lost) || (self.is_leaving && self.abandoned.is_some()) {
            self.books.delivery.note_loss(fault);
        }
        self.activity.link_ended();
        self.books.fail_all(fault);
        if !self.is_lost {
            // Later operations may succeed, and would then hide the gap.
            if may_have_lost && was_open {
                self.books.report_loss(fault);
            }
            self.books.reset(fault);
        }
        self.changed = true;
    }
}
