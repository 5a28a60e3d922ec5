//! From `PHOTON_ROOT` and `PHOTON_TCP_INTERFACE` to the addresses that sockets use.

use std::io;
use std::net::{IpAddr, SocketAddr, ToSocketAddrs};

use crate::error::{Context, SetupError};
use crate::sys::interfaces::{self, Filter, Interface};
use crate::sys::tcp;

/// One way for a member to call the root.
#[derive(Debug, PartialEq, Eq)]
pub struct Route {
    /// The address to call from, unless that is the kernel's choice.
    pub source: Option<IpAddr>,
    /// The address to call.
    pub target: SocketAddr,
}

/// The distinct addresses that `root` stands for, in the resolver's order.
pub fn resolve(root: &str) -> io::Result<Vec<SocketAddr>> {
    let mut addresses = Vec::new();
    for address in root.to_socket_addrs()? {
        if !addresses.contains(&address) {
            addresses.push(address);
        }
    }
    Ok(addresses)
}

/// This host's interfaces, as far as the user allows them.
pub struct Allowed<'a> {
    filter: &'a Filter,
    host: Vec<Interface>,
}

impl<'a> Allowed<'a> {
    /// Looks at the host only if there is a choice to apply, since a sandbox may forbid that.
    pub fn new(filter: &'a Filter) -> Result<Self, SetupError> {
        let host = if filter.allows_all() {
            Vec::new()
        } else {
            let host = interfaces::list().map_err(tcp::explain);
            host.cannot("list the network interfaces for PHOTON_TCP_INTERFACE")?
        };
        Ok(Self { filter, host })
    }

    /// Where the root may listen, given what `PHOTON_ROOT` resolves to.
    pub fn listening_addresses(&self, root: &[SocketAddr]) -> Result<Vec<SocketAddr>, SetupError> {
        let mut addresses = Vec::new();
        for &address in root {
            if address.ip().is_unspecified() && !self.filter.allows_all() {
                let own = self.filter.apply(&self.host);
                addresses.extend(own.map(|own| SocketAddr::new(own.net.addr(), address.port())));
            } else if self.filter.allows(address.ip(), &self.host) {
                addresses.push(address);
            }
        }
        self.at_least_one(addresses, "listen on", root)
    }

    /// How a member may call the root, likeliest first.
    pub fn routes(&self, root: &[SocketAddr]) -> Result<Vec<Route>, SetupError> {
        let to = |&target| {
            let sources = self.sources(target).into_iter();
            sources.map(move |source| Route { source, target })
        };
        self.at_least_one(root.iter().flat_map(to).collect(), "reach", root)
    }

    fn sources(&self, target: SocketAddr) -> Vec<Option<IpAddr>> {
        if self.filter.allows_all() {
            return vec![None];
        }
        let target = target.ip();
        let kind = |address: IpAddr| (address.is_ipv4(), address.is_loopback());
        let own = self.filter.apply(&self.host).map(|own| own.net);
        let mut own: Vec<_> = own.filter(|own| kind(own.addr()) == kind(target)).collect();
        own.sort_by_key(|own| !own.contains(&target));
        own.iter().map(|own| Some(own.addr())).collect()
    }

    fn at_least_one<T>(
        &self,
        found: Vec<T>,
        verb: &str,
        root: &[SocketAddr],
    ) -> Result<Vec<T>, SetupError> {
        if found.is_empty() {
            return Err(SetupError(format!(
                "PHOTON_TCP_INTERFACE={} leaves this host no way to {verb} PHOTON_ROOT ({})",
                self.filter,
                list(root)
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

    #[test]
    fn a_wildcard_narrows_to_the_allowed_interfaces() {
        let filter = filter(&["ib0"]);
        let found = imaginary_host(&filter).listening_addresses(&["0.0.0.0:7".parse().unwrap()]);
        assert_eq!(list(&found.unwrap()), "198.51.100.7:7");
    }

    #[test]
    fn a_member_calls_from_the_root_s_subnet_first_and_never_from_loopback() {
        let filter = filter(&["lo", "eth0", "ib0"]);
        let routes = imaginary_host(&filter).routes(&["198.51.100.1:7".parse().unwrap()]);
        let sources: Vec<_> = routes.unwrap().iter().map(|route| route.source).collect();
        assert_eq!(sources, ["198.51.100.7", "192.0.2.7"].map(|ip| ip.parse().ok()));
    }
}
