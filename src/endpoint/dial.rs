//! The client's end of making a connection.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use zerocopy::IntoBytes;

use super::deadline::Deadline;
use super::devices::Offer;
use super::greeting::{Card, Hello, Preamble, Welcome};
use super::setup::Meeting;
use super::{Endpoint, Error, Options};
use crate::error::{Context, OsError, PathCause, PathFailure, SetupError};
use crate::secret::Nonce;
use crate::sys::resolve::Host;
use crate::sys::stream::{Stream, Traffic};
use crate::sys::{random, retry};

/// Connects to the listener at `host`, which is a name or an address.
pub fn connect(
    host: &str,
    port: u16,
    options: Options,
    timeout: Option<Duration>,
) -> Result<Endpoint, Error> {
    let (deadline, settings) = (Deadline::after(timeout), options.settings()?);
    let card = Card::new(&options, Offer::new(&settings)?, random::bytes()?);
    let parsed = parse(host)?;
    let attempt = || {
        // A server that has been reached may take as long as the caller allows.
        let limit = Deadline::after(timeout.or(Some(settings.timeout)));
        let called = retry::until(limit.0, Miss::may_pass, || call(parsed, port, limit));
        let (socket, peer) = called.map_err(|miss| miss.into_error(timeout.is_some()))?;
        let meeting = Meeting { socket: Arc::new(socket), deadline };
        meeting.socket.watch_for_silence(settings.timeout)?;
        let theirs = greet(&meeting, card, &options)?;
        let established = meeting.establish([card, theirs], true, (&options, &settings))?;
        Endpoint::start(established, peer, settings.timeout, options.logger.clone())
    };
    let in_context = |why| SetupError(format!("cannot connect to {host} port {port}: {why}"));
    attempt().map_err(|error| match error {
        Error::Setup(why) => Error::Setup(in_context(why)),
        Error::Unreached(why) => Error::Unreached(in_context(why)),
        other => other,
    })
}

/// The `host` of a call.
pub fn parse(host: &str) -> Result<Host<'_>, SetupError> {
    let parsed = Host::parse(host).ok_or("it is no name or address, and must not include a port");
    parsed.cannot(format_args!("find the host {host:?}"))
}

/// Why one round of calls came to nothing.
enum Miss {
    Unresolved(std::io::Error),
    Shortage(OsError),
    /// For each address.
    Paths(Vec<PathFailure>),
}

impl Miss {
    /// A refusal says that nothing listens there, which the caller must hear at once.
    fn may_pass(&self) -> bool {
        !matches!(self, Self::Paths(all) if all.iter().any(|it| it.cause == PathCause::Refused))
    }

    fn into_error(self, has_own_timeout: bool) -> Error {
        let has_timed_out = has_own_timeout && self.may_pass();
        match self {
            Self::Unresolved(why) => SetupError(format!("cannot find the host: {why}")).into(),
            Self::Shortage(error) => SetupError::new(error).into(),
            Self::Paths(all) => {
                let why = Vec::from_iter(all.iter().map(PathFailure::to_string)).join(". ");
                if has_timed_out {
                    Error::Unreached(SetupError(why))
                } else {
                    SetupError(why).into()
                }
            }
        }
    }
}

/// Tries each address in turn, for its share of the time that is left.
fn call(host: Host<'_>, port: u16, limit: Deadline) -> Result<(Stream, SocketAddr), Miss> {
    let addresses = host.resolve(port).map_err(Miss::Unresolved)?;
    let mut failures = Vec::new();
    for (tried, &address) in addresses.iter().enumerate() {
        let turn_ends = retry::end_of_turn(limit.0, addresses.len() - tried);
        match Stream::connect(None, address, Traffic::Bulk, turn_ends).map_err(OsError::from) {
            Ok(socket) => return Ok((socket, address)),
            Err(error) if error.is_shortage() => return Err(Miss::Shortage(error)),
            Err(error) => failures.push(PathFailure::new(address, PathCause::of_connecting(error))),
        }
    }
    Err(Miss::Paths(failures))
}

/// Gives the server's card.
fn greet(meeting: &Meeting, card: Card, options: &Options) -> Result<Card, Error> {
    if let Err(why) = meeting.hear::<Preamble>()?.check() {
        // Only so that its log can name the cause too.
        let _ = meeting.say(Preamble::OURS.as_bytes());
        return Err(SetupError(why).into());
    }
    let challenge: Nonce = meeting.hear()?;
    let hello = Hello::new(card, options, &challenge);
    meeting.say(hello.as_bytes())?;
    let welcome: Welcome = meeting.hear()?;
    hello.check(&welcome, options, &challenge).map_err(SetupError::new)?;
    Ok(welcome.card)
}
