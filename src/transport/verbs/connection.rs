//! What two ranks tell each other to connect their queue pairs.

use std::fmt::{self, Display};
use std::net::{Ipv6Addr, SocketAddr};
use std::sync::Arc;

use zerocopy::little_endian::{U16, U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::VerbsAdapter;
use super::choice::{self, Endpoint, Medium};
use super::domain::LARGEST_KEY;
use super::iwarp::Confirmations;
use super::queue_pair::{Path, QueuePair, ReadLimits};
use super::rdma_cm::CmConnection;
use super::window;
use crate::error::{Fault, OsError, PinFailure};
use crate::memory::{Extent, MemoryWindow, Permission};
use crate::secret::Nonce;
use crate::sys::{cancellation, interfaces, random};
use crate::transport::adapter::{Capacity, Queue, QueueId, Receive, Target, Work};

const TAKES_NO_WORK: Fault = Fault::Adapter("the queue pair takes no more work");

/// On RoCE, Linux waits only a second for neighbour discovery, which a busy network can miss.
const RESOLUTIONS: u8 = 5;

/// The trial of a path has no longer packets than this. A switch may drop those that are, so once
/// any have been lost, later connections keep to it.
const TRIED_MTU: u8 = verbs_sys::ibv_mtu::IBV_MTU_2048 as u8;

/// A change here needs a new [`WIRE_VERSION`](crate::WIRE_VERSION).
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Description {
    queue_pair: U32,
    first_packet: U32,
    longest_message: U32,
    gid: [u8; 16],
    lid: U16,
    medium: u8,
    needs_route_header: u8,
    mtu: u8,
    reads_in: u8,
    reads_out: u8,
    /// Whether it would connect through the manager, which both ends must for that to happen.
    is_managed: u8,
    /// The address and port at which the listening end accepts the rdma_cm connection, and the
    /// password that the request must carry.
    host: [u8; 16],
    port: U16,
    password: Nonce,
    /// For iWARP, the address and the key of its [`Confirmations`].
    confirmations: [U64; 2],
}

impl Description {
    fn endpoint(&self) -> Endpoint {
        Endpoint {
            medium: Medium::from_repr(self.medium).unwrap_or_default(),
            lid: self.lid.get(),
            gid: self.gid.into(),
            needs_route_header: self.needs_route_header != 0,
        }
    }
}

pub struct Connection {
    /// Declared first, so that it stops before what it uses is dropped.
    queue: QueuePair,
    confirmations: Option<Confirmations>,
    /// The path, and how many more times to try it, while the peer's address has not been resolved.
    unresolved: Option<(Path, u8)>,
    call: Option<CmConnection>,
    dialed: bool,
    adapter: Arc<VerbsAdapter>,
    window_serial: u8,
    ours: Description,
    theirs: Option<Description>,
}

impl Connection {
    pub fn new(
        adapter: Arc<VerbsAdapter>,
        id: QueueId,
        dialed: bool,
        own: &[Receive],
    ) -> Result<Self, OsError> {
        const PACKET_NUMBERS: u32 = 1 << 24;
        let (port, limits) = (&adapter.port, adapter.domain.context.limits);
        adapter.domain.context.check_port(port.number)?;
        let bind = |(manager, host)| CmConnection::bind(manager, host, adapter.timeout);
        let call = adapter.managed.map(bind).transpose()?;
        if let Some((call, class)) = call.as_ref().zip(adapter.settings.traffic_class) {
            call.set_traffic_class(class)?;
        }
        let listening = call.as_ref().filter(|_| !dialed).map(CmConnection::listen).transpose()?;
        let queue = QueuePair::new(adapter.clone(), id, own)?;
        let host =
            adapter.managed.map_or(Ipv6Addr::UNSPECIFIED, |(_, host)| interfaces::as_ipv6(host));
        let confirmations = limits.is_iwarp.then(|| Confirmations::new(&adapter.domain));
        let confirmations = confirmations.transpose()?;
        let target = confirmations.as_ref().map(Confirmations::target);
        let ours = Description {
            queue_pair: queue.number().into(),
            first_packet: (u32::from_ne_bytes(random::bytes()?) % PACKET_NUMBERS).into(),
            longest_message: port.longest_message.into(),
            gid: adapter.gid.address.octets(),
            lid: port.lid.into(),
            medium: port.medium as u8,
            needs_route_header: port.needs_route_header.into(),
            mtu: if adapter.completions.has_lost_packets() {
                port.mtu.min(TRIED_MTU)
            } else {
                port.mtu
            },
            reads_in: limits.reads_in,
            reads_out: limits.reads_out,
            is_managed: call.is_some().into(),
            host: host.octets(),
            port: listening.unwrap_or(0).into(),
            password: random::bytes()?,
            confirmations: target.map_or([0; 2], |it| [it.address, it.key]).map(U64::new),
        };
        Ok(Self {
            queue,
            confirmations,
            unresolved: None,
            call,
            dialed,
            adapter,
            window_serial: 0,
            ours,
            theirs: None,
        })
    }

    /// Connects the queue pair along the path that is left to try, and says whether none is now.
    fn resolve(&mut self, theirs: &Description) -> Result<bool, OsError> {
        let Some((path, tries)) = self.unresolved.take() else { return Ok(true) };
        let read_limits = self.read_limits(theirs);
        match self.queue.connect_along(&path, read_limits) {
            Err(OsError(libc::ETIMEDOUT)) if tries > 1 => self.unresolved = Some((path, tries - 1)),
            connected => connected?,
        }
        Ok(self.unresolved.is_none())
    }

    fn read_limits(&self, theirs: &Description) -> ReadLimits {
        ReadLimits {
            reads_out: self.ours.reads_out.min(theirs.reads_in),
            reads_in: self.ours.reads_in.min(theirs.reads_out),
        }
    }
}

impl Queue for Connection {
    fn describe(&self) -> &[u8] {
        self.ours.as_bytes()
    }

    fn join(&mut self, theirs: &[u8]) -> Result<(), Fault> {
        let theirs = Description::read_from_bytes(theirs).ok().filter(|it| it.longest_message > 0);
        let theirs =
            *self.theirs.insert(theirs.ok_or(Fault::Protocol("its queue pair is malformed"))?);
        self.call.take_if(|_| theirs.is_managed == 0 || theirs.medium != self.ours.medium);
        let joined = match &self.call {
            Some(call) if self.dialed => call.dial(SocketAddr::new(
                Ipv6Addr::from(theirs.host).to_canonical(),
                theirs.port.get(),
            )),
            Some(_) => Ok(()),
            None => {
                let path = Path {
                    addressing: choice::address(&self.ours.endpoint(), &theirs.endpoint())
                        .map_err(Fault::Adapter)?,
                    mtu: self.ours.mtu.min(theirs.mtu),
                    their_number: theirs.queue_pair.get(),
                    their_first_packet: theirs.first_packet.get(),
                    our_first_packet: self.ours.first_packet.get(),
                };
                self.unresolved = Some((path, RESOLUTIONS));
                self.resolve(&theirs).map(drop)
            }
        };
        joined.map_err(Fault::Connect)
    }

    fn connect(&mut self) -> Result<Option<Capacity>, Fault> {
        let Some(theirs) = self.theirs else { return Ok(None) };
        if !self.resolve(&theirs).map_err(Fault::Connect)? {
            return Ok(None);
        }
        let (read_limits, listener) =
            (self.read_limits(&theirs), if self.dialed { theirs } else { self.ours });
        if let Some(call) = &mut self.call
            && !call.advance(&mut self.queue, read_limits, &listener.password)?
        {
            return Ok(None);
        }
        let longest_transfer =
            self.ours.longest_message.get().min(theirs.longest_message.get()) as usize;
        let requests_for_each = 1 + usize::from(self.confirmations.is_some());
        Ok(Some(Capacity {
            depth: (self.queue.depth - usize::from(self.adapter.binds_windows)) / requests_for_each,
            longest_inline: self.queue.longest_inline,
            // Some devices take a length of 2 GiB for none.
            longest_transfer: longest_transfer.min(1 << 30),
            largest_key: if self.adapter.binds_windows { u32::MAX.into() } else { LARGEST_KEY },
            in_order: true,
            longest_ordered: 0,
            orders_reads: true,
            has_immediates: !self.queue.is_iwarp(),
            has_windows: self.adapter.binds_windows,
            is_direct: true,
        }))
    }

    unsafe fn post(&mut self, batch: &[Work]) -> Result<usize, Fault> {
        let requests = match (&mut self.confirmations, &self.theirs) {
            (Some(confirmations), Some(theirs)) => {
                let [address, key] = theirs.confirmations.map(U64::get);
                // SAFETY: the queue pair is dropped first.
                unsafe { confirmations.add_to(batch, Target { address, key }) }
            }
            _ => batch,
        };
        // SAFETY: the caller's condition.
        unsafe { self.queue.post(requests) }.map(|()| batch.len()).map_err(|_| TAKES_NO_WORK)
    }

    unsafe fn repost_receives(&mut self, count: usize) -> Result<(), Fault> {
        // SAFETY: the caller's condition.
        unsafe { self.queue.post_receives(count) }.map_err(|_| TAKES_NO_WORK)
    }

    fn cancel(&mut self, _: &dyn Fn()) -> Result<(), Fault> {
        self.queue.destroy();
        Ok(())
    }

    fn bind_window(
        &mut self,
        extent: Extent,
        permission: Permission,
    ) -> Result<MemoryWindow, PinFailure> {
        let _uncancelled = cancellation::Disabled::enter();
        assert!(self.adapter.binds_windows);
        window::lend(
            &self.adapter.domain,
            &mut self.queue,
            (extent, permission),
            &mut self.window_serial,
        )
    }
}

impl Display for Connection {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "from {}", self.ours.endpoint())?;
        self.theirs.iter().try_for_each(|theirs| write!(out, " to {}", theirs.endpoint()))?;
        self.call.iter().try_for_each(|_| out.write_str(" through rdma_cm"))
    }
}
