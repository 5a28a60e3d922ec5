//! The completion queues, the channel on which the progress thread sleeps, and the device's own
//! events.

use std::ffi::{c_int, c_uint};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::sync::{Arc, OnceLock};
use std::{iter, ptr};

use verbs_sys::ibv_event_type::*;
use verbs_sys::*;

use super::domain::Domain;
use super::library::{AsyncEvent, Blank, Owned, check, last_error, text_of};
use crate::error::{Fault, OsError};
use crate::log;
use crate::sys::cancellation;
use crate::sys::poller::Poller;
use crate::transport::adapter::{Event, FLUSHED, QueueId, UNANSWERED};

const POLL_BATCH: usize = 16;

/// The first queue has so many entries, and each later one as many as all before it.
const FIRST_QUEUE_LEN: usize = 1536;

/// The slot number in the work id of a memory window's binding. No other work uses it.
pub const BIND_SLOT: u16 = 1 << 8;

/// Marks the slot number in a work id as the index of a receive buffer.
pub const RECEIVE_FLAG: u16 = 1 << 15;

/// The id of the work in `slot` of a queue pair.
#[inline]
pub fn work_id(queue: QueueId, slot: u16) -> u64 {
    u64::from(queue.0) << u16::BITS | u64::from(slot)
}

/// It has an entry for every request that its queue pairs can hold, because a queue pair that fails
/// reports even its unsignalled work. So it cannot overflow. The number of these queues grows as
/// the logarithm of the number of peers.
struct CompletionQueue {
    raw: Owned<ibv_cq>,
    len: usize,
    reserved: AtomicUsize,
    next: OnceLock<Arc<Self>>,
}

/// A queue pair's share of a completion queue. It must be dropped before the [`Completions`].
pub struct Reservation(Arc<CompletionQueue>, usize);

impl Reservation {
    pub fn queue(&self) -> *mut ibv_cq {
        self.0.raw.as_ptr()
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        self.0.reserved.fetch_sub(self.1, Relaxed);
    }
}

pub struct Completions {
    first: OnceLock<Arc<CompletionQueue>>,
    /// Declared after its queues, and before its device.
    channel: Owned<ibv_comp_channel>,
    domain: Arc<Domain>,
    /// Watches the channel and the device.
    event_fd: Poller,
    /// The number of queues that the config would like the peers spread over.
    spread: usize,
    has_lost_packets: AtomicBool,
}

impl Completions {
    pub fn new(domain: Arc<Domain>, spread: usize) -> Result<Self, OsError> {
        let (verbs, context) = (domain.context.verbs, domain.context.as_ptr());
        let event_fd = Poller::new()?;
        // SAFETY: the device is open for as long as the channel, and each keeps its descriptor
        // open.
        let channel = unsafe {
            let channel = Owned::new(
                (verbs.ibv_create_comp_channel)(context),
                verbs.ibv_destroy_comp_channel,
            )?;
            for descriptor in [(*channel.as_ptr()).fd, (*context).async_fd] {
                let descriptor = BorrowedFd::borrow_raw(descriptor);
                rustix::io::ioctl_fionbio(descriptor, true).map_err(std::io::Error::from)?;
                event_fd.add(descriptor, 0)?;
            }
            channel
        };
        domain.silent_failures.iter().try_for_each(|checks| event_fd.add(&**checks, 0))?;
        Ok(Self {
            first: OnceLock::new(),
            channel,
            domain,
            event_fd,
            spread,
            has_lost_packets: false.into(),
        })
    }

    /// Whether any queue pair has failed because its packets went unanswered.
    pub fn has_lost_packets(&self) -> bool {
        self.has_lost_packets.load(Relaxed)
    }

    fn queues(&self) -> impl Iterator<Item = &Arc<CompletionQueue>> {
        iter::successors(self.first.get(), |queue| queue.next.get())
    }

    /// Room for so many `entries` in one queue. One thread at a time may ask.
    pub fn reserve(&self, entries: usize) -> Result<Reservation, OsError> {
        let with_room = self.queues().filter(|it| it.reserved.load(Relaxed) + entries <= it.len);
        let emptiest = with_room.min_by_key(|queue| queue.reserved.load(Relaxed));
        let queue = match emptiest.filter(|_| self.queues().count() >= self.spread) {
            Some(queue) => queue,
            None => {
                let reserved: usize = self.queues().map(|it| it.reserved.load(Relaxed)).sum();
                let len =
                    reserved.max(FIRST_QUEUE_LEN).min(self.domain.context.limits.completion_queue);
                let raw = new_queue(&self.domain, &self.channel, len)?;
                let queue = CompletionQueue { raw, len, reserved: 0.into(), next: OnceLock::new() };
                let end = self.queues().last().map_or(&self.first, |last| &last.next);
                end.get_or_init(|| Arc::new(queue))
            }
        };
        queue.reserved.fetch_add(entries, Relaxed);
        Ok(Reservation(queue.clone(), entries))
    }

    /// Reports a batch from each queue, and says whether any may have more.
    pub fn poll(&self, report: &mut dyn FnMut(Event)) -> bool {
        let event = |completion: &ibv_wc| {
            let queue = QueueId((completion.wr_id >> u16::BITS) as u32);
            match (completion.status, completion.wr_id as u16) {
                (ibv_wc_status::IBV_WC_SUCCESS, BIND_SLOT) => Event::Bound(queue),
                (ibv_wc_status::IBV_WC_SUCCESS, RECEIVE_FLAG..)
                    if completion.opcode == ibv_wc_opcode::IBV_WC_RECV_RDMA_WITH_IMM =>
                {
                    // SAFETY: that opcode says which field of the union is meant.
                    let immediate = unsafe { completion.__bindgen_anon_1.imm_data };
                    Event::Notified(queue, u32::from_be(immediate))
                }
                (ibv_wc_status::IBV_WC_SUCCESS, slot @ RECEIVE_FLAG..) => {
                    Event::Arrived(queue, slot - RECEIVE_FLAG, completion.byte_len as u16)
                }
                (ibv_wc_status::IBV_WC_SUCCESS, slot) => Event::Done(queue, slot as u8),
                (ibv_wc_status::IBV_WC_RETRY_EXC_ERR, _) => {
                    self.has_lost_packets.store(true, Relaxed);
                    Event::Failed(queue, UNANSWERED)
                }
                (ibv_wc_status::IBV_WC_WR_FLUSH_ERR, _) => Event::Failed(queue, FLUSHED),
                (status, _) => Event::Failed(queue, Fault::Adapter(self.explain(status))),
            }
        };
        self.queues().fold(false, |more, queue| poll_queue(&queue.raw, event, report) | more)
    }

    fn explain(&self, status: ibv_wc_status::Type) -> &'static str {
        match status {
            ibv_wc_status::IBV_WC_REM_ACCESS_ERR => {
                "remote access error: a key was wrong or released, or a range was outside its \
                 registration or protected"
            }
            // SAFETY: the function has a constant text for every code.
            _ => unsafe { text_of(self.domain.context.verbs.ibv_wc_status_str, status) },
        }
    }

    pub fn arm(&self) {
        let _uncancelled = cancellation::Disabled::enter();
        for queue in self.queues().map(|queue| &queue.raw) {
            // SAFETY: the queue is live. If the device has failed, its own event says so.
            unsafe { ibv_req_notify_cq(queue.as_ptr(), 0) };
        }
    }

    pub fn event_fd(&self) -> BorrowedFd<'_> {
        self.event_fd.as_fd()
    }

    /// Takes the channel's events, and reports the device's.
    pub fn clear_event_fd(&self, report: &mut dyn FnMut(Event)) {
        let _uncancelled = cancellation::Disabled::enter();
        let (verbs, context) = (self.domain.context.verbs, self.domain.context.as_ptr());
        let (mut queue, mut unused, mut event) =
            (ptr::null_mut(), ptr::null_mut(), AsyncEvent::blank());
        // SAFETY: the channel and the device are live, and each event is acknowledged once, after
        // its last use.
        unsafe {
            while (verbs.ibv_get_cq_event)(self.channel.as_ptr(), &mut queue, &mut unused) == 0 {
                (verbs.ibv_ack_cq_events)(queue, 1);
            }
            while (verbs.ibv_get_async_event)(context, &mut event) == 0 {
                self.interpret(&event).into_iter().for_each(&mut *report);
                (verbs.ibv_ack_async_event)(&mut event);
            }
            // The descriptors of a device that has been removed stay readable for ever.
            if !matches!(last_error().0, libc::EAGAIN | libc::EINTR) {
                for descriptor in [(*self.channel.as_ptr()).fd, (*context).async_fd] {
                    self.event_fd.remove(BorrowedFd::borrow_raw(descriptor));
                }
                report(Event::Broken(Fault::Adapter("the device has gone")));
            }
        }
        self.domain.silent_failures.iter().for_each(|checks| checks.check(verbs, report));
    }

    /// # Safety
    /// The event must be the device's, and not yet acknowledged.
    unsafe fn interpret(&self, event: &AsyncEvent) -> Option<Event> {
        let is_among = |kinds: &[c_uint]| kinds.contains(&event.kind);
        // SAFETY: the function has a constant text for every code.
        let text = unsafe { text_of(self.domain.context.verbs.ibv_event_type_str, event.kind) };
        if is_among(&[IBV_EVENT_QP_FATAL, IBV_EVENT_QP_REQ_ERR, IBV_EVENT_QP_ACCESS_ERR]) {
            // SAFETY: such an event names a queue pair, which lives until it is acknowledged.
            let id = unsafe { (*event.element.cast::<ibv_qp>()).qp_context }.addr();
            Some(Event::Failed(QueueId(id as u32), Fault::Adapter(text)))
        } else if is_among(&[IBV_EVENT_DEVICE_FATAL, IBV_EVENT_CQ_ERR]) {
            Some(Event::Broken(Fault::Adapter(text)))
        } else {
            // A port that goes down may come back in time. If not, the work that needs it fails.
            log!(Info, "{} reports: {text}", self.domain.context.name);
            None
        }
    }
}

/// Creates a completion queue. It starts armed, since the progress thread may have armed the others
/// already.
fn new_queue(
    domain: &Domain,
    channel: &Owned<ibv_comp_channel>,
    entries: usize,
) -> Result<Owned<ibv_cq>, OsError> {
    let (verbs, context) = (domain.context.verbs, domain.context.as_ptr());
    // SAFETY: the device and the channel outlive the queue.
    unsafe {
        let queue = (verbs.ibv_create_cq)(
            context,
            entries as c_int,
            ptr::null_mut(),
            channel.as_ptr(),
            domain.context.vector,
        );
        let queue = Owned::new(queue, verbs.ibv_destroy_cq)?;
        check(ibv_req_notify_cq(queue.as_ptr(), 0)).map(|()| queue)
    }
}

fn poll_queue(
    queue: &Owned<ibv_cq>,
    event: impl Fn(&ibv_wc) -> Event,
    report: &mut dyn FnMut(Event),
) -> bool {
    let mut batch = [const { MaybeUninit::<ibv_wc>::uninit() }; POLL_BATCH];
    // SAFETY: the queue is live, and the batch is as large as the call is told.
    let count =
        unsafe { ibv_poll_cq(queue.as_ptr(), POLL_BATCH as c_int, batch.as_mut_ptr().cast()) };
    let Ok(count) = usize::try_from(count) else {
        report(Event::Broken(Fault::Adapter("a completion queue cannot be polled")));
        return false;
    };
    // SAFETY: the call has written that many.
    batch[..count]
        .iter()
        .for_each(|completion| report(event(unsafe { completion.assume_init_ref() })));
    count == POLL_BATCH
}
