//! Operations that wait for their turn, in a queue from which a request's can be withdrawn quickly.

use std::collections::VecDeque;

use rustc_hash::FxHashMap;

use super::OwnedOperation;
use crate::error::Fault;

/// What a client attaches to an operation, and gets back when that completes.
pub trait Token: Send {
    /// The number of the request that the operation belongs to, if that can be withdrawn.
    fn request(&self) -> Option<u32> {
        None
    }

    /// Whether anybody hears of the operation's success.
    fn is_reported(&self) -> bool {
        true
    }
}

/// An operation that can wait, with its token.
pub struct Queued<T> {
    /// What is to be done.
    pub operation: OwnedOperation,
    /// What is given back.
    pub token: T,
}

struct Entry<T> {
    /// It counts from the first that was ever queued.
    position: u64,
    /// Unless it has been withdrawn. Removing it at once would move all that follow.
    queued: Option<Queued<T>>,
}

/// Operations in order. Its first entry is never one that has been withdrawn.
pub struct Queue<T> {
    entries: VecDeque<Entry<T>>,
    /// The position that the next will have.
    end: u64,
    withdrawn: usize,
    /// The position of each request's first operation, among those before `indexed`. It is only
    /// filled in on demand, so a program that never cancels pays nothing for it.
    index: FxHashMap<u32, u64>,
    indexed: u64,
}

impl<T> Default for Queue<T> {
    fn default() -> Self {
        Self {
            entries: VecDeque::new(),
            end: 0,
            withdrawn: 0,
            index: FxHashMap::default(),
            indexed: 0,
        }
    }
}

impl<T: Token> Queue<T> {
    /// Whether it has none.
    #[inline(always)]
    pub fn is_empty(&self) -> bool {
        self.entries.is_empty()
    }

    /// How many it has.
    pub fn len(&self) -> usize {
        self.entries.len() - self.withdrawn
    }

    /// The position of the first. It goes up whenever the queue moves.
    pub fn start(&self) -> u64 {
        self.entries.front().map_or(self.end, |first| first.position)
    }

    /// Makes sure that so many more can be pushed.
    #[inline]
    pub fn reserve(&mut self, count: usize) -> Result<(), Fault> {
        self.entries.try_reserve(count).map_err(|_| Fault::Exhausted)
    }

    /// Adds one at the end, and gives its position.
    #[inline]
    pub fn push(&mut self, queued: Queued<T>) -> u64 {
        self.entries.push_back(Entry { position: self.end, queued: Some(queued) });
        self.end += 1;
        self.end - 1
    }

    /// Gives a position to an operation that need not wait. It must be empty.
    #[inline]
    pub fn skip_position(&mut self) -> u64 {
        self.end += 1;
        self.end - 1
    }

    /// The first.
    #[inline]
    pub fn front(&self) -> Option<&Queued<T>> {
        self.entries.front()?.queued.as_ref()
    }

    /// Takes the first out, with its position.
    #[inline]
    pub fn pop(&mut self) -> Option<(u64, Queued<T>)> {
        let Entry { position, queued } = self.entries.pop_front()?;
        if self.withdrawn > 0 {
            self.tidy();
        }
        Some((position, queued?))
    }

    /// Undoes [`pop`](Self::pop).
    #[inline]
    pub fn push_front(&mut self, position: u64, queued: Queued<T>) {
        self.entries.push_front(Entry { position, queued: Some(queued) });
    }

    /// The operations, from the first on.
    pub fn iter(&self) -> impl DoubleEndedIterator<Item = &Queued<T>> {
        self.entries.iter().filter_map(|entry| entry.queued.as_ref())
    }

    /// The same, to be changed.
    pub fn iter_mut(&mut self) -> impl Iterator<Item = &mut Queued<T>> {
        self.entries.iter_mut().filter_map(|entry| entry.queued.as_mut())
    }

    /// Where the entries from this `position` on begin.
    fn offset_of(&self, position: u64) -> usize {
        self.entries.partition_point(|entry| entry.position < position)
    }

    /// The operation at this `position`, which must be there.
    pub fn at(&mut self, position: u64) -> &mut Queued<T> {
        let offset = self.offset_of(position);
        self.entries[offset].queued.as_mut().expect("it has not been withdrawn")
    }

    /// Takes the operation at this `position` out, which must be there.
    pub fn withdraw(&mut self, position: u64) -> Queued<T> {
        let offset = self.offset_of(position);
        let queued = self.entries[offset].queued.take().expect("it has not been withdrawn");
        self.withdrawn += 1;
        self.tidy();
        queued
    }

    fn tidy(&mut self) {
        while self.entries.pop_front_if(|first| first.queued.is_none()).is_some() {
            self.withdrawn -= 1;
        }
        if 2 * self.withdrawn > self.entries.len() {
            self.entries.retain(|entry| entry.queued.is_some());
            self.withdrawn = 0;
        }
    }

    /// The positions of the operations of a `request`. They are side by side.
    pub fn positions_of(&mut self, request: u32) -> Result<std::ops::Range<u64>, Fault> {
        self.update_index()?;
        let first = self.index.get(&request).map_or(self.end, |&first| first.max(self.start()));
        let belongs = |entry: &&Entry<T>| {
            entry.queued.as_ref().is_some_and(|it| it.token.request() == Some(request))
        };
        let count = self.entries.range(self.offset_of(first)..).take_while(belongs).count();
        Ok(first..first + count as u64)
    }

    fn update_index(&mut self) -> Result<(), Fault> {
        // Most of it is about operations that have gone.
        if self.index.len() > 2 * self.entries.len() {
            (self.index, self.indexed) = Default::default();
        }
        let mut previous = None;
        for Entry { position, queued } in self.entries.range(self.offset_of(self.indexed)..) {
            let request = queued.as_ref().and_then(|queued| queued.token.request());
            if let Some(request) = request.filter(|_| request != previous) {
                self.index.try_reserve(1).map_err(|_| Fault::Exhausted)?;
                self.index.insert(request, *position);
            }
            previous = request;
        }
        self.indexed = self.end;
        Ok(())
    }

    /// Gives back the memory of a past burst.
    pub fn trim(&mut self, keep: usize) {
        self.entries.shrink_to(keep);
        (self.index, self.indexed) = Default::default();
    }
}
