//! What a peer has sent by copy: messages, and its contributions to collectives.
//!
//! Such a *parcel* travels in the record that labels it, if it fits. Otherwise its bytes go ahead
//! of the label, in chunks.

use std::collections::VecDeque;
use std::mem;

use rustc_hash::FxHashMap;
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

/// The tag of a contribution's communicator, above the low bits of its collective's number.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Label(pub u64);

impl Label {
    pub const NUMBER: u64 = u16::MAX as u64;

    #[inline]
    pub fn new(group: u64, number: u64) -> Self {
        Self(group | number & Self::NUMBER)
    }

    #[inline]
    pub fn group(self) -> u64 {
        self.0 & !Self::NUMBER
    }
}

/// What one member tells another about a communicator.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Notice {
    Breakdown(Breakdown),
    Inquiry(Inquiry),
}

/// That a communicator's collectives fail from a certain one on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Breakdown {
    pub group: u64,
    pub from: u64,
    pub culprit: Rank,
    /// The culprit has other arguments, rather than having gone.
    pub is_mismatch: bool,
}

/// That the sender waits for the receiver's contribution to a collective.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Inquiry {
    pub group: u64,
    pub number: u64,
    /// The sender's arguments.
    pub signature: u64,
    /// How many contributions it has had from the receiver, in all communicators.
    pub received: u64,
}

#[derive(Default)]
pub struct Inbox {
    /// The chunks so far of the next parcel, and its whole length.
    chunks: Vec<u8>,
    expected: u64,
    pub messages: VecDeque<Parcel>,
    /// How many messages have been received, and the length of the latest.
    pub received: (u64, u64),
    /// In the order of their arrival.
    contributions: VecDeque<(Label, Parcel)>,
    /// By communicator, those that a search for another's has passed. No queue here is empty.
    passed_over: FxHashMap<u64, VecDeque<(Label, Parcel)>>,
    /// Over this connection.
    pub contributions_received: u64,
    pub notices: VecDeque<Notice>,
    /// By communicator, how many collectives the peer had joined when it left.
    pub joined: FxHashMap<u64, u64>,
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
        self.contributions_received += 1;
        keep(&mut self.contributions, (label, parcel))
    }

    pub fn add_message(&mut self, parcel: Parcel) -> Result<(), Fault> {
        keep(&mut self.messages, parcel)
    }

    pub fn add_notice(&mut self, notice: Notice) -> Result<(), Fault> {
        self.stirred = true;
        keep(&mut self.notices, notice)
    }

    pub fn note_joined(&mut self, group: u64, count: u64) -> Result<(), Fault> {
        self.joined.try_reserve(1).map_err(|_| Fault::Exhausted)?;
        self.joined.insert(group, count);
        Ok(())
    }

    #[inline]
    pub fn has_contributions(&self) -> bool {
        !(self.contributions.is_empty() && self.passed_over.is_empty())
    }

    /// Whether the next contribution to arrive will be whole, and the oldest.
    #[inline]
    pub fn is_quiet(&self) -> bool {
        !self.has_contributions() && self.chunks.is_empty()
    }

    /// Whether there is a contribution to that communicator's collectives. If there is, the oldest
    /// is then at the front of a queue.
    #[inline]
    pub fn has_contribution_for(&mut self, group: u64) -> bool {
        while let Some(other) = self.contributions.front().map(|(label, _)| label.group()) {
            if other == group {
                return true;
            }
            self.passed_over.entry(other).or_default().extend(self.contributions.pop_front());
        }
        !self.passed_over.is_empty() && self.passed_over.contains_key(&group)
    }

    /// The oldest contribution to that communicator's collectives.
    #[inline]
    pub fn take_contribution(&mut self, group: u64) -> Option<(Label, Parcel)> {
        if !self.has_contribution_for(group) {
            return None;
        }
        let Some(earlier) = self.passed_over.get_mut(&group) else {
            return self.contributions.pop_front();
        };
        let oldest = earlier.pop_front();
        if earlier.is_empty() {
            self.passed_over.remove(&group);
        }
        oldest
    }

    /// Forgets what belonged to a connection that has ended.
    pub fn end_connection(&mut self) {
        (self.chunks, self.contributions_received) = (Vec::new(), 0);
    }

    pub fn trim(&mut self, keep: usize) {
        self.messages.shrink_to(keep);
        self.contributions.shrink_to(keep);
    }
}
