//! `PHOTON_EXCH_PMI`: the key-value store that a cluster's launcher keeps for its job.
//!
//! A launcher expects each process to initialize PMI once and to finalize it once, and may not
//! accept a second initialization. So the [`session`] outlives `photon_finalize`, and ends at exit.

mod meeting;
pub(crate) mod pmi1;
mod pmix;
mod session;

use std::fs;
use std::ops::Range;
use std::time::Duration;

pub use session::leave_launcher;

use self::meeting::Meeting;
use self::session::Session;
use super::{Exchange, Place, confirm_place, job_step, mpi};
use crate::error::SetupError;
use crate::settings::Settings;
use crate::{Rank, log};

/// The key-value store of a launcher.
pub(crate) trait Store {
    /// Where the launcher has put this process.
    fn place(&self) -> Place;

    /// Stores `mine`, if given, under a `name` that the job has not used before, and waits until
    /// every rank has made this call.
    fn publish(
        &mut self,
        name: &str,
        mine: Option<&[u8]>,
        timeout: Duration,
    ) -> Result<(), SetupError>;

    /// What each of the `owners` has published under `name`.
    fn read(
        &mut self,
        name: &str,
        owners: Range<Rank>,
        timeout: Duration,
    ) -> Result<Vec<Vec<u8>>, SetupError>;
}

/// A connection to the launcher, in one of its protocols.
trait Client: Store + Send {
    /// Finalizes PMI, so that the launcher does not take this process's exit for a crash.
    fn finalize(&mut self);

    /// Whether a later `MPI_Init` would fail while this client exists. It is then finalized at the
    /// end of each start-up, rather than at exit.
    fn blocks_mpi_init(&self) -> bool {
        false
    }
}

/// Whether the environment shows a launcher.
pub(super) fn is_offered() -> bool {
    pmi1::is_offered() || pmix::is_offered()
}

/// Whether the process was started with a launcher's variables, as far as can be seen.
pub(super) fn was_offered_at_exec() -> bool {
    let is_offer = |entry: &[u8]| entry.starts_with(b"PMIX_NAMESPACE=");
    pmi1::is_offered()
        || fs::read("/proc/self/environ")
            .map_or(true, |entries| entries.split(|&byte| byte == 0).any(is_offer))
}

pub(super) fn open(
    claimed: Option<Place>,
    settings: &Settings,
) -> Result<Box<dyn Exchange>, SetupError> {
    if !is_offered() {
        if claimed.is_none() {
            job_step::check_alone()?;
        }
        return Err(SetupError::new(
            "PHOTON_EXCH_PMI finds no launcher (PMI_FD, PMI_PORT and PMIX_NAMESPACE are not set): \
             start the program with mpirun, mpiexec or srun --mpi=pmi2, or use PHOTON_EXCH_TCP \
             and photon-run",
        ));
    }
    // A running MPI is already using the launcher's connection, so the exchange goes through MPI.
    // It may be doing so in another protocol or through its own PMIx.
    let mut exchange = match mpi::world() {
        Ok(world) => world,
        Err(_) => {
            let session = Session::join(|| connect(settings.timeout))?;
            Box::new(Meeting::open(session, session::new_prefix(), settings)?)
        }
    };
    confirm_place(&mut *exchange, claimed, "the launcher's job")?;
    Ok(exchange)
}

/// A launcher that was started by another passes on that one's variables, but not its descriptor.
fn connect(timeout: Duration) -> Result<Box<dyn Client>, SetupError> {
    match pmi1::Address::from_env() {
        Ok(address) => {
            log!(Info, "meeting the other ranks through PMI-1");
            Ok(Box::new(pmi1::Client::connect(address, timeout)?))
        }
        Err(_) if pmix::is_offered() => {
            log!(Info, "meeting the other ranks through PMIx");
            Ok(Box::new(pmix::Client::connect(timeout)?))
        }
        Err(error) => Err(error),
    }
}

/// Checks what a launcher says, before anything is sized by it.
fn check_place(rank: Rank, size: u32) -> Result<Place, SetupError> {
    if rank < size && size <= crate::MOST_RANKS {
        Ok(Place { rank, size })
    } else {
        Err(SetupError(format!("the launcher calls this process rank {rank} of {size}")))
    }
}
