//! Two ends of a real link in one process.

use proptest::prelude::*;

use super::*;
use crate::error::Refusal;
use crate::memory::Remote;
use crate::sys::bytes::Source;
use crate::testing::{pattern, seeded};
use crate::transport::bench::{self, End};
use crate::transport::{Admission, Local, Operation, Record};

/// Two ends, of which those that are `visible` allow cross-memory copies.
fn pair(visible: [bool; 2]) -> [End; 2] {
    let arenas = bench::arenas();
    let rank = |rank: Rank| {
        let arena = arenas[rank as usize];
        let shm = Arc::new(Shm::new(rank, 2, arena.registry).unwrap());
        arena.registry.attach(0, Some(shm.clone()));
        (arena, shm as _)
    };
    bench::connect([0, 1].map(rank), visible).unwrap()
}

fn settle(ends: &mut [End; 2]) {
    bench::settle(ends, |_| true);
}

proptest! {
    #![proptest_config(seeded(96))]

    #[test]
    fn operations_take_effect_in_order_by_every_route(
        visible in any::<[bool; 2]>(),
        script in bench::scripts(),
        seed in any::<u64>(),
    ) {
        bench::check_order(pair(visible), script, seed)?;
    }
}

#[test]
fn a_stream_is_taken_in_order_around_a_put_that_is_refused() {
    bench::check_stream_around_a_refusal(pair([true; 2]));
}

#[test]
fn frames_that_meet_a_released_registration_fail_alone_and_change_nothing() {
    let mut ends = pair([false; 2]);
    let (ours, theirs) = (ends[0].arena, ends[1].arena);
    ours.write(0, &pattern(1, 50_000));
    let (remote, data) = (theirs.remote(0), ours.part(0, 8000));
    let record = |word| Some(Record { kind: 0, word, body: Source::EMPTY });
    for operation in [
        Operation::Packed { data: data.part(0, 8).as_source(), to: remote, record: record(1) },
        Operation::Transfer { local: Local::Put(data.as_source()), remote, record: record(2) },
        Operation::Transfer { local: Local::Get(data), remote, record: None },
        Operation::Send(record(3).unwrap()),
    ] {
        assert_ne!(ends[0].link.submit(&operation), Ok(Admission::Full));
    }
    theirs.registry.unregister(theirs.extent(), true).unwrap();
    settle(&mut ends);
    assert_eq!(ends[0].reports.lost, [Refusal::StaleKey]);
    assert_eq!(ends[0].reports.finished, [Err(Refusal::StaleKey); 2]);
    assert_eq!(ends[1].reports.records, [(3, Vec::new())]);
    assert_eq!(theirs.read(0, 8000), [0; 8000]);
    assert_eq!(ours.read(0, 50_000), pattern(1, 50_000));
}

#[test]
fn a_key_beyond_the_board_is_checked_by_the_target() {
    let mut ends = pair([true; 2]);
    let (ours, theirs) = (ends[0].arena, ends[1].arena);
    let byte = |offset: usize| Extent::new(theirs.extent().start + offset as u64, 1).unwrap();
    let (first, len) = (layout::PUBLISHED_SLOTS, 200_000);
    let last = Extent::new(byte(first).start, len as u64).unwrap();
    theirs.registry.unregister(theirs.extent(), true).unwrap();
    for extent in (0..first).map(byte).chain([last]) {
        // SAFETY: each is part of the arena.
        unsafe { theirs.registry.register(extent) }.unwrap();
    }
    let remote = Remote { address: last.start, key: theirs.registry.lookup(last).unwrap().key() };
    for (len, outcome) in [(len + 1, Err(Refusal::OutOfRange)), (len, Ok(()))] {
        assert_eq!(theirs.read(first, len), vec![0; len]);
        ours.write(0, &pattern(1, len));
        let local = Local::Put(ours.part(0, len).as_source());
        let admission = ends[0].link.submit(&Operation::Transfer { local, remote, record: None });
        assert_eq!(admission, Ok(Admission::Started));
        settle(&mut ends);
        assert_eq!(ends[0].reports.finished.pop(), Some(outcome));
    }
    assert_eq!(theirs.read(first, len), pattern(1, len));
}
