//! The completion queues, the channel on which the progress thread sleeps, and the device's own
//! events.

use std::ffi::{c_int, c_uint};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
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
use crate::transport::adapter::{Event, QueueId, UNANSWERED};

const POLL_BATCH: usize = 16;

/// The first queue for sends serves this many peers, and each later one as many as all before it.
const FIRST_QUEUE_PEERS: usize = 8;

/// The slot number in the work id of a memory window's binding. No other work uses it.
pub const BIND_SLOT: u8 = u8::MAX;

/// The id of the work in `slot` of a queue pair.
pub fn work_id(queue: QueueId, slot: u8) -> u64 {
    u64::from(queue.0) << u8::BITS | u64::from(slot)
}

/// A completion queue for sends. It has an entry for every request that its queue pairs can hold,
/// because a queue pair that fails reports even its unsignalled work. So it cannot overflow. The
/// number of these queues grows as the logarithm of the number of peers.
struct SendCompletions {
    raw: Owned<ibv_cq>,
    max_queue_pairs: usize,
    taken: AtomicUsize,
    next: OnceLock<Box<Self>>,
}

pub struct Completions {
    sends: OnceLock<Box<SendCompletions>>,
    receives: Owned<ibv_cq>,
    /// Declared after its queues, and before its device.
    channel: Owned<ibv_comp_channel>,
    domain: Arc<Domain>,
    /// Watches the channel and the device.
    event_fd: Poller,
    /// The depth of each send queue.
    depth: usize,
    /// The number of queues that the config would like the peers spread over.
    spread: usize,
}

impl Completions {
    pub fn new(
        domain: Arc<Domain>,
        receives: usize,
        depth: usize,
        spread: usize,
    ) -> Result<Self, OsError> {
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
        let receives = new_queue(&domain, &channel, receives)?;
        Ok(Self { sends: OnceLock::new(), receives, channel, domain, event_fd, depth, spread })
    }

    pub fn for_receives(&self) -> *mut ibv_cq {
        self.receives.as_ptr()
    }

    fn send_queues(&self) -> impl Iterator<Item = &SendCompletions> {
        iter::successors(self.sends.get(), |queue| queue.next.get()).map(Box::as_ref)
    }

    /// A queue with room for the sends of one more queue pair. One thread at a time may ask.
    pub fn reserve_send_completions(&self) -> Result<*mut ibv_cq, OsError> {
        let with_room =
            self.send_queues().filter(|queue| queue.taken.load(Relaxed) < queue.max_queue_pairs);
        let emptiest = with_room.min_by_key(|queue| queue.taken.load(Relaxed));
        let queue = match emptiest.filter(|_| self.send_queues().count() >= self.spread) {
            Some(queue) => queue,
            None => {
                let taken: usize = self.send_queues().map(|queue| queue.taken.load(Relaxed)).sum();
                let max_queue_pairs = taken
                    .max(FIRST_QUEUE_PEERS)
                    .min(self.domain.context.limits.completion_queue / self.depth);
                let raw = new_queue(&self.domain, &self.channel, max_queue_pairs * self.depth)?;
                let end = self.send_queues().last().map_or(&self.sends, |last| &last.next);
                end.get_or_init(|| {
                    Box::new(SendCompletions {
                        raw,
                        max_queue_pairs,
                        taken: 0.into(),
                        next: OnceLock::new(),
                    })
                })
            }
        };
        queue.taken.fetch_add(1, Relaxed);
        Ok(queue.raw.as_ptr())
    }

    /// Reports a batch from each queue, and says whether any may have more.
    pub fn poll(&self, report: &mut dyn FnMut(Event)) -> bool {
        let received = |completion: &ibv_wc| {
            let succeeded = completion.status == ibv_wc_status::IBV_WC_SUCCESS;
            let len = if succeeded { completion.byte_len as usize } else { 0 };
            Event::Received { index: completion.wr_id as u16, len }
        };
        let sent = |completion: &ibv_wc| {
            let queue = QueueId((completion.wr_id >> u8::BITS) as u32);
            match completion.status {
                ibv_wc_status::IBV_WC_SUCCESS if completion.wr_id as u8 == BIND_SLOT => {
                    Event::Bound(queue)
                }
                ibv_wc_status::IBV_WC_SUCCESS => Event::Done(queue, completion.wr_id as u8),
                ibv_wc_status::IBV_WC_RETRY_EXC_ERR => Event::Failed(queue, UNANSWERED),
                status => Event::Failed(queue, Fault::Adapter(self.explain(status))),
            }
        };
        let more = poll_queue(&self.receives, received, report);
        self.send_queues().fold(more, |more, queue| poll_queue(&queue.raw, sent, report) | more)
    }

    fn explain(&self, status: ibv_wc_status::Type) -> &'static str {
        match status {
            ibv_wc_status::IBV_WC_REM_ACCESS_ERR => {
                "remote access error: a key was wrong or released, or a range was outside its \
                 registration or protected, and that ended the connection"
            }
            // SAFETY: the function has a constant text for every code.
            _ => unsafe { text_of(self.domain.context.verbs.ibv_wc_status_str, status) },
        }
    }

    pub fn arm(&self) {
        let _uncancelled = cancellation::Disabled::enter();
        for queue in self.send_queues().map(|queue| &queue.raw).chain([&self.receives]) {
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
        let is_among = |kinds: [c_uint; 3]| kinds.contains(&event.kind);
        // SAFETY: the function has a constant text for every code.
        let text = unsafe { text_of(self.domain.context.verbs.ibv_event_type_str, event.kind) };
        if is_among([IBV_EVENT_QP_FATAL, IBV_EVENT_QP_REQ_ERR, IBV_EVENT_QP_ACCESS_ERR]) {
            // SAFETY: such an event names a queue pair, which lives until it is acknowledged.
            let id = unsafe { (*event.element.cast::<ibv_qp>()).qp_context }.addr();
            Some(Event::Failed(QueueId(id as u32), Fault::Adapter(text)))
        } else if is_among([IBV_EVENT_DEVICE_FATAL, IBV_EVENT_CQ_ERR, IBV_EVENT_SRQ_ERR]) {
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
        let queue =
            (verbs.ibv_create_cq)(context, entries as c_int, ptr::null_mut(), channel.as_ptr(), 0);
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
