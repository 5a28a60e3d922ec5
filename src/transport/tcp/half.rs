//! Making a pair's data socket, along the path of its control socket.
//!
//! The end that listened for the one listens briefly for the other, on a port of its own. Each end
//! shows a proof that is good for this pair's handshake alone.

use std::collections::VecDeque;
use std::io::{self, ErrorKind};
use std::net::{Ipv6Addr, SocketAddr};
use std::os::fd::BorrowedFd;
use std::sync::Arc;
use std::time::Instant;

use zerocopy::little_endian::U16;
use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::Tcp;
use super::link::TcpLink;
use crate::error::{Fault, OsError};
use crate::secret::{self, Proof};
use crate::sys::interfaces;
use crate::sys::stream::{Listener, Stream};
use crate::sys::unix::Descriptors;
use crate::transport::{AnyLink, HalfLink, Introduction};

/// The most connections that may be waiting to show their proof.
const MOST_CALLERS: usize = 8;

#[derive(Clone, Copy, Default, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Door {
    host: [u8; 16],
    port: U16,
}

/// A connection, and as much of its proof as has come.
struct Caller(Stream, Vec<u8>);

impl Caller {
    /// Says whether all of the proof has come. Nothing beyond it is read.
    fn check(&mut self, expected: &Proof) -> Result<bool, Fault> {
        let mut buffer = Proof::default();
        match self.0.receive(&mut buffer[self.1.len()..]) {
            Ok(len) => self.1.extend(&buffer[self.1.len()..][..len]),
            Err(error) if error.kind() == ErrorKind::WouldBlock => {}
            Err(error) => return Err(refused(error)),
        }
        match <&Proof>::try_from(&self.1[..]) {
            Ok(shown) if secret::are_equal(shown, expected) => Ok(true),
            Ok(_) => Err(Fault::Protocol("it does not know the job's secret")),
            Err(_) => Ok(false),
        }
    }

    fn show(&self, proof: &Proof) -> Result<(), Fault> {
        // A new connection has room for it.
        self.0.send(proof).map(drop).map_err(refused)
    }
}

/// Only the control socket can tell that the peer has died.
fn refused(error: io::Error) -> Fault {
    Fault::Connect(if error.kind() == ErrorKind::UnexpectedEof {
        OsError(libc::ECONNRESET)
    } else {
        error.into()
    })
}

enum Stage {
    Listening(Listener, VecDeque<Caller>),
    /// With the time by which it must have connected.
    Connecting(Caller, Instant),
    Proving(Caller),
}

pub struct Half {
    hub: Arc<Tcp>,
    with: Introduction,
    door: Door,
    stage: Option<Stage>,
}

impl Half {
    pub fn new(hub: Arc<Tcp>, with: Introduction) -> io::Result<Self> {
        if with.dialed {
            return Ok(Self { hub, with, door: Door::default(), stage: None });
        }
        let host = with.hosts.map_or(hub.local_host, |(ours, _)| ours);
        let listener = Listener::bind(host)?;
        let door = Door { host: interfaces::as_ipv6(host).octets(), port: listener.port()?.into() };
        Ok(Self { hub, with, door, stage: Some(Stage::Listening(listener, VecDeque::new())) })
    }

    /// The socket, once both ends have shown their proofs.
    fn advance(&mut self) -> Result<Option<Stream>, Fault> {
        let [dialers, listeners] = &self.with.proofs;
        self.stage = match self.stage.take() {
            Some(Stage::Listening(listener, mut callers)) => {
                for _ in 0..MOST_CALLERS {
                    match listener.accept() {
                        Ok(stream) => callers.push_back(Caller(stream, Vec::new())),
                        Err(error) if error.kind() == ErrorKind::WouldBlock => break,
                        Err(error) => {
                            // The caller is to hear the cause before it is cut off.
                            self.stage = Some(Stage::Listening(listener, callers));
                            return Err(refused(error));
                        }
                    }
                }
                let mut undecided = VecDeque::new();
                for mut caller in callers {
                    match caller.check(dialers) {
                        Ok(true) => return caller.show(listeners).map(|()| Some(caller.0)),
                        Ok(false) => undecided.push_back(caller),
                        Err(_) => {}
                    }
                }
                undecided.drain(..undecided.len().saturating_sub(MOST_CALLERS));
                Some(Stage::Listening(listener, undecided))
            }
            Some(Stage::Connecting(caller, _)) if caller.0.has_connected().map_err(refused)? => {
                caller.show(dialers)?;
                Some(Stage::Proving(caller))
            }
            Some(Stage::Connecting(_, deadline)) if Instant::now() > deadline => {
                return Err(Fault::Connect(OsError(libc::ETIMEDOUT)));
            }
            Some(Stage::Proving(mut caller)) => match caller.check(listeners)? {
                true => return Ok(Some(caller.0)),
                false => Some(Stage::Proving(caller)),
            },
            unchanged => unchanged,
        };
        Ok(None)
    }
}

impl HalfLink for Half {
    fn describe(&self) -> (&[u8], Vec<BorrowedFd<'_>>) {
        (self.door.as_bytes(), Vec::new())
    }

    fn join(&mut self, theirs: &[u8], _: Descriptors) -> Result<(), Fault> {
        let door = Door::read_from_bytes(theirs)
            .map_err(|_| Fault::Protocol("its half of the link is malformed"))?;
        if self.with.dialed {
            let (source, host) = self.with.hosts.unzip();
            let target = SocketAddr::new(
                host.unwrap_or(Ipv6Addr::from(door.host).to_canonical()),
                door.port.get(),
            );
            let caller = Caller(Stream::dial(source, target).map_err(refused)?, Vec::new());
            self.stage = Some(Stage::Connecting(caller, Instant::now() + self.hub.timeout));
        }
        Ok(())
    }

    fn complete(&mut self) -> Result<Option<AnyLink>, Fault> {
        let Some(socket) = self.advance()? else { return Ok(None) };
        Ok(Some(AnyLink::Other(Box::new(TcpLink::new(self.hub.clone(), self.with.peer, socket)?))))
    }
}
