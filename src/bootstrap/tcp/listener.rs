//! The root's listening sockets, through which the members arrive.

use std::io::{self, ErrorKind};
use std::net::SocketAddr;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::time::{Duration, Instant};

use rustix::process::{Resource, getrlimit};

use super::addresses::{self, Allowed, Resolved};
use super::connection::Connection;
use super::{Job, wire};
use crate::bootstrap::Place;
use crate::error::{Context, Fault, HandshakeFailure, OsError, SetupError};
use crate::log;
use crate::sys::listener::Listener;
use crate::sys::poller::Poller;
use crate::sys::ports::{is_not_own_address, listen_on_each};
use crate::sys::{fd, retry};
use crate::wireup::{self, Acceptor, Admission, Rejection, Tokens};

/// How many callers may be authenticated at once, beyond the number of ranks.
const SPARE_HANDSHAKES: usize = 64;

/// A caller who has proved the secret.
pub struct Arrival {
    /// The place that it claims.
    pub place: Place,
    /// Its connection.
    pub connection: Connection,
}

/// Turns connections into [`Arrival`]s.
pub struct RootListener {
    acceptor: Acceptor,
    poller: Arc<Poller>,
    /// If it does not listen where `PHOTON_ROOT` says, the reason, for the end of an error message.
    remark: String,
    /// How many descriptors it needs in all.
    needed: u64,
    shortage: Option<String>,
    last_refusal: Option<String>,
}

impl RootListener {
    /// Listens where `PHOTON_ROOT` says, as soon as that is possible before `deadline`.
    pub fn open(job: &Job<'_>, deadline: Instant) -> Result<Self, SetupError> {
        let attempt = format!("listen on PHOTON_ROOT={}", job.root);
        // A container's name may appear only some time after it has started.
        let root = retry::until(deadline, |_| true, || Resolved::new(job.root));
        let root = root.map_err(fd::explain).cannot(&attempt)?;
        let allowed = Allowed::new(job.interfaces, deadline)?;
        let addresses = allowed.listening_addresses(&root)?;
        let most = job.place.size as usize + SPARE_HANDSHAKES;
        let admission =
            Admission { most, grace: Duration::ZERO, stay: job.timeout, declines: false };
        let open = || {
            let (poller, (sockets, remark)) =
                (Arc::new(Poller::new()?), listen(&root, &addresses, &allowed)?);
            let needed = u64::from(job.place.size) + sockets.len() as u64;
            let credentials = wire::credentials(job.place, &job.secret);
            let acceptor =
                Acceptor::new(Tokens::new(poller.clone(), 0), sockets, credentials, admission)?;
            Ok(Self { acceptor, poller, remark, needed, shortage: None, last_refusal: None })
        };
        let may_pass = |error: &io::Error| {
            error.kind() != ErrorKind::AddrInUse && OsError::from(error).is_shortage()
        };
        retry::until(deadline, may_pass, open).map_err(fd::explain).cannot(&attempt)
    }

    /// What becomes readable when [`Self::serve`] is due.
    pub fn poller(&self) -> BorrowedFd<'_> {
        self.poller.as_fd()
    }

    /// When [`Self::serve`] is due even without input, but no later than `deadline`.
    pub fn next_due(&self, deadline: Instant) -> Instant {
        self.acceptor.next_due().map_or(deadline, |due| due.min(deadline))
    }

    /// Does what can be done without waiting.
    pub fn serve(&mut self) -> io::Result<Vec<Arrival>> {
        let (acceptor, mut events) = (&mut self.acceptor, Vec::new());
        self.poller
            .wait(Some(Duration::ZERO), |token| events.extend(acceptor.handle(token, |_| None)))?;
        events.extend(std::iter::from_fn(|| acceptor.handle_timers(Instant::now())));
        let mut arrivals = Vec::new();
        for event in events {
            match event {
                wireup::Arrival::Authenticated(authenticated) => {
                    let connection = Connection::new(authenticated.socket.stream().clone());
                    arrivals.extend(
                        wire::place_in(&authenticated.introduction)
                            .map(|place| Arrival { place, connection }),
                    );
                }
                wireup::Arrival::Rejected(caller, why) => self.note_refusal(caller, &why),
                wireup::Arrival::Shortage(cause) => {
                    let error = io::Error::from_raw_os_error(cause.0);
                    // A limit that leaves no descriptor for each member is no passing shortage.
                    if !cause.is_shortage()
                        || getrlimit(Resource::Nofile).current.is_some_and(|it| it <= self.needed)
                    {
                        return Err(error);
                    }
                    self.shortage = Some(fd::explain(error));
                }
            }
        }
        Ok(arrivals)
    }

    fn note_refusal(&mut self, caller: Option<SocketAddr>, why: &Rejection) {
        let why = match why {
            Rejection::Failed(Fault::Handshake(HandshakeFailure::WrongSecret)) => {
                "it has another PHOTON_SECRET".into()
            }
            Rejection::Failed(fault @ Fault::Handshake(_)) => fault.to_string(),
            _ => return,
        };
        let refusal = format!(
            "a caller at {}, because {why}",
            caller.map_or("this host".into(), |it| it.to_string())
        );
        log!(Info, "turned away {refusal}");
        self.last_refusal = Some(refusal);
    }

    /// What may explain why a rank never arrived.
    pub fn diagnosis(&self) -> String {
        let own = self.acceptor.addresses();
        let own = if own.is_empty() { "a Unix socket".into() } else { addresses::list(&own) };
        let mut diagnosis = format!("rank 0 listened on {own}{}", self.remark);
        if let Some(cause) = &self.shortage {
            diagnosis += &format!(", but could not accept a connection: {cause}");
        }
        if let Some(refusal) = &self.last_refusal {
            diagnosis += &format!(", and turned away {refusal}");
        }
        diagnosis
    }
}

/// Listens on each of `addresses` that this host has. Also gives a remark if it had to do
/// otherwise.
fn listen(
    root: &Resolved,
    addresses: &[SocketAddr],
    allowed: &Allowed<'_>,
) -> io::Result<(Vec<Listener>, String)> {
    let (port, unix_name) = (addresses[0].port(), root.unix_name());
    match (listen_on_each(addresses, port, Listener::bind_reserved), unix_name) {
        (Ok(mut listeners), name) => {
            // Binding loopback succeeds even while it is down, so the Unix socket is offered too.
            // It is optional, since nobody needs it while loopback is up.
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
