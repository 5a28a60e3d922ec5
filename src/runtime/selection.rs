//! Deciding which transports a rank opens, and opening them.

use std::sync::Arc;

use crate::error::{OsError, SetupError};
use crate::memory::{Pinner, Registry};
use crate::settings::TransportKind::{Fabric, Shm, Tcp, Verbs};
use crate::settings::{Preferences, Settings, TransportKind};
use crate::transport::control::{Callers, Network};
use crate::transport::rdma::{Opened, Rdma};
use crate::transport::{Transports, shm, tcp};
use crate::{Rank, log};

/// What the choice depends on.
pub struct Situation<'a> {
    pub rank: Rank,
    pub size: u32,
    /// Some rank has another boot id or network namespace.
    pub is_spread: bool,
    pub settings: &'a Settings,
    pub preferences: &'a Preferences,
    pub network: &'a Network,
    pub registry: &'static Registry,
}

/// The transports that a rank has.
#[derive(Default)]
pub struct Selection {
    pub transports: Transports,
    /// The adapter among them. A key has room for one's.
    pub pinner: Option<Arc<dyn Pinner>>,
    /// Why each of the others could not be had.
    failures: Vec<String>,
}

impl Situation<'_> {
    /// The transports that are allowed, best first.
    fn allowed(&self) -> Vec<TransportKind> {
        self.settings.transports.clone().unwrap_or_else(|| {
            let mut all = TransportKind::ALL.to_vec();
            all.sort_by_key(|&kind| (kind != Shm, Some(kind) != self.preferences.backend));
            all
        })
    }

    /// Whether the user or the program has named `kind`.
    fn asks_for(&self, kind: TransportKind) -> bool {
        self.settings.transports.is_some() || self.preferences.backend == Some(kind)
    }

    /// Whether the environment leaves no doubt that `kind` is to be used.
    fn insists_on(&self, kind: TransportKind) -> bool {
        let settings = self.settings;
        match kind {
            Verbs => settings.verbs_device.is_some() || settings.verbs_gid_index.is_some(),
            Fabric => crate::transport::fabric::is_demanded(settings),
            Shm | Tcp => false,
        }
    }

    /// Opens what may be needed. It fails if that is nothing, or not what the environment demands.
    pub fn select(&self) -> Result<Selection, SetupError> {
        let (mut selection, allowed) = (Selection::default(), self.allowed());
        let mut warnings = Vec::new();
        for &kind in &allowed {
            // On one host an adapter, and the pinning that comes with it, is only for the asking.
            let is_first = selection.transports.iter().next().is_none();
            let is_needed = self.is_spread || (is_first && self.settings.transports.is_some());
            if matches!(kind, Verbs | Fabric) && (!is_needed || selection.pinner.is_some()) {
                continue;
            }
            match self.open(kind, &mut selection) {
                Ok(caveat) => warnings.extend(caveat),
                Err(error) => {
                    let failure = format!("cannot use {kind}: {error}");
                    if self.insists_on(kind) {
                        return Err(SetupError(failure));
                    }
                    log!(Info, "{failure}");
                    warnings.extend(self.asks_for(kind).then(|| failure.clone()));
                    selection.failures.push(failure);
                }
            }
        }
        if selection.transports.iter().next().is_none() && (self.size > 1 || !allowed.is_empty()) {
            return Err(selection.explain("no transport that PHOTON_TRANSPORT allows can be had"));
        }
        if self.rank == 0 && !warnings.is_empty() {
            log!(Warn, "{}", warnings.join("; "));
        }
        Ok(selection)
    }

    /// Gives anything about the transport that is not as the program wished.
    fn open(
        &self,
        kind: TransportKind,
        selection: &mut Selection,
    ) -> Result<Option<String>, SetupError> {
        let opened: Opened = match kind {
            Shm => {
                let shm = shm::Shm::new(self.rank, self.size, self.registry);
                selection
                    .transports
                    .add_shm(Arc::new(shm.map_err(|error| SetupError::new(OsError::from(error)))?));
                return Ok(None);
            }
            #[cfg(feature = "verbs")]
            Verbs => crate::transport::verbs::open(self.settings, self.preferences)?,
            #[cfg(not(feature = "verbs"))]
            Verbs => return Err(SetupError::new("the library was built without it (VERBS=no)")),
            Tcp => {
                let job = (self.size, self.registry);
                let tcp = tcp::Tcp::new(
                    self.rank,
                    job,
                    self.network,
                    self.is_spread,
                    self.settings.timeout,
                );
                selection
                    .transports
                    .add_tcp(Arc::new(tcp.map_err(|error| SetupError::new(OsError::from(error)))?));
                return Ok(None);
            }
            Fabric => crate::transport::fabric::open(
                self.settings,
                self.preferences,
                (self.size, self.is_spread),
            )?,
        };
        let job = (self.size, self.registry);
        let transport = Rdma::new(opened.clone(), job, self.settings.timeout);
        let transport = Arc::new(transport.map_err(SetupError::new)?);
        selection.transports.add(transport.clone());
        selection.pinner = opened.pins.then_some(transport as _);
        Ok(opened.caveat)
    }

    /// Who must be able to call this rank by TCP.
    pub fn callers(&self, selection: &Selection) -> Callers {
        let has = |wanted: fn(TransportKind) -> bool| selection.kinds().any(wanted);
        match self.size {
            1 => Callers::None,
            _ if self.is_spread && has(|kind| kind != Shm) => Callers::Anywhere,
            _ if selection.kinds().next() == Some(Tcp) => Callers::Local,
            _ => Callers::None,
        }
    }
}

impl Selection {
    pub fn kinds(&self) -> impl Iterator<Item = TransportKind> {
        self.transports.iter().map(|transport| transport.kind())
    }

    /// An error that says what is wrong, and which transports could not be had.
    pub fn explain(&self, problem: &str) -> SetupError {
        let causes = if self.failures.is_empty() {
            "see PHOTON_TRANSPORT".into()
        } else {
            self.failures.join("; ")
        };
        SetupError(format!("{problem}: {causes}"))
    }
}
