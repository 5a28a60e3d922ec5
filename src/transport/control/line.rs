//! One control socket, and the handshake that turns it into a link.

use std::io;
use std::os::fd::BorrowedFd;
use std::sync::Arc;

use super::message::{self, Message};
use crate::Rank;
use crate::error::{Fault, OsError};
use crate::secret::{Nonce, Secret};
use crate::sys::random;
use crate::sys::unix::{Descriptors, Socket};
use crate::transport::{AnyLink, HalfLink, Introduction, Transport};

/// What a handshake needs to know about this rank.
pub struct Identity {
    /// This rank.
    pub rank: Rank,
    /// The number of ranks.
    pub size: u32,
    /// The job's secret.
    pub secret: Secret,
    /// Makes the links.
    pub transport: Arc<dyn Transport>,
}

/// What both ends vouch for. It names both, so a proof is of no use on another connection.
#[derive(Clone, Copy)]
struct Transcript {
    dialer: (Rank, Nonce),
    listener: (Rank, Nonce),
}

impl Transcript {
    const DIALER: &[u8] = b"control dialer";
    const LISTENER: &[u8] = b"control listener";

    fn bytes(&self) -> Vec<u8> {
        let end = |(rank, nonce): (Rank, Nonce)| [&rank.to_le_bytes()[..], &nonce].concat();
        [end(self.dialer), end(self.listener)].concat()
    }
}

/// What we did last.
enum Stage {
    Dialed {
        peer: Rank,
        nonce: Nonce,
    },
    Offered(Box<dyn HalfLink>),
    Accepted,
    Challenged(Transcript),
    Answered(AnyLink),
    /// Nothing more is said: the line only waits for its end.
    Silent,
}

/// What came of reading from a line.
pub enum Progress {
    /// Nothing that concerns the switchboard.
    Continuing,
    /// A dialer has proved itself. The switchboard may [`Line::answer`] it.
    Offered(Offer),
    /// The handshake is complete.
    Linked(AnyLink),
}

/// A dialer's half of a link.
pub struct Offer {
    pub peer: Rank,
    half: Vec<u8>,
    descriptors: Descriptors,
}

pub struct Line {
    pub socket: Socket,
    stage: Stage,
}

/// A closed socket means that the peer has gone; any other error is our own.
fn fault_of(error: io::Error) -> Fault {
    use io::ErrorKind::{BrokenPipe, ConnectionReset, UnexpectedEof};
    match error.kind() {
        BrokenPipe | ConnectionReset | UnexpectedEof => Fault::Died,
        _ => Fault::Connect(error.into()),
    }
}

impl Line {
    /// Greets `peer` on a socket that we opened.
    pub fn dialed(socket: Socket, me: &Identity, peer: Rank) -> Result<Self, Fault> {
        let nonce = random::bytes().map_err(fault_of)?;
        let line = Self { socket, stage: Stage::Dialed { peer, nonce } };
        // If the listener has hung up already, reading will tell why.
        match line.send(&Message::Hello { from: me.rank, nonce }, &[]) {
            Ok(()) | Err(Fault::Died) => Ok(line),
            Err(fault) => Err(fault),
        }
    }

    /// Waits for a greeting on a socket that somebody else opened.
    pub fn accepted(socket: Socket) -> Self {
        Self { socket, stage: Stage::Accepted }
    }

    /// Whether we dialed, and the listener has made no link yet.
    pub fn can_redial(&self) -> bool {
        matches!(self.stage, Stage::Dialed { .. } | Stage::Offered(_))
    }

    /// Tells the other end why we give up.
    pub fn decline(&self, error: OsError) {
        let _ = self.send(&Message::Decline(error), &[]);
    }

    fn send(&self, message: &Message<'_>, descriptors: &[BorrowedFd<'_>]) -> Result<(), Fault> {
        self.socket.send(&message.encode(), descriptors).map_err(fault_of)
    }

    /// Reads one message, and replies to it.
    pub fn read(&mut self, me: &Identity) -> Result<Progress, Fault> {
        let mut buffer = [0; message::LONGEST];
        let (bytes, descriptors) = match self.socket.receive(&mut buffer) {
            // A reset is reported ahead of the last messages, which may say why.
            Err(error) if matches!(error.raw_os_error(), Some(libc::EAGAIN | libc::ECONNRESET)) => {
                return Ok(Progress::Continuing);
            }
            received => received.map_err(fault_of)?,
        };
        let message = Message::decode(bytes).map_err(Fault::Protocol)?;
        let unproven = Fault::Protocol("it does not know the job's secret");
        match (std::mem::replace(&mut self.stage, Stage::Silent), message) {
            (_, Message::Decline(error)) => return Err(Fault::Declined(error)),
            (Stage::Accepted, Message::Hello { from, nonce })
                if from < me.size && from != me.rank =>
            {
                let ours = random::bytes().map_err(fault_of)?;
                let transcript = Transcript { dialer: (from, nonce), listener: (me.rank, ours) };
                let proof = me.secret.prove(&[Transcript::LISTENER, &transcript.bytes()]);
                self.send(&Message::Challenge { nonce: ours, proof }, &[])?;
                self.stage = Stage::Challenged(transcript);
            }
            (Stage::Dialed { peer, nonce: ours }, Message::Challenge { nonce, proof }) => {
                let vouched =
                    Transcript { dialer: (me.rank, ours), listener: (peer, nonce) }.bytes();
                if !me.secret.verify(&[Transcript::LISTENER, &vouched], &proof) {
                    return Err(unproven);
                }
                let ours = self.prepare(me, peer)?;
                let (half, descriptors) = ours.describe();
                let proof = me.secret.prove(&[Transcript::DIALER, &vouched]);
                let sent = self.send(&Message::Offer { proof, half }, &descriptors);
                self.stage = Stage::Offered(ours);
                sent?;
            }
            (Stage::Challenged(transcript), Message::Offer { proof, half }) => {
                if !me.secret.verify(&[Transcript::DIALER, &transcript.bytes()], &proof) {
                    return Err(unproven);
                }
                let offer = Offer { peer: transcript.dialer.0, half: half.to_vec(), descriptors };
                return Ok(Progress::Offered(offer));
            }
            (Stage::Offered(mut ours), Message::Answer { half }) => {
                let link = ours.join(half, descriptors).map_err(fault_of)?;
                self.send(&Message::Ready, &[])?;
                return Ok(Progress::Linked(link));
            }
            (Stage::Answered(link), Message::Ready) => return Ok(Progress::Linked(link)),
            _ => return Err(Fault::Protocol("it spoke out of turn")),
        }
        Ok(Progress::Continuing)
    }

    /// Accepts an offer that came on this line.
    pub fn answer(&mut self, me: &Identity, offer: Offer) -> Result<(), Fault> {
        let mut ours = self.prepare(me, offer.peer)?;
        self.stage = Stage::Answered(ours.join(&offer.half, offer.descriptors).map_err(fault_of)?);
        let (half, descriptors) = ours.describe();
        self.send(&Message::Answer { half }, &descriptors)
    }

    fn prepare(&self, me: &Identity, peer: Rank) -> Result<Box<dyn HalfLink>, Fault> {
        let with = Introduction { peer, process: self.socket.peer_process() };
        me.transport.clone().prepare(with).map_err(fault_of)
    }
}

impl Drop for Line {
    fn drop(&mut self) {
        // A child that is about to `exec` may hold the socket for a while yet.
        self.socket.hang_up();
    }
}
