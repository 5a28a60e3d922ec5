//! The free chunks of one size: a stack that needs no lock.
//!
//! Its links are kept apart from the chunks, which peers may write at any time.

use crate::sys::sync::Ordering::{AcqRel, Acquire, Relaxed, Release};
use crate::sys::sync::{AtomicU32, AtomicU64, Isolated};

const INDEX_BITS: u32 = 16;
const END: u32 = (1 << INDEX_BITS) - 1;
const IN_USE: u32 = END + 1;

pub struct FreeChunks {
    /// The number of pops, above the index of the top chunk. The count keeps a thread from
    /// succeeding with a link that it read before the chunk was taken and given back.
    top: Isolated<AtomicU64>,
    /// For each chunk, the index of the one below it on the stack, or `IN_USE`.
    links: Box<[AtomicU32]>,
}

fn index_of(top: u64) -> u32 {
    top as u32 & END
}

impl FreeChunks {
    /// An empty stack with room for `capacity` chunks.
    pub fn new(capacity: usize) -> Self {
        assert!(capacity <= END as usize);
        Self {
            top: Isolated(AtomicU64::new(END.into())),
            links: (0..capacity).map(|_| AtomicU32::new(END)).collect(),
        }
    }

    #[inline]
    pub fn take(&self) -> Option<usize> {
        let pop = |top: u64| {
            let below = self.links.get(index_of(top) as usize)?.load(Relaxed) & END;
            Some((top | u64::from(END)).wrapping_add(1) | u64::from(below))
        };
        // Acquires the link, and the chunk's bytes, that `add` released.
        let index = index_of(self.top.fetch_update(AcqRel, Acquire, pop).ok()?) as usize;
        self.links[index].store(IN_USE, Relaxed);
        Some(index)
    }

    /// Takes a chunk back, unless it is not in use. Says whether it was.
    #[inline]
    pub fn give_back(&self, index: usize) -> bool {
        let was_in_use = self.links[index].compare_exchange(IN_USE, END, Relaxed, Relaxed).is_ok();
        if was_in_use {
            self.add(index);
        }
        was_in_use
    }

    /// Pushes a chunk, which must not be on the stack already.
    #[inline]
    pub fn add(&self, index: usize) {
        let push = |top: u64| {
            self.links[index].store(index_of(top), Relaxed);
            Some(top & !u64::from(END) | index as u64)
        };
        let _always_succeeds = self.top.fetch_update(Release, Relaxed, push);
    }

    pub fn in_use(&self) -> usize {
        self.links.iter().filter(|link| link.load(Relaxed) == IN_USE).count()
    }

    pub fn ever_taken(&self) -> u64 {
        self.top.load(Relaxed) >> INDEX_BITS
    }
}

#[cfg(all(test, loom))]
mod loom_models {
    use loom::sync::Arc;
    use loom::thread;

    use super::*;

    /// One thread takes two chunks and returns the first while the other is in the middle of a
    /// take.
    #[test]
    fn no_chunk_is_handed_out_twice() {
        loom::model(|| {
            let chunks = Arc::new(FreeChunks::new(3));
            (0..3).for_each(|index| chunks.add(index));
            let other = thread::spawn({
                let chunks = chunks.clone();
                move || chunks.take().unwrap()
            });
            let (first, kept) = (chunks.take().unwrap(), chunks.take().unwrap());
            assert!(chunks.give_back(first));
            let mut all = vec![kept, other.join().unwrap()];
            all.extend(std::iter::from_fn(|| chunks.take()).take(3));
            all.sort_unstable();
            assert_eq!(all, [0, 1, 2]);
        });
    }
}
