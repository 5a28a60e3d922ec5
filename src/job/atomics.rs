//! Atomics: with ids like a put's, with none, and those that fetch.

use super::completion::check_key;
use super::requests::{Class, Phase, Request, RequestId};
use super::session::Continuation;
use super::{Ids, Job};
use crate::Rank;
use crate::error::Error;
use crate::memory::Remote;
use crate::rma::{Access, AtomicOp, Cases, Change, Data, Status};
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
    fn fetching(self, previous: Destination<'static>) -> Access<'a> {
        Access::Fetch(self.op, Data::Transient(self.operands), self.target, previous)
    }

    /// Whether it was to replace its word, and by what it has `found` has left that as it was.
    #[inline(always)]
    fn has_missed(self, found: Source<'_>) -> bool {
        let first = self.operands.part(0, found.len());
        let is_same = || found.read::<u32>() == first.read() && found.read::<u64>() == first.read();
        match self.op {
            AtomicOp::CompareAndSwap(_) => !is_same(),
            AtomicOp::Swap(_) => is_same(),
            AtomicOp::Combine(..) => false,
        }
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
        let access = match operands.len() {
            0 => return self.post_atomic(peer, Access::None, ids),
            len if len > self.limits.packed_len.max(ALWAYS_COPIED) => {
                Access::Atomic(op, Data::Stable(operands), target)
            }
            _ if ids.local.is_none() && ids.remote.is_none() => return self.update(peer, atomic),
            _ => atomic.updating(),
        };
        atomic.check(peer).and_then(|_| self.post_atomic(peer, access, ids))
    }

    /// Posts an atomic that has no ids. Its operands are copied during the call.
    #[inline(always)]
    pub fn update(&self, peer: Rank, atomic: Atomic<'_>) -> Result<(), Error> {
        atomic.check(peer)?;
        match self.try_mapped_atomic(peer, atomic.updating()) {
            true => Ok(()),
            false => self.post_update(peer, atomic.op, atomic.operands, atomic.target),
        }
    }

    /// It takes the atomic in parts, which keeps those in registers on the caller's other path.
    #[inline(never)]
    fn post_update(
        &self,
        peer: Rank,
        op: AtomicOp,
        operands: Source<'_>,
        target: Remote,
    ) -> Result<(), Error> {
        let access = Atomic { op, operands, target }.updating();
        self.post_atomic(peer, access, Ids { local: None, remote: None })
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

    /// Posts an atomic on one word. When its request completes, `previous` has what the word held
    /// before.
    pub fn fetch(
        &self,
        peer: Rank,
        atomic: Atomic<'_>,
        previous: Destination<'static>,
    ) -> Result<RequestId, Error> {
        let request = Request::awaiting(Class::Transfer, 0, atomic.check(peer)? as u64);
        self.issue(peer, request, |connection, serial| {
            connection.post(atomic.fetching(previous).into(), Continuation::Request(serial))
        })
    }

    /// [`fetch`](Self::fetch) that waits. It does not touch `previous` after it has returned, unless
    /// that is with [`Error::Interrupted`].
    #[inline(always)]
    pub fn fetch_and_wait(
        &self,
        peer: Rank,
        atomic: Atomic<'_>,
        previous: Destination<'static>,
    ) -> Result<(), Error> {
        atomic.check(peer)?;
        if !self.try_mapped_atomic(peer, atomic.fetching(previous)) {
            return self.fetch_by_request(peer, atomic, previous);
        }
        match atomic.has_missed(previous.as_source()) {
            true => self.help_lock_holder(),
            false => self.found_something(),
        }
        self.check_output_was_written()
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
        atomic: Atomic<'_>,
        previous: Destination<'static>,
    ) -> Result<(), Error> {
        let outcome = self.post_paced(false, || {
            let id = self.fetch(peer, atomic, previous)?;
            // Nobody will ask about it again, so it is to go as soon as it has ended.
            self.wait_request(id).inspect_err(|_| {
                let connection = &mut *self.worker.lock(peer);
                connection.session.requests.update(id.serial(), |it| it.phase = Phase::Released);
                connection.has_changed = true;
            })
        });
        if outcome == Err(Error::NotInitialized) {
            // A finalize has cut the wait short, and the reply may come before that has begun to leave.
            self.worker.lock(peer).link.discard_outputs();
        }
        outcome
    }

    /// Does an atomic through a mapping, if nothing is ahead of it. That leaves nothing to report or
    /// to poll for, so it needs no request.
    #[inline(always)]
    fn try_mapped_atomic(&self, rank: Rank, access: Access<'_>) -> bool {
        let Some(peer) = self.worker.known_peer(rank) else { return false };
        let done = self.worker.try_briefly(
            peer,
            #[inline(always)]
            move |connection| {
                connection.link.try_mapped_atomic(access).then(|| {
                    connection.session.counts.posted += 1;
                    ((), Change { set: Status::empty(), cleared: Status::empty(), live: 0 })
                })
            },
        );
        done.inspect(|()| self.wake_own_word_waiters(rank)).is_some()
    }

    /// An atomic on this rank's own memory sends no frame that would wake them.
    #[inline(always)]
    fn wake_own_word_waiters(&self, target: Rank) {
        if target == self.rank {
            self.wake_word_waiters();
        }
    }
}
