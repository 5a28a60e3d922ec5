//! PMIx, which Open MPI's `mpirun` and Slurm's `pmix` plugin offer.

mod library;

use std::net::SocketAddr;
use std::ops::Range;
use std::sync::{Arc, Condvar, Mutex, PoisonError};
use std::time::Duration;
use std::{env, fs};

use self::library::{Failure, Pmix, Process};
use super::check_place;
use crate::Rank;
use crate::bootstrap::{Place, mpi, within};
use crate::error::{Context, SetupError};
use crate::sys::close_on_exec::{self, Inheritable};
use crate::sys::dl::Scope;
use crate::sys::signal_handlers::with_signals_kept;
use crate::sys::{environment, thread};

/// The `ds21` store of PMIx 4.2 loses entries that are only a few bytes long.
const PADDING: [u8; 32] = [0; 32];

/// Whether the environment shows a PMIx server.
pub fn is_offered() -> bool {
    env::var_os("PMIX_NAMESPACE").is_some_and(|name| !name.is_empty())
}

/// A PMIx client, through libpmix.
pub struct Client {
    pmix: Arc<Pmix>,
    me: Process,
    place: Place,
}

impl Client {
    /// Loads libpmix and initializes it.
    pub fn connect(timeout: Duration) -> Result<Self, SetupError> {
        // A static program would load it beside a second C library, and crash in its threads.
        if Scope::all().next().is_none_or(|global| global.address(c"malloc").is_none()) {
            return Err(SetupError::new(
                "the launcher offers PMIx, which a fully static program cannot load: link the C \
                 library dynamically, or use a launcher that speaks PMI-1",
            ));
        }
        let pmix = Arc::new(with_signals_kept(Pmix::load).map_err(|cause| {
            SetupError(format!(
                "the launcher offers PMIx, but {cause}: install libpmix, or add the directory of \
                 the launcher's own to LD_LIBRARY_PATH"
            ))
        })?);
        avoid_broken_store();
        let before = Inheritable::list();
        let greeted = run_with_timeout(&pmix, timeout, |pmix| {
            let me = pmix.init()?;
            Ok((me, pmix.job_size(me)?))
        });
        let (me, size) = greeted.cannot("reach the launcher through PMIx")?;
        mark_server_descriptors(&before);
        Ok(Self { pmix, me, place: check_place(me.rank, size)? })
    }
}

impl super::Store for Client {
    fn place(&self) -> Place {
        self.place
    }

    fn publish(
        &mut self,
        name: &str,
        mine: Option<&[u8]>,
        timeout: Duration,
    ) -> Result<(), SetupError> {
        let (name, padded) = (name.to_owned(), mine.map(|mine| [mine, &PADDING].concat()));
        let published = run_with_timeout(&self.pmix, timeout, move |pmix| {
            padded.iter().try_for_each(|padded| pmix.put(&name, padded))?;
            pmix.fence()
        });
        published.cannot("meet the other ranks through PMIx")
    }

    fn read(
        &mut self,
        name: &str,
        owners: Range<Rank>,
        timeout: Duration,
    ) -> Result<Vec<Vec<u8>>, SetupError> {
        let (me, name) = (self.me, name.to_owned());
        let parts = run_with_timeout(&self.pmix, timeout, move |pmix| {
            owners.map(|owner| pmix.bytes(me.sibling(owner), &name)).collect::<Result<Vec<_>, _>>()
        });
        let unpad = |part: Vec<u8>| {
            part.strip_suffix(&PADDING).map(Vec::from).ok_or_else(|| "an entry is cut short".into())
        };
        parts
            .and_then(|parts| parts.into_iter().map(unpad).collect())
            .cannot("read the other ranks' entries through PMIx")
    }
}

impl super::Client for Client {
    fn finalize(&mut self) {
        self.pmix.finalize();
    }

    fn blocks_mpi_init(&self) -> bool {
        mpi::will_need_pmix_alone()
    }
}

/// The shared-memory store of servers 5.0.0 to 5.0.2 may mix up the keys of different hosts. It is
/// also sized for the first fence, and aborts the server when a later one, such as MPI's, needs
/// more. The client chooses the store, and PMIx's own remedy is this variable.
fn avoid_broken_store() {
    let version = env::var("PMIX_VERSION").unwrap_or_default();
    let release = version.split(|it: char| it.is_ascii_alphabetic()).next();
    if matches!(release, Some("5.0.0" | "5.0.1" | "5.0.2")) && env::var_os("PMIX_MCA_gds").is_none()
    {
        environment::set("PMIX_MCA_gds", "hash");
    }
}

/// Marks as close-on-exec the descriptors that are new since `before` and lead to the server or to
/// its files. Any other new one may be the work of another thread of the program's.
fn mark_server_descriptors(before: &[Inheritable]) {
    let directory = env::var_os("PMIX_SERVER_TMPDIR").and_then(|path| fs::canonicalize(path).ok());
    let servers: Vec<SocketAddr> = env::vars_os()
        .filter(|(name, _)| name.as_encoded_bytes().starts_with(b"PMIX_SERVER_URI"))
        .filter_map(|(_, uri)| uri.to_str()?.rsplit_once("://")?.1.parse().ok())
        .collect();
    close_on_exec::mark(before, |new| {
        new.peer_address().is_some_and(|peer| servers.contains(&peer))
            || directory.as_ref().is_some_and(|directory| new.target.starts_with(directory))
    });
}

/// Runs `calls` on a thread of their own, which is abandoned at the time-out: not every launcher
/// honours one. It takes no signals, and so neither do the threads that PMIx starts from it.
fn run_with_timeout<T: Send + 'static>(
    pmix: &Arc<Pmix>,
    timeout: Duration,
    calls: impl FnOnce(&Pmix) -> Result<T, Failure> + Send + 'static,
) -> Result<T, String> {
    let slot = Arc::new((Mutex::new(None), Condvar::new()));
    let (pmix, shared) = (pmix.clone(), slot.clone());
    let work = move || {
        let outcome = calls(&pmix).map_err(|failure| pmix.explain(&failure));
        *shared.0.lock().unwrap_or_else(PoisonError::into_inner) = Some(outcome);
        shared.1.notify_one();
    };
    let thread = thread::spawn(c"photon-pmix", work).map_err(|error| error.to_string())?;
    let empty = slot.0.lock().unwrap_or_else(PoisonError::into_inner);
    let filled = slot.1.wait_timeout_while(empty, timeout, |outcome| outcome.is_none());
    let outcome = filled.ok().and_then(|(mut outcome, _)| outcome.take());
    let outcome = outcome.ok_or_else(|| format!("no answer {}", within(timeout)))?;
    thread.join();
    outcome
}
