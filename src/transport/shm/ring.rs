//! A queue of frames in shared memory, with one writer and one reader.
//!
//! A frame is a *cell* of two cache lines: a header that is stored last, three words, and a short
//! body. A longer body goes in the *bulk* area, where both sides find it by the same arithmetic.
//! The writer goes round only as much of that area as it chooses, and the rest takes no memory.
//! The reader watches the next cell's header and never a shared cursor, so a frame that ends within the
//! first line costs one cache miss.

use std::cell::UnsafeCell;
use std::ptr;

use crate::error::Fault;
use crate::sys::bytes::{Destination, Source};
use crate::sys::sync::Ordering::{Acquire, Relaxed, Release};
use crate::sys::sync::{AtomicU64, Isolated, prefetch_for_writing, publishing, rarely};

/// The longest body that fits in a cell.
pub const INLINE: usize = 96;
const LINE: u32 = 64;

/// The longest that leaves its second line alone.
pub const IN_FIRST_LINE: usize = INLINE - LINE as usize;

/// Bytes whose ownership passes back and forth with the frames.
#[repr(C)]
struct Bytes<const N: usize> {
    bytes: UnsafeCell<[u8; N]>,
    /// Lets the model checker see the accesses, one line at a time.
    #[cfg(loom)]
    witnesses: Vec<loom::cell::UnsafeCell<()>>,
}

// SAFETY: the bytes are only copied through raw pointers, by the side that owns them.
unsafe impl<const N: usize> Sync for Bytes<N> {}

impl<const N: usize> Bytes<N> {
    #[inline(always)]
    fn at(&self, offset: usize, len: usize) -> Destination<'_> {
        #[cfg(loom)]
        for witness in &self.witnesses[offset / 64..(offset + len).div_ceil(64)] {
            witness.with_mut(|_| ());
        }
        // SAFETY: the array lives as long as `self`, and nothing makes a reference to it.
        unsafe { Destination::new(self.bytes.get().expose_provenance(), N) }.part(offset, len)
    }
}

#[repr(C, align(128))]
struct Cell {
    /// The frame's number, whether its body starts a lap, that body's length, and the frame's tag,
    /// in 15, 1, 16 and 32 bits.
    header: AtomicU64,
    words: [AtomicU64; 3],
    body: Bytes<INLINE>,
}

impl Cell {
    #[inline(always)]
    fn set_words(&self, words: [u64; 3]) {
        self.words[0].store(words[0], Relaxed);
        self.words[1].store(words[1], Relaxed);
        self.words[2].store(words[2], Relaxed);
    }

    #[inline(always)]
    fn publish(&self, header: u64) {
        // Releases the frame to `Reader::peek`.
        self.header.store(header, publishing());
    }
}

/// The shared part of a queue. Both sizes are powers of two. All zeroes is an empty queue.
#[repr(C)]
pub struct Ring<const CELLS: usize, const BULK: usize> {
    /// The reader's [`Cursor`], and an acknowledgement that it passes to the writer with that.
    released: Isolated<AtomicU64>,
    cells: [Cell; CELLS],
    bulk: Bytes<BULK>,
}

/// Counts cells and bulk bytes from the start, wrapping.
///
/// Only 16 bits of the cells count. They are kept as 32 because the compiler loads that many, and a
/// load that is wider than the last store waits for every store before it.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
struct Cursor {
    cells: u32,
    bulk: u32,
}

impl Cursor {
    /// That of the next frame.
    #[inline(always)]
    fn number(self) -> u16 {
        self.cells as u16
    }
}

/// Where a frame is in a ring.
#[derive(Clone, Copy, Default)]
struct Place {
    /// The frame's number, which wraps.
    number: u16,
    len: u16,
    bulk: u32,
}

impl<const CELLS: usize, const BULK: usize> Ring<CELLS, BULK> {
    /// The least of the bulk area that a writer may go round.
    pub const SHORTEST_LAP: usize = if BULK < 128 << 10 { BULK } else { 128 << 10 };

    /// Any body up to this fits once three quarters of a lap are free.
    pub const LONGEST_BODY: usize = Self::SHORTEST_LAP * 3 / 8;

    #[inline(always)]
    fn cell(&self, number: u16) -> &Cell {
        &self.cells[usize::from(number) % CELLS]
    }

    /// Where a body of `len` bytes goes, and the cursor after it. One that `starts_lap` goes to the
    /// start of the bulk area.
    #[inline(always)]
    fn locate(at: Cursor, len: u16, starts_lap: bool) -> (Place, Cursor) {
        let (mut start, mut size) = (at.bulk, 0);
        if usize::from(len) > INLINE {
            size = u32::from(len).next_multiple_of(LINE);
            if starts_lap || Self::overruns(at, len.into(), BULK) {
                start = start.wrapping_add(start.wrapping_neg() % BULK as u32);
            }
        }
        let after =
            Cursor { cells: at.number().wrapping_add(1).into(), bulk: start.wrapping_add(size) };
        (Place { number: at.number(), len, bulk: start }, after)
    }

    /// Whether a body of `len` bytes would pass the end of a `lap` of that length.
    #[inline(always)]
    fn overruns(at: Cursor, len: usize, lap: usize) -> bool {
        len > INLINE && at.bulk as usize % BULK + len > lap
    }

    /// The body of the frame at `place`, for the side that owns that frame now.
    #[inline(always)]
    fn body(&self, place: Place) -> Destination<'_> {
        match usize::from(place.len) {
            len @ ..=INLINE => self.cell(place.number).body.at(0, len),
            len => self.bulk.at(place.bulk as usize % BULK, len),
        }
    }

    /// Fetches `count` frames that are known to be written, so that their misses overlap, and shows
    /// `visit` the middle word of each.
    #[inline(always)]
    pub fn fetch(&self, first: u16, count: u16, visit: impl Fn(u64)) {
        for offset in 0..count {
            visit(self.cell(first.wrapping_add(offset)).words[1].load(Relaxed));
        }
    }

    /// Asks for the cache lines of a cell that is about to be written, with a body of `len` bytes.
    #[inline(always)]
    fn prepare_cell(&self, number: u16, len: usize) {
        let start = ptr::from_ref(self.cell(number)).addr();
        prefetch_for_writing(start);
        if (IN_FIRST_LINE + 1..=INLINE).contains(&len) {
            prefetch_for_writing(start + LINE as usize);
        }
    }

    /// Whether the frame `number` has been written.
    #[inline(always)]
    pub fn has(&self, number: u16) -> bool {
        is_header_of(number, self.cell(number).header.load(Relaxed))
    }
}

/// Numbers are stored plus one, so that zeroed memory holds no first frame.
#[inline(always)]
fn header(number: u16, starts_lap: bool, len: u16, tag: u32) -> u64 {
    let high = number.wrapping_add(1) << 1 | u16::from(starts_lap);
    u64::from(high) << 48 | u64::from(len) << 32 | u64::from(tag)
}

#[inline(always)]
fn is_header_of(number: u16, header: u64) -> bool {
    (header >> 48) as u16 & !1 == number.wrapping_add(1) << 1
}

/// The writer's private state.
#[derive(Default)]
pub struct Writer {
    /// How much of the bulk area it goes round, if that is more than the least.
    pub lap: usize,
    written: Cursor,
    reclaimed: Cursor,
}

impl Writer {
    /// Writes a frame whose body has `len` bytes, and says whether there was room. `fill` writes
    /// those bytes.
    #[inline(always)]
    pub fn write<const CELLS: usize, const BULK: usize>(
        &mut self,
        ring: &Ring<CELLS, BULK>,
        tag: u32,
        words: [u64; 3],
        len: usize,
        fill: impl FnOnce(Destination<'_>),
    ) -> bool {
        assert!(len <= Ring::<CELLS, BULK>::LONGEST_BODY);
        let lap = self.lap.max(Ring::<CELLS, BULK>::SHORTEST_LAP);
        let starts_lap = Ring::<CELLS, BULK>::overruns(self.written, len, lap);
        let (place, after) = Ring::<CELLS, BULK>::locate(self.written, len as u16, starts_lap);
        if usize::from(after.number().wrapping_sub(self.reclaimed.number())) > CELLS
            || (len > INLINE && after.bulk.wrapping_sub(self.reclaimed.bulk) as usize > BULK)
        {
            return rarely(false);
        }
        // The cell is written last and in one go, because the reader keeps taking its line.
        fill(ring.body(place));
        let cell = ring.cell(place.number);
        cell.set_words(words);
        cell.publish(header(place.number, starts_lap, place.len, tag));
        self.written = after;
        true
    }

    /// Asks for the cache lines of the cell that is so far `ahead` of the next, for a body of `len`
    /// bytes.
    #[inline(always)]
    pub fn prepare_cell<const CELLS: usize, const BULK: usize>(
        &self,
        ring: &Ring<CELLS, BULK>,
        ahead: u16,
        len: usize,
    ) {
        ring.prepare_cell(self.written.number().wrapping_add(ahead), len);
    }

    /// Asks for the room of a body of `len` bytes that is so far `ahead` of the next.
    #[inline(always)]
    pub fn prepare_body<const CELLS: usize, const BULK: usize>(
        &self,
        ring: &Ring<CELLS, BULK>,
        ahead: u32,
        len: usize,
    ) {
        let lap = self.lap.max(Ring::<CELLS, BULK>::SHORTEST_LAP);
        let start = self.written.bulk as usize % BULK + ahead as usize;
        let start = if start + len <= lap { start } else { 0 };
        ring.bulk.at(start, len).prefetch();
    }

    /// Whether every frame that was written has been taken back.
    pub fn is_empty(&self) -> bool {
        self.written == self.reclaimed
    }

    /// Takes back the room of the frames that the reader has released. Says whether there were any,
    /// and gives the reader's acknowledgement.
    ///
    /// A reader that releases what was never written is not believed.
    #[inline(always)]
    pub fn reclaim<const CELLS: usize, const BULK: usize>(
        &mut self,
        ring: &Ring<CELLS, BULK>,
    ) -> (bool, u16) {
        // Acquires what `Reader::release` released.
        let released = ring.released.load(Acquire);
        let now = Cursor { cells: (released >> 48) as u32, bulk: released as u32 };
        let (before, written) = (self.reclaimed, self.written);
        let has_moved = now != before
            && now.number().wrapping_sub(before.number())
                <= written.number().wrapping_sub(before.number())
            && now.bulk.wrapping_sub(before.bulk) <= written.bulk.wrapping_sub(before.bulk);
        if has_moved {
            self.reclaimed = now;
        }
        (has_moved, (released >> 32) as u16)
    }
}

/// The reader's private state.
#[derive(Clone, Default)]
pub struct Reader {
    read: Cursor,
    released: Cursor,
    /// Where the frame ends that was peeked at last.
    peeked: Cursor,
}

/// A frame that the reader owns.
#[derive(Clone, Copy)]
pub struct Frame<'a> {
    /// As the writer gave it.
    pub tag: u32,
    /// As the writer gave them.
    pub words: [u64; 3],
    /// A writer that is not trusted may change it at any time.
    pub body: Source<'a>,
}

impl Reader {
    /// The number of the next frame.
    #[inline(always)]
    pub fn next(&self) -> u16 {
        self.read.number()
    }

    /// The next frame, if it has been written.
    #[inline(always)]
    pub fn peek<'a, const CELLS: usize, const BULK: usize>(
        &mut self,
        ring: &'a Ring<CELLS, BULK>,
    ) -> Result<Option<Frame<'a>>, Fault> {
        let cell = ring.cell(self.read.number());
        // Acquires what `Writer::write` released.
        let header = cell.header.load(Acquire);
        if !is_header_of(self.read.number(), header) {
            return Ok(None);
        }
        let len = (header >> 32) as u16;
        if usize::from(len) > Ring::<CELLS, BULK>::LONGEST_BODY {
            return Err(Fault::Protocol("a frame is too long"));
        }
        let (place, after) = Ring::<CELLS, BULK>::locate(self.read, len, header >> 48 & 1 != 0);
        let words = cell.words.each_ref().map(|word| word.load(Relaxed));
        self.peeked = after;
        Ok(Some(Frame { tag: header as u32, words, body: ring.body(place).as_source() }))
    }

    /// Moves past the frame that [`peek`](Self::peek) gave.
    #[inline(always)]
    pub fn advance(&mut self) {
        self.read = self.peeked;
    }

    /// Whether reading has entered another quarter of the cells, or of the shortest lap, since the last release. A writer
    /// that is short of room gets enough by such a release, so only these need to wake it.
    #[inline(always)]
    pub fn is_at_milestone<const CELLS: usize, const BULK: usize>(
        &self,
        _: &Ring<CELLS, BULK>,
    ) -> bool {
        (self.read.cells ^ self.released.cells) as usize >= CELLS / 4
            || (self.read.bulk ^ self.released.bulk) as usize
                >= Ring::<CELLS, BULK>::SHORTEST_LAP / 4
    }

    /// Gives the frames read so far back to the writer, with an acknowledgement.
    #[inline(always)]
    pub fn release<const CELLS: usize, const BULK: usize>(
        &mut self,
        ring: &Ring<CELLS, BULK>,
        acknowledged: u16,
    ) {
        let Cursor { cells, bulk } = self.read;
        let released = u64::from(cells) << 48 | u64::from(acknowledged) << 32 | u64::from(bulk);
        // Releases the frames, and what they wrote, to `Writer::reclaim`.
        ring.released.store(released, Release);
        self.released = self.read;
    }
}

#[cfg(all(test, loom))]
impl<const N: usize> Default for Bytes<N> {
    fn default() -> Self {
        Self {
            bytes: UnsafeCell::new([0; N]),
            witnesses: (0..N.div_ceil(64)).map(|_| loom::cell::UnsafeCell::new(())).collect(),
        }
    }
}

#[cfg(all(test, loom))]
impl<const CELLS: usize, const BULK: usize> Default for Ring<CELLS, BULK> {
    fn default() -> Self {
        let cell = |_| Cell {
            header: AtomicU64::default(),
            words: Default::default(),
            body: Bytes::default(),
        };
        Self {
            released: Isolated::default(),
            cells: std::array::from_fn(cell),
            bulk: Bytes::default(),
        }
    }
}
