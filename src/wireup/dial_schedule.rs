//! The schedule of a dial: which route to try when, and when to give up. It does no I/O itself.
//!
//! A route that is slow to answer does not hold up the next for long. The first call on which the
//! peer proves the job's secret is the one that counts.

use std::fmt::Write;
use std::net::SocketAddr;
use std::time::{Duration, Instant};

use super::network::{Likelihood, Route};
use crate::error::{Fault, OsError, PathCause, PathFailure};
use crate::sys::retry::{CONNECT_TIMEOUT, pause_after};

/// The head start that one route has on the next. It is less if all must start within a second.
const LONGEST_STAGGER: Duration = Duration::from_millis(200);
const SHORTEST_STAGGER: Duration = Duration::from_millis(10);

/// The most calls that wait for an answer at once, since each takes a descriptor.
const MOST_CONNECTING: usize = 32;

/// A refusal at a likely address nearly always means that the peer has ended, which must be known
/// within a second. It may come from another host, so the other routes get this long to connect.
const AFTER_REFUSAL: Duration = Duration::from_millis(700);

/// What a [`DialSchedule`] wants next.
#[derive(Debug, PartialEq, Eq)]
pub enum Step {
    /// Start a call by this route, and report that with [`DialSchedule::called`].
    Call(Route),
    /// Wait until a call fails, or until this time.
    Wait(Option<Instant>),
    /// End the call with this token, unless it has just connected.
    Expire(u64),
    /// A warning: something at this address has accepted a call, and said nothing in the time
    /// allowed.
    Unanswered(SocketAddr),
    /// No route leads to the peer.
    GiveUp(Fault),
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum State {
    /// It is to be tried from this time on.
    Due(Instant),
    /// The call with this token began at that time.
    Connecting(u64, Instant),
    /// The call with this token connected at that time. Its handshake has no time limit, since the
    /// peer may only be stopped.
    Connected(u64, Instant),
    /// Trying it again would not help.
    Spent,
}

struct Attempt {
    route: Route,
    state: State,
    failure: Option<Fault>,
}

impl Attempt {
    fn token(&self) -> Option<u64> {
        match self.state {
            State::Connecting(token, _) | State::Connected(token, _) => Some(token),
            State::Due(_) | State::Spent => None,
        }
    }
}

pub struct DialSchedule {
    attempts: Vec<Attempt>,
    /// The peer is on this host, so a refusal by its Unix socket shows that it has ended.
    is_near: bool,
    /// A route whose failure may pass is tried again.
    is_persistent: bool,
    timeout: Duration,
    began: Instant,
    deadline: Instant,
    next_call: Instant,
    stagger: Duration,
    /// A failure after which no route is worth trying.
    final_fault: Option<Fault>,
    has_renewed_deadline: bool,
    has_warned: bool,
}

impl DialSchedule {
    /// A dial that tries each route once, and concludes nothing about the peer from a failure.
    pub fn once(routes: Vec<Route>, timeout: Duration, now: Instant) -> Self {
        Self { is_persistent: false, ..Self::persistent(routes, false, timeout, now) }
    }

    /// A dial of a rank, which is known to have listened on each of the `routes`.
    pub fn persistent(routes: Vec<Route>, is_near: bool, timeout: Duration, now: Instant) -> Self {
        let stagger = Duration::from_secs(1) / routes.len().max(1) as u32;
        let untried = |route| Attempt { route, state: State::Due(now), failure: None };
        Self {
            attempts: routes.into_iter().map(untried).collect(),
            is_near,
            is_persistent: true,
            timeout,
            began: now,
            deadline: now + timeout,
            next_call: now,
            stagger: stagger.clamp(SHORTEST_STAGGER, LONGEST_STAGGER),
            final_fault: None,
            has_renewed_deadline: false,
            has_warned: false,
        }
    }

    pub fn step(&mut self, now: Instant) -> Step {
        if let Some(fault) = self.final_fault {
            return Step::GiveUp(fault);
        }
        let connecting = self.attempts.iter().filter_map(|attempt| match attempt.state {
            State::Connecting(token, since) => Some((self.expiry(since), token)),
            _ => None,
        });
        let (is_at_limit, oldest) =
            (connecting.clone().count() >= MOST_CONNECTING, connecting.min());
        let next = self.next_route(now);
        match (oldest, next) {
            (Some((expiry, token)), _) if expiry <= now => return Step::Expire(token),
            (Some((_, token)), Some((due, _))) if due <= now && is_at_limit => {
                return Step::Expire(token);
            }
            (_, Some((due, route))) if due <= now => return Step::Call(route),
            _ => {}
        }
        let wake = oldest.map(|(at, _)| at).into_iter().chain(next.map(|(at, _)| at)).min();
        let connected = self.attempts.iter().find(|attempt| attempt.token().is_some());
        match (wake, connected.map(|attempt| attempt.route)) {
            (Some(_), _) => Step::Wait(wake),
            (None, Some(Route::Tcp { target, .. })) if !self.has_warned => {
                self.has_warned = now >= self.began + self.timeout;
                match self.has_warned {
                    true => Step::Unanswered(target),
                    false => Step::Wait(Some(self.began + self.timeout)),
                }
            }
            (None, Some(_)) => Step::Wait(None),
            (None, None) => Step::GiveUp(self.likeliest_failure()),
        }
    }

    fn expiry(&self, since: Instant) -> Instant {
        (since + CONNECT_TIMEOUT).min(self.deadline.max(since + self.stagger))
    }

    /// The route that has waited longest for its turn, and when that comes.
    fn next_route(&self, now: Instant) -> Option<(Instant, Route)> {
        // The routes to a peer on this host are in order of preference, and all answer at once.
        let unspent = self.attempts.iter().filter(|attempt| attempt.state != State::Spent);
        let candidates = unspent.take(if self.is_near { 1 } else { usize::MAX });
        let due = candidates.filter_map(|attempt| match attempt.state {
            State::Due(at) if attempt.failure.is_none() || now < self.deadline => {
                Some((at, attempt))
            }
            _ => None,
        });
        let (at, attempt) = due.min_by_key(|&(at, _)| at)?;
        let at = at.max(self.next_call);
        Some((if attempt.failure.is_some() { at.min(self.deadline) } else { at }, attempt.route))
    }

    /// The latest failure of each route that has had one.
    pub fn failures(&self) -> impl Iterator<Item = Fault> {
        self.attempts.iter().filter_map(|attempt| attempt.failure)
    }

    /// What to report if the dial is cut short now: the address that has accepted a call, or else
    /// what has become of each route.
    pub fn time_out(&self) -> Result<Vec<Fault>, SocketAddr> {
        let outcome = |attempt: &Attempt| match (attempt.state, attempt.route) {
            (State::Connected(..), Route::Tcp { target, .. }) => Err(target),
            _ => Ok(attempt
                .failure
                .unwrap_or(attempt.route.interpret(Fault::Connect(OsError(libc::ETIMEDOUT))))),
        };
        self.attempts.iter().map(outcome).collect()
    }

    fn likeliest_failure(&self) -> Fault {
        let failures = || self.failures();
        match failures().find(|fault| fault.is_shortage()).or(failures().next()) {
            Some(Fault::Path(mut failure)) => {
                failure.others = (failures().count() - 1).try_into().unwrap_or(u8::MAX);
                failure.into()
            }
            failure => failure.unwrap_or(Fault::NoPath),
        }
    }

    /// What became of each address, if several were tried for the whole time. It is for the log,
    /// since a [`Fault`] has room for only one address.
    pub fn account(&self, now: Instant) -> Option<String> {
        let mut text = String::new();
        let failures = self.attempts.iter().filter_map(|attempt| match attempt.failure {
            Some(Fault::Path(failure)) => Some(failure),
            _ => None,
        });
        for failure in failures.clone() {
            // The advice after the semicolon would soon fill the line.
            let failure = failure.to_string();
            let _ = write!(text, "; {}", failure.split(';').next().unwrap_or_default());
        }
        (failures.count() > 1 && now >= self.began + self.timeout).then_some(text)
    }

    fn position_of_route(&self, route: Route) -> usize {
        let position = self.attempts.iter().position(|attempt| attempt.route == route);
        position.expect("the route came from this dial")
    }

    fn position_of_token(&self, token: u64) -> Option<usize> {
        self.attempts.iter().position(|attempt| attempt.token() == Some(token))
    }

    /// Records the token of the call that [`Step::Call`] asked for, or why it could not be made.
    pub fn called(&mut self, route: Route, outcome: Result<u64, Fault>, now: Instant) {
        let position = self.position_of_route(route);
        match outcome {
            Ok(token) => {
                self.attempts[position].state = State::Connecting(token, now);
                self.next_call = now + self.stagger;
                if route == Route::Unix {
                    self.is_near = true;
                    self.attempts[position].state = State::Connected(token, now);
                    self.attempts = vec![self.attempts.swap_remove(position)];
                }
            }
            Err(fault) => self.fail(position, fault, now),
        }
    }

    /// Records that the call `token` has connected.
    pub fn connected(&mut self, token: u64, now: Instant) {
        if let Some(position) = self.position_of_token(token) {
            self.attempts[position].state = State::Connected(token, now);
        }
    }

    /// A handshake with the peer goes on over our call `token`, or else over one of the peer's.
    /// Gives the other calls under way, which are to be closed.
    pub fn suspend(&mut self, token: Option<u64>, now: Instant) -> Vec<u64> {
        let mut others = Vec::new();
        for attempt in &mut self.attempts {
            if let Some(other) = attempt.token().filter(|&other| Some(other) != token) {
                attempt.state = State::Due(now);
                others.push(other);
            }
        }
        others
    }

    /// The peer has proved itself on the call `token`, so what the other routes did no longer
    /// matters.
    pub fn confirm(&mut self, token: u64) {
        if !self.is_near {
            self.attempts.retain(|attempt| attempt.token() == Some(token));
            self.deadline = self.deadline.max(self.began + self.timeout);
        }
    }

    /// Records that the call `token` has failed. An unknown token is ignored.
    pub fn call_failed(&mut self, token: u64, fault: Fault, now: Instant) {
        if let Some(position) = self.position_of_token(token) {
            self.fail(position, fault, now);
        }
    }

    /// Ends the dial with `fault`, if `token` is one of its calls.
    pub fn give_up(&mut self, token: u64, fault: Fault) {
        self.final_fault = self.position_of_token(token).map(|_| fault);
    }

    fn fail(&mut self, position: usize, fault: Fault, now: Instant) {
        let again = now + pause_after(now - self.began);
        let Attempt { route, state, failure: earlier } = self.attempts[position];
        let is_rejection = matches!(fault, Fault::Handshake(_) | Fault::Protocol(_));
        let fault =
            if is_rejection && !self.is_persistent { fault } else { route.interpret(fault) };
        let cause = if let Fault::Path(failure) = fault { Some(failure.cause) } else { None };
        let was_cut_off = fault == Fault::Dropped || cause == Some(PathCause::Reset);
        self.next_call = now;
        let state = match (route, cause) {
            _ if !self.is_persistent => State::Spent,
            _ if fault.is_shortage() => {
                // No other route would do better, and one might only settle for a slower transport.
                self.next_call = again;
                State::Due(self.began)
            }
            _ if was_cut_off => {
                // A peer that resumes after a long stop drops the calls that it finds stale.
                let was_kept_waiting = matches!(state, State::Connected(_, since)
                    if now - since >= self.timeout.min(Duration::from_secs(1)));
                if was_kept_waiting && again >= self.deadline && !self.has_renewed_deadline {
                    (self.deadline, self.has_renewed_deadline) = (again + self.timeout, true);
                }
                State::Due(again)
            }
            (Route::Unix, _) if fault == Fault::Absent && !self.is_near => {
                // It is on another host.
                self.attempts.remove(position);
                return;
            }
            (Route::Unix, _) => {
                self.final_fault = self.is_near.then_some(fault);
                State::Spent
            }
            (Route::Tcp { .. }, _) if self.is_near => State::Spent,
            (
                Route::Tcp { likelihood, .. },
                Some(PathCause::Refused | PathCause::WrongProgram | PathCause::OwnAddress),
            ) => {
                if likelihood != Likelihood::Possible {
                    self.deadline = self.deadline.min(now + AFTER_REFUSAL);
                    self.stagger = SHORTEST_STAGGER;
                }
                State::Spent
            }
            (Route::Tcp { .. }, _) => State::Due(again.max(now + self.stagger)),
        };
        // A time-out does not replace an earlier, more specific cause: the last call may have had
        // hardly any time.
        let is_news =
            cause != Some(PathCause::NoAnswer) || !matches!(earlier, Some(Fault::Path(_)));
        let failure = if is_news { Some(fault) } else { earlier };
        self.attempts[position] = Attempt { route, state, failure };
    }
}

impl Route {
    /// What the failure of a call by this route shows. Only a refusal by a Unix socket can show
    /// that the peer has ended: what hangs up or refuses elsewhere need not be the peer.
    fn interpret(self, fault: Fault) -> Fault {
        let Self::Tcp { target, likelihood, .. } = self else {
            return match fault {
                Fault::Connect(OsError(libc::ECONNREFUSED)) => Fault::Absent,
                Fault::Died => Fault::Dropped,
                other => other,
            };
        };
        let cause = match fault {
            Fault::Connect(error) if !error.is_shortage() => PathCause::of_connecting(error),
            Fault::Died => PathCause::Reset,
            Fault::Protocol(_) | Fault::Handshake(_) => PathCause::WrongProgram,
            other => return other,
        };
        let cause = match (likelihood, cause) {
            (Likelihood::Own, PathCause::Refused | PathCause::WrongProgram) => {
                PathCause::OwnAddress
            }
            _ => cause,
        };
        PathFailure::new(target, cause).into()
    }
}

#[cfg(test)]
mod tests;
