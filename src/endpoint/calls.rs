//! What a program can do with a connection.

use std::ffi::CStr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::context::Endpoints;
use super::messages::Blocked;
use super::report::Stall;
use super::session::{Session, Token};
use super::window::check_lendable;
use super::{Connection, Context, Error, Logger, Window};
use crate::PeerId;
use crate::error::{self, Fault};
use crate::memory::Permission;
use crate::rma::{self, Access, Client, Locked};
use crate::sys::bytes::{Destination, Source};
use crate::transport::Local;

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
        Self { context, id, transport, largest_message, timeout, logger }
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

    pub(super) fn endpoints(&self) -> &Endpoints {
        &self.context.0
    }

    pub(super) fn lock(&self) -> Locked<'_, Session> {
        self.endpoints().worker().lock(self.id)
    }

    /// Repeats `attempt` until it gives a value or `timeout` has passed. Nothing wakes a sleeper
    /// when a wait has become long or a path has stopped moving, so it is repeated every so often.
    fn wait<T>(
        &self,
        timeout: Option<Duration>,
        mut attempt: impl FnMut(&mut Connection) -> Option<T>,
    ) -> Option<T> {
        if let outcome @ Some(_) = attempt(&mut self.lock()) {
            return outcome;
        }
        let (peer, started) = (self.endpoints().worker().peer(self.id), Instant::now());
        let period = (self.timeout / 12).max(MEMORY_RETRY);
        loop {
            let left =
                timeout.map_or(Duration::MAX, |timeout| timeout.saturating_sub(started.elapsed()));
            let outcome =
                rma::poll_until(self.endpoints(), &peer.waiters, Some(left.min(period)), |_| {
                    let connection = &mut *self.lock();
                    if peer.is_due() {
                        connection.poll();
                    }
                    attempt(connection)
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

    /// Lets the peer use `bytes`, of which there are fewer than 4 GiB.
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

    /// Reads or writes the peer's `window` from byte `at` on, and returns when that is done.
    pub fn transfer(&self, local: Local, window: Window, at: u32) -> Result<(), Error> {
        let (size, length, is_read) =
            (local.bytes().len(), window.length, matches!(local, Local::Get(_)));
        match u32::try_from(size).ok().and_then(|size| at.checked_add(size)) {
            None => return Err(Error::BeyondAnyWindow),
            Some(end) if end > length => return Err(Error::PastTheEnd { size, at, length }),
            Some(_) => {}
        }
        // An adapter shows no progress until a whole transfer is done.
        let (patience, mut begun) = (self.timeout + Duration::from_secs(size as u64 >> 20), None);
        self.wait_for_peer(patience, |connection| {
            let session = &mut connection.session;
            match (begun, session.obstacle()) {
                (None, Some(obstacle)) => return Some(Err(obstacle)),
                (None, None) if size == 0 => return Some(Ok(())),
                (None, None) if is_read && session.reads >= session.terms.reads.into() => {
                    return None;
                }
                (None, None) => {
                    match connection.begin_transfer(Access::transfer(local, window.place(at))) {
                        Ok(number) => begun = Some(number),
                        Err(error) => return Some(Err(error)),
                    }
                }
                (Some(_), _) => {}
            }
            let session = &mut connection.session;
            Some(match session.outcomes.remove(&begun?)? {
                // Once closing has begun, a read ends without its data.
                Ok(()) if !(is_read && session.is_closing) => Ok(()),
                Err(Fault::Refused(refusal)) if !session.is_closing => Err(Error::Refused(refusal)),
                _ => Err(session.obstacle().unwrap_or(error::Error::OutOfMemory.into())),
            })
        })
    }

    /// Waits for something that needs no call of the peer's. It cannot be withdrawn, so when nothing
    /// has moved for `patience` the connection ends, and with it the channel's use of memory.
    fn wait_for_peer<T>(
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

impl Connection {
    /// Gives the number under which the outcome will be.
    fn begin_transfer(&mut self, access: Access<'_>) -> Result<u64, Error> {
        let (session, is_read) = (&mut self.session, matches!(access, Access::Get(..)));
        session
            .outcomes
            .try_reserve(session.transfers + 1)
            .map_err(|_| error::Error::OutOfMemory)?;
        let number = session.transfers_begun;
        session.transfers_begun += 1;
        session.transfers += 1;
        session.reads += usize::from(is_read);
        if let Err(fault) =
            self.link.post(access.into(), Token::Transfer { number, is_read }, session)
        {
            rma::Handler::completed(session, Token::Transfer { number, is_read }, Err(fault));
        }
        self.has_changed = true;
        self.link.flush();
        Ok(number)
    }
}
