//! A software completion queue for each peer. The thread that polls the adapter dispatches
//! completions into these, and each channel collects its own.
//!
//! Nothing here allocates or frees under the lock, so that an allocator's hook may poll.

use std::collections::VecDeque;
use std::mem;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use super::driver::{DEEPEST_QUEUE, FLUSHED, QueueId};
use crate::PeerId;
use crate::error::Fault;
use crate::memory::Pin;
use crate::sys::lock::Mutex;
use crate::transport::Signal;

/// A frame that has taken a receive buffer.
#[derive(Clone, Copy)]
pub enum Arrival {
    /// It is in the buffer.
    Sent(Filled),
    /// See [`immediate`](super::immediate).
    Immediate(u32),
}

/// A receive buffer with a frame in it.
#[derive(Clone, Copy)]
pub struct Filled {
    pub index: u16,
    pub len: u16,
}

/// A channel's completions.
pub struct Completions {
    /// The frames that have arrived. It has capacity for every receive buffer, so it never
    /// allocates.
    pub arrivals: VecDeque<Arrival>,
    /// A bit for each slot whose work has succeeded.
    pub done: u128,
    /// The latest window has taken effect.
    pub is_bound: bool,
    pub failure: Option<Fault>,
}

impl Completions {
    pub fn with_room_for(buffers: usize) -> Self {
        Self { arrivals: VecDeque::with_capacity(buffers), done: 0, is_bound: false, failure: None }
    }

    pub fn fail(&mut self, fault: Fault) {
        self.failure = self.failure.filter(|&earlier| earlier != FLUSHED).or(Some(fault));
    }
}

/// The key that each frame to one channel must carry: 32 random bits above the id of its queue.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct ChannelKey(pub u64);

impl ChannelKey {
    pub fn queue(self) -> QueueId {
        QueueId(self.0 as u32)
    }
}

struct State {
    /// The key of the channel that is using the queue, if there is one.
    channel_key: Option<ChannelKey>,
    generation: u32,
    completions: Completions,
    /// The pin that the work in each slot is using. Unregistering waits for these, so they are
    /// released by whoever polls the adapter, without the channel's help.
    pins: Box<[Option<Arc<Pin>>]>,
}

/// The completion queue of one peer. If the peer reconnects, its new channel reuses the queue.
pub struct CompletionQueue {
    signal: Arc<Signal>,
    /// Somebody keeps looking at the signal.
    pub is_watched: AtomicBool,
    state: Mutex<State>,
}

impl CompletionQueue {
    pub fn new(buffers: usize, signal: Arc<Signal>) -> Self {
        let (completions, pins) =
            (Completions::with_room_for(buffers), vec![None; DEEPEST_QUEUE].into());
        Self {
            signal,
            is_watched: AtomicBool::new(false),
            state: Mutex::new(State { channel_key: None, generation: 0, completions, pins }),
        }
    }

    /// Gives the completion queue to a new channel, unless another has it.
    pub fn open(&self, peer: PeerId, random: u32) -> Option<ChannelKey> {
        let state = &mut *self.state.lock();
        state.generation += 1;
        let id = QueueId::new(peer, state.generation);
        let channel_key = ChannelKey(u64::from(random) << u32::BITS | u64::from(id.0));
        state.channel_key.is_none().then(|| *state.channel_key.insert(channel_key))
    }

    /// Detaches the channel, and moves the remaining completions to `taken`. The channel's send
    /// queue must have stopped.
    pub fn close(&self, taken: &mut Completions) {
        for slot in 0..DEEPEST_QUEUE {
            let _dropped_after_unlocking = self.state.lock().pins[slot].take();
        }
        self.state.lock().channel_key = None;
        self.is_watched.store(false, Relaxed);
        self.collect(taken);
    }

    /// Keeps `pin` until the work in `slot`, which is signalled and not yet posted, is done.
    pub fn keep_pin(&self, slot: u8, pin: Arc<Pin>) {
        self.state.lock().pins[usize::from(slot)] = Some(pin);
    }

    /// Notes that the work in a `slot` is done, if the channel has that `queue`. Says whether so.
    pub fn deliver_done(&self, queue: QueueId, slot: u8) -> bool {
        let mut _dropped_after_unlocking = None;
        self.update(
            |channel_key| channel_key.queue() == queue,
            |state| {
                state.completions.done |= 1 << slot;
                _dropped_after_unlocking = state.pins[usize::from(slot)].take();
            },
        )
    }

    /// Has `write` add to the completions, if there is a channel and it `is_recipient`. Says
    /// whether so.
    pub fn deliver(
        &self,
        is_recipient: impl FnOnce(ChannelKey) -> bool,
        write: impl FnOnce(&mut Completions),
    ) -> bool {
        self.update(is_recipient, |state| write(&mut state.completions))
    }

    fn update(
        &self,
        is_recipient: impl FnOnce(ChannelKey) -> bool,
        write: impl FnOnce(&mut State),
    ) -> bool {
        let state = &mut *self.state.lock();
        let is_delivered = state.channel_key.is_some_and(is_recipient);
        if is_delivered {
            write(state);
            self.signal.raise();
        }
        is_delivered
    }

    /// Adds the completions to `taken`.
    pub fn collect(&self, taken: &mut Completions) {
        let completions = &mut self.state.lock().completions;
        taken.arrivals.extend(completions.arrivals.drain(..));
        taken.done |= mem::take(&mut completions.done);
        taken.is_bound |= mem::take(&mut completions.is_bound);
        completions.failure.take().into_iter().for_each(|fault| taken.fail(fault));
    }
}
