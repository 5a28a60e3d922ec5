//! A port that clients connect to.

use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::sync::Arc;
use std::time::Duration;

use super::backlog::Backlog;
use super::deadline::Deadline;
use super::devices::Offer;
use super::dial::resolve;
use super::lobby::{House, Lobby};
use super::{Endpoint, Error, Logger, Options};
use crate::error::{Context, OsError};
use crate::settings::Settings;
use crate::sys::lock::Lock;
use crate::sys::thread::{self, Thread};
use crate::sys::{interfaces, stream};

/// A port that clients connect to. They need no call of the server's for that.
pub struct Listener {
    port: u16,
    house: Arc<House>,
    /// Taken by the first close.
    thread: Lock<Option<Thread>>,
}

impl Listener {
    /// Listens on each address of `host`, or on all that the settings allow. Port 0 is any.
    pub fn open(host: Option<&str>, port: u16, options: Options) -> Result<Self, Error> {
        let settings = options.settings()?;
        let offer = Offer::new(&settings)?;
        let doors = match host {
            Some(host) => bind(resolve(host, port)?.iter().map(|address| address.ip()), port),
            None => bind_allowed(&settings, port),
        };
        let place = host.unwrap_or("every address");
        let doors =
            doors.map_err(OsError::from).cannot(format_args!("listen on {place} port {port}"))?;
        let port = doors[0].port()?;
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

fn bind_allowed(settings: &Settings, port: u16) -> io::Result<Vec<stream::Listener>> {
    if settings.tcp_interfaces.allows_all() {
        let (both, only_ipv4) = (Ipv6Addr::UNSPECIFIED.into(), Ipv4Addr::UNSPECIFIED.into());
        return bind([both], port).or_else(|_| bind([only_ipv4], port));
    }
    let host = interfaces::list()?;
    bind(settings.tcp_interfaces.apply(&host).map(|each| each.net.addr()), port)
}

/// Listens on one port of each of `hosts` that is this one, and at least one must be.
fn bind(
    hosts: impl IntoIterator<Item = IpAddr>,
    mut port: u16,
) -> io::Result<Vec<stream::Listener>> {
    let (mut doors, mut tried) = (Vec::new(), Vec::new());
    for host in hosts {
        if tried.contains(&host) {
            continue;
        }
        tried.push(host);
        match stream::Listener::bind_port(host, port) {
            Ok(door) => {
                port = door.port()?;
                doors.push(door);
            }
            Err(error)
                if matches!(
                    error.raw_os_error(),
                    Some(libc::EADDRNOTAVAIL | libc::EAFNOSUPPORT)
                ) => {}
            Err(error) => return Err(error),
        }
    }
    if doors.is_empty() {
        Err(io::Error::from_raw_os_error(libc::EADDRNOTAVAIL))
    } else {
        Ok(doors)
    }
}
