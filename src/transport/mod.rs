//! The ways to reach a peer, each a plain channel for frames.
//!
//! A [`Transport`] makes a [`Channel`] to each peer that is in use. A channel delivers frames
//! reliably and in order, and says in its [`Capabilities`] what else it can do. It knows nothing of
//! what frames mean: that is written once, in [`rma`](crate::rma).

pub mod adapter;
mod channel;
mod dispatch;
pub mod fabric;
mod finding;
pub mod in_memory;
mod locality;
mod poll_set;
pub mod rails;
mod selection;
mod set;
pub mod shm;
mod signal;
mod survey;
pub mod tcp;
#[cfg(feature = "verbs")]
pub mod verbs;

use std::any::Any;
use std::ffi::{CStr, CString};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::os::fd::BorrowedFd;
use std::sync::Arc;
use std::time::Duration;

use rustix::process::Pid;

pub use self::channel::{
    Capabilities, Channel, Costs, Frame, Header, LAST_WORD, Local, MOST_BODY_PARTS, NO_PULLS,
    Reach, TransferEnd, WireHeader, next_piece,
};
pub use self::dispatch::AnyChannel;
pub use self::finding::{Finding, Obstacle};
pub use self::locality::Locality;
pub use self::poll_set::PollSet;
pub use self::selection::{Placement, Selection, SharedAdapter};
pub use self::set::Transports;
pub use self::signal::Signal;
pub use self::survey::survey;
use crate::PeerId;
use crate::error::Fault;
use crate::settings::TransportKind;
use crate::sys::stream::Stream;
use crate::sys::unix::Descriptors;

/// One way of reaching peers.
///
/// Only a transport whose channels share a queue needs the methods that have a default.
pub trait Transport: Any + Send + Sync {
    /// Which one it is.
    fn kind(&self) -> TransportKind;

    /// What it sends through.
    fn device(&self) -> Device;

    /// The socket that each of its channels needs.
    fn socket_need(&self) -> SocketNeed {
        SocketNeed::None
    }

    /// How many paths wire-up is to try, one after another, before it gives the transport up.
    fn paths(&self) -> u8 {
        1
    }

    /// Makes our end of a channel.
    fn prepare(self: Arc<Self>, setup: Setup) -> Result<Box<dyn Connecting>, Fault>;

    /// Names the peers whose channels have become ready without anybody watching their signals.
    /// Says whether it may have raised a signal that is watched.
    fn poll(&self, _ready: &mut dyn FnMut(PeerId)) -> bool {
        false
    }

    /// Shows each channel all that has arrived for it, after any other thread that is doing so.
    fn catch_up(&self) {}

    /// [`catch_up`](Self::catch_up) for a caller that must not wait. Says whether it could.
    fn try_catch_up(&self) -> bool {
        true
    }

    /// Tells peers and devices who is polling. Going to sleep includes a full fence, and the caller
    /// polls once more after it.
    fn set_attention(&self, _: Attention) {}

    /// Becomes readable when the sleeping progress thread should poll.
    fn event_fd(&self) -> Option<BorrowedFd<'_>> {
        None
    }

    /// Makes the event descriptor unreadable again.
    fn clear_event_fd(&self) {}

    /// The process is exiting, and the libraries that it uses are about to take themselves apart.
    /// Other threads may still call the transport.
    fn halt(&self) {}
}

/// Our end of a channel that is being connected. Wire-up carries each end's description to the other.
pub trait Connecting: Send {
    /// What the peer needs to know, and the descriptors that it needs to have.
    fn describe(&self) -> (&[u8], Vec<BorrowedFd<'_>>) {
        (&[], Vec::new())
    }

    /// Takes the peer's description. The end that listened describes its own end after this, and
    /// the end that dialed before.
    fn join(&mut self, _theirs: &[u8], _: Descriptors) -> Result<(), Fault> {
        Ok(())
    }

    /// The channel, once the path is known to work. It is asked again and again until then.
    fn complete(&mut self) -> Result<Option<AnyChannel>, Fault>;

    /// Whether the dialer will try another [path](Transport::paths) if this one fails.
    fn has_next_path(&self) -> bool {
        false
    }

    /// Allows the trial of the path at most so long. It comes before [`join`](Self::join).
    fn limit_trial(&mut self, _: Duration) {}

    /// The addresses of the two ends, for a message, if they are not those of a socket.
    fn path(&self) -> Option<String> {
        None
    }
}

/// The socket that wire-up must provide for a channel.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SocketNeed {
    /// None.
    None,
    /// The control socket must be a Unix socket, which passes descriptors and proves that the peer
    /// is on this host.
    Local,
    /// A connected socket that is the channel's alone to read and write.
    Data,
}

/// Has a peer's wire-up raise the signal at its end of a channel. It costs a system call.
pub type WakePeer = Arc<dyn Fn() + Send + Sync>;

/// What a transport is told in order to make a channel.
pub struct Setup {
    /// The peer, as [`Transport::poll`] is to name it.
    pub peer: PeerId,
    /// How the channel shows that it is worth polling.
    pub signal: Arc<Signal>,
    /// Watches a descriptor for the channel. A transport with an event descriptor of its own gets
    /// none.
    pub poll_set: Option<Arc<PollSet>>,
    /// Whether this end opened the connection.
    pub dialed: bool,
    /// Which of the transport's [paths](Transport::paths) the dialer is trying.
    pub path: u8,
    /// The peer's process, if it is visible from here.
    pub process: Option<Pid>,
    /// The address at which the peer has reached us, unless it came by a Unix socket.
    pub local_address: Option<IpAddr>,
    /// How long the path gets to show that it works.
    pub trial: Duration,
    /// For [`SocketNeed::Data`].
    pub data_socket: Option<Arc<Stream>>,
    /// Whether wire-up has a socket of its own that will tell how the peer has ended.
    pub has_control_socket: bool,
    /// See [`WakePeer`].
    pub wake_peer: WakePeer,
}

/// Who is polling a worker's channels.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Attention {
    /// The application, so asking this process for help costs it nothing.
    Application,
    /// The progress thread, on the application's processor time.
    Background,
    /// Nobody: an arrival must make [`Transport::event_fd`] readable.
    Asleep,
}

/// What `photon_get_dev_name` and `photon_get_dev_addr` say of a transport.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Device {
    /// The adapter or the interface.
    pub name: CString,
    /// Its IPv4 address, if it has one.
    pub ipv4: Option<Ipv4Addr>,
    /// Its GID, or its IP address in that form.
    pub gid: Ipv6Addr,
}

impl Device {
    /// That of a transport which never leaves the host.
    pub fn local(name: &CStr) -> Self {
        let ipv4 = Ipv4Addr::LOCALHOST;
        Self { name: name.into(), ipv4: Some(ipv4), gid: ipv4.to_ipv6_mapped() }
    }
}
