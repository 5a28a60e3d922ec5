//! The TCP ports that the user lets the library listen on, and listening on one of them.

use std::fmt::{self, Display};
use std::io;
use std::net::SocketAddr;
use std::ops::RangeInclusive;

use rustix::io::Errno;
use rustix::net::{self, sockopt};

use super::listener::Listener;
use super::stream::tcp_socket;
use crate::error::OsError;

/// The ports of `PHOTON_TCP_PORTS`. With no range, the kernel picks any free port.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Ports(pub Vec<RangeInclusive<u16>>);

impl Ports {
    /// Whether the user made no choice.
    pub fn allows_all(&self) -> bool {
        self.0.is_empty()
    }

    /// The ports to ask for, in turn. That is only 0 if any will do.
    pub fn candidates(&self) -> impl Iterator<Item = u16> {
        self.0.iter().cloned().flatten().chain(self.allows_all().then_some(0))
    }

    /// The [`candidates`](Self::candidates), with `last_resort` moved to the end.
    pub fn in_order(&self, last_resort: Option<u16>) -> impl Iterator<Item = u16> {
        let is_preferred = move |port: &u16| Some(*port) != last_resort;
        let rest = self.candidates().filter(move |port| !is_preferred(port));
        self.candidates().filter(is_preferred).chain(rest)
    }

    /// Listens on one of these ports, the same for each of `hosts`, and on `last_resort` only if no
    /// other is free. See [`listen_on_each`].
    pub fn listen(
        &self,
        hosts: &[SocketAddr],
        last_resort: Option<u16>,
    ) -> io::Result<Vec<Listener>> {
        let mut failure = Errno::ADDRINUSE.into();
        for port in self.in_order(last_resort) {
            match listen_on_each(hosts, port, Listener::bind) {
                Err(error) if is_taken(&error) => failure = error,
                outcome => return outcome,
            }
        }
        Err(failure)
    }

    /// An `error` of [`listen`](Self::listen) in words.
    pub fn explain(&self, error: io::Error) -> String {
        if self.allows_all() || !is_taken(&error) {
            return OsError::from(error).to_string();
        }
        format!(
            "no port of PHOTON_TCP_PORTS={self} is free ({error}); each rank or listener on a host \
             needs one"
        )
    }
}

/// Whether another library could not listen on `address` now. The check itself keeps nobody from
/// the port, since it does not listen.
pub fn is_unavailable(address: SocketAddr) -> bool {
    let bind = |socket| {
        sockopt::set_socket_reuseaddr(&socket, true)?;
        Ok(net::bind(&socket, &address)?)
    };
    tcp_socket(address.ip()).and_then(bind).is_err_and(|error| is_taken(&error))
}

fn is_taken(error: &io::Error) -> bool {
    matches!(Errno::from_io_error(error), Some(Errno::ADDRINUSE | Errno::ACCESS))
}

/// Whether `error` says that this host lacks an address, or its whole family.
pub fn is_not_own_address(error: &io::Error) -> bool {
    matches!(
        Errno::from_io_error(error),
        Some(Errno::ADDRNOTAVAIL | Errno::AFNOSUPPORT | Errno::NODEV)
    )
}

/// Has `bind` listen on `port` of each of `hosts` that is this host's, and at least one must be.
/// For port 0 they all get the port that the first does.
pub fn listen_on_each(
    hosts: &[SocketAddr],
    mut port: u16,
    bind: fn(SocketAddr) -> io::Result<Listener>,
) -> io::Result<Vec<Listener>> {
    let mut listeners = Vec::new();
    for mut host in hosts.iter().copied() {
        host.set_port(port);
        match bind(host) {
            Ok(listener) => {
                port = listener.address()?.port();
                listeners.push(listener);
            }
            Err(error) if is_not_own_address(&error) => {}
            Err(error) => return Err(error),
        }
    }
    if listeners.is_empty() { Err(Errno::ADDRNOTAVAIL.into()) } else { Ok(listeners) }
}

impl Display for Ports {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let words = self.0.iter().map(|range| match (range.start(), range.end()) {
            (first, last) if first == last => first.to_string(),
            (first, last) => format!("{first}-{last}"),
        });
        out.write_str(&words.collect::<Vec<_>>().join(","))
    }
}
