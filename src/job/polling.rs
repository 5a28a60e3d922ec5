//! What a call does that polls and finds nothing, and the descriptor to sleep on after that.

use std::os::fd::BorrowedFd;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use super::session::{ENDED_REQUESTS, LOCAL_EVENTS, MESSAGES, OFFERS, REMOTE_EVENTS};
use super::{Awaited, Job};
use crate::error::Error;
use crate::log::{self, Level, Stuck};
use crate::rma::Status;

const IDS: Status = LOCAL_EVENTS.union(REMOTE_EVENTS);

/// Tells when the program has polled in vain for long enough to say what for.
#[derive(Default)]
pub struct Polling {
    /// When the program's activity was last measured, and what it was.
    latest: Option<(Instant, u64)>,
    stuck: Stuck,
}

impl Job {
    /// A poll for what is `awaited` has found nothing. Another rank may need this processor to
    /// change that.
    #[inline(always)]
    pub fn found_nothing(&self, awaited: impl FnOnce() -> Awaited) {
        if self.follows_empty_polls.load(Relaxed) {
            self.follow_empty_poll(awaited());
        }
        self.worker.note_empty_poll();
    }

    #[cold]
    #[inline(never)]
    fn follow_empty_poll(&self, awaited: Awaited) {
        if log::enabled(Level::Info) && self.has_polled_in_vain() {
            self.explain(awaited);
        }
        self.worker.refresh_status_fd(match awaited {
            Awaited::Request(..) => ENDED_REQUESTS,
            Awaited::AnyOffer(_) => OFFERS,
            Awaited::Message(_) => MESSAGES,
            _ => IDS,
        });
    }

    /// A descriptor that is readable while an id is queued. Requests that have ended, offers and
    /// messages count too, each from when a poll for that sort first finds nothing.
    pub fn completion_fd(&self) -> Result<BorrowedFd<'_>, Error> {
        let fd = self.worker.status_fd(IDS).map_err(|error| Error::NoDescriptor(error.into()))?;
        self.follows_empty_polls.store(true, Relaxed);
        Ok(fd)
    }

    /// A poll has found what the program was looking for.
    #[inline(always)]
    pub fn found_something(&self) {
        self.worker.crowding.note_success();
    }

    /// True once, when the program has for a long time neither posted nor taken anything.
    #[cold]
    fn has_polled_in_vain(&self) -> bool {
        const PERIOD: Duration = Duration::from_millis(100);
        let Some(mut polling) = self.polling.try_lock() else { return false };
        if polling.latest.is_some_and(|(at, _)| at.elapsed() < PERIOD) {
            return false;
        }
        let reports = self.known_ranks().filter_map(|it| self.report_on(it));
        let activity = reports.map(|report| report.activity()).fold(0, u64::wrapping_add);
        if polling.latest.replace((Instant::now(), activity)).map(|it| it.1) != Some(activity) {
            polling.stuck = Stuck::default();
        }
        polling.stuck.is_due()
    }
}
