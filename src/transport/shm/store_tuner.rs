//! Chooses the quicker of two ways to copy, by timing them.
//!
//! Which wins depends on whether the two processors share a cache, and so on where the ranks happen
//! to run. So each link times some of its own copies, and now and then tries the way that has been
//! slower.

use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::fence;
use std::time::{Duration, Instant};

use super::layout::BULK;
use crate::sys::bytes::{Destination, Source};

const TURNS_PER_TIMING: u32 = 8;
const TIMINGS_PER_TRIAL: u32 = 3;
const LAPS_PER_TRIAL: u32 = 128;
const CLASSES: usize = 5;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Way {
    /// Leaves the data in our cache, for the peer to fetch.
    #[default]
    Cached,
    /// Does not.
    Other,
}

impl Way {
    fn opposite(self) -> Self {
        if self == Self::Cached { Self::Other } else { Self::Cached }
    }
}

/// What is known of copies of much the same length.
#[derive(Clone, Copy, Default)]
struct SizeClass {
    /// Weighted nanoseconds per mebibyte by each way, or 0 if it has not been timed.
    cost: [u64; 2],
    /// Since the latest trial began, and which way was quicker then.
    turns: u32,
    leader: Way,
}

/// A copy that is being timed.
#[derive(Clone, Copy)]
pub struct Timing {
    way: Way,
    since: Instant,
}

impl SizeClass {
    /// The way for the next copy, and whether to time it. Until a way has gone a `lap` of the ring,
    /// it meets the caches as the other left them.
    fn choose(&mut self, lap: u32) -> (Way, bool) {
        let (turn, trial) = (self.turns, lap + TIMINGS_PER_TRIAL);
        self.turns = if turn < LAPS_PER_TRIAL * lap { turn + 1 } else { 0 };
        if turn == 0 {
            self.leader = self.quicker();
        }
        if turn < trial {
            return (self.leader.opposite(), turn >= lap);
        }
        (self.quicker(), turn >= trial + lap && turn % TURNS_PER_TIMING == 0)
    }

    fn quicker(&self) -> Way {
        if self.cost[Way::Cached as usize] <= self.cost[Way::Other as usize] {
            Way::Cached
        } else {
            Way::Other
        }
    }

    fn learn(&mut self, way: Way, time: Duration, len: usize) {
        let measured = u64::try_from((time.as_nanos() << 20) / len as u128).unwrap_or(u64::MAX / 4);
        let cost = &mut self.cost[way as usize];
        // A copy is never quick by accident, but may well be slow by one.
        *cost = match *cost {
            0 => measured,
            known if measured < known => measured.midpoint(known.min(2 * measured)),
            known => known + (measured.min(2 * known) - known) / 4,
        };
    }
}

/// A size class for each factor of two in length, from `SHORTEST` up. The last has all beyond.
#[derive(Default)]
pub struct StoreTuner<const SHORTEST: usize>([SizeClass; CLASSES]);

impl<const SHORTEST: usize> StoreTuner<SHORTEST> {
    fn class(len: usize) -> usize {
        ((len / SHORTEST).max(1).ilog2() as usize).min(CLASSES - 1)
    }

    /// Copies `data` into the ring by plain or by streaming stores, whichever has been quicker.
    #[inline(never)]
    pub fn copy(&mut self, to: Destination<'_>, data: Source<'_>) {
        let (way, timing) = self.choose(data.len());
        match way {
            Way::Cached => to.copy_from(data),
            Way::Other => to.stream_from(data),
        }
        if let Some(timing) = timing {
            // Plain stores cost what they do only as they leave the processor.
            fence(SeqCst);
            // The reader pays for streaming stores too, if it shares our cache.
            self.record(timing, data.len(), [2, 3]);
        }
    }

    /// The way to copy `len` bytes, and a timing if the copy is to be [recorded](Self::record).
    pub fn choose(&mut self, len: usize) -> (Way, Option<Timing>) {
        let class = Self::class(len);
        let (way, is_timed) = self.0[class].choose(((BULK / SHORTEST) >> class) as u32 + 2);
        (way, is_timed.then(|| Timing { way, since: Instant::now() }))
    }

    /// That copy has just ended. Each way's time counts by its weight.
    pub fn record(&mut self, Timing { way, since }: Timing, len: usize, weights: [u32; 2]) {
        self.0[Self::class(len)].learn(way, since.elapsed() * weights[way as usize], len);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// How many of 2,000 copies go the cached way, when the ways take these times.
    fn cached(contest: &mut SizeClass, micros: [u64; 2]) -> usize {
        let copy = |number: &u64| {
            let (way, is_timed) = contest.choose(4);
            let preempted = if number % 50 == 7 { 3000 } else { 0 };
            if is_timed {
                contest.learn(
                    way,
                    Duration::from_micros(micros[way as usize] + preempted),
                    1 << 16,
                );
            }
            way == Way::Cached
        };
        (0..2000).filter(copy).count()
    }

    #[test]
    fn the_quicker_way_is_used_through_noise_and_after_a_change() {
        let contest = &mut SizeClass::default();
        assert!(cached(contest, [3, 6]) > 1900);
        assert!(cached(contest, [12, 6]) < 100);
        assert!(cached(contest, [3, 6]) > 1400);
    }
}
