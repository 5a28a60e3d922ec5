//! Calling a listener by name, on a thread that waits for the outcome.

use std::fmt::{self, Display};
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::Tokens;
use super::dial_schedule::DialSchedule;
use super::dialer::{Dialer, Outcome, Target};
use super::handshake::Authenticated;
use crate::error::{Fault, PathCause, PathFailure};
use crate::sys::poller::Poller;

/// Why one round of attempts, by every route, has failed.
pub enum DialFailure {
    /// Something at this address has accepted a call, and has not answered it.
    Unanswered(SocketAddr),
    /// Each route has failed, for these reasons.
    Failed(Vec<Fault>),
}

impl DialFailure {
    fn faults(&self) -> &[Fault] {
        if let Self::Failed(faults) = self { faults } else { &[] }
    }

    /// Whether some host has said that nothing listens there.
    pub fn is_refused(&self) -> bool {
        let is_refusal = |fault: &Fault| {
            matches!(fault, Fault::Path(PathFailure { cause: PathCause::Refused, .. }))
        };
        self.faults().iter().any(is_refusal)
    }

    /// Whether either end lacked descriptors or memory.
    pub fn is_shortage(&self) -> bool {
        self.faults().iter().any(|fault| fault.is_shortage())
    }

    /// What was wrong with a listener that has answered. Calling again would not mend that.
    pub fn rejection(&self) -> Option<Fault> {
        self.faults()
            .iter()
            .copied()
            .find(|fault| matches!(fault, Fault::Handshake(_) | Fault::Protocol(_)))
    }

    /// Whether a listener has answered, and then hung up.
    pub fn was_hung_up_on(&self) -> bool {
        let is_hang_up = |fault: &Fault| {
            matches!(fault, Fault::Path(PathFailure { cause: PathCause::Reset, .. }))
        };
        self.faults().iter().any(is_hang_up)
    }
}

impl Display for DialFailure {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let describe = |fault: &Fault| match fault {
            Fault::Path(failure) => failure.to_string(),
            Fault::Connect(error) => error.to_string(),
            other => other.to_string(),
        };
        match self {
            Self::Unanswered(address) => write!(
                out,
                "{address} accepted the call, but has not answered: its process is stopped, or another program has the port"
            ),
            Self::Failed(faults) => {
                out.write_str(&Vec::from_iter(faults.iter().map(describe)).join(". "))
            }
        }
    }
}

/// Tries each route to `target` once, until `deadline`. If something has accepted a call and said
/// nothing for `patience`, `keeps_waiting` is told its address and decides.
pub fn dial_blocking(
    target: Target,
    (patience, deadline): (Duration, Instant),
    mut keeps_waiting: impl FnMut(SocketAddr) -> bool,
) -> Result<Authenticated, DialFailure> {
    let failure_of = |error: std::io::Error| DialFailure::Failed(vec![error.into()]);
    let poller = Arc::new(Poller::new().map_err(failure_of)?);
    let plan = |routes| DialSchedule::once(routes, patience, Instant::now());
    let mut dialer = Dialer::new(Tokens::new(poller.clone(), 0), target, plan);
    let mut outcome = dialer.handle_timers(Instant::now());
    loop {
        match outcome.take() {
            Some(Outcome::Authenticated(authenticated)) => return Ok(authenticated),
            Some(Outcome::Failed(_)) => {
                return Err(DialFailure::Failed(dialer.dial().failures().collect()));
            }
            Some(Outcome::Unanswered(address)) if !keeps_waiting(address) => {
                return Err(DialFailure::Unanswered(address));
            }
            Some(Outcome::Unanswered(_)) | None => {}
        }
        let wake = dialer.next_due().map_or(deadline, |due| due.min(deadline));
        let mut ready = Vec::new();
        poller
            .wait(Some(wake.saturating_duration_since(Instant::now())), |token| ready.push(token))
            .map_err(failure_of)?;
        let now = Instant::now();
        outcome = ready
            .iter()
            .find_map(|&token| dialer.handle(token))
            .or_else(|| dialer.handle_timers(now));
        if outcome.is_none() && ready.is_empty() && now >= deadline {
            return Err(dialer
                .dial()
                .time_out()
                .map_or_else(DialFailure::Unanswered, DialFailure::Failed));
        }
    }
}
