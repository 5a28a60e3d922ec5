//! Completion ids.

/// Names an operation in its completion event.
///
/// cbindgen cannot express an anonymous union, so the template of `photon.h` declares this type.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct photon_cid {
    /// C's union of `u64` and `data`: the id itself if `size` is 0, else the address of its bytes.
    pub value: u64,
    /// How many bytes `value` points to.
    pub size: u32,
}
