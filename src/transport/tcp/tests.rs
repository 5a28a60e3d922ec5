//! Two ends of a real link in one process, over loopback.

use proptest::prelude::*;

use super::*;
use crate::memory::Remote;
use crate::sys::interfaces::Filter;
use crate::testing::{Arena, pattern, seeded};
use crate::transport::bench::{self, ARENA, End, settle};
use crate::transport::{Admission, Local, Operation, Record};

fn pair() -> [End; 2] {
    let network = Network::of_this_host(&Filter::default()).unwrap();
    let rank = |arena: Arena| {
        (
            arena,
            Arc::new(
                Tcp::new(0, (2, arena.registry), &network, false, Duration::from_secs(10)).unwrap(),
            ) as _,
        )
    };
    bench::connect(bench::arenas().map(rank), [false; 2]).unwrap()
}

fn short_put(ends: &[End; 2], offset: usize) -> Operation<'static> {
    let (data, to) = (ends[0].arena.part(offset, 8).as_source(), ends[1].arena.remote(offset));
    Operation::Packed { data, to, record: Some(Record::quick(offset as u64)) }
}

proptest! {
    #![proptest_config(seeded(96))]

    #[test]
    fn operations_take_effect_in_order(script in bench::scripts(), seed in any::<u64>()) {
        bench::check_order(pair(), script, seed)?;
    }
}

#[test]
fn a_stream_is_taken_in_order_around_a_put_that_is_refused() {
    bench::check_stream_around_a_refusal(pair());
}

#[test]
fn refused_transfers_of_any_length_change_nothing_and_fail_alone() {
    let mut ends = pair();
    let (ours, theirs) = (ends[0].arena, ends[1].arena);
    ours.write(0, &pattern(1, 1 << 20));
    let (mut random, mut expected) = (fastrand::Rng::with_seed(1), Vec::new());
    for len in [1, 3000, 70_000, 1 << 20] {
        let remote = theirs.remote(ARENA - len + 1);
        for local in [Local::Put(ours.part(0, len).as_source()), Local::Get(ours.part(0, len))] {
            let record = matches!(local, Local::Put(_)).then(|| Record::quick(1));
            bench::submit(&mut ends, &Operation::Transfer { local, remote, record }, &mut random);
            expected.push(Err(Refusal::OutOfRange));
        }
    }
    let last = short_put(&ends, 0);
    bench::submit(&mut ends, &last, &mut random);
    settle(&mut ends, |ends| !ends[1].reports.records.is_empty());
    assert_eq!(ends[0].reports.finished, expected);
    assert_eq!(ends[1].reports.records, [(0, Vec::new())]);
    assert!(
        theirs.read(8, ARENA - 8) == vec![0; ARENA - 8]
            && ours.read(0, 1 << 20) == pattern(1, 1 << 20)
    );
}

#[test]
fn an_unregister_fails_only_the_transfers_that_it_overtakes() {
    for is_get in [true, false] {
        let mut ends = pair();
        let (ours, theirs) = (ends[0].arena, ends[1].arena);
        let (from, to) = if is_get { (theirs, ours) } else { (ours, theirs) };
        from.write(0, &vec![1; ARENA]);
        let all = ours.part(0, ARENA);
        let local = if is_get { Local::Get(all) } else { Local::Put(all.as_source()) };
        let transfer = Operation::Transfer { local, remote: theirs.remote(0), record: None };
        // More than the sockets hold.
        const COUNT: usize = 40;
        (0..COUNT).for_each(|_| assert_eq!(ends[0].link.submit(&transfer), Ok(Admission::Started)));
        while to.read(0, 1) == [0] {
            ends.iter_mut().for_each(|end| _ = end.poll());
        }
        theirs.reset();
        settle(&mut ends, |ends| ends[0].reports.finished.len() == COUNT);
        let finished = &ends[0].reports.finished;
        let overtaken = Vec::from_iter(finished.iter().skip_while(|outcome| outcome.is_ok()));
        assert!(!overtaken.is_empty() && overtaken.iter().all(|&&it| it == Err(Refusal::StaleKey)));
        assert!(theirs.read(0, ARENA) == vec![0; ARENA]);
        let last = short_put(&ends, 0);
        assert_eq!(ends[0].link.submit(&last), Ok(Admission::Finished));
        settle(&mut ends, |ends| !ends[1].reports.records.is_empty());
    }
}

#[test]
fn the_first_put_of_a_burst_leaves_at_once() {
    let mut ends = pair();
    for offset in [0, 8, 16] {
        let put = short_put(&ends, offset);
        assert_eq!(ends[0].link.submit(&put), Ok(Admission::Finished));
    }
    ends[1].poll();
    assert_eq!(ends[1].reports.records.first(), Some(&(0, Vec::new())));
}

#[test]
fn what_is_flushed_survives_a_close_with_unread_input() {
    const PUTS: usize = 20_000;
    let mut ends = pair();
    let mut random = fastrand::Rng::with_seed(1);
    (0..PUTS).for_each(|number| {
        let put = short_put(&ends, 8 * number);
        bench::submit(&mut ends, &put, &mut random);
    });
    let [mut ours, mut theirs] = ends;
    let unread = Operation::Packed { data: [0; 8][..].into(), to: Remote::NOWHERE, record: None };
    assert_eq!(theirs.link.submit(&unread), Ok(Admission::Started));
    assert!((0..10_000_000).any(|_| ours.link.flush() || (theirs.poll(), false).1));
    drop(ours);
    assert_eq!(
        std::iter::repeat_with(|| theirs.try_poll()).find_map(Result::err),
        Some(Fault::Dropped)
    );
    assert_eq!(theirs.reports.records.len(), PUTS);
}

#[test]
fn puts_that_were_copied_ahead_are_reported_and_not_copied_again() {
    let mut ends = pair();
    let (ours, theirs) = (ends[0].arena, ends[1].arena);
    ours.write(0, &pattern(1, 8));
    let put = short_put(&ends, 0);
    assert_eq!(ends[0].link.submit(&put), Ok(Admission::Finished));
    ends[1].link.apply_arrivals();
    assert_eq!(theirs.read(0, 8), pattern(1, 8));
    theirs.registry.unregister(theirs.extent(), true).unwrap();
    let mut reminded = Vec::new();
    ends[1].transport.poll(&mut |peer| reminded.push(peer));
    settle(&mut ends, |_| true);
    assert_eq!(
        (reminded, ends[1].reports.records.len(), ends[0].reports.lost.len()),
        (vec![0], 1, 0)
    );
}
