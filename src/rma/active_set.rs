//! The short list of peers that a probe visits.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicU32, fence};

use crate::PeerId;
use crate::sys::lock::Mutex;

const ABSENT: u32 = u32::MAX;

/// A set of peers in an array with no gaps, read without a lock.
pub struct ActiveSet {
    len: AtomicU32,
    members: Box<[AtomicU32]>,
    /// Each peer's position among the members.
    positions: Mutex<Box<[u32]>>,
}

impl ActiveSet {
    /// An empty set for up to `size` peers.
    pub fn new(size: u32) -> Self {
        Self {
            len: AtomicU32::new(0),
            members: (0..size).map(AtomicU32::new).collect(),
            positions: Mutex::new(vec![ABSENT; size as usize].into()),
        }
    }

    /// Adds `peer` if it is absent, with a full fence after it.
    #[cold]
    pub fn insert(&self, peer: PeerId) {
        let mut positions = self.positions.lock();
        if positions[peer as usize] == ABSENT {
            let end = self.len.load(Relaxed);
            positions[peer as usize] = end;
            self.members[end as usize].store(peer, Release);
            self.len.store(end + 1, Release);
        }
        fence(SeqCst);
    }

    /// Takes `peer` out if `idle` still holds. An insertion comes wholly before or after both.
    pub fn remove_if(&self, peer: PeerId, idle: impl FnOnce() -> bool) -> bool {
        let mut positions = self.positions.lock();
        let (position, idle) = (positions[peer as usize], idle());
        if idle && position != ABSENT {
            let end = self.len.load(Relaxed) - 1;
            let last = self.members[end as usize].load(Relaxed);
            self.members[position as usize].store(last, Release);
            self.len.store(end, Release);
            (positions[last as usize], positions[peer as usize]) = (position, ABSENT);
        }
        idle
    }

    #[inline(always)]
    fn current(&self) -> &[AtomicU32] {
        &self.members[..self.len.load(Acquire) as usize]
    }

    /// Every peer that is a member throughout, and perhaps some twice. A removal moves a member
    /// only towards the front, so going backwards misses none.
    #[inline(always)]
    pub fn iter(&self) -> impl Iterator<Item = PeerId> {
        self.current().iter().rev().map(|member| member.load(Acquire))
    }

    /// The first of [`iter_after`](Self::iter_after), or any peer if there is none, and whether
    /// there are others.
    #[inline(always)]
    pub fn next_after(&self, last: u32) -> (u32, PeerId, bool) {
        let len = self.len.load(Acquire);
        let position = if last + 1 < len { last + 1 } else { 0 };
        (position, self.members[position as usize].load(Acquire), len > 1)
    }

    /// The members with their positions, from the one after `last` and round again. This may miss
    /// one while another is being removed.
    #[inline(always)]
    pub fn iter_after(&self, last: u32) -> impl Iterator<Item = (u32, PeerId)> {
        let members = self.current();
        members.iter().scan(last, |position, _| {
            *position = if *position as usize + 1 < members.len() { *position + 1 } else { 0 };
            Some((*position, members.get(*position as usize)?.load(Acquire)))
        })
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
        fn it_agrees_with_a_set_and_a_removal_hides_no_other_member(
            changes in prop::collection::vec((0..12_u32, any::<bool>()), 0..60),
            last in 0..14_u32,
        ) {
            let (set, mut model) = (ActiveSet::new(12), BTreeSet::new());
            for (peer, remove) in changes {
                let mut walk = set.iter();
                let mut seen = BTreeSet::from_iter(walk.by_ref().take(last as usize / 2));
                if set.remove_if(peer, || remove) {
                    model.remove(&peer);
                }
                seen.extend(walk);
                prop_assert!(seen.is_superset(&model));
                if !remove {
                    set.insert(peer);
                    model.insert(peer);
                }
                let mut round = Vec::from_iter(set.iter_after(last).map(|(_, peer)| peer));
                round.sort_unstable();
                prop_assert_eq!(round, Vec::from_iter(model.iter().copied()));
            }
        }
    }
}
