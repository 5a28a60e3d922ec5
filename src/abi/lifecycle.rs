//! Joining and leaving a job.

use std::ffi::c_int;
use std::ops::Range;
use std::sync::atomic::AtomicI32;
use std::sync::atomic::Ordering::SeqCst;

use super::arguments::{Out, set_member};
use super::boundary::Call;
use super::config::Config;
use super::process::{JOB, REGISTRY};
use super::types::*;
use crate::api::process::LIFECYCLE;
use crate::error::{Error, SetupError};
use crate::job::{self, Job};
use crate::log::Stuck;
use crate::memory::Extent;
use crate::settings::Settings;
use crate::sys::{cancellation, fd, gate, stack};
use crate::{bootstrap, log, rma};

/// The thread that holds [`LIFECYCLE`] in `photon_finalize`, or 0.
static FINALIZING_THREAD: AtomicI32 = AtomicI32::new(0);

fn this_thread() -> i32 {
    rustix::thread::gettid().as_raw_nonzero().get()
}

/// Returns 1 between `photon_init` and `photon_finalize`, and 0 at any other time.
#[unsafe(no_mangle)]
pub extern "C" fn photon_initialized() -> c_int {
    JOB.is_open().into()
}

/// Joins the job. Every rank must call it. Once they have met, it succeeds on all or on none.
///
/// `cfg` need not outlive the call. If its `nproc` is 0, the rank and the size are learned from
/// the exchange and written to `address` and `nproc`. A second call warns and returns `PHOTON_OK`.
///
/// NULL takes every default, and finds the other ranks through whichever launcher started them.
/// With no launcher, the job has this one rank.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn photon_init(cfg: photonConfig) -> c_int {
    let _guards = (cancellation::Disabled::enter(), fd::StandardReserved::enter());
    let call = Call("photon_init");
    let mut started = Ok(());
    let code = call.run(|| {
        let _exclusive = LIFECYCLE.lock();
        if JOB.is_open() {
            log!(Warn, "photon_init: the library is initialized already");
            return Ok(());
        }
        // SAFETY: the caller's config is null or readable, and writable if its `nproc` is 0.
        let (out, config) = unsafe { (Out::optional(cfg), Config::read_or_default(cfg)) };
        started = start(&config, out);
        Ok(())
    });
    started.map_or_else(|error| call.fail(&error), |()| code)
}

fn start(config: &Config, out: Option<Out<photon_config_t>>) -> Result<(), SetupError> {
    let (settings, valid) = Settings::from_env();
    Stuck::set_timeout(settings.timeout);
    let claimed = config.place()?;
    job::check_size(claimed.map(|place| place.size).or(settings.size).unwrap_or(1))?;
    log!(Info, "photon_init waits for the other ranks");
    // A bad setting is the likelier cause of a failed exchange, so it is the one to name.
    let mut exchange = bootstrap::open(config.method()?, claimed, &settings)
        .map_err(|error| valid.clone().err().unwrap_or(error))?;
    let config_of_job = valid.and_then(|()| config.for_job(&settings));
    JOB.open(Job::start(&mut *exchange, &settings, config_of_job, &REGISTRY)?);
    if let (None, Some(out)) = (claimed, out) {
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
        FINALIZING_THREAD.store(this_thread(), SeqCst);
        let outcome = JOB.close(Job::interrupt_waits).map(|job| job.finalize());
        FINALIZING_THREAD.store(0, SeqCst);
        outcome.map(|outcome| left = outcome).ok_or(Error::NotInitialized)
    });
    let Err(error) = left else { return code };
    error.causes().for_each(|cause| call.print(&cause));
    call.remember(&error);
    PHOTON_ERROR
}

/// Leaves the job as the process exits. From here on, calls find the library not initialized.
pub(super) fn leave_at_exit() {
    // A signal handler that exits from inside a call may have interrupted a lock's holder.
    let may_lock = !gate::is_inside() || rma::is_between_polls();
    match JOB.seal() {
        Some(job) if may_lock => {
            // A buffer in the frame of `main` may be gone, and its place in use for the exit.
            let Range { start, end } = stack::nearby_frames();
            REGISTRY.revoke_overlapping(Extent { start, end });
            if let Err(error) = job.exit() {
                error.causes().for_each(|cause| log!(Error, "at exit, {cause}"));
            }
        }
        Some(job) if !job.settle() => {
            log!(Error, "operations may be lost: a signal handler exits from inside a call");
        }
        // Another thread is sending what is left, and must not be cut short.
        None if ![0, this_thread()].contains(&FINALIZING_THREAD.load(SeqCst)) => {
            drop(LIFECYCLE.lock())
        }
        _ => {}
    }
}
