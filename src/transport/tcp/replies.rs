//! What we owe the peer for its operations, until the outbox has room for it.
//!
//! A link keeps reading while it cannot write, or two that are both full would wait for each other.
//! These few bytes for each operation are all that reading makes it hold.

use std::collections::VecDeque;

use super::frame::{Header, Kind};
use super::outbox::Outbox;
use crate::error::{Fault, Refusal};
use crate::memory::Remote;
use crate::sys::bytes::Source;

/// The most operations that either end may have unanswered.
pub const MOST_UNANSWERED: usize = 512;

enum Reply {
    /// So many operations in a row have ended so.
    Verdict(Result<(), Refusal>, usize),
    /// The data of a get.
    Data(Remote, usize),
}

#[derive(Default)]
pub struct Replies {
    queue: VecDeque<Reply>,
    /// How many operations those answer.
    operations: usize,
    /// The refusals of puts that the peer does not await, each with its count.
    lost: Vec<(Refusal, u64)>,
}

impl Replies {
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.queue.is_empty() && self.lost.is_empty()
    }

    #[inline]
    pub fn add_verdict(&mut self, verdict: Result<(), Refusal>) -> Result<(), Fault> {
        self.count_operation()?;
        match self.queue.back_mut() {
            Some(Reply::Verdict(last, count)) if *last == verdict => *count += 1,
            _ => self.queue.push_back(Reply::Verdict(verdict, 1)),
        }
        Ok(())
    }

    pub fn add_data(&mut self, from: Remote, len: usize) -> Result<(), Fault> {
        self.count_operation().map(|()| self.queue.push_back(Reply::Data(from, len)))
    }

    #[cold]
    pub fn add_lost(&mut self, refusal: Refusal) {
        match self.lost.iter_mut().find(|(kind, _)| *kind == refusal) {
            Some((_, count)) => *count += 1,
            None => self.lost.push((refusal, 1)),
        }
    }

    #[inline]
    fn count_operation(&mut self) -> Result<(), Fault> {
        self.operations += 1;
        let is_allowed = self.operations <= MOST_UNANSWERED;
        is_allowed.then_some(()).ok_or(Fault::Protocol("it never reads its answers"))
    }

    /// Packs as many as there is room for, and says whether that was all.
    #[inline]
    pub fn pack_into(&mut self, outbox: &mut Outbox) -> bool {
        while !self.is_empty() && outbox.make_room(0) {
            self.pack_next(outbox);
        }
        self.is_empty()
    }

    /// Losses go first, so that a flush is answered only after those of the puts before it.
    fn pack_next(&mut self, outbox: &mut Outbox) {
        let mut pack = |header: Header| outbox.pack(&header, [Source::EMPTY; 2]);
        if let Some((refusal, count)) = self.lost.pop() {
            return pack(Header::new(Kind::Lost).with_verdict(Err(refusal), count));
        }
        match self.queue.pop_front() {
            Some(Reply::Verdict(verdict, count)) => {
                pack(Header::new(Kind::Verdict).with_verdict(verdict, count as u64));
                self.operations -= count;
            }
            Some(Reply::Data(from, len)) => {
                pack(Header::new(Kind::Data).about(len, Remote::NOWHERE).with_trailer());
                outbox.add_answer(from, len);
                self.operations -= 1;
            }
            None => {}
        }
    }
}
