//! The offers that a peer has made and nobody has taken, and how they are matched.

use std::collections::{BTreeMap, BTreeSet};

use super::flow::Charge;
use super::message::Terms;
use crate::memory::Remote;
use crate::rma::{self, Payload};

/// The two queues of offers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Ledger {
    /// Buffers to get from, and send requests.
    Send,
    /// Buffers to put into.
    Receive,
}

/// What a wait will take.
#[derive(Clone, Copy, Debug)]
pub struct Wanted {
    /// Where it looks.
    pub ledger: Ledger,
    /// Any negative tag matches all.
    pub tag: i32,
    /// The exact length, unless any will do.
    pub size: Option<u64>,
}

/// What a probe shows of an offer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Label {
    /// The serial number of the peer's request.
    pub serial: u32,
    /// The tag that it was posted with.
    pub tag: i32,
    /// Its length.
    pub size: u64,
}

/// The memory behind an offer.
pub enum Offered {
    Buffer(Remote),
    /// It came with the offer.
    Eager(Payload),
}

impl Offered {
    /// The room that its offer takes up.
    pub fn charge(&self) -> Charge {
        Charge::offer(if let Self::Eager(data) = self { data.len() } else { 0 })
    }
}

pub struct Offer {
    pub label: Label,
    /// A send request has none.
    pub offered: Option<Offered>,
}

/// The ages of some offers, by a property of theirs.
#[derive(Default)]
struct Ages<K>(BTreeSet<(K, u64)>);

impl<K: Copy + Ord> Ages<K> {
    fn oldest(&self, key: K) -> Option<u64> {
        let ages = self.0.range((key, 0)..=(key, u64::MAX));
        ages.map(|&(_, age)| age).next()
    }

    fn set(&mut self, key: K, age: u64, is_present: bool) {
        _ = if is_present { self.0.insert((key, age)) } else { self.0.remove(&(key, age)) };
    }
}

/// The offers of one sort, found in logarithmic time by age, tag, size, or tag and size.
#[derive(Default)]
struct Index {
    /// Most offers are taken before another comes, so the newest is kept out of the trees.
    newest: Option<(u64, Offer)>,
    by_age: BTreeMap<u64, Offer>,
    by_tag: Ages<i32>,
    by_size: Ages<u64>,
    by_both: Ages<(i32, u64)>,
}

impl Index {
    /// The age of the oldest that matches. Any negative tag matches all.
    #[inline]
    fn find(&self, tag: i32, size: Option<u64>) -> Option<u64> {
        let older = match (tag, size) {
            _ if self.by_age.is_empty() => None,
            (..0, None) => self.by_age.keys().next().copied(),
            (..0, Some(size)) => self.by_size.oldest(size),
            (_, None) => self.by_tag.oldest(tag),
            (_, Some(size)) => self.by_both.oldest((tag, size)),
        };
        older.or_else(|| {
            let (age, Offer { label, .. }) = self.newest.as_ref()?;
            ((tag < 0 || tag == label.tag) && size.is_none_or(|it| it == label.size))
                .then_some(*age)
        })
    }

    fn oldest(&self) -> Option<(&u64, &Offer)> {
        self.by_age.first_key_value().or(self.newest.as_ref().map(|(age, offer)| (age, offer)))
    }

    #[inline]
    fn add(&mut self, age: u64, offer: Offer) {
        if let Some((age, older)) = self.newest.replace((age, offer)) {
            self.set_indexed(age, older.label, true);
            self.by_age.insert(age, older);
        }
    }

    #[inline]
    fn take(&mut self, age: u64) -> Option<Offer> {
        match self.newest.take_if(|(newest, _)| *newest == age) {
            Some((_, offer)) => Some(offer),
            None => self.by_age.remove(&age).inspect(|it| self.set_indexed(age, it.label, false)),
        }
    }

    fn set_indexed(&mut self, age: u64, Label { tag, size, .. }: Label, is_present: bool) {
        self.by_tag.set(tag, age, is_present);
        self.by_size.set(size, age, is_present);
        self.by_both.set((tag, size), age, is_present);
    }
}

/// The index of the send requests, after one for each [`Ledger`]'s buffers.
const SEND_REQUESTS: usize = 2;

#[derive(Default)]
pub struct Offers {
    indexes: Box<[Index; 3]>,
    added: u64,
    len: usize,
}

impl Offers {
    #[inline]
    pub fn len(&self) -> usize {
        self.len
    }

    pub fn add(&mut self, serial: u32, tag: i32, terms: Terms<'_>) {
        let (index, size, offered) = match terms {
            Terms::Receive(at, size) => (Ledger::Receive as usize, size, Some(Offered::Buffer(at))),
            Terms::Send(at, size) => (Ledger::Send as usize, size, Some(Offered::Buffer(at))),
            Terms::Eager(data) => (
                Ledger::Send as usize,
                data.len() as u64,
                Some(Offered::Eager(rma::payload_of(data))),
            ),
            Terms::SendRequest(size) => (SEND_REQUESTS, size, None),
        };
        (self.added, self.len) = (self.added + 1, self.len + 1);
        self.indexes[index].add(self.added, Offer { label: Label { serial, tag, size }, offered });
    }

    pub fn oldest(&self, ledger: Ledger) -> Option<Label> {
        let indexes =
            [ledger as usize].into_iter().chain((ledger == Ledger::Send).then_some(SEND_REQUESTS));
        let firsts = indexes.filter_map(|index| self.indexes[index].oldest());
        firsts.min_by_key(|&(age, _)| age).map(|(_, offer)| offer.label)
    }

    /// Names the oldest buffer that matches.
    pub fn find(&self, Wanted { ledger, tag, size }: Wanted) -> Option<u64> {
        self.indexes[ledger as usize].find(tag, size)
    }

    /// Takes the buffer that [`find`](Self::find) named.
    pub fn take(&mut self, ledger: Ledger, found: u64) -> Option<(Label, Offered)> {
        let Offer { label, offered } = self.remove(ledger as usize, found)?;
        Some((label, offered?))
    }

    /// Takes the oldest send request that matches.
    pub fn take_send_request(&mut self, tag: i32) -> Option<Label> {
        self.remove(SEND_REQUESTS, self.indexes[SEND_REQUESTS].find(tag, None)?)
            .map(|offer| offer.label)
    }

    fn remove(&mut self, index: usize, age: u64) -> Option<Offer> {
        self.indexes[index].take(age).inspect(|_| self.len -= 1)
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(crate::testing::seeded(256))]

        #[test]
        fn a_wait_takes_the_oldest_offer_that_matches_its_tag_and_size(
            steps in prop::collection::vec((any::<bool>(), -1..3_i32, prop::option::of(0..3_u64)), 0..200),
        ) {
            let (mut offers, mut waiting) = (Offers::default(), Vec::new());
            for (serial, (is_offer, tag, size)) in (0..).zip(steps) {
                if is_offer {
                    let size = size.unwrap_or(0);
                    offers.add(serial, tag, Terms::Send(Remote::NOWHERE, size));
                    waiting.push(Label { serial, tag, size });
                    continue;
                }
                let matches = |it: &Label| (tag < 0 || it.tag == tag) && size.is_none_or(|size| it.size == size);
                let expected = waiting.iter().position(matches).map(|at| waiting.remove(at));
                let found = offers.find(Wanted { ledger: Ledger::Send, tag, size });
                let taken = found.and_then(|found| offers.take(Ledger::Send, found));
                prop_assert_eq!(taken.map(|(label, _)| label), expected);
            }
        }
    }
}
