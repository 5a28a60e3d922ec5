//! Keeps the reader of a dense stream a few cells behind its writer.
//!
//! A reader that has caught up keeps taking the very line that the writer needs next, so that each
//! frame costs both of them a cache miss, one after the other. A reader that waits for a batch
//! lets the misses overlap, and the stream goes several times as fast. The wait is a few
//! microseconds at most, and traffic for which it does not pay is tried ever more rarely.

use std::hint;
use std::time::{Duration, Instant};

/// The most frames that a paced reader takes at once.
pub const BATCH: u16 = 64;

/// A writer that waits for its frames has only so many under way, and so gets smaller batches.
const AWAITED_BATCH: u16 = 16;

/// Longer frames take long enough to hide the misses.
const LONGEST_PACED: usize = 4 << 10;

const LONGEST_WAIT: Duration = Duration::from_micros(12);
const SHORTEST_RUN: u32 = 64;
const LONGEST_RUN: u32 = 1 << 12;

pub struct Pacing {
    /// How many frames have come since we last wrote one.
    run: u32,
    /// The size of batch that suits the latest.
    batch: u16,
    /// A run of this length is taken for a stream.
    enough: u32,
}

impl Default for Pacing {
    fn default() -> Self {
        Self { run: 0, batch: BATCH, enough: SHORTEST_RUN }
    }
}

impl Pacing {
    /// A frame of `len` bytes has been read.
    #[inline(always)]
    pub fn extend_run(&mut self, len: usize) {
        self.run = if len > LONGEST_PACED { 0 } else { self.run.wrapping_add(1) };
    }

    /// Says whether the writer waits for the latest frames to be acknowledged.
    #[inline(always)]
    pub fn set_awaited(&mut self, is_awaited: bool) {
        self.batch = if is_awaited { AWAITED_BATCH } else { BATCH };
    }

    /// How many frames to take at once, and how many to wait for. The processor reads ahead, and
    /// must not reach the writer's next cells.
    pub fn batch(&self) -> (u16, u16) {
        (self.batch, self.batch + self.batch * 3 / 8)
    }

    /// This is a conversation, in which every delay counts.
    #[inline(always)]
    pub fn end_run(&mut self) {
        self.run = 0;
    }

    #[inline(always)]
    pub fn is_streaming(&self) -> bool {
        self.run >= self.enough
    }

    /// Waits briefly for `has_batch`, and says whether it came true.
    pub fn wait(&mut self, has_batch: impl Fn() -> bool) -> bool {
        let mut since = None;
        while !has_batch() {
            if since.get_or_insert_with(Instant::now).elapsed() > LONGEST_WAIT {
                (self.run, self.enough) = (0, LONGEST_RUN.min(2 * self.enough));
                return false;
            }
            hint::spin_loop();
        }
        self.enough = SHORTEST_RUN.max(self.enough - self.enough / 8);
        true
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sparse_traffic_is_rarely_delayed_and_a_dense_stream_is_paced() {
        let mut pacing = Pacing::default();
        let mut waits = |frames: u32, dense: bool| {
            let waited = |_: &u32| {
                pacing.extend_run(8);
                pacing.is_streaming() && pacing.wait(|| dense) == dense
            };
            (0..frames).filter(waited).count()
        };
        assert!(waits(100_000, false) < 40);
        assert!(waits(100_000, true) > 80_000);
    }
}
