//! Connecting through the RDMA connection manager, which finds the path from IP addresses.
//!
//! The queue pair is ours, not the manager's. The manager's own device handles are shared by the
//! whole process, MPI included, and their events are not ours to take.

use std::ffi::c_int;
use std::net::{IpAddr, SocketAddr};
use std::os::fd::BorrowedFd;
use std::time::Duration;
use std::{ptr, slice};

use rustix::net::SocketAddrAny;
use verbs_sys::rdma_cm_event_type::*;
use verbs_sys::*;

use super::choice::FULL_MEMBER;
use super::device::name_of;
use super::library::{Blank, Manager, Owned, check, text_of};
use super::queue_pair::{QueuePair, RETRIES, ReadLimits};
use crate::error::{Fault, OsError};
use crate::secret::Nonce;

type Id = Owned<rdma_cm_id>;

/// One end of a connection, or a listener for one. The connection lasts as long as this does.
pub struct CmConnection {
    manager: &'static Manager,
    /// Declared first, so that it is dropped before its channel.
    id: Id,
    channel: Owned<rdma_event_channel, ()>,
    milliseconds: c_int,
}

impl CmConnection {
    /// An end at a free port of `host`. Each step may take `timeout`.
    pub fn bind(
        manager: &'static Manager,
        host: IpAddr,
        timeout: Duration,
    ) -> Result<Self, OsError> {
        let (address, mut id) = (SocketAddrAny::from(SocketAddr::new(host, 0)), ptr::null_mut());
        // SAFETY: the channel keeps its descriptor open and outlives the id, and the address is
        // valid.
        unsafe {
            let channel = Owned::new(
                (manager.rdma_create_event_channel)(),
                manager.rdma_destroy_event_channel,
            )?;
            let descriptor = BorrowedFd::borrow_raw((*channel.as_ptr()).fd);
            rustix::io::ioctl_fionbio(descriptor, true).map_err(std::io::Error::from)?;
            check((manager.rdma_create_id)(
                channel.as_ptr(),
                &mut id,
                ptr::null_mut(),
                rdma_port_space::RDMA_PS_TCP,
            ))?;
            let id = Owned::new(id, manager.rdma_destroy_id)?;
            check((manager.rdma_bind_addr)(id.as_ptr(), address.as_ptr().cast()))?;
            let milliseconds = timeout.as_millis().try_into().unwrap_or(c_int::MAX);
            Ok(Self { manager, id, channel, milliseconds })
        }
    }

    /// The `device:port` that has the address.
    pub fn port_name(&self) -> Option<String> {
        // SAFETY: the id is live, and so is its device if it has one.
        unsafe {
            let id = self.id.as_ptr();
            let context = (*id).verbs.as_ref()?;
            Some(format!("{}:{}", name_of(context.device), (*id).port_num))
        }
    }

    /// Whether the address is in the partition with this `key`. One on Ethernet names none.
    pub fn is_in_partition(&self, key: u16) -> bool {
        // SAFETY: the id is live, and any bytes are a valid key.
        let own = u16::from_be(unsafe { (*self.id.as_ptr()).route.addr.addr.ibaddr.pkey });
        own == 0 || own & !FULL_MEMBER == key
    }

    /// Has the manager find the path, and the priority, that belong to a traffic `class`.
    pub fn set_traffic_class(&self, class: u8) -> Result<(), OsError> {
        const OPTION_ID: c_int = 0;
        const OPTION_ID_TOS: c_int = 0;
        let (id, value) = (self.id.as_ptr(), ptr::from_ref(&class).cast());
        // SAFETY: the id is live, and the value is one byte.
        check(unsafe { (self.manager.rdma_set_option)(id, OPTION_ID, OPTION_ID_TOS, value, 1) })
    }

    /// Starts listening, and gives the port.
    pub fn listen(&self) -> Result<u16, OsError> {
        const BACKLOG: c_int = 8;
        // SAFETY: the id is live.
        unsafe {
            check((self.manager.rdma_listen)(self.id.as_ptr(), BACKLOG))?;
            Ok(u16::from_be((self.manager.rdma_get_src_port)(self.id.as_ptr())))
        }
    }

    /// Starts calling `target`.
    pub fn dial(&self, target: SocketAddr) -> Result<(), OsError> {
        let (id, target) = (self.id.as_ptr(), SocketAddrAny::from(target));
        // SAFETY: the id is live, and the address is valid.
        check(unsafe {
            (self.manager.rdma_resolve_addr)(
                id,
                ptr::null(),
                target.as_ptr().cast(),
                self.milliseconds,
            )
        })
    }

    /// Acts on the events so far, and says whether `queue` is connected. The caller shows
    /// `password`, which the listener gave it over the control socket.
    pub fn advance(
        &mut self,
        queue: &mut QueuePair,
        read_limits: ReadLimits,
        password: &Nonce,
    ) -> Result<bool, Fault> {
        let manager = self.manager;
        let mut parameters = rdma_conn_param {
            responder_resources: read_limits.reads_in,
            initiator_depth: read_limits.reads_out,
            retry_count: RETRIES,
            rnr_retry_count: RETRIES,
            qp_num: queue.number(),
            ..Blank::blank()
        };
        while let Some((kind, caller)) = self.next_event(password)? {
            if let Some(caller) = caller {
                self.id = caller;
            }
            let (id, is_iwarp) = (self.id.as_ptr(), queue.is_iwarp());
            let mut connect_queue = || {
                queue.connect(read_limits, |attributes| {
                    let mut mask = 0;
                    // SAFETY: the id is live, and both results are writable.
                    check(unsafe { (manager.rdma_init_qp_attr)(id, attributes, &mut mask) })
                        .map(|()| mask)
                })
            };
            // SAFETY: the id is live, and the parameters point only to the password.
            let connected = unsafe {
                match kind {
                    RDMA_CM_EVENT_ADDR_RESOLVED => {
                        check((manager.rdma_resolve_route)(id, self.milliseconds)).map(|()| false)
                    }
                    RDMA_CM_EVENT_ROUTE_RESOLVED => {
                        parameters.private_data = password.as_ptr().cast();
                        parameters.private_data_len = password.len() as u8;
                        (if is_iwarp { connect_queue() } else { Ok(()) })
                            .and_then(|()| check((manager.rdma_connect)(id, &mut parameters)))
                            .map(|()| false)
                    }
                    // Only iWARP's caller hears this, in place of a response.
                    RDMA_CM_EVENT_ESTABLISHED => Ok(true),
                    RDMA_CM_EVENT_CONNECT_REQUEST => connect_queue()
                        .and_then(|()| check((manager.rdma_accept)(id, &mut parameters)))
                        .map(|()| true),
                    RDMA_CM_EVENT_CONNECT_RESPONSE => connect_queue()
                        .and_then(|()| check((manager.rdma_establish)(id)))
                        .map(|()| true),
                    _ => return Err(Fault::Adapter(text_of(manager.rdma_event_str, kind))),
                }
            };
            if connected.map_err(Fault::Connect)? {
                return Ok(true);
            }
        }
        Ok(false)
    }

    /// The kind of the next event, and the caller's id if it is a call with the `password`. Other
    /// calls are dropped.
    fn next_event(&self, password: &Nonce) -> Result<Option<(Type, Option<Id>)>, Fault> {
        loop {
            let mut event = ptr::null_mut();
            // SAFETY: the channel is live. An event and its private data are valid until it is
            // acknowledged, and the id of a call is then ours.
            unsafe {
                match check((self.manager.rdma_get_cm_event)(self.channel.as_ptr(), &mut event)) {
                    Err(OsError(libc::EAGAIN)) => return Ok(None),
                    other => other.map_err(Fault::Connect)?,
                }
                let (kind, id, call) = ((*event).event, (*event).id, (*event).param.conn);
                let is_call = kind == RDMA_CM_EVENT_CONNECT_REQUEST;
                let is_expected = is_call
                    && usize::from(call.private_data_len) >= password.len()
                    && slice::from_raw_parts(call.private_data.cast::<u8>(), password.len())
                        == password;
                (self.manager.rdma_ack_cm_event)(event);
                let caller =
                    is_call.then(|| Owned::new(id, self.manager.rdma_destroy_id).ok()).flatten();
                if is_expected || !is_call {
                    return Ok(Some((kind, caller)));
                }
            }
        }
    }
}
