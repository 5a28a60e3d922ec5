//! Calling a peer by each of its routes, until one leads to it.
//!
//! A route that is slow to answer does not hold up the next for long. The first call on which the
//! peer proves the job's secret is the one that counts.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use super::address::Route;
use crate::error::{Fault, OsError};

/// The head start that one TCP route has on the next.
const STAGGER: Duration = Duration::from_millis(200);

/// A refusal nearly always means that the peer has died, which must be known within a second. It
/// may come from a firewall or another host, so the other routes get this long to connect.
const AFTER_REFUSAL: Duration = Duration::from_millis(700);

const BETWEEN_ROUNDS: Duration = Duration::from_millis(10);

const RETRY_UNREACHABLE: Duration = Duration::from_secs(1);

/// Whatever hangs up on TCP calls this often is not the peer.
const MOST_HANG_UPS: u32 = 1000;

/// What a [`Dial`] wants next.
#[derive(Debug, PartialEq, Eq)]
pub enum Step {
    /// A call by this route, and then to be told of it.
    Call(Route),
    /// Nothing until a call fails, or until this time.
    Wait(Option<Instant>),
    /// That this call be ended, if it has yet to connect.
    Expire(u64),
    /// No route leads to the peer.
    GiveUp(Fault),
}

struct Call {
    token: u64,
    route: Route,
    /// Its time has run out, and it was found to be connected.
    spared: bool,
}

pub struct Dial {
    routes: Vec<Route>,
    timeout: Duration,
    untried: VecDeque<Route>,
    calls: Vec<Call>,
    next_call: Instant,
    /// For connecting. A peer that has been reached may take as long as it likes.
    deadline: Instant,
    fault: Option<Fault>,
    /// Something listens, but had no room for us.
    try_again: bool,
    hang_ups: u32,
    /// The network has no way to the host, or we have no free port, which may pass.
    unreachable: bool,
}

impl Dial {
    pub fn new(routes: Vec<Route>, timeout: Duration, now: Instant) -> Self {
        Self {
            untried: routes.iter().copied().collect(),
            routes,
            timeout,
            calls: Vec::new(),
            next_call: now,
            deadline: now + timeout,
            fault: None,
            try_again: false,
            hang_ups: 0,
            unreachable: false,
        }
    }

    /// The same, after a pause.
    pub fn later(routes: Vec<Route>, timeout: Duration, now: Instant) -> Self {
        Self::new(routes, timeout, now + BETWEEN_ROUNDS)
    }

    /// The tokens of the calls under way.
    pub fn calls(&self) -> impl Iterator<Item = u64> {
        self.calls.iter().map(|call| call.token)
    }

    pub fn step(&mut self, now: Instant) -> Step {
        let is_local = self.calls.iter().any(|call| call.route == Route::Unix);
        if let Some(&route) = self.untried.front().filter(|_| !is_local) {
            if now < self.next_call {
                return Step::Wait(Some(self.next_call));
            }
            self.untried.pop_front();
            return Step::Call(route);
        }
        if let Some(call) = self.calls.iter_mut().find(|call| !call.spared && !is_local) {
            call.spared = now >= self.deadline;
            return if call.spared {
                Step::Expire(call.token)
            } else {
                Step::Wait(Some(self.deadline))
            };
        }
        if !self.calls.is_empty() {
            return Step::Wait(None);
        }
        if self.try_again && self.hang_ups < MOST_HANG_UPS {
            let routes = std::mem::take(&mut self.routes);
            *self = Self { hang_ups: self.hang_ups, ..Self::later(routes, self.timeout, now) };
            return Step::Wait(Some(self.next_call));
        }
        if std::mem::take(&mut self.unreachable)
            && self.fault != Some(Fault::Absent)
            && now + RETRY_UNREACHABLE < self.deadline
        {
            (self.untried, self.next_call) =
                (self.routes.iter().copied().collect(), now + RETRY_UNREACHABLE);
            return Step::Wait(Some(self.next_call));
        }
        Step::GiveUp(self.fault.unwrap_or(if self.routes.is_empty() {
            Fault::NoPath
        } else {
            Fault::Absent
        }))
    }

    /// A call by `route` is under way on the line `token`.
    pub fn called(&mut self, token: u64, route: Route, now: Instant) {
        self.calls.push(Call { token, route, spared: false });
        if self.fault != Some(Fault::Absent) {
            self.next_call = now + STAGGER;
        }
    }

    /// The call on the line `token` has failed.
    pub fn call_failed(&mut self, token: u64, fault: Fault, now: Instant) {
        if let Some(position) = self.calls.iter().position(|call| call.token == token) {
            let route = self.calls.remove(position).route;
            self.route_failed(route, fault, now);
        }
    }

    pub fn route_failed(&mut self, route: Route, fault: Fault, now: Instant) {
        self.next_call = now;
        match (route, fault) {
            // The peer is on another host, or gone.
            (Route::Unix, Fault::Connect(OsError(libc::ECONNREFUSED))) => {}
            (Route::Unix, _) => {
                self.untried.clear();
                self.try_again =
                    matches!(fault, Fault::Died | Fault::Connect(OsError(libc::EAGAIN)));
                self.fault = Some(fault);
            }
            (_, Fault::Connect(OsError(libc::ECONNREFUSED))) => {
                self.deadline = self.deadline.min(now + AFTER_REFUSAL);
                self.fault = Some(Fault::Absent);
            }
            (_, Fault::Died) => (self.try_again, self.hang_ups) = (true, self.hang_ups + 1),
            // Only the peer says why it cannot talk.
            (_, Fault::Declined(_)) => self.fault = Some(fault),
            _ => {
                self.unreachable |= matches!(
                    fault,
                    Fault::Connect(OsError(
                        libc::EHOSTUNREACH | libc::ETIMEDOUT | libc::EADDRNOTAVAIL
                    ))
                );
                self.fault = self.fault.or(Some(fault));
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use std::net::SocketAddr;

    use super::*;

    const TIMEOUT: Duration = Duration::from_secs(60);
    const REFUSED: Fault = Fault::Connect(OsError(libc::ECONNREFUSED));
    const TIMED_OUT: Fault = Fault::Connect(OsError(libc::ETIMEDOUT));

    fn tcp(port: u16) -> Route {
        Route::Tcp { source: None, target: SocketAddr::new([192, 0, 2, 1].into(), port) }
    }

    /// A dial of a peer on another host, whose first call is under way on line 1.
    fn far_dial(now: Instant) -> Dial {
        let mut dial = Dial::new(vec![Route::Unix, tcp(1), tcp(2)], TIMEOUT, now);
        assert_eq!(dial.step(now), Step::Call(Route::Unix));
        dial.route_failed(Route::Unix, REFUSED, now);
        assert_eq!(dial.step(now), Step::Call(tcp(1)));
        dial.called(1, tcp(1), now);
        dial
    }

    #[test]
    fn a_silent_route_delays_the_next_briefly_and_fails_at_the_time_out() {
        let now = Instant::now();
        let mut dial = far_dial(now);
        assert_eq!(dial.step(now), Step::Wait(Some(now + STAGGER)));
        assert_eq!(dial.step(now + STAGGER), Step::Call(tcp(2)));
        dial.called(2, tcp(2), now + STAGGER);
        assert_eq!(dial.step(now + STAGGER), Step::Wait(Some(now + TIMEOUT)));
        for token in [1, 2] {
            assert_eq!(dial.step(now + TIMEOUT), Step::Expire(token));
            dial.call_failed(token, TIMED_OUT, now + TIMEOUT);
        }
        assert_eq!(dial.step(now + TIMEOUT), Step::GiveUp(TIMED_OUT));
    }

    #[test]
    fn a_refusal_leaves_silent_routes_under_a_second_and_a_connected_one_for_ever() {
        let now = Instant::now();
        let mut dial = far_dial(now);
        dial.call_failed(1, REFUSED, now);
        assert_eq!(dial.step(now), Step::Call(tcp(2)));
        dial.called(2, tcp(2), now);
        assert_eq!(dial.step(now + AFTER_REFUSAL), Step::Expire(2));
        assert_eq!(dial.step(now + AFTER_REFUSAL), Step::Wait(None));
        dial.call_failed(2, TIMED_OUT, now);
        assert_eq!(dial.step(now + AFTER_REFUSAL), Step::GiveUp(Fault::Absent));
    }

    #[test]
    fn a_slow_peer_on_this_host_is_never_called_by_tcp() {
        let now = Instant::now();
        let mut dial = Dial::new(vec![Route::Unix, tcp(1)], TIMEOUT, now);
        assert_eq!(dial.step(now), Step::Call(Route::Unix));
        dial.called(1, Route::Unix, now);
        assert_eq!(dial.step(now + 2 * TIMEOUT), Step::Wait(None));
        dial.call_failed(1, Fault::Died, now);
        assert_eq!(dial.step(now), Step::Wait(Some(now + BETWEEN_ROUNDS)));
        assert_eq!(dial.step(now + BETWEEN_ROUNDS), Step::Call(Route::Unix));
    }
}
