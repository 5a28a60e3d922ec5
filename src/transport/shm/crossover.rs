//! The length of put at which one copy through the kernel overtakes two through the ring.
//!
//! That depends mostly on what the system call costs before it has copied anything, which differs
//! threefold between processors and hypervisors. So each link measures it.

use std::time::{Duration, Instant};

use super::channel::Channel;

/// The ring is always quicker for this much.
pub const SHORTEST: usize = 8 << 10;
const LONGEST: usize = 80 << 10;

/// How many bytes the ring gains on the system call for each nanosecond that the call takes to
/// start. It gains more in a stream, where its two copies overlap throughout.
const GAIN_ALONE: u128 = 12;
const GAIN_IN_A_STREAM: u128 = 40;

#[derive(Default)]
pub struct Crossover {
    call: Option<Duration>,
}

impl Crossover {
    /// Whether the ring is the quicker for `len` bytes to a target that is polling.
    pub fn favours_ring(&mut self, channel: &Channel, len: usize, in_stream: bool) -> bool {
        len <= SHORTEST
            || len <= LONGEST
                && is_gained(len, *self.call.get_or_insert_with(|| time_call(channel)), in_stream)
    }
}

fn is_gained(len: usize, call: Duration, in_stream: bool) -> bool {
    len as u128 <= call.as_nanos() * if in_stream { GAIN_IN_A_STREAM } else { GAIN_ALONE }
}

/// The least of a few tries, since a call is never quick by accident.
#[cold]
fn time_call(channel: &Channel) -> Duration {
    const TRIES: usize = 8;
    let time = |_| {
        let since = Instant::now();
        channel.peer_process?.copy_trifle().ok().map(|()| since.elapsed())
    };
    (0..TRIES).map_while(time).min().unwrap_or(Duration::MAX)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_dearer_call_or_a_stream_keeps_longer_puts_in_the_ring() {
        let longest = |call, in_stream| {
            (1..=LONGEST >> 10).rev().find(|kib| is_gained(kib << 10, call, in_stream))
        };
        let [cheap, dear] = [1000, 2500].map(Duration::from_nanos);
        assert_eq!([longest(cheap, false), longest(cheap, true)], [Some(11), Some(39)]);
        assert_eq!([longest(dear, false), longest(dear, true)], [Some(29), Some(80)]);
        assert_eq!(longest(Duration::MAX, false), Some(80));
    }
}
