//! The protocols against a model, over simulated links, under seeded schedules.

mod completion;
mod delivery;
mod rendezvous;

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;

use proptest::prelude::*;

use super::{Engine, Host, Limits};
use crate::Rank;
use crate::error::Fault;
use crate::testing::Arena;
use crate::transport::simulated::{End, News, Simulated};
use crate::transport::{AnyLink, Tripwire};

const RANKS: Rank = 3;
const ARENA: usize = 64 << 10;
const PACKED: usize = 16;
const EAGER: usize = 24;
const UNRECEIVED: usize = 1 << 20;

#[derive(Default)]
struct TestHost {
    dialed: RefCell<Vec<Rank>>,
    news: News,
    dozing: Cell<bool>,
}

impl Host for TestHost {
    fn connect(&self, peer: Rank) {
        self.dialed.borrow_mut().push(peer);
    }

    fn hang_up(&self, peer: Rank) {
        panic!("rank {peer} broke the protocol");
    }

    fn poll(&self, news: &mut dyn FnMut(Rank)) {
        std::mem::take(&mut *self.news.lock()).into_iter().for_each(news);
    }

    fn is_dozing(&self) -> bool {
        self.dozing.get()
    }

    fn rouse(&self) {
        self.dozing.set(false);
    }

    fn changed(&self, _: bool) {}
}

/// What varies from one job to the next.
#[derive(Clone, Copy, Debug)]
struct Setting {
    seed: u64,
    capacity: usize,
    max_rd: [u32; RANKS as usize],
}

fn settings(max_rd: impl Strategy<Value = u32> + Clone) -> impl Strategy<Value = Setting> {
    (any::<u64>(), 1..6_usize, prop::array::uniform3(max_rd))
        .prop_map(|(seed, capacity, max_rd)| Setting { seed, capacity, max_rd })
}

struct Job {
    setting: Setting,
    engines: Vec<Engine<TestHost>>,
    arenas: [Arena; RANKS as usize],
    /// By owner and peer.
    links: BTreeMap<(Rank, Rank), Simulated>,
    dead: Option<Rank>,
    random: fastrand::Rng,
}

impl Job {
    fn new(setting: Setting) -> Self {
        thread_local! {
            static ARENAS: [Arena; RANKS as usize] = std::array::from_fn(|_| Arena::new(ARENA));
        }
        let arenas = ARENAS.with(|arenas| *arenas);
        let engine = |(rank, arena): (Rank, Arena)| {
            arena.reset();
            let limits = Limits {
                id_len: 64,
                eager_len: Some(EAGER),
                packed_len: PACKED,
                requests: setting.max_rd[rank as usize],
                unreceived: UNRECEIVED as u64,
                request_slots: 16,
            };
            Engine::new(rank, limits, setting.max_rd.into(), arena.registry, TestHost::default())
        };
        let engines = (0..).zip(arenas).map(engine).collect();
        let random = fastrand::Rng::with_seed(setting.seed);
        Self { setting, engines, arenas, links: BTreeMap::new(), dead: None, random }
    }

    fn engine(&self, rank: Rank) -> &Engine<TestHost> {
        &self.engines[rank as usize]
    }

    fn arena(&self, rank: Rank) -> Arena {
        self.arenas[rank as usize]
    }

    fn is_alive(&self, rank: Rank) -> bool {
        self.dead != Some(rank)
    }

    fn living(&self) -> Vec<Rank> {
        (0..RANKS).filter(|&rank| self.is_alive(rank)).collect()
    }

    /// One thing that a progress thread might do. No call of the application's is among them.
    fn background_step(&mut self) {
        let rank = self.random.choice(self.living()).unwrap();
        let choice = self.random.u8(..10);
        let engine = self.engine(rank);
        match choice {
            0 => self.answer_calls(rank),
            1 | 2 => _ = engine.tend(),
            3 => {
                engine.host.dozing.set(true);
                engine.unwatch_all();
            }
            4 => engine.host.dozing.set(false),
            _ => _ = engine.progress(),
        }
    }

    fn answer_calls(&mut self, rank: Rank) {
        for peer in self.engine(rank).host.dialed.take() {
            if !self.is_alive(peer) {
                self.engine(rank).detach(peer, Fault::Absent);
            } else if !self.links.contains_key(&(rank, peer)) {
                let end = |rank| End {
                    rank,
                    registry: self.arena(rank).registry,
                    news: self.engine(rank).host.news.clone(),
                };
                let ends = [end(rank), end(peer)];
                let links = Simulated::pair(ends, self.setting.capacity, self.random.u64(..));
                for (pair, link) in [(rank, peer), (peer, rank)].into_iter().zip(links) {
                    self.engine(pair.0).attach(pair.1, AnyLink::Other(Box::new(link.clone())));
                    self.links.insert(pair, link);
                }
            }
        }
    }

    /// Kills `victim`, unless a rank has died already.
    fn kill(&mut self, victim: Rank) {
        if self.dead.is_none() {
            self.dead = Some(victim);
            for (&(_, peer), link) in self.links.range((victim, 0)..(victim, RANKS)) {
                link.die();
                self.engine(peer).detach(victim, Fault::Died);
            }
        }
    }

    /// Runs the progress threads until no link has anything in transit.
    fn settle(&mut self) {
        for _ in 0..100_000 {
            self.living().into_iter().for_each(|rank| self.answer_calls(rank));
            let moved = self.living().iter().any(|&rank| self.engine(rank).progress_thoroughly());
            let in_transit = self.links.iter().any(|(&(owner, peer), link)| {
                self.is_alive(owner) && self.is_alive(peer) && link.is_tripped()
            });
            if !moved && !in_transit {
                return;
            }
            self.background_step();
        }
        panic!("the job never comes to rest");
    }

    /// Checks that nothing is left of a job whose work is done, not even for a probe to visit.
    fn assert_idle(&mut self) {
        self.settle();
        for engine in self.living().into_iter().map(|rank| self.engine(rank)) {
            assert_eq!((engine.remaining(None), engine.unsent()), (0, None));
            (0..20).for_each(|_| assert!(!engine.tend()));
            let visited: Vec<Rank> = engine.active.iter().filter(|&r| self.is_alive(r)).collect();
            assert_eq!(visited, []);
        }
    }
}

#[test]
fn no_short_path_is_open_while_the_progress_thread_dozes() {
    let mut job = Job::new(Setting { seed: 1, capacity: 5, max_rd: [16; RANKS as usize] });
    job.engine(0).transport_to(1).unwrap();
    job.answer_calls(0);
    let (engine, data, to) =
        (job.engine(0), job.arena(0).part(0, 8).as_source(), job.arena(1).remote(0));
    let ids = super::Ids { local: None, remote: Some(super::Id::Value(1)) };
    engine
        .transfer_with_completion(1, (crate::transport::Local::Put(data), true), to, ids)
        .unwrap();
    assert!(engine.try_put(1, (data, true), to, None, 2));
    engine.host.dozing.set(true);
    engine.unwatch_all();
    assert!(!engine.try_put(1, (data, true), to, None, 3));
}
