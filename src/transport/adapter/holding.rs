//! When to hold a [bundle](super::bundle) back for more frames.
//!
//! Ringing the adapter's doorbell costs more than all else that a short put needs. So in a burst of
//! posts the first frame leaves at once, and the rest wait until their bundle is full or the channel is
//! polled. That would delay them in a program which goes on to compute, so it is done only while it is
//! seen to pay.

use std::time::{Duration, Instant};

/// Waiting has paid if the doorbells that it saved would have taken at least this share of the wait.
const LEAST_SHARE: u32 = 8;

/// Each wait that does not pay doubles the number of frames that then leave at once, up to this.
const LONGEST_PAUSE: u32 = 1 << 16;

/// Decides whether a frame should wait for others.
#[derive(Default)]
pub struct Holding {
    /// How often the adapter had been polled at the latest post. A burst has no poll in it.
    polls_at_post: Option<u32>,
    /// When the first frame of the bundle was held back, if it was.
    since: Option<Instant>,
    /// How many more frames of bursts leave at once before any is held again.
    pause: u32,
    /// How long the latest pause was, less a little for each wait that has paid since.
    latest_pause: u32,
}

impl Holding {
    /// Whether the next frame is to be held, now that the adapter has had so many `polls`.
    #[inline(always)]
    pub fn is_wanted(&self, polls: u32) -> bool {
        self.polls_at_post == Some(polls) && self.pause == 0
    }

    /// A post has sent its frame at once.
    #[inline(always)]
    pub fn note_post(&mut self, polls: u32) {
        let is_in_burst = self.polls_at_post.replace(polls) == Some(polls);
        self.pause = self.pause.saturating_sub(is_in_burst.into());
    }

    /// Whether the bundle is being held.
    #[inline(always)]
    pub fn is_holding(&self) -> bool {
        self.since.is_some()
    }

    #[inline(never)]
    pub fn hold(&mut self) {
        self.since = Some(Instant::now());
    }

    /// Has `post` ring the doorbell for a bundle of so many `frames`, and learns from the time.
    pub fn release<T>(&mut self, frames: u32, post: impl FnOnce() -> T) -> T {
        let Some(since) = self.since.take() else { return post() };
        let began = Instant::now();
        let outcome = post();
        self.learn(frames, began - since, began.elapsed());
        outcome
    }

    fn learn(&mut self, frames: u32, held: Duration, doorbell: Duration) {
        if held < doorbell * (frames - 1) * LEAST_SHARE {
            // It shrinks slowly, so that the last bundle of each long burst can still make it grow.
            self.latest_pause -= self.latest_pause / 64;
        } else {
            self.latest_pause = (2 * self.latest_pause).clamp(1, LONGEST_PAUSE);
            self.pause = self.latest_pause;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// How many of a program's bursts have a frame held while it computes. Each has so many
    /// `frames`, takes 50 ns for each, and is followed by that time of `computing` and a poll.
    fn bursts_held(holding: &mut Holding, bursts: u32, frames: u32, computing: u64) -> usize {
        let (doorbell, each) = (Duration::from_nanos(100), Duration::from_nanos(50));
        let is_held = |&polls: &u32| {
            let mut held = 0;
            for _ in 0..frames {
                if held == 48 {
                    holding.learn(48, each * std::mem::take(&mut held), doorbell);
                }
                if holding.is_wanted(polls) { held += 1 } else { holding.note_post(polls) }
            }
            if held > 0 {
                holding.learn(held, each * held + Duration::from_micros(computing), doorbell);
            }
            held > 0
        };
        (0..bursts).filter(is_held).count()
    }

    #[test]
    fn frames_are_held_for_a_program_that_polls_and_seldom_for_one_that_computes() {
        for frames in [3, 40, 1000] {
            let holding = &mut Holding::default();
            assert_eq!(bursts_held(holding, 1000, frames, 0), 1000);
            assert!(bursts_held(holding, 1000, frames, 500) < 50, "{frames}");
            bursts_held(holding, LONGEST_PAUSE / (frames - 1) + 1, frames, 0);
            assert_eq!(bursts_held(holding, 1000, frames, 0), 1000);
        }
        assert_eq!(bursts_held(&mut Holding::default(), 1000, 1, 0), 0);
    }
}
