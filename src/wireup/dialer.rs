//! The connecting side: opening the sockets that a [`DialSchedule`] asks for, and running the
//! handshake on each.

use std::collections::BTreeMap;
use std::io;
use std::net::SocketAddr;
use std::time::{Duration, Instant};

use super::Tokens;
use super::dial_schedule::{DialSchedule, Step};
use super::handshake::{Authenticated, Credentials, Handshake, Progress};
use super::network::Route;
use super::socket::Socket;
use crate::error::{Fault, OsError};
use crate::sys::stream::{Stream, Traffic};

/// Whom to call, and how.
#[derive(Clone)]
pub struct Target {
    /// Likeliest first.
    pub routes: Vec<Route>,
    /// The name of its Unix socket, if that is among the routes.
    pub unix_name: String,
    /// What it must prove, and what it is told of us.
    pub credentials: Credentials,
    /// What the socket will carry.
    pub traffic: Traffic,
    /// How long its host may be silent once it has answered, or `None` for no limit.
    pub silence: Option<Duration>,
}

/// What a dialer has to report.
#[expect(clippy::large_enum_variant, reason = "one exists at a time, while connecting")]
pub enum Outcome {
    /// The target has proved the secret. The dialer does nothing more until it is
    /// [resumed](Dialer::resume).
    Authenticated(Authenticated),
    /// Something at this address has accepted a call, and said nothing in the time allowed.
    Unanswered(SocketAddr),
    /// No route leads to the target. The dialer is of no more use.
    Failed(Fault),
}

/// The calls to one target.
pub struct Dialer {
    tokens: Tokens,
    target: Target,
    dial: DialSchedule,
    calls: BTreeMap<u64, Handshake>,
    /// The call on which we have proved ourselves. The target may count on it, so it is the only
    /// one.
    committed: Option<u64>,
    is_paused: bool,
    next_due: Option<Instant>,
}

impl Dialer {
    /// A dialer that makes its first call at its first [`handle_timers`](Self::handle_timers).
    pub fn new(
        tokens: Tokens,
        target: Target,
        plan: impl FnOnce(Vec<Route>) -> DialSchedule,
    ) -> Self {
        let (dial, next_due) = (plan(target.routes.clone()), Some(Instant::now()));
        Self {
            tokens,
            target,
            dial,
            calls: BTreeMap::new(),
            committed: None,
            is_paused: false,
            next_due,
        }
    }

    /// What has become of each route.
    pub fn dial(&self) -> &DialSchedule {
        &self.dial
    }

    /// Whether `token` is one of its own.
    pub fn has(&self, token: u64) -> bool {
        self.calls.contains_key(&token)
    }

    /// When [`handle_timers`](Self::handle_timers) next has something to do.
    pub fn next_due(&self) -> Option<Instant> {
        self.next_due
    }

    /// Makes and ends the calls that are due by `now`.
    pub fn handle_timers(&mut self, now: Instant) -> Option<Outcome> {
        self.next_due = None;
        while !self.is_paused && self.committed.is_none() {
            match self.dial.step(now) {
                Step::Call(route) => {
                    let called = self.call(route);
                    self.dial.called(route, called, now);
                }
                Step::Expire(token) => self.expire(token, now),
                Step::Unanswered(target) => return Some(Outcome::Unanswered(target)),
                Step::GiveUp(fault) => return Some(Outcome::Failed(fault)),
                Step::Wait(until) => {
                    self.next_due = until;
                    break;
                }
            }
        }
        None
    }

    /// Handles the socket that the poller has reported.
    pub fn handle(&mut self, token: u64) -> Option<Outcome> {
        let (handshake, now) = (self.calls.get_mut(&token)?, Instant::now());
        let progress = handshake.advance(|_| Some(&self.target.credentials)).and_then(|progress| {
            if let Progress::Connected = progress {
                self.tokens.poller().want_writable(&handshake.socket, token, false)?;
                let silence = self.target.silence.filter(|_| !handshake.socket.is_unix());
                silence
                    .iter()
                    .try_for_each(|&it| handshake.socket.stream().watch_for_silence(it))?;
            }
            Ok(progress)
        });
        match progress {
            Ok(Progress::Waiting) => return None,
            Ok(Progress::Connected) => self.dial.connected(token, now),
            Ok(Progress::Committed) => self.keep_only(Some(token), now),
            Ok(Progress::Done(introduction, proved)) => {
                self.dial.confirm(token);
                return self
                    .remove(token)
                    .map(|it| Outcome::Authenticated(it.finish(introduction, &proved)));
            }
            Err(fault) => self.fail(token, fault, now),
        }
        self.handle_timers(now)
    }

    /// Ends every call, because the target has reached us by one of its own.
    pub fn pause(&mut self) {
        self.keep_only(None, Instant::now());
        (self.is_paused, self.next_due) = (true, None);
    }

    /// Records that the authenticated socket failed before it had a channel. Unless that
    /// `may_pass`, the dial is over.
    pub fn note_failure(&mut self, fault: Fault, may_pass: bool) {
        match self.committed.take() {
            Some(token) if may_pass => self.dial.call_failed(token, fault, Instant::now()),
            Some(token) => self.dial.give_up(token, fault),
            None => {}
        }
    }

    /// Has it go on dialing, after a pause or a failure.
    pub fn resume(&mut self) {
        (self.is_paused, self.next_due) = (false, Some(Instant::now()));
    }

    fn call(&mut self, route: Route) -> Result<u64, Fault> {
        let socket = match route {
            Route::Unix => Socket::new(Stream::connect_unix(&self.target.unix_name)?, None),
            Route::Tcp { source, target, .. } => {
                Socket::new(Stream::dial(source, target, self.target.traffic)?, Some(target))
            }
        };
        let handshake = Handshake::dial(socket)?;
        let token = self.tokens.watch(&handshake.socket)?;
        let watched: io::Result<()> =
            self.tokens.poller().want_writable(&handshake.socket, token, true);
        self.calls.insert(token, handshake);
        Ok(watched.map(|()| token).inspect_err(|_| self.close(token))?)
    }

    /// Times a call out. It checks the socket first, since this thread may have been held up while
    /// the call connected or failed.
    fn expire(&mut self, token: u64, now: Instant) {
        match self.calls[&token].socket.stream().has_connected() {
            Ok(true) => self.dial.connected(token, now),
            Ok(false) => self.fail(token, Fault::Connect(OsError(libc::ETIMEDOUT)), now),
            Err(error) => self.fail(token, error.into(), now),
        }
    }

    fn fail(&mut self, token: u64, fault: Fault, now: Instant) {
        self.committed.take_if(|committed| *committed == token);
        self.dial.call_failed(token, fault, now);
        self.close(token);
    }

    fn keep_only(&mut self, token: Option<u64>, now: Instant) {
        self.committed = token;
        self.dial.suspend(token, now).into_iter().for_each(|other| self.close(other));
    }

    fn remove(&mut self, token: u64) -> Option<Handshake> {
        self.calls
            .remove(&token)
            .inspect(|handshake| self.tokens.poller().remove(&handshake.socket))
    }

    fn close(&mut self, token: u64) {
        // A child that is about to `exec` may hold the socket for a while yet.
        self.remove(token).iter().for_each(|handshake| handshake.socket.stream().hang_up());
    }
}

impl Drop for Dialer {
    fn drop(&mut self) {
        self.pause();
    }
}
