//! A socket of either family that carries whole messages, each after its length.

use std::io::{self, ErrorKind};
use std::net::SocketAddr;
use std::os::fd::BorrowedFd;
use std::sync::Arc;

use crate::error::{Fault, PathCause, PathFailure};
use crate::sys::fd::forward_as_fd;
use crate::sys::stream::Stream;
use crate::sys::unix::Descriptors;

/// No message is longer.
const LONGEST: usize = 512;

const PREFIX: usize = size_of::<u16>();

/// A connection to a peer, or from somebody who may be one.
pub struct Socket {
    stream: Arc<Stream>,
    /// The other end, which the kernel forgets when the connection fails. A Unix socket has none.
    peer: Option<SocketAddr>,
    /// As much of the next message as has come.
    partial: Vec<u8>,
    /// The descriptors that have come with that message, or `None` if none are accepted now.
    descriptors: Option<Descriptors>,
}

impl Socket {
    pub(super) fn new(stream: Stream, peer: Option<SocketAddr>) -> Self {
        Self { stream: Arc::new(stream), peer, partial: Vec::new(), descriptors: None }
    }

    /// The connection, for use without messages.
    pub fn stream(&self) -> &Arc<Stream> {
        &self.stream
    }

    /// The other end, unless this is a Unix socket.
    pub fn peer(&self) -> Option<SocketAddr> {
        self.peer
    }

    pub(super) fn is_unix(&self) -> bool {
        self.peer.is_none()
    }

    /// The fault of this connection's path, if it has one.
    pub(super) fn path_fault(&self, cause: PathCause) -> Fault {
        self.peer.map_or(Fault::Dropped, |peer| PathFailure::new(peer, cause).into())
    }

    /// Only the peer's own kernel closes a connection in the orderly way. A reset may come from a
    /// firewall, or from a host that has given up on us during an outage.
    fn fault_of(&self, error: io::Error) -> Fault {
        let is_closed = self.is_unix() || error.kind() == ErrorKind::UnexpectedEof;
        match Fault::of_stream(error) {
            Fault::Died if !is_closed => self.path_fault(PathCause::Reset),
            Fault::Silent => self.path_fault(PathCause::Silent),
            other => other,
        }
    }

    /// Sends `bytes` as they are. The ends take turns with short messages, so there is always room.
    pub(super) fn send_raw(
        &self,
        bytes: &[u8],
        descriptors: &[BorrowedFd<'_>],
    ) -> Result<(), Fault> {
        let sent =
            self.stream.send_with(bytes, descriptors).map_err(|error| self.fault_of(error))?;
        if sent == bytes.len() {
            Ok(())
        } else {
            Err(Fault::Protocol("it does not read its socket"))
        }
    }

    /// The bytes that carry `message`.
    pub(super) fn framed(message: &[u8]) -> Vec<u8> {
        [&(message.len() as u16).to_le_bytes(), message].concat()
    }

    /// Reads until so many bytes of the next message have come, and says whether they have.
    fn fill(&mut self, len: usize) -> Result<bool, Fault> {
        let mut buffer = [0; LONGEST];
        while let Some(missing @ 1..) = len.checked_sub(self.partial.len()) {
            let received = match &mut self.descriptors {
                Some(descriptors) => self.stream.receive_with(&mut buffer[..missing], descriptors),
                None => self.stream.receive(&mut buffer[..missing]),
            };
            match received {
                Ok(count) => self.partial.extend(&buffer[..count]),
                Err(error) if error.kind() == ErrorKind::WouldBlock => return Ok(false),
                Err(error) => return Err(self.fault_of(error)),
            }
        }
        Ok(true)
    }

    /// As much of the next message as has come.
    pub(super) fn partial(&self) -> &[u8] {
        &self.partial
    }

    /// The next `len` bytes, if all have come.
    pub(super) fn receive_raw(&mut self, len: usize) -> Result<Option<Vec<u8>>, Fault> {
        Ok(self.fill(len)?.then(|| std::mem::take(&mut self.partial)))
    }

    /// The next message, if all of it has come. Nothing beyond it is read.
    pub(super) fn receive(&mut self) -> Result<Option<Vec<u8>>, Fault> {
        if !self.fill(PREFIX)? {
            return Ok(None);
        }
        match usize::from(u16::from_le_bytes([self.partial[0], self.partial[1]])) {
            len @ ..=LONGEST => {
                Ok(self.receive_raw(PREFIX + len)?.map(|mut it| it.split_off(PREFIX)))
            }
            _ => Err(Fault::Protocol("its greeting is too long")),
        }
    }

    /// Gives the descriptors that have come, and says whether further ones are `wanted`. The kernel
    /// closes any that are not.
    pub(super) fn take_descriptors(&mut self, wanted: bool) -> Descriptors {
        let next = (wanted && self.is_unix()).then(Descriptors::new);
        std::mem::replace(&mut self.descriptors, next).unwrap_or_default()
    }
}

forward_as_fd!(Socket, stream);
