//! Descriptors of registered memory.

/// The key of a registration: opaque bytes that may be copied to any rank.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct photon_buffer_priv_t {
    /// The first half.
    pub key0: u64,
    /// The second half.
    pub key1: u64,
}

/// A range of registered memory, on this rank or on a peer.
/// cbindgen:field-names=[addr, size, priv]
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct photon_buffer_t {
    /// Where the range starts, in its owner's address space.
    pub addr: usize,
    /// Its length in bytes.
    pub size: u64,
    /// The key of a registration that contains it. In a local buffer, all zeros means "look it up".
    pub priv_: photon_buffer_priv_t,
}

/// A pointer to a buffer descriptor.
pub type photonBuffer = *mut photon_buffer_t;

/// A pointer to a key.
pub type photonBufferPriv = *mut photon_buffer_priv_t;
