//! Messages in both directions, and the credits that bound them.
//!
//! A message is charged against two limits of its receiver's, one on their number and one on their
//! bytes, and is credited once it has been received. It is accepted only within both, so nothing
//! that was accepted ever waits for the peer's program.

use zerocopy::IntoBytes;
use zerocopy::little_endian::U64;

use super::inbox::Inbox;
use super::outbox::{Amount, Outbox};
use crate::error::Fault;
use crate::sys::bytes::{Destination, Source};
use crate::transport::Record;

/// The next part of a message, whose whole length is the word.
const PART: u8 = 1;
/// So many messages, by the word, have been received. The body has the bytes charged for them.
const CREDIT: u8 = 2;
/// The sender has closed, and nothing follows.
const FAREWELL: u8 = 3;

/// The memory that it takes to keep a message, besides its bytes.
const OVERHEAD: u64 = 128;

/// What two ends have agreed on.
#[derive(Clone, Copy, Debug)]
pub struct Terms {
    pub send_depth: u32,
    /// What may wait here to be received. The last message may exceed the bytes.
    pub our_limit: Amount,
    /// The same at the peer.
    pub their_limit: Amount,
    pub largest_message: u32,
    pub reads: u8,
}

/// Why a message cannot be accepted yet.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Blocked {
    /// The peer holds as many messages as it allows.
    ReceiveDepth,
    /// It holds as many bytes as it allows.
    UnreceivedBytes,
    /// As many as we allow are waiting for the link.
    SendDepth,
    /// There is no memory for the copy.
    Memory,
}

impl Blocked {
    /// What a send that is blocked so waits for.
    pub fn awaited(self) -> &'static str {
        match self {
            Self::ReceiveDepth => "the peer to read its messages (receive_depth)",
            Self::UnreceivedBytes => "the peer to read its messages (PHOTON_MAX_UNRECEIVED)",
            Self::SendDepth => "the peer's host to take earlier messages (send_depth)",
            Self::Memory => "memory",
        }
    }
}

impl Amount {
    fn charge(&mut self, len: usize) {
        self.messages += 1;
        self.bytes += len as u64 + OVERHEAD;
    }

    fn without(self, part: Self) -> Option<Self> {
        let messages = self.messages.checked_sub(part.messages)?;
        Some(Self { messages, bytes: self.bytes.checked_sub(part.bytes)? })
    }

    /// Whether another message may be charged.
    fn check_below(self, limit: Self) -> Result<(), Blocked> {
        if self.bytes >= limit.bytes {
            Err(Blocked::UnreceivedBytes)
        } else if self.messages >= limit.messages {
            Err(Blocked::ReceiveDepth)
        } else {
            Ok(())
        }
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Farewell {
    NotYet,
    Due,
    Sent,
}

pub struct Messages {
    terms: Terms,
    inbox: Inbox,
    /// The length of the message that is arriving, and how much of it is to come.
    arriving: Option<(u32, usize)>,
    /// How many have arrived whole and not been received, including those that wait for memory.
    unreceived: usize,
    /// What the peer has been charged, and the part of that for which it is owed a credit.
    held: Amount,
    owed: Amount,
    pub outbox: Outbox,
    /// What we have been charged.
    charged: Amount,
    farewell: Farewell,
}

impl Messages {
    pub fn new(terms: Terms) -> Self {
        Self {
            terms,
            inbox: Inbox::new(),
            arriving: None,
            unreceived: 0,
            held: Amount::default(),
            owed: Amount::default(),
            outbox: Outbox::default(),
            charged: Amount::default(),
            farewell: Farewell::NotYet,
        }
    }

    /// Takes a copy of `bytes`.
    pub fn try_send(&mut self, bytes: Source<'_>) -> Result<(), Blocked> {
        self.charged.check_below(self.terms.their_limit)?;
        if self.outbox.queued() >= self.terms.send_depth as usize {
            return Err(Blocked::SendDepth);
        }
        self.outbox.push(bytes).ok_or(Blocked::Memory)?;
        self.charged.charge(bytes.len());
        Ok(())
    }

    /// The length of the oldest message, if there is one. If it fits, it is moved `into` there.
    pub fn try_receive(&mut self, into: Destination<'_>) -> Option<usize> {
        let len = self.inbox.take(into)?;
        if len <= into.len() {
            self.unreceived -= 1;
            self.owed.charge(len);
        }
        Some(len)
    }

    pub fn has_unreceived(&self) -> bool {
        self.unreceived > 0
    }

    /// Whether some of what has arrived is waiting for memory. No more can be taken meanwhile.
    pub fn is_short_of_memory(&self) -> bool {
        self.inbox.is_overflowing()
    }

    /// Tries again to find that memory, and says whether it found any.
    pub fn retry_memory(&mut self) -> bool {
        self.is_short_of_memory() && self.inbox.store_overflow()
    }

    /// Has a farewell follow the messages so far. Nobody will receive the peer's, so they are
    /// dropped.
    pub fn close(&mut self) {
        (self.farewell, self.inbox, self.unreceived) = (Farewell::Due, Inbox::default(), 0);
    }

    pub fn has_sent_farewell(&self) -> bool {
        self.farewell == Farewell::Sent
    }

    /// Credits go back in batches, unless the peer may be waiting for one.
    fn is_credit_due(&self) -> bool {
        let limit = self.terms.our_limit;
        let batch = Amount { messages: limit.messages / 2, bytes: limit.bytes / 2 };
        self.owed.messages > 0
            && self.held.check_below(limit).and(self.owed.check_below(batch)).is_err()
    }

    /// Offers the next record, if there is one, and says whether it was taken. If `submit` takes
    /// it, it gives the link's position after it.
    pub fn send_next(&mut self, submit: impl FnOnce(Record<'_>) -> Option<u64>) -> Option<bool> {
        if self.is_credit_due() {
            let (word, bytes) = (self.owed.messages, U64::new(self.owed.bytes));
            let taken = submit(Record { kind: CREDIT, word, body: bytes.as_bytes().into() });
            if taken.is_some() {
                self.held = self.held.without(self.owed).expect("all that is owed was charged");
                self.owed = Amount::default();
            }
            Some(taken.is_some())
        } else if self.outbox.queued() == 0 && self.farewell == Farewell::Due {
            let taken = submit(Record { kind: FAREWELL, word: 0, body: Source::EMPTY }).is_some();
            self.farewell = if taken { Farewell::Sent } else { Farewell::Due };
            Some(taken)
        } else {
            self.outbox.send_next(|len, body| submit(Record { kind: PART, word: len as u64, body }))
        }
    }

    /// Acts on the peer's next record. An error ends the connection.
    pub fn receive(&mut self, record: &Record<'_>) -> Result<(), Fault> {
        let nonsense = Fault::Protocol("a record makes no sense");
        match record.kind {
            PART => self.receive_part(record.word, record.body),
            CREDIT if record.body.len() == size_of::<U64>() => {
                let mut bytes = U64::ZERO;
                Destination::from(bytes.as_mut_bytes()).copy_from(record.body);
                let credit = Amount { messages: record.word, bytes: bytes.get() };
                self.charged = self.charged.without(credit).ok_or(nonsense)?;
                self.outbox.received_all_but(self.charged.messages as usize);
                Ok(())
            }
            FAREWELL => Err(Fault::Left),
            _ => Err(nonsense),
        }
    }

    fn receive_part(&mut self, whole: u64, part: Source<'_>) -> Result<(), Fault> {
        let (expected, left) = match self.arriving.take() {
            Some(begun) => begun,
            None if whole > self.terms.largest_message.into() => {
                return Err(Fault::Protocol("a message is too long"));
            }
            None => {
                let has_credit = self.held.check_below(self.terms.our_limit);
                has_credit.map_err(|_| Fault::Protocol("it sends without a credit"))?;
                self.held.charge(whole as usize);
                (whole as u32, whole as usize)
            }
        };
        let left = left.checked_sub(part.len()).filter(|_| whole == u64::from(expected));
        let left = left.ok_or(Fault::Protocol("the parts of a message do not add up"))?;
        self.arriving = (left > 0).then_some((expected, left));
        if self.farewell == Farewell::NotYet {
            self.inbox.add(expected, part)?;
            self.unreceived += usize::from(left == 0);
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const LIMIT: Amount = Amount { messages: 3, bytes: 1000 };
    const TERMS: Terms = Terms {
        send_depth: 2,
        our_limit: LIMIT,
        their_limit: LIMIT,
        largest_message: 900,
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

    fn deliver(from: &mut Messages, to: &mut Messages) {
        while from.send_next(|record| to.receive(&record).map(|()| 0).ok()) == Some(true) {}
    }

    #[test]
    fn a_peer_that_ignores_the_terms_is_found_out() {
        assert!(complaint(&[(PART, 1, 1); 4]).contains("without a credit"));
        assert!(complaint(&[(PART, 900, 900), (PART, 1, 1)]).contains("without a credit"));
        assert!(complaint(&[(PART, 901, 1)]).contains("too long"));
        assert!(complaint(&[(PART, 10, 6), (PART, 10, 5)]).contains("add up"));
        assert!(complaint(&[(PART, 10, 6), (PART, 100, 4)]).contains("add up"));
        assert!(complaint(&[(CREDIT, 1, 8)]).contains("no sense"));
        assert!(complaint(&[(CREDIT, 0, 0)]).contains("no sense"));
    }

    #[test]
    fn no_more_wait_for_the_link_than_the_send_depth() {
        let mut messages = Messages::new(TERMS);
        let mut send = || messages.try_send(Source::EMPTY);
        assert_eq!([send(), send(), send()], [Ok(()), Ok(()), Err(Blocked::SendDepth)]);
        assert_eq!(messages.send_next(|_| None), Some(false));
        assert_eq!(messages.try_send(Source::EMPTY), Err(Blocked::SendDepth));
        assert_eq!(messages.send_next(|_| Some(1)), Some(true));
        assert_eq!(messages.try_send(Source::EMPTY), Ok(()));
    }

    #[test]
    fn a_sender_at_the_limit_on_bytes_gets_the_smallest_credit_at_once() {
        let limit = Amount { messages: 100, ..LIMIT };
        let terms = Terms { our_limit: limit, their_limit: limit, ..TERMS };
        let (mut sender, mut receiver) = (Messages::new(terms), Messages::new(terms));
        sender.try_send(Source::EMPTY).and(sender.try_send([0; 800][..].into())).unwrap();
        deliver(&mut sender, &mut receiver);
        assert_eq!(sender.try_send(Source::EMPTY), Err(Blocked::UnreceivedBytes));
        assert_eq!(receiver.try_receive((&mut [0; 0][..]).into()), Some(0));
        deliver(&mut receiver, &mut sender);
        assert_eq!(sender.try_send([0; 900][..].into()), Ok(()));
    }
}
