//! Chooses between the ring and a direct copy, for puts of middling length.
//!
//! Two copies through the ring win if the two processors share a cache, and lose by as much if they
//! do not. That depends on the machine and on where the ranks happen to run, so each link times
//! its own puts, and now and then tries the route that has been slower.

use std::ops::RangeInclusive;
use std::time::Duration;

/// Below these lengths the ring always wins, and above them the direct copy.
pub const CONTESTED: RangeInclusive<usize> = SHORTEST..=SHORTEST << CLASSES;

const SHORTEST: usize = 8 << 10;
const CLASSES: usize = 4;
const PUTS_PER_TRIAL: u32 = 256;

/// The first puts by a route meet cold caches and an empty ring, so a trial is a few in a row.
const TRIAL_LENGTH: u32 = 6;
const WARM_UP: u32 = 3;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Route {
    Ring,
    Direct,
}

/// What is known of puts whose lengths are within a factor of two.
#[derive(Clone, Copy, Default)]
struct Class {
    /// Nanoseconds per mebibyte by each route, or 0 if it has not been tried.
    cost: [u64; 2],
    puts: u32,
}

#[derive(Default)]
pub struct Routes([Class; CLASSES]);

impl Routes {
    fn class(&mut self, len: usize) -> &mut Class {
        &mut self.0[((len / SHORTEST).ilog2() as usize).min(CLASSES - 1)]
    }

    /// The route for a put whose length is [`CONTESTED`].
    pub fn choose(&mut self, len: usize) -> Route {
        let class = self.class(len);
        class.puts = class.puts.wrapping_add(1);
        let ring_leads = class.cost[Route::Ring as usize] <= class.cost[Route::Direct as usize];
        if ring_leads == (class.puts % PUTS_PER_TRIAL < TRIAL_LENGTH) {
            Route::Direct
        } else {
            Route::Ring
        }
    }

    /// Such a put has kept the link busy for `time`.
    pub fn record(&mut self, len: usize, route: Route, time: Duration) {
        let measured = (time.as_nanos() << 20) / len as u128;
        // The target has the last fragment still to copy.
        let measured = if route == Route::Ring { measured + measured / 8 } else { measured };
        let measured = u64::try_from(measured).unwrap_or(u64::MAX / 4);
        let class = self.class(len);
        if class.puts % PUTS_PER_TRIAL < WARM_UP {
            return;
        }
        let cost = &mut class.cost[route as usize];
        // A put is never quick by accident, but may well be slow by one.
        *cost = match *cost {
            0 => measured,
            known if measured < known => measured.midpoint(known.min(2 * measured)),
            known => known + (measured.min(2 * known) - known) / 8,
        };
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// How many of 1,000 puts take the ring, when the routes take these times.
    fn by_ring(routes: &mut Routes, micros: [u64; 2]) -> usize {
        let put = |number: &u64| {
            let route = routes.choose(64 << 10);
            let preempted = if number % 50 == 7 { 3000 } else { 0 };
            routes.record(
                64 << 10,
                route,
                Duration::from_micros(micros[route as usize] + preempted),
            );
            route == Route::Ring
        };
        (0..1000).filter(put).count()
    }

    #[test]
    fn the_quicker_route_is_used_through_noise_and_after_a_change() {
        let routes = &mut Routes::default();
        assert!(by_ring(routes, [3, 6]) > 950);
        assert!(by_ring(routes, [12, 6]) < 50);
        assert!(by_ring(routes, [3, 6]) > 700);
    }
}
