//! Choosing among the routes of a put by timing them.
//!
//! Which is quickest depends on the processor, on whether the two ends share a cache, and on what
//! the program does with the data. All of those change during a run. So a link keeps timing the pace
//! at which its program posts puts of each size, and now and then tries the other routes. Where the
//! program's own work hides the difference, the choice does not matter.

use std::time::Instant;

/// The shortest put that is tuned. Each factor of two from here on is a class of its own.
pub const SHORTEST: usize = 256;
const CLASSES: usize = 12;

/// The clock is read once for a block of at least so many puts and bytes.
const BLOCK_PUTS: u32 = 64;
const BLOCK_BYTES: u64 = 256 << 10;

/// After a change of route, so many blocks may still meet the queues that the last one left.
const SETTLING_BLOCKS: u8 = 1;

/// At its first trial, a route that copies through buffers has all their pages to fault in.
const SETTLING_BYTES: u64 = 5 << 20;

/// The samples between two rounds of trials: at first, after a change of pace, and at most.
const FIRST_PAUSE: u16 = 8;
const PAUSE_AFTER_CHANGE: u16 = 32;
const LONGEST_PAUSE: u16 = 512;

/// A hopeless route sits so many rounds out, unless the best one's pace changes.
const MOST_ROUNDS_SKIPPED: u8 = 8;

/// A way for the bytes of a put to travel.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Route {
    /// The target reads them from our memory.
    Pull,
    /// It reads half, and we write the other half.
    Split,
    /// A direct transfer.
    Direct,
    /// In frames, in this one of the channel's styles of copying.
    Frames(u8),
}

/// A set of routes.
#[derive(Clone, Copy, Default)]
pub struct Routes(u8);

impl Route {
    #[inline(always)]
    fn bit(self) -> u8 {
        match self {
            Self::Pull => 1,
            Self::Split => 2,
            Self::Direct => 4,
            Self::Frames(style) => 8 << style,
        }
    }
}

impl Routes {
    /// Frames, in so many `styles`.
    #[inline(always)]
    pub fn frames(styles: u8) -> Self {
        Self(((1 << styles) - 1) * Route::Frames(0).bit())
    }

    /// The same and `route`, if that `is_allowed`.
    #[inline(always)]
    pub fn with(self, route: Route, is_allowed: bool) -> Self {
        Self(self.0 | (route.bit() * u8::from(is_allowed)))
    }

    #[inline(always)]
    fn contains(self, route: Route) -> bool {
        self.0 & route.bit() != 0
    }

    fn pop(&mut self) -> Option<Route> {
        let route = match self.0.trailing_zeros() {
            0 => Route::Pull,
            1 => Route::Split,
            2 => Route::Direct,
            u8::BITS => return None,
            bit => Route::Frames(bit as u8 - 3),
        };
        self.0 &= !route.bit();
        Some(route)
    }
}

/// What is known of puts of much the same length, in a stream or in a conversation.
#[derive(Clone, Copy)]
struct Class {
    /// It differs from the best during a trial.
    current: Route,
    best: Route,
    /// The best one's latest sample, in nanoseconds for a mebibyte.
    cost: u64,
    /// Those that the current round of trials has yet to try.
    untried: Routes,
    /// Those that have ever been tried.
    known: Routes,
    /// Those that took twice as long as the best at their latest trial. Once may be a preemption.
    outrun: Routes,
    /// Those that did at their last two, and how many rounds have passed them over.
    hopeless: Routes,
    rounds_skipped: u8,
    /// The samples since the latest round, and how many are to pass before the next.
    waited: u16,
    pause: u16,

    /// The current block.
    puts: u32,
    bytes: u64,
    since: Option<Instant>,
    /// What is to pass before a block counts.
    settling_blocks: u8,
    settling_bytes: u64,
    /// A sample is the median of three blocks, since the program or the system may pause in one.
    blocks: [u64; 3],
    block_count: u8,
}

impl Class {
    fn new(route: Route) -> Self {
        Self {
            current: route,
            best: route,
            cost: 0,
            untried: Routes::default(),
            known: Routes(route.bit()),
            outrun: Routes::default(),
            hopeless: Routes::default(),
            rounds_skipped: 0,
            waited: 0,
            pause: 0,
            puts: 0,
            bytes: 0,
            since: None,
            settling_blocks: 0,
            settling_bytes: 0,
            blocks: [0; 3],
            block_count: 0,
        }
    }

    #[inline(never)]
    fn end_block(&mut self, now: Instant, allowed: Routes) {
        let (bytes, since) = (self.bytes, self.since.replace(now));
        (self.puts, self.bytes) = (0, 0);
        let Some(since) = since else { return };
        if self.settling_bytes > 0 {
            self.settling_bytes = self.settling_bytes.saturating_sub(bytes);
            return;
        }
        let cost = (((now - since).as_nanos() << 20) / u128::from(bytes)).min(1 << 60) as u64;
        // A trial ends as soon as it has clearly been lost.
        let limit = self.cost + if self.settling_blocks > 0 { self.cost } else { self.cost / 4 };
        if self.current != self.best && cost > limit {
            return self.end_trial(cost);
        }
        if self.settling_blocks > 0 {
            self.settling_blocks -= 1;
            return;
        }
        self.blocks[usize::from(self.block_count)] = cost;
        self.block_count += 1;
        if usize::from(self.block_count) == self.blocks.len() {
            self.block_count = 0;
            self.blocks.sort_unstable();
            self.take_sample(self.blocks[1], allowed);
        }
    }

    fn take_sample(&mut self, cost: u64, allowed: Routes) {
        if self.current != self.best {
            if cost + cost / 32 >= self.cost {
                return self.end_trial(cost);
            }
            // Noise may have made it look better, so the next round comes soon.
            (self.best, self.cost, self.pause) = (self.current, cost, FIRST_PAUSE);
        }
        let has_pace_changed = cost.abs_diff(self.cost) > self.cost.min(cost) / 3;
        if has_pace_changed {
            self.pause = self.pause.min(PAUSE_AFTER_CHANGE);
        }
        if has_pace_changed || self.rounds_skipped == MOST_ROUNDS_SKIPPED {
            (self.outrun, self.hopeless, self.rounds_skipped) = Default::default();
        }
        (self.cost, self.waited) = (cost, self.waited + 1);
        if self.waited > self.pause {
            self.untried = Routes(allowed.0 & !(self.best.bit() | self.hopeless.0));
            self.rounds_skipped += 1;
            self.pause = (2 * self.pause).clamp(FIRST_PAUSE, LONGEST_PAUSE);
        }
        if let Some(route) = self.untried.pop() {
            self.waited = 0;
            self.switch_to(route);
        }
    }

    /// The current route has lost its trial, at this `cost`.
    fn end_trial(&mut self, cost: u64) {
        let (route, is_outrun) = (self.current, cost > 2 * self.cost);
        self.hopeless = self.hopeless.with(route, is_outrun && self.outrun.contains(route));
        self.outrun = Routes(self.outrun.0 & !route.bit()).with(route, is_outrun);
        self.switch_to(self.best);
    }

    fn switch_to(&mut self, route: Route) {
        let is_new_buffer = matches!(route, Route::Frames(_)) && !self.known.contains(route);
        self.known.0 |= route.bit();
        (self.current, self.block_count, self.settling_blocks) = (route, 0, SETTLING_BLOCKS);
        self.settling_bytes = if is_new_buffer { SETTLING_BYTES } else { 0 };
    }
}

/// See the [module](self).
#[derive(Default)]
pub struct Tuner {
    /// Those of conversations, and then those of streams. A link that has no choice has none.
    classes: Vec<Class>,
    /// The class, the length and the allowed routes of the latest choice.
    latest: Option<(u8, usize, Routes)>,
}

impl Tuner {
    /// One that begins with the route that is the `usual` for each length.
    pub fn new(usual: impl Fn(usize) -> Route) -> Self {
        let class = |index| Class::new(usual(SHORTEST << (index % CLASSES)));
        Self { classes: (0..2 * CLASSES).map(class).collect(), latest: None }
    }

    /// One of the `allowed` routes for a put of `len` bytes. They must include frames in style 0.
    #[inline(always)]
    pub fn choose(&mut self, len: usize, is_in_stream: bool, allowed: Routes) -> Route {
        let index = ((len / SHORTEST) | 1).ilog2().min(CLASSES as u32 - 1) as usize
            + CLASSES * usize::from(is_in_stream);
        self.latest = Some((index as u8, len, allowed));
        let route = self.classes.get(index).map(|class| class.current);
        route.filter(|&route| allowed.contains(route)).unwrap_or(Route::Frames(0))
    }

    /// The put of the latest choice has started.
    #[inline(always)]
    pub fn count_start(&mut self) {
        self.count_start_at(Instant::now);
    }

    #[inline(always)]
    fn count_start_at(&mut self, now: impl FnOnce() -> Instant) {
        let Some((index, len, allowed)) = self.latest.take() else { return };
        let Some(class) = self.classes.get_mut(usize::from(index)) else { return };
        (class.puts, class.bytes) = (class.puts + 1, class.bytes + len as u64);
        if class.puts >= BLOCK_PUTS && class.bytes >= BLOCK_BYTES {
            class.end_block(now(), allowed);
        }
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    /// A program whose puts take the given times by each route, and which is often preempted.
    struct Program(Tuner, Instant);

    impl Program {
        /// How much longer 200,000 puts take than they would by the quickest route.
        fn overhead(&mut self, micros: [u32; 5], allowed: Routes) -> f64 {
            const PUTS: u32 = 200_000;
            let mut total = 0;
            for put in 0..PUTS {
                let route = self.0.choose(64 << 10, true, allowed);
                assert!(allowed.contains(route));
                let time = micros[route.bit().ilog2() as usize];
                total += time;
                self.1 += Duration::from_micros((time + 3000 * u32::from(put % 1000 == 7)).into());
                self.0.count_start_at(|| self.1);
            }
            let usable = (0..5).filter(|bit| allowed.0 >> bit & 1 != 0);
            f64::from(total) / f64::from(PUTS * usable.map(|bit| micros[bit]).min().unwrap()) - 1.0
        }
    }

    #[test]
    fn the_quickest_route_is_found_through_noise_and_after_each_change() {
        let mut program = Program(Tuner::new(|_| Route::Pull), Instant::now());
        let all = Routes::frames(2).with(Route::Pull, true).with(Route::Direct, true);
        assert!(program.overhead([8, 1, 6, 9, 4], all) < 0.05);
        assert!(program.overhead([8, 1, 5, 9, 12], all) < 0.05);
        assert!(program.overhead([9, 1, 30, 8, 12], all) < 0.1);
        assert!(program.overhead([1, 1, 1, 12, 8], Routes::frames(2)) < 0.05);
    }
}
