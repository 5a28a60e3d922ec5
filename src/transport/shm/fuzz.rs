//! See [`crate::fuzzing`].

use std::sync::Arc;

use super::Shm;
use super::layout::{Kind, Tag};
use super::ring::Writer;
use crate::fuzzing::{Input, Victim};
use crate::testing::Arena;
use crate::transport::bench;

pub fn frames(mut input: Input<'_>) {
    thread_local! {
        static UNUSED: Arena = Arena::new(0);
    }
    let (victim, arena) = (Victim::new(), UNUSED.with(|arena| *arena));
    let ranks = [0, 1].map(|rank| Arc::new(Shm::new(rank, 2, victim.registry).unwrap()));
    let [_keeps_the_ring, mut reader] =
        bench::connect(ranks.clone().map(|shm| (arena, shm as _)), [false; 2]).unwrap();
    let (channel, mut writer) = (&ranks[0].channels[1].lock().clone().unwrap(), Writer::default());
    while !input.is_spent() {
        let (body, place) = (input.piece(), victim.place(&mut input));
        let any = Tag(input.number() as u32);
        let labelled = Tag::new(Kind::Write).with_record(1, input.byte().into());
        let tag = input.choose(&[Tag::QUICK, labelled, any, any]);
        let words = [input.number(), place.address, place.key.id];
        writer.write(&channel.ours.ring, tag.0, words, body.len(), |to| to.copy_from(body.into()));
        match input.byte() % 4 {
            0 => _ = reader.link.try_receive(),
            1 => reader.link.apply_arrivals(),
            2 if reader.try_poll().is_err() => break,
            _ => {}
        }
    }
    let _ = reader.try_poll();
    victim.check_guards();
}
