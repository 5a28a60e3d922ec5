//! Choosing how an operation reaches the peer's memory, from what the channel says of itself.

use super::Link;
use super::send::Stage;
use crate::error::Refusal;
use crate::memory::accessible;
use crate::rma::{Access, Data, Operation, Token};
use crate::transport::{Costs, Local, Reach};

/// Where a direct transfer costs anything to set up, frames are always quicker for this much, and
/// never quicker for that much.
const SHORT: usize = 8 << 10;
const LONG: usize = 80 << 10;

/// How many bytes the two copies of a frame gain on the one of a direct transfer, for each
/// nanosecond that it takes to set up. They gain more in a stream, where they overlap throughout.
const GAIN_ALONE: u128 = 12;
const GAIN_IN_A_STREAM: u128 = 40;

/// Into how many fragments a lone transfer is cut, so that its two copies overlap.
const OVERLAPPING_FRAGMENTS: usize = 4;

impl<T: Token> Link<T> {
    /// The first stage of `operation`. It fails if the peer is known to refuse the access.
    #[inline(always)]
    pub(super) fn route(&mut self, operation: Operation<'_>) -> Result<Stage, Refusal> {
        let Some((remote, len)) = operation.access.target() else {
            return Ok(Stage::MESSAGE);
        };
        self.channel.check(remote, len)?;
        // Its message needs a frame anyway.
        let is_packed = operation.is_packed() && !self.capabilities.is_loopback;
        let reach = if is_packed { Reach::Frames } else { self.channel.reach(remote) };
        Ok(match (reach, operation.access.as_transfer()) {
            // A few bytes had better follow earlier frames than wait for them.
            (Reach::Mapped, None)
                if matches!(operation.access, Access::Put(..)) && self.has_unapplied_frames() =>
            {
                self.in_frames(operation.access, 0)
            }
            (Reach::Mapped, _) => Stage::Mapped { offset: 0 },
            (Reach::Direct, Some((local, _))) if !self.are_frames_quicker(local) => Stage::Direct,
            _ => self.in_frames(operation.access, 0),
        })
    }

    #[inline(always)]
    fn are_frames_quicker(&mut self, local: Local) -> bool {
        let (Costs { direct_setup, is_peer_polling }, len) =
            (self.channel.costs(), local.bytes().len());
        match local {
            _ if direct_setup.is_zero() => false,
            // A direct transfer would have to wait for the frames ahead of it.
            _ if len <= SHORT => is_peer_polling || self.has_unapplied_frames(),
            Local::Put(_) if is_peer_polling && len <= LONG => {
                let gain = if self.sequence.sent > self.sent_at_last_arrival {
                    GAIN_IN_A_STREAM
                } else {
                    GAIN_ALONE
                };
                len as u128 <= direct_setup.as_nanos() * gain
            }
            _ => false,
        }
    }

    /// The stage that sends `access` in frames, from this `offset` on.
    #[inline(always)]
    pub(super) fn in_frames(&self, access: Access<'_>, offset: usize) -> Stage {
        let fragment = match access {
            Access::Put(Data::Stable(bytes), _) => {
                self.fragment_len(bytes.len() - offset, self.capabilities.in_place_len)
            }
            // Elements are never divided.
            _ => self.capabilities.frame_len & !(size_of::<u64>() - 1),
        };
        Stage::Frames { offset, fragment }
    }

    /// The length of the fragments of `total` bytes, where a frame holds at `most` so many.
    #[inline(always)]
    pub(super) fn fragment_len(&self, total: usize, most: usize) -> usize {
        let Some(shortest) = self.capabilities.overlap_len.filter(|_| total > SHORT) else {
            return most;
        };
        // While the peer has earlier frames to read, the copies overlap without more cuts.
        let cuts = if self.has_unapplied_frames() { 1 } else { OVERLAPPING_FRAGMENTS };
        let count = (total / shortest).clamp(1, cuts).max(total.div_ceil(most));
        total.div_ceil(count).next_multiple_of(64).min(most)
    }
}

/// Fails unless the processor can use the caller's memory as `access` needs. The kernel and
/// adapters check for themselves, so a direct transfer is spared this.
#[inline(always)]
pub fn check_pages(access: Access<'_>) -> Result<(), Refusal> {
    match access {
        Access::Put(data, _) => accessible::check_read(data.bytes()),
        Access::Get(into, _) => accessible::check_write(into),
        _ => Ok(()),
    }
}
