//! Where a rank listens, and how it tells the others.

use std::io;
use std::net::{IpAddr, Ipv6Addr, SocketAddr};
use std::time::Instant;

use zerocopy::little_endian::U16;
use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::network::Network;
use crate::error::{Context, OsError, SetupError};
use crate::settings::TransportKind;
use crate::sys::listener::Listener;
use crate::sys::ports::{self, Ports};
use crate::sys::{fd, interfaces, random, retry};

/// The part of an [`Address`] whose length is fixed. Its IP addresses follow, padded with zeroes.
#[derive(Clone, Copy, Default, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Header {
    /// The random id in the name of its Unix socket.
    name: [u8; 12],
    /// Its TCP port, which is the same at each of its IP addresses.
    port: U16,
    /// A bit for each kind of transport that it has.
    transports: u8,
}

/// What peers need to know to call a rank.
#[derive(Clone, Default)]
pub struct Address {
    header: Header,
    /// Likeliest first.
    hosts: Box<[IpAddr]>,
    /// It is known to be in our network namespace, so its Unix socket answers for as long as it
    /// runs.
    pub is_near: bool,
}

impl Address {
    /// Encodes it with room for `most_hosts` IP addresses, so that all ranks' have one length.
    pub fn encode(&self, most_hosts: usize) -> Vec<u8> {
        let hosts = self.hosts.iter().map(|&host| interfaces::as_ipv6(host).octets());
        let padded = hosts.chain(std::iter::repeat([0; 16])).take(most_hosts).flatten();
        self.header.as_bytes().iter().copied().chain(padded).collect()
    }

    /// The opposite of [`encode`](Self::encode).
    pub fn decode(bytes: &[u8]) -> Option<Self> {
        let (header, hosts) = Header::read_from_prefix(bytes).ok()?;
        let hosts = hosts.as_chunks::<16>().0.iter().map(|&host| Ipv6Addr::from(host));
        let hosts = hosts.filter(|host| !host.is_unspecified()).map(|host| host.to_canonical());
        Some(Self { header, hosts: hosts.collect(), is_near: false })
    }

    /// Whether the rank has opened that transport.
    pub fn has(&self, kind: TransportKind) -> bool {
        self.header.transports & 1 << kind as u8 != 0
    }

    /// Whether the rank can be called from another network namespace.
    pub fn is_public(&self) -> bool {
        self.hosts.iter().any(|host| !host.is_loopback())
    }

    /// The name of its Unix socket.
    pub fn unix_name(&self) -> String {
        unix_name(self.header.name)
    }

    pub(super) fn targets(&self) -> impl Iterator<Item = SocketAddr> {
        self.hosts.iter().map(|&host| SocketAddr::new(host, self.header.port.get()))
    }
}

/// The name of the Unix socket that has this `id`.
pub fn unix_name(id: [u8; 12]) -> String {
    format!("photon-{}", hex::encode(id))
}

/// Listens on a Unix socket whose id nobody could have guessed.
pub fn bind_unix_socket() -> io::Result<([u8; 12], Listener)> {
    let id = random::bytes()?;
    Ok((id, Listener::bind_unix(&unix_name(id))?))
}

/// Who must be able to call a rank by TCP.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Callers {
    /// Nobody.
    None,
    /// Ranks on its host.
    Local,
    /// Ranks anywhere.
    Anywhere,
}

/// How a rank gets its TCP port.
pub struct PortChoice<'a> {
    /// What the user allows.
    pub allowed: &'a Ports,
    /// That of `PHOTON_ROOT`, which a later `photon_init` will need again.
    pub last_resort: Option<u16>,
    /// How long to wait for a port, or a descriptor, to become free.
    pub deadline: Instant,
}

/// A rank's listening sockets, made before the ranks swap addresses.
pub struct RankSockets {
    /// The sockets.
    pub listeners: Vec<Listener>,
    /// What peers call.
    pub address: Address,
}

impl RankSockets {
    /// Listens for `callers`, on behalf of these transports.
    pub fn open(
        network: &Network,
        callers: Callers,
        port: &PortChoice<'_>,
        kinds: impl Iterator<Item = TransportKind>,
    ) -> Result<Self, SetupError> {
        let attempt = "open a control socket";
        let mut sockets = retry::while_out_of_descriptors(port.deadline, Self::open_unix)
            .map_err(OsError::from)
            .cannot(attempt)?;
        sockets.address.header.transports = kinds.fold(0, |all, kind| all | 1 << kind as u8);
        if callers != Callers::None {
            let listened = sockets.listen(network, callers, port);
            listened.map_err(|error| port.allowed.explain(error)).cannot(attempt)?;
        }
        Ok(sockets)
    }

    fn open_unix() -> io::Result<Self> {
        let (name, listener) = bind_unix_socket()?;
        let address =
            Address { header: Header { name, ..Header::default() }, ..Address::default() };
        Ok(Self { listeners: vec![listener], address })
    }

    fn listen(
        &mut self,
        network: &Network,
        callers: Callers,
        port: &PortChoice<'_>,
    ) -> io::Result<()> {
        let chosen = network.choose(callers == Callers::Local);
        let chosen = Vec::from_iter(chosen.into_iter().map(|each| each.with_port(0)));
        let everywhere = callers == Callers::Anywhere && !network.is_restricted();
        let hosts = if everywhere { &[(Ipv6Addr::UNSPECIFIED, 0).into()] } else { &chosen[..] };
        let is_local = |error: &io::Error| {
            ports::is_not_own_address(error) && !chosen.iter().any(|it| !it.ip().is_loopback())
        };
        // A new IPv6 address cannot be bound until the kernel has checked that it is unique.
        let may_pass = |error: &io::Error| {
            error.kind() == io::ErrorKind::AddrInUse
                || fd::is_descriptor_limit(error)
                || (ports::is_not_own_address(error) && !is_local(error))
        };
        let listen = || port.allowed.listen(hosts, port.last_resort);
        let listeners = match retry::until(port.deadline, may_pass, listen) {
            // On a host with no network, the Unix socket serves.
            Err(error) if is_local(&error) => return Ok(()),
            listeners => listeners?,
        };
        let bound = listeners.iter().map(Listener::address);
        let bound = bound.collect::<io::Result<Vec<_>>>()?;
        let offered = if everywhere { &chosen } else { &bound };
        self.address.header.port = bound[0].port().into();
        self.address.hosts = offered.iter().map(SocketAddr::ip).collect();
        self.listeners.extend(listeners);
        Ok(())
    }
}

#[cfg(test)]
impl Address {
    /// The same rank as seen from afar: its Unix socket is out of reach, and it has these `hosts`.
    pub(super) fn behind(&self, hosts: &[IpAddr]) -> Self {
        let header = Header { name: random::bytes().unwrap(), ..self.header };
        Self { header, hosts: hosts.into(), is_near: false }
    }
}
