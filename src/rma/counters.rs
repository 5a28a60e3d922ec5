//! What has passed between this process and one peer.

use std::ffi::CStr;

use super::{Connection, Session};

/// What has passed between this process and one peer so far, and what is waiting now.
///
/// `docs/counters.md` says exactly what each number counts.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Counters {
    pub(crate) transport: Option<&'static CStr>,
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
    pub sent: ByteCounts,
    /// The bytes that have come from it.
    pub received: ByteCounts,
}

/// Bytes in one direction, by their route.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct ByteCounts {
    /// In frames, which both processes handle and count.
    pub framed: u64,
    /// By RDMA or by the kernel's copy between processes. Only the process that posts counts them.
    pub direct: u64,
    /// Through a mapping of the peer's pool. Only the process that posts counts them.
    pub mapped: u64,
}

impl ByteCounts {
    /// By all routes.
    pub fn total(&self) -> u64 {
        self.framed.wrapping_add(self.direct + self.mapped)
    }
}

impl Counters {
    /// `self`, `shm`, `verbs`, `fabric` or `tcp`, while there is a connection.
    pub fn transport(&self) -> Option<&'static str> {
        self.transport.and_then(|name| name.to_str().ok())
    }

    /// Each number, with the name that `photon-info --pid --json` gives it.
    pub fn by_name(&self) -> impl Iterator<Item = (&'static str, u64)> + use<> {
        let Self { sent, received, .. } = self;
        [
            ("posted", self.posted),
            ("failed", self.failed),
            ("live", self.live),
            ("queued", self.queued),
            ("in_flight", self.in_flight),
            ("taken", self.taken),
            ("untaken", self.untaken),
            ("frames_sent", self.frames_sent),
            ("frames_received", self.frames_received),
            ("sent", sent.total()),
            ("sent_framed", sent.framed),
            ("sent_direct", sent.direct),
            ("sent_mapped", sent.mapped),
            ("received", received.total()),
            ("received_framed", received.framed),
            ("received_direct", received.direct),
            ("received_mapped", received.mapped),
        ]
        .into_iter()
    }
}

impl<S: Session> Connection<S> {
    /// Its counters. That takes the same time however much is waiting.
    pub fn counters(&self) -> Counters {
        self.session.complete_counters(self.link.counters())
    }
}
