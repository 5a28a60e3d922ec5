//! Calling the root or a parent.

use std::fmt::Display;
use std::io;
use std::time::{Duration, Instant};

use super::addresses::{Allowed, Resolved};
use super::connection::Connection;
use super::{Job, wire};
use crate::Rank;
use crate::error::{Context, Fault, HandshakeFailure, SetupError};
use crate::settings::HostAndPort;
use crate::sys::stream::Traffic;
use crate::sys::{fd, retry};
use crate::wireup::{self, Address, DialFailure, Network, Route, Target};

/// How long something that has accepted a call may stay silent before every route is tried afresh.
const ANSWER_TIMEOUT: Duration = Duration::from_secs(5);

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

/// Calls the root at the `address` that the launcher has passed on, until it answers.
pub fn inviting_root(
    job: &Job<'_>,
    address: &[u8],
    deadline: Instant,
) -> Result<Connection, SetupError> {
    at_address(job, 0, address, deadline, |_| true)
}

/// Calls `rank` at the `address` that the root has passed on. The root can stand in for it, so only
/// a shortage is worth another attempt.
pub fn parent(
    job: &Job<'_>,
    rank: Rank,
    address: &[u8],
    deadline: Instant,
) -> Result<Connection, SetupError> {
    at_address(job, rank, address, deadline, DialFailure::is_shortage)
}

fn at_address(
    job: &Job<'_>,
    rank: Rank,
    address: &[u8],
    deadline: Instant,
    may_pass: fn(&DialFailure) -> bool,
) -> Result<Connection, SetupError> {
    let attempt = format!("reach rank {rank}");
    let address = Address::decode(address).ok_or("its address is too short").cannot(&attempt)?;
    let call = |routes| {
        let target = target(job, rank, routes, address.unix_name());
        wireup::dial_blocking(target, (ANSWER_TIMEOUT, deadline), |_| true)
    };
    // The Unix socket has a random name, so it answers or refuses at once wherever the rank is.
    let by_any_route = || match call(vec![Route::Unix]) {
        Err(failure) if address.is_public() && !failure.is_shortage() => {
            // Start-up reports a bad `PHOTON_TCP_INTERFACE` later, on every rank.
            let network =
                Network::of_this_host(&job.settings.tcp_interfaces).map_err(|_| failure)?;
            call(network.routes(&address))
        }
        outcome => outcome,
    };
    let authenticated = retry::until(deadline, may_pass, by_any_route).cannot(&attempt)?;
    Ok(Connection::new(rank, &authenticated))
}

fn target(job: &Job<'_>, rank: Rank, routes: Vec<Route>, unix_name: String) -> Target {
    let credentials = wire::credentials(job.place, job.secret, rank);
    Target { routes, unix_name, credentials, traffic: Traffic::Control, silence: None }
}

/// Calls `PHOTON_ROOT` until rank 0 answers there.
pub fn named_root(
    job: &Job<'_>,
    name: &HostAndPort,
    deadline: Instant,
) -> Result<Connection, SetupError> {
    let allowed = Allowed::new(&job.settings.tcp_interfaces, deadline)?;
    let may_pass = |failure: &JoinFailure| matches!(failure, JoinFailure::Transient(_));
    match retry::until(deadline, may_pass, || call_by_each_route(job, name, &allowed, deadline)) {
        Ok(connection) => Ok(connection),
        Err(JoinFailure::Permanent(error)) => Err(error),
        Err(JoinFailure::Transient(cause)) => {
            let within = job.within_time_to_join();
            Err(cause).cannot(format_args!("reach rank 0 at PHOTON_ROOT={name} {within}"))
        }
    }
}

fn call_by_each_route(
    job: &Job<'_>,
    name: &HostAndPort,
    allowed: &Allowed<'_>,
    deadline: Instant,
) -> Result<Connection, JoinFailure> {
    // Resolved each time, because a container's name may appear only once it runs.
    let root = Resolved::new(name)?;
    let routes = allowed.routes(&root)?;
    let unix_name = root.unix_name();
    let call = |routes| {
        let target = target(job, 0, routes, unix_name.clone().unwrap_or_default());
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
        SetupError(format!("the process at PHOTON_ROOT={name} is not rank 0: {why}"))
    };
    authenticated.map(|it| Connection::new(0, &it)).map_err(|failure| match failure.rejection() {
        Some(Fault::Handshake(HandshakeFailure::WrongSecret)) => {
            unfit(&"it has another PHOTON_SECRET").into()
        }
        Some(fault) => unfit(&fault).into(),
        None => JoinFailure::Transient(failure.to_string()),
    })
}
