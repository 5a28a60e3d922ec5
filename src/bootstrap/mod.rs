//! How the ranks of a job find each other before any transport exists.
//!
//! Each method yields an [`Exchange`], which lives only as long as start-up does.

mod agreement;
pub mod external;
mod inheritance;
mod job_step;
mod mpi;
pub(crate) mod pmi;
mod tcp;

use std::ffi::{c_int, c_void};
use std::time::Duration;

pub use agreement::{agree, text_of};
pub use pmi::leave_launcher;

use crate::Rank;
use crate::error::{Context, SetupError};
use crate::settings::Settings;
use crate::sys::{fd, retry};

/// A slow channel among all the ranks of a job.
pub trait Exchange {
    /// This process's rank, and the number of ranks.
    fn place(&self) -> Place;

    /// This process's rank.
    fn rank(&self) -> Rank {
        self.place().rank
    }

    /// The number of ranks.
    fn size(&self) -> u32 {
        self.place().size
    }

    /// Every rank's bytes, in rank order. Collective, and all must give the same number of bytes.
    fn allgather(&mut self, mine: &[u8]) -> Result<Vec<u8>, SetupError>;

    /// What the ranks knew in common beforehand and never sent through this channel.
    fn secret(&self) -> &[u8] {
        &[]
    }

    /// The address of this host by which it has reached the others, if the channel knows.
    fn local_address(&self) -> Option<std::net::IpAddr> {
        None
    }
}

/// A process's rank, and the size of its job.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Place {
    /// Its rank.
    pub rank: Rank,
    /// The number of ranks.
    pub size: u32,
}

/// The kinds of exchange that a config can ask for.
pub enum Method {
    /// The application's own allgather.
    External(external::Callbacks),
    /// `MPI_COMM_WORLD` of the MPI that the application has initialised.
    Mpi,
    /// The key-value store of a cluster's launcher.
    Pmi,
    /// Connections to rank 0 if the environment names it, and otherwise whatever launcher there is.
    Tcp,
}

/// Joins the job. Collective. `claimed` is what the config says, or `None` if its `nproc` is 0.
pub fn open(
    method: Method,
    claimed: Option<Place>,
    settings: &Settings,
) -> Result<Box<dyn Exchange>, SetupError> {
    match method {
        Method::External(callbacks) => external::open(callbacks, claimed),
        Method::Mpi => mpi::open(claimed).inspect(|_| mark_launcher_used()),
        Method::Pmi => through_launcher(claimed, settings),
        Method::Tcp if settings.root.is_some() => through_root(claimed, settings),
        Method::Tcp => match claimed.map(|place| place.size).or(settings.size) {
            // A job of one rank needs nobody, wherever it was started.
            Some(1) => tcp::open(claimed, settings),
            _ if pmi::is_offered() => through_launcher(claimed, settings),
            None if settings.rank.is_none() => without_launcher(settings),
            _ => tcp::open(claimed, settings),
        },
    }
}

type Opened = Result<Box<dyn Exchange>, SetupError>;

fn through_root(claimed: Option<Place>, settings: &Settings) -> Opened {
    if claimed.is_none() {
        inheritance::OWN.check_unused()?;
    }
    tcp::open(claimed, settings).inspect(|_| inheritance::OWN.mark_used())
}

fn through_launcher(claimed: Option<Place>, settings: &Settings) -> Opened {
    if claimed.is_none() && pmi::is_offered() {
        inheritance::LAUNCHERS.check_unused()?;
    }
    if pmi::is_offered() {
        // PMI cannot be initialized twice, so the wait comes first. The job needs at least
        // as many descriptors later.
        retry::wait_for_descriptors(settings.step_deadline(), 4)
            .map_err(fd::explain)
            .cannot("reach the launcher")?;
    }
    let exchange = pmi::open(claimed, settings)?;
    mark_launcher_used();
    match (claimed, settings.size) {
        // One rank of the launcher's has started a whole job, whose ranks all have its variables.
        (None, Some(size @ 2..)) if size != exchange.size() => Err(SetupError(format!(
            "PHOTON_SIZE is {size}, but PMI_FD, PMI_PORT or PMIX_NAMESPACE leads to a job of {}",
            exchange.size()
        ))),
        // An MPI that finds no launcher runs as a job of one, and sets the PMIx variables itself.
        // They then say nothing about whether other ranks exist.
        (None, None) if exchange.size() == 1 && !pmi::was_offered_at_exec() => {
            job_step::check_alone().map(|()| exchange)
        }
        _ => Ok(exchange),
    }
}

fn mark_launcher_used() {
    if pmi::is_offered() {
        inheritance::LAUNCHERS.mark_used();
    }
}

/// A job of one rank, unless the environment shows others. A running MPI may know how to reach
/// them.
fn without_launcher(settings: &Settings) -> Opened {
    match job_step::check_alone() {
        Ok(()) => tcp::open(None, settings),
        Err(error) => mpi::world().ok().filter(|world| world.size() > 1).ok_or(error),
    }
}

/// Fails on every rank if any has claimed another place than it has in `job`. Collective.
fn confirm_place(
    exchange: &mut dyn Exchange,
    claimed: Option<Place>,
    job: &str,
) -> Result<(), SetupError> {
    let actual = exchange.place();
    agree(exchange, check_claim(claimed, actual, job))
}

fn check_claim(claimed: Option<Place>, actual: Place, job: &str) -> Result<(), SetupError> {
    match claimed {
        Some(claimed) if claimed != actual => Err(SetupError(format!(
            "the config has address {} and nproc {}, but this process is rank {} of {} in {job}",
            claimed.rank, claimed.size, actual.rank, actual.size
        ))),
        _ => Ok(()),
    }
}

/// The words that name the time limit in an error message.
fn within(timeout: Duration) -> String {
    format!("within {} s (PHOTON_TIMEOUT)", timeout.as_secs_f64())
}

/// Runs a C allgather that takes a send buffer, a receive buffer and the count per rank.
fn gather_in_c(
    mine: &[u8],
    size: u32,
    allgather: impl FnOnce(*mut c_void, *mut c_void, c_int) -> Result<(), SetupError>,
) -> Result<Vec<u8>, SetupError> {
    let attempt = || format!("gather {} bytes from each of {size} ranks", mine.len());
    let count = c_int::try_from(mine.len()).cannot(attempt())?;
    let total = mine.len().saturating_mul(size as usize);
    let mut all = Vec::new();
    all.try_reserve_exact(total).cannot(attempt())?;
    all.resize(total, 0);
    // The callee gets a mutable pointer, so it gets its own copy.
    let mut copy = mine.to_vec();
    allgather(copy.as_mut_ptr().cast(), all.as_mut_ptr().cast(), count)?;
    Ok(all)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_config_must_match_the_job_or_say_nothing() {
        let place = |rank, size| Place { rank, size };
        let check = |claimed| check_claim(claimed, place(1, 4), "the job");
        assert!(check(None).is_ok());
        assert!(check(Some(place(1, 4))).is_ok());
        assert!(check(Some(place(0, 4))).is_err());
        assert!(check(Some(place(1, 2))).is_err());
    }
}
