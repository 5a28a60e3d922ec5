//! What a host has to offer, for `photon-info`.

use crate::settings::TransportKind;

/// One transport, or one device of it, as this host has it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Finding {
    /// The transport.
    pub kind: TransportKind,
    /// The device or interface, with its address, unless the finding is of the whole transport.
    pub device: Option<String>,
    /// The largest packet of an RDMA port, in bytes.
    pub mtu: Option<u32>,
    /// What keeps it from being used, if anything does.
    pub obstacle: Option<Obstacle>,
}

/// Why a transport or a device cannot be used.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Obstacle {
    /// The cause.
    pub why: String,
    /// What the user can do about it.
    pub remedy: String,
}

impl Finding {
    /// One that can be used.
    pub fn usable(kind: TransportKind, device: Option<String>) -> Self {
        Self { kind, device, mtu: None, obstacle: None }
    }

    /// The same, but that it cannot.
    pub fn but(self, why: impl ToString, remedy: &str) -> Self {
        Self { obstacle: Some(Obstacle { why: why.to_string(), remedy: remedy.into() }), ..self }
    }
}
