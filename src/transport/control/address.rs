//! Where ranks listen, and the routes by which to try to reach one.

use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};

use zerocopy::little_endian::U16;
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes, KnownLayout, Unaligned};

use super::socket::Listener;
use crate::error::{Context, OsError, SetupError};
use crate::settings::TransportKind;
use crate::sys::interfaces::{self, Filter, Interface};
use crate::sys::{random, stream, unix};

/// The most IP addresses that a rank tells its peers.
const MOST_DOORS: usize = 8;

/// An IP address and port. It is unused if the port is 0.
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
#[repr(C)]
struct Door {
    host: [u8; 16],
    port: U16,
}

/// What peers need to know to call a rank.
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
#[repr(C)]
pub struct Address {
    /// Of its Unix socket, which nobody could have guessed.
    name: [u8; 12],
    doors: [Door; MOST_DOORS],
    /// A bit for each kind of transport that it has.
    transports: u8,
}

impl Address {
    /// Whether the rank has opened that transport.
    pub fn has(&self, kind: TransportKind) -> bool {
        self.transports & 1 << kind as u8 != 0
    }

    /// Whether the rank can be called from another network namespace.
    pub fn is_public(&self) -> bool {
        self.doors().any(|door| !door.ip().is_loopback())
    }

    pub(super) fn socket_name(&self) -> Vec<u8> {
        let digits = self.name.iter().flat_map(|byte| format!("{byte:02x}").into_bytes());
        b"photon-".iter().copied().chain(digits).collect()
    }

    pub(super) fn doors(&self) -> impl Iterator<Item = SocketAddr> {
        let used = self.doors.iter().filter(|door| door.port != 0);
        used.map(|door| SocketAddr::new(Ipv6Addr::from(door.host).to_canonical(), door.port.get()))
    }
}

/// The addresses that this rank's sockets may use.
#[derive(Clone, Default)]
pub struct Network {
    allowed: Vec<Interface>,
    /// The user has chosen among the host's addresses.
    restricted: bool,
    /// Every address of the host.
    own: Vec<IpAddr>,
}

/// One way to call a rank.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Route {
    /// Its Unix socket, which answers only on its own host.
    Unix,
    /// One of its TCP ports.
    Tcp { source: Option<IpAddr>, target: SocketAddr },
}

impl Network {
    /// The addresses of this host that `filter` allows, which must be at least one.
    pub fn of_this_host(filter: &Filter) -> Result<Self, SetupError> {
        // Some sandboxes refuse the question, and shared memory works without the answer.
        let network = Self::new(&interfaces::list().unwrap_or_default(), filter);
        if network.restricted && network.allowed.is_empty() {
            return Err(SetupError(format!(
                "PHOTON_TCP_INTERFACE={filter} matches no address of this host"
            )));
        }
        Ok(network)
    }

    pub(super) fn new(host: &[Interface], filter: &Filter) -> Self {
        Self {
            allowed: filter.apply(host).cloned().collect(),
            restricted: !filter.allows_all(),
            own: host.iter().map(|each| each.net.addr()).collect(),
        }
    }

    /// The addresses to listen on: of loopback or of the rest, whichever are wanted and exist.
    pub fn choose(&self, loopback: bool) -> Vec<&Interface> {
        let is_loopback = |each: &Interface| each.net.addr().is_loopback();
        let any_wanted = self.allowed.iter().any(|each| is_loopback(each) == loopback);
        let wanted =
            self.allowed.iter().filter(|each| is_loopback(each) == loopback || !any_wanted);
        let mut chosen = Vec::from_iter(wanted);
        chosen.sort_by_key(|each| each.net.addr().is_ipv6());
        chosen.truncate(if chosen.iter().all(|each| is_loopback(each)) { 1 } else { MOST_DOORS });
        chosen
    }

    /// The ways to call `peer`, likeliest first.
    pub(super) fn routes(&self, peer: &Address) -> Vec<Route> {
        let mut targets = Vec::from_iter(peer.doors());
        // An address that both hosts have, such as that of Docker's bridge, leads back here.
        if targets.iter().any(|target| !self.own.contains(&target.ip())) {
            targets.retain(|target| !self.own.contains(&target.ip()));
        }
        let neighbour = |ip: IpAddr| self.allowed.iter().find(|each| each.net.contains(&ip));
        targets.sort_by_key(|target| neighbour(target.ip()).is_none());
        let route = |target: SocketAddr| {
            if !self.restricted {
                return Some(Route::Tcp { source: None, target });
            }
            let can_reach = |each: &&Interface| {
                each.net.addr().is_ipv4() == target.is_ipv4() && !each.net.addr().is_loopback()
            };
            let source = neighbour(target.ip()).or_else(|| self.allowed.iter().find(can_reach))?;
            Some(Route::Tcp { source: Some(source.net.addr()), target })
        };
        let unix = (peer.has(TransportKind::Shm) || targets.is_empty()).then_some(Route::Unix);
        unix.into_iter().chain(targets.into_iter().filter_map(route)).collect()
    }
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

/// A rank's listening sockets, made before the ranks swap addresses.
pub struct Porch {
    pub(super) listeners: Vec<Listener>,
    /// What peers call.
    pub address: Address,
}

impl Porch {
    /// Listens for `callers`, on behalf of these transports.
    pub fn open(
        network: &Network,
        callers: Callers,
        kinds: impl Iterator<Item = TransportKind>,
    ) -> Result<Self, SetupError> {
        let attempt = "open a control socket";
        let mut porch = Self::open_unix().map_err(OsError::from).cannot(attempt)?;
        porch.address.transports = kinds.fold(0, |all, kind| all | 1 << kind as u8);
        let hosts = network.choose(callers != Callers::Anywhere);
        let hosts = Vec::from_iter(hosts.into_iter().map(|each| each.net.addr()));
        match callers {
            Callers::None => {}
            Callers::Local | Callers::Anywhere => {
                let everywhere = callers == Callers::Anywhere && !network.restricted;
                let hosts = if hosts.is_empty() { vec![Ipv4Addr::LOCALHOST.into()] } else { hosts };
                porch.listen(&hosts, everywhere).map_err(OsError::from).cannot(attempt)?;
            }
        }
        Ok(porch)
    }

    fn open_unix() -> io::Result<Self> {
        let address = Address { name: random::bytes()?, ..Address::new_zeroed() };
        let listener = unix::Listener::bind(&address.socket_name())?;
        Ok(Self { listeners: vec![Listener::Unix(listener)], address })
    }

    /// One socket serves all the `hosts` if it may listen `everywhere`.
    fn listen(&mut self, hosts: &[IpAddr], everywhere: bool) -> io::Result<()> {
        let mut port = 0;
        for (door, &host) in self.address.doors.iter_mut().zip(hosts) {
            if port == 0 || !everywhere {
                let listener = if everywhere {
                    stream::Listener::bind_all()
                } else {
                    stream::Listener::bind(host)
                }?;
                port = listener.port()?;
                self.listeners.push(Listener::Tcp(listener));
            }
            *door = Door { host: interfaces::as_ipv6(host).octets(), port: port.into() };
        }
        Ok(())
    }
}

#[cfg(test)]
impl Address {
    /// The same rank as seen from afar: its Unix socket is out of reach, and it has these doors.
    pub(super) fn behind(mut self, doors: &[SocketAddr]) -> Self {
        (self.name, self.doors) = (random::bytes().unwrap(), FromZeros::new_zeroed());
        for (door, at) in self.doors.iter_mut().zip(doors) {
            *door = Door { host: interfaces::as_ipv6(at.ip()).octets(), port: at.port().into() };
        }
        self
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::sys::interfaces::Selector;

    fn network(filter: &[&str]) -> Network {
        let host = [
            ("lo", "127.0.0.1/8"),
            ("eth0", "2001:db8::7/64"),
            ("docker0", "172.17.0.1/16"),
            ("eth0", "192.0.2.7/24"),
        ];
        let host =
            host.map(|(name, net)| Interface { name: name.into(), net: net.parse().unwrap() });
        Network::new(&host, &Filter(filter.iter().flat_map(|it| Selector::parse(it)).collect()))
    }

    fn tcp_routes(network: &Network, doors: &[&str]) -> Vec<String> {
        let doors = Vec::from_iter(doors.iter().map(|ip| SocketAddr::new(ip.parse().unwrap(), 1)));
        let routes = network.routes(&Address::new_zeroed().behind(&doors));
        let words = |route: &Route| match route {
            Route::Tcp { source: Some(source), target } => format!("{source} to {}", target.ip()),
            Route::Tcp { source: None, target } => target.ip().to_string(),
            Route::Unix => unreachable!(),
        };
        routes.iter().map(words).collect()
    }

    #[test]
    fn a_shared_subnet_comes_first_and_an_address_of_our_own_only_as_a_last_resort() {
        let doors = ["172.17.0.1", "198.51.100.8", "192.0.2.8"];
        assert_eq!(tcp_routes(&network(&[]), &doors), ["192.0.2.8", "198.51.100.8"]);
        assert_eq!(tcp_routes(&network(&[]), &["172.17.0.1"]), ["172.17.0.1"]);
    }

    #[test]
    fn a_restricted_rank_calls_only_from_what_it_may_use() {
        let routes = tcp_routes(&network(&["192.0.2.0/24"]), &["2001:db8::8", "198.51.100.8"]);
        assert_eq!(routes, ["192.0.2.7 to 198.51.100.8"]);
    }

    #[test]
    fn loopback_is_listened_on_only_for_one_host() {
        let chosen = |network: Network, loopback| {
            Vec::from_iter(network.choose(loopback).iter().map(|each| each.net.addr().to_string()))
        };
        assert_eq!(chosen(network(&[]), true), ["127.0.0.1"]);
        assert_eq!(chosen(network(&[]), false), ["172.17.0.1", "192.0.2.7", "2001:db8::7"]);
        assert_eq!(chosen(network(&["lo"]), false), ["127.0.0.1"]);
    }
}
