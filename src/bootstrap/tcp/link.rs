//! One connection, read in pieces whose length the reader decides.

use std::io::{self, ErrorKind, Read};
use std::net::TcpStream;
use std::os::fd::{AsFd, BorrowedFd};
use std::time::Instant;

use rustix::event::PollFlags;
use rustix::io::Errno;
use rustix::net::{SendFlags, send};
use zerocopy::FromBytes;

use crate::sys::tcp;

/// A connection and the part of a piece that has arrived so far.
pub struct Link {
    stream: TcpStream,
    partial: Vec<u8>,
}

impl Link {
    /// Wraps a stream that does not block.
    pub fn new(stream: TcpStream) -> Self {
        let partial = Vec::new();
        Self { stream, partial }
    }

    /// Sends all of `bytes`.
    pub fn send(&self, mut bytes: &[u8], deadline: Instant) -> io::Result<()> {
        while !bytes.is_empty() {
            match send(self, bytes, SendFlags::NOSIGNAL) {
                Ok(sent) => bytes = &bytes[sent..],
                Err(Errno::AGAIN | Errno::INTR) => tcp::wait_for(self, PollFlags::OUT, deadline)?,
                Err(errno) => return Err(errno.into()),
            }
        }
        Ok(())
    }

    /// The next `length` bytes, if all have arrived. If not, ask for the same length later.
    pub fn try_receive_bytes(&mut self, length: usize) -> io::Result<Option<Vec<u8>>> {
        let lacking = length.saturating_sub(self.partial.len());
        let mut rest = (&self.stream).take(lacking as u64);
        match rest.read_to_end(&mut self.partial) {
            Ok(read) if read == lacking => Ok(Some(std::mem::take(&mut self.partial))),
            Ok(_) => Err(io::Error::new(ErrorKind::UnexpectedEof, "the connection was closed")),
            Err(error) if error.kind() == ErrorKind::WouldBlock => Ok(None),
            Err(error) => Err(error),
        }
    }

    /// Waits for the next `length` bytes.
    pub fn receive_bytes(&mut self, length: usize, deadline: Instant) -> io::Result<Vec<u8>> {
        loop {
            match self.try_receive_bytes(length)? {
                Some(bytes) => return Ok(bytes),
                None => tcp::wait_for(&*self, PollFlags::IN, deadline)?,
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

impl AsFd for Link {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.stream.as_fd()
    }
}

fn decode<T: FromBytes>(bytes: &[u8]) -> io::Result<T> {
    T::read_from_bytes(bytes).map_err(|_| ErrorKind::InvalidData.into())
}
