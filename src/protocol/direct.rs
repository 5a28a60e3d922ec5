//! Transfers that the target is not told of, and withdrawing a request that has not begun.

use std::sync::atomic::Ordering::Relaxed;

use super::queue::Then;
use super::requests::{Class, Phase, Request, RequestId};
use super::{Engine, Host};
use crate::Rank;
use crate::error::Error;
use crate::memory::{Extent, Remote};
use crate::sys::bytes::Source;
use crate::transport::{Local, Operation};

impl<H: Host> Engine<H> {
    /// Fails unless `bytes` are registered. The index has one lock, which threads that post to
    /// different peers should not meet at, so each peer remembers a few keys.
    pub(super) fn check_registered(&self, peer: Rank, bytes: Source<'_>) -> Result<(), Error> {
        let extent = Extent::new(bytes.address() as u64, bytes.len() as u64)?;
        let recent = &self.peer(peer).recent_keys;
        if !recent.iter().any(|id| self.registry.covers(id.load(Relaxed), extent)) {
            let found = self.registry.lookup(extent)?.key().id;
            recent.iter().fold(found, |newer, id| id.swap(newer, Relaxed));
        }
        Ok(())
    }

    fn check_piece(&self, peer: Rank, local: Local, remote: Remote) -> Result<u64, Error> {
        self.check_registered(peer, local.bytes())?;
        if !local.bytes().is_empty() {
            self.check_key(peer, remote)?;
        }
        if local.bytes().len() <= self.limits.packed_len {
            self.check_pages(peer, local)?;
        }
        Ok(local.bytes().len() as u64)
    }

    /// Starts a transfer of a registered buffer.
    pub fn post_direct(
        &self,
        peer: Rank,
        local: Local,
        remote: Remote,
    ) -> Result<RequestId, Error> {
        let size = self.check_piece(peer, local, remote)?;
        self.issue(peer, Request::awaiting(Class::Transfer, 0, size), |state, serial| {
            self.transfer(state, local, remote, Then::Request(serial))
        })
    }

    /// Starts the transfers of several registered buffers, in order, under one request. If any is
    /// not registered, none starts.
    pub fn post_vectored(
        &self,
        peer: Rank,
        pieces: &[(Local, Remote)],
    ) -> Result<RequestId, Error> {
        let add = |total: u64, &(local, remote): &(Local, Remote)| {
            self.check_piece(peer, local, remote).map(|len| total.saturating_add(len))
        };
        let request = Request::awaiting(Class::Transfer, 0, pieces.iter().try_fold(0, add)?);
        let operations = pieces.iter().filter_map(|&(local, remote)| match local {
            Local::Put(data) if data.is_empty() => None,
            Local::Get(into) if into.is_empty() => Some(Operation::FLUSH),
            Local::Put(data) if data.len() <= self.limits.packed_len => {
                Some(Operation::Packed { data, to: remote, record: None })
            }
            _ => Some(Operation::Transfer { local, remote, record: None }),
        });
        let (count, packed) =
            (operations.clone().count(), operations.clone().map(|it| it.packed_len()).sum());
        // The one more ends here, so that a request with no pieces ends too.
        self.issue(
            peer,
            Request { pending: count as u32 + 1, parts: count as u32, ..request },
            |state, serial| {
                state.transport(&self.host)?;
                state.books.pipeline.reserve(count, packed)?;
                operations.for_each(|operation| {
                    state.books.pipeline.enqueue(&operation, Then::Request(serial))
                });
                state.books.succeed(Then::Request(serial));
                state.activity.in_place =
                    state.link().is_some_and(|link| pieces.iter().all(|&(_, at)| link.maps(at)));
                state.follow_up();
                Ok(())
            },
        )
    }

    /// Withdraws and releases a request of which the transport has been given nothing.
    pub fn cancel(&self, id: RequestId) -> Result<(), Error> {
        if self.cancel_collective(id) {
            return Ok(());
        }
        let state = &mut *self.lock_request(id)?;
        let (books, serial) = (&mut state.books, id.serial());
        let request = books.requests.get(serial).filter(|request| request.phase != Phase::Released);
        let request = request.ok_or(id.error("has been released, or was never issued"))?;
        let unstarted =
            books.pipeline.count_unstarted(serial)? + books.allowance.count_unstarted(serial)?;
        let too_late = |progress| Error::TooLate { request: id.0, progress };
        match request {
            Request { handle: Some(_), .. } => {
                return Err(id.error("answers a peer's offer, so only its FIN can end it"));
            }
            Request { pending: 0, .. } => return Err(too_late("ended already")),
            _ if request.parts as usize > unstarted => {
                return Err(too_late("begun"));
            }
            _ => {}
        }
        (0..books.pipeline.withdraw(serial)?).for_each(|_| books.allowance.refund());
        books.allowance.withdraw(serial)?;
        books.requests.withdraw(serial);
        state.follow_up();
        Ok(())
    }
}
