//! Two adapters and the network between them, which moves only when a test steps it.
//!
//! They do the least that [`Capacity`] promises, use each buffer as late as they may, and panic at
//! any request beyond their limits. A transfer places its end before the rest.

use std::collections::{BTreeMap, VecDeque};
use std::fmt::{self, Display};
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;

use super::driver::Target;
use super::{
    Action, Adapter, AdapterTransport, Capacity, Event, Opened, Queue, QueueId, Receive,
    UNANSWERED, USUAL_BUFFER, Work,
};
use crate::error::{Fault, PinFailure};
use crate::memory::{Extent, Pin, Pinner, Region, Rights};
use crate::settings::TransportKind;
use crate::sys::bytes::{Destination, Source};
use crate::sys::poller::Doorbell;
use crate::transport::{AnyChannel, Device, LAST_WORD, Setup, Signal, Transport};

/// What a queue fails with when a transfer is outside the peer's memory.
pub const ACCESS_ERROR: Fault = Fault::Adapter("remote access error");

/// The one key that no adapter accepts.
pub const STALE_KEY: u64 = 2;

/// That of a reliable queue pair whose limits a short transfer can reach.
pub const RELIABLE: Capacity = Capacity {
    depth: 8,
    longest_inline: 64,
    longest_transfer: 100,
    largest_key: u32::MAX as u64,
    in_order: true,
    longest_ordered: 0,
    orders_reads: true,
    has_immediates: true,
    has_windows: false,
    is_direct: true,
};

/// The same, for an adapter that keeps no order.
pub const UNORDERED: Capacity = Capacity { in_order: false, has_immediates: false, ..RELIABLE };

struct Flight {
    work: Work,
    /// What went inline.
    copy: Option<Vec<u8>>,
    number: usize,
    /// It reads only to learn that the write before it has been placed.
    is_confirmation: bool,
    /// It is a read or write whose last bytes are in place.
    is_end_placed: bool,
}

#[derive(Default)]
struct Side {
    queue: Option<QueueId>,
    flights: VecDeque<Flight>,
    receives: VecDeque<Receive>,
    /// The queue's own buffers that have come back, oldest first.
    filled: VecDeque<Receive>,
    /// Each with the number of its work, if it is a completion.
    events: VecDeque<(Event, usize)>,
    /// How much work has been posted, and how much of it the queue's owner may know to be done.
    posted: usize,
    known_done: usize,
    pins: BTreeMap<u64, (Extent, Rights)>,
    last_key: u64,
    /// Where the latest work has ended, if it was a write.
    written_until: Option<u64>,
    /// The writes that the peer's adapter has acknowledged, and has yet to place.
    unplaced: Vec<(u64, Vec<u8>)>,
}

struct Network {
    sides: [Side; 2],
    /// What each side's peer may use.
    memories: [Region; 2],
    capacity: Capacity,
    /// A write is placed only when something else follows it, as if the peer's bus were slow.
    places_late: bool,
    random: fastrand::Rng,
}

impl Network {
    /// Whether the work of side `from` at this `position` may land next.
    fn may_land(&self, from: usize, position: usize) -> bool {
        let (flights, Capacity { in_order, longest_ordered, orders_reads, .. }) =
            (&self.sides[from].flights, self.capacity);
        let is_short = |work: &Work| work.bytes.len() <= longest_ordered;
        let is_short_write =
            |it: &Flight| matches!(it.work.action, Action::Write(_)) && is_short(&it.work);
        match &flights[position].work {
            _ if in_order && position > 0 => false,
            Work { action: Action::Send, .. } | Work { immediate: Some(_), .. } => {
                let theirs = &self.sides[1 - from];
                !theirs.receives.is_empty() || (in_order && theirs.queue.is_none())
            }
            Work { action: Action::Read(_), .. } if !orders_reads => true,
            work => !(is_short(work) && flights.iter().take(position).any(is_short_write)),
        }
    }

    fn step(&mut self, from: usize) -> bool {
        let all = 0..self.sides[from].flights.len();
        let ready = Vec::from_iter(all.filter(|&position| self.may_land(from, position)));
        let Some(position) = self.random.choice(ready) else { return false };
        let [ours, theirs] = self.sides.get_disjoint_mut([from, 1 - from]).unwrap();
        let Flight { work, copy, number, is_end_placed, .. } = &mut ours.flights[position];
        let (local, len) = (work.bytes.address(), work.bytes.len());
        let is_read = matches!(work.action, Action::Read(_));
        let allows = |&(Extent { start, end }, rights): &(Extent, Rights)| {
            start <= local as u64 && (local + len) as u64 <= end && rights.write >= is_read
        };
        let is_pinned = |key| ours.pins.get(&key).is_some_and(allows);
        assert!(work.key.is_none_or(is_pinned), "the local range is not pinned");
        let source = copy.as_deref().map_or(work.bytes, Source::from);
        let queue = ours.queue.expect("a queue has work");
        let is_refused = |at: Target| {
            at.key == STALE_KEY || !self.memories[1 - from].contains(at.address, len as u64)
        };
        let failure = match work.action {
            _ if self.capacity.in_order && theirs.queue.is_none() => Some(UNANSWERED),
            Action::Write(at) | Action::Read(at) if len > 0 && is_refused(at) => Some(ACCESS_ERROR),
            _ => None,
        };
        if let Some(fault) = failure {
            ours.events.push_back((Event::Failed(queue, fault), 0));
            (ours.queue, ours.flights) = Default::default();
            return true;
        }
        for (address, bytes) in ours.unplaced.drain(..) {
            self.memories[1 - from].unchecked(address, bytes.len()).copy_from(bytes[..].into());
        }
        match work.action {
            Action::Write(at) if self.places_late && work.immediate.is_none() => {
                ours.unplaced.push((at.address, source.to_vec()))
            }
            Action::Send => {
                let receive @ Receive { index, bytes, key } = theirs.receives.pop_front().unwrap();
                if theirs.pins.contains_key(&key) {
                    bytes.part(0, len).copy_from(source);
                    theirs.filled.push_back(receive);
                    let own = theirs.queue.filter(|_| self.capacity.in_order);
                    let arrived = own.map(|queue| Event::Arrived(queue, index, len as u16));
                    theirs.events.push_back((arrived.unwrap_or(Event::Received { index, len }), 0));
                }
            }
            Action::Write(_) if len == 0 => {}
            Action::Write(at) | Action::Read(at) => {
                let remote = self.memories[1 - from].unchecked(at.address, len);
                let (to, source) = match is_read {
                    // SAFETY: the range is within a pin that allows writing.
                    true => (unsafe { Destination::new(local, len) }, remote.as_source()),
                    false => (remote, source),
                };
                let start = if *is_end_placed { 0 } else { len.saturating_sub(LAST_WORD) };
                to.part(start, len - start).copy_from(source.part(start, len - start));
                if !std::mem::replace(is_end_placed, true) {
                    return true;
                }
            }
        }
        if let Some((immediate, queue)) = work.immediate.zip(theirs.queue) {
            theirs.filled.push_back(theirs.receives.pop_front().unwrap());
            theirs.events.push_back((Event::Notified(queue, immediate), 0));
        }
        ours.events.extend(work.signalled.then_some((Event::Done(queue, work.slot), *number)));
        ours.flights.remove(position);
        true
    }
}

/// Two transports over mock adapters.
pub struct Mocks {
    network: Arc<Mutex<Network>>,
    pub transports: [Arc<AdapterTransport>; 2],
    pub signals: [Arc<Signal>; 2],
}

impl Mocks {
    pub fn new(capacity: Capacity, memories: [Region; 2], seed: u64) -> Self {
        let (sides, random) = (Default::default(), fastrand::Rng::with_seed(seed));
        let network =
            Arc::new(Mutex::new(Network { sides, memories, capacity, places_late: false, random }));
        let transports = [0, 1].map(|side| {
            let doorbell = Arc::new(Doorbell::new().unwrap());
            let adapter = Arc::new(Mock { network: network.clone(), side, doorbell });
            let opened = Opened {
                adapter,
                receives: 4,
                buffer_size: USUAL_BUFFER,
                pins: false,
                caveat: None,
            };
            Arc::new(AdapterTransport::new(opened, 1, None).unwrap())
        });
        Self { network, transports, signals: Default::default() }
    }

    /// Has each write from now on be acknowledged before it is placed.
    pub fn place_late(&self) {
        self.network.lock().places_late = true;
    }

    /// Makes a channel between them. Any earlier one must have been dropped.
    pub fn connect(&self) -> [AnyChannel; 2] {
        connect(&self.transports, &self.signals, |side| _ = self.step(side))
    }

    /// How many work requests of `side` have yet to land.
    pub fn unfinished_work(&self, side: usize) -> usize {
        self.network.lock().sides[side].flights.len()
    }

    /// Lands one piece of the work of `side`, and says whether any could land.
    pub fn step(&self, side: usize) -> bool {
        let has_moved = self.network.lock().step(side);
        self.transports.iter().for_each(|transport| _ = transport.poll(&mut |_| {}));
        has_moved
    }
}

/// Makes a channel between two `transports`, whose network moves by a `step` of either side.
pub fn connect(
    transports: &[Arc<impl Transport>; 2],
    signals: &[Arc<Signal>; 2],
    step: impl Fn(usize),
) -> [AnyChannel; 2] {
    let mut halves = [0, 1].map(|side| {
        let setup = Setup {
            peer: 0,
            signal: signals[side].clone(),
            poll_set: None,
            dialed: side == 0,
            path: 0,
            process: None,
            local_address: None,
            trial: Duration::from_secs(60),
            data_socket: None,
            has_control_socket: true,
            wake_peer: Arc::new(|| {}),
        };
        transports[side].clone().prepare(setup).unwrap()
    });
    let mut channels = [None, None];
    for side in [1, 0] {
        let theirs = halves[1 - side].describe().0.to_vec();
        halves[side].join(&theirs, Default::default()).unwrap();
    }
    for side in [0, 1].repeat(4) {
        if channels[side].is_none() {
            channels[side] = halves[side].complete().unwrap();
        }
        step(side);
    }
    channels.map(|channel| channel.expect("one frame each way proves the path"))
}

#[derive(Clone)]
struct Mock {
    network: Arc<Mutex<Network>>,
    side: usize,
    doorbell: Arc<Doorbell>,
}

struct Pinned(Mock, u64);

impl Drop for Pinned {
    fn drop(&mut self) {
        self.0.network.lock().sides[self.0.side].pins.remove(&self.1);
    }
}

impl Pinner for Mock {
    fn pin(&self, extent: Extent, rights: Rights) -> Result<Pin, PinFailure> {
        let side = &mut self.network.lock().sides[self.side];
        side.last_key += 1;
        let key = side.last_key;
        side.pins.insert(key, (extent, rights));
        let region = Box::new(Pinned(self.clone(), key));
        Ok(Pin { local_key: key, remote_key: key, rights, region })
    }
}

impl Adapter for Mock {
    fn kind(&self) -> TransportKind {
        TransportKind::Verbs
    }

    fn device(&self) -> Device {
        Device::local(c"mock")
    }

    fn shares_receives(&self) -> bool {
        !self.network.lock().capacity.in_order
    }

    unsafe fn open_queue(
        self: Arc<Self>,
        id: QueueId,
        _: bool,
        own: &[Receive],
    ) -> Result<Box<dyn Queue>, Fault> {
        let side = &mut self.network.lock().sides[self.side];
        (side.queue, side.posted, side.known_done) = (Some(id), 0, 0);
        side.filled.clear();
        side.receives.extend(own);
        Ok(Box::new(MockQueue(self.clone())))
    }

    unsafe fn post_receives(&self, receives: &[Receive]) -> usize {
        self.network.lock().sides[self.side].receives.extend(receives);
        receives.len()
    }

    fn poll(&self, report: &mut dyn FnMut(Event)) -> bool {
        let mut network = self.network.lock();
        let in_order = network.capacity.in_order;
        let side = &mut network.sides[self.side];
        let events = std::mem::take(&mut side.events);
        for &(_, number) in events.iter().filter(|(event, _)| matches!(event, Event::Done(..))) {
            side.known_done = if in_order { number } else { side.known_done + 1 };
        }
        drop(network);
        events.into_iter().for_each(|(event, _)| report(event));
        false
    }

    fn arm(&self) {}

    fn event_fd(&self) -> BorrowedFd<'_> {
        self.doorbell.as_fd()
    }

    fn clear_event_fd(&self, _: &mut dyn FnMut(Event)) {}
}

struct MockQueue(Arc<Mock>);

impl Queue for MockQueue {
    fn describe(&self) -> &[u8] {
        &[]
    }

    fn join(&mut self, _: &[u8]) -> Result<(), Fault> {
        Ok(())
    }

    fn connect(&mut self) -> Result<Option<Capacity>, Fault> {
        Ok(Some(self.0.network.lock().capacity))
    }

    unsafe fn post(&mut self, batch: &[Work]) -> Result<usize, Fault> {
        let Network { sides, capacity, random, .. } = &mut *self.0.network.lock();
        let side = &mut sides[self.0.side];
        let least = if capacity.in_order { batch.len() } else { batch.len().min(1) };
        let taken = random.usize(least..=batch.len());
        for &work in &batch[..taken] {
            side.posted += 1;
            assert!(side.posted - side.known_done <= capacity.depth, "the queue overflows");
            side.known_done += usize::from(!capacity.in_order && !work.signalled);
            let is_confirmation = matches!(work.action, Action::Read(at)
                if work.bytes.len() == 1 && side.written_until == Some(at.address + 1));
            side.written_until = match work.action {
                Action::Write(at) => Some(at.address + work.bytes.len() as u64),
                _ => None,
            };
            let is_reading = (side.flights.iter())
                .any(|it| matches!(it.work.action, Action::Read(_)) && !it.is_confirmation);
            let is_write = matches!(work.action, Action::Write(_)) && !work.bytes.is_empty();
            assert!(!(is_reading && is_write), "a write may overtake a read");
            let longest = match (work.key, work.action) {
                (None, Action::Read(_)) => 0,
                (None, _) => capacity.longest_inline,
                (Some(_), Action::Send) => USUAL_BUFFER,
                (Some(_), _) => capacity.longest_transfer,
            };
            assert!(work.bytes.len() <= longest, "{work:?} is beyond the limits");
            let copy = work.key.is_none().then(|| work.bytes.to_vec());
            let flight =
                Flight { work, copy, number: side.posted, is_confirmation, is_end_placed: false };
            side.flights.extend(side.queue.map(|_| flight));
        }
        Ok(taken)
    }

    unsafe fn repost_receives(&mut self, count: usize) -> Result<(), Fault> {
        let side = &mut self.0.network.lock().sides[self.0.side];
        side.receives.extend(side.filled.drain(..count));
        Ok(())
    }

    fn cancel(&mut self, _: &dyn Fn()) -> Result<(), Fault> {
        self.0.network.lock().sides[self.0.side].flights.clear();
        Ok(())
    }
}

impl Display for MockQueue {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str("by the mock")
    }
}

impl Drop for MockQueue {
    fn drop(&mut self) {
        let Network { sides, capacity, .. } = &mut *self.0.network.lock();
        let side = &mut sides[self.0.side];
        // As with a real provider, only cancelling ends a transfer.
        let is_transfer = |it: &Flight| !matches!(it.work.action, Action::Send);
        side.flights.retain(|flight| is_transfer(flight) && !capacity.in_order);
        side.events.retain(|(event, _)| matches!(event, Event::Received { .. }));
        if capacity.in_order {
            (side.queue, side.receives) = Default::default();
        }
    }
}
