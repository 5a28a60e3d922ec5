//! The messages whose sends have returned, until they are known to be at the peer's host.

use std::collections::VecDeque;
use std::fmt;

use super::inbox::allocate;
use crate::sys::bytes::Source;
use crate::transport::LONGEST_RECORD;

/// So many messages, with so many bytes in all.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Amount {
    /// How many messages.
    pub messages: u64,
    /// How many bytes.
    pub bytes: u64,
}

impl FromIterator<usize> for Amount {
    fn from_iter<T: IntoIterator<Item = usize>>(lengths: T) -> Self {
        lengths.into_iter().fold(Self::default(), |Self { messages, bytes }, len| Self {
            messages: messages + 1,
            bytes: bytes + len as u64,
        })
    }
}

impl fmt::Display for Amount {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let plural = if self.messages == 1 { "" } else { "s" };
        write!(f, "{} message{plural} ({} bytes)", self.messages, self.bytes)
    }
}

#[derive(Default)]
pub struct Outbox {
    /// The messages that the link has not taken whole.
    queued: VecDeque<Vec<u8>>,
    /// How much of the first of those it has taken.
    taken: usize,
    /// For each message that it has taken, the link's position at its end, and its length.
    in_transit: VecDeque<(u64, usize)>,
}

impl Outbox {
    /// How many messages wait for the link.
    pub fn queued(&self) -> usize {
        self.queued.len()
    }

    /// How many the link has taken, and is not known to have delivered.
    pub fn in_transit(&self) -> usize {
        self.in_transit.len()
    }

    /// Takes a copy of `bytes`, if there is memory for it.
    pub fn push(&mut self, bytes: Source<'_>) -> Option<()> {
        self.in_transit.try_reserve(self.queued.len() + 1).ok()?;
        let mut copy = allocate(&mut self.queued, bytes.len())?;
        bytes.append_to(&mut copy);
        self.queued.push_back(copy);
        Some(())
    }

    /// Offers the next part, if there is one, with the length of its message. If `submit` takes it,
    /// it gives the link's position after it. Says whether it was taken.
    pub fn send_next(
        &mut self,
        submit: impl FnOnce(usize, Source<'_>) -> Option<u64>,
    ) -> Option<bool> {
        let oldest = self.queued.front()?;
        let (len, end) = (oldest.len(), oldest.len().min(self.taken + LONGEST_RECORD));
        let Some(position) = submit(len, oldest[self.taken..end].into()) else {
            return Some(false);
        };
        self.taken = if end == len { 0 } else { end };
        if end == len {
            self.queued.pop_front();
            self.in_transit.push_back((position, len));
        }
        Some(true)
    }

    /// The peer's host has all that the link took up to `position`.
    pub fn arrived_up_to(&mut self, position: u64) {
        let count = self.in_transit.partition_point(|&(end, _)| end <= position);
        self.in_transit.drain(..count);
    }

    /// The peer's program has received all but the last `count` messages.
    pub fn received_all_but(&mut self, count: usize) {
        let unreceived = count.saturating_sub(self.queued.len());
        self.in_transit.drain(..self.in_transit.len().saturating_sub(unreceived));
    }

    /// What may not have arrived.
    pub fn undelivered(&self) -> Amount {
        let in_transit = self.in_transit.iter().map(|&(_, len)| len);
        in_transit.chain(self.queued.iter().map(Vec::len)).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_message_is_undelivered_until_its_last_part_has_arrived_or_it_has_been_received() {
        let (mut outbox, mut position) = (Outbox::default(), 0);
        for len in [5, LONGEST_RECORD + 1, 0, 7] {
            outbox.push(vec![0; len][..].into()).unwrap();
        }
        for _ in 0..4 {
            position += 1;
            outbox.send_next(|_, _| Some(position));
        }
        outbox.arrived_up_to(2);
        assert_eq!(outbox.undelivered(), Amount { messages: 3, bytes: LONGEST_RECORD as u64 + 8 });
        outbox.received_all_but(2);
        assert_eq!(outbox.undelivered(), Amount { messages: 2, bytes: 7 });
        outbox.arrived_up_to(4);
        assert_eq!(outbox.undelivered().to_string(), "1 message (7 bytes)");
    }
}
