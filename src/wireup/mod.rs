//! Making connections, and noticing their end.
//!
//! Every socket that the library opens goes through the same steps. An [`Acceptor`] or a dialer
//! makes it, and a handshake proves a secret over it. The start-up exchange stops there. For a rank
//! or an endpoint, [`Wireup`] goes on to negotiate a channel, and keeps the socket: its closing
//! tells of the peer's end. A process that closes it for any other reason says so first.
//!
//! The progress thread does all this, so no post waits for a handshake.

#![forbid(unsafe_code)]

mod acceptor;
mod address;
mod blocking_dial;
mod dial_schedule;
mod dialer;
mod handshake;
mod manager;
mod message;
mod negotiation;
mod network;
mod socket;
mod stall_detector;
mod timers;

use std::ffi::CStr;
use std::io;
use std::net::SocketAddr;
use std::os::fd::AsFd;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

pub use self::acceptor::{Acceptor, Admission, Arrival, Rejection};
pub use self::address::{Address, Callers, PortChoice, RankSockets, bind_unix_socket, unix_name};
pub use self::blocking_dial::{DialFailure, dial_blocking};
pub use self::dialer::Target;
pub use self::handshake::{Authenticated, Credentials};
pub use self::manager::{ListenerId, Wireup};
pub use self::negotiation::{Plan, Role};
pub use self::network::{Likelihood, Network, Route};
use crate::PeerId;
use crate::error::{Fault, OsError};
use crate::settings::TransportKind;
use crate::sys::poller::Poller;
use crate::transport::{AnyChannel, PollSet, Signal, Transport};

/// The callbacks by which a [`Wireup`] reports on its connections. Its methods run while the
/// [`Wireup`] is locked.
pub trait Subscriber {
    /// Says which peer a caller is, and how to connect it, unless it is to be turned away.
    fn admit(&self, listener: ListenerId, caller: &Authenticated) -> Option<(PeerId, Plan)>;

    /// Returns the signal and the poll set for a new channel of `transport` to `peer`.
    fn prepare(
        &self,
        peer: PeerId,
        transport: &Arc<dyn Transport>,
    ) -> Result<(Arc<Signal>, Option<Arc<PollSet>>), Fault>;

    /// There is a channel to `peer`, which `is_local` if it came by a Unix socket.
    fn connected(&self, peer: PeerId, channel: AnyChannel, is_local: bool);

    /// The channel to `peer` is to be replaced, and must be dropped. Says how many of the peer's
    /// frames have been applied, which stays so until the new one is given. If it cannot be dropped
    /// yet, this is asked again.
    fn suspend(&self, peer: PeerId) -> Option<u64>;

    /// [`connected`](Self::connected) for the new channel. The peer has `applied` so many frames.
    fn resume(&self, peer: PeerId, channel: AnyChannel, is_local: bool, applied: u64);

    /// There is no channel to `peer`, and none is being made. Unless the fault
    /// [is final](Fault::is_final), a rank may be connected again.
    fn disconnected(&self, peer: PeerId, fault: Fault);

    /// `peer` is giving its channel up, and has applied so many of our `frames`.
    fn applied(&self, peer: PeerId, frames: u64);

    /// The channel to `peer` is worth polling.
    fn doorbell(&self, peer: PeerId);

    /// Something has happened that may be worth a line in the log.
    fn notice(&self, notice: Notice);
}

/// See [`Subscriber::notice`].
pub enum Notice {
    /// A caller has been dropped. One on a Unix socket has no address.
    Rejected { listener: ListenerId, caller: Option<SocketAddr>, why: Rejection },
    /// The listener cannot accept connections for now.
    Shortage { listener: ListenerId, cause: OsError },
    /// Something at `address` has accepted a call, and said nothing for the timeout.
    Unanswered { peer: PeerId, address: SocketAddr },
    /// Several addresses were tried for the whole timeout, with these results.
    Unreachable { peer: PeerId, account: String },
    /// A path of a transport has been given up, and the transport too unless it `has_next`. `path`
    /// names the two ends.
    TransportFailed {
        peer: PeerId,
        kind: TransportKind,
        path: Option<String>,
        has_next: bool,
        why: Fault,
    },
    /// A channel has been replaced by one of this `transport`, whose path is `now` as given. If it
    /// was at this end that the old one failed, there is its fault and its path.
    Replaced {
        peer: PeerId,
        failure: Option<(Fault, Option<String>)>,
        transport: &'static CStr,
        now: String,
    },
}

/// A poller, and the numbers by which it reports sockets. None is used twice.
#[derive(Clone)]
pub struct Tokens(Arc<Poller>, Arc<AtomicU64>);

impl Tokens {
    /// The tokens from `first` on.
    pub fn new(poller: Arc<Poller>, first: u64) -> Self {
        Self(poller, Arc::new(AtomicU64::new(first)))
    }

    fn poller(&self) -> &Poller {
        &self.0
    }

    /// Has the poller report `socket` by a new token.
    fn watch(&self, socket: impl AsFd) -> io::Result<u64> {
        let token = self.1.fetch_add(1, Relaxed);
        self.0.add(socket, token).map(|()| token)
    }
}
