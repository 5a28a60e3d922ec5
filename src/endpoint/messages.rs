//! Messages in both directions, and the credits that bound them.
//!
//! A message costs one credit, which comes back once it has been read. It is accepted only with a
//! credit, so nothing that was accepted ever waits for the peer's program.

use std::collections::VecDeque;
use std::mem;

use crate::error::{Error, Fault};
use crate::sys::bytes::{Destination, Source};
use crate::transport::{LONGEST_RECORD, Record};

/// The next part of a message, whose whole length is the word.
const PART: u8 = 1;
/// So many messages, by the word, have been read.
const CREDIT: u8 = 2;
/// The sender has closed, and nothing follows.
const FAREWELL: u8 = 3;

/// What two ends have agreed on.
#[derive(Clone, Copy, Debug)]
pub struct Terms {
    pub send_depth: u32,
    pub receive_depth: u32,
    pub their_receive_depth: u32,
    pub largest_message: u32,
    pub reads: u8,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Farewell {
    NotYet,
    Due,
    Sent,
}

pub struct Messages {
    terms: Terms,
    inbox: VecDeque<Vec<u8>>,
    /// The start of a message, and its whole length.
    arriving: Option<(Vec<u8>, u64)>,
    /// The credits that the peer has, and those that are yet to be given back to it.
    granted: u32,
    owed: u32,
    outbox: VecDeque<Vec<u8>>,
    /// How much of the first of those has gone.
    sent: usize,
    credits: u64,
    farewell: Farewell,
}

/// An empty message with room for `len` bytes, and room for it in `queue`.
fn make_room(queue: &mut VecDeque<Vec<u8>>, len: usize) -> Option<Vec<u8>> {
    let mut message = Vec::new();
    queue.try_reserve(1).and(message.try_reserve_exact(len)).ok().map(|()| message)
}

impl Messages {
    pub fn new(terms: Terms) -> Self {
        Self {
            terms,
            inbox: VecDeque::new(),
            arriving: None,
            granted: terms.receive_depth,
            owed: 0,
            outbox: VecDeque::new(),
            sent: 0,
            credits: terms.their_receive_depth.into(),
            farewell: Farewell::NotYet,
        }
    }

    /// Takes a copy of `bytes`, unless there is no credit or no room.
    pub fn try_send(&mut self, bytes: Source<'_>) -> Option<Result<(), Error>> {
        (self.credits > 0 && self.outbox.len() < self.terms.send_depth as usize).then(|| {
            let mut copy = make_room(&mut self.outbox, bytes.len()).ok_or(Error::OutOfMemory)?;
            bytes.append_to(&mut copy);
            self.outbox.push_back(copy);
            self.credits -= 1;
            Ok(())
        })
    }

    /// The length of the oldest message, if there is one. If it fits, it is moved `into` there.
    pub fn try_receive(&mut self, into: Destination<'_>) -> Option<usize> {
        let oldest = self.inbox.front()?;
        let len = oldest.len();
        if len <= into.len() {
            into.part(0, len).copy_from(oldest[..].into());
            self.inbox.pop_front();
            self.owed += 1;
        }
        Some(len)
    }

    /// Has a farewell follow the messages so far.
    pub fn part(&mut self) {
        self.farewell = Farewell::Due;
    }

    pub fn has_parted(&self) -> bool {
        self.farewell == Farewell::Sent
    }

    /// Offers the next record to `submit`, if there is one, and says whether it was taken.
    pub fn send_next(&mut self, submit: impl FnOnce(Record<'_>) -> bool) -> Option<bool> {
        let bare = |kind, word| Record { kind, word, body: Source::EMPTY };
        // Credits go back in batches, unless the peer may be waiting for one.
        if self.owed > 0 && (self.granted == 0 || self.owed >= self.terms.receive_depth / 2) {
            let taken = submit(bare(CREDIT, self.owed.into()));
            self.granted += if taken { mem::take(&mut self.owed) } else { 0 };
            return Some(taken);
        }
        let Some(oldest) = self.outbox.front() else {
            let taken = (self.farewell == Farewell::Due).then(|| submit(bare(FAREWELL, 0)))?;
            self.farewell = if taken { Farewell::Sent } else { Farewell::Due };
            return Some(taken);
        };
        let end = oldest.len().min(self.sent + LONGEST_RECORD);
        let body = oldest[self.sent..end].into();
        let taken = submit(Record { kind: PART, word: oldest.len() as u64, body });
        if taken {
            self.sent = if end == oldest.len() { 0 } else { end };
            self.outbox.drain(..usize::from(self.sent == 0));
        }
        Some(taken)
    }

    /// Acts on the peer's next record. An error ends the connection.
    pub fn receive(&mut self, record: &Record<'_>) -> Result<(), Fault> {
        match record.kind {
            PART => self.receive_part(record.word, record.body),
            CREDIT if record.word <= u64::from(self.terms.their_receive_depth) - self.credits => {
                self.credits += record.word;
                Ok(())
            }
            FAREWELL => Err(Fault::Left),
            _ => Err(Fault::Protocol("a record makes no sense")),
        }
    }

    fn receive_part(&mut self, whole: u64, part: Source<'_>) -> Result<(), Fault> {
        let (mut message, expected) = match self.arriving.take() {
            Some(begun) => begun,
            None if whole > self.terms.largest_message.into() => {
                return Err(Fault::Protocol("a message is too long"));
            }
            None => {
                let left = self.granted.checked_sub(1);
                self.granted = left.ok_or(Fault::Protocol("it sends without a credit"))?;
                (make_room(&mut self.inbox, whole as usize).ok_or(Fault::Exhausted)?, whole)
            }
        };
        if whole != expected || (message.len() + part.len()) as u64 > whole {
            return Err(Fault::Protocol("the parts of a message do not add up"));
        }
        part.append_to(&mut message);
        if message.len() as u64 == whole {
            self.inbox.push_back(message);
        } else {
            self.arriving = Some((message, whole));
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const TERMS: Terms = Terms {
        send_depth: 2,
        receive_depth: 3,
        their_receive_depth: 3,
        largest_message: 100,
        reads: 1,
    };

    fn complaint(records: &[(u8, u64, usize)]) -> &'static str {
        let mut messages = Messages::new(TERMS);
        let take = |&(kind, word, len): &(u8, u64, usize)| {
            messages.receive(&Record { kind, word, body: vec![0; len][..].into() })
        };
        match records.iter().try_for_each(take) {
            Err(Fault::Protocol(text)) => text,
            other => panic!("{other:?}"),
        }
    }

    #[test]
    fn a_peer_that_ignores_the_terms_is_found_out() {
        assert!(complaint(&[(PART, 1, 1); 4]).contains("without a credit"));
        assert!(complaint(&[(PART, 101, 1)]).contains("too long"));
        assert!(complaint(&[(PART, 10, 6), (PART, 10, 5)]).contains("add up"));
        assert!(complaint(&[(PART, 10, 6), (PART, 100, 5)]).contains("add up"));
        assert!(complaint(&[(CREDIT, 1, 0)]).contains("no sense"));
    }

    #[test]
    fn no_more_wait_for_the_link_than_the_send_depth() {
        let mut messages = Messages::new(TERMS);
        let mut send = || messages.try_send(Source::EMPTY);
        assert_eq!([send(), send(), send()], [Some(Ok(())), Some(Ok(())), None]);
        assert_eq!(messages.send_next(|_| false), Some(false));
        assert_eq!(messages.try_send(Source::EMPTY), None);
        assert_eq!(messages.send_next(|_| true), Some(true));
        assert_eq!(messages.try_send(Source::EMPTY), Some(Ok(())));
    }
}
