//! The offers that a peer has made and nobody has taken, and how they are matched.

use std::collections::{BTreeMap, BTreeSet};

use super::message::Terms;
use crate::memory::Remote;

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
    Eager(Box<[u8]>),
}

pub struct Offer {
    pub label: Label,
    /// A send request has none.
    pub offered: Option<Offered>,
}

/// The offers of one sort, found in logarithmic time by age or by tag.
#[derive(Default)]
struct Shelf {
    by_age: BTreeMap<u64, Offer>,
    by_tag: BTreeSet<(i32, u64)>,
}

impl Shelf {
    /// The age of the oldest that matches. Any negative tag matches all.
    fn find(&self, tag: i32, size: Option<u64>) -> Option<u64> {
        let fits = |age: &u64| size.is_none_or(|size| size == self.by_age[age].label.size);
        match tag {
            ..0 => self.by_age.keys().copied().find(fits),
            _ => self.by_tag.range((tag, 0)..=(tag, u64::MAX)).map(|&(_, age)| age).find(fits),
        }
    }

    fn take(&mut self, age: u64) -> Option<Offer> {
        self.by_age.remove(&age).inspect(|offer| _ = self.by_tag.remove(&(offer.label.tag, age)))
    }
}

/// The shelf of the send requests, after one for each [`Ledger`]'s buffers.
const NOTICES: usize = 2;

#[derive(Default)]
pub struct Offers {
    shelves: [Shelf; 3],
    added: u64,
    len: usize,
}

impl Offers {
    #[inline]
    pub fn len(&self) -> usize {
        self.len
    }

    pub fn add(&mut self, serial: u32, tag: i32, terms: Terms<'_>) {
        let (shelf, size, offered) = match terms {
            Terms::Receive(at, size) => (Ledger::Receive as usize, size, Some(Offered::Buffer(at))),
            Terms::Send(at, size) => (Ledger::Send as usize, size, Some(Offered::Buffer(at))),
            Terms::Eager(data) => (
                Ledger::Send as usize,
                data.len() as u64,
                Some(Offered::Eager(data.to_vec().into())),
            ),
            Terms::Notice(size) => (NOTICES, size, None),
        };
        (self.added, self.len) = (self.added + 1, self.len + 1);
        let shelf = &mut self.shelves[shelf];
        shelf.by_age.insert(self.added, Offer { label: Label { serial, tag, size }, offered });
        shelf.by_tag.insert((tag, self.added));
    }

    pub fn oldest(&self, ledger: Ledger) -> Option<Label> {
        let shelves =
            [ledger as usize].into_iter().chain((ledger == Ledger::Send).then_some(NOTICES));
        let firsts = shelves.filter_map(|shelf| self.shelves[shelf].by_age.first_key_value());
        firsts.min_by_key(|&(age, _)| age).map(|(_, offer)| offer.label)
    }

    /// Names the oldest buffer that matches.
    pub fn find(&self, Wanted { ledger, tag, size }: Wanted) -> Option<u64> {
        self.shelves[ledger as usize].find(tag, size)
    }

    /// Takes the buffer that [`find`](Self::find) named.
    pub fn take(&mut self, ledger: Ledger, found: u64) -> Option<(Label, Offered)> {
        let Offer { label, offered } = self.remove(ledger as usize, found)?;
        Some((label, offered?))
    }

    /// Takes the oldest send request that matches.
    pub fn take_notice(&mut self, tag: i32) -> Option<Label> {
        self.remove(NOTICES, self.shelves[NOTICES].find(tag, None)?).map(|offer| offer.label)
    }

    fn remove(&mut self, shelf: usize, age: u64) -> Option<Offer> {
        self.shelves[shelf].take(age).inspect(|_| self.len -= 1)
    }
}
