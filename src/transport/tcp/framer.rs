//! Both halves of the frame protocol on one socket, for a job's link or for an endpoint.

use std::sync::Arc;

use super::incoming::{Incoming, Surroundings};
use super::outgoing::Outgoing;
use super::pool::Pool;
use crate::error::{Fault, Refusal};
use crate::memory::Lender;
use crate::sys::protection;
use crate::sys::stream::Stream;
use crate::transport::{Admission, Local, Operation, Sink};

/// A longer queue in the kernel only pushes itself out of the cache.
const MOST_UNSENT: i32 = 128 << 10;

/// Carries operations over a socket, and lets the peer use what `M` lends.
pub struct Framer<M> {
    pub(super) outgoing: Outgoing<M>,
    pub(super) incoming: Incoming,
}

impl<M: Lender> Framer<M> {
    /// One that shares nothing, and that soon gives up on a peer which leaves its answers unread.
    pub fn for_a_stranger(socket: &Stream, memory: M) -> Self {
        const MOST_FRAGMENTS: usize = 8;
        Self::new(socket, memory, Arc::new(Pool::new()), MOST_FRAGMENTS)
    }

    /// Answers are queued whatever the backlog, until that has more than `flood` fragments.
    pub(super) fn new(socket: &Stream, memory: M, pool: Arc<Pool>, flood: usize) -> Self {
        socket.limit_unsent(MOST_UNSENT);
        Self { outgoing: Outgoing::new(memory, pool, flood), incoming: Incoming::new() }
    }

    /// What the peer may use. Nothing is being copied to or from it while it is borrowed.
    pub fn memory(&mut self) -> &mut M {
        &mut self.outgoing.memory
    }

    /// As [`Link::submit`](crate::transport::Link::submit).
    #[inline]
    pub fn submit(
        &mut self,
        operation: &Operation<'_>,
        socket: &Stream,
    ) -> Result<Admission, Refusal> {
        // Part of the answer is copied by us, and not by the kernel, which would report a fault.
        if let Operation::Transfer { local: Local::Get(into), .. } = operation {
            let start = into.as_source().address();
            if !protection::at_both_ends(start, into.len(), protection::is_writable) {
                return Err(Refusal::Protected);
            }
        }
        Ok(self.outgoing.submit(operation, socket))
    }

    /// As [`Link::poll`](crate::transport::Link::poll), but it says whether anything was sent, and
    /// whether anything was received.
    #[inline]
    pub fn poll(&mut self, socket: &Stream, sink: &mut dyn Sink) -> Result<(bool, bool), Fault> {
        let outgoing = &mut self.outgoing;
        let sent = outgoing.send(socket);
        let mut around = Surroundings { socket, outgoing, sink, delivered: false };
        let received = self.incoming.poll(&mut around);
        let delivered = around.delivered;
        // What the peer had sent is taken before a failure to send is reported.
        let received = match (received, outgoing.failure) {
            (Ok(false) | Err(_), Some(failure)) => return Err(failure),
            (received, _) => received?,
        };
        // The application is likely to answer a record, and the verdict then goes with its answer.
        if received && !outgoing.blocked && (!delivered || outgoing.has_frames()) {
            outgoing.send(socket);
        }
        Ok((sent, received))
    }

    /// As [`Link::flush`](crate::transport::Link::flush).
    pub fn flush(&mut self, socket: &Stream) -> bool {
        self.outgoing.flush(socket)
    }

    /// Whether it should be polled once the socket has room.
    pub fn is_busy(&self) -> bool {
        self.outgoing.is_busy()
    }
}

#[cfg(test)]
mod tests {
    use zerocopy::IntoBytes;

    use super::super::frame::{Header, Kind};
    use super::*;
    use crate::fuzzing::Victim;
    use crate::memory::Remote;
    use crate::transport::bench::Reports;

    #[test]
    fn a_get_cannot_succeed_without_its_data() {
        let (victim, [ours, theirs], mut sink) =
            (Victim::new(), Stream::pair(), Reports::default());
        let mut framer = Framer::for_a_stranger(&ours, victim.registry);
        let (local, remote) = (Local::Get(victim.part(8)), Remote::NOWHERE);
        framer.submit(&Operation::Transfer { local, remote, record: None }, &ours).unwrap();
        theirs.send(Header::new(Kind::Verdict).with_verdict(Ok(()), 1).as_bytes()).unwrap();
        let outcome = framer.poll(&ours, &mut sink);
        assert_eq!(outcome, Err(Fault::Protocol("it answers a get without the data")));
        assert_eq!(sink.finished, []);
    }

    #[test]
    fn a_peer_that_never_reads_is_dropped_whatever_it_asks_for() {
        for kind in [Kind::AwaitedPut, Kind::Get] {
            let (victim, [ours, theirs]) = (Victim::new(), Stream::pair());
            let mut framer = Framer::for_a_stranger(&ours, victim.registry);
            let outcome = (0..100_000).try_for_each(|_| {
                theirs.send(Header::new(kind).as_bytes()).unwrap();
                framer.poll(&ours, &mut Reports::default()).map(drop)
            });
            assert_eq!(outcome, Err(Fault::Protocol("it never reads its answers")));
        }
    }
}
