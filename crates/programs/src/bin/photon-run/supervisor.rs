//! Passing signals on, noticing the first failure, and ending the job.

use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;
use std::time::{Duration, Instant};

use crate::system::{Received, Signals};
use photon::Rank;
use photon::internals::Context;
use rustix::process::{self, Signal};

use crate::Failure;
use crate::family::Family;
use crate::relay::RunningRelay;
use crate::wait;

/// The signals with which a user asks a program to end.
const ENDING: [Signal; 4] = [Signal::INT, Signal::TERM, Signal::HUP, Signal::QUIT];

/// The time from `SIGTERM` to `SIGKILL`.
const GRACE: Duration = Duration::from_secs(3);

/// The time that the ranks' helpers, such as a filter on their output, get to finish unasked.
const LINGER: Duration = Duration::from_millis(500);

/// The signals that a [`Supervisor`] must receive.
pub fn signals() -> impl Iterator<Item = Signal> {
    let others = [Signal::USR1, Signal::USR2, Signal::TSTP, Signal::CHILD];
    ENDING.into_iter().chain(others)
}

/// Watches over a job whose ranks have been started.
pub struct Supervisor<'a> {
    family: Family,
    signals: &'a Signals,
    failure: Option<Failure>,
    is_asked_to_end: bool,
}

impl<'a> Supervisor<'a> {
    /// Takes over `family`. With a `failure`, the job is ended at once.
    pub fn new(family: Family, signals: &'a Signals, failure: Option<Failure>) -> Self {
        Self { family, signals, failure, is_asked_to_end: false }
    }

    /// Returns when no process of the job is left.
    pub fn see_the_job_out(&mut self) {
        while self.failure.is_none() && self.family.has_ranks() {
            self.attend(None, None);
        }
        if self.failure.is_none() {
            self.until_gone(Some(LINGER), |_| {});
        }
        self.until_gone(Some(GRACE), Family::terminate);
        self.until_gone(None, |family| family.kill());
    }

    /// Waits for the last of the output, which ends with any failure, and gives the exit status.
    pub fn finish(mut self, relay: RunningRelay) -> Result<u8, Failure> {
        relay.finish_with(self.failure.as_ref().map(Failure::line));
        let status = self.failure.as_ref().map(|failure| failure.status);
        // A reader may take as long as it likes, unless the user has asked us to end.
        let mut deadline = None;
        while deadline.is_none_or(|deadline| Instant::now() < deadline) {
            if self.is_asked_to_end {
                deadline.get_or_insert_with(|| Instant::now() + GRACE);
            }
            if self.attend(Some(relay.as_fd()), deadline) {
                let written = relay.join().cannot("pass on the ranks' output");
                return match status {
                    Some(status) => Ok(status),
                    None => Ok(written.map(|()| 0)?),
                };
            }
        }
        Ok(status.unwrap_or(Failure::LAUNCHER_FAILED))
    }

    /// Applies `urge` anew after each event, since a death can bring new orphans.
    fn until_gone(&mut self, limit: Option<Duration>, urge: impl Fn(&mut Family)) {
        let deadline = limit.map(|limit| Instant::now() + limit);
        while !self.family.is_gone() && deadline.is_none_or(|deadline| Instant::now() < deadline) {
            urge(&mut self.family);
            self.attend(None, deadline);
        }
    }

    /// Waits for signals and acts on them. True if `other` has input.
    fn attend(&mut self, other: Option<BorrowedFd<'_>>, deadline: Option<Instant>) -> bool {
        let sources = [self.signals.as_fd()].into_iter().chain(other);
        let ready = wait::for_input(sources, deadline);
        while let Some(received) = self.signals.receive() {
            self.act_on(received);
        }
        ready.get(1) == Some(&true)
    }

    fn act_on(&mut self, Received { signal, sender }: Received) {
        match signal {
            // The sender ended first, and may be why the others did.
            Signal::CHILD => {
                for (rank, status) in self.family.reap(sender) {
                    if self.failure.is_none() {
                        self.failure = judge(rank, ExitStatus::from_raw(status.as_raw()));
                    }
                }
            }
            // The kernel discards SIGTSTP for a process group that has no shell in its session.
            Signal::TSTP => {
                self.family.signal_ranks(Signal::STOP);
                let _ = process::kill_process(process::getpid(), Signal::STOP);
                self.family.signal_ranks(Signal::CONT);
            }
            _ => {
                self.is_asked_to_end |= ENDING.contains(&signal);
                self.family.signal_ranks(signal);
            }
        }
    }
}

/// The failure that a rank's `status` amounts to, if any.
fn judge(rank: Rank, status: ExitStatus) -> Option<Failure> {
    let (code, reason) = match (status.code(), status.signal()) {
        (Some(0), _) | (None, None) => return None,
        (Some(code), _) => (code, format!("rank {rank} exited with status {code}")),
        (None, Some(signal)) => {
            (i32::from(Failure::SIGNALLED) + signal, format!("rank {rank} was killed by {status}"))
        }
    };
    let status = u8::try_from(code).unwrap_or(u8::MAX);
    Some(Failure { status, reason })
}
