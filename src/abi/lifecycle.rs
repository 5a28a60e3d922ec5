//! Joining and leaving a job.

use std::ffi::c_int;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;

use super::arguments::{Out, set_member};
use super::boundary::Call;
use super::config::Config;
use super::process::{LIFECYCLE, REGISTRY, RUNTIME};
use super::types::*;
use crate::error::{Error, SetupError};
use crate::log::Stuck;
use crate::runtime::{self, Runtime};
use crate::settings::Settings;
use crate::sys::{cancellation, fd, gate};
use crate::{bootstrap, log};

/// The holder of [`LIFECYCLE`] is in `photon_finalize`.
static IS_FINALIZING: AtomicBool = AtomicBool::new(false);

/// Returns 1 between `photon_init` and `photon_finalize`, and 0 at any other time.
#[unsafe(no_mangle)]
pub extern "C" fn photon_initialized() -> c_int {
    RUNTIME.is_open().into()
}

/// Joins the job. Every rank must call it. Once they have met, it succeeds on all or on none.
///
/// `cfg` need not outlive the call. If its `nproc` is 0, the rank and the size are learned from
/// the exchange and written to `address` and `nproc`. A second call warns and returns `PHOTON_OK`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn photon_init(cfg: photonConfig) -> c_int {
    let _guards = (cancellation::Disabled::enter(), fd::StandardReserved::enter());
    let call = Call("photon_init");
    let mut started = Ok(());
    let code = call.run(|| {
        let _exclusive = LIFECYCLE.lock();
        if RUNTIME.is_open() {
            log!(Warn, "photon_init: the library is initialized already");
            return Ok(());
        }
        // SAFETY: the caller's config is readable, and writable if its `nproc` is 0.
        let (out, config) = unsafe { (Out::required(cfg, "the config")?, Config::read(cfg)) };
        started = start(&config, out);
        Ok(())
    });
    started.map_or_else(|error| call.fail(&error), |()| code)
}

fn start(config: &Config, out: Out<photon_config_t>) -> Result<(), SetupError> {
    let (settings, valid) = Settings::from_env();
    Stuck::set_timeout(settings.timeout);
    let claimed = config.place()?;
    runtime::check_size(claimed.map(|place| place.size).or(settings.size).unwrap_or(1))?;
    log!(Info, "photon_init waits for the other ranks");
    // A bad setting is the likelier cause of a failed exchange, so it is the one to name.
    let mut exchange = bootstrap::open(config.method()?, claimed, &settings)
        .map_err(|error| valid.clone().err().unwrap_or(error))?;
    RUNTIME.prepare();
    let wishes = valid.and_then(|()| config.wishes(&settings));
    RUNTIME.open(runtime::start(&mut *exchange, &settings, wishes, &REGISTRY)?);
    if claimed.is_none() {
        set_member!(out, address, exchange.rank().cast_signed());
        set_member!(out, nproc, exchange.size().cast_signed());
    }
    Ok(())
}

/// Leaves the job. It is not collective.
///
/// It first sends what was accepted, and passes on its share of the collectives that it has joined,
/// without writing their results. If a peer takes nothing for `PHOTON_TIMEOUT`, it leaves all the
/// same, and returns `PHOTON_ERROR`; `photon_last_error` says how much was left for whom.
///
/// It drops uncollected events and all registrations. Calls that are blocked on other threads
/// return `PHOTON_ERROR_NOINIT`. `photon_init` may be called again afterwards.
#[unsafe(no_mangle)]
pub extern "C" fn photon_finalize() -> c_int {
    let _uncancelled = cancellation::Disabled::enter();
    let call = Call("photon_finalize");
    let mut left = Ok(());
    let code = call.run(|| {
        if gate::is_inside() {
            return Err(Error::Reentered);
        }
        let _exclusive = LIFECYCLE.lock();
        IS_FINALIZING.store(true, SeqCst);
        let outcome = RUNTIME.close(Runtime::evict).map(Runtime::finalize);
        IS_FINALIZING.store(false, SeqCst);
        outcome.map(|outcome| left = outcome).ok_or(Error::NotInitialized)
    });
    let Err(error) = left else { return code };
    error.causes().for_each(|cause| call.print(&cause));
    call.remember(&error);
    PHOTON_ERROR
}

/// Leaves the job as the process exits. From here on, calls find the library not initialized.
pub(super) fn leave_at_exit() {
    match RUNTIME.seal().map(Runtime::exit) {
        Some(Err(error)) => error.causes().for_each(|cause| log!(Error, "at exit, {cause}")),
        // Another thread is sending what is left, and must not be cut short.
        None if IS_FINALIZING.load(SeqCst) => drop(LIFECYCLE.lock()),
        _ => {}
    }
}
