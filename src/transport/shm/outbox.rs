//! Writing frames, and acting on those that come back.

use std::sync::atomic::Ordering::{Acquire, Relaxed, SeqCst};
use std::sync::atomic::fence;
use std::time::{Duration, Instant};

use zerocopy::IntoBytes;

use super::channel::Channel;
use super::contest::{Contests, Way};
use super::direct::Plan;
use super::layout::{Kind, Ring, Tag};
use super::ring::{INLINE, Place, Writer};
use crate::error::Fault;
use crate::fifo::Fifo;
use crate::memory::Remote;
use crate::sys::bytes::{Destination, Source};
use crate::sys::checkers::valgrind;
use crate::sys::sync::rarely;
use crate::transport::{Local, Record, Sink};

const CELLS_AHEAD: u16 = 16;
const BYTES_AHEAD: u32 = 2 << 10;

/// For less than this, the fence after streaming stores costs more than they can save.
const SHORTEST_STREAMED: usize = (2 << 10) + 1;

/// A frame that an operation waits for.
#[derive(Default)]
struct Receipt {
    place: Place,
    /// Where the data of a get goes.
    read_into: Option<Destination<'static>>,
    ends_operation: bool,
}

/// Where a frame stands in its transfer.
#[derive(Clone, Copy)]
pub enum Fragment<'a> {
    /// More follow. This many bytes are left, its own included.
    Leading { rest: usize },
    /// The operation ends when this frame comes back.
    Last(Option<Record<'a>>),
    /// The whole of a put that is finished as soon as it is written.
    Unawaited(Record<'a>),
}

/// Our ring. Each `write` gives false, and changes nothing, if there is no room.
#[derive(Default)]
pub struct Outbox {
    writer: Writer,
    receipts: Fifo<Receipt>,
    /// The latest frame that touches the peer's memory, until it comes back, and whether the peer
    /// will announce that.
    unapplied: Option<(u16, bool)>,
    short_of_room: bool,
    /// We have written since the peer last did.
    pub in_burst: bool,
    stall: Stall,
    /// Between plain and streaming stores.
    stores: Contests<SHORTEST_STREAMED>,
}

impl Outbox {
    /// Writes a frame whose body has `len` bytes, and starts with `data` and `trailer`.
    #[inline(always)]
    fn write(
        &mut self,
        channel: &Channel,
        tag: Tag,
        words: [u64; 3],
        len: usize,
        [data, trailer]: [Source<'_>; 2],
    ) -> Option<Place> {
        let (ring, stores) = (&channel.ours.ring, &mut self.stores);
        let written = self.writer.write(
            ring,
            tag.0,
            words,
            len,
            #[inline(always)]
            |body| {
                match body.part(0, data.len()) {
                    short if data.len() < SHORTEST_STREAMED => short.copy_from(data),
                    long => copy_long(long, data, stores),
                }
                body.part(data.len(), trailer.len()).copy_from(trailer);
            },
        );
        let Some(place) = written else {
            self.short_of_room = true;
            return rarely(None);
        };
        if (INLINE + 1..SHORTEST_STREAMED).contains(&len) {
            self.writer.prepare_body(ring, if self.in_burst { BYTES_AHEAD } else { 0 }, len);
        }
        self.note_written(ring, tag, place.number, len);
        channel.announce();
        Some(place)
    }

    /// Writes a whole put that fits in a cell, with a quick record, and does not announce it.
    #[inline(always)]
    pub fn write_short(
        &mut self,
        channel: &Channel,
        data: Source<'_>,
        to: Remote,
        word: u64,
    ) -> bool {
        self.write_inline(&channel.ours.ring, Tag::QUICK, [word, to.address, to.key.id], data)
    }

    /// Writes a record that fits in a cell.
    #[inline(always)]
    pub fn write_short_record(&mut self, channel: &Channel, record: Record<'_>) -> bool {
        let tag = Tag::new(Kind::Bare).with_record(record.kind, record.body.len());
        let is_written =
            self.write_inline(&channel.ours.ring, tag, [record.word, 0, 0], record.body);
        channel.announce();
        is_written
    }

    #[inline(always)]
    fn write_inline(&mut self, ring: &Ring, tag: Tag, words: [u64; 3], body: Source<'_>) -> bool {
        let Some(number) = self.writer.write_inline(ring, tag.0, words, body) else { return false };
        self.note_written(ring, tag, number, body.len());
        true
    }

    #[inline(always)]
    fn note_written(&mut self, ring: &Ring, tag: Tag, number: u16, len: usize) {
        if tag.kind() == Kind::Write {
            self.unapplied = Some((number, tag.is_awaited()));
        }
        if self.in_burst {
            // Then no lock has to wait for the store. In a conversation the peer is about to read
            // those cells, and had better keep them.
            ring.prepare_cell(number.wrapping_add(CELLS_AHEAD), len);
        } else {
            self.in_burst = true;
        }
    }

    /// The peer has written. In a conversation we are about to answer, and the cache miss of that
    /// store can pass while the application decides to. `len` is a guess at the answer's length.
    #[inline(always)]
    pub fn prepare_answer(&self, channel: &Channel, len: usize) {
        if self.in_burst {
            self.writer.prepare_cell(&channel.ours.ring, len);
        }
    }

    #[inline]
    pub fn write_record(&mut self, channel: &Channel, record: Record<'_>) -> bool {
        let Record { kind, word, body } = record;
        let tag = Tag::new(Kind::Bare).with_record(kind, body.len());
        self.write(channel, tag, [word, 0, 0], body.len(), [body, Source::EMPTY]).is_some()
    }

    #[inline(always)]
    pub fn write_put(
        &mut self,
        channel: &Channel,
        data: Source<'_>,
        to: Remote,
        fragment: Fragment<'_>,
    ) -> bool {
        let tag = Tag::new(Kind::Write);
        let (tag, rest, record) = match fragment {
            Fragment::Leading { rest } => (tag.with_more(), rest, None),
            Fragment::Last(record) => (tag.awaited(), 0, record),
            Fragment::Unawaited(record) => (tag, 0, Some(record)),
        };
        let (tag, word, trailer) = match record {
            Some(Record { kind, word, body }) => (tag.with_record(kind, body.len()), word, body),
            None => (tag, rest as u64, Source::EMPTY),
        };
        let (words, len) = ([word, to.address, to.key.id], data.len() + trailer.len());
        let Some(place) = self.write(channel, tag, words, len, [data, trailer]) else {
            return false;
        };
        if tag.is_awaited() {
            self.receipts.push(Receipt { place, read_into: None, ends_operation: true });
        }
        true
    }

    /// Asks for the first `into.len()` of the `rest` bytes at `from`.
    pub fn write_get(
        &mut self,
        channel: &Channel,
        into: Destination<'static>,
        from: Remote,
        rest: usize,
    ) -> bool {
        let ends_operation = into.len() == rest;
        let tag = Tag::new(Kind::Read).awaited();
        let tag = if ends_operation { tag } else { tag.with_more() };
        let words = [rest as u64, from.address, from.key.id];
        let Some(place) = self.write(channel, tag, words, into.len(), [Source::EMPTY; 2]) else {
            return false;
        };
        self.unapplied = Some((place.number, true));
        self.receipts.push(Receipt { place, read_into: Some(into), ends_operation });
        true
    }

    pub fn write_help(
        &mut self,
        channel: &Channel,
        plan: Plan,
        local: Local,
        remote: Remote,
    ) -> bool {
        let words = [local.bytes().address() as u64, remote.address, remote.key.id];
        let body = Source::from(plan.as_bytes());
        self.write(channel, Tag::new(Kind::Help), words, body.len(), [body, Source::EMPTY])
            .is_some()
    }

    /// Writes an empty frame whose return ends a flush.
    pub fn write_flush(&mut self, channel: &Channel) -> bool {
        let Some(place) = self.write_marker(channel) else { return false };
        self.receipts.push(Receipt { place, read_into: None, ends_operation: true });
        true
    }

    /// Writes an empty frame whose return the peer will announce.
    fn write_marker(&mut self, channel: &Channel) -> Option<Place> {
        let tag = Tag::new(Kind::Bare).awaited();
        let place = self.write(channel, tag, [0; 3], 0, [Source::EMPTY; 2])?;
        self.unapplied = Some((place.number, true));
        Some(place)
    }

    /// Whether the peer may still have to act on a frame that touches its memory.
    #[inline]
    pub fn has_unapplied(&self) -> bool {
        self.unapplied.is_some()
    }

    /// Makes sure that we hear when the peer has applied every frame so far.
    pub fn await_all(&mut self, channel: &Channel) {
        if let Some((_, false)) = self.unapplied {
            self.write_marker(channel);
        }
    }

    /// Whether anything here waits for the peer to read.
    #[inline]
    pub fn is_waiting(&self) -> bool {
        self.short_of_room || !self.receipts.is_empty() || matches!(self.unapplied, Some((_, true)))
    }

    /// Acts on the frames that have come back, and says whether there were any. Looking costs a
    /// cache miss, so it is only done for a reason.
    #[inline]
    pub fn poll(&mut self, channel: &Channel, sink: &mut dyn Sink) -> Result<bool, Fault> {
        let refused = &channel.ours.flags.refused;
        if (refused.load(Relaxed) != 0 && refused.swap(0, Acquire) != 0) || self.is_waiting() {
            self.reclaim(channel, sink)
        } else {
            Ok(false)
        }
    }

    #[inline(never)]
    fn reclaim(&mut self, channel: &Channel, sink: &mut dyn Sink) -> Result<bool, Fault> {
        let ring = &channel.ours.ring;
        let Some(back) = self.writer.reclaim(ring)? else {
            if self.stall.has_lasted() {
                self.nudge(channel);
            }
            return Ok(false);
        };
        (self.stall, self.short_of_room) = (Stall::default(), false);
        self.unapplied = self.unapplied.filter(|&(number, _)| !back.contains(number));
        // Losses come first, so that a flush among these frames can report them.
        if back.retagged {
            back.numbers()
                .map(|number| Tag(ring.tag(number)))
                .filter(|tag| !tag.is_awaited() && !tag.has_more())
                .filter_map(|tag| tag.verdict().err())
                .for_each(|refusal| sink.lost(refusal));
        }
        while let Some(receipt) = self.receipts.front().filter(|r| back.contains(r.place.number)) {
            let verdict =
                if back.retagged { Tag(ring.tag(receipt.place.number)).verdict() } else { Ok(()) };
            if let (Some(into), Ok(())) = (receipt.read_into, verdict) {
                let answer = ring.body(receipt.place).as_source();
                // Valgrind has not seen the peer write over what we once sent from here.
                valgrind::mark_initialized(answer.address(), answer.len());
                into.land(answer);
            }
            if receipt.ends_operation {
                sink.finished(verdict);
            }
            self.receipts.skip();
        }
        Ok(true)
    }

    /// Wakes the progress thread of a peer whose application has just stopped polling, sooner
    /// than that thread would notice by itself.
    pub fn nudge(&mut self, channel: &Channel) {
        if self.is_waiting() && !self.stall.nudged && channel.is_attended() {
            self.stall.nudged = true;
            channel.ring_bell();
        }
    }
}

#[inline(never)]
fn copy_long(to: Destination<'_>, data: Source<'_>, contest: &mut Contests<SHORTEST_STREAMED>) {
    let (way, timing) = contest.choose(data.len());
    match way {
        Way::Cached => to.copy_from(data),
        Way::Other => to.stream_from(data),
    }
    if let Some(timing) = timing {
        // Plain stores cost what they do only as they leave the processor.
        fence(SeqCst);
        // The reader pays for streaming stores too, if it shares our cache.
        contest.record(timing, data.len(), [2, 3]);
    }
}

/// A run of polls in which no frame came back.
#[derive(Default)]
struct Stall {
    polls: u32,
    since: Option<Instant>,
    nudged: bool,
}

impl Stall {
    const POLLS_PER_CLOCK_READING: u32 = 64;
    const PATIENCE: Duration = Duration::from_micros(100);

    fn has_lasted(&mut self) -> bool {
        self.polls = self.polls.wrapping_add(1);
        self.polls.is_multiple_of(Self::POLLS_PER_CLOCK_READING)
            && self.since.get_or_insert_with(Instant::now).elapsed() > Self::PATIENCE
    }
}
