//! The processor time of the hot paths. `duel.c` measures them between two processes.

use std::hint::black_box;
use std::sync::{Arc, Barrier, Mutex};
use std::{ptr, thread};

use criterion::{BenchmarkId, Criterion, criterion_group, criterion_main};
use photon::abi::types::*;
use photon::abi::*;
use photon::bootstrap::Exchange;
use photon::error::SetupError;
use photon::memory::{Extent, Registry, Remote};
use photon::protocol::{Id, Ids, Limits, Queues};
use photon::runtime::{self, Runtime, Wishes};
use photon::settings::Settings;
use photon::sys::bytes::Destination;
use photon::transport::Local;

/// The calls that involve no peer, through the C interface in a job of one rank.
fn local_calls(criterion: &mut Criterion) {
    const REGION: usize = 64;
    let mut memory = vec![0_u8; 100_001 * REGION];
    let start = memory.as_mut_ptr();
    let region = |index: usize| start.wrapping_add(index * REGION).cast();
    // SAFETY: every pointer is to a live local, or into `memory`, which outlives the job.
    unsafe {
        assert_eq!(photon_init(&mut photon_config_t::default()), PHOTON_OK);
        let (mut flag, mut source, mut id) = (0, 0, photon_cid::default());
        criterion.bench_function("empty probe", |bencher| {
            let (any, none) = (PHOTON_ANY_SOURCE, ptr::null_mut());
            bencher.iter(|| {
                photon_probe_completion(
                    any,
                    &mut flag,
                    none,
                    &mut id,
                    &mut source,
                    None,
                    PHOTON_PROBE_ANY,
                )
            });
        });
        criterion.bench_function("register and unregister", |bencher| {
            bencher.iter(|| {
                photon_register_buffer(region(100_000), 8)
                    | photon_unregister_buffer(region(100_000), 8)
            });
        });
        for count in [10, 100_000] {
            (0..count).for_each(|index| assert_eq!(photon_register_buffer(region(index), 48), 0));
            let (mut random, mut key) = (fastrand::Rng::with_seed(1), ptr::null());
            criterion.bench_function(&format!("key lookup/{count} registrations"), |bencher| {
                bencher
                    .iter(|| photon_get_buffer_private(region(random.usize(..count)), 8, &mut key));
            });
        }
        assert_eq!(photon_finalize(), PHOTON_OK);
    }
}

/// An allgather between two threads.
struct Threads<'a> {
    rank: u32,
    table: &'a (Barrier, Mutex<[Vec<u8>; 2]>),
}

impl Exchange for Threads<'_> {
    fn rank(&self) -> u32 {
        self.rank
    }

    fn size(&self) -> u32 {
        2
    }

    fn allgather(&mut self, mine: &[u8]) -> Result<Vec<u8>, SetupError> {
        let (barrier, parts) = self.table;
        parts.lock().unwrap()[self.rank as usize] = mine.to_vec();
        barrier.wait();
        let all = parts.lock().unwrap().concat();
        barrier.wait();
        Ok(all)
    }
}

fn start_two_ranks(registries: &'static [Registry; 2]) -> [Arc<Runtime>; 2] {
    let limits = Limits {
        id_len: 8,
        eager_len: None,
        packed_len: 128,
        requests: 1 << 20,
        unreceived: 256 << 20,
        request_slots: 1,
    };
    let table = &(Barrier::new(2), Mutex::default());
    let start = move |rank: u32| {
        let exchange = &mut Threads { rank, table };
        let wishes = Wishes { limits, preferences: Default::default() };
        runtime::start(exchange, &Settings::default(), Ok(wishes), &registries[rank as usize])
            .unwrap()
    };
    thread::scope(|scope| {
        [0, 1].map(|rank| scope.spawn(move || start(rank))).map(|t| t.join().unwrap())
    })
}

/// Both ends of a put over shm on one thread, so that no cache line changes processors.
fn puts_over_shm(criterion: &mut Criterion) {
    const LONGEST: usize = 16 << 10;
    static REGISTRIES: [Registry; 2] = [const { Registry::empty() }; 2];
    let [sender, target] = start_two_ranks(&REGISTRIES);
    let [from, to] = [(); 2].map(|()| Destination::from(vec![1; LONGEST].leak()).as_source());
    let extent = Extent::new(to.address() as u64, LONGEST as u64).unwrap();
    // SAFETY: the memory is leaked.
    unsafe { REGISTRIES[1].register(extent) }.unwrap();
    let remote = Remote { address: extent.start, key: REGISTRIES[1].lookup(extent).unwrap().key() };
    let ids = Ids { local: Some(Id::Value(1)), remote: Some(Id::Value(2)) };
    let collect = |rank: &Runtime, local: bool| {
        rank.attend();
        while black_box(rank.engine.probe(None, Queues { local, remote: !local })).is_none() {
            sender.engine.progress();
        }
    };
    for len in [8, 1 << 10, LONGEST] {
        let id = BenchmarkId::new("put and both probes over shm", len);
        criterion.bench_with_input(id, &Local::Put(from.part(0, len)), |bencher, &local| {
            bencher.iter(|| {
                sender.engine.transfer_with_completion(1, (local, true), remote, ids).unwrap();
                collect(&target, false);
                collect(&sender, true);
            });
        });
    }
    sender.finalize();
    target.finalize();
}

criterion_group!(benches, local_calls, puts_over_shm);
criterion_main!(benches);
