//! What the model does not reach: leaving, large counts, and a link with no channel.

use super::channel::Abilities;
use super::{Memory, Pair, leaked};
use crate::error::Fault;
use crate::numeric::{Element, Operator};
use crate::rma::{Access, AtomicOp, Data, Message};
use crate::transport::{AnyChannel, Reach};

fn message(word: u64) -> Message<'static> {
    Message { kind: word as u8, word, body: Data::EMPTY, is_flushed: true, is_overdue: false }
}

fn put(bytes: &[u8]) -> Access<'_> {
    Access::Put(Data::Transient(bytes.into()), Memory::remote(0))
}

#[test]
fn operations_wait_for_a_channel() {
    let mut pair = Pair::new(Abilities::FRAMES, 0);
    let channel = std::mem::replace(pair.ends[0].link.channel(), AnyChannel::disconnected());
    pair.ends[0].disconnect(Fault::Dropped);
    pair.ends[0].post(0, put(&[7; 100]));
    pair.run_until_quiet();
    assert_eq!(pair.ends[0].recorder.outcomes(), []);
    pair.ends[0].link.connect(channel);
    pair.run_until_quiet();
    assert_eq!(pair.ends[0].recorder.outcomes(), [(0, Ok(()))]);
    assert_eq!(pair.ends[1].recorder.ours.read()[..100], [7; 100]);
}

#[test]
#[cfg_attr(miri, ignore = "it takes too long")]
fn acknowledgements_work_beyond_their_sixteen_bits() {
    const COUNT: usize = 70_000;
    let mut pair = Pair::new(Abilities { depth: 64, ..Abilities::FRAMES }, 0);
    for batch in 0..COUNT / 1000 {
        (0..1000).for_each(|number| pair.ends[0].post(number, message(batch as u64)));
        pair.ends[0].post(1000, Access::Flush);
        pair.run_until_quiet();
        assert_eq!(pair.ends[0].recorder.outcomes()[1000..], [(1000, Ok(()))]);
        assert_eq!(pair.ends[1].recorder.deliveries.len(), 1000);
        pair.ends[0].recorder.completions.clear();
        pair.ends[1].recorder.deliveries.clear();
    }
}

#[test]
#[cfg_attr(miri, ignore = "it takes too long")]
fn more_gets_than_a_target_will_hold_wait_at_the_initiator() {
    let mut pair = Pair::new(Abilities { depth: 4096, ..Abilities::FRAMES }, 0);
    let into = leaked(8);
    (0..2000).for_each(|number| pair.ends[0].post(number, Access::Get(into, Memory::remote(0))));
    while pair.wire.step(0) {}
    pair.run_until_quiet();
    assert_eq!(pair.ends[0].recorder.outcomes(), Vec::from_iter((0..2000).map(|it| (it, Ok(())))));
}

#[test]
fn a_reply_may_be_longer_than_the_window_of_a_target_that_has_posted_nothing() {
    let mut abilities = Abilities::FRAMES;
    (abilities.capabilities.window, abilities.capabilities.has_side_acknowledgements) = (2, true);
    let mut pair = Pair::new(abilities, 0);
    pair.ends[0].post(0, Access::Get(leaked(Memory::LEN), Memory::remote(0)));
    pair.run_until_quiet();
    assert_eq!(pair.ends[0].recorder.outcomes(), [(0, Ok(()))]);
}

#[test]
fn a_put_is_not_applied_again_while_its_message_waits_for_memory() {
    let mut pair = Pair::new(Abilities::FRAMES, 0);
    pair.ends[1].recorder.is_out_of_memory = true;
    pair.ends[0].post(0, crate::rma::Operation { access: put(&[1]), message: Some(message(5)) });
    pair.run_until_quiet();
    let target = &mut pair.ends[1];
    assert!(target.link.is_starved() && target.recorder.ours.read()[0] == 1);
    target.recorder.ours.0.part(0, 1).copy_from([2][..].into());
    (target.recorder.is_out_of_memory, target.recorder.takes_words) = (false, true);
    pair.run_until_quiet();
    let [delivery] = &pair.ends[1].recorder.deliveries[..] else { panic!("one was sent") };
    assert_eq!((delivery.word, delivery.memory[0]), (5, 2));
}

#[test]
fn a_mapped_put_cannot_be_withdrawn_while_its_message_waits_for_room() {
    let mut pair = Pair::new(Abilities { reach: Reach::Mapped, depth: 1, ..Abilities::FRAMES }, 0);
    let (end, source) = (&mut pair.ends[0], leaked(100).as_source());
    end.post(0, message(0));
    let access = Access::Put(Data::Stable(source), Memory::remote(0));
    end.post(1, crate::rma::Operation { access, message: Some(message(1)) });
    assert!(end.link.has_backlog() && end.link.unstarted(1).unwrap().is_empty());
}

#[test]
fn discarded_outputs_are_never_written() {
    for reach in [Reach::Frames, Reach::Mapped] {
        let mut pair = Pair::new(Abilities { reach, ..Abilities::FRAMES }, 0);
        pair.ends[1].recorder.ours.0.copy_from([9; Memory::LEN][..].into());
        let (into, end) = (leaked(108), &mut pair.ends[0]);
        let (add, one) = (AtomicOp::Combine(Element::U64, Operator::Sum), [1; 8]);
        // The mapped accesses wait behind this frame.
        end.post(0, crate::rma::Operation { access: put(&[9]), message: Some(message(0)) });
        end.post(1, Access::Get(into.part(8, 100), Memory::remote(0)));
        let operand = Data::Transient(one[..].into());
        end.post(2, Access::Fetch(add, operand, Memory::remote(0), into.part(0, 8)));
        end.link.discard_outputs();
        pair.run_until_quiet();
        assert_eq!(pair.ends[0].recorder.outcomes(), [0, 1, 2].map(|it| (it, Ok(()))));
        assert_eq!(into.as_source().to_vec(), [0; 108]);
        assert_eq!(pair.ends[1].recorder.ours.read()[..8], [10; 8]);
    }
}

#[test]
fn after_a_goodbye_nothing_is_sent_and_only_a_flush_with_nothing_to_lose_succeeds() {
    let mut pair = Pair::new(Abilities::FRAMES, 0);
    pair.ends[1].post(0, Access::Goodbye);
    pair.run_until_quiet();
    assert!(pair.ends[0].link.has_peer_left());
    pair.ends[0].post(0, Message { is_flushed: false, ..message(0) });
    pair.ends[0].post(1, Access::Flush);
    pair.ends[0].post(2, put(&[1]));
    pair.ends[0].post(3, Access::Flush);
    pair.run_until_quiet();
    pair.ends[0].disconnect(Fault::Left);
    let left = Err(Fault::Left);
    assert_eq!(pair.ends[0].recorder.outcomes(), [(0, left), (1, Ok(())), (2, left), (3, left)]);
    assert!(pair.ends[1].recorder.deliveries.is_empty());
}

#[test]
fn a_discarded_value_is_not_written_and_the_others_are() {
    // With room for one frame, the second fetch is still in the backlog.
    for discarded in [0, 1] {
        let mut pair = Pair::new(Abilities { depth: 1, ..Abilities::FRAMES }, 0);
        pair.ends[1].recorder.ours.0.copy_from([9; Memory::LEN][..].into());
        let (into, end) = (leaked(16), &mut pair.ends[0]);
        let (add, zero) = (AtomicOp::Combine(Element::U64, Operator::Sum), [0; 8]);
        for number in [0, 1] {
            let (operand, into) = (Data::Transient(zero[..].into()), into.part(8 * number, 8));
            end.post(number, Access::Fetch(add, operand, Memory::remote(0), into));
        }
        end.link.discard_value(discarded);
        pair.run_until_quiet();
        let expected = [0, 1].map(|number| [if number == discarded { 0 } else { 9 }; 8]);
        assert_eq!(into.as_source().to_vec(), expected.concat());
    }
}

#[test]
fn more_wake_ups_than_an_acknowledgement_can_count_leave_the_window_open() {
    let mut abilities = Abilities { reach: Reach::Mapped, ..Abilities::FRAMES };
    abilities.capabilities.has_side_acknowledgements = true;
    let mut pair = Pair::new(abilities, 0);
    let add = AtomicOp::Combine(Element::U64, Operator::Sum);
    for _ in 0..=u16::MAX as u32 + 100 {
        let atomic = Access::Atomic(add, Data::Transient([0; 8][..].into()), Memory::remote(0));
        assert!(pair.ends[0].link.try_post_mapped(atomic));
        while pair.wire.step(0) | pair.ends[1].poll(false) {}
    }
    pair.ends[0].post(0, message(0));
    pair.run_until_quiet();
    assert_eq!(pair.ends[1].recorder.deliveries.len(), 1);
}
