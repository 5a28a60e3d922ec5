//! The one type of `photon_io.h`.

use macro_rules_attribute::apply;

/// A kind of information about a backend. No call takes one.
#[apply(open_enum)]
#[repr(C)]
pub enum photon_info_t {
    PHOTON_CI = 0,
    PHOTON_RI = 1,
    PHOTON_SI = 2,
    PHOTON_FI = 3,
    PHOTON_IO = 4,
    PHOTON_MTU = 5,
    PHOTON_GET_ALIGN = 6,
    PHOTON_PUT_ALIGN = 7,
    PHOTON_COMP_ORDER = 8,
}
