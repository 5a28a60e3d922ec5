//! Counting the frames in each direction, and acknowledging the peer's.
//!
//! Every frame says how many of the peer's have been applied. That paces the peer, and completes
//! its operations. A frame that only acknowledges is sent when nothing else would do so in time.

use std::collections::VecDeque;

use crate::error::{Fault, Refusal};
use crate::sys::sync::rarely;
use crate::transport::Capabilities;

/// Each number is a count of frames from the start of the connection.
#[derive(Default)]
pub struct Sequence {
    pub sent: u64,
    /// Of those, how many the peer has applied.
    pub acknowledged: u64,
    /// Up to the latest that touches the peer's memory, which a direct transfer must not overtake.
    pub last_access: u64,
    /// Up to the latest that a flush waits for.
    pub last_flushed: u64,
    /// Up to the latest that asks to be acknowledged.
    pub last_awaited: u64,

    /// The peer's frames that have been applied.
    pub applied: u64,
    /// Of those, how many the peer has been told of.
    pub told: u64,
    /// It waits to hear of so many.
    pub wanted: u64,
    /// The refusals that it has yet to be sent, each with the count up to its frame.
    pub refusals: VecDeque<(u64, Refusal)>,
    /// For a run of those that have been sent: the count up to the first refused frame, and the
    /// count of ours up to the last refusal.
    refusals_sent: Option<(u64, u64)>,
}

impl Sequence {
    /// Takes in the `low_bits` of the peer's count. A count that is old, or nonsense, is ignored.
    #[inline(always)]
    pub fn acknowledge(&mut self, low_bits: u16) {
        let count = self.acknowledged + u64::from(low_bits.wrapping_sub(self.acknowledged as u16));
        if count <= self.sent {
            self.acknowledged = count;
        }
    }

    /// Whether another frame fits in a `window` of that many.
    #[inline(always)]
    pub fn has_room(&self, window: u16) -> bool {
        self.sent - self.acknowledged < window.into()
    }

    /// The count to tell the peer. It never passes a refusal that is still to go, or the peer would
    /// take that operation for a success.
    #[inline(always)]
    pub fn tellable(&self) -> u64 {
        self.refusals.front().map_or(self.applied, |&(frames, _)| rarely(frames - 1))
    }

    /// Whether the peer needs to hear that count.
    #[inline(always)]
    pub fn is_acknowledgement_due(&self, window: u16) -> bool {
        self.told < self.wanted || 2 * (self.applied - self.told) > window.into()
    }

    /// The oldest refusal has just been sent.
    pub fn pop_refusal(&mut self) {
        let first = self.unconfirmed_refusal();
        self.refusals_sent =
            self.refusals.pop_front().map(|(frames, _)| (first.unwrap_or(frames), self.sent));
    }

    /// The count up to the first frame whose refusal has been sent, and may not have arrived.
    pub fn unconfirmed_refusal(&self) -> Option<u64> {
        self.refusals_sent.filter(|&(_, sent)| self.acknowledged < sent).map(|(frames, _)| frames)
    }

    /// Goes back to when so many `frames` had been sent. The peer may have missed our latest
    /// acknowledgements, so another is due.
    pub fn rewind(&mut self, frames: u64) {
        let Self { sent, last_access, last_flushed, last_awaited, .. } = self;
        for count in [sent, last_access, last_flushed, last_awaited] {
            *count = frames.min(*count);
        }
        (self.told, self.wanted) = (self.tellable().saturating_sub(1), self.applied);
        self.refusals_sent = None;
    }

    /// Makes sure that one more refusal can be kept.
    pub fn reserve_refusal(&mut self) -> Result<(), Fault> {
        if self.refusals.len() > Capabilities::LARGEST_WINDOW.into() {
            return Err(Fault::Protocol("it never reads its answers"));
        }
        self.refusals.try_reserve(1).map_err(|_| Fault::Exhausted)
    }
}
