//! A software completion queue for each peer. The thread that polls the adapter dispatches
//! completions into these, and each channel collects its own.
//!
//! Nothing here allocates or frees under the lock, so that an allocator's hook may poll.

use std::mem;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64};

use super::driver::{DEEPEST_QUEUE, FLUSHED, QueueId};
use crate::PeerId;
use crate::error::Fault;
use crate::memory::Pin;
use crate::sys::lock::Lock;
use crate::transport::Signal;

/// The value in an adapter's lock. A reference to it shows that no other thread is dispatching.
#[derive(Default)]
pub struct Dispatcher(());

/// What has taken a receive buffer.
#[derive(Clone, Copy)]
pub enum Arrival {
    /// A send, which is in the buffer.
    Sent(Filled),
    /// See [`immediate`](super::immediate).
    Immediate(u32),
}

impl Arrival {
    const IS_IMMEDIATE: u64 = 1 << u32::BITS;

    #[inline(always)]
    fn encode(self) -> u64 {
        match self {
            Self::Sent(Filled { index, len }) => u64::from(len) << u16::BITS | u64::from(index),
            Self::Immediate(data) => Self::IS_IMMEDIATE | u64::from(data),
        }
    }

    #[inline(always)]
    fn decode(word: u64) -> Self {
        match word & Self::IS_IMMEDIATE {
            0 => Self::Sent(Filled { index: word as u16, len: (word >> u16::BITS) as u16 }),
            _ => Self::Immediate(word as u32),
        }
    }
}

/// A receive buffer with a send in it.
#[derive(Clone, Copy)]
pub struct Filled {
    pub index: u16,
    pub len: u16,
}

/// A channel's completions, other than its arrivals.
#[derive(Default)]
pub struct Completions {
    /// A bit for each slot whose work has succeeded.
    pub done: u128,
    /// The latest window has taken effect.
    pub is_bound: bool,
    pub failure: Option<Fault>,
}

impl Completions {
    pub fn fail(&mut self, fault: Fault) {
        self.failure = self.failure.filter(|&earlier| earlier != FLUSHED).or(Some(fault));
    }
}

/// The key that each send to one channel must carry: 32 random bits above the id of its queue.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct ChannelKey(pub u64);

impl ChannelKey {
    #[inline(always)]
    pub fn queue(self) -> QueueId {
        QueueId(self.0 as u32)
    }
}

struct State {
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
    /// Whether a channel is using the queue, and its key. Only the [`Dispatcher`] uses these.
    is_open: AtomicBool,
    channel_key: AtomicU64,
    /// A ring that the dispatcher writes and the channel reads. It has a place for every receive
    /// buffer, so an entry stays until the channel has given its buffer back.
    arrivals: Box<[AtomicU64]>,
    /// How many there have been.
    arrived: AtomicU32,
    /// Whether the state has any completions, so that most polls need not lock it.
    has_completions: AtomicBool,
    state: Lock<State>,
}

impl CompletionQueue {
    /// One for a channel that can fill so many receive `buffers`.
    pub fn new(buffers: usize, signal: Arc<Signal>) -> Self {
        let (is_watched, is_open, channel_key, arrived, has_completions) = Default::default();
        let pins = vec![None; DEEPEST_QUEUE].into();
        Self {
            signal,
            is_watched,
            is_open,
            channel_key,
            arrivals: (0..buffers.next_power_of_two()).map(|_| AtomicU64::new(0)).collect(),
            arrived,
            has_completions,
            state: Lock::new(State { generation: 0, completions: Completions::default(), pins }),
        }
    }

    // For the dispatcher

    /// Gives the completion queue to a new channel, unless another has it.
    pub fn open(&self, _: &Dispatcher, peer: PeerId, random: u32) -> Option<ChannelKey> {
        (!self.is_open.swap(true, Relaxed)).then(|| {
            let state = &mut *self.state.lock();
            (state.generation, state.completions) = (state.generation + 1, Completions::default());
            let id = QueueId::new(peer, state.generation);
            self.channel_key.store(u64::from(random) << u32::BITS | u64::from(id.0), Relaxed);
            ChannelKey(self.channel_key.load(Relaxed))
        })
    }

    /// Detaches the channel, and says how many arrivals there have been.
    pub fn close(&self, _: &Dispatcher) -> u32 {
        self.is_open.store(false, Relaxed);
        self.is_watched.store(false, Relaxed);
        self.arrived()
    }

    /// The key of the channel that is using the queue, if there is one.
    #[inline(always)]
    pub fn channel_key(&self, _: &Dispatcher) -> Option<ChannelKey> {
        self.is_open.load(Relaxed).then(|| ChannelKey(self.channel_key.load(Relaxed)))
    }

    #[inline(always)]
    pub fn add_arrival(&self, _: &Dispatcher, arrival: Arrival) {
        let number = self.arrived.load(Relaxed);
        self.entry(number).store(arrival.encode(), Relaxed);
        self.arrived.store(number.wrapping_add(1), Release);
        self.signal.raise();
    }

    /// Notes that the work in a `slot` is done.
    pub fn add_done(&self, slot: u8) {
        let _dropped_after_unlocking = self.update(|state| {
            state.completions.done |= 1 << slot;
            state.pins[usize::from(slot)].take()
        });
    }

    /// Has `write` add to the completions.
    pub fn add(&self, write: impl FnOnce(&mut Completions)) {
        self.update(|state| write(&mut state.completions));
    }

    #[inline(always)]
    fn update<T>(&self, write: impl FnOnce(&mut State) -> T) -> T {
        let state = &mut *self.state.lock();
        self.has_completions.store(true, Relaxed);
        self.signal.raise();
        write(state)
    }

    // For the channel

    /// How many arrivals there have been, in all the channels that have used the queue.
    #[inline(always)]
    pub fn arrived(&self) -> u32 {
        self.arrived.load(Acquire)
    }

    /// The arrival that came after so many others. Its buffer must not have been given back.
    #[inline(always)]
    pub fn arrival(&self, number: u32) -> Arrival {
        Arrival::decode(self.entry(number).load(Relaxed))
    }

    #[inline(always)]
    fn entry(&self, number: u32) -> &AtomicU64 {
        &self.arrivals[number as usize & (self.arrivals.len() - 1)]
    }

    /// Keeps `pin` until the work in `slot`, which is signalled and not yet posted, is done.
    pub fn keep_pin(&self, slot: u8, pin: Arc<Pin>) {
        self.state.lock().pins[usize::from(slot)] = Some(pin);
    }

    /// Drops the pins of a send queue that has stopped.
    pub fn release_pins(&self) {
        for slot in 0..DEEPEST_QUEUE {
            let _dropped_after_unlocking = self.state.lock().pins[slot].take();
        }
    }

    /// Whether there is anything to [collect](Self::collect).
    #[inline(always)]
    pub fn has_completions(&self) -> bool {
        self.has_completions.load(Relaxed)
    }

    /// Adds the completions to `taken`.
    pub fn collect(&self, taken: &mut Completions) {
        if self.has_completions() {
            let completions = &mut self.state.lock().completions;
            self.has_completions.store(false, Relaxed);
            taken.done |= mem::take(&mut completions.done);
            taken.is_bound |= mem::take(&mut completions.is_bound);
            completions.failure.take().into_iter().for_each(|fault| taken.fail(fault));
        }
    }
}
