//! The half of a link that takes the peer's frames, in order, and does what they ask.

use std::collections::{BTreeMap, VecDeque};

use super::frame::{Flags, Frame, WINDOW, widen};
use crate::error::{Fault, Refusal};
use crate::memory::Registry;
use crate::sys::bytes::Source;
use crate::transport::{LONGEST_RECORD, Record, Sink};

/// A healthy peer's frames are never further out of order: a window of messages, and its replies.
const MOST_EARLY: u64 = 4 * WINDOW;

/// What the peer is to be told of its frames.
#[derive(Default)]
pub struct Owed {
    applied: u64,
    /// How many it has been told are applied.
    told: u64,
    /// It waits to hear of this many.
    awaited: u64,
    /// It may hear of no more than this, because the next frame's get is still being written.
    pub limit: Option<u64>,
    /// The numbers of the frames that ended refused messages.
    verdicts: VecDeque<(u64, Refusal)>,
}

impl Owed {
    /// How many frames have been taken.
    pub fn applied(&self) -> u64 {
        self.applied
    }

    fn finished(&self) -> u64 {
        self.limit.unwrap_or(self.applied)
    }

    /// Whether that is worth a frame of its own.
    pub fn is_pressing(&self) -> bool {
        self.told < self.awaited.min(self.finished())
            || self.finished() - self.told >= WINDOW / 2
            || !self.verdicts.is_empty()
    }

    pub fn take_verdict(&mut self) -> Option<(u64, Refusal)> {
        self.verdicts.pop_front()
    }

    /// The count for the next frame to carry. It never passes a verdict that is still to go.
    pub fn tell(&mut self) -> u64 {
        self.told =
            self.verdicts.front().map_or(u64::MAX, |&(number, _)| number).min(self.finished());
        self.told
    }
}

#[derive(Default)]
pub struct Incoming {
    pub owed: Owed,
    /// Copies of the frames that overtook others.
    early: BTreeMap<u64, Vec<u8>>,
    /// The frames before this one have had their copying done already.
    copied_ahead: u64,
    /// Why an earlier frame of the current message was refused.
    spoiled: Option<Refusal>,
    /// What earlier frames of the current message had of its record.
    body: Vec<u8>,
}

impl Incoming {
    pub fn has_begun(&self) -> bool {
        self.owed.applied > 0
    }

    /// Whether `frame` is the next in order. If not, it is kept for [`next_kept`](Self::next_kept).
    pub fn is_next(&mut self, frame: &Frame<'_>, bytes: Source<'_>) -> Result<bool, Fault> {
        let number = widen(frame.header.number, self.owed.applied);
        match number - self.owed.applied {
            0 if !self.early.contains_key(&number) => Ok(true),
            1..MOST_EARLY if self.early.insert(number, bytes.to_vec()).is_none() => Ok(false),
            _ => Err(Fault::Protocol("a frame is far out of order")),
        }
    }

    pub fn next_kept(&mut self) -> Option<Vec<u8>> {
        self.early.remove(&self.owed.applied)
    }

    /// Keeps the next frame, which cannot be taken yet. Those after it then count as early.
    pub fn put_off(&mut self, frame: Vec<u8>) {
        self.early.insert(self.owed.applied, frame);
    }

    /// Why the message that the next frame continues was refused, if it was.
    pub fn refusal(&self) -> Option<Refusal> {
        self.spoiled
    }

    /// Notes the outcome of the order in the next frame.
    pub fn note(&mut self, outcome: Result<(), Refusal>) {
        self.spoiled = outcome.err();
        self.copied_ahead = self.owed.applied + 1;
    }

    /// Acts on the next frame.
    pub fn take(
        &mut self,
        frame: &Frame<'_>,
        registry: &Registry,
        sink: &mut dyn Sink,
    ) -> Result<(), Fault> {
        let (header, number) = (&frame.header, self.owed.applied);
        self.owed.applied += 1;
        if header.has(Flags::PROMPT) {
            self.owed.awaited = self.owed.applied;
        }
        if self.spoiled.is_none() && number >= self.copied_ahead {
            self.spoiled = copy(frame, registry).err();
        }
        let is_whole = self.body.is_empty() && !header.has(Flags::MORE);
        if self.body.len() + frame.body.len() > LONGEST_RECORD {
            return Err(Fault::Protocol("a record is too long"));
        }
        if !is_whole {
            self.body.extend(frame.body.to_vec());
        }
        let is_reply = frame.data.is_empty() && !header.has(Flags::RECORD);
        if header.has(Flags::MORE) || is_reply {
            return Ok(());
        }
        let gathered = std::mem::take(&mut self.body);
        if let Some(refusal) = self.spoiled.take() {
            self.owed.verdicts.push_back((number, refusal));
        } else if header.has(Flags::RECORD) {
            let body = if is_whole { frame.body } else { gathered[..].into() };
            sink.received(&Record { kind: header.kind, word: header.word.get(), body })?;
        }
        Ok(())
    }

    /// Does the copying of these frames, up to any that is refused, malformed, out of turn or an
    /// order, and takes none of them.
    pub fn copy_ahead<'a>(
        &mut self,
        frames: impl Iterator<Item = Source<'a>>,
        registry: &Registry,
    ) {
        for (number, bytes) in (self.owed.applied..).zip(frames) {
            let Ok(frame) = Frame::parse(bytes) else { return };
            let is_order = frame.header.has(Flags::ORDER);
            if self.spoiled.is_some() || is_order || frame.header.number != number as u16 {
                return;
            }
            if number >= self.copied_ahead {
                let Ok(()) = copy(&frame, registry) else { return };
                self.copied_ahead = number + 1;
            }
        }
    }
}

/// Checks the whole rest of the data, so that a put that overruns changes nothing.
fn copy(Frame { header, data, .. }: &Frame<'_>, registry: &Registry) -> Result<(), Refusal> {
    if data.is_empty() {
        return Ok(());
    }
    let len = data.len() as u64;
    let rest = if header.has(Flags::MORE) { header.word.get().max(len) } else { len };
    registry.open(header.remote(), rest)?.first(data.len()).destination()?.land(*data);
    Ok(())
}
