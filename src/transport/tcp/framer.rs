//! Both halves of the frame protocol on one socket, for a job's link or for an endpoint.

use std::sync::Arc;

use super::incoming::{Incoming, Surroundings};
use super::outgoing::Outgoing;
use super::pool::Pool;
use crate::error::{Fault, Refusal};
use crate::memory::Lender;
use crate::sys::stream::Stream;
use crate::transport::{Admission, Operation, Sink};

/// A longer queue in the kernel only pushes itself out of the cache.
const MOST_UNSENT: i32 = 128 << 10;

/// Carries operations over a socket, and lets the peer use what `M` lends.
pub struct Framer<M> {
    pub(super) outgoing: Outgoing<M>,
    pub(super) incoming: Incoming,
}

impl<M: Lender> Framer<M> {
    /// One that shares nothing with any other.
    pub fn for_a_stranger(socket: &Stream, memory: M) -> Self {
        Self::new(socket, memory, Arc::new(Pool::new()))
    }

    pub(super) fn new(socket: &Stream, memory: M, pool: Arc<Pool>) -> Self {
        socket.limit_unsent(MOST_UNSENT);
        Self { outgoing: Outgoing::new(memory, pool), incoming: Incoming::new() }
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
        self.outgoing.submit(operation, socket)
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

    /// The sending half of [`poll`](Self::poll), for a caller with no memory for what may arrive.
    pub fn send(&mut self, socket: &Stream) -> bool {
        self.outgoing.send(socket)
    }

    /// Writes nothing more to the destinations of the gets that have started. Each then fails.
    pub fn abandon_gets(&mut self) {
        self.outgoing.abandon_gets();
        self.incoming.abandon_get();
    }

    /// How many bytes have ever been queued for the socket, up to the end of the last operation.
    pub fn queued(&self) -> u64 {
        self.outgoing.queued()
    }

    /// How many of those the peer's host has acknowledged.
    pub fn acknowledged(&self, socket: &Stream) -> u64 {
        self.outgoing.acknowledged(socket)
    }

    /// How many bytes have ever been read from the socket.
    pub fn received(&self) -> u64 {
        self.incoming.received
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
    use rustix::mm::MprotectFlags;
    use zerocopy::IntoBytes;

    use super::super::frame::{Header, Kind};
    use super::*;
    use crate::fuzzing::Victim;
    use crate::memory::{Registry, Remote};
    use crate::testing::{Arena, Guarded, pattern};
    use crate::transport::bench::Reports;
    use crate::transport::{Local, Record};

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
    fn the_last_word_lands_whole_after_the_rest_and_only_if_the_trailer_allows() {
        const LEN: usize = 40_000;
        for (code, cut) in [0, Refusal::Protected as u8]
            .into_iter()
            .flat_map(|code| [1, LEN - 9, LEN - 8, LEN - 3, LEN].map(|cut| (code, cut)))
        {
            let (arena, [ours, theirs]) = (Arena::new(LEN), Stream::pair());
            let (mut framer, mut sink) =
                (Framer::for_a_stranger(&ours, arena.registry), Reports::default());
            let header = Header::new(Kind::AwaitedPut).about(LEN, arena.remote(0));
            let header = header.with_record(Some(Record::quick(1))).with_trailer();
            let data = pattern(1, LEN);
            for part in [header.as_bytes(), &data[..cut], &data[cut..], &[code]] {
                assert_eq!(arena.read(LEN - 8, 8), [0; 8]);
                assert_eq!(theirs.send(part).unwrap(), part.len());
                framer.poll(&ours, &mut sink).unwrap();
            }
            assert_eq!(sink.records.len(), usize::from(code == 0));
            assert_eq!(arena.read(LEN - 8, 8) == [0; 8], code != 0);
            assert_eq!(arena.read(0, LEN) == data, code == 0);
        }
    }

    /// Two framers that face each other, with the memory and the reports of each.
    struct Pair([(Framer<&'static Registry>, Stream, Arena, Reports); 2]);

    impl Pair {
        fn new(len: usize) -> Self {
            Self(Stream::pair().map(|socket| {
                let arena = Arena::new(len);
                (Framer::for_a_stranger(&socket, arena.registry), socket, arena, Reports::default())
            }))
        }

        fn submit(&mut self, end: usize, operation: &Operation<'_>) -> Admission {
            let (framer, socket, ..) = &mut self.0[end];
            framer.submit(operation, socket).unwrap()
        }

        fn poll(&mut self, end: usize) -> bool {
            let (framer, socket, _, reports) = &mut self.0[end];
            framer.poll(socket, reports).unwrap() != (false, false)
        }

        fn settle(&mut self) {
            while self.poll(0) | self.poll(1) {}
        }
    }

    #[test]
    fn a_source_that_becomes_unreadable_fails_its_put_alone() {
        const LEN: usize = 4 << 20;
        let (mut pair, source) = (Pair::new(LEN), Box::leak(Box::new(Guarded::new(LEN))));
        let remote = pair.0[1].2.remote(0);
        for (word, len) in [(1, LEN), (2, LEN / 4)] {
            let (local, record) =
                (Local::Put(source.part(0, len).as_source()), Record::quick(word));
            pair.submit(0, &Operation::Transfer { local, remote, record: Some(record) });
        }
        source.protect(LEN / 2, MprotectFlags::empty());
        pair.settle();
        assert_eq!(pair.0[0].3.finished, [Err(Refusal::Protected), Ok(())]);
        assert_eq!(pair.0[1].3.records, [(2, Vec::new())]);
    }

    #[test]
    fn gets_that_are_abandoned_write_nothing_more_and_fail() {
        const LEN: usize = 4 << 20;
        let mut pair = Pair::new(LEN);
        let (ours, theirs) = (pair.0[0].2, pair.0[1].2);
        theirs.write(0, &vec![1; LEN]);
        let (local, remote) = (Local::Get(ours.part(0, LEN)), theirs.remote(0));
        let get = Operation::Transfer { local, remote, record: None };
        (0..2).for_each(|_| _ = pair.submit(0, &get));
        while ours.read(0, 1) == [0] {
            _ = pair.poll(0) | pair.poll(1);
        }
        pair.0[0].0.abandon_gets();
        ours.write(0, &vec![0; LEN]);
        pair.settle();
        assert!(ours.read(0, LEN) == vec![0; LEN]);
        assert_eq!(pair.0[0].3.finished, [Err(Refusal::Protected); 2]);
    }

    #[test]
    fn refusals_that_cannot_be_sent_yet_take_no_room_and_are_all_reported_before_a_flush() {
        const PUTS: usize = 100_000;
        let mut pair = Pair::new(8);
        let put = |data, record| Operation::Packed { data, to: Remote::NOWHERE, record };
        let refused = put([1][..].into(), Some(Record::quick(1)));
        for operation in std::iter::repeat_n(refused, PUTS).chain([put([][..].into(), None)]) {
            assert_ne!(pair.submit(0, &operation), Admission::Full);
            pair.poll(1);
        }
        assert!(pair.0[1].0.queued() < 1 << 20);
        while pair.0[0].3.finished.is_empty() {
            _ = pair.poll(0) | pair.poll(1);
        }
        assert_eq!((pair.0[0].3.lost.len(), &pair.0[0].3.finished[..]), (PUTS, &[Ok(())][..]));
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
