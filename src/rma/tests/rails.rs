//! Two links over several rails of mock adapters, each of which moves at its own pace.

use std::cell::{Cell, RefCell};
use std::sync::Arc;

use fastrand::Rng;

use super::{Memory, Pair, Wire, leaked, model};
use crate::memory::{Extent, Region};
use crate::rma::{Access, Data, Message, Operation};
use crate::transport::adapter::Capacity;
use crate::transport::adapter::mock::{Mocks, RELIABLE, UNORDERED, connect};
use crate::transport::rails::Rails;
use crate::transport::{AnyChannel, LAST_WORD, Signal};

struct Networks {
    rails: Vec<Mocks>,
    transports: [Arc<Rails>; 2],
    signals: [Arc<Signal>; 2],
    random: RefCell<Rng>,
    /// How many steps have moved something on each rail.
    steps: Vec<Cell<usize>>,
}

impl Wire for Arc<Networks> {
    fn step(&self, side: usize) -> bool {
        let (count, first) = (self.rails.len(), self.random.borrow_mut().usize(..));
        let mut order = (0..count).map(|offset| (first % count + offset) % count);
        let moved = order.find(|&rail| self.rails[rail].step(side));
        moved.inspect(|&rail| self.steps[rail].update(|it| it + 1)).is_some()
    }

    fn take_signal(&self, side: usize) -> bool {
        self.signals[side].take()
    }

    fn reconnect(&self) -> [AnyChannel; 2] {
        let step = |side| self.rails.iter().for_each(|rail| _ = rail.step(side));
        connect(&self.transports, &self.signals, step)
    }
}

fn registered(fingerprint: u64) -> Option<Extent> {
    let all = Extent { start: Memory::START, end: Memory::START + Memory::LEN as u64 };
    (fingerprint == Memory::keys()[0].fingerprint()).then_some(all)
}

/// A pair that has so many `lanes`. The ends in `away` have a home rail that is of no use.
#[expect(clippy::arc_with_non_send_sync, reason = "it never leaves the thread")]
fn pair(capacity: Capacity, lanes: usize, away: [bool; 2], seed: u64) -> (Pair, Arc<Networks>) {
    let memories = Memory::pair();
    let regions = || memories.map(|memory| Region::window(Memory::START, memory.0));
    let rails = Vec::from_iter((0..lanes).map(|_| Mocks::new(capacity, regions(), seed)));
    let transports = [0, 1].map(|side| {
        // A rail whose one queue is taken can have no lane.
        let useless = away[side].then(|| Mocks::new(capacity, regions(), seed));
        std::mem::forget(useless.as_ref().map(Mocks::connect));
        let all = useless.iter().chain(&rails).map(|rail| rail.transports[side].clone());
        Rails::over_mocks(all, registered, LAST_WORD)
    });
    let (signals, random) = (Default::default(), Rng::with_seed(seed).into());
    let steps = vec![Cell::new(0); lanes];
    let networks = Arc::new(Networks { rails, transports, signals, random, steps });
    (Pair::over(Box::new(networks.clone()), networks.reconnect(), memories), networks)
}

fn run_model(lanes: usize, away: [bool; 2]) {
    model::run_many(|random: &mut Rng| {
        let capacity = Capacity { depth: random.choice([2, 16]).unwrap(), ..RELIABLE };
        pair(capacity, lanes, away, random.u64(..)).0
    });
}

#[test]
fn the_model_holds_over_two_and_three_rails() {
    run_model(2, [false; 2]);
    run_model(3, [false; 2]);
}

#[test]
fn the_model_holds_over_two_rails_that_keep_no_order() {
    model::run_many(|random: &mut Rng| {
        pair(UNORDERED, 2, [false, random.bool()], random.u64(..)).0
    });
}

#[test]
fn the_model_holds_where_the_main_lane_must_fetch_its_keys() {
    run_model(1, [false, true]);
    run_model(2, [true; 2]);
}

fn put(byte: u8, offset: usize, len: usize) -> Access<'static> {
    let source = leaked(len);
    source.copy_from(vec![byte; len][..].into());
    Access::Put(Data::Stable(source.as_source()), Memory::remote(offset))
}

#[test]
fn the_last_word_of_a_striped_put_lands_last() {
    for (seed, len) in (0..).zip([32, 33, 100, Memory::LEN].repeat(20)) {
        let (mut pair, networks) = pair(RELIABLE, 2, [false; 2], seed);
        pair.ends[0].post(0, put(1, 0, len));
        pair.run_until_quiet();
        let before = networks.steps[1].get();
        pair.ends[0].post(1, put(7, 0, len));
        let memory = pair.ends[1].recorder.ours;
        while memory.read()[len - LAST_WORD..len] != [7; LAST_WORD] {
            assert!(pair.wire.step(0) | pair.ends[0].poll(false), "the put has stopped");
        }
        assert_eq!(memory.read()[..len], vec![7; len]);
        assert!(networks.steps[1].get() > before, "it was not striped");
    }
}

#[test]
fn nothing_overtakes_a_write_that_another_adapter_has_yet_to_place() {
    let id = Message { kind: 0, word: 0, body: Data::EMPTY, is_flushed: true, is_overdue: false };
    for seed in 0..40 {
        let (mut pair, networks) = pair(RELIABLE, 2, [false; 2], seed);
        pair.ends[0].post(0, put(1, 0, 64));
        pair.run_until_quiet();
        networks.rails.iter().for_each(Mocks::place_late);
        let before = networks.steps[1].get();
        for (round, follows_short_put) in [(0, false), (1, true), (2, false)] {
            if follows_short_put {
                pair.ends[0].post(1 + 2 * round, put(2, 56, 8));
                pair.run_until_quiet();
            }
            let byte = 7 + round as u8;
            pair.ends[0]
                .post(2 + 2 * round, Operation { access: put(byte, 0, 64), message: Some(id) });
            while pair.ends[1].recorder.deliveries.len() == round {
                let has_polled = pair.ends[0].poll(false) | pair.ends[1].poll(false);
                assert!(pair.wire.step(0) | has_polled, "the put has stopped");
            }
            assert_eq!(pair.ends[1].recorder.ours.read()[..64], [byte; 64]);
        }
        assert!(networks.steps[1].get() > before, "nothing was striped");
    }
}
