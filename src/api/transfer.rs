//! Reads and writes of the peer's windows, blocking and posted.

use std::fmt;
use std::time::Duration;

use super::job::output;
use super::memory::without_unwinding;
use super::process::{ProcessLocal, inside_call};
use super::{Buffer, Endpoint, Error, RemoteWindow, Result, bounded};
use crate::endpoint::{self, Request, TransferId};
use crate::rma::{Piece, PieceMap};
use crate::sys::bytes::Source;
use crate::transport::Local;

fn request(local: Local, window: &RemoteWindow, pieces: &[Piece]) -> Result<Request> {
    let map = PieceMap::listed(pieces.iter().copied()).map_err(Error::of_job)?;
    Request::scattered(local, window.0, map).map_err(Error::of_endpoint)
}

/// # Safety
/// The transfer must end before `from` does.
unsafe fn input(from: &[u8]) -> Source<'static> {
    // SAFETY: the caller's condition.
    unsafe { Source::new(from.as_ptr().expose_provenance(), from.len()) }
}

impl Endpoint {
    /// Fills `into` from the peer's `window`, from its byte `offset` on.
    ///
    /// An access that the window does not allow is [`Refused`](crate::ErrorKind::Refused). If
    /// nothing moves for the options' timeout, the connection ends.
    pub fn read(&self, window: &RemoteWindow, offset: u64, into: &mut [u8]) -> Result<()> {
        // SAFETY: a blocking transfer has ended when its call returns.
        let local = Local::Get(unsafe { output(into) });
        self.call(|inner| without_unwinding(|| inner.transfer(local, window.0, offset)))
    }

    /// Writes `from` into the peer's `window`, from its byte `offset` on, and returns once the bytes
    /// are there. It is otherwise like [`read`](Self::read).
    pub fn write(&self, window: &RemoteWindow, offset: u64, from: &[u8]) -> Result<()> {
        // SAFETY: a blocking transfer has ended when its call returns.
        let local = Local::Put(unsafe { input(from) });
        self.call(|inner| without_unwinding(|| inner.transfer(local, window.0, offset)))
    }

    /// [`read`](Self::read) for any number of `pieces`, whose offsets count from the starts of `into`
    /// and `window`. All are checked before any moves. Where they overlap in `into`, the later wins.
    pub fn read_pieces(
        &self,
        window: &RemoteWindow,
        into: &mut [u8],
        pieces: &[Piece],
    ) -> Result<()> {
        // SAFETY: a blocking transfer has ended when its call returns.
        let request = request(Local::Get(unsafe { output(into) }), window, pieces)?;
        self.call(|inner| without_unwinding(|| inner.carry_out(&request)))
    }

    /// The same for [`write`](Self::write).
    pub fn write_pieces(&self, window: &RemoteWindow, from: &[u8], pieces: &[Piece]) -> Result<()> {
        // SAFETY: a blocking transfer has ended when its call returns.
        let request = request(Local::Put(unsafe { input(from) }), window, pieces)?;
        self.call(|inner| without_unwinding(|| inner.carry_out(&request)))
    }

    /// Starts what [`read_pieces`](Self::read_pieces) does, and returns without waiting. The
    /// transfer needs no further call to go on.
    pub fn post_read(
        &self,
        window: &RemoteWindow,
        into: &Buffer,
        pieces: &[Piece],
    ) -> Result<Transfer> {
        // SAFETY: the transfer keeps the buffer until it has ended.
        self.post(&request(Local::Get(unsafe { into.bytes(true) }?), window, pieces)?, into)
    }

    /// The same for [`write_pieces`](Self::write_pieces).
    pub fn post_write(
        &self,
        window: &RemoteWindow,
        from: &Buffer,
        pieces: &[Piece],
    ) -> Result<Transfer> {
        // SAFETY: the transfer keeps the buffer until it has ended.
        let bytes = unsafe { from.bytes(false) }?.as_source();
        self.post(&request(Local::Put(bytes), window, pieces)?, from)
    }

    fn post(&self, request: &Request, buffer: &Buffer) -> Result<Transfer> {
        self.inner.call(|inner| {
            let id = without_unwinding(|| inner.post(request)).map_err(Error::of_endpoint)?;
            Ok(Transfer { endpoint: ProcessLocal::new(inner.clone()), id, _buffer: buffer.clone() })
        })
    }
}

/// A read or a write that has been posted. It keeps its [`Buffer`], and dropping it
/// [cancels](Self::cancel) it.
///
/// No timer ends it while the peer is only slow or stopped. It fails when the connection ends. Its
/// result can be asked for any number of times, by any thread.
#[must_use = "dropping a transfer cancels it"]
pub struct Transfer {
    endpoint: ProcessLocal<endpoint::Endpoint>,
    id: TransferId,
    _buffer: Buffer,
}

impl Transfer {
    /// Whether all its bytes have landed. An error says why they never will.
    pub fn test(&self) -> Result<bool> {
        self.endpoint.call(|it| {
            let result = it.await_transfer(self.id, Some(Duration::ZERO)).transpose();
            result.map(|done| done.is_some()).map_err(Error::of_endpoint)
        })
    }

    /// Waits until all its bytes have landed, for ever if there is no `timeout`. After
    /// [`TimedOut`](crate::ErrorKind::TimedOut) it is still under way. After any other error it has
    /// ended.
    pub fn wait(&self, timeout: Option<Duration>) -> Result<()> {
        self.endpoint.call(|it| {
            let result = it.await_transfer(self.id, bounded(timeout));
            result.unwrap_or(Err(endpoint::Error::TRANSFER_TIMED_OUT)).map_err(Error::of_endpoint)
        })
    }

    /// Ends it, if it has not ended. Its result is then [`Cancelled`](crate::ErrorKind::Cancelled),
    /// and any part of it may have been done.
    ///
    /// Once this has returned, the buffer is not touched again. It does not wait for the peer's
    /// process, and the connection carries on.
    pub fn cancel(&self) {
        // It fails only in the child of a `fork`, where nothing is under way.
        let _ = self.endpoint.call(|it| Ok(without_unwinding(|| it.cancel(self.id))));
    }
}

impl Drop for Transfer {
    fn drop(&mut self) {
        self.cancel();
        if let Ok(endpoint) = self.endpoint.get() {
            inside_call(|| endpoint.forget(self.id));
        }
    }
}

impl fmt::Debug for Transfer {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.debug_struct("Transfer").finish_non_exhaustive()
    }
}
