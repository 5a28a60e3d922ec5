//! One end of a connection through an adapter.

use std::mem;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use super::completion_queue::{ChannelKey, Completions};
use super::frame_sender::FrameSender;
use super::receive_queue::ReceiveQueue;
use super::send_queue::SendQueue;
use super::transfers::Transfers;
use super::{Address, Capacity, Event};
use crate::error::{Fault, PinFailure, Refusal};
use crate::memory::{Extent, Key, MemoryWindow, Permission, Remote};
use crate::sys::bytes::Source;
use crate::sys::sync::rarely;
use crate::transport::{
    Attention, Capabilities, Channel, Frame, Header, Local, PollSet, Reach, Signal, TransferEnd,
    Transport, WireHeader,
};

/// A provider that runs over sockets fails its work as soon as the peer has ended. Only the control
/// socket can tell that this is why, so it gets so long to do that.
const WAIT_FOR_CAUSE: Duration = Duration::from_millis(200);

/// Copying a shorter range costs less than pinning it for one transfer.
const WORTH_PINNING: usize = 256 << 10;

/// How a channel that has its adapter to itself is polled: all the time while it is watched, and
/// otherwise when the adapter's event descriptor shows in the poll set.
pub struct Dedicated {
    pub poll_set: Arc<PollSet>,
    pub signal: Arc<Signal>,
    pub is_watched: bool,
}

/// What the two ends have agreed.
pub struct Terms {
    /// The key that our sends must carry, if they land in shared buffers.
    pub their_key: Option<ChannelKey>,
    /// The buffers of both have at least so many bytes.
    pub buffer_size: usize,
    pub window: u16,
    /// See [`Capabilities::is_replaceable`].
    pub is_replaceable: bool,
}

pub struct AdapterChannel {
    /// Declared first, so that it stops before its receive buffers and its pins are released.
    pub queue: SendQueue,
    transfers: Transfers,
    receiver: ReceiveQueue,
    terms: Terms,
    sender: FrameSender,
    /// Whether our trial frame has been sent, and whether the peer's has been taken.
    has_spoken: bool,
    has_heard: bool,
    is_binding: bool,
    /// See [`Channel::set_window_generation`].
    window_generation: Option<u64>,
    failed_at: Option<Instant>,
    pub dedicated: Option<Dedicated>,
}

impl AdapterChannel {
    pub fn new(queue: SendQueue, receiver: ReceiveQueue, terms: Terms) -> Self {
        let (transfers, has_spoken, has_heard, is_binding, window_generation, failed_at, dedicated) =
            Default::default();
        Self {
            queue,
            transfers,
            receiver,
            sender: FrameSender::new(terms.their_key),
            terms,
            has_spoken,
            has_heard,
            is_binding,
            window_generation,
            failed_at,
            dedicated,
        }
    }

    fn frame_len(&self) -> usize {
        self.terms.buffer_size - size_of::<Address>() - size_of::<WireHeader>()
    }

    /// Says whether the path is known to work. The end that `dialed` sends a frame to find out, and
    /// the other answers it. Both frames are as long as any, so that a path whose MTU is too small
    /// fails now, while another transport can still be chosen.
    pub fn try_path(&mut self, dialed: bool) -> Result<bool, Fault> {
        self.receiver.transport.catch_up();
        self.progress(false);
        if !self.has_heard && self.receiver.peek().transpose()?.is_some() {
            self.receiver.advance();
            self.release(0, false);
            self.has_heard = true;
        }
        if !self.has_spoken && (dialed || self.has_heard) {
            self.has_spoken = self.send(Header::default(), vec![0; self.frame_len()][..].into());
            self.flush(false);
        }
        match self.receiver.completions.failure {
            None => Ok(self.has_heard && (dialed || self.queue.has_reached(1))),
            // Over iWARP the queue fails when the peer leaves, which may have used the channel
            // already. Its frames must still be taken, and the failure is reported after them.
            Some(_) if self.has_heard && self.receiver.has_arrivals() => Ok(true),
            Some(fault) => Err(fault),
        }
    }

    #[inline(always)]
    fn has_failed(&self) -> bool {
        self.receiver.completions.failure.is_some()
    }

    /// Says whether there is room after a post. An inline send may be done as soon as the adapter
    /// takes it, and have no completion.
    #[cold]
    fn make_room(&mut self) -> bool {
        self.post();
        self.queue.has_room() && !self.has_failed()
    }

    #[inline(always)]
    fn polls(&self) -> u32 {
        self.receiver.transport.polls.load(Relaxed)
    }

    /// Whether some work has yet to be given to the adapter.
    #[inline(always)]
    fn has_unposted(&self) -> bool {
        self.queue.has_staged() | (self.sender.bundled() > 0)
    }

    /// [`send`](Channel::send) for a frame that does not join a bundle.
    #[inline(never)]
    fn send_apart(&mut self, header: &Header, body: Source<'_>) -> bool {
        self.post_bundle();
        if self.transfers.is_staging() || self.has_failed() {
            return false;
        }
        if body.is_empty() && self.sender.stage_immediate(&mut self.queue, *header) {
            return true;
        }
        let (has_room, polls) = (self.queue.has_room() || self.make_room(), self.polls());
        if has_room {
            self.sender.start_send(&mut self.queue, (header, body), polls);
        }
        has_room
    }

    /// Posts the bundle, if there is one, and says whether so.
    #[inline(always)]
    fn post_bundle(&mut self) -> bool {
        let is_due = self.sender.bundled() > 0 && !self.has_failed();
        if is_due && let Err(fault) = self.sender.post_bundle(&mut self.queue) {
            self.receiver.completions.fail(fault);
        }
        is_due
    }

    /// [`flush`](Channel::flush), unless more frames have only joined a bundle that is held.
    #[inline(never)]
    fn post_or_hold(&mut self, may_batch: bool) -> bool {
        if may_batch && self.sender.end_post(&self.queue, self.polls()) {
            return true;
        }
        if self.transfers.is_staging() || self.has_failed() || self.sender.bundled() > 0 {
            self.post();
        } else if let Err(fault) = self.queue.post() {
            self.receiver.completions.fail(fault);
        }
        self.is_busy()
    }

    /// [`progress`](Channel::progress) when there may be more to do than to note arrivals.
    #[inline(never)]
    fn progress_fully(&mut self, is_signalled: bool) -> bool {
        let receiver = &mut self.receiver;
        if let Some(dedicated) = &self.dedicated {
            if is_signalled {
                receiver.transport.clear_event_fd();
            }
            match dedicated.is_watched {
                true => receiver.transport.catch_up(),
                false => receiver.transport.set_attention(Attention::Asleep),
            }
            // Clearing the signal loses nothing, since every completion is collected below.
            dedicated.signal.take();
        }
        receiver.collect();
        if receiver.completions.failure.is_some() {
            // What the peer sent before the failure may still be in the adapter's queue.
            receiver.transport.catch_up();
            receiver.collect();
        }
        let Completions { done, is_bound, .. } = &mut receiver.completions;
        let (done, is_bound) = (mem::take(done), mem::take(is_bound));
        self.is_binding &= !is_bound;
        self.queue.retire(done);
        self.post() || done != 0 || is_bound
    }

    /// Stages and posts what may go now, and says whether that was anything. A failure is recorded,
    /// and reported only after the frames that have arrived already.
    #[inline(never)]
    fn post(&mut self) -> bool {
        let mut has_moved = self.post_bundle();
        while !self.has_failed() {
            self.transfers.stage(&mut self.queue, &self.receiver.completion_queue);
            match self.queue.post() {
                Ok(false) => break,
                Ok(true) => has_moved = true,
                Err(fault) => self.receiver.completions.fail(fault),
            }
        }
        has_moved
    }
}

impl Channel for AdapterChannel {
    fn capabilities(&self) -> Capabilities {
        let Capacity { is_direct, longest_transfer, has_windows, .. } = self.queue.capacity;
        Capabilities {
            // An endpoint's buffers are not registered, so each of its transfers must pin its own.
            shortest_direct_piece: if has_windows { WORTH_PINNING } else { self.frame_len() },
            window: self.terms.window,
            is_replaceable: self.terms.is_replaceable,
            copied_write_len: if is_direct { self.frame_len().min(longest_transfer) } else { 0 },
            allocates_to_receive: !self.queue.capacity.in_order,
            is_offloaded: true,
            orders_frames_after_writes: self.queue.capacity.in_order,
            ..Capabilities::frames_only(self.receiver.transport.kind().c_name(), self.frame_len())
        }
    }

    fn send(&mut self, header: Header, body: Source<'_>) -> bool {
        self.sender.join_bundle(header, body) || self.send_apart(&header, body)
    }

    fn flush(&mut self, may_batch: bool) -> bool {
        (may_batch && self.sender.is_holding()) || self.post_or_hold(may_batch)
    }

    fn held_frames(&self) -> u32 {
        self.sender.bundled()
    }

    fn undelivered(&mut self) -> u64 {
        self.post_bundle();
        if !self.queue.capacity.in_order {
            return u64::MAX;
        }
        let count = self.queue.unretired_frames() + u64::from(self.sender.bundled());
        self.post();
        count
    }

    fn progress(&mut self, is_signalled: bool) -> bool {
        self.receiver.collect_arrivals();
        let has_work = self.receiver.completion_queue.has_completions()
            | self.dedicated.is_some()
            | self.has_failed()
            | self.has_unposted()
            | self.transfers.is_staging();
        has_work && self.progress_fully(is_signalled)
    }

    fn receive(&mut self) -> Result<Option<Frame<'_>>, Fault> {
        let failure = self.receiver.completions.failure;
        let fault = match (self.receiver.peek(), failure) {
            (Some(Ok(frame)), _) => return Ok(Some(frame)),
            (None, None) => return Ok(None),
            (Some(Err(fault)), _) | (None, Some(fault)) => rarely(fault),
        };
        let may_wait = !self.queue.capacity.in_order && !self.terms.is_replaceable;
        let since = self.failed_at.get_or_insert_with(Instant::now);
        if may_wait && since.elapsed() < WAIT_FOR_CAUSE { Ok(None) } else { Err(fault) }
    }

    fn expects_more(&self) -> bool {
        self.receiver.may_have_frames()
    }

    fn advance(&mut self) {
        self.receiver.advance();
    }

    fn release(&mut self, _: u16, _: bool) {
        self.receiver.repost(&mut *self.queue.driver);
    }

    fn look_ahead(&mut self, visit: &mut dyn FnMut(Frame<'_>) -> bool) {
        self.receiver.collect_arrivals();
        self.receiver.frames().all(visit);
    }

    fn is_busy(&self) -> bool {
        self.has_unposted() || self.has_failed() || self.receiver.has_arrivals()
    }

    fn set_watched(&mut self, watched: bool) {
        self.receiver.completion_queue.is_watched.store(watched, Relaxed);
        if let Some(dedicated) = &mut self.dedicated {
            dedicated.is_watched = watched;
            dedicated.signal.hold(watched);
            if !watched {
                self.receiver.transport.set_attention(Attention::Asleep);
            }
        }
    }

    fn path(&self) -> Option<String> {
        Some(self.queue.driver.to_string())
    }

    fn check(&self, address: u64, key: Key, len: usize) -> Result<Extent, Refusal> {
        // A range that is not pinned has no adapter's key, and frames can still reach it.
        let is_pinned = self.reach(key) == Reach::Direct;
        if is_pinned {
            Transfers::check(Remote { address, key }, len, &self.queue)?;
        }
        Ok(Extent::ALL)
    }

    fn reach(&self, key: Key) -> Reach {
        let has_key = match self.queue.capacity.has_windows {
            true => self.window_generation == Some(key.id),
            false => key != Key::NONE && key.adapter_key() != Key::UNPINNED,
        };
        if self.queue.capacity.is_direct && has_key { Reach::Direct } else { Reach::Frames }
    }

    fn post_transfer(
        &mut self,
        local: Local,
        remote: Remote,
        is_announced: bool,
    ) -> Result<bool, Refusal> {
        self.post_bundle();
        let ReceiveQueue { transport, completion_queue, completions, .. } = &self.receiver;
        let queues = (&mut self.queue, &**completion_queue);
        Ok(completions.failure.is_none()
            && self.transfers.accept((local, remote), is_announced, queues, transport)?)
    }

    fn set_confirms_puts(&mut self, is_so: bool) {
        // Where work is not in order, every write ends only once it has been placed.
        self.transfers.confirms_puts = is_so && self.queue.capacity.in_order;
    }

    fn post_copied_write(&mut self, bytes: Source<'_>, remote: Remote) -> bool {
        self.post_bundle();
        !self.has_failed() && self.transfers.stage_copy(bytes, remote, &mut self.queue)
    }

    fn next_transfer_end(&mut self) -> Option<TransferEnd> {
        self.transfers.pop_ended(&self.queue).then_some(TransferEnd::Landed)
    }

    fn bind_window(
        &mut self,
        extent: Extent,
        permission: Permission,
    ) -> Option<Result<MemoryWindow, PinFailure>> {
        let window = self
            .queue
            .capacity
            .has_windows
            .then(|| self.queue.driver.bind_window(extent, permission))?;
        Some(window.inspect(|window| self.is_binding = window.is_pending))
    }

    fn set_window_generation(&mut self, id: u64) {
        self.window_generation = Some(id);
    }

    fn is_binding(&self) -> bool {
        self.is_binding
    }
}

/// Cancels the running transfers. They are about to be reported as failed, and the application may
/// then reuse their memory.
impl Drop for AdapterChannel {
    fn drop(&mut self) {
        let transport = &self.receiver.transport;
        if let Some(dedicated) = &self.dedicated {
            dedicated.poll_set.remove(transport.adapter.event_fd());
            dedicated.signal.hold(false);
        }
        if self.transfers.are_running(&self.queue)
            && let Err(fault) = self.queue.driver.cancel(&|| transport.catch_up())
        {
            transport.report(Event::Broken(fault));
        }
    }
}
