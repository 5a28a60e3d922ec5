//! How things stand with one peer, for the log.

use std::ffi::CStr;
use std::fmt::{self, Display};

use super::credits::Shortage;
use super::{Engine, Host};
use crate::Rank;
use crate::error::Fault;

/// A peer's connection and its counts.
pub struct Standing {
    /// The transport, once there is one.
    pub(super) connection: Result<Option<&'static CStr>, Fault>,
    pub(super) posted: u64,
    pub(super) failed: u64,
    pub(super) live: u32,
    /// Its ids, send requests and messages.
    pub(super) taken: u64,
    pub(super) untaken: usize,
    /// Why some of ours are held back.
    pub(super) shortage: Option<Shortage>,
}

impl Standing {
    /// What may keep operations from moving, as a clause to follow it, unless it says so itself.
    pub fn likely_cause(&self) -> &'static str {
        match self.shortage {
            Some(_) => "",
            None => {
                "; its process may be stopped or in a debugger, or the network may be dropping packets"
            }
        }
    }

    /// A number that changes whenever the program posts or takes something.
    pub fn activity(&self) -> u64 {
        (2 * self.posted + self.taken).wrapping_sub(self.live.into())
    }
}

impl Display for Standing {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { connection, posted, failed, live, taken, untaken, shortage } = self;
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

impl<H: Host> Engine<H> {
    /// How things stand with `peer`, if it has been used.
    pub fn standing(&self, peer: Rank) -> Option<Standing> {
        self.known_peer(peer).map(|peer| peer.lock().standing())
    }
}
