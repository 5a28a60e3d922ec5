//! The sockets on which the root or a parent listens until every rank has joined.

use std::io::{self, ErrorKind};
use std::iter;
use std::net::{IpAddr, SocketAddr};
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::time::{Duration, Instant};

use rustix::process::{Resource, getrlimit};

use super::addresses::{self, Allowed, Resolved};
use super::connection::Connection;
use super::layout::FAN_OUT;
use super::{Job, wire};
use crate::bootstrap::Place;
use crate::error::{Context, Fault, HandshakeFailure, OsError, SetupError};
use crate::log;
use crate::settings::HostAndPort;
use crate::sys::listener::Listener;
use crate::sys::poller::Poller;
use crate::sys::ports::{is_not_own_address, listen_on_each};
use crate::sys::{fd, retry};
use crate::wireup::{
    self, Acceptor, Admission, Callers, Network, PortChoice, RankSockets, Rejection, Tokens,
};

/// How many ranks are authenticated at once, and how many strangers there is room for besides.
const MOST_HANDSHAKES: u32 = 32;
const SPARE_HANDSHAKES: usize = 64;

const TIME_FOR_A_HANDSHAKE: Duration = Duration::from_secs(1);

/// A caller who has proved the secret.
pub struct Arrival {
    /// The place that it claims.
    pub place: Place,
    /// Its connection.
    pub connection: Connection,
}

/// Turns connections into [`Arrival`]s.
pub struct RankListener {
    acceptor: Acceptor,
    poller: Arc<Poller>,
    /// If it does not listen where `PHOTON_ROOT` says, the reason, for the end of an error message.
    remark: String,
    /// How many descriptors it needs at least.
    needed: u64,
    shortage: Option<String>,
    last_refusal: Option<String>,
}

impl RankListener {
    /// Listens where `PHOTON_ROOT` says, as soon as that is possible before `deadline`.
    pub fn at_name(
        job: &Job<'_>,
        name: &HostAndPort,
        deadline: Instant,
    ) -> Result<Self, SetupError> {
        let attempt = format!("listen on PHOTON_ROOT={name}");
        // A container's name may appear only some time after it has started.
        let root = retry::until(deadline, |_| true, || Resolved::new(name));
        let root = root.map_err(fd::explain).cannot(&attempt)?;
        let allowed = Allowed::new(&job.settings.tcp_interfaces, deadline)?;
        let addresses = allowed.listening_addresses(&root)?;
        let open = || {
            let (poller, (sockets, remark)) =
                (Poller::new()?, listen(&root, &addresses, &allowed)?);
            Ok(Self { remark, ..Self::new(job, poller, sockets)? })
        };
        let may_pass = |error: &io::Error| {
            error.kind() != ErrorKind::AddrInUse && OsError::from(error).is_shortage()
        };
        retry::until(deadline, may_pass, open).map_err(fd::explain).cannot(&attempt)
    }

    /// Listens for `callers` as a rank of a running job does, without waiting for a port. It also
    /// gives its encoded address, in which the one by which it has `met` the root comes first.
    pub fn on_free_port(
        job: &Job<'_>,
        callers: Callers,
        met: Option<IpAddr>,
    ) -> Result<(Self, Vec<u8>), SetupError> {
        let network = match callers {
            Callers::None => Network::default(),
            _ => Network::of_this_host(&job.settings.tcp_interfaces)?.in_job(job.place.size, met),
        };
        let port = PortChoice {
            allowed: &job.settings.tcp_ports,
            last_resort: job.settings.root.as_ref().map(|root| root.port),
            deadline: Instant::now(),
        };
        let RankSockets { listeners, address } =
            RankSockets::open(&network, callers, &port, iter::empty())?;
        let listener = Poller::new().and_then(|poller| Self::new(job, poller, listeners));
        let listener = listener.map_err(fd::explain).cannot("listen for the other ranks")?;
        Ok((listener, address.encode(network.choose(false).len())))
    }

    fn new(job: &Job<'_>, poller: Poller, sockets: Vec<Listener>) -> io::Result<Self> {
        let (size, poller) = (job.place.size, Arc::new(poller));
        let admission = Admission {
            most: size.min(MOST_HANDSHAKES) as usize + SPARE_HANDSHAKES,
            // Ranks that call all at once must not displace each other.
            grace: if size > MOST_HANDSHAKES { TIME_FOR_A_HANDSHAKE } else { Duration::ZERO },
            stay: job.settings.timeout,
            declines: false,
        };
        // Besides its children and one more caller, there are the poller and descriptors 0 to 2.
        let needed = u64::from((size - 1).min(FAN_OUT + 1)) + sockets.len() as u64 + 4;
        let credentials = wire::credentials(job.place, job.secret, job.place.rank);
        let acceptor =
            Acceptor::new(Tokens::new(poller.clone(), 0), sockets, credentials, admission)?;
        let (remark, shortage, last_refusal) = Default::default();
        Ok(Self { acceptor, poller, remark, needed, shortage, last_refusal })
    }

    /// Stops or resumes accepting. While it is paused, callers wait in the kernel's queue.
    pub fn set_paused(&mut self, is_paused: bool) {
        self.acceptor.set_paused(is_paused);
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
                    let arrival = |place: Place| Arrival {
                        place,
                        connection: Connection::new(place.rank, &authenticated),
                    };
                    arrivals.extend(wire::place_in(&authenticated.introduction).map(arrival));
                }
                wireup::Arrival::Rejected(caller, why) => self.note_refusal(caller, &why),
                wireup::Arrival::Shortage(cause) => {
                    let error = io::Error::from_raw_os_error(cause.0);
                    // A limit that leaves no descriptor for each child is no passing shortage.
                    if !cause.is_shortage()
                        || getrlimit(Resource::Nofile).current.is_some_and(|it| it < self.needed)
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
