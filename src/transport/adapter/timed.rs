//! Two adapters on a link of 200 Gb/s and 2 µs, by a simulated clock.
//!
//! It shows how full the library keeps a fast link, which no software device can. Only frames are
//! copied, since nothing looks at the bytes of a transfer.

use std::collections::{BTreeMap, VecDeque};
use std::fmt::{self, Display};
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;

use parking_lot::Mutex;

use super::{Action, Adapter, Capacity, Event, Queue, QueueId, Receive, Work};
use crate::error::{Fault, PinFailure};
use crate::memory::{Extent, Pin, Pinner, Rights};
use crate::settings::TransportKind;
use crate::sys::poller::Doorbell;
use crate::transport::Device;

/// All times are in nanoseconds.
pub const BYTES_PER_NANOSECOND: f64 = 25.0;
const LATENCY: f64 = 2000.0;

/// Those of RoCE version 2 over IPv4, with Ethernet's preamble and gap.
const MTU: usize = 4096;
const PACKET_OVERHEAD: usize = 82;

/// Where work is not in order, each piece is late by up to this much, as if it took its own path.
const JITTER: f64 = 1000.0;

/// How many reads a queue that is in order may have started, as on NVIDIA's adapters.
const MOST_READS: usize = 16;

/// The simulated time, which several links may share.
pub type Clock = Arc<Mutex<f64>>;

enum Happening {
    /// A frame reaches this side.
    Frame(Vec<u8>),
    Immediate(u32),
    Event(Event),
}

#[derive(Default)]
struct Side {
    queue: Option<QueueId>,
    receives: VecDeque<Receive>,
    filled: VecDeque<Receive>,
    /// By time, and then in the order of posting.
    due: BTreeMap<(u64, u64), Happening>,
    /// When its transmitter is next free, when its latest work ends, and when each read does.
    free_at: f64,
    last_end: f64,
    read_ends: VecDeque<f64>,
}

struct Link {
    sides: [Side; 2],
    capacity: Capacity,
    posted: u64,
    random: fastrand::Rng,
}

impl Link {
    /// When the last of `len` bytes arrives that `side` could start to send at `ready`.
    fn transmit(&mut self, side: usize, len: usize, ready: f64) -> f64 {
        let on_wire = len + len.div_ceil(MTU).max(1) * PACKET_OVERHEAD;
        let free_at = &mut self.sides[side].free_at;
        *free_at = free_at.max(ready) + on_wire as f64 / BYTES_PER_NANOSECOND;
        *free_at + LATENCY + if self.capacity.in_order { 0.0 } else { JITTER * self.random.f64() }
    }

    fn schedule(&mut self, side: usize, time: f64, happening: Happening) {
        self.posted += 1;
        self.sides[side].due.insert((time as u64, self.posted), happening);
    }

    fn post(&mut self, from: usize, work: &Work, now: f64) {
        let (len, in_order) = (work.bytes.len(), self.capacity.in_order);
        let mut end = if let Action::Read(_) = work.action {
            let ends = &mut self.sides[from].read_ends;
            let turn = (in_order && ends.len() == MOST_READS).then(|| ends.pop_front()).flatten();
            let asked = turn.unwrap_or(now).max(now) + LATENCY;
            let end = self.transmit(1 - from, len, asked);
            self.sides[from].read_ends.extend(in_order.then_some(end));
            end
        } else {
            let arrival = self.transmit(from, len, now);
            if let Action::Send = work.action {
                self.schedule(1 - from, arrival, Happening::Frame(work.bytes.to_vec()));
            }
            if let Some(immediate) = work.immediate {
                self.schedule(1 - from, arrival, Happening::Immediate(immediate));
            }
            arrival + LATENCY
        };
        let side = &mut self.sides[from];
        if in_order {
            end = end.max(side.last_end);
            side.last_end = end;
        }
        if let Some(queue) = side.queue.filter(|_| work.signalled) {
            self.schedule(from, end, Happening::Event(Event::Done(queue, work.slot)));
        }
    }
}

pub struct Timed {
    link: Arc<Mutex<Link>>,
    clock: Clock,
    side: usize,
    doorbell: Doorbell,
}

impl Timed {
    /// The adapters at the two ends of a link.
    pub fn pair(capacity: Capacity, clock: &Clock) -> [Arc<dyn Adapter>; 2] {
        let (sides, random) = (Default::default(), fastrand::Rng::with_seed(0));
        let link = Arc::new(Mutex::new(Link { sides, capacity, posted: 0, random }));
        [0, 1].map(|side| {
            let doorbell = Doorbell::new().unwrap();
            Arc::new(Self { link: link.clone(), clock: clock.clone(), side, doorbell }) as _
        })
    }

    fn next_event(&self) -> Option<Event> {
        let (link, now) = (&mut *self.link.lock(), *self.clock.lock());
        let side = &mut link.sides[self.side];
        let bytes = match side.due.first_entry().filter(|it| it.key().0 <= now as u64)?.remove() {
            Happening::Event(event) => return Some(event),
            Happening::Frame(bytes) => bytes,
            Happening::Immediate(immediate) => {
                let receive = side.receives.pop_front().expect("a write must never find no buffer");
                side.filled.push_back(receive);
                return side.queue.map(|queue| Event::Notified(queue, immediate));
            }
        };
        let receive = side.receives.pop_front().expect("a frame must never find no buffer");
        let (index, len) = (receive.index, bytes.len());
        receive.bytes.part(0, len).copy_from(bytes[..].into());
        let own = side.queue.filter(|_| link.capacity.in_order);
        side.filled.extend(own.map(|_| receive));
        Some(own.map_or(Event::Received { index, len }, |it| Event::Arrived(it, index, len as u16)))
    }
}

impl Pinner for Timed {
    fn pin(&self, _: Extent, rights: Rights) -> Result<Pin, PinFailure> {
        Ok(Pin { local_key: 1, remote_key: 1, rights, region: Box::new(()) })
    }
}

impl Adapter for Timed {
    fn kind(&self) -> TransportKind {
        TransportKind::Verbs
    }

    fn device(&self) -> Device {
        Device::local(c"timed")
    }

    fn shares_receives(&self) -> bool {
        !self.link.lock().capacity.in_order
    }

    unsafe fn open_queue(
        self: Arc<Self>,
        id: QueueId,
        _: bool,
        own: &[Receive],
    ) -> Result<Box<dyn Queue>, Fault> {
        let side = &mut self.link.lock().sides[self.side];
        side.queue = Some(id);
        side.receives.extend(own);
        Ok(Box::new(TimedQueue(self.clone())))
    }

    unsafe fn post_receives(&self, receives: &[Receive]) -> usize {
        self.link.lock().sides[self.side].receives.extend(receives);
        receives.len()
    }

    fn poll(&self, report: &mut dyn FnMut(Event)) -> bool {
        while let Some(event) = self.next_event() {
            report(event);
        }
        false
    }

    fn arm(&self) {}

    fn event_fd(&self) -> BorrowedFd<'_> {
        self.doorbell.as_fd()
    }

    fn clear_event_fd(&self, _: &mut dyn FnMut(Event)) {}
}

struct TimedQueue(Arc<Timed>);

impl Queue for TimedQueue {
    fn describe(&self) -> &[u8] {
        &[]
    }

    fn join(&mut self, _: &[u8]) -> Result<(), Fault> {
        Ok(())
    }

    fn connect(&mut self) -> Result<Option<Capacity>, Fault> {
        Ok(Some(self.0.link.lock().capacity))
    }

    unsafe fn post(&mut self, batch: &[Work]) -> Result<usize, Fault> {
        let (link, now) = (&mut *self.0.link.lock(), *self.0.clock.lock());
        batch.iter().for_each(|work| link.post(self.0.side, work, now));
        Ok(batch.len())
    }

    unsafe fn repost_receives(&mut self, count: usize) -> Result<(), Fault> {
        let side = &mut self.0.link.lock().sides[self.0.side];
        side.receives.extend(side.filled.drain(..count));
        Ok(())
    }

    fn cancel(&mut self, _: &dyn Fn()) -> Result<(), Fault> {
        Ok(())
    }
}

impl Display for TimedQueue {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str("by the model")
    }
}
