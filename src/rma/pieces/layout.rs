//! Where the pieces of a transfer lie at one of its ends.
//!
//! The pieces, one after another, make up the transfer's *stream*. Frames carry parts of that stream,
//! and each end turns a range of it into addresses by its own layout.

use std::ops::Range;

use arrayvec::ArrayVec;
use zerocopy::little_endian::U64;
use zerocopy::{FromBytes, Immutable, IntoBytes};

use crate::error::{BadPieces, Refusal};
use crate::memory::{Right, accessible};
use crate::sys::bytes::{Destination, Source};
use crate::sys::gather::gather_long;
use crate::sys::rows::{Row, copy_row};
use crate::sys::sync::prefetch;
use crate::transport::MOST_BODY_PARTS;

/// From this length on, a stream is likely to come from memory and not from the caches.
const LONG_STREAM: usize = 1 << 20;

/// The start of so long a stream has left the caches by its end. So its long pieces are stored past
/// them, which saves reading each line before it is overwritten.
const SHORTEST_UNCACHED_STREAM: usize = 16 << 20;

/// A piece of this length repays prefetching it, or storing it past the caches.
const LONG_PIECE: usize = 2 << 10;
const LINE: usize = 64;

/// The most pieces in a list. A target holds [`Entry`]s for no more than these, for each peer.
pub const MOST_PIECES: usize = 1 << 20;

/// The most dimensions that strides may have.
pub const MOST_DIMENSIONS: usize = 32;

/// The most blocks that strides may give, and the most bytes in a transfer. Pieces may overlap, so
/// nothing else bounds the work that a short description asks for.
const MOST_BLOCKS: u64 = 1 << 26;
const MOST_BYTES: u64 = 1 << 40;

/// One step checks the pages of at most so many bytes, and of about so many pieces.
const BYTES_PER_CHECK: usize = 16 << 20;
const PIECES_PER_CHECK: usize = 16 << 10;

/// With a piece in every so many bytes, it is quicker to see that the whole extent has passed before.
const DENSE: usize = 256 << 10;

/// No page fits in a shorter gap.
const SMALLEST_PAGE: usize = 4 << 10;

/// In a list, the offset of a piece and where it ends in the stream. Otherwise the count and the
/// stride of a dimension, the innermost first. Frames carry it as it is.
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Entry(U64, U64);

impl Entry {
    /// That of a piece at this `offset`, which brings the stream to this `end`.
    pub fn piece(offset: u64, end: u64) -> Self {
        Self(offset.into(), end.into())
    }

    /// That of a dimension.
    pub fn dimension(count: u64, stride: i64) -> Self {
        Self(count.into(), stride.cast_unsigned().into())
    }

    #[inline(always)]
    fn get(self) -> (usize, usize) {
        (self.0.get() as usize, self.1.get() as usize)
    }
}

/// The pieces at one end. Its *extent* reaches from their lowest byte to their highest, and the
/// methods take exactly those bytes.
#[derive(Default)]
pub struct Layout {
    /// The length of every piece, or 0 for a list.
    block: usize,
    entries: Vec<Entry>,
    count: usize,
    len: usize,
    /// The offset at which the extent starts.
    lowest: i128,
    extent_len: usize,
}

impl Layout {
    /// Checks `entries`, which may have come from a peer that is not trusted.
    pub fn new(block: u64, entries: Vec<Entry>) -> Result<Self, BadPieces> {
        let (count, len, extent) =
            if block == 0 { measure_list(&entries) } else { measure_strides(block, &entries) }?;
        let extent_len = isize::try_from(extent.end - extent.start).or(Err(BadPieces::Overflow))?;
        if len > MOST_BYTES {
            return Err(BadPieces::TooLong);
        }
        let (block, count, len) = (block as usize, count as usize, len as usize);
        Ok(Self {
            block,
            entries,
            count,
            len,
            lowest: extent.start,
            extent_len: extent_len as usize,
        })
    }

    /// The arguments of [`new`](Self::new) that give it.
    pub fn description(&self) -> (u64, &[Entry]) {
        (self.block as u64, &self.entries)
    }

    /// How many pieces it has.
    pub fn count(&self) -> usize {
        self.count
    }

    /// The length of the stream.
    pub fn len(&self) -> usize {
        self.len
    }

    /// The mean length of a piece.
    pub fn mean_piece(&self) -> usize {
        self.len / self.count.max(1)
    }

    /// The offset at which its extent starts.
    pub fn lowest(&self) -> i128 {
        self.lowest
    }

    /// The length of its extent.
    pub fn extent_len(&self) -> usize {
        self.extent_len
    }

    /// Where a `range` of the stream lies in the extent.
    #[inline(always)]
    pub fn rows(&self, range: Range<usize>) -> Rows<'_> {
        assert!(range.end <= self.len);
        let index = match self.block {
            0 => self.entries.partition_point(|entry| entry.get().1 <= range.start),
            _ => 0,
        };
        Rows { layout: self, range, index, next_whole: 0, wholes: 0 }
    }

    /// Whether it is a list of such pieces, each of which is a row of its own.
    fn has_long_pieces(&self) -> bool {
        self.block == 0 && self.mean_piece() >= LONG_PIECE
    }

    /// Fills `packed` with the stream from this `offset` on.
    pub fn gather(&self, extent: Source<'_>, offset: usize, packed: Destination<'_>) {
        if self.has_long_pieces() && self.len >= LONG_STREAM {
            let rest = self.rows(offset..self.len).map(|row| extent.part(row.start, row.size));
            return gather_long(packed, rest);
        }
        let mut at = 0;
        for row in self.rows(offset..offset + packed.len()) {
            copy_row((packed, row.packed(at)), (extent, row));
            at += row.len();
        }
    }

    /// Stores `packed` as the stream from this `offset` on.
    pub fn scatter(&self, extent: Destination<'_>, offset: usize, packed: Source<'_>) {
        let (range, mut at) = (offset..offset + packed.len(), 0);
        if self.has_long_pieces() && self.len >= SHORTEST_UNCACHED_STREAM {
            // Ends that fill only part of a line are stored through the caches.
            let ends = self.rows(range.clone()).flat_map(|row| [row.start, row.start + row.size]);
            let ends = ends.map(|end| extent.as_source().address() + end);
            ends.filter(|end| !end.is_multiple_of(LINE)).for_each(prefetch);
            return Destination::stream_each(self.rows(range).map(|row| {
                at += row.size;
                (extent.part(row.start, row.size), packed.part(at - row.size, row.size))
            }));
        }
        for row in self.rows(range) {
            copy_row((extent, row), (packed, row.packed(at)));
            at += row.len();
        }
    }

    /// The offset and the length of each piece, or part of one, in a `range` of the stream.
    pub fn parts(&self, range: Range<usize>) -> impl Iterator<Item = (usize, usize)> {
        self.rows(range).flat_map(|row| row.starts().map(move |start| (start, row.size)))
    }

    /// What `part` makes of as many of the [`parts`](Self::parts) as a channel takes at once, unless
    /// the pieces are below the `shortest` that it had better not pack.
    pub fn unpacked_parts<P>(
        &self,
        range: Range<usize>,
        shortest: usize,
        part: impl Fn(usize, usize) -> P,
    ) -> Option<ArrayVec<P, MOST_BODY_PARTS>> {
        let parts = || self.parts(range).take(MOST_BODY_PARTS).map(|(start, len)| part(start, len));
        (self.mean_piece() >= shortest).then(|| parts().collect())
    }

    /// The next range of the stream whose pages are to be checked, from this `offset` on.
    pub fn next_check(&self, offset: usize) -> Range<usize> {
        let most = BYTES_PER_CHECK.min(self.mean_piece() * PIECES_PER_CHECK);
        offset..self.len.min(offset + most)
    }

    /// Fails unless the pages of a `range` of the stream give this `right`. Those of the gaps between
    /// the pieces are left alone.
    pub fn check_pages(
        &self,
        extent: Source<'_>,
        range: Range<usize>,
        right: Right,
    ) -> Result<(), Refusal> {
        if range.len() == self.len
            && extent.len() / self.count <= DENSE
            && accessible::is_known(extent, right)
        {
            return Ok(());
        }
        self.rows(range).try_for_each(|row| {
            if row.stride.unsigned_abs() < row.size + SMALLEST_PAGE {
                return accessible::check(row.extent_in(extent), right);
            }
            row.starts().try_for_each(|at| accessible::check(extent.part(at, row.size), right))
        })
    }
}

/// See [`Layout::rows`].
pub struct Rows<'a> {
    layout: &'a Layout,
    /// What is left.
    range: Range<usize>,
    /// That of the next piece, in a list.
    index: usize,
    /// Where the next row starts, and how many follow along the second dimension. Knowing that saves
    /// the divisions which find a block by its number.
    next_whole: usize,
    wholes: usize,
}

impl Iterator for Rows<'_> {
    type Item = Row;

    #[inline(always)]
    fn next(&mut self) -> Option<Row> {
        let Layout { block, ref entries, lowest, .. } = *self.layout;
        let row = match entries[..] {
            _ if self.range.is_empty() => return None,
            _ if block == 0 => self.next_piece(),
            [first, second, ..] if self.wholes > 0 && self.range.len() >= block * first.get().0 => {
                let ((count, stride), start) = (first.get(), self.next_whole);
                self.next_whole = start.wrapping_add(second.get().1);
                self.wholes -= 1;
                Row { start, size: block, count, stride: stride.cast_signed() }
            }
            _ => self.find_blocks(),
        };
        self.range.start += row.len();
        Some(Row { start: row.start.wrapping_sub(lowest as usize), ..row })
    }
}

impl Rows<'_> {
    /// As much as is left of the next piece of a list.
    #[inline(always)]
    fn next_piece(&mut self) -> Row {
        let (entries, range) = (&self.layout.entries, &self.range);
        let (offset, end) = entries[self.index].get();
        let begin = self.index.checked_sub(1).map_or(0, |before| entries[before].get().1);
        self.index += 1;
        Row::block(offset + (range.start - begin), end.min(range.end) - range.start)
    }

    /// As much of what is left as is either a part of a block, or whole blocks along the innermost
    /// dimension.
    #[inline(never)]
    fn find_blocks(&mut self) -> Row {
        let (Layout { block, entries, .. }, range) = (self.layout, &self.range);
        let (number, within) = (range.start / block, range.start % block);
        let (mut start, mut outer) = (within, number);
        for (count, stride) in entries.iter().map(|entry| entry.get()) {
            start = start.wrapping_add((outer % count).wrapping_mul(stride));
            outer /= count;
        }
        self.wholes = 0;
        let innermost = entries.first().filter(|_| within == 0 && range.len() >= *block);
        let Some((count, stride)) = innermost.map(|entry| entry.get()) else {
            return Row::block(start, range.len().min(block - within));
        };
        if let Some((rows, pitch)) = entries.get(1).map(|entry| entry.get())
            && number % count == 0
        {
            (self.next_whole, self.wholes) =
                (start.wrapping_add(pitch), rows - 1 - number / count % rows);
        }
        let count = (count - number % count).min(range.len() / block);
        Row { start, size: *block, count, stride: stride.cast_signed() }
    }
}

/// The number of pieces, the length of the stream, and the extent.
type Measures = (u64, u64, Range<i128>);

fn measure_list(entries: &[Entry]) -> Result<Measures, BadPieces> {
    let (mut len, mut lowest, mut highest) = (0, u64::MAX, 0);
    for Entry(offset, end) in entries {
        let size = end.get().checked_sub(len).filter(|&size| size > 0);
        let after = size.and_then(|size| offset.get().checked_add(size));
        highest = highest.max(after.ok_or(BadPieces::Overflow)?);
        (len, lowest) = (end.get(), lowest.min(offset.get()));
    }
    Ok((entries.len() as u64, len, lowest.min(highest).into()..highest.into()))
}

fn measure_strides(block: u64, entries: &[Entry]) -> Result<Measures, BadPieces> {
    if entries.len() > MOST_DIMENSIONS {
        return Err(BadPieces::Dimensions);
    }
    let (mut blocks, mut extent) = (1_u64, 0..i128::from(block));
    for Entry(count, stride) in entries {
        blocks = blocks.saturating_mul(count.get());
        if !(1..=MOST_BLOCKS).contains(&blocks) {
            return Err(BadPieces::TooManyBlocks);
        }
        let reach = i128::from(count.get() - 1) * i128::from(stride.get().cast_signed());
        extent = extent.start + reach.min(0)..extent.end + reach.max(0);
    }
    Ok((blocks, blocks.saturating_mul(block), extent))
}
