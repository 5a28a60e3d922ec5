//! A set of ranks that threads, or processes, share without a lock.
//!
//! A summary word says which parts of the bitmap may have members, so looking at an empty set
//! costs one load however large the job is.

use std::iter;

use crate::Rank;
use crate::sys::lock::Mutex;
use crate::sys::sync::Ordering::{AcqRel, Acquire, Relaxed, SeqCst};
use crate::sys::sync::{AtomicU64, fence};

const BITS: u32 = u64::BITS;

/// How many words of bitmap a job of `size` ranks needs.
pub const fn words_for(size: u32) -> usize {
    size.div_ceil(BITS) as usize
}

/// A view of a set, wherever its words are kept.
#[derive(Clone, Copy)]
pub struct PeerBitmap<'a> {
    summary: &'a AtomicU64,
    words: &'a [AtomicU64],
}

impl<'a> PeerBitmap<'a> {
    /// The set that these words hold. All zeroes is the empty set.
    #[inline]
    pub fn new(summary: &'a AtomicU64, words: &'a [AtomicU64]) -> Self {
        Self { summary, words }
    }

    /// The base-2 logarithm of the number of words that one bit of the summary stands for.
    #[inline]
    fn span(self) -> u32 {
        self.words.len().next_power_of_two().ilog2().saturating_sub(BITS.ilog2())
    }

    fn part(self, bit: u32) -> impl Iterator<Item = (usize, &'a AtomicU64)> {
        self.words.iter().enumerate().skip((bit as usize) << self.span()).take(1 << self.span())
    }

    /// Adds `rank`, and releases earlier writes to whoever finds it.
    pub fn insert(self, rank: Rank) {
        let word = rank / BITS;
        self.words[word as usize].fetch_or(1 << (rank % BITS), AcqRel);
        self.summary.fetch_or(1 << (word >> self.span()), AcqRel);
    }

    /// Takes `rank` out. No insertion may run at the same time.
    fn remove(self, rank: Rank) {
        let word = rank / BITS;
        self.words[word as usize].fetch_and(!(1 << (rank % BITS)), AcqRel);
        if self.part(word >> self.span()).all(|(_, word)| word.load(Relaxed) == 0) {
            self.summary.fetch_and(!(1 << (word >> self.span())), AcqRel);
        }
    }

    /// Takes each member out and gives it to `visit`.
    #[inline]
    pub fn drain(self, mut visit: impl FnMut(Rank)) {
        for bit in ones(self.summary.swap(0, AcqRel)) {
            for (index, word) in self.part(bit) {
                ones(word.swap(0, AcqRel)).for_each(|bit| visit(index as Rank * BITS + bit));
            }
        }
    }

    /// The lowest member that is not below `from`.
    #[inline]
    fn first_from(self, from: Rank) -> Option<Rank> {
        let mut index = from / BITS;
        let mut members = self.words.get(index as usize)?.load(Acquire) & u64::MAX << (from % BITS);
        while members == 0 {
            index += 1;
            let word = self.words.get(index as usize)?;
            let parts = self.summary.load(Acquire) >> (index >> self.span());
            if parts & 1 == 1 {
                members = word.load(Acquire);
            } else if parts == 0 {
                return None;
            } else {
                index = (((index >> self.span()) + parts.trailing_zeros()) << self.span()) - 1;
            }
        }
        Some(index * BITS + members.trailing_zeros())
    }
}

/// The positions of the set bits.
#[inline]
pub fn ones(mut bits: u64) -> impl Iterator<Item = u32> {
    iter::from_fn(move || {
        let lowest = (bits != 0).then(|| bits.trailing_zeros())?;
        bits &= bits - 1;
        Some(lowest)
    })
}

/// A set within one process, which is read far more often than it changes.
pub struct PeerSet {
    summary: AtomicU64,
    words: Box<[AtomicU64]>,
    changing: Mutex<()>,
}

impl PeerSet {
    /// An empty set for a job of `size` ranks.
    pub fn new(size: u32) -> Self {
        let words = iter::repeat_with(AtomicU64::default).take(words_for(size)).collect();
        Self { summary: AtomicU64::default(), words, changing: Mutex::new(()) }
    }

    #[inline]
    fn set(&self) -> PeerBitmap<'_> {
        PeerBitmap::new(&self.summary, &self.words)
    }

    /// Adds `rank`, with a full fence after it.
    #[cold]
    pub fn insert(&self, rank: Rank) {
        let _changing = self.changing.lock();
        self.set().insert(rank);
        fence(SeqCst);
    }

    /// Takes `rank` out if `idle` still holds. An insertion comes wholly before or after both.
    pub fn remove_if(&self, rank: Rank, idle: impl FnOnce() -> bool) -> bool {
        let _changing = self.changing.lock();
        idle().then(|| self.set().remove(rank)).is_some()
    }

    /// The members, lowest first.
    #[inline]
    pub fn iter(&self) -> impl Iterator<Item = Rank> {
        let mut from = 0;
        iter::from_fn(move || self.set().first_from(from).inspect(|rank| from = rank + 1))
    }
}

/// The peers that have something to be processed, within one process. Any thread may insert and any
/// may drain.
pub struct ReadySet(PeerSet);

impl ReadySet {
    /// An empty set for a job of `size` ranks.
    pub fn new(size: u32) -> Self {
        Self(PeerSet::new(size))
    }

    /// Adds `rank`, and releases earlier writes to whoever finds it.
    pub fn insert(&self, rank: Rank) {
        self.0.set().insert(rank);
    }

    /// Takes each member out and gives it to `visit`.
    #[inline]
    pub fn drain(&self, visit: impl FnMut(Rank)) {
        if self.0.summary.load(Relaxed) != 0 {
            self.0.set().drain(visit);
        }
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(crate::testing::seeded(256))]

        #[test]
        fn it_agrees_with_an_ordinary_set(
            size in prop_oneof![1..300_u32, 4000..300_000_u32],
            changes in prop::collection::vec(any::<(u32, bool)>(), 0..60),
        ) {
            let (ranks, mut model) = (PeerSet::new(size), BTreeSet::new());
            for (rank, remove) in changes {
                ranks.insert(rank % size);
                model.insert(rank % size);
                if ranks.remove_if(rank % size, || remove) {
                    model.remove(&(rank % size));
                }
            }
            prop_assert_eq!(BTreeSet::from_iter(ranks.iter()), model.clone());
            let mut drained = Vec::new();
            ranks.set().drain(|rank| drained.push(rank));
            prop_assert_eq!(drained, Vec::from_iter(model));
            prop_assert_eq!(ranks.iter().next(), None);
        }
    }
}
