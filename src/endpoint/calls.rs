//! One end of a connection: how its calls wait, and those for messages and for lending.

use std::ffi::CStr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::context::Endpoints;
use super::messages::Blocked;
use super::readiness::Descriptors;
use super::report::Stall;
use super::session::Session;
use super::window::check_lendable;
use super::{Connection, Context, Error, Logger, Window};
use crate::PeerId;
use crate::error::{self, Fault};
use crate::memory::Permission;
use crate::rma::{self, Client, Locked};
use crate::sys::bytes::{Destination, Source};

/// How soon a send that lacks memory tries again. No waking says when there is some.
const MEMORY_RETRY: Duration = Duration::from_millis(5);

/// One end of a connection. Any number of threads may use it.
pub struct Endpoint {
    context: Arc<Context>,
    pub(super) id: PeerId,
    transport: &'static CStr,
    largest_message: u32,
    pub(super) timeout: Duration,
    logger: Logger,
    pub(super) descriptors: Descriptors,
}

impl Endpoint {
    /// Takes charge of a peer that has been connected.
    pub(super) fn new(context: Arc<Context>, id: PeerId) -> Self {
        let connection = context.0.worker().lock(id);
        let Session { reporter, terms, .. } = &connection.session;
        let (transport, largest_message) =
            (reporter.transport.unwrap_or_default(), terms.largest_message);
        let (timeout, logger) = (reporter.timeout, reporter.logger.clone());
        drop(connection);
        let descriptors = Descriptors::default();
        Self { context, id, transport, largest_message, timeout, logger, descriptors }
    }

    /// The name of what carries it.
    pub fn transport(&self) -> &'static CStr {
        self.transport
    }

    /// The longest message that both ends allow.
    pub fn largest_message(&self) -> u32 {
        self.largest_message
    }

    /// What has passed through it, and what is waiting.
    pub fn counters(&self) -> rma::Counters {
        self.lock().counters()
    }

    /// Where its messages go.
    pub fn logger(&self) -> &Logger {
        &self.logger
    }

    /// Polls as a wait does, and says whether this endpoint's own operations have moved. The progress
    /// thread stands by meanwhile.
    pub fn progress(&self) -> bool {
        let (worker, before) = (self.endpoints().worker(), self.lock().link.advances());
        worker.note_polling();
        if !self.endpoints().progress() {
            // The caller does other things between polls, so a yield costs it little.
            worker.crowding.yield_now();
        }
        self.lock().link.advances() > before
    }

    /// Has the progress thread take over from a program that stops polling.
    pub fn hand_over(&self) {
        self.endpoints().worker().wakeup().hand_over();
    }

    pub(super) fn endpoints(&self) -> &Endpoints {
        &self.context.0
    }

    pub(super) fn lock(&self) -> Locked<'_, Session> {
        self.endpoints().worker().lock(self.id)
    }

    /// Tries `attempt`, and again after one poll of this connection. The progress thread does not
    /// take that for a sign that the program is polling, and so carries on.
    pub(super) fn look<T>(
        &self,
        mut attempt: impl FnMut(&mut Connection) -> Option<T>,
    ) -> Option<T> {
        if let outcome @ Some(_) = attempt(&mut self.lock()) {
            return outcome;
        }
        self.endpoints().worker().gather_ready();
        self.poll_and(attempt)
    }

    fn poll_and<T>(&self, attempt: impl FnOnce(&mut Connection) -> Option<T>) -> Option<T> {
        let connection = &mut *self.lock();
        if self.endpoints().worker().peer(self.id).is_due() {
            connection.poll();
        }
        attempt(connection)
    }

    /// Repeats `attempt` until it gives a value or `timeout` has passed.
    pub(super) fn wait<T>(
        &self,
        timeout: Option<Duration>,
        mut attempt: impl FnMut(&mut Connection) -> Option<T>,
    ) -> Option<T> {
        if timeout == Some(Duration::ZERO) && self.descriptors.are_in_use() {
            return self.look(attempt);
        }
        if let outcome @ Some(_) = attempt(&mut self.lock()) {
            return outcome;
        }
        let outcome = self.poll_for(timeout, attempt);
        // The program may now sleep on a descriptor, which only the progress thread can then raise.
        if self.descriptors.are_in_use() {
            self.hand_over();
        }
        outcome
    }

    /// Nothing wakes a sleeper when a wait has become long or a path has stopped moving, so this
    /// repeats `attempt` every so often in any case.
    fn poll_for<T>(
        &self,
        timeout: Option<Duration>,
        mut attempt: impl FnMut(&mut Connection) -> Option<T>,
    ) -> Option<T> {
        let (peer, started) = (self.endpoints().worker().peer(self.id), Instant::now());
        let period = (self.timeout / 12).max(MEMORY_RETRY);
        loop {
            let left =
                timeout.map_or(Duration::MAX, |timeout| timeout.saturating_sub(started.elapsed()));
            let outcome =
                rma::poll_until(self.endpoints(), &peer.waiters, Some(left.min(period)), |_| {
                    self.poll_and(&mut attempt)
                });
            if outcome.is_some() || left <= period {
                return outcome;
            }
        }
    }

    /// Takes a copy of `bytes` for delivery, once the peer has room for it.
    pub fn send(&self, bytes: Source<'_>, timeout: Option<Duration>) -> Result<(), Error> {
        let (size, limit, started) = (bytes.len(), self.largest_message, Instant::now());
        if size > limit as usize {
            return Err(Error::TooLong { size, limit });
        }
        loop {
            let left = timeout.map(|timeout| timeout.saturating_sub(started.elapsed()));
            let mut blocked = Blocked::SendDepth;
            let outcome = self.wait(left, |connection| {
                if let Some(obstacle) = connection.session.obstacle() {
                    return Some(Err(obstacle));
                }
                let sent = connection.try_send(bytes).map_err(|why| blocked = why);
                let Session { blocked_send, reporter, .. } = &mut connection.session;
                let is_overdue = sent.is_err() && blocked_send.is_due(self.timeout);
                if is_overdue {
                    reporter.blocked_send(blocked);
                }
                match (sent, blocked) {
                    (Err(()), Blocked::Memory) if !is_overdue => return Some(Ok(false)),
                    (Err(()), Blocked::Memory) | (Ok(()), _) => *blocked_send = Stall::default(),
                    (Err(()), _) => return None,
                }
                Some(sent.map(|()| true).map_err(|()| error::Error::OutOfMemory.into()))
            });
            match outcome.transpose()? {
                Some(true) => return Ok(()),
                Some(false) if left != Some(Duration::ZERO) => {
                    self.wait(Some(left.unwrap_or(MEMORY_RETRY).min(MEMORY_RETRY)), |_| None::<()>);
                }
                _ => return Err(Error::TimedOut(blocked.awaited())),
            }
        }
    }

    /// The length of the next message. If it fits, it is moved `into` there. Those that have arrived
    /// outlast the connection, but not a close.
    pub fn receive(
        &self,
        into: Destination<'_>,
        timeout: Option<Duration>,
    ) -> Result<usize, Error> {
        let outcome = self.wait(timeout, |connection| {
            let session = &mut connection.session;
            let Some(len) = (!session.is_leaving()).then(|| session.incoming.take(into)).flatten()
            else {
                if session.empty_receive.is_due(self.timeout) {
                    session.reporter.empty_receive();
                }
                return session.obstacle().map(Err);
            };
            session.empty_receive = Stall::default();
            if rma::Session::has_due(session) {
                connection.send_due();
                connection.link.flush();
            }
            Some(Ok(len))
        });
        outcome.unwrap_or(Err(Error::TimedOut("a message")))
    }

    /// Waits until the connection has ended.
    pub fn await_end(&self, timeout: Option<Duration>) -> Result<(), Error> {
        let outcome = self.wait(timeout, |connection| match connection.session.obstacle()? {
            Error::Ended(_) => Some(Ok(())),
            closed => Some(Err(closed)),
        });
        outcome.unwrap_or(Err(Error::TimedOut("the connection to end")))
    }

    /// Lets the peer use `bytes`.
    pub fn lend(
        &self,
        bytes: Destination<'static>,
        permission: Permission,
    ) -> Result<Window, Error> {
        check_lendable(bytes, permission)?;
        // An adapter binds one window at a time.
        let window = self.wait_for_peer(
            self.timeout,
            |Connection { link, session, has_changed, .. }| {
                let is_free = session
                    .obstacle()
                    .map(Err)
                    .or((!link.channel().is_binding()).then_some(Ok(())))?;
                *has_changed = true;
                Some(is_free.and_then(|()| session.windows.lend(bytes, permission, link)))
            },
        )?;
        let is_usable = self.wait_for_peer(self.timeout, |Connection { link, session, .. }| {
            session
                .ending
                .and(session.obstacle())
                .map(Err)
                .or((!link.channel().is_binding()).then_some(Ok(())))
        });
        is_usable.map(|()| window).inspect_err(|_| _ = self.revoke(window))
    }

    /// Takes a window back. No byte of it is touched afterwards.
    pub fn revoke(&self, window: Window) -> Result<(), Error> {
        self.lock().session.windows.revoke(window)
    }

    /// Waits for something that needs no call of the peer's. It cannot be withdrawn, so when nothing
    /// has moved for `patience` the connection ends, and with it the channel's use of memory.
    pub(super) fn wait_for_peer<T>(
        &self,
        patience: Duration,
        mut attempt: impl FnMut(&mut Connection) -> Option<Result<T, Error>>,
    ) -> Result<T, Error> {
        let mut began = None;
        let outcome = self.wait(None, |connection| {
            attempt(connection).or_else(|| {
                let waited = began.get_or_insert_with(Instant::now).elapsed();
                (waited >= patience && connection.stalled_for().unwrap_or(waited) >= patience).then(
                    || {
                        connection.hang_up(Fault::Silent);
                        Err(Error::TimedOut("the peer, so the connection has ended"))
                    },
                )
            })
        });
        outcome.expect("only a time-out gives nothing")
    }
}
