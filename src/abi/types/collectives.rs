//! The vocabulary of the collectives.

use std::ffi::{c_int, c_void};

use macro_rules_attribute::apply;

/// In a ring barrier: the sender has arrived. No call takes it.
pub const PHOTON_COLL_MSG_RING_AT_BR: c_int = 65;
/// In a ring barrier: every rank has arrived. No call takes it.
pub const PHOTON_COLL_MSG_RING_RELEASE_BR: c_int = 67;
/// In a tree barrier: a child has arrived. No call takes it.
pub const PHOTON_COLL_MSG_TREE_CHILD_AT_BR: c_int = 68;
/// The tag of a barrier by recursive doubling. No call takes it.
pub const PHOTON_COLL_MSG_REC_DOUBLING_TAG: c_int = 1;

/// A group of ranks that run collectives together.
pub type photon_coll_comm = *mut c_void;

/// A communicator's handle is a small number, which no MPI uses for one. This is the world's.
pub const PHOTON_COLL_COMM_FIRST: c_int = 0x1000;
/// All are below this.
pub const PHOTON_COLL_COMM_END: c_int = 0x400000;

/// An implementation of the collectives.
#[apply(open_enum)]
#[repr(C)]
pub enum photon_cfg_coll_iface_t {
    PHOTON_COLL_IFACE_DEFAULT = 0,
    PHOTON_COLL_IFACE_PWC = 1,
    PHOTON_COLL_IFACE_NBC = 2,
    PHOTON_COLL_IFACE_MAX = 3,
}

/// A collective operation. Those that start with I do not block.
#[apply(open_enum)]
#[repr(C)]
pub enum photon_coll {
    PHOTON_COLL_BARRIER = 1,
    PHOTON_COLL_REDUCE = 2,
    PHOTON_COLL_ALLREDUCE = 3,
    PHOTON_COLL_SCAN = 4,
    PHOTON_COLL_IBARRIER = 5,
    PHOTON_COLL_IALLREDUCE = 6,
    PHOTON_COLL_ISCAN = 7,
    /// The end of those that Photon 1.1 has. It is no collective.
    PHOTON_COLL_MAXVAL = 8,
    PHOTON_COLL_BCAST = 9,
    PHOTON_COLL_GATHER = 10,
    PHOTON_COLL_ALLGATHER = 11,
}

/// An algorithm for a collective. No call takes one.
#[apply(open_enum)]
#[repr(C)]
pub enum photon_coll_algo {
    PHOTON_COLL_ALGO_RING = 1,
    PHOTON_COLL_ALGO_TREE = 2,
    PHOTON_COLL_ALGO_REC_DOUBLING = 3,
}

/// A rank's part in such an algorithm. No call takes one.
#[apply(open_enum)]
#[repr(C)]
pub enum photon_coll_node {
    PHOTON_COLL_NODE_RING_HEAD = 1,
    PHOTON_COLL_NODE_RING_REGULAR = 2,
    PHOTON_COLL_NODE_TREE_ROOT = 3,
    PHOTON_COLL_NODE_TREE_INTERNAL = 4,
    PHOTON_COLL_NODE_TREE_LEAF = 5,
    PHOTON_COLL_NODE_REC_DOUBLING = 6,
}

/// A kind of data in a collective. No call takes one: they take a `photon_datatype`.
#[apply(open_enum)]
#[repr(C)]
pub enum photon_coll_data {
    PHOTON_COLL_DATA_DOUBLE = 1,
    PHOTON_COLL_DATA_INT = 2,
}

/// How a reduction combines elements.
#[apply(open_enum)]
#[repr(C)]
pub enum photon_coll_op {
    PHOTON_COLL_OP_SUM = 1,
    PHOTON_COLL_OP_MIN = 2,
    PHOTON_COLL_OP_MAX = 3,
    PHOTON_COLL_OP_PROD = 4,
    /// It is no operation, and no call takes it.
    PHOTON_COLL_TYPE = 5,
    PHOTON_COLL_OP_BAND = 6,
    PHOTON_COLL_OP_BOR = 7,
    PHOTON_COLL_OP_BXOR = 8,
}
