//! How the two ends of a new socket prove a secret to each other, and say who they are.
//!
//! ```text
//! listener                      dialer
//!   Preamble, Challenge      ->
//!                            <-  Preamble, Hello
//!   Welcome, or Refused      ->
//! ```
//!
//! The dialer proves the secret first, so a stranger who calls learns nothing to test guesses
//! against. Both proofs cover both ends' nonces, so they are of no use on another connection.

use std::mem;

use zerocopy::IntoBytes;

use super::message::{Message, Preamble};
use super::socket::Socket;
use crate::error::{Fault, HandshakeFailure, OsError};
use crate::secret::{Nonce, Secret};
use crate::sys::random;

const DIALER: &[u8] = b"dialer";
const LISTENER: &[u8] = b"listener";

/// What one end proves, and what it says of itself.
#[derive(Clone)]
pub struct Credentials {
    secret: Secret,
    has_secret: bool,
    /// The id of the [`Session`] whose key the secret is, or 0.
    session: u64,
    introduction: Vec<u8>,
}

impl Credentials {
    /// Credentials for one `purpose`, which both ends must name alike. With no `secret`, they admit
    /// anybody who has none either.
    pub fn new(secret: Option<&Secret>, purpose: &[&[u8]], introduction: &[u8]) -> Self {
        Self {
            secret: secret.unwrap_or(&Secret::new(b"")).derive(purpose),
            has_secret: secret.is_some(),
            session: 0,
            introduction: introduction.to_vec(),
        }
    }
}

/// What the two ends of an authenticated socket share, and nobody else knows. With it the dialer
/// can open a *follow-up*: another socket that the listener knows to be from the same process.
#[derive(Clone)]
pub struct Session(Credentials);

impl Session {
    fn new(secret: &Secret, nonces: &[Nonce; 2]) -> Self {
        let secret = secret.derive(&[b"session", nonces.as_bytes()]);
        let id =
            u64::from_le_bytes(*secret.prove(&[b"id"]).first_chunk().expect("a proof is long"));
        Self(Credentials { secret, has_secret: true, session: id | 1, introduction: Vec::new() })
    }

    pub fn id(&self) -> u64 {
        self.0.session
    }

    pub fn credentials(&self) -> &Credentials {
        &self.0
    }
}

/// A socket whose other end has proved the secret.
pub struct Authenticated {
    /// Nothing beyond the handshake has been read from it.
    pub socket: Socket,
    /// What the other end says of itself.
    pub introduction: Vec<u8>,
    pub(super) session: Session,
    /// The id of the session that it follows up, if it does.
    pub(super) follows: Option<u64>,
}

/// What this end waits for.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Stage {
    Connection,
    Preamble,
    Challenge,
    Hello,
    Welcome,
}

/// The result of one step of a handshake.
#[expect(clippy::large_enum_variant, reason = "one exists at a time, while connecting")]
pub enum Progress {
    Waiting,
    /// The dialer's socket has connected.
    Connected,
    /// The dialer has proved itself, so the listener may be counting on this connection.
    Committed,
    /// The handshake is over. It gives the other end's introduction, and the credentials that it
    /// has proved.
    Done(Vec<u8>, Credentials),
}

/// A handshake that is under way.
pub struct Handshake {
    pub socket: Socket,
    is_dialer: bool,
    stage: Stage,
    /// The dialer's nonce and the listener's.
    nonces: [Nonce; 2],
}

impl Handshake {
    /// Starts the dialer's side, on a socket that has yet to connect.
    pub fn dial(socket: Socket) -> Result<Self, Fault> {
        let nonces = [random::bytes()?, Nonce::default()];
        Ok(Self { socket, is_dialer: true, stage: Stage::Connection, nonces })
    }

    /// Starts the listener's side, by sending the challenge.
    pub fn accept(socket: Socket) -> Result<Self, Fault> {
        let nonce = random::bytes()?;
        Self::open(&socket, &Message::Challenge { nonce })?;
        Ok(Self {
            socket,
            is_dialer: false,
            stage: Stage::Preamble,
            nonces: [Nonce::default(), nonce],
        })
    }

    /// Tells a caller why it cannot be served.
    pub fn decline(socket: &Socket, error: OsError) {
        let _ = Self::open(socket, &Message::Decline(error));
    }

    fn open(socket: &Socket, first: &Message<'_>) -> Result<(), Fault> {
        socket.send_raw(&[Preamble::OURS.as_bytes(), &first.encode()].concat(), &[])
    }

    fn send(&self, message: &Message<'_>) -> Result<(), Fault> {
        self.socket.send_raw(&message.encode(), &[])
    }

    /// Takes one step, once the socket is ready. `credentials` gives ours for a session's id, which
    /// is 0 unless a caller names one.
    pub fn advance<'a>(
        &mut self,
        credentials: impl Fn(u64) -> Option<&'a Credentials>,
    ) -> Result<Progress, Fault> {
        if self.stage == Stage::Connection {
            if !self.socket.is_unix() {
                self.socket.stream().check_connected()?;
            }
            self.stage = Stage::Preamble;
            // If the listener has hung up already, reading will tell why.
            let _ = self.socket.send_raw(Preamble::OURS.as_bytes(), &[]);
            return Ok(Progress::Connected);
        }
        if self.stage == Stage::Preamble {
            let Some(bytes) = self.socket.receive_raw(size_of::<Preamble>())? else {
                Preamble::check_start(self.socket.partial())?;
                return Ok(Progress::Waiting);
            };
            Preamble::check(&bytes)?;
            self.stage = if self.is_dialer { Stage::Challenge } else { Stage::Hello };
        }
        let Some(bytes) = self.socket.receive()? else { return Ok(Progress::Waiting) };
        let usual = credentials(0).expect("each end has credentials");
        match (mem::replace(&mut self.stage, Stage::Welcome), Message::decode(&bytes)?) {
            (_, Message::Decline(error)) => Err(Fault::Declined(error)),
            (Stage::Challenge, Message::Challenge { nonce }) => {
                self.nonces[1] = nonce;
                let Credentials { secret, session, introduction, .. } = usual;
                let proof = secret.prove(&[DIALER, self.nonces.as_bytes(), introduction]);
                let hello = Message::Hello {
                    nonce: self.nonces[0],
                    session: *session,
                    proof,
                    introduction,
                };
                self.send(&hello).map(|()| Progress::Committed)
            }
            (Stage::Hello, Message::Hello { nonce, session, proof, introduction: theirs }) => {
                self.nonces[0] = nonce;
                let is_proved = |it: &&Credentials| {
                    it.secret.verify(&[DIALER, self.nonces.as_bytes(), theirs], &proof)
                };
                let Some(ours @ Credentials { secret, introduction, .. }) =
                    credentials(session).filter(is_proved)
                else {
                    let _ = self.send(&Message::Refused { has_secret: usual.has_secret });
                    return Err(HandshakeFailure::WrongSecret.into());
                };
                let proof = secret.prove(&[LISTENER, self.nonces.as_bytes(), introduction]);
                self.send(&Message::Welcome { proof, introduction })?;
                Ok(Progress::Done(theirs.to_vec(), ours.clone()))
            }
            (Stage::Welcome, Message::Welcome { proof, introduction }) => {
                match usual.secret.verify(&[LISTENER, self.nonces.as_bytes(), introduction], &proof)
                {
                    true => Ok(Progress::Done(introduction.to_vec(), usual.clone())),
                    false => Err(HandshakeFailure::WrongSecret.into()),
                }
            }
            (Stage::Welcome, Message::Refused { has_secret }) => {
                Err(Fault::from(match (usual.has_secret, has_secret) {
                    (false, true) => HandshakeFailure::WantsSecret,
                    (true, false) => HandshakeFailure::HasNoSecret,
                    _ => HandshakeFailure::WrongSecret,
                }))
            }
            _ => Err(Fault::Protocol("it spoke out of turn")),
        }
    }

    /// The outcome of [`Progress::Done`].
    pub fn finish(self, introduction: Vec<u8>, proved: &Credentials) -> Authenticated {
        let session = Session::new(&proved.secret, &self.nonces);
        let follows = Some(proved.session).filter(|&id| id != 0);
        Authenticated { socket: self.socket, introduction, session, follows }
    }
}
