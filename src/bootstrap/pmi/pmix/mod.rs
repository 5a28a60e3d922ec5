//! PMIx, which Open MPI's `mpirun` and Slurm's `pmix` plugin offer.

mod descriptors;
mod library;

use std::sync::{Arc, mpsc};
use std::time::{Duration, Instant};
use std::{env, thread};

use self::library::{Failure, Pmix, Process};
use super::check_place;
use crate::bootstrap::{Place, mpi, within};
use crate::error::{Context, SetupError};
use crate::sys::signals::AllBlocked;

/// Whether the environment shows a PMIx server.
pub fn is_offered() -> bool {
    env::var_os("PMIX_NAMESPACE").is_some_and(|name| !name.is_empty())
}

/// A conversation through libpmix.
pub struct Client {
    pmix: Arc<Pmix>,
    me: Process,
    place: Place,
}

impl Client {
    /// Greets the launcher.
    pub fn connect(timeout: Duration) -> Result<Self, SetupError> {
        let pmix = Arc::new(Pmix::load().map_err(|cause| {
            SetupError(format!(
                "the launcher offers PMIx, but {cause}: install libpmix, or add the directory of \
                 the launcher's own to LD_LIBRARY_PATH"
            ))
        })?);
        let before = descriptors::open();
        let greeted = run_aside(&pmix, timeout, |pmix| {
            let me = pmix.init()?;
            Ok((me, pmix.job_size(me)?))
        });
        let (me, size) = greeted.cannot("reach the launcher through PMIx")?;
        descriptors::close_on_exec(&before);
        Ok(Self { pmix, me, place: check_place(me.rank, size)? })
    }
}

impl super::Client for Client {
    fn place(&self) -> Place {
        self.place
    }

    fn allgather(
        &mut self,
        name: &str,
        mine: &[u8],
        timeout: Duration,
    ) -> Result<Vec<u8>, SetupError> {
        let (me, size, deadline) = (self.me, self.place.size, Instant::now() + timeout);
        let (name, ours) = (name.to_owned(), mine.to_vec());
        let gathered = run_aside(&self.pmix, timeout, move |pmix| {
            pmix.share(&name, &ours)?;
            (0..size).map(|rank| fetch(pmix, me.sibling(rank), &name, deadline)).collect()
        });
        let parts: Vec<_> = gathered.cannot("meet the other ranks through PMIx")?;
        match parts.iter().position(|part| part.len() != mine.len()) {
            None => Ok(parts.concat()),
            Some(rank) => Err(SetupError(format!("rank {rank} is out of step in start-up"))),
        }
    }

    fn say_farewell(&mut self) {
        self.pmix.finalize();
    }

    fn is_in_the_way(&self) -> bool {
        mpi::will_need_pmix_alone()
    }
}

/// The shared-memory store of PMIx 4 can miss a value just after the fence that brought it.
fn fetch(pmix: &Pmix, owner: Process, name: &str, deadline: Instant) -> Result<Vec<u8>, Failure> {
    const PAUSE: Duration = Duration::from_millis(1);
    loop {
        match pmix.bytes(owner, name) {
            Err(failure) if failure.is_not_found() && Instant::now() < deadline => {
                thread::sleep(PAUSE);
            }
            outcome => return outcome,
        }
    }
}

/// Runs `calls` on a thread of their own, which is abandoned at the time-out: not every launcher
/// honours one. It takes no signals, and so neither do the threads that PMIx starts from it.
fn run_aside<T: Send + 'static>(
    pmix: &Arc<Pmix>,
    timeout: Duration,
    calls: impl FnOnce(&Pmix) -> Result<T, Failure> + Send + 'static,
) -> Result<T, String> {
    let (pmix, (sender, receiver)) = (pmix.clone(), mpsc::channel());
    let blocked = AllBlocked::enter();
    let spawned = thread::Builder::new().name("photon-pmix".into()).spawn(move || {
        // Nobody listens after the time-out.
        let _ = sender.send(calls(&pmix).map_err(|failure| pmix.explain(&failure)));
    });
    drop(blocked);
    let thread = spawned.map_err(|error| error.to_string())?;
    let outcome =
        receiver.recv_timeout(timeout).map_err(|_| format!("no answer {}", within(timeout)))?;
    // It has nothing left to do that could fail.
    let _ = thread.join();
    outcome
}
