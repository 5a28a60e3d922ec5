//! A port that clients connect to, and the clients that its program has yet to accept.

use std::collections::VecDeque;
use std::mem;
use std::net::SocketAddr;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use super::connect::parse;
use super::terms::Side;
use super::{Context, Endpoint, Error, Logger, Options};
use crate::PeerId;
use crate::error::{Context as _, OsError, SetupError};
use crate::rma::{self, Client, ReadyFd};
use crate::settings::Settings;
use crate::sys::lock::Mutex;
use crate::sys::ports::listen_on_each;
use crate::sys::wait_queue::WaitQueue;
use crate::sys::{interfaces, listener, retry};
use crate::transport::SocketNeed;
use crate::wireup::{Admission, ListenerId};

/// With so many clients in the backlog, further ones wait in the kernel's queue.
const LONGEST_BACKLOG: usize = 128;

const ADMISSION: Admission = Admission {
    most: 128,
    grace: Duration::from_secs(1),
    stay: Duration::from_secs(10),
    declines: false,
};

/// A port that clients connect to. They need no call of the server's for that.
pub struct Listener {
    context: Arc<Context>,
    id: ListenerId,
    port: u16,
    backlog: Arc<Backlog>,
}

/// The clients that a listener has admitted.
pub struct Backlog {
    pub side: Side,
    clients: Mutex<Clients>,
    waiters: WaitQueue,
    /// Once the program has asked for it. It changes under the lock of the clients.
    descriptor: OnceLock<ReadyFd>,
}

#[derive(Default)]
struct Clients {
    /// Those whose channels are being made, and those of which that has failed.
    arriving: Vec<PeerId>,
    failed: Vec<PeerId>,
    connected: VecDeque<PeerId>,
    /// As wire-up was last told.
    is_full: bool,
    is_closed: bool,
}

impl Backlog {
    pub fn add_arriving(&self, id: PeerId) {
        self.clients.lock().arriving.push(id);
    }

    pub fn mark_connected(&self, id: PeerId) {
        let clients = &mut *self.clients.lock();
        clients.connected.extend(clients.arriving.extract_if(.., |other| *other == id));
        self.update_descriptor(clients);
        self.waiters.wake_regardless();
    }

    fn update_descriptor(&self, clients: &Clients) {
        if let Some(fd) = self.descriptor.get() {
            fd.set(clients.is_closed || !clients.connected.is_empty());
        }
    }

    pub fn mark_failed(&self, id: PeerId) {
        let Clients { arriving, failed, .. } = &mut *self.clients.lock();
        failed.extend(arriving.extract_if(.., |other| *other == id));
    }

    pub fn take_failed(&self) -> Vec<PeerId> {
        mem::take(&mut self.clients.lock().failed)
    }

    /// Whether it is full, if that has changed since the last call.
    pub fn take_change_of_fullness(&self) -> Option<bool> {
        let clients = &mut *self.clients.lock();
        let is_full = clients.arriving.len() + clients.connected.len() >= LONGEST_BACKLOG;
        (mem::replace(&mut clients.is_full, is_full) != is_full).then_some(is_full)
    }
}

impl Listener {
    /// Listens on each address of `host`, or on all that the settings allow. Port 0 is any that
    /// they allow.
    pub fn open(
        context: Arc<Context>,
        host: Option<&str>,
        port: u16,
        options: Options,
    ) -> Result<Self, Error> {
        let (settings, endpoints) = (options.settings()?, &*context.0);
        let hosts = addresses_of(host, &options, &settings)?;
        let transports =
            endpoints.select(&options, &settings, hosts.iter().any(|it| !it.ip().is_loopback()))?;
        let sockets = match port {
            0 => {
                let (ports, root) = (&settings.tcp_ports, settings.root.as_ref());
                ports.listen(&hosts, root.map(|it| it.port)).map_err(|error| ports.explain(error))
            }
            _ => listen_on_each(&hosts, port, listener::Listener::bind)
                .map_err(|error| OsError::from(error).to_string()),
        };
        let sockets = sockets
            .cannot(format_args!("listen on {} port {port}", host.unwrap_or("every address")))?;
        let port = sockets[0].address()?.port();

        let needs_unix = transports.iter().any(|it| it.socket_need() == SocketNeed::Local);
        let unix_id =
            needs_unix.then(|| endpoints.unix_id(ADMISSION)).transpose()?.unwrap_or_default();
        let side = Side::new(options, &settings, transports, unix_id);
        let admission = Admission { stay: ADMISSION.stay.min(settings.timeout), ..ADMISSION };
        let (clients, waiters, descriptor) = Default::default();
        let backlog = Arc::new(Backlog { side, clients, waiters, descriptor });
        let id = rma::with_wireup(endpoints, |wireup, _| {
            let id = wireup.listen(sockets, backlog.side.credentials(), admission);
            id.inspect(|&id| drop(endpoints.listeners.lock().insert(id, backlog.clone())))
        })?;
        Ok(Self { context, id, port, backlog })
    }

    /// The port that it has.
    pub fn port(&self) -> u16 {
        self.port
    }

    /// Where its messages go.
    pub fn logger(&self) -> &Logger {
        &self.backlog.side.options.logger
    }

    /// The client that has been connected for longest and not yet been taken.
    pub fn accept(&self, timeout: Option<Duration>) -> Result<Endpoint, Error> {
        let endpoints = &*self.context.0;
        let take = |_| {
            let clients = &mut *self.backlog.clients.lock();
            let oldest = clients.connected.pop_front();
            self.backlog.update_descriptor(clients);
            if oldest.is_some() && clients.is_full {
                endpoints.worker().wakeup().interrupt();
            }
            oldest.map(Ok).or(clients.is_closed.then_some(Err(Error::Closed("listener"))))
        };
        // Polling would make the progress thread stand by, and an event loop depends on that thread.
        let taken = match timeout == Some(Duration::ZERO) && self.backlog.descriptor.get().is_some()
        {
            true => take(false),
            false => rma::poll_until(endpoints, &self.backlog.waiters, timeout, take),
        };
        Ok(Endpoint::new(self.context.clone(), taken.ok_or(Error::TimedOut("a client"))??))
    }

    /// A descriptor that is readable for as long as [`accept`](Self::accept) would not wait.
    pub fn fd(&self) -> Result<BorrowedFd<'_>, Error> {
        let Backlog { clients, descriptor, .. } = &*self.backlog;
        if let Some(fd) = descriptor.get() {
            return Ok(fd.as_fd());
        }
        let (made, clients) = (ReadyFd::new()?, clients.lock());
        let fd = descriptor.get_or_init(|| made);
        self.backlog.update_descriptor(&clients);
        Ok(fd.as_fd())
    }

    /// Gives the port up, and closes the connections that have not been taken.
    pub fn close(&self) {
        let endpoints = &*self.context.0;
        rma::with_wireup(endpoints, |wireup, _| wireup.stop_listening(self.id));
        endpoints.listeners.lock().remove(&self.id);
        let closed = Clients { is_closed: true, ..Clients::default() };
        let Clients { arriving, failed, connected, .. } =
            mem::replace(&mut *self.backlog.clients.lock(), closed);
        self.backlog.update_descriptor(&self.backlog.clients.lock());
        self.backlog.waiters.wake_regardless();
        arriving.into_iter().chain(failed).chain(connected).for_each(|id| endpoints.release(id));
        endpoints.log.deliver_for(self.logger());
    }
}

impl Drop for Listener {
    fn drop(&mut self) {
        self.close();
    }
}

/// The addresses to listen on for `host`, with no port.
fn addresses_of(
    host: Option<&str>,
    options: &Options,
    settings: &Settings,
) -> Result<Vec<SocketAddr>, SetupError> {
    if let Some(typed) = host {
        let host = parse(typed)?;
        // A container's name may appear only some time after it has started.
        let deadline = Instant::now() + settings.timeout;
        let resolved = retry::until(deadline, |_| true, || host.resolve(0));
        let resolved = resolved.cannot(format_args!("find the host {typed:?}"))?;
        // An alias of loopback may be all that keeps others from a listener that has no secret.
        let is_meant_for_others = host.is_public_name_of_loopback(&resolved)
            && (options.secret.is_some() || host.is_host_name(&resolved));
        if !is_meant_for_others {
            return Ok(resolved);
        }
    }
    let filter = &settings.tcp_interfaces;
    let own = if filter.allows_all() { Ok(Vec::new()) } else { interfaces::list_all() };
    let everywhere = filter.everywhere(&own.cannot("list the network interfaces")?, 0);
    if everywhere.is_empty() {
        return Err(SetupError(format!(
            "PHOTON_TCP_INTERFACE={filter} matches no address of this host"
        )));
    }
    Ok(everywhere)
}
