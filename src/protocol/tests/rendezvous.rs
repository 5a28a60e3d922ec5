//! Rendezvous: each side of each exchange is a small program, and they run in a seeded order.

use proptest::prelude::*;

use super::{ARENA, EAGER, Job, RANKS, settings};
use crate::Rank;
use crate::error::{Error, Fault};
use crate::memory::Remote;
use crate::protocol::{Class, Id, Ids, Ledger, Queues, RequestId, Status, Wanted};
use crate::sys::bytes::Source;
use crate::testing::{pattern, seeded};
use crate::transport::Local;

const LONGEST: usize = 4 * EAGER;

/// The orders in which programs end a handle.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Ending {
    TestThenFin,
    WaitThenFin,
    FinThenTest,
    FinAndRelease,
}

#[derive(Clone, Copy, Debug)]
struct Plan {
    poster: Rank,
    taker: Rank,
    ledger: Ledger,
    len: usize,
    /// The data moves in two transfers, which meet here.
    split: usize,
    ending: Ending,
}

fn plans(most: usize) -> impl Strategy<Value = Vec<Plan>> {
    use Ending::*;
    let ledger = prop::sample::select(&[Ledger::Send, Ledger::Receive][..]);
    let ending = prop::sample::select(&[TestThenFin, WaitThenFin, FinThenTest, FinAndRelease][..]);
    let plan = (0..RANKS, 0..RANKS, ledger, 0..=LONGEST, any::<usize>(), ending).prop_map(
        |(poster, taker, ledger, len, split, ending)| Plan {
            poster,
            taker,
            ledger,
            len,
            split: split % (len + 1),
            ending,
        },
    );
    prop::collection::vec(plan, 0..most)
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
enum Side {
    #[default]
    Ready,
    Holding(RequestId),
    Done,
}

struct Exchange {
    plan: Plan,
    number: usize,
    poster: Side,
    taker: Side,
}

impl Exchange {
    fn tag(&self) -> i32 {
        self.number as i32
    }

    /// The poster's slot and the taker's.
    fn slots(&self) -> [(Rank, usize); 2] {
        let first = 2 * self.number * LONGEST;
        [(self.plan.poster, first), (self.plan.taker, first + LONGEST)]
    }

    fn source_and_destination(&self) -> [(Rank, usize); 2] {
        let [poster, taker] = self.slots();
        if self.plan.ledger == Ledger::Send { [poster, taker] } else { [taker, poster] }
    }

    fn assert_arrived(&self, job: &Job) {
        let [_, (rank, offset)] = self.source_and_destination();
        assert_eq!(
            job.arena(rank).read(offset, self.plan.len),
            pattern(self.number, self.plan.len)
        );
    }

    fn step_poster(&self, job: &Job) -> Result<Side, Error> {
        let Plan { poster, taker, ledger, len, .. } = self.plan;
        let engine = job.engine(poster);
        let Side::Holding(id) = self.poster else {
            let buffer = job.arena(poster).part(self.slots()[0].1, len).as_source();
            return engine.post_buffer(taker, ledger, buffer, self.tag()).map(Side::Holding);
        };
        match engine.test(id, true)? {
            Status::Pending(Class::Posted) => Ok(self.poster),
            status => {
                let (class, tag, size) = (Class::Posted, self.tag(), len as u64);
                assert_eq!(status, Status::Complete { class, tag, size });
                self.assert_arrived(job);
                assert_eq!(engine.test(id, true), Ok(Status::Unknown));
                Ok(Side::Done)
            }
        }
    }

    fn take(&self, job: &Job) -> Result<Side, Error> {
        let Plan { poster, taker, ledger, len, split, ending } = self.plan;
        let engine = job.engine(taker);
        let wanted = Wanted { ledger, tag: self.tag(), size: Some(len as u64) };
        let Some(id) = engine.take_offer(poster, wanted)? else { return Ok(Side::Ready) };
        let transfer = |(offset, len): (usize, usize)| {
            let bytes = job.arena(taker).part(self.slots()[1].1 + offset, len);
            let local = match ledger {
                Ledger::Send => Local::Get(bytes),
                Ledger::Receive => Local::Put(bytes.as_source()),
            };
            engine.post_transfer(id, poster, local, self.tag(), offset as u64)
        };
        let moved = [(split, len - split), (0, split)].into_iter().try_for_each(transfer);
        if moved.is_err() || ending == Ending::FinAndRelease {
            return engine.send_fin(id, poster, true).and(moved).map(|()| Side::Done);
        }
        if ending == Ending::FinThenTest {
            assert_eq!(engine.send_fin(id, poster, false).is_ok(), job.is_alive(poster));
        }
        Ok(Side::Holding(id))
    }

    fn step_taker(&self, job: &Job) -> Result<Side, Error> {
        let Side::Holding(id) = self.taker else { return self.take(job) };
        let engine = job.engine(self.plan.taker);
        let complete = match self.plan.ending {
            Ending::WaitThenFin => engine.reap(id)?,
            _ => matches!(engine.test(id, true)?, Status::Complete { .. }),
        };
        if !complete {
            return Ok(self.taker);
        }
        self.assert_arrived(job);
        if self.plan.ending != Ending::FinThenTest {
            engine.send_fin(id, self.plan.poster, false)?;
        }
        assert_eq!(engine.test(id, true), Ok(Status::Unknown));
        Ok(Side::Done)
    }

    fn step(&mut self, job: &mut Job) {
        let Plan { poster, taker, .. } = self.plan;
        let posters_turn = job.random.bool();
        let finish = |error| {
            assert!(matches!(error, Error::Peer { peer, .. } if !job.is_alive(peer)), "{error}");
            Side::Done
        };
        if posters_turn && self.poster != Side::Done {
            let stepped = job.is_alive(poster).then(|| self.step_poster(job));
            self.poster = stepped.map_or(Side::Done, |side| side.unwrap_or_else(finish));
        } else if self.taker != Side::Done {
            let stepped = job.is_alive(taker).then(|| self.step_taker(job));
            self.taker = stepped.map_or(Side::Done, |side| side.unwrap_or_else(finish));
        }
    }
}

/// Runs the exchanges to their ends, with a death at the given step.
fn run(job: &mut Job, plans: Vec<Plan>, death: Option<(usize, Rank)>) {
    let start = |(number, plan): (usize, Plan)| {
        let exchange = Exchange { plan, number, poster: Side::Ready, taker: Side::Ready };
        let [(rank, offset), _] = exchange.source_and_destination();
        job.arena(rank).write(offset, &pattern(number, plan.len));
        exchange
    };
    let mut running: Vec<Exchange> = plans.into_iter().enumerate().map(start).collect();
    for step in 0..200_000 {
        running.retain(|exchange| (exchange.poster, exchange.taker) != (Side::Done, Side::Done));
        let Some(exchange) = job.random.choice(&mut running) else { return };
        exchange.step(job);
        job.background_step();
        if let Some((_, victim)) = death.filter(|&(when, _)| when == step) {
            job.kill(victim);
        }
    }
    panic!("{:?} never ends", running[0].plan);
}

proptest! {
    #![proptest_config(seeded(300))]

    #[test]
    fn every_exchange_ends_with_its_own_data_or_a_dead_peer(
        setting in settings(Just(1000)),
        plans in plans(ARENA / LONGEST / 8),
        death in prop::option::of((0..1500_usize, 0..RANKS)),
    ) {
        let mut job = Job::new(setting);
        run(&mut job, plans, death);
        job.assert_idle();
    }

    #[test]
    fn ids_that_wait_for_credit_hold_up_no_exchange(setting in settings(Just(20)), plans in plans(8)) {
        let mut job = Job::new(setting);
        let nothing = (Local::Put(Source::EMPTY), true);
        let ids = Ids { local: None, remote: Some(Id::Value(7)) };
        for _ in 0..22 {
            for (from, to) in (0..RANKS).flat_map(|from| (0..RANKS).map(move |to| (from, to))) {
                job.engine(from).transfer_with_completion(to, nothing, Remote::NOWHERE, ids).unwrap();
            }
            job.settle();
        }
        run(&mut job, plans, None);
        prop_assert!(job.engines.iter().all(|engine| engine.unsent().is_some()));
        for rank in (0..RANKS).chain(0..RANKS) {
            while job.engine(rank).probe(None, Queues { local: false, remote: true }).is_some() {}
            job.settle();
        }
        job.assert_idle();
    }

    #[test]
    fn the_fin_of_a_failed_transfer_fails_the_post(setting in settings(Just(10))) {
        let mut job = Job::new(setting);
        let bytes = |rank| job.arena(rank).part(0, 100).as_source();
        let (offered, source) = (bytes(0), Local::Put(bytes(1)));
        let post = job.engine(0).post_buffer(1, Ledger::Receive, offered, 5).unwrap();
        job.settle();
        job.arena(0).reset();
        let wanted = Wanted { ledger: Ledger::Receive, tag: -1, size: None };
        let handle = job.engine(1).take_offer(0, wanted).unwrap().unwrap();
        job.engine(1).post_transfer(handle, 0, source, 5, 0).unwrap();
        job.engine(1).send_fin(handle, 0, false).unwrap();
        job.settle();
        prop_assert!(job.engine(1).test(handle, true).is_err());
        let failed = Err(Error::Peer { peer: 1, fault: Fault::TransferFailed });
        prop_assert_eq!(job.engine(0).reap_any(Class::Posted), Some((post, failed)));
        job.assert_idle();
    }
}
