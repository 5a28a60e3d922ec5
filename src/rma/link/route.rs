//! Choosing how an operation reaches the peer's memory, from what the channel says of itself.

use std::ops::RangeInclusive;
use std::time::Duration;

use super::Link;
use super::pieces::Progress;
use super::send::Stage;
use super::tuner::{self, Route, Routes};
use crate::error::Refusal;
use crate::memory::{Extent, Key, Remote, accessible};
use crate::rma::{Access, Data, Operation, Token};
use crate::transport::{Local, Reach};

/// Where a direct transfer takes a system call, frames are quicker for a get of up to this much.
/// They are also the first guess for such a put.
const SHORT: usize = 8 << 10;

/// The lengths of put for which it is worth trying a pull, and a direct transfer. A longer one is
/// always direct if it can be, so that it needs nothing of a target that stops polling.
const PULLED: RangeInclusive<usize> = 2 << 10..=512 << 10;
const SHORTEST_DIRECT: usize = 16 << 10;

/// From this length on, the first guess is that both ends should share the copy.
const LONG: usize = 128 << 10;

/// A packed put is cheapest as one frame, but the next direct transfer must then wait until the
/// target's processor has applied it. So it is a write and a message until so many have come in a row.
const LONG_RUN: u8 = 32;

const COST_OF_WAKING: Duration = Duration::from_micros(30);

/// Into how many fragments a lone transfer is cut, so that its two copies overlap.
const OVERLAPPING_FRAGMENTS: usize = 4;

impl<T: Token> Link<T> {
    /// The first stage of `operation`. It fails if the peer is known to refuse the access.
    #[inline(always)]
    pub(super) fn route(&mut self, operation: Operation<'_>) -> Result<Stage, Refusal> {
        let Some((Remote { address, key }, len)) = operation.access.target() else {
            return Ok(Stage::MESSAGE);
        };
        if let Access::Pieces(pieces) = operation.access {
            self.channel.check(address, key, pieces.map.remote.extent_len())?;
            return Ok(Stage::Pieces(Progress::START));
        }
        // The target checks a packed put in any case, so a run of them is spared looking each time.
        let (checked_key, Extent { start, end }) = self.checked;
        if !operation.is_packed() {
            self.channel.check(address, key, len)?;
        } else if key != checked_key || address < start || address.saturating_add(len as u64) > end
        {
            self.check_afresh(address, key, len)?;
        }
        // Its message needs a frame anyway.
        let is_packed = operation.is_packed() && !self.capabilities.is_loopback;
        if self.direct_packed_puts > 0
            && matches!(operation.access, Access::Put(Data::Transient(_), _))
            && self.can_write_packed(key, len)
        {
            return Ok(Stage::Direct);
        }
        let reach = if is_packed { Reach::Frames } else { self.channel.reach(key) };
        Ok(match (reach, operation.access.as_transfer()) {
            // A few bytes had better follow earlier frames than wait for them.
            (Reach::Mapped, None)
                if matches!(operation.access, Access::Put(..)) && self.has_unapplied_frames() =>
            {
                self.in_frames(operation.access, 0)
            }
            (Reach::Mapped, _) => Stage::Mapped { offset: 0 },
            (Reach::Direct, Some((local, _))) if self.must_be_direct(local) => Stage::Direct,
            (_, Some((Local::Put(_), _)))
                if len >= tuner::SHORTEST && self.capabilities.copy_styles > 1 =>
            {
                self.tuned_route(operation, len, reach == Reach::Direct)
            }
            _ => self.in_frames(operation.access, 0),
        })
    }

    /// How many packed puts may be direct, at first and after each other transfer.
    pub(super) fn direct_packed_puts_in_a_row(&self) -> u8 {
        if self.capabilities.copied_write_len > 0 { LONG_RUN } else { 0 }
    }

    #[cold]
    #[inline(never)]
    fn can_write_packed(&mut self, key: Key, len: usize) -> bool {
        len <= self.capabilities.copied_write_len
            && self.channel.reach(key) == Reach::Direct
            && !self.has_unapplied_frames()
    }

    #[cold]
    #[inline(never)]
    fn check_afresh(&mut self, address: u64, key: Key, len: usize) -> Result<(), Refusal> {
        self.channel.check(address, key, len).map(|extent| self.checked = (key, extent))
    }

    #[inline(always)]
    fn must_be_direct(&mut self, local: Local) -> bool {
        let (costs, len) = (self.channel.costs(), local.bytes().len());
        match local {
            _ if !costs.has_direct_setup => true,
            // A direct transfer would have to wait for the frames ahead of it.
            _ if len <= SHORT => {
                !(costs.is_peer_polling || self.has_unapplied_frames() || self.is_flooded)
            }
            Local::Put(_) => !costs.is_peer_polling || len > *PULLED.end(),
            Local::Get(_) => true,
        }
    }

    /// The first stage of a put of `len` bytes, by the route that has been quickest for such.
    #[inline(always)]
    fn tuned_route(&mut self, operation: Operation<'_>, len: usize, can_be_direct: bool) -> Stage {
        let may_pull = can_be_direct
            && PULLED.contains(&len)
            && operation.message.is_none_or(|it| it.body.bytes().is_empty())
            && self.channel.costs().can_peer_pull;
        let may_be_direct = can_be_direct && len >= SHORTEST_DIRECT;
        let is_in_stream = self.sequence.sent > self.sent_at_last_arrival;
        // Only a put with a message may show any of its bytes before earlier puts have landed.
        let may_split = may_pull && may_be_direct && is_in_stream && operation.message.is_some();
        let allowed = Routes::frames(self.capabilities.copy_styles)
            .with(Route::Pull, may_pull)
            .with(Route::Split, may_split)
            .with(Route::Direct, may_be_direct);
        match self.tuner.choose(len, is_in_stream, allowed) {
            Route::Pull => Stage::Pull { written: 0 },
            Route::Split => Stage::Split,
            Route::Direct => Stage::Direct,
            Route::Frames(style) => {
                self.channel.set_copy_style(style);
                self.in_frames(operation.access, 0)
            }
        }
    }

    /// Whether `access` is one of so many short puts in a row that waking the peer's progress thread
    /// would cost less than a direct transfer for each.
    pub(super) fn is_flood(&mut self, access: Access<'_>) -> bool {
        matches!(access, Access::Put(data, _) if data.bytes().len() <= SHORT)
            && self.channel.time_in_direct_burst() > COST_OF_WAKING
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

/// The route to begin with for puts of `len` bytes, or up to twice that.
pub fn usual_route(len: usize) -> Route {
    match len {
        ..SHORT => Route::Frames(0),
        SHORT..LONG => Route::Pull,
        LONG.. => Route::Direct,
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
