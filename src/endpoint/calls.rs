//! What a program can do with a connection.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::connection::{Connection, Ending};
use super::deadline::Deadline;
use super::exit::{self, LockNote};
use super::messages::{Blocked, Terms};
use super::options::Logger;
use super::report::{Overdue, Reporter};
use super::setup::Established;
use super::shifts::{NAP, Shifts};
use super::window::check_lendable;
use super::{Error, Window};
use crate::error::{self, Fault};
use crate::log;
use crate::log::Level;
use crate::memory::Permission;
use crate::settings::TransportKind;
use crate::sys::bytes::{Destination, Source};
use crate::sys::lock::Lock;
use crate::sys::thread::{self, Thread};
use crate::transport::Local;

/// One end of a connection. Any number of threads may use it.
pub struct Endpoint {
    shifts: Arc<Shifts>,
    /// Taken by the first close to finish.
    thread: Lock<Option<Thread>>,
    terms: Terms,
    timeout: Duration,
    reporter: Reporter,
}

/// Nothing wakes a sleeper when a path stops moving, so each looks this often.
fn check_interval(timeout: Duration) -> Duration {
    (timeout / 12).max(NAP)
}

/// The work of an endpoint's thread, which lasts as long as the connection.
fn serve(shifts: &Shifts, reporter: &Reporter) {
    let next_check = || Deadline::after(Some(check_interval(reporter.timeout)));
    let mut check = next_check();
    while shifts.serve(check) {
        if check.has_passed() {
            let overdue = shifts.with(|connection| connection.take_overdue(reporter.timeout));
            overdue.into_iter().for_each(|what| reporter.overdue(what));
            check = next_check();
        }
    }
    // The exiting thread reports for itself, since the process may not wait for this one.
    let ending = shifts.with(|connection| connection.ending()).filter(|_| !exit::has_begun());
    ending.into_iter().for_each(|ending| reporter.ended(ending));
}

impl Endpoint {
    pub(super) fn start(
        Established { mut meeting, carrier, adapter, terms }: Established,
        peer: SocketAddr,
        timeout: Duration,
        logger: Logger,
    ) -> Result<Self, Error> {
        let transport = adapter.as_ref().map_or(TransportKind::Tcp, |adapter| adapter.kind());
        // A socket that the peer has already reset has no addresses, but may have its messages.
        let host = meeting.socket.hosts().ok().map(|(ours, _)| ours);
        let reporter = Reporter { logger, host, peer, transport, timeout };
        // The peer may be sending already, so a shortage must not drop the connection at once.
        meeting.deadline = meeting.deadline.at_most(timeout);
        let shifts = Arc::new(Shifts::new(Connection::new(carrier, terms), &meeting, adapter)?);
        reporter.say(Level::Info, format_args!("connected over {transport}"));
        let thread = meeting.outlast_shortage(|| {
            let (served, told) = (shifts.clone(), reporter.clone());
            thread::spawn(c"photon-endpoint", move || serve(&served, &told))
        })?;
        Ok(Self { shifts, thread: Lock::new(Some(thread)), terms, timeout, reporter })
    }

    /// What carries it.
    pub fn transport(&self) -> TransportKind {
        self.reporter.transport
    }

    /// The longest message that both ends allow.
    pub fn largest_message(&self) -> u32 {
        self.terms.largest_message
    }

    /// Where its messages go.
    pub fn logger(&self) -> &Logger {
        &self.reporter.logger
    }

    /// Takes a copy of `bytes` for delivery, once the peer has room for it.
    pub fn send(&self, bytes: Source<'_>, timeout: Option<Duration>) -> Result<(), Error> {
        let (size, limit) = (bytes.len(), self.terms.largest_message);
        if size > limit as usize {
            return Err(Error::TooLong { size, limit });
        }
        let (deadline, mut interval) = (Deadline::after(timeout), NAP);
        loop {
            let mut blocked = Blocked::SendDepth;
            let attempt = |connection: &mut Connection| {
                connection.obstacle().map(Err).or_else(|| {
                    connection.messages().try_send(bytes).map_err(|why| blocked = why).ok()?;
                    connection.blocked_send.clear();
                    Some(Ok(()))
                })
            };
            if let Some(outcome) = self.shifts.wait(deadline.at_most(interval), attempt) {
                return outcome;
            }
            let (is_due, age) = self.shifts.with(|connection| {
                (connection.blocked_send.is_due(self.timeout), connection.blocked_send.age())
            });
            if is_due {
                self.reporter.overdue(Overdue::Send(blocked));
            }
            interval = match blocked {
                _ if deadline.has_passed() => return Err(Error::TimedOut(blocked.awaited())),
                Blocked::Memory if age >= self.timeout => {
                    self.shifts.with(|connection| connection.blocked_send.clear());
                    return Err(error::Error::OutOfMemory.into());
                }
                Blocked::Memory => NAP,
                _ => check_interval(self.timeout),
            };
        }
    }

    /// The length of the next message. If it fits, it is moved `into` there.
    pub fn receive(
        &self,
        into: Destination<'_>,
        timeout: Option<Duration>,
    ) -> Result<usize, Error> {
        let deadline = Deadline::after(timeout);
        loop {
            let mut is_due = false;
            let outcome =
                self.shifts.wait(deadline.at_most(check_interval(self.timeout)), |connection| {
                    let outcome = connection.try_receive(into);
                    match outcome {
                        Some(_) => connection.empty_receive.clear(),
                        None => is_due |= connection.empty_receive.is_due(self.timeout),
                    }
                    outcome
                });
            if is_due {
                self.reporter.overdue(Overdue::Receive);
            }
            match outcome {
                Some(outcome) => return outcome,
                None if deadline.has_passed() => return Err(Error::TimedOut("a message")),
                None => {}
            }
        }
    }

    /// Waits until the connection has ended.
    pub fn await_end(&self, timeout: Option<Duration>) -> Result<(), Error> {
        let attempt = |connection: &mut Connection| match connection.obstacle()? {
            Error::Ended(_) => Some(Ok(())),
            closed => Some(Err(closed)),
        };
        let outcome = self.shifts.wait(Deadline::after(timeout), attempt);
        outcome.unwrap_or(Err(Error::TimedOut("the connection to end")))
    }

    /// Lets the peer use `bytes`, of which there are fewer than 4 GiB.
    pub fn lend(
        &self,
        bytes: Destination<'static>,
        permission: Permission,
    ) -> Result<Window, Error> {
        check_lendable(bytes, permission)?;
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
        match at.checked_add(size as u32) {
            None => return Err(Error::BeyondAnyWindow),
            Some(end) if end > length => return Err(Error::PastTheEnd { size, at, length }),
            Some(_) => {}
        }
        // An adapter shows no progress until a whole transfer is done.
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

    /// Delivers what was accepted, ends the connection and takes every window back.
    pub fn close(&self) -> Result<(), Error> {
        self.shifts.with(Connection::start_closing);
        let ending = self.finish_closing();
        let thread = self.thread.lock().take();
        thread.into_iter().for_each(Thread::join);
        // A peer that has gone can be sent nothing, so that is not this call's failure.
        self.reporter.loss(ending).filter(|_| ending.fault != Fault::Died).map_or(Ok(()), Err)
    }

    /// Waits for as long as the peer keeps taking messages, and then ends the connection.
    fn finish_closing(&self) -> Ending {
        /// Nothing wakes us when the peer's host acknowledges.
        const INTERVAL: Duration = Duration::from_millis(1);
        /// Nothing depends on the farewell but the words of the peer's errors.
        const FOR_FAREWELL: Duration = Duration::from_secs(1);
        let mut last_chance = None;
        let fault = loop {
            let attempt = |connection: &mut Connection| connection.is_flushed().then_some(());
            if self.shifts.wait(Deadline::after(Some(INTERVAL)), attempt).is_some() {
                break Fault::Left;
            }
            match self.shifts.with(|it| it.stalled_for().filter(|_| it.has_undelivered())) {
                Some(stalled_for) if stalled_for >= self.timeout => break Fault::Silent,
                Some(_) => {}
                None => {
                    let patience = Some(FOR_FAREWELL.min(self.timeout));
                    if last_chance.get_or_insert(Deadline::after(patience)).has_passed() {
                        break Fault::Left;
                    }
                }
            }
        };
        self.shifts.with(|connection| connection.finish_closing(fault))
    }

    /// The first half of a close at exit. Says whether the second may follow.
    pub(super) fn start_exiting(&self) -> bool {
        let is_interrupted = LockNote::is_for(&*self.shifts);
        if is_interrupted {
            let peer = self.reporter.peer;
            log!(
                Error,
                "messages for {peer} may be lost: a signal handler exits from inside a call"
            );
        } else {
            self.shifts.with(Connection::start_closing);
        }
        !is_interrupted
    }

    /// The second half, which does not join the thread: it may be waiting in the program's
    /// callback.
    pub(super) fn finish_exiting(&self) {
        drop(self.thread.try_lock().and_then(|mut thread| thread.take()));
        if let Some(loss) = self.reporter.loss(self.finish_closing()) {
            log!(Error, "at exit: {loss}");
        }
    }

    /// Closes one that has sent nothing, without waiting for the peer.
    pub(super) fn abandon(self) {
        self.shifts.with(|connection| connection.finish_closing(Fault::Left));
    }

    /// Waits for something that needs no call of the peer's. It cannot be withdrawn, so when
    /// nothing has moved for `patience` the connection ends, and with it the link's use of memory.
    fn see_through<T>(
        &self,
        patience: Duration,
        mut attempt: impl FnMut(&mut Connection) -> Option<Result<T, Error>>,
    ) -> Result<T, Error> {
        const OVERDUE: Duration = Duration::from_millis(250);
        let (began, interval) = (Instant::now(), check_interval(self.timeout).min(OVERDUE));
        loop {
            if let Some(outcome) = self.shifts.wait(Deadline::after(Some(interval)), &mut attempt) {
                return outcome;
            }
            let stalled_for = self.shifts.with(Connection::stalled_for).unwrap_or_default();
            if stalled_for.min(began.elapsed()) < patience {
                self.shifts.with(Connection::nudge);
            } else {
                self.shifts.with(|connection| connection.end(Fault::Silent));
                return Err(Error::TimedOut("the peer, so the connection has ended"));
            }
        }
    }
}

impl Drop for Endpoint {
    fn drop(&mut self) {
        // Nobody is left to hear of a failure.
        let _ = self.close();
    }
}
