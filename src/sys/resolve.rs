//! From a host's name or address, as people type it, to the addresses that sockets use.

use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, SocketAddrV6, ToSocketAddrs};

use super::interfaces;

/// Where Debian and its descendants put the host's own name in `/etc/hosts`.
const DEBIAN_HOST: Ipv4Addr = Ipv4Addr::new(127, 0, 1, 1);

/// A host, without the spaces or brackets that it was typed with.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Host<'a> {
    /// An address, and the interface that followed a `%`.
    Address(IpAddr, Option<&'a str>),
    /// Something for the system's resolver.
    Name(&'a str),
}

impl<'a> Host<'a> {
    /// Gives nothing for text that no resolver could know.
    pub fn parse(text: &'a str) -> Option<Self> {
        let text = text.trim();
        let text = text.strip_prefix('[').and_then(|it| it.strip_suffix(']')).unwrap_or(text);
        let (address, scope) = text.split_once('%').map_or((text, None), |(a, b)| (a, Some(b)));
        if let Ok(address) = address.parse::<IpAddr>() {
            return Some(Self::Address(address.to_canonical(), scope));
        }
        let fits_a_name = |c: char| c.is_alphanumeric() || "-._".contains(c);
        (!text.is_empty() && text.chars().all(fits_a_name)).then_some(Self::Name(text))
    }

    /// Its distinct addresses, in the resolver's order. There is at least one. A link-local address
    /// that names no interface of this host is given once for each interface that could reach it.
    pub fn resolve(self, port: u16) -> io::Result<Vec<SocketAddr>> {
        let (found, scope) = match self {
            Self::Address(address, scope) => (vec![SocketAddr::new(address, port)], scope),
            Self::Name(name) => ((name, port).to_socket_addrs()?.collect(), None),
        };
        let scope = scope.and_then(|name| interfaces::index_of(name).or(name.parse().ok()));
        let mut addresses = Vec::new();
        for address in found.into_iter().flat_map(|address| with_scopes(address, scope)) {
            if !addresses.contains(&address) {
                addresses.push(address);
            }
        }
        if addresses.is_empty() {
            return Err(io::Error::from_raw_os_error(libc::ENETUNREACH));
        }
        Ok(addresses)
    }

    /// Whether this is a name that other hosts may know this one by, although here it `resolved`
    /// only to loopback. Listening on that would shut them out.
    pub fn is_public_name_of_loopback(self, resolved: &[SocketAddr]) -> bool {
        let Self::Name(name) = self else { return false };
        let name = name.trim_end_matches('.').to_ascii_lowercase();
        let is_local = |label: &str| {
            let label = label.trim_start_matches("ip6-").trim_end_matches(['4', '6']);
            matches!(label, "localhost" | "loopback")
        };
        // The resolver also reads numbers such as `127.1`.
        let is_number = name.split('.').all(|it| it.starts_with("0x") || it.parse::<u32>().is_ok());
        let reaches_others = |ip: IpAddr| !ip.is_loopback() && !interfaces::is_link_local(ip);
        !is_number
            && !name.split('.').any(is_local)
            && resolved.iter().any(|address| address.ip().is_loopback())
            && !resolved.iter().any(|address| reaches_others(address.ip()))
    }

    /// Whether this is the machine's own name, and not just some alias that `resolved` to it.
    pub fn is_host_name(self, resolved: &[SocketAddr]) -> bool {
        let Self::Name(name) = self else { return false };
        let first_label = |name: &str| name.split('.').next().map(str::to_ascii_lowercase);
        first_label(name) == first_label(&rustix::system::uname().nodename().to_string_lossy())
            || resolved.iter().any(|address| address.ip() == DEBIAN_HOST)
    }
}

fn with_scopes(address: SocketAddr, scope: Option<u32>) -> Vec<SocketAddr> {
    match address {
        SocketAddr::V6(v6) if interfaces::is_link_local(address.ip()) && v6.scope_id() == 0 => {
            let on_each_link =
                || interfaces::link_scopes(&interfaces::list_all().unwrap_or_default());
            let scopes = scope.map_or_else(on_each_link, |scope| vec![scope]);
            scopes.into_iter().map(|scope| scoped(*v6.ip(), v6.port(), scope)).collect()
        }
        _ => vec![canonical(address)],
    }
}

/// A link-local address on the interface with the index `scope`.
pub fn scoped(host: Ipv6Addr, port: u16, scope: u32) -> SocketAddr {
    SocketAddrV6::new(host, port, 0, scope).into()
}

/// `address`, with an IPv4 address that was mapped into IPv6 given as IPv4.
pub fn canonical(address: SocketAddr) -> SocketAddr {
    match address.ip().to_canonical() {
        IpAddr::V4(host) => (host, address.port()).into(),
        IpAddr::V6(_) => address,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn resolve(text: &str) -> Vec<SocketAddr> {
        Host::parse(text).unwrap().resolve(7).unwrap()
    }

    #[test]
    fn an_address_may_have_brackets_spaces_a_scope_or_the_mapped_form() {
        for (typed, meant) in [
            (" 192.0.2.1 ", "192.0.2.1:7"),
            ("[192.0.2.1]", "192.0.2.1:7"),
            ("::FFFF:192.0.2.1", "192.0.2.1:7"),
            ("[2001:db8::1]", "[2001:db8::1]:7"),
            ("fe80::1%lo", "[fe80::1%1]:7"),
            ("[fe80::1%9]", "[fe80::1%9]:7"),
        ] {
            assert_eq!(resolve(typed), [meant.parse().unwrap()], "{typed}");
        }
        for typed in ["", "[]", "node 1", "node:7", "[::1", "http://node"] {
            assert_eq!(Host::parse(typed), None, "{typed}");
        }
    }

    #[test]
    fn only_a_name_that_others_could_use_is_public() {
        let is_public = |text, resolved: &[&str]| {
            let resolved = Vec::from_iter(resolved.iter().flat_map(|it| resolve(it)));
            Host::parse(text).unwrap().is_public_name_of_loopback(&resolved)
        };
        assert!(is_public("node1", &["127.0.1.1"]) && is_public("1st.example", &["::1"]));
        assert!(!is_public("node1", &["127.0.1.1", "192.0.2.1"]));
        for local in [
            "localhost",
            "LocalHost.",
            "localhost.localdomain",
            "db.localhost",
            "localhost4",
            "ip6-loopback",
            "127.0.1.1",
            "127.1",
            "0x7f000001",
        ] {
            assert!(!is_public(local, &["127.0.1.1"]), "{local}");
        }
    }
}
