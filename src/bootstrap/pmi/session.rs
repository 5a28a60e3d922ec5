//! The process's one connection to its launcher, from the first `photon_init` until exit.

use std::ops::Range;
use std::process;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU32};
use std::time::Duration;

use super::{Client, Store};
use crate::Rank;
use crate::bootstrap::Place;
use crate::error::SetupError;
use crate::sys::lock::Mutex;

/// The first failure is final, since it leaves this rank out of step with the others.
type Connected = Result<Box<dyn Client>, SetupError>;

static SESSION: Mutex<Option<Connected>> = Mutex::new(None);

/// The process that began the session, or 0. The child of a `fork` must leave it alone.
static OWNER: AtomicU32 = AtomicU32::new(0);

/// Whether the process is exiting with a status other than 0.
static FAILING: AtomicBool = AtomicBool::new(false);

/// What the keys of a new start-up begin with, since a key cannot be written twice.
pub fn new_prefix() -> String {
    static STARTS: AtomicU32 = AtomicU32::new(0);
    format!("photon-{}", STARTS.fetch_add(1, Relaxed))
}

/// One start-up's use of the session.
pub struct Session(Place);

impl Session {
    /// Uses the session that exists, or that `connect` begins.
    pub fn join(connect: impl FnOnce() -> Connected) -> Result<Self, SetupError> {
        let me = process::id();
        if OWNER.compare_exchange(0, me, Relaxed, Relaxed).is_err_and(|owner| owner != me) {
            return Err(SetupError::new("the child of a rank cannot join the launcher's job"));
        }
        let mut session = SESSION.lock();
        let client = session.get_or_insert_with(|| {
            watch_exit_status();
            connect()
        });
        client.as_ref().map(|client| Self(client.place())).map_err(Clone::clone)
    }

    fn call<T>(
        &self,
        call: impl FnOnce(&mut dyn Client) -> Result<T, SetupError>,
    ) -> Result<T, SetupError> {
        let mut session = SESSION.lock();
        let client =
            session.as_mut().ok_or_else(|| SetupError::new("the process has left its launcher"))?;
        let outcome = call(&mut **client.as_mut().map_err(|error| error.clone())?);
        outcome.inspect_err(|error| *client = Err(error.clone()))
    }
}

impl Store for Session {
    fn place(&self) -> Place {
        self.0
    }

    fn publish(
        &mut self,
        name: &str,
        mine: Option<&[u8]>,
        timeout: Duration,
    ) -> Result<(), SetupError> {
        self.call(|client| client.publish(name, mine, timeout))
    }

    fn read(
        &mut self,
        name: &str,
        owners: Range<Rank>,
        timeout: Duration,
    ) -> Result<Vec<Vec<u8>>, SetupError> {
        self.call(|client| client.read(name, owners, timeout))
    }
}

/// Ends the session early if MPI needs that. The next [`join`](Self::join) then begins another.
impl Drop for Session {
    fn drop(&mut self) {
        let blocks_mpi_init =
            |client: &mut Connected| client.as_ref().is_ok_and(|c| c.blocks_mpi_init());
        if let Some(Ok(mut client)) = SESSION.lock().take_if(blocks_mpi_init) {
            client.finalize();
        }
    }
}

/// Ends the session, if there is one. A launcher treats an exit without this as a crash, and ends
/// the job. So a rank that exits with an error skips it, or the others might wait for it for ever.
pub fn leave_launcher() {
    if OWNER.load(Relaxed) == process::id()
        && !FAILING.load(Relaxed)
        && let Some(mut session) = SESSION.try_lock()
        && let Some(Ok(mut client)) = session.take()
    {
        client.finalize();
    }
}

/// Only notes the status: the program's own exit handlers may yet need the launcher, for MPI.
#[cfg(target_env = "gnu")]
fn watch_exit_status() {
    use std::ffi::{c_int, c_void};

    unsafe extern "C" {
        fn on_exit(handler: extern "C" fn(c_int, *mut c_void), argument: *mut c_void) -> c_int;
    }
    extern "C" fn note(status: c_int, _: *mut c_void) {
        FAILING.store(status != 0, Relaxed);
    }
    // SAFETY: the handler ignores its argument, and is never unloaded.
    unsafe { on_exit(note, std::ptr::null_mut()) };
}

/// Only glibc tells a handler the status.
#[cfg(not(target_env = "gnu"))]
fn watch_exit_status() {}
