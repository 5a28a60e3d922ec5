//! Maps, against listing their pieces one by one.

use fastrand::Rng;

use super::*;
use crate::sys::bytes::Destination;
use crate::testing::pattern;

const ORIGIN: i64 = 2000;

/// The local offset of each byte of the stream.
fn expand(block: u64, strides: &[Stride]) -> Vec<i64> {
    strides.iter().fold(Vec::from_iter(0..block as i64), |inner, stride| {
        let repeat = |index| inner.iter().map(move |offset| offset + index * stride.local);
        (0..stride.count as i64).flat_map(repeat).collect()
    })
}

/// Gathers and scatters the stream in random parts.
fn check(map: &PieceMap, offsets: &[i64], random: &mut Rng) {
    assert_eq!(map.len(), offsets.len());
    let Extent { start, end } = map.local_extent(ORIGIN as u64).unwrap();
    let (extent, places) =
        (start as usize..end as usize, offsets.iter().map(|it| (it + ORIGIN) as usize));
    if !map.is_empty() {
        assert_eq!(extent, places.clone().min().unwrap()..places.clone().max().unwrap() + 1);
    }
    let (memory, stream) = (pattern(1, 4000), pattern(2, map.len()));
    let (mut gathered, mut scattered, mut expected) =
        (vec![0; map.len()], memory.clone(), memory.clone());
    let mut offset = 0;
    while offset < map.len() {
        let part = offset..random.usize(offset + 1..=map.len());
        map.local.gather(
            memory[extent.clone()].into(),
            offset,
            (&mut gathered[part.clone()]).into(),
        );
        let into = Destination::from(&mut scattered[extent.clone()]);
        map.local.scatter(into, offset, stream[part.clone()].into());
        offset = part.end;
    }
    assert_eq!(gathered, Vec::from_iter(places.clone().map(|at| memory[at])));
    places.zip(stream).for_each(|(at, byte)| expected[at] = byte);
    assert_eq!(scattered, expected);
}

#[test]
fn strides_give_their_blocks_in_order_however_the_stream_is_cut() {
    let mut random = Rng::with_seed(1);
    for _ in 0..2000 {
        let block = random.choice([0, 1, 3, 4, 8, 16, 21]).unwrap();
        let strides = Vec::from_iter((0..random.u8(..4)).map(|_| {
            let local = if random.bool() { block as i64 } else { random.i64(-90..90) };
            Stride { count: random.u64(..6), local, remote: block as i64 }
        }));
        let map = PieceMap::strided(block, strides.iter().copied()).unwrap();
        check(&map, &expand(block, &strides), &mut random);
    }
}

#[test]
fn a_list_gives_its_pieces_in_order_however_the_stream_is_cut() {
    let mut random = Rng::with_seed(2);
    for _ in 0..2000 {
        let mut last = Piece::default();
        let pieces = Vec::from_iter((0..random.u8(..12)).map(|_| {
            let local = if random.bool() { last.local + last.size } else { random.u64(..900) };
            last = Piece { local, remote: last.remote + last.size, size: random.u64(..20) };
            last
        }));
        let offsets = pieces.iter().flat_map(|it| it.local as i64..(it.local + it.size) as i64);
        let map = PieceMap::listed(pieces.iter().copied()).unwrap();
        check(&map, &Vec::from_iter(offsets), &mut random);
    }
}

#[test]
fn neighbours_are_joined_only_if_they_follow_each_other_at_both_ends() {
    let count = |remote| {
        let pieces = [Piece { local: 0, remote: 0, size: 8 }, Piece { local: 8, remote, size: 8 }];
        let strides = [Stride { count: 2, local: 8, remote: remote as i64 }];
        let maps =
            [PieceMap::listed(pieces.into_iter()), PieceMap::strided(8, strides.into_iter())];
        maps.map(|map| map.unwrap().remote.count())
    };
    assert_eq!([count(8), count(9)], [[1, 1], [2, 2]]);
}

#[test]
fn whatever_overflows_or_passes_a_limit_is_refused_with_its_cause() {
    use BadPieces::*;
    let listed = |local, size, count| {
        PieceMap::listed(std::iter::repeat_n(Piece { local, remote: 0, size }, count)).err()
    };
    let strided = |block, count, local, dimensions| {
        let strides = std::iter::repeat_n(Stride { count, local, remote: 0 }, dimensions);
        PieceMap::strided(block, strides).err()
    };
    for (outcome, expected) in [
        (listed(0, 1, MOST_PIECES), None),
        (listed(0, 1, MOST_PIECES + 1), Some(TooMany)),
        (listed(u64::MAX, 1, 1), Some(Overflow)),
        (listed(u64::MAX, 0, 1), None),
        (listed(0, 1 << 39, 3), Some(TooLong)),
        (listed(0, 1 << 63, 2), Some(TooLong)),
        (strided(1, 1 << 13, 1, 2), None),
        (strided(1, 1 << 32, 1, 2), Some(TooManyBlocks)),
        (strided(1 << 39, 3, 0, 1), Some(TooLong)),
        (strided(8, 3, i64::MIN, 1), Some(Overflow)),
        (strided(8, 1, 8, MOST_DIMENSIONS + 1), Some(Dimensions)),
    ] {
        assert_eq!(outcome, expected.map(Error::from));
    }
}

#[test]
fn a_piece_outside_a_buffer_is_named_by_its_end() {
    let map =
        PieceMap::strided(8, [Stride { count: 3, local: -10, remote: 10 }].into_iter()).unwrap();
    let error =
        |origins, lengths| map.extents_within(origins, lengths).err().map(|it| it.to_string());
    assert_eq!(error([20, 0], [28, 28]), None);
    assert_eq!(
        error([19, 0], [28, 28]).unwrap(),
        "a piece lies before the start of the local buffer"
    );
    assert_eq!(
        error([20, 1], [28, 28]).unwrap(),
        "a piece ends at byte 29 of the remote buffer, which has 28"
    );
}
