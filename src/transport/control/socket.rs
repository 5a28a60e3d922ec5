//! A control socket of either family, which carries whole messages.

use std::io;
use std::net::SocketAddr;
use std::os::fd::{AsFd, BorrowedFd};

use rustix::process::Pid;

use super::message::LONGEST;
use crate::error::{Fault, PathCause, PathFailure};
use crate::sys::stream::{self, Stream};
use crate::sys::unix::{self, Descriptors};

/// Over TCP each message follows its length.
const PREFIX: usize = size_of::<u16>();

pub enum Listener {
    Unix(unix::Listener),
    Tcp(stream::Listener),
}

impl Listener {
    /// The next connection, or `WouldBlock`.
    pub fn accept(&self) -> io::Result<Socket> {
        match self {
            Self::Unix(listener) => listener.accept().map(Socket::Unix),
            Self::Tcp(listener) => {
                let stream = listener.accept()?;
                // A caller that has gone already has no address.
                let peer = stream.peer().map_err(|_| io::ErrorKind::WouldBlock)?;
                Ok(Socket::tcp(stream, peer))
            }
        }
    }
}

/// A connection to a peer, or from somebody who may be one.
pub enum Socket {
    /// On this host.
    Unix(unix::Socket),
    /// Anywhere.
    Tcp {
        /// The connection.
        stream: Stream,
        /// Its other end, which the kernel forgets when it fails.
        peer: SocketAddr,
        /// As much of the next message as has come.
        partial: Vec<u8>,
    },
}

impl Socket {
    /// A connection whose other end is `peer`.
    pub fn tcp(stream: Stream, peer: SocketAddr) -> Self {
        Self::Tcp { stream, peer, partial: Vec::new() }
    }

    /// The TCP connection, for use without messages.
    pub fn into_stream(self) -> Option<Stream> {
        if let Self::Tcp { stream, .. } = self { Some(stream) } else { None }
    }

    /// The fault of this connection's path, if it has one.
    pub(super) fn path_fault(&self, cause: PathCause) -> Fault {
        match self {
            Self::Unix(_) => Fault::Dropped,
            Self::Tcp { peer, .. } => PathFailure::new(*peer, cause).into(),
        }
    }

    pub(super) fn is_unix(&self) -> bool {
        matches!(self, Self::Unix(_))
    }

    /// The ends take turns with short messages, so there is always room.
    pub fn send(&self, message: &[u8], descriptors: &[BorrowedFd<'_>]) -> Result<(), Fault> {
        match self {
            Self::Unix(socket) => Ok(socket.send(message, descriptors)?),
            Self::Tcp { stream, peer, .. } => Self::send_on(stream, *peer, message),
        }
    }

    /// [`send`](Self::send) on a bare connection to `peer`.
    pub fn send_on(stream: &Stream, peer: SocketAddr, message: &[u8]) -> Result<(), Fault> {
        let framed = [&(message.len() as u16).to_le_bytes(), message].concat();
        let whole = stream.send(&framed).map_err(|error| tcp_fault(error, peer))? == framed.len();
        if whole { Ok(()) } else { Err(Fault::Protocol("it does not read its socket")) }
    }

    /// The next message, if all of it has come. Nothing beyond it is read.
    pub fn receive(&mut self) -> Result<Option<(Vec<u8>, Descriptors)>, Fault> {
        let mut buffer = [0; LONGEST];
        match self {
            Self::Unix(socket) => match socket.receive(&mut buffer) {
                Ok((bytes, descriptors)) => Ok(Some((bytes.to_vec(), descriptors))),
                // A reset is reported ahead of the last messages, which may say why.
                Err(error)
                    if matches!(error.raw_os_error(), Some(libc::EAGAIN | libc::ECONNRESET)) =>
                {
                    Ok(None)
                }
                Err(error) => Err(error.into()),
            },
            Self::Tcp { stream, peer, partial } => loop {
                let len =
                    partial.first_chunk().map_or(0, |&prefix| u16::from_le_bytes(prefix).into());
                if len > LONGEST {
                    return Err(Fault::Protocol("its greeting is too long"));
                }
                if partial.len() == PREFIX + len {
                    return Ok(Some((
                        std::mem::take(partial).split_off(PREFIX),
                        Descriptors::new(),
                    )));
                }
                match stream.receive(&mut buffer[..PREFIX + len - partial.len()]) {
                    Ok(received) => partial.extend(&buffer[..received]),
                    Err(error) if error.kind() == io::ErrorKind::WouldBlock => return Ok(None),
                    Err(error) => return Err(tcp_fault(error, *peer)),
                }
            },
        }
    }

    pub(super) fn peer_process(&self) -> Option<Pid> {
        match self {
            Self::Unix(socket) => socket.peer_process(),
            Self::Tcp { .. } => None,
        }
    }

    pub(super) fn ends(&self) -> Result<Option<(SocketAddr, SocketAddr)>, Fault> {
        match self {
            Self::Unix(_) => Ok(None),
            Self::Tcp { stream, .. } => {
                stream.ends().map(Some).map_err(|_| self.path_fault(PathCause::Reset))
            }
        }
    }

    /// Ends the connection for both sides, whoever else holds this socket.
    pub fn hang_up(&self) {
        match self {
            Self::Unix(socket) => socket.hang_up(),
            Self::Tcp { stream, .. } => stream.hang_up(),
        }
    }
}

/// Only the peer's own kernel closes a connection in the orderly way. A reset may come from a
/// firewall, or from a host that has given up on us during an outage.
fn tcp_fault(error: io::Error, peer: SocketAddr) -> Fault {
    let is_closed = error.kind() == io::ErrorKind::UnexpectedEof;
    match stream_fault(error) {
        Fault::Died if !is_closed => PathFailure::new(peer, PathCause::Reset).into(),
        Fault::Silent => PathFailure::new(peer, PathCause::Silent).into(),
        other => other,
    }
}

/// What an error of an established TCP connection says of the peer.
pub fn stream_fault(error: io::Error) -> Fault {
    use io::ErrorKind::{
        ConnectionRefused, HostUnreachable, NetworkDown, NetworkUnreachable, PermissionDenied,
        TimedOut,
    };
    match error.kind() {
        TimedOut | HostUnreachable | NetworkUnreachable | NetworkDown => Fault::Silent,
        // Once its time is up, the kernel gives the last error that the network reported.
        ConnectionRefused | PermissionDenied => Fault::Silent,
        _ => error.into(),
    }
}

impl AsFd for Listener {
    fn as_fd(&self) -> BorrowedFd<'_> {
        match self {
            Self::Unix(listener) => listener.as_fd(),
            Self::Tcp(listener) => listener.as_fd(),
        }
    }
}

impl AsFd for Socket {
    fn as_fd(&self) -> BorrowedFd<'_> {
        match self {
            Self::Unix(socket) => socket.as_fd(),
            Self::Tcp { stream, .. } => stream.as_fd(),
        }
    }
}
