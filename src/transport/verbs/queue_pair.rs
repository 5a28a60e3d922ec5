//! A reliable queue pair: its states, and posting to it.

use std::ffi::c_int;
use std::ptr;
use std::sync::Arc;

use verbs_sys::ibv_qp_attr_mask as Mask;
use verbs_sys::ibv_qp_state::*;
use verbs_sys::*;

use super::VerbsAdapter;
use super::choice::Addressing;
use super::completions::{BIND_SLOT, work_id};
use super::domain::device_address;
use super::library::{Blank, Owned, check};
use crate::error::OsError;
use crate::sys::cancellation;
use crate::transport::adapter::{Action, QueueId, Work};

/// The sizes of inline data to ask for in turn, until the device accepts one. The first holds the
/// usual packed put.
const INLINE_SIZES: [u32; 4] = [188, 124, 60, 0];

/// A sender that finds no receive buffer tries again after 0.64 ms, for ever: its peer is only
/// slow.
const NOT_READY_DELAY: u8 = 12;
pub const RETRIES: u8 = 7;

/// How many RDMA reads may be outstanding in each direction.
#[derive(Clone, Copy)]
pub struct ReadLimits {
    pub reads_out: u8,
    pub reads_in: u8,
}

/// A path that is made without the connection manager.
pub struct Path {
    pub addressing: Addressing,
    pub mtu: u8,
    pub their_number: u32,
    pub their_first_packet: u32,
    pub our_first_packet: u32,
}

/// The descriptions that the library is given, kept so that posting needs little stack.
#[derive(Default)]
struct Requests(Vec<(ibv_send_wr, ibv_sge)>);

// SAFETY: its pointers are used only during one call of `post`.
unsafe impl Send for Requests {}

pub struct QueuePair {
    /// Until it is [destroyed](Self::destroy).
    raw: Option<Owned<ibv_qp>>,
    adapter: Arc<VerbsAdapter>,
    id: QueueId,
    pub longest_inline: usize,
    requests: Requests,
}

impl QueuePair {
    pub fn new(adapter: Arc<VerbsAdapter>, id: QueueId) -> Result<Self, OsError> {
        let _uncancelled = cancellation::Disabled::enter();
        let verbs = adapter.domain.context.verbs;
        let send_cq = adapter.completions.reserve_send_completions()?;
        let create = |max_inline_data| {
            let mut wanted = ibv_qp_init_attr {
                qp_context: ptr::without_provenance_mut(id.0 as usize),
                send_cq,
                recv_cq: adapter.completions.for_receives(),
                srq: adapter.receives.as_ptr(),
                qp_type: ibv_qp_type::IBV_QPT_RC,
                ..Blank::blank()
            };
            (wanted.cap.max_send_wr, wanted.cap.max_send_sge) = (adapter.depth as u32, 1);
            wanted.cap.max_inline_data = max_inline_data;
            // SAFETY: the adapter keeps the domain and the queues until it has destroyed this.
            let raw = unsafe {
                Owned::new(
                    (verbs.ibv_create_qp)(adapter.domain.as_ptr(), &mut wanted),
                    verbs.ibv_destroy_qp,
                )
            };
            raw.map(|raw| (raw, wanted.cap.max_inline_data as usize))
        };
        // No query gives the limit, and devices differ in the error that they refuse with.
        let unmade = Err(OsError(libc::EINVAL));
        let (raw, longest_inline) =
            INLINE_SIZES.iter().fold(unmade, |made, &size| made.or_else(|_| create(size)))?;
        if let Some(checks) = &adapter.domain.silent_failures {
            // SAFETY: it is forgotten when it is stopped, which comes before its destruction.
            unsafe { checks.watch(id, raw.as_ptr()) };
        }
        Ok(Self { raw: Some(raw), adapter, id, longest_inline, requests: Requests::default() })
    }

    fn as_ptr(&self) -> *mut ibv_qp {
        self.raw.as_ref().expect("a queue that was cancelled is only dropped").as_ptr()
    }

    pub fn number(&self) -> u32 {
        // SAFETY: the queue pair is live.
        unsafe { (*self.as_ptr()).qp_num }
    }

    /// Takes the queue pair through its states along `path`.
    pub fn connect_along(&self, path: &Path, read_limits: ReadLimits) -> Result<(), OsError> {
        let port_num = self.adapter.port.number;
        self.connect(read_limits, |attributes| {
            let mask = match attributes.qp_state {
                IBV_QPS_INIT => {
                    (attributes.port_num, attributes.pkey_index) =
                        (port_num, self.adapter.port.partition);
                    Mask::IBV_QP_PKEY_INDEX | Mask::IBV_QP_PORT
                }
                IBV_QPS_RTR => {
                    (attributes.ah_attr.dlid, attributes.ah_attr.port_num) =
                        (path.addressing.lid, port_num);
                    if let Some(gid) = path.addressing.gid {
                        let header = &mut attributes.ah_attr.grh;
                        (header.dgid.raw, header.hop_limit) = (gid.octets(), u8::MAX);
                        (header.sgid_index, attributes.ah_attr.is_global) =
                            (self.adapter.gid.index, 1);
                    }
                    attributes.path_mtu = path.mtu.into();
                    (attributes.dest_qp_num, attributes.rq_psn) =
                        (path.their_number, path.their_first_packet);
                    Mask::IBV_QP_AV
                        | Mask::IBV_QP_PATH_MTU
                        | Mask::IBV_QP_DEST_QPN
                        | Mask::IBV_QP_RQ_PSN
                }
                _ => {
                    attributes.sq_psn = path.our_first_packet;
                    Mask::IBV_QP_SQ_PSN
                }
            };
            Ok(mask.0 as c_int)
        })
    }

    /// Takes the queue pair through its states. For each, `route` fills in the attributes that
    /// depend on the path, and gives their mask.
    pub fn connect(
        &self,
        read_limits: ReadLimits,
        route: impl Fn(&mut ibv_qp_attr) -> Result<c_int, OsError>,
    ) -> Result<(), OsError> {
        let steps = [
            (IBV_QPS_INIT, Mask::IBV_QP_ACCESS_FLAGS),
            (IBV_QPS_RTR, Mask::IBV_QP_MAX_DEST_RD_ATOMIC | Mask::IBV_QP_MIN_RNR_TIMER),
            (
                IBV_QPS_RTS,
                Mask::IBV_QP_MAX_QP_RD_ATOMIC
                    | Mask::IBV_QP_TIMEOUT
                    | Mask::IBV_QP_RETRY_CNT
                    | Mask::IBV_QP_RNR_RETRY,
            ),
        ];
        steps.into_iter().try_for_each(|(qp_state, own_mask)| {
            let mut routed = ibv_qp_attr { qp_state, ..Blank::blank() };
            let mask = route(&mut routed)? | own_mask.0 as c_int;
            let access = ibv_access_flags::IBV_ACCESS_REMOTE_READ
                | ibv_access_flags::IBV_ACCESS_REMOTE_WRITE;
            let attributes = ibv_qp_attr {
                qp_state,
                qp_access_flags: access.0,
                max_dest_rd_atomic: read_limits.reads_in,
                max_rd_atomic: read_limits.reads_out,
                min_rnr_timer: NOT_READY_DELAY,
                timeout: self.adapter.ack_timeout,
                retry_cnt: RETRIES,
                rnr_retry: RETRIES,
                ..routed
            };
            self.modify(attributes, mask)
        })
    }

    fn modify(&self, mut attributes: ibv_qp_attr, mask: c_int) -> Result<(), OsError> {
        let _uncancelled = cancellation::Disabled::enter();
        let (verbs, mask) =
            (self.adapter.domain.context.verbs, mask | Mask::IBV_QP_STATE.0 as c_int);
        // SAFETY: the queue pair is live, and the attributes hold no pointer.
        check(unsafe { (verbs.ibv_modify_qp)(self.as_ptr(), &mut attributes, mask) })
    }

    /// Posts all of `batch`, which is not empty, as one chain.
    ///
    /// # Safety
    /// As for `Queue::post`.
    pub unsafe fn post(&mut self, batch: &[Work]) -> Result<(), OsError> {
        let requests = &mut self.requests.0;
        requests.clear();
        requests.extend(batch.iter().map(|work| describe(self.id, work)));
        let mut first = ptr::null_mut();
        for (request, part) in requests.iter_mut().rev() {
            (request.sg_list, request.next) = (part, first);
            first = request;
        }
        let limits = &self.adapter.domain.context.limits;
        let _uncancelled = limits.may_post_through_kernel.then(cancellation::Disabled::enter);
        // SAFETY: the chain is valid during the call, and the caller keeps its bytes valid.
        check(unsafe { ibv_post_send(self.as_ptr(), first, &mut ptr::null_mut()) })
    }

    /// Posts the binding of a window, in the place that is kept for one.
    ///
    /// # Safety
    /// What the request points to must be live.
    pub unsafe fn post_bind(&mut self, mut request: ibv_send_wr) -> Result<(), OsError> {
        request.wr_id = work_id(self.id, BIND_SLOT);
        request.send_flags = ibv_send_flags::IBV_SEND_SIGNALED.0;
        // SAFETY: the caller's condition.
        check(unsafe { ibv_post_send(self.as_ptr(), &mut request, &mut ptr::null_mut()) })
    }

    fn stop(&self) -> Result<(), OsError> {
        self.adapter.domain.silent_failures.iter().for_each(|checks| checks.forget(self.id));
        self.modify(ibv_qp_attr { qp_state: IBV_QPS_ERR, ..Blank::blank() }, 0)
    }

    /// Destroys the queue pair, which ends its work at once; the error state does so only
    /// eventually. Destroying discards its completions, and with them the shared receive buffers
    /// that it has taken, so `poll` is called first to collect those.
    pub fn destroy(&mut self, poll: &dyn Fn()) {
        let _ = self.stop();
        poll();
        self.raw = None;
    }
}

fn describe(queue: QueueId, work: &Work) -> (ibv_send_wr, ibv_sge) {
    let when = |wanted: bool, flag: ibv_send_flags| if wanted { flag.0 } else { 0 };
    let (opcode, target) = match work.action {
        Action::Send => (ibv_wr_opcode::IBV_WR_SEND, None),
        Action::Write(target) => (ibv_wr_opcode::IBV_WR_RDMA_WRITE, Some(target)),
        Action::Read(target) => (ibv_wr_opcode::IBV_WR_RDMA_READ, Some(target)),
    };
    let mut request = ibv_send_wr {
        wr_id: work_id(queue, work.slot),
        num_sge: 1,
        opcode,
        send_flags: when(work.signalled, ibv_send_flags::IBV_SEND_SIGNALED)
            | when(work.key.is_none(), ibv_send_flags::IBV_SEND_INLINE),
        ..Blank::blank()
    };
    if let Some(target) = target {
        let remote_addr = device_address(target.address, target.key);
        request.wr.rdma.remote_addr = remote_addr;
        request.wr.rdma.rkey = target.key as u32;
    }
    let key = work.key.unwrap_or(0);
    let addr = device_address(work.bytes.address() as u64, key);
    (request, ibv_sge { addr, length: work.bytes.len() as u32, lkey: key as u32 })
}

/// Destroying a queue pair can lose a shared receive buffer that it has just taken. So one that has
/// no transfer to end is only stopped here, and destroyed with the adapter.
impl Drop for QueuePair {
    fn drop(&mut self) {
        if self.raw.is_some() && self.stop().is_ok() {
            self.adapter.stopped.lock().extend(self.raw.take());
        }
    }
}
