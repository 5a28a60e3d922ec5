//! Request ids, and what is reported about a request.

use std::ffi::{c_int, c_ulong};

/// Names a request. Never 0.
pub type photon_rid = u64;

/// An address as a rank.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct photon_addr_global_t {
    /// The network.
    pub prefix: u64,
    /// The rank.
    pub proc_id: u64,
}

/// An address as four words.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct photon_addr_blocks_t {
    /// Bytes 0 to 3.
    pub blk0: u32,
    /// Bytes 4 to 7.
    pub blk1: u32,
    /// Bytes 8 to 11.
    pub blk2: u32,
    /// Bytes 12 to 15.
    pub blk3: u32,
}

/// The address of a rank or of a device.
#[repr(C)]
#[derive(Clone, Copy)]
pub union photon_addr_t {
    /// As bytes.
    pub raw: [u8; 16],
    /// As an IPv4 address.
    pub s_addr: c_ulong,
    /// As a rank.
    pub global: photon_addr_global_t,
    /// As four words.
    pub blkaddr: photon_addr_blocks_t,
}

/// An address.
pub type photon_addr = photon_addr_t;

/// A pointer to an address.
pub type photonAddr = *mut photon_addr_t;

/// Describes a finished request, or an offer that a peer has posted.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct photon_status_t {
    /// The peer, in `global.proc_id`.
    pub src_addr: photon_addr_t,
    /// The peer's id for its offer. Only probes write it.
    pub request: photon_rid,
    /// The length of the offer, which may be more than was moved.
    pub size: u64,
    /// The tag.
    pub tag: c_int,
    /// 1 for a finished request.
    pub count: c_int,
    /// 0 for a finished request.
    pub error: c_int,
}

/// A pointer to a status.
pub type photonStatus = *mut photon_status_t;
