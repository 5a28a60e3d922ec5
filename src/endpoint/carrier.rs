//! The two kinds of link that can carry a connection.

use std::collections::hash_map::Entry;
use std::io::{self, ErrorKind};
use std::sync::Arc;
use std::time::Duration;

use super::Error;
use super::deadline::Deadline;
use super::window::{Window, Windows};
use crate::error::{Fault, Refusal};
use crate::memory::{Extent, Loan, Permission};
use crate::sys::bytes::Destination;
use crate::sys::stream::Stream;
use crate::transport::control::stream_fault;
use crate::transport::rdma::Solo;
use crate::transport::tcp::Framer;
use crate::transport::{Admission, Link, Operation, Sink};

/// What a link needs before it can do more.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Need {
    /// News, on the socket or the adapter's alarm.
    News,
    /// That, or room in the socket.
    Room,
    /// Only another poll.
    Poll,
}

/// A link, and the loans through it. Once it is dropped it touches no memory.
pub trait Carrier: Send {
    /// As [`Link::submit`].
    fn submit(&mut self, operation: &Operation<'_>) -> Result<Admission, Refusal>;

    /// As [`Link::poll`].
    fn poll(&mut self, sink: &mut dyn Sink) -> Result<bool, Fault>;

    /// As [`Link::flush`].
    fn flush(&mut self) -> bool;

    /// Prepares for a sleep, after a poll that moved nothing.
    fn rest(&mut self) -> Need;

    /// Lends `bytes`, which are not empty, under a token of its own or else under this one.
    /// Gives nothing if that is in use.
    fn lend(
        &mut self,
        bytes: Destination<'static>,
        permission: Permission,
        token: u32,
    ) -> Result<Option<(Window, Option<Loan>)>, Error>;

    /// An answer is overdue.
    fn nudge(&mut self) {}

    /// Says, once, that the pending loan has taken effect.
    fn take_lent(&mut self) -> bool {
        false
    }

    /// Does its part of a revocation. Dropping the loan does the rest.
    fn revoke(&mut self, window: Window) {
        let _ = window;
    }
}

pub struct OverTcp {
    socket: Arc<Stream>,
    framer: Framer<Windows>,
    timeout: Duration,
    /// When to ask next whether the peer's host has fallen silent.
    next_check: Deadline,
}

impl OverTcp {
    pub fn new(socket: Arc<Stream>, timeout: Duration) -> io::Result<Self> {
        // The kernel would take a stopped peer, whose window is full, for a silent host.
        socket.only_probe()?;
        let framer = Framer::for_a_stranger(&socket, Windows::default());
        Ok(Self { socket, framer, timeout, next_check: Deadline::after(Some(timeout)) })
    }
}

impl Carrier for OverTcp {
    fn submit(&mut self, operation: &Operation<'_>) -> Result<Admission, Refusal> {
        self.framer.submit(operation, &self.socket)
    }

    fn poll(&mut self, sink: &mut dyn Sink) -> Result<bool, Fault> {
        let (sent, received) = self.framer.poll(&self.socket, sink)?;
        if !received && self.next_check.has_passed() {
            self.next_check = Deadline::after(Some(self.timeout / 12));
            if self.socket.is_silent(self.timeout) {
                return Err(Fault::Silent);
            }
        }
        Ok(sent || received)
    }

    fn flush(&mut self) -> bool {
        self.framer.flush(&self.socket)
    }

    fn rest(&mut self) -> Need {
        if self.framer.is_busy() { Need::Room } else { Need::News }
    }

    fn lend(
        &mut self,
        bytes: Destination<'static>,
        permission: Permission,
        token: u32,
    ) -> Result<Option<(Window, Option<Loan>)>, Error> {
        let windows = &mut self.framer.memory().0;
        windows.try_reserve(1).map_err(|_| crate::error::Error::OutOfMemory)?;
        let Entry::Vacant(place) = windows.entry(token) else { return Ok(None) };
        place.insert((bytes, permission));
        Ok(Some((Window { offset: 0, token, length: bytes.len() as u32 }, None)))
    }

    fn revoke(&mut self, window: Window) {
        if window.length > 0 {
            self.framer.memory().0.remove(&window.token);
        }
    }
}

pub struct OverVerbs {
    link: Solo,
    /// An idle queue pair would not tell of the peer's death.
    socket: Arc<Stream>,
    socket_end: Option<Fault>,
}

impl OverVerbs {
    pub fn new(link: Solo, socket: Arc<Stream>) -> Self {
        Self { link, socket, socket_end: None }
    }
}

impl Carrier for OverVerbs {
    fn submit(&mut self, operation: &Operation<'_>) -> Result<Admission, Refusal> {
        self.link.link().submit(operation)
    }

    fn poll(&mut self, sink: &mut dyn Sink) -> Result<bool, Fault> {
        let moved = self.link.caught_up().poll(sink)?;
        // What the peer had sent is taken before its end is reported.
        self.socket_end.filter(|_| !moved).map_or(Ok(moved), Err)
    }

    fn flush(&mut self) -> bool {
        self.link.link().flush()
    }

    fn rest(&mut self) -> Need {
        match self.socket.receive(&mut [0; 64]) {
            Ok(_) => self.link.test_queue(),
            Err(error) if error.kind() == ErrorKind::WouldBlock => {}
            Err(error) => _ = self.socket_end.get_or_insert(stream_fault(error)),
        }
        if self.link.arm() || self.socket_end.is_some() { Need::Poll } else { Need::News }
    }

    fn lend(
        &mut self,
        bytes: Destination<'static>,
        permission: Permission,
        _: u32,
    ) -> Result<Option<(Window, Option<Loan>)>, Error> {
        let extent = Extent::new(bytes.as_source().address() as u64, bytes.len() as u64)?;
        let loan = self.link.lend(extent, permission)?;
        let window = Window { offset: extent.start, token: loan.key, length: bytes.len() as u32 };
        Ok(Some((window, Some(loan))))
    }

    /// When a window is revoked in the middle of a read, Soft-RoCE stops the owner's queue pair and
    /// tells neither end. A byte on the socket has the owner look.
    fn nudge(&mut self) {
        // A broken socket shows when it is read.
        let _ = self.socket.send(&[0]);
    }

    fn take_lent(&mut self) -> bool {
        self.link.take_lent()
    }
}
