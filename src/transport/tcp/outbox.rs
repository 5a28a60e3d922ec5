//! The bytes that wait for the socket: packed ones, and memory that is sent from where it lies.

use std::collections::VecDeque;
use std::io;
use std::ops::Range;
use std::sync::Arc;

use zerocopy::IntoBytes;

use super::frame::Header;
use super::pool::{EAGER, Fragment, LARGEST, Pool};
use crate::error::Refusal;
use crate::memory::{Lender, Remote};
use crate::sys::bytes::Source;
use crate::sys::stream::{MOST_PARTS, Stream};

/// The most fragments that one link holds.
const MOST_FRAGMENTS: usize = 3;

/// How many zeroes one call sends in place of data that cannot be read.
const PADDING: usize = 32 << 10;

enum Segment {
    /// Part of the fragment with this serial number.
    Packed(u64, Range<usize>),
    /// The source of a put. Like the next two, it is followed by a packed trailer.
    Caller(Source<'static>),
    /// Registered memory that the peer has asked for.
    Answer(Remote, usize),
    /// So many zeroes, in place of the rest of either.
    Padding(usize),
}

impl Segment {
    fn len(&self) -> usize {
        match self {
            Self::Packed(_, range) => range.len(),
            Self::Caller(source) => source.len(),
            Self::Answer(_, len) | Self::Padding(len) => *len,
        }
    }

    fn skip(&mut self, count: usize) {
        match self {
            Self::Packed(_, range) => range.start += count,
            Self::Caller(source) => *source = source.split(count).1,
            Self::Answer(from, len) => {
                (from.address, *len) = (from.address + count as u64, *len - count)
            }
            Self::Padding(len) => *len -= count,
        }
    }
}

pub struct Outbox {
    pool: Arc<Pool>,
    segments: VecDeque<Segment>,
    fragments: VecDeque<Fragment>,
    /// The serial number of the first of them.
    first_fragment: u64,
    /// How many bytes have ever been added, and how many the socket has taken.
    pub added: u64,
    pub sent: u64,
}

impl Outbox {
    pub fn new(pool: Arc<Pool>) -> Self {
        let (segments, fragments) = Default::default();
        Self { pool, segments, fragments, first_fragment: 0, added: 0, sent: 0 }
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        self.added == self.sent
    }

    /// Whether there is enough for one system call.
    #[inline]
    pub fn is_worth_sending(&self) -> bool {
        self.fragments.len() > 1
            || self.segments.len() >= MOST_PARTS
            || self.added - self.sent >= 2 * LARGEST as u64
    }

    /// Makes room for a frame with `len` packed bytes besides its header and trailer. Says whether
    /// it could: the outbox may be full, or memory short.
    #[inline]
    pub fn make_room(&mut self, len: usize) -> bool {
        let len = size_of::<Header>() + len + 1;
        self.fragments.back().is_some_and(|last| last.capacity() - last.len() >= len)
            || self.add_fragment()
    }

    #[cold]
    fn add_fragment(&mut self) -> bool {
        let size = if self.fragments.is_empty() { EAGER } else { LARGEST };
        self.fragments.len() < MOST_FRAGMENTS
            && self.pool.take(size).map(|fragment| self.fragments.push_back(fragment)).is_some()
    }

    /// Adds a header, and copies of the two parts that follow it. Room must have been made.
    #[inline]
    pub fn pack(&mut self, header: &Header, parts: [Source<'_>; 2]) {
        self.append(|fragment| {
            fragment.extend_from_slice(header.as_bytes());
            parts.into_iter().for_each(|part| part.append_to(fragment));
        });
    }

    #[inline]
    fn append(&mut self, write: impl FnOnce(&mut Fragment)) {
        let number = self.first_fragment + self.fragments.len() as u64 - 1;
        let fragment = self.fragments.back_mut().expect("room was made");
        let start = fragment.len();
        write(fragment);
        let end = fragment.len();
        self.added += (end - start) as u64;
        match self.segments.back_mut() {
            Some(Segment::Packed(last, range)) if *last == number => range.end = end,
            _ => self.segments.push_back(Segment::Packed(number, start..end)),
        }
    }

    /// Adds the data of the put whose header was just packed, and its trailer.
    pub fn add_source(&mut self, source: Source<'static>) {
        self.add_with_trailer(Segment::Caller(source));
    }

    /// The same for the answer to a get.
    pub fn add_answer(&mut self, from: Remote, len: usize) {
        self.add_with_trailer(Segment::Answer(from, len));
    }

    fn add_with_trailer(&mut self, data: Segment) {
        if data.len() > 0 {
            self.added += data.len() as u64;
            self.segments.push_back(data);
        }
        self.append(|fragment| fragment.push(0));
    }

    /// Offers the socket as much as one call can, and says whether it took all of that.
    pub fn send(&mut self, socket: &Stream, memory: &impl Lender) -> io::Result<bool> {
        let is_fault = |error: &io::Error| error.raw_os_error() == Some(libc::EFAULT);
        let mut count = self.count_for_one_call();
        let (taken, offered) = loop {
            match self.offer(count, socket, memory) {
                Ok(Err(error)) if !is_fault(&error) => return Err(error),
                Ok(Ok(counts)) => break counts,
                // Only a call with one segment shows which cannot be read.
                _ if count > 1 => count = 1,
                Ok(Err(_)) => self.spoil_first(Refusal::Protected)?,
                Err(refusal) => self.spoil_first(refusal)?,
            }
        };
        self.consume(taken);
        Ok(taken == offered)
    }

    /// A call holds one registration open, and so ends before a second answer. Padding goes alone.
    fn count_for_one_call(&self) -> usize {
        let mut answers = 0;
        let fits = |segment: &&Segment| {
            answers += usize::from(matches!(segment, Segment::Answer(..)));
            answers < 2 && !matches!(segment, Segment::Padding(_))
        };
        self.segments.iter().take(MOST_PARTS).take_while(fits).count().max(1)
    }

    /// Offers the first `count` segments, and gives how many bytes were taken and how many offered.
    fn offer(
        &self,
        count: usize,
        socket: &Stream,
        memory: &impl Lender,
    ) -> Result<io::Result<(usize, usize)>, Refusal> {
        static ZEROES: [u8; PADDING] = [0; PADDING];
        let segments = || self.segments.iter().take(count);
        let send_with = |answer: Source<'_>| {
            let bytes = |segment: &Segment| match segment {
                Segment::Packed(number, range) => Source::from(
                    &self.fragments[(number - self.first_fragment) as usize][range.clone()],
                ),
                Segment::Caller(source) => *source,
                Segment::Answer(..) => answer,
                Segment::Padding(len) => Source::from(&ZEROES[..PADDING.min(*len)]),
            };
            let mut offered = 0;
            let mut parts = segments().map(bytes).inspect(|part| offered += part.len());
            socket.send_parts(&mut parts).map(|taken| (taken, offered))
        };
        match segments().find(|segment| matches!(segment, Segment::Answer(..))) {
            Some(&Segment::Answer(from, len)) => memory.read(from, len as u64, send_with),
            _ => Ok(send_with(Source::EMPTY)),
        }
    }

    /// Replaces the first segment with padding, and has its trailer say why.
    #[cold]
    fn spoil_first(&mut self, refusal: Refusal) -> io::Result<()> {
        let (
            Some(data @ (Segment::Caller(_) | Segment::Answer(..))),
            Some(Segment::Packed(number, trailer)),
        ) = (self.segments.front(), self.segments.get(1))
        else {
            return Err(io::Error::from_raw_os_error(libc::EFAULT));
        };
        self.fragments[(number - self.first_fragment) as usize][trailer.start] = refusal as u8;
        self.segments[0] = Segment::Padding(data.len());
        Ok(())
    }

    fn consume(&mut self, mut count: usize) {
        self.sent += count as u64;
        while let Some(first) = self.segments.front_mut().filter(|_| count > 0) {
            let part = count.min(first.len());
            first.skip(part);
            count -= part;
            if first.len() == 0 {
                self.segments.pop_front();
            }
        }
        let in_use = self.segments.iter().find_map(|segment| match segment {
            Segment::Packed(number, _) => Some(*number),
            _ => None,
        });
        while self.fragments.len() > 1 && in_use.is_none_or(|number| number > self.first_fragment) {
            self.pool.give_back(self.fragments.pop_front().expect("there are several"));
            self.first_fragment += 1;
        }
        if in_use.is_none() {
            self.fragments.iter_mut().for_each(Vec::clear);
        }
    }

    /// Gives the last fragment back, if nothing is in it.
    pub fn rest(&mut self) {
        if self.is_empty() {
            self.fragments.drain(..).for_each(|fragment| self.pool.give_back(fragment));
        }
    }
}

impl Drop for Outbox {
    fn drop(&mut self) {
        self.fragments.drain(..).for_each(|fragment| self.pool.give_back(fragment));
    }
}
