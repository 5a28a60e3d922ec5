//! A connection that a queue pair carries. Its socket tells of the peer's end, and of failures.

use std::io::ErrorKind;
use std::sync::Arc;
use std::time::Duration;

use arrayvec::ArrayVec;

use super::Error;
use super::carrier::{Carrier, Need};
use super::deadline::Deadline;
use super::window::Window;
use crate::error::{Fault, Refusal};
use crate::memory::{Extent, Loan, Permission};
use crate::sys::bytes::Destination;
use crate::sys::stream::Stream;
use crate::transport::control::stream_fault;
use crate::transport::rdma::Solo;
use crate::transport::{Admission, Link, Operation, Record, Sink};

/// On the socket: an answer is overdue, so the receiver should test its queue pair.
const NUDGE: u8 = 0;
/// On the socket: the queue pair has failed. The position up to which records arrived follows.
const FAILED: u8 = 1;

/// Positions count records by about the frames that they fill, and never by more.
fn frames_of(record: &Record<'_>) -> u64 {
    (record.body.len() as u64 >> 11).max(1)
}

/// More frames than a link ever has unacknowledged.
const MOST_IN_TRANSIT: u64 = 144;

/// Counts the records on their way to a sink.
struct Counted<'a>(&'a mut dyn Sink, &'a mut u64);

impl Sink for Counted<'_> {
    fn received(&mut self, record: &Record<'_>) -> Result<(), Fault> {
        *self.1 += frames_of(record);
        self.0.received(record)
    }

    fn finished(&mut self, outcome: Result<(), Refusal>) {
        self.0.finished(outcome);
    }

    fn lost(&mut self, refusal: Refusal) {
        self.0.lost(refusal);
    }
}

/// A failed queue pair does not say which sends had arrived. So each end tells the other over the
/// socket, and only then is the failure reported.
pub struct OverVerbs {
    link: Solo,
    /// An idle queue pair would not tell of the peer's death.
    socket: Arc<Stream>,
    socket_end: Option<Fault>,
    /// The positions after the last records sent and received.
    sent: u64,
    received: u64,
    /// The queue pair's failure, and until when the peer's position is waited for.
    failure: Option<(Fault, Deadline)>,
    /// As much of that position as has come, once the peer has said [`FAILED`].
    their_position: Option<ArrayVec<u8, 8>>,
}

impl OverVerbs {
    pub fn new(link: Solo, socket: Arc<Stream>) -> Self {
        let (socket_end, failure, their_position) = (None, None, None);
        Self { link, socket, socket_end, sent: 0, received: 0, failure, their_position }
    }

    fn their_position(&self) -> Option<u64> {
        self.their_position.as_deref()?.try_into().ok().map(u64::from_le_bytes)
    }

    fn read_socket(&mut self) {
        let mut bytes = [0; 64];
        let len = match self.socket.receive(&mut bytes) {
            Ok(len) => len,
            Err(error) if error.kind() == ErrorKind::WouldBlock => return,
            Err(error) => {
                self.socket_end.get_or_insert(stream_fault(error));
                return;
            }
        };
        for &byte in &bytes[..len] {
            match &mut self.their_position {
                Some(position) => _ = position.try_push(byte),
                None => self.their_position = (byte == FAILED).then(ArrayVec::new),
            }
        }
        if self.their_position.is_none() {
            self.link.test_queue();
        }
    }

    fn fail(&mut self, fault: Fault) {
        /// Without the peer's position, the last messages merely count as undelivered.
        const PATIENCE: Duration = Duration::from_secs(1);
        // A broken socket shows when it is read.
        let _ = self.socket.send(&[&[FAILED][..], &self.received.to_le_bytes()].concat());
        self.failure = Some((fault, Deadline::after(Some(PATIENCE))));
    }
}

impl Carrier for OverVerbs {
    fn submit(&mut self, operation: &Operation<'_>) -> Result<Admission, Refusal> {
        if self.failure.is_some() {
            return Ok(Admission::Full);
        }
        let admission = self.link.link().submit(operation)?;
        if let (Operation::Send(record), Admission::Finished) = (operation, admission) {
            self.sent += frames_of(record);
        }
        Ok(admission)
    }

    fn poll(&mut self, sink: &mut dyn Sink) -> Result<bool, Fault> {
        if let Some((fault, deadline)) = self.failure {
            self.read_socket();
            let has_heard = self.their_position().is_some() || self.socket_end.is_some();
            return if has_heard || deadline.has_passed() { Err(fault) } else { Ok(false) };
        }
        // What the peer had sent is taken before its end is reported.
        match self.link.caught_up().poll(&mut Counted(sink, &mut self.received)) {
            Ok(false) if self.their_position().is_some() => {
                self.fail(Fault::Adapter("the queue pair has failed at the other end"));
            }
            Ok(false) => return self.socket_end.map_or(Ok(false), Err),
            Err(fault @ Fault::Adapter(_)) => self.fail(fault),
            other => return other,
        }
        Ok(true)
    }

    fn flush(&mut self) -> bool {
        self.failure.is_none() && self.link.link().flush()
    }

    fn position(&self) -> u64 {
        self.sent
    }

    fn acknowledged(&mut self) -> u64 {
        let least = self.sent.saturating_sub(MOST_IN_TRANSIT);
        if self.flush() { self.sent } else { self.their_position().unwrap_or(least) }
    }

    fn received(&self) -> u64 {
        self.received
    }

    fn rest(&mut self) -> Need {
        if self.failure.is_some() {
            return Need::Time;
        }
        self.read_socket();
        let has_ended = self.socket_end.is_some() || self.their_position().is_some();
        if self.link.arm() || has_ended { Need::Poll } else { Need::News }
    }

    fn lend(
        &mut self,
        bytes: Destination<'static>,
        permission: Permission,
        _: u32,
    ) -> Result<Option<(Window, Option<Loan>)>, Error> {
        let extent = Extent::new(bytes.as_source().address() as u64, bytes.len() as u64)?;
        let loan = self.link.lend(extent, permission)?;
        let window = Window { offset: extent.start, token: loan.key, length: bytes.len() as u32 };
        Ok(Some((window, Some(loan))))
    }

    /// When a window is revoked in the middle of a read, Soft-RoCE stops the owner's queue pair and
    /// tells neither end. A byte on the socket has the owner look.
    fn nudge(&mut self) {
        // A broken socket shows when it is read.
        let _ = self.socket.send(&[NUDGE]);
    }

    fn take_lent(&mut self) -> bool {
        self.link.take_lent()
    }
}
