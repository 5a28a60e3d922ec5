//! Finds the registrations that contain a range, and counts their holders.
//!
//! A range that lies within an earlier registration shares its key. Such an *alias* still has an
//! entry of its own, so that unregistering it gives back the hold that it took and no other. Where
//! pages are pinned, the earlier registration may hold pages that have since been replaced, so each
//! range gets a key of its own, and the newest counts.
//!
//! Entries are hashed by their size class and by their start in units of that class. A containing
//! entry can then be in only two buckets per class, however many entries there are.

use std::cmp::Reverse;
use std::iter;

use super::Key;
use crate::error::Error;
use crate::rank_set::ones;
use crate::sys::pages::{PageVec, Pages};

/// A range of addresses.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Extent {
    /// The first address.
    pub start: u64,
    /// The address after the last.
    pub end: u64,
}

impl Extent {
    /// The `len` bytes at `address`.
    #[inline]
    pub fn new(address: u64, len: u64) -> Result<Self, Error> {
        let end = address.checked_add(len).ok_or(Error::Overflow { address, len })?;
        Ok(Self { start: address, end })
    }

    /// The number of bytes.
    #[inline]
    pub fn size(self) -> u64 {
        self.end - self.start
    }

    #[inline]
    pub(super) fn contains(self, other: Self) -> bool {
        self.start <= other.start && other.end <= self.end
    }

    /// The exponent of the first power of two that is not below the size.
    fn class(self) -> u32 {
        (u64::BITS - self.size().saturating_sub(1).leading_zeros()).min(CLASSES as u32 - 1)
    }
}

const CLASSES: usize = 64;
const FEWEST_BUCKETS: usize = 1024;
const NONE: u32 = u32::MAX;

#[derive(Clone, Copy)]
struct Entry {
    extent: Extent,
    /// Registrations of exactly this range. An owner with none lives on for its aliases.
    holds: u64,
    /// Greater in a newer entry.
    birth: u64,
    maker: Maker,
    /// The entry whose key this one uses: itself unless it is an alias, `NONE` if it is free.
    owner: u32,
    /// The next entry in the bucket, or the next free one.
    next: u32,
    /// The neighbours in the circle of an owner and its aliases.
    family: [u32; 2],
}

/// Who has registered a range. Neither shares the other's keys, or can undo its registrations.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Maker {
    Program,
    Library,
}

/// What registering a range came to.
#[derive(Debug, PartialEq, Eq)]
pub enum Added {
    /// It shares the key of an earlier registration.
    Shared,
    /// It needs a key for this slot.
    New(u32),
}

/// What unregistering a range came to.
#[derive(Debug, PartialEq, Eq)]
pub enum Removed {
    /// Other registrations still use its key.
    StillHeld,
    /// The key in this slot has no holder left.
    Released(u32),
}

pub struct Index {
    entries: PageVec<Entry>,
    buckets: PageVec<u32>,
    free: u32,
    births: u64,
    population: [u32; CLASSES],
    /// One bit for each class with a population.
    classes: u64,
}

impl Index {
    pub const fn new() -> Self {
        Self {
            entries: PageVec::new_in(Pages),
            buckets: PageVec::new_in(Pages),
            free: NONE,
            births: 0,
            population: [0; CLASSES],
            classes: 0,
        }
    }

    /// The slot of the key for `extent`: that of the smallest registration around it.
    pub fn find(&self, extent: Extent) -> Option<u32> {
        self.smallest_around(extent, |_| true).map(|index| self.entry(index).owner)
    }

    /// The slot of the key of the newest registration around `extent`.
    pub fn find_newest(&self, extent: Extent) -> Option<u32> {
        let all = self.classes_for(extent).flat_map(|class| self.around(extent, class));
        all.map(|(_, entry)| entry).max_by_key(|entry| entry.birth).map(|entry| entry.owner)
    }

    /// The first slot from `from` on that has a key, with its range.
    pub fn next_owner(&self, from: u32) -> Option<(u32, Extent)> {
        let mut rest = (from..).zip(self.entries.get(from as usize..)?);
        rest.find(|(index, entry)| entry.owner == *index)
            .map(|(index, entry)| (index, entry.extent))
    }

    /// Every slot that has a key, with its range.
    pub fn owners(&self) -> impl Iterator<Item = (u32, Extent)> {
        iter::successors(self.next_owner(0), |&(slot, _)| self.next_owner(slot + 1))
    }

    /// Takes a hold on `extent`, unless there is no room.
    pub fn add(&mut self, extent: Extent) -> Option<Added> {
        let around = self.smallest_around(extent, |entry| entry.maker == Maker::Program);
        if let Some(same) = around.filter(|&index| self.entry(index).extent == extent) {
            self.entry_mut(same).holds += 1;
            return Some(Added::Shared);
        }
        self.insert(extent, around, Maker::Program)
    }

    /// [`add`](Self::add) for a range that shares no key.
    pub fn add_apart(&mut self, extent: Extent, maker: Maker) -> Option<Added> {
        self.insert(extent, None, maker)
    }

    fn insert(&mut self, extent: Extent, around: Option<u32>, maker: Maker) -> Option<Added> {
        let index = self.vacancy()?;
        self.births += 1;
        let owner = around.map_or(index, |around| self.entry(around).owner);
        *self.entry_mut(index) = Entry {
            extent,
            holds: 1,
            birth: self.births,
            maker,
            owner,
            next: NONE,
            family: [index; 2],
        };
        let last = self.entry(owner).family[0];
        self.join(last, index);
        self.join(index, owner);
        self.chain(index);
        self.population[extent.class() as usize] += 1;
        self.classes |= 1 << extent.class();
        Some(if owner == index { Added::New(index) } else { Added::Shared })
    }

    /// Gives back a hold on the smallest registration around `extent`, if there is one.
    pub fn remove(&mut self, extent: Extent, maker: Maker) -> Option<Removed> {
        let index = self
            .smallest_around(extent, |entry| entry.maker == maker && entry.holds > 0)
            .or_else(|| {
            // Any range under a key may give back a hold on it, so take the newest alias's.
            self.smallest_around(extent, |entry| entry.maker == maker)
                .map(|owner| self.entry(owner).family[0])
        })?;
        self.entry_mut(index).holds -= 1;
        let Entry { holds, owner, .. } = *self.entry(index);
        if holds == 0 && index != owner {
            self.discard(index);
        }
        let Entry { holds, family, .. } = *self.entry(owner);
        if holds > 0 || family[0] != owner {
            return Some(Removed::StillHeld);
        }
        self.discard(owner);
        Some(Removed::Released(owner))
    }

    fn entry(&self, index: u32) -> &Entry {
        &self.entries[index as usize]
    }

    fn entry_mut(&mut self, index: u32) -> &mut Entry {
        &mut self.entries[index as usize]
    }

    fn smallest_around(&self, extent: Extent, wanted: impl Fn(&Entry) -> bool) -> Option<u32> {
        self.classes_for(extent).find_map(|class| {
            let candidates = self.around(extent, class).filter(|(_, entry)| wanted(entry));
            let best =
                candidates.min_by_key(|(_, entry)| (entry.extent.size(), Reverse(entry.birth)));
            best.map(|(index, _)| index)
        })
    }

    /// The classes that may have an entry around `extent`, smallest first.
    fn classes_for(&self, extent: Extent) -> impl Iterator<Item = u32> + use<> {
        ones(self.classes & u64::MAX << extent.class())
    }

    fn around(&self, extent: Extent, class: u32) -> impl Iterator<Item = (u32, &Entry)> {
        let unit = extent.start >> class;
        self.bucket_entries(class, unit)
            .chain(self.bucket_entries(class, unit.wrapping_sub(1)))
            .filter(move |(_, entry)| {
                entry.extent.contains(extent) && entry.extent.class() == class
            })
    }

    fn bucket(&self, class: u32, unit: u64) -> usize {
        const GOLDEN_RATIO: u64 = 0x9e37_79b9_7f4a_7c15;
        let hash = (unit ^ u64::from(class) << 56).wrapping_mul(GOLDEN_RATIO);
        (hash >> (u64::BITS - self.buckets.len().ilog2())) as usize
    }

    fn bucket_of(&self, index: u32) -> usize {
        let extent = self.entry(index).extent;
        self.bucket(extent.class(), extent.start >> extent.class())
    }

    fn bucket_entries(&self, class: u32, unit: u64) -> impl Iterator<Item = (u32, &Entry)> {
        self.chain_from(self.buckets[self.bucket(class, unit)])
    }

    fn chain_from(&self, first: u32) -> impl Iterator<Item = (u32, &Entry)> {
        let at = |index: u32| self.entries.get(index as usize).map(|entry| (index, entry));
        iter::successors(at(first), move |(_, entry)| at(entry.next))
    }

    fn chain(&mut self, index: u32) {
        let bucket = self.bucket_of(index);
        self.entry_mut(index).next = self.buckets[bucket];
        self.buckets[bucket] = index;
    }

    fn join(&mut self, before: u32, after: u32) {
        self.entry_mut(before).family[1] = after;
        self.entry_mut(after).family[0] = before;
    }

    fn discard(&mut self, index: u32) {
        let Entry { extent, next, family: [before, after], .. } = *self.entry(index);
        let bucket = self.bucket_of(index);
        let previous = self.chain_from(self.buckets[bucket]).find(|(_, entry)| entry.next == index);
        match previous.map(|(previous, _)| previous) {
            Some(previous) => self.entry_mut(previous).next = next,
            None => self.buckets[bucket] = next,
        }
        self.join(before, after);
        self.population[extent.class() as usize] -= 1;
        if self.population[extent.class() as usize] == 0 {
            self.classes &= !(1 << extent.class());
        }
        self.entry_mut(index).owner = NONE;
        self.entry_mut(index).next = self.free;
        self.free = index;
    }

    fn vacancy(&mut self) -> Option<u32> {
        if self.free != NONE {
            let index = self.free;
            self.free = self.entry(index).next;
            return Some(index);
        }
        let index = u32::try_from(self.entries.len()).ok().filter(|&index| index < Key::SLOTS)?;
        if 2 * self.entries.len() >= self.buckets.len() {
            self.grow()?;
        }
        let extent = Extent { start: 0, end: 0 };
        self.entries.push(Entry {
            extent,
            holds: 0,
            birth: 0,
            maker: Maker::Program,
            owner: NONE,
            next: NONE,
            family: [NONE; 2],
        });
        Some(index)
    }

    /// Doubles the room. No entry is free when this is needed.
    fn grow(&mut self) -> Option<()> {
        let count = FEWEST_BUCKETS.max(2 * self.buckets.len());
        self.entries.try_reserve_exact(count / 2 - self.entries.len()).ok()?;
        self.buckets.try_reserve_exact(count - self.buckets.len()).ok()?;
        self.buckets.clear();
        self.buckets.resize(count, NONE);
        (0..self.entries.len() as u32).for_each(|index| self.chain(index));
        Some(())
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn extent(start: u64, end: u64) -> Extent {
        Extent { start, end }
    }

    #[test]
    fn an_inner_range_keeps_the_outer_key_alive_and_any_range_gives_it_back() {
        let mut index = Index::new();
        assert_eq!(index.add(extent(100, 200)), Some(Added::New(0)));
        assert_eq!(index.add(extent(110, 120)), Some(Added::Shared));
        assert_eq!(index.remove(extent(100, 200), Maker::Program), Some(Removed::StillHeld));
        assert_eq!(index.find(extent(200, 200)), Some(0));
        assert_eq!(index.remove(extent(150, 160), Maker::Program), Some(Removed::Released(0)));
        assert_eq!(index.find(extent(110, 120)), None);
        assert_eq!(index.remove(extent(110, 120), Maker::Program), None);
    }

    #[test]
    fn of_ranges_that_are_apart_the_newest_is_found_and_undone_first() {
        let mut index = Index::new();
        for (slot, range) in (0..).zip([extent(10, 20), extent(0, 900), extent(10, 20)]) {
            assert_eq!(index.add_apart(range, Maker::Program), Some(Added::New(slot)));
            assert_eq!(index.find_newest(extent(12, 14)), Some(slot));
        }
        assert_eq!(index.remove(extent(10, 20), Maker::Program), Some(Removed::Released(2)));
        assert_eq!(index.find_newest(extent(12, 14)), Some(1));
        assert_eq!(index.remove(extent(12, 14), Maker::Program), Some(Removed::Released(0)));
    }

    #[test]
    fn the_extremes_of_size_and_number_are_found() {
        let mut index = Index::new();
        for slot in 0..20_000 {
            let start = 64 * u64::from(slot);
            assert_eq!(index.add(extent(start, start + 48)), Some(Added::New(slot)));
        }
        for slot in 0..20_000 {
            let start = 64 * u64::from(slot);
            assert_eq!(index.find(extent(start + 40, start + 48)), Some(slot));
            assert_eq!(index.find(extent(start + 40, start + 49)), None);
        }
        assert_eq!(index.add(extent(1, u64::MAX)), Some(Added::New(20_000)));
        assert_eq!(index.find(extent(u64::MAX - 1, u64::MAX)), Some(20_000));
    }

    proptest! {
        #![proptest_config(crate::testing::seeded(256))]

        /// However ranges overlap, a registration's key lasts until it is itself undone.
        #[test]
        fn keys_last_exactly_as_long_as_their_holders(
            steps in prop::collection::vec((0..300_u64, 0..100_u64, any::<Option<usize>>()), 0..200),
        ) {
            let mut index = Index::new();
            let mut held: Vec<(Extent, u32)> = Vec::new();
            for (start, len, undo) in steps {
                let range = extent(start, start + len);
                let owner = index.find(range).map(|slot| index.entry(slot).extent);
                prop_assert!(owner.is_none_or(|owner| owner.contains(range)));
                prop_assert_eq!(owner.is_some(), index.owners().any(|(_, all)| all.contains(range)));
                if let Some(choice) = undo.filter(|_| !held.is_empty()) {
                    let (range, slot) = held.swap_remove(choice % held.len());
                    let last = held.iter().all(|&(_, other)| other != slot);
                    let expected = if last { Removed::Released(slot) } else { Removed::StillHeld };
                    prop_assert_eq!(index.remove(range, Maker::Program), Some(expected));
                } else {
                    prop_assert_eq!(index.add(range).unwrap() == Added::Shared, owner.is_some());
                    held.push((range, index.find(range).unwrap()));
                }
            }
        }
    }
}
