//! How things stand with one peer, for the log.

use std::ffi::CStr;
use std::fmt::{self, Display};

use super::flow::Shortage;
use super::{Connection, Job};
use crate::error::Fault;
use crate::rma::{Counters, Status};
use crate::{Rank, log};

/// What has ever happened with one peer.
#[derive(Clone, Copy, Default)]
pub struct Counts {
    /// Our requests.
    pub posted: u64,
    pub failed: u64,
    /// Its ids, offers and messages that the program has taken.
    pub taken: u64,
}

/// A peer's connection and its counts.
pub struct PeerReport {
    /// The transport, once there is one.
    connection: Result<Option<&'static CStr>, Fault>,
    counts: Counts,
    live: u32,
    untaken: usize,
    /// Why some of our events are held back.
    shortage: Option<Shortage>,
}

impl PeerReport {
    fn of(connection: &Connection) -> Self {
        let session = &connection.session;
        Self {
            connection: connection.failure().map_or(Ok(connection.link.transport()), Err),
            counts: session.counts,
            live: session.live(),
            untaken: session.untaken(),
            shortage: session.sender.shortage(),
        }
    }

    /// A number that changes whenever the program posts or takes something.
    pub fn activity(&self) -> u64 {
        (2 * self.counts.posted + self.counts.taken).wrapping_sub(self.live.into())
    }
}

impl Display for PeerReport {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { connection, counts: Counts { posted, failed, taken }, live, untaken, shortage } =
            self;
        match connection {
            Ok(Some(name)) => write!(out, "over {}", name.to_str().unwrap_or_default()),
            Ok(None) => out.write_str("not connected yet"),
            Err(fault) if fault.is_final() => write!(out, "gone ({fault})"),
            Err(fault) => write!(out, "out of reach ({fault})"),
        }?;
        write!(out, "; {posted} posted, {failed} failed, {live} live; ")?;
        write!(out, "of its ids, offers and messages {taken} taken, {untaken} waiting")?;
        out.write_str(match shortage {
            Some(Shortage::Credit) => "; our ids wait until it probes (cap.max_rd)",
            Some(Shortage::Room) => {
                "; our messages, ids or offers wait until its program takes some: it holds as many \
                 bytes as PHOTON_MAX_UNRECEIVED allows, or is short of memory"
            }
            None => "",
        })
    }
}

impl Job {
    /// How things stand with `peer`, if it has been used.
    pub(super) fn report_on(&self, peer: Rank) -> Option<PeerReport> {
        self.worker.known_peer(peer).map(|peer| PeerReport::of(&self.worker.lock_peer(peer)))
    }

    /// The counters of `peer`. They are all 0 if it has not been used.
    pub fn counters(&self, peer: Rank) -> Counters {
        let known = self.worker.known_peer(peer);
        known.map(|peer| self.worker.lock_peer(peer).counters()).unwrap_or_default()
    }

    /// Warns once of each peer whose operations have stopped moving, and says whether any has
    /// operations at all.
    pub(super) fn review_operations(&self) -> bool {
        let review = |peer| {
            let connection = &mut *self.worker.lock(peer);
            // A peer that was short of memory does not notice by itself when that ends.
            if connection.session.sender.shortage().is_some() && !connection.link.has_backlog() {
                connection.session.sender.forget_requests();
                connection.send_due();
            }
            if connection.has_just_stalled(self.timeout()) && !self.is_leaving() {
                let (seconds, report) = (self.timeout().as_secs_f64(), PeerReport::of(connection));
                let cause = match report.shortage {
                    Some(_) => "",
                    None => {
                        "; its process may be stopped or in a debugger, or the network may be dropping packets"
                    }
                };
                log!(
                    Warn,
                    "an operation has not moved for {seconds} s (PHOTON_TIMEOUT), and goes on \
                     waiting for rank {peer}, which is {report}{cause}"
                );
            }
        };
        self.worker.peers_with(Status::UNFINISHED).map(review).count() > 0
    }
}
