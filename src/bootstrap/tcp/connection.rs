//! One connection, read in pieces whose length the reader decides.

use std::io::{self, ErrorKind};
use std::net::IpAddr;
use std::sync::Arc;
use std::time::Instant;

use rustix::event::PollFlags;
use zerocopy::FromBytes;

use crate::sys::blocking;
use crate::sys::fd::forward_as_fd;
use crate::sys::stream::Stream;

/// A connection and the part of a piece that has arrived so far.
pub struct Connection {
    stream: Arc<Stream>,
    partial: Vec<u8>,
}

impl Connection {
    /// Wraps a stream that does not block.
    pub fn new(stream: Arc<Stream>) -> Self {
        Self { stream, partial: Vec::new() }
    }

    /// The address of our end, unless that is of loopback or a Unix socket.
    pub fn local_address(&self) -> Option<IpAddr> {
        self.stream.hosts().ok().map(|(ours, _)| ours).filter(|ours| !ours.is_loopback())
    }

    /// Sends all of `bytes`.
    pub fn send(&self, bytes: &[u8], deadline: Instant) -> io::Result<()> {
        blocking::send_all(self, bytes, deadline)
    }

    /// The next `length` bytes, if all have arrived. If not, ask for the same length later.
    pub fn try_receive_bytes(&mut self, length: usize) -> io::Result<Option<Vec<u8>>> {
        let mut buffer = [0; 4096];
        while self.partial.len() < length {
            let wanted = (length - self.partial.len()).min(buffer.len());
            match self.stream.receive(&mut buffer[..wanted]) {
                Ok(received) => self.partial.extend(&buffer[..received]),
                Err(error) if error.kind() == ErrorKind::WouldBlock => return Ok(None),
                Err(error) if error.kind() == ErrorKind::UnexpectedEof => {
                    return Err(io::Error::new(error.kind(), "the connection was closed"));
                }
                Err(error) => return Err(error),
            }
        }
        Ok(Some(std::mem::take(&mut self.partial)))
    }

    /// Waits for the next `length` bytes.
    pub fn receive_bytes(&mut self, length: usize, deadline: Instant) -> io::Result<Vec<u8>> {
        loop {
            match self.try_receive_bytes(length)? {
                Some(bytes) => return Ok(bytes),
                None => blocking::wait_for(&*self, PollFlags::IN, deadline)?,
            }
        }
    }

    /// The next record, if all of it has arrived.
    pub fn try_receive<T: FromBytes>(&mut self) -> io::Result<Option<T>> {
        let bytes = self.try_receive_bytes(size_of::<T>())?;
        bytes.as_deref().map(decode).transpose()
    }

    /// Waits for the next record.
    pub fn receive<T: FromBytes>(&mut self, deadline: Instant) -> io::Result<T> {
        decode(&self.receive_bytes(size_of::<T>(), deadline)?)
    }
}

forward_as_fd!(Connection, stream);

fn decode<T: FromBytes>(bytes: &[u8]) -> io::Result<T> {
    T::read_from_bytes(bytes).map_err(|_| ErrorKind::InvalidData.into())
}
