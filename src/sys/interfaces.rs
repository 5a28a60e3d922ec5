//! This host's network addresses, and the user's choice among them.

use std::ffi::CString;
use std::fmt::{self, Display};
use std::io;
use std::net::{IpAddr, Ipv6Addr, SocketAddr};

use ipnet::IpNet;

use super::resolve::{Host, scoped};

/// One address of one network interface.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Interface {
    /// The interface's name, such as `eth0`.
    pub name: String,
    /// The address, with the length of its subnet's prefix.
    pub net: IpNet,
}

impl Interface {
    /// The address in the form that a socket is bound to.
    pub fn with_port(&self, port: u16) -> SocketAddr {
        match self.net.addr() {
            IpAddr::V6(host) if host.is_unicast_link_local() => {
                scoped(host, port, index_of(&self.name).unwrap_or(0))
            }
            host => SocketAddr::new(host, port),
        }
    }

    /// Whether `address` belongs to this interface. Loopback answers to its whole subnet.
    fn owns(&self, address: IpAddr) -> bool {
        self.net.addr() == address || (address.is_loopback() && self.net.contains(&address))
    }
}

/// [`list_all`] without the link-local addresses of IPv6.
pub fn list() -> io::Result<Vec<Interface>> {
    Ok(list_all()?.into_iter().filter(|each| !is_link_local(each.net.addr())).collect())
}

/// Every address of this host. Those of links that are down come last.
pub fn list_all() -> io::Result<Vec<Interface>> {
    let convert = |found: if_addrs::Interface| {
        let net = match found.addr {
            if_addrs::IfAddr::V4(v4) => IpNet::new(v4.ip.into(), v4.prefixlen),
            if_addrs::IfAddr::V6(v6) => IpNet::new(v6.ip.into(), v6.prefixlen),
        };
        let name = found.name;
        net.ok().map(|net| Interface { name, net })
    };
    let mut found = if_addrs::get_if_addrs()?;
    found.sort_by_key(|found| !found.is_oper_up());
    Ok(found.into_iter().filter_map(convert).collect())
}

/// Whether `address` is one of IPv6 that means something only together with an interface.
pub fn is_link_local(address: IpAddr) -> bool {
    matches!(address, IpAddr::V6(address) if address.is_unicast_link_local())
}

/// The index of the interface with this `name`.
pub fn index_of(name: &str) -> Option<u32> {
    let name = CString::new(name).ok()?;
    // SAFETY: the name ends with a NUL.
    Some(unsafe { libc::if_nametoindex(name.as_ptr()) }).filter(|&index| index != 0)
}

/// The indices of those of `interfaces` through which a link-local address could be reached.
pub fn link_scopes(interfaces: &[Interface]) -> Vec<u32> {
    let link_local = interfaces.iter().filter(|each| is_link_local(each.net.addr()));
    let mut scopes = Vec::from_iter(link_local.filter_map(|each| index_of(&each.name)));
    scopes.dedup();
    scopes
}

/// An address of either family in 16 bytes, as a RoCE GID has it.
pub fn as_ipv6(address: IpAddr) -> Ipv6Addr {
    match address {
        IpAddr::V4(address) => address.to_ipv6_mapped(),
        IpAddr::V6(address) => address,
    }
}

/// One way to name some of a host's addresses.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Selector {
    /// The addresses of the interface with this name, in any case.
    Name(String),
    /// The addresses in this subnet.
    Subnet(IpNet),
}

impl Selector {
    /// Reads a subnet, a single address or an interface's name.
    pub fn parse(text: &str) -> Option<Self> {
        if let Ok(subnet) = text.parse() {
            return Some(Self::Subnet(subnet));
        }
        if let Some(Host::Address(address, _)) = Host::parse(text) {
            return Some(Self::Subnet(address.into()));
        }
        let is_name = (1..libc::IFNAMSIZ).contains(&text.len())
            && !text.contains(|c: char| c == '/' || c.is_whitespace());
        is_name.then(|| Self::Name(text.to_owned()))
    }

    fn selects(&self, address: IpAddr, host: &[Interface]) -> bool {
        match self {
            Self::Subnet(subnet) => subnet.contains(&address),
            Self::Name(name) => {
                host.iter().any(|each| each.name.eq_ignore_ascii_case(name) && each.owns(address))
            }
        }
    }
}

/// The local addresses that our sockets may use. With no selector, that is all of them.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Filter(pub Vec<Selector>);

impl Filter {
    /// Whether the user made no choice.
    pub fn allows_all(&self) -> bool {
        self.0.is_empty()
    }

    /// Whether a socket may have the local `address`, on a host with these interfaces.
    pub fn allows(&self, address: IpAddr, host: &[Interface]) -> bool {
        self.allows_all() || self.0.iter().any(|each| each.selects(address, host))
    }

    /// Those of a host's interfaces that may be used.
    pub fn apply<'a>(&'a self, host: &'a [Interface]) -> impl Iterator<Item = &'a Interface> {
        host.iter().filter(|each| self.allows(each.net.addr(), host))
    }

    /// Where to listen so as to be reached at every address that may be used.
    pub fn everywhere(&self, host: &[Interface], port: u16) -> Vec<SocketAddr> {
        if self.allows_all() {
            return vec![(Ipv6Addr::UNSPECIFIED, port).into()];
        }
        let mut addresses = Vec::from_iter(self.apply(host).map(|each| each.with_port(port)));
        addresses.sort();
        addresses.dedup();
        addresses
    }
}

impl Display for Filter {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let words = self.0.iter().map(|selector| match selector {
            Selector::Name(name) => name.clone(),
            Selector::Subnet(subnet) => subnet.to_string(),
        });
        out.write_str(&words.collect::<Vec<_>>().join(","))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn allows(selectors: &[&str], address: &str) -> bool {
        let host = [("lo", "127.0.0.1/8"), ("eth0", "192.0.2.7/24"), ("eth0", "2001:db8::7/64")]
            .map(|(name, net)| Interface { name: name.into(), net: net.parse().unwrap() });
        let selectors = selectors.iter().map(|text| Selector::parse(text).unwrap());
        Filter(selectors.collect()).allows(address.parse().unwrap(), &host)
    }

    #[test]
    fn a_name_selects_the_addresses_of_that_interface() {
        assert!(allows(&["ETH0"], "192.0.2.7"));
        assert!(allows(&["eth0"], "2001:db8::7"));
        assert!(allows(&["ib0", "lo"], "127.0.1.1"));
        assert!(!allows(&["eth0"], "192.0.2.8"));
        assert!(!allows(&["eth0"], "127.0.0.1"));
    }

    #[test]
    fn a_subnet_or_an_address_selects_what_it_contains() {
        assert!(allows(&["192.0.2.1/24"], "192.0.2.7"));
        assert!(allows(&["192.0.2.7"], "192.0.2.7"));
        assert!(allows(&["2001:DB8::/32"], "2001:db8::7"));
        assert!(!allows(&["192.0.2.0/30", "::/0"], "192.0.2.7"));
    }

    #[test]
    fn no_selector_allows_everything() {
        assert!(allows(&[], "192.0.2.7"));
    }

    #[test]
    fn this_host_has_loopback() {
        let host = list().unwrap();
        assert!(host.iter().any(|each| each.owns([127, 0, 0, 1].into())));
    }
}
