//! Looking at what each transport would find on this host, without starting a job.

use super::Finding;
use super::shm::Shm;
use crate::error::OsError;
use crate::memory::Registry;
use crate::settings::{Settings, TransportKind};
use crate::sys::interfaces;

/// Every transport and device, best first.
pub fn survey(settings: &Settings) -> Vec<Finding> {
    let is_allowed = |kind| settings.transports.as_ref().is_none_or(|all| all.contains(&kind));
    let findings = TransportKind::ALL.into_iter().flat_map(|kind| match kind {
        TransportKind::Shm => vec![shared_memory()],
        #[cfg(feature = "verbs")]
        TransportKind::Verbs => super::verbs::survey(settings),
        #[cfg(not(feature = "verbs"))]
        TransportKind::Verbs => {
            vec![
                Finding::usable(kind, None)
                    .but("the library was built without it", "build without VERBS=no"),
            ]
        }
        TransportKind::Fabric => super::fabric::survey(settings),
        TransportKind::Tcp => network_interfaces(settings),
    });
    let restrict = |finding: Finding| match finding.obstacle {
        None if !is_allowed(finding.kind) => {
            finding.but("PHOTON_TRANSPORT leaves it out", "add it there, or unset that")
        }
        _ => finding,
    };
    findings.map(restrict).collect()
}

fn shared_memory() -> Finding {
    static UNUSED: Registry = Registry::empty();
    let finding = Finding::usable(TransportKind::Shm, None);
    match Shm::new(0, 1, &UNUSED) {
        Ok(_) => finding,
        Err(error) => finding.but(
            OsError::from(error),
            "allow memfd_create and eventfd, and check ulimit -f and -n",
        ),
    }
}

fn network_interfaces(settings: &Settings) -> Vec<Finding> {
    let host = interfaces::list().unwrap_or_default();
    let describe = |each: &interfaces::Interface| {
        let finding =
            Finding::usable(TransportKind::Tcp, Some(format!("{} {}", each.name, each.net)));
        match settings.tcp_interfaces.allows(each.net.addr(), &host) {
            true => finding,
            false => {
                finding.but("PHOTON_TCP_INTERFACE leaves it out", "add it there, or unset that")
            }
        }
    };
    let none = Finding::usable(TransportKind::Tcp, None)
        .but("this host has no IP address", "bring an interface up");
    if host.is_empty() { vec![none] } else { host.iter().map(describe).collect() }
}
