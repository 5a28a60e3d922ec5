//! The state of one connection. Nothing here waits.

use std::collections::VecDeque;
use std::panic::{self, AssertUnwindSafe};
use std::time::Duration;

use rustc_hash::FxHashMap;

use super::carrier::{Carrier, Need};
use super::messages::{Messages, Terms};
use super::report::Overdue;
use super::stall::{Progress, Stall};
use super::window::Window;
use super::{Amount, Error, exit};
use crate::error::{self, Fault, Refusal};
use crate::memory::{Loan, Permission, Remote};
use crate::sys::bytes::Destination;
use crate::sys::random;
use crate::transport::{Admission, Local, Operation, Record, Sink};

/// Names a transfer until its outcome is taken.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Ticket(u64);

#[derive(Clone, Copy)]
struct Transfer {
    ticket: Ticket,
    local: Local,
    remote: Remote,
}

impl Transfer {
    fn is_read(&self) -> bool {
        matches!(self.local, Local::Get(_))
    }
}

/// What the link's reports act on. Each transfer has a thread that waits for it, so they are few.
struct Books {
    messages: Messages,
    queued: VecDeque<Transfer>,
    started: VecDeque<Transfer>,
    outcomes: FxHashMap<Ticket, Result<(), Refusal>>,
    /// As in [`Progress`].
    steps: u64,
}

impl Sink for Books {
    fn received(&mut self, record: &Record<'_>) -> Result<(), Fault> {
        self.messages.receive(record)
    }

    fn finished(&mut self, outcome: Result<(), Refusal>) {
        self.steps += 1;
        self.outcomes.extend(self.started.pop_front().map(|oldest| (oldest.ticket, outcome)));
    }

    fn lost(&mut self, _: Refusal) {}
}

impl Books {
    /// Offers the next transfer to the link, if one may go, and says whether it was taken.
    fn start_next(&mut self, carrier: &mut dyn Carrier, most_reads: u8) -> Option<bool> {
        let reads = self.started.iter().filter(|it| it.is_read()).count();
        let next = *self.queued.front().filter(|it| !it.is_read() || reads < most_reads.into())?;
        let Transfer { ticket, local, remote } = next;
        match carrier.submit(&Operation::Transfer { local, remote, record: None }) {
            Ok(Admission::Full) => return Some(false),
            Ok(Admission::Started) => self.started.push_back(next),
            ended => _ = self.outcomes.insert(ticket, ended.map(drop)),
        }
        self.queued.pop_front();
        Some(true)
    }

    /// The same for the next record.
    fn send_next(&mut self, carrier: &mut dyn Carrier) -> Option<bool> {
        let taken = self.messages.send_next(|record| {
            let is_taken = carrier.submit(&Operation::Send(record)) != Ok(Admission::Full);
            is_taken.then(|| carrier.position())
        });
        self.steps += u64::from(taken == Some(true));
        taken
    }

    fn transfers(&self) -> usize {
        self.queued.len() + self.started.len()
    }
}

/// How a connection has ended.
#[derive(Clone, Copy)]
pub struct Ending {
    pub fault: Fault,
    /// The messages that were accepted, and may not have arrived.
    pub undelivered: Amount,
    /// Whether this end had begun to close.
    pub is_by_close: bool,
    /// Whether it has been said that nothing moves.
    pub is_stall_reported: bool,
}

pub struct Connection {
    /// Or else why it has ended. Declared before the loans, which must outlast its work.
    carrier: Result<Box<dyn Carrier>, Ending>,
    terms: Terms,
    books: Books,
    tickets: u64,
    is_turn_of_transfers: bool,
    lent: FxHashMap<Window, Option<Loan>>,
    /// The window whose loan has yet to take effect.
    pending: Option<Window>,
    is_closing: bool,
    /// The progress when our operations were last seen to move, and the time since.
    progress: Progress,
    no_progress: Stall,
    no_memory: Stall,
    /// The program's attempts to send and to receive, since the last that succeeded.
    pub blocked_send: Stall,
    pub empty_receive: Stall,
}

impl Connection {
    pub fn new(carrier: Box<dyn Carrier>, terms: Terms) -> Self {
        let (queued, started, outcomes) = Default::default();
        Self {
            carrier: Ok(carrier),
            terms,
            books: Books { messages: Messages::new(terms), queued, started, outcomes, steps: 0 },
            tickets: 0,
            is_turn_of_transfers: false,
            lent: FxHashMap::default(),
            pending: None,
            is_closing: false,
            progress: Progress::default(),
            no_progress: Stall::default(),
            no_memory: Stall::default(),
            blocked_send: Stall::default(),
            empty_receive: Stall::default(),
        }
    }

    pub fn messages(&mut self) -> &mut Messages {
        &mut self.books.messages
    }

    /// How it has ended, if it has.
    pub fn ending(&self) -> Option<Ending> {
        self.carrier.as_ref().err().copied()
    }

    /// Why it has ended, if it has.
    pub fn fault(&self) -> Option<Fault> {
        self.ending().map(|ending| ending.fault)
    }

    /// Whether this end has begun to close, or is about to because the process is exiting.
    fn is_leaving(&self) -> bool {
        self.is_closing || exit::has_begun()
    }

    /// Why it takes on nothing new, if that is so.
    pub fn obstacle(&self) -> Option<Error> {
        self.is_leaving().then_some(Error::Closed("endpoint")).or(self.fault().map(Error::Ended))
    }

    /// The length of the next message, which is moved `into` there if it fits. Those that have
    /// arrived outlast the connection, but not a close.
    pub fn try_receive(&mut self, into: Destination<'_>) -> Option<Result<usize, Error>> {
        if self.is_leaving() || !self.books.messages.has_unreceived() {
            return self.obstacle().map(Err);
        }
        self.books.messages.try_receive(into).map(Ok)
    }

    /// From here on the link touches no memory. The messages that have arrived stay.
    pub fn end(&mut self, fault: Fault) -> Ending {
        let outbox = &mut self.books.messages.outbox;
        match &mut self.carrier {
            Err(earlier) => return *earlier,
            // After a panic the link cannot be relied on.
            Ok(_) if fault == Fault::Internal => {}
            Ok(carrier) => outbox.arrived_up_to(carrier.acknowledged()),
        }
        let ending = Ending {
            fault,
            undelivered: outbox.undelivered(),
            is_by_close: self.is_closing,
            is_stall_reported: self.no_progress.is_reported(),
        };
        self.carrier = Err(ending);
        ending
    }

    /// Does a bounded amount of work, and says whether there was any.
    pub fn advance(&mut self) -> bool {
        let outcome = panic::catch_unwind(AssertUnwindSafe(|| self.try_advance()));
        outcome.unwrap_or(Err(Fault::Internal)).map_err(|fault| self.end(fault)).unwrap_or(true)
    }

    fn try_advance(&mut self) -> Result<bool, Fault> {
        /// The outbox forgets arrived messages at each credit, and also after so many without one.
        const LONGEST_UNCHECKED: usize = 1024;
        let (submitted, stored) = (self.submit(), self.books.messages.retry_memory());
        let Ok(carrier) = &mut self.carrier else { return Ok(stored) };
        let outbox = &mut self.books.messages.outbox;
        if submitted && outbox.in_transit() > LONGEST_UNCHECKED {
            outbox.arrived_up_to(carrier.acknowledged());
        }
        let polled = match self.books.messages.is_short_of_memory() {
            true => carrier.send_only(),
            false => carrier.poll(&mut self.books)?,
        };
        self.pending.take_if(|_| carrier.take_lent());
        Ok(submitted || stored || polled)
    }

    /// Messages and transfers take turns. One that finds no room keeps its turn, so neither
    /// starves.
    fn submit(&mut self) -> bool {
        let Ok(carrier) = &mut self.carrier else { return false };
        let (mut any, mut passes) = (false, 0);
        while passes < 2 {
            let taken = if self.is_turn_of_transfers {
                self.books.start_next(&mut **carrier, self.terms.reads)
            } else {
                self.books.send_next(&mut **carrier)
            };
            match taken {
                Some(false) => break,
                Some(true) => (any, passes) = (true, 0),
                None => passes += 1,
            }
            self.is_turn_of_transfers ^= true;
        }
        any
    }

    /// Prepares for a sleep, after an advance that moved nothing.
    pub fn rest(&mut self) -> Need {
        if self.books.messages.is_short_of_memory() {
            return Need::Time;
        }
        self.carrier.as_mut().map_or(Need::News, |carrier| carrier.rest())
    }

    /// Whether any message or transfer was still under way when the link was last asked.
    fn has_operations(&self) -> bool {
        self.has_undelivered() || self.books.transfers() > 0 || self.pending.is_some()
    }

    /// Asks the link what has moved, and gives for how long our operations have been seen not to.
    pub fn stalled_for(&mut self) -> Option<Duration> {
        let carrier = self.carrier.as_mut().ok()?;
        let (acknowledged, received) = (carrier.acknowledged(), carrier.received());
        self.books.messages.outbox.arrived_up_to(acknowledged);
        let progress = Progress { steps: self.books.steps, acknowledged, received };
        let has_operations = self.has_operations();
        if !has_operations || progress.is_past(self.progress, !self.books.started.is_empty()) {
            self.progress = progress;
            self.no_progress.clear();
        }
        has_operations.then(|| self.no_progress.age())
    }

    /// Gives, once each time, what has lasted for `timeout` with no call of the program's to see
    /// it.
    pub fn take_overdue(&mut self, timeout: Duration) -> Option<Overdue> {
        let is_stalled = self.stalled_for().is_some();
        if !self.books.messages.is_short_of_memory() {
            self.no_memory.clear();
        } else if self.no_memory.is_due(timeout) {
            return Some(Overdue::Memory);
        }
        // A close reports its own failure.
        (is_stalled && !self.is_closing && self.no_progress.is_due(timeout)).then(|| {
            Overdue::Operations(self.books.messages.outbox.undelivered(), self.books.transfers())
        })
    }

    /// An answer is overdue.
    pub fn nudge(&mut self) {
        self.carrier.iter_mut().for_each(|carrier| carrier.nudge());
    }

    /// Queues a transfer. Its bytes are in use until it has an outcome.
    pub fn begin(&mut self, local: Local, remote: Remote) -> Ticket {
        self.tickets += 1;
        let ticket = Ticket(self.tickets);
        self.books.queued.push_back(Transfer { ticket, local, remote });
        ticket
    }

    pub fn take_outcome(&mut self, ticket: Ticket) -> Option<Result<(), Error>> {
        match self.books.outcomes.remove(&ticket) {
            Some(Err(_)) if self.is_closing => self.obstacle().map(Err),
            Some(outcome) => Some(outcome.map_err(Error::Refused)),
            None => self.fault().and(self.obstacle()).map(Err),
        }
    }

    /// Lends `bytes`, unless another loan is pending. This one may be so afterwards.
    pub fn try_lend(
        &mut self,
        bytes: Destination<'static>,
        permission: Permission,
    ) -> Option<Result<Window, Error>> {
        self.obstacle().map(Err).or(self.pending.is_none().then_some(Ok(()))).map(|is_open| {
            is_open?;
            self.lent.try_reserve(1).map_err(|_| error::Error::OutOfMemory)?;
            let (window, loan) = self.lend(bytes, permission)?;
            self.pending = loan.as_ref().is_some_and(|loan| loan.is_pending).then_some(window);
            self.lent.insert(window, loan);
            Ok(window)
        })
    }

    fn lend(
        &mut self,
        bytes: Destination<'static>,
        permission: Permission,
    ) -> Result<(Window, Option<Loan>), Error> {
        let carrier = self.carrier.as_mut().map_err(|ending| Error::Ended(ending.fault))?;
        loop {
            // A server that mixes up its clients' windows must not hit one by chance.
            let token = u32::from_ne_bytes(random::bytes()?);
            let empty = Window { offset: 0, token, length: 0 };
            let made = match bytes.is_empty() {
                true => (!self.lent.contains_key(&empty)).then_some((empty, None)),
                false => carrier.lend(bytes, permission, token)?,
            };
            if let Some(made) = made {
                return Ok(made);
            }
        }
    }

    pub fn is_pending(&self, window: Window) -> bool {
        self.pending == Some(window)
    }

    /// Takes a window back. No byte of it is touched once the loan, if any, has been dropped.
    pub fn revoke(&mut self, window: Window) -> Result<Option<Loan>, Error> {
        let loan = self.lent.remove(&window).ok_or(Error::NoSuch("window of this endpoint"))?;
        self.carrier.iter_mut().for_each(|carrier| carrier.revoke(window));
        Ok(loan)
    }

    /// Takes on nothing new, stops writing to the program's memory where it can, and has a farewell
    /// follow the messages that it has accepted.
    pub fn start_closing(&mut self) {
        if !std::mem::replace(&mut self.is_closing, true) {
            self.books.messages.close();
            self.books.queued.clear();
            self.carrier.iter_mut().for_each(|carrier| carrier.release_memory());
            self.no_progress.clear();
        }
    }

    /// Whether the farewell has reached the peer's host, or never will.
    pub fn is_flushed(&mut self) -> bool {
        let has_sent_farewell = self.books.messages.has_sent_farewell();
        self.carrier.as_mut().map_or(true, |carrier| has_sent_farewell && carrier.flush())
    }

    /// Whether any message was undelivered when the link was last asked.
    pub fn has_undelivered(&self) -> bool {
        let outbox = &self.books.messages.outbox;
        outbox.queued() + outbox.in_transit() > 0
    }

    /// Ends it, unless it has ended, and takes every window back.
    pub fn finish_closing(&mut self, fault: Fault) -> Ending {
        self.is_closing = true;
        let ending = self.end(fault);
        self.lent.clear();
        ending
    }
}
