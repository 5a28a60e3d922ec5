//! A port that clients connect to.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use super::backlog::Backlog;
use super::deadline::Deadline;
use super::devices::Offer;
use super::dial::parse;
use super::lobby::{House, Lobby};
use super::{Endpoint, Error, Logger, Options};
use crate::error::{Context, OsError, SetupError};
use crate::settings::Settings;
use crate::sys::lock::Lock;
use crate::sys::ports::listen_on_each;
use crate::sys::thread::{self, Thread};
use crate::sys::{interfaces, retry, stream};

/// A port that clients connect to. They need no call of the server's for that.
pub struct Listener {
    port: u16,
    house: Arc<House>,
    /// Taken by the first close.
    thread: Lock<Option<Thread>>,
}

impl Listener {
    /// Listens on each address of `host`, or on all that the settings allow. Port 0 is any that
    /// they allow.
    pub fn open(host: Option<&str>, port: u16, options: Options) -> Result<Self, Error> {
        let settings = options.settings()?;
        let offer = Offer::new(&settings)?;
        let hosts = addresses_of(host, &options, &settings)?;
        let doors = match port {
            0 => {
                let (ports, root) = (&settings.tcp_ports, settings.root.as_ref());
                ports.listen(&hosts, root.map(|it| it.port)).map_err(|error| ports.explain(error))
            }
            _ => listen_on_each(&hosts, port, stream::Listener::bind)
                .map_err(|error| OsError::from(error).to_string()),
        };
        let place = host.unwrap_or("every address");
        let doors = doors.cannot(format_args!("listen on {place} port {port}"))?;
        let port = doors[0].address()?.port();
        let house = Arc::new(House { options, settings, offer, backlog: Backlog::new()? });
        let served = house.clone();
        let thread = thread::spawn(c"photon-listener", move || Lobby::serve(&served, doors))?;
        Ok(Self { port, house, thread: Lock::new(Some(thread)) })
    }

    /// The port that it has.
    pub fn port(&self) -> u16 {
        self.port
    }

    /// Where its messages go.
    pub fn logger(&self) -> &Logger {
        &self.house.options.logger
    }

    /// The client that has been connected for longest and not yet been taken.
    pub fn accept(&self, timeout: Option<Duration>) -> Result<Endpoint, Error> {
        self.house.backlog.take(Deadline::after(timeout))
    }

    /// Gives the port up, and closes the connections that have not been taken.
    pub fn close(&self) {
        self.house.backlog.close().into_iter().for_each(Endpoint::abandon);
        let thread = self.thread.lock().take();
        thread.into_iter().for_each(Thread::join);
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
        let deadline = Deadline::after(Some(settings.timeout));
        let resolved = retry::until(deadline.0, |_| true, || host.resolve(0));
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
