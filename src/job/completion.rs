//! Puts and gets with completion: operations that report an id at each end.

use super::flow::{Charge, Lane};
use super::id::{Completion, Id};
use super::message::{Message, Scratch};
use super::session::{Continuation, LOCAL_EVENTS, Session};
use super::{Connection, Job};
use crate::Rank;
use crate::error::{Error, Refusal};
use crate::memory::{Key, Remote};
use crate::rma::{Access, Cases, Change, Data, Operation, Status, Worker};
use crate::sys::bytes::{Destination, Source};
use crate::sys::sync::rarely;
use crate::transport::Local;

/// A packed put of up to so many bytes is copied with no call, so its whole path is one function.
const INLINED: usize = 96;

const RETIRED_AT_ONCE: u32 = 128;

/// The ids that an operation is to report.
#[derive(Clone, Copy, Debug)]
pub struct Ids<'a> {
    /// To this rank, unless suppressed.
    pub local: Option<Id<'a>>,
    /// To the peer, unless suppressed.
    pub remote: Option<Id<'a>>,
}

/// Only a packed put may leave its target's key to be looked up.
#[inline(always)]
pub fn check_key(peer: Rank, remote: Remote) -> Result<(), Error> {
    let fault = Refusal::StaleKey.into();
    if remote.key == Key::NONE { Err(Error::Peer { peer, fault }) } else { Ok(()) }
}

/// The access of a transfer. An empty put is none, and an empty get waits for the earlier puts.
pub fn access_of(local: Local, remote: Remote) -> Access<'static> {
    match local {
        Local::Put(data) if data.is_empty() => Access::None,
        Local::Get(into) if into.is_empty() => Access::Flush,
        _ => Access::transfer(local, remote),
    }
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
        let is_posted = match data.len() {
            len @ 1..=INLINED if len <= self.limits.packed_len && ids.remote.is_some() => {
                self.try_post(peer, Access::Put(Data::Transient(data), to), ids, Cases::Usual)
                    || rarely(false)
            }
            _ => false,
        };
        if is_posted {
            return Ok(());
        }
        // The call needs these in memory. Without copies, the path above would keep them there too.
        let (to, ids) = std::hint::black_box((to, ids));
        self.put_any(peer, data, has_key, to, ids.local, ids.remote)
    }

    /// Posts an access whose ids are by value, if nothing is in its way: it has room, credit, and a
    /// link that takes it at once. Otherwise nothing has happened.
    #[inline(always)]
    pub(super) fn try_post(
        &self,
        peer: Rank,
        access: Access<'_>,
        ids: Ids<'_>,
        cases: Cases,
    ) -> bool {
        let (Some(peer), None | Some(Id::Value(_)), None | Some(Id::Value(_))) =
            (self.worker.known_peer(peer), ids.remote, ids.local)
        else {
            return rarely(false);
        };
        let posted = self.worker.try_briefly(
            peer,
            #[inline(always)]
            move |connection| {
                connection.try_post_with_ids(access, ids, cases, peer.live(), &self.worker)
            },
        );
        // A program with no local ids may never poll, and its operations must still be retired.
        if ids.local.is_none()
            && (peer.live() + u32::from(posted.is_none())) % RETIRED_AT_ONCE == RETIRED_AT_ONCE - 1
        {
            self.poll_rarely();
        }
        posted.is_some()
    }

    #[cold]
    #[inline(never)]
    fn poll_rarely(&self) {
        self.poll();
    }

    #[inline(never)]
    fn put_any(
        &self,
        peer: Rank,
        data: Source<'static>,
        has_key: bool,
        to: Remote,
        local: Option<Id<'_>>,
        remote: Option<Id<'_>>,
    ) -> Result<(), Error> {
        let ids = Ids { local, remote };
        let is_packed = data.len() <= self.limits.packed_len && remote.is_some();
        let (packed, in_place) =
            (Access::Put(Data::Transient(data), to), Access::Put(Data::Stable(data), to));
        let is_posted = match data.len() {
            0 => remote.is_some() && self.try_post(peer, Access::None, ids, Cases::All),
            _ if is_packed => self.try_post(peer, packed, ids, Cases::All),
            _ => has_key && to.key != Key::NONE && self.try_post(peer, in_place, ids, Cases::All),
        };
        if is_posted {
            return Ok(());
        }
        rarely(self).post_paced(local.is_some(), || {
            let connection = &mut *self.worker.lock(peer);
            let access = match data.len() {
                0 => Access::None,
                _ if is_packed => Access::Put(Data::Transient(data), to),
                _ => connection
                    .check_transfer(data, has_key, to)
                    .map(|()| Access::Put(Data::Stable(data), to))?,
            };
            connection.post_with_ids(access, ids)
        })
    }

    /// Gets `into` a buffer, which may be empty. Unless it `has_key`, it must be registered.
    #[inline]
    pub fn get_with_completion(
        &self,
        peer: Rank,
        (into, has_key): (Destination<'static>, bool),
        from: Remote,
        ids: Ids<'_>,
    ) -> Result<(), Error> {
        let is_plain = !into.is_empty() && has_key && from.key != Key::NONE && ids.remote.is_none();
        if is_plain
            && self.try_post(peer, Access::Get(into, from), Ids { remote: None, ..ids }, Cases::All)
        {
            return Ok(());
        }
        self.post_paced(ids.local.is_some(), || {
            let connection = &mut *self.worker.lock(peer);
            if into.is_empty() {
                return connection.post_with_ids(Access::Flush, ids);
            }
            connection.check_transfer(into.as_source(), has_key, from)?;
            connection.post_with_ids(Access::Get(into, from), ids)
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

    /// See [`Job::try_post`]. So many requests are `live`.
    #[inline(always)]
    fn try_post_with_ids(
        &mut self,
        access: Access<'_>,
        ids: Ids<'_>,
        cases: Cases,
        live: u32,
        worker: &Worker<Session>,
    ) -> Option<((), Change)> {
        if !self.session.has_room_for_request(live) {
            return rarely(None);
        }
        let has_spent_credit = ids.remote.is_some();
        let then =
            || Continuation::Report { local: ids.local.map(Completion::from), has_spent_credit };
        let is_watched = self.keep_watched();
        let is_mapped = !is_watched
            && rarely(!has_spent_credit)
            && self.is_active()
            && self.link.try_post_mapped(access);
        let has_completed = if is_mapped {
            // It has left nothing to poll for, so the progress thread may sleep on.
            self.session.unfinished += 1;
            self.session.succeed(then());
            true
        } else if !is_watched && cases == Cases::Usual {
            return rarely(None);
        } else {
            let (Self { link, session, .. }, scratch) = (&mut *self, &mut Scratch::default());
            let message = match ids.remote {
                Some(_) if !session.sender.has_credit() => return rarely(None),
                Some(id) => Some(Message::Id(id).encode(scratch)),
                None => None,
            };
            session.unfinished += 1;
            let Ok(has_completed) =
                link.try_post(Operation { access, message }, cases, then, session)
            else {
                session.unfinished -= 1;
                return rarely(None);
            };
            if (!has_completed && cases == Cases::All) || link.status().contains(Status::BUSY) {
                self.note_post();
            }
            if !is_watched {
                worker.activate_briefly(self);
            }
            has_completed
        };
        if has_spent_credit {
            self.session.sender.spend(Charge::ID_BY_VALUE);
        }
        self.session.counts.posted += 1;
        let (set, live) = match (has_completed, ids.local) {
            (true, None) => (self.link.status(), 0),
            (true, Some(_)) => (self.link.status() | LOCAL_EVENTS, 1),
            (false, _) => (self.link.status(), 1),
        };
        Some(((), Change { set, cleared: Status::empty(), live }))
    }

    /// Posts an access, which its remote id follows.
    pub(super) fn post_with_ids(&mut self, access: Access<'_>, ids: Ids<'_>) -> Result<(), Error> {
        self.reopen()?;
        self.session.admit()?;
        self.session.unfinished += 1;
        let (local, id) = (ids.local.map(Completion::from), ids.remote.map(Message::Id));
        let then = Continuation::Report { local, has_spent_credit: id.is_some() };
        let is_read = matches!(access, Access::Get(..) | Access::Flush)
            || matches!(access, Access::Pieces(pieces) if pieces.is_get());
        let posted = match id {
            None => self.post_access(access, then),
            Some(id) if is_read || !self.session.sender.try_spend(id.charge()) => {
                self.post_ahead_of_id(access, id, then)
            }
            Some(id) => {
                let scratch = &mut Scratch::default();
                let posted =
                    self.post(Operation { access, message: Some(id.encode(scratch)) }, then);
                posted.inspect_err(|_| self.session.sender.refund(Lane::Ids))
            }
        };
        posted.inspect_err(|_| {
            self.session.unfinished -= 1;
            self.session.counts.posted -= 1;
        })
    }

    /// The access goes alone, and its id keeps its place among the others until that has ended.
    fn post_ahead_of_id(
        &mut self,
        access: Access<'_>,
        id: Message<'_>,
        then: Continuation,
    ) -> Result<(), Error> {
        // An empty access may end at once, and its id then needs a connection.
        self.open()?;
        let position = self.session.sender.hold(id, then, Some(access))?;
        let posted = self.post_access(access, Continuation::Unblock(position));
        posted.inspect_err(|_| drop(self.session.sender.withdraw(Lane::Ids, position)))
    }

    /// Posts an access that has no message. One that has nothing to do is over at once.
    #[inline]
    pub(super) fn post_access(
        &mut self,
        access: Access<'_>,
        then: Continuation,
    ) -> Result<(), Error> {
        match access {
            Access::None => self.complete_now(then),
            Access::Flush if !self.link.needs_flush() => self.complete_now(then),
            _ => self.post(access.into(), then)?,
        }
        Ok(())
    }

    /// Ends an operation that needs nothing of the link.
    pub(super) fn complete_now(&mut self, then: Continuation) {
        // A probe takes the frames that are held for those of the newest local events.
        if self.link.completed_and_held() > 0 {
            self.link.flush();
        }
        self.session.succeed(then);
        self.has_changed = true;
        if self.session.outbox.is_due || self.link.has_backlog() {
            self.send_due();
        }
    }

    /// Sends a message that needs no credit or room.
    #[inline]
    pub(super) fn send(&mut self, message: Message<'_>, then: Continuation) -> Result<(), Error> {
        self.post(message.encode(&mut Scratch::default()).into(), then)
    }

    /// [`send`](Self::send) in a [brief use](Worker::try_briefly), if the message can go at once.
    #[inline(always)]
    pub(super) fn try_send(&mut self, message: Message<'_>) -> Option<Change> {
        self.keep_watched().then_some(())?;
        let (Self { link, session, .. }, scratch) = (self, &mut Scratch::default());
        let operation = message.encode(scratch).into();
        link.try_post(operation, Cases::Usual, || Continuation::Nothing, session).ok()?;
        Some(Change { set: link.status(), cleared: Status::empty(), live: 0 })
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
        self.session.sender.hold(event, then, None)?;
        self.send_due();
        Ok(())
    }
}
