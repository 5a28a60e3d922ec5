//! One end of a connection through an adapter.

use std::mem;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use zerocopy::{Immutable, IntoBytes};

use super::completion_queue::ChannelKey;
use super::immediate::Previous;
use super::receive_queue::ReceiveQueue;
use super::send_queue::SendQueue;
use super::transfers::Transfers;
use super::{Address, Capacity, Event};
use crate::error::{Fault, PinFailure, Refusal};
use crate::memory::{Extent, Key, MemoryWindow, Permission, Remote};
use crate::sys::bytes::Source;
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
    /// The key that our frames must carry, if they land in shared buffers.
    pub their_key: ChannelKey,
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
    sent: u32,
    previous: Previous,
    is_binding: bool,
    /// See [`Channel::set_window_generation`].
    window_generation: Option<u64>,
    failed_at: Option<Instant>,
    pub dedicated: Option<Dedicated>,
}

impl AdapterChannel {
    pub fn new(queue: SendQueue, receiver: ReceiveQueue, terms: Terms) -> Self {
        let (transfers, sent, previous, is_binding, window_generation, failed_at, dedicated) =
            Default::default();
        Self {
            queue,
            transfers,
            receiver,
            terms,
            sent,
            previous,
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
        self.receiver.transport.drain_completions();
        self.progress(false);
        if !self.receiver.has_heard() && self.receiver.peek()?.is_some() {
            self.receiver.advance();
            self.release(0, false);
        }
        let has_heard = self.receiver.has_heard();
        if self.sent == 0 && (dialed || has_heard) {
            self.send(Header::default(), vec![0; self.frame_len()][..].into());
            self.flush(false);
        }
        self.receiver
            .completions
            .failure
            .map_or(Ok(has_heard && (dialed || self.queue.has_reached(1))), Err)
    }

    /// Says whether there is room after a post. An inline send may be done as soon as the adapter
    /// takes it, and have no completion.
    #[cold]
    fn make_room(&mut self) -> bool {
        self.post();
        self.queue.has_room() && self.receiver.completions.failure.is_none()
    }

    #[inline(never)]
    fn stage_addressed(&mut self, header: WireHeader, body: Source<'_>) {
        #[derive(IntoBytes, Immutable)]
        #[repr(C)]
        struct Prefix(Address, WireHeader);
        let (channel_key, number) = (self.terms.their_key.0.into(), self.sent.into());
        self.queue.stage_frame(&Prefix(Address { channel_key, number }, header), body);
    }

    /// Stages and posts what may go now, and says whether that was anything. A failure is recorded,
    /// and reported only after the frames that have arrived already.
    #[inline(never)]
    fn post(&mut self) -> bool {
        let mut has_moved = false;
        while self.receiver.completions.failure.is_none() {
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
            orders_frames_after_writes: self.queue.capacity.in_order,
            ..Capabilities::frames_only(self.receiver.transport.kind().c_name(), self.frame_len())
        }
    }

    fn send(&mut self, header: Header, body: Source<'_>) -> bool {
        if self.transfers.is_staging() || self.receiver.completions.failure.is_some() {
            return false;
        }
        if !(body.is_empty() && self.queue.stage_immediate(|| self.previous.abbreviate(header))) {
            if !(self.queue.has_room() || self.make_room()) {
                return false;
            }
            match self.receiver.is_shared() {
                true => self.stage_addressed(header.into(), body),
                false => self.queue.stage_frame(&WireHeader::from(header), body),
            }
        }
        (self.sent, self.previous) = (self.sent.wrapping_add(1), header.into());
        true
    }

    fn flush(&mut self, _: bool) -> bool {
        if self.transfers.is_staging() || self.receiver.completions.failure.is_some() {
            self.post();
        } else if let Err(fault) = self.queue.post() {
            self.receiver.completions.fail(fault);
        }
        self.is_busy()
    }

    fn undelivered(&mut self) -> u64 {
        if !self.queue.capacity.in_order {
            return u64::MAX;
        }
        let count = self.queue.unretired_frames();
        self.post();
        count
    }

    fn progress(&mut self, is_signalled: bool) -> bool {
        let ReceiveQueue { transport, completion_queue, completions, .. } = &mut self.receiver;
        if let Some(dedicated) = &self.dedicated {
            if is_signalled {
                transport.clear_event_fd();
            }
            match dedicated.is_watched {
                true => transport.drain_completions(),
                false => transport.set_attention(Attention::Asleep),
            }
            // Clearing the signal loses nothing, since every completion is collected below.
            dedicated.signal.take();
        }
        completion_queue.collect(completions);
        if completions.failure.is_some() {
            // What the peer sent before the failure may still be in the adapter's queue.
            transport.drain_completions();
            completion_queue.collect(completions);
        }
        let (done, is_bound) =
            (mem::take(&mut completions.done), mem::take(&mut completions.is_bound));
        self.is_binding &= !is_bound;
        self.queue.retire(done);
        self.post() || done != 0 || is_bound
    }

    fn receive(&mut self) -> Result<Option<Frame<'_>>, Fault> {
        let may_wait = !self.queue.capacity.in_order && !self.terms.is_replaceable;
        let failed_at = &mut self.failed_at;
        self.receiver.peek().or_else(|fault| {
            let since = failed_at.get_or_insert_with(Instant::now);
            if may_wait && since.elapsed() < WAIT_FOR_CAUSE { Ok(None) } else { Err(fault) }
        })
    }

    fn advance(&mut self) {
        self.receiver.advance();
    }

    fn release(&mut self, _: u16, _: bool) {
        self.receiver.repost(&mut *self.queue.driver);
    }

    fn look_ahead(&mut self, visit: &mut dyn FnMut(Frame<'_>) -> bool) {
        let receiver = &mut self.receiver;
        receiver.completion_queue.collect(&mut receiver.completions);
        receiver.frames().all(visit);
    }

    fn is_busy(&self) -> bool {
        self.queue.has_staged()
            || self.receiver.completions.failure.is_some()
            || self.receiver.has_arrivals()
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
        let ReceiveQueue { transport, completion_queue, completions, .. } = &self.receiver;
        let is_taken = completions.failure.is_none()
            && self.transfers.accept((local, remote), is_announced, &self.queue, transport)?;
        self.transfers.stage(&mut self.queue, completion_queue);
        Ok(is_taken)
    }

    fn set_confirms_puts(&mut self, is_so: bool) {
        // Where work is not in order, every write ends only once it has been placed.
        self.transfers.confirms_puts = is_so && self.queue.capacity.in_order;
    }

    fn post_copied_write(&mut self, bytes: Source<'_>, remote: Remote) -> bool {
        self.receiver.completions.failure.is_none()
            && self.transfers.stage_copy(bytes, remote, &mut self.queue)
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
            && let Err(fault) = self.queue.driver.cancel(&|| transport.drain_completions())
        {
            transport.dispatch(Event::Broken(fault));
        }
    }
}
