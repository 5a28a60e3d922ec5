//! The bytes that wait for the socket: packed ones, and memory that is sent from where it lies.

use std::collections::VecDeque;
use std::io;
use std::ops::Range;

use zerocopy::IntoBytes;

use super::frame::Header;
use super::pool::{EAGER, Fragment, LARGEST, Pool};
use crate::memory::{Lender, Remote};
use crate::sys::bytes::Source;
use crate::sys::stream::{MOST_PARTS, Stream};

enum Segment {
    /// Part of the fragment with this serial number.
    Packed(u64, Range<usize>),
    /// The source of a put.
    Caller(Source<'static>),
    /// Registered memory that the peer has asked for.
    Answer(Remote, usize),
}

impl Segment {
    fn len(&self) -> usize {
        match self {
            Self::Packed(_, range) => range.len(),
            Self::Caller(source) => source.len(),
            Self::Answer(_, len) => *len,
        }
    }

    fn skip(&mut self, count: usize) {
        match self {
            Self::Packed(_, range) => range.start += count,
            Self::Caller(source) => *source = source.split(count).1,
            Self::Answer(from, len) => {
                (from.address, *len) = (from.address + count as u64, *len - count)
            }
        }
    }
}

#[derive(Default)]
pub struct Outbox {
    segments: VecDeque<Segment>,
    fragments: VecDeque<Fragment>,
    /// The serial number of the first of them.
    first_fragment: u64,
    /// How many bytes have ever been added, and how many the socket has taken.
    pub added: u64,
    pub sent: u64,
}

impl Outbox {
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.added == self.sent
    }

    pub fn fragments(&self) -> usize {
        self.fragments.len()
    }

    /// Whether there is enough for one system call.
    #[inline]
    pub fn is_worth_sending(&self) -> bool {
        self.fragments.len() > 1
            || self.segments.len() >= MOST_PARTS
            || self.added - self.sent >= 2 * LARGEST as u64
    }

    /// Adds a header, and copies of the two parts that follow it.
    #[inline]
    pub fn pack(&mut self, header: &Header, parts: [Source<'_>; 2], pool: &Pool) {
        let len = size_of::<Header>() + parts[0].len() + parts[1].len();
        if self.fragments.back().is_none_or(|last| last.capacity() - last.len() < len) {
            self.add_fragment(pool);
        }
        let number = self.first_fragment + self.fragments.len() as u64 - 1;
        let fragment = self.fragments.back_mut().expect("there is one with room");
        let start = fragment.len();
        fragment.extend_from_slice(header.as_bytes());
        parts.into_iter().for_each(|part| part.append_to(fragment));
        self.added += len as u64;
        match self.segments.back_mut() {
            Some(Segment::Packed(last, range)) if *last == number => range.end += len,
            _ => self.segments.push_back(Segment::Packed(number, start..start + len)),
        }
    }

    #[cold]
    fn add_fragment(&mut self, pool: &Pool) {
        self.fragments.push_back(pool.take(if self.fragments.is_empty() {
            EAGER
        } else {
            LARGEST
        }));
    }

    pub fn add_source(&mut self, source: Source<'static>) {
        self.added += source.len() as u64;
        self.segments.push_back(Segment::Caller(source));
    }

    pub fn add_answer(&mut self, from: Remote, len: usize) {
        self.added += len as u64;
        self.segments.push_back(Segment::Answer(from, len));
    }

    /// Offers the socket as much as one call can, and says whether it took all of that. An answer
    /// whose memory has been released meanwhile gives `EFAULT`, as bad memory of any kind does.
    pub fn send(&mut self, socket: &Stream, memory: &impl Lender, pool: &Pool) -> io::Result<bool> {
        let is_answer = |segment: &Segment| matches!(segment, Segment::Answer(..));
        // Each call holds one registration open.
        let count = self
            .segments
            .iter()
            .take(MOST_PARTS)
            .position(is_answer)
            .map_or(MOST_PARTS, |at| at + 1);
        let send_with = |answer: Source<'_>| {
            let bytes = |segment: &Segment| match segment {
                Segment::Packed(number, range) => Source::from(
                    &self.fragments[(number - self.first_fragment) as usize][range.clone()],
                ),
                Segment::Caller(source) => *source,
                Segment::Answer(..) => answer,
            };
            socket.send_parts(&mut self.segments.iter().take(count).map(bytes))
        };
        let taken = match self.segments.get(count - 1) {
            Some(&Segment::Answer(from, len)) => memory
                .read(from, len as u64, send_with)
                .map_err(|_| io::Error::from_raw_os_error(libc::EFAULT))??,
            _ => send_with(Source::EMPTY)?,
        };
        let offered: usize = self.segments.iter().take(count).map(Segment::len).sum();
        self.consume(taken, pool);
        Ok(taken == offered)
    }

    fn consume(&mut self, mut count: usize, pool: &Pool) {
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
            pool.give_back(self.fragments.pop_front().expect("there are several"));
            self.first_fragment += 1;
        }
        if in_use.is_none() {
            self.fragments.iter_mut().for_each(Vec::clear);
        }
    }

    /// Gives the last fragment back, if nothing is in it.
    pub fn rest(&mut self, pool: &Pool) {
        if self.is_empty() {
            self.fragments.drain(..).for_each(|fragment| pool.give_back(fragment));
        }
    }
}
