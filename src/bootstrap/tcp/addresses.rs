//! From `PHOTON_ROOT` and `PHOTON_TCP_INTERFACE` to the addresses that sockets use.

use std::io;
use std::net::{IpAddr, SocketAddr};
use std::time::Instant;

use crate::error::{Context, SetupError};
use crate::settings::HostAndPort;
use crate::sys::interfaces::{self, Filter, Interface, is_link_local};
use crate::sys::resolve::Host;
use crate::sys::{fd, retry};
use crate::wireup::{Likelihood, Route};

/// What `PHOTON_ROOT` means on this host.
pub struct Resolved {
    /// Distinct, in the resolver's order. There is at least one.
    pub addresses: Vec<SocketAddr>,
    /// They are of loopback only because this host's `/etc/hosts` says so.
    is_public_name: bool,
}

impl Resolved {
    /// Looks `root` up.
    pub fn new(root: &HostAndPort) -> io::Result<Self> {
        let host = Host::parse(&root.host).ok_or(io::ErrorKind::InvalidInput)?;
        let addresses = host.resolve(root.port)?;
        Ok(Self { is_public_name: host.is_public_name_of_loopback(&addresses), addresses })
    }

    /// The Unix socket that stands in for loopback while that is down, if the root is on this host.
    pub fn unix_name(&self) -> Option<String> {
        let is_local = |it: &&SocketAddr| it.ip().is_loopback() || it.ip().is_unspecified();
        self.addresses.iter().find(is_local).map(|it| format!("photon-root-{}", it.port()))
    }
}

/// This host's interfaces, as far as the user allows them.
pub struct Allowed<'a> {
    filter: &'a Filter,
    host: Vec<Interface>,
}

impl<'a> Allowed<'a> {
    /// Looks at the host only if there is a choice to apply, since a sandbox may forbid that.
    pub fn new(filter: &'a Filter, deadline: Instant) -> Result<Self, SetupError> {
        let host = if filter.allows_all() {
            Vec::new()
        } else {
            let host = retry::while_out_of_descriptors(deadline, interfaces::list_all)
                .map_err(fd::explain);
            host.cannot("list the network interfaces for PHOTON_TCP_INTERFACE")?
        };
        Ok(Self { filter, host })
    }

    /// Where to listen so as to be reached at every address that may be used.
    pub fn everywhere(&self, port: u16) -> Vec<SocketAddr> {
        self.filter.everywhere(&self.host, port)
    }

    /// Where the root may listen.
    pub fn listening_addresses(&self, root: &Resolved) -> Result<Vec<SocketAddr>, SetupError> {
        let first = root.addresses[0];
        let is_narrowed = first.ip().is_unspecified() && !self.filter.allows_all();
        let addresses = if root.is_public_name || is_narrowed {
            self.everywhere(first.port())
        } else {
            let is_allowed = |address: &SocketAddr| self.filter.allows(address.ip(), &self.host);
            root.addresses.iter().copied().filter(is_allowed).collect()
        };
        self.at_least_one(addresses, "listen on", root)
    }

    /// How a member may call the root, likeliest first.
    pub fn routes(&self, root: &Resolved) -> Result<Vec<Route>, SetupError> {
        let is_on_this_host = root.is_public_name || root.addresses[0].ip().is_unspecified();
        let targets = if is_on_this_host && !self.filter.allows_all() {
            self.listening_addresses(root)?
        } else {
            root.addresses.clone()
        };
        let to = |target| {
            let sources = self.sources(target).into_iter();
            sources.map(move |source| Route::Tcp { source, target, likelihood: Likelihood::Likely })
        };
        self.at_least_one(targets.into_iter().flat_map(to).collect(), "reach", root)
    }

    fn sources(&self, target: SocketAddr) -> Vec<Option<IpAddr>> {
        if self.filter.allows_all() {
            return vec![None];
        }
        let target = target.ip();
        let kind = |ip: IpAddr| (ip.is_ipv4(), ip.is_loopback(), is_link_local(ip));
        let own = self.filter.apply(&self.host).map(|own| own.net);
        let mut own: Vec<_> = own.filter(|own| kind(own.addr()) == kind(target)).collect();
        own.sort_by_key(|own| !own.contains(&target));
        own.iter().map(|own| Some(own.addr())).collect()
    }

    fn at_least_one<T>(
        &self,
        found: Vec<T>,
        verb: &str,
        root: &Resolved,
    ) -> Result<Vec<T>, SetupError> {
        if found.is_empty() {
            return Err(SetupError(format!(
                "PHOTON_TCP_INTERFACE={} leaves this host no way to {verb} PHOTON_ROOT ({})",
                self.filter,
                list(&root.addresses)
            )));
        }
        Ok(found)
    }
}

/// `addresses` for a message.
pub fn list(addresses: &[SocketAddr]) -> String {
    let words: Vec<_> = addresses.iter().map(ToString::to_string).collect();
    words.join(", ")
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::sys::interfaces::Selector;

    fn filter(names: &[&str]) -> Filter {
        Filter(names.iter().map(|&name| Selector::Name(name.into())).collect())
    }

    fn imaginary_host(filter: &Filter) -> Allowed<'_> {
        let host = [("lo", "127.0.0.1/8"), ("eth0", "192.0.2.7/24"), ("ib0", "198.51.100.7/24")];
        let host =
            host.map(|(name, net)| Interface { name: name.into(), net: net.parse().unwrap() });
        let host = host.into();
        Allowed { filter, host }
    }

    fn ends(route: Route) -> (Option<std::net::IpAddr>, SocketAddr) {
        let Route::Tcp { source, target, .. } = route else {
            panic!("the root has no Unix socket")
        };
        (source, target)
    }

    fn root(address: &str, is_public_name: bool) -> Resolved {
        Resolved { addresses: vec![address.parse().unwrap()], is_public_name }
    }

    #[test]
    fn a_wildcard_or_a_public_name_narrows_to_the_allowed_interfaces_at_both_ends() {
        let filter = filter(&["ib0"]);
        for root in [root("0.0.0.0:7", false), root("127.0.1.1:7", true)] {
            let host = imaginary_host(&filter);
            assert_eq!(list(&host.listening_addresses(&root).unwrap()), "198.51.100.7:7");
            assert_eq!(ends(host.routes(&root).unwrap()[0]).1.to_string(), "198.51.100.7:7");
        }
    }

    #[test]
    fn a_member_calls_from_the_root_s_subnet_first_and_never_from_loopback() {
        let filter = filter(&["lo", "eth0", "ib0"]);
        let routes = imaginary_host(&filter).routes(&root("198.51.100.1:7", false));
        let sources: Vec<_> = routes.unwrap().iter().map(|&route| ends(route).0).collect();
        assert_eq!(sources, ["198.51.100.7", "192.0.2.7"].map(|ip| ip.parse().ok()));
    }
}
