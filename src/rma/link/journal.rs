//! Copies of the frames that the peer has yet to acknowledge, kept in case their channel fails.

use std::iter;

use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::frame::Tag;
use crate::sys::bytes::Source;
use crate::transport::Capabilities;

/// It grows by at least so many bytes, so that it is seldom compacted.
const LEAST_GROWTH: usize = 4096;

/// Acknowledgements are sent whatever the window says, so a peer that asks for them and never gives
/// its own could make it grow without end. No peer that keeps to the protocol comes near this.
const MOST_FRAMES: usize = 4 * Capabilities::LARGEST_WINDOW as usize;

/// What precedes each body.
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Record {
    number: u64,
    words: [u64; 3],
    tag: u32,
    len: u32,
}

/// A frame that is to be sent again.
pub struct Kept {
    pub tag: Tag,
    pub words: [u64; 3],
    pub body: Vec<u8>,
}

/// Records, oldest first. Those that have been acknowledged are dropped when room is short.
#[derive(Default)]
pub struct Journal(Vec<u8>);

impl Journal {
    /// Makes sure that a frame with a body of `len` bytes can be kept, and says whether so.
    #[inline(always)]
    pub fn make_room(&mut self, len: usize, acknowledged: u64) -> bool {
        let needed = size_of::<Record>() + len;
        self.0.capacity() - self.0.len() >= needed || self.compact_and_grow(needed, acknowledged)
    }

    #[cold]
    fn compact_and_grow(&mut self, needed: usize, acknowledged: u64) -> bool {
        self.compact(acknowledged);
        self.records().nth(MOST_FRAMES).is_none()
            && self.0.try_reserve(needed.max(self.0.len()).max(LEAST_GROWTH)).is_ok()
    }

    fn compact(&mut self, acknowledged: u64) {
        let needless = self.records().take_while(|(record, _)| record.number <= acknowledged);
        let len: usize = needless.map(|(_, body)| size_of::<Record>() + body.len()).sum();
        self.0.drain(..len);
    }

    /// Keeps the frame with this `number`, for which there must be room.
    #[inline(always)]
    pub fn keep(&mut self, number: u64, tag: Tag, words: [u64; 3], body: Source<'_>) {
        let record = Record { number, words, tag: tag.0.into(), len: body.len() as u32 };
        Source::from(record.as_bytes()).append_to(&mut self.0);
        body.append_to(&mut self.0);
    }

    fn records(&self) -> impl Iterator<Item = (Record, &[u8])> {
        let mut rest = &self.0[..];
        iter::from_fn(move || {
            let (record, after) = Record::read_from_prefix(rest).ok()?;
            let body;
            (body, rest) = after.split_at(record.len as usize);
            Some((record, body))
        })
    }

    /// The frames that come after so many, each with its number.
    pub fn after(&self, frames: u64) -> impl Iterator<Item = (u64, Kept)> {
        self.records().filter(move |(record, _)| record.number > frames).map(|(record, body)| {
            let Record { number, words, tag, .. } = record;
            (number, Kept { tag: Tag(tag as u16), words, body: body.to_vec() })
        })
    }

    /// Gives back the memory of a past burst.
    pub fn trim(&mut self, acknowledged: u64) {
        self.compact(acknowledged);
        self.0.shrink_to_fit();
    }
}
