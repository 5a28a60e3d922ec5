//! InfiniBand and RoCE, through libibverbs: an [`Adapter`] with a reliable queue pair for each
//! peer.

mod choice;
mod completions;
mod connection;
mod dedicated;
mod device;
mod domain;
mod library;
mod queue_pair;
mod rdma_cm;
mod setup;
mod silent_failures;
mod survey;
mod window;

use std::ffi::CString;
use std::net::IpAddr;
use std::os::fd::BorrowedFd;
use std::ptr;
use std::sync::Arc;
use std::time::Duration;

use arrayvec::ArrayVec;
use verbs_sys::{ibv_post_srq_recv, ibv_qp, ibv_recv_wr, ibv_sge, ibv_srq};

use self::choice::{Gid, Port};
use self::completions::Completions;
use self::connection::Connection;
pub use self::dedicated::DedicatedVerbs;
use self::domain::Domain;
use self::library::{Blank, Manager, Owned};
pub use self::setup::open;
pub use self::survey::survey;
use super::Device;
use super::adapter::{Adapter, Event, Queue, QueueId, RECEIVE_BATCH, Receive};
use crate::error::{Fault, PinFailure};
use crate::memory::{Extent, Pin, Pinner, Rights};
use crate::settings::TransportKind;
use crate::sys::interfaces;
use crate::sys::lock::Mutex;

/// One port, and what its queue pairs share. Each member is dropped before those it was made from.
struct VerbsAdapter {
    /// The queue pairs of channels that have ended.
    stopped: Mutex<Vec<Owned<ibv_qp>>>,
    receives: Owned<ibv_srq>,
    completions: Completions,
    domain: Arc<Domain>,
    port: Port,
    gid: Gid,
    /// The connection manager and the port's IP address, if connections go through that.
    managed: Option<(&'static Manager, IpAddr)>,
    /// The depth of each send queue.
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

    fn open_queue(self: Arc<Self>, id: QueueId, dialed: bool) -> Result<Box<dyn Queue>, Fault> {
        let len = self.depth * setup::BYTES_PER_ENTRY;
        match Connection::new(self, id, dialed) {
            Ok(connection) => Ok(Box::new(connection)),
            Err(cause) => {
                Err(setup::as_pin_failure(cause, len).map_or(Fault::Connect(cause), Fault::Pin))
            }
        }
    }

    unsafe fn post_receives(&self, receives: &[Receive]) -> usize {
        let describe = |&Receive { index, bytes, key }: &Receive| {
            let (addr, length) = (bytes.as_source().address() as u64, bytes.len() as u32);
            let request = ibv_recv_wr { wr_id: index.into(), num_sge: 1, ..Blank::blank() };
            (request, ibv_sge { addr, length, lkey: key as u32 })
        };
        let mut requests: ArrayVec<_, RECEIVE_BATCH> = receives.iter().map(describe).collect();
        let (mut first, mut refused) = (ptr::null_mut(), ptr::null_mut());
        for (request, part) in requests.iter_mut().rev() {
            (request.sg_list, request.next) = (part, first);
            first = request;
        }
        // SAFETY: the chain is valid during the call, and the caller keeps its buffers valid.
        if unsafe { ibv_post_srq_recv(self.receives.as_ptr(), first, &mut refused) } == 0 {
            return requests.len();
        }
        requests.iter().position(|(request, _)| ptr::eq(request, refused)).unwrap_or(0)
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
