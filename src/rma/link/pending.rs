//! The operations that have gone in frames, and wait for the peer's answer.

use std::collections::VecDeque;
use std::sync::Arc;

use super::frame::{MORE, Tag};
use crate::error::{Fault, Refusal};
use crate::rma::atomic::store_fetched;
use crate::rma::{MOST_PIECES, Pieces};
use crate::sys::bytes::Destination;
use crate::transport::{Frame, Local};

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
    /// The stream of a get of pieces, from this offset on.
    Stream(usize),
    /// The value that a fetch has found.
    Value(Destination<'static>),
    /// Only the operations ahead of it.
    Nothing,
}

impl Wait {
    /// Has a fetch leave its destination alone.
    pub fn discard_value(&mut self) {
        if let Self::Value(into) = self {
            *into = Destination::sink(into.len());
        }
    }

    #[inline(always)]
    fn is_of_get(self) -> bool {
        matches!(self, Self::Data(_) | Self::Stream(_))
    }

    #[inline(always)]
    fn is_for_reply(self) -> bool {
        matches!(self, Self::Data(_) | Self::Stream(_) | Self::Value(_))
    }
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
    /// The pieces of each [`Wait::Stream`], in order, including those that are being sent again.
    streams: VecDeque<Arc<Pieces>>,
    /// How many entries of their layouts the peer may be holding.
    entries_at_peer: usize,
}

impl<T> Default for Pending<T> {
    fn default() -> Self {
        let (entries, answered, replies, gets, bytes_received, streams, entries_at_peer) =
            Default::default();
        Self { entries, answered, replies, gets, bytes_received, streams, entries_at_peer }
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

    /// Whether the peer would hold a layout of so many more `entries`, and a stream can be expected.
    pub fn make_room_for_layout(&mut self, entries: usize) -> bool {
        self.entries_at_peer + entries <= MOST_PIECES && self.streams.try_reserve(1).is_ok()
    }

    /// What the get of `pieces` waits for, whose layout has just been sent.
    pub fn expect_stream(&mut self, pieces: &Arc<Pieces>) -> Wait {
        self.entries_at_peer += pieces.map.remote.description().1.len();
        self.streams.push_back(pieces.clone());
        Wait::Stream(0)
    }

    #[inline(always)]
    pub fn push(&mut self, token: T, frames: u64, wait: Wait) {
        self.push_entry(Entry { token, frames, wait, refusal: None });
    }

    #[inline(always)]
    fn push_entry(&mut self, entry: Entry<T>) {
        self.replies += usize::from(entry.wait.is_for_reply());
        self.gets += usize::from(entry.wait.is_of_get());
        self.entries.push_back(entry);
    }

    pub fn tokens(&self) -> impl DoubleEndedIterator<Item = &T> {
        self.entries.iter().map(|entry| &entry.token)
    }

    /// Each one's token and what it waits for, oldest first.
    pub fn waits(&self) -> impl Iterator<Item = (&T, Wait)> {
        self.entries.iter().map(|entry| (&entry.token, entry.wait))
    }

    /// The same, to be changed.
    pub fn waits_mut(&mut self) -> impl Iterator<Item = (&T, &mut Wait)> {
        self.entries.iter_mut().map(|entry| (&entry.token, &mut entry.wait))
    }

    /// Takes the oldest out if it has ended, given how many frames are `acknowledged`.
    #[inline(always)]
    pub fn pop_ended(&mut self, acknowledged: u64) -> Option<(T, Result<(), Fault>)> {
        let has_ended = |oldest: &mut Entry<T>| match oldest.wait {
            Wait::Acknowledgement => oldest.frames <= acknowledged,
            Wait::Flush(frames) => frames <= acknowledged,
            Wait::Data(_) | Wait::Stream(_) | Wait::Value(_) => false,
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
        let mut taken = Vec::new();
        (self.answered, self.replies, self.gets) = (0, 0, 0);
        for entry in std::mem::take(&mut self.entries) {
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

    /// The oldest that waits for a reply, and the oldest pieces that do.
    fn unanswered(&mut self) -> Result<(&mut Entry<T>, Option<&Pieces>), Fault> {
        let needs_none = |entry: &&Entry<T>| !entry.wait.is_for_reply();
        self.answered += self.entries.range(self.answered..).take_while(needs_none).count();
        self.entries
            .get_mut(self.answered)
            .map(|entry| (entry, self.streams.front().map(Arc::as_ref)))
            .ok_or(Fault::Protocol("it answers an operation that was never sent"))
    }

    /// Takes a reply, or a piece of one. Its data is dropped unless it `is_wanted`.
    pub fn take_reply(&mut self, frame: &Frame<'_>, is_wanted: bool) -> Result<(), Fault> {
        let (tag, len) = (Tag(frame.header.tag), frame.body.len());
        let (entry, pieces) = self.unanswered()?;
        entry.refusal = entry.refusal.or(tag.refusal());
        let (is_wanted, is_last) =
            (is_wanted && entry.refusal.is_none(), !tag.has(MORE) && frame.missing == 0);
        let wrong_length = Err(Fault::Protocol("it sends data that was not asked for"));
        let fits = |expected: usize| {
            expected
                .checked_sub(len + frame.missing)
                .is_some_and(|rest| tag.has(MORE) == (rest > 0))
        };
        let wait = entry.wait;
        match (&mut entry.wait, pieces) {
            _ if wait.is_of_get() && tag.refusal().is_some() && len == 0 && is_last => {}
            (Wait::Data(into), _) if fits(into.len()) => {
                if is_wanted {
                    into.part(0, len).land(frame.body);
                }
                *into = into.part(len, into.len() - len);
            }
            (Wait::Stream(offset), Some(pieces)) if fits(pieces.map.len() - *offset) => {
                if let Some(into) = destination_of(pieces).filter(|_| is_wanted) {
                    pieces.map.local.scatter(into, *offset, frame.body);
                }
                *offset += len;
            }
            (Wait::Value(into), _) if len == 0 && is_last => {
                if is_wanted {
                    store_fetched(*into, frame.header.words[0]);
                }
            }
            _ => return wrong_length,
        }
        if is_last {
            entry.wait = Wait::Nothing;
            self.replies -= 1;
            self.gets -= usize::from(wait.is_of_get());
            if let Some(ended) = self.streams.pop_front_if(|_| matches!(wait, Wait::Stream(_))) {
                self.entries_at_peer -= ended.map.remote.description().1.len();
            }
        }
        self.bytes_received += len as u64;
        Ok(())
    }

    /// Lets `receive` fill up to `len` more bytes of the get whose reply is arriving, and says how
    /// many it did. Pieces below the `shortest` are left to be unpacked.
    #[inline(never)]
    pub fn place_reply(
        &mut self,
        len: usize,
        shortest: usize,
        receive: impl FnOnce(&[Destination<'_>]) -> Result<usize, Refusal>,
    ) -> usize {
        let Ok((Entry { wait, refusal: refusal @ None, .. }, pieces)) = self.unanswered() else {
            return 0;
        };
        let placed = match (wait, pieces.and_then(|it| Some((it, destination_of(it)?)))) {
            (Wait::Data(into), _) => receive(&[into.part(0, len)])
                .inspect(|&placed| *into = into.part(placed, into.len() - placed)),
            (Wait::Stream(offset), Some((pieces, into))) => {
                let (layout, range) = (&pieces.map.local, *offset..*offset + len);
                let parts = layout.unpacked_parts(range, shortest, |at, len| into.part(at, len));
                parts.map_or(Ok(0), |parts| receive(&parts)).inspect(|placed| *offset += placed)
            }
            _ => Ok(0),
        };
        let placed = placed.inspect_err(|&why| *refusal = Some(why)).unwrap_or(0);
        self.bytes_received += placed as u64;
        placed
    }

    /// Gives back the memory of a past burst.
    pub fn trim(&mut self, keep: usize) {
        self.entries.shrink_to(keep);
        self.streams.shrink_to_fit();
    }
}

/// The local extent of a get of `pieces`, unless it has been cancelled.
fn destination_of(pieces: &Pieces) -> Option<Destination<'static>> {
    match pieces.local {
        Local::Get(into) if !pieces.is_cancelled() => Some(into),
        _ => None,
    }
}
