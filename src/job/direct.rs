//! Transfers that the target is not told of, and withdrawing a request that has not begun.

use std::iter;
use std::ops::Range;
use std::sync::Arc;

use super::completion::{access_of, check_key};
use super::message;
use super::requests::{Class, Phase, Request, RequestId};
use super::session::{Continuation, Session};
use super::{Connection, Job};
use crate::Rank;
use crate::error::Error;
use crate::memory::{Extent, Remote};
use crate::rma::{Access, Operation, Pieces, Queued};
use crate::sys::bytes::Source;
use crate::transport::Local;

impl Session {
    /// Fails unless `bytes` are registered. The registry's index has one lock, which threads that
    /// post to different peers should not meet at, so each session remembers a few keys.
    pub(super) fn check_registered(&mut self, bytes: Source<'_>) -> Result<(), Error> {
        let extent = Extent::new(bytes.address() as u64, bytes.len() as u64)?;
        if !self.recent_keys.iter().any(|&key| self.registry.covers(key, extent)) {
            let found = self.registry.lookup(extent)?.key().fingerprint();
            self.recent_keys.rotate_right(1);
            self.recent_keys[0] = found;
        }
        Ok(())
    }
}

impl Connection {
    /// Gives its length.
    fn check_piece(&mut self, local: Local, remote: Remote) -> Result<u64, Error> {
        let bytes = local.bytes();
        self.session.check_registered(bytes)?;
        if !bytes.is_empty() {
            check_key(self.peer, remote)?;
        }
        Ok(bytes.len() as u64)
    }
}

impl Job {
    /// Starts a transfer of a registered buffer.
    pub fn post_direct(
        &self,
        peer: Rank,
        local: Local,
        remote: Remote,
    ) -> Result<RequestId, Error> {
        let connection = &mut *self.worker.lock(peer);
        let request = Request::awaiting(Class::Transfer, 0, connection.check_piece(local, remote)?);
        connection.reopen()?;
        connection.issue(request, |it, serial| {
            it.post_access(access_of(local, remote), Continuation::Request(serial))
        })
    }

    /// Starts the transfers of several registered buffers, in order, under one request. If any is
    /// not registered, none starts. Each of the `runs` takes the place of a range of them.
    pub fn post_vectored(
        &self,
        peer: Rank,
        pieces: &[(Local, Remote)],
        runs: &[(Range<usize>, Arc<Pieces>)],
    ) -> Result<RequestId, Error> {
        let connection = &mut *self.worker.lock(peer);
        let size = pieces.iter().try_fold(0, |total: u64, &(local, remote)| {
            connection.check_piece(local, remote).map(|len| total.saturating_add(len))
        })?;
        let starts = iter::once(0).chain(runs.iter().map(|(range, _)| range.end));
        let ends = runs.iter().map(|(range, run)| (range.start, Some(Access::Pieces(run))));
        let accesses =
            starts.zip(ends.chain([(pieces.len(), None)])).flat_map(|(start, (end, run))| {
                pieces[start..end]
                    .iter()
                    .map(|&(local, remote)| access_of(local, remote))
                    .chain(run)
            });
        let accesses = accesses.filter(|access| !matches!(access, Access::None));
        let parts = accesses.clone().count() as u32;
        // The one more ends below, so that a request with no pieces ends too.
        let request =
            Request { pending: parts + 1, parts, ..Request::awaiting(Class::Transfer, 0, size) };
        connection.reopen()?;
        connection.issue(request, |connection, serial| {
            connection.open()?;
            connection.link.reserve(parts as usize).map_err(|_| Error::OutOfMemory)?;
            for access in accesses {
                connection.link.push(Queued {
                    operation: Operation::from(access)
                        .into_owned()
                        .expect("it has nothing to copy"),
                    token: Continuation::Request(serial),
                });
            }
            connection.complete_now(Continuation::Request(serial));
            Ok(())
        })
    }

    /// Withdraws and releases a request of which the transport has been given nothing.
    pub fn cancel(&self, id: RequestId) -> Result<(), Error> {
        if self.cancel_collective(id) {
            return Ok(());
        }
        let connection = &mut *self.lock_request(id)?;
        let (Connection { link, session, .. }, serial) = (&mut *connection, id.serial());
        let request = session.requests.get(serial).filter(|it| it.phase != Phase::Released);
        let request = request.ok_or(id.error("has been released, or was never issued"))?;
        let queued = link.unstarted(serial).map_err(|_| Error::OutOfMemory)?;
        let held = session.sender.find(serial).map_err(|_| Error::OutOfMemory)?;
        let too_late = |progress| Err(Error::TooLate { request: id.0, progress });
        match request {
            Request { handle: Some(_), .. } => {
                return Err(id.error("answers a peer's offer, so only its FIN can end it"));
            }
            Request { pending: 0, .. } => return too_late("ended already"),
            _ if request.parts as usize > queued.clone().count() + held.iter().count() => {
                return too_late("begun");
            }
            _ => {}
        }
        for kind in queued.filter_map(|position| {
            link.withdraw(position).operation.get().message.map(|it| it.kind)
        }) {
            session.sender.refund(message::charge_of(kind, 0).lane);
        }
        held.into_iter().for_each(|(lane, position)| drop(session.sender.withdraw(lane, position)));
        session.requests.withdraw(serial);
        connection.send_due();
        Ok(())
    }
}
