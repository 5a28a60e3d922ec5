//! How full streams keep a [simulated link](crate::transport::adapter::timed) of 200 Gb/s.
//!
//! The clock is simulated, so each figure is the same on any machine. `make bench-model` prints them.

use std::sync::Arc;

use super::{Memory, Number, leaked};
use crate::error::{Fault, Refusal};
use crate::memory::{Extent, Region, Remote, Right};
use crate::rma::{Access, Data, Handler, Link, Message, Operation, Received};
use crate::sys::bytes::Destination;
use crate::transport::adapter::mock::{RELIABLE, connect};
use crate::transport::adapter::timed::{BYTES_PER_NANOSECOND, Clock, Timed};
use crate::transport::adapter::{Adapter, AdapterTransport, Capacity, Opened, USUAL_BUFFER};
use crate::transport::rails::{Rails, SHORTEST_STRIPE};
use crate::transport::{Signal, Transport};

/// The nanoseconds of one turn, in which each end polls once and the sender may post once.
const TURN: f64 = 200.0;
const UNDER_WAY: usize = 64;
const TRANSFERS: usize = 512;

const VERBS: Capacity =
    Capacity { depth: 64, longest_inline: 188, longest_transfer: 1 << 30, ..RELIABLE };
const EFA: Capacity =
    Capacity { depth: 128, longest_inline: 32, in_order: false, has_immediates: false, ..VERBS };
const CXI: Capacity =
    Capacity { longest_inline: 192, longest_ordered: usize::MAX, orders_reads: false, ..EFA };

const ADAPTERS: [(&str, Capacity); 3] = [("verbs", VERBS), ("efa", EFA), ("cxi", CXI)];

#[derive(Clone, Copy, Debug, PartialEq)]
enum Stream {
    Puts,
    Gets,
    /// A packed put of 8 bytes goes before each long one.
    Mixed,
}

/// Counts the ids at its end, and has the same few bytes at every address.
struct Counter {
    bytes: Destination<'static>,
    local: usize,
    remote: usize,
}

/// The token of what the stream does not count.
const UNCOUNTED: usize = usize::MAX;

impl Handler for Counter {
    type Token = Number;

    fn open(&self, _: u64, address: u64, _: u64, _: Right) -> Result<Region, Refusal> {
        Ok(Region::window(address, self.bytes))
    }

    fn allocate(&mut self, _: u8, _: u64) -> Result<Vec<u8>, Fault> {
        unreachable!("no message has a body")
    }

    fn received(&mut self, message: Received<'_>) -> Result<(), Fault> {
        self.remote += usize::from(message.word != UNCOUNTED as u64);
        Ok(())
    }

    fn completed(&mut self, Number(number): Number, outcome: Result<(), Fault>) {
        outcome.unwrap();
        self.local += usize::from(number != UNCOUNTED);
    }
}

fn id(number: usize, is_overdue: bool) -> Option<Message<'static>> {
    Some(Message { kind: 0, word: number as u64, body: Data::EMPTY, is_flushed: true, is_overdue })
}

/// The payload that a stream of transfers of `len` bytes moves, from its first post to its last
/// remote id, as a share of what one link carries.
fn share_of_link(capacity: Capacity, rails: usize, stream: Stream, len: usize) -> f64 {
    let clock = Clock::default();
    let open = |adapter: Arc<dyn Adapter>| {
        let receives = if adapter.shares_receives() { 512 } else { 128 };
        let opened =
            Opened { adapter, receives, buffer_size: USUAL_BUFFER, pins: false, caveat: None };
        Arc::new(AdapterTransport::new(opened, 1, None).unwrap())
    };
    let links = Vec::from_iter((0..rails).map(|_| Timed::pair(capacity, &clock).map(open)));
    let transports = [0, 1].map(|side| {
        Rails::over_mocks(
            links.iter().map(|it| it[side].clone()),
            |_| Some(Extent::ALL),
            SHORTEST_STRIPE,
        )
    });
    let signals: [Arc<Signal>; 2] = Default::default();
    let mut ends = connect(&transports, &signals, |_| *clock.lock() += 10_000.0).map(|channel| {
        let mut link = Link::default();
        link.connect(channel);
        (link, Counter { bytes: leaked(8), local: 0, remote: 0 })
    });
    let (buffers, began) = (leaked(UNDER_WAY * len), *clock.lock());
    let place = |number: usize| Remote { address: (number * 2 * len) as u64, ..Memory::remote(0) };
    let (mut posted, mut told, mut needs_header) = (0, 0, stream == Stream::Mixed);
    while ends[1].1.remote < TRANSFERS {
        let (link, counter) = &mut ends[0];
        let (mut access, mut message, mut token) = (Access::None, None, UNCOUNTED);
        if stream == Stream::Gets && told < counter.local {
            // As in a job, the id of a get is posted once that has ended.
            (message, told) = (id(told, true), told + 1);
        } else if posted < TRANSFERS.min(counter.local + UNDER_WAY) && needs_header {
            let header = Data::Transient(counter.bytes.as_source());
            (access, message) =
                (Access::Put(header, place(posted).offset(len)), id(UNCOUNTED, false));
            needs_header = false;
        } else if posted < TRANSFERS.min(counter.local + UNDER_WAY) {
            let buffer = buffers.part(posted % UNDER_WAY * len, len);
            (access, message) = match stream {
                Stream::Gets => (Access::Get(buffer, place(posted)), None),
                _ => (
                    Access::Put(Data::Stable(buffer.as_source()), place(posted)),
                    id(posted, false),
                ),
            };
            (token, posted, needs_header) = (posted, posted + 1, stream == Stream::Mixed);
        }
        if token != UNCOUNTED || message.is_some() {
            link.post(Operation { access, message }, Number(token), counter).unwrap();
        }
        *clock.lock() += TURN;
        for ((link, counter), transport) in ends.iter_mut().zip(&transports) {
            transport.poll(&mut |_| {});
            link.poll(true, counter, |_| false).unwrap();
        }
        assert!(*clock.lock() - began < 1e9, "the stream has stopped");
    }
    (TRANSFERS * len) as f64 / BYTES_PER_NANOSECOND / (*clock.lock() - began)
}

#[test]
fn streams_fill_nine_tenths_of_the_link_from_16_kib() {
    for (name, capacity) in ADAPTERS {
        for stream in [Stream::Puts, Stream::Gets, Stream::Mixed] {
            let shares = [4 << 10, 16 << 10, 64 << 10, 256 << 10]
                .map(|len| share_of_link(capacity, 1, stream, len));
            println!("{name} {stream:?} of 4, 16, 64 and 256 KiB: {shares:.2?} of the link");
            assert!(shares[1..].iter().all(|&share| share >= 0.9));
        }
    }
}

#[test]
fn two_rails_carry_nearly_twice_as_much_as_one_from_1_mib() {
    for (name, capacity) in ADAPTERS {
        for stream in [Stream::Puts, Stream::Gets, Stream::Mixed] {
            let shares = [256 << 10, 1 << 20].map(|len| share_of_link(capacity, 2, stream, len));
            println!("{name} {stream:?} of 256 KiB and 1 MiB on two rails: {shares:.2?} of one");
            assert!(shares[1] >= 1.8);
        }
    }
}
