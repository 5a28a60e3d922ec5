//! Deciding which transports to open, and opening them.

use std::ffi::CStr;
use std::net::Ipv4Addr;
use std::sync::{Arc, OnceLock};
use std::time::Instant;

use super::adapter::AdapterTransport;
use super::rails::Rails;
use super::shm::{IsolatedShm, Shm};
use super::tcp::Tcp;
use super::{Device, Locality, Transport, fabric};
use crate::error::{OsError, SetupError};
use crate::memory::{Exposure, Pinner, Registry};
use crate::settings::TransportKind::{self, Fabric, Verbs};
use crate::settings::{Preferences, Settings};
use crate::sys::interfaces::Interface;
use crate::sys::mapping::MemoryFile;
use crate::sys::retry;
use crate::{Rank, log};

#[cfg(not(feature = "verbs"))]
const NO_VERBS: &str = "the library was built without it (VERBS=no)";

/// Where a rank is in its job.
pub struct Placement<'a> {
    /// Its rank.
    pub rank: Rank,
    /// The number of ranks.
    pub size: u32,
    /// Some rank has another boot id or network namespace.
    pub is_spread: bool,
    /// The best interface by which the others can be reached.
    pub interface: Option<&'a Interface>,
    /// Where it and its neighbours run.
    pub locality: &'a Locality,
    /// Until when a shortage of descriptors is waited out.
    pub deadline: Instant,
}

/// The adapter that all endpoints of a worker share, once the first has looked for one.
#[derive(Default)]
pub struct SharedAdapter(OnceLock<Arc<dyn Transport>>);

impl SharedAdapter {
    /// The transport, if it has been opened.
    pub fn get(&self) -> Option<&Arc<dyn Transport>> {
        self.0.get()
    }
}

/// The transports that a rank or an endpoint has, best first.
#[derive(Clone, Default)]
pub struct Selection {
    transports: Vec<Arc<dyn Transport>>,
    is_spread: bool,
    shm: Option<Arc<Shm>>,
    /// The adapter that pins the registrations. A key has room for only one's.
    pinner: Option<Arc<dyn Pinner>>,
    /// Why each of the others could not be had.
    failures: Vec<String>,
    /// The same for the adapters of a job alone, and whether rank 0 warns of one of its own.
    adapter_failures: (Vec<String>, bool),
}

/// Whether the environment leaves no doubt that `kind` is to be used.
fn is_demanded(kind: TransportKind, settings: &Settings) -> bool {
    match kind {
        Verbs => settings.verbs.names_a_path(),
        Fabric => fabric::is_demanded(settings),
        TransportKind::Shm | TransportKind::Tcp => false,
    }
}

fn tcp(interface: Option<&Interface>) -> Arc<dyn Transport> {
    let loopback = ("lo", Ipv4Addr::LOCALHOST.into());
    let (name, address) = interface.map_or(loopback, |it| (&it.name, it.net.addr()));
    Arc::new(Tcp::new(name, address))
}

impl Selection {
    /// Opens what a rank may need. It fails if that is nothing, or not what the environment demands.
    pub fn for_job(
        placement: &Placement<'_>,
        settings: &Settings,
        preferences: &Preferences,
        registry: &'static Registry,
    ) -> Result<Self, SetupError> {
        let allowed = settings.transports.clone().unwrap_or_else(|| {
            let mut all = TransportKind::ALL.to_vec();
            // Programs name the verbs backend whatever their cluster has.
            let preferred = match preferences.backend {
                None | Some(Verbs) if fabric::precedes_verbs(settings) => Some(Fabric),
                other => other,
            };
            all.sort_by_key(|&kind| (kind != TransportKind::Shm, Some(kind) != preferred));
            all
        });
        let (is_spread, is_listed) = (placement.is_spread, settings.transports.is_some());
        let (mut selection, mut warnings) = (Self { is_spread, ..Self::default() }, Vec::new());
        for &kind in &allowed {
            // On one host an adapter, and the pinning that comes with it, is only for the asking.
            let is_needed = is_spread || (is_listed && selection.transports.is_empty());
            let has_adapter = selection.pinner.is_some()
                || (!is_listed && selection.iter().any(|it| it.kind() == Fabric));
            if matches!(kind, Verbs | Fabric) && (!is_needed || has_adapter) {
                continue;
            }
            match selection.open(kind, placement, (settings, preferences), registry) {
                Ok(caveat) => warnings.extend(caveat),
                Err(error) => {
                    let failure = format!("cannot use {kind}: {error}");
                    if is_demanded(kind, settings) {
                        return Err(SetupError(failure));
                    }
                    log!(Info, "{failure}");
                    let is_asked_for = is_listed || preferences.backend == Some(kind);
                    warnings.extend(is_asked_for.then(|| failure.clone()));
                    if matches!(kind, Verbs | Fabric) {
                        selection.adapter_failures.0.push(failure.clone());
                        selection.adapter_failures.1 |= is_asked_for;
                    }
                    selection.failures.push(failure);
                }
            }
        }
        if selection.transports.is_empty() && (placement.size > 1 || !allowed.is_empty()) {
            return Err(selection.explain("no transport that PHOTON_TRANSPORT allows can be had"));
        }
        if placement.rank == 0 && !warnings.is_empty() {
            log!(Warn, "{}", warnings.join("; "));
        }
        Ok(selection)
    }

    /// Gives anything about the transport that is not as the program wished.
    fn open(
        &mut self,
        kind: TransportKind,
        &Placement { rank, size, is_spread, interface, locality, deadline }: &Placement<'_>,
        (settings, preferences): (&Settings, &Preferences),
        registry: &'static Registry,
    ) -> Result<Option<String>, SetupError> {
        let open_ports = || match kind {
            #[cfg(feature = "verbs")]
            Verbs => super::verbs::open(settings, preferences, locality),
            #[cfg(not(feature = "verbs"))]
            Verbs => Err(SetupError::new(NO_VERBS)),
            _ => fabric::open(settings, preferences, (size, is_spread), true, locality),
        };
        match kind {
            TransportKind::Shm => {
                let shm =
                    retry::while_out_of_descriptors(deadline, || Shm::new(rank, size, registry))
                        .map_err(OsError::from)
                        .map_err(SetupError::new)?;
                self.transports.push(self.shm.insert(Arc::new(shm)).clone());
                Ok(None)
            }
            TransportKind::Tcp => {
                self.transports.push(tcp(interface));
                Ok(None)
            }
            Verbs | Fabric => {
                let (rails, home) = retry::once_descriptors_are_free(deadline, || {
                    let ports = open_ports()?;
                    let home = ports[0].0.clone();
                    Rails::open(ports, settings.rails, size, registry)
                        .map(|it| (Arc::new(it), home))
                })?;
                self.transports.push(rails.clone());
                self.pinner = home.pins.then_some(rails as _);
                Ok(home.caveat)
            }
        }
    }

    /// Opens what an endpoint may need, in forms that give its peer nothing but what it is lent. The
    /// peer may have so many `reads` under way, and be on another host if it `is_spread`. The worker
    /// has up to so many `peers`, and keeps the `shared` adapter.
    pub fn for_endpoint(
        settings: &Settings,
        (reads, is_spread): (u8, bool),
        (peers, shared): (u32, &SharedAdapter),
    ) -> Result<Self, SetupError> {
        let mut allowed = settings
            .transports
            .clone()
            .filter(|it| !it.is_empty())
            .unwrap_or(TransportKind::ALL.into());
        // A list with neither of these two is meant for a job, and must not cut off its clients.
        if !allowed.iter().any(|kind| matches!(kind, Verbs | TransportKind::Tcp)) {
            allowed.extend([Verbs, TransportKind::Tcp]);
        }
        let mut selection = Self::default();
        for kind in allowed {
            let has_verbs = selection.transports.iter().any(|it| it.kind() == Verbs);
            let opened: Result<Arc<dyn Transport>, SetupError> = match kind {
                TransportKind::Shm => Ok(Arc::new(IsolatedShm)),
                TransportKind::Tcp => Ok(tcp(None)),
                #[cfg(feature = "verbs")]
                Verbs => {
                    super::verbs::DedicatedVerbs::new(settings, reads).map(|it| Arc::new(it) as _)
                }
                #[cfg(not(feature = "verbs"))]
                Verbs => Err(SetupError::new((NO_VERBS, reads).0)),
                Fabric if has_verbs || !(is_spread || selection.transports.is_empty()) => continue,
                Fabric => shared
                    .get()
                    .cloned()
                    .map_or_else(|| open_shared(settings, is_spread, peers, shared), Ok),
            };
            match opened {
                Ok(transport) => selection.transports.push(transport),
                Err(error) => selection.failures.push(format!("cannot use {kind}: {error}")),
            }
        }
        match selection.transports.is_empty() {
            true => Err(selection.explain("no transport that PHOTON_TRANSPORT allows can be had")),
            false => Ok(selection),
        }
    }

    /// The transports, best first.
    pub fn iter(&self) -> impl Iterator<Item = &Arc<dyn Transport>> + Clone {
        self.transports.iter()
    }

    /// Why the rank has no adapter, if it has looked for one.
    pub fn adapter_failure(&self) -> Option<String> {
        let has_one = self.iter().any(|it| matches!(it.kind(), Verbs | Fabric));
        Some(self.adapter_failures.0.join("; ")).filter(|causes| !has_one && !causes.is_empty())
    }

    /// On rank 0, whether it has warned that an adapter which was asked for cannot be had.
    pub fn has_warned_of_adapter(&self) -> bool {
        self.adapter_failures.1
    }

    /// What must pin the registrations.
    pub fn pinner(&self) -> Option<Arc<dyn Pinner>> {
        self.pinner.clone()
    }

    /// What must be told of the registrations.
    pub fn exposure(&self) -> Option<Arc<dyn Exposure>> {
        self.shm.clone().map(|shm| shm as _)
    }

    /// The file that the pool's memory must be part of for peers to map it.
    pub fn pool_file(&self) -> Option<Arc<MemoryFile>> {
        self.shm.as_ref().map(|shm| shm.pool_file())
    }

    /// What the rank sends to the farthest ranks through.
    pub fn device(&self) -> Device {
        let outward = self.iter().find(|it| !self.is_spread || it.kind() != TransportKind::Shm);
        outward.map_or_else(|| Device::local(c"self"), |transport| transport.device())
    }

    /// Why a rank that `has` certain transports, and may be near, is reached by the one called `name`.
    pub fn reason_for(
        &self,
        name: &CStr,
        has: impl Fn(TransportKind) -> bool,
        is_near: bool,
    ) -> &'static CStr {
        let shm = TransportKind::Shm;
        let mut preferred = self.iter().take_while(|it| it.kind().c_name() != name);
        match () {
            () if name == shm.c_name() => c"the two ranks are on one host",
            () if self.shm.is_none() => {
                c"this rank has no shm: PHOTON_TRANSPORT leaves it out, or it could not be opened"
            }
            () if !has(shm) => {
                c"the peer has no shm: its PHOTON_TRANSPORT leaves it out, or it could not be opened"
            }
            () if !is_near => c"the peer is on another host, or in another network namespace",
            () if preferred.all(|it| it.kind() != shm) => c"PHOTON_TRANSPORT puts it before shm",
            () => c"shm failed, as PHOTON_LOG=info shows, or the peer's PHOTON_TRANSPORT puts it later",
        }
    }

    /// An error that says what is wrong, and which transports could not be had.
    pub fn explain(&self, problem: &str) -> SetupError {
        match self.failures.join("; ") {
            causes if causes.is_empty() => SetupError(format!("{problem}: see PHOTON_TRANSPORT")),
            causes => SetupError(format!("{problem}: {causes}")),
        }
    }
}

fn open_shared(
    settings: &Settings,
    is_spread: bool,
    peers: u32,
    shared: &SharedAdapter,
) -> Result<Arc<dyn Transport>, SetupError> {
    /// The provider's queues are sized for so many, and serve more.
    const USUAL_PEERS: u32 = 256;
    let (preferences, locality) = (Preferences::default(), Locality::alone());
    let (opened, _) =
        fabric::open(settings, &preferences, (USUAL_PEERS, is_spread), false, &locality)?.remove(0);
    let transport = AdapterTransport::new(opened, peers, None).map_err(SetupError::new)?;
    Ok(shared.0.get_or_init(|| Arc::new(transport)).clone())
}
