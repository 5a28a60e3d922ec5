//! Puts that the target reads from the sender's memory, wholly or in part.
//!
//! A pull takes its turn among the frames, so the sender goes on to the next at once. In a *split*
//! the sender first writes the second half itself. In a stream, both ends then copy all the time.
//! That half may land before earlier puts have, so it must overlap none of them.

use std::collections::VecDeque;
use std::ops::Range;

use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::frame::{Kind, Tag};
use super::framing::Write;
use super::send::{Stage, Step};
use super::{Handler, Link};
use crate::error::{Fault, Refusal};
use crate::memory::{Remote, Right, accessible};
use crate::rma::{Access, Data, Operation, Token};
use crate::sys::bytes::Source;
use crate::transport::{AnyChannel, LAST_WORD};

/// A pull waits while so many operations are pending. That bounds the work that is left to a target
/// which stops polling.
const MOST_PENDING: usize = 32;

/// The body of a [`Kind::Pull`], which never leaves its host.
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct PullSource {
    /// Where the put starts in the sender's memory.
    address: u64,
    /// How much of it is to be read from there.
    pulled: u64,
    /// How long it is without its last word.
    len: u64,
    /// It comes apart because the kernel fills a buffer in no set order.
    last_word: [u8; LAST_WORD],
}

impl PullSource {
    /// The length of the whole put.
    pub fn put_len(&self) -> usize {
        (self.len as usize).saturating_add(LAST_WORD)
    }
}

/// What the frames that the peer has yet to apply will write.
#[derive(Default)]
pub struct Unapplied {
    /// The count of frames up to each split, its whole range, and the half that is written already.
    splits: VecDeque<(u64, Range<u64>, Range<u64>)>,
    /// Covers every other write since the first split, and the count of frames up to the latest.
    others: Option<(Range<u64>, u64)>,
}

impl Unapplied {
    /// The frame with this `number` writes `len` bytes at `address`.
    #[inline(always)]
    pub fn note_write(&mut self, number: u64, address: u64, len: usize) {
        if let Some((range, latest)) = &mut self.others {
            let end = address.saturating_add(len as u64);
            (*range, *latest) = (range.start.min(address)..range.end.max(end), number);
        }
    }

    /// Whether `range` can be written now, with so many frames `acknowledged` of those `sent`.
    fn is_clear_of(&mut self, range: &Range<u64>, acknowledged: u64, sent: u64) -> bool {
        let overlaps = |other: &Range<u64>| other.start < range.end && range.start < other.end;
        let (others, latest) = self.others.get_or_insert((0..u64::MAX, sent));
        if *latest <= acknowledged {
            *others = Range { start: u64::MAX, end: 0 };
        }
        while self.splits.pop_front_if(|(number, ..)| *number <= acknowledged).is_some() {}
        let is_in_the_way = |(_, whole, written): &(u64, Range<u64>, Range<u64>)| {
            overlaps(whole) && !(written.start <= range.start && range.end <= written.end)
        };
        !overlaps(others) && !self.splits.iter().any(is_in_the_way)
    }
}

impl<T: Token> Link<T> {
    /// Sends the one frame of a put of which the target is to read all but so many bytes, which
    /// have been `written` before its last word. Its message must have no body.
    #[inline(never)]
    pub(super) fn send_pull(&mut self, operation: Operation<'_>, written: usize) -> Step {
        let Access::Put(Data::Stable(bytes), at) = operation.access else { return Step::Blocked };
        let (most, last) = bytes.split(bytes.len() - LAST_WORD);
        if self.pending.len() >= MOST_PENDING || accessible::check_read(last).is_err() {
            return Step::Blocked;
        }
        let (address, len) = (most.address() as u64, most.len() as u64);
        let last_word = last.read().expect("it is one word");
        let source = PullSource { address, pulled: len - written as u64, len, last_word };
        let data = Data::Transient(source.as_bytes().into());
        let write = Write { tag: Tag::new(Kind::Pull, 0), data, at, is_awaited: true };
        let others = self.unapplied.others.take();
        let step = self.send_last_write(write, operation.message);
        self.unapplied.others = others;
        let (number, end) = (self.sequence.sent, at.address.saturating_add(len));
        if !matches!(step, Step::Blocked) {
            // The frame's body has been counted, and stands for the put.
            self.traffic.sent.framed += (bytes.len() - size_of::<PullSource>()) as u64;
        }
        match step {
            Step::Blocked => {}
            _ if written == 0 => self.unapplied.note_write(number, at.address, bytes.len()),
            _ => {
                let whole = at.address..end + LAST_WORD as u64;
                self.unapplied.splits.push_back((number, whole, end - written as u64..end));
            }
        }
        step
    }

    /// Writes the second half of a put that is split.
    pub(super) fn start_split(&mut self, bytes: Source<'_>, at: Remote) -> Result<Step, Refusal> {
        // Each end's share is whole pages of the target, since the kernel pins those one by one.
        const PAGE: u64 = 4096;
        let middle = (at.address + bytes.len() as u64 / 2) & !(PAGE - 1);
        let offset = (middle - at.address) as usize;
        let half = bytes.part(offset, bytes.len() - offset - LAST_WORD);
        let range = middle..middle + half.len() as u64;
        let (acknowledged, sent) = (self.sequence.acknowledged, self.sequence.last_access);
        if self.pending.len() >= MOST_PENDING || self.pending.replies > 0 {
            return Ok(Step::Blocked);
        }
        if !self.unapplied.is_clear_of(&range, acknowledged, sent) {
            self.request_acknowledgement(sent);
            return Ok(Step::Blocked);
        }
        let is_written = self.channel.write_now(half, at.offset(offset))?;
        Ok(Step::Next(Stage::Pull { written: if is_written { half.len() } else { 0 } }))
    }
}

/// Has `channel` read a put from its `source`, and says whether all of it has landed.
pub fn apply(
    channel: &mut AnyChannel,
    [_, address, key]: [u64; 3],
    PullSource { address: source, pulled, len, last_word }: PullSource,
    handler: &impl Handler,
) -> Result<Result<bool, Refusal>, Fault> {
    let region =
        match handler.open(key, address, len.saturating_add(LAST_WORD as u64), Right::Write) {
            Ok(region) => region,
            Err(refusal) => {
                let is_given_up = channel.pull((&mut [][..]).into(), source)?;
                return Ok(if is_given_up == Ok(false) { Ok(false) } else { Err(refusal) });
            }
        };
    let outcome = channel.pull(region.unchecked(address, pulled.min(len) as usize), source)?;
    if outcome != Ok(true) {
        return Ok(outcome);
    }
    let end = region.destination(address + len, LAST_WORD);
    Ok(end.map(|end| end.land(last_word[..].into())).map(|()| true))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_half_waits_only_for_the_unapplied_writes_that_it_overlaps() {
        let mut unapplied = Unapplied::default();
        assert!(!unapplied.is_clear_of(&(50..92), 2, 3), "frame 3 may write anywhere");
        assert!(unapplied.is_clear_of(&(50..92), 3, 3));
        unapplied.splits.push_back((4, 0..100, 50..92));
        unapplied.note_write(5, 200, 8);
        let mut is_clear = |range, acknowledged| unapplied.is_clear_of(&range, acknowledged, 5);
        assert!(is_clear(50..92, 3) && is_clear(100..200, 3) && is_clear(208..300, 3));
        assert!(!is_clear(49..92, 3) && !is_clear(50..93, 3) && !is_clear(207..300, 4));
        assert!(is_clear(0..100, 4) && is_clear(0..300, 5));
    }
}
