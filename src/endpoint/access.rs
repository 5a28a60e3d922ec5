//! Reading and writing the peer's windows: posting a transfer, waiting for it, and cancelling it.
//!
//! A blocking call posts its transfer like any other, and then waits for it.

use std::sync::Arc;
use std::time::Duration;

use super::session::{Session, Token};
use super::transfers::{Description, Mode, Outcome, TransferId};
use super::{Connection, Endpoint, Error, Window};
use crate::error::{self, Fault, Refusal};
use crate::memory::Remote;
use crate::rma::{Access, Handler, Piece, PieceMap, Pieces};
use crate::transport::Local;

/// The link moves a plain put or get for as long as its channel has room, and the endpoint's other
/// calls wait meanwhile. So a longer one goes as pieces, which move in steps.
const LONGEST_PLAIN: usize = 1 << 20;

/// From this length on, a posted transfer is worth waking the progress thread for.
const WORTH_WAKING: usize = 64 << 10;

/// A read or a write that has been checked against its buffer and its window.
pub struct Request {
    route: Route,
    is_read: bool,
    len: usize,
}

enum Route {
    /// It has no bytes, and is not sent.
    Empty,
    Plain(Local, Remote),
    Pieces(Arc<Pieces>),
}

impl Request {
    /// For all of `local`, and as many bytes of `window` from byte `at` on. It cannot be posted.
    fn contiguous(local: Local, window: Window, at: u64) -> Result<Self, Error> {
        let (len, is_read) = (local.bytes().len(), matches!(local, Local::Get(_)));
        let (size, length) = (len as u64, window.reach());
        if at.checked_add(size).is_none_or(|end| end > length) {
            return Err(Error::PastTheEnd { size, at, what: "window", length });
        }
        let route = match len {
            0 => Route::Empty,
            1..=LONGEST_PLAIN => Route::Plain(local, window.place(at)),
            _ => {
                let whole = Piece { local: 0, remote: at, size };
                return Self::scattered(local, window, PieceMap::listed([whole].into_iter())?);
            }
        };
        Ok(Self { route, is_read, len })
    }

    /// For the pieces of `map`, whose offsets count from the starts of `local` and `window`.
    pub fn scattered(local: Local, window: Window, map: PieceMap) -> Result<Self, Error> {
        let (len, is_read) = (map.len(), matches!(local, Local::Get(_)));
        let route = match map.is_empty() {
            true => Route::Empty,
            false => Route::Pieces(Pieces::within(map, local, window.place(0), window.reach())?),
        };
        Ok(Self { route, is_read, len })
    }
}

impl Endpoint {
    /// Reads or writes the peer's `window` from byte `at` on, and returns when that is done.
    pub fn transfer(&self, local: Local, window: Window, at: u64) -> Result<(), Error> {
        self.carry_out(&Request::contiguous(local, window, at)?)
    }

    /// Posts `request` and waits for it. If nothing moves for the timeout, the connection ends.
    pub fn carry_out(&self, request: &Request) -> Result<(), Error> {
        // An adapter shows no progress until a whole transfer is done.
        let patience = self.timeout + Duration::from_secs(request.len as u64 >> 20);
        let mut begun = None;
        let ended = self.wait_for_peer(patience, |connection| {
            if begun.is_none() && !connection.session.must_hold_back(request) {
                match connection.begin(request, Mode::Blocking) {
                    Ok(id) => begun = Some(id),
                    Err(error) => return Some(Err(error)),
                }
            }
            let result = connection.session.result_of(begun?, Mode::Blocking)?;
            connection.session.transfers.forget(begun.take()?, Mode::Blocking);
            Some(result)
        });
        // It is left only if the time has run out, and the end of the connection has then ended it.
        begun.into_iter().for_each(|id| self.lock().session.transfers.forget(id, Mode::Blocking));
        ended
    }

    /// Starts `request`, and does not wait. The transfer is kept until it is [forgotten](Self::forget).
    pub fn post(&self, request: &Request) -> Result<TransferId, Error> {
        let id = self.lock().begin(request, Mode::Posted)?;
        if request.len >= WORTH_WAKING {
            self.hand_over();
        }
        Ok(id)
    }

    /// The result of a posted transfer, unless it is still under way after `timeout`.
    pub fn await_transfer(
        &self,
        id: TransferId,
        timeout: Option<Duration>,
    ) -> Option<Result<(), Error>> {
        let attempt = |connection: &mut Connection| connection.session.result_of(id, Mode::Posted);
        // A program that tests now and then is not polling, and needs the progress thread.
        if timeout == Some(Duration::ZERO) {
            self.look(attempt)
        } else {
            self.wait(timeout, attempt)
        }
    }

    /// Ends a posted transfer, if it has not ended. Its buffer is not touched afterwards.
    ///
    /// It waits only for work that an adapter has been given, which needs no process at the other
    /// end. If the path is down, the adapter fails that work and the connection ends.
    pub fn cancel(&self, id: TransferId) -> Result<(), Error> {
        let ended = self.wait(None, |Connection { link, session, has_changed, .. }| {
            let has_ended = session.transfers.cancel(id, |pieces| link.is_using(pieces));
            // Another thread may be waiting for it.
            *has_changed |= has_ended == Ok(true);
            has_ended.map(|has_ended| has_ended.then_some(())).transpose()
        });
        ended.expect("only a time-out gives nothing")
    }

    /// Drops what is kept of a posted transfer that has ended.
    pub fn forget(&self, id: TransferId) {
        self.lock().session.transfers.forget(id, Mode::Posted);
    }
}

impl Session {
    /// Whether a blocking call must wait before it posts `request`, because of `max_reads`.
    fn must_hold_back(&self, request: &Request) -> bool {
        request.is_read
            && request.len > 0
            && self.transfers.blocking_reads >= self.terms.reads.into()
            && self.obstacle().is_none()
    }

    /// The result of a transfer, unless it is under way.
    fn result_of(&mut self, id: TransferId, mode: Mode) -> Option<Result<(), Error>> {
        let outcome = self.transfers.outcome(id, mode).transpose()?;
        Some(outcome.and_then(|outcome| match outcome {
            Outcome::Done => Ok(()),
            Outcome::Cancelled => Err(Error::Cancelled),
            // The peer's goodbye may still be behind messages, so the connection is left to end then.
            Outcome::Failed(Fault::Refused(Refusal::Closing)) => {
                Err(self.obstacle().unwrap_or(Error::Ended(Fault::Left)))
            }
            Outcome::Failed(Fault::Refused(refusal)) if !self.is_closing => {
                Err(Error::Refused(refusal))
            }
            Outcome::Failed(_) => Err(self.obstacle().unwrap_or(error::Error::OutOfMemory.into())),
        }))
    }
}

impl Connection {
    /// Gives `request` to the link.
    fn begin(&mut self, request: &Request, mode: Mode) -> Result<TransferId, Error> {
        let Self { link, session, has_changed, .. } = self;
        session.obstacle().map_or(Ok(()), Err)?;
        let (access, pieces) = match &request.route {
            Route::Empty => (None, None),
            &Route::Plain(local, remote) => (Some(Access::transfer(local, remote)), None),
            Route::Pieces(pieces) => (Some(Access::Pieces(pieces)), Some(pieces.clone())),
        };
        let id = session.transfers.add(Description { is_read: request.is_read, mode, pieces })?;
        match access.map(|access| link.post(access.into(), Token::Transfer(id), session)) {
            Some(Ok(())) => link.flush(),
            ended => session.completed(Token::Transfer(id), ended.unwrap_or(Ok(()))),
        }
        *has_changed = true;
        Ok(id)
    }
}
