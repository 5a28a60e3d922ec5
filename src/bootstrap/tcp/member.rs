//! The side of every rank but 0: calling the root until it answers, then following its lead.

use std::io::{self, ErrorKind};
use std::thread;
use std::time::{Duration, Instant};

use zerocopy::IntoBytes;

use super::addresses::{self, Allowed, Route};
use super::link::Link;
use super::wire::{self, Header, Hello, Preamble};
use super::{Job, within};
use crate::error::{Context, SetupError};
use crate::secret::{Nonce, Proof};
use crate::sys::{random, tcp};

/// How long one route may stay silent before the next has its turn.
const TURN: Duration = Duration::from_secs(5);

/// The bounds of the pause between calls, which grows with the time already spent.
const SHORTEST_PAUSE: Duration = Duration::from_millis(1);
const LONGEST_PAUSE: Duration = Duration::from_millis(500);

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
    /// The root may not be there yet.
    ForNow(io::Error),
    /// Calling again would not help.
    ForGood(SetupError),
}

impl From<io::Error> for Miss {
    fn from(error: io::Error) -> Self {
        if tcp::is_descriptor_limit(&error) {
            let cause = tcp::explain(error);
            Self::ForGood(SetupError(format!("cannot call rank 0: {cause}")))
        } else {
            Self::ForNow(error)
        }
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

    fn deadline(&self) -> Instant {
        Instant::now() + self.timeout + GRACE
    }

    /// The body of the next frame, which must be data of this `length`.
    fn receive(&mut self, length: usize, deadline: Instant) -> Result<Vec<u8>, SetupError> {
        let lost = |error: io::Error| match error.kind() {
            ErrorKind::TimedOut => {
                SetupError(format!("rank 0 did not answer {}", within(self.timeout)))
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
    let start = Instant::now();
    let deadline = start + job.timeout;
    loop {
        let cause = match call_by_each_route(job, &allowed, deadline) {
            Ok(link) => return Ok(link),
            Err(Miss::ForGood(error)) => return Err(error),
            Err(Miss::ForNow(cause)) => cause,
        };
        let pause = (start.elapsed() / 8).clamp(SHORTEST_PAUSE, LONGEST_PAUSE);
        thread::sleep(pause.min(deadline.saturating_duration_since(Instant::now())));
        if Instant::now() >= deadline {
            let (root, within) = (job.root, within(job.timeout));
            return Err(cause).cannot(format_args!("reach rank 0 at PHOTON_ROOT={root} {within}"));
        }
    }
}

fn call_by_each_route(
    job: &Job<'_>,
    allowed: &Allowed<'_>,
    deadline: Instant,
) -> Result<Link, Miss> {
    // Resolved each time, because a container's name may appear only once it runs.
    let routes = allowed.routes(&addresses::resolve(job.root)?)?;
    let mut worst = Miss::ForNow(ErrorKind::NotFound.into());
    for route in routes {
        match (call(job, &route, deadline), &worst) {
            (Ok(link), _) => return Ok(link),
            (Err(miss), Miss::ForNow(_)) => worst = miss,
            (Err(_), Miss::ForGood(_)) => {}
        }
    }
    Err(worst)
}

fn call(job: &Job<'_>, route: &Route, deadline: Instant) -> Result<Link, Miss> {
    let turn_ends = deadline.min(Instant::now() + TURN);
    let mut link = Link::new(tcp::connect(route.source, route.target, turn_ends)?);
    let unfit = |reason: &str| {
        let target = route.target;
        SetupError(format!("the process at PHOTON_ROOT ({target}) {reason}"))
    };

    // Ours goes first, so that a root of another version can say so too.
    link.send(Preamble::OURS.as_bytes(), turn_ends)?;
    let preamble: Preamble = link.receive(turn_ends)?;
    preamble.check().map_err(|reason| unfit(&reason))?;
    let challenge: Nonce = link.receive(turn_ends)?;

    let nonce = random::bytes().cannot("get random bytes")?;
    let hello = Hello::new(job.place, nonce, &job.secret, &challenge);
    // From here on the root may count us in, and would take our hanging up for a death.
    link.send(hello.as_bytes(), deadline)?;
    let proof: Proof = link.receive(deadline)?;
    if hello.is_welcomed_by(&proof, &job.secret, &challenge) {
        Ok(link)
    } else {
        Err(unfit("has another PHOTON_SECRET").into())
    }
}
