//! The control sockets: one for each pair of ranks in use, whatever carries their data.
//!
//! A control socket proves the job's secret, sets the link up, and by closing tells of the peer's
//! end. A rank that closes one for any other reason says so first, and the pair may then connect
//! afresh. Only the progress thread uses them, so no call of the application's waits for a
//! handshake.

mod address;
mod dial;
#[cfg(any(test, fuzzing))]
pub(crate) mod fuzz;
mod line;
mod message;
mod network;
mod socket;
#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::CStr;
use std::io;
use std::sync::Arc;
use std::time::{Duration, Instant};

pub use self::address::{Address, Callers, Porch, PortChoice};
use self::dial::{Dial, Step};
pub use self::line::Identity;
use self::line::{Line, Offer, Progress};
pub use self::message::Message;
pub use self::network::Network;
use self::network::Route;
use self::socket::Listener;
pub use self::socket::{Socket, stream_fault};
use super::AnyLink;
use crate::error::{Fault, OsError, PathCause, PathFailure};
use crate::secret::Proof;
use crate::settings::TransportKind;
use crate::sys::poller::{Bell, Poller};
use crate::sys::stream::{Stream, Traffic};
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

    /// There is no link to `peer`, and none is being made. Unless the fault
    /// [is final](Fault::is_final), either end may connect again.
    fn disconnected(&self, peer: Rank, fault: Fault);
}

/// Our dealings with a peer.
#[derive(Default)]
struct Contact {
    /// The subscriber waits for a link. This rests while there is a line that counts.
    dial: Option<Box<Dial>>,
    /// The line that counts, on which the peer has proved the secret.
    line: Option<u64>,
    /// The subscriber has the link of that line.
    is_linked: bool,
    /// A final fault has been reported.
    has_ended: bool,
}

/// Something to look at again.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Reminder {
    Listener(u64),
    Dial(Rank),
    Trial(u64),
    DataSockets,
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
        let (contact, now) = (self.contacts.entry(peer).or_default(), Instant::now());
        if contact.dial.is_none() && !contact.is_linked && !contact.has_ended {
            let address = &self.me.addresses[peer as usize];
            let routes = self.me.network.routes(address);
            contact.dial = Some(Box::new(Dial::new(routes, address.is_near, self.me.timeout, now)));
            self.dial(peer, now, subscriber);
        }
    }

    /// Ends the connection to `peer`, whose link has failed.
    pub fn hang_up(&mut self, peer: Rank) {
        if let Some(token) = self.take_linked_line(peer) {
            self.abandon(token, false);
            // Its dialer calls again.
            self.close_crossed(peer);
        }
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
                Reminder::DataSockets => self.check_data_sockets(now, subscriber),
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

    fn contact(&mut self, peer: Rank) -> &mut Contact {
        self.contacts.entry(peer).or_default()
    }

    /// Has a line `act`, and does what follows from that.
    fn step(
        &mut self,
        token: u64,
        act: impl FnOnce(&mut Line, &Identity) -> Result<Progress, Fault>,
        subscriber: &impl Subscriber,
    ) {
        let Some((line, peer)) = self.lines.get_mut(&token) else { return };
        let (was_connecting, progress) = (line.is_connecting(), act(line, &self.me));
        if line.has_unsent() {
            self.reminders.insert(Reminder::Trial(token), Instant::now() + RESUME_AFTER);
        }
        match (progress, *peer) {
            (Ok(Progress::Continuing), Some(peer)) if was_connecting => {
                let now = Instant::now();
                self.contact(peer).dial.iter_mut().for_each(|dial| dial.connected(token, now));
            }
            (Ok(Progress::Proven), Some(peer)) => {
                self.adopt(peer, token);
                self.step(token, Line::offer, subscriber);
            }
            (Ok(Progress::Offered(offer)), Some(_)) => self.answer(token, offer, subscriber),
            (Ok(Progress::Offered(offer)), None) => self.consider(token, offer, subscriber),
            (Ok(Progress::Data { peer, proof }), _) => {
                self.deliver_data_socket(token, peer, &proof, subscriber);
            }
            (Ok(Progress::Trying), _) => self.remind(Reminder::Trial(token), RESUME_AFTER),
            (Ok(Progress::Linked(link)), Some(peer)) => {
                let is_unix = line.socket.is_unix();
                if link.name() == TransportKind::Tcp.c_name() && !is_unix {
                    self.watch_data_sockets(Instant::now());
                }
                let reason = self.me.reason_for(link.name(), peer, is_unix);
                let contact = self.contact(peer);
                (contact.dial, contact.is_linked) = (None, true);
                subscriber.connected(peer, link, reason);
            }
            (Ok(_), _) => {}
            (Err(fault), _) => self.line_failed(token, fault, subscriber),
        }
    }

    /// Does what the dial of `peer` wants, if there is one and it is not resting.
    fn dial(&mut self, peer: Rank, now: Instant, subscriber: &impl Subscriber) {
        self.reminders.remove(&Reminder::Dial(peer));
        while let Contact { dial: Some(dial), line: None, .. } = self.contact(peer) {
            match dial.step(now) {
                Step::Call(route) => {
                    let called = self.call(peer, route);
                    self.contact(peer).dial.iter_mut().for_each(|it| it.called(route, called, now));
                }
                Step::Expire(token) => self.expire(peer, token, now),
                Step::Unanswered(target) => log!(
                    Warn,
                    "{target} has accepted a connection for rank {peer}, and has not answered \
                     within PHOTON_TIMEOUT: that rank is stopped, or another program has the port"
                ),
                Step::Wait(until) => {
                    return self.reminders.extend(until.map(|at| (Reminder::Dial(peer), at)));
                }
                Step::GiveUp(fault) => {
                    if let Some(account) = dial.account(now) {
                        log!(Warn, "no address of rank {peer} leads to it{account}");
                    }
                    self.end(peer, fault, subscriber);
                }
            }
        }
    }

    fn call(&mut self, peer: Rank, route: Route) -> Result<u64, Fault> {
        let socket = match route {
            Route::Unix => Socket::Unix(unix::Socket::connect(
                &self.me.addresses[peer as usize].socket_name(),
            )?),
            Route::Tcp { source, target, .. } => {
                Socket::tcp(Stream::dial(source, target, Traffic::Control)?, target)
            }
        };
        let token = self.open(Line::dialed(socket, &self.me, peer)?, Some(peer))?;
        let watched = self.poller.want_writable(&self.lines[&token].0.socket, token, true);
        Ok(watched.map(|()| token).inspect_err(|_| self.close(token))?)
    }

    /// This thread may have been held up, and so have missed how the call went.
    fn expire(&mut self, peer: Rank, token: u64, now: Instant) {
        let outcome = match &self.lines[&token].0.socket {
            Socket::Tcp { stream, .. } => stream.has_connected().map_err(Fault::from),
            Socket::Unix(_) => Ok(true),
        };
        let Some(dial) = &mut self.contact(peer).dial else { return };
        if outcome == Ok(true) {
            return dial.connected(token, now);
        }
        let fault = outcome.err().unwrap_or(Fault::Connect(OsError(libc::ETIMEDOUT)));
        dial.call_failed(token, fault, now);
        self.close(token);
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

    /// Decides between an offer on a new line and the line that we have with that peer.
    fn consider(&mut self, token: u64, offer: Offer, subscriber: &impl Subscriber) {
        self.strangers.remove(&token);
        let peer = offer.peer;
        let Contact { line: current, has_ended, .. } = *self.contact(peer);
        match current.map(|current| self.lines[&current].0.their_serial) {
            _ if has_ended => self.turn_away(token),
            // It crossed the current line, and its dialer has closed it since.
            Some(Some(serial)) if offer.serial < serial => self.close(token),
            // When both ends have made offers, the lower rank's line counts. The other is left
            // unanswered rather than closed, so that its dialer still learns of our death.
            Some(None) if self.me.rank < peer => {
                self.close_crossed(peer);
                self.crossed.insert(peer, (token, offer));
            }
            _ => {
                // The peer has given up on the current line, perhaps during an outage.
                if let Some(current) = self.take_linked_line(peer) {
                    self.abandon(current, false);
                    self.report_end(peer, Fault::Dropped, subscriber);
                }
                self.answer(token, offer, subscriber);
            }
        }
    }

    fn answer(&mut self, token: u64, offer: Offer, subscriber: &impl Subscriber) {
        self.adopt(offer.peer, token);
        self.lines.get_mut(&token).expect("the offer came on this line").1 = Some(offer.peer);
        self.step(token, |line, me| line.answer(me, offer), subscriber);
    }

    /// Makes `token` the line that counts, and closes the others that we have opened to `peer`.
    fn adopt(&mut self, peer: Rank, token: u64) {
        self.reminders.remove(&Reminder::Dial(peer));
        let contact = self.contact(peer);
        let calls = contact.dial.as_mut().map(|dial| dial.suspend(token, Instant::now()));
        if let Some(earlier) = contact.line.replace(token).filter(|&earlier| earlier != token) {
            self.abandon(earlier, false);
        }
        calls.into_iter().flatten().for_each(|call| self.close(call));
    }

    fn turn_away(&mut self, token: u64) {
        self.lines[&token].0.decline(OsError(libc::ECONNABORTED));
        self.close(token);
    }

    fn deliver_data_socket(
        &mut self,
        token: u64,
        peer: Rank,
        proof: &Proof,
        subscriber: &impl Subscriber,
    ) {
        let socket = self.take(token).and_then(|line| line.socket.into_stream());
        if let (Some(socket), Some(tcp)) = (socket, self.me.transports.tcp())
            && tcp.deliver(peer, proof, socket)
            && let Some(line) = self.contact(peer).line
        {
            self.step(line, Line::resume, subscriber);
        }
    }

    fn watch_data_sockets(&mut self, now: Instant) {
        let period = (self.me.timeout / 8).max(Duration::from_millis(50));
        self.reminders.entry(Reminder::DataSockets).or_insert(now + period);
    }

    /// The control socket of such a peer still works, or it would have failed first.
    fn check_data_sockets(&mut self, now: Instant, subscriber: &impl Subscriber) {
        let stalled = self.me.transports.tcp().map(|tcp| tcp.stalled_links(now));
        for (peer, failure @ PathFailure { cause, .. }) in stalled.into_iter().flatten() {
            if let Some(token) = self.take_linked_line(peer) {
                self.abandon(token, cause == PathCause::BlackHole);
                self.end(peer, failure.into(), subscriber);
            }
        }
        self.watch_data_sockets(now);
    }

    fn line_failed(&mut self, token: u64, fault: Fault, subscriber: &impl Subscriber) {
        let (line, peer) = &self.lines[&token];
        let (fault, offered) = (line.own_failure.unwrap_or(fault), line.offered);
        if let Some(error) = fault.as_our_error() {
            line.decline(error);
        }
        let Some(peer) = *peer else {
            self.close(token);
            self.crossed.retain(|_, (line, _)| *line != token);
            return log!(Debug, "dropped a connection: {fault}");
        };
        self.abandon(token, false);
        let (contact, now) = (self.contact(peer), Instant::now());
        let was_proven = contact.line.take_if(|line| *line == token).is_some();
        if was_proven && (contact.is_linked || matches!(fault, Fault::Protocol(_))) {
            return self.end(peer, fault, subscriber);
        }
        log!(Debug, "a connection with rank {peer} has failed: {fault}");
        match &mut contact.dial {
            Some(dial) if was_proven && !may_pass(fault, offered) => dial.give_up(token, fault),
            Some(dial) => dial.call_failed(token, fault, now),
            None => {}
        }
        match self.crossed.remove(&peer) {
            Some((token, offer)) => self.answer(token, offer, subscriber),
            None => self.dial(peer, now, subscriber),
        }
    }

    /// Reports that there is no link to `peer`, whose line is closed, and forgets the attempt.
    fn end(&mut self, peer: Rank, fault: Fault, subscriber: &impl Subscriber) {
        *self.contact(peer) = Contact { has_ended: fault.is_final(), ..Contact::default() };
        self.close_crossed(peer);
        self.report_end(peer, fault, subscriber);
    }

    fn report_end(&self, peer: Rank, fault: Fault, subscriber: &impl Subscriber) {
        self.me.transports.tcp().into_iter().for_each(|tcp| tcp.discard_unsent(peer));
        subscriber.disconnected(peer, fault);
    }

    /// Forgets the line that counts, if the subscriber has its link.
    fn take_linked_line(&mut self, peer: Rank) -> Option<u64> {
        let contact = self.contact(peer);
        std::mem::take(&mut contact.is_linked).then(|| contact.line.take())?
    }

    fn close_crossed(&mut self, peer: Rank) {
        if let Some((token, _)) = self.crossed.remove(&peer) {
            self.close(token);
        }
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

    /// Closes a line whose other end may have a link, and must not take us for dead.
    fn abandon(&mut self, token: u64, is_black_hole: bool) {
        self.lines.get(&token).into_iter().for_each(|(line, _)| line.abandon(is_black_hole));
        self.close(token);
    }

    fn close(&mut self, token: u64) {
        // A child that is about to `exec` may hold the socket for a while yet.
        self.take(token).into_iter().for_each(|line| line.socket.hang_up());
    }

    fn take(&mut self, token: u64) -> Option<Line> {
        self.strangers.remove(&token);
        self.reminders.remove(&Reminder::Trial(token));
        let (line, _) = self.lines.remove(&token)?;
        self.poller.remove(&line.socket);
        Some(line)
    }
}

impl Drop for Switchboard {
    fn drop(&mut self) {
        // A peer that sees its line close and calls again must be refused.
        self.listeners.clear();
        self.lines.values().for_each(|(line, _)| line.socket.hang_up());
    }
}

/// Whether a handshake that ended with `fault`, after we had `offered` a transport, is worth repeating.
fn may_pass(fault: Fault, offered: Option<TransportKind>) -> bool {
    // What an adapter lacks is nearly always locked memory, whose limit does not change.
    let is_adapter = matches!(offered, Some(TransportKind::Verbs | TransportKind::Fabric));
    matches!(fault, Fault::Died | Fault::Dropped | Fault::Path(_))
        || (fault.is_shortage() && !is_adapter)
}
