//! Copies of the frames that the peer has yet to acknowledge, kept in case their channel fails.

use std::{iter, mem};

use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::frame::Tag;
use crate::sys::bytes::Source;
use crate::transport::Capabilities;

/// A segment that is started or grown gets room for at least so many bytes.
const LEAST_ROOM: usize = 4096;

/// Acknowledgements are sent whatever the window says, so a peer that asks for them and never gives
/// its own could make it grow without end. No peer that keeps to the protocol comes near this.
const MOST_FRAMES: u64 = 4 * Capabilities::LARGEST_WINDOW as u64;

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

/// Records, oldest first, and the number of the last.
#[derive(Default)]
struct Segment {
    bytes: Vec<u8>,
    latest: u64,
}

/// One segment fills while the other waits to be acknowledged, so no record is ever moved or searched for.
#[derive(Default)]
pub struct Journal {
    older: Segment,
    newer: Segment,
}

impl Journal {
    /// Makes sure that a frame with a body of `len` bytes can be kept, and says whether so.
    #[inline(always)]
    pub fn make_room(&mut self, len: usize, acknowledged: u64) -> bool {
        let (needed, bytes) = (size_of::<Record>() + len, &self.newer.bytes);
        bytes.capacity() - bytes.len() >= needed || self.switch_or_grow(needed, acknowledged)
    }

    #[cold]
    fn switch_or_grow(&mut self, needed: usize, acknowledged: u64) -> bool {
        if self.newer.latest.saturating_sub(acknowledged) > MOST_FRAMES {
            return false;
        }
        if self.older.latest <= acknowledged {
            mem::swap(&mut self.older, &mut self.newer);
            self.newer.bytes.clear();
        }
        self.newer.bytes.try_reserve(needed.max(LEAST_ROOM)).is_ok()
    }

    /// Keeps the frame with this `number`, for which there must be room.
    #[inline(always)]
    pub fn keep(&mut self, number: u64, tag: Tag, words: [u64; 3], body: Source<'_>) {
        let record = Record { number, words, tag: tag.0.into(), len: body.len() as u32 };
        self.newer.latest = number;
        Source::from(record.as_bytes()).append_to(&mut self.newer.bytes);
        body.append_to(&mut self.newer.bytes);
    }

    fn records(&self) -> impl Iterator<Item = (Record, &[u8])> {
        [&self.older, &self.newer].into_iter().flat_map(|segment| {
            let mut rest = &segment.bytes[..];
            iter::from_fn(move || {
                let (record, after) = Record::read_from_prefix(rest).ok()?;
                let body;
                (body, rest) = after.split_at(record.len as usize);
                Some((record, body))
            })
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
        for Segment { bytes, latest } in [&mut self.older, &mut self.newer] {
            if *latest <= acknowledged {
                bytes.clear();
            }
            bytes.shrink_to(LEAST_ROOM);
        }
    }
}
