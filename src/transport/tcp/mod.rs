//! The transport that needs nothing but a socket.
//!
//! Each frame is its length, its header and its body. Short frames share system calls. A long body
//! is sent from where it lies, and received straight into its place.

mod channel;
mod inbox;
mod outbox;

use std::ffi::CString;
use std::net::IpAddr;
use std::sync::Arc;
use std::sync::atomic::AtomicU32;

use zerocopy::little_endian::U32;
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout, Unaligned};

use self::channel::TcpChannel;
use super::{AnyChannel, Connecting, Device, Setup, SocketNeed, Transport, WireHeader};
use crate::PeerId;
use crate::error::Fault;
use crate::settings::TransportKind;
use crate::sys::interfaces;

/// The longest body that arrives in one piece.
const FRAME_LEN: usize = 16 << 10;

/// The longest body of all. Acknowledgements and replies can pass only between frames.
const LONGEST_BODY: usize = 1 << 20;

/// What precedes a body. A change here needs a new [`WIRE_VERSION`](crate::WIRE_VERSION).
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
#[repr(C)]
struct Prefix {
    len: U32,
    header: WireHeader,
}

/// What a worker's TCP channels share.
pub struct Tcp {
    device: Device,
    /// The peer from which something last arrived.
    latest_sender: AtomicU32,
}

impl Tcp {
    /// The transport of a host whose best `interface` has this `address`.
    pub fn new(interface: &str, address: IpAddr) -> Self {
        let (name, gid) =
            (CString::new(interface).unwrap_or_default(), interfaces::as_ipv6(address));
        Self {
            device: Device { name, ipv4: gid.to_ipv4_mapped(), gid },
            latest_sender: AtomicU32::new(PeerId::MAX),
        }
    }
}

impl Transport for Tcp {
    fn kind(&self) -> TransportKind {
        TransportKind::Tcp
    }

    fn device(&self) -> Device {
        self.device.clone()
    }

    fn socket_need(&self) -> SocketNeed {
        SocketNeed::Data
    }

    fn prepare(self: Arc<Self>, setup: Setup) -> Result<Box<dyn Connecting>, Fault> {
        Ok(Box::new(Connected(Some(TcpChannel::new(self, setup)?))))
    }
}

/// Wire-up has proved the path already.
struct Connected(Option<TcpChannel>);

impl Connecting for Connected {
    fn complete(&mut self) -> Result<Option<AnyChannel>, Fault> {
        Ok(self.0.take().map(AnyChannel::new))
    }
}
