//! Flushes, the bound on unreceived bytes, and connections that fail and are made again.

use proptest::prelude::*;

use super::{ARENA, Job, PACKED, UNRECEIVED, settings};
use crate::error::{Error, Fault};
use crate::protocol::{Id, Ids, Ledger, Queues, RequestId, Status, Wanted};
use crate::testing::{pattern, seeded};
use crate::transport::Local;

const REMOTE: Queues = Queues { local: false, remote: true };
const LOCAL: Queues = Queues { local: true, remote: false };

impl Job {
    /// A packed put from rank 0 to rank 1, at an offset that its `id` decides.
    fn put(&self, id: u64) {
        let (offset, ids) =
            (id as usize * PACKED, Ids { local: None, remote: Some(Id::Value(id)) });
        let data = Local::Put(self.arena(0).part(offset, PACKED).as_source());
        let to = self.arena(1).remote(offset);
        self.engine(0).transfer_with_completion(1, (data, true), to, ids).unwrap();
    }

    /// Rank 1's oldest remote id.
    fn take_id(&self) -> Option<u64> {
        self.engine(1).probe(None, REMOTE).and_then(|event| event.completion.as_plain())
    }

    /// The path between ranks 0 and 1 fails, and loses what was on its way.
    fn cut(&mut self) {
        self.links[&(0, 1)].lose_everything();
        for (rank, peer) in [(0, 1), (1, 0)] {
            self.engine(rank).detach(peer, Fault::Silent);
            self.links.remove(&(rank, peer));
        }
    }

    /// Receives rank 1's oldest message, if it has one, and gives its length.
    fn receive(&self) -> Option<usize> {
        let message = self.engine(1).peek_message(None)?;
        self.engine(1).receive(message.request, self.arena(1).part(0, ARENA)).unwrap();
        Some(message.size as usize)
    }

    fn is_complete(&self, request: RequestId) -> bool {
        matches!(self.engine(0).test(request, false), Ok(Status::Complete { .. }))
    }
}

proptest! {
    #![proptest_config(seeded(32))]

    #[test]
    fn a_flush_ends_only_when_the_puts_have_landed(
        setting in settings(8..20_u32),
        count in 1..8_u64,
        of_all: bool,
    ) {
        let mut job = Job::new(setting);
        let data = pattern(1, count as usize * PACKED);
        job.arena(0).write(0, &data);
        (0..count).for_each(|id| job.put(id));
        let flush = job.engine(0).post_flush((!of_all).then_some(1)).unwrap();
        while !job.engine(0).reap(flush).unwrap() {
            job.background_step();
        }
        prop_assert_eq!(job.arena(1).read(0, data.len()), data);
        (0..count).for_each(|id| assert_eq!(job.take_id(), Some(id)));
        job.assert_idle();
    }

    #[test]
    fn messages_keep_their_order_and_the_bound_whatever_is_cancelled(
        setting in settings(Just(200)),
        sends in prop::collection::vec((0..ARENA, prop::bool::weighted(0.2)), 40..80),
    ) {
        let mut job = Job::new(setting);
        let mut sent = Vec::new();
        for (len, cancels) in sends {
            let bytes = job.arena(0).part(0, len).as_source();
            sent.push((job.engine(0).send_message(1, bytes).unwrap(), len));
            (0..job.random.usize(..20)).for_each(|_| job.background_step());
            let victim = job.random.usize(..sent.len());
            if cancels && job.engine(0).cancel(sent[victim].0).is_ok() {
                sent.remove(victim);
            }
        }
        for next in 0..sent.len() {
            job.settle();
            let held = sent[next..].iter().filter(|(request, _)| job.is_complete(*request));
            prop_assert!(held.map(|(_, len)| len).sum::<usize>() <= UNRECEIVED + ARENA);
            prop_assert_eq!(job.receive(), Some(sent[next].1));
            prop_assert!(job.engine(0).reap(sent[next].0).unwrap());
        }
        job.assert_idle();
    }

    #[test]
    fn a_failed_connection_reports_its_gap_and_the_next_starts_afresh(
        setting in settings(Just(4)),
        arrived in 0..4_u64,
    ) {
        let mut job = Job::new(setting);
        job.engine(0).transport_to(1).unwrap();
        (0..arrived).for_each(|id| job.put(id));
        job.settle();
        job.put(arrived);
        job.cut();
        let loss = job.engine(0).probe(None, LOCAL).map(|event| event.completion.fault());
        prop_assert_eq!(loss, Some(Some(Fault::Silent)));
        prop_assert!(job.engine(0).check_status(1).is_err());

        // The whole allowance is there again, and the old connection's ids add nothing to it.
        (10..14).for_each(|id| job.put(id));
        job.settle();
        prop_assert_eq!((job.engine(0).check_status(1), job.engine(0).unsent()), (Ok(()), None));
        job.put(14);
        (0..arrived).for_each(|id| assert_eq!(job.take_id(), Some(id)));
        job.settle();
        prop_assert_eq!(job.engine(0).unsent(), Some(1));
        for id in 10..15 {
            job.settle();
            prop_assert_eq!(job.take_id(), Some(id));
        }
        job.assert_idle();
    }

    #[test]
    fn no_offer_of_a_failed_connection_can_be_used(setting in settings(Just(10))) {
        let mut job = Job::new(setting);
        let bytes = |rank| job.arena(rank).part(0, 100).as_source();
        let (offered, source) = (bytes(0), Local::Put(bytes(1)));
        let posts = [1, 2].map(|tag| job.engine(0).post_buffer(1, Ledger::Receive, offered, tag));
        job.settle();
        let wanted = Wanted { ledger: Ledger::Receive, tag: -1, size: None };
        let handle = job.engine(1).take_offer(0, wanted).unwrap().unwrap();
        job.cut();
        job.engine(1).reopen(0);
        prop_assert_eq!(job.engine(1).take_offer(0, wanted), Ok(None));
        job.settle();

        let failed = |peer| Err(Error::Peer { peer, fault: Fault::Silent });
        prop_assert_eq!(job.engine(1).post_transfer(handle, 0, source, 1, 0), failed(0));
        prop_assert_eq!(job.engine(1).send_fin(handle, 0, true), failed(0));
        for post in posts {
            prop_assert_eq!(job.engine(0).reap(post.unwrap()).map(drop), failed(1));
        }
        job.assert_idle();
    }
}
