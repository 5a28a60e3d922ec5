//! The settings of the verbs transport.

use std::fmt::{self, Display};

/// The `PHOTON_VERBS_*` variables. `None` stands for one that is not set.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct VerbsSettings {
    /// The ports that may be used.
    pub devices: Option<DeviceList>,
    /// The entry of the port's GID table.
    pub gid_index: Option<u8>,
    /// The byte of the route header or the IP header that holds DSCP and ECN.
    pub traffic_class: Option<u8>,
    /// InfiniBand's service level, which RoCE takes for the VLAN priority.
    pub service_level: Option<u8>,
    /// The partition key, without its bit for membership.
    pub partition: Option<u16>,
    /// Whether registrations use on-demand paging. If not set, those do that cannot be pinned.
    pub on_demand: Option<bool>,
    /// Whether the adapter may place writes in any order.
    pub relaxed_ordering: bool,
}

impl VerbsSettings {
    /// Whether they name something that a host may lack.
    pub fn names_a_path(&self) -> bool {
        self.devices.is_some() || self.gid_index.is_some() || self.partition.is_some()
    }
}

/// Devices or ports, each as `name` or `name:port`. The names are as typed: compare them without
/// regard to case.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct DeviceList {
    /// There is at least one.
    pub names: Vec<String>,
    /// All are allowed but these.
    pub excludes: bool,
}

impl Display for DeviceList {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "{}{}", if self.excludes { "^" } else { "" }, self.names.join(","))
    }
}
