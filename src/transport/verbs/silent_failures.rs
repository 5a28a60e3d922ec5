//! Finding the queue pairs that Soft-RoCE has failed without saying so.
//!
//! When a region is released in the middle of a peer's read, that driver stops the queue pair but
//! tells neither end, and the read would wait for ever. So after each release, the queue pairs are
//! asked for their state a few times.

use std::io;
use std::ptr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use verbs_sys::{ibv_qp, ibv_qp_attr, ibv_qp_attr_mask, ibv_qp_init_attr, ibv_qp_state};

use super::library::{Blank, Verbs};
use crate::error::Fault;
use crate::sys::fd::forward_as_fd;
use crate::sys::lock::Mutex;
use crate::sys::timer::Timer;
use crate::transport::adapter::{Event, QueueId};

/// The driver notices the release only when it next gets to the read.
const CHECKS: u8 = 4;
const BETWEEN_CHECKS: Duration = Duration::from_millis(250);

const FAILED: Fault = Fault::Adapter(
    "the queue pair has failed, as it does when memory is unregistered during the peer's get",
);

/// It is readable when a check is due.
pub struct SilentFailures {
    timer: Timer,
    /// When the next check is due, and how many are left.
    schedule: Mutex<Option<(Instant, u8)>>,
    /// The address of each queue pair that a channel has.
    queue_pairs: Mutex<Vec<(QueueId, usize)>>,
}

/// Schedules the checks when it is dropped.
pub struct CheckOnRelease(pub Arc<SilentFailures>);

impl SilentFailures {
    pub fn new() -> io::Result<Self> {
        Ok(Self { timer: Timer::new()?, schedule: Mutex::new(None), queue_pairs: Mutex::default() })
    }

    /// # Safety
    /// The queue pair must live until it is [forgotten](Self::forget).
    pub unsafe fn watch(&self, id: QueueId, queue_pair: *mut ibv_qp) {
        self.queue_pairs.lock().push((id, queue_pair.expose_provenance()));
    }

    pub fn forget(&self, id: QueueId) {
        self.queue_pairs.lock().retain(|&(watched, _)| watched != id);
    }

    fn set(&self, schedule: &mut Option<(Instant, u8)>, checks: u8) {
        *schedule = (checks > 0).then(|| (Instant::now() + BETWEEN_CHECKS, checks));
        self.timer.set(schedule.map(|_| BETWEEN_CHECKS));
    }

    /// Reports the queue pairs that have failed, if a check is due.
    pub fn check(&self, verbs: &Verbs, report: &mut dyn FnMut(Event)) {
        match &mut *self.schedule.lock() {
            schedule @ &mut Some((due, left)) if due <= Instant::now() => {
                self.set(schedule, left - 1)
            }
            _ => return,
        }
        for &(id, address) in self.queue_pairs.lock().iter() {
            let (mut now, mut at_creation) = (ibv_qp_attr::blank(), ibv_qp_init_attr::blank());
            let (queue_pair, wanted) =
                (ptr::with_exposed_provenance_mut(address), ibv_qp_attr_mask::IBV_QP_STATE.0 as _);
            // SAFETY: the condition of `watch`, and both results are writable.
            unsafe { (verbs.ibv_query_qp)(queue_pair, &mut now, wanted, &mut at_creation) };
            if now.qp_state == ibv_qp_state::IBV_QPS_ERR {
                report(Event::Failed(id, FAILED));
            }
        }
    }
}

forward_as_fd!(SilentFailures, timer);

impl Drop for CheckOnRelease {
    fn drop(&mut self) {
        match &mut *self.0.schedule.lock() {
            // Restarting the timer would let frequent releases put every check off.
            Some((_, left)) => *left = CHECKS,
            schedule => self.0.set(schedule, CHECKS),
        }
    }
}
