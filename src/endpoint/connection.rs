//! The state of one connection. Nothing here waits.

use std::collections::VecDeque;
use std::panic::{self, AssertUnwindSafe};

use rustc_hash::FxHashMap;

use super::Error;
use super::carrier::{Carrier, Need};
use super::messages::{Messages, Terms};
use super::window::Window;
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
}

impl Sink for Books {
    fn received(&mut self, record: &Record<'_>) -> Result<(), Fault> {
        self.messages.receive(record)
    }

    fn finished(&mut self, outcome: Result<(), Refusal>) {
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
}

pub struct Connection {
    /// Or else why it has ended. Declared before the loans, which must outlast its work.
    carrier: Result<Box<dyn Carrier>, Fault>,
    terms: Terms,
    books: Books,
    tickets: u64,
    is_turn_of_transfers: bool,
    lent: FxHashMap<Window, Option<Loan>>,
    /// The window whose loan has yet to take effect.
    pending: Option<Window>,
    is_closing: bool,
}

impl Connection {
    pub fn new(carrier: Box<dyn Carrier>, terms: Terms) -> Self {
        let (queued, started, outcomes) = Default::default();
        Self {
            carrier: Ok(carrier),
            terms,
            books: Books { messages: Messages::new(terms), queued, started, outcomes },
            tickets: 0,
            is_turn_of_transfers: false,
            lent: FxHashMap::default(),
            pending: None,
            is_closing: false,
        }
    }

    pub fn messages(&mut self) -> &mut Messages {
        &mut self.books.messages
    }

    /// Why it has ended, if it has.
    pub fn fault(&self) -> Option<Fault> {
        self.carrier.as_ref().err().copied()
    }

    /// Why it takes on nothing new, if that is so.
    pub fn obstacle(&self) -> Option<Error> {
        self.is_closing.then_some(Error::Closed("endpoint")).or(self.fault().map(Error::Ended))
    }

    /// From here on the link touches no memory. The messages that have arrived stay.
    pub fn end(&mut self, fault: Fault) {
        self.carrier = Err(self.fault().unwrap_or(fault));
    }

    /// Does a bounded amount of work, and says whether there was any.
    pub fn advance(&mut self) -> bool {
        let outcome = panic::catch_unwind(AssertUnwindSafe(|| self.try_advance()));
        outcome.unwrap_or(Err(Fault::Internal)).map_err(|fault| self.end(fault)).unwrap_or(true)
    }

    fn try_advance(&mut self) -> Result<bool, Fault> {
        let submitted = self.submit();
        let Ok(carrier) = &mut self.carrier else { return Ok(false) };
        let polled = carrier.poll(&mut self.books)?;
        self.pending.take_if(|_| carrier.take_lent());
        Ok(submitted || polled)
    }

    /// Messages and transfers take turns. One that finds no room keeps its turn, so neither starves.
    fn submit(&mut self) -> bool {
        let Ok(carrier) = &mut self.carrier else { return false };
        let (mut any, mut passes) = (false, 0);
        while passes < 2 {
            let taken = if self.is_turn_of_transfers {
                self.books.start_next(&mut **carrier, self.terms.reads)
            } else {
                let messages = &mut self.books.messages;
                messages.send_next(|it| carrier.submit(&Operation::Send(it)) != Ok(Admission::Full))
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
        self.carrier.as_mut().map_or(Need::News, |carrier| carrier.rest())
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
        let carrier = self.carrier.as_mut().map_err(|&mut fault| Error::Ended(fault))?;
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

    /// Takes on nothing new, and has a farewell follow what it has accepted. Says whether it had
    /// ended already.
    pub fn start_closing(&mut self) -> bool {
        if !std::mem::replace(&mut self.is_closing, true) {
            self.books.messages.part();
        }
        self.fault().is_some()
    }

    /// Whether all of that has reached the peer's host, or never will.
    pub fn is_flushed(&mut self) -> bool {
        let has_parted = self.books.messages.has_parted();
        self.carrier.as_mut().map_or(true, |carrier| has_parted && carrier.flush())
    }

    /// Ends it, and takes every window back. Gives what had ended it before, if anything.
    pub fn finish_closing(&mut self) -> Option<Fault> {
        let before = self.fault();
        self.is_closing = true;
        self.end(Fault::Left);
        self.lent.clear();
        before
    }
}
