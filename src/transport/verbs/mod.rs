//! InfiniBand and RoCE, through libibverbs: an [`Adapter`] with a reliable queue pair for each
//! peer.

mod choice;
mod completions;
mod connection;
mod dedicated;
mod device;
mod domain;
mod iwarp;
mod library;
mod queue_pair;
mod rdma_cm;
mod requests;
mod setup;
mod silent_failures;
mod survey;
mod window;

use std::ffi::CString;
use std::net::IpAddr;
use std::os::fd::BorrowedFd;
use std::sync::Arc;
use std::time::Duration;

use self::choice::{Gid, Port};
use self::completions::Completions;
use self::connection::Connection;
pub use self::dedicated::DedicatedVerbs;
use self::domain::Domain;
use self::library::Manager;
pub use self::setup::open;
pub use self::survey::survey;
use super::Device;
use super::adapter::{Adapter, Event, Queue, QueueId, Receive};
use crate::error::{Fault, PinFailure};
use crate::memory::{Extent, Pin, Pinner, Rights};
use crate::settings::{TransportKind, VerbsSettings};
use crate::sys::interfaces;

/// One port, and what its queue pairs share. Each member is dropped before those it was made from.
struct VerbsAdapter {
    completions: Completions,
    domain: Arc<Domain>,
    port: Port,
    gid: Gid,
    settings: VerbsSettings,
    /// The connection manager and the port's IP address, if connections go through that.
    managed: Option<(&'static Manager, IpAddr)>,
    /// The greatest depth of a send queue.
    depth: usize,
    /// It serves one peer, and keeps a place in the send queue for binding that peer's memory
    /// windows.
    binds_windows: bool,
    timeout: Duration,
    /// How long a packet may go unacknowledged, as the library codes it.
    ack_timeout: u8,
}

impl Pinner for VerbsAdapter {
    fn pin(&self, extent: Extent, rights: Rights) -> Result<Pin, PinFailure> {
        self.domain.pin(extent, rights)
    }
}

impl Adapter for VerbsAdapter {
    fn kind(&self) -> TransportKind {
        TransportKind::Verbs
    }

    fn device(&self) -> Device {
        let managed = self.managed.and_then(|(_, host)| interfaces::as_ipv6(host).to_ipv4_mapped());
        Device {
            name: CString::new(&*self.port.device).unwrap_or_default(),
            ipv4: managed.or(self.gid.address.to_ipv4_mapped()),
            gid: self.gid.address,
        }
    }

    fn shares_receives(&self) -> bool {
        false
    }

    unsafe fn open_queue(
        self: Arc<Self>,
        id: QueueId,
        dialed: bool,
        own: &[Receive],
    ) -> Result<Box<dyn Queue>, Fault> {
        let len = (self.depth + own.len()) * setup::BYTES_PER_ENTRY;
        match Connection::new(self, id, dialed, own) {
            Ok(connection) => Ok(Box::new(connection)),
            Err(cause) => {
                Err(setup::as_pin_failure(cause, len).map_or(Fault::Connect(cause), Fault::Pin))
            }
        }
    }

    fn poll(&self, report: &mut dyn FnMut(Event)) -> bool {
        self.completions.poll(report)
    }

    fn arm(&self) {
        self.completions.arm();
    }

    fn event_fd(&self) -> BorrowedFd<'_> {
        self.completions.event_fd()
    }

    fn clear_event_fd(&self, report: &mut dyn FnMut(Event)) {
        self.completions.clear_event_fd(report);
    }
}
