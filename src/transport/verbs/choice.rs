//! Choosing a port, its GID, and how to address a peer, from what the devices say of themselves.

use std::cmp::Reverse;
use std::fmt::{self, Display};
use std::net::{IpAddr, Ipv6Addr};

/// What carries a port's packets.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Medium {
    #[default]
    InfiniBand,
    Ethernet,
}

/// An entry of a port's GID table that is in use.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Gid {
    pub index: u8,
    pub address: Ipv6Addr,
    /// Its packets are UDP, and can pass routers.
    pub is_roce_v2: bool,
}

/// The place of the first partition key of which the port is a full member. Two limited members
/// cannot talk, and the first key is often such a one.
pub fn choose_partition(mut keys: impl Iterator<Item = u16>) -> u16 {
    const FULL_MEMBER: u16 = 1 << 15;
    keys.position(|key| key > FULL_MEMBER).unwrap_or(0) as u16
}

/// One port of one device.
#[derive(Clone, Debug, Default)]
pub struct Port {
    pub device: String,
    pub number: u8,
    /// Why it cannot be used, if it cannot.
    pub obstacle: Option<String>,
    pub medium: Medium,
    pub lid: u16,
    /// The place in its table of the partition to use.
    pub partition: u16,
    /// Every packet needs a global route header, as on a virtual function.
    pub needs_route_header: bool,
    /// As the library codes it: larger is longer.
    pub mtu: u8,
    pub longest_message: u32,
    /// Comparable among ports: larger is faster.
    pub speed: u32,
    pub gids: Vec<Gid>,
}

impl Display for Port {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "{}:{}", self.device, self.number)
    }
}

impl Port {
    /// Whether `name` is this port's `device:number`, or its device.
    pub fn is_named(&self, name: &str) -> bool {
        let (device, number) = name.split_once(':').map_or((name, None), |(a, b)| (a, Some(b)));
        device.trim().eq_ignore_ascii_case(&self.device)
            && number.is_none_or(|number| number.trim().parse() == Ok(self.number))
    }
}

/// The ports that may be used, best first. There is at least one.
///
/// `demanded` is what the environment names. `preferred` is the config's list, joined by `+`, whose
/// ports come first in its order. The faster of the rest comes first.
pub fn rank_ports<'a>(
    all: &'a [Port],
    demanded: Option<&str>,
    preferred: &str,
) -> Result<Vec<&'a Port>, String> {
    let list = |ports: &[&Port], describe: fn(&Port) -> String| {
        ports.iter().map(|port| describe(port)).collect::<Vec<_>>().join(", ")
    };
    let all = Vec::from_iter(all);
    let is_allowed = |port: &&Port| demanded.is_none_or(|name| port.is_named(name));
    let allowed = Vec::from_iter(all.iter().copied().filter(is_allowed));
    let mut usable = Vec::from_iter(allowed.iter().copied().filter(|port| port.obstacle.is_none()));
    usable.sort_by_key(|port| {
        let position = preferred.split('+').position(|name| port.is_named(name));
        (position.unwrap_or(usize::MAX), Reverse(port.speed))
    });
    let setting = demanded.map_or(String::new(), |name| format!("PHOTON_VERBS_DEVICE={name}: "));
    match (&all[..], &allowed[..], &usable[..]) {
        ([], ..) => Err(format!("{setting}this host has no RDMA device (see ibv_devices)")),
        (_, [], _) => {
            Err(format!("{setting}the RDMA devices here are {}", list(&all, Port::to_string)))
        }
        (.., []) => {
            let why =
                |port: &Port| format!("{port} {}", port.obstacle.as_deref().unwrap_or_default());
            Err(format!("{setting}no RDMA device is usable: {}", list(&allowed, why)))
        }
        _ => Ok(usable),
    }
}

/// The GID that `port` sends from: the `demanded` entry, or else the most routable. Among equals,
/// one of the `preferred` addresses wins, and then the lowest, so that hosts agree on a subnet
/// however their tables are ordered.
pub fn choose_gid(port: &Port, demanded: Option<u8>, preferred: &[IpAddr]) -> Result<Gid, String> {
    let gids = port.gids.iter().copied();
    let chosen = match (demanded, port.medium) {
        (Some(index), _) => gids.clone().find(|gid| gid.index == index),
        (None, Medium::InfiniBand) => gids.clone().min_by_key(|gid| gid.index),
        (None, Medium::Ethernet) => gids.clone().min_by_key(|gid| {
            let ip = gid.address.to_canonical();
            let is_link_local = match ip {
                IpAddr::V4(ip) => ip.is_link_local(),
                IpAddr::V6(ip) => ip.is_unicast_link_local(),
            };
            (!gid.is_roce_v2, is_link_local, !preferred.contains(&ip), ip)
        }),
    };
    chosen.ok_or_else(|| match demanded {
        None => format!("{port} has no GID; give its interface an address"),
        Some(index) => {
            let used = Vec::from_iter(gids.map(|gid| format!("{} ({})", gid.index, gid.address)));
            format!("PHOTON_VERBS_GID_INDEX={index}: {port} has only the GIDs {}", used.join(", "))
        }
    })
}

/// Where a rank's packets come from and go to.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Endpoint {
    pub medium: Medium,
    pub lid: u16,
    pub gid: Ipv6Addr,
    /// It must be addressed by its GID, even within an InfiniBand subnet.
    pub needs_route_header: bool,
}

impl Display for Endpoint {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.medium {
            Medium::InfiniBand => write!(out, "LID {} (GID {})", self.lid, self.gid),
            Medium::Ethernet => write!(out, "GID {}", self.gid),
        }
    }
}

/// How packets are addressed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Addressing {
    pub lid: u16,
    /// For the global route header, if there is one.
    pub gid: Option<Ipv6Addr>,
}

/// How `ours` addresses `theirs`, or why it cannot.
pub fn address(ours: &Endpoint, theirs: &Endpoint) -> Result<Addressing, &'static str> {
    let subnet = |end: &Endpoint| end.gid.to_bits() >> u64::BITS;
    let is_ipv4 = |end: &Endpoint| end.gid.to_ipv4_mapped().is_some();
    match (ours.medium, theirs.medium) {
        (Medium::InfiniBand, Medium::InfiniBand) => {
            let is_global = ours.needs_route_header
                || theirs.needs_route_header
                || subnet(ours) != subnet(theirs);
            Ok(Addressing { lid: theirs.lid, gid: is_global.then_some(theirs.gid) })
        }
        (Medium::Ethernet, Medium::Ethernet) if is_ipv4(ours) == is_ipv4(theirs) => {
            Ok(Addressing { lid: 0, gid: Some(theirs.gid) })
        }
        (Medium::Ethernet, Medium::Ethernet) => Err("one GID is IPv4 and the other IPv6"),
        _ => Err("one port is InfiniBand and the other Ethernet"),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn port(device: &str, number: u8, speed: u32) -> Port {
        Port {
            device: device.into(),
            number,
            obstacle: None,
            medium: Medium::Ethernet,
            lid: 0,
            partition: 0,
            needs_route_header: false,
            mtu: 3,
            longest_message: 1 << 30,
            speed,
            gids: Vec::new(),
        }
    }

    #[test]
    fn the_first_partition_with_full_membership_is_chosen() {
        let chosen = |keys: &[u16]| choose_partition(keys.iter().copied());
        assert_eq!(
            [chosen(&[0xffff, 0x8001]), chosen(&[0x7fff, 0x8000, 0x8001]), chosen(&[0x7fff])],
            [0, 2, 0]
        );
    }

    fn ranked(demanded: Option<&str>, preferred: &str) -> Result<String, String> {
        let down = Port { obstacle: Some("is down".into()), ..port("qib0", 1, 900) };
        let all = [down, port("mlx4_0", 1, 40), port("mlx4_0", 2, 40), port("mlx5_0", 1, 100)];
        let names =
            |ports: Vec<&Port>| Vec::from_iter(ports.iter().map(ToString::to_string)).join(" ");
        rank_ports(&all, demanded, preferred).map(names)
    }

    #[test]
    fn the_config_orders_the_ports_and_a_list_that_matches_nothing_means_any() {
        let fastest_first = Ok("mlx5_0:1 mlx4_0:1 mlx4_0:2".into());
        assert_eq!(ranked(None, ""), fastest_first);
        assert_eq!(ranked(None, "hfi1_0+qib0+mlx4"), fastest_first);
        assert_eq!(ranked(None, "qib0+mlx4_0"), Ok("mlx4_0:1 mlx4_0:2 mlx5_0:1".into()));
        assert_eq!(ranked(None, "mlx4_0:2+mlx5_0"), Ok("mlx4_0:2 mlx5_0:1 mlx4_0:1".into()));
    }

    #[test]
    fn the_environment_is_strict() {
        assert_eq!(ranked(Some("MLX4_0:2"), "mlx5_0"), Ok("mlx4_0:2".into()));
        assert!(ranked(Some("mlx9"), "").unwrap_err().contains("PHOTON_VERBS_DEVICE=mlx9"));
        assert!(ranked(Some("qib0"), "").unwrap_err().ends_with("qib0:1 is down"));
        assert!(rank_ports(&[], None, "").unwrap_err().contains("no RDMA device"));
    }

    fn with_gids(table: &[(u8, &str, bool)]) -> Port {
        let gid = |&(index, address, is_roce_v2): &(u8, &str, bool)| Gid {
            index,
            address: address.parse().unwrap(),
            is_roce_v2,
        };
        Port { gids: table.iter().map(gid).collect(), ..port("mlx5_0", 1, 1) }
    }

    #[test]
    fn the_routable_v2_gid_is_chosen_however_the_table_is_ordered() {
        let best_first = [
            ("::ffff:192.0.2.7", true),
            ("::ffff:198.51.100.7", true),
            ("2001:db8::7", true),
            ("::ffff:169.254.0.7", true),
            ("fe80::7", true),
            ("::ffff:192.0.2.7", false),
            ("fe80::7", false),
        ];
        for (best, seed) in
            (0..best_first.len()).flat_map(|best| (0..20).map(move |seed| (best, seed)))
        {
            let mut entries = best_first[best..].to_vec();
            fastrand::Rng::with_seed(seed).shuffle(&mut entries);
            let table =
                Vec::from_iter((0..).step_by(3).zip(entries).map(|(at, (ip, v2))| (at, ip, v2)));
            let chosen = choose_gid(&with_gids(&table), None, &[]).unwrap();
            assert_eq!((&*chosen.address.to_string(), chosen.is_roce_v2), best_first[best]);
        }
    }

    #[test]
    fn an_override_wins_and_then_the_interface_that_the_config_names() {
        let port = with_gids(&[
            (0, "fe80::7", false),
            (3, "::ffff:192.0.2.7", true),
            (5, "::ffff:198.51.100.7", true),
        ]);
        let named = ["198.51.100.7".parse().unwrap()];
        assert_eq!(choose_gid(&port, None, &named).unwrap().index, 5);
        assert_eq!(choose_gid(&port, Some(0), &named).unwrap().index, 0);
        let error = choose_gid(&port, Some(4), &[]).unwrap_err();
        assert!(
            error.contains("PHOTON_VERBS_GID_INDEX=4") && error.contains("3 (::ffff:192.0.2.7)")
        );
        assert!(choose_gid(&with_gids(&[]), None, &[]).is_err());
    }

    #[test]
    fn infiniband_goes_by_lid_within_a_subnet_and_roce_always_by_gid() {
        let end = |medium, lid, gid: &str| Endpoint {
            medium,
            lid,
            gid: gid.parse().unwrap(),
            needs_route_header: false,
        };
        let (ours, near) =
            (end(Medium::InfiniBand, 4, "fe80::4"), end(Medium::InfiniBand, 9, "fe80::9"));
        assert_eq!(address(&ours, &near), Ok(Addressing { lid: 9, gid: None }));
        for far in
            [end(Medium::InfiniBand, 9, "fec0::9"), Endpoint { needs_route_header: true, ..near }]
        {
            assert_eq!(address(&ours, &far), Ok(Addressing { lid: 9, gid: Some(far.gid) }));
        }
        let roce = end(Medium::Ethernet, 0, "::ffff:192.0.2.7");
        assert_eq!(address(&roce, &roce), Ok(Addressing { lid: 0, gid: Some(roce.gid) }));
        assert!(address(&roce, &end(Medium::Ethernet, 0, "2001:db8::7")).is_err());
        assert!(address(&roce, &ours).is_err());
    }
}
