//! Leaving the job, by `photon_finalize` or as the process exits.

use std::fmt::{self, Display};
use std::sync::atomic::Ordering::SeqCst;
use std::time::{Duration, Instant};

use super::flow::Charge;
use super::session::{Continuation, Session};
use super::{Awaited, Job};
use crate::error::Fault;
use crate::log::{Level, Stuck};
use crate::rma::{Access, Client, Link, Status};
use crate::sys::lock::wait_until;
use crate::{Rank, log};

/// How often a rank that waits to leave checks whether that is still of any use.
const CHECK_PERIOD: Duration = Duration::from_millis(20);

/// How long it waits for what is not worth a whole time-out.
const SHORT_WAIT: Duration = Duration::from_secs(1);

/// What was accepted for one peer and has not reached it.
#[derive(Clone, Copy, Debug)]
pub struct Leftover {
    /// The operations that have not completed, and the bytes of theirs that have not been sent.
    operations: usize,
    bytes: usize,
    /// At most so many puts, ids and messages have completed here without arriving.
    unconfirmed: u64,
}

impl Leftover {
    pub(super) fn of(link: &Link<Continuation>, session: &Session) -> Self {
        // A put whose id is held back is counted by that id.
        let in_link = link.tokens().filter(|then| !matches!(then, Continuation::Unblock(_)));
        Self {
            operations: session.sender.held_count() + in_link.count(),
            bytes: session.sender.held_bytes() + link.unsent_bytes(),
            unconfirmed: link.unconfirmed(),
        }
    }

    pub(super) fn is_anything(&self) -> bool {
        self.operations > 0 || self.unconfirmed > 0
    }
}

impl Display for Leftover {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { operations, bytes, unconfirmed } = self;
        write!(out, "{operations} operations are left for it, with {bytes} bytes not sent yet")?;
        if *unconfirmed > 0 {
            write!(out, ", and up to {unconfirmed} that had completed here may not have arrived")?;
        }
        Ok(())
    }
}

/// One thing that a rank could not finish before it left. Times are in seconds.
#[derive(Debug, thiserror::Error)]
enum Unfinished {
    #[error("rank {0} has taken nothing for {1} s (PHOTON_TIMEOUT): {2}")]
    Stalled(Rank, f64, Leftover),
    #[error("rank {0} is out of reach: {2}; {1}")]
    Disconnected(Rank, Fault, Leftover),
    #[error(
        "a collective that this rank has joined still needs rank {0} after {1} s (PHOTON_TIMEOUT), \
         and will fail on the other members"
    )]
    Collective(Rank, f64),
    #[error(
        "a stopped peer has been in the middle of a copy to or from our memory for {0} s \
         (PHOTON_TIMEOUT), and will finish it if it continues"
    )]
    Copy(f64),
}

/// Why leaving was not clean.
#[derive(Debug)]
pub struct LeavingError(Vec<Unfinished>);

impl LeavingError {
    /// A sentence for each thing that was not finished. There is at least one.
    pub fn causes(&self) -> impl Iterator<Item = impl Display> {
        self.0.iter()
    }

    /// Whether a peer may yet read or write memory that was registered.
    pub fn is_memory_in_use(&self) -> bool {
        self.0.iter().any(|cause| matches!(cause, Unfinished::Copy(_)))
    }

    fn unless_empty(unfinished: Vec<Unfinished>) -> Result<(), Self> {
        if unfinished.is_empty() { Ok(()) } else { Err(Self(unfinished)) }
    }
}

impl Display for LeavingError {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let separators = std::iter::once("").chain(std::iter::repeat("; also, "));
        separators.zip(self.causes()).try_for_each(|(before, cause)| write!(out, "{before}{cause}"))
    }
}

impl Job {
    /// Leaves the job as the process exits. Other threads may still be in calls.
    pub fn exit(&self) -> Result<(), LeavingError> {
        let unfinished = self.take_leave();
        self.worker.halt_transports();
        LeavingError::unless_empty(unfinished)
    }

    /// See [`Worker::settle`](crate::rma::Worker::settle).
    pub fn settle(&self) -> bool {
        self.worker.settle()
    }

    /// Leaves the job, even if it gives an error. No other call may be under way, or follow.
    pub fn finalize(&self) -> Result<(), LeavingError> {
        self.worker.end_status_fd();
        let mut unfinished = self.take_leave();
        self.apply_arrivals();
        let patience = if unfinished.is_empty() { self.timeout() } else { SHORT_WAIT };
        // The progress thread is still needed here, to notice a peer that dies in our memory.
        if !self.registry.clear(Some(Instant::now() + patience.min(self.timeout()))) {
            unfinished.push(Unfinished::Copy(self.timeout().as_secs_f64()));
        }
        self.worker.stop();
        LeavingError::unless_empty(unfinished)
    }

    /// Whether it has begun to leave.
    #[inline]
    pub(super) fn is_leaving(&self) -> bool {
        self.shared.is_leaving.load(SeqCst)
    }

    /// Sends what was accepted, for as long as the peers keep taking it, and says goodbye.
    fn take_leave(&self) -> Vec<Unfinished> {
        let seconds = self.timeout().as_secs_f64();
        self.begin_leaving();
        let mut stalled = self.finish_operations();
        let member = self.any_awaited_member();
        let mut unfinished = Vec::from_iter(member.map(|it| Unfinished::Collective(it, seconds)));

        let mut moving = self.connected_peers();
        moving.retain(|peer| !stalled.contains(peer));
        stalled.extend(self.drain(moving, self.timeout()));
        stalled.sort_unstable();
        stalled.dedup();
        for &peer in &stalled {
            let connection = self.worker.lock(peer);
            let leftover = Leftover::of(&connection.link, &connection.session);
            unfinished.push(Unfinished::Stalled(peer, seconds, leftover));
        }
        // These peers are alive, and the program has not been told that it lost their connections.
        unfinished.extend(self.worker.unconfirmed_peers().filter_map(|peer| {
            let session = &self.worker.lock(peer).session;
            let (fault, leftover) = session.failures.unreported().and(session.abandoned)?;
            Some(Unfinished::Disconnected(peer, fault, leftover))
        }));

        let mut connected = self.connected_peers();
        self.report_joined(&connected);
        for &peer in &connected {
            // A peer that has just gone needs no goodbye.
            let _ = self.worker.lock(peer).post(Access::Goodbye.into(), Continuation::Nothing);
        }
        connected.retain(|peer| stalled.binary_search(peer).is_err());
        self.drain(connected, SHORT_WAIT.min(self.timeout()));
        unfinished
    }

    /// Stops writing results, since the program may have freed their buffers.
    fn begin_leaving(&self) {
        for peer in self.known_ranks().filter(|_| log::enabled(Level::Info)) {
            self.report_on(peer).into_iter().for_each(|report| log!(Info, "rank {peer}: {report}"));
        }
        self.shared.is_leaving.store(true, SeqCst);
        self.forget_collective_outputs();
        for peer in self.known_ranks() {
            let connection = &mut *self.worker.lock(peer);
            connection.link.discard_outputs();
            connection.restart_stall_clock();
            connection.send_due();
        }
    }

    /// Waits for the accepted operations and the joined collectives to end. Gives the peers that
    /// have taken nothing for the time-out.
    fn finish_operations(&self) -> Vec<Rank> {
        let (started, mut stuck) = (Instant::now(), Stuck::default());
        let unfinished = || self.worker.peers_with(Status::UNFINISHED);
        let awaited = || match unfinished().next() {
            None => Awaited::Collective(self.any_awaited_member()),
            peer => Awaited::Departure(peer),
        };
        // The collectives are asked first, because their last step may queue an operation.
        let is_done = || self.any_awaited_member().is_none() && unfinished().next().is_none();
        while self.poll_until(Some(CHECK_PERIOD), &awaited, |_| is_done().then_some(())).is_none() {
            self.discard_messages();
            self.fail_deserted_collectives();
            let is_collecting =
                self.any_awaited_member().is_some() && started.elapsed() < self.timeout();
            let stalls =
                unfinished().filter_map(|it| Some((it, self.worker.lock(it).stalled_for()?)));
            let stalls = Vec::from_iter(stalls);
            if !is_collecting && stalls.iter().all(|&(_, time)| time >= self.timeout()) {
                return stalls.into_iter().map(|(peer, _)| peer).collect();
            }
            if stuck.is_due() {
                self.explain(awaited());
            }
        }
        Vec::new()
    }

    /// Drops the messages that the program will never receive. Their senders may be leaving too,
    /// and waiting for the room.
    fn discard_messages(&self) {
        for peer in self.worker.active().iter() {
            let connection = &mut *self.worker.lock(peer);
            while let Some(len) = connection.session.messages.pop_front().map(|it| it.len()) {
                connection.note_taken(Charge::message(len));
            }
        }
    }

    /// The other ranks that have a channel, in order.
    fn connected_peers(&self) -> Vec<Rank> {
        let is_connected =
            |&peer: &Rank| peer != self.rank && self.worker.lock(peer).link.is_connected();
        self.known_ranks().filter(is_connected).collect()
    }

    /// Waits until all that has been sent to these `peers` would arrive if this process ended. Gives
    /// those of which that is not so after `patience`. Not every channel can say when, so this polls.
    fn drain(&self, mut peers: Vec<Rank>, patience: Duration) -> Vec<Rank> {
        let (mut stuck, deadline) = (Stuck::default(), Instant::now() + patience);
        wait_until(|| {
            self.progress();
            if stuck.is_due() {
                self.explain(Awaited::Departure(peers.first().copied()));
            }
            peers.retain(|&peer| !self.worker.lock(peer).drain());
            peers.is_empty() || Instant::now() > deadline
        });
        peers
    }
}
