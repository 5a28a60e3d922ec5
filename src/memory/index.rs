//! Finds the registrations that contain a range, and counts their holders.
//!
//! A range that lies within an earlier registration shares its key. Such an *alias* still has an
//! entry of its own, so that unregistering it gives back the hold that it took and no other. Where
//! pages are pinned, the earlier registration may hold pages that have since been replaced, so each
//! range gets a key of its own, and the newest counts.
//!
//! Entries are hashed by their size class and by their start in units of that class. A containing
//! entry can then be in only two buckets per class, however many entries there are. Ranges that
//! overlap crowd into one bucket, so each bucket is a balanced tree.

use std::{iter, ops};

use super::Key;
use super::tree::{Forest, NONE, Node, Preference, Search};
use crate::error::Error;
use crate::peer_set::ones;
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
    /// Every address.
    pub const ALL: Self = Self { start: 0, end: u64::MAX };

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

    /// Whether all of `other` is within it.
    #[inline]
    pub fn contains(self, other: Self) -> bool {
        self.start <= other.start && other.end <= self.end
    }

    /// Whether it has a byte in common with `other`.
    #[inline]
    pub fn overlaps(self, other: Self) -> bool {
        self.start < other.end && other.start < self.end
    }

    /// The exponent of the first power of two that is not below the size.
    pub(super) fn class(self) -> u32 {
        (u64::BITS - self.size().saturating_sub(1).leading_zeros()).min(CLASSES as u32 - 1)
    }
}

const CLASSES: usize = 64;
const FEWEST_BUCKETS: usize = 1024;

#[derive(Clone, Copy)]
struct Entry {
    node: Node,
    /// How many times exactly this range is registered. An owner stays at 0 while it has aliases.
    holds: u64,
    registrant: Registrant,
    /// The entry whose key this one uses: itself unless it is an alias, `NONE` if it is free.
    owner: u32,
    /// The previous and next entries in the circular list of an owner and its aliases. A free entry
    /// keeps the next free one in the second place.
    siblings: [u32; 2],
}

struct Entries(PageVec<Entry>);

impl ops::Index<u32> for Entries {
    type Output = Node;

    fn index(&self, index: u32) -> &Node {
        #[cfg(test)]
        crate::testing::count_step();
        &self.0[index as usize].node
    }
}

impl ops::IndexMut<u32> for Entries {
    fn index_mut(&mut self, index: u32) -> &mut Node {
        &mut self.0[index as usize].node
    }
}

impl Forest for Entries {}

/// Who has registered a range. Neither shares the other's keys, or can undo its registrations.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Registrant {
    Program,
    Library,
}

/// The result of registering a range.
#[derive(Debug, PartialEq, Eq)]
pub enum Added {
    /// It shares the key of an earlier registration.
    Shared,
    /// It needs a key for this slot.
    New(u32),
}

/// The result of unregistering a range.
#[derive(Debug, PartialEq, Eq)]
pub enum Removed {
    /// Other registrations still use its key.
    StillHeld,
    /// The key in this slot has no holder left.
    Released(u32),
}

pub struct Index {
    entries: Entries,
    /// The root of each bucket's tree.
    buckets: PageVec<u32>,
    free: u32,
    last_serial: u64,
    class_counts: [u32; CLASSES],
    /// One bit for each size class that has any entry.
    classes: u64,
}

impl Index {
    pub const fn new() -> Self {
        Self {
            entries: Entries(PageVec::new_in(Pages)),
            buckets: PageVec::new_in(Pages),
            free: NONE,
            last_serial: 0,
            class_counts: [0; CLASSES],
            classes: 0,
        }
    }

    /// The slot of the key for `extent`: that of an innermost registration around it.
    pub fn find(&self, extent: Extent) -> Option<u32> {
        self.innermost(extent, &|_| true).map(|index| self.entry(index).owner)
    }

    /// The slot of the key of the newest registration around `extent`.
    pub fn find_newest(&self, extent: Extent) -> Option<u32> {
        let newest_of = |class| self.best_in(class, extent, Preference::Newest, &|_| true);
        let newest = self.classes_for(extent).filter_map(newest_of);
        newest.max_by_key(|&index| self.entries[index].serial).map(|index| self.entry(index).owner)
    }

    /// The first slot from `from` on that has a key, with its range.
    pub fn next_owner(&self, from: u32) -> Option<(u32, Extent)> {
        let mut rest = (from..).zip(self.entries.0.get(from as usize..)?);
        rest.find(|(index, entry)| entry.owner == *index)
            .map(|(index, entry)| (index, entry.node.extent))
    }

    /// Every slot that has a key, with its range.
    pub fn owners(&self) -> impl Iterator<Item = (u32, Extent)> {
        iter::successors(self.next_owner(0), |&(slot, _)| self.next_owner(slot + 1))
    }

    /// Adds one registration of `extent`, unless there is no room.
    pub fn add(&mut self, extent: Extent) -> Option<Added> {
        let around =
            self.innermost(extent, &|index| self.entry(index).registrant == Registrant::Program);
        if let Some(same) = around.filter(|&index| self.entries[index].extent == extent) {
            self.set_holds(same, self.entry(same).holds + 1);
            return Some(Added::Shared);
        }
        self.insert(extent, around, Registrant::Program)
    }

    /// [`add`](Self::add) for a range that shares no key.
    pub fn add_apart(&mut self, extent: Extent, registrant: Registrant) -> Option<Added> {
        self.insert(extent, None, registrant)
    }

    fn insert(
        &mut self,
        extent: Extent,
        around: Option<u32>,
        registrant: Registrant,
    ) -> Option<Added> {
        let index = self.allocate_entry()?;
        self.last_serial += 1;
        let owner = around.map_or(index, |around| self.entry(around).owner);
        let node = Node::new(extent, self.last_serial);
        *self.entry_mut(index) = Entry { node, holds: 1, registrant, owner, siblings: [index; 2] };
        let last = self.entry(owner).siblings[0];
        self.join(last, index);
        self.join(index, owner);
        self.attach(index);
        self.class_counts[extent.class() as usize] += 1;
        self.classes |= 1 << extent.class();
        Some(if owner == index { Added::New(index) } else { Added::Shared })
    }

    /// Undoes the [`add_apart`](Self::add_apart) that gave `slot`, if no range shares its key.
    pub fn remove_apart(&mut self, slot: u32) -> Option<Removed> {
        let Entry { owner, siblings, .. } = *self.entries.0.get(slot as usize)?;
        (owner == slot && siblings == [slot; 2]).then(|| {
            self.discard(slot);
            Removed::Released(slot)
        })
    }

    /// Undoes one use of the smallest registration around `extent`, if there is one.
    pub fn remove(&mut self, extent: Extent, registrant: Registrant) -> Option<Removed> {
        let is_ours = |index| self.entry(index).registrant == registrant;
        let innermost = self.innermost(extent, &is_ours)?;
        let Node { extent: found, is_held, .. } = self.entries[innermost];
        let smallest_of = |class| self.best_in(class, extent, Preference::Smallest, &is_ours);
        let index = (found == extent && is_held)
            .then_some(innermost)
            .or_else(|| self.classes_for(extent).find_map(smallest_of))
            // Only an owner that is no longer registered itself contains the range. Any range under
            // a key may undo a registration of it, so undo that of the newest alias.
            .unwrap_or(self.entry(innermost).siblings[0]);
        let Entry { holds, owner, siblings, .. } = *self.entry(index);
        if holds > 1 || (index == owner && siblings[0] != owner) {
            self.set_holds(index, holds - 1);
            return Some(Removed::StillHeld);
        }
        self.discard(index);
        if index == owner {
            return Some(Removed::Released(owner));
        }
        let Entry { holds, siblings, .. } = *self.entry(owner);
        if holds > 0 || siblings[0] != owner {
            return Some(Removed::StillHeld);
        }
        self.discard(owner);
        Some(Removed::Released(owner))
    }

    fn entry(&self, index: u32) -> &Entry {
        &self.entries.0[index as usize]
    }

    fn entry_mut(&mut self, index: u32) -> &mut Entry {
        &mut self.entries.0[index as usize]
    }

    fn set_holds(&mut self, index: u32, holds: u64) {
        self.entry_mut(index).holds = holds;
        if self.entries[index].is_held != (holds > 0) {
            self.detach(index);
            self.entries[index].is_held = holds > 0;
            self.attach(index);
        }
    }

    /// An entry around `extent` with no other such within it. That is the range itself, if it has
    /// an entry.
    fn innermost(&self, extent: Extent, allows: &dyn Fn(u32) -> bool) -> Option<u32> {
        self.classes_for(extent)
            .find_map(|class| self.best_in(class, extent, Preference::Innermost, allows))
    }

    /// The classes that may have an entry around `extent`, smallest first.
    fn classes_for(&self, extent: Extent) -> impl Iterator<Item = u32> + use<> {
        ones(self.classes & u64::MAX << extent.class())
    }

    fn best_in(
        &self,
        class: u32,
        around: Extent,
        preference: Preference,
        allows: &dyn Fn(u32) -> bool,
    ) -> Option<u32> {
        let mut search = Search { around, class, preference, allows, best: (u64::MAX, NONE) };
        let unit = around.start >> class;
        for unit in [unit, unit.wrapping_sub(1)] {
            self.entries.search(self.buckets[self.bucket(class, unit)], &mut search);
        }
        Some(search.best.1).filter(|&best| best != NONE)
    }

    fn bucket(&self, class: u32, unit: u64) -> usize {
        const GOLDEN_RATIO: u64 = 0x9e37_79b9_7f4a_7c15;
        let hash = (unit ^ u64::from(class) << 56).wrapping_mul(GOLDEN_RATIO);
        (hash >> (u64::BITS - self.buckets.len().ilog2())) as usize
    }

    fn bucket_of(&self, index: u32) -> usize {
        let extent = self.entries[index].extent;
        self.bucket(extent.class(), extent.start >> extent.class())
    }

    fn attach(&mut self, index: u32) {
        let bucket = self.bucket_of(index);
        self.buckets[bucket] = self.entries.attach(self.buckets[bucket], index);
    }

    fn detach(&mut self, index: u32) {
        let bucket = self.bucket_of(index);
        self.buckets[bucket] = self.entries.detach(self.buckets[bucket], index);
    }

    fn join(&mut self, before: u32, after: u32) {
        self.entry_mut(before).siblings[1] = after;
        self.entry_mut(after).siblings[0] = before;
    }

    fn discard(&mut self, index: u32) {
        let Entry { node: Node { extent, .. }, siblings: [before, after], .. } = *self.entry(index);
        self.detach(index);
        self.join(before, after);
        self.class_counts[extent.class() as usize] -= 1;
        if self.class_counts[extent.class() as usize] == 0 {
            self.classes &= !(1 << extent.class());
        }
        self.entry_mut(index).owner = NONE;
        self.entry_mut(index).siblings[1] = self.free;
        self.free = index;
    }

    fn allocate_entry(&mut self) -> Option<u32> {
        if self.free != NONE {
            let index = self.free;
            self.free = self.entry(index).siblings[1];
            return Some(index);
        }
        let index = u32::try_from(self.entries.0.len()).ok().filter(|&index| index < Key::SLOTS)?;
        if 2 * self.entries.0.len() >= self.buckets.len() {
            self.grow()?;
        }
        let (node, registrant) = (Node::new(Extent { start: 0, end: 0 }, 0), Registrant::Program);
        self.entries.0.push(Entry { node, holds: 0, registrant, owner: NONE, siblings: [NONE; 2] });
        Some(index)
    }

    /// Doubles the capacity and rehashes. It is called only when every entry is in use.
    fn grow(&mut self) -> Option<()> {
        let count = FEWEST_BUCKETS.max(2 * self.buckets.len());
        self.entries.0.try_reserve_exact(count / 2 - self.entries.0.len()).ok()?;
        self.buckets.try_reserve_exact(count - self.buckets.len()).ok()?;
        self.buckets.clear();
        self.buckets.resize(count, NONE);
        (0..self.entries.0.len() as u32).for_each(|index| self.attach(index));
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
        assert_eq!(index.remove(extent(100, 200), Registrant::Program), Some(Removed::StillHeld));
        assert_eq!(index.find(extent(200, 200)), Some(0));
        assert_eq!(index.remove(extent(150, 160), Registrant::Program), Some(Removed::Released(0)));
        assert_eq!(index.find(extent(110, 120)), None);
        assert_eq!(index.remove(extent(110, 120), Registrant::Program), None);
    }

    #[test]
    fn of_ranges_that_are_apart_the_newest_is_found_and_undone_first() {
        let mut index = Index::new();
        for (slot, range) in (0..).zip([extent(10, 20), extent(0, 900), extent(10, 20)]) {
            assert_eq!(index.add_apart(range, Registrant::Program), Some(Added::New(slot)));
            assert_eq!(index.find_newest(extent(12, 14)), Some(slot));
        }
        assert_eq!(index.remove(extent(10, 20), Registrant::Program), Some(Removed::Released(2)));
        assert_eq!(index.find_newest(extent(12, 14)), Some(1));
        assert_eq!(index.remove(extent(12, 14), Registrant::Program), Some(Removed::Released(0)));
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

    /// Gives range `i` of `n`.
    type Shape = fn(u64, u64) -> Extent;

    const SHAPES: [(&str, Shape); 8] = [
        ("separate", |i, _| extent(64 * i, 64 * i + 48)),
        ("identical", |_, _| extent(0, 4096)),
        ("sliding", |i, n| extent(i, i + 4 * n)),
        ("nested", |i, n| extent(n - i, 3 * n + i)),
        ("of one start", |i, n| extent(0, 2 * n + i)),
        ("sliding and growing", |i, n| extent(i, 2 * n + 2 * i)),
        ("random", |i, n| {
            let mut random = fastrand::Rng::with_seed(i);
            extent(random.u64(..4 * n), random.u64(4 * n + 1..8 * n))
        }),
        ("short among long", |i, n| extent(i, i + if i % 2 == 0 { 4 * n } else { 8 })),
    ];

    /// The steps for each range, to add `n` of them, look them up and remove them.
    fn steps_for_each(shape: fn(u64, u64) -> Extent, n: u64, variant: u32) -> u64 {
        let [adds_reversed, removes_reversed, is_pinned, is_exact] =
            [0, 1, 2, 3].map(|bit| variant >> bit & 1 == 1);
        let ranges = |reversed| (0..n).map(move |i| shape(if reversed { n - 1 - i } else { i }, n));
        let middle =
            |all: Extent| extent(all.start + all.size() / 2, all.start + all.size() / 2 + 1);
        let mut index = Index::new();
        let steps = crate::testing::steps_of(|| {
            for range in ranges(adds_reversed) {
                match is_pinned {
                    true => index.add_apart(range, Registrant::Program).unwrap(),
                    false => index.add(range).unwrap(),
                };
            }
            for part in ranges(false).flat_map(|range| [range, middle(range)]) {
                if is_pinned { index.find_newest(part) } else { index.find(part) }.unwrap();
            }
            for range in ranges(removes_reversed) {
                // An inexact range may find that another has taken its registration.
                let removed =
                    index.remove(if is_exact { range } else { middle(range) }, Registrant::Program);
                assert!(removed.is_some() || !is_exact);
            }
        });
        steps / n
    }

    #[test]
    fn the_steps_for_each_range_grow_slowly_with_their_number_in_any_shape_and_order() {
        for ((name, shape), variant) in
            SHAPES.into_iter().flat_map(|it| (0..16).map(move |v| (it, v)))
        {
            let [few, many] = [200, 2000].map(|n| steps_for_each(shape, n, variant));
            assert!(
                2 * many <= 5 * few,
                "{name}, variant {variant}: {few} steps each, then {many}"
            );
        }
    }

    proptest! {
        #![proptest_config(crate::testing::seeded(256))]

        #[test]
        fn the_newest_or_an_innermost_is_found_and_the_smallest_is_undone(
            steps in prop::collection::vec((0..100_u64, 0..100_u64, 0..4_u8), 0..300),
        ) {
            let mut index = Index::new();
            let mut held: Vec<(Extent, u32)> = Vec::new();
            for (start, len, action) in steps {
                let range = extent(start, start + if action == 0 { len / 8 } else { len });
                let around = || held.iter().filter(|(all, _)| all.contains(range));
                prop_assert_eq!(index.find_newest(range), around().next_back().map(|&(_, slot)| slot));
                if let Some(found) = index.find(range).map(|slot| index.entries[slot].extent) {
                    prop_assert!(around().all(|&(all, _)| all == found || !found.contains(all)));
                }
                let least = around().map(|(all, _)| all.size()).min();
                if action > 0 {
                    let Some(Added::New(slot)) = index.add_apart(range, Registrant::Program) else { panic!() };
                    held.push((range, slot));
                } else if let Some(Removed::Released(slot)) = index.remove(range, Registrant::Program) {
                    let (all, _) = held.remove(held.iter().position(|it| it.1 == slot).unwrap());
                    prop_assert!(all.contains(range) && Some(all.size()) == least);
                } else {
                    prop_assert_eq!(least, None);
                }
            }
        }

        /// However ranges overlap, a registration's key lasts until it is itself undone.
        #[test]
        fn keys_last_exactly_as_long_as_their_holders(
            steps in prop::collection::vec((0..300_u64, 0..100_u64, any::<Option<usize>>()), 0..200),
        ) {
            let mut index = Index::new();
            let mut held: Vec<(Extent, u32)> = Vec::new();
            for (start, len, undo) in steps {
                let range = extent(start, start + len);
                let owner = index.find(range).map(|slot| index.entries[slot].extent);
                prop_assert!(owner.is_none_or(|owner| owner.contains(range)));
                prop_assert_eq!(owner.is_some(), index.owners().any(|(_, all)| all.contains(range)));
                if let Some(choice) = undo.filter(|_| !held.is_empty()) {
                    let (range, slot) = held.swap_remove(choice % held.len());
                    let last = held.iter().all(|&(_, other)| other != slot);
                    let expected = if last { Removed::Released(slot) } else { Removed::StillHeld };
                    prop_assert_eq!(index.remove(range, Registrant::Program), Some(expected));
                } else {
                    prop_assert_eq!(index.add(range).unwrap() == Added::Shared, owner.is_some());
                    held.push((range, index.find(range).unwrap()));
                }
            }
        }
    }
}
