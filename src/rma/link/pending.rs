//! The operations that have gone in frames, and wait for the peer's answer.

use std::collections::VecDeque;

use super::frame::{MORE, Tag};
use crate::error::{Fault, Refusal};
use crate::sys::bytes::Destination;
use crate::transport::Frame;

/// The most gets and fetches that either end may have unanswered.
pub const MOST_UNANSWERED: usize = 512;

/// What an operation waits for.
#[derive(Clone, Copy)]
pub enum Wait {
    /// The acknowledgement of its own last frame.
    Acknowledgement,
    /// That of so many frames.
    Flush(u64),
    /// The data for the rest of a get's destination.
    Data(Destination<'static>),
    /// The value that a fetch has found.
    Value(Destination<'static>),
    /// Only the operations ahead of it.
    Nothing,
}

struct Entry<T> {
    token: T,
    /// The count of frames up to its last.
    frames: u64,
    wait: Wait,
    refusal: Option<Refusal>,
}

/// They complete in order.
pub struct Pending<T> {
    entries: VecDeque<Entry<T>>,
    /// So many of the first are known to wait for no reply.
    answered: usize,
    /// How many wait for a reply, and how many of those are gets.
    pub replies: usize,
    pub gets: usize,
    /// How many bytes of replies have ever come.
    pub bytes_received: u64,
}

impl<T> Default for Pending<T> {
    fn default() -> Self {
        Self { entries: VecDeque::new(), answered: 0, replies: 0, gets: 0, bytes_received: 0 }
    }
}

impl<T> Pending<T> {
    #[inline(always)]
    pub fn is_empty(&self) -> bool {
        self.entries.is_empty()
    }

    #[inline(always)]
    pub fn len(&self) -> usize {
        self.entries.len()
    }

    /// Whether one more can be pushed.
    #[inline(always)]
    pub fn make_room(&mut self) -> bool {
        self.entries.try_reserve(1).is_ok()
    }

    #[inline(always)]
    pub fn push(&mut self, token: T, frames: u64, wait: Wait) {
        self.push_entry(Entry { token, frames, wait, refusal: None });
    }

    #[inline(always)]
    fn push_entry(&mut self, entry: Entry<T>) {
        self.replies += usize::from(matches!(entry.wait, Wait::Data(_) | Wait::Value(_)));
        self.gets += usize::from(matches!(entry.wait, Wait::Data(_)));
        self.entries.push_back(entry);
    }

    pub fn tokens(&self) -> impl DoubleEndedIterator<Item = &T> {
        self.entries.iter().map(|entry| &entry.token)
    }

    /// Takes the oldest out if it has ended, given how many frames are `acknowledged`.
    #[inline(always)]
    pub fn pop_ended(&mut self, acknowledged: u64) -> Option<(T, Result<(), Fault>)> {
        let has_ended = |oldest: &mut Entry<T>| match oldest.wait {
            Wait::Acknowledgement => oldest.frames <= acknowledged,
            Wait::Flush(frames) => frames <= acknowledged,
            Wait::Data(_) | Wait::Value(_) => false,
            Wait::Nothing => true,
        };
        let Entry { token, refusal, .. } = self.entries.pop_front_if(has_ended)?;
        self.answered = self.answered.saturating_sub(1);
        Some((token, refusal.map_or(Ok(()), |refusal| Err(refusal.into()))))
    }

    /// Gives up on them all. Each comes with whether it is a flush.
    pub fn abandon(self) -> impl Iterator<Item = (T, bool)> {
        self.entries.into_iter().map(|entry| (entry.token, matches!(entry.wait, Wait::Flush(_))))
    }

    /// Takes out the flushes, and the operations that end after so many `frames`. Each comes with
    /// the count of frames up to its last.
    pub fn take_after(&mut self, frames: u64) -> Vec<(u64, T, Wait)> {
        let (mut taken, bytes_received) = (Vec::new(), self.bytes_received);
        for entry in std::mem::replace(self, Self { bytes_received, ..Self::default() }).entries {
            if entry.frames > frames || matches!(entry.wait, Wait::Flush(_)) {
                taken.push((entry.frames, entry.token, entry.wait));
            } else {
                self.push_entry(entry);
            }
        }
        taken
    }

    /// The peer has refused the operation that ended with so many `frames`. Says whether it is here.
    pub fn refuse(&mut self, frames: u64, refusal: Refusal) -> bool {
        let offset = self.entries.partition_point(|entry| entry.frames < frames);
        let is_it = |entry: &&mut Entry<T>| {
            entry.frames == frames && matches!(entry.wait, Wait::Acknowledgement)
        };
        self.entries
            .get_mut(offset)
            .filter(is_it)
            .map(|entry| entry.refusal = Some(refusal))
            .is_some()
    }

    /// The oldest that waits for a reply.
    fn unanswered(&mut self) -> Result<&mut Entry<T>, Fault> {
        let needs_none = |entry: &&Entry<T>| !matches!(entry.wait, Wait::Data(_) | Wait::Value(_));
        self.answered += self.entries.range(self.answered..).take_while(needs_none).count();
        self.entries
            .get_mut(self.answered)
            .ok_or(Fault::Protocol("it answers an operation that was never sent"))
    }

    /// Takes a reply, or a piece of one. Its data is dropped unless it `is_wanted`.
    pub fn take_reply(&mut self, frame: &Frame<'_>, is_wanted: bool) -> Result<(), Fault> {
        let (tag, len) = (Tag(frame.header.tag), frame.body.len());
        let entry = self.unanswered()?;
        entry.refusal = entry.refusal.or(tag.refusal());
        let (is_wanted, is_last) =
            (is_wanted && entry.refusal.is_none(), !tag.has(MORE) && frame.missing == 0);
        let wrong_length = Err(Fault::Protocol("it sends data that was not asked for"));
        let was_get = match &mut entry.wait {
            Wait::Data(_) if tag.refusal().is_some() && len == 0 && is_last => true,
            Wait::Data(into) => {
                let rest = into.len().checked_sub(len + frame.missing);
                if rest.is_none_or(|rest| tag.has(MORE) == (rest == 0)) {
                    return wrong_length;
                }
                if is_wanted {
                    into.part(0, len).land(frame.body);
                }
                *into = into.part(len, into.len() - len);
                true
            }
            Wait::Value(into) if len == 0 && is_last => {
                if is_wanted {
                    into.copy_from(frame.header.words[0].to_ne_bytes()[..].into());
                }
                false
            }
            _ => return wrong_length,
        };
        if is_last {
            entry.wait = Wait::Nothing;
            self.replies -= 1;
            self.gets -= usize::from(was_get);
        }
        self.bytes_received += len as u64;
        Ok(())
    }

    /// Lets `receive` fill up to `len` more bytes of the get whose reply is arriving, and says how
    /// many it did.
    pub fn place_reply(
        &mut self,
        len: usize,
        receive: impl FnOnce(Destination<'_>) -> Result<usize, Refusal>,
    ) -> usize {
        let Ok(Entry { wait: Wait::Data(into), refusal: refusal @ None, .. }) = self.unanswered()
        else {
            return 0;
        };
        let placed =
            receive(into.part(0, len)).inspect_err(|&why| *refusal = Some(why)).unwrap_or(0);
        *into = into.part(placed, into.len() - placed);
        self.bytes_received += placed as u64;
        placed
    }

    /// Gives back the memory of a past burst.
    pub fn trim(&mut self, keep: usize) {
        self.entries.shrink_to(keep);
    }
}
