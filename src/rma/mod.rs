//! Remote memory access, written once for every transport and every client.
//!
//! A [`Link`] turns operations into frames or direct transfers, keeps their order, and applies the
//! peer's. A [`Worker`] holds the links to all peers, polls them, and runs the progress thread. What
//! the messages mean, and what a completion is reported as, is the business of a [`Client`]: a job,
//! or the endpoints.

#![forbid(unsafe_code)]

mod active_set;
mod atomic;
mod connection;
mod counters;
mod credits;
mod crowding;
mod inspection;
mod link;
mod operation;
mod peer;
mod pieces;
mod progress;
mod queue;
mod ready_fd;
mod status_fd;
#[cfg(test)]
mod tests;
mod wait;
mod wakeup;
mod worker;

use std::time::Duration;

pub use self::atomic::{AtomicOp, WordOp, store_fetched};
pub use self::connection::{Connection, Session};
pub use self::counters::{ByteCounts, Counters};
pub use self::credits::{CreditReturn, Credits};
pub use self::crowding::Crowding;
pub use self::inspection::{INSPECTION_SOCKET, MOST_LISTED, PAGE_LEN, Page};
pub use self::link::{Body, Cases, Handler, Link, Payload, Received, Status, payload_of};
pub use self::operation::{Access, Data, Message, Operation, OwnedOperation};
pub use self::peer::{Change, Locked, Peer, set_began_unwinding};
pub use self::pieces::{MOST_DIMENSIONS, MOST_PIECES, Piece, PieceMap, Pieces, Stride};
pub use self::progress::{start_progress_thread, with_wireup};
pub use self::queue::{Queue, Queued, Token};
pub use self::ready_fd::ReadyFd;
pub use self::wait::{LONGEST_SLEEP, is_between_polls, poll_until, poll_until_every};
pub use self::wakeup::Wakeup;
pub use self::worker::Worker;
use crate::PeerId;
use crate::wireup::{Authenticated, ListenerId, Notice, Plan, Wireup};

/// The owner of a [`Worker`].
pub trait Client: Send + Sync + Sized + 'static {
    /// What it keeps for each peer.
    type Session: Session;

    /// Its worker.
    fn worker(&self) -> &Worker<Self::Session>;

    /// Has `wireup` dial a peer whose connection has been asked for.
    fn dial(&self, _peer: PeerId, _wireup: &mut Wireup) {}

    /// See [`Subscriber::admit`](crate::wireup::Subscriber::admit).
    fn admit(&self, listener: ListenerId, caller: &Authenticated) -> Option<(PeerId, Plan)>;

    /// A `connection` has got its channel, to a peer that `is_local` if it came by a Unix socket.
    fn connected(&self, connection: &mut Connection<Self::Session>, is_local: bool);

    /// See [`Subscriber::notice`](crate::wireup::Subscriber::notice).
    fn notice(&self, notice: Notice);

    /// Does any work of its own that polling has made possible, and says whether there was some.
    /// Unless it `is_thorough`, it may leave that to another thread that is at it.
    fn advance(&self, _is_thorough: bool) -> bool {
        false
    }

    /// Looks at whatever is waiting for a peer, and says whether anything is. The progress thread
    /// calls this once in each [period](Self::review_period), for as long as that is so.
    fn review(&self) -> bool;

    /// See [`review`](Self::review).
    fn review_period(&self) -> Duration;

    /// Tells `photon-info --pid` what it is, and what waits that concerns no one peer.
    fn describe(&self, page: &mut Page);

    /// Names the peer of a `connection` there, and lists what waits at it. Says whether it has, which
    /// it need not for a connection that is not in use.
    fn describe_peer(&self, connection: &Connection<Self::Session>, page: &mut Page) -> bool;

    /// Does what could not be done under a lock. The progress thread calls this before each wait.
    fn run_deferred(&self) {}

    /// Polls each link that is due, unless another thread has it. Says whether anything moved.
    #[inline]
    fn progress(&self) -> bool {
        self.worker().poll_links(false) | self.advance(false)
    }
}
