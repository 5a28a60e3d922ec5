//! The frames that wait for the socket, and how far the peer's host has acknowledged them.

use std::collections::VecDeque;
use std::{io, iter};

use zerocopy::IntoBytes;

use super::{FRAME_LEN, Prefix};
use crate::sys::bytes::{Destination, Source};
use crate::sys::stream::{MOST_PARTS, Stream};
use crate::transport::Header;

/// The room that is always there, so that frames can leave however short memory gets.
const LEAST_ROOM: usize = FRAME_LEN + size_of::<Prefix>();

/// With so many bytes copied, or twice as many in all, another system call costs little.
const BATCH: usize = 120 << 10;

/// The most [`Position`]s that are kept, and the most bytes between two.
const MOST_CHECKPOINTS: usize = 512;
const CHECKPOINT_GAP: u64 = 16 << 10;

/// A body that is sent from where it lies.
struct InPlace {
    /// It follows so many of the copied bytes.
    after: usize,
    bytes: Source<'static>,
    /// How many frames came before its own.
    frame: u64,
}

/// A place between two frames, counted from the start of the connection.
#[derive(Clone, Copy, Default)]
struct Position {
    frames: u64,
    bytes: u64,
}

pub struct Outbox {
    /// Prefixes and short bodies. The socket has taken those before `start`.
    copied: Vec<u8>,
    start: usize,
    in_place: VecDeque<InPlace>,
    end: Position,
    /// How many bytes the socket has ever taken.
    written: u64,
    /// They turn the bytes that the kernel has delivered into a count of frames.
    checkpoints: VecDeque<Position>,
    delivered_frames: u64,
}

impl Outbox {
    pub fn new() -> Self {
        Self {
            copied: Vec::with_capacity(LEAST_ROOM),
            start: 0,
            in_place: VecDeque::new(),
            end: Position::default(),
            written: 0,
            checkpoints: VecDeque::new(),
            delivered_frames: 0,
        }
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        self.written == self.end.bytes
    }

    /// Whether it has enough for one system call, and takes no more until that has been made.
    #[inline]
    pub fn is_full(&self) -> bool {
        self.copied.len() >= BATCH
            || self.in_place.len() >= MOST_PARTS / 2
            || self.end.bytes - self.written >= 2 * BATCH as u64
    }

    /// Adds a frame whose body is `copied` and then `in_place`, unless memory is short.
    #[inline]
    pub fn push(&mut self, header: Header, copied: Source<'_>, in_place: Source<'static>) -> bool {
        let len = copied.len() + in_place.len();
        if !self.push_prefix(header, len, copied.len()) {
            return false;
        }
        copied.append_to(&mut self.copied);
        if !in_place.is_empty() {
            let (after, frame) = (self.copied.len(), self.end.frames);
            self.in_place.push_back(InPlace { after, bytes: in_place, frame });
        }
        self.count_frame(len);
        true
    }

    /// [`push`](Self::push) for a body of `len` bytes that `fill` writes.
    pub fn push_filled(
        &mut self,
        header: Header,
        len: usize,
        fill: impl Fn(Destination<'_>),
    ) -> bool {
        if !self.push_prefix(header, len, len) {
            return false;
        }
        let start = self.copied.len();
        self.copied.resize(start + len, 0);
        fill((&mut self.copied[start..]).into());
        self.count_frame(len);
        true
    }

    /// Begins a frame with a body of `len` bytes, if there is memory for the part that is `copied`.
    #[inline]
    fn push_prefix(&mut self, header: Header, len: usize, copied: usize) -> bool {
        let prefix = Prefix { len: (len as u32).into(), header: header.into() };
        let room = self.copied.try_reserve(size_of::<Prefix>() + copied);
        room.map(|()| self.copied.extend_from_slice(prefix.as_bytes())).is_ok()
    }

    /// Offers the socket a long frame at once, which saves copying all that it takes. The outbox
    /// must be empty. Says whether there was memory for whatever might be left.
    pub fn write_through(&mut self, header: Header, body: &[Source<'_>], socket: &Stream) -> bool {
        let len: usize = body.iter().map(|part| part.len()).sum();
        if self.copied.try_reserve_exact(size_of::<Prefix>() + len).is_err() {
            return false;
        }
        let prefix = Prefix { len: (len as u32).into(), header: header.into() };
        let parts = iter::once(prefix.as_bytes().into()).chain(body.iter().copied());
        // An error shows again when the rest is written.
        let mut taken = socket.send_parts(&mut parts.clone()).unwrap_or(0);
        self.written += taken as u64;
        for part in parts {
            let (sent, rest) = part.split(taken.min(part.len()));
            rest.append_to(&mut self.copied);
            taken -= sent.len();
        }
        self.count_frame(len);
        true
    }

    #[inline]
    fn count_frame(&mut self, len: usize) {
        let before = self.end.bytes;
        self.end.frames += 1;
        self.end.bytes += (size_of::<Prefix>() + len) as u64;
        if before / CHECKPOINT_GAP != self.end.bytes / CHECKPOINT_GAP {
            self.add_checkpoint();
        }
    }

    fn add_checkpoint(&mut self) {
        if self.checkpoints.back().is_none_or(|last| last.frames < self.end.frames) {
            if self.checkpoints.len() == MOST_CHECKPOINTS {
                self.checkpoints.pop_front();
            }
            self.checkpoints.push_back(self.end);
        }
    }

    /// Offers the socket everything, in one call.
    pub fn write(&mut self, socket: &Stream) -> io::Result<()> {
        self.add_checkpoint();
        let mut from = self.start;
        let mut copied_until =
            |end| Source::from(&self.copied[std::mem::replace(&mut from, end)..end]);
        let bodies = self.in_place.iter().map(|body| (body.after, body.bytes));
        let parts = bodies.chain([(self.copied.len(), Source::EMPTY)]);
        let parts = parts.flat_map(|(after, body)| [copied_until(after), body]);
        let taken = socket.send_parts(&mut parts.filter(|part| !part.is_empty()))?;
        self.consume(taken);
        Ok(())
    }

    fn consume(&mut self, mut count: usize) {
        self.written += count as u64;
        while let Some(body) = self.in_place.front_mut().filter(|it| count > it.after - self.start)
        {
            count -= body.after - self.start;
            self.start = body.after;
            let (sent, rest) = body.bytes.split(count.min(body.bytes.len()));
            (body.bytes, count) = (rest, count - sent.len());
            if rest.is_empty() {
                self.in_place.pop_front();
            }
        }
        self.start += count;
        if self.is_empty() {
            self.copied.clear();
            self.start = 0;
        }
    }

    /// See [`Channel::frames_in_use`](crate::transport::Channel::frames_in_use).
    pub fn frames_in_use(&self) -> u64 {
        self.in_place.front().map_or(0, |oldest| self.end.frames - oldest.frame)
    }

    /// How many of the latest frames the peer's host may not have acknowledged. Closing a socket
    /// that has unread input discards those.
    pub fn undelivered(&mut self, socket: &Stream) -> u64 {
        self.add_checkpoint();
        let delivered = self.written.saturating_sub(socket.unacknowledged().unwrap_or(u64::MAX));
        while let Some(passed) = self.checkpoints.pop_front_if(|it| it.bytes <= delivered) {
            self.delivered_frames = passed.frames;
        }
        self.end.frames - self.delivered_frames
    }

    /// Gives back the memory of a past burst.
    pub fn trim(&mut self) {
        if self.is_empty() {
            self.copied.shrink_to(LEAST_ROOM);
        }
    }
}
