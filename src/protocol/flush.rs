//! Learning that earlier operations have landed.
//!
//! A packed put, an id or a message completes here before the peer has it. Each of those spends a
//! credit, so the count of spent credits says whether anything is unconfirmed. A flush is an empty
//! put that follows them through the link, and that ends once it has reached the peer.

use smallvec::SmallVec;

use super::books::Books;
use super::peer::{PeerState, Summary};
use super::queue::Then;
use super::requests::{Class, Request, RequestId};
use super::{Engine, Host};
use crate::Rank;
use crate::error::{Error, Fault};
use crate::transport::Operation;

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

/// What is known about the arrival of our operations at one peer.
#[derive(Default)]
pub struct Delivery {
    /// The events that spent the first so many credits have arrived, or were reported as lost.
    pub confirmed: u64,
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

impl Delivery {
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

impl Books {
    /// How many events have completed here, or soon will, and are not known to have arrived.
    #[inline]
    pub fn unconfirmed(&self) -> u64 {
        self.allowance.spent() - self.delivery.confirmed
    }

    /// Whether anything that was posted may not have reached the peer yet.
    pub fn needs_flush(&self) -> bool {
        self.unconfirmed() > 0 || !self.pipeline.is_empty()
    }

    /// Ends a flush that was posted when so many credits had been `spent`.
    pub fn end_flush(&mut self, spent: u64, waiter: Waiter, outcome: Result<(), Fault>) {
        let delivery = &mut self.delivery;
        if outcome.is_ok() {
            delivery.confirmed = delivery.confirmed.max(spent);
        }
        match waiter {
            Waiter::Counted => {
                delivery.flushes.1 += 1;
                if let Err(fault) = outcome {
                    delivery.failed_flush = Some((delivery.flushes.1, fault));
                }
                self.inbox.stirred = true;
            }
            Waiter::Request(serial) => {
                let outcome = outcome.and(delivery.report());
                self.requests.end_transfer(serial, outcome, &mut self.pipeline);
            }
            Waiter::EagerGet(serial) => {
                self.requests.end_transfer(serial, Ok(()), &mut self.pipeline);
            }
        }
    }
}

impl PeerState {
    /// Posts a flush, which ends at once if there is nothing to wait for.
    pub(super) fn post_flush(&mut self, waiter: Waiter, host: &impl Host) -> Result<(), Error> {
        self.confirm(Then::Flush { spent: self.books.allowance.spent(), waiter }, host)
    }

    /// Has `then` happen once all that was posted before has reached the peer.
    pub(super) fn confirm(&mut self, then: Then, host: &impl Host) -> Result<(), Error> {
        if self.books.needs_flush() {
            return self.post(&Operation::FLUSH, then, host);
        }
        self.books.succeed(then);
        self.follow_up();
        Ok(())
    }

    /// Fails if the peer has died. One that has left in an orderly way is no error until a flush
    /// finds that it left without something.
    fn check_not_dead(&self) -> Result<(), Error> {
        match self.failure() {
            Some(fault) if self.is_lost && fault != Fault::Left => Err(self.error(fault)),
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

impl<H: Host> Engine<H> {
    /// Starts a flush of `peer`, or of every rank.
    pub fn begin_flush(&self, peer: Option<Rank>) -> Result<Flush, Error> {
        let mut flush = Flush { reports_earlier_failures: true, ..Flush::default() };
        match peer {
            Some(peer) => {
                self.lock(peer).check_not_dead()?;
                self.add_to_flush(&mut flush, [peer].into_iter())?;
            }
            None => self.add_to_flush(&mut flush, self.unconfirmed.iter())?,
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
        let wanted = Summary::UNCONFIRMED | Summary::UNSENT;
        let is_due = |&rank: &Rank| {
            self.known_peer(rank).is_some_and(|peer| peer.summary().intersects(wanted))
        };
        peers.filter(is_due).try_for_each(|rank| self.flush_peer(flush, rank))
    }

    #[inline(never)]
    fn flush_peer(&self, flush: &mut Flush, rank: Rank) -> Result<(), Error> {
        flush.pending.try_reserve(1).map_err(|_| Error::OutOfMemory)?;
        let state = &mut *self.lock(rank);
        state.post_flush(Waiter::Counted, &self.host)?;
        state.books.delivery.flushes.0 += 1;
        flush.pending.push((rank, state.books.delivery.flushes.0));
        Ok(())
    }

    /// Once `flush` has ended, gives how it went, with the peer that a failure concerns.
    pub(super) fn flush_outcome(&self, flush: &mut Flush) -> Option<Result<(), (Rank, Fault)>> {
        while let Some(&(rank, number)) = flush.pending.last() {
            let delivery = &mut self.lock(rank).books.delivery;
            if delivery.flushes.1 < number {
                return None;
            }
            let own = delivery.failed_flush.filter(|&(failed, _)| number <= failed);
            // The error events of this rank's own queue are those of its collectives.
            let reports = flush.reports_earlier_failures && rank != self.rank;
            let earlier = if reports { delivery.report().err() } else { None };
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
        let state = &mut *self.lock(peer);
        state.check_not_dead()?;
        state.issue(Request::awaiting(Class::Transfer, 0, 0), |state, serial| {
            state.post_flush(Waiter::Request(serial), &self.host)
        })
    }
}
