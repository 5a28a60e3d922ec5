//! Links over mock adapters, with limits far below any device's.

use proptest::prelude::*;

mod safety;

use super::mock::{ACCESS_ERROR, Counts, Mock, USUAL};
use super::*;
use crate::memory::{Key, Remote};
use crate::testing::{pattern, seeded};
use crate::transport::bench::{self, ARENA, End, settle};
use crate::transport::{Admission, Local, Operation, Record};

fn pair(capacity: Capacity, receives: usize, seed: u64) -> ([End; 2], [Mock; 2]) {
    let (arenas, mocks) = (bench::arenas(), Mock::pair(capacity, seed));
    let rank = |rank: usize| {
        let (arena, adapter) = (arenas[rank], Arc::new(mocks[rank].clone()));
        let pins = capacity.relay.is_none();
        let opened = Opened { adapter, receives, pins, caveat: None };
        let transport = Rdma::new(opened, (2, arena.registry), Duration::from_secs(5));
        let transport = Arc::new(transport.unwrap());
        if pins {
            arena.registry.pin_with(transport.clone()).unwrap();
        }
        (arena, transport as _)
    };
    (bench::connect([0, 1].map(rank), [false; 2]).unwrap(), mocks)
}

fn capacities() -> impl Strategy<Value = Capacity> {
    let one_of = |values: &'static [usize]| prop::sample::select(values);
    (
        one_of(&[1, 2, 3, 16, DEEPEST_QUEUE]),
        one_of(&[0, 60, 188]),
        one_of(&[4096, 100_000, 1 << 30]),
        any::<bool>(),
        one_of(&[0, 4096, usize::MAX]),
        prop::sample::select(
            &[None, None, Some(Addressing::Virtual), Some(Addressing::Offset)][..],
        ),
    )
        .prop_map(
            |(depth, longest_inline, longest_transfer, in_order, longest_ordered, relay)| {
                Capacity {
                    depth,
                    longest_inline,
                    longest_transfer,
                    in_order: in_order && relay.is_none(),
                    longest_ordered,
                    relay,
                    ..USUAL
                }
            },
        )
}

fn put(ends: &[End; 2], len: usize, remote: Remote) -> Operation<'static> {
    let local = Local::Put(ends[0].arena.part(0, len).as_source());
    Operation::Transfer { local, remote, record: Some(Record::quick(7)) }
}

fn short_put(ends: &[End; 2]) -> Operation<'static> {
    let (data, to) = (ends[0].arena.part(0, 8).as_source(), ends[1].arena.remote(0));
    Operation::Packed { data, to, record: Some(Record::quick(7)) }
}

proptest! {
    #![proptest_config(seeded(240))]

    #[test]
    fn operations_take_effect_in_order_within_any_limits(
        capacity in capacities(),
        receives in prop::sample::select(&[1, 3, USUAL_RECEIVES][..]),
        script in bench::scripts(),
        seed in any::<u64>(),
    ) {
        bench::check_order(pair(capacity, receives, seed).0, script, seed)?;
    }

    /// Each end needs the other's acknowledgements while its own queue is full.
    #[test]
    fn floods_in_both_directions_never_lock(capacity in capacities(), seed in any::<u64>()) {
        const EACH: usize = 400;
        let (mut ends, _) = pair(capacity, 4, seed);
        let (mut random, mut sent) = (fastrand::Rng::with_seed(seed), [0; 2]);
        for _ in 0..1_000_000 {
            let operation = if random.u8(..50) == 0 { put(&ends, 9, ends[1].arena.remote(0)) } else { short_put(&ends) };
            if sent[0] < EACH && ends[0].link.submit(&operation) != Ok(Admission::Full) {
                sent[0] += 1;
            } else if sent == [EACH; 2] {
                break;
            } else {
                ends[0].poll();
            }
            if random.bool() {
                ends.reverse();
                sent.reverse();
            }
        }
        prop_assert_eq!(sent, [EACH; 2]);
        settle(&mut ends, |ends| ends.iter().all(|end| end.reports.records.len() == EACH));
    }
}

#[test]
fn a_stream_is_taken_in_order_around_a_put_that_is_refused() {
    for in_order in [true, false] {
        bench::check_stream_around_a_refusal(pair(Capacity { in_order, ..USUAL }, 64, 1).0);
    }
}

#[test]
fn a_put_costs_one_doorbell_and_a_stream_few_completions() {
    let (mut ends, [mock, _]) = pair(USUAL, USUAL_RECEIVES, 1);
    let (large, short) = (put(&ends, 1 << 20, ends[1].arena.remote(0)), short_put(&ends));
    let mut cost = |operation: Operation<'_>, times: usize| {
        let (before, expected) = (mock.counts(), ends[1].reports.records.len() + times);
        (0..times).for_each(|_| {
            _ = bench::submit(&mut ends, &operation, &mut fastrand::Rng::with_seed(1))
        });
        settle(&mut ends, |ends| ends[1].reports.records.len() == expected);
        let Counts { requests, doorbells, signalled } = mock.counts();
        (requests - before.requests, doorbells - before.doorbells, signalled - before.signalled)
    };
    assert_eq!(cost(large, 1), (2, 1, 1));
    assert_eq!(cost(short, 1), (1, 1, 0));
    let (requests, _, signalled) = cost(short, 3200);
    assert_eq!(requests, 3200);
    assert!(signalled <= 3200 / 16);
}

#[test]
fn a_cut_put_that_ends_past_the_registration_changes_nothing() {
    let (mut ends, _) = pair(Capacity { longest_transfer: 4096, ..USUAL }, 8, 1);
    ends[0].arena.write(0, &pattern(1, 10_000));
    let operation = put(&ends, 10_000, ends[1].arena.remote(ARENA - 9999));
    assert_eq!(ends[0].link.submit(&operation), Ok(Admission::Started));
    let failure = (0..1000).find_map(|_| ends[0].try_poll().err());
    assert_eq!(failure, Some(ACCESS_ERROR));
    ends[1].poll();
    assert_eq!(ends[1].arena.read(ARENA - 9999, 9999), [0; 9999]);
    assert!(ends[0].reports.finished.is_empty() && ends[1].reports.records.is_empty());
}

#[test]
fn a_key_with_either_half_changed_is_refused_at_the_post() {
    let (mut ends, _) = pair(USUAL, 8, 1);
    let remote @ Remote { key: Key { id, token }, .. } = ends[1].arena.remote(0);
    for key in [
        Key { id: id ^ 1, token },
        Key { id, token: token ^ 1 << 40 },
        Key { id: !id, token: !token },
    ] {
        let operation = put(&ends, 9, Remote { key, ..remote });
        assert_eq!(ends[0].link.submit(&operation), Err(Refusal::StaleKey));
    }
}

#[test]
fn a_transfer_keeps_its_range_pinned_until_it_ends_and_no_longer() {
    let (mut ends, [mock, _]) = pair(USUAL, 8, 1);
    let (ours, registered) = (ends[0].arena, mock.pins());
    let operation = put(&ends, 1000, ends[1].arena.remote(0));
    for count in 1..=2 {
        assert_eq!(ends[0].link.submit(&operation), Ok(Admission::Started));
        // The first time it borrows the registration's pin, and the second it makes its own.
        let _ = ours.registry.unregister(ours.extent(), false);
        assert_eq!(mock.pins(), registered);
        settle(&mut ends, |ends| ends[0].reports.finished.len() == count);
        assert_eq!(mock.pins(), registered - 1);
    }
}

#[test]
fn a_link_is_flushed_only_once_its_messages_are_at_the_peer() {
    for (seed, in_order) in (0..20).zip([true, false].into_iter().cycle()) {
        let ([mut ours, mut theirs], _) = pair(Capacity { in_order, depth: 4, ..USUAL }, 64, seed);
        let body = pattern(1, 10_000);
        let record = Record { kind: 1, word: 2, body: body[..].into() };
        assert_eq!(ours.link.submit(&Operation::Send(record)), Ok(Admission::Finished));
        for _ in 0..100_000 {
            if ours.link.flush() {
                break;
            }
            ours.poll();
            theirs.poll();
        }
        drop(ours);
        theirs.poll();
        assert!(theirs.reports.records == [(2, body)], "seed {seed}");
    }
}

const UNORDERED: Capacity = Capacity { in_order: false, ..USUAL };
const RELAYED: Capacity = Capacity { relay: Some(Addressing::Offset), ..UNORDERED };

#[test]
fn writes_are_pipelined_as_far_as_the_adapter_orders_them_and_records_never() {
    for (len, record, at_once) in [(4096, None, 6), (4097, None, 1), (9, Some(Record::quick(7)), 1)]
    {
        let (mut ends, [mock, _]) = pair(Capacity { longest_ordered: 4096, ..UNORDERED }, 8, 1);
        let local = Local::Put(ends[0].arena.part(0, len).as_source());
        let operation = Operation::Transfer { local, remote: ends[1].arena.remote(0), record };
        let before = mock.counts().requests;
        (0..3).for_each(|_| _ = ends[0].link.submit(&operation));
        // Flushing posts what the queue had no room for, and does not poll.
        (0..100).for_each(|_| _ = ends[0].link.flush());
        assert_eq!(mock.counts().requests - before, at_once, "{len}");
    }
}

#[test]
fn a_relayed_transfer_that_is_refused_fails_alone() {
    let (mut ends, _) = pair(RELAYED, 8, 1);
    let data = pattern(1, 10_000);
    ends[0].arena.write(0, &data);
    for at in [ARENA - 9999, 0] {
        let operation = put(&ends, 10_000, ends[1].arena.remote(at));
        assert_eq!(ends[0].link.submit(&operation), Ok(Admission::Started));
    }
    settle(&mut ends, |ends| ends[0].reports.finished.len() == 2);
    assert_eq!(ends[0].reports.finished, [Err(Refusal::OutOfRange), Ok(())]);
    assert_eq!(ends[1].reports.records.len(), 1);
    assert!(
        ends[1].arena.read(ARENA - 9999, 9999) == [0; 9999]
            && ends[1].arena.read(0, 10_000) == data
    );
}

#[test]
fn a_short_relayed_put_sends_what_an_earlier_get_fetched() {
    let (mut ends, _) = pair(RELAYED, 8, 1);
    ends[1].arena.write(0, &pattern(1, 100));
    let local = Local::Get(ends[0].arena.part(0, 100));
    let get = Operation::Transfer { local, remote: ends[1].arena.remote(0), record: None };
    for operation in [get, put(&ends, 100, ends[1].arena.remote(100))] {
        assert_eq!(ends[0].link.submit(&operation), Ok(Admission::Started));
    }
    settle(&mut ends, |ends| ends[0].reports.finished.len() == 2);
    assert_eq!(ends[1].arena.read(100, 100), pattern(1, 100));
}

#[test]
fn a_peer_that_has_answered_the_last_flush_sends_nothing_more() {
    let (mut ends, [_, theirs]) = pair(UNORDERED, 8, 1);
    ends[0].link.part();
    for _ in 0..1000 {
        ends[0].link.flush();
        ends.iter_mut().for_each(|end| _ = end.poll());
    }
    assert!(ends[0].link.flush());
    let before = theirs.counts().requests;
    assert_eq!(ends[1].link.submit(&Operation::Send(Record::quick(1))), Ok(Admission::Full));
    ends[1].link.part();
    (0..100).for_each(|_| _ = ends[1].link.flush());
    assert_eq!(theirs.counts().requests, before);
}
