//! What a program can do with a connection.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use super::connection::Connection;
use super::deadline::Deadline;
use super::messages::Terms;
use super::options::Logger;
use super::setup::Established;
use super::shifts::Shifts;
use super::{Error, Window};
use crate::error::Fault;
use crate::log::Level;
use crate::memory::Permission;
use crate::settings::TransportKind;
use crate::sys::bytes::{Destination, Source};
use crate::sys::lock::Lock;
use crate::sys::protection;
use crate::sys::thread::{self, Thread};
use crate::transport::Local;

/// One end of a connection. Any number of threads may use it.
pub struct Endpoint {
    shifts: Arc<Shifts>,
    /// Taken by the first close to finish.
    thread: Lock<Option<Thread>>,
    terms: Terms,
    timeout: Duration,
    transport: TransportKind,
    logger: Logger,
}

impl Endpoint {
    pub(super) fn start(
        Established { socket, carrier, adapter, terms }: Established,
        peer: SocketAddr,
        timeout: Duration,
        logger: Logger,
    ) -> Result<Self, Error> {
        let transport = adapter.as_ref().map_or(TransportKind::Tcp, |adapter| adapter.kind());
        let shifts =
            Arc::new(Shifts::new(Connection::new(carrier, terms), socket, adapter, timeout)?);
        logger.say(Level::Info, format_args!("{peer}: connected over {transport}"));
        let (served, told) = (shifts.clone(), logger.clone());
        let thread = thread::spawn(c"photon-endpoint", move || {
            let (level, why) = match served.serve() {
                // Either end may have closed it.
                Fault::Left => (Level::Info, served.with(|connection| connection.obstacle())),
                Fault::Died => (Level::Info, Some(Error::Ended(Fault::Died))),
                fault => (Level::Warn, Some(Error::Ended(fault))),
            };
            why.iter().for_each(|why| told.say(level, format_args!("{peer}: {why}")));
        })?;
        Ok(Self { shifts, thread: Lock::new(Some(thread)), terms, timeout, transport, logger })
    }

    /// What carries it.
    pub fn transport(&self) -> TransportKind {
        self.transport
    }

    /// The longest message that both ends allow.
    pub fn largest_message(&self) -> u32 {
        self.terms.largest_message
    }

    /// Where its messages go.
    pub fn logger(&self) -> &Logger {
        &self.logger
    }

    /// Takes a copy of `bytes` for delivery, once the peer has room for it.
    pub fn send(&self, bytes: Source<'_>, timeout: Option<Duration>) -> Result<(), Error> {
        let (size, limit) = (bytes.len(), self.terms.largest_message);
        if size > limit as usize {
            return Err(Error::TooLong { size, limit });
        }
        let attempt = |connection: &mut Connection| match connection.obstacle() {
            Some(obstacle) => Some(Err(obstacle)),
            None => connection.messages().try_send(bytes).map(|sent| Ok(sent?)),
        };
        self.wait(timeout, "the peer to read its messages", attempt)
    }

    /// The length of the next message. If it fits, it is moved `into` there.
    pub fn receive(
        &self,
        into: Destination<'_>,
        timeout: Option<Duration>,
    ) -> Result<usize, Error> {
        self.wait(timeout, "a message", |connection| {
            connection.messages().try_receive(into).map(Ok).or(connection.obstacle().map(Err))
        })
    }

    /// Waits until the connection has ended.
    pub fn await_end(&self, timeout: Option<Duration>) -> Result<(), Error> {
        self.wait(timeout, "the connection to end", |connection| match connection.obstacle()? {
            Error::Ended(_) => Some(Ok(())),
            closed => Some(Err(closed)),
        })
    }

    /// Lets the peer use `bytes`, of which there are fewer than 4 GiB.
    pub fn lend(
        &self,
        bytes: Destination<'static>,
        permission: Permission,
    ) -> Result<Window, Error> {
        if !protection::allows(bytes.as_source().address(), bytes.len(), permission.write) {
            return Err(Error::Protected);
        }
        let window = self.see_through(self.timeout, |it| it.try_lend(bytes, permission))?;
        let is_usable =
            self.see_through(self.timeout, |connection| match connection.is_pending(window) {
                true => connection.fault().and(connection.obstacle()).map(Err),
                false => Some(Ok(())),
            });
        is_usable.map(|()| window).inspect_err(|_| _ = self.revoke(window))
    }

    /// Takes a window back. No byte of it is touched afterwards.
    pub fn revoke(&self, window: Window) -> Result<(), Error> {
        // The loan ends under the lock, or a close that races with this could return before it.
        self.shifts.with(|connection| connection.revoke(window).map(drop))
    }

    /// Reads or writes the peer's `window` from byte `at` on, and returns when that is done.
    pub fn transfer(&self, local: Local, window: Window, at: u32) -> Result<(), Error> {
        let (size, length) = (local.bytes().len(), window.length);
        if size as u64 + u64::from(at) > length.into() {
            return Err(Error::PastTheEnd { size, at, length });
        }
        // A peer that only trickles must not hold the caller for ever, nor a slow network fail it.
        let patience = self.timeout + Duration::from_secs(size as u64 >> 20);
        let mut ticket = None;
        self.see_through(patience, |connection| match (ticket, connection.obstacle()) {
            (Some(ticket), _) => connection.take_outcome(ticket),
            (None, Some(obstacle)) => Some(Err(obstacle)),
            (None, None) if size == 0 => Some(Ok(())),
            (None, None) => {
                ticket = Some(connection.begin(local, window.place(at)));
                None
            }
        })
    }

    /// Sends what was accepted, ends the connection and takes every window back.
    pub fn close(&self) -> Result<(), Error> {
        /// Nothing wakes us when the peer's kernel acknowledges.
        const NAP: Duration = Duration::from_millis(1);
        let had_ended = self.shifts.with(Connection::start_closing);
        let (deadline, mut is_flushed) = (Deadline::after(Some(self.timeout)), false);
        while !is_flushed && !deadline.has_passed() {
            let attempt = |connection: &mut Connection| connection.is_flushed().then_some(());
            is_flushed = self.shifts.wait(Deadline::after(Some(NAP)), attempt).is_some();
        }
        let fault = self.shifts.with(Connection::finish_closing);
        let thread = self.thread.lock().take();
        thread.into_iter().for_each(Thread::join);
        let is_in_time = had_ended || (is_flushed && fault != Some(Fault::Silent));
        is_in_time.then_some(()).ok_or(Error::TimedOut("the peer to take the last messages"))
    }

    /// Closes one that has sent nothing, without waiting for the peer.
    pub(super) fn abandon(self) {
        self.shifts.with(Connection::finish_closing);
    }

    fn wait<T>(
        &self,
        timeout: Option<Duration>,
        what: &'static str,
        attempt: impl FnMut(&mut Connection) -> Option<Result<T, Error>>,
    ) -> Result<T, Error> {
        self.shifts.wait(Deadline::after(timeout), attempt).unwrap_or(Err(Error::TimedOut(what)))
    }

    /// Waits for something that needs no call of the peer's. It cannot be withdrawn, so when
    /// `patience` runs out the connection ends.
    fn see_through<T>(
        &self,
        patience: Duration,
        mut attempt: impl FnMut(&mut Connection) -> Option<Result<T, Error>>,
    ) -> Result<T, Error> {
        const OVERDUE: Duration = Duration::from_millis(250);
        let deadline = Deadline::after(Some(patience));
        loop {
            match self.shifts.wait(Deadline::after(Some(OVERDUE)).min(deadline), &mut attempt) {
                Some(outcome) => return outcome,
                None if deadline.has_passed() => break,
                None => self.shifts.with(Connection::nudge),
            }
        }
        self.shifts.with(|connection| connection.end(Fault::Silent));
        Err(Error::TimedOut("the peer, so the connection has ended"))
    }
}

impl Drop for Endpoint {
    fn drop(&mut self) {
        // Nobody is left to hear of a failure.
        let _ = self.close();
    }
}
