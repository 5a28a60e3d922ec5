//! How the two ends of an authenticated socket agree on a transport, and make a channel by it.
//!
//! The dialer offers its transports one by one, best first, until both ends have made a channel by
//! one and it has been seen to work. The socket then stays open as the *control socket*, unless the
//! channel has taken it over. If the channel fails while both ends live, it is [replaced](replacement).

mod replacement;

use std::mem;
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use self::replacement::Replacement;
use super::handshake::{Authenticated, Session};
use super::message::Message;
use super::socket::Socket;
use super::{Notice, Subscriber};
use crate::PeerId;
use crate::error::{Fault, OsError, PathCause};
use crate::settings::TransportKind;
use crate::sys::stream::Stream;
use crate::sys::unix::Descriptors;
use crate::transport::{AnyChannel, Connecting, Setup, SocketNeed, Transport};

/// How one peer is to be connected.
#[derive(Clone)]
pub struct Plan {
    /// The transports that both ends have, best first.
    pub transports: Vec<Arc<dyn Transport>>,
    /// The time allowed for connecting, and for the peer's host to be silent.
    pub timeout: Duration,
    /// How long a transport gets to show that its path works.
    pub trial: Duration,
    /// The name of the peer's Unix socket, or nothing.
    pub unix_name: String,
    /// What the peer is.
    pub role: Role,
}

/// The two kinds of peer.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Role {
    /// Either end may dial, and may do so again after a failure. If both do at once, the call of
    /// the one that `has_priority` counts. Data over TCP gets a socket of its own: a stopped rank
    /// lets that one's window fill, while the control socket still tells it from a silent host.
    Rank {
        /// It is true at exactly one of the two ends.
        has_priority: bool,
    },
    /// The client dials once. All it needs is that one socket, which passes any port forwarding.
    Endpoint,
}

/// Our end of the channel that is being made.
struct Attempt {
    kind: TransportKind,
    /// That of our offer or answer.
    serial: u64,
    connecting: Box<dyn Connecting>,
}

impl Attempt {
    fn failed(&self) -> Failed {
        let (path, has_next) = (self.connecting.path(), self.connecting.has_next_path());
        Failed { kind: self.kind, path, has_next }
    }
}

/// The parts of a [`Notice::TransportFailed`] that say what has failed.
struct Failed {
    kind: TransportKind,
    path: Option<String>,
    has_next: bool,
}

/// What we did last. The first four are the dialer's.
enum Stage {
    /// No transport has worked, and all are to be offered again at this time.
    Pausing(Instant),
    FollowingUp,
    Offered(Attempt),
    Trying(Attempt),
    AwaitingOffer,
    /// The listener has its channel once that works and the dialer `is_ready`.
    Answered {
        attempt: Attempt,
        channel: Option<AnyChannel>,
        is_ready: bool,
    },
    /// The channel is to be replaced, and we have yet to drop it.
    Suspending,
    /// We have dropped the channel, and wait for the peer to do so too.
    Suspended,
    /// The channel exists. Only doorbells and notices of closing are sent from here on.
    Finished,
}

/// The result of one step of a negotiation.
pub enum Progress {
    /// The caller has nothing to do.
    Continuing,
    /// The dialer needs a follow-up by the control socket's route, or by the peer's Unix socket.
    NeedsSocket(SocketNeed),
    /// The dialer has made an offer, which is for [`Negotiation::answer`].
    Offered(Offer),
    /// A path is being tried, and the negotiation must be [resumed](Negotiation::resume) soon.
    Trying,
    /// The channel is ready. If it replaces another, the peer has applied so many frames.
    Connected(AnyChannel, Option<u64>),
    /// The peer has written to its channel.
    Doorbell,
    /// See [`Message::Applied`].
    Applied(u64),
}

/// The dialer's end of a channel.
pub struct Offer {
    pub serial: u64,
    kind: TransportKind,
    description: Vec<u8>,
    descriptors: Descriptors,
}

/// One control socket, from its handshake to its end.
pub struct Negotiation {
    pub peer: PeerId,
    pub plan: Plan,
    pub socket: Socket,
    pub session: Session,
    pub dialed: bool,
    /// The two ends of the first socket, unless that is a Unix socket.
    pub ends: Option<(IpAddr, SocketAddr)>,
    /// The socket that a channel over TCP uses.
    pub data_socket: Option<Arc<Stream>>,
    /// The first socket, once a Unix socket has replaced it. It stays open for a while, or the peer
    /// could see it close before it has the new one.
    replaced: Option<Socket>,
    stage: Stage,
    began: Instant,
    /// How many of the plan's transports the dialer has given up on. or the listener has been
    /// offered.
    tried: usize,
    /// How many paths of the current one the dialer has given up on.
    path: u8,
    /// Why the latest transport failed. That is the cause if no other is left.
    pub last_failure: Option<Fault>,
    /// A message that waits until its descriptors can go.
    unsent: Option<Vec<u8>>,
    /// The serial number of the peer's latest offer or answer.
    pub their_serial: Option<u64>,
    /// The latest channel is of a kind that is replaced if it fails.
    may_replace: bool,
    replacement: Option<Replacement>,
}

/// Whether channels of this `kind` go through an adapter.
pub fn is_adapter(kind: TransportKind) -> bool {
    matches!(kind, TransportKind::Verbs | TransportKind::Fabric)
}

fn next_serial() -> u64 {
    static SENT: AtomicU64 = AtomicU64::new(0);
    SENT.fetch_add(1, Relaxed)
}

impl Negotiation {
    pub fn new(
        peer: PeerId,
        plan: Plan,
        Authenticated { mut socket, session, .. }: Authenticated,
        dialed: bool,
    ) -> Self {
        socket.take_descriptors(true);
        // A socket that has been reset has no addresses, and shows that at its first use.
        let ends = socket.stream().hosts().ok().map(|(ours, _)| ours).zip(socket.peer());
        if ends.is_some() {
            let _ = socket.stream().watch_for_silence(plan.timeout);
        }
        let (data_socket, replaced, tried, last_failure, unsent, their_serial) = Default::default();
        let stage = Stage::AwaitingOffer;
        Self {
            peer,
            plan,
            socket,
            session,
            dialed,
            ends,
            data_socket,
            replaced,
            stage,
            began: Instant::now(),
            tried,
            path: 0,
            last_failure,
            unsent,
            their_serial,
            may_replace: false,
            replacement: None,
        }
    }

    /// The transport that the dialer is trying, or has tried last.
    pub fn offered(&self) -> Option<TransportKind> {
        let transports = &self.plan.transports;
        transports.get(self.tried).or(transports.last()).map(|it| it.kind()).filter(|_| self.dialed)
    }

    /// Whether the channel has been made.
    pub fn is_finished(&self) -> bool {
        matches!(self.stage, Stage::Finished)
    }

    /// Whether the channel has taken the control socket over.
    pub fn has_given_socket_away(&self) -> bool {
        self.is_finished() && self.plan.role == Role::Endpoint && self.data_socket.is_some()
    }

    /// Whether it must be [resumed](Self::resume) soon, because a message could not go.
    pub fn has_unsent(&self) -> bool {
        self.unsent.is_some()
    }

    /// Sends a message whose loss does no harm.
    pub fn send_or_ignore(&self, message: &Message<'_>) {
        if !self.has_given_socket_away() {
            let _ = self.send(message);
        }
    }

    fn send(&self, message: &Message<'_>) -> Result<(), Fault> {
        self.socket.send_raw(&message.encode(), &[])
    }

    /// Sends the message that describes `connecting`. The kernel limits the descriptors that one
    /// user has in flight, so it may have to wait for other processes to read theirs.
    fn send_description(
        &mut self,
        message: Vec<u8>,
        connecting: &dyn Connecting,
    ) -> Result<(), Fault> {
        match self.socket.send_raw(&message, &connecting.describe().1) {
            Err(Fault::Connect(OsError(libc::ETOOMANYREFS))) => self.unsent = Some(message),
            sent => sent?,
        }
        Ok(())
    }

    /// Takes a follow-up. For a rank it is the data socket, and for an endpoint the Unix socket
    /// that replaces the control socket.
    pub fn add_socket(&mut self, mut socket: Socket) {
        if self.plan.role == Role::Endpoint {
            socket.take_descriptors(true);
            self.replaced = Some(mem::replace(&mut self.socket, socket));
        } else {
            self.data_socket = Some(socket.stream().clone());
        }
    }

    /// Whether the protocol allows a follow-up socket at this point.
    pub fn expects_socket(&self) -> bool {
        matches!(self.stage, Stage::AwaitingOffer | Stage::Answered { .. } | Stage::FollowingUp)
            && self.replaced.is_none()
    }

    /// Reads one message, and replies to it.
    pub fn read(&mut self, subscriber: &dyn Subscriber) -> Result<Progress, Fault> {
        let Some(bytes) = self.socket.receive()? else { return Ok(Progress::Continuing) };
        let descriptors = self.socket.take_descriptors(!self.is_finished());
        match (mem::replace(&mut self.stage, Stage::AwaitingOffer), Message::decode(&bytes)?) {
            (_, Message::Decline(error)) => Err(Fault::Declined(error)),
            (_, Message::Abandon { is_black_hole: false }) => {
                Err(self.give_up(Fault::Dropped, subscriber))
            }
            (_, Message::Abandon { .. }) => Err(self.socket.path_fault(PathCause::BlackHole)),
            (stage, Message::Replace(applied)) => {
                self.follow_replacement(stage, applied, subscriber)
            }
            (stage, Message::Applied(frames)) if self.has_had_channel(&stage) => {
                self.stage = stage;
                Ok(Progress::Applied(frames))
            }
            (stage, Message::Doorbell) if self.has_had_channel(&stage) => {
                self.stage = stage;
                Ok(Progress::Doorbell)
            }
            (
                Stage::AwaitingOffer | Stage::Answered { .. },
                Message::Offer { kind, serial, description },
            ) => Ok(Progress::Offered(Offer {
                serial,
                kind,
                description: description.to_vec(),
                descriptors,
            })),
            (Stage::Offered(mut attempt), Message::Answer { serial, description }) => {
                self.their_serial = Some(serial);
                match attempt.connecting.join(description, descriptors) {
                    Ok(()) => self.try_path(attempt, subscriber),
                    Err(fault) => self.give_up_on(attempt, fault, subscriber),
                }
            }
            (Stage::Offered(attempt) | Stage::Trying(attempt), Message::Pass { serial, error })
                if serial == attempt.serial =>
            {
                drop(attempt);
                self.offer_next(Some(Fault::Declined(error)), subscriber)
            }
            (Stage::Finished, Message::Pass { error, .. }) if !self.may_replace => {
                Err(Fault::Declined(error))
            }
            // Both ends gave that offer up at once, or else the listener is about to ask for a
            // replacement.
            (stage, Message::Pass { .. }) if self.dialed => {
                self.stage = stage;
                Ok(Progress::Continuing)
            }
            // The dialer has begun to use the channel, and that may be what made it fail.
            (Stage::AwaitingOffer, Message::Ready) if self.may_replace => {
                self.begin_replacement(None, subscriber)
            }
            (Stage::Answered { attempt, channel, .. }, Message::Ready) => {
                self.await_path(attempt, channel, true, subscriber)
            }
            _ => Err(Fault::Protocol("it spoke out of turn")),
        }
    }

    /// Looks again at a path that is being tried, or at a message that could not go.
    pub fn resume(&mut self, subscriber: &dyn Subscriber) -> Result<Progress, Fault> {
        let stage = mem::replace(&mut self.stage, Stage::AwaitingOffer);
        if let (Some(message), Stage::Offered(attempt) | Stage::Answered { attempt, .. }) =
            (self.unsent.take(), &stage)
        {
            self.send_description(message, &*attempt.connecting)?;
        }
        match stage {
            Stage::Suspending => self.suspend(subscriber),
            Stage::Pausing(until) => self.end_pause(until, subscriber),
            Stage::Trying(attempt) => self.try_path(attempt, subscriber),
            Stage::Answered { attempt, channel, is_ready } => {
                self.await_path(attempt, channel, is_ready, subscriber)
            }
            stage => {
                self.stage = stage;
                Ok(Progress::Continuing)
            }
        }
    }

    /// Offers the best transport that is left. If the current one has `failed`, that is left out.
    pub fn offer_next(
        &mut self,
        mut failed: Option<Fault>,
        subscriber: &dyn Subscriber,
    ) -> Result<Progress, Fault> {
        loop {
            if let Some(fault) = failed.take() {
                let kind = self.plan.transports[self.tried].kind();
                let has_next = self.skip_path();
                self.report(Failed { kind, path: None, has_next }, fault, subscriber);
            }
            let Some(transport) = self.plan.transports.get(self.tried).cloned() else {
                return self.pause_or_fail(subscriber);
            };
            let is_endpoint = self.plan.role == Role::Endpoint;
            match transport.socket_need() {
                SocketNeed::Local if self.socket.is_unix() => {}
                SocketNeed::Local if !is_endpoint || self.plan.unix_name.is_empty() => {
                    self.tried += 1;
                    continue;
                }
                SocketNeed::Data if is_endpoint || self.data_socket.is_some() => {}
                SocketNeed::None => {}
                need => {
                    self.stage = Stage::FollowingUp;
                    return Ok(Progress::NeedsSocket(need));
                }
            }
            match self.prepare(&transport, subscriber) {
                Ok(attempt) => {
                    let (description, _) = attempt.connecting.describe();
                    let offer =
                        Message::Offer { kind: attempt.kind, serial: attempt.serial, description };
                    self.send_description(offer.encode(), &*attempt.connecting)?;
                    self.stage = Stage::Offered(attempt);
                    return Ok(Progress::Continuing);
                }
                Err(fault) => failed = Some(fault),
            }
        }
    }

    /// Goes on to the transport's next path, or else to the next transport. Says whether the former.
    fn skip_path(&mut self) -> bool {
        self.path += 1;
        if self.path >= self.plan.transports[self.tried].paths() {
            (self.tried, self.path) = (self.tried + 1, 0);
        }
        self.path > 0
    }

    fn prepare(
        &mut self,
        transport: &Arc<dyn Transport>,
        subscriber: &dyn Subscriber,
    ) -> Result<Attempt, Fault> {
        let control = self.socket.stream().clone();
        // Only over verbs can an endpoint's access make its channel fail, which must then be replaced.
        let has_control_socket =
            self.plan.role != Role::Endpoint || transport.kind() == TransportKind::Verbs;
        match transport.socket_need() {
            SocketNeed::Local if !self.socket.is_unix() => return Err(Fault::NoPath),
            SocketNeed::Data if has_control_socket => {
                _ = self.data_socket.as_ref().ok_or(Fault::NoPath)?
            }
            SocketNeed::Data => self.data_socket = Some(control.clone()),
            SocketNeed::Local | SocketNeed::None => self.data_socket = None,
        }
        let (signal, poll_set) = subscriber.prepare(self.peer, transport)?;
        let doorbell = Message::Doorbell.encode();
        let setup = Setup {
            peer: self.peer,
            signal,
            poll_set,
            dialed: self.dialed,
            path: self.path,
            process: self.socket.is_unix().then(|| control.peer_process()).flatten(),
            local_address: self.ends.map(|(ours, _)| ours),
            trial: self.plan.trial,
            data_socket: self.data_socket.clone(),
            has_control_socket,
            // If the socket is full, the peer has unread doorbells that will wake it anyway.
            wake_peer: Arc::new(move || _ = control.send(&doorbell)),
        };
        self.may_replace = has_control_socket && is_adapter(transport.kind());
        Ok(Attempt {
            kind: transport.kind(),
            serial: next_serial(),
            connecting: transport.clone().prepare(setup)?,
        })
    }

    fn report(
        &mut self,
        Failed { kind, path, has_next }: Failed,
        why: Fault,
        subscriber: &dyn Subscriber,
    ) {
        // An endpoint's peer whose Unix socket is not here is merely on another host.
        if why != Fault::Absent || self.plan.role != Role::Endpoint {
            self.last_failure = Some(why);
            let notice = Notice::TransportFailed { peer: self.peer, kind, path, has_next, why };
            match &mut self.replacement {
                Some(replacement) => replacement.last_notice = Some(notice),
                None => subscriber.notice(notice),
            }
        }
    }

    fn give_up_on(
        &mut self,
        attempt: Attempt,
        why: Fault,
        subscriber: &dyn Subscriber,
    ) -> Result<Progress, Fault> {
        self.report(attempt.failed(), why, subscriber);
        drop(attempt);
        self.skip_path();
        self.offer_next(None, subscriber)
    }

    fn try_path(
        &mut self,
        mut attempt: Attempt,
        subscriber: &dyn Subscriber,
    ) -> Result<Progress, Fault> {
        match attempt.connecting.complete() {
            Ok(Some(channel)) => self.send(&Message::Ready).map(|()| self.finish(channel)),
            Ok(None) => {
                self.stage = Stage::Trying(attempt);
                Ok(Progress::Trying)
            }
            Err(fault) => self.give_up_on(attempt, fault, subscriber),
        }
    }

    /// Accepts an offer that came on this socket, or asks for another.
    pub fn answer(&mut self, offer: Offer, subscriber: &dyn Subscriber) -> Result<Progress, Fault> {
        let Offer { serial, kind, description, descriptors } = offer;
        // Each answer may pass a descriptor, which counts against our limit until it is read.
        self.tried += 1;
        if self.plan.role == Role::Endpoint && self.tried > TransportKind::ALL.len() {
            return Err(Fault::Protocol("it makes too many offers"));
        }
        (self.last_failure, self.their_serial) = (None, Some(serial));
        let transport = self.plan.transports.iter().find(|it| it.kind() == kind).cloned();
        let mut attempt =
            match transport.ok_or(Fault::NoPath).and_then(|it| self.prepare(&it, subscriber)) {
                Ok(attempt) => attempt,
                Err(fault) => {
                    let failed = Failed { kind, path: None, has_next: false };
                    return self.pass(failed, fault, subscriber);
                }
            };
        if let Err(fault) = attempt.connecting.join(&description, descriptors) {
            return self.pass(attempt.failed(), fault, subscriber);
        }
        let answer = Message::Answer {
            serial: attempt.serial,
            description: attempt.connecting.describe().0,
        };
        self.send_description(answer.encode(), &*attempt.connecting)?;
        self.await_path(attempt, None, false, subscriber)
    }

    fn await_path(
        &mut self,
        mut attempt: Attempt,
        channel: Option<AnyChannel>,
        is_ready: bool,
        subscriber: &dyn Subscriber,
    ) -> Result<Progress, Fault> {
        match channel.map_or_else(|| attempt.connecting.complete(), |channel| Ok(Some(channel))) {
            Ok(Some(channel)) if is_ready => Ok(self.finish(channel)),
            Ok(channel) => {
                let progress =
                    if channel.is_some() { Progress::Continuing } else { Progress::Trying };
                self.stage = Stage::Answered { attempt, channel, is_ready };
                Ok(progress)
            }
            Err(_) if is_ready && self.may_replace => {
                drop(attempt);
                self.begin_replacement(None, subscriber)
            }
            Err(fault) if is_ready => Err(fault),
            Err(fault) => self.pass(attempt.failed(), fault, subscriber),
        }
    }

    fn pass(
        &mut self,
        failed: Failed,
        why: Fault,
        subscriber: &dyn Subscriber,
    ) -> Result<Progress, Fault> {
        self.report(failed, why, subscriber);
        let error = why.as_our_error().unwrap_or(OsError(libc::EPROTO));
        let serial = self.their_serial.unwrap_or_default();
        self.send(&Message::Pass { serial, error }).map(|()| Progress::Continuing)
    }

    fn finish(&mut self, channel: AnyChannel) -> Progress {
        (self.stage, self.replaced, self.last_failure) = (Stage::Finished, None, None);
        self.path = 0;
        self.socket.take_descriptors(false);
        Progress::Connected(channel, self.replacement.take().and_then(|it| it.their_applied))
    }
}
