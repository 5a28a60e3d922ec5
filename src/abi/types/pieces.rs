//! How a scattered or a strided transfer is described.

/// One piece of a scattered transfer.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct photon_piece_t {
    /// Its offset from the address of the local buffer.
    pub local: u64,
    /// Its offset from the address of the remote one.
    pub remote: u64,
    /// How many bytes it has.
    pub size: u64,
}

/// One dimension of a strided transfer.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct photon_stride_t {
    /// How often the dimensions within it are repeated.
    pub count: u64,
    /// The bytes from the start of one repetition to that of the next, in the local buffer.
    pub local: i64,
    /// The same in the remote one.
    pub remote: i64,
}
