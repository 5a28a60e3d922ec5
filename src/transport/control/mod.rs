//! The control sockets: one for each pair of ranks in use, whatever carries their data.
//!
//! A control socket proves the job's secret, sets the link up, and by closing tells of the peer's
//! end. Only the progress thread uses them, so no call of the application's waits for a handshake.

mod address;
mod dial;
#[cfg(any(test, fuzzing))]
pub(crate) mod fuzz;
mod line;
mod message;
mod socket;
#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::CStr;
use std::io;
use std::sync::Arc;
use std::time::{Duration, Instant};

use self::address::Route;
pub use self::address::{Address, Callers, Network, Porch};
use self::dial::{Dial, Step};
pub use self::line::Identity;
use self::line::{Line, Offer, Progress};
pub use self::socket::stream_fault;
use self::socket::{Listener, Socket};
use super::AnyLink;
use crate::error::{Fault, OsError};
use crate::sys::poller::{Bell, Poller};
use crate::sys::stream::Stream;
use crate::sys::{tcp, unix};
use crate::{Rank, log};

/// The switchboard uses the poller's tokens from here on: first for listeners, then for lines.
pub const FIRST_TOKEN: u64 = 16;

/// The most connections that may be open without having proved the secret. The oldest makes way
/// for a new one, and none stays for long. If it was a slow rank, it dials again.
const MOST_STRANGERS: usize = 128;
const STRANGERS_STAY: Duration = Duration::from_secs(3);

const ACCEPT_AGAIN_AFTER: Duration = Duration::from_millis(10);
const RESUME_AFTER: Duration = Duration::from_millis(1);

/// Hears what becomes of the connections.
pub trait Subscriber {
    /// There is a link to `peer`, whose transport was chosen for this `reason`.
    fn connected(&self, peer: Rank, link: AnyLink, reason: &'static CStr);

    /// There is no link to `peer` any more, and will be none again.
    fn disconnected(&self, peer: Rank, fault: Fault);
}

/// Our dealings with a peer.
enum Contact {
    /// No call of ours has been proved to reach it yet.
    Dialing(Box<Dial>),
    /// This line is the one that counts.
    Line(u64),
    /// It is over, for this reason if it could not be set up.
    Ended(Option<OsError>),
}

/// Something to look at again.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Reminder {
    Listener(u64),
    Dial(Rank),
    Trial(u64),
}

/// Opens, accepts and watches the control sockets.
pub struct Switchboard {
    me: Identity,
    poller: Arc<Poller>,
    listeners: Vec<Listener>,
    /// Given up for a moment when descriptors run out, to tell a dialer so.
    spare: Option<Bell>,
    /// Each line, with its peer if it is a call of ours or the line that counts.
    lines: BTreeMap<u64, (Line, Option<Rank>)>,
    /// When each must have proved the secret.
    strangers: BTreeMap<u64, Instant>,
    contacts: BTreeMap<Rank, Contact>,
    /// Offers that crossed a call of ours, and are answered only if that fails.
    crossed: BTreeMap<Rank, (u64, Offer)>,
    reminders: BTreeMap<Reminder, Instant>,
    last_token: u64,
}

impl Switchboard {
    /// Starts accepting. The owner of `poller` passes our tokens to [`handle`](Self::handle).
    pub fn new(me: Identity, porch: Porch, poller: Arc<Poller>) -> io::Result<Self> {
        let listeners = porch.listeners;
        (FIRST_TOKEN..).zip(&listeners).try_for_each(|(token, each)| poller.add(each, token))?;
        Ok(Self {
            me,
            poller,
            last_token: FIRST_TOKEN + listeners.len() as u64,
            listeners,
            spare: Some(Bell::new()?),
            lines: BTreeMap::new(),
            strangers: BTreeMap::new(),
            contacts: BTreeMap::new(),
            crossed: BTreeMap::new(),
            reminders: BTreeMap::new(),
        })
    }

    /// Connects to `peer`, unless that has begun already.
    pub fn connect(&mut self, peer: Rank, subscriber: &impl Subscriber) {
        if !self.contacts.contains_key(&peer) {
            self.start_dialing(peer, Dial::new, subscriber);
        }
    }

    /// Ends the connection to `peer`, whose link has failed.
    pub fn hang_up(&mut self, peer: Rank) {
        self.set_contact(peer, Contact::Ended(None));
    }

    /// When [`attend`](Self::attend) next has something to do.
    pub fn next_due(&self) -> Option<Instant> {
        self.reminders.values().chain(self.strangers.values().next()).min().copied()
    }

    /// Does what was put off until `now`.
    pub fn attend(&mut self, now: Instant, subscriber: &impl Subscriber) {
        while let Some((&token, _)) = self.strangers.first_key_value().filter(|(_, at)| **at <= now)
        {
            self.close(token);
        }
        let due = self.reminders.iter().filter(|(_, at)| **at <= now).map(|(&what, _)| what);
        for reminder in BTreeSet::from_iter(due) {
            self.reminders.remove(&reminder);
            match reminder {
                Reminder::Listener(token) => self.listen_again(token),
                Reminder::Dial(peer) => self.dial(peer, now, subscriber),
                Reminder::Trial(token) => self.step(token, Line::resume, subscriber),
            }
        }
    }

    /// Sees to the socket that the poller reported as `token`.
    pub fn handle(&mut self, token: u64, subscriber: &impl Subscriber) {
        if self.listener(token).is_some() {
            return self.accept(token);
        }
        let poller = self.poller.clone();
        let act = |line: &mut Line, me: &Identity| {
            if !line.is_connecting() {
                return line.read(me);
            }
            poller.want_writable(&line.socket, token, false)?;
            line.greet(me).map(|()| Progress::Continuing)
        };
        self.step(token, act, subscriber);
    }

    /// Has a line `act`, and does what follows from that.
    fn step(
        &mut self,
        token: u64,
        act: impl FnOnce(&mut Line, &Identity) -> Result<Progress, Fault>,
        subscriber: &impl Subscriber,
    ) {
        let Some((line, peer)) = self.lines.get_mut(&token) else { return };
        let progress = act(line, &self.me);
        if line.has_unsent() {
            self.reminders.insert(Reminder::Trial(token), Instant::now() + RESUME_AFTER);
        }
        match (progress, *peer) {
            (Ok(Progress::Proven), Some(peer)) => {
                self.set_contact(peer, Contact::Line(token));
                self.step(token, Line::offer, subscriber);
            }
            (Ok(Progress::Offered(offer)), Some(_)) => self.answer(token, offer, subscriber),
            (Ok(Progress::Offered(offer)), None) => self.consider(token, offer, subscriber),
            (Ok(Progress::Trying), _) => self.remind(Reminder::Trial(token), RESUME_AFTER),
            (Ok(Progress::Linked(link)), Some(peer)) => {
                let reason = self.me.reason_for(link.name(), peer, line.socket.is_unix());
                subscriber.connected(peer, link, reason);
            }
            (Ok(_), _) => {}
            (Err(fault), _) => self.line_failed(token, fault, subscriber),
        }
    }

    fn start_dialing(
        &mut self,
        peer: Rank,
        new: fn(Vec<Route>, Duration, Instant) -> Dial,
        subscriber: &impl Subscriber,
    ) {
        let (routes, now) =
            (self.me.network.routes(&self.me.addresses[peer as usize]), Instant::now());
        self.set_contact(peer, Contact::Dialing(Box::new(new(routes, self.me.timeout, now))));
        self.dial(peer, now, subscriber);
    }

    fn dialing(&mut self, peer: Rank) -> Option<&mut Dial> {
        match self.contacts.get_mut(&peer) {
            Some(Contact::Dialing(dial)) => Some(dial),
            _ => None,
        }
    }

    fn dial(&mut self, peer: Rank, now: Instant, subscriber: &impl Subscriber) {
        self.reminders.remove(&Reminder::Dial(peer));
        while let Some(dial) = self.dialing(peer) {
            match dial.step(now) {
                Step::Call(route) => {
                    let called = self.call(peer, route);
                    let dial = self.dialing(peer).expect("a call changes no contact");
                    match called {
                        Ok(token) => dial.called(token, route, now),
                        Err(fault) => dial.route_failed(route, fault, now),
                    }
                }
                Step::Expire(token) if self.lines[&token].0.is_connecting() => {
                    let fault = Fault::Connect(OsError(libc::ETIMEDOUT));
                    return self.line_failed(token, fault, subscriber);
                }
                Step::Expire(_) => {}
                Step::Wait(until) => {
                    return self.reminders.extend(until.map(|at| (Reminder::Dial(peer), at)));
                }
                Step::GiveUp(fault) => match self.crossed.remove(&peer) {
                    Some((token, offer)) => self.answer(token, offer, subscriber),
                    None => self.end(peer, fault, subscriber),
                },
            }
        }
    }

    fn call(&mut self, peer: Rank, route: Route) -> Result<u64, Fault> {
        let socket = match route {
            Route::Unix => Socket::Unix(unix::Socket::connect(
                &self.me.addresses[peer as usize].socket_name(),
            )?),
            Route::Tcp { source, target } => Stream::dial(source, target)?.into(),
        };
        let token = self.open(Line::dialed(socket, &self.me, peer)?, Some(peer))?;
        let watched = self.poller.want_writable(&self.lines[&token].0.socket, token, true);
        Ok(watched.map(|()| token).inspect_err(|_| self.close(token))?)
    }

    fn listener(&self, token: u64) -> Option<&Listener> {
        self.listeners.get(token.checked_sub(FIRST_TOKEN)? as usize)
    }

    fn accept(&mut self, token: u64) {
        let listener = &self.listeners[(token - FIRST_TOKEN) as usize];
        match listener.accept() {
            Ok(socket) => {
                if self.strangers.len() >= MOST_STRANGERS
                    && let Some((oldest, _)) = self.strangers.pop_first()
                {
                    self.close(oldest);
                }
                if let Ok(token) = self.open(Line::accepted(socket), None) {
                    self.strangers.insert(token, Instant::now() + STRANGERS_STAY);
                }
            }
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => {}
            Err(error) => {
                let is_lasting = tcp::is_descriptor_limit(&error);
                self.spare = None;
                let decline = |socket| Line::accepted(socket).decline(error.into());
                let has_declined = is_lasting && listener.accept().map(decline).is_ok();
                self.spare = Bell::new().ok();
                if !has_declined {
                    self.poller.remove(listener);
                    self.remind(Reminder::Listener(token), ACCEPT_AGAIN_AFTER);
                }
            }
        }
    }

    fn listen_again(&mut self, token: u64) {
        if self.listener(token).is_some_and(|listener| self.poller.add(listener, token).is_err()) {
            self.remind(Reminder::Listener(token), ACCEPT_AGAIN_AFTER);
        }
    }

    /// When both ends have made offers, the lower rank's line counts. The other is left unanswered
    /// rather than closed, so that its dialer still learns of our death.
    fn consider(&mut self, token: u64, offer: Offer, subscriber: &impl Subscriber) {
        self.strangers.remove(&token);
        let ours_counts = match self.contacts.get(&offer.peer) {
            Some(Contact::Ended(why)) => return self.turn_away(token, *why),
            Some(Contact::Line(ours)) => {
                self.me.rank < offer.peer || !self.lines[ours].0.can_redial()
            }
            Some(Contact::Dialing(_)) | None => false,
        };
        if !ours_counts {
            self.answer(token, offer, subscriber);
        } else if let Some((older, _)) = self.crossed.insert(offer.peer, (token, offer)) {
            self.close(older);
        }
    }

    fn answer(&mut self, token: u64, offer: Offer, subscriber: &impl Subscriber) {
        self.set_contact(offer.peer, Contact::Line(token));
        self.lines.get_mut(&token).expect("the offer came on this line").1 = Some(offer.peer);
        self.step(token, |line, me| line.answer(me, offer), subscriber);
    }

    fn turn_away(&mut self, token: u64, why: Option<OsError>) {
        self.lines[&token].0.decline(why.unwrap_or(OsError(libc::ECONNABORTED)));
        self.close(token);
    }

    fn line_failed(&mut self, token: u64, fault: Fault, subscriber: &impl Subscriber) {
        let (line, peer) = &self.lines[&token];
        let fault = line.own_failure.unwrap_or(fault);
        if let Some(error) = fault.as_our_error() {
            line.decline(error);
        }
        let (peer, worth_redialing) = (*peer, fault == Fault::Died && line.can_redial());
        self.close(token);
        let Some(peer) = peer else {
            self.crossed.retain(|_, (line, _)| *line != token);
            return log!(Debug, "dropped a connection: {fault}");
        };
        if let Some(dial) = self.dialing(peer) {
            let now = Instant::now();
            dial.call_failed(token, fault, now);
            self.dial(peer, now, subscriber);
        } else if worth_redialing {
            self.start_dialing(peer, Dial::later, subscriber);
        } else {
            self.end(peer, fault, subscriber);
        }
    }

    fn end(&mut self, peer: Rank, fault: Fault, subscriber: &impl Subscriber) {
        // A peer that could not accept a call does not know whose it was, and may call back.
        let error =
            if let Fault::Declined(error) = fault { Some(error) } else { fault.as_our_error() };
        self.set_contact(peer, Contact::Ended(error));
        if let Some((token, _)) = self.crossed.remove(&peer) {
            self.turn_away(token, error);
        }
        subscriber.disconnected(peer, fault);
    }

    /// Closes the lines of the contact before, but for one that the new contact keeps.
    fn set_contact(&mut self, peer: Rank, contact: Contact) {
        let kept = if let Contact::Line(token) = contact { Some(token) } else { None };
        let before = match self.contacts.insert(peer, contact) {
            Some(Contact::Dialing(dial)) => dial.calls().collect(),
            Some(Contact::Line(token)) => vec![token],
            Some(Contact::Ended(_)) | None => Vec::new(),
        };
        self.reminders.remove(&Reminder::Dial(peer));
        before.into_iter().filter(|&token| Some(token) != kept).for_each(|token| self.close(token));
    }

    fn remind(&mut self, reminder: Reminder, after: Duration) {
        self.reminders.insert(reminder, Instant::now() + after);
    }

    fn open(&mut self, line: Line, peer: Option<Rank>) -> Result<u64, Fault> {
        self.last_token += 1;
        let added = self.poller.add(&line.socket, self.last_token).map_err(OsError::from);
        added.inspect_err(|&error| line.decline(error)).map_err(Fault::Connect)?;
        self.lines.insert(self.last_token, (line, peer));
        Ok(self.last_token)
    }

    fn close(&mut self, token: u64) {
        self.strangers.remove(&token);
        self.reminders.remove(&Reminder::Trial(token));
        if let Some((line, _)) = self.lines.remove(&token) {
            self.poller.remove(&line.socket);
        }
    }
}
