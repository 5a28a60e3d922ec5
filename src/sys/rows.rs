//! Copying equal blocks that lie at equal distances.

use super::bytes::{Destination, Source};
use super::sync::prefetch;

/// A block is fetched so many before its turn. The processor's own prefetching stops at each page.
const BLOCKS_AHEAD: isize = 16;

/// At least one block, within some range of bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Row {
    /// The offset of the first.
    pub start: usize,
    /// The bytes in each.
    pub size: usize,
    /// How many there are.
    pub count: usize,
    /// The distance from the start of one to that of the next.
    pub stride: isize,
}

impl Row {
    /// A single block.
    #[inline(always)]
    pub fn block(start: usize, size: usize) -> Self {
        Self { start, size, count: 1, stride: 0 }
    }

    /// The same blocks side by side, from `start` on.
    #[inline(always)]
    pub fn packed(self, start: usize) -> Self {
        Self { start, stride: self.size as isize, ..self }
    }

    /// The bytes in all the blocks.
    #[inline(always)]
    pub fn len(self) -> usize {
        self.size * self.count
    }

    /// The offset of each block.
    #[inline(always)]
    pub fn starts(self) -> impl Iterator<Item = usize> {
        (0..self.count as isize).map(move |it| self.start.wrapping_add_signed(it * self.stride))
    }

    /// The part of `bytes` from the lowest block to the highest. Panics if they do not have it.
    #[inline(always)]
    pub fn extent_in(self, bytes: Source<'_>) -> Source<'_> {
        let reach = (self.count - 1).strict_mul(self.stride.unsigned_abs());
        let lowest = if self.stride < 0 { self.start.strict_sub(reach) } else { self.start };
        bytes.part(lowest, reach.strict_add(self.size))
    }
}

/// Fills the blocks of a row `to` from those of a row `from`, first to last. Panics unless they are
/// alike, and within their bytes.
#[inline(always)]
pub fn copy_row((into, to): (Destination<'_>, Row), (bytes, from): (Source<'_>, Row)) {
    match to.count {
        1 => into.part(to.start, to.size).copy_from(bytes.part(from.start, from.size)),
        _ => copy_blocks((into, to), (bytes, from)),
    }
}

#[inline(never)]
fn copy_blocks((into, to): (Destination<'_>, Row), (bytes, from): (Source<'_>, Row)) {
    assert!(to.size == from.size && to.count == from.count && to.count > 0);
    let _ = (to.extent_in(into.as_source()), from.extent_in(bytes));
    let (target, source) = (into.as_source().address(), bytes.address());
    // SAFETY: the blocks lie within the extents that were just checked, and the constructors of
    // `into` and `bytes` vouch for those.
    unsafe {
        // The sizes of the usual elements get loops in which a copy is one load and one store.
        match to.size {
            4 => copy_each(4, (target, to), (source, from)),
            8 => copy_each(8, (target, to), (source, from)),
            16 => copy_each(16, (target, to), (source, from)),
            size => copy_each(size, (target, to), (source, from)),
        }
    }
}

/// # Safety
/// Blocks of `size` bytes must be writable along the row at the `target` address, and readable along
/// that at the `source`.
#[inline(always)]
unsafe fn copy_each(size: usize, (target, to): (usize, Row), (source, from): (usize, Row)) {
    let (mut target, mut source) = (target + to.start, source + from.start);
    let is_target_wider = to.stride.unsigned_abs() > from.stride.unsigned_abs();
    let (wider, stride) = if is_target_wider { (target, to.stride) } else { (source, from.stride) };
    let mut ahead = wider.wrapping_add_signed(stride.wrapping_mul(BLOCKS_AHEAD));
    for _ in 0..to.count {
        prefetch(ahead);
        // SAFETY: the caller's condition.
        unsafe { Destination::new(target, size).copy_from(Source::new(source, size)) };
        target = target.wrapping_add_signed(to.stride);
        source = source.wrapping_add_signed(from.stride);
        ahead = ahead.wrapping_add_signed(stride);
    }
}
