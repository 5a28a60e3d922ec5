//! One connection between two ranks, which carries frames.

use std::io::{self, ErrorKind};
use std::net::IpAddr;
use std::sync::Arc;
use std::time::Instant;

use super::wire::Frame;
use crate::Rank;
use crate::sys::blocking;
use crate::sys::fd::forward_as_fd;
use crate::sys::stream::Stream;
use crate::wireup::Authenticated;

/// A connection, and what has been read from it ahead of need.
pub struct Connection {
    /// The rank at the other end.
    pub rank: Rank,
    /// Whether a frame has arrived. A caller may give a connection up until it has sent one.
    pub has_spoken: bool,
    stream: Arc<Stream>,
    unread: Vec<u8>,
}

impl Connection {
    /// Takes over the socket on which `rank` has proved the secret.
    pub fn new(rank: Rank, authenticated: &Authenticated) -> Self {
        let stream = authenticated.socket.stream().clone();
        Self { rank, has_spoken: false, stream, unread: Vec::new() }
    }

    /// The address of our end, unless that is of loopback or a Unix socket.
    pub fn local_address(&self) -> Option<IpAddr> {
        self.stream.hosts().ok().map(|(ours, _)| ours).filter(|ours| !ours.is_loopback())
    }

    /// Whether its addresses show that both ends are on one host.
    pub fn is_local(&self) -> bool {
        self.local_address().is_none() || self.stream.hosts().is_ok_and(|(a, b)| a == b)
    }

    /// Sends all of `bytes`.
    pub fn send(&self, bytes: &[u8], deadline: Instant) -> io::Result<()> {
        blocking::send_all(self, bytes, deadline)
    }

    /// The next frame, if all of it has arrived. Call it until it gives `None` before waiting.
    pub fn try_receive(&mut self) -> io::Result<Option<Frame>> {
        let mut buffer = [0; 4096];
        loop {
            if let Some((frame, length)) = Frame::decode(&self.unread) {
                self.unread.drain(..length);
                self.unread.shrink_to(2 * buffer.len());
                self.has_spoken = true;
                return Ok(Some(frame));
            }
            match self.stream.receive(&mut buffer) {
                Ok(received) => self.unread.extend(&buffer[..received]),
                Err(error) if error.kind() == ErrorKind::WouldBlock => return Ok(None),
                Err(error) if error.kind() == ErrorKind::UnexpectedEof => {
                    return Err(io::Error::new(error.kind(), "the connection was closed"));
                }
                Err(error) => return Err(error),
            }
        }
    }
}

forward_as_fd!(Connection, stream);
