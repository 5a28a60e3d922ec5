//! What `photon_peer_counters` and `photon_endpoint_counters` report.

use std::ffi::c_char;

use crate::rma::{ByteCounts, Counters};

/// Bytes in one direction, by their route.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct photon_byte_counts_t {
    /// The sum of the other three.
    pub total: u64,
    /// In frames, which both processes handle and count.
    pub framed: u64,
    /// By RDMA or by the kernel's copy between processes. Only the process that posts counts them.
    pub direct: u64,
    /// Through a mapping of the peer's pool. Only the process that posts counts them.
    pub mapped: u64,
}

/// What has passed between this process and one peer so far, and what is waiting now.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct photon_counters_t {
    /// "self", "shm", "verbs", "fabric" or "tcp", or "" while there is no connection. It is never freed.
    pub transport: *const c_char,
    /// The operations that the program has posted.
    pub posted: u64,
    /// How many of those have failed.
    pub failed: u64,
    /// How many it has yet to be told the end of.
    pub live: u64,
    /// The operations that wait here to be sent, the library's own included.
    pub queued: u64,
    /// Those that have been sent, and wait for the peer's answer or for the adapter.
    pub in_flight: u64,
    /// The peer's ids, offers and messages that the program has taken.
    pub taken: u64,
    /// Those that have arrived, and wait for the program.
    pub untaken: u64,
    /// The frames that have been sent, acknowledgements included.
    pub frames_sent: u64,
    /// The peer's that have been received.
    pub frames_received: u64,
    /// The bytes that have gone to the peer.
    pub sent: photon_byte_counts_t,
    /// The bytes that have come from it.
    pub received: photon_byte_counts_t,
}

impl From<ByteCounts> for photon_byte_counts_t {
    fn from(bytes @ ByteCounts { framed, direct, mapped }: ByteCounts) -> Self {
        Self { total: bytes.total(), framed, direct, mapped }
    }
}

impl From<Counters> for photon_counters_t {
    fn from(counters: Counters) -> Self {
        Self {
            transport: counters.transport.unwrap_or_default().as_ptr(),
            posted: counters.posted,
            failed: counters.failed,
            live: counters.live,
            queued: counters.queued,
            in_flight: counters.in_flight,
            taken: counters.taken,
            untaken: counters.untaken,
            frames_sent: counters.frames_sent,
            frames_received: counters.frames_received,
            sent: counters.sent.into(),
            received: counters.received.into(),
        }
    }
}
