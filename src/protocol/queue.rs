//! Operations that wait for their turn, and a queue in which a request's can be found quickly.

use std::collections::{TryReserveError, VecDeque};
use std::mem;

use rustc_hash::FxHashMap;

use super::flush::Waiter;
use super::id::Completion;
use crate::error::Error;
use crate::memory::Remote;
use crate::sys::bytes::{Destination, Source};
use crate::transport::{Local, OwnedRecord, Record};

/// What is to happen when an operation ends.
#[derive(Default)]
pub enum Then {
    #[default]
    Nothing,
    /// Nothing either. It is the offer of the request with this serial number.
    Offered(u32),
    /// A put or get with completion is over. `spent` says whether it used a credit.
    Report { local: Option<Completion>, spent: bool },
    /// A get is over, and its remote id is next.
    Announce { local: Option<Completion>, remote: Completion },
    /// The data of the held event with this ticket has landed.
    Unblock(u64),
    /// One transfer of the request with this serial number is over.
    Request(u32),
    /// A flush is over. It was posted when so many credits had been spent.
    Flush { spent: u64, waiter: Waiter },
}

/// The bytes that go ahead of a parcel's label.
pub enum Chunks {
    /// The caller keeps them until the operation ends.
    Borrowed(Source<'static>),
    Owned(Vec<u8>),
}

impl Chunks {
    pub fn copy_of(bytes: Source<'_>) -> Result<Self, Error> {
        let mut copy = Vec::new();
        copy.try_reserve_exact(bytes.len()).map_err(|_| Error::OutOfMemory)?;
        bytes.append_to(&mut copy);
        Ok(Self::Owned(copy))
    }

    pub fn bytes(&self) -> Source<'_> {
        match self {
            Self::Borrowed(bytes) => *bytes,
            Self::Owned(bytes) => bytes[..].into(),
        }
    }
}

/// Whether an operation ends only when the peer has answered its record, as an atomic does.
#[derive(Clone, Copy)]
pub enum Answer {
    None,
    /// With where the value in the answer goes, if it is wanted.
    Awaited(Option<Destination<'static>>),
}

pub enum Data {
    None,
    /// The bytes are in `Pipeline::staged`.
    Packed {
        len: usize,
        to: Remote,
    },
    Transfer {
        local: Local,
        remote: Remote,
    },
    Parcel {
        chunks: Chunks,
        sent: usize,
    },
    /// It was cancelled, and has so many bytes in `Pipeline::staged`.
    Withdrawn(usize),
}

/// An operation that the link has not taken.
pub struct Queued {
    pub data: Data,
    pub record: Option<OwnedRecord>,
    pub answer: Answer,
    pub then: Then,
    /// It is the remote id of a put whose data has yet to land.
    pub is_blocked: bool,
}

impl Queued {
    pub fn record(record: Record<'_>, then: Then) -> Self {
        Self::new(Data::None, Some(record), then)
    }

    pub fn new(data: Data, record: Option<Record<'_>>, then: Then) -> Self {
        Self { data, record: record.map(Into::into), answer: Answer::None, then, is_blocked: false }
    }

    pub fn blocked(self) -> Self {
        Self { is_blocked: true, ..self }
    }

    /// The same record, as the label of a parcel.
    pub fn after(self, chunks: Chunks) -> Self {
        Self { data: Data::Parcel { chunks, sent: 0 }, ..self }
    }

    pub fn awaiting(self, answer: Answer) -> Self {
        Self { answer, ..self }
    }

    /// The serial number of the request that it belongs to.
    fn serial(&self) -> Option<u32> {
        match self.then {
            Then::Request(serial) | Then::Offered(serial) => Some(serial),
            Then::Flush { waiter: Waiter::Request(serial), .. } => Some(serial),
            _ => None,
        }
    }

    /// The length of the parcel that goes ahead of its record.
    pub fn parcel_len(&self) -> usize {
        if let Data::Parcel { chunks, .. } = &self.data { chunks.bytes().len() } else { 0 }
    }

    /// How many bytes of the caller's data it has yet to move.
    pub fn bytes_left(&self) -> usize {
        match &self.data {
            Data::None => self.record.as_ref().map_or(0, |record| record.borrow().body.len()),
            Data::Packed { len, .. } => *len,
            Data::Transfer { local, .. } => local.bytes().len(),
            Data::Parcel { chunks, sent } => chunks.bytes().len() - sent,
            Data::Withdrawn(_) => 0,
        }
    }

    pub fn is_withdrawn(&self) -> bool {
        matches!(self.data, Data::Withdrawn(_))
    }

    /// Leaves only a placeholder in its queue, and gives what was there.
    pub fn withdraw(&mut self) -> Self {
        let staged = if let Data::Packed { len, .. } = self.data { len } else { 0 };
        mem::replace(self, Self::new(Data::Withdrawn(staged), None, Then::Nothing))
    }
}

/// Operations in order. Each has a position, which counts from the first that was ever queued.
#[derive(Default)]
pub struct Queue {
    entries: VecDeque<Queued>,
    first: u64,
    /// The position of each request's first operation, among those before `indexed`. It is only
    /// filled in on demand, so a program that never cancels pays nothing for it.
    index: FxHashMap<u32, u64>,
    indexed: u64,
}

impl Queue {
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.entries.is_empty()
    }

    /// The position of the first. It goes up whenever the queue moves.
    pub fn start(&self) -> u64 {
        self.first
    }

    /// The position that the next will have.
    pub fn end(&self) -> u64 {
        self.first + self.entries.len() as u64
    }

    #[inline]
    pub fn try_reserve(&mut self, count: usize) -> Result<(), TryReserveError> {
        self.entries.try_reserve(count)
    }

    pub fn push(&mut self, queued: Queued) {
        self.entries.push_back(queued);
    }

    pub fn front(&self) -> Option<&Queued> {
        self.entries.front()
    }

    pub fn front_mut(&mut self) -> Option<&mut Queued> {
        self.entries.front_mut()
    }

    pub fn pop(&mut self) -> Option<Queued> {
        self.entries.pop_front().inspect(|_| self.first += 1)
    }

    /// Takes the latest back out, if it is `unwanted`.
    pub fn pop_latest_if(&mut self, unwanted: impl FnOnce(&Queued) -> bool) -> Option<Queued> {
        let latest = unwanted(self.entries.back()?).then(|| self.entries.pop_back())?;
        self.indexed = self.indexed.min(self.end());
        latest
    }

    pub fn at(&mut self, position: u64) -> &mut Queued {
        &mut self.entries[(position - self.first) as usize]
    }

    pub fn iter(&self) -> impl DoubleEndedIterator<Item = &Queued> {
        self.entries.iter()
    }

    /// The operations of the request `serial` of which nothing has gone. They are side by side.
    pub fn unstarted(&mut self, serial: u32) -> Result<impl Iterator<Item = &mut Queued>, Error> {
        self.update_index().map_err(|_| Error::OutOfMemory)?;
        let position = self.index.get(&serial).map_or(u64::MAX, |&position| position);
        let offset = position.clamp(self.first, self.end()) - self.first;
        Ok(self.entries.range_mut(offset as usize..).take_while(move |queued| {
            queued.serial() == Some(serial)
                && !matches!(queued.data, Data::Parcel { sent: 1.., .. })
        }))
    }

    fn update_index(&mut self) -> Result<(), TryReserveError> {
        // Most of it is about operations that have gone.
        if self.index.len() > 2 * self.entries.len() {
            (self.index, self.indexed) = Default::default();
        }
        let mut previous = None;
        for position in self.indexed.max(self.first)..self.end() {
            let serial = self.at(position).serial();
            if let Some(serial) = serial.filter(|_| serial != previous) {
                self.index.try_reserve(1)?;
                self.index.insert(serial, position);
            }
            previous = serial;
        }
        self.indexed = self.end();
        Ok(())
    }

    /// Gives back the memory of a past burst.
    pub fn trim(&mut self, keep: usize) {
        self.entries.shrink_to(keep);
        (self.index, self.indexed) = Default::default();
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(crate::testing::seeded(256))]

        #[test]
        fn the_index_finds_what_a_search_would(
            steps in prop::collection::vec((0..6_u8, 0..4_u32), 0..200),
        ) {
            let (mut queue, mut issued) = (Queue::default(), 0_u32);
            for (step, number) in steps {
                match step {
                    0 => drop(queue.pop()),
                    1 | 2 => {
                        let serial = issued.saturating_sub(number * number);
                        let expected = queue.iter().filter(|it| it.serial() == Some(serial)).count();
                        let withdrawn = queue.unstarted(serial).unwrap().map(Queued::withdraw);
                        prop_assert_eq!(withdrawn.count(), expected);
                        while queue.pop_latest_if(Queued::is_withdrawn).is_some() {}
                    }
                    _ => {
                        issued += 1;
                        let part = || Queued::record(Record::quick(0), Then::Request(issued));
                        (0..number).for_each(|_| queue.push(part()));
                    }
                }
            }
        }
    }
}
