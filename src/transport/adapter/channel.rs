//! One end of a connection through an adapter.

use std::collections::BTreeMap;
use std::mem;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::completion_queue::{ChannelKey, CompletionQueue, Completions};
use super::send_queue::SendQueue;
use super::transfers::Transfers;
use super::{AdapterTransport, Event, Prefix, UNANSWERED, WINDOW};
use crate::PeerId;
use crate::error::{Fault, OsError, PinFailure, Refusal};
use crate::memory::{Extent, Key, MemoryWindow, Permission, Remote};
use crate::sys::bytes::Source;
use crate::sys::random;
use crate::transport::{
    Attention, Capabilities, Channel, Frame, Header, Local, PollSet, Reach, Signal, TransferEnd,
    Transport,
};

/// How far out of order a healthy peer's frames can be. It covers the peer's window of frames and
/// its answers to ours.
const MOST_EARLY: u32 = 4 * WINDOW as u32;

/// A provider that runs over sockets fails its work as soon as the peer has ended. Only the control
/// socket can tell that this is why, so it gets so long to do that.
const WAIT_FOR_CAUSE: Duration = Duration::from_millis(200);

/// The receiving side of a channel. It takes completions from the peer's completion queue, and puts
/// the frames in order.
pub struct ReceiveQueue {
    pub transport: Arc<AdapterTransport>,
    completion_queue: Arc<CompletionQueue>,
    /// The key that the peer's frames must carry.
    pub channel_key: ChannelKey,
    completions: Completions,
    /// How many of the oldest arrivals have been taken, and not yet given back.
    taken: usize,
    /// The number of the next frame.
    next: u32,
    /// Copies of the frames that arrived early, by number. If they kept their receive buffers, none
    /// might be left for the frames that they overtook.
    early: BTreeMap<u32, Vec<u8>>,
}

impl ReceiveQueue {
    /// Opens the completion queue with this `index`.
    pub fn open(
        transport: Arc<AdapterTransport>,
        index: PeerId,
        signal: Arc<Signal>,
    ) -> Result<Self, Fault> {
        let new_queue = || Arc::new(CompletionQueue::new(transport.receive_count, signal));
        let completion_queue =
            transport.completion_queues[index as usize].get_or_init(new_queue).clone();
        let channel_key = completion_queue.open(index, u32::from_ne_bytes(random::bytes()?));
        let channel_key = channel_key.ok_or(Fault::Connect(OsError(libc::EISCONN)))?;
        let completions = Completions::with_room_for(transport.receive_count);
        Ok(Self {
            transport,
            completion_queue,
            channel_key,
            completions,
            taken: 0,
            next: 0,
            early: BTreeMap::new(),
        })
    }

    /// The prefix and the body of the collected frame at this `position`.
    fn arrival(&self, position: usize) -> Option<(Prefix, Source<'_>)> {
        Prefix::split_off(self.transport.frame(*self.completions.arrivals.get(position)?))
    }

    fn peek(&mut self) -> Result<Option<Frame<'_>>, Fault> {
        while !self.early.contains_key(&self.next)
            && let Some((prefix, _)) = self.arrival(self.taken)
            && prefix.number != self.next
        {
            let copy = self.transport.frame(self.completions.arrivals[self.taken]).to_vec();
            let number = prefix.number.get();
            if number.wrapping_sub(self.next) >= MOST_EARLY
                || self.early.insert(number, copy).is_some()
            {
                return Err(Fault::Protocol("a frame is far out of order"));
            }
            self.taken += 1;
            self.repost();
        }
        let early = self.early.get(&self.next).and_then(|copy| Prefix::split_off(copy[..].into()));
        match early.or_else(|| self.arrival(self.taken)) {
            Some((prefix, body)) => Ok(Some(Frame::whole(prefix.header.into(), body))),
            None => self.completions.failure.map_or(Ok(None), Err),
        }
    }

    fn advance(&mut self) {
        self.taken += usize::from(self.early.remove(&self.next).is_none());
        self.next = self.next.wrapping_add(1);
    }

    /// Returns the buffers of the frames that have been taken.
    fn repost(&mut self) {
        if self.taken > 0 {
            let taken = self.completions.arrivals.drain(..mem::take(&mut self.taken));
            self.transport.repost(taken.map(|arrival| arrival.index));
        }
    }
}

impl Drop for ReceiveQueue {
    fn drop(&mut self) {
        self.completion_queue.close(&mut self.completions);
        self.taken = self.completions.arrivals.len();
        self.repost();
    }
}

/// How a channel that has its adapter to itself is polled: all the time while it is watched, and
/// otherwise when the adapter's event descriptor shows in the poll set.
pub struct Dedicated {
    pub poll_set: Arc<PollSet>,
    pub signal: Arc<Signal>,
    pub is_watched: bool,
}

pub struct AdapterChannel {
    /// Declared first, so that it stops before the pins of its work are released.
    pub queue: SendQueue,
    transfers: Transfers,
    receiver: ReceiveQueue,
    /// The key that our frames must carry.
    their_key: ChannelKey,
    frame_len: usize,
    sent: u32,
    is_binding: bool,
    failed_at: Option<Instant>,
    pub dedicated: Option<Dedicated>,
}

impl AdapterChannel {
    /// A channel whose buffers, and whose peer's, have at least `buffer_size` bytes.
    pub fn new(
        receiver: ReceiveQueue,
        queue: SendQueue,
        their_key: ChannelKey,
        buffer_size: usize,
    ) -> Self {
        let (transfers, frame_len) = (Transfers::default(), buffer_size - size_of::<Prefix>());
        Self {
            queue,
            transfers,
            receiver,
            their_key,
            frame_len,
            sent: 0,
            is_binding: false,
            failed_at: None,
            dedicated: None,
        }
    }

    /// Says whether the path is known to work. The end that `dialed` sends a frame to find out, and
    /// the other answers it. Both frames are as long as any, so that a path whose MTU is too small
    /// fails now, while another transport can still be chosen.
    pub fn try_path(&mut self, dialed: bool) -> Result<bool, Fault> {
        self.receiver.transport.drain_completions();
        self.progress(false);
        if self.receiver.next == 0 && self.receiver.peek()?.is_some() {
            self.receiver.advance();
            self.receiver.repost();
        }
        let has_heard = self.receiver.next > 0;
        if self.sent == 0 && (dialed || has_heard) {
            self.send(Header::default(), vec![0; self.frame_len][..].into());
            self.flush(false);
        }
        self.receiver
            .completions
            .failure
            .map_or(Ok(has_heard && (dialed || self.queue.has_reached(1))), Err)
    }

    /// Stages and posts what may go now, and says whether that was anything. A failure is recorded,
    /// and reported only after the frames that have arrived already.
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
        Capabilities {
            window: WINDOW,
            allocates_to_receive: !self.queue.capacity.in_order,
            orders_frames_after_writes: self.queue.capacity.in_order,
            ..Capabilities::frames_only(self.receiver.transport.kind().c_name(), self.frame_len)
        }
    }

    fn send(&mut self, header: Header, body: Source<'_>) -> bool {
        if !self.queue.has_room() {
            // Posting may make room: an inline send is done as soon as the adapter takes it, and
            // has no completion.
            self.post();
        }
        let has_room = self.queue.has_room()
            && !self.transfers.is_staging()
            && self.receiver.completions.failure.is_none();
        if has_room {
            let prefix = Prefix {
                channel_key: self.their_key.0.into(),
                number: self.sent.into(),
                header: header.into(),
            };
            self.queue.stage_frame(&prefix, body);
            self.sent = self.sent.wrapping_add(1);
        }
        has_room
    }

    fn flush(&mut self, _: bool) -> bool {
        self.post();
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
        let (failed_at, may_wait) = (&mut self.failed_at, !self.queue.capacity.in_order);
        self.receiver.peek().or_else(|fault| {
            let since = failed_at.get_or_insert_with(Instant::now);
            if may_wait && since.elapsed() < WAIT_FOR_CAUSE { Ok(None) } else { Err(fault) }
        })
    }

    fn advance(&mut self) {
        self.receiver.advance();
    }

    fn release(&mut self, _: u16, _: bool) {
        self.receiver.repost();
    }

    fn look_ahead(&mut self, visit: &mut dyn FnMut(Frame<'_>) -> bool) {
        let receiver = &mut self.receiver;
        receiver.completion_queue.collect(&mut receiver.completions);
        let frames = (receiver.taken..).map_while(|position| receiver.arrival(position));
        let in_order = (0..)
            .zip(frames)
            .take_while(|(ahead, (prefix, _))| prefix.number == receiver.next.wrapping_add(*ahead));
        in_order.map(|(_, (prefix, body))| Frame::whole(prefix.header.into(), body)).all(visit);
    }

    fn is_busy(&self) -> bool {
        let ReceiveQueue { completions, taken, .. } = &self.receiver;
        self.queue.has_staged()
            || completions.failure.is_some()
            || completions.arrivals.len() > *taken
    }

    fn set_watched(&mut self, watched: bool) {
        if let Some(dedicated) = &mut self.dedicated {
            dedicated.is_watched = watched;
            dedicated.signal.hold(watched);
            if !watched {
                self.receiver.transport.set_attention(Attention::Asleep);
            }
        }
    }

    fn failed_path(&self) -> Option<String> {
        (self.receiver.completions.failure == Some(UNANSWERED))
            .then(|| self.queue.driver.to_string())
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
        let has_key = key != Key::NONE && key.adapter_key() != Key::UNPINNED;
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
