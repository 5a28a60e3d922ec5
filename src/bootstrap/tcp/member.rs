//! The side of every rank but 0: calling the root until it answers, then following its lead.

use std::fmt::Display;
use std::io::{self, ErrorKind};
use std::net::IpAddr;
use std::time::{Duration, Instant};

use super::addresses::{Allowed, Resolved};
use super::link::Link;
use super::wire::{self, Header};
use super::{Job, within};
use crate::error::{Context, Fault, GreetingFailure, SetupError};
use crate::sys::stream::Traffic;
use crate::sys::{retry, tcp};
use crate::wireup::{self, Route, Target};

/// How long something that has accepted a call may stay silent before every route is tried afresh.
const TURN: Duration = Duration::from_secs(5);

/// How much longer than the root a member waits. Only the root can say who is late.
const GRACE: Duration = Duration::from_secs(2);

/// One point of the star.
pub struct Member {
    link: Link,
    size: u32,
    timeout: Duration,
}

/// Why a call to the root came to nothing.
enum Miss {
    /// The root may not be there yet, or the cause may pass.
    ForNow(String),
    /// Calling again would not help.
    ForGood(SetupError),
}

impl From<io::Error> for Miss {
    fn from(error: io::Error) -> Self {
        Self::ForNow(tcp::explain(error))
    }
}

impl From<SetupError> for Miss {
    fn from(error: SetupError) -> Self {
        Self::ForGood(error)
    }
}

impl Member {
    /// Joins the root, and waits until every other rank has.
    pub fn join(job: &Job<'_>) -> Result<Self, SetupError> {
        let mut member =
            Self { link: call_until_answered(job)?, size: job.place.size, timeout: job.timeout };
        member.receive(0, member.deadline())?;
        Ok(member)
    }

    /// Sends our block to the root, and waits for all the blocks.
    pub fn allgather(&mut self, mine: &[u8]) -> Result<Vec<u8>, SetupError> {
        let deadline = self.deadline();
        // If the root has hung up, reading tells more: it may have said why.
        let _ = self.link.send(&wire::data_frame(mine), deadline);
        self.receive(mine.len().saturating_mul(self.size as usize), deadline)
    }

    /// The address from which we have reached the root.
    pub fn local_address(&self) -> Option<IpAddr> {
        self.link.local_address()
    }

    fn deadline(&self) -> Instant {
        Instant::now() + self.timeout + GRACE
    }

    /// The body of the next frame, which must be data of this `length`.
    fn receive(&mut self, length: usize, deadline: Instant) -> Result<Vec<u8>, SetupError> {
        let lost = |error: io::Error| match error.kind() {
            ErrorKind::TimedOut => {
                SetupError(format!("rank 0 did not answer {}", within(self.timeout)))
            }
            ErrorKind::HostUnreachable | ErrorKind::NetworkUnreachable => {
                SetupError(format!("rank 0's host has stopped answering: {error}"))
            }
            _ => SetupError(format!("rank 0 left during start-up: {error}")),
        };
        let header: Header = self.link.receive(deadline).map_err(lost)?;
        if header == Header::data(length) {
            self.link.receive_bytes(length, deadline).map_err(lost)
        } else if let Some(length) = header.failure_length() {
            let text = self.link.receive_bytes(length, deadline).map_err(lost)?;
            let text = String::from_utf8_lossy(&text);
            Err(SetupError(format!("rank 0 reports: {text}")))
        } else {
            Err(SetupError::new("rank 0 is out of step with this rank"))
        }
    }
}

fn call_until_answered(job: &Job<'_>) -> Result<Link, SetupError> {
    let allowed = Allowed::new(job.interfaces)?;
    let deadline = Instant::now() + job.timeout;
    let may_pass = |miss: &Miss| matches!(miss, Miss::ForNow(_));
    match retry::until(deadline, may_pass, || call_by_each_route(job, &allowed, deadline)) {
        Ok(link) => Ok(link),
        Err(Miss::ForGood(error)) => Err(error),
        Err(Miss::ForNow(cause)) => {
            let (root, within) = (job.root, within(job.timeout));
            Err(cause).cannot(format_args!("reach rank 0 at PHOTON_ROOT={root} {within}"))
        }
    }
}

fn call_by_each_route(
    job: &Job<'_>,
    allowed: &Allowed<'_>,
    deadline: Instant,
) -> Result<Link, Miss> {
    // Resolved each time, because a container's name may appear only once it runs.
    let root = Resolved::new(job.root)?;
    let routes = allowed.routes(&root)?;
    let (unix_name, credentials) = (root.unix_name(), wire::credentials(job.place, &job.secret));
    let call = |routes| {
        let (unix_name, credentials) = (unix_name.clone().unwrap_or_default(), credentials.clone());
        let target =
            Target { routes, unix_name, credentials, traffic: Traffic::Control, silence: None };
        wireup::call(target, (TURN, deadline), |_| false)
    };
    // Where loopback works well enough to refuse a call, the root would be reached by it.
    let greeted = call(routes).or_else(|failure| match unix_name {
        Some(_) if !failure.is_refused() && failure.rejection().is_none() => {
            call(vec![Route::Unix])
                .map_err(|second| if second.rejection().is_some() { second } else { failure })
        }
        _ => Err(failure),
    });
    let unfit = |why: &dyn Display| {
        SetupError(format!("the process at PHOTON_ROOT={} is not rank 0: {why}", job.root))
    };
    greeted.map(|it| Link::new(it.socket.stream().clone())).map_err(|failure| {
        match failure.rejection() {
            Some(Fault::Greeting(GreetingFailure::WrongSecret)) => {
                unfit(&"it has another PHOTON_SECRET").into()
            }
            Some(fault) => unfit(&fault).into(),
            None => Miss::ForNow(failure.to_string()),
        }
    })
}
