//! Leaving the job, by `photon_finalize` or as the process exits.

use std::fmt::{self, Display};
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::Runtime;
use super::awaited::Awaited;
use super::stalls::Stalls;
use crate::error::Fault;
use crate::log::{Level, Stuck};
use crate::protocol::Leftover;
use crate::sys::lock::wait_until;
use crate::{Rank, log};

/// How often a rank that waits to leave checks whether that is still of any use.
const CHECK_PERIOD: Duration = Duration::from_millis(20);

/// How long it waits for what is not worth a whole time-out.
const SHORT_WAIT: Duration = Duration::from_secs(1);

/// One thing that a rank could not finish before it left.
enum Unfinished {
    /// The peer took nothing for the time-out.
    Stalled(Rank, Leftover),
    /// The connection failed, though the peer is not known to have ended.
    Disconnected(Rank, Fault, Leftover),
    /// A collective still needed this member.
    Collective(Rank),
    /// A peer was still copying to or from this rank's memory.
    Copy,
}

/// Why leaving was not clean.
pub struct LeavingError {
    timeout: Duration,
    unfinished: Vec<Unfinished>,
}

impl LeavingError {
    /// A sentence for each thing that was not finished. There is at least one.
    pub fn causes(&self) -> impl Iterator<Item = impl Display> {
        self.unfinished.iter().map(|what| Cause(what, self.timeout.as_secs_f64()))
    }
}

impl Display for LeavingError {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let separators = std::iter::once("").chain(std::iter::repeat("; also, "));
        separators.zip(self.causes()).try_for_each(|(before, cause)| write!(out, "{before}{cause}"))
    }
}

struct Cause<'a>(&'a Unfinished, f64);

impl Display for Cause<'_> {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let timeout = format!("{} s (PHOTON_TIMEOUT)", self.1);
        match self.0 {
            Unfinished::Stalled(peer, left) => {
                write!(out, "rank {peer} has taken nothing for {timeout}: {left}")
            }
            Unfinished::Disconnected(peer, fault, left) => {
                write!(out, "rank {peer} is out of reach: {left}; {fault}")
            }
            Unfinished::Collective(peer) => write!(
                out,
                "a collective that this rank has joined still needs rank {peer} after {timeout}, \
                 and will fail on the other members"
            ),
            Unfinished::Copy => write!(
                out,
                "a stopped peer has been in the middle of a copy to or from our memory for \
                 {timeout}, and will finish it if it continues"
            ),
        }
    }
}

impl Runtime {
    /// Leaves the job as the process exits. Other threads may still be in calls.
    pub fn exit(&self) -> Result<(), LeavingError> {
        let unfinished = self.take_leave();
        self.engine.host().transports.iter().for_each(|transport| transport.halt());
        self.outcome(unfinished)
    }

    /// Leaves the job, even if it gives an error. No other call may be under way.
    pub fn finalize(self: Arc<Self>) -> Result<(), LeavingError> {
        let mut unfinished = self.take_leave();
        self.apply_arrivals();
        let patience = if unfinished.is_empty() { self.timeout } else { SHORT_WAIT };
        // The progress thread is still needed here, to notice a peer that dies in our memory.
        if !self.registry.clear(Some(Instant::now() + patience.min(self.timeout))) {
            unfinished.push(Unfinished::Copy);
        }
        self.stop_driver();
        self.outcome(unfinished)
    }

    fn outcome(&self, unfinished: Vec<Unfinished>) -> Result<(), LeavingError> {
        if unfinished.is_empty() {
            return Ok(());
        }
        Err(LeavingError { timeout: self.timeout, unfinished })
    }

    /// Sends what was accepted, for as long as the peers keep taking it, and says goodbye.
    fn take_leave(&self) -> Vec<Unfinished> {
        let engine = &self.engine;
        self.log_counts();
        engine.host().begin_leaving();
        engine.begin_leaving();
        let mut stalled = self.finish_operations();
        let mut unfinished =
            Vec::from_iter(engine.any_awaited_member().map(Unfinished::Collective));

        let mut moving = engine.connected_peers();
        moving.retain(|peer| !stalled.contains(peer));
        stalled.extend(self.drain_links(moving, self.timeout));
        stalled.sort_unstable();
        unfinished.extend(stalled.iter().map(|&it| Unfinished::Stalled(it, engine.leftover(it))));
        let losses = engine.unreported_losses();
        unfinished
            .extend(losses.map(|(it, fault, left)| Unfinished::Disconnected(it, fault, left)));

        let mut connected = engine.connected_peers();
        engine.say_farewell(&connected);
        connected.retain(|peer| stalled.binary_search(peer).is_err());
        self.drain_links(connected, SHORT_WAIT.min(self.timeout));
        unfinished
    }

    /// Waits for the accepted operations and the joined collectives to end. Gives the peers that
    /// have taken nothing for the time-out.
    fn finish_operations(&self) -> Vec<Rank> {
        let (engine, started) = (&self.engine, Instant::now());
        let (mut stalls, mut stuck) = (Stalls::default(), Stuck::default());
        let awaited = || match engine.unsent() {
            None => Awaited::Collective(engine.any_awaited_member()),
            peer => Awaited::Departure(peer),
        };
        // The collectives are asked first, because their last step may queue an operation.
        let is_done = || engine.any_awaited_member().is_none() && engine.unsent().is_none();
        while self.poll_until(Some(CHECK_PERIOD), &awaited, |_| is_done().then_some(())).is_none() {
            engine.discard_messages();
            engine.fail_deserted_collectives();
            let is_collecting =
                engine.any_awaited_member().is_some() && started.elapsed() < self.timeout;
            stalls.update(engine);
            if !is_collecting && !stalls.is_any_moving(self.timeout) {
                return stalls.peers().collect();
            }
            if stuck.is_due() {
                self.explain(awaited());
            }
        }
        Vec::new()
    }

    /// Waits until all that has finished towards these `peers` would arrive if this process ended.
    /// Gives those of which that is not so after `patience`. Not every link can say when, so this
    /// polls.
    fn drain_links(&self, mut peers: Vec<Rank>, patience: Duration) -> Vec<Rank> {
        let (mut stuck, deadline) = (Stuck::default(), Instant::now() + patience);
        wait_until(|| {
            self.engine.progress();
            if stuck.is_due() {
                self.explain(Awaited::Departure(peers.first().copied()));
            }
            peers.retain(|&peer| !self.engine.drain_link(peer));
            peers.is_empty() || Instant::now() > deadline
        });
        peers
    }

    fn log_counts(&self) {
        for peer in (0..self.engine.size() as Rank).filter(|_| log::enabled(Level::Info)) {
            if let Some(standing) = self.engine.standing(peer) {
                log!(Info, "rank {peer}: {standing}");
            }
        }
    }
}
