//! Two adapters and the network between them, with seeded delays.
//!
//! They do the least that [`Capacity`] promises, use each buffer as late as they may, and panic at
//! any request beyond their limits. A transfer places its end before the rest.

use std::collections::{BTreeMap, VecDeque};
use std::fmt::{self, Display};
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;

use super::message::LAST_WORD;
use super::{
    Action, Adapter, Addressing, Capacity, DEEPEST_QUEUE, Event, Queue, QueueId, Receive, Work,
};
use crate::error::{Fault, PinFailure};
use crate::memory::{Extent, Pin, Pinner, Rights};
use crate::settings::TransportKind;
use crate::sys::bytes::{Destination, Source};
use crate::sys::lock::Lock;
use crate::sys::poller::Bell;
use crate::transport::Device;

pub const ACCESS_ERROR: Fault = Fault::Adapter("remote access error");

pub const USUAL: Capacity = Capacity {
    depth: DEEPEST_QUEUE,
    longest_inline: 188,
    longest_transfer: 1 << 30,
    largest_key: u32::MAX as u64,
    in_order: true,
    longest_ordered: 0,
    has_loans: false,
    relay: None,
};

/// What one adapter was asked to do.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Counts {
    pub requests: usize,
    pub doorbells: usize,
    pub signalled: usize,
}

struct Flight {
    work: Work,
    /// What went inline.
    copy: Option<Vec<u8>>,
    number: usize,
    /// It is a read or write whose last bytes are in place.
    is_end_placed: bool,
}

#[derive(Default)]
struct Side {
    queue: Option<QueueId>,
    flights: VecDeque<Flight>,
    receives: VecDeque<Receive>,
    /// Each with the number of its work, if it is a completion.
    events: VecDeque<(Event, usize)>,
    /// How much work the queue's owner may know to be done.
    known_done: usize,
    pins: BTreeMap<u64, (Extent, Rights)>,
    last_key: u64,
    counts: Counts,
    /// So many steps of setting up will succeed, and the next will fail.
    good_steps: Option<usize>,
}

struct Network {
    sides: [Side; 2],
    capacity: Capacity,
    random: fastrand::Rng,
}

impl Side {
    fn next_receive(&mut self) -> Option<Receive> {
        self.receives.pop_front().filter(|receive| self.pins.contains_key(&receive.key))
    }

    fn allows(&self, key: u64, address: u64, len: usize, wanted: Rights) -> bool {
        self.pins.get(&key).is_some_and(|(extent, rights)| {
            extent.start <= address
                && address + len as u64 <= extent.end
                && rights.write >= wanted.write
                && rights.remote >= wanted.remote
        })
    }
}

impl Network {
    /// Lands one piece of the work of side `from`, if any may land.
    fn step(&mut self, from: usize) {
        let [ours, theirs] = self.sides.get_disjoint_mut([from, 1 - from]).unwrap();
        let is_read = |flight: &&Flight| matches!(flight.work.action, Action::Read(_));
        let passable = match self.capacity.in_order {
            true => ours.flights.iter().take_while(is_read).count(),
            false => usize::MAX,
        };
        let position = self.random.usize(..=passable.min(ours.flights.len().saturating_sub(1)));
        let Some(Flight { work, copy, number, is_end_placed }) = ours.flights.get(position) else {
            return;
        };
        if self.capacity.in_order && position > 0 {
            assert!(is_read(&&ours.flights[position]), "work was posted that may overtake a read");
            return;
        }
        let is_short = |work: &Work| work.bytes.len() <= self.capacity.longest_ordered;
        let is_short_write = |earlier: &Flight| {
            matches!(earlier.work.action, Action::Write(_)) && is_short(&earlier.work)
        };
        let is_ordered = !matches!(work.action, Action::Send) && is_short(work);
        if is_ordered && ours.flights.iter().take(position).any(is_short_write) {
            return;
        }
        let (local, len) = (work.bytes.address(), work.bytes.len());
        let write = matches!(work.action, Action::Read(_));
        let is_pinned = |key| ours.allows(key, local as u64, len, Rights { write, remote: false });
        assert!(work.key.is_none_or(is_pinned), "the local range is not pinned");
        let source = copy.as_deref().map_or(work.bytes, Source::from);
        // SAFETY: each range is within a pin.
        let landed = unsafe {
            match work.action {
                Action::Send => {
                    let Some(Receive { index, bytes, .. }) = theirs.next_receive() else {
                        return;
                    };
                    bytes.part(0, len).copy_from(source);
                    theirs.events.push_back((Event::Received { index, len }, 0));
                    true
                }
                Action::Write(mut at) | Action::Read(mut at) => {
                    if self.capacity.relay == Some(Addressing::Offset) {
                        at.address +=
                            theirs.pins.get(&at.key).map_or(0, |(extent, _)| extent.start);
                    }
                    let allowed = theirs.allows(
                        at.key,
                        at.address,
                        len,
                        Rights { write: !write, remote: true },
                    );
                    let remote = Destination::new(at.address as usize, len);
                    let (to, from) = match write {
                        true => (Destination::new(local, len), remote.as_source()),
                        false => (remote, source),
                    };
                    if allowed && !is_end_placed {
                        let front = len.saturating_sub(LAST_WORD);
                        to.part(front, len - front).copy_from(from.part(front, len - front));
                        ours.flights[position].is_end_placed = true;
                        return;
                    } else if allowed {
                        to.copy_from(from);
                    }
                    allowed
                }
            }
        };
        let queue = ours.queue.expect("a queue has work");
        if !landed {
            ours.events.push_back((Event::Failed(queue, ACCESS_ERROR), 0));
            ours.queue = None;
            return ours.flights.clear();
        }
        ours.events.extend(work.signalled.then_some((Event::Done(queue, work.slot), *number)));
        ours.flights.remove(position);
    }
}

#[derive(Clone)]
pub struct Mock {
    network: Arc<Lock<Network>>,
    side: usize,
    bell: Arc<Bell>,
}

impl Mock {
    pub fn pair(capacity: Capacity, seed: u64) -> [Self; 2] {
        let random = fastrand::Rng::with_seed(seed);
        let network = Arc::new(Lock::new(Network { sides: Default::default(), capacity, random }));
        [0, 1].map(|side| Self {
            network: network.clone(),
            side,
            bell: Arc::new(Bell::new().unwrap()),
        })
    }

    /// Opening a queue, joining it and connecting it.
    pub const SETUP_STEPS: usize = 3;

    pub fn fail_at_step(&self, step: usize) {
        self.network.lock().sides[self.side].good_steps = Some(step);
    }

    fn take_step(&self) -> Result<(), Fault> {
        let left = &mut self.network.lock().sides[self.side].good_steps;
        let fails = *left == Some(0);
        *left = left.and_then(|left| left.checked_sub(1));
        if fails { Err(Fault::Adapter("a step has failed")) } else { Ok(()) }
    }

    /// Moves one step of either side's work, and reports nothing.
    pub fn step(&self) {
        let mut network = self.network.lock();
        let from = network.random.usize(..2);
        network.step(from);
    }

    pub fn counts(&self) -> Counts {
        self.network.lock().sides[self.side].counts
    }

    pub fn pins(&self) -> usize {
        self.network.lock().sides[self.side].pins.len()
    }
}

struct Region(Mock, u64);

impl Drop for Region {
    fn drop(&mut self) {
        self.0.network.lock().sides[self.0.side].pins.remove(&self.1);
    }
}

impl Pinner for Mock {
    fn pin(&self, extent: Extent, rights: Rights) -> Result<Pin, PinFailure> {
        let side = &mut self.network.lock().sides[self.side];
        side.last_key += 1;
        side.pins.insert(side.last_key, (extent, rights));
        let key = side.last_key;
        Ok(Pin {
            local_key: key,
            remote_key: key,
            rights,
            region: Box::new(Region(self.clone(), key)),
        })
    }
}

impl Adapter for Mock {
    fn kind(&self) -> TransportKind {
        TransportKind::Verbs
    }

    fn device(&self) -> Device {
        Device::local(c"mock")
    }

    fn open_queue(self: Arc<Self>, id: QueueId, _: bool) -> Result<Box<dyn Queue>, Fault> {
        self.take_step()?;
        self.network.lock().sides[self.side].queue = Some(id);
        Ok(Box::new(MockQueue(self)))
    }

    fn post_receives(&self, receives: &[Receive]) -> usize {
        self.network.lock().sides[self.side].receives.extend(receives);
        receives.len()
    }

    fn poll(&self, report: &mut dyn FnMut(Event)) -> bool {
        let mut network = self.network.lock();
        while network.random.u8(..8) > 0 {
            let from = network.random.usize(..2);
            network.step(from);
        }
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

    fn alarm(&self) -> BorrowedFd<'_> {
        self.bell.as_fd()
    }

    fn silence_alarm(&self, _: &mut dyn FnMut(Event)) {}
}

struct MockQueue(Arc<Mock>);

impl Queue for MockQueue {
    fn describe(&self) -> &[u8] {
        &[]
    }

    fn join(&mut self, _: &[u8]) -> Result<(), Fault> {
        self.0.take_step()
    }

    fn connect(&mut self) -> Result<Option<Capacity>, Fault> {
        self.0.take_step()?;
        Ok(Some(self.0.network.lock().capacity))
    }

    fn post(&mut self, batch: &[Work]) -> Result<usize, Fault> {
        let Network { sides, capacity, random } = &mut *self.0.network.lock();
        let side = &mut sides[self.0.side];
        let taken = if capacity.in_order { batch.len() } else { random.usize(..=batch.len()) };
        side.counts.doorbells += 1;
        for &work in &batch[..taken] {
            side.counts.requests += 1;
            side.counts.signalled += usize::from(work.signalled);
            assert!(
                side.counts.requests - side.known_done <= capacity.depth,
                "the queue overflows"
            );
            side.known_done += usize::from(!capacity.in_order && !work.signalled);
            let longest = match (work.key, work.action) {
                (None, Action::Read(_)) => 0,
                (None, _) => capacity.longest_inline,
                (Some(_), Action::Send) => usize::MAX,
                (Some(_), _) => capacity.longest_transfer,
            };
            assert!((1..=longest).contains(&work.bytes.len()), "{work:?} is beyond the limits");
            let copy = work.key.is_none().then(|| work.bytes.to_vec());
            let flight = Flight { work, copy, number: side.counts.requests, is_end_placed: false };
            side.flights.extend(side.queue.map(|_| flight));
        }
        Ok(taken)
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
        let is_send = |flight: &Flight| matches!(flight.work.action, Action::Send);
        // As with a real adapter, only cancelling ends a transfer.
        self.0.network.lock().sides[self.0.side].flights.retain(|flight| !is_send(flight));
    }
}
