//! Cutting a message into frames.

use std::mem;
use std::ops::Range;

use super::chunks::Chunk;
use super::frame::{Flags, Header, LONGEST_PAYLOAD};
use crate::memory::Remote;

/// The length of the end of a put that must land after all the rest.
pub const LAST_WORD: usize = size_of::<u64>();

/// How many of the `rest` of a put's bytes go in its next piece, which holds at `most` so many. The
/// last word is never divided between two pieces.
pub fn next_piece(rest: usize, most: usize) -> usize {
    if rest <= most { rest } else { most.min(rest - LAST_WORD) }
}

/// A message that is not all staged.
pub struct Message {
    to: Remote,
    data_len: usize,
    /// Its record's kind and word.
    record: Option<(u8, u64)>,
    staged: usize,
    /// It is not finished until it is acknowledged.
    pub is_awaited: bool,
    /// If its data is an order: of which kind, and the chunk that it names.
    pub order: Flags,
    pub chunk: Option<Chunk>,
    /// The next message belongs to the same put, and is refused if this one is.
    pub is_continued: bool,
}

impl Message {
    pub fn new(to: Remote, data_len: usize, record: Option<(u8, u64)>) -> Self {
        let order = Flags::empty();
        Self {
            to,
            data_len,
            record,
            staged: 0,
            is_awaited: false,
            order,
            chunk: None,
            is_continued: false,
        }
    }

    /// The next frame's header, and its part of a payload of `len` bytes.
    pub fn next_frame(&mut self, len: usize) -> (Header, Range<usize>) {
        let data_left = self.data_len.saturating_sub(self.staged);
        let most = next_piece(data_left.max(LONGEST_PAYLOAD), LONGEST_PAYLOAD);
        let part = self.staged..len.min(self.staged + most);
        let is_last = part.end == len;
        let (mut flags, (kind, word)) = match self.record {
            _ if !is_last || self.is_continued => (Flags::MORE, (0, data_left as u64)),
            Some(record) => (Flags::RECORD, record),
            None => (Flags::empty(), (0, 0)),
        };
        flags.set(Flags::PROMPT, is_last && self.is_awaited);
        let header = Header {
            data_len: (data_left.min(part.len()) as u16).into(),
            flags: (flags | mem::take(&mut self.order)).bits(),
            kind,
            word: word.into(),
            address: self.to.address.wrapping_add(part.start as u64).into(),
            key: [self.to.key.id.into(), self.to.key.token.into()],
            ..Header::default()
        };
        self.staged = part.end;
        (header, part)
    }
}
