//! What a peer has sent by copy: messages, and its contributions to collectives.
//!
//! Such a *parcel* travels in the record that labels it, if it fits. Otherwise its bytes go ahead
//! of the label, in chunks.

use std::collections::VecDeque;
use std::mem;

use smallvec::SmallVec;

use crate::Rank;
use crate::error::Fault;
use crate::sys::bytes::{Destination, Source};

/// The bytes of a parcel. A few need no allocation.
pub type Parcel = SmallVec<[u8; 32]>;

#[inline(always)]
pub fn parcel_of(bytes: Source<'_>) -> Parcel {
    let mut parcel = match bytes.len() {
        len @ ..=32 => Parcel::from_buf_and_len([0; 32], len),
        len => Parcel::from_elem(0, len),
    };
    Destination::from(&mut parcel[..]).copy_from(bytes);
    parcel
}

/// The tag of a contribution's communicator, above the signature of its collective.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Label(pub u64);

impl Label {
    pub const SIGNATURE: u64 = u16::MAX as u64;
}

/// That a communicator's collectives fail from a certain one on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Breakdown {
    pub group: u64,
    pub from: u64,
    pub culprit: Rank,
}

#[derive(Default)]
pub struct Inbox {
    /// The chunks so far of the next parcel, and its whole length.
    chunks: Vec<u8>,
    expected: u64,
    pub messages: VecDeque<Parcel>,
    /// How many messages have been received, and the length of the latest.
    pub received: (u64, u64),
    contributions: VecDeque<(Label, Parcel)>,
    pub breakdowns: VecDeque<Breakdown>,
    /// Something has happened that a collective may be waiting for.
    pub stirred: bool,
}

#[inline]
fn keep<T>(queue: &mut VecDeque<T>, value: T) -> Result<(), Fault> {
    queue.try_reserve(1).map(|()| queue.push_back(value)).map_err(|_| Fault::Exhausted)
}

impl Inbox {
    pub fn add_chunk(&mut self, total: u64, chunk: Source<'_>) -> Result<(), Fault> {
        if self.chunks.is_empty() {
            self.expected = total;
            self.chunks.try_reserve_exact(total as usize).map_err(|_| Fault::Exhausted)?;
        }
        if total != self.expected || chunk.len() as u64 > total - self.chunks.len() as u64 {
            return Err(Fault::Protocol("a parcel is longer than it said"));
        }
        chunk.append_to(&mut self.chunks);
        Ok(())
    }

    /// The parcel whose label has come, with these bytes in it.
    #[inline]
    pub fn unwrap(&mut self, inline: Source<'_>) -> Result<Parcel, Fault> {
        if self.chunks.is_empty() {
            return Ok(parcel_of(inline));
        }
        if self.chunks.len() as u64 != self.expected || !inline.is_empty() {
            return Err(Fault::Protocol("a parcel is shorter than it said"));
        }
        Ok(Parcel::from_vec(mem::take(&mut self.chunks)))
    }

    #[inline]
    pub fn add_contribution(&mut self, label: Label, parcel: Parcel) -> Result<(), Fault> {
        self.stirred = true;
        keep(&mut self.contributions, (label, parcel))
    }

    pub fn add_message(&mut self, parcel: Parcel) -> Result<(), Fault> {
        keep(&mut self.messages, parcel)
    }

    pub fn add_breakdown(&mut self, breakdown: Breakdown) -> Result<(), Fault> {
        self.stirred = true;
        keep(&mut self.breakdowns, breakdown)
    }

    #[inline]
    pub fn has_contributions(&self) -> bool {
        !self.contributions.is_empty()
    }

    /// Whether the next contribution to arrive will be whole, and the oldest.
    #[inline]
    pub fn is_quiet(&self) -> bool {
        self.contributions.is_empty() && self.chunks.is_empty()
    }

    /// The oldest contribution to that communicator's collectives.
    #[inline]
    pub fn take_contribution(&mut self, group: u64) -> Option<(Label, Parcel)> {
        let is_wanted = |(label, _): &(Label, Parcel)| label.0 & !Label::SIGNATURE == group;
        if is_wanted(self.contributions.front()?) {
            return self.contributions.pop_front();
        }
        let position = self.contributions.iter().position(is_wanted)?;
        self.contributions.remove(position)
    }

    /// Drops the part of a parcel that had come when its connection ended.
    pub fn drop_chunks(&mut self) {
        self.chunks = Vec::new();
    }

    pub fn trim(&mut self, keep: usize) {
        self.messages.shrink_to(keep);
        self.contributions.shrink_to(keep);
    }
}
