//! What the program's config asks of the network.
//!
//! Programs hard-code these for a cluster of years ago, so each is followed only where this host
//! can satisfy it.

use super::TransportKind;
use crate::sys::bytes::LazyText;

/// The config's preferences. They point into the config, so they are valid only during
/// `photon_init`.
#[derive(Clone, Debug, Default)]
pub struct Preferences {
    /// The transport for the peers that shared memory cannot reach.
    pub backend: Option<TransportKind>,
    /// For verbs.
    pub verbs: VerbsPreferences,
    /// For fabric, and only if that is the backend.
    pub fabric: FabricPreferences,
}

/// The config's preferences for fabric.
#[derive(Clone, Debug, Default)]
pub struct FabricPreferences {
    /// The provider's name.
    pub provider: LazyText,
    /// The network interface.
    pub interface: LazyText,
}

/// The config's preferences for verbs.
#[derive(Clone, Debug, Default)]
pub struct VerbsPreferences {
    /// Names joined by `+`, each with an optional `:port`.
    pub devices: LazyText,
    /// The network interface of the port.
    pub interface: LazyText,
    /// Whether to connect through rdma_cm.
    pub use_manager: bool,
    /// How many completion queues to spread the peers over.
    pub completion_queues: usize,
}
