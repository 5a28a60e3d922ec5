//! The conditions that a word can be waited for to meet.

use macro_rules_attribute::apply;

/// How `photon_wait_until` compares the word, on the left, with the value.
#[apply(open_enum)]
#[repr(C)]
pub enum photon_comparison {
    PHOTON_CMP_EQ = 1,
    PHOTON_CMP_NE = 2,
    PHOTON_CMP_LT = 3,
    PHOTON_CMP_LE = 4,
    PHOTON_CMP_GT = 5,
    PHOTON_CMP_GE = 6,
}
