//! Learning that earlier operations have landed.
//!
//! The link does the flushing. What is added here is a flush of several peers, and the report of
//! earlier failures that the program has yet to hear of.

use smallvec::SmallVec;

use super::requests::{Class, Request, RequestId};
use super::session::{Continuation, Session};
use super::{Connection, Job};
use crate::Rank;
use crate::error::{Error, Fault};
use crate::rma::{Access, Status};

/// Who waits for the flush of one peer.
#[derive(Clone, Copy)]
pub enum Waiter {
    /// A [`Flush`], which watches the count of ended flushes.
    Counted,
    /// The request with this serial number.
    Request(u32),
    /// The get of an eager send, by its handle's serial number. It has its data, so it cannot fail.
    EagerGet(u32),
}

/// How the flushes of one peer have ended, and which failures the program has been told of.
#[derive(Default)]
pub struct Failures {
    /// How many counted flushes have been posted, and how many have ended.
    flushes: (u64, u64),
    /// The number of the latest counted flush that failed, and why.
    failed_flush: Option<(u64, Fault)>,
    /// How many error events have been queued, and how many of them have been probed.
    error_events: (u64, u64),
    /// The latest failure, until a flush or a probe has told the program of it.
    unreported: Option<Fault>,
    /// No error event stands for that failure, so only a flush can report it.
    has_no_event: bool,
}

impl Failures {
    /// The latest failure of which the program has not been told.
    #[inline]
    pub fn unreported(&self) -> Option<Fault> {
        self.unreported
    }

    pub fn error_event_queued(&mut self, fault: Fault) {
        self.error_events.0 += 1;
        self.unreported = Some(fault);
    }

    #[cold]
    pub fn error_event_probed(&mut self) {
        self.error_events.1 += 1;
        if self.error_events.0 == self.error_events.1 && !self.has_no_event {
            self.unreported = None;
        }
    }

    /// Something that completed here may never have arrived.
    pub fn note_loss(&mut self, fault: Fault) {
        (self.unreported, self.has_no_event) = (Some(fault), true);
    }

    fn report(&mut self) -> Result<(), Fault> {
        self.has_no_event = false;
        self.unreported.take().map_or(Ok(()), Err)
    }
}

impl Session {
    pub(super) fn end_flush(&mut self, waiter: Waiter, outcome: Result<(), Fault>) {
        let failures = &mut self.failures;
        match waiter {
            Waiter::Counted => {
                failures.flushes.1 += 1;
                if let Err(fault) = outcome {
                    failures.failed_flush = Some((failures.flushes.1, fault));
                }
                self.shared.stimulus.raise();
            }
            Waiter::Request(serial) => {
                let outcome = outcome.and(failures.report());
                self.requests.end_transfer(serial, outcome, &mut self.outbox);
            }
            Waiter::EagerGet(serial) => {
                self.requests.end_transfer(serial, Ok(()), &mut self.outbox);
            }
        }
    }
}

impl Connection {
    /// Has the `waiter` told once all that was posted before has reached the peer, which may be now.
    pub(super) fn post_flush(&mut self, waiter: Waiter) -> Result<(), Error> {
        self.post_access(Access::Flush, Continuation::Flush(waiter))
    }

    /// Fails if the peer has died. One that has left in an orderly way is no error until a flush
    /// finds that it left without something.
    fn check_not_dead(&self) -> Result<(), Error> {
        match self.failure() {
            Some(fault) if self.is_lost() && fault != Fault::Left => Err(self.error(fault)),
            _ => Ok(()),
        }
    }
}

/// A flush of any number of peers that is under way.
#[derive(Default)]
pub struct Flush {
    /// Each peer, with the number of its flush among those that are counted.
    pending: SmallVec<[(Rank, u64); 2]>,
    /// The first failure. It is reported once every peer's flush has ended.
    failure: Option<(Rank, Fault)>,
    /// It also fails for an earlier operation whose failure the program has not been told of.
    reports_earlier_failures: bool,
}

impl Flush {
    /// A peer that it still waits for.
    #[inline]
    pub fn awaited_peer(&self) -> Option<Rank> {
        self.pending.last().map(|&(peer, _)| peer)
    }
}

impl Job {
    /// Starts a flush of `peer`, or of every rank.
    pub fn begin_flush(&self, peer: Option<Rank>) -> Result<Flush, Error> {
        let mut flush = Flush { reports_earlier_failures: true, ..Flush::default() };
        match peer {
            Some(peer) => {
                self.worker.lock(peer).check_not_dead()?;
                self.add_to_flush(&mut flush, [peer].into_iter())?;
            }
            None => self.add_to_flush(&mut flush, self.worker.unconfirmed_peers())?,
        }
        Ok(flush)
    }

    /// Makes `flush` cover those of `peers` that have anything unconfirmed.
    #[inline]
    pub(super) fn add_to_flush(
        &self,
        flush: &mut Flush,
        peers: impl Iterator<Item = Rank>,
    ) -> Result<(), Error> {
        let wanted = Status::UNCONFIRMED | Status::UNFINISHED;
        let is_due = |&rank: &Rank| {
            self.worker.known_peer(rank).is_some_and(|peer| peer.status().intersects(wanted))
        };
        peers.filter(is_due).try_for_each(|rank| self.flush_peer(flush, rank))
    }

    #[inline(never)]
    fn flush_peer(&self, flush: &mut Flush, rank: Rank) -> Result<(), Error> {
        flush.pending.try_reserve(1).map_err(|_| Error::OutOfMemory)?;
        let connection = &mut *self.worker.lock(rank);
        connection.post_flush(Waiter::Counted)?;
        connection.session.failures.flushes.0 += 1;
        flush.pending.push((rank, connection.session.failures.flushes.0));
        Ok(())
    }

    /// Once `flush` has ended, gives how it went, with the peer that a failure concerns.
    pub(super) fn flush_outcome(&self, flush: &mut Flush) -> Option<Result<(), (Rank, Fault)>> {
        while let Some(&(rank, number)) = flush.pending.last() {
            let failures = &mut self.worker.lock(rank).session.failures;
            if failures.flushes.1 < number {
                return None;
            }
            let own = failures.failed_flush.filter(|&(failed, _)| number <= failed);
            // This rank's own queue also has the error events of its collectives.
            let is_of_access =
                rank != self.rank || matches!(failures.unreported, Some(Fault::Refused(_)));
            let reports = flush.reports_earlier_failures && is_of_access;
            let earlier = if reports { failures.report().err() } else { None };
            let fault = own.map(|(_, fault)| fault).or(earlier);
            flush.failure = flush.failure.or(fault.map(|fault| (rank, fault)));
            flush.pending.pop();
        }
        Some(flush.failure.take().map_or(Ok(()), Err))
    }

    /// Whether `flush` has ended, or else why it failed.
    pub fn has_flush_ended(&self, flush: &mut Flush) -> Result<bool, Error> {
        let outcome = self.flush_outcome(flush).transpose();
        outcome.map(|ended| ended.is_some()).map_err(|(peer, fault)| Error::Peer { peer, fault })
    }

    /// Starts a flush of `peer`, or of every rank, that a request stands for.
    pub fn post_flush(&self, peer: Option<Rank>) -> Result<RequestId, Error> {
        let Some(peer) = peer.filter(|&peer| peer != self.rank) else {
            return self.post_background_flush(peer);
        };
        let connection = &mut *self.worker.lock(peer);
        connection.check_not_dead()?;
        connection.issue(Request::awaiting(Class::Transfer, 0, 0), |connection, serial| {
            connection.post_flush(Waiter::Request(serial))
        })
    }
}
