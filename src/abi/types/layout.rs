//! Every size, offset and number of Photon 1.1's ABI, checked when the crate compiles.
//!
//! Programs built against the original have these baked in. `c_tests/abi/layout.c` holds the
//! headers to the same figures.

use std::mem::offset_of;

use static_assertions::{assert_eq_size, const_assert_eq};

use super::*;

/// Asserts a type's size, its alignment of 8, and each member's `(offset, size)`.
macro_rules! assert_layout {
    ($type:ty, $size:literal, { $($($member:ident).+: ($offset:literal, $length:literal),)* }) => {
        const_assert_eq!(size_of::<$type>(), $size);
        const_assert_eq!(align_of::<$type>(), 8);
        $(
            const_assert_eq!(offset_of!($type, $($member).+), $offset);
            const_assert_eq!(
                // SAFETY: the closure is there for its type, and is never called.
                size_of_member(|whole: *const $type| unsafe { &raw const (*whole).$($member).+ }),
                $length
            );
        )*
    };
}

macro_rules! assert_values {
    ($($name:ident = $value:literal),* $(,)?) => {
        $(const_assert_eq!($name, $value);)*
    };
}

const fn size_of_member<Whole, Member>(_select: fn(*const Whole) -> *const Member) -> usize {
    size_of::<Member>()
}

assert_layout!(photon_config_t, 208, {
    address: (0, 4),
    nproc: (4, 4),
    ibv.eth_dev: (8, 8),
    ibv.ib_dev: (16, 8),
    ibv.use_cma: (24, 4),
    ibv.use_ud: (28, 4),
    ibv.num_srq: (32, 4),
    ibv.ud_gid_prefix: (40, 8),
    ugni.eth_dev: (48, 8),
    ugni.bte_thresh: (56, 4),
    fi.eth_dev: (64, 8),
    fi.domain: (72, 8),
    fi.node: (80, 8),
    fi.service: (88, 8),
    fi.provider: (96, 8),
    forwarder.use_forwarder: (104, 4),
    forwarder.forwarder_eids: (112, 8),
    cap.max_cid_size: (120, 4),
    cap.eager_buf_size: (124, 4),
    cap.pwc_buf_size: (128, 4),
    cap.small_msg_size: (132, 4),
    cap.small_pwc_size: (136, 4),
    cap.ledger_entries: (140, 4),
    cap.max_rd: (144, 4),
    cap.default_rd: (148, 4),
    cap.num_cq: (152, 4),
    cap.use_rcq: (156, 4),
    attr.comp_order: (160, 4),
    exch.barrier: (168, 8),
    exch.allgather: (176, 8),
    comm: (184, 8),
    meta_exch: (192, 4),
    backend: (196, 4),
    coll: (200, 4),
});

assert_layout!(photon_cid, 16, {
    value: (0, 8),
    size: (8, 4),
});

assert_layout!(photon_addr_t, 16, {
    raw: (0, 16),
    s_addr: (0, 8),
    global.prefix: (0, 8),
    global.proc_id: (8, 8),
    blkaddr.blk0: (0, 4),
    blkaddr.blk1: (4, 4),
    blkaddr.blk2: (8, 4),
    blkaddr.blk3: (12, 4),
});

assert_layout!(photon_status_t, 48, {
    src_addr: (0, 16),
    request: (16, 8),
    size: (24, 8),
    tag: (32, 4),
    count: (36, 4),
    error: (40, 4),
});

assert_layout!(photon_buffer_priv_t, 16, {
    key0: (0, 8),
    key1: (8, 8),
});

assert_layout!(photon_buffer_t, 32, {
    addr: (0, 8),
    size: (8, 8),
    priv_: (16, 16),
});

assert_eq_size!(
    u64,
    photon_rid,
    photon_coll_comm,
    photonConfig,
    photonAddr,
    photonStatus,
    photonBuffer,
    photonBufferPriv
);
assert_eq_size!(photon_addr, photon_addr_t);
assert_eq_size!(
    u32,
    photon_cfg_backend_t,
    photon_cfg_coll_iface_t,
    photon_coll,
    photon_coll_algo,
    photon_coll_node,
    photon_coll_data,
    photon_coll_op,
    photon_datatype,
    photon_atomic_op,
    photon_info_t
);

assert_values! {
    PHOTON_OK = 0, PHOTON_ERROR_NOINIT = 1, PHOTON_ERROR = 2, PHOTON_ERROR_RESOURCE = 4,
    PHOTON_SHUTDOWN = 8,
    PHOTON_EXCH_TCP = 0, PHOTON_EXCH_MPI = 1, PHOTON_EXCH_PMI = 2, PHOTON_EXCH_XSP = 4,
    PHOTON_EXCH_EXTERNAL = 8,
    PHOTON_SEND_LEDGER = 0, PHOTON_RECV_LEDGER = 1,
    PHOTON_REQ_NIL = 0, PHOTON_REQ_COMPLETED = 1, PHOTON_REQ_PWC_NO_LCE = 2,
    PHOTON_REQ_PWC_NO_RCE = 4,
    PHOTON_AMO_FADD = 1, PHOTON_AMO_CSWAP = 2,
    PHOTON_PROBE_EVQ = 1, PHOTON_PROBE_LEDGER = 2, PHOTON_PROBE_ANY = 0xffff,
    PHOTON_ANY_TAG = -1, PHOTON_ANY_SOURCE = -1, PHOTON_ANY_SIZE = -1,
    PHOTON_ORDER_DEFAULT = 0, PHOTON_ORDER_NONE = 1, PHOTON_ORDER_STRICT = 2,
    PHOTON_COLL_MSG_RING_AT_BR = 65, PHOTON_COLL_MSG_RING_RELEASE_BR = 67,
    PHOTON_COLL_MSG_TREE_CHILD_AT_BR = 68, PHOTON_COLL_MSG_REC_DOUBLING_TAG = 1,
    PHOTON_BACKEND_DEFAULT = 0, PHOTON_BACKEND_VERBS = 1, PHOTON_BACKEND_UGNI = 2,
    PHOTON_BACKEND_FI = 3, PHOTON_BACKEND_MAX = 4,
    PHOTON_COLL_IFACE_DEFAULT = 0, PHOTON_COLL_IFACE_PWC = 1, PHOTON_COLL_IFACE_NBC = 2,
    PHOTON_COLL_IFACE_MAX = 3,
    PHOTON_COLL_BARRIER = 1, PHOTON_COLL_REDUCE = 2, PHOTON_COLL_ALLREDUCE = 3,
    PHOTON_COLL_SCAN = 4, PHOTON_COLL_IBARRIER = 5, PHOTON_COLL_IALLREDUCE = 6,
    PHOTON_COLL_ISCAN = 7, PHOTON_COLL_MAXVAL = 8,
    PHOTON_COLL_ALGO_RING = 1, PHOTON_COLL_ALGO_TREE = 2, PHOTON_COLL_ALGO_REC_DOUBLING = 3,
    PHOTON_COLL_NODE_RING_HEAD = 1, PHOTON_COLL_NODE_RING_REGULAR = 2,
    PHOTON_COLL_NODE_TREE_ROOT = 3, PHOTON_COLL_NODE_TREE_INTERNAL = 4,
    PHOTON_COLL_NODE_TREE_LEAF = 5, PHOTON_COLL_NODE_REC_DOUBLING = 6,
    PHOTON_COLL_DATA_DOUBLE = 1, PHOTON_COLL_DATA_INT = 2,
    PHOTON_COLL_OP_SUM = 1, PHOTON_COLL_OP_MIN = 2, PHOTON_COLL_OP_MAX = 3, PHOTON_COLL_OP_PROD = 4,
    PHOTON_COLL_TYPE = 5,
    PHOTON_INT8 = 0, PHOTON_UINT8 = 1, PHOTON_INT16 = 2, PHOTON_UINT16 = 3, PHOTON_INT32 = 4,
    PHOTON_UINT32 = 5, PHOTON_INT64 = 6, PHOTON_UINT64 = 7, PHOTON_FLOAT = 8, PHOTON_DOUBLE = 9,
    PHOTON_FLOAT_COMPLEX = 10, PHOTON_DOUBLE_COMPLEX = 11, PHOTON_LONG_DOUBLE = 12,
    PHOTON_LONG_DOUBLE_COMPLEX = 13, PHOTON_DATATYPE_LAST = 14,
    PHOTON_ATOMIC_MIN = 1, PHOTON_ATOMIC_MAX = 2, PHOTON_ATOMIC_SUM = 3, PHOTON_ATOMIC_LAST = 4,
    PHOTON_CI = 0, PHOTON_RI = 1, PHOTON_SI = 2, PHOTON_FI = 3, PHOTON_IO = 4, PHOTON_MTU = 5,
    PHOTON_GET_ALIGN = 6, PHOTON_PUT_ALIGN = 7, PHOTON_COMP_ORDER = 8,
}
