//! The host's ports, as `photon-info` shows them.

use super::choice::{self, Port};
use super::device;
use super::library::Verbs;
use super::setup;
use crate::error::SetupError;
use crate::settings::{DeviceList, Preferences, Settings, TransportKind};
use crate::transport::adapter::{AdapterTransport, Opened};
use crate::transport::rails::Place;
use crate::transport::{Finding, Locality};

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
    let gid = choice::choose_gid(port, settings.verbs.gid_index, &[]);
    let address =
        gid.as_ref().map_or(String::new(), |gid| format!(" GID {} ({})", gid.index, gid.address));
    let finding = Finding::usable(TransportKind::Verbs, Some(format!("{port}{address}")));
    let finding = Finding { mtu: (1..=5).contains(&port.mtu).then(|| 128 << port.mtu), ..finding };
    if let Some(obstacle) = &port.obstacle {
        return finding
            .but(format!("it {obstacle}"), "check its cable, its subnet manager and its driver");
    }
    if !port.is_allowed_by(settings.verbs.devices.as_ref()) {
        return finding.but("PHOTON_VERBS_DEVICE leaves it out", "name this one, or unset that");
    }
    if let Some(obstacle) = port.obstacle_under(&settings.verbs) {
        return finding
            .but(format!("it {obstacle}"), "have the subnet manager add it, or unset that");
    }
    if let Err(why) = gid {
        return finding
            .but(why, "give its interface an address, or correct PHOTON_VERBS_GID_INDEX");
    }
    let mut settings = settings.clone();
    settings.verbs.devices = Some(DeviceList { names: vec![port.to_string()], excludes: false });
    match setup::open(&settings, &Preferences::default(), &Locality::alone()).and_then(pin_buffers)
    {
        Ok(()) => finding,
        Err(why) => finding.but(why, "raise the locked-memory limit (ulimit -l)"),
    }
}

fn pin_buffers(mut ports: Vec<(Opened, Place)>) -> Result<(), SetupError> {
    AdapterTransport::new(ports.remove(0).0, 1, None).map(drop).map_err(SetupError::new)
}
