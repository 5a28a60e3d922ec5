//! The control sockets: one for each pair of ranks in use, whatever carries their data.
//!
//! A control socket proves the job's secret, sets the link up, and by closing tells of the peer's
//! end. Only the progress thread uses them, so no call of the application's waits for a handshake.

mod line;
mod message;
#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::io;
use std::sync::Arc;
use std::time::{Duration, Instant};

pub use self::line::Identity;
use self::line::{Line, Offer, Progress};
use super::AnyLink;
use crate::error::{Fault, OsError};
use crate::sys::poller::{Bell, Poller};
use crate::sys::random;
use crate::sys::unix::{Listener, Socket};
use crate::{Rank, log};

/// Where a rank listens.
pub type Address = [u8; 12];

/// The switchboard uses the poller's tokens from here on.
pub const FIRST_TOKEN: u64 = 16;
const LISTENER: u64 = FIRST_TOKEN;

/// The most connections that may be open without having proved the secret. The oldest makes way
/// for a new one; if that was a slow rank, it dials again.
const MOST_STRANGERS: usize = 128;
const RETRY_AFTER: Duration = Duration::from_millis(10);

/// Hears what becomes of the connections.
pub trait Subscriber {
    /// There is a link to `peer`.
    fn connected(&self, peer: Rank, link: AnyLink);

    /// There is no link to `peer` any more, and will be none again.
    fn disconnected(&self, peer: Rank, fault: Fault);
}

/// A rank's listening socket, made before the ranks swap addresses.
pub struct Porch {
    listener: Listener,
    /// What peers dial.
    pub address: Address,
}

impl Porch {
    /// Listens at an address that nobody could have guessed.
    pub fn open() -> io::Result<Self> {
        let address = random::bytes()?;
        Ok(Self { listener: Listener::bind(&socket_name(&address))?, address })
    }
}

fn socket_name(address: &Address) -> Vec<u8> {
    let digits = address.iter().flat_map(|byte| format!("{byte:02x}").into_bytes());
    b"photon-".iter().copied().chain(digits).collect()
}

/// Our dealings with a peer.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Contact {
    /// We will dial again soon.
    Redialing,
    /// This line is the one that counts.
    Line(u64),
    /// It is over, for this reason if the failure was ours.
    Ended(Option<OsError>),
}

/// Opens, accepts and watches the control sockets.
pub struct Switchboard {
    me: Identity,
    addresses: Box<[Address]>,
    poller: Arc<Poller>,
    listener: Listener,
    /// Given up for a moment when descriptors run out, to tell a dialer so.
    spare: Option<Bell>,
    /// Each line, with its peer if it is the one that counts.
    lines: BTreeMap<u64, (Line, Option<Rank>)>,
    strangers: BTreeSet<u64>,
    contacts: BTreeMap<Rank, Contact>,
    /// Whom to dial again and when; `None` stands for accepting again.
    retries: VecDeque<(Instant, Option<Rank>)>,
    last_token: u64,
}

impl Switchboard {
    /// Starts accepting. The owner of `poller` passes our tokens to [`handle`](Self::handle).
    pub fn new(
        me: Identity,
        porch: Porch,
        addresses: Box<[Address]>,
        poller: Arc<Poller>,
    ) -> io::Result<Self> {
        poller.add(&porch.listener, LISTENER)?;
        Ok(Self {
            me,
            addresses,
            poller,
            listener: porch.listener,
            spare: Some(Bell::new()?),
            lines: BTreeMap::new(),
            strangers: BTreeSet::new(),
            contacts: BTreeMap::new(),
            retries: VecDeque::new(),
            last_token: LISTENER,
        })
    }

    /// Connects to `peer`, unless that has begun already.
    pub fn connect(&mut self, peer: Rank, subscriber: &impl Subscriber) {
        if !self.contacts.contains_key(&peer) {
            self.dial(peer, subscriber);
        }
    }

    /// Ends the connection to `peer`, whose link has failed.
    pub fn hang_up(&mut self, peer: Rank) {
        if let Some(Contact::Line(token)) = self.contacts.insert(peer, Contact::Ended(None)) {
            self.close(token);
        }
    }

    /// When [`retry`](Self::retry) next has something to do.
    pub fn next_retry(&self) -> Option<Instant> {
        self.retries.front().map(|&(when, _)| when)
    }

    /// Tries again what was put off until `now`.
    pub fn retry(&mut self, now: Instant, subscriber: &impl Subscriber) {
        while let Some(&(_, whom)) = self.retries.front().filter(|&&(when, _)| when <= now) {
            self.retries.pop_front();
            match whom {
                Some(peer) if self.contacts[&peer] == Contact::Redialing => {
                    self.dial(peer, subscriber)
                }
                None if self.poller.add(&self.listener, LISTENER).is_err() => self.put_off(None),
                Some(_) | None => {}
            }
        }
    }

    /// Reads from the socket that the poller reported as `token`.
    pub fn handle(&mut self, token: u64, subscriber: &impl Subscriber) {
        if token == LISTENER {
            return self.accept();
        }
        let Some((line, peer)) = self.lines.get_mut(&token) else { return };
        let outcome = match (line.read(&self.me), *peer) {
            (Ok(Progress::Offered(offer)), _) => self.consider(token, offer),
            (Ok(Progress::Linked(link)), Some(peer)) => return subscriber.connected(peer, link),
            (outcome, _) => outcome.map(drop),
        };
        if let Err(fault) = outcome {
            self.line_failed(token, fault, subscriber);
        }
    }

    fn dial(&mut self, peer: Rank, subscriber: &impl Subscriber) {
        let line = match Socket::connect(&socket_name(&self.addresses[peer as usize])) {
            Ok(socket) => Line::dialed(socket, &self.me, peer),
            Err(error) => match error.kind() {
                io::ErrorKind::WouldBlock => return self.put_off(Some(peer)),
                io::ErrorKind::ConnectionRefused => Err(Fault::Absent),
                _ => Err(Fault::Connect(error.into())),
            },
        };
        match line.and_then(|line| self.open(line, Some(peer)).map_err(Fault::Connect)) {
            Ok(token) => drop(self.contacts.insert(peer, Contact::Line(token))),
            Err(fault) => self.end(peer, fault, subscriber),
        }
    }

    fn accept(&mut self) {
        match self.listener.accept() {
            Ok(socket) => {
                if self.strangers.len() >= MOST_STRANGERS
                    && let Some(oldest) = self.strangers.pop_first()
                {
                    self.close(oldest);
                }
                if let Ok(token) = self.open(Line::accepted(socket), None) {
                    self.strangers.insert(token);
                }
            }
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => {}
            Err(error) => {
                self.spare = None;
                let declined = self
                    .listener
                    .accept()
                    .map(|socket| Line::accepted(socket).decline(error.into()));
                self.spare = Bell::new().ok();
                if declined.is_err() {
                    self.poller.remove(&self.listener);
                    self.put_off(None);
                }
            }
        }
    }

    /// When both ends dial at once, the lower rank's line counts. The other is left unanswered
    /// rather than closed, so that its dialer still learns of our death.
    fn consider(&mut self, token: u64, offer: Offer) -> Result<(), Fault> {
        self.strangers.remove(&token);
        let peer = offer.peer;
        match self.contacts.get(&peer).copied() {
            Some(Contact::Ended(why)) => {
                return Err(Fault::Connect(why.unwrap_or(OsError(libc::ECONNABORTED))));
            }
            Some(_) if self.me.rank < peer => return Ok(()),
            Some(Contact::Line(ours)) if !self.lines[&ours].0.can_redial() => return Ok(()),
            Some(Contact::Line(ours)) => self.close(ours),
            Some(Contact::Redialing) | None => {}
        }
        self.contacts.insert(peer, Contact::Line(token));
        let (line, owner) = self.lines.get_mut(&token).expect("the offer came on this line");
        *owner = Some(peer);
        line.answer(&self.me, offer)
    }

    fn line_failed(&mut self, token: u64, fault: Fault, subscriber: &impl Subscriber) {
        let (line, peer) = &self.lines[&token];
        if let Fault::Connect(error) = fault {
            line.decline(error);
        }
        let (peer, worth_redialing) = (*peer, fault == Fault::Died && line.can_redial());
        self.close(token);
        match peer {
            Some(peer) if worth_redialing => self.put_off(Some(peer)),
            Some(peer) => self.end(peer, fault, subscriber),
            None => log!(Debug, "dropped a connection: {fault}"),
        }
    }

    fn end(&mut self, peer: Rank, fault: Fault, subscriber: &impl Subscriber) {
        let why = if let Fault::Connect(error) = fault { Some(error) } else { None };
        self.contacts.insert(peer, Contact::Ended(why));
        subscriber.disconnected(peer, fault);
    }

    fn put_off(&mut self, whom: Option<Rank>) {
        self.contacts.extend(whom.map(|peer| (peer, Contact::Redialing)));
        self.retries.push_back((Instant::now() + RETRY_AFTER, whom));
    }

    fn open(&mut self, line: Line, peer: Option<Rank>) -> Result<u64, OsError> {
        self.last_token += 1;
        let added = self.poller.add(&line.socket, self.last_token).map_err(OsError::from);
        added.inspect_err(|&error| line.decline(error))?;
        self.lines.insert(self.last_token, (line, peer));
        Ok(self.last_token)
    }

    fn close(&mut self, token: u64) {
        self.strangers.remove(&token);
        if let Some((line, _)) = self.lines.remove(&token) {
            self.poller.remove(&line.socket);
        }
    }
}
