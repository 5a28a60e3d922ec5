//! Puts, gets and atomics with completion: operations that report an id at each end.

use super::flow::Lane;
use super::id::{Completion, Id};
use super::message::{Message, Scratch};
use super::requests::{Class, Request, RequestId};
use super::session::Continuation;
use super::{Connection, Job};
use crate::Rank;
use crate::error::{Error, Refusal};
use crate::memory::{Key, Remote};
use crate::rma::{Access, AtomicOp, Data, Operation};
use crate::sys::bytes::{Destination, Source};
use crate::transport::Local;

/// The ids that an operation is to report.
#[derive(Clone, Copy, Debug)]
pub struct Ids<'a> {
    /// To this rank, unless suppressed.
    pub local: Option<Id<'a>>,
    /// To the peer, unless suppressed.
    pub remote: Option<Id<'a>>,
}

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

impl Atomic<'_> {
    fn check(&self, peer: Rank) -> Result<usize, Error> {
        check_key(peer, self.target)?;
        self.op.target_len(self.target.address, self.operands.len()).map_err(Error::Atomic)
    }
}

/// Only a packed put may leave its target's key to be looked up.
#[inline(always)]
pub fn check_key(peer: Rank, remote: Remote) -> Result<(), Error> {
    let fault = Refusal::StaleKey.into();
    if remote.key == Key::NONE { Err(Error::Peer { peer, fault }) } else { Ok(()) }
}

impl Job {
    /// Puts `data`, which may be empty. Unless it `has_key`, it must be registered. A short put
    /// with a remote id is *packed*: it is copied during the call, and needs no registration.
    #[inline(always)]
    pub fn put_with_completion(
        &self,
        peer: Rank,
        (data, has_key): (Source<'static>, bool),
        to: Remote,
        ids: Ids<'_>,
    ) -> Result<(), Error> {
        let connection = &mut *self.worker.lock(peer);
        let access = match data.len() {
            0 => Access::None,
            len if len <= self.limits.packed_len && ids.remote.is_some() => {
                Access::Put(Data::Transient(data), to)
            }
            _ => {
                connection.check_transfer(data, has_key, to)?;
                Access::Put(Data::Stable(data), to)
            }
        };
        connection.post_with_ids(access, ids)
    }

    /// Gets `into` a buffer, which may be empty. Unless it `has_key`, it must be registered.
    pub fn get_with_completion(
        &self,
        peer: Rank,
        (into, has_key): (Destination<'static>, bool),
        from: Remote,
        ids: Ids<'_>,
    ) -> Result<(), Error> {
        let connection = &mut *self.worker.lock(peer);
        if !into.is_empty() {
            connection.check_transfer(into.as_source(), has_key, from)?;
        }
        connection.reopen()?;
        connection.session.admit()?;
        let local = ids.local.map(Completion::from);
        let then = match ids.remote {
            Some(remote) => {
                // The ids of all gets must find room once their data has come. An empty get may
                // end at once, and its id then needs a connection.
                let gets = connection.session.unfinished as usize + 1;
                connection
                    .session
                    .sender
                    .reserve(Lane::Ids, gets)
                    .map_err(|_| Error::OutOfMemory)?;
                connection.open()?;
                Continuation::Announce { local, remote: remote.into() }
            }
            None => Continuation::Report { local, has_spent_credit: false },
        };
        connection.session.unfinished += 1;
        let posted = connection.post_transfer(Local::Get(into), from, then);
        posted.inspect_err(|_| connection.session.unfinished -= 1)
    }

    /// Posts an atomic, with ids as for a put. As with a put, short operands are copied during the
    /// call.
    pub fn atomic_with_completion(
        &self,
        peer: Rank,
        atomic: Atomic<'static>,
        ids: Ids<'_>,
    ) -> Result<(), Error> {
        let Atomic { op, operands, target } = atomic;
        let access = match (!operands.is_empty()).then(|| atomic.check(peer)).transpose()? {
            None => Access::None,
            Some(len) if len <= self.limits.packed_len.max(128) => {
                Access::Atomic(op, Data::Transient(operands), target)
            }
            Some(_) => Access::Atomic(op, Data::Stable(operands), target),
        };
        self.worker.lock(peer).post_with_ids(access, ids)
    }

    /// Posts an atomic on one 64-bit word. When its request completes, `previous` has what the
    /// word held before.
    pub fn fetch(
        &self,
        peer: Rank,
        atomic: Atomic<'_>,
        previous: Destination<'static>,
    ) -> Result<RequestId, Error> {
        let request = Request::awaiting(Class::Transfer, 0, atomic.check(peer)? as u64);
        let access =
            Access::Fetch(atomic.op, Data::Transient(atomic.operands), atomic.target, previous);
        self.issue(peer, request, |connection, serial| {
            connection.post(access.into(), Continuation::Request(serial))
        })
    }
}

impl Connection {
    #[inline(always)]
    fn check_transfer(
        &mut self,
        bytes: Source<'_>,
        has_key: bool,
        remote: Remote,
    ) -> Result<(), Error> {
        if !has_key {
            self.session.check_registered(bytes)?;
        }
        check_key(self.peer, remote)
    }

    /// Posts a put or an atomic, which its remote id follows.
    #[inline(always)]
    fn post_with_ids(&mut self, access: Access<'_>, ids: Ids<'_>) -> Result<(), Error> {
        self.reopen()?;
        self.session.admit()?;
        let (local, id) = (ids.local.map(Completion::from), ids.remote.map(Message::Id));
        self.session.unfinished += 1;
        let then = Continuation::Report { local, has_spent_credit: id.is_some() };
        let posted = match id {
            Some(id) if !self.session.sender.try_spend(id.charge()) => {
                self.post_ahead_of_id(access, id, then)
            }
            None if matches!(access, Access::None) => {
                self.complete_now(then);
                Ok(())
            }
            _ => {
                let scratch = &mut Scratch::default();
                let posted =
                    self.post(Operation { access, message: id.map(|id| id.encode(scratch)) }, then);
                posted.inspect_err(|_| {
                    id.into_iter().for_each(|_| self.session.sender.refund(Lane::Ids))
                })
            }
        };
        posted.inspect_err(|_| self.session.unfinished -= 1)
    }

    /// With no credit for the id, the data goes alone.
    #[cold]
    fn post_ahead_of_id(
        &mut self,
        access: Access<'_>,
        id: Message<'_>,
        then: Continuation,
    ) -> Result<(), Error> {
        if let Access::None = access {
            return self.hold_event(id, then);
        }
        let position = self.session.sender.hold(id, then, true).map_err(|_| Error::OutOfMemory)?;
        let posted = self.post(access.into(), Continuation::Unblock(position));
        posted.inspect_err(|_| drop(self.session.sender.withdraw(Lane::Ids, position)))
    }

    /// Posts a transfer that has no message. An empty put is over at once, and an empty get when
    /// the earlier puts have landed.
    pub(super) fn post_transfer(
        &mut self,
        local: Local,
        remote: Remote,
        then: Continuation,
    ) -> Result<(), Error> {
        match local {
            _ if !local.bytes().is_empty() => {
                self.post(Access::transfer(local, remote).into(), then)
            }
            Local::Get(_) => self.post_flush(then),
            Local::Put(_) => {
                self.complete_now(then);
                Ok(())
            }
        }
    }

    /// Ends an operation that needs nothing of the link.
    pub(super) fn complete_now(&mut self, then: Continuation) {
        self.session.succeed(then);
        self.send_due();
    }

    /// Sends a message that needs no credit or room.
    #[inline]
    pub(super) fn send(&mut self, message: Message<'_>, then: Continuation) -> Result<(), Error> {
        self.post(message.encode(&mut Scratch::default()).into(), then)
    }

    /// Sends a message that the peer holds until its program takes it.
    pub(super) fn send_event(
        &mut self,
        event: Message<'_>,
        then: Continuation,
    ) -> Result<(), Error> {
        let charge = event.charge();
        match self.session.sender.try_spend(charge) {
            true => self.send(event, then).inspect_err(|_| self.session.sender.refund(charge.lane)),
            false => self.hold_event(event, then),
        }
    }

    /// Queues an event to go once there is credit and room for it.
    fn hold_event(&mut self, event: Message<'_>, then: Continuation) -> Result<(), Error> {
        self.open()?;
        self.session.sender.hold(event, then, false).map_err(|_| Error::OutOfMemory)?;
        self.send_due();
        Ok(())
    }
}
