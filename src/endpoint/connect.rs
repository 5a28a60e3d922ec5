//! The client's end of making a connection.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::terms::Side;
use super::{Context, Endpoint, Error, Options};
use crate::error::{Context as _, Fault, SetupError};
use crate::log::Level;
use crate::rma;
use crate::settings::Settings;
use crate::sys::resolve::Host;
use crate::sys::retry;
use crate::sys::stream::Traffic;
use crate::wireup::{self, Authenticated, DialFailure, Likelihood, Route, Target};

/// Stands for no time limit.
const CENTURY: Duration = Duration::from_secs(100 * 365 * 24 * 60 * 60);

/// The `host` of a call.
pub fn parse(host: &str) -> Result<Host<'_>, SetupError> {
    let parsed = Host::parse(host).ok_or("it is no name or address, and must not include a port");
    parsed.cannot(format_args!("find the host {host:?}"))
}

/// Why one attempt came to nothing.
enum Miss {
    /// The name does not resolve yet, or one end is short of something.
    ForNow(SetupError),
    /// No address leads to a host yet.
    Unreached(SetupError),
    ForGood(Error),
}

impl From<Error> for Miss {
    fn from(error: Error) -> Self {
        Self::ForGood(error)
    }
}

impl From<DialFailure> for Miss {
    fn from(failure: DialFailure) -> Self {
        let for_good = |why: &dyn std::fmt::Display| Self::ForGood(SetupError::new(why).into());
        match failure.rejection() {
            Some(fault) => for_good(&fault),
            None if matches!(failure, DialFailure::Unanswered(_)) => {
                Error::TimedOut("the other end to answer").into()
            }
            None if failure.was_hung_up_on() => for_good(&"it hung up"),
            // A refusal says that nothing listens there, which the caller must hear at once.
            None if failure.is_refused() => for_good(&failure),
            None if failure.is_shortage() => Self::ForNow(SetupError::new(failure)),
            None => Self::Unreached(SetupError::new(failure)),
        }
    }
}

impl Endpoint {
    /// Connects to the listener at `host`, which is a name or an address. `context` is asked again
    /// while descriptors, memory or threads are short.
    pub fn connect(
        context: impl Fn() -> std::io::Result<Arc<Context>>,
        (host, port): (&str, u16),
        options: Options,
        timeout: Option<Duration>,
    ) -> Result<Self, Error> {
        let (settings, parsed, now) = (options.settings()?, parse(host)?, Instant::now());
        // A server that has been reached may take as long as the caller allows.
        let (reach_by, deadline) =
            (now + timeout.unwrap_or(settings.timeout), now + timeout.unwrap_or(CENTURY));
        let outcome = retry::until(
            reach_by,
            |miss| !matches!(miss, Miss::ForGood(_)),
            || {
                let unresolved =
                    |why| Miss::ForNow(SetupError(format!("cannot find the host: {why}")));
                let addresses = parsed.resolve(port).map_err(unresolved)?;
                let context = context().map_err(|error| {
                    Miss::ForNow(SetupError::new(crate::error::OsError::from(error)))
                })?;
                attempt(context, &addresses, (&options, &settings), deadline)
            },
        );
        let in_context = |why| SetupError(format!("cannot connect to {host} port {port}: {why}"));
        outcome.map_err(|miss| match miss {
            Miss::Unreached(why) if timeout.is_some() => Error::Unreached(in_context(why)),
            Miss::ForNow(why) | Miss::Unreached(why) | Miss::ForGood(Error::Setup(why)) => {
                in_context(why).into()
            }
            Miss::ForGood(other) => other,
        })
    }
}

fn attempt(
    context: Arc<Context>,
    addresses: &[SocketAddr],
    (options, settings): (&Options, &Settings),
    deadline: Instant,
) -> Result<Endpoint, Miss> {
    let endpoints = &*context.0;
    let transports =
        endpoints.select(options, settings, addresses.iter().any(|it| !it.ip().is_loopback()))?;
    let side = Side::new(options.clone(), settings, transports, [0; 12]);
    let greeted = call(&side, addresses, deadline)?;
    let left = deadline.saturating_duration_since(Instant::now());
    let met = side.meet(&greeted.introduction, left.min(settings.timeout));
    let (terms, plan) = met.ok_or(Error::from(SetupError::new("its greeting is malformed")))?;
    let id = endpoints.add_peer(&side, &greeted, terms, None).map_err(Error::from)?;
    rma::with_wireup(endpoints, |wireup, subscriber| {
        wireup.negotiate(id, greeted, plan, subscriber)
    });

    let worker = rma::Client::worker(endpoints);
    let outcome = rma::poll_until(endpoints, &worker.peer(id).waiters, Some(left), |_| {
        let connection = worker.lock(id);
        connection.session.reporter.transport.map(|_| Ok(())).or(connection.failure().map(Err))
    });
    if outcome != Some(Ok(())) {
        endpoints.release(id);
    }
    endpoints.log.deliver_for(&options.logger);
    let for_good = |why: SetupError| Err(Miss::ForGood(why.into()));
    match outcome {
        Some(Ok(())) => Ok(Endpoint::new(context.clone(), id)),
        Some(Err(fault)) if fault.is_shortage() => Err(Miss::ForNow(SetupError::new(fault))),
        Some(Err(Fault::NoPath)) => for_good(
            side.transports
                .explain("no transport that PHOTON_TRANSPORT allows at both ends reaches it"),
        ),
        Some(Err(Fault::Died | Fault::Dropped)) => for_good(SetupError::new("it hung up")),
        Some(Err(fault)) => for_good(SetupError::new(fault)),
        None => Err(Error::TimedOut("the other end to answer").into()),
    }
}

fn call(
    side: &Side,
    addresses: &[SocketAddr],
    deadline: Instant,
) -> Result<Authenticated, DialFailure> {
    let route = |&target| Route::Tcp { source: None, target, likelihood: Likelihood::Likely };
    let target = Target {
        routes: addresses.iter().map(route).collect(),
        unix_name: String::new(),
        credentials: side.credentials(),
        traffic: Traffic::Bulk,
        silence: Some(side.timeout),
    };
    wireup::dial_blocking(target, (side.timeout, deadline), |address| {
        side.options.logger.say(Level::Warn, format_args!("{}", DialFailure::Unanswered(address)));
        true
    })
}
