//! The root's listeners, and the callers who have yet to prove the secret.
//!
//! Anybody can call, so nothing here waits for one caller, and their number is bounded. A member
//! that is dropped for being slow calls again.

use std::collections::VecDeque;
use std::io::{self, ErrorKind};
use std::net::SocketAddr;
use std::os::fd::{AsFd, BorrowedFd};
use std::time::{Duration, Instant};

use rustix::process::{Resource, getrlimit};
use zerocopy::IntoBytes;

use super::Job;
use super::addresses::{self, Allowed, Resolved};
use super::link::Link;
use super::wire::{Hello, Preamble, REFUSED};
use crate::bootstrap::Place;
use crate::error::{Context, OsError, SetupError};
use crate::log;
use crate::secret::{Nonce, Secret};
use crate::sys::ports::{is_not_own_address, listen_on_each};
use crate::sys::stream::{Listener, Stream};
use crate::sys::{random, retry, tcp};

/// How many callers are kept beyond the number of ranks. The oldest makes way for the newest.
const SPARE_SEATS: usize = 64;

/// How long a caller may keep a descriptor when there are none to spare.
const PATIENCE: Duration = Duration::from_secs(1);

/// How long the listeners rest when descriptors or memory are short.
const RESPITE: Duration = Duration::from_millis(20);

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
    listeners: Vec<Listener>,
    /// Why they are not where `PHOTON_ROOT` says, in words that follow their addresses.
    remark: String,
    /// Oldest first.
    callers: VecDeque<Caller>,
    size: u32,
    /// What the latest attempt to accept lacked, and when to make the next.
    shortage: Option<(String, Instant)>,
    last_refusal: Option<String>,
}

impl<'a> Lobby<'a> {
    /// Listens where `PHOTON_ROOT` says, as soon as that is possible before `deadline`.
    pub fn open(job: &'a Job<'_>, deadline: Instant) -> Result<Self, SetupError> {
        let attempt = format!("listen on PHOTON_ROOT={}", job.root);
        // A container's name may appear only some time after it has started.
        let root = retry::until(deadline, |_| true, || Resolved::new(job.root));
        let root = root.map_err(tcp::explain).cannot(&attempt)?;
        let allowed = Allowed::new(job.interfaces)?;
        let addresses = allowed.listening_addresses(&root)?;
        let may_pass = |error: &io::Error| {
            error.kind() != ErrorKind::AddrInUse && OsError::from(error).is_shortage()
        };
        let listen = || listen(&root, &addresses, &allowed);
        let listening = retry::until(deadline, may_pass, listen).map_err(tcp::explain);
        let (listeners, remark) = listening.cannot(&attempt)?;
        Ok(Self {
            secret: &job.secret,
            listeners,
            remark,
            callers: VecDeque::new(),
            size: job.place.size,
            shortage: None,
            last_refusal: None,
        })
    }

    /// The sockets whose input calls for [`Self::serve`].
    pub fn sockets(&self) -> impl Iterator<Item = BorrowedFd<'_>> {
        let listeners = self.listeners.iter().filter(|_| self.shortage.is_none());
        let callers = self.callers.iter().map(|caller| caller.link.as_fd());
        listeners.map(AsFd::as_fd).chain(callers)
    }

    /// When [`Self::serve`] is due even without input, but no later than `deadline`.
    pub fn next_visit(&self, deadline: Instant) -> Instant {
        self.shortage.as_ref().map_or(deadline, |&(_, next)| deadline.min(next))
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
        let own = Vec::from_iter(self.listeners.iter().flat_map(Listener::address));
        let own = if own.is_empty() { "a Unix socket".into() } else { addresses::list(&own) };
        let mut clues = format!("rank 0 listened on {own}{}", self.remark);
        if let Some((cause, _)) = &self.shortage {
            clues += &format!(", but could not accept a connection: {cause}");
        }
        if let Some(refusal) = &self.last_refusal {
            clues += &format!(", and turned away {refusal}");
        }
        clues
    }

    fn hear_callers(&mut self) -> Vec<Arrival> {
        let mut arrivals = Vec::new();
        for mut caller in std::mem::take(&mut self.callers) {
            match caller.hear(self.secret) {
                Ok(Some(place)) => arrivals.push(Arrival { place, link: caller.link }),
                Ok(None) if self.shortage.is_some() && caller.since.elapsed() >= PATIENCE => {}
                Ok(None) => self.callers.push_back(caller),
                Err(Dismissal::Gone) => {}
                Err(Dismissal::Refused(reason)) => {
                    let refusal = format!("a caller at {} that {reason}", caller.address);
                    log!(Info, "turned away {refusal}");
                    self.last_refusal = Some(refusal);
                }
            }
        }
        arrivals
    }

    fn accept_callers(&mut self) -> io::Result<()> {
        self.shortage = None;
        for listener in &self.listeners {
            // Bounded, so that a flood cannot push a caller out before it has been heard.
            for _ in 0..SPARE_SEATS / 2 {
                match listener.accept() {
                    Ok(stream) => self.callers.extend(Caller::greet(stream, random::bytes()?).ok()),
                    Err(error) if error.kind() == ErrorKind::WouldBlock => break,
                    Err(error) if self.may_pass(&error) => {
                        self.shortage = Some((tcp::explain(error), Instant::now() + RESPITE));
                        return Ok(());
                    }
                    Err(error) => return Err(error),
                }
                if self.callers.len() > self.size as usize + SPARE_SEATS {
                    self.callers.pop_front();
                }
            }
        }
        Ok(())
    }

    /// A limit that leaves no descriptor for each member is no passing shortage.
    fn may_pass(&self, error: &io::Error) -> bool {
        let needed = u64::from(self.size) + self.listeners.len() as u64;
        OsError::from(error).is_shortage()
            && getrlimit(Resource::Nofile).current.is_none_or(|limit| limit > needed)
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

/// Listens on each of `addresses` that this host has. Also gives a remark if it had to do otherwise.
fn listen(
    root: &Resolved,
    addresses: &[SocketAddr],
    allowed: &Allowed<'_>,
) -> io::Result<(Vec<Listener>, String)> {
    let (port, unix_name) = (addresses[0].port(), root.unix_name());
    match (listen_on_each(addresses, port, Listener::bind_reserved), unix_name) {
        (Ok(mut listeners), name) => {
            // Loopback can be bound while it is down. If it is up, nobody needs this.
            listeners.extend(name.and_then(|name| Listener::bind_unix(&name).ok()));
            Ok((listeners, String::new()))
        }
        (Err(error), _) if !is_not_own_address(&error) => Err(error),
        (Err(_), Some(name)) => Ok((vec![Listener::bind_unix(&name)?], String::new())),
        // The address may be one that NAT forwards to us, or one that an interface has yet to get.
        (Err(_), None) => Ok((
            listen_on_each(&allowed.everywhere(port), port, Listener::bind_reserved)?,
            format!(" because its host does not have the address {}", addresses::list(addresses)),
        )),
    }
}

struct Caller {
    link: Link,
    address: String,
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
    fn greet(stream: Stream, challenge: Nonce) -> io::Result<Self> {
        let address = stream.peer().map_or("this host".into(), |peer| peer.to_string());
        let (link, since) = (Link::new(stream), Instant::now());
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
