//! One control socket, and the handshake that turns it into a link.
//!
//! Both ends prove the job's secret. The dialer then offers its transports one by one, best first,
//! until both ends have made a link by one and it has been seen to work.

use std::ffi::CStr;
use std::mem;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use super::address::Address;
use super::message::Message;
use super::network::Network;
use super::socket::Socket;
use crate::error::{Fault, OsError, PathCause};
use crate::secret::{Nonce, Proof, Secret};
use crate::settings::TransportKind;
use crate::sys::random;
use crate::sys::unix::Descriptors;
use crate::transport::{AnyLink, HalfLink, Introduction, Transports};
use crate::{Rank, log};

/// What a handshake needs to know about this rank and its job.
pub struct Identity {
    /// This rank.
    pub rank: Rank,
    /// The job's secret.
    pub secret: Secret,
    /// Where each rank listens.
    pub addresses: Box<[Address]>,
    /// The addresses that our sockets may use.
    pub network: Network,
    /// The time allowed for connecting, and for a host to be silent.
    pub timeout: Duration,
    /// They make the links.
    pub transports: Arc<Transports>,
}

impl Identity {
    /// Why `peer`, whose Unix socket `is_near` enough to answer, is reached by the transport `name`.
    pub fn reason_for(&self, name: &CStr, peer: Rank, is_near: bool) -> &'static CStr {
        let shm = TransportKind::Shm;
        let mut preferred = self.transports.iter().take_while(|it| it.kind().c_name() != name);
        match () {
            () if name == shm.c_name() => c"the two ranks are on one host",
            () if self.transports.shm().is_none() => {
                c"this rank has no shm: PHOTON_TRANSPORT leaves it out, or it could not be opened"
            }
            () if !self.addresses[peer as usize].has(shm) => {
                c"the peer has no shm: its PHOTON_TRANSPORT leaves it out, or it could not be opened"
            }
            () if !is_near => c"the peer is on another host, or in another network namespace",
            () if preferred.all(|it| it.kind() != shm) => c"PHOTON_TRANSPORT puts it before shm",
            () => c"shm failed, as PHOTON_LOG=info shows, or the peer's PHOTON_TRANSPORT puts it later",
        }
    }
}

/// What both ends vouch for. It names both, so a proof is of no use on another connection.
#[derive(Default)]
struct Transcript {
    dialer: (Rank, Nonce),
    listener: (Rank, Nonce),
}

impl Transcript {
    const DIALER: &[u8] = b"control dialer";
    const LISTENER: &[u8] = b"control listener";
    const DATA: [&[u8]; 2] = [b"data dialer", b"data listener"];

    fn bytes(&self) -> Vec<u8> {
        let end = |(rank, nonce): (Rank, Nonce)| [&rank.to_le_bytes()[..], &nonce].concat();
        [end(self.dialer), end(self.listener)].concat()
    }

    fn prove(&self, speaker: &[u8], me: &Identity) -> Proof {
        me.secret.prove(&[speaker, &self.bytes()])
    }

    fn verify(&self, speaker: &[u8], proof: &Proof, me: &Identity) -> Result<(), Fault> {
        let proven = me.secret.verify(&[speaker, &self.bytes()], proof);
        if proven { Ok(()) } else { Err(Fault::Protocol("it does not know the job's secret")) }
    }
}

/// Our half of the link that is being made.
struct Attempt {
    kind: TransportKind,
    half: Box<dyn HalfLink>,
}

/// What we did last. The first four are the dialer's.
enum Stage {
    Connecting,
    Greeted,
    Offered(Attempt),
    Trying(Attempt),
    Accepted,
    Challenged,
    /// The listener has its link once that works and the dialer is `ready`.
    Answered {
        attempt: Attempt,
        link: Option<AnyLink>,
        ready: bool,
    },
    /// Nothing more is said: the line only waits for its end.
    Silent,
}

/// What came of a step of the handshake.
pub enum Progress {
    /// Nothing that concerns the switchboard.
    Continuing,
    /// The listener has proved itself. The switchboard may have the line [`Line::offer`].
    Proven,
    /// A dialer has proved itself. The switchboard may [`Line::answer`] it.
    Offered(Offer),
    /// It is no control socket, but claims by `proof` to be the data socket of a handshake with `peer`.
    Data { peer: Rank, proof: Proof },
    /// A path is being tried, and the line must be [resumed](Line::resume) soon.
    Trying,
    /// The handshake is complete.
    Linked(AnyLink),
}

/// A dialer's half of a link.
pub struct Offer {
    pub peer: Rank,
    pub serial: u64,
    kind: TransportKind,
    half: Vec<u8>,
    descriptors: Descriptors,
}

pub struct Line {
    pub socket: Socket,
    stage: Stage,
    transcript: Transcript,
    /// A message that waits until its descriptors can go.
    unsent: Option<Vec<u8>>,
    /// Why we could not take the latest offer, which is the cause if the dialer then hangs up.
    pub own_failure: Option<Fault>,
    /// That of the peer's latest offer or answer on this line.
    pub their_serial: Option<u64>,
    /// The transport that we offered last.
    pub offered: Option<TransportKind>,
}

impl Line {
    /// A call to `peer`. It is [greeted](Self::greet) once the socket has connected.
    pub fn dialed(socket: Socket, me: &Identity, peer: Rank) -> Result<Self, Fault> {
        let transcript =
            Transcript { dialer: (me.rank, random::bytes()?), listener: (peer, Nonce::default()) };
        Ok(Self { stage: Stage::Connecting, transcript, ..Self::accepted(socket) })
    }

    /// Waits for a greeting on a socket that somebody else opened.
    pub fn accepted(socket: Socket) -> Self {
        Self {
            socket,
            stage: Stage::Accepted,
            transcript: Transcript::default(),
            unsent: None,
            own_failure: None,
            their_serial: None,
            offered: None,
        }
    }

    pub fn is_connecting(&self) -> bool {
        matches!(self.stage, Stage::Connecting)
    }

    /// Tells the other end why we give up.
    pub fn decline(&self, error: OsError) {
        let _ = self.send(&Message::Decline(error));
    }

    /// Tells the other end that the line is about to close, and that we have not ended.
    pub fn abandon(&self, is_black_hole: bool) {
        let _ = self.send(&Message::Abandon { is_black_hole });
    }

    fn send(&self, message: &Message<'_>) -> Result<(), Fault> {
        self.socket.send(&message.encode(), &[])
    }

    /// Sends the message that describes `half`. The kernel limits the descriptors that one user has
    /// in flight, so it may have to wait for other ranks to read theirs.
    fn send_half(&mut self, message: Vec<u8>, half: &dyn HalfLink) -> Result<(), Fault> {
        self.unsent = try_send(&self.socket, message, half)?;
        Ok(())
    }

    /// Whether it must be [resumed](Self::resume) for that.
    pub fn has_unsent(&self) -> bool {
        self.unsent.is_some()
    }

    fn watch_for_silence(&self, me: &Identity) -> Result<(), Fault> {
        match &self.socket {
            Socket::Tcp { stream, .. } => Ok(stream.watch_for_silence(me.timeout)?),
            Socket::Unix(_) => Ok(()),
        }
    }

    /// Opens the handshake of a call whose socket has connected, or has failed to.
    pub fn greet(&mut self, me: &Identity) -> Result<(), Fault> {
        if let Socket::Tcp { stream, .. } = &self.socket {
            stream.check_connected()?;
        }
        self.watch_for_silence(me)?;
        self.stage = Stage::Greeted;
        match self.send(&Message::Hello { from: me.rank, nonce: self.transcript.dialer.1 }) {
            // If the listener has hung up already, reading will tell why.
            Err(Fault::Died | Fault::Path(_)) => Ok(()),
            sent => sent,
        }
    }

    /// Reads one message, and replies to it.
    pub fn read(&mut self, me: &Identity) -> Result<Progress, Fault> {
        let Some((bytes, descriptors)) = self.socket.receive()? else {
            return Ok(Progress::Continuing);
        };
        let message = Message::decode(&bytes).map_err(Fault::Protocol)?;
        match (mem::replace(&mut self.stage, Stage::Silent), message) {
            (_, Message::Decline(error)) => Err(Fault::Declined(error)),
            (_, Message::Abandon { is_black_hole: false }) => Err(Fault::Dropped),
            (_, Message::Abandon { .. }) => Err(self.socket.path_fault(PathCause::BlackHole)),
            (Stage::Accepted, Message::Data { from, proof }) => {
                Ok(Progress::Data { peer: from, proof })
            }
            // A rank that has reached itself by mistake learns so from the proof.
            (Stage::Accepted, Message::Hello { from, nonce })
                if (from as usize) < me.addresses.len() =>
            {
                self.challenge(me, (from, nonce)).map(|()| Progress::Continuing)
            }
            (Stage::Greeted, Message::Challenge { nonce, proof }) => {
                self.transcript.listener.1 = nonce;
                self.transcript.verify(Transcript::LISTENER, &proof, me).map(|()| Progress::Proven)
            }
            (
                Stage::Challenged | Stage::Answered { .. },
                Message::Offer { proof, kind, serial, half },
            ) if self.transcript.dialer.0 != me.rank => {
                self.transcript.verify(Transcript::DIALER, &proof, me)?;
                let (peer, half) = (self.transcript.dialer.0, half.to_vec());
                Ok(Progress::Offered(Offer { peer, serial, kind, half, descriptors }))
            }
            (Stage::Offered(mut attempt), Message::Answer { serial, half }) => {
                self.their_serial = Some(serial);
                match attempt.half.join(half, descriptors) {
                    Ok(()) => self.try_path(me, attempt),
                    Err(fault) => self.offer_next(me, attempt, fault),
                }
            }
            (Stage::Offered(attempt) | Stage::Trying(attempt), Message::Pass { kind, error })
                if kind == attempt.kind =>
            {
                self.offer_next(me, attempt, Fault::Declined(error))
            }
            // Both ends gave that transport up at once.
            (stage @ Stage::Offered(_), Message::Pass { .. }) => {
                self.stage = stage;
                Ok(Progress::Continuing)
            }
            (Stage::Silent, Message::Pass { error, .. }) => Err(Fault::Declined(error)),
            (Stage::Answered { attempt, link, .. }, Message::Ready) => {
                self.await_path(attempt, link, true)
            }
            _ => Err(Fault::Protocol("it spoke out of turn")),
        }
    }

    /// Looks again at a path that is being tried.
    pub fn resume(&mut self, me: &Identity) -> Result<Progress, Fault> {
        if let (Some(message), Stage::Offered(attempt) | Stage::Answered { attempt, .. }) =
            (self.unsent.take(), &self.stage)
        {
            self.unsent = try_send(&self.socket, message, &*attempt.half)?;
        }
        match mem::replace(&mut self.stage, Stage::Silent) {
            Stage::Trying(attempt) => self.try_path(me, attempt),
            Stage::Answered { attempt, link, ready } => self.await_path(attempt, link, ready),
            stage => {
                self.stage = stage;
                Ok(Progress::Continuing)
            }
        }
    }

    fn challenge(&mut self, me: &Identity, dialer: (Rank, Nonce)) -> Result<(), Fault> {
        let nonce = random::bytes()?;
        self.transcript = Transcript { dialer, listener: (me.rank, nonce) };
        self.stage = Stage::Challenged;
        self.watch_for_silence(me)?;
        let proof = self.transcript.prove(Transcript::LISTENER, me);
        self.send(&Message::Challenge { nonce, proof })
    }

    /// Offers the best transport that both ends have.
    pub fn offer(&mut self, me: &Identity) -> Result<Progress, Fault> {
        self.offer_from(me, 0, Fault::NoPath)
    }

    fn offer_next(
        &mut self,
        me: &Identity,
        failed: Attempt,
        why: Fault,
    ) -> Result<Progress, Fault> {
        let Attempt { kind, half } = failed;
        drop(half);
        log!(Info, "{kind} does not reach rank {}: {why}", self.transcript.listener.0);
        let tried = me.transports.iter().take_while(|each| each.kind() != kind).count() + 1;
        self.offer_from(me, tried, why)
    }

    /// Gives the latest failure if no transport is left.
    fn offer_from(
        &mut self,
        me: &Identity,
        first: usize,
        mut why: Fault,
    ) -> Result<Progress, Fault> {
        let peer = self.transcript.listener.0;
        let is_possible = |&kind: &TransportKind| {
            me.addresses[peer as usize].has(kind)
                && (kind != TransportKind::Shm || self.socket.is_unix())
        };
        let kinds = me.transports.iter().skip(first).map(|each| each.kind());
        for kind in Vec::from_iter(kinds.filter(is_possible)) {
            self.offered = Some(kind);
            match me.transports.prepare(kind, self.introduce(me, peer, true)?) {
                Ok(ours) => {
                    let (half, _) = ours.describe();
                    let proof = self.transcript.prove(Transcript::DIALER, me);
                    let offer = Message::Offer { proof, kind, serial: next_serial(), half };
                    let sent = self.send_half(offer.encode(), &*ours);
                    self.stage = Stage::Offered(Attempt { kind, half: ours });
                    return sent.map(|()| Progress::Continuing);
                }
                Err(fault) => {
                    log!(Info, "{kind} does not reach rank {peer}: {fault}");
                    why = fault;
                }
            }
        }
        Err(why)
    }

    fn try_path(&mut self, me: &Identity, mut attempt: Attempt) -> Result<Progress, Fault> {
        match attempt.half.complete() {
            Ok(Some(link)) => self.send(&Message::Ready).map(|()| Progress::Linked(link)),
            Ok(None) => {
                self.stage = Stage::Trying(attempt);
                Ok(Progress::Trying)
            }
            Err(fault) => self.offer_next(me, attempt, fault),
        }
    }

    /// Accepts an offer that came on this line, or asks for another.
    pub fn answer(&mut self, me: &Identity, offer: Offer) -> Result<Progress, Fault> {
        let Offer { peer, serial, kind, half, descriptors } = offer;
        (self.own_failure, self.their_serial) = (None, Some(serial));
        let prepared = me.transports.prepare(kind, self.introduce(me, peer, false)?);
        match prepared.and_then(|mut ours| ours.join(&half, descriptors).map(|()| ours)) {
            Ok(ours) => {
                let answer = Message::Answer { serial: next_serial(), half: ours.describe().0 };
                self.send_half(answer.encode(), &*ours)?;
                self.await_path(Attempt { kind, half: ours }, None, false)
            }
            Err(fault) => self.pass(kind, fault),
        }
    }

    fn await_path(
        &mut self,
        mut attempt: Attempt,
        link: Option<AnyLink>,
        ready: bool,
    ) -> Result<Progress, Fault> {
        match link.map_or_else(|| attempt.half.complete(), |link| Ok(Some(link))) {
            Ok(Some(link)) if ready => Ok(Progress::Linked(link)),
            Ok(link) => {
                let progress = if link.is_some() { Progress::Continuing } else { Progress::Trying };
                self.stage = Stage::Answered { attempt, link, ready };
                Ok(progress)
            }
            Err(fault) if ready => Err(fault),
            Err(fault) => self.pass(attempt.kind, fault),
        }
    }

    fn pass(&mut self, kind: TransportKind, why: Fault) -> Result<Progress, Fault> {
        log!(Info, "{kind} does not reach rank {}: {why}", self.transcript.dialer.0);
        (self.stage, self.own_failure) = (Stage::Challenged, Some(why));
        let error = why.as_our_error().unwrap_or(OsError(libc::EPROTO));
        self.send(&Message::Pass { kind, error }).map(|()| Progress::Continuing)
    }

    fn introduce(&self, me: &Identity, peer: Rank, dialed: bool) -> Result<Introduction, Fault> {
        let proofs = Transcript::DATA.map(|speaker| self.transcript.prove(speaker, me));
        let (process, hosts) = (self.socket.peer_process(), self.socket.ends()?);
        Ok(Introduction { peer, process, dialed, hosts, proofs })
    }
}

fn next_serial() -> u64 {
    static SENT: AtomicU64 = AtomicU64::new(0);
    SENT.fetch_add(1, Relaxed)
}

/// Gives the message back if it is to be tried again.
fn try_send(
    socket: &Socket,
    message: Vec<u8>,
    half: &dyn HalfLink,
) -> Result<Option<Vec<u8>>, Fault> {
    match socket.send(&message, &half.describe().1) {
        Err(Fault::Connect(OsError(libc::ETOOMANYREFS))) => Ok(Some(message)),
        sent => sent.map(|()| None),
    }
}
