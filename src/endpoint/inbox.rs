//! The messages that have arrived, and that the program has yet to receive.

use std::collections::VecDeque;
use std::mem;

use zerocopy::{FromBytes, IntoBytes};

use crate::error::Fault;
use crate::sys::bytes::{Destination, Source};
use crate::sys::heap;
use crate::transport::LONGEST_RECORD;

/// More than one poll of any link delivers. The pages cost nothing until they are used.
const OVERFLOW: usize = 640 << 10;

/// A link cannot take a record back. So when there is no memory for a message, its parts and those
/// that follow in the same poll go to a buffer that was allocated beforehand. The link is not
/// polled again until that is empty, which makes the sender wait.
#[derive(Default)]
pub struct Inbox {
    complete: VecDeque<Vec<u8>>,
    partial: Option<Vec<u8>>,
    /// For each part, the length of its message, its own length, and its bytes.
    overflow: Vec<u8>,
    /// How many bytes of the overflow have been stored since.
    stored: usize,
}

/// An empty message with room for `len` bytes, and room for it in `queue`.
pub fn allocate(queue: &mut VecDeque<Vec<u8>>, len: usize) -> Option<Vec<u8>> {
    // One short message at a time may come from the heap's reserve, so that a program that has run
    // out of memory can still say so.
    if heap::is_short() && (len > LONGEST_RECORD || !queue.is_empty()) {
        return None;
    }
    let mut message = Vec::new();
    queue.try_reserve(1).and(message.try_reserve_exact(len)).ok().map(|()| message)
}

impl Inbox {
    pub fn new() -> Self {
        let mut inbox = Self::default();
        // If this fails, `add` tries again for what it needs.
        let _ = inbox.overflow.try_reserve_exact(OVERFLOW);
        inbox
    }

    /// Whether parts are waiting for memory.
    pub fn is_overflowing(&self) -> bool {
        !self.overflow.is_empty()
    }

    /// Takes the next part of a message of `whole` bytes. The caller has checked that they add up.
    pub fn add(&mut self, whole: u32, part: Source<'_>) -> Result<(), Fault> {
        if self.is_overflowing() || !self.store(whole, part) {
            let lengths = [whole, part.len() as u32];
            let room = self.overflow.try_reserve(size_of_val(&lengths) + part.len());
            room.map_err(|_| Fault::Exhausted)?;
            self.overflow.extend_from_slice(lengths.as_bytes());
            part.append_to(&mut self.overflow);
        }
        Ok(())
    }

    /// Says whether there was memory for the part.
    fn store(&mut self, whole: u32, part: Source<'_>) -> bool {
        let message = self.partial.take().or_else(|| allocate(&mut self.complete, whole as usize));
        let Some(mut message) = message else { return false };
        part.append_to(&mut message);
        if message.len() == whole as usize {
            self.complete.push_back(message);
        } else {
            self.partial = Some(message);
        }
        true
    }

    /// Stores as much of the overflow as there is memory for, and says whether that was anything.
    pub fn store_overflow(&mut self) -> bool {
        let (overflow, before) = (mem::take(&mut self.overflow), self.stored);
        while let Ok(([whole, len], rest)) = <[u32; 2]>::read_from_prefix(&overflow[self.stored..])
            && self.store(whole, rest[..len as usize].into())
        {
            self.stored = overflow.len() - rest.len() + len as usize;
        }
        let has_stored = self.stored > before;
        self.overflow = overflow;
        if self.stored == self.overflow.len() {
            self.overflow.clear();
            self.stored = 0;
        }
        has_stored
    }

    /// The length of the oldest message, if there is one. If it fits, it is moved `into` there.
    pub fn take(&mut self, into: Destination<'_>) -> Option<usize> {
        let oldest = self.complete.front()?;
        let len = oldest.len();
        if len <= into.len() {
            into.part(0, len).copy_from(oldest[..].into());
            self.complete.pop_front();
        }
        Some(len)
    }
}
