//! Choosing a port, its GID, and how to address a peer, from what the devices say of themselves.

use std::cmp::Reverse;
use std::fmt::{self, Display};
use std::net::{IpAddr, Ipv6Addr};

use crate::settings::{DeviceList, VerbsSettings};
use crate::transport::Locality;

/// The bit of a partition key that says so.
pub const FULL_MEMBER: u16 = 1 << 15;

/// What carries a port's packets, the preferred first.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, strum::FromRepr)]
#[repr(u8)]
pub enum Medium {
    #[default]
    InfiniBand,
    /// With RoCE.
    Ethernet,
    /// TCP, over Ethernet.
    Iwarp,
}

/// An entry of a port's GID table that is in use.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Gid {
    pub index: u8,
    pub address: Ipv6Addr,
    /// Its packets are UDP, and can pass routers.
    pub is_roce_v2: bool,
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
    /// Its table of partition keys.
    pub partitions: Vec<u16>,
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

    pub fn is_allowed_by(&self, list: Option<&DeviceList>) -> bool {
        list.is_none_or(|list| list.names.iter().any(|name| self.is_named(name)) != list.excludes)
    }

    /// The place in its table of the `demanded` partition, or else of the first of which it is a
    /// full member. Two limited members cannot talk, and the first key is often such a one.
    pub fn partition_index(&self, demanded: Option<u16>) -> Option<u16> {
        let keys = || self.partitions.iter();
        let index = match demanded {
            None => keys().position(|&key| key > FULL_MEMBER).or(Some(0)),
            Some(wanted) => keys()
                .position(|&key| key == wanted | FULL_MEMBER)
                .or_else(|| keys().position(|&key| key == wanted)),
        };
        index.map(|index| index as u16)
    }

    /// Why it cannot be used with these `settings`, if it cannot.
    pub fn obstacle_under(&self, settings: &VerbsSettings) -> Option<String> {
        let lacked = settings.partition.filter(|&key| self.partition_index(Some(key)).is_none());
        let outside = lacked.map(|key| format!("is not in PHOTON_VERBS_PARTITION={key:#x}"));
        self.obstacle.clone().or(outside)
    }
}

/// The ports that may be used, best first. There is at least one.
///
/// `preferred` is the config's list, joined by `+`, whose ports come first in its order. Then the
/// faster comes first, and `locality` decides among equals.
pub fn rank_ports<'a>(
    all: &'a [Port],
    settings: &VerbsSettings,
    preferred: &str,
    locality: &Locality,
) -> Result<Vec<&'a Port>, String> {
    let demanded = settings.devices.as_ref();
    let allowed = Vec::from_iter(all.iter().filter(|port| port.is_allowed_by(demanded)));
    let mut usable = allowed.clone();
    usable.retain(|port| port.obstacle_under(settings).is_none());
    let merit = |port: &Port| {
        let position = preferred.split('+').position(|name| port.is_named(name));
        (position.unwrap_or(usize::MAX), Reverse(port.speed), port.medium)
    };
    usable.sort_by_key(|port| (merit(port), &port.device, port.number));
    for equals in usable.chunk_by_mut(|a, b| merit(a) == merit(b)) {
        locality.sort(equals, |port| format!("class/infiniband/{}/device", port.device).into());
    }
    let setting = demanded.map_or(String::new(), |list| format!("PHOTON_VERBS_DEVICE={list}: "));
    match (all, &allowed[..], &usable[..]) {
        ([], ..) => Err(format!("{setting}this host has no RDMA device (see ibv_devices)")),
        (_, [], _) => {
            let names = Vec::from_iter(all.iter().map(Port::to_string));
            Err(format!("{setting}the RDMA devices here are {}", names.join(", ")))
        }
        (.., []) => {
            let why = |port: &&Port| Some(format!("{port} {}", port.obstacle_under(settings)?));
            let reasons = Vec::from_iter(allowed.iter().filter_map(why));
            Err(format!("{setting}no RDMA device is usable: {}", reasons.join(", ")))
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
        // Only the connection manager addresses such a port.
        (_, Medium::Iwarp) => {
            Some(Gid { index: 0, address: Ipv6Addr::UNSPECIFIED, is_roce_v2: false })
        }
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
            Medium::Iwarp => write!(out, "iWARP address {}", self.gid.to_canonical()),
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
        (Medium::Iwarp, _) | (_, Medium::Iwarp) => Err("only one port is iWARP"),
        _ => Err("one port is InfiniBand and the other Ethernet"),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::sys::host::Processors;

    fn port(device: &str, number: u8, speed: u32) -> Port {
        Port {
            device: device.into(),
            number,
            obstacle: None,
            medium: Medium::Ethernet,
            lid: 0,
            partitions: vec![0xffff],
            needs_route_header: false,
            mtu: 3,
            longest_message: 1 << 30,
            speed,
            gids: Vec::new(),
        }
    }

    #[test]
    fn the_partition_is_the_demanded_one_or_the_first_with_full_membership() {
        let chosen = |keys: &[u16], demanded| {
            Port { partitions: keys.to_vec(), ..Port::default() }.partition_index(demanded)
        };
        assert_eq!(chosen(&[0xffff, 0x8001], None), Some(0));
        assert_eq!(chosen(&[0x7fff, 0x8000, 0x8001], None), Some(2));
        assert_eq!(chosen(&[0x7fff], None), Some(0));
        assert_eq!(chosen(&[0xffff, 0x0002, 0x8002], Some(2)), Some(2));
        assert_eq!(chosen(&[0xffff, 0x0002], Some(2)), Some(1));
        assert_eq!(chosen(&[0xffff], Some(2)), None);
    }

    /// The order of the ports for the rank that has so many `earlier` on its host.
    fn ranked_for(
        earlier: usize,
        settings: VerbsSettings,
        preferred: &str,
    ) -> Result<String, String> {
        let down = Port { obstacle: Some("is down".into()), ..port("qib0", 1, 900) };
        let second = Port { partitions: vec![0xffff, 0x8002], ..port("mlx4_0", 2, 40) };
        let all = [down, second, port("mlx4_0", 1, 40), port("mlx5_0", 1, 100)];
        let names =
            |ports: Vec<&Port>| Vec::from_iter(ports.iter().map(ToString::to_string)).join(" ");
        let locality = Locality::new(vec![Processors::allowed(); earlier], Processors::allowed());
        rank_ports(&all, &settings, preferred, &locality).map(names)
    }

    fn ranked(demanded: Option<&str>, preferred: &str) -> Result<String, String> {
        let devices = demanded.map(|list| DeviceList {
            names: list.trim_start_matches('^').split(',').map(String::from).collect(),
            excludes: list.starts_with('^'),
        });
        ranked_for(0, VerbsSettings { devices, ..VerbsSettings::default() }, preferred)
    }

    #[test]
    fn neighbours_spread_only_over_ports_of_one_speed() {
        let order = ranked_for(1, VerbsSettings::default(), "");
        assert_eq!(order, Ok("mlx5_0:1 mlx4_0:2 mlx4_0:1".into()));
    }

    #[test]
    fn a_port_outside_the_partition_is_not_used() {
        let within =
            |key| ranked_for(0, VerbsSettings { partition: Some(key), ..Default::default() }, "");
        assert_eq!(within(2), Ok("mlx4_0:2".into()));
        assert!(within(3).unwrap_err().ends_with("mlx5_0:1 is not in PHOTON_VERBS_PARTITION=0x3"));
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
        assert_eq!(ranked(Some("mlx4_0:1,mlx9,mlx5_0"), ""), Ok("mlx5_0:1 mlx4_0:1".into()));
        assert_eq!(ranked(Some("^mlx5_0,mlx4_0:1"), ""), Ok("mlx4_0:2".into()));
        let none = rank_ports(&[], &VerbsSettings::default(), "", &Locality::alone());
        assert!(none.unwrap_err().contains("no RDMA device"));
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
