//! A connection that its socket carries.

use std::collections::hash_map::Entry;
use std::io;
use std::sync::Arc;
use std::time::Duration;

use super::Error;
use super::carrier::{Carrier, Need};
use super::deadline::Deadline;
use super::window::{Window, Windows};
use crate::error::{Fault, Refusal};
use crate::memory::{Loan, Permission};
use crate::sys::bytes::Destination;
use crate::sys::stream::Stream;
use crate::transport::tcp::Framer;
use crate::transport::{Admission, Operation, Sink};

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

    fn send_only(&mut self) -> bool {
        self.framer.send(&self.socket)
    }

    fn position(&self) -> u64 {
        self.framer.queued()
    }

    fn acknowledged(&mut self) -> u64 {
        self.framer.acknowledged(&self.socket)
    }

    fn received(&self) -> u64 {
        self.framer.received()
    }

    fn release_memory(&mut self) {
        self.framer.memory().0.clear();
        self.framer.abandon_gets();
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
