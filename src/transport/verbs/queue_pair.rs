//! A reliable queue pair: its states, and posting to it.

use std::ffi::c_int;
use std::ptr;
use std::sync::Arc;

use verbs_sys::ibv_qp_attr_mask as Mask;
use verbs_sys::ibv_qp_state::*;
use verbs_sys::*;

use super::VerbsAdapter;
use super::choice::Addressing;
use super::completions::{BIND_SLOT, Reservation, work_id};
use super::library::{Blank, Owned, check};
use super::requests::{Receives, Sends};
use crate::error::OsError;
use crate::sys::cancellation;
use crate::transport::adapter::{QueueId, Receive, Work};

/// The sizes of inline data to ask for in turn, until the device accepts one. The first holds the
/// usual packed put.
const INLINE_SIZES: [u32; 4] = [188, 124, 60, 0];

/// A send queue is half as deep as its receive queue, but no shallower than this.
const SHALLOWEST: usize = 8;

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

pub struct QueuePair {
    /// Until it is [destroyed](Self::destroy).
    raw: Option<Owned<ibv_qp>>,
    _completions: Reservation,
    adapter: Arc<VerbsAdapter>,
    id: QueueId,
    /// That of its send queue.
    pub depth: usize,
    pub longest_inline: usize,
    /// Through how many of its states it has been taken.
    steps_done: usize,
    /// A copy of the device's limit, which each post needs.
    may_post_through_kernel: bool,
    sends: Sends,
    receives: Receives,
}

impl QueuePair {
    /// Makes one that posts its `own` receive buffers as it connects.
    pub fn new(adapter: Arc<VerbsAdapter>, id: QueueId, own: &[Receive]) -> Result<Self, OsError> {
        let _uncancelled = cancellation::Disabled::enter();
        let verbs = adapter.domain.context.verbs;
        let depth = adapter.depth.min((own.len() / 2).max(SHALLOWEST));
        let completions = adapter.completions.reserve(depth + own.len())?;
        let create = |max_inline_data| {
            let mut wanted = ibv_qp_init_attr {
                qp_context: ptr::without_provenance_mut(id.0 as usize),
                send_cq: completions.queue(),
                recv_cq: completions.queue(),
                qp_type: ibv_qp_type::IBV_QPT_RC,
                ..Blank::blank()
            };
            (wanted.cap.max_send_wr, wanted.cap.max_send_sge) = (depth as u32, 1);
            (wanted.cap.max_recv_wr, wanted.cap.max_recv_sge) = (own.len() as u32, 1);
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
        let (sends, receives) = (Sends::new(id, depth), Receives::new(id, own));
        Ok(Self {
            raw: Some(raw),
            _completions: completions,
            may_post_through_kernel: adapter.domain.context.limits.may_post_through_kernel,
            adapter,
            id,
            depth,
            longest_inline,
            steps_done: 0,
            sends,
            receives,
        })
    }

    fn as_ptr(&self) -> *mut ibv_qp {
        self.raw.as_ref().expect("a queue that was cancelled is only dropped").as_ptr()
    }

    pub fn is_iwarp(&self) -> bool {
        self.adapter.domain.context.limits.is_iwarp
    }

    pub fn number(&self) -> u32 {
        // SAFETY: the queue pair is live.
        unsafe { (*self.as_ptr()).qp_num }
    }

    /// Takes the queue pair through its states along `path`.
    pub fn connect_along(&mut self, path: &Path, read_limits: ReadLimits) -> Result<(), OsError> {
        let adapter = self.adapter.clone();
        let port_num = adapter.port.number;
        self.connect(read_limits, |attributes| {
            let mask = match attributes.qp_state {
                IBV_QPS_INIT => {
                    let index = adapter.port.partition_index(adapter.settings.partition);
                    (attributes.port_num, attributes.pkey_index) = (port_num, index.unwrap_or(0));
                    Mask::IBV_QP_PKEY_INDEX | Mask::IBV_QP_PORT
                }
                IBV_QPS_RTR => {
                    (attributes.ah_attr.dlid, attributes.ah_attr.port_num) =
                        (path.addressing.lid, port_num);
                    if let Some(gid) = path.addressing.gid {
                        let header = &mut attributes.ah_attr.grh;
                        (header.dgid.raw, header.hop_limit) = (gid.octets(), u8::MAX);
                        (header.sgid_index, attributes.ah_attr.is_global) = (adapter.gid.index, 1);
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
    /// depend on the path, and gives their mask. After a failure it goes on from where it stopped.
    pub fn connect(
        &mut self,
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
        // An iWARP device takes the others itself, as the manager connects it.
        let count = if self.is_iwarp() { 1 } else { steps.len() };
        steps.into_iter().take(count).skip(self.steps_done).try_for_each(|(qp_state, own_mask)| {
            let mut routed = ibv_qp_attr { qp_state, ..Blank::blank() };
            let mask = route(&mut routed)? | own_mask.0 as c_int;
            let (settings, address) = (&self.adapter.settings, &mut routed.ah_attr);
            address.sl = settings.service_level.unwrap_or(address.sl);
            address.grh.traffic_class = settings.traffic_class.unwrap_or(address.grh.traffic_class);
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
            self.modify(attributes, mask)?;
            self.steps_done += 1;
            if qp_state == IBV_QPS_INIT {
                // SAFETY: none has been posted yet, and `Adapter::open_queue` has vouched for them.
                unsafe { self.post_receives(self.receives.count()) }?;
            }
            Ok(())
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
    #[inline]
    pub unsafe fn post(&mut self, batch: &[Work]) -> Result<(), OsError> {
        let _uncancelled = self.guard_post();
        // SAFETY: the queue pair is live, and the rest is the caller's condition.
        unsafe { self.sends.post(self.as_ptr(), batch) }
    }

    /// # Safety
    /// As for `Queue::repost_receives`.
    pub unsafe fn post_receives(&mut self, count: usize) -> Result<(), OsError> {
        let _uncancelled = self.guard_post();
        // SAFETY: the queue pair is live, and the rest is the caller's condition.
        unsafe { self.receives.post(self.as_ptr(), count) }
    }

    #[inline]
    fn guard_post(&self) -> Option<cancellation::Disabled> {
        self.may_post_through_kernel.then(cancellation::Disabled::enter)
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

    /// Destroys the queue pair, which ends its work at once. The error state does so only eventually.
    pub fn destroy(&mut self) {
        let _uncancelled = cancellation::Disabled::enter();
        self.adapter.domain.silent_failures.iter().for_each(|checks| checks.forget(self.id));
        self.raw = None;
    }
}

impl Drop for QueuePair {
    fn drop(&mut self) {
        self.destroy();
    }
}
