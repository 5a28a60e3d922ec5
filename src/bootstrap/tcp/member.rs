//! The side of every rank but 0: connecting to the root until it answers, and then sending it a
//! block in each round.

use std::fmt::Display;
use std::io::{self, ErrorKind};
use std::net::IpAddr;
use std::time::{Duration, Instant};

use super::addresses::{Allowed, Resolved};
use super::connection::Connection;
use super::wire::{self, Header};
use super::{Job, within};
use crate::error::{Context, Fault, HandshakeFailure, SetupError};
use crate::sys::stream::Traffic;
use crate::sys::{fd, retry};
use crate::wireup::{self, Route, Target};

/// How long something that has accepted a call may stay silent before every route is tried afresh.
const ANSWER_TIMEOUT: Duration = Duration::from_secs(5);

/// How much longer than the root a member waits. Only the root can say who is late.
const GRACE: Duration = Duration::from_secs(2);

/// The exchange as a rank other than 0 has it.
pub struct Member {
    connection: Connection,
    size: u32,
    timeout: Duration,
}

/// Why an attempt to connect to the root failed.
enum JoinFailure {
    /// The root may not be there yet, or the cause may pass.
    Transient(String),
    /// Calling again would not help.
    Permanent(SetupError),
}

impl From<io::Error> for JoinFailure {
    fn from(error: io::Error) -> Self {
        Self::Transient(fd::explain(error))
    }
}

impl From<SetupError> for JoinFailure {
    fn from(error: SetupError) -> Self {
        Self::Permanent(error)
    }
}

impl Member {
    /// Joins the root, and waits until every other rank has.
    pub fn join(job: &Job<'_>) -> Result<Self, SetupError> {
        let mut member = Self {
            connection: call_until_answered(job)?,
            size: job.place.size,
            timeout: job.timeout,
        };
        member.receive(0, member.deadline())?;
        Ok(member)
    }

    /// Sends our block to the root, and waits for all the blocks.
    pub fn allgather(&mut self, mine: &[u8]) -> Result<Vec<u8>, SetupError> {
        let deadline = self.deadline();
        // If the root has hung up, reading tells more: it may have said why.
        let _ = self.connection.send(&wire::data_frame(mine), deadline);
        self.receive(mine.len().saturating_mul(self.size as usize), deadline)
    }

    /// The address from which we have reached the root.
    pub fn local_address(&self) -> Option<IpAddr> {
        self.connection.local_address()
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
        let header: Header = self.connection.receive(deadline).map_err(lost)?;
        if header == Header::data(length) {
            self.connection.receive_bytes(length, deadline).map_err(lost)
        } else if let Some(length) = header.failure_length() {
            let text = self.connection.receive_bytes(length, deadline).map_err(lost)?;
            let text = String::from_utf8_lossy(&text);
            Err(SetupError(format!("rank 0 reports: {text}")))
        } else {
            Err(SetupError::new("rank 0 is out of step with this rank"))
        }
    }
}

fn call_until_answered(job: &Job<'_>) -> Result<Connection, SetupError> {
    let deadline = Instant::now() + job.timeout;
    let allowed = Allowed::new(job.interfaces, deadline)?;
    let may_pass = |failure: &JoinFailure| matches!(failure, JoinFailure::Transient(_));
    match retry::until(deadline, may_pass, || call_by_each_route(job, &allowed, deadline)) {
        Ok(connection) => Ok(connection),
        Err(JoinFailure::Permanent(error)) => Err(error),
        Err(JoinFailure::Transient(cause)) => {
            let (root, within) = (job.root, within(job.timeout));
            Err(cause).cannot(format_args!("reach rank 0 at PHOTON_ROOT={root} {within}"))
        }
    }
}

fn call_by_each_route(
    job: &Job<'_>,
    allowed: &Allowed<'_>,
    deadline: Instant,
) -> Result<Connection, JoinFailure> {
    // Resolved each time, because a container's name may appear only once it runs.
    let root = Resolved::new(job.root)?;
    let routes = allowed.routes(&root)?;
    let (unix_name, credentials) = (root.unix_name(), wire::credentials(job.place, &job.secret));
    let call = |routes| {
        let (unix_name, credentials) = (unix_name.clone().unwrap_or_default(), credentials.clone());
        let target =
            Target { routes, unix_name, credentials, traffic: Traffic::Control, silence: None };
        wireup::dial_blocking(target, (ANSWER_TIMEOUT, deadline), |_| false)
    };
    // The Unix socket is only for a host whose loopback is down. A refusal or a rejection shows
    // that loopback works.
    let authenticated = call(routes).or_else(|failure| match unix_name {
        Some(_) if !failure.is_refused() && failure.rejection().is_none() => {
            call(vec![Route::Unix])
                .map_err(|second| if second.rejection().is_some() { second } else { failure })
        }
        _ => Err(failure),
    });
    let unfit = |why: &dyn Display| {
        SetupError(format!("the process at PHOTON_ROOT={} is not rank 0: {why}", job.root))
    };
    authenticated.map(|it| Connection::new(it.socket.stream().clone())).map_err(|failure| {
        match failure.rejection() {
            Some(Fault::Handshake(HandshakeFailure::WrongSecret)) => {
                unfit(&"it has another PHOTON_SECRET").into()
            }
            Some(fault) => unfit(&fault).into(),
            None => JoinFailure::Transient(failure.to_string()),
        }
    })
}
