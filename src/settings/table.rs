//! The one definition of each variable: parsing, help and the manual all follow it.

use super::{Hidden, Settings, parse};

const SECRET: &str = "PHOTON_SECRET";

/// An environment variable that the library reads.
pub struct Variable {
    /// Its name.
    pub name: &'static str,
    /// What it means, in a sentence.
    pub help: &'static str,
    /// What holds when it is not set: a value, or a few words in brackets.
    pub default: &'static str,
    /// Stores a trimmed value that is not empty, or says what was expected instead.
    pub(super) parse: fn(&mut Settings, &str) -> parse::Parsed<()>,
}

impl Variable {
    /// Whether its value must never be shown.
    pub fn is_secret(&self) -> bool {
        self.name == SECRET
    }
}

/// Every variable, in the manual's order.
pub const VARIABLES: &[Variable] = &[
    Variable {
        name: "PHOTON_TRANSPORT",
        help: "Comma-separated transports allowed, best first: `shm`, `verbs`, `fabric`, `tcp`. \
               A rank always reaches itself.",
        default: "(automatic)",
        parse: |to, text| parse::transports(text).map(|kinds| to.transports = Some(kinds)),
    },
    Variable {
        name: "PHOTON_TCP_INTERFACE",
        help: "Comma-separated interface names or subnets that the library's sockets may listen \
               on and use.",
        default: "(any)",
        parse: |to, text| parse::interfaces(text).map(|filter| to.tcp_interfaces = filter),
    },
    Variable {
        name: "PHOTON_TCP_PORTS",
        help: "Comma-separated TCP ports or ranges that the library may listen on, as in \
               `7000-7100`. Each rank on a host takes one, and another for a libfabric provider \
               that uses TCP.",
        default: "(any)",
        parse: |to, text| parse::ports(text).map(|ports| to.tcp_ports = ports),
    },
    Variable {
        name: "PHOTON_VERBS_DEVICE",
        help: "Comma-separated RDMA devices that `verbs` may use, each as `name` or `name:port`. \
               After `^`, those that it may not.",
        default: "(any)",
        parse: |to, text| parse::devices(text).map(|list| to.verbs.devices = Some(list)),
    },
    Variable {
        name: "PHOTON_RAILS",
        help: "The most adapters or ports that a long transfer is striped over, from 1 to 8.",
        default: "2",
        parse: |to, text| parse::number(text, 1..=Settings::MOST_RAILS).map(|n| to.rails = n),
    },
    Variable {
        name: "PHOTON_VERBS_GID_INDEX",
        help: "The entry of the port's GID table that `verbs` uses.",
        default: "(automatic)",
        parse: |to, text| parse::number(text, 0..=u8::MAX).map(|n| to.verbs.gid_index = Some(n)),
    },
    Variable {
        name: "PHOTON_VERBS_TRAFFIC_CLASS",
        help: "The traffic class of its packets, from 0 to 255. On RoCE that is four times the \
               DSCP, plus the ECN bits.",
        default: "(the system's)",
        parse: |to, text| parse::header_field(text, 255).map(|n| to.verbs.traffic_class = Some(n)),
    },
    Variable {
        name: "PHOTON_VERBS_SERVICE_LEVEL",
        help: "Their service level, from 0 to 15.",
        default: "(the system's)",
        parse: |to, text| parse::header_field(text, 15).map(|n| to.verbs.service_level = Some(n)),
    },
    Variable {
        name: "PHOTON_VERBS_PARTITION",
        help: "Their partition key, as in `0x8001`.",
        default: "(automatic)",
        parse: |to, text| parse::partition(text).map(|key| to.verbs.partition = Some(key)),
    },
    Variable {
        name: "PHOTON_VERBS_ON_DEMAND",
        help: "Whether registrations use on-demand paging, where the device has it: `yes` or `no`.",
        default: "(if they cannot be pinned)",
        parse: |to, text| parse::switch(text).map(|on| to.verbs.on_demand = Some(on)),
    },
    Variable {
        name: "PHOTON_VERBS_RELAXED_ORDERING",
        help: "`yes` lets the adapter place the bytes of puts in any order, which \
               [some programs cannot allow](clusters.md#the-order-of-bytes).",
        default: "no",
        parse: |to, text| parse::switch(text).map(|on| to.verbs.relaxed_ordering = on),
    },
    Variable {
        name: "PHOTON_FABRIC_PROVIDER",
        help: "The libfabric provider that `fabric` uses.",
        default: "(automatic)",
        parse: |to, text| parse::text(text).map(|name| to.fabric_provider = Some(name)),
    },
    Variable {
        name: "PHOTON_FABRIC_LIBRARY",
        help: "The path of the libfabric to load.",
        default: "(the system's)",
        parse: |to, text| parse::text(text).map(|path| to.fabric_library = Some(path)),
    },
    Variable {
        name: "PHOTON_TIMEOUT",
        help: "Seconds allowed for start-up, for connecting, for a host to be silent, and for \
               sending what is left at finalize or exit.",
        default: "60",
        parse: |to, text| parse::seconds(text).map(|time| to.timeout = time),
    },
    Variable {
        name: "PHOTON_MAX_UNRECEIVED",
        help: "The most memory that one peer's messages, ids and offers may take up until the \
               program asks for them. Past it, that peer's further ones wait.",
        default: "256M",
        parse: |to, text| parse::size(text, 1 << 20).map(|bytes| to.max_unreceived = bytes),
    },
    Variable {
        name: "PHOTON_LOG",
        help: "What is printed on standard error: `off`, `error`, `warn`, `info` or `debug`.",
        default: "warn",
        parse: |to, text| parse::level(text).map(|level| to.log = level),
    },
    Variable {
        name: "PHOTON_ROOT",
        help: "For `PHOTON_EXCH_TCP`: the `host:port` on which rank 0 listens.",
        default: "(none)",
        parse: |to, text| parse::host_and_port(text).map(|root| to.root = Some(root)),
    },
    Variable {
        name: SECRET,
        help: "For `PHOTON_EXCH_TCP`: text that only the job's ranks know.",
        default: "(none)",
        parse: |to, text| parse::text(text).map(|text| to.secret = Some(Hidden(text))),
    },
    Variable {
        name: "PHOTON_RANK",
        help: "For `PHOTON_EXCH_TCP`: this process's rank, when the config's `nproc` is 0.",
        default: "(none)",
        parse: |to, text| parse::number(text, 0..=MOST_RANKS - 1).map(|n| to.rank = Some(n)),
    },
    Variable {
        name: "PHOTON_SIZE",
        help: "For `PHOTON_EXCH_TCP`: the number of ranks, when the config's `nproc` is 0.",
        default: "(none)",
        parse: |to, text| parse::number(text, 1..=MOST_RANKS).map(|n| to.size = Some(n)),
    },
];

/// The C interface counts ranks in an `int`.
const MOST_RANKS: u32 = i32::MAX as u32;
