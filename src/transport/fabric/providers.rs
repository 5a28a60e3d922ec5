//! What must be known of each provider beyond what its `fi_info` says.

use std::ffi::{CStr, CString};
use std::net::IpAddr;

use super::abi::*;
use super::info::{Hints, ProviderInfo};
use crate::transport::adapter;

/// The providers of the fabrics that are not made for verbs.
const NATIVE: [&str; 6] = ["cxi", "efa", "gni", "opx", "psm2", "usnic"];

/// libfabric's own `OFI_MR_NOCACHE`, which no public header has. It is the same from 1.9 to 2.6,
/// and [`has_exact_keys`](super::domain::Domain::has_exact_keys) shows whether it has worked.
const UNCACHED: u64 = 1 << 60;

/// The fewest peers that any version of rxm sizes its queues for by default.
const USUAL_UNIVERSE: u32 = 256;

/// With a receive queue for each connection, rxm reposts to one that it has just closed, and
/// crashes, if a message arrives as the connection ends. Not every device has a shared queue.
pub const SHARED_RECEIVES: &CStr = c"FI_OFI_RXM_USE_SRX=1";

/// The settings for a job of `size` that libfabric takes only from the environment.
pub fn environment(size: u32) -> Vec<&'static CStr> {
    let mut defaults = vec![
        // Otherwise efa aborts at a fork, unless both the kernel and rdma-core are recent.
        c"FI_EFA_FORK_SAFE=1",
        // Otherwise cxi aborts if the processes that share an adapter use up its list entries.
        c"FI_CXI_RX_MATCH_MODE=hybrid",
        // Otherwise rxm never gives up a connection whose queue pair has failed.
        c"FI_AV_REMOVE_CLEANUP=1",
        // Otherwise the thread of sockets spins for 10 ms after each message.
        c"FI_SOCKETS_PE_WAITTIME=0",
    ];
    if !adapter::does_fork_copy_pinned_pages() {
        defaults.extend([c"RDMAV_FORK_SAFE=1", c"CXI_FORK_SAFE=1"]);
    }
    if size > USUAL_UNIVERSE {
        // Otherwise rxm's completion queue can overflow.
        let entry = CString::new(format!("FI_UNIVERSE_SIZE={size}")).expect("it has no zero");
        defaults.push(Box::leak(entry.into_boxed_c_str()));
    }
    defaults
}

impl ProviderInfo {
    /// The provider without any layer above it.
    pub fn core(&self) -> &str {
        self.provider.split(';').next().unwrap_or_default()
    }

    /// What both ends of a pair must have in common. The two fabrics of efa cannot talk to each
    /// other.
    pub fn protocol(&self) -> &str {
        if self.fabric == "efa-direct" { &self.fabric } else { &self.provider }
    }

    pub fn is_native(&self) -> bool {
        NATIVE.contains(&self.core())
    }

    /// Whether it needs a fabric's own adapter, and so does better than the `tcp` transport.
    pub fn is_hardware(&self) -> bool {
        self.is_native() || self.core() == "verbs"
    }

    /// The address at which its endpoint listens for TCP connections, if it does.
    pub fn tcp_address(&self) -> Option<IpAddr> {
        self.address.filter(|_| ["net", "sockets", "tcp"].contains(&self.core()))
    }

    /// Whether it can leave writes and reads to an adapter, which checks each packet's key. The
    /// others check with the target's processor, once for each transfer or not at all.
    fn has_rdma(&self) -> bool {
        ["cxi", "efa", "gni", "verbs;ofi_rxm"].contains(&&*self.provider)
    }

    /// Whether a wrong key, or one released during a transfer, is sure to give an error. For efa
    /// the endpoint must be asked too.
    pub fn enforces_keys(&self) -> bool {
        match self.protocol() {
            // A key of cxi's own choice is an address, and reaches all that the process has mapped.
            "cxi" => !self.needs(FI_MR_PROV_KEY),
            // Between ranks of one host, efa would hand the transfer to the shm provider.
            "efa" => self.capabilities & FI_LOCAL_COMM == 0,
            _ => self.has_rdma(),
        }
    }

    /// What to ask for in place of this offer, best first. Peers get keys only if they
    /// `are_trusted`.
    pub fn refinements(&self, are_trusted: bool) -> Vec<Hints> {
        let mut hints = Hints::ANY;
        match self.protocol() {
            "cxi" => hints.registration &= !FI_MR_PROV_KEY,
            "efa" => hints.capabilities |= FI_REMOTE_COMM,
            _ => {}
        }
        if are_trusted && self.has_rdma() {
            // Ordering slows some providers down, and only direct transfers gain by it.
            let orders = [FI_ORDER_RMA_WAW | FI_ORDER_RMA_RAW, FI_ORDER_RMA_WAW, 0];
            return orders.map(|order| Hints { order, ..hints }).into();
        }
        if !self.wants_local_regions() {
            // Only registration is done without our own lock, so the provider needs none.
            hints.threading = FI_THREAD_DOMAIN;
        }
        vec![hints]
    }

    /// Whether to register the buffers that no peer names. cxi would otherwise map each frame's
    /// buffer by itself, and overflow its cache of mappings.
    pub fn wants_local_regions(&self) -> bool {
        self.needs(FI_MR_LOCAL) || self.provider == "cxi"
    }

    /// The flags to register with. A cache would keep a region's key alive after its end.
    pub fn region_flags(&self) -> u64 {
        if self.core() == "verbs" { UNCACHED } else { 0 }
    }

    /// How much work it may be given for all peers together.
    pub fn usable_transmits(&self) -> usize {
        // sockets has 128 entries for sending and receiving, and stops reading when our sends have
        // taken them all. Two ranks that stream to each other would then wait for ever.
        if self.provider == "sockets" { 64 } else { self.transmits }
    }

    /// How many receives may be posted at a time.
    pub fn most_posted_receives(&self) -> usize {
        // Each takes one of some 16,000 list entries that all processes on an adapter share. cxi
        // keeps what arrives beyond them in buffers of its own.
        if self.provider == "cxi" { self.receives.min(64) } else { self.receives }
    }

    /// The entries that its completion queue needs, with so many `receives` posted.
    pub fn completion_entries(&self, receives: usize) -> usize {
        // cxi needs several for each unexpected message.
        if self.provider == "cxi" { 1 << 17 } else { self.transmits + receives }
    }
}
