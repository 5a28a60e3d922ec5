//! Transfers of pieces: random ones for the model, and what the model does not reach.

use std::sync::Arc;

use fastrand::Rng;

use super::channel::Abilities;
use super::{Memory, Pair, leaked};
use crate::error::Fault;
use crate::rma::{Access, MOST_PIECES, Piece, PieceMap, Pieces, Stride};
use crate::sys::bytes::Destination;
use crate::transport::{Local, Reach};

/// A random transfer, whose offsets count from the start of its extents.
#[derive(Debug)]
pub struct Scattered {
    pub pieces: Vec<Piece>,
    /// The same pieces, if they are posted as these.
    strides: Option<Vec<Stride>>,
}

impl Scattered {
    /// One whose extents have at most 160 bytes. Its pieces often overlap.
    pub fn new(random: &mut Rng) -> Self {
        let longest = random.choice([2, 9, 100]).unwrap();
        let strides = random.bool().then(|| {
            let stride = |_| Stride {
                count: random.u64(1..=3),
                local: random.i64(-10..=10),
                remote: random.i64(-10..=10),
            };
            Vec::from_iter((0..3).map(stride).skip(longest as usize % 4))
        });
        let mut places = vec![[0, 0]];
        for &Stride { count, local, remote } in strides.iter().flatten() {
            let repeat = |n| {
                places.iter().map(move |[ours, theirs]| [ours + n * local, theirs + n * remote])
            };
            places = (0..count as i64).flat_map(repeat).collect();
        }
        if strides.is_none() {
            places.extend((0..random.u8(..14)).map(|_| [random.i64(0..60), random.i64(0..60)]));
        }
        let lowest = [0, 1].map(|end| places.iter().map(|it| it[end]).min().unwrap());
        let block = random.u64(1..=longest);
        let pieces = places.iter().map(|[ours, theirs]| Piece {
            local: (ours - lowest[0]) as u64,
            remote: (theirs - lowest[1]) as u64,
            size: if strides.is_some() { block } else { random.u64(1..=longest) },
        });
        Self { pieces: pieces.collect(), strides }
    }

    pub fn map(&self) -> PieceMap {
        match &self.strides {
            Some(strides) => PieceMap::strided(self.pieces[0].size, strides.iter().copied()),
            None => PieceMap::listed(self.pieces.iter().copied()),
        }
        .unwrap()
    }

    /// The lengths of the local extent and of the remote one.
    pub fn extents(&self) -> [usize; 2] {
        let end = |of: fn(&Piece) -> u64| self.pieces.iter().map(|it| of(it) + it.size).max();
        [end(|it| it.local), end(|it| it.remote)].map(|it| it.unwrap() as usize)
    }
}

/// Every other 8 bytes of the memory, to or from the same places in `local`.
fn comb(local: Local) -> Arc<Pieces> {
    let pieces = (0..Memory::LEN / 16).map(|it| 16 * it as u64);
    let map = PieceMap::listed(pieces.map(|at| Piece { local: at, remote: at, size: 8 })).unwrap();
    Pieces::within(map, local, Memory::remote(0), Memory::LEN as u64).unwrap()
}

fn fill(bytes: Destination<'_>, byte: u8) {
    bytes.copy_from(vec![byte; bytes.len()][..].into());
}

/// Cancels a transfer after so many `steps`, and then changes its buffer.
fn cancel_after(steps: usize, reach: Reach, is_get: bool) {
    let mut abilities = Abilities { reach, depth: 2, ..Abilities::FRAMES };
    abilities.capabilities.shortest_direct_piece = 8;
    let (mut pair, local) = (Pair::new(abilities, steps as u64), leaked(Memory::LEN));
    let theirs = pair.ends[1].recorder.ours;
    let step =
        |pair: &mut Pair, side: usize| pair.wire.step(side) | pair.ends[1 - side].poll(false);
    fill(if is_get { theirs.0 } else { local }, 1);
    let direction = if is_get { Local::Get(local) } else { Local::Put(local.as_source()) };
    let pieces = comb(direction);
    pair.ends[0].post(0, Access::Pieces(&pieces));
    (0..steps).for_each(|number| _ = step(&mut pair, number % 2));

    pieces.cancel();
    while pair.ends[0].link.is_using(&pieces) {
        assert!(step(&mut pair, 0) | step(&mut pair, 1), "the pieces never end");
    }
    fill(local, 2);
    pair.run_until_quiet();
    assert_eq!(local.as_source().to_vec(), [2; Memory::LEN]);
    assert!(!theirs.read().contains(&2));

    pair.ends[0].post(1, Access::Pieces(&comb(Local::Put(local.as_source()))));
    pair.run_until_quiet();
    assert_eq!(pair.ends[0].recorder.outcomes(), [(0, Ok(())), (1, Ok(()))]);
    assert!(theirs.read().chunks(16).all(|it| it[..8] == [2; 8] && !it[8..].contains(&2)));
}

#[test]
fn a_cancelled_transfer_leaves_its_buffer_alone_and_the_link_carries_on() {
    for steps in 0..if cfg!(miri) { 3 } else { 60 } {
        for reach in [Reach::Frames, Reach::Direct] {
            [false, true].into_iter().for_each(|is_get| cancel_after(steps, reach, is_get));
        }
    }
}

/// A link that takes whatever it is given at once.
fn roomy_pair() -> Pair {
    let mut abilities = Abilities { depth: usize::MAX, ..Abilities::FRAMES };
    (abilities.capabilities.frame_len, abilities.capabilities.copied_len) = (32 << 10, 32 << 10);
    Pair::new(abilities, 0)
}

#[test]
#[cfg_attr(miri, ignore = "it takes too long")]
fn gets_with_more_pieces_than_a_target_will_hold_wait_at_the_initiator() {
    let (mut pair, into) = (roomy_pair(), leaked(1));
    let piece = Piece { local: 0, remote: 0, size: 1 };
    let map = PieceMap::listed(std::iter::repeat_n(piece, MOST_PIECES / 2 + 1)).unwrap();
    let pieces = Pieces::new(map, Local::Get(into), Memory::remote(0));
    (0..2).for_each(|number| pair.ends[0].post(number, Access::Pieces(&pieces)));
    while pair.ends[0].poll(false) | pair.wire.step(0) {}
    assert_eq!(pair.ends[0].link.frames_sent(), 16 * MOST_PIECES as u64 / 2 / (32 << 10) + 1);
    pair.run_until_quiet();
    assert_eq!(pair.ends[0].recorder.outcomes(), [(0, Ok::<(), Fault>(())), (1, Ok(()))]);
}

#[test]
#[cfg_attr(miri, ignore = "it takes too long")]
fn a_long_stream_is_spread_over_polls_at_both_ends() {
    let (mut pair, local) = (roomy_pair(), leaked(Memory::LEN));
    let again = [Stride { count: 1 << 14, local: 0, remote: 0 }];
    for (side, local) in [Local::Put(local.as_source()), Local::Get(local)].into_iter().enumerate()
    {
        let map = PieceMap::strided(Memory::LEN as u64, again.into_iter()).unwrap();
        pair.ends[0].post(side, Access::Pieces(&Pieces::new(map, local, Memory::remote(0))));
        while pair.wire.step(0) {}
        let before = pair.ends[side].link.frames_sent();
        pair.ends[side].poll(false);
        assert_eq!(pair.ends[side].link.frames_sent() - before, 32, "1 MiB of 4");
        pair.run_until_quiet();
    }
    assert_eq!(pair.ends[0].recorder.outcomes(), [(0, Ok(())), (1, Ok(()))]);
}
