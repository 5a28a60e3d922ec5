//! The offers that a peer has made and nobody has taken, and how they are matched.

use std::collections::VecDeque;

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

#[derive(Default)]
pub struct Offers([VecDeque<Offer>; 2]);

fn tags_match(wanted: i32, offered: i32) -> bool {
    wanted < 0 || wanted == offered
}

impl Offers {
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.0.iter().all(VecDeque::is_empty)
    }

    pub fn add(&mut self, serial: u32, tag: i32, terms: Terms<'_>) {
        let (ledger, size, offered) = match terms {
            Terms::Receive(at, size) => (Ledger::Receive, size, Some(Offered::Buffer(at))),
            Terms::Send(at, size) => (Ledger::Send, size, Some(Offered::Buffer(at))),
            Terms::Eager(data) => {
                (Ledger::Send, data.len() as u64, Some(Offered::Eager(data.to_vec().into())))
            }
            Terms::Notice(size) => (Ledger::Send, size, None),
        };
        self.0[ledger as usize].push_back(Offer { label: Label { serial, tag, size }, offered });
    }

    pub fn oldest(&self, ledger: Ledger) -> Option<Label> {
        self.0[ledger as usize].front().map(|offer| offer.label)
    }

    /// The position of the oldest buffer that matches.
    pub fn find(&self, wanted: Wanted) -> Option<usize> {
        self.0[wanted.ledger as usize].iter().position(|Offer { label, offered }| {
            offered.is_some()
                && tags_match(wanted.tag, label.tag)
                && wanted.size.is_none_or(|size| size == label.size)
        })
    }

    /// Takes the buffer that [`find`](Self::find) found.
    pub fn take(&mut self, ledger: Ledger, position: usize) -> Option<(Label, Offered)> {
        let Offer { label, offered } = self.0[ledger as usize].remove(position)?;
        Some((label, offered?))
    }

    /// Takes the oldest send request that matches.
    pub fn take_notice(&mut self, tag: i32) -> Option<Label> {
        let queue = &mut self.0[Ledger::Send as usize];
        let matches = |offer: &Offer| offer.offered.is_none() && tags_match(tag, offer.label.tag);
        queue.remove(queue.iter().position(matches)?).map(|offer| offer.label)
    }

    pub fn trim(&mut self, keep: usize) {
        self.0.iter_mut().for_each(|queue| queue.shrink_to(keep));
    }
}
