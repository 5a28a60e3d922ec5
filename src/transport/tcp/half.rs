//! Making a pair's data socket, along the path of its control socket.
//!
//! The end that dialed the one dials the other, to the same address and port, so a rank needs only
//! one port. Each end shows a proof that is good for this pair's handshake alone. If the control
//! socket is a Unix socket, the data socket is one too, and is passed over it.

use std::io;
use std::net::SocketAddr;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::time::Instant;

use super::Tcp;
use super::link::TcpLink;
use crate::error::{Fault, OsError, PathCause, PathFailure};
use crate::secret;
use crate::sys::retry::CONNECT_PATIENCE;
use crate::sys::stream::{Stream, Traffic};
use crate::sys::unix::Descriptors;
use crate::transport::control::{Message, Socket};
use crate::transport::{AnyLink, HalfLink, Introduction};

enum Stage {
    /// The dialer has yet to hear the listener's answer, or the link has been made.
    Idle,
    /// The listener waits for the control sockets' port to deliver the connection.
    Expecting(SocketAddr),
    /// The dialer's call to this address must connect by that time.
    Connecting(Stream, SocketAddr, Instant),
    /// The dialer waits for the listener's proof.
    Proving(Socket, SocketAddr),
    /// It needs no proof, having come over the control socket.
    Passed(Stream),
}

pub struct Half {
    hub: Arc<Tcp>,
    with: Introduction,
    stage: Stage,
    /// The dialer's end, if the listener has made both.
    theirs: Option<Stream>,
}

impl Half {
    pub fn new(hub: Arc<Tcp>, with: Introduction) -> io::Result<Self> {
        let (stage, theirs) = match with.hosts {
            _ if with.dialed => (Stage::Idle, None),
            Some((_, peer)) => {
                hub.expected.lock().insert(with.peer, (with.proofs[0], None));
                (Stage::Expecting(peer), None)
            }
            None => {
                let [ours, theirs] = local_pair()?;
                (Stage::Passed(ours), Some(theirs))
            }
        };
        Ok(Self { hub, with, stage, theirs })
    }

    fn link(&self, socket: Stream, address: Option<SocketAddr>) -> Result<TcpLink, Fault> {
        Ok(TcpLink::new(self.hub.clone(), self.with.peer, socket, address)?)
    }

    /// The link, once both ends have shown their proofs.
    fn advance(&mut self) -> Result<Option<TcpLink>, Fault> {
        let [dialers, listeners] = self.with.proofs;
        let shown = |proof| Message::Data { from: self.hub.rank, proof }.encode();
        self.stage = match std::mem::replace(&mut self.stage, Stage::Idle) {
            Stage::Passed(socket) => return self.link(socket, None).map(Some),
            Stage::Expecting(peer) => {
                let expected = &self.hub.expected;
                let arrived = expected.lock().get_mut(&self.with.peer).and_then(|it| it.1.take());
                let Some(socket) = arrived else {
                    self.stage = Stage::Expecting(peer);
                    return Ok(None);
                };
                // Our proof lets the dialer use the link, so nothing after it may fail.
                let link = self.link(socket, Some(peer))?;
                return Socket::send_on(link.socket(), peer, &shown(listeners))
                    .map(|()| Some(link));
            }
            Stage::Connecting(stream, target, deadline) => match stream.has_connected() {
                Ok(true) => {
                    Socket::send_on(&stream, target, &shown(dialers))?;
                    Stage::Proving(Socket::tcp(stream, target), target)
                }
                Ok(false) if Instant::now() <= deadline => {
                    Stage::Connecting(stream, target, deadline)
                }
                Ok(false) => return Err(PathFailure::new(target, PathCause::NoAnswer).into()),
                Err(error) => return Err(dialing_fault(error, target)),
            },
            Stage::Proving(mut socket, target) => match socket.receive() {
                Ok(None) => Stage::Proving(socket, target),
                Ok(Some((bytes, _))) => {
                    return match (Message::decode(&bytes), socket.into_stream()) {
                        (Ok(Message::Data { proof, .. }), Some(stream))
                            if secret::are_equal(&proof, &listeners) =>
                        {
                            self.link(stream, Some(target)).map(Some)
                        }
                        (Ok(Message::Decline(error)), _) => Err(Fault::Declined(error)),
                        _ => Err(PathFailure::new(target, PathCause::WrongProgram).into()),
                    };
                }
                // Only the control socket can tell that the peer has died.
                Err(Fault::Died) => return Err(PathFailure::new(target, PathCause::Reset).into()),
                Err(fault) => return Err(fault),
            },
            Stage::Idle => Stage::Idle,
        };
        Ok(None)
    }
}

fn dialing_fault(error: io::Error, target: SocketAddr) -> Fault {
    match OsError::from(error) {
        error if error.is_shortage() => Fault::Connect(error),
        error => PathFailure::new(target, PathCause::of_connecting(error)).into(),
    }
}

#[cfg(not(test))]
fn local_pair() -> io::Result<[Stream; 2]> {
    Stream::unix_pair()
}

/// The tests of links have no control socket, and are about how TCP behaves.
#[cfg(test)]
fn local_pair() -> io::Result<[Stream; 2]> {
    let listener = crate::sys::stream::Listener::bind(([127, 0, 0, 1], 0).into())?;
    let deadline = Instant::now() + std::time::Duration::from_secs(60);
    let dialer = Stream::connect(None, listener.address()?, Traffic::Bulk, deadline)?;
    crate::sys::tcp::wait_for(&listener, rustix::event::PollFlags::IN, deadline)?;
    Ok([listener.accept()?, dialer])
}

impl HalfLink for Half {
    fn describe(&self) -> (&[u8], Vec<BorrowedFd<'_>>) {
        (&[], self.theirs.iter().map(AsFd::as_fd).collect())
    }

    fn join(&mut self, _: &[u8], mut descriptors: Descriptors) -> Result<(), Fault> {
        self.stage = match self.with.hosts {
            _ if !self.with.dialed => return Ok(()),
            Some((source, target)) => {
                let stream = Stream::dial(Some(source.ip()), target, Traffic::Bulk);
                let stream = stream.map_err(|error| dialing_fault(error, target))?;
                Stage::Connecting(stream, target, Instant::now() + CONNECT_PATIENCE)
            }
            None => {
                let socket = descriptors.pop();
                Stage::Passed(socket.ok_or(Fault::Protocol("it has passed no socket"))?.into())
            }
        };
        Ok(())
    }

    fn complete(&mut self) -> Result<Option<AnyLink>, Fault> {
        Ok(self.advance()?.map(|link| AnyLink::Other(Box::new(link))))
    }
}

impl Drop for Half {
    fn drop(&mut self) {
        let mut expected = self.hub.expected.lock();
        if expected.get(&self.with.peer).is_some_and(|(proof, _)| *proof == self.with.proofs[0]) {
            expected.remove(&self.with.peer);
        }
    }
}
