//! Jobs whose ranks are threads of this process.

use std::sync::{Arc, mpsc};
use std::time::Duration;
use std::{panic, thread};

use parking_lot::{Condvar, Mutex};

use super::Arena;
use crate::Rank;
use crate::bootstrap::{Exchange, Place};
use crate::error::SetupError;
use crate::job::{Config, Job, Limits};
use crate::memory::Registry;
use crate::settings::{Preferences, Settings, TransportKind};

/// How long a test may take, even under a sanitizer on a busy machine.
pub const DEADLINE: Duration = Duration::from_secs(60);

/// The most live requests to one peer. It is low, so that credits run out.
pub const REQUESTS: u32 = 8;

/// The length of each rank's registered memory.
pub const MEMORY: usize = 1 << 20;

/// The blocks of each allgather so far, by rank.
#[derive(Default)]
struct Rounds(Mutex<Vec<Vec<Option<Vec<u8>>>>>, Condvar);

struct InProcess {
    rank: Rank,
    size: u32,
    round: usize,
    rounds: Arc<Rounds>,
}

impl Exchange for InProcess {
    fn place(&self) -> Place {
        Place { rank: self.rank, size: self.size }
    }

    fn allgather(&mut self, mine: &[u8]) -> Result<Vec<u8>, SetupError> {
        let (Rounds(rounds, changed), round) = (&*self.rounds, self.round);
        let mut rounds = rounds.lock();
        if rounds.len() == round {
            rounds.push(vec![None; self.size as usize]);
        }
        rounds[round][self.rank as usize] = Some(mine.to_vec());
        changed.notify_all();
        changed.wait_while_for(&mut rounds, |it| it[round].contains(&None), DEADLINE);
        self.round += 1;
        let blocks = Option::<Vec<_>>::from_iter(rounds[round].iter().cloned());
        blocks.map(|it| it.concat()).ok_or(SetupError::new("a rank is missing"))
    }
}

/// Runs `body` on a thread for each index below `count`. It fails as soon as one of them does, or at
/// the deadline, and leaves the others behind.
pub fn on_threads<T: Send + 'static>(
    count: u32,
    body: impl Fn(u32) -> T + Send + Sync + 'static,
) -> Vec<T> {
    let (body, (report, reports)) = (Arc::new(body), mpsc::channel());
    let threads = Vec::from_iter((0..count).map(|index| {
        let (body, report) = (body.clone(), report.clone());
        thread::spawn(move || {
            let outcome = panic::catch_unwind(panic::AssertUnwindSafe(|| body(index)));
            let _ = report.send(outcome.is_ok());
            outcome.ok()
        })
    }));
    for _ in 0..count {
        assert!(reports.recv_timeout(DEADLINE).expect("a thread is stuck"), "a thread has failed");
    }
    threads.into_iter().flat_map(|thread| thread.join().unwrap()).collect()
}

/// Starts one rank of a job that uses one `transport`.
pub fn join(
    exchange: &mut dyn Exchange,
    transport: TransportKind,
    registry: &'static Registry,
) -> Arc<Job> {
    let limits = Limits {
        id_len: 64,
        eager_len: Some(256),
        packed_len: 128,
        requests: REQUESTS,
        unreceived: 1 << 20,
        request_slots: 1 << 10,
    };
    let config = Config { limits, preferences: Preferences::default() };
    let settings = Settings { transports: Some(vec![transport]), ..Settings::default() };
    Job::start(exchange, &settings, Ok(config), registry).unwrap()
}

/// Starts all the ranks of such a job. Gives each, and its registered memory.
pub fn start(size: u32, transport: TransportKind) -> Vec<(Arc<Job>, Arena)> {
    let rounds = Arc::<Rounds>::default();
    on_threads(size, move |rank| {
        let mut exchange = InProcess { rank, size, round: 0, rounds: rounds.clone() };
        let memory = Arena::new(MEMORY);
        (join(&mut exchange, transport, memory.registry), memory)
    })
}
