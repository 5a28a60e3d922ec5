//! The half of a link that does what the peer asks.

use std::sync::atomic::Ordering::{Relaxed, Release};

use arrayvec::ArrayVec;

use super::Shm;
use super::channel::{Channel, Obstacle};
use super::direct::Help;
use super::layout::{Kind, Ring, Tag};
use super::pacing::{self, Pacing};
use super::ring::{Frame, Reader};
use crate::error::{Fault, Refusal};
use crate::memory::Registry;
use crate::sys::bytes::{Destination, Source};
use crate::sys::checkers::valgrind;
use crate::transport::{Record, Sink};

/// The most frames that one poll takes.
const MOST_PER_POLL: u16 = pacing::BATCH;

#[derive(Default)]
pub struct Incoming {
    reader: Reader,
    pub pacing: Pacing,
    /// Why an earlier fragment of the current transfer was refused.
    spoiled: Option<Refusal>,
    /// This many of the next frames have had their copying done already.
    applied_ahead: u16,
    help: Option<Help>,
    /// The system does not let us copy to or from the peer.
    unable_to_help: bool,
    /// The last poll left frames unread.
    behind: bool,
    /// What the peer must hear of at the next release.
    awaited: bool,
    refused: bool,
}

impl Incoming {
    #[inline]
    pub fn is_busy(&self) -> bool {
        self.behind || self.help.is_some()
    }

    /// Takes a batch of frames and helps with one chunk. Says whether there was anything to do.
    #[inline(always)]
    pub fn poll(
        &mut self,
        channel: &Channel,
        shm: &Shm,
        sink: &mut dyn Sink,
    ) -> Result<bool, Fault> {
        let ring = &channel.theirs.ring;
        let streaming = self.pacing.is_streaming();
        let mut taken = if streaming { self.take_batch(channel, shm.registry, sink)? } else { 0 };
        let most = if streaming { self.pacing.batch().0 } else { MOST_PER_POLL };
        while taken < most
            && let Some(frame) = self.reader.peek(ring)?
        {
            if let Some(record) = self.take_quickly(&frame, shm.registry) {
                sink.received(&record)?;
            } else {
                self.take(frame, channel, shm.registry, sink)?;
            }
            self.reader.advance(&frame);
            taken += 1;
            if self.reader.is_at_milestone(ring) {
                self.awaited = true;
                self.release(channel);
            }
        }
        self.behind = taken >= most;
        if taken > 0 {
            self.release(channel);
        }
        let helped = self.help.is_some() && self.help_once(channel, shm);
        Ok(taken > 0 || helped)
    }

    /// Whether the next frame can be taken at face value.
    #[inline(always)]
    fn is_ordinary(&self) -> bool {
        self.spoiled.is_none() && self.applied_ahead == 0
    }

    /// Does the copying of the frames that have arrived, up to any that is refused or malformed,
    /// and takes none of them.
    pub fn apply_ahead(&mut self, channel: &Channel, registry: &Registry) {
        let mut reader = self.reader.clone();
        let mut passed = 0;
        // The writer cannot lap frames that are not released, so this ends.
        while self.spoiled.is_none()
            && let Ok(Some(frame)) = reader.peek(&channel.theirs.ring)
        {
            let tag = Tag(frame.tag);
            if passed >= self.applied_ahead && matches!(tag.kind(), Kind::Write | Kind::Read) {
                let copied = |data| copy_fragment(tag, frame.words, data, registry).is_ok();
                if !data_of(&frame).is_ok_and(copied) {
                    break;
                }
            }
            reader.advance(&frame);
            passed += 1;
        }
        self.applied_ahead = self.applied_ahead.max(passed);
    }

    /// Takes one frame, if it is of the commonest kind and not part of a stream.
    #[inline(always)]
    pub fn try_receive(
        &mut self,
        channel: &Channel,
        registry: &Registry,
        on_short_frame: impl FnOnce(usize),
    ) -> Option<u64> {
        if self.pacing.is_streaming() {
            return None;
        }
        let ring = &channel.theirs.ring;
        let frame = self.reader.peek(ring).ok()??;
        if Tag(frame.tag) == Tag::QUICK {
            on_short_frame(frame.body.len());
        } else if ring.has(self.reader.next().wrapping_add(1)) {
            // A poll releases many frames for one cache miss.
            return None;
        }
        let record = self.take_quickly(&frame, registry)?;
        self.pass(&frame, channel);
        Some(record.word)
    }

    /// Has `read` take the body of the next frame, if that is just a record of this kind and word.
    #[inline(always)]
    pub fn try_receive_record<T>(
        &mut self,
        channel: &Channel,
        (kind, word): (u8, u64),
        read: impl FnOnce(Source<'_>) -> T,
    ) -> Option<T> {
        let ring = &channel.theirs.ring;
        let frame = self.reader.peek(ring).ok()??;
        let wanted = Tag::new(Kind::Bare).with_record(kind, frame.body.len());
        if Tag(frame.tag) != wanted || frame.words[0] != word || !self.is_ordinary() {
            return None;
        }
        let value = read(frame.body.as_source());
        self.pass(&frame, channel);
        Some(value)
    }

    #[inline(always)]
    fn pass(&mut self, frame: &Frame<'_>, channel: &Channel) {
        self.reader.advance(frame);
        self.awaited |= self.reader.is_at_milestone(&channel.theirs.ring);
        self.release(channel);
    }

    /// Lets a batch of a stream gather, and takes as much of it as is short puts under one key.
    /// Says how many frames that was.
    #[inline(never)]
    fn take_batch(
        &mut self,
        channel: &Channel,
        registry: &Registry,
        sink: &mut dyn Sink,
    ) -> Result<u16, Fault> {
        let (ring, first) = (&channel.theirs.ring, self.reader.next());
        let (batch, awaited) = self.pacing.batch();
        let last = first.wrapping_add(awaited - 1);
        if !(ring.has(first) && self.pacing.wait(|| ring.has(last))) {
            return Ok(0);
        }
        ring.fetch(first, batch);
        let mut words = ArrayVec::new();
        self.apply_run(ring, registry, &mut words);
        // Only now: the sink may allocate, which no user of a registration does.
        sink.received_quick(&words)?;
        self.awaited |= self.reader.is_at_milestone(ring);
        Ok(words.len() as u16)
    }

    #[inline(always)]
    fn apply_run(
        &mut self,
        ring: &Ring,
        registry: &Registry,
        words: &mut ArrayVec<u64, { pacing::BATCH as usize }>,
    ) -> Option<()> {
        let [_, address, key] = self.reader.peek(ring).ok()??.words;
        let mut access =
            registry.access(key, address, 0).ok().filter(|_| key != 0 && self.is_ordinary())?;
        while words.len() < self.pacing.batch().0.into() {
            let frame = self.reader.peek(ring).ok()??;
            let ([word, address, same_key], data) = (frame.words, frame.body.as_source());
            if Tag(frame.tag).awaited() != Tag::QUICK.awaited()
                || same_key != key
                || !access.move_to(address, data.len())
            {
                return None;
            }
            access.destination().ok()?.land(data);
            self.reader.advance(&frame);
            self.note_put(&frame);
            words.push(word);
        }
        Some(())
    }

    /// Applies the commonest frame, a whole put with a record of one word, and gives that record.
    /// Any other frame, and any refusal, is left to `take`.
    #[inline(always)]
    fn take_quickly(&mut self, frame: &Frame<'_>, registry: &Registry) -> Option<Record<'static>> {
        let (tag, [word, address, key]) = (Tag(frame.tag), frame.words);
        if tag.awaited() != Tag::QUICK.awaited() || !self.is_ordinary() {
            return None;
        }
        let access = registry.access(key, address, frame.body.len() as u64).ok()?;
        access.destination().ok()?.land(frame.body.as_source());
        self.note_put(frame);
        Some(Record::quick(word))
    }

    #[inline(always)]
    fn note_put(&mut self, frame: &Frame<'_>) {
        self.awaited |= Tag(frame.tag).is_awaited();
        self.pacing.extend_run(frame.body.len(), Tag(frame.tag).is_awaited());
    }

    #[inline(never)]
    fn take(
        &mut self,
        frame: Frame<'_>,
        channel: &Channel,
        registry: &Registry,
        sink: &mut dyn Sink,
    ) -> Result<(), Fault> {
        let tag = Tag(frame.tag);
        let data = data_of(&frame)?;
        self.awaited |= tag.is_awaited();
        let applied = self.applied_ahead > 0;
        self.applied_ahead -= u16::from(applied);
        match tag.kind() {
            Kind::Bare => {}
            Kind::Write | Kind::Read if applied => {}
            Kind::Help => self.help = Some(Help::parse(frame.words, frame.body.as_source())?),
            Kind::Write | Kind::Read => {
                let copy = || copy_fragment(tag, frame.words, data, registry);
                if let Err(refusal) = self.spoiled.map_or_else(copy, Err) {
                    self.refuse(tag, refusal, channel);
                    return Ok(());
                }
            }
        }
        let Some((kind, len)) = tag.record() else { return Ok(()) };
        let body = frame.body.as_source().part(data.len(), len);
        sink.received(&Record { kind, word: frame.words[0], body })
    }

    #[cold]
    fn refuse(&mut self, tag: Tag, refusal: Refusal, channel: &Channel) {
        self.reader.retag(&channel.theirs.ring, tag.refused(refusal).0);
        self.spoiled = tag.has_more().then_some(refusal);
        self.refused = true;
    }

    #[inline(always)]
    fn release(&mut self, channel: &Channel) {
        self.reader.release(&channel.theirs.ring);
        channel.next_frame.store(self.reader.next(), Relaxed);
        if self.refused {
            // Releases the frames to the peer's `Outgoing::poll`, which may not be looking.
            channel.theirs.flags.refused.store(1, Release);
        }
        if self.awaited || self.refused {
            (self.awaited, self.refused) = (false, false);
            channel.announce();
        }
    }

    #[inline(never)]
    fn help_once(&mut self, channel: &Channel, shm: &Shm) -> bool {
        // A busy application keeps its processor: the initiator can finish alone.
        let willing = !self.unable_to_help && shm.board.attended.load(Relaxed) != 0;
        let help = self.help.take().filter(|_| willing);
        let outcome = help.as_ref().and_then(|help| help.step(channel, shm.registry));
        match outcome {
            Some(Ok(())) => self.help = help,
            Some(Err(Obstacle::Denied(_))) => self.unable_to_help = true,
            Some(Err(Obstacle::Refused(_))) | None => {}
        }
        outcome.is_some()
    }
}

/// The body of a frame, less that of its record.
fn data_of<'a>(frame: &Frame<'a>) -> Result<Destination<'a>, Fault> {
    let len = frame.body.len().checked_sub(Tag(frame.tag).record().map_or(0, |(_, len)| len));
    Ok(frame.body.part(0, len.ok_or(Fault::Protocol("a record is longer than its frame"))?))
}

/// Checks the whole rest of the transfer, so that one that overruns changes nothing.
#[inline]
fn copy_fragment(
    tag: Tag,
    [rest, address, key]: [u64; 3],
    data: Destination<'_>,
    registry: &Registry,
) -> Result<(), Refusal> {
    let len = data.len() as u64;
    let access = registry.access(key, address, if tag.has_more() { rest.max(len) } else { len })?;
    if tag.kind() == Kind::Write {
        access.first(data.len()).destination()?.land(data.as_source());
    } else {
        data.copy_from(access.first(data.len()).source()?);
        // Valgrind will not see the peer's later frames overwrite this answer.
        valgrind::mark_initialized(data.as_source().address(), data.len());
    }
    Ok(())
}
