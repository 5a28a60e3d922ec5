//! The argument of `photon_init`.

use std::ffi::{c_char, c_int, c_void};

use macro_rules_attribute::apply;

use super::photon_cfg_coll_iface_t;

/// Completions come in the library's usual order.
pub const PHOTON_ORDER_DEFAULT: c_int = 0;
/// Completions may come in any order.
pub const PHOTON_ORDER_NONE: c_int = 1;
/// Completions from one rank come in the order of posting.
pub const PHOTON_ORDER_STRICT: c_int = 2;

/// The network preferred for peers that shared memory cannot reach.
#[apply(open_enum)]
#[repr(C)]
pub enum photon_cfg_backend_t {
    PHOTON_BACKEND_DEFAULT = 0,
    PHOTON_BACKEND_VERBS = 1,
    PHOTON_BACKEND_UGNI = 2,
    PHOTON_BACKEND_FI = 3,
    PHOTON_BACKEND_MAX = 4,
}

/// Preferences for the verbs backend.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct photon_cfg_ibv_t {
    /// The network interface to connect through when `use_cma` is set.
    pub eth_dev: *const c_char,
    /// Device names joined by `+`, each with an optional `:port`.
    pub ib_dev: *const c_char,
    /// Whether to connect through the RDMA connection manager.
    pub use_cma: c_int,
    /// Whether to use unreliable datagrams.
    pub use_ud: c_int,
    /// Ignored: each peer has a receive queue of its own.
    pub num_srq: c_int,
    /// The multicast prefix for unreliable datagrams.
    pub ud_gid_prefix: *const c_char,
}

/// Preferences for Cray's uGNI backend.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct photon_cfg_ugni_t {
    /// The network interface.
    pub eth_dev: *const c_char,
    /// The length from which the block transfer engine is used.
    pub bte_thresh: c_int,
}

/// Preferences for the libfabric backend.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct photon_cfg_fi_t {
    /// The network interface.
    pub eth_dev: *const c_char,
    /// Unused.
    pub domain: *const c_char,
    /// Unused.
    pub node: *const c_char,
    /// Unused.
    pub service: *const c_char,
    /// The name of the provider.
    pub provider: *const c_char,
}

/// The I/O forwarder, which this library does not have.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct photon_cfg_forwarder_t {
    /// Whether to use one.
    pub use_forwarder: c_int,
    /// Never read, so it may be left uninitialized.
    pub forwarder_eids: *mut *mut c_char,
}

/// Sizes and limits. A negative value asks for the default.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct photon_cfg_cap_t {
    /// The longest completion id that may be passed by pointer, in bytes.
    pub max_cid_size: c_int,
    /// A hint: bytes of eager sends to make room for, per peer.
    pub eager_buf_size: c_int,
    /// A hint: bytes of short puts to make room for, per peer.
    pub pwc_buf_size: c_int,
    /// The longest send whose data travels with its offer.
    pub small_msg_size: c_int,
    /// The longest put that may complete locally before its data has landed.
    pub small_pwc_size: c_int,
    /// A hint: records to make room for, per peer.
    pub ledger_entries: c_int,
    /// The most live requests to one peer, and the most unprobed events held from one.
    pub max_rd: c_int,
    /// A hint: requests to make room for, per peer.
    pub default_rd: c_int,
    /// A hint: the number of completion queues.
    pub num_cq: c_int,
    /// A hint: whether to use remote completion queues.
    pub use_rcq: c_int,
}

/// What the program requires of the network.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct photon_cfg_attr_t {
    /// One of the `PHOTON_ORDER_` values.
    pub comp_order: c_int,
}

/// The callbacks of `PHOTON_EXCH_EXTERNAL`. They are called only inside `photon_init`, on the
/// calling thread, with NULL as the first argument, and return 0 for success.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct photon_cfg_exch_t {
    /// Returns once every rank has called it.
    pub barrier: Option<unsafe extern "C" fn(unused: *mut c_void) -> c_int>,
    /// Gathers `size` bytes from each rank's `mine` into every rank's `all`, in rank order.
    pub allgather: Option<
        unsafe extern "C" fn(
            unused: *mut c_void,
            mine: *mut c_void,
            all: *mut c_void,
            size: c_int,
        ) -> c_int,
    >,
}

/// How to start the library. It need not outlive `photon_init`.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct photon_config_t {
    /// This process's rank.
    pub address: c_int,
    /// The number of ranks. If it is 0, `photon_init` fills in this member and `address`.
    pub nproc: c_int,
    /// Preferences for verbs.
    pub ibv: photon_cfg_ibv_t,
    /// Preferences for uGNI.
    pub ugni: photon_cfg_ugni_t,
    /// Preferences for libfabric.
    pub fi: photon_cfg_fi_t,
    /// The I/O forwarder.
    pub forwarder: photon_cfg_forwarder_t,
    /// Sizes and limits.
    pub cap: photon_cfg_cap_t,
    /// Requirements.
    pub attr: photon_cfg_attr_t,
    /// The callbacks of `PHOTON_EXCH_EXTERNAL`.
    pub exch: photon_cfg_exch_t,
    /// Unused.
    pub comm: *mut c_void,
    /// How the ranks find each other: one of the `PHOTON_EXCH_` values.
    pub meta_exch: c_int,
    /// The preferred network.
    pub backend: photon_cfg_backend_t,
    /// The implementation of the collectives.
    pub coll: photon_cfg_coll_iface_t,
}

/// A pointer to a config.
pub type photonConfig = *mut photon_config_t;
