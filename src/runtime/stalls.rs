//! Noticing that operations have stopped moving.

use std::time::{Duration, Instant};

use rustc_hash::FxHashMap;

use super::Station;
use crate::protocol::Engine;
use crate::{Rank, log};

/// How long the operations to one peer have stood still.
struct Stall {
    /// What [`Engine::outstanding`] last gave.
    advances: u64,
    since: Instant,
    is_reported: bool,
}

/// The peers towards which something is outstanding.
#[derive(Default)]
pub struct Stalls(FxHashMap<Rank, Stall>);

impl Stalls {
    /// Looks at the engine afresh.
    pub fn update(&mut self, engine: &Engine<Station>) {
        let (mut earlier, since) = (std::mem::take(&mut self.0), Instant::now());
        for (peer, advances) in engine.outstanding() {
            let same = earlier.remove(&peer).filter(|stall| stall.advances == advances);
            // The engine may name a peer twice.
            self.0.entry(peer).or_insert(same.unwrap_or(Stall {
                advances,
                since,
                is_reported: false,
            }));
        }
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn peers(&self) -> impl Iterator<Item = Rank> {
        self.0.keys().copied()
    }

    /// Whether any peer has taken something within the last `timeout`.
    pub fn is_any_moving(&self, timeout: Duration) -> bool {
        self.0.values().any(|stall| stall.since.elapsed() < timeout)
    }

    /// Warns once of each peer that has taken nothing for `timeout`.
    pub fn report(&mut self, engine: &Engine<Station>, timeout: Duration) {
        for (&peer, stall) in &mut self.0 {
            if stall.since.elapsed() >= timeout
                && !std::mem::replace(&mut stall.is_reported, true)
                && let Some(standing) = engine.standing(peer)
            {
                let (seconds, cause) = (timeout.as_secs_f64(), standing.likely_cause());
                log!(
                    Warn,
                    "an operation has not moved for {seconds} s (PHOTON_TIMEOUT), and goes on \
                     waiting for rank {peer}, which is {standing}{cause}"
                );
            }
        }
    }
}
