//! This host's addresses, and the routes by which to try to reach a peer from them.

use std::net::{IpAddr, SocketAddr};

use super::address::Address;
use crate::error::SetupError;
use crate::settings::TransportKind;
use crate::sys::interfaces::{self, Filter, Interface, is_link_local};
use crate::sys::resolve::scoped;

/// The addresses that this rank's sockets may use.
#[derive(Clone, Default)]
pub struct Network {
    /// Best first.
    allowed: Vec<Interface>,
    /// The user has chosen among the host's addresses.
    is_restricted: bool,
    /// Every address of the host.
    own: Vec<IpAddr>,
    /// The allowed interfaces through which a link-local address could be reached, best first.
    link_scopes: Vec<u32>,
    /// The most addresses that are offered to peers.
    most_offered: usize,
}

/// One way to call a rank.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Route {
    /// Its Unix socket, which answers only on its own host.
    Unix,
    /// One of its IP addresses.
    Tcp { source: Option<IpAddr>, target: SocketAddr, likelihood: Likelihood },
}

/// How likely an address is to lead to the peer that offers it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Likelihood {
    /// It is in a subnet of ours, or else the first that the peer offers.
    Likely,
    /// It may belong to some bridge of the peer's that cannot be reached from here.
    Possible,
    /// This host has it too, so it leads to the peer only if that is here after all.
    Own,
}

impl Network {
    /// The addresses of this host that `filter` allows, which must be at least one.
    pub fn of_this_host(filter: &Filter) -> Result<Self, SetupError> {
        // Some sandboxes refuse the question, and shared memory works without the answer.
        let network = Self::new(&interfaces::list_all().unwrap_or_default(), filter);
        if network.is_restricted && network.allowed.is_empty() {
            return Err(SetupError(format!(
                "PHOTON_TCP_INTERFACE={filter} matches no address of this host"
            )));
        }
        Ok(network)
    }

    fn new(host: &[Interface], filter: &Filter) -> Self {
        let mut allowed = Vec::from_iter(filter.apply(host).cloned());
        if allowed.is_empty() && filter.allows_all() {
            let net = IpAddr::from([127, 0, 0, 1]).into();
            allowed.push(Interface { name: "lo".into(), net });
        }
        allowed.sort_by_key(|each| (is_link_local(each.net.addr()), each.net.addr().is_ipv6()));
        Self {
            link_scopes: interfaces::link_scopes(&allowed),
            allowed,
            is_restricted: !filter.allows_all(),
            own: host.iter().map(|each| each.net.addr()).collect(),
            most_offered: usize::MAX,
        }
    }

    /// The same for a rank in a job of `size`. The address by which it `met` the others, if that is
    /// known, has been seen to work and so comes first.
    pub fn in_job(mut self, size: u32, met: Option<IpAddr>) -> Self {
        // Every rank keeps every rank's addresses.
        const IN_ALL: usize = 1 << 18;
        self.most_offered = (IN_ALL / size as usize).clamp(8, 256);
        if let Some(met) = met.filter(|met| !met.is_loopback()) {
            if !self.is_restricted && !self.own.contains(&met) {
                self.allowed.push(Interface { name: String::new(), net: met.into() });
            }
            self.allowed.sort_by_key(|each| each.net.addr() != met);
            self.link_scopes = interfaces::link_scopes(&self.allowed);
        }
        self
    }

    pub(super) fn is_restricted(&self) -> bool {
        self.is_restricted
    }

    /// The addresses to offer, best first: of loopback or of the rest, whichever are wanted and
    /// exist.
    pub fn choose(&self, loopback: bool) -> Vec<&Interface> {
        let (local, mut outward): (Vec<_>, Vec<_>) =
            self.allowed.iter().partition(|each| each.net.addr().is_loopback());
        if outward.is_empty() || (loopback && !local.is_empty()) {
            return local.into_iter().take(1).collect();
        }
        // Nearly every interface has a link-local address, and a peer must try each on all of its
        // own. So those are offered only by a rank that has none better, or has met the job by one.
        if !is_link_local(outward[0].net.addr()) {
            outward.retain(|each| !is_link_local(each.net.addr()));
        }
        let mut chosen: Vec<&Interface> = Vec::new();
        for each in outward {
            if chosen.len() < self.most_offered
                && chosen.iter().all(|it| it.net.addr() != each.net.addr())
            {
                chosen.push(each);
            }
        }
        chosen
    }

    /// The ways to call `peer`, likeliest first.
    pub fn routes(&self, peer: &Address) -> Vec<Route> {
        let mut routes = self.tcp_routes(peer);
        let has_shm = peer.has(TransportKind::Shm);
        if peer.is_near {
            // Its Unix socket works whatever the network does, and tells whether it has ended.
            routes.truncate(if has_shm { 0 } else { 1 });
            routes.push(Route::Unix);
        } else if has_shm || !peer.is_public() {
            // A container may show a boot id of its own, and still be on this host.
            routes.insert(0, Route::Unix);
        }
        routes
    }

    fn tcp_routes(&self, peer: &Address) -> Vec<Route> {
        let is_own = |target: &SocketAddr| self.own.contains(&target.ip());
        let mut targets = Vec::from_iter(peer.targets().flat_map(|it| self.on_each_link(it)));
        // An address that both hosts have, such as that of Docker's bridge, leads back here.
        if !targets.iter().all(is_own) {
            targets.retain(|target| !is_own(target));
        }
        let neighbour = |ip: IpAddr| self.allowed.iter().find(|each| each.net.contains(&ip));
        targets.sort_by_key(|target| neighbour(target.ip()).is_none());
        let route = |(position, target): (usize, SocketAddr)| {
            let can_reach = |each: &&Interface| {
                let source = each.net.addr();
                source.is_ipv4() == target.is_ipv4()
                    && !source.is_loopback()
                    && !is_link_local(source)
            };
            let neighbour = neighbour(target.ip());
            let source = match self.is_restricted {
                true => Some(neighbour.or_else(|| self.allowed.iter().find(can_reach))?.net.addr()),
                false => None,
            };
            let likelihood = match () {
                () if is_own(&target) && !peer.is_near => Likelihood::Own,
                () if position == 0 || neighbour.is_some() => Likelihood::Likely,
                () => Likelihood::Possible,
            };
            Some(Route::Tcp { source, target, likelihood })
        };
        targets.into_iter().enumerate().filter_map(route).collect()
    }

    fn on_each_link(&self, target: SocketAddr) -> Vec<SocketAddr> {
        match target.ip() {
            IpAddr::V6(host) if is_link_local(target.ip()) => {
                self.link_scopes.iter().map(|&scope| scoped(host, target.port(), scope)).collect()
            }
            _ => vec![target],
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::sys::interfaces::Selector;

    fn network(filter: &[&str]) -> Network {
        let host = [
            ("lo", "127.0.0.1/8"),
            ("eth0", "fe80::7/64"),
            ("eth0", "2001:db8::7/64"),
            ("docker0", "172.17.0.1/16"),
            ("eth0", "192.0.2.7/24"),
        ];
        let host =
            host.map(|(name, net)| Interface { name: name.into(), net: net.parse().unwrap() });
        Network::new(&host, &Filter(filter.iter().flat_map(|it| Selector::parse(it)).collect()))
    }

    fn tcp_routes(network: &Network, hosts: &[&str]) -> Vec<String> {
        let hosts = Vec::from_iter(hosts.iter().map(|ip| ip.parse().unwrap()));
        let words = |route| match route {
            Route::Tcp { source: Some(source), target, .. } => {
                format!("{source} to {}", target.ip())
            }
            Route::Tcp { source: None, target, .. } => target.ip().to_string(),
            Route::Unix => unreachable!(),
        };
        network.routes(&Address::default().behind(&hosts)).into_iter().map(words).collect()
    }

    fn chosen(network: Network, loopback: bool) -> Vec<String> {
        network.choose(loopback).iter().map(|each| each.net.addr().to_string()).collect()
    }

    #[test]
    fn a_shared_subnet_comes_first_and_an_address_of_our_own_only_as_a_last_resort() {
        let hosts = ["172.17.0.1", "198.51.100.8", "192.0.2.8"];
        assert_eq!(tcp_routes(&network(&[]), &hosts), ["192.0.2.8", "198.51.100.8"]);
        assert_eq!(tcp_routes(&network(&[]), &["172.17.0.1"]), ["172.17.0.1"]);
    }

    #[test]
    fn a_restricted_rank_calls_only_from_what_it_may_use() {
        let routes = tcp_routes(&network(&["192.0.2.0/24"]), &["2001:db8::8", "198.51.100.8"]);
        assert_eq!(routes, ["192.0.2.7 to 198.51.100.8"]);
    }

    #[test]
    fn loopback_is_listened_on_only_for_one_host() {
        assert_eq!(chosen(network(&[]), true), ["127.0.0.1"]);
        assert_eq!(chosen(network(&[]), false), ["172.17.0.1", "192.0.2.7", "2001:db8::7"]);
        assert_eq!(chosen(network(&["lo"]), false), ["127.0.0.1"]);
    }

    #[test]
    fn the_address_by_which_the_ranks_met_is_offered_first_however_many_there_are() {
        let bridge = |n| Interface { name: "br".into(), net: IpAddr::from([10, 0, 0, n]).into() };
        let crowded = Network::new(&Vec::from_iter((1..=20).map(bridge)), &Filter::default());
        let offered = chosen(crowded.in_job(1 << 20, Some([10, 0, 0, 20].into())), false);
        assert_eq!((offered.len(), &*offered[0]), (8, "10.0.0.20"));
        assert_eq!(chosen(network(&[]).in_job(2, "fe80::7".parse().ok()), false)[0], "fe80::7");
    }
}
