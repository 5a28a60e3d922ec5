//! What `photon_pool_stats` reports.

/// The pool's counts. Each array has one entry for each class of chunks, smallest first.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct photon_pool_stats_t {
    /// The bytes in each chunk.
    pub chunk_size: [u64; 4],
    /// The most chunks that the class may have.
    pub capacity: [u64; 4],
    /// The chunks that it has registered so far.
    pub registered: [u64; 4],
    /// Those that are handed out now.
    pub in_use: [u64; 4],
    /// How often one has been handed out.
    pub allocations: [u64; 4],
    /// The allocations that have a registration of their own.
    pub separate_in_use: u64,
    /// Their total size.
    pub separate_bytes: u64,
    /// How many there have ever been.
    pub separate_allocations: u64,
}
