//! The side of every rank but 0: calling the root until it answers, then following its lead.

use std::io::{self, ErrorKind};
use std::net::IpAddr;
use std::time::{Duration, Instant};

use zerocopy::IntoBytes;

use super::addresses::{Allowed, Resolved, Route};
use super::link::Link;
use super::wire::{self, Header, Hello, Preamble};
use super::{Job, within};
use crate::error::{Context, OsError, PathCause, PathFailure, SetupError};
use crate::secret::{Nonce, Proof};
use crate::sys::stream::{Stream, Traffic};
use crate::sys::{random, retry, tcp};

/// How long something that has accepted a call may stay silent before the next route has its turn.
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
    let (mut causes, mut lasting) = (Vec::new(), None);
    for (tried, route) in routes.iter().enumerate() {
        let stream = connect(route, &root, retry::end_of_turn(deadline, routes.len() - tried));
        match stream.and_then(|stream| greet(job, route, Link::new(stream), deadline)) {
            Ok(link) => return Ok(link),
            Err(Miss::ForNow(cause)) => causes.push(cause),
            Err(miss) => lasting = lasting.or(Some(miss)),
        }
    }
    Err(lasting.unwrap_or(Miss::ForNow(causes.join(". "))))
}

fn connect(route: &Route, root: &Resolved, deadline: Instant) -> Result<Stream, Miss> {
    Stream::connect(route.source, route.target, Traffic::Control, deadline).or_else(|error| {
        let cause = match OsError::from(&error) {
            shortage if shortage.is_shortage() => return Err(error.into()),
            other => PathCause::of_connecting(other),
        };
        // Where loopback works well enough to refuse a call, the root would be reached by it.
        let name = root.unix_name().filter(|_| cause != PathCause::Refused);
        let stream = name.and_then(|name| Stream::connect_unix(&name).ok());
        stream.ok_or_else(|| Miss::ForNow(PathFailure::new(route.target, cause).to_string()))
    })
}

fn greet(job: &Job<'_>, route: &Route, mut link: Link, deadline: Instant) -> Result<Link, Miss> {
    let (target, turn_ends) = (route.target, deadline.min(Instant::now() + TURN));
    let unfit =
        |reason: &str| SetupError(format!("the process at PHOTON_ROOT ({target}) {reason}"));
    let lost = |error| Miss::ForNow(format!("{target} accepted the call, but then: {error}"));

    // Ours goes first, so that a root of another version can say so too.
    link.send(Preamble::OURS.as_bytes(), turn_ends).map_err(lost)?;
    let preamble: Preamble = link.receive(turn_ends).map_err(lost)?;
    preamble.check().map_err(|reason| unfit(&reason))?;
    let challenge: Nonce = link.receive(turn_ends).map_err(lost)?;

    let nonce = random::bytes().cannot("get random bytes")?;
    let hello = Hello::new(job.place, nonce, &job.secret, &challenge);
    // From here on the root may count us in, and would take our hanging up for a death.
    link.send(hello.as_bytes(), deadline).map_err(lost)?;
    let proof: Proof = link.receive(deadline).map_err(lost)?;
    if hello.is_welcomed_by(&proof, &job.secret, &challenge) {
        Ok(link)
    } else {
        Err(unfit("has another PHOTON_SECRET").into())
    }
}
