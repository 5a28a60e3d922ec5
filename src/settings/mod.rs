//! What the user asks for through `PHOTON_*` environment variables.

mod parse;
mod preferences;
mod table;
#[cfg(test)]
mod tests;
mod verbs;

use std::collections::BTreeMap;
use std::ffi::{CStr, OsStr, OsString};
use std::fmt::{self, Debug, Display};
use std::path::PathBuf;
use std::time::{Duration, Instant};

pub use preferences::{FabricPreferences, Preferences, VerbsPreferences};
pub use table::{VARIABLES, Variable};
pub use verbs::{DeviceList, VerbsSettings};

use crate::error::SetupError;
use crate::sys::interfaces;
use crate::sys::ports::Ports;
use crate::{Rank, log};

pub(crate) const PREFIX: &str = "PHOTON_";

/// A way to reach another rank.
#[derive(
    Clone, Copy, Debug, PartialEq, Eq, Hash, strum::Display, strum::EnumString, strum::FromRepr,
)]
#[strum(ascii_case_insensitive, serialize_all = "lowercase")]
pub enum TransportKind {
    /// Shared memory.
    Shm,
    /// InfiniBand or RoCE, through libibverbs.
    Verbs,
    /// A libfabric provider.
    Fabric,
    /// TCP sockets.
    Tcp,
}

impl TransportKind {
    /// Every kind, best first.
    pub const ALL: [Self; 4] = [Self::Shm, Self::Verbs, Self::Fabric, Self::Tcp];

    /// The name that users know it by, for C callers.
    pub const fn c_name(self) -> &'static CStr {
        match self {
            Self::Shm => c"shm",
            Self::Verbs => c"verbs",
            Self::Fabric => c"fabric",
            Self::Tcp => c"tcp",
        }
    }
}

/// Text that must stay out of every message.
#[derive(Clone, PartialEq, Eq)]
pub struct Hidden(pub String);

impl Debug for Hidden {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str("(hidden)")
    }
}

/// A host as it was typed, which [`Host::parse`](crate::sys::resolve::Host::parse) accepts, and a
/// port.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct HostAndPort {
    /// A name or an address.
    pub host: String,
    /// It is not 0.
    pub port: u16,
}

impl Display for HostAndPort {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "{}:{}", self.host, self.port)
    }
}

/// The value of each of the [`VARIABLES`]. `None` stands for a variable that is not set.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Settings {
    /// The transports allowed, best first. Empty if the user allowed only `self`.
    pub transports: Option<Vec<TransportKind>>,
    /// The local addresses that our sockets may use.
    pub tcp_interfaces: interfaces::Filter,
    /// The TCP ports that we may listen on.
    pub tcp_ports: Ports,
    /// The most adapters that a long transfer is striped over.
    pub rails: usize,
    /// Those of the verbs transport.
    pub verbs: VerbsSettings,
    /// The libfabric provider, as typed: compare it without regard to case.
    pub fabric_provider: Option<String>,
    /// The libfabric to load.
    pub fabric_library: Option<PathBuf>,
    /// The time allowed for start-up, connecting and a silent host. Safe to add to an `Instant`.
    pub timeout: Duration,
    /// The most bytes of one peer's ids, offers and messages that wait here for the program.
    pub max_unreceived: u64,
    /// How much the library says.
    pub log: log::Level,
    /// Where rank 0 listens.
    pub root: Option<HostAndPort>,
    /// The job's secret.
    pub secret: Option<Hidden>,
    /// This process's rank.
    pub rank: Option<Rank>,
    /// The number of ranks.
    pub size: Option<u32>,
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            transports: None,
            tcp_interfaces: interfaces::Filter::default(),
            tcp_ports: Ports::default(),
            rails: 2,
            verbs: VerbsSettings::default(),
            fabric_provider: None,
            fabric_library: None,
            timeout: Duration::from_secs(60),
            max_unreceived: 256 << 20,
            log: log::Level::default(),
            root: None,
            secret: None,
            rank: None,
            size: None,
        }
    }
}

impl Settings {
    /// The most that [`rails`](Self::rails) may be.
    pub const MOST_RAILS: usize = 8;

    /// Reads the environment, applies the log level and warns of unknown `PHOTON_*` names.
    ///
    /// A bad value leaves its default in place. The error comes with usable settings because
    /// start-up must still reach the other ranks, to fail on all of them.
    pub fn from_env() -> (Self, Result<(), SetupError>) {
        let read = Self::from_env_quietly();
        for warning in unknown_names(&ours(std::env::vars_os())) {
            log!(Warn, "{warning}");
        }
        read
    }

    /// [`from_env`](Self::from_env) without the warnings.
    pub fn from_env_quietly() -> (Self, Result<(), SetupError>) {
        let (settings, outcome) = Self::read(&ours(std::env::vars_os()));
        log::set_level(settings.log);
        (settings, outcome)
    }

    /// Until when a step of start-up that begins now may wait for a port or a descriptor. The other
    /// ranks wait for the timeout, and must still hear why this one has failed.
    pub fn step_deadline(&self) -> Instant {
        Instant::now() + self.timeout.mul_f64(0.9)
    }

    pub(crate) fn read(environment: &Environment) -> (Self, Result<(), SetupError>) {
        let mut settings = Self::default();
        let mut complaints = Vec::new();
        for variable in VARIABLES {
            if let Some(value) = environment.get(variable.name) {
                complaints.extend(settings.set(variable, value).err());
            }
        }
        if complaints.is_empty() {
            (settings, Ok(()))
        } else {
            (settings, Err(SetupError(complaints.join("; "))))
        }
    }

    fn set(&mut self, variable: &Variable, value: &OsStr) -> Result<(), String> {
        let tidy = if variable.is_secret() { str::trim } else { parse::unquoted };
        let outcome = match value.to_str().map(tidy) {
            Some("") => Ok(()),
            Some(text) => (variable.parse)(self, text),
            None => Err("UTF-8 text".into()),
        };
        let name = variable.name;
        outcome.map_err(|expected| {
            if variable.is_secret() {
                format!("{name} is not valid: expected {expected}")
            } else {
                format!("{name}={value:?} is not valid: expected {expected}")
            }
        })
    }
}

/// The `PHOTON_*` variables, by name.
type Environment = BTreeMap<String, OsString>;

pub(crate) fn ours(all: impl Iterator<Item = (OsString, OsString)>) -> Environment {
    all.map(|(name, value)| (name.to_string_lossy().into_owned(), value))
        .filter(|(name, _)| name.starts_with(PREFIX))
        .collect()
}

/// A warning for each name that the table lacks.
pub(crate) fn unknown_names(environment: &Environment) -> impl Iterator<Item = String> {
    let known = || VARIABLES.iter().map(|variable| variable.name);
    let unknown = environment.keys().filter(move |name| known().all(|known| known != *name));
    unknown.filter_map(move |name| {
        let typed = name[PREFIX.len()..].to_ascii_uppercase();
        let likeness = |known: &str| strsim::sorensen_dice(&typed, &known[PREFIX.len()..]);
        let closeness =
            |known: &str| strsim::normalized_damerau_levenshtein(&typed, &known[PREFIX.len()..]);
        // Shared pairs of letters find a missing word, and edit distance a slip in a short one.
        let score = |known: &str| likeness(known) + closeness(known);
        let nearest = known().max_by(|a, b| score(a).total_cmp(&score(b)))?;
        Some(format!("{name} is not a setting and is ignored; the nearest is {nearest}"))
    })
}
