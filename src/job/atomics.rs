//! Atomics: with ids like a put's, with none, and those that fetch.

use std::hint::black_box;

use super::completion::check_key;
use super::requests::{Class, Phase, Request, RequestId};
use super::session::Continuation;
use super::{Ids, Job};
use crate::Rank;
use crate::error::Error;
use crate::memory::{Key, Remote};
use crate::rma::{Access, AtomicOp, Cases, Change, Data, Status, WordOp, store_fetched};
use crate::sys::bytes::{Destination, Source};

/// Operands of up to so many bytes are copied during the call, whatever the limit on packed puts.
const ALWAYS_COPIED: usize = 128;

/// One atomic, as a caller asks for it.
#[derive(Clone, Copy)]
pub struct Atomic<'a> {
    /// What it does.
    pub op: AtomicOp,
    /// They need no registration.
    pub operands: Source<'a>,
    /// Where it does it.
    pub target: Remote,
}

impl<'a> Atomic<'a> {
    /// Gives how many bytes it changes.
    #[inline(always)]
    fn check(&self, peer: Rank) -> Result<usize, Error> {
        check_key(peer, self.target)?;
        self.op.target_len(self.target.address, self.operands.len()).map_err(Error::Atomic)
    }

    #[inline(always)]
    fn updating(self) -> Access<'a> {
        Access::Atomic(self.op, Data::Transient(self.operands), self.target)
    }

    #[inline(always)]
    fn of_word(op: WordOp, target: Remote, buffer: &'a mut [u64; 2]) -> Self {
        let (op, operands) = op.to_bytes(buffer);
        Self { op, operands, target }
    }
}

impl Job {
    /// Posts an atomic, with ids as for a put. As with a put, short operands are copied during the
    /// call.
    #[inline]
    pub fn atomic_with_completion(
        &self,
        peer: Rank,
        atomic: Atomic<'static>,
        ids: Ids<'_>,
    ) -> Result<(), Error> {
        let Atomic { op, operands, target } = atomic;
        if let (None, None, Some(op)) = (ids.local, ids.remote, WordOp::from_bytes(op, operands)) {
            return self.update(peer, op, target);
        }
        let access = match operands.len() {
            0 => return self.post_atomic(peer, Access::None, ids),
            len if len > self.limits.packed_len.max(ALWAYS_COPIED) => {
                Access::Atomic(op, Data::Stable(operands), target)
            }
            _ => atomic.updating(),
        };
        atomic.check(peer).and_then(|_| self.post_atomic(peer, access, ids))
    }

    /// Posts an atomic on the word at `target`, with no ids.
    #[inline(always)]
    pub fn update(&self, peer: Rank, op: WordOp, target: Remote) -> Result<(), Error> {
        if self.try_mapped_word::<false>(peer, op, target).is_some() {
            return Ok(());
        }
        // The call needs these in memory. Without copies, the path above would keep them there too.
        let (op, target) = black_box((op, target));
        self.post_update(peer, op, target)
    }

    #[inline(never)]
    fn post_update(&self, peer: Rank, op: WordOp, target: Remote) -> Result<(), Error> {
        let buffer = &mut [0; 2];
        let atomic = Atomic::of_word(op, target, buffer);
        atomic.check(peer)?;
        self.post_atomic(peer, atomic.updating(), Ids { local: None, remote: None })
    }

    #[inline(always)]
    fn post_atomic(&self, peer: Rank, access: Access<'_>, ids: Ids<'_>) -> Result<(), Error> {
        if matches!(access, Access::Atomic(_, Data::Transient(_), _))
            && self.try_post(peer, access, ids, Cases::Usual)
        {
            self.wake_own_word_waiters(peer);
            return Ok(());
        }
        self.post_paced(ids.local.is_some(), || self.worker.lock(peer).post_with_ids(access, ids))
    }

    /// Posts an atomic on the word at `target`. When its request completes, `previous` has what the
    /// word held before.
    pub fn fetch(
        &self,
        peer: Rank,
        op: WordOp,
        target: Remote,
        previous: Destination<'static>,
    ) -> Result<RequestId, Error> {
        let buffer = &mut [0; 2];
        let atomic = Atomic::of_word(op, target, buffer);
        let request = Request::awaiting(Class::Transfer, 0, atomic.check(peer)? as u64);
        let access = Access::Fetch(atomic.op, Data::Transient(atomic.operands), target, previous);
        self.issue(peer, request, |connection, serial| {
            connection.post(access.into(), Continuation::Request(serial))
        })
    }

    /// [`fetch`](Self::fetch) that waits. It does not touch `previous` after it has returned.
    #[inline(always)]
    pub fn fetch_and_wait(
        &self,
        peer: Rank,
        op: WordOp,
        target: Remote,
        previous: Destination<'static>,
    ) -> Result<(), Error> {
        let Some(found) = self.try_mapped_word::<true>(peer, op, target) else {
            // As in `update`.
            let (op, target) = black_box((op, target));
            return self.fetch_by_request(peer, op, target, previous);
        };
        store_fetched(previous, found);
        if op.has_missed(found) {
            self.help_lock_holder();
        }
        Ok(())
    }

    /// A program that keeps trying a mapped lock never waits in a call. But the release may be in a
    /// frame that has arrived, or the holder may need this processor.
    #[inline(never)]
    fn help_lock_holder(&self) {
        self.poll();
        self.worker.note_empty_poll();
    }

    #[inline(never)]
    fn fetch_by_request(
        &self,
        peer: Rank,
        op: WordOp,
        target: Remote,
        previous: Destination<'static>,
    ) -> Result<(), Error> {
        self.post_paced(false, || {
            let id = self.fetch(peer, op, target, previous)?;
            // Nobody will ask about it again, so it is to go as soon as it has ended.
            self.wait_request(id).inspect_err(|_| {
                let connection = &mut *self.worker.lock(peer);
                connection.session.requests.update(id.serial(), |it| it.phase = Phase::Released);
                connection.link.discard_value(id.serial());
                connection.has_changed = true;
            })
        })
    }

    /// See [`Link::try_mapped_word`](crate::rma::Link::try_mapped_word). That leaves nothing to report
    /// or to poll for, so it needs no request.
    #[inline(always)]
    fn try_mapped_word<const IS_FETCHING: bool>(
        &self,
        rank: Rank,
        op: WordOp,
        target: Remote,
    ) -> Option<u64> {
        let is_aligned = target.address & (op.size() as u64 - 1) == 0;
        let peer =
            self.worker.known_peer(rank).filter(|_| is_aligned && target.key != Key::NONE)?;
        let found = self.worker.try_briefly(
            peer,
            #[inline(always)]
            move |connection| {
                let found = connection.link.try_mapped_word::<IS_FETCHING>(op, target)?;
                connection.session.counts.posted += 1;
                Some((found, Change { set: Status::empty(), cleared: Status::empty(), live: 0 }))
            },
        )?;
        self.wake_own_word_waiters(rank);
        Some(found)
    }

    /// An atomic on this rank's own memory sends no frame that would wake them.
    #[inline(always)]
    fn wake_own_word_waiters(&self, target: Rank) {
        if target == self.rank {
            self.wake_word_waiters();
        }
    }
}
