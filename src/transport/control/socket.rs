//! A control socket of either family, which carries whole messages.

use std::io;
use std::net::IpAddr;
use std::os::fd::{AsFd, BorrowedFd};

use rustix::process::Pid;

use super::message::LONGEST;
use crate::error::Fault;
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
            Self::Tcp(listener) => listener.accept().map(Socket::from),
        }
    }
}

pub enum Socket {
    Unix(unix::Socket),
    /// With as much of the next message as has come.
    Tcp(Stream, Vec<u8>),
}

impl From<Stream> for Socket {
    fn from(stream: Stream) -> Self {
        Self::Tcp(stream, Vec::new())
    }
}

impl Socket {
    pub fn is_unix(&self) -> bool {
        matches!(self, Self::Unix(_))
    }

    /// The ends take turns with short messages, so there is always room.
    pub fn send(&self, message: &[u8], descriptors: &[BorrowedFd<'_>]) -> Result<(), Fault> {
        match self {
            Self::Unix(socket) => Ok(socket.send(message, descriptors)?),
            Self::Tcp(stream, _) => {
                let framed = [&(message.len() as u16).to_le_bytes(), message].concat();
                let whole = stream.send(&framed)? == framed.len();
                if whole { Ok(()) } else { Err(Fault::Protocol("it does not read its socket")) }
            }
        }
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
            Self::Tcp(stream, partial) => loop {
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
                    Err(error) => return Err(stream_fault(error)),
                }
            },
        }
    }

    pub fn peer_process(&self) -> Option<Pid> {
        match self {
            Self::Unix(socket) => socket.peer_process(),
            Self::Tcp(..) => None,
        }
    }

    pub fn hosts(&self) -> Option<(IpAddr, IpAddr)> {
        match self {
            Self::Unix(_) => None,
            Self::Tcp(stream, _) => stream.hosts().ok(),
        }
    }

    /// Ends the connection for both sides, whoever else holds this socket.
    pub fn hang_up(&self) {
        match self {
            Self::Unix(socket) => socket.hang_up(),
            Self::Tcp(stream, _) => stream.hang_up(),
        }
    }
}

/// What an error of an established TCP connection says of the peer.
pub fn stream_fault(error: io::Error) -> Fault {
    use io::ErrorKind::{HostUnreachable, NetworkDown, NetworkUnreachable, TimedOut};
    match error.kind() {
        TimedOut | HostUnreachable | NetworkUnreachable | NetworkDown => Fault::Silent,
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
            Self::Tcp(stream, _) => stream.as_fd(),
        }
    }
}
