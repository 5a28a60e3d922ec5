//! The half of a link that writes: our operations, and the answers to the peer's.

use std::collections::VecDeque;
use std::io;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::frame::{Header, Kind};
use super::landing::Landing;
use super::outbox::Outbox;
use super::pool::Pool;
use super::replies::{MOST_UNANSWERED, Replies};
use crate::error::{Fault, Refusal};
use crate::memory::{Lender, Remote, accessible};
use crate::sys::bytes::{Destination, Source};
use crate::sys::stream::Stream;
use crate::transport::{Admission, Local, Operation, Sink};

/// Up to this length, a copy costs less than a segment of its own.
const LONGEST_COPIED: usize = 2 << 10;

/// An operation is part of a burst if it follows the last this closely, with no poll between.
const BURST_GAP: Duration = Duration::from_micros(10);
const LONGEST_HELD: Duration = Duration::from_micros(200);

/// An operation that the peer has yet to answer.
struct Started {
    /// Where its data goes, if it is a get.
    into: Option<Destination<'static>>,
    /// The count of bytes up to its end.
    end: u64,
}

#[derive(Clone, Copy)]
struct Burst {
    latest: Instant,
    last_sent: Instant,
}

pub struct Outgoing<M> {
    pub memory: M,
    outbox: Outbox,
    replies: Replies,
    started: VecDeque<Started>,
    /// So many of the oldest of those may no longer write to their destinations.
    abandoned: usize,
    /// How many of our puts the peer could still report as lost.
    unawaited: u64,
    burst: Option<Burst>,
    /// The socket has refused some bytes.
    pub blocked: bool,
    /// The count of bytes that a flush waits for. Answers that are added later do not prolong it.
    flush_mark: Option<u64>,
    /// Why nothing more can be sent.
    pub failure: Option<Fault>,
}

impl<M: Lender> Outgoing<M> {
    pub fn new(memory: M, pool: Arc<Pool>) -> Self {
        Self {
            memory,
            outbox: Outbox::new(pool),
            replies: Replies::default(),
            started: VecDeque::new(),
            abandoned: 0,
            unawaited: 0,
            burst: None,
            blocked: false,
            flush_mark: None,
            failure: None,
        }
    }

    #[inline]
    pub fn is_busy(&self) -> bool {
        !self.outbox.is_empty() || !self.replies.is_empty() || self.failure.is_some()
    }

    pub fn has_frames(&self) -> bool {
        !self.outbox.is_empty()
    }

    /// How many bytes have ever been queued for the socket.
    pub fn queued(&self) -> u64 {
        self.outbox.added
    }

    /// How many of those the peer's host has acknowledged.
    pub fn acknowledged(&self, socket: &Stream) -> u64 {
        self.outbox.sent.saturating_sub(socket.unacknowledged().unwrap_or(0))
    }

    #[inline]
    pub fn submit(
        &mut self,
        operation: &Operation<'_>,
        socket: &Stream,
    ) -> Result<Admission, Refusal> {
        // The peer reads the memory of a get only when its socket has room, so what follows waits.
        let follows_get = self.started.back().is_some_and(|last| last.into.is_some());
        let is_get = matches!(operation, Operation::Transfer { local: Local::Get(_), .. });
        if (follows_get && !is_get) || self.started.len() >= MOST_UNANSWERED {
            return Ok(Admission::Full);
        }
        let (kind, data, remote, record) = match *operation {
            Operation::Send(record) => (Kind::Put, Source::EMPTY, Remote::NOWHERE, Some(record)),
            Operation::Packed { data, to, record } => {
                (if record.is_some() { Kind::Put } else { Kind::AwaitedPut }, data, to, record)
            }
            Operation::Transfer { local, remote, record } => {
                (if is_get { Kind::Get } else { Kind::AwaitedPut }, local.bytes(), remote, record)
            }
        };
        let header = Header::new(kind).about(data.len(), remote).with_record(record);
        let (header, copied, in_place, into) = match *operation {
            Operation::Transfer { local: Local::Get(into), .. } => {
                (header, Source::EMPTY, None, Some(into))
            }
            Operation::Transfer { local: Local::Put(data), .. } if data.len() > LONGEST_COPIED => {
                (header.with_trailer(), Source::EMPTY, Some(data), None)
            }
            _ => (header, data, None, None),
        };
        let body = record.map_or(Source::EMPTY, |record| record.body);
        if !self.make_room(body.len() + copied.len()) {
            return Ok(Admission::Full);
        }
        // The kernel would notice too, but only after the target had been sent part of the put.
        if let Operation::Transfer { local: Local::Put(data), .. } = *operation {
            accessible::check_read(data)?;
        }
        self.outbox.pack(&header, [body, copied]);
        in_place.into_iter().for_each(|data| self.outbox.add_source(data));
        match kind {
            Kind::Put => self.unawaited += u64::from(!data.is_empty()),
            _ => self.started.push_back(Started { into, end: self.outbox.added }),
        }
        self.send_unless_in_burst(socket);
        Ok(if kind == Kind::Put { Admission::Finished } else { Admission::Started })
    }

    /// Whatever is owed goes first, in the same system call.
    #[inline]
    fn make_room(&mut self, len: usize) -> bool {
        self.replies.pack_into(&mut self.outbox) && self.outbox.make_room(len)
    }

    /// The first operation of a burst leaves at once. The rest share a system call, at the next
    /// poll if not before.
    #[inline]
    fn send_unless_in_burst(&mut self, socket: &Stream) {
        if self.blocked {
            return;
        }
        if let Some(burst) = &mut self.burst {
            let now = Instant::now();
            let goes_on = now - burst.latest < BURST_GAP && now - burst.last_sent < LONGEST_HELD;
            if goes_on && !self.outbox.is_worth_sending() {
                return burst.latest = now;
            }
        }
        self.send(socket);
        let now = Instant::now();
        self.burst = Some(Burst { latest: now, last_sent: now });
    }

    /// Sends what waits, and says whether any of it went.
    pub fn send(&mut self, socket: &Stream) -> bool {
        /// So that other peers get their turn.
        const MOST_CALLS: usize = 4;
        self.burst = None;
        let before = self.outbox.sent;
        for _ in 0..MOST_CALLS {
            self.replies.pack_into(&mut self.outbox);
            if self.outbox.is_empty() || self.failure.is_some() {
                break;
            }
            let sent = self.outbox.send(socket, &self.memory);
            self.blocked = !matches!(sent, Ok(true));
            match sent {
                Ok(true) => {}
                Ok(false) => break,
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => break,
                Err(error) => self.failure = Some(super::fault_of(error)),
            }
        }
        self.outbox.sent > before
    }

    /// A put of the peer's has ended so.
    #[inline]
    pub fn answer_put(&mut self, kind: Kind, verdict: Result<(), Refusal>) -> Result<(), Fault> {
        match (kind, verdict) {
            (Kind::Put, Ok(())) => {}
            (Kind::Put, Err(refusal)) => self.replies.add_lost(refusal),
            _ => return self.replies.add_verdict(verdict),
        }
        Ok(())
    }

    pub fn answer_get(&mut self, from: Remote, len: u64) -> Result<(), Fault> {
        match self.memory.read(from, len, accessible::check_read).and_then(|checked| checked) {
            Ok(()) => self.replies.add_data(from, len as usize)?,
            refused => self.replies.add_verdict(refused)?,
        }
        // It should leave with this poll, and not wait for the application's next call.
        self.replies.pack_into(&mut self.outbox);
        Ok(())
    }

    fn oldest(&self) -> Result<&Started, Fault> {
        let sent = self.started.front().filter(|oldest| oldest.end <= self.outbox.sent);
        sent.ok_or(Fault::Protocol("it answers an operation that was never sent"))
    }

    /// Where the `len` bytes go that answer our oldest operation.
    pub fn landing_of_answer(&self, len: u64) -> Result<Landing, Fault> {
        let into = self.oldest()?.into.filter(|into| into.len() as u64 == len);
        let into = into.ok_or(Fault::Protocol("it sends data that was not asked for"))?;
        Ok(if self.abandoned > 0 { Landing::ABANDONED } else { Landing::Get(into) })
    }

    /// Has the answers to the gets that have started go nowhere.
    pub fn abandon_gets(&mut self) {
        self.abandoned = self.started.len();
    }

    /// The peer says that it has refused `count` puts that we do not await.
    pub fn hear_of_loss(
        &mut self,
        refusal: Refusal,
        count: u64,
        sink: &mut dyn Sink,
    ) -> Result<(), Fault> {
        let rest = self.unawaited.checked_sub(count);
        self.unawaited = rest.ok_or(Fault::Protocol("it refuses a put that was never sent"))?;
        (0..count).for_each(|_| sink.lost(refusal));
        Ok(())
    }

    /// The peer says that our oldest operation has ended so. A get succeeds only by its data.
    pub fn hear_verdict(
        &mut self,
        verdict: Result<(), Refusal>,
        sink: &mut dyn Sink,
    ) -> Result<(), Fault> {
        if verdict.is_ok() && self.oldest()?.into.is_some() {
            return Err(Fault::Protocol("it answers a get without the data"));
        }
        self.finish(verdict, sink)
    }

    /// Our oldest operation has ended so.
    pub fn finish(
        &mut self,
        outcome: Result<(), Refusal>,
        sink: &mut dyn Sink,
    ) -> Result<(), Fault> {
        self.oldest()?;
        self.started.pop_front();
        self.abandoned = self.abandoned.saturating_sub(1);
        sink.finished(outcome);
        Ok(())
    }

    /// Closing a socket that has unread input discards what the peer's kernel has not acknowledged.
    pub fn flush(&mut self, socket: &Stream) -> bool {
        if self.flush_mark.is_none() && self.make_room(0) {
            self.outbox.pack(&Header::new(Kind::Hurry), [Source::EMPTY; 2]);
            self.flush_mark = Some(self.outbox.added);
        }
        self.send(socket);
        let acknowledged = self.acknowledged(socket);
        self.flush_mark.take_if(|&mut mark| acknowledged >= mark).is_some()
    }

    /// Nobody will poll for a while.
    pub fn rest(&mut self) {
        self.outbox.rest();
    }
}
