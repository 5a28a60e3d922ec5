//! The half of a link that writes: our operations, and the answers to the peer's.

use std::collections::VecDeque;
use std::io;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::frame::{Header, Kind};
use super::outbox::Outbox;
use super::pool::Pool;
use crate::error::{Fault, Refusal};
use crate::memory::{Lender, Remote};
use crate::sys::bytes::{Destination, Source};
use crate::sys::stream::Stream;
use crate::transport::{Admission, Local, Operation, Record, Sink};

/// Up to this length, a copy costs less than a segment of its own.
const LONGEST_COPIED: usize = 2 << 10;

/// An operation waits while the link has so many unanswered, or so many fragments unsent.
const MOST_STARTED: usize = 512;
const MOST_FRAGMENTS: usize = 2;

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
    pool: Arc<Pool>,
    /// A healthy peer never causes a backlog of so many fragments.
    flood: usize,
    outbox: Outbox,
    started: VecDeque<Started>,
    /// Puts that have landed here, and are not yet in a verdict.
    landed: u64,
    burst: Option<Burst>,
    /// The socket has refused some bytes.
    pub blocked: bool,
    /// The count of bytes that a flush waits for. Answers that are added later do not prolong it.
    flush_mark: Option<u64>,
    /// Why nothing more can be sent.
    pub failure: Option<Fault>,
}

impl<M: Lender> Outgoing<M> {
    pub fn new(memory: M, pool: Arc<Pool>, flood: usize) -> Self {
        Self {
            memory,
            pool,
            flood,
            outbox: Outbox::default(),
            started: VecDeque::new(),
            landed: 0,
            burst: None,
            blocked: false,
            flush_mark: None,
            failure: None,
        }
    }

    #[inline]
    pub fn is_busy(&self) -> bool {
        !self.outbox.is_empty() || self.landed > 0 || self.failure.is_some()
    }

    pub fn has_frames(&self) -> bool {
        !self.outbox.is_empty()
    }

    #[inline]
    pub fn submit(&mut self, operation: &Operation<'_>, socket: &Stream) -> Admission {
        // The peer reads the memory of a get only when its socket has room, so what follows waits.
        let follows_get = self.started.back().is_some_and(|last| last.into.is_some());
        let is_get = matches!(operation, Operation::Transfer { local: Local::Get(_), .. });
        if (follows_get && !is_get)
            || self.started.len() >= MOST_STARTED
            || self.outbox.fragments() > MOST_FRAGMENTS
        {
            return Admission::Full;
        }
        let (kind, into) = match *operation {
            Operation::Send(record) => {
                (self.put(Kind::Put, Source::EMPTY, Remote::NOWHERE, Some(record)), None)
            }
            Operation::Packed { data, to, record } => (
                self.put(
                    if record.is_some() { Kind::Put } else { Kind::AwaitedPut },
                    data,
                    to,
                    record,
                ),
                None,
            ),
            Operation::Transfer { local: Local::Put(data), remote, record }
                if data.len() <= LONGEST_COPIED =>
            {
                (self.put(Kind::AwaitedPut, data, remote, record), None)
            }
            Operation::Transfer { local: Local::Put(data), remote, record } => {
                let header =
                    Header::new(Kind::AwaitedPut).about(data.len(), remote).with_record(record);
                self.pack(
                    &header,
                    [record.map_or(Source::EMPTY, |record| record.body), Source::EMPTY],
                );
                self.outbox.add_source(data);
                (Kind::AwaitedPut, None)
            }
            Operation::Transfer { local: Local::Get(into), remote, .. } => {
                self.pack(&Header::new(Kind::Get).about(into.len(), remote), [Source::EMPTY; 2]);
                (Kind::Get, Some(into))
            }
        };
        if kind != Kind::Put {
            self.started.push_back(Started { into, end: self.outbox.added });
        }
        self.send_unless_in_burst(socket);
        if kind == Kind::Put { Admission::Finished } else { Admission::Started }
    }

    #[inline]
    fn put(
        &mut self,
        kind: Kind,
        data: Source<'_>,
        to: Remote,
        record: Option<Record<'_>>,
    ) -> Kind {
        let header = Header::new(kind).about(data.len(), to).with_record(record);
        self.pack(&header, [record.map_or(Source::EMPTY, |record| record.body), data]);
        kind
    }

    /// Whatever is owed goes first, in the same system call.
    #[inline]
    fn pack(&mut self, header: &Header, parts: [Source<'_>; 2]) {
        self.pack_verdict();
        self.outbox.pack(header, parts, &self.pool);
    }

    #[inline]
    fn pack_verdict(&mut self) {
        if self.landed > 0 {
            let verdict =
                Header::new(Kind::Verdict).with_verdict(Ok(()), std::mem::take(&mut self.landed));
            self.outbox.pack(&verdict, [Source::EMPTY; 2], &self.pool);
        }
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
        self.pack_verdict();
        let before = self.outbox.sent;
        for _ in 0..MOST_CALLS {
            if self.outbox.is_empty() || self.failure.is_some() {
                break;
            }
            let sent = self.outbox.send(socket, &self.memory, &self.pool);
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
            (_, Ok(())) => {
                self.landed += 1;
                return self.check_flood();
            }
            (Kind::Put, Err(_)) => return self.refuse(Kind::Lost, verdict),
            (_, Err(_)) => return self.refuse(Kind::Verdict, verdict),
        }
        Ok(())
    }

    pub fn answer_get(&mut self, from: Remote, len: u64) -> Result<(), Fault> {
        let header = Header::new(Kind::Data).about(len as usize, Remote::NOWHERE);
        if let Err(refusal) = self.memory.read(from, len, |_| ()) {
            return self.refuse(Kind::Verdict, Err(refusal));
        }
        self.pack(&header, [Source::EMPTY; 2]);
        if len > 0 {
            self.outbox.add_answer(from, len as usize);
        }
        self.check_flood()
    }

    #[cold]
    fn refuse(&mut self, kind: Kind, verdict: Result<(), Refusal>) -> Result<(), Fault> {
        self.pack(&Header::new(kind).with_verdict(verdict, 1), [Source::EMPTY; 2]);
        self.check_flood()
    }

    fn check_flood(&self) -> Result<(), Fault> {
        if self.outbox.fragments() > self.flood {
            Err(Fault::Protocol("it never reads its answers"))
        } else {
            Ok(())
        }
    }

    fn oldest(&self) -> Result<&Started, Fault> {
        let sent = self.started.front().filter(|oldest| oldest.end <= self.outbox.sent);
        sent.ok_or(Fault::Protocol("it answers an operation that was never sent"))
    }

    /// Where the `len` bytes go that answer our oldest operation.
    pub fn destination_of_answer(&self, len: u64) -> Result<Destination<'static>, Fault> {
        let into = self.oldest()?.into.filter(|into| into.len() as u64 == len);
        into.ok_or(Fault::Protocol("it sends data that was not asked for"))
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
        sink.finished(outcome);
        Ok(())
    }

    /// Closing a socket that has unread input discards what the peer's kernel has not acknowledged.
    pub fn flush(&mut self, socket: &Stream) -> bool {
        if self.flush_mark.is_none() {
            self.pack(&Header::new(Kind::Hurry), [Source::EMPTY; 2]);
            self.flush_mark = Some(self.outbox.added);
        }
        self.send(socket);
        let acknowledged = self.outbox.sent.saturating_sub(socket.unacknowledged().unwrap_or(0));
        self.flush_mark.take_if(|&mut mark| acknowledged >= mark).is_some()
    }

    /// Nobody will poll for a while.
    pub fn rest(&mut self) {
        self.outbox.rest(&self.pool);
    }
}
