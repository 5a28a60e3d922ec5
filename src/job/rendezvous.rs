//! Offering a buffer, taking an offer, moving its data, and the FIN that ends it.

use super::completion::access_of;
use super::flow::Charge;
use super::flush::Waiter;
use super::message::{Message, Terms};
use super::offers::{Label, Ledger, Offered, Wanted};
use super::requests::{Class, Fin, Handle, Phase, Request, RequestId};
use super::session::{Continuation, OTHER_EVENTS};
use super::{Connection, Job};
use crate::Rank;
use crate::error::{Error, Fault};
use crate::memory::{Extent, Key, Remote};
use crate::sys::bytes::Source;
use crate::transport::Local;

impl Job {
    /// The key of a registration around `bytes`.
    pub fn key_of(&self, bytes: Source<'_>) -> Result<Key, Error> {
        let extent = Extent::new(bytes.address() as u64, bytes.len() as u64)?;
        Ok(self.registry.lookup(extent)?.key())
    }

    /// Offers `peer` a registered buffer. The request completes with the peer's FIN.
    pub fn post_buffer(
        &self,
        peer: Rank,
        ledger: Ledger,
        buffer: Source<'static>,
        tag: i32,
    ) -> Result<RequestId, Error> {
        let connection = &mut *self.worker.lock(peer);
        let at = || self.key_of(buffer).map(|key| Remote { address: buffer.address() as u64, key });
        let size = buffer.len() as u64;
        let terms = match ledger {
            Ledger::Receive => Terms::Receive(at()?, size),
            Ledger::Send if Some(buffer.len()) <= self.limits.eager_len => {
                connection.session.check_registered(buffer)?;
                check_pages(peer, Local::Put(buffer))?;
                Terms::Eager(buffer)
            }
            Ledger::Send => Terms::Send(at()?, size),
        };
        connection.reopen()?;
        connection.issue(Request::awaiting(Class::Posted, tag, size), |connection, serial| {
            let offer = Message::Offer { serial, tag, terms };
            connection.send_event(offer, Continuation::Offered(serial))
        })
    }

    /// Tells `peer` that we have `size` bytes for it. The request completes once that is sent.
    pub fn post_send_request(&self, peer: Rank, size: u64, tag: i32) -> Result<RequestId, Error> {
        self.issue(peer, Request::awaiting(Class::Transfer, tag, size), |connection, serial| {
            let request = Message::Offer { serial, tag, terms: Terms::SendRequest(size) };
            connection.send_event(request, Continuation::Request(serial))
        })
    }

    /// Takes the oldest matching offer of `peer`, if there is one yet, and gives a handle to it.
    pub fn take_offer(&self, peer: Rank, wanted: Wanted) -> Result<Option<RequestId>, Error> {
        let connection = &mut *self.worker.lock(peer);
        let Some(found) = connection.session.offers.find(wanted) else {
            return connection.open().map(|_| None);
        };
        connection.session.admit()?;
        let (session, unused) = (&mut connection.session, Request::awaiting(Class::Transfer, 0, 0));
        // The offer is taken only once nothing can fail any more.
        let serial =
            session.requests.add(Request { phase: Phase::Unused, pending: 0, ..unused })?;
        let (label, offered) =
            session.offers.take(wanted.ledger, found).expect("it was just found");
        let charge = offered.charge();
        // A handle counts as something taken, and each of its transfers as something posted.
        session.counts.posted -= 1;
        session.requests.update(serial, |request| {
            (request.tag, request.size) = (label.tag, label.size);
            request.handle = Some(Handle {
                theirs: label.serial,
                offered,
                fin: Fin::NotAsked,
                spoiled: false,
                disconnected: None,
            });
        });
        connection.note_taken(charge);
        connection.has_changed = true;
        Ok(Some(RequestId::new(peer, serial)))
    }

    /// Makes some progress, takes a send request with `tag` from any rank, and names that rank.
    pub fn take_send_request(&self, tag: i32) -> Option<Rank> {
        let take = |connection: &mut Connection| {
            connection.session.offers.take_send_request(tag)?;
            connection.note_taken(Charge::SEND_REQUEST);
            Some(())
        };
        self.search(None, &self.turns.send_request, OTHER_EVENTS, take).map(|(peer, ())| peer)
    }

    /// The oldest offer in a ledger of `peer`, or of the lowest rank that has one.
    pub fn peek_offer(&self, peer: Option<Rank>, ledger: Ledger) -> Option<(Rank, Label)> {
        let oldest = |rank| Some((rank, self.worker.lock(rank).session.offers.oldest(ledger)?));
        self.worker
            .peers_with(OTHER_EVENTS)
            .filter(|&rank| peer.is_none_or(|peer| peer == rank))
            .filter_map(oldest)
            .min_by_key(|&(rank, _)| rank)
    }

    /// The buffer behind a handle, and its length. That of an eager send has no address or key.
    pub fn offered_buffer(&self, id: RequestId) -> Result<(Remote, u64), Error> {
        let connection = &mut *self.lock_request(id)?;
        let (request, handle) = open_handle(connection, id, id.peer())?;
        match (request.phase, &handle.offered) {
            (Phase::Reported | Phase::Released, _) => Err(id.error("is complete already")),
            _ if handle.disconnected.is_some() => {
                Err(id.error("answers an offer whose connection has ended"))
            }
            (_, Offered::Buffer(at)) => Ok((*at, request.size)),
            (_, Offered::Eager(_)) => Ok((Remote::NOWHERE, request.size)),
        }
    }

    /// Starts a transfer between a registered buffer and the offered one, from `offset` on.
    pub fn post_transfer(
        &self,
        id: RequestId,
        peer: Rank,
        local: Local,
        tag: i32,
        offset: u64,
    ) -> Result<(), Error> {
        let connection = &mut *self.lock_request(id)?;
        let registered = connection.session.check_registered(local.bytes());
        let (request, handle) = open_handle(connection, id, peer)?;
        handle.disconnected.map_or(registered, |fault| Err(connection.error(fault)))?;
        let (len, offered) = (local.bytes().len() as u64, request.size);
        // An offer of no length is one whose length is not told.
        let unbounded = offered == 0 && matches!(handle.offered, Offered::Buffer(_));
        if offset.checked_add(len).is_none_or(|end| end > offered && !unbounded) {
            return Err(Error::Overrun { offset, len, offered });
        }
        let remote = match (&handle.offered, local) {
            (Offered::Buffer(at), _) => {
                Some(Remote { address: at.address.wrapping_add(offset), ..*at })
            }
            (Offered::Eager(data), Local::Get(into)) => {
                if let Err(error) = check_pages(peer, local) {
                    connection
                        .session
                        .requests
                        .update(id.serial(), |request| request.set_spoiled(true));
                    return Err(error);
                }
                into.copy_from(data[offset as usize..][..into.len()].into());
                None
            }
            (Offered::Eager(_), Local::Put(_)) => {
                return Err(id.error("is an eager send, which cannot be put into"));
            }
        };
        self.run_transfer(connection, id.serial(), tag, remote.map(|remote| (local, remote)))
    }

    /// Counts a transfer on a handle, and starts it unless it is done already.
    fn run_transfer(
        &self,
        connection: &mut Connection,
        serial: u32,
        tag: i32,
        ends: Option<(Local, Remote)>,
    ) -> Result<(), Error> {
        let before = connection.session.requests.update(serial, |request| {
            let before = (request.phase, request.tag);
            (request.phase, request.tag) = (Phase::Awaited, tag);
            request.pending += 1;
            request.set_spoiled(request.fault.is_some());
            before
        });
        connection.session.counts.posted += 1;
        let Some((local, remote)) = ends else {
            // Like any other get, it ends only when our earlier puts have landed.
            if connection.post_flush(Waiter::EagerGet(serial)).is_err() {
                connection.complete_now(Continuation::Request(serial));
            }
            return Ok(());
        };
        connection.post_access(access_of(local, remote), Continuation::Request(serial)).inspect_err(
            |_| {
                connection.session.counts.posted -= 1;
                connection.session.requests.update(serial, |request| {
                    (request.phase, request.tag) = before.expect("the handle exists");
                    request.pending -= 1;
                    request.set_spoiled(true);
                });
            },
        )
    }

    /// Completes the peer's request, once the handle's transfers have ended. With `release` the
    /// handle is released at once; otherwise it stays until they have been reported.
    pub fn send_fin(&self, id: RequestId, peer: Rank, release: bool) -> Result<(), Error> {
        let connection = &mut *self.lock_request(id)?;
        let disconnected = open_handle(connection, id, peer)?.1.disconnected;
        let session = &mut connection.session;
        session.outbox.reserve(session.requests.len()).map_err(|_| Error::OutOfMemory)?;
        session.requests.update(id.serial(), |request| {
            if release || request.phase != Phase::Awaited {
                request.phase = Phase::Released;
            }
            match &mut request.handle {
                Some(handle) if request.pending > 0 => handle.fin = Fin::Deferred,
                Some(handle) => handle.send_fin(&mut session.outbox),
                None => {}
            }
        });
        connection.send_due();
        match disconnected.or(connection.failure()) {
            // A peer that chose to leave without waiting for this does not need it.
            None | Some(Fault::Left) => Ok(()),
            Some(fault) => Err(connection.error(fault)),
        }
    }
}

/// Checks the caller's bytes before they are copied here. The link checks those of a transfer.
fn check_pages(peer: Rank, local: Local) -> Result<(), Error> {
    local.check_pages().map_err(|refusal| Error::Peer { peer, fault: refusal.into() })
}

impl Request {
    fn set_spoiled(&mut self, spoiled: bool) {
        if let Some(handle) = &mut self.handle {
            handle.spoiled = spoiled;
        }
    }
}

/// The handle that `id` names, if it belongs to `peer` and its FIN has not been asked for.
fn open_handle(
    connection: &Connection,
    id: RequestId,
    peer: Rank,
) -> Result<(&Request, &Handle), Error> {
    let request = connection.session.requests.get(id.serial());
    let request = request.ok_or(id.error("has been released, or was never issued"))?;
    match &request.handle {
        None => Err(id.error("is not a handle from a wait for a buffer")),
        Some(_) if peer != id.peer() => Err(id.error("belongs to another rank")),
        Some(handle) if handle.fin != Fin::NotAsked => Err(id.error("has had its FIN")),
        Some(handle) => Ok((request, handle)),
    }
}
