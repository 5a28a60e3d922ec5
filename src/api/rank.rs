//! What a job shares with its regions, which may outlive it, and the two ways of leaving.

use std::mem;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, PoisonError, RwLock};

use super::process::{LIFECYCLE, RANKS, RegistryLease};
use super::{Error, ErrorKind, Result};
use crate::bootstrap::{self, Method};
use crate::error::SetupError;
use crate::job::{self, Config, Job, Limits};
use crate::log;
use crate::log::Stuck;
use crate::settings::Settings;
use crate::sys::lock::Lock;
use crate::sys::{cancellation, fd};

/// One rank. The memory of its pool stays mapped until this is dropped.
pub struct RankState {
    pub job: Arc<Job>,
    /// Declared after the job, which uses it.
    pub registry: RegistryLease,
    has_left: AtomicBool,
    has_left_cleanly: AtomicBool,
    /// Held while leaving, so that an exit does not cut another thread's finalize short.
    leaving: Lock<()>,
    /// Finalizing allows no other call. Borrowing rules out all but the release of a region.
    releases: RwLock<()>,
}

impl RankState {
    /// Joins the job that the environment describes.
    pub fn start() -> Result<Arc<Self>, SetupError> {
        let _guards = (cancellation::Disabled::enter(), fd::StandardReserved::enter());
        let _exclusive = LIFECYCLE.lock();
        let (settings, valid) = Settings::from_env();
        Stuck::set_timeout(settings.timeout);
        job::check_size(settings.size.unwrap_or(1))?;
        log!(Info, "Job::init waits for the other ranks");
        // A bad setting is the likelier cause of a failed exchange, so it is the one to name.
        let mut exchange = bootstrap::open(Method::Tcp, None, &settings)
            .map_err(|error| valid.clone().err().unwrap_or(error))?;
        let limits = Limits { unreceived: settings.max_unreceived, ..Limits::USUAL };
        let config = valid.map(|()| Config { limits, preferences: Default::default() });
        let registry = RegistryLease::take();
        let rank = Arc::new(Self {
            job: Job::start(&mut *exchange, &settings, config, registry.0)?,
            registry,
            has_left: AtomicBool::new(false),
            has_left_cleanly: AtomicBool::new(false),
            leaving: Lock::new(()),
            releases: RwLock::new(()),
        });
        RANKS.add(&rank);
        Ok(rank)
    }

    #[inline]
    pub fn has_left(&self) -> bool {
        self.has_left.load(SeqCst)
    }

    /// Whether it has been finalized with nothing unfinished, so that no transfer uses any memory.
    pub fn has_left_cleanly(&self) -> bool {
        self.has_left_cleanly.load(SeqCst)
    }

    /// Runs the release of a region, which a finalize on another thread waits for.
    pub fn releasing(&self, release: impl FnOnce()) {
        let _shared = self.releases.read().unwrap_or_else(PoisonError::into_inner);
        release();
    }

    /// Leaves the job, unless that has been done. No call but a release may be under way.
    pub fn finalize(self: &Arc<Self>) -> Result<()> {
        let _uncancelled = cancellation::Disabled::enter();
        let _exclusive = self.releases.write().unwrap_or_else(PoisonError::into_inner);
        let _leaving = self.leaving.lock();
        if self.has_left.swap(true, SeqCst) {
            return Ok(());
        }
        let left = self.job.finalize();
        self.has_left_cleanly.store(left.is_ok(), SeqCst);
        RANKS.remove(self);
        left.map_err(|error| {
            if error.is_memory_in_use() {
                // The pool's addresses must never be given to anything else.
                mem::forget(self.clone());
            }
            Error::new(ErrorKind::Undelivered, error)
        })
    }

    pub fn leave_at_exit(&self) {
        let _leaving = self.leaving.lock();
        if !self.has_left.swap(true, SeqCst)
            && let Err(error) = self.job.exit()
        {
            error.causes().for_each(|cause| log!(Error, "at exit, {cause}"));
        }
    }
}
