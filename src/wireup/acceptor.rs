//! The listening side: accepting connections and running the handshake on each.
//!
//! Anybody can call. So nothing here waits for one caller, and those that have proved nothing are
//! bounded in number and in time. A rank that is dropped for being slow calls again.

use std::collections::BTreeMap;
use std::io::{self, ErrorKind};
use std::net::SocketAddr;
use std::time::{Duration, Instant};

use super::Tokens;
use super::handshake::{Authenticated, Credentials, Handshake, Progress};
use super::socket::Socket;
use crate::error::{Fault, OsError};
use crate::sys::fd;
use crate::sys::listener::Listener;
use crate::sys::poller::Doorbell;

/// How long the sockets are left alone after an error, such as a lack of descriptors.
const ACCEPT_BACKOFF: Duration = Duration::from_millis(20);

/// How long a caller may keep a descriptor when there are none to spare.
const TIMEOUT_IN_A_SHORTAGE: Duration = Duration::from_secs(1);

/// How an acceptor treats the callers that have yet to prove the secret.
#[derive(Clone, Copy)]
pub struct Admission {
    /// The most that may be in the handshake at once. One more displaces the oldest.
    pub most: usize,
    /// How long a caller is safe from being displaced. Further callers wait in the kernel's queue
    /// meanwhile.
    pub grace: Duration,
    /// How long a caller has to complete the handshake.
    pub stay: Duration,
    /// When descriptors have run out, a caller is told so rather than left waiting.
    pub declines: bool,
}

/// Why a caller has been dropped.
#[derive(Clone, Copy, Debug, thiserror::Error)]
pub enum Rejection {
    /// Its handshake has failed.
    #[error(transparent)]
    Failed(Fault),
    /// It has not completed the handshake in time.
    #[error("the time ran out while waiting for its greeting")]
    Late,
    /// It was the oldest in the handshake when a new caller needed its place.
    #[error("it is silent, and others are waiting")]
    Displaced,
}

/// What an acceptor has to report.
#[expect(clippy::large_enum_variant, reason = "one exists at a time, while connecting")]
pub enum Arrival {
    /// A caller has proved the secret.
    Authenticated(Authenticated),
    /// A caller has been dropped, for this reason. One on a Unix socket has no address.
    Rejected(Option<SocketAddr>, Rejection),
    /// Callers cannot be accepted for now. It is reported once, until accepting has succeeded
    /// again.
    Shortage(OsError),
}

/// Some listening sockets, and their callers.
pub struct Acceptor {
    tokens: Tokens,
    sockets: BTreeMap<u64, Listener>,
    credentials: Credentials,
    admission: Admission,
    /// The handshakes under way, and when each began. Tokens rise, so the oldest is first.
    callers: BTreeMap<u64, (Handshake, Instant)>,
    /// A spare descriptor. When descriptors run out, it is closed for a moment so that a caller can
    /// be accepted and told why it is declined.
    spare: Option<Doorbell>,
    /// When accepting last failed, unless it has succeeded since.
    shortage: Option<Instant>,
    is_paused: bool,
    /// Whether the poller reports the sockets.
    is_polled: bool,
}

impl Acceptor {
    /// Starts accepting on `sockets`.
    pub fn new(
        tokens: Tokens,
        sockets: Vec<Listener>,
        credentials: Credentials,
        admission: Admission,
    ) -> io::Result<Self> {
        let spare = admission.declines.then(Doorbell::new).transpose()?;
        let sockets = sockets.into_iter().map(|socket| Ok((tokens.watch(&socket)?, socket)));
        let sockets = sockets.collect::<io::Result<_>>()?;
        let (callers, shortage, is_paused) = Default::default();
        Ok(Self {
            tokens,
            sockets,
            credentials,
            admission,
            callers,
            spare,
            shortage,
            is_paused,
            is_polled: true,
        })
    }

    /// The addresses that it listens on.
    pub fn addresses(&self) -> Vec<SocketAddr> {
        self.sockets.values().flat_map(Listener::address).collect()
    }

    /// Whether `token` is one of its own.
    pub fn has(&self, token: u64) -> bool {
        self.sockets.contains_key(&token) || self.callers.contains_key(&token)
    }

    /// Stops or resumes accepting. While it is paused, callers wait in the kernel's queue.
    pub fn set_paused(&mut self, is_paused: bool) {
        self.is_paused = is_paused;
        self.update_polling(Instant::now());
    }

    /// Handles the socket that the poller has reported. `session` gives the credentials of a
    /// session that may be followed up.
    pub fn handle<'a>(
        &mut self,
        token: u64,
        session: impl Fn(u64) -> Option<&'a Credentials>,
    ) -> Option<Arrival> {
        let now = Instant::now();
        if self.sockets.contains_key(&token) {
            let arrival = self.is_polled.then(|| self.accept(token, now)).flatten();
            self.update_polling(now);
            return arrival;
        }
        let (handshake, _) = self.callers.get_mut(&token)?;
        let usual = &self.credentials;
        let arrival = match handshake.advance(|id| if id == 0 { Some(usual) } else { session(id) })
        {
            Ok(Progress::Done(introduction, proved)) => {
                Arrival::Authenticated(self.remove(token).finish(introduction, &proved))
            }
            Ok(_) => return None,
            Err(fault) => self.reject(token, Rejection::Failed(fault)),
        };
        self.update_polling(now);
        Some(arrival)
    }

    /// When [`handle_timers`](Self::handle_timers) next has something to do.
    pub fn next_due(&self) -> Option<Instant> {
        let opening = self.next_accept_time().filter(|_| !(self.is_polled || self.is_paused));
        self.expiry().into_iter().chain(opening).min()
    }

    /// Drops one caller whose time has run out by `now`. Call it until it returns `None`.
    pub fn handle_timers(&mut self, now: Instant) -> Option<Arrival> {
        let oldest = self.callers.keys().next().copied().filter(|_| self.expiry() <= Some(now));
        let arrival = oldest.map(|token| self.reject(token, Rejection::Late));
        self.update_polling(now);
        arrival
    }

    /// When the oldest caller's time runs out.
    fn expiry(&self) -> Option<Instant> {
        let stay = if self.shortage.is_some() { TIMEOUT_IN_A_SHORTAGE } else { Duration::MAX };
        self.callers.values().next().map(|&(_, since)| since + self.admission.stay.min(stay))
    }

    /// When the next caller may be accepted, or `None` if nothing holds it back.
    fn next_accept_time(&self) -> Option<Instant> {
        let oldest =
            self.callers.values().next().filter(|_| self.callers.len() >= self.admission.most);
        oldest
            .map(|&(_, since)| since + self.admission.grace)
            .max(self.shortage.map(|at| at + ACCEPT_BACKOFF))
    }

    fn update_polling(&mut self, now: Instant) {
        let wanted = !self.is_paused && self.next_accept_time() <= Some(now);
        if std::mem::replace(&mut self.is_polled, wanted) != wanted {
            let poller = self.tokens.poller();
            for (&token, socket) in &self.sockets {
                // Neither can fail for a descriptor that is in the set.
                let _ = if wanted {
                    poller.want_writable(socket, token, false)
                } else {
                    poller.mute(socket, token)
                };
            }
        }
    }

    fn accept(&mut self, token: u64, now: Instant) -> Option<Arrival> {
        let accept =
            || self.sockets[&token].accept().map(|(stream, peer)| Socket::new(stream, peer));
        let socket = match accept() {
            Ok(socket) => socket,
            Err(error) if error.kind() == ErrorKind::WouldBlock => return None,
            Err(error) => {
                let cause = OsError::from(&error);
                if self.admission.declines && fd::is_descriptor_limit(&error) {
                    self.spare = None;
                    let has_declined =
                        accept().map(|socket| Handshake::decline(&socket, cause)).is_ok();
                    self.spare = Doorbell::new().ok();
                    if has_declined {
                        return None;
                    }
                }
                return self.shortage.replace(now).is_none().then_some(Arrival::Shortage(cause));
            }
        };
        self.shortage = None;
        let watched =
            self.tokens.watch(&socket).map_err(|error| Handshake::decline(&socket, error.into()));
        // A caller that is gone already needs no report.
        self.callers.insert(watched.ok()?, (Handshake::accept(socket).ok()?, now));
        let oldest = self
            .callers
            .keys()
            .next()
            .copied()
            .filter(|_| self.callers.len() > self.admission.most);
        oldest.map(|oldest| self.reject(oldest, Rejection::Displaced))
    }

    fn remove(&mut self, token: u64) -> Handshake {
        let (handshake, _) = self.callers.remove(&token).expect("it is a caller");
        self.tokens.poller().remove(&handshake.socket);
        handshake
    }

    fn reject(&mut self, token: u64, why: Rejection) -> Arrival {
        Arrival::Rejected(self.remove(token).socket.peer(), why)
    }
}

/// Closing a socket is not enough if another thread has forked, and the child holds a copy.
impl Drop for Acceptor {
    fn drop(&mut self) {
        for socket in self.sockets.values() {
            self.tokens.poller().remove(socket);
            socket.stop();
        }
        while let Some(&token) = self.callers.keys().next() {
            self.remove(token).socket.stream().hang_up();
        }
    }
}
