//! A worker's listeners, dialers and control sockets, and which socket counts for each peer.

use std::collections::BTreeMap;
use std::io;
use std::time::{Duration, Instant};

use super::acceptor::{Acceptor, Admission, Arrival};
use super::data_socket::DataSocketWatch;
use super::dial::Dial;
use super::dialer::{Dialer, Outcome, Target};
use super::greeting::{Credentials, Greeted};
use super::message::Message;
use super::negotiation::{Negotiation, Offer, Plan, Progress, Role};
use super::network::{Prospect, Route};
use super::timers::Timers;
use super::{Notice, Subscriber, Tokens};
use crate::error::{Fault, OsError, PathCause};
use crate::settings::TransportKind;
use crate::sys::stream::{Listener, Traffic};
use crate::transport::{AnyChannel, SocketNeed};
use crate::{PeerId, log};

/// How often a path that is being tried is looked at.
const RESUME_AFTER: Duration = Duration::from_millis(1);

/// Names one of a worker's acceptors.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct ListenerId(u64);

/// What a dialer is for.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Purpose {
    Peer(PeerId),
    /// Another socket for the line with this token.
    FollowUp(u64),
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Timer {
    Dialer(Purpose),
    /// The others are for the line with this token.
    Resume(u64),
    Deadline(u64),
    DataSocket(u64),
}

/// Our dealings with a peer.
#[derive(Default)]
struct Contact {
    /// How to connect it, while the subscriber waits for a channel.
    plan: Option<Plan>,
    /// The token of the line that counts.
    line: Option<u64>,
    /// The subscriber has the channel of that line.
    is_connected: bool,
    /// An offer that crossed a call of ours, and is answered only if that fails.
    crossed: Option<(u64, Offer)>,
    /// A final fault has been reported.
    has_ended: bool,
}

/// A *line* is a greeted socket. It is known by the token that the poller reports it by.
struct Line {
    negotiation: Negotiation,
    watch: DataSocketWatch,
}

/// Opens, accepts and watches one worker's connections.
pub struct Wireup {
    tokens: Tokens,
    acceptors: BTreeMap<ListenerId, Acceptor>,
    last_listener: u64,
    dialers: BTreeMap<Purpose, Dialer>,
    lines: BTreeMap<u64, Line>,
    /// The sessions that may be followed up, each with its line and its key.
    sessions: BTreeMap<u64, (u64, Credentials)>,
    contacts: BTreeMap<PeerId, Contact>,
    timers: Timers<Timer>,
}

impl Wireup {
    /// The owner of the poller passes these `tokens` to [`handle`](Self::handle).
    pub fn new(tokens: Tokens) -> Self {
        let (acceptors, dialers, lines, sessions, contacts) = Default::default();
        Self {
            tokens,
            acceptors,
            last_listener: 0,
            dialers,
            lines,
            sessions,
            contacts,
            timers: Timers::new(),
        }
    }

    /// Starts accepting on `sockets`.
    pub fn listen(
        &mut self,
        sockets: Vec<Listener>,
        credentials: Credentials,
        admission: Admission,
    ) -> io::Result<ListenerId> {
        let acceptor = Acceptor::new(self.tokens.clone(), sockets, credentials, admission)?;
        self.last_listener += 1;
        self.acceptors.insert(ListenerId(self.last_listener), acceptor);
        Ok(ListenerId(self.last_listener))
    }

    /// See [`Acceptor::set_paused`].
    pub fn set_paused(&mut self, listener: ListenerId, is_paused: bool) {
        self.acceptors.get_mut(&listener).into_iter().for_each(|it| it.set_paused(is_paused));
    }

    /// Gives a listener's ports up.
    pub fn stop_listening(&mut self, listener: ListenerId) {
        self.acceptors.remove(&listener);
    }

    /// Connects to a rank, unless that has begun already. One that `is_near` is known to be in our
    /// network namespace.
    pub fn connect(&mut self, peer: PeerId, (target, is_near): (Target, bool), plan: Plan) {
        let (contact, timeout) = (self.contacts.entry(peer).or_default(), plan.timeout);
        if contact.plan.is_none() && !contact.is_connected && !contact.has_ended {
            contact.plan = Some(plan);
            let dial = |routes| Dial::persistent(routes, is_near, timeout, Instant::now());
            let mut dialer = Dialer::new(self.tokens.clone(), target, dial);
            if contact.line.is_some() {
                dialer.pause();
            }
            self.add_dialer(Purpose::Peer(peer), dialer);
        }
    }

    /// Negotiates a channel to `peer`, over a socket that we have dialed.
    pub fn negotiate(
        &mut self,
        peer: PeerId,
        greeted: Greeted,
        plan: Plan,
        subscriber: &dyn Subscriber,
    ) {
        let role = plan.role;
        match self.open(Negotiation::new(peer, plan, greeted, true)) {
            Ok(token) => self.step(token, |line| line.offer_next(None, subscriber), subscriber),
            Err(fault) if role == Role::Endpoint => self.end(peer, fault, subscriber),
            Err(fault) => self.give_up_call(peer, fault, true, subscriber),
        }
    }

    /// Ends the connection to `peer`, whose channel has been given up with so many of its frames
    /// `applied`. That tells the peer just what it has lost.
    pub fn hang_up(&mut self, peer: PeerId, applied: u64) {
        if let Some(&Contact { is_connected: true, line, .. }) = self.contacts.get(&peer) {
            let line = line.and_then(|token| self.lines.get(&token));
            line.into_iter().for_each(|line| line.negotiation.tell(&Message::Applied(applied)));
            self.forget(peer);
        }
    }

    /// Ends all dealings with `peer`, and tells the subscriber nothing.
    pub fn forget(&mut self, peer: PeerId) {
        let contact = self.contacts.remove(&peer).unwrap_or_default();
        self.remove_dialer(Purpose::Peer(peer));
        contact.line.into_iter().for_each(|token| self.abandon(token, false));
        // Its dialer calls again.
        contact.crossed.into_iter().for_each(|(token, _)| self.close(token));
    }

    /// Closes every socket, as the end of the process would.
    pub fn shut_down(&mut self) {
        // A peer that sees its line close and calls again must be refused.
        self.acceptors.clear();
        self.dialers.clear();
        self.contacts.clear();
        while let Some(&token) = self.lines.keys().next() {
            self.close(token);
        }
    }

    /// When [`attend`](Self::attend) next has something to do.
    pub fn next_due(&self) -> Option<Instant> {
        self.acceptors.values().filter_map(Acceptor::next_due).chain(self.timers.next_due()).min()
    }

    /// Does what was put off until `now`.
    pub fn attend(&mut self, now: Instant, subscriber: &dyn Subscriber) {
        while let Some((id, arrival)) =
            self.acceptors.iter_mut().find_map(|(&id, it)| Some((id, it.attend(now)?)))
        {
            self.arrive(id, arrival, subscriber);
        }
        for timer in self.timers.take_due(now) {
            match timer {
                Timer::Dialer(purpose) => {
                    self.run_dialer(purpose, |dialer| dialer.attend(now), subscriber)
                }
                Timer::Resume(token) => {
                    self.step(token, |line| line.resume(subscriber), subscriber)
                }
                Timer::Deadline(token) => self.step(token, |_| Err(Fault::Silent), subscriber),
                Timer::DataSocket(token) => self.check_data_socket(token, now, subscriber),
            }
        }
    }

    /// Sees to the socket that the poller has reported as `token`.
    pub fn handle(&mut self, token: u64, subscriber: &dyn Subscriber) {
        if self.lines.contains_key(&token) {
            self.step(token, |line| line.read(subscriber), subscriber);
        } else if let Some((&id, acceptor)) =
            self.acceptors.iter_mut().find(|(_, it)| it.has(token))
        {
            let arrival =
                acceptor.handle(token, |session| self.sessions.get(&session).map(|(_, key)| key));
            arrival.into_iter().for_each(|arrival| self.arrive(id, arrival, subscriber));
        } else if let Some((&purpose, _)) = self.dialers.iter().find(|(_, it)| it.has(token)) {
            self.run_dialer(purpose, |dialer| dialer.handle(token), subscriber);
        }
    }

    // Sockets that have just been greeted

    fn arrive(&mut self, listener: ListenerId, arrival: Arrival, subscriber: &dyn Subscriber) {
        let greeted = match arrival {
            Arrival::Greeted(greeted) => greeted,
            Arrival::TurnedAway(caller, why) => {
                return subscriber.notice(Notice::TurnedAway { listener, caller, why });
            }
            Arrival::Shortage(cause) => {
                return subscriber.notice(Notice::Shortage { listener, cause });
            }
        };
        if let Some(session) = greeted.follows {
            let token = self.sessions[&session].0;
            return self.add_socket(token, greeted, subscriber);
        }
        let Some((peer, plan)) = subscriber.admit(listener, &greeted) else { return };
        let (role, deadline) = (plan.role, Instant::now() + plan.timeout);
        let key = (greeted.session.id(), greeted.session.credentials().clone());
        match self.open(Negotiation::new(peer, plan, greeted, false)) {
            Ok(token) => {
                self.sessions.insert(key.0, (token, key.1));
                self.timers
                    .set(Timer::Deadline(token), (role == Role::Endpoint).then_some(deadline));
            }
            Err(fault) if role == Role::Endpoint => self.end(peer, fault, subscriber),
            Err(_) => {}
        }
    }

    fn add_dialer(&mut self, purpose: Purpose, dialer: Dialer) {
        self.timers.set(Timer::Dialer(purpose), dialer.next_due());
        self.dialers.insert(purpose, dialer);
    }

    fn remove_dialer(&mut self, purpose: Purpose) {
        self.timers.set(Timer::Dialer(purpose), None);
        self.dialers.remove(&purpose);
    }

    /// Has a dialer `act`, if it exists, and does what follows from that.
    fn run_dialer(
        &mut self,
        purpose: Purpose,
        act: impl FnOnce(&mut Dialer) -> Option<Outcome>,
        subscriber: &dyn Subscriber,
    ) {
        let Some(dialer) = self.dialers.get_mut(&purpose) else { return };
        let outcome = act(dialer);
        self.timers.set(Timer::Dialer(purpose), dialer.next_due());
        match (purpose, outcome) {
            (_, None) | (Purpose::FollowUp(_), Some(Outcome::Unanswered(_))) => {}
            (Purpose::Peer(peer), Some(Outcome::Greeted(greeted))) => {
                let plan =
                    self.contact(peer).plan.clone().expect("a peer that is dialed has a plan");
                self.negotiate(peer, greeted, plan, subscriber);
            }
            (Purpose::Peer(peer), Some(Outcome::Unanswered(address))) => {
                subscriber.notice(Notice::Unanswered { peer, address });
            }
            (Purpose::Peer(peer), Some(Outcome::Failed(fault))) => {
                let account = dialer.dial().account(Instant::now());
                account
                    .into_iter()
                    .for_each(|account| subscriber.notice(Notice::Unreachable { peer, account }));
                self.end(peer, fault, subscriber);
            }
            (Purpose::FollowUp(token), Some(Outcome::Greeted(greeted))) => {
                self.remove_dialer(purpose);
                self.add_socket(token, greeted, subscriber);
            }
            (Purpose::FollowUp(token), Some(Outcome::Failed(fault))) => {
                self.remove_dialer(purpose);
                // A listener that does not know the session has given the line up.
                let fault = if let Fault::Greeting(_) = fault { Fault::Dropped } else { fault };
                self.step(token, |line| line.offer_next(Some(fault), subscriber), subscriber);
            }
        }
    }

    /// Dials another socket for the line `token`.
    fn follow_up(&mut self, token: u64, need: SocketNeed) {
        let line = &self.lines[&token].negotiation;
        let route = match line.ends.filter(|_| need == SocketNeed::Data) {
            Some((ours, target)) => {
                Route::Tcp { source: Some(ours), target, prospect: Prospect::Likely }
            }
            None => Route::Unix,
        };
        let (unix_name, credentials) =
            (line.plan.unix_name.clone(), line.session.credentials().clone());
        let target = Target {
            routes: vec![route],
            unix_name,
            credentials,
            traffic: Traffic::Bulk,
            silence: None,
        };
        let dial = |routes| Dial::once(routes, line.plan.timeout, Instant::now());
        self.add_dialer(Purpose::FollowUp(token), Dialer::new(self.tokens.clone(), target, dial));
    }

    fn add_socket(&mut self, token: u64, greeted: Greeted, subscriber: &dyn Subscriber) {
        let tokens = self.tokens.clone();
        let add = |line: &mut Negotiation| {
            if !line.expects_socket() {
                return Err(Fault::Protocol("it has opened a socket out of turn"));
            }
            // The line's token must report whichever socket is its control socket now.
            tokens.poller().remove(&line.socket);
            line.add_socket(greeted.socket);
            tokens.poller().add(&line.socket, token)?;
            if line.dialed { line.offer_next(None, subscriber) } else { Ok(Progress::Continuing) }
        };
        self.step(token, add, subscriber);
    }

    // Lines

    fn contact(&mut self, peer: PeerId) -> &mut Contact {
        self.contacts.entry(peer).or_default()
    }

    /// A rank's call counts only from its first offer, since it may yet choose another route.
    fn open(&mut self, negotiation: Negotiation) -> Result<u64, Fault> {
        let watched = self.tokens.watch(&negotiation.socket).map_err(OsError::from);
        let token = watched
            .inspect_err(|&error| negotiation.tell(&Message::Decline(error)))
            .map_err(Fault::Connect)?;
        if negotiation.dialed || negotiation.plan.role == Role::Endpoint {
            self.contact(negotiation.peer).line = Some(token);
        }
        self.lines.insert(token, Line { negotiation, watch: DataSocketWatch::default() });
        Ok(token)
    }

    /// Has a line `act`, if it exists, and does what follows from that.
    fn step(
        &mut self,
        token: u64,
        act: impl FnOnce(&mut Negotiation) -> Result<Progress, Fault>,
        subscriber: &dyn Subscriber,
    ) {
        let Some(Line { negotiation: line, .. }) = self.lines.get_mut(&token) else { return };
        let progress = act(line);
        if line.has_unsent() || matches!(progress, Ok(Progress::Trying)) {
            self.timers.set(Timer::Resume(token), Some(Instant::now() + RESUME_AFTER));
        }
        match progress {
            Ok(Progress::Continuing | Progress::Trying) => {}
            Ok(Progress::Applied(frames)) => subscriber.applied(line.peer, frames),
            Ok(Progress::Doorbell) => subscriber.doorbell(line.peer),
            Ok(Progress::NeedsSocket(need)) => self.follow_up(token, need),
            Ok(Progress::Offered(offer)) => self.consider(token, offer, subscriber),
            Ok(Progress::Connected(channel)) => self.deliver(token, channel, subscriber),
            Err(fault) => self.fail(token, fault, subscriber),
        }
    }

    /// Decides between an offer on the line `token` and any other line that we have with that peer.
    fn consider(&mut self, token: u64, offer: Offer, subscriber: &dyn Subscriber) {
        let Negotiation { peer, plan: Plan { role, .. }, .. } = self.lines[&token].negotiation;
        let Contact { line, has_ended, is_connected, .. } = *self.contact(peer);
        let other = line.filter(|&other| other != token);
        match other.map(|other| self.lines[&other].negotiation.their_serial) {
            _ if has_ended => {
                self.lines[&token].negotiation.tell(&Message::Decline(OsError(libc::ECONNABORTED)));
                return self.close(token);
            }
            // It crossed the current line, and its dialer has closed it since.
            Some(Some(serial)) if offer.serial < serial => return self.close(token),
            // It is left unanswered rather than closed, so that its dialer still learns of our death.
            Some(None) if role == (Role::Rank { has_priority: true }) => {
                let earlier = self.contact(peer).crossed.replace((token, offer));
                return earlier.into_iter().for_each(|(earlier, _)| self.close(earlier));
            }
            // The peer has given up on the current line, perhaps during an outage.
            Some(_) if is_connected => self.end(peer, Fault::Dropped, subscriber),
            _ => other.into_iter().for_each(|other| self.abandon(other, false)),
        }
        self.contact(peer).line = Some(token);
        self.run_dialer(
            Purpose::Peer(peer),
            |dialer| {
                dialer.pause();
                None
            },
            subscriber,
        );
        self.step(token, |line| line.answer(offer, subscriber), subscriber);
    }

    fn deliver(&mut self, token: u64, channel: AnyChannel, subscriber: &dyn Subscriber) {
        let line = &self.lines[&token].negotiation;
        let Negotiation { peer, plan: Plan { role, timeout, .. }, .. } = *line;
        let is_local = line.socket.is_unix();
        if line.has_given_socket_away() {
            self.tokens.poller().remove(&line.socket);
        }
        if let Some(socket) = line.data_socket.as_ref().filter(|_| !is_local) {
            // A socket that has failed already shows that at its first use.
            let _ = DataSocketWatch::begin(socket, role, timeout);
            self.timers.set(
                Timer::DataSocket(token),
                Some(Instant::now() + DataSocketWatch::period(timeout)),
            );
        }
        self.sessions.remove(&line.session.id());
        self.timers.set(Timer::Deadline(token), None);
        self.remove_dialer(Purpose::Peer(peer));
        let contact = self.contact(peer);
        (contact.plan, contact.is_connected) = (None, true);
        subscriber.connected(peer, channel, is_local);
    }

    fn check_data_socket(&mut self, token: u64, now: Instant, subscriber: &dyn Subscriber) {
        let Some(Line { negotiation: line, watch }) = self.lines.get_mut(&token) else { return };
        let Some(cause) = watch.check(line, now) else {
            return self.timers.set(
                Timer::DataSocket(token),
                Some(now + DataSocketWatch::period(line.plan.timeout)),
            );
        };
        let (peer, fault) = (line.peer, line.socket.path_fault(cause));
        self.abandon(token, cause == PathCause::BlackHole);
        self.end(peer, fault, subscriber);
    }

    fn fail(&mut self, token: u64, fault: Fault, subscriber: &dyn Subscriber) {
        let line = &self.lines[&token].negotiation;
        // If we could not take the dialer's last offer, that is why it has hung up.
        let fault = line.last_failure.filter(|_| !line.dialed).unwrap_or(fault);
        fault.as_our_error().into_iter().for_each(|error| line.tell(&Message::Decline(error)));
        let (peer, role, may_pass) = (line.peer, line.plan.role, may_pass(fault, line.offered()));
        log!(Debug, "a connection with peer {peer} has failed: {fault}");
        self.abandon(token, false);
        let contact = self.contact(peer);
        contact.crossed.take_if(|(crossed, _)| *crossed == token);
        if contact.line.take_if(|line| *line == token).is_none() {
            return;
        }
        if contact.is_connected || role == Role::Endpoint || matches!(fault, Fault::Protocol(_)) {
            return self.end(peer, fault, subscriber);
        }
        self.give_up_call(peer, fault, may_pass, subscriber);
    }

    /// The line that counted has failed before it had a channel.
    fn give_up_call(
        &mut self,
        peer: PeerId,
        fault: Fault,
        may_pass: bool,
        subscriber: &dyn Subscriber,
    ) {
        let contact = self.contacts.entry(peer).or_default();
        let crossed = contact.crossed.take();
        match self.dialers.get_mut(&Purpose::Peer(peer)) {
            Some(dialer) => {
                dialer.note_failure(fault, may_pass);
                dialer.resume();
                self.timers.set(Timer::Dialer(Purpose::Peer(peer)), dialer.next_due());
            }
            None if crossed.is_none() => self.forget(peer),
            None => {}
        }
        crossed.into_iter().for_each(|(token, offer)| self.consider(token, offer, subscriber));
    }

    /// Reports that there is no channel to `peer`, and forgets the attempt to make one.
    fn end(&mut self, peer: PeerId, fault: Fault, subscriber: &dyn Subscriber) {
        self.forget(peer);
        if fault.is_final() {
            self.contact(peer).has_ended = true;
        }
        subscriber.disconnected(peer, fault);
    }

    /// Closes a line whose other end may have a channel, and must not take us for dead.
    fn abandon(&mut self, token: u64, is_black_hole: bool) {
        if let Some(Line { negotiation: line, .. }) = self.lines.get(&token) {
            line.tell(&Message::Abandon { is_black_hole });
            // What is still unsent is about to be reported as failed, so it must never arrive.
            line.data_socket
                .iter()
                .filter(|_| line.plan.role != Role::Endpoint)
                .for_each(|it| it.discard_on_close());
        }
        self.close(token);
    }

    fn close(&mut self, token: u64) {
        let Some(Line { negotiation: line, .. }) = self.lines.remove(&token) else { return };
        self.sessions.remove(&line.session.id());
        self.remove_dialer(Purpose::FollowUp(token));
        for timer in [Timer::Resume, Timer::Deadline, Timer::DataSocket] {
            self.timers.set(timer(token), None);
        }
        self.tokens.poller().remove(&line.socket);
        // A child that is about to `exec` may hold the socket for a while yet.
        line.socket.stream().hang_up();
    }
}

/// Whether a negotiation that ended with `fault`, after we had `offered` a transport, is worth repeating.
fn may_pass(fault: Fault, offered: Option<TransportKind>) -> bool {
    // What an adapter lacks is nearly always locked memory, whose limit does not change.
    let is_adapter = matches!(offered, Some(TransportKind::Verbs | TransportKind::Fabric));
    matches!(fault, Fault::Died | Fault::Dropped | Fault::Absent | Fault::Path(_))
        || (fault.is_shortage() && !is_adapter)
}
