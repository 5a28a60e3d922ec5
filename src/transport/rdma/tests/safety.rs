//! What a program may conclude from a last word, a flush, an unregistration or a failure.

use super::super::bounce::LONGEST_CHUNK;
use super::super::frame::LONGEST_PAYLOAD;
use super::super::message::LAST_WORD;
use super::*;

const ROUTES: [Capacity; 4] =
    [USUAL, UNORDERED, Capacity { longest_ordered: usize::MAX, ..UNORDERED }, RELAYED];

fn silent_put(ends: &[End; 2], at: usize, len: usize) -> Operation<'static> {
    let local = Local::Put(ends[0].arena.part(at, len).as_source());
    Operation::Transfer { local, remote: ends[1].arena.remote(at), record: None }
}

fn get(ends: &[End; 2], at: usize, len: usize) -> Operation<'static> {
    let local = Local::Get(ends[0].arena.part(0, len));
    Operation::Transfer { local, remote: ends[1].arena.remote(at), record: None }
}

/// Submits `operations` from the first end and polls both, until `has_shown` after some step.
fn run_until(
    ends: &mut [End; 2],
    mut operations: &[Operation<'_>],
    has_shown: impl Fn(&[End; 2]) -> bool,
) {
    for turn in 0..1_000_000 {
        if has_shown(ends) {
            return;
        }
        match operations.first().map(|next| ends[0].link.submit(next).unwrap()) {
            None | Some(Admission::Full) => _ = ends[turn % 2].poll(),
            Some(_) => operations = &operations[1..],
        }
    }
    panic!("it never shows");
}

#[test]
fn the_last_word_of_a_put_lands_after_the_rest_and_after_earlier_puts() {
    let lengths = [9, 100, LONGEST_PAYLOAD + 3, 4097, LONGEST_CHUNK + 1, 3 * LONGEST_CHUNK];
    for (route, len) in ROUTES.into_iter().flat_map(|route| lengths.map(|len| (route, len))) {
        for seed in 0..8 {
            let (mut ends, _) = pair(route, 8, seed);
            let data = pattern(1, 2 * len);
            ends[0].arena.write(0, &data);
            let puts = [silent_put(&ends, 0, len), silent_put(&ends, len, len)];
            let last_word_at = data.len() - LAST_WORD;
            run_until(&mut ends, &puts, |ends| {
                ends[1].arena.read(last_word_at, LAST_WORD) != [0; LAST_WORD]
            });
            assert!(ends[1].arena.read(0, data.len()) == data, "{len} bytes by {route:?}");
        }
    }
}

#[test]
fn a_flush_ends_after_every_earlier_put_has_landed_or_been_reported_lost() {
    const LEN: usize = 2 * LONGEST_CHUNK;
    for (route, seed) in ROUTES.into_iter().flat_map(|route| (0..8).map(move |seed| (route, seed)))
    {
        let (mut ends, _) = pair(route, 8, seed);
        let data = pattern(1, LEN);
        ends[0].arena.write(0, &data);
        let (word, record) = (ends[0].arena.part(0, 8).as_source(), Some(Record::quick(1)));
        let refused = Operation::Packed { data: word, to: Remote::NOWHERE, record };
        let operations =
            [silent_put(&ends, 8, LEN - 8), refused, short_put(&ends), Operation::FLUSH];
        run_until(&mut ends, &operations, |ends| ends[0].reports.finished.len() == 2);
        assert_eq!(ends[0].reports.finished, [Ok(()); 2]);
        assert_eq!(ends[0].reports.lost, [Refusal::OutOfRange]);
        assert!(ends[1].arena.read(0, LEN) == data, "{route:?}");
    }
}

/// Nobody polls the link, as when its lock's holder waits for the allocator whose hook this is.
#[test]
fn unregistering_waits_for_our_own_transfer_and_needs_no_poll_of_its_link() {
    for route in [USUAL, Capacity { longest_ordered: usize::MAX, ..UNORDERED }] {
        let (mut ends, [mock, _]) = pair(route, 8, 1);
        let (ours, data, pins) = (ends[0].arena, pattern(1, 10_000), mock.pins());
        ours.write(0, &data);
        let operation = silent_put(&ends, 0, 10_000);
        assert_eq!(ends[0].link.submit(&operation), Ok(Admission::Started));
        (0..100).for_each(|_| _ = ends[0].link.flush());
        ours.registry.unregister(ours.extent(), true).unwrap();
        assert!(mock.pins() == pins - 1 && ends[1].arena.read(0, 10_000) == data);
    }
}

#[test]
fn a_transfer_that_waits_for_a_stopped_peer_holds_no_pin() {
    let (mut ends, [mock, _]) = pair(USUAL, 8, 1);
    let (ours, pins) = (ends[0].arena, mock.pins());
    let (packed, direct) = (short_put(&ends), silent_put(&ends, 0, 10_000));
    assert_eq!(ends[0].link.submit(&packed), Ok(Admission::Finished));
    assert_eq!(ends[0].link.submit(&direct), Ok(Admission::Full));
    ours.registry.unregister(ours.extent(), false).unwrap();
    assert_eq!(mock.pins(), pins - 1);
}

#[test]
fn nothing_is_written_for_a_link_that_has_been_dropped() {
    const LEN: usize = 2 * LONGEST_CHUNK;
    for (route, polls) in ROUTES.into_iter().flat_map(|route| (0..6).map(move |n| (route, n))) {
        for is_target_dropped in [false, true] {
            let (mut ends, [mock, _]) = pair(route, 8, polls);
            let is_put = is_target_dropped && route.relay.is_some();
            let (written, read) =
                (ends[usize::from(is_put)].arena, ends[usize::from(!is_put)].arena);
            read.write(0, &pattern(1, LEN));
            let operation = if is_put { silent_put(&ends, 0, LEN) } else { get(&ends, 0, LEN) };
            assert_eq!(ends[0].link.submit(&operation), Ok(Admission::Started));
            (0..100).for_each(|_| _ = ends[0].link.flush());
            (0..polls as usize).for_each(|turn| _ = ends[1 - turn % 2].poll());
            // The adapters stay open, as they do for the other peers of a job.
            let _transports = ends.map(|end| end.transport);
            written.write(0, &vec![0; LEN]);
            (0..1000).for_each(|_| mock.step());
            assert!(written.read(0, LEN) == vec![0; LEN], "{route:?} after {polls} polls");
        }
    }
}

#[test]
fn unregistering_in_the_middle_of_a_relayed_get_waits_for_nobody_and_fails_it_alone() {
    const LEN: usize = ARENA;
    let (mut ends, _) = pair(RELAYED, 8, 1);
    let (theirs, data) = (ends[1].arena, pattern(1, LEN));
    theirs.write(0, &data);
    let operation = get(&ends, 0, LEN);
    run_until(&mut ends, &[operation], |ends| ends[0].arena.read(0, 8) == data[..8]);
    theirs.registry.unregister(theirs.extent(), true).unwrap();
    run_until(&mut ends, &[Operation::FLUSH], |ends| ends[0].reports.finished.len() == 2);
    assert_eq!(ends[0].reports.finished, [Err(Refusal::StaleKey), Ok(())]);
    let fetched = ends[0].arena.read(0, LEN);
    let good = fetched.iter().zip(&data).take_while(|(ours, theirs)| ours == theirs).count();
    assert!(good < LEN && fetched[good..].iter().all(|&byte| byte == 0));
}

#[test]
fn a_long_relayed_put_that_overruns_changes_nothing_and_has_no_record() {
    const LEN: usize = 5 * LONGEST_CHUNK;
    let (mut ends, _) = pair(RELAYED, 8, 1);
    ends[0].arena.write(0, &pattern(1, LEN));
    let operations = [put(&ends, LEN, ends[1].arena.remote(ARENA - LEN + 1)), Operation::FLUSH];
    run_until(&mut ends, &operations, |ends| ends[0].reports.finished.len() == 2);
    assert_eq!(ends[0].reports.finished, [Err(Refusal::OutOfRange), Ok(())]);
    assert!(ends[1].reports.records.is_empty() && ends[1].arena.read(0, ARENA) == vec![0; ARENA]);
}

#[test]
fn relaying_pins_a_bounded_amount_however_much_is_posted() {
    let (mut ends, [mock, _]) = pair(RELAYED, 8, 1);
    let (before, operation) = (mock.pins(), silent_put(&ends, 0, ARENA));
    for _ in 0..1000 {
        _ = ends[0].link.submit(&operation);
        ends[0].poll();
    }
    assert_eq!(mock.pins() - before, 8);
}

#[test]
fn the_chunks_of_a_relayed_transfer_move_together() {
    const LEN: usize = 4 * LONGEST_CHUNK;
    for is_get in [false, true] {
        let (mut ends, [_, theirs]) = pair(RELAYED, 8, 1);
        let operation = if is_get { get(&ends, 0, LEN) } else { silent_put(&ends, 0, LEN) };
        let before = theirs.pins();
        assert_eq!(ends[0].link.submit(&operation), Ok(Admission::Started));
        (0..100).for_each(|_| _ = ends[0].link.flush());
        (0..1000).for_each(|_| theirs.step());
        ends[1].poll();
        assert_eq!(theirs.pins() - before, 4);
    }
}
