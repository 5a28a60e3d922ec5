//! A set of timers, each identified by a key.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Instant;

pub struct Timers<K> {
    by_key: BTreeMap<K, Instant>,
    by_time: BTreeSet<(Instant, K)>,
}

impl<K: Copy + Ord> Timers<K> {
    pub fn new() -> Self {
        Self { by_key: BTreeMap::new(), by_time: BTreeSet::new() }
    }

    /// Sets, moves or cancels the timer of `key`.
    pub fn set(&mut self, key: K, due: Option<Instant>) {
        if let Some(earlier) = self.by_key.remove(&key) {
            self.by_time.remove(&(earlier, key));
        }
        self.by_key.extend(due.map(|due| (key, due)));
        self.by_time.extend(due.map(|due| (due, key)));
    }

    pub fn next_due(&self) -> Option<Instant> {
        self.by_time.first().map(|&(due, _)| due)
    }

    /// Cancels the timers that are due by `now`, and gives their keys.
    pub fn take_due(&mut self, now: Instant) -> Vec<K> {
        let due = Vec::from_iter(
            self.by_time.iter().take_while(|(due, _)| *due <= now).map(|&(_, key)| key),
        );
        due.iter().for_each(|&key| self.set(key, None));
        due
    }
}
