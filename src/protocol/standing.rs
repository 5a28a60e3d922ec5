//! How things stand with one peer, for the log.

use std::ffi::CStr;
use std::fmt::{self, Display};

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
    /// Some of ours wait until it has probed.
    pub(super) is_held_back: bool,
}

impl Display for Standing {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { connection, posted, failed, live, taken, untaken, is_held_back } = self;
        match connection {
            Ok(Some(name)) => write!(out, "over {}", name.to_str().unwrap_or_default()),
            Ok(None) => out.write_str("not connected yet"),
            Err(fault) => write!(out, "gone ({fault})"),
        }?;
        write!(out, "; {posted} posted, {failed} failed, {live} live; ")?;
        write!(out, "of its ids, offers and messages {taken} taken, {untaken} waiting")?;
        if *is_held_back {
            out.write_str("; our ids wait until it probes (cap.max_rd)")?;
        }
        Ok(())
    }
}

impl<H: Host> Engine<H> {
    /// How things stand with `peer`, if it has been used.
    pub fn standing(&self, peer: Rank) -> Option<Standing> {
        self.known_peer(peer).map(|peer| peer.lock().standing())
    }
}
