//! Gathering long pieces that are in memory and not in the caches.
//!
//! A processor prefetches within each page that is being read, and only once it has seen a few
//! misses there. So one piece after another keeps few reads in flight. Copying several pages at a
//! time, a line of each in turn, takes about a quarter less time.

use std::marker::PhantomData;
use std::{array, iter, mem};

use arrayvec::ArrayVec;

use super::bytes::{Destination, Source};
use super::sync::prefetch_to_outer_cache;

/// So many chunks are copied at a time, of at most a page each.
const LANES: usize = 8;
const CHUNK: usize = 4 << 10;

/// A lane copies so many bytes while it prefetches as many, which may start its next chunk.
const STEP: usize = 1 << 10;
const LINE: usize = 64;

/// Fills `packed` from `pieces`, one after another, which must have enough bytes. Any more that they
/// have are prefetched for the next call.
pub fn gather_long<'a>(mut packed: Destination<'_>, pieces: impl Iterator<Item = Source<'a>>) {
    let mut chunks = pieces.flat_map(chunks_of);
    let mut take_chunks = || array::from_fn(|_| chunks.next().unwrap_or(Source::EMPTY));
    let mut next: [Source<'_>; LANES] = take_chunks();
    while !packed.is_empty() {
        assert!(!next[0].is_empty());
        let lanes = mem::replace(&mut next, take_chunks()).map(|chunk| {
            let len = chunk.len().min(packed.len());
            let to = packed.part(0, len);
            packed = packed.part(len, packed.len() - len);
            (to, chunk)
        });
        for at in (0..CHUNK).step_by(STEP) {
            let mut steps = ArrayVec::<_, LANES>::new();
            for (&(to, from), next) in lanes.iter().zip(&next) {
                match to.len().saturating_sub(at) {
                    0 => {}
                    rest @ ..STEP => to.part(at, rest).copy_from(from.part(at, rest)),
                    _ => {
                        let is_last = at + STEP >= from.len();
                        let ahead =
                            if is_last { next.address() } else { from.address() + at + STEP };
                        steps.push(Step::new(to.part(at, STEP), from.part(at, STEP), ahead));
                    }
                }
            }
            Step::copy_all(&steps);
        }
    }
}

/// The addresses of one lane's next [`STEP`] bytes, and of those to prefetch meanwhile. With no
/// lengths to check, the loop is short enough for the processor to run far ahead in it.
struct Step<'a> {
    to: usize,
    from: usize,
    ahead: usize,
    valid: PhantomData<(Destination<'a>, Source<'a>)>,
}

impl<'a> Step<'a> {
    #[inline(always)]
    fn new(to: Destination<'a>, from: Source<'a>, ahead: usize) -> Self {
        assert!(to.len() == STEP && from.len() == STEP);
        Self { to: to.as_source().address(), from: from.address(), ahead, valid: PhantomData }
    }

    #[inline(always)]
    fn copy_all(steps: &[Self]) {
        for at in (0..STEP).step_by(LINE) {
            for step in steps {
                prefetch_to_outer_cache(step.ahead + at);
                // SAFETY: both lines are within the ranges that `new` was given.
                unsafe {
                    Destination::new(step.to + at, LINE)
                        .copy_from(Source::new(step.from + at, LINE));
                }
            }
        }
    }
}

fn chunks_of(mut piece: Source<'_>) -> impl Iterator<Item = Source<'_>> {
    iter::from_fn(move || {
        let chunk;
        (chunk, piece) = piece.split(piece.len().min(CHUNK));
        (!chunk.is_empty()).then_some(chunk)
    })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::pattern;

    #[test]
    fn any_start_of_any_pieces_is_gathered_in_order() {
        let (mut random, memory) = (fastrand::Rng::with_seed(1), pattern(1, 5 * CHUNK));
        for _ in 0..if cfg!(miri) { 3 } else { 300 } {
            let pieces = Vec::from_iter((0..random.usize(..3 * LANES)).map(|_| {
                let len = [0, CHUNK, random.usize(..LINE), random.usize(..3 * CHUNK)];
                &memory[random.usize(..2 * CHUNK)..][..len[random.usize(..len.len())]]
            }));
            let whole = pieces.concat();
            let mut packed = vec![0; random.usize(..=whole.len())];
            gather_long((&mut packed[..]).into(), pieces.iter().map(|&piece| piece.into()));
            assert_eq!(packed, whole[..packed.len()]);
        }
    }
}
