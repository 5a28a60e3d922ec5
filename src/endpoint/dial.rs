//! The client's end of making a connection.

use std::io;
use std::net::{SocketAddr, ToSocketAddrs};
use std::sync::Arc;
use std::time::Duration;

use rustix::event::PollFlags;
use zerocopy::IntoBytes;

use super::deadline::Deadline;
use super::devices::Offer;
use super::greeting::{Card, Hello, Preamble, Welcome};
use super::setup::{Meeting, failure_of};
use super::{Endpoint, Error, Options};
use crate::error::{Context, SetupError};
use crate::secret::Nonce;
use crate::sys::random;
use crate::sys::stream::Stream;
use crate::sys::tcp::wait_for;

/// Connects to the listener at `host`, which is a name or an address.
pub fn connect(
    host: &str,
    port: u16,
    options: Options,
    timeout: Option<Duration>,
) -> Result<Endpoint, Error> {
    let (deadline, settings) = (Deadline::after(timeout), options.settings()?);
    let card = Card::new(&options, Offer::new(&settings)?, random::bytes()?);
    let addresses = resolve(host, port)?;
    let attempt = || {
        let socket = Arc::new(call_any(&addresses, deadline).map_err(failure_of)?);
        let (peer, meeting) = (socket.peer()?, Meeting { socket, deadline });
        meeting.socket.watch_for_silence(settings.timeout)?;
        let theirs = greet(&meeting, card, &options)?;
        let established = meeting.establish([card, theirs], true, (&options, &settings))?;
        Endpoint::start(established, peer, settings.timeout, options.logger.clone())
    };
    attempt().map_err(|error| match error {
        Error::Setup(why) => {
            SetupError(format!("cannot connect to {host} port {port}: {why}")).into()
        }
        other => other,
    })
}

/// The addresses of `host`. There is at least one.
pub fn resolve(host: &str, port: u16) -> Result<Vec<SocketAddr>, SetupError> {
    let found = (host, port).to_socket_addrs().map(Vec::from_iter);
    let any =
        |found: Vec<_>| (!found.is_empty()).then_some(found).ok_or(io::ErrorKind::NotFound.into());
    found.and_then(any).cannot(format_args!("find the host {host:?}"))
}

/// Tries each address in turn, for its share of the time that is left.
fn call_any(addresses: &[SocketAddr], deadline: Deadline) -> io::Result<Stream> {
    const LONGEST_SHARE: Duration = Duration::from_secs(5);
    let (&first, others) = addresses.split_first().expect("there is at least one");
    let share = (deadline.left() / addresses.len() as u32).min(LONGEST_SHARE);
    let limit = if others.is_empty() { deadline } else { Deadline::after(Some(share)) };
    let called = Stream::dial(None, first).and_then(|socket| {
        wait_for(&socket, PollFlags::OUT, limit.0)?;
        socket.check_connected().map(|()| socket)
    });
    called.or_else(|error| if others.is_empty() { Err(error) } else { call_any(others, deadline) })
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
