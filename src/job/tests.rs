//! Several ranks in one process, over the real wire-up and transports.

use std::sync::{Arc, Barrier};
use std::thread;

use zerocopy::IntoBytes;

use super::{Communicator, Event, Id, Ids, Intent, Job, Ledger, Pattern, Queues, Share, Wanted};
use crate::Rank;
use crate::error::{Error, Fault, Refusal};
use crate::numeric::{Element, Operator};
use crate::rma::{AtomicOp, WordOp};
use crate::settings::TransportKind;
use crate::sys::bytes::{Destination, Source};
use crate::testing::ranks::{self, DEADLINE, MEMORY, REQUESTS};
use crate::testing::{Arena, pattern};
use crate::transport::Local;

/// Packed or eager, in one frame, in several, and long enough for a direct transfer.
const SIZES: [usize; 4] = [8, 1000, 40_000, 200_000];

/// Each rank sends from the first half of its memory, and receives in the second.
const TARGET: usize = MEMORY / 2;

const LOCAL: Queues = Queues { local: true, remote: false };
const REMOTE: Queues = Queues { local: false, remote: true };

/// What one rank's thread works with. The ranks form a ring.
struct Member {
    job: Arc<Job>,
    memory: Arena,
    next: Rank,
    previous: Rank,
    next_memory: Arena,
    barrier: Arc<Barrier>,
}

/// Runs `body` on each rank of a job, and then finalizes, over each transport in turn.
fn on_ranks(size: u32, body: fn(&Member)) {
    for transport in [TransportKind::Shm, TransportKind::Tcp] {
        let (all, barrier) = (ranks::start(size, transport), Arc::new(Barrier::new(size as usize)));
        ranks::on_threads(size, move |rank| {
            let (next, previous) = ((rank + 1) % size, (rank + size - 1) % size);
            let ((job, memory), next_memory) = (all[rank as usize].clone(), all[next as usize].1);
            memory.write(0, &pattern(rank as usize, SIZES[3]));
            barrier.wait();
            let barrier = barrier.clone();
            let member = Member { job, memory, next, previous, next_memory, barrier };
            body(&member);
            assert_eq!(member.job.wait_transport(next), Ok(transport.c_name()));
            member.barrier.wait();
            member.job.finalize().unwrap_or_else(|error| panic!("{error}"));
        });
    }
}

fn both(id: u64) -> Ids<'static> {
    Ids { local: Some(Id::Value(id)), remote: Some(Id::Value(id)) }
}

impl Member {
    fn source(&self, len: usize) -> Source<'static> {
        self.memory.part(0, len).as_source()
    }

    fn target(&self, len: usize) -> Destination<'static> {
        self.memory.part(TARGET, len)
    }

    fn put(&self, len: usize, offset: usize, ids: Ids<'_>) -> Result<(), Error> {
        let to = self.next_memory.remote(offset);
        self.job.put_with_completion(self.next, (self.source(len), false), to, ids)
    }

    fn event(&self, queues: Queues) -> Event {
        self.job.wait_event(None, queues, Some(DEADLINE)).unwrap().expect("no event has come")
    }

    fn id(&self, queues: Queues) -> u64 {
        self.event(queues).completion.into_plain().unwrap()
    }

    /// Checks that the data of `sender` is here, and erases it. Collective.
    fn check_and_erase(&self, sender: Rank, len: usize) {
        assert!(self.memory.read(TARGET, len) == pattern(sender as usize, len), "{len} bytes");
        self.memory.write(TARGET, &vec![0; len]);
        self.barrier.wait();
    }

    fn join(&self, share: Share<'_>) -> Result<(), Error> {
        let request = self.job.intend_collective(Intent::new(Communicator(0), 0, None))?;
        self.job.join_collective(request, |_, _| Ok(share))
    }

    fn broadcast(&self, element: Element, len: usize) -> Result<(), Error> {
        let is_root = self.job.rank() == 0;
        self.join(Share {
            pattern: Pattern::Broadcast { root: 0 },
            is_blocking: true,
            len,
            input: is_root.then(|| self.source(len)),
            output: (!is_root).then(|| self.target(len)),
            element: Some(element),
            operator: None,
        })
    }
}

#[test]
fn the_data_of_a_put_or_a_get_is_there_when_its_id_is() {
    on_ranks(3, |it| {
        for (id, len) in (0..).zip(SIZES) {
            it.put(len, TARGET, both(id)).unwrap();
            assert_eq!((it.id(REMOTE), it.id(LOCAL)), (id, id));
            it.check_and_erase(it.previous, len);
            let (into, from) = ((it.target(len), false), it.next_memory.remote(0));
            it.job.get_with_completion(it.next, into, from, both(id)).unwrap();
            assert_eq!((it.id(LOCAL), it.id(REMOTE)), (id, id));
            it.check_and_erase(it.next, len);
        }
    });
}

#[test]
fn a_sender_stops_when_its_credits_run_out_and_goes_on_when_the_ids_are_probed() {
    on_ranks(2, |it| {
        let mut posted = 0;
        let refusal = loop {
            while it.job.probe(None, LOCAL).is_some() {}
            match it.put(8, TARGET, both(posted)) {
                Ok(()) => posted += 1,
                Err(error) => break error,
            }
            assert!(posted <= 2 * u64::from(REQUESTS), "nothing holds the sender back");
        };
        assert_eq!(refusal, Error::TooManyRequests { peer: it.next, limit: REQUESTS });
        it.barrier.wait();
        thread::scope(|scope| {
            scope.spawn(|| (0..100).for_each(|id| assert_eq!(it.id(REMOTE), id)));
            for id in posted..100 {
                while it.job.remaining(None) >= REQUESTS.into() {
                    it.id(LOCAL);
                }
                it.put(8, TARGET, both(id)).unwrap();
            }
        });
    });
}

#[test]
fn the_ids_of_several_threads_arrive_once_each_and_in_the_order_of_each_thread() {
    const THREADS: u64 = 3;
    const EACH: u64 = 150;
    on_ranks(2, |it| {
        let post = |thread: u64| {
            for number in 0..EACH {
                let len = SIZES[number as usize % 2];
                let ids = || Ids { local: None, ..both(thread * EACH + number) };
                while let Err(error) = it.put(len, TARGET + thread as usize * SIZES[1], ids()) {
                    assert!(matches!(error, Error::TooManyRequests { .. }), "{error}");
                    it.job.poll();
                    thread::yield_now();
                }
            }
        };
        thread::scope(|scope| {
            (0..THREADS).for_each(|thread| _ = scope.spawn(move || post(thread)));
            let mut counts = [0; THREADS as usize];
            for _ in 0..THREADS * EACH {
                let id = it.id(REMOTE);
                assert_eq!(id % EACH, counts[(id / EACH) as usize]);
                counts[(id / EACH) as usize] += 1;
            }
        });
    });
}

#[test]
fn a_flush_shows_that_puts_have_landed_at_a_rank_that_makes_no_call() {
    on_ranks(2, |it| {
        for len in SIZES {
            if it.job.rank() == 0 {
                it.put(len, TARGET, Ids { local: None, ..both(0) }).unwrap();
                it.job.flush(None).unwrap();
            }
            it.barrier.wait();
            if it.job.rank() == 1 {
                // The lock shows ThreadSanitizer an order that the other rank's flush has made.
                drop(crate::rma::Client::worker(&*it.job).lock(0));
                it.check_and_erase(0, len);
            } else {
                it.barrier.wait();
            }
        }
    });
}

#[test]
fn a_put_beyond_its_registration_fails_alone() {
    on_ranks(2, |it| {
        let refused = Fault::Refused(Refusal::OutOfRange);
        match it.put(SIZES[2], MEMORY - SIZES[2] + 1, both(1)) {
            Ok(()) => assert_eq!(it.event(LOCAL).completion.fault(), Some(refused)),
            Err(error) => assert_eq!(error, Error::Peer { peer: it.next, fault: refused }),
        }
        it.put(8, TARGET, both(2)).unwrap();
        assert_eq!((it.id(LOCAL), it.id(REMOTE)), (2, 2));
        assert!(it.memory.read(MEMORY - SIZES[2], SIZES[2]) == [0; SIZES[2]]);
    });
}

#[test]
fn fetches_from_several_threads_each_find_another_value() {
    on_ranks(2, |it| {
        let fetch = |thread: usize| {
            let add = WordOp::new(AtomicOp::Combine(Element::U64, Operator::Sum), [1, 0]).unwrap();
            let target = it.next_memory.remote(TARGET);
            let previous = it.memory.part(TARGET + 8 * thread, 8);
            it.job.wait_request(it.job.fetch(it.next, add, target, previous).unwrap()).unwrap();
            previous.as_source().read::<u64>().unwrap()
        };
        let mut found = thread::scope(|scope| {
            let start = |thread| scope.spawn(move || [thread; 50].map(fetch));
            [1, 2, 3].map(start).map(|thread| thread.join().unwrap()).concat()
        });
        found.sort_unstable();
        assert_eq!(found, Vec::from_iter(0..150));
    });
}

#[test]
fn a_rendezvous_moves_the_data_whichever_end_offers() {
    on_ranks(3, |it| {
        for (tag, len) in (0..).zip(SIZES) {
            let (source, target) = (it.source(len), it.target(len));
            for (ledger, offered, (to, from), local) in [
                (Ledger::Send, source, (it.next, it.previous), Local::Get(target)),
                (Ledger::Receive, target.as_source(), (it.previous, it.next), Local::Put(source)),
            ] {
                let offer = it.job.post_buffer(to, ledger, offered, tag).unwrap();
                let handle = it.job.wait_offer(from, Wanted { ledger, tag, size: None }).unwrap();
                it.job.post_transfer(handle, from, local, tag, 0).unwrap();
                it.job.send_fin(handle, from, false).unwrap();
                it.job.wait_request(handle).unwrap();
                it.job.wait_request(offer).unwrap();
                it.check_and_erase(it.previous, len);
            }
        }
    });
}

#[test]
fn messages_arrive_whole_and_in_order() {
    on_ranks(3, |it| {
        let sends = SIZES.map(|len| it.job.send_message(it.next, it.source(len)).unwrap());
        for len in SIZES {
            let envelope = loop {
                match it.job.peek_message(None) {
                    Some(envelope) => break envelope,
                    None => thread::yield_now(),
                }
            };
            assert_eq!((envelope.sender, envelope.size), (it.previous, len as u64));
            it.job.receive(envelope.request, it.target(len)).unwrap();
            it.check_and_erase(it.previous, len);
        }
        sends.into_iter().for_each(|request| it.job.wait_request(request).unwrap());
    });
}

#[test]
fn an_allreduce_gives_every_rank_the_sum() {
    on_ranks(3, |it| {
        for count in [1, 10_000] {
            let ours = Vec::from_iter((0..count).map(|at| at + u64::from(it.job.rank())));
            let len = size_of_val(&ours[..]);
            let share = Share {
                pattern: Pattern::Allreduce,
                is_blocking: true,
                len,
                input: Some(ours.as_bytes().into()),
                output: Some(it.target(len)),
                element: Some(Element::U64),
                operator: Some(Operator::Sum),
            };
            it.join(share).unwrap();
            let sums = Vec::from_iter((0..count).map(|at| 3 * at + 3));
            assert!(it.memory.read(TARGET, len) == sums.as_bytes());
        }
    });
}

#[test]
fn a_broadcast_with_different_types_of_one_length_fails_unless_one_is_bytes() {
    on_ranks(2, |it| {
        let rank = it.job.rank() as usize;
        for types in
            [[Element::I64; 2], [Element::U8, Element::Double], [Element::I32, Element::U8]]
        {
            it.broadcast(types[rank], 64).unwrap();
            if rank == 1 {
                assert_eq!(it.memory.read(TARGET, 64), pattern(0, 64));
                it.memory.write(TARGET, &[0; 64]);
            }
        }
        // The root only sends, so it need not hear of the mismatch.
        let outcome = it.broadcast([Element::I64, Element::I32][rank], 64);
        if rank == 1 {
            assert!(outcome.unwrap_err().to_string().contains("another count, type"));
            assert_eq!(it.memory.read(TARGET, 64), [0; 64]);
        }
    });
}
