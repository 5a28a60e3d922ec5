//! The host's ports, as `photon-info` shows them.

use super::choice::{self, Port};
use super::device;
use super::library::Verbs;
use super::setup;
use crate::error::SetupError;
use crate::settings::{Preferences, Settings, TransportKind};
use crate::transport::Finding;
use crate::transport::adapter::{AdapterTransport, Opened};

/// Each port, and whether a rank could open it.
pub fn survey(settings: &Settings) -> Vec<Finding> {
    let whole = Finding::usable(TransportKind::Verbs, None);
    match Verbs::load().and_then(device::survey) {
        Err(why) => vec![whole.but(why, "install rdma-core (Debian: libibverbs1 and ibverbs-providers)")],
        Ok((_, ports)) if ports.is_empty() => vec![whole.but(
            "this host has no RDMA device",
            "if it has an adapter, load its driver and ib_uverbs, and give a container /dev/infiniband",
        )],
        Ok((_, ports)) => ports.iter().map(|port| examine(port, settings)).collect(),
    }
}

fn examine(port: &Port, settings: &Settings) -> Finding {
    let gid = choice::choose_gid(port, settings.verbs_gid_index, &[]);
    let address =
        gid.as_ref().map_or(String::new(), |gid| format!(" GID {} ({})", gid.index, gid.address));
    let finding = Finding::usable(TransportKind::Verbs, Some(format!("{port}{address}")));
    if let Some(obstacle) = &port.obstacle {
        return finding
            .but(format!("it {obstacle}"), "check its cable, its subnet manager and its driver");
    }
    if settings.verbs_device.as_ref().is_some_and(|name| !port.is_named(name)) {
        return finding.but("PHOTON_VERBS_DEVICE names another", "name this one, or unset that");
    }
    if let Err(why) = gid {
        return finding
            .but(why, "give its interface an address, or correct PHOTON_VERBS_GID_INDEX");
    }
    let settings = Settings { verbs_device: Some(port.to_string()), ..settings.clone() };
    match setup::open(&settings, &Preferences::default()).and_then(pin_buffers) {
        Ok(()) => finding,
        Err(why) => finding.but(why, "raise the locked-memory limit (ulimit -l)"),
    }
}

fn pin_buffers(opened: Opened) -> Result<(), SetupError> {
    AdapterTransport::new(opened, 1, None).map(drop).map_err(SetupError::new)
}
