//! The vocabulary of the atomic operations.

use macro_rules_attribute::apply;

/// The type of the elements in a buffer.
#[apply(open_enum)]
#[repr(C)]
pub enum photon_datatype {
    PHOTON_INT8 = 0,
    PHOTON_UINT8 = 1,
    PHOTON_INT16 = 2,
    PHOTON_UINT16 = 3,
    PHOTON_INT32 = 4,
    PHOTON_UINT32 = 5,
    PHOTON_INT64 = 6,
    PHOTON_UINT64 = 7,
    PHOTON_FLOAT = 8,
    PHOTON_DOUBLE = 9,
    PHOTON_FLOAT_COMPLEX = 10,
    PHOTON_DOUBLE_COMPLEX = 11,
    PHOTON_LONG_DOUBLE = 12,
    PHOTON_LONG_DOUBLE_COMPLEX = 13,
    PHOTON_DATATYPE_LAST = 14,
}

/// How an atomic operation combines elements.
#[apply(open_enum)]
#[repr(C)]
pub enum photon_atomic_op {
    PHOTON_ATOMIC_MIN = 1,
    PHOTON_ATOMIC_MAX = 2,
    PHOTON_ATOMIC_SUM = 3,
    /// The end of those that Photon 1.1 has. It is no operation.
    PHOTON_ATOMIC_LAST = 4,
    /// Bitwise, like the next two, and so only for integers.
    PHOTON_ATOMIC_AND = 6,
    PHOTON_ATOMIC_OR = 7,
    PHOTON_ATOMIC_XOR = 8,
    /// Replaces the element.
    PHOTON_ATOMIC_SWAP = 9,
}
