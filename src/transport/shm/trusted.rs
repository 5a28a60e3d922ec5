//! What ranks of one job can do besides exchanging frames: use each other's memory.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, Release, SeqCst};
use std::time::{Duration, Instant};

use rustix::io::Errno;

use super::Shm;
use super::awaited_words::AwaitedWords;
use super::copy::{Copy, Help, Obstacle, Plan, Step};
use super::layout::{Directory, Segment};
use super::peer_pool::PeerPool;
use super::pull::BufferedPull;
use crate::error::{Fault, Refusal};
use crate::memory::{Extent, Key, Remote};
use crate::sys::bytes::{Destination, Source};
use crate::sys::cross_memory::Process;
use crate::sys::poller::Doorbell;
use crate::sys::shared::Shared;
use crate::transport::{Local, Reach, TransferEnd};
use crate::{Rank, log};

pub struct TrustedPeer {
    transport: Arc<Shm>,
    rank: Rank,
    directory: Shared<Directory>,
    doorbell: Doorbell,
    pool: PeerPool,
    /// Unless it is hidden from us, or the system has refused a copy.
    process: Option<Process>,
    buffered_pull: BufferedPull,
    /// Ours. Only one is under way at a time, which keeps the order.
    copy: Option<Copy>,
    copy_end: Option<TransferEnd>,
    /// When our latest copy began and ended, and when the first of those in a row with it began.
    latest_copy: Range<Instant>,
    burst_start: Instant,
    /// The number of the latest copy that was shared.
    last_job: u16,
    /// The peer's, which it has asked us to share.
    help: Option<Help>,
}

impl TrustedPeer {
    pub fn new(
        transport: Arc<Shm>,
        rank: Rank,
        (directory, doorbell, pool): (Shared<Directory>, Doorbell, PeerPool),
        process: Option<Process>,
    ) -> Self {
        let (buffered_pull, copy, copy_end, last_job, help) = Default::default();
        let now = Instant::now();
        Self {
            transport,
            rank,
            directory,
            doorbell,
            pool,
            process,
            buffered_pull,
            copy,
            copy_end,
            latest_copy: now..now,
            burst_start: now,
            last_job,
            help,
        }
    }

    /// Tells a peer that is not watching our ring to look at it.
    pub fn wake(&self) {
        let Shm { rank, size, .. } = *self.transport;
        self.directory.ready.insert(size, rank, || self.ring_doorbell());
    }

    /// Wakes the peer's progress thread.
    pub fn ring_doorbell(&self) {
        self.doorbell.ring();
    }

    #[inline(always)]
    pub fn awaited_words(&self) -> &AwaitedWords {
        &self.directory.awaited_words
    }

    /// Whether the peer's application is polling.
    #[inline(always)]
    pub fn is_polling(&self) -> bool {
        self.directory.is_polling.load(Relaxed) != 0
    }

    #[inline(always)]
    pub fn check(&self, address: u64, key: Key, len: usize) -> Result<Extent, Refusal> {
        match self.directory.grant(key) {
            // A key that is to be looked up is the target's to check.
            Some(grant) if key != Key::NONE => grant.check(key.fingerprint(), address, len as u64),
            _ => Ok(Extent::ALL),
        }
    }

    #[inline(always)]
    pub fn reach(&self, key: Key) -> Reach {
        match self.directory.grant(key) {
            Some(_) if key == Key::NONE => Reach::Frames,
            Some(_) if self.pool.may_have(&self.directory, key) => Reach::Mapped,
            Some(_) if self.process.is_some() => Reach::Direct,
            _ => Reach::Frames,
        }
    }

    /// See [`Channel::pull`](crate::transport::Channel::pull).
    pub fn pull(
        &mut self,
        (ours, theirs): (&Segment, &Segment),
        into: Destination<'_>,
        address: u64,
    ) -> Result<bool, Refusal> {
        let is_source_gone =
            |it: &Self| !theirs.pulls.was_open() || it.directory.liveness.has_ended();
        if is_source_gone(self) {
            return Ok(false);
        }
        // The identity page would add a fifth to the cost, and a look afterwards does as well.
        let is_alive = self.directory.liveness.is_held();
        let read = |it: Process| {
            if is_alive { it.read_unverified(into, address) } else { it.read(into, address) }
        };
        let outcome = match self.process.map(|it| read(it).map_err(Obstacle::from)) {
            Some(Ok(())) => Ok(true),
            Some(Err(Obstacle::Refused(refusal))) => Err(refusal),
            denied => {
                if let Some(Err(Obstacle::Denied(error))) = denied {
                    self.give_up_copying(error);
                }
                ours.pulls.deny();
                let mut pull = std::mem::take(&mut self.buffered_pull);
                let outcome =
                    pull.step((&ours.pulls, &theirs.pulls), into, address, || self.wake());
                if outcome == Ok(false) {
                    self.buffered_pull = pull;
                }
                outcome
            }
        };
        if is_source_gone(self) { Ok(false) } else { outcome }
    }

    #[inline(always)]
    pub fn with_pool(
        &mut self,
        ours: &Segment,
        remote: Remote,
        len: usize,
        act: impl FnOnce(Destination<'_>),
    ) -> Result<bool, Refusal> {
        if !self.pool.prefetch(&self.directory, remote) {
            return Ok(false);
        }
        let _in_use = KeyInUse::announce(ours, remote.key);
        self.pool.with(&self.directory, remote, len, act)
    }

    #[inline(always)]
    pub fn is_copying(&self) -> bool {
        self.copy.is_some() | self.help.is_some()
    }

    /// See [`Channel::time_in_direct_burst`](crate::transport::Channel::time_in_direct_burst).
    pub fn time_in_burst(&self) -> Duration {
        // A program that waits for an answer pauses for at least the peer's own copy.
        let Range { start, end } = self.latest_copy;
        if end.elapsed() < end - start { end - self.burst_start } else { Duration::ZERO }
    }

    /// Says whether it could take the copy on.
    pub fn begin_copy(&mut self, local: Local, remote: Remote) -> bool {
        let is_free = self.copy.is_none() && self.copy_end.is_none();
        if is_free {
            self.copy = Some(Copy::new(local, remote));
            let (is_first, now) = (self.time_in_burst().is_zero(), Instant::now());
            self.latest_copy = now..now;
            if is_first {
                self.burst_start = now;
            }
        }
        is_free
    }

    /// Has `ask` request the peer's help with our copy, if that is worthwhile now.
    pub fn share_copy(&mut self, ours: &Segment, ask: impl FnOnce(&Self, [u64; 3], Plan) -> bool) {
        let (job, is_polling) = (self.last_job.wrapping_add(1), self.is_polling());
        let Some(copy) = self.copy.as_ref().filter(|_| is_polling) else { return };
        if let Some((words, plan)) = copy.plan(job, &ours.claims)
            && ask(self, words, plan)
        {
            self.last_job = job;
            self.copy.iter_mut().for_each(|copy| copy.share(plan));
        }
    }

    /// See [`Channel::write_now`](crate::transport::Channel::write_now).
    pub fn write_now(
        &mut self,
        ours: &Segment,
        bytes: Source<'_>,
        remote: Remote,
    ) -> Result<bool, Refusal> {
        let write = |process: Process| process.write(bytes, remote.address);
        match access(ours, &self.directory, self.process, remote, bytes.len(), write) {
            Ok(()) => Ok(true),
            Err(Obstacle::Refused(refusal)) => Err(refusal),
            Err(Obstacle::Denied(error)) => {
                self.give_up_copying(error);
                Ok(false)
            }
        }
    }

    /// Copies at most one chunk of ours, and says whether anything moved.
    pub fn step_copy(&mut self, ours: &Segment) -> bool {
        let Self { copy: Some(copy), directory, process, .. } = self else { return false };
        let step = copy.step(&ours.claims, |local, remote, is_last| {
            access(ours, directory, *process, remote, local.bytes().len(), |process| match local {
                Local::Put(source) if is_last => process.land(source, remote.address),
                Local::Put(source) => process.write(source, remote.address),
                Local::Get(destination) => process.read(destination, remote.address),
            })
        });
        self.copy_end = Some(match step {
            Step::Waited => return false,
            Step::Moved => return true,
            Step::TailLeft(offset) => TransferEnd::Declined(offset),
            Step::Ended(Ok(())) => TransferEnd::Landed,
            Step::Ended(Err(Obstacle::Refused(refusal))) => TransferEnd::Refused(refusal),
            Step::Ended(Err(Obstacle::Denied(error))) => {
                self.give_up_copying(error);
                TransferEnd::Declined(0)
            }
        });
        (self.copy, self.latest_copy.end) = (None, Instant::now());
        true
    }

    pub fn withdraw_request(&self, ours: &Segment) {
        ours.claims.close(self.last_job);
    }

    pub fn take_copy_end(&mut self) -> Option<TransferEnd> {
        self.copy_end.take()
    }

    pub fn abandon_get(&mut self) {
        self.copy.iter_mut().for_each(Copy::abandon_if_get);
    }

    /// Reads the peer's request for help.
    #[inline(never)]
    pub fn accept_request(&mut self, words: [u64; 3], body: Source<'_>) -> Result<(), Fault> {
        Help::parse(words, body).map(|help| self.help = Some(help))
    }

    /// Copies one chunk for the peer, and says whether there was one. The peer makes up for a failure.
    pub fn step_help(&mut self, theirs: &Segment) -> bool {
        // A busy application keeps its processor: the peer can finish alone.
        let is_willing = self.transport.directory.is_polling.load(Relaxed) != 0;
        let Some((help, process)) = self.help.take().zip(self.process).filter(|_| is_willing)
        else {
            return false;
        };
        let outcome = help.step(&theirs.claims, process, self.transport.registry);
        match outcome {
            Some(Ok(())) => self.help = Some(help),
            Some(Err(Obstacle::Denied(error))) => self.give_up_copying(error),
            Some(Err(Obstacle::Refused(_))) | None => {}
        }
        outcome.is_some()
    }

    #[cold]
    fn give_up_copying(&mut self, error: Errno) {
        if self.process.take().is_some() {
            // A region may be open, and putting the error into words would allocate.
            let (rank, errno) = (self.rank, error.raw_os_error());
            log!(
                Info,
                "process_vm_writev or readv to rank {rank} is refused (errno {errno}); copying through the ring"
            );
        }
    }
}

/// Has `copy` use `len` bytes of the peer's memory, if its `directory` allows that.
fn access(
    ours: &Segment,
    directory: &Directory,
    process: Option<Process>,
    remote: Remote,
    len: usize,
    copy: impl FnOnce(Process) -> Result<(), Errno>,
) -> Result<(), Obstacle> {
    let _in_use = KeyInUse::announce(ours, remote.key);
    let grant = directory.grant(remote.key).ok_or(Refusal::StaleKey)?;
    grant.check(remote.key.fingerprint(), remote.address, len as u64)?;
    Ok(copy(process.ok_or(Errno::SRCH)?)?)
}

/// Keeps the peer from releasing a registration while we check and use it.
struct KeyInUse<'a>(&'a Segment);

impl<'a> KeyInUse<'a> {
    #[inline(always)]
    fn announce(ours: &'a Segment, key: Key) -> Self {
        // Either the peer's `drain` sees this, or the check sees the grant revoked.
        ours.key_in_use.store(key.fingerprint(), SeqCst);
        Self(ours)
    }
}

impl Drop for KeyInUse<'_> {
    #[inline(always)]
    fn drop(&mut self) {
        self.0.key_in_use.store(0, Release);
    }
}
