//! The connection manager: a worker's listeners, dialers and control sockets, and which socket
//! counts for each peer.

mod control_socket;

use std::collections::BTreeMap;
use std::io;
use std::time::Instant;

use crate::PeerId;
use crate::error::Fault;
use crate::sys::listener::Listener;
use crate::sys::stream::Traffic;
use crate::transport::SocketNeed;
use crate::wireup::acceptor::{Acceptor, Admission, Arrival};
use crate::wireup::dial_schedule::DialSchedule;
use crate::wireup::dialer::{Dialer, Outcome, Target};
use crate::wireup::handshake::{Authenticated, Credentials};
use crate::wireup::message::Message;
use crate::wireup::negotiation::{Negotiation, Offer, Plan, Progress, Role};
use crate::wireup::network::{Likelihood, Route};
use crate::wireup::stall_detector::StallDetector;
use crate::wireup::timers::Timers;
use crate::wireup::{Notice, Subscriber, Tokens};

/// Names one of a worker's acceptors.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct ListenerId(u64);

/// What a dialer is for.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Purpose {
    Peer(PeerId),
    /// Another socket for the control socket with this token.
    FollowUp(u64),
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Timer {
    Dialer(Purpose),
    /// This and the following are for the control socket with this token.
    Resume(u64),
    Deadline(u64),
    DataSocket(u64),
}

/// The state of the connection to one peer.
#[derive(Default)]
struct PeerState {
    /// How to connect it, while the subscriber waits for a channel.
    plan: Option<Plan>,
    /// The token of its current control socket. There can be another while both ends dial at once.
    control: Option<u64>,
    /// The subscriber has the channel of that control socket.
    is_connected: bool,
    /// An offer that the peer made while we were dialing it too. It is answered only if our own
    /// call fails.
    crossed: Option<(u64, Offer)>,
    /// A final fault has been reported.
    has_ended: bool,
}

/// An authenticated socket, over which a channel is negotiated and whose closing shows that the
/// peer has gone. It is identified by its poller token.
struct ControlSocket {
    negotiation: Negotiation,
    watch: StallDetector,
}

/// Opens, accepts and watches one worker's connections.
pub struct Wireup {
    tokens: Tokens,
    acceptors: BTreeMap<ListenerId, Acceptor>,
    last_listener: u64,
    dialers: BTreeMap<Purpose, Dialer>,
    controls: BTreeMap<u64, ControlSocket>,
    /// The sessions that may be followed up, each with its control socket and its key.
    sessions: BTreeMap<u64, (u64, Credentials)>,
    peers: BTreeMap<PeerId, PeerState>,
    timers: Timers<Timer>,
}

impl Wireup {
    /// The owner of the poller passes these `tokens` to [`handle`](Self::handle).
    pub fn new(tokens: Tokens) -> Self {
        let (acceptors, dialers, controls, sessions, peers) = Default::default();
        Self {
            tokens,
            acceptors,
            last_listener: 0,
            dialers,
            controls,
            sessions,
            peers,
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

    /// Closes a listener's sockets.
    pub fn stop_listening(&mut self, listener: ListenerId) {
        self.acceptors.remove(&listener);
    }

    /// Connects to a rank, unless that has begun already. One that `is_near` is known to be in our
    /// network namespace.
    pub fn connect(&mut self, peer: PeerId, (target, is_near): (Target, bool), plan: Plan) {
        #[cfg(test)]
        crate::testing::panic_point(crate::testing::Layer::Wireup);
        let (peer_state, timeout) = (self.peers.entry(peer).or_default(), plan.timeout);
        if peer_state.plan.is_none() && !peer_state.is_connected && !peer_state.has_ended {
            peer_state.plan = Some(plan);
            let dial = |routes| DialSchedule::persistent(routes, is_near, timeout, Instant::now());
            let mut dialer = Dialer::new(self.tokens.clone(), target, dial);
            if peer_state.control.is_some() {
                dialer.pause();
            }
            self.add_dialer(Purpose::Peer(peer), dialer);
        }
    }

    /// Negotiates a channel to `peer`, over a socket that we have dialed.
    pub fn negotiate(
        &mut self,
        peer: PeerId,
        authenticated: Authenticated,
        plan: Plan,
        subscriber: &dyn Subscriber,
    ) {
        let role = plan.role;
        match self.open(Negotiation::new(peer, plan, authenticated, true)) {
            Ok(token) => {
                self.step(token, |control| control.offer_next(None, subscriber), subscriber)
            }
            Err(fault) if role == Role::Endpoint => self.end(peer, fault, subscriber),
            Err(fault) => self.give_up_call(peer, fault, true, subscriber),
        }
    }

    /// Ends the connection to `peer`, whose channel has been given up with so many of its frames
    /// `applied`. That tells the peer just what it has lost.
    pub fn hang_up(&mut self, peer: PeerId, applied: u64) {
        if let Some(&PeerState { is_connected: true, control, .. }) = self.peers.get(&peer) {
            let control = control.and_then(|token| self.controls.get(&token));
            control
                .into_iter()
                .for_each(|control| control.negotiation.send_or_ignore(&Message::Applied(applied)));
            self.forget(peer);
        }
    }

    /// Makes another channel to `peer`, over the same control socket.
    pub fn replace_channel(&mut self, peer: PeerId, subscriber: &dyn Subscriber) {
        if let Some(token) = self.peers.get(&peer).and_then(|it| it.control) {
            self.step(token, |control| control.replace(subscriber), subscriber);
        }
    }

    /// Closes every socket to `peer`, and tells the subscriber nothing.
    pub fn forget(&mut self, peer: PeerId) {
        let peer_state = self.peers.remove(&peer).unwrap_or_default();
        self.remove_dialer(Purpose::Peer(peer));
        peer_state.control.into_iter().for_each(|token| self.abandon(token, false));
        // Its dialer calls again.
        peer_state.crossed.into_iter().for_each(|(token, _)| self.close(token));
    }

    /// Closes every socket, as the end of the process would.
    pub fn shut_down(&mut self) {
        // A peer that sees its control socket close and calls again must be refused.
        self.acceptors.clear();
        self.dialers.clear();
        self.peers.clear();
        while let Some(&token) = self.controls.keys().next() {
            self.close(token);
        }
    }

    /// When [`handle_timers`](Self::handle_timers) next has something to do.
    pub fn next_due(&self) -> Option<Instant> {
        self.acceptors.values().filter_map(Acceptor::next_due).chain(self.timers.next_due()).min()
    }

    /// Runs the timers that are due by `now`.
    pub fn handle_timers(&mut self, now: Instant, subscriber: &dyn Subscriber) {
        while let Some((id, arrival)) =
            self.acceptors.iter_mut().find_map(|(&id, it)| Some((id, it.handle_timers(now)?)))
        {
            self.handle_arrival(id, arrival, subscriber);
        }
        for timer in self.timers.take_due(now) {
            match timer {
                Timer::Dialer(purpose) => {
                    self.run_dialer(purpose, |dialer| dialer.handle_timers(now), subscriber)
                }
                Timer::Resume(token) => {
                    self.step(token, |control| control.resume(subscriber), subscriber)
                }
                Timer::Deadline(token) => self.step(token, |_| Err(Fault::Silent), subscriber),
                Timer::DataSocket(token) => self.check_data_socket(token, now, subscriber),
            }
        }
    }

    /// Handles the socket that the poller has reported as `token`.
    pub fn handle(&mut self, token: u64, subscriber: &dyn Subscriber) {
        if self.controls.contains_key(&token) {
            self.step(token, |control| control.read(subscriber), subscriber);
        } else if let Some((&id, acceptor)) =
            self.acceptors.iter_mut().find(|(_, it)| it.has(token))
        {
            let arrival =
                acceptor.handle(token, |session| self.sessions.get(&session).map(|(_, key)| key));
            arrival.into_iter().for_each(|arrival| self.handle_arrival(id, arrival, subscriber));
        } else if let Some((&purpose, _)) = self.dialers.iter().find(|(_, it)| it.has(token)) {
            self.run_dialer(purpose, |dialer| dialer.handle(token), subscriber);
        }
    }

    fn handle_arrival(
        &mut self,
        listener: ListenerId,
        arrival: Arrival,
        subscriber: &dyn Subscriber,
    ) {
        let authenticated = match arrival {
            Arrival::Authenticated(authenticated) => authenticated,
            Arrival::Rejected(caller, why) => {
                return subscriber.notice(Notice::Rejected { listener, caller, why });
            }
            Arrival::Shortage(cause) => {
                return subscriber.notice(Notice::Shortage { listener, cause });
            }
        };
        if let Some(session) = authenticated.follows {
            let token = self.sessions[&session].0;
            return self.add_socket(token, authenticated, subscriber);
        }
        let Some((peer, plan)) = subscriber.admit(listener, &authenticated) else { return };
        let (role, deadline) = (plan.role, Instant::now() + plan.timeout);
        let key = (authenticated.session.id(), authenticated.session.credentials().clone());
        match self.open(Negotiation::new(peer, plan, authenticated, false)) {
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

    /// Runs `act` on a dialer, if it exists, and handles the outcome.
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
            (Purpose::Peer(peer), Some(Outcome::Authenticated(authenticated))) => {
                let plan =
                    self.peer_state(peer).plan.clone().expect("a peer that is dialed has a plan");
                self.negotiate(peer, authenticated, plan, subscriber);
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
            (Purpose::FollowUp(token), Some(Outcome::Authenticated(authenticated))) => {
                self.remove_dialer(purpose);
                self.add_socket(token, authenticated, subscriber);
            }
            (Purpose::FollowUp(token), Some(Outcome::Failed(fault))) => {
                self.remove_dialer(purpose);
                // A listener that does not know the session has given the control socket up.
                let fault = if let Fault::Handshake(_) = fault { Fault::Dropped } else { fault };
                self.step(token, |control| control.offer_next(Some(fault), subscriber), subscriber);
            }
        }
    }

    /// Dials another socket for the control socket `token`.
    fn follow_up(&mut self, token: u64, need: SocketNeed) {
        let control = &self.controls[&token].negotiation;
        let route = match control.ends.filter(|_| need == SocketNeed::Data) {
            Some((ours, target)) => {
                Route::Tcp { source: Some(ours), target, likelihood: Likelihood::Likely }
            }
            None => Route::Unix,
        };
        let (unix_name, credentials) =
            (control.plan.unix_name.clone(), control.session.credentials().clone());
        let target = Target {
            routes: vec![route],
            unix_name,
            credentials,
            traffic: Traffic::Bulk,
            silence: None,
        };
        let dial = |routes| DialSchedule::once(routes, control.plan.timeout, Instant::now());
        self.add_dialer(Purpose::FollowUp(token), Dialer::new(self.tokens.clone(), target, dial));
    }

    fn add_socket(
        &mut self,
        token: u64,
        authenticated: Authenticated,
        subscriber: &dyn Subscriber,
    ) {
        let tokens = self.tokens.clone();
        let add = |control: &mut Negotiation| {
            if !control.expects_socket() {
                return Err(Fault::Protocol("it has opened a socket out of turn"));
            }
            // The control socket's token must report whichever socket is its control socket now.
            tokens.poller().remove(&control.socket);
            control.add_socket(authenticated.socket);
            tokens.poller().add(&control.socket, token)?;
            if control.dialed {
                control.offer_next(None, subscriber)
            } else {
                Ok(Progress::Continuing)
            }
        };
        self.step(token, add, subscriber);
    }
}
