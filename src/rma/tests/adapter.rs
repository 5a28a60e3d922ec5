//! Two links over the adapter layer, and mock adapters beneath it.

use fastrand::Rng;

use super::{Memory, Pair, Wire, leaked, model};
use crate::memory::Region;
use crate::rma::{Access, Data, Message, Operation};
use crate::transport::adapter::Capacity;
use crate::transport::adapter::mock::{ACCESS_ERROR, Mocks, RELIABLE, UNORDERED};
use crate::transport::{AnyChannel, Header, LAST_WORD};

impl Wire for Mocks {
    fn step(&self, side: usize) -> bool {
        self.step(side)
    }

    fn take_signal(&self, side: usize) -> bool {
        self.signals[side].take()
    }

    fn reconnect(&self) -> [AnyChannel; 2] {
        self.connect()
    }
}

fn pair(capacity: Capacity, seed: u64) -> Pair {
    let memories = Memory::pair();
    let regions = memories.map(|memory| Region::window(Memory::START, memory.0));
    let mocks = Mocks::new(capacity, regions, seed);
    let channels = mocks.connect();
    Pair::over(Box::new(mocks), channels, memories)
}

fn run_model(capacity: Capacity) {
    model::run_many(|random: &mut Rng| {
        pair(Capacity { depth: random.choice([1, 2, 16]).unwrap(), ..capacity }, random.u64(..))
    });
}

#[test]
fn the_model_holds_over_a_reliable_queue_pair() {
    run_model(RELIABLE);
}

#[test]
fn the_model_holds_where_frames_and_transfers_are_reordered() {
    run_model(UNORDERED);
}

#[test]
fn the_model_holds_where_only_short_transfers_keep_their_order() {
    run_model(Capacity { longest_ordered: 24, ..UNORDERED });
}

#[test]
fn the_model_holds_where_only_writes_keep_their_order() {
    run_model(Capacity { longest_ordered: usize::MAX, orders_reads: false, ..UNORDERED });
}

fn put(offset: usize, len: usize) -> Access<'static> {
    let source = leaked(len);
    source.copy_from(vec![7; len][..].into());
    Access::Put(Data::Stable(source.as_source()), Memory::remote(offset))
}

#[test]
fn the_last_word_of_a_put_lands_last() {
    for (seed, len) in (0..).zip([9, 64, 65, 100, 108, Memory::LEN]) {
        for capacity in [RELIABLE, UNORDERED] {
            let mut pair = pair(capacity, seed);
            pair.ends[0].post(0, put(0, len));
            let memory = pair.ends[1].recorder.ours;
            while memory.read()[len - LAST_WORD..len] != [7; LAST_WORD] {
                assert!(pair.wire.step(0) | pair.ends[0].poll(false), "the put has stopped");
            }
            assert_eq!(memory.read()[..len], vec![7; len]);
        }
    }
}

#[test]
fn of_two_gets_into_one_place_the_later_wins() {
    for seed in 0..20 {
        for capacity in [UNORDERED, Capacity { has_windows: true, ..RELIABLE }] {
            let (mut pair, into) = (pair(capacity, seed), leaked(80));
            pair.ends[1]
                .recorder
                .ours
                .0
                .part(0, 160)
                .copy_from([[1; 80], [2; 80]].concat()[..].into());
            pair.ends[0].post(0, Access::Get(into, Memory::remote(0)));
            pair.ends[0].post(1, Access::Get(into, Memory::remote(80)));
            while pair.wire.step(0) {}
            pair.run_until_quiet();
            assert_eq!(into.as_source().to_vec(), [2; 80]);
        }
    }
}

#[test]
fn after_a_failure_every_operation_has_ended_and_no_memory_is_touched() {
    let (mut pair, into) = (pair(RELIABLE, 0), leaked(8));
    pair.ends[1].recorder.ours.0.part(0, 8).copy_from([1; 8][..].into());
    pair.ends[0].post(0, put(Memory::LEN - 149, 150));
    pair.ends[0].post(1, Access::Get(into, Memory::remote(0)));
    while pair.wire.step(0) {}
    let end = &mut pair.ends[0];
    assert_eq!(end.link.poll(true, &mut end.recorder, |_| false), Err(ACCESS_ERROR));
    end.disconnect(ACCESS_ERROR);
    assert_eq!(end.recorder.outcomes(), [0, 1].map(|it| (it, Err(ACCESS_ERROR))));
    assert!(!pair.wire.step(0));
    assert_eq!(into.as_source().to_vec(), [0; 8]);
    assert_eq!(pair.ends[1].recorder.ours.read()[8..], [0; Memory::LEN - 8]);
}

#[test]
fn an_id_that_is_still_on_its_way_when_its_put_completes_counts_as_unconfirmed() {
    let mut pair = pair(Capacity { depth: 16, ..RELIABLE }, 0);
    let id = Message { kind: 0, word: !0, body: Data::EMPTY, is_flushed: true, is_overdue: false };
    pair.ends[0].post(0, Operation { access: put(0, 8), message: Some(id) });
    while pair.ends[0].recorder.completions.is_empty() {
        assert!(pair.wire.step(0));
        pair.ends[0].poll(false);
    }
    assert_eq!(pair.ends[0].link.unconfirmed(), 1);
}

#[test]
fn disconnecting_cancels_the_transfers_that_are_under_way() {
    let mut pair = pair(RELIABLE, 0);
    pair.ends[0].post(0, put(0, 100));
    pair.ends[0].disconnect(crate::error::Fault::Died);
    assert!(!pair.wire.step(0));
    assert_eq!(pair.ends[1].recorder.ours.read(), [0; Memory::LEN]);
}

#[test]
fn a_burst_shares_a_send_and_keeps_its_order_with_a_transfer_and_a_longer_frame() {
    for (capacity, seed) in [RELIABLE, UNORDERED].into_iter().zip(0..) {
        let regions = Memory::pair().map(|memory| Region::window(Memory::START, memory.0));
        let mocks = Mocks::new(Capacity { depth: 16, ..capacity }, regions, seed);
        let [mut ours, mut theirs] = mocks.connect();
        let frames = Vec::from_iter((0..12).map(|tag| {
            let len = if tag == 10 { 300 } else { tag };
            (Header { tag, acknowledged: 0, words: [1, 2, 3] }, vec![tag as u8; len.into()])
        }));
        let mut post = |(header, body): &(Header, Vec<u8>)| {
            assert!(ours.send(*header, body[..].into()));
            (ours.flush(true), mocks.unfinished_work(0))
        };
        assert_eq!(post(&frames[0]), (false, 1));
        assert!(frames[1..10].iter().all(|frame| post(frame) == (true, 1)));
        assert_eq!(post(&frames[10]), (false, 3));
        post(&frames[11]);
        assert!(ours.post_copied_write([1][..].into(), Memory::remote(0)));
        assert_eq!((ours.flush(true), mocks.unfinished_work(0)), (false, 5));

        let mut received = Vec::new();
        while mocks.step(0) | theirs.progress(true) {
            theirs.progress(true);
            while let Some(frame) = theirs.receive().unwrap() {
                received.push((frame.header, frame.body.to_vec()));
                theirs.advance();
            }
            theirs.release(0, false);
        }
        assert_eq!(received, frames);
    }
}
