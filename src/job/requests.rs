//! Requests that have an id, from their creation to their release.

use std::collections::VecDeque;

use super::message::{Message, Outbox};
use super::offers::Offered;
use super::serial_table::SerialTable;
use super::session::{OTHER_EVENTS, Session};
use super::{Connection, Job};
use crate::Rank;
use crate::error::{Error, Fault};
use crate::rma::Locked;

/// Names a request: its peer above a serial number, which is never 0.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct RequestId(pub u64);

impl RequestId {
    /// The request with this `serial` number towards `peer`.
    pub fn new(peer: Rank, serial: u32) -> Self {
        Self(u64::from(peer) << 32 | u64::from(serial))
    }

    /// The peer.
    pub fn peer(self) -> Rank {
        (self.0 >> 32) as Rank
    }

    pub(super) fn serial(self) -> u32 {
        self.0 as u32
    }

    pub(super) fn error(self, problem: &'static str) -> Error {
        Error::Request { request: self.0, problem }
    }
}

/// What completes a request.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Class {
    /// Our own transfer or notice.
    Transfer,
    /// The peer's FIN.
    Posted,
}

/// A request as a test finds it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum RequestStatus {
    /// It is released, or was never issued.
    Unknown,
    /// It has not completed.
    Pending(Class),
    /// It has.
    Complete {
        /// What completed it.
        class: Class,
        /// The tag of our post or transfer.
        tag: i32,
        /// The length of the offer, or of a direct transfer.
        size: u64,
    },
}

/// The part of a request that answers a peer's offer.
pub struct Handle {
    /// The serial number of the peer's request.
    pub theirs: u32,
    pub offered: Offered,
    pub fin: Fin,
    /// The latest transfer failed, which the FIN must say.
    pub spoiled: bool,
    /// Why the connection that brought the offer has ended, if another may follow it. The peer has
    /// then failed its request, so the handle can neither move data nor send a FIN.
    pub disconnected: Option<Fault>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Fin {
    NotAsked,
    /// It goes when the transfers have ended.
    Deferred,
    Sent,
}

/// Where a request stands with the application.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Phase {
    /// A handle with no transfer yet.
    Unused,
    /// Under way, or ended and not yet reported.
    Awaited,
    /// A handle that was reported complete, and waits for its FIN.
    Reported,
    /// The application is done with it. A handle is kept until its FIN has gone.
    Released,
}

pub struct Request {
    pub class: Class,
    pub tag: i32,
    pub size: u64,
    pub phase: Phase,
    /// Transfers under way, or 1 while the peer's FIN is to come.
    pub pending: u32,
    /// How many operations it was posted as, unless it is a handle.
    pub parts: u32,
    pub fault: Option<Fault>,
    /// The rank that the fault concerns, if that is not the request's own peer.
    pub culprit: Option<Rank>,
    pub handle: Option<Handle>,
    /// It is in the list of those that have ended.
    pub is_listed: bool,
}

impl Request {
    /// A request that waits for one thing.
    pub fn awaiting(class: Class, tag: i32, size: u64) -> Self {
        Self {
            class,
            tag,
            size,
            phase: Phase::Awaited,
            pending: 1,
            parts: 1,
            fault: None,
            culprit: None,
            handle: None,
            is_listed: false,
        }
    }

    fn has_ended(&self) -> bool {
        self.phase == Phase::Awaited && self.pending == 0
    }
}

/// What a report does to a complete request.
#[derive(Clone, Copy)]
enum Claim {
    Nothing,
    /// Releases it, unless it is a handle that owes its FIN.
    Seen,
    Release,
}

/// Requests in the order of their ending. One that is reported some other way stays listed until
/// the list is swept, and [`Requests::add`] keeps room for that, so an end never allocates.
#[derive(Default)]
struct Ended {
    listed: VecDeque<u32>,
    /// How many requests have ended. Each is listed once.
    count: usize,
}

impl Ended {
    #[inline(always)]
    fn note(&mut self, serial: u32, request: &mut Request, had_ended: bool) {
        self.count = self.count + usize::from(request.has_ended()) - usize::from(had_ended);
        if request.has_ended() && !std::mem::replace(&mut request.is_listed, true) {
            self.listed.push_back(serial);
        } else if !request.has_ended() && self.listed.pop_back_if(|it| *it == serial).is_some() {
            request.is_listed = false;
        }
    }
}

/// The requests towards one peer.
#[derive(Default)]
pub struct Requests {
    table: SerialTable<Request>,
    /// For each class, those that have ended and are not yet reported.
    ended: [Ended; 2],
    live: u32,
}

impl Requests {
    #[inline]
    pub fn live(&self) -> u32 {
        self.live
    }

    /// How many there are, with the released handles that owe a FIN.
    pub fn len(&self) -> usize {
        self.table.len()
    }

    /// How many have ended, and have not been reported.
    #[inline(always)]
    pub fn ended_count(&self) -> usize {
        self.ended[0].count + self.ended[1].count
    }

    #[inline(always)]
    pub fn add(&mut self, request: Request) -> Result<u32, Error> {
        let (listed, table) = (&mut self.ended[request.class as usize].listed, &mut self.table);
        if listed.len() > 2 * table.len() + 16 {
            listed.retain(|&serial| table.get(serial).is_some());
        }
        let added = listed.try_reserve(table.len() + 1).and_then(|()| table.add(request));
        added.inspect(|_| self.live += 1).map_err(|_| Error::OutOfMemory)
    }

    /// Undoes an [`add`](Self::add) whose operation was not accepted.
    pub fn withdraw(&mut self, serial: u32) {
        self.table.remove(serial);
        self.live -= 1;
    }

    #[inline(always)]
    pub fn get(&self, serial: u32) -> Option<&Request> {
        self.table.get(serial)
    }

    /// See [`SerialTable::sample`].
    pub fn sample(&self, most: usize) -> impl Iterator<Item = (u32, &Request)> {
        self.table.sample(most)
    }

    /// Every change to a request goes through here, which keeps the counts and sets in step.
    #[inline(always)]
    pub fn update<T>(&mut self, serial: u32, change: impl FnOnce(&mut Request) -> T) -> Option<T> {
        let request = self.table.get_mut(serial)?;
        let (was_live, had_ended) = (request.phase != Phase::Released, request.has_ended());
        let result = change(request);
        let is_live = request.phase != Phase::Released;
        self.live = self.live + u32::from(is_live) - u32::from(was_live);
        self.ended[request.class as usize].note(serial, request, had_ended);
        let owes_fin = request.handle.as_ref().is_some_and(|handle| handle.fin != Fin::Sent);
        if !is_live && request.pending == 0 && !owes_fin {
            self.table.remove(serial);
        }
        Some(result)
    }

    pub fn end_transfer(&mut self, serial: u32, outcome: Result<(), Fault>, outbox: &mut Outbox) {
        self.update(serial, |request| {
            request.pending -= 1;
            request.fault = request.fault.or(outcome.err());
            if let Some(handle) = &mut request.handle {
                handle.spoiled |= outcome.is_err();
                if handle.fin == Fin::Deferred && request.pending == 0 {
                    handle.send_fin(outbox);
                }
            }
        });
    }

    pub fn fin_arrived(&mut self, serial: u32, succeeded: bool) -> Result<(), Fault> {
        let fault = (!succeeded).then_some(Fault::TransferFailed);
        let expected = self.update(serial, |request| end_post(request, fault)) == Some(true);
        if expected { Ok(()) } else { Err(Fault::Protocol("a FIN answers no posted buffer")) }
    }

    /// No FIN will come any more. Gives the number of requests that were waiting for one.
    pub fn fail_posted(&mut self, fault: Fault) -> u64 {
        let (ended, mut failed) = (&mut self.ended[Class::Posted as usize], 0);
        for (serial, request) in self.table.iter_mut() {
            if end_post(request, Some(fault)) {
                ended.note(serial, request, false);
                failed += 1;
            }
        }
        failed
    }

    /// See [`Handle::disconnected`].
    pub fn disconnect_handles(&mut self, fault: Fault) {
        let handles = self.table.iter_mut().filter_map(|(_, request)| request.handle.as_mut());
        handles.for_each(|handle| handle.disconnected = Some(fault));
    }

    /// Takes the request of `class` that ended first off its list. It must then be released.
    fn take_ended(&mut self, class: Class) -> Option<u32> {
        loop {
            let serial = self.ended[class as usize].listed.pop_front()?;
            if let Some(request) = self.table.get_mut(serial) {
                request.is_listed = false;
                if request.has_ended() {
                    return Some(serial);
                }
            }
        }
    }

    /// Reports on a request, and releases it if it has failed.
    #[inline(always)]
    fn report(&mut self, id: RequestId, claim: Claim) -> Result<RequestStatus, Error> {
        let report = |request: &mut Request| {
            let Request { class, tag, size, .. } = *request;
            match request.phase {
                Phase::Released => return Ok(RequestStatus::Unknown),
                Phase::Unused => return Ok(RequestStatus::Pending(class)),
                _ if request.pending > 0 => return Ok(RequestStatus::Pending(class)),
                Phase::Awaited | Phase::Reported => {}
            }
            let owes_fin =
                request.handle.as_ref().is_some_and(|handle| handle.fin == Fin::NotAsked);
            request.phase = match claim {
                Claim::Nothing if request.fault.is_none() => request.phase,
                Claim::Seen if request.fault.is_none() && owes_fin => Phase::Reported,
                _ => Phase::Released,
            };
            match request.fault.take() {
                Some(fault) => {
                    Err(Error::Peer { peer: request.culprit.unwrap_or(id.peer()), fault })
                }
                None => Ok(RequestStatus::Complete { class, tag, size }),
            }
        };
        self.update(id.serial(), report).unwrap_or(Ok(RequestStatus::Unknown))
    }

    /// Gives back the memory of a past burst, and says whether there was one.
    pub fn trim(&mut self, keep: usize) -> bool {
        let is_oversized = self.table.trim(keep);
        if is_oversized {
            self.ended = Default::default();
        }
        is_oversized
    }
}

/// Ends the wait for a FIN, and says whether there was one.
fn end_post(request: &mut Request, fault: Option<Fault>) -> bool {
    let waiting = request.class == Class::Posted && request.pending > 0;
    if waiting {
        (request.pending, request.fault) = (0, fault);
    }
    waiting
}

impl Handle {
    pub fn send_fin(&mut self, outbox: &mut Outbox) {
        self.fin = Fin::Sent;
        if self.disconnected.is_none() {
            outbox.push(Message::Fin { serial: self.theirs, succeeded: !self.spoiled });
        }
    }
}

impl Connection {
    /// Makes a request, and has `post` start its operation.
    pub(super) fn issue(
        &mut self,
        request: Request,
        post: impl FnOnce(&mut Self, u32) -> Result<(), Error>,
    ) -> Result<RequestId, Error> {
        self.session.admit()?;
        let serial = self.session.requests.add(request)?;
        post(self, serial).inspect_err(|_| {
            self.session.requests.withdraw(serial);
            self.session.counts.posted -= 1;
        })?;
        Ok(RequestId::new(self.peer, serial))
    }
}

impl Job {
    /// [`Connection::issue`] for a request that may connect afresh.
    pub(super) fn issue(
        &self,
        peer: Rank,
        request: Request,
        post: impl FnOnce(&mut Connection, u32) -> Result<(), Error>,
    ) -> Result<RequestId, Error> {
        let connection = &mut *self.worker.lock(peer);
        connection.reopen()?;
        connection.issue(request, post)
    }

    /// Locks the request's peer, if the id could be a request's.
    #[inline(always)]
    pub(super) fn lock_request(&self, id: RequestId) -> Result<Locked<'_, Session>, Error> {
        let plausible = id.serial() != 0 && id.peer() < self.size();
        let in_range = |connection: &Locked<'_, Session>| {
            u64::from(id.serial())
                <= connection.session.requests.table.issued() + u64::from(self.limits.request_slots)
        };
        let connection = plausible.then(|| self.worker.lock(id.peer())).filter(in_range);
        connection.ok_or(id.error("is not a request id"))
    }

    /// Reports on a request, and releases it if it has failed. If `collect`, a complete one counts
    /// as seen, which releases it unless it owes a FIN.
    pub fn test(&self, id: RequestId, collect: bool) -> Result<RequestStatus, Error> {
        if let Some(status) = self.status_of_message(id) {
            return Ok(status);
        }
        let claim = if collect { Claim::Seen } else { Claim::Nothing };
        self.lock_request(id)?.session.requests.report(id, claim)
    }

    /// What completes a request.
    pub fn class_of(&self, id: RequestId) -> Option<Class> {
        self.lock_request(id).ok()?.session.requests.get(id.serial()).map(|request| request.class)
    }

    /// Releases a request if it has ended, and says whether it is gone.
    pub fn reap(&self, id: RequestId) -> Result<bool, Error> {
        match self.status_of_message(id) {
            Some(RequestStatus::Pending(_)) => {
                return Err(id.error("is a message that needs photon_recv"));
            }
            Some(_) => return Ok(true),
            None => {}
        }
        let connection = &mut *self.lock_request(id)?;
        let requests = &mut connection.session.requests;
        if requests.get(id.serial()).is_some_and(|request| request.phase == Phase::Unused) {
            return Err(id.error("has no transfer to wait for"));
        }
        Ok(!matches!(requests.report(id, Claim::Release)?, RequestStatus::Pending(_)))
    }

    /// Makes some progress, and releases one request of `class` that has ended.
    pub fn reap_any(&self, class: Class) -> Option<(RequestId, Result<(), Error>)> {
        let take = |Connection { peer, session, .. }: &mut Connection| {
            let id = RequestId::new(*peer, session.requests.take_ended(class)?);
            Some((id, session.requests.report(id, Claim::Release).map(drop)))
        };
        self.search(None, &self.turns.request, OTHER_EVENTS, take).map(|(_, ended)| ended)
    }
}
