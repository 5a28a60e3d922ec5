//! What a connection needs of the link that carries it.

use super::Error;
use super::window::Window;
use crate::error::{Fault, Refusal};
use crate::memory::{Loan, Permission};
use crate::sys::bytes::Destination;
use crate::transport::{Admission, Operation, Sink};

/// What a link needs before it can do more.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Need {
    /// News, on the socket or the adapter's alarm.
    News,
    /// That, or room in the socket.
    Room,
    /// Only another poll.
    Poll,
    /// Something that no descriptor shows, such as memory. It is asked again after a nap.
    Time,
}

/// A link, and the loans through it. Once it is dropped it touches no memory.
pub trait Carrier: Send {
    /// As [`Link::submit`](crate::transport::Link::submit).
    fn submit(&mut self, operation: &Operation<'_>) -> Result<Admission, Refusal>;

    /// As [`Link::poll`](crate::transport::Link::poll).
    fn poll(&mut self, sink: &mut dyn Sink) -> Result<bool, Fault>;

    /// As [`Link::flush`](crate::transport::Link::flush).
    fn flush(&mut self) -> bool;

    /// Sends what it has taken, and receives nothing.
    fn send_only(&mut self) -> bool {
        false
    }

    /// The position after the last operation that it has taken. Positions only rise.
    fn position(&self) -> u64;

    /// The position up to which the peer's host is known to have everything. It may lag until it is
    /// asked again.
    fn acknowledged(&mut self) -> u64;

    /// How much has come in, in the units of positions.
    fn received(&self) -> u64;

    /// Ends the peer's use of every window and writes no more into the buffers of reads, if that
    /// can be done without losing messages. Otherwise dropping it does so.
    fn release_memory(&mut self) {}

    /// Prepares for a sleep, after a poll that moved nothing.
    fn rest(&mut self) -> Need;

    /// Lends `bytes`, which are not empty, under a token of its own or else under this one.
    /// Gives nothing if that is in use.
    fn lend(
        &mut self,
        bytes: Destination<'static>,
        permission: Permission,
        token: u32,
    ) -> Result<Option<(Window, Option<Loan>)>, Error>;

    /// An answer is overdue.
    fn nudge(&mut self) {}

    /// Says, once, that the pending loan has taken effect.
    fn take_lent(&mut self) -> bool {
        false
    }

    /// Does its part of a revocation. Dropping the loan does the rest.
    fn revoke(&mut self, window: Window) {
        let _ = window;
    }
}
