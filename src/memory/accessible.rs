//! Checks that pages allow an access before the processor makes it.
//!
//! A registered range may have a guard page, a read-only page or a hole in it, and an access there
//! must fail rather than crash. Asking the kernel costs a system call, so each page that passes is
//! remembered until it is registered again. A page that fails is asked about every time.
//!
//! The record has two bits for each page, and only its parts that are written take up memory.
//! Nothing here locks or calls `malloc`, so an allocator's hook may use it.

use std::ops::Range;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU64};

use zerocopy::FromZeros;

use super::{Extent, Right};
use crate::error::Refusal;
use crate::sys::bytes::{Destination, Source};
use crate::sys::pages::LazyPages;
use crate::sys::protection;

/// The bytes that one bit stands for. No system has smaller pages.
const PAGE: u64 = 4 << 10;
/// The bytes that one word of bits stands for.
const GROUP: u64 = 64 * PAGE;
/// The bytes that share a flag, by which [`forget`] skips what was never used.
const BLOCK: u64 = 64 * GROUP;
/// The bytes that share a table.
const REGION: u64 = 256 * BLOCK;
/// Pages from here on, which a program gets only by asking for them, are never remembered.
const LIMIT: u64 = 1 << 48;

#[derive(FromZeros)]
struct Table {
    /// For each group and each [`Right`], a bit for each page that is known to allow that access.
    known: [[AtomicU64; 2]; (REGION / GROUP) as usize],
    /// For each block, whether any of its bits may be set.
    is_used: [AtomicBool; (REGION / BLOCK) as usize],
}

static TABLES: [LazyPages<Table>; (LIMIT / REGION) as usize] =
    [const { LazyPages::unmapped() }; (LIMIT / REGION) as usize];

impl Table {
    #[inline(always)]
    fn around(address: u64) -> Option<&'static Self> {
        TABLES.get((address / REGION) as usize)?.get()
    }

    #[inline(always)]
    fn words(&self, address: u64) -> &[AtomicU64; 2] {
        &self.known[(address % REGION / GROUP) as usize]
    }

    fn flag(&self, address: u64) -> &AtomicBool {
        &self.is_used[(address % REGION / BLOCK) as usize]
    }
}

/// Fails unless every page of `bytes` can be read.
#[inline(always)]
pub fn check_read(bytes: Source<'_>) -> Result<(), Refusal> {
    check(bytes, Right::Read)
}

/// Fails unless every page of `bytes` can be written.
#[inline(always)]
pub fn check_write(bytes: Destination<'_>) -> Result<(), Refusal> {
    check(bytes.as_source(), Right::Write)
}

/// Whether every page of `bytes` has passed a [`check`] for this `right` already.
pub fn is_known(bytes: Source<'_>, right: Right) -> bool {
    unknown_groups(bytes, right).is_some_and(|mut groups| groups.next().is_none())
}

/// Makes the next access to each page of `extent` ask again, since it may have been mapped anew.
pub fn forget(extent: Extent) {
    for region in pieces(extent.start..extent.end.min(LIMIT), REGION) {
        let Some(table) = Table::around(region.start) else { continue };
        for block in pieces(region, BLOCK).filter(|block| table.flag(block.start).load(SeqCst)) {
            // The flag is cleared before the bits and set after them, so no set bit is left
            // unflagged.
            if block.end - block.start == BLOCK {
                table.flag(block.start).store(false, SeqCst);
            }
            for group in pieces(block, GROUP) {
                let pages = bits_of(&group);
                for word in table.words(group.start) {
                    if word.load(SeqCst) & pages != 0 {
                        word.fetch_and(!pages, SeqCst);
                    }
                }
            }
        }
    }
}

/// Fails unless every page of `bytes` allows reading, or writing, as `right` says.
#[inline(always)]
pub fn check(bytes: Source<'_>, right: Right) -> Result<(), Refusal> {
    // Miri cannot ask the kernel, and checks every access itself.
    if cfg!(miri) || is_on_known_page(bytes, right) {
        Ok(())
    } else {
        check_each_group(bytes, right)
    }
}

#[inline(always)]
fn is_on_known_page(bytes: Source<'_>, right: Right) -> bool {
    let start = bytes.address() as u64;
    bytes.len() as u64 <= PAGE - start % PAGE && known(start, right) >> (start / PAGE % 64) & 1 != 0
}

#[inline(always)]
fn known(address: u64, right: Right) -> u64 {
    Table::around(address).map_or(0, |table| table.words(address)[right as usize].load(Relaxed))
}

#[inline(never)]
fn check_each_group(bytes: Source<'_>, right: Right) -> Result<(), Refusal> {
    let mut groups = unknown_groups(bytes, right).ok_or(Refusal::Protected)?;
    groups.try_for_each(|group| ask_and_remember(group, right))
}

/// The parts of `bytes` with a page that is not known to give `right`, unless the range wraps.
#[inline(always)]
fn unknown_groups(bytes: Source<'_>, right: Right) -> Option<impl Iterator<Item = Range<u64>>> {
    let start = bytes.address() as u64;
    let groups = pieces(start..start.checked_add(bytes.len() as u64)?, GROUP);
    Some(groups.filter(move |group| bits_of(group) & !known(group.start, right) != 0))
}

#[cold]
fn ask_and_remember(group: Range<u64>, right: Right) -> Result<(), Refusal> {
    let len = (group.end - group.start) as usize;
    if !protection::allows(group.start as usize, len, right == Right::Write) {
        return Err(Refusal::Protected);
    }
    // If there is no memory for the table, nothing is remembered and the next access asks again.
    let place = TABLES.get((group.start / REGION) as usize);
    if let Some(table) = place.and_then(LazyPages::get_or_map) {
        // A page that can be written can be read too.
        for word in &table.words(group.start)[..=right as usize] {
            word.fetch_or(bits_of(&group), SeqCst);
        }
        table.flag(group.start).store(true, SeqCst);
    }
    Ok(())
}

/// Cuts `range` at each multiple of `size`, which is a power of two.
#[inline(always)]
fn pieces(mut range: Range<u64>, size: u64) -> impl Iterator<Item = Range<u64>> {
    std::iter::from_fn(move || {
        let end = (range.start | (size - 1)).saturating_add(1).min(range.end);
        (range.start < end).then(|| std::mem::replace(&mut range.start, end)..end)
    })
}

/// The bits of the pages of a range that is within one group, and not empty.
#[inline(always)]
fn bits_of(range: &Range<u64>) -> u64 {
    let (first, last) = (range.start / PAGE % 64, (range.end - 1) / PAGE % 64);
    u64::MAX << first & u64::MAX >> (63 - last)
}

#[cfg(test)]
mod tests {
    use rustix::mm::MprotectFlags;

    use super::*;
    use crate::testing::Guarded;

    #[test]
    fn only_the_ranges_that_touch_a_protected_page_fail_wherever_it_is() {
        let page = rustix::param::page_size();
        for guard in (1..130).map(|number| number * page) {
            let memory = Guarded::new(131 * page);
            memory.protect(guard, MprotectFlags::READ);
            let after = guard + page;
            for (start, end, is_writable) in [
                (0, guard, true),
                (after, 131 * page, true),
                (guard - 1, guard + 1, false),
                (after - 1, after, false),
                (0, 131 * page, false),
                (guard + 1, guard + 1, true),
            ] {
                let bytes = memory.part(start, end - start);
                assert_eq!(check_read(bytes.as_source()), Ok(()));
                assert_eq!(check_write(bytes).is_ok(), is_writable);
            }
        }
    }

    #[test]
    fn success_is_remembered_until_it_is_forgotten_and_failure_never_is() {
        let len = 3 * BLOCK as usize;
        let memory = Guarded::new(len);
        for offset in [0, len / 2, len - rustix::param::page_size()] {
            let word = memory.part(offset, 8);
            assert!(!is_on_known_page(word.as_source(), Right::Read));
            assert_eq!(check_write(word), Ok(()));
            assert!(is_on_known_page(word.as_source(), Right::Read));
            memory.protect(offset, MprotectFlags::empty());
            forget(memory.extent());
            assert_eq!(check_read(word.as_source()), Err(Refusal::Protected));
            memory.protect(offset, MprotectFlags::READ | MprotectFlags::WRITE);
            assert_eq!(check_write(word), Ok(()));
        }
    }
}
