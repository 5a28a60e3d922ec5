//! What this host can offer to a peer.

use crate::error::SetupError;
use crate::settings::{Settings, TransportKind};
#[cfg(feature = "verbs")]
pub use crate::transport::verbs::{has_usable_port, open_solo};

#[cfg(not(feature = "verbs"))]
mod absent {
    use super::*;
    use crate::transport::rdma::Opened;

    const WHY: &str = "the library was built without it (VERBS=no)";

    pub fn has_usable_port(_: &Settings) -> Result<(), SetupError> {
        Err(SetupError::new(WHY))
    }

    pub fn open_solo(_: &Settings, _: std::net::IpAddr, _: u8) -> Result<Opened, SetupError> {
        Err(SetupError::new(WHY))
    }
}
#[cfg(not(feature = "verbs"))]
pub use self::absent::{has_usable_port, open_solo};

/// The transports that one end would use, and the bytes of messages that it would hold.
#[derive(Clone, Copy)]
pub struct Offer {
    pub verbs: bool,
    pub tcp: bool,
    pub max_unreceived: u64,
}

impl Offer {
    /// What the settings allow and the host has, which is something.
    pub fn new(settings: &Settings) -> Result<Self, SetupError> {
        let (tcp, max_unreceived) = (allows(settings, TransportKind::Tcp), settings.max_unreceived);
        match allows(settings, TransportKind::Verbs).then(|| has_usable_port(settings)) {
            Some(Err(why)) if !tcp => {
                Err(SetupError(format!("PHOTON_TRANSPORT asks for verbs: {why}")))
            }
            usable => Ok(Self { verbs: usable.is_some_and(|it| it.is_ok()), tcp, max_unreceived }),
        }
    }
}

/// Whether an endpoint may use `kind`. A list that has neither of its two is meant for a job alone.
fn allows(settings: &Settings, kind: TransportKind) -> bool {
    let listed = settings.transports.as_deref().unwrap_or_default();
    let is_ours = |kind: &TransportKind| matches!(kind, TransportKind::Verbs | TransportKind::Tcp);
    listed.contains(&kind) || !listed.iter().any(is_ours)
}
