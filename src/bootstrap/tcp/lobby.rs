//! The root's listeners, and the callers who have yet to prove the secret.
//!
//! Anybody can call, so nothing here waits for one caller, and their number is bounded. A member
//! that is dropped for being slow calls again.

use std::collections::VecDeque;
use std::io::{self, ErrorKind};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::os::fd::{AsFd, BorrowedFd};
use std::time::{Duration, Instant};

use rustix::io::Errno;
use zerocopy::IntoBytes;

use super::Job;
use super::addresses::{self, Allowed};
use super::link::Link;
use super::wire::{Hello, Preamble, REFUSED};
use crate::bootstrap::Place;
use crate::error::{Context, SetupError};
use crate::log;
use crate::secret::{Nonce, Secret};
use crate::sys::{random, tcp};

/// How many callers are kept beyond the number of ranks. The oldest makes way for the newest.
const SPARE_SEATS: usize = 64;

/// How long a caller may keep a descriptor when there are none to spare.
const PATIENCE: Duration = Duration::from_secs(1);

/// A caller who has proved the secret.
pub struct Arrival {
    /// The place that it claims.
    pub place: Place,
    /// Its connection.
    pub link: Link,
}

/// Turns connections into [`Arrival`]s.
pub struct Lobby<'a> {
    secret: &'a Secret,
    listeners: Vec<TcpListener>,
    /// Oldest first.
    callers: VecDeque<Caller>,
    seats: usize,
    /// No descriptor is left, so the listeners must wait until a caller is dealt with.
    is_starved: bool,
    last_refusal: Option<String>,
}

impl<'a> Lobby<'a> {
    /// Listens on each address of `PHOTON_ROOT` that is this host's.
    pub fn open(job: &'a Job<'_>) -> Result<Self, SetupError> {
        let attempt = format!("listen on PHOTON_ROOT={}", job.root);
        let root = addresses::resolve(job.root).map_err(tcp::explain);
        let addresses =
            Allowed::new(job.interfaces)?.listening_addresses(&root.cannot(&attempt)?)?;
        let listeners = listen_on_own(&addresses).map_err(tcp::explain);
        Ok(Self {
            secret: &job.secret,
            listeners: listeners.cannot(&attempt)?,
            callers: VecDeque::new(),
            seats: job.place.size as usize + SPARE_SEATS,
            is_starved: false,
            last_refusal: None,
        })
    }

    /// The sockets whose input calls for [`Self::serve`].
    pub fn sockets(&self) -> impl Iterator<Item = BorrowedFd<'_>> {
        let listeners = self.listeners.iter().filter(|_| !self.is_starved);
        let callers = self.callers.iter().map(|caller| caller.link.as_fd());
        listeners.map(AsFd::as_fd).chain(callers)
    }

    /// When [`Self::serve`] is due even without input, but no later than `deadline`.
    pub fn next_visit(&self, deadline: Instant) -> Instant {
        match self.callers.front() {
            Some(oldest) if self.is_starved => deadline.min(oldest.since + PATIENCE),
            _ => deadline,
        }
    }

    /// Does what can be done without waiting.
    pub fn serve(&mut self) -> io::Result<Vec<Arrival>> {
        let arrivals = self.hear_callers();
        // An arrival may complete the job, and then a lack of descriptors would not matter.
        if arrivals.is_empty() {
            self.accept_callers()?;
        }
        Ok(arrivals)
    }

    /// What may explain why a rank never arrived.
    pub fn clues(&self) -> String {
        let own = self.listeners.iter().flat_map(TcpListener::local_addr);
        let own = addresses::list(&own.collect::<Vec<_>>());
        match &self.last_refusal {
            Some(refusal) => format!("rank 0 listened on {own}, and turned away {refusal}"),
            None => format!("rank 0 listened on {own}"),
        }
    }

    fn hear_callers(&mut self) -> Vec<Arrival> {
        let mut arrivals = Vec::new();
        let before = self.callers.len();
        for mut caller in std::mem::take(&mut self.callers) {
            match caller.hear(self.secret) {
                Ok(Some(place)) => arrivals.push(Arrival { place, link: caller.link }),
                Ok(None) if self.is_starved && caller.since.elapsed() >= PATIENCE => {}
                Ok(None) => self.callers.push_back(caller),
                Err(Dismissal::Gone) => {}
                Err(Dismissal::Refused(reason)) => {
                    let refusal = format!("a caller at {} that {reason}", caller.address);
                    log!(Info, "turned away {refusal}");
                    self.last_refusal = Some(refusal);
                }
            }
        }
        self.is_starved &= self.callers.len() == before;
        arrivals
    }

    fn accept_callers(&mut self) -> io::Result<()> {
        for listener in &self.listeners {
            // Bounded, so that a flood cannot push a caller out before it has been heard.
            for _ in 0..SPARE_SEATS / 2 {
                match tcp::accept(listener) {
                    Ok(Some(stream)) => {
                        self.callers.extend(Caller::greet(stream, random::bytes()?).ok());
                    }
                    Ok(None) => break,
                    Err(error) if tcp::is_descriptor_limit(&error) && !self.callers.is_empty() => {
                        self.is_starved = true;
                        return Ok(());
                    }
                    Err(error) => return Err(error),
                }
                if self.callers.len() > self.seats {
                    self.callers.pop_front();
                }
            }
        }
        Ok(())
    }
}

impl Drop for Lobby<'_> {
    fn drop(&mut self) {
        for listener in &self.listeners {
            // Closing is not enough if another thread has forked and the child holds a copy.
            let _ = rustix::net::shutdown(listener, rustix::net::Shutdown::Both);
        }
    }
}

/// Listens on each of `addresses` that this host has, which must be at least one.
fn listen_on_own(addresses: &[SocketAddr]) -> io::Result<Vec<TcpListener>> {
    let mut listeners = Vec::new();
    for &address in addresses {
        match tcp::listen(address) {
            Ok(listener) => listeners.push(listener),
            Err(error) => match Errno::from_io_error(&error) {
                Some(Errno::ADDRNOTAVAIL | Errno::AFNOSUPPORT) => {}
                _ => return Err(error),
            },
        }
    }
    if listeners.is_empty() {
        let reason =
            format!("rank 0's host does not have the address {}", addresses::list(addresses));
        return Err(io::Error::new(ErrorKind::AddrNotAvailable, reason));
    }
    Ok(listeners)
}

struct Caller {
    link: Link,
    address: SocketAddr,
    since: Instant,
    challenge: Nonce,
    speaks_our_version: bool,
}

enum Dismissal {
    Gone,
    Refused(String),
}

impl From<io::Error> for Dismissal {
    fn from(_: io::Error) -> Self {
        Self::Gone
    }
}

// A new socket has room for the whole handshake, so each send below has a deadline that is past.
impl Caller {
    fn greet(stream: TcpStream, challenge: Nonce) -> io::Result<Self> {
        let (address, since) = (stream.peer_addr()?, Instant::now());
        let link = Link::new(stream);
        link.send(&[Preamble::OURS.as_bytes(), &challenge].concat(), since)?;
        Ok(Self { link, address, since, challenge, speaks_our_version: false })
    }

    /// Reads what has come, and gives the caller's place once it has proved the secret.
    fn hear(&mut self, secret: &Secret) -> Result<Option<Place>, Dismissal> {
        if !self.speaks_our_version {
            let Some(preamble) = self.link.try_receive::<Preamble>()? else {
                return Ok(None);
            };
            preamble.check().map_err(Dismissal::Refused)?;
            self.speaks_our_version = true;
        }
        let Some(hello) = self.link.try_receive::<Hello>()? else {
            return Ok(None);
        };
        let Some(place) = hello.verify(secret, &self.challenge) else {
            self.link.send(&REFUSED, self.since)?;
            return Err(Dismissal::Refused("has another PHOTON_SECRET".into()));
        };
        let welcome = hello.welcome(secret, &self.challenge);
        self.link.send(&welcome, self.since)?;
        Ok(Some(place))
    }
}
