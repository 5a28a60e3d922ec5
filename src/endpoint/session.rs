//! All that is kept for one endpoint, and how the link's reports change it.

use std::sync::Arc;

use zerocopy::little_endian::U64;

use super::listener::Backlog;
use super::messages::{Amount, Blocked, Incoming, Outgoing};
use super::report::{Ending, Reporter, Stall};
use super::terms::Terms;
use super::transfers::{TransferId, Transfers};
use super::window::Windows;
use super::{Connection, Error, Interest, exit};
use crate::PeerId;
use crate::error::{Fault, PathCause, PathFailure, Refusal};
use crate::memory::{Region, Right};
use crate::rma::{
    self, Counters, Data, Handler, Link, Message, Operation, Queued, ReadyFd, Received, Status,
};
use crate::sys::bytes::Source;

/// The kinds of message. A change here needs a new [`WIRE_VERSION`](crate::WIRE_VERSION).
const OF_PROGRAM: u8 = 1;
/// So many messages, by the word, have been received. The body has the bytes charged for them.
const CREDIT: u8 = 2;

/// What an operation is.
pub enum Token {
    Message,
    Credit,
    /// A read or a write.
    Transfer(TransferId),
    Goodbye,
}

impl rma::Token for Token {}

#[derive(Default)]
pub struct Session {
    pub terms: Terms,
    pub reporter: Reporter,
    pub incoming: Incoming,
    pub outgoing: Outgoing,
    /// One credit at a time waits for the link, or a peer that never reads could make them pile up.
    is_credit_queued: bool,
    pub windows: Windows,
    pub transfers: Transfers,
    /// Those that the program has asked for, each with what makes it readable.
    pub descriptors: Vec<(Interest, Arc<ReadyFd>)>,
    /// The listener that has admitted it, until it is connected.
    pub backlog: Option<Arc<Backlog>>,
    pub id: PeerId,
    /// How many sends have been accepted, and how many sends and transfers have failed after that.
    sends: u64,
    failed: u64,
    pub is_closing: bool,
    pub ending: Option<Ending>,
    /// The program's attempts to send and to receive, since the last that succeeded.
    pub blocked_send: Stall,
    pub empty_receive: Stall,
    no_memory: Stall,
    is_stall_reported: bool,
}

impl Session {
    pub fn new(
        id: PeerId,
        terms: Terms,
        reporter: Reporter,
        backlog: Option<Arc<Backlog>>,
    ) -> Self {
        let (incoming, outgoing) = (Incoming::new(&terms), Outgoing::new(&terms));
        Self { id, terms, reporter, incoming, outgoing, backlog, ..Self::default() }
    }

    /// Whether this end has begun to close, or is about to because the process is exiting.
    pub fn is_leaving(&self) -> bool {
        self.is_closing || exit::has_begun()
    }

    /// Why it takes on nothing new, if that is so.
    pub fn obstacle(&self) -> Option<Error> {
        self.is_leaving()
            .then_some(Error::Closed("endpoint"))
            .or(self.ending.map(|it| Error::Ended(it.fault)))
    }

    fn is_credit_due(&self) -> bool {
        !self.is_credit_queued && !self.is_closing && self.incoming.is_credit_due()
    }

    /// Warns, once, when an `outcome` has lacked memory for the timeout.
    fn watch_memory<T>(&mut self, outcome: Result<T, Fault>) -> Result<T, Fault> {
        match outcome {
            Err(Fault::Exhausted) if self.no_memory.is_due(self.reporter.timeout) => {
                self.reporter.no_memory()
            }
            Err(_) => {}
            Ok(_) => self.no_memory = Stall::default(),
        }
        outcome
    }
}

impl Connection {
    /// Takes `bytes` for delivery.
    pub(super) fn try_send(&mut self, bytes: Source<'_>) -> Result<(), Blocked> {
        self.session.outgoing.reserve(bytes.len())?;
        let message = Message {
            kind: OF_PROGRAM,
            word: 0,
            body: Data::Transient(bytes),
            is_flushed: true,
            is_overdue: false,
        };
        self.link
            .post(message.into(), Token::Message, &mut self.session)
            .map_err(|_| Blocked::Memory)?;
        self.session.outgoing.add(bytes.len());
        self.session.sends += 1;
        self.send_due();
        self.link.flush();
        Ok(())
    }

    /// Asks the channel which messages have arrived.
    pub(super) fn update_deliveries(&mut self) {
        if self.link.is_connected() {
            self.session.outgoing.note_delivered(self.link.frames_delivered());
        }
    }

    /// Warns, once, when nothing has moved for the timeout. A close reports its own failure.
    pub(super) fn review(&mut self) {
        self.update_deliveries();
        if !self.session.outgoing.is_empty() {
            // Not every channel knows without the peer's acknowledgement.
            self.link.hurry(self.link.frames_sent());
        }
        if !self.session.is_closing && self.has_just_stalled(self.session.reporter.timeout) {
            let session = &mut self.session;
            session.reporter.stalled(session.outgoing.undelivered(), session.transfers.under_way);
            session.is_stall_reported = true;
        }
    }
}

impl Handler for Session {
    type Token = Token;

    fn open(
        &self,
        fingerprint: u64,
        address: u64,
        len: u64,
        right: Right,
    ) -> Result<Region, Refusal> {
        if self.is_closing {
            Err(Refusal::Closing)
        } else {
            self.windows.open(fingerprint, address, len, right)
        }
    }

    fn allocate(&mut self, _: u8, len: u64) -> Result<Vec<u8>, Fault> {
        let mut buffer = Vec::new();
        let allowed = self.incoming.check(len);
        let reserved = allowed
            .and_then(|()| buffer.try_reserve_exact(len as usize).map_err(|_| Fault::Exhausted));
        self.watch_memory(reserved).map(|()| buffer)
    }

    fn received(&mut self, Received { kind, word, body }: Received<'_>) -> Result<(), Fault> {
        match (kind, body.bytes().read::<U64>()) {
            (OF_PROGRAM, _) => {
                let added = self.incoming.add(body, !self.is_closing);
                self.watch_memory(added)
            }
            (CREDIT, Some(bytes)) => {
                self.outgoing
                    .grant(Amount { messages: word, bytes: bytes.get() }, self.terms.their_limit);
                Ok(())
            }
            _ => Err(Fault::Protocol("a message makes no sense")),
        }
    }

    fn completed(&mut self, token: Token, outcome: Result<(), Fault>) {
        #[cfg(test)]
        crate::testing::panic_point(crate::testing::Layer::Endpoint);
        self.failed +=
            u64::from(outcome.is_err() && !matches!(token, Token::Credit | Token::Goodbye));
        match token {
            Token::Message if outcome.is_ok() => self.outgoing.note_sent(),
            Token::Credit => self.is_credit_queued = false,
            Token::Transfer(id) => self.transfers.complete(id, outcome),
            Token::Message | Token::Goodbye => {}
        }
    }
}

impl rma::Session for Session {
    fn has_due(&self) -> bool {
        self.outgoing.has_unmarked() || self.is_credit_due()
    }

    fn push_due(&mut self, link: &mut Link<Token>) -> bool {
        self.outgoing.mark_ends(link.frames_sent());
        if self.is_credit_due() && link.reserve(1).is_ok() {
            let Amount { messages, bytes } = self.incoming.take_credit();
            let bytes = bytes.to_le_bytes();
            let body = Data::Transient(bytes[..].into());
            let credit = Message {
                kind: CREDIT,
                word: messages,
                body,
                is_flushed: false,
                is_overdue: false,
            };
            let operation = Operation::from(credit).into_owned().expect("it needs no allocation");
            link.push(Queued { operation, token: Token::Credit });
            self.is_credit_queued = true;
        }
        !self.is_credit_due()
    }

    /// The messages that have arrived stay.
    fn disconnect(&mut self, link: &mut Link<Token>, fault: Fault) -> bool {
        let fault = match fault {
            Fault::Path(PathFailure { cause: PathCause::Silent, .. }) => Fault::Silent,
            Fault::Path(PathFailure { cause: PathCause::Reset, .. }) | Fault::Dropped => {
                Fault::Died
            }
            other => other,
        };
        // After a panic the link cannot be relied on.
        if link.is_connected() && fault != Fault::Internal {
            self.outgoing.mark_ends(link.frames_sent());
            self.outgoing.note_delivered(link.frames_delivered());
        }
        link.disconnect(fault, self);
        let undelivered = std::mem::take(&mut self.outgoing).undelivered();
        let ending = Ending {
            fault,
            undelivered,
            is_by_close: self.is_closing,
            is_stall_reported: self.is_stall_reported,
        };
        (self.ending, self.is_credit_queued) = (Some(ending), true);
        match self.backlog.take() {
            Some(backlog) => {
                self.reporter.turned_away(fault);
                backlog.mark_failed(self.id);
            }
            // The exiting thread reports for itself, since the process may not wait for this one.
            None if self.reporter.transport.is_some() && !exit::has_begun() => {
                self.reporter.ended(ending)
            }
            None => {}
        }
        true
    }

    fn ends_at_goodbye(&self) -> bool {
        true
    }

    fn summary(&self) -> (Status, u32) {
        (if self.outgoing.is_empty() { Status::empty() } else { Status::UNFINISHED }, 0)
    }

    fn advances(&self, of_link: u64) -> u64 {
        of_link + self.outgoing.delivered
    }

    fn complete_counters(&self, of_link: Counters) -> Counters {
        Counters {
            posted: self.sends + self.transfers.begun,
            failed: self.failed,
            live: self.transfers.live() as u64,
            taken: self.incoming.taken,
            untaken: self.incoming.len() as u64,
            ..of_link
        }
    }

    fn before_unlock(&self) {
        self.update_descriptors();
    }

    fn trim(&mut self, keep: usize) {
        self.transfers.trim(keep);
    }
}
