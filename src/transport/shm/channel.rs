//! The mappings and descriptors by which we reach one peer.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU16};

use rustix::io::Errno;

use super::layout::{Board, Side};
use crate::Rank;
use crate::error::Refusal;
use crate::memory::{Key, Remote};
use crate::sys::bytes::{Destination, Source};
use crate::sys::cross_memory::Process;
use crate::sys::lock::Lock;
use crate::sys::mapping::MemoryFile;
use crate::sys::poller::Bell;
use crate::sys::shared::Shared;
use crate::transport::{Local, Tripwire};

/// The part of a link that needs no lock.
pub struct Channel {
    pub(super) ours: Shared<Side>,
    pub(super) theirs: Shared<Side>,
    pub(super) peer: Rank,
    pub(super) peer_board: Shared<Board>,
    /// These two are closed when the link ends.
    pub(super) peer_pool: Lock<Option<MemoryFile>>,
    pub(super) peer_bell: Lock<Option<Bell>>,
    pub(super) peer_process: Option<Process>,
    pub(super) own_rank: Rank,
    pub(super) job_size: u32,
    /// The number of the next frame that we read, for the tripwire.
    pub(super) next_frame: AtomicU16,
    /// The link is over, so the peer's side no longer means anything.
    pub(super) ended: AtomicBool,
}

/// Why a cross-memory copy did not happen.
#[derive(Clone, Copy)]
pub enum Obstacle {
    /// The access is wrong, by any route.
    Refused(Refusal),
    /// The system will not do such copies between these processes.
    Denied(Errno),
}

impl From<Refusal> for Obstacle {
    fn from(refusal: Refusal) -> Self {
        Self::Refused(refusal)
    }
}

impl From<Errno> for Obstacle {
    fn from(error: Errno) -> Self {
        if error == Errno::FAULT { Refusal::Protected.into() } else { Self::Denied(error) }
    }
}

impl Channel {
    /// Makes sure that the peer notices what was just published.
    #[inline]
    pub(super) fn announce(&self) {
        if !self.theirs.flags.watch.will_notice() {
            self.call();
        }
    }

    #[cold]
    #[inline(never)]
    fn call(&self) {
        self.peer_board.doorbell.call(self.job_size, self.own_rank, || self.ring_bell());
    }

    pub(super) fn ring_bell(&self) {
        self.peer_bell.lock().iter().for_each(Bell::ring);
    }

    /// Gives back the descriptors and the memory. Those who read without a lock find no news.
    ///
    /// # Safety
    /// The link must have done with it.
    pub(super) unsafe fn end(&self) {
        self.ended.store(true, Release);
        self.next_frame.store(0, Relaxed);
        drop((self.peer_pool.lock().take(), self.peer_bell.lock().take()));
        // SAFETY: only the link writes to them.
        unsafe {
            self.ours.blank_out();
            self.theirs.blank_out();
            self.peer_board.blank_out();
        }
    }

    /// Whether the peer's application is polling.
    #[inline]
    pub(super) fn is_attended(&self) -> bool {
        self.peer_board.attended.load(Relaxed) != 0
    }

    /// Copies to the peer's `address`, which the caller has a right to.
    pub(super) fn write(&self, source: Source<'_>, address: u64) -> Result<(), Obstacle> {
        Ok(self.peer_process.ok_or(Errno::SRCH)?.write(source, address)?)
    }

    /// Copies from the peer's `address`, which the caller has a right to.
    pub(super) fn read(&self, destination: Destination<'_>, address: u64) -> Result<(), Obstacle> {
        Ok(self.peer_process.ok_or(Errno::SRCH)?.read(destination, address)?)
    }

    /// Keeps the peer from releasing the registration of `key` while `act` checks and uses it.
    #[inline]
    pub(super) fn touch<T>(&self, key: Key, act: impl FnOnce() -> T) -> T {
        // Either the peer's `is_touching` sees this, or the check sees the grant revoked.
        self.ours.touching.store(key.id, SeqCst);
        let outcome = act();
        self.ours.touching.store(0, Release);
        outcome
    }

    /// Copies between `local` and the peer's registered memory. If this `is_last` part of a put,
    /// its last word lands last.
    pub(super) fn copy_registered(
        &self,
        local: Local,
        remote: Remote,
        is_last: bool,
    ) -> Result<(), Obstacle> {
        self.touch(remote.key, || {
            let grant = self.peer_board.grant(remote.key).ok_or(Refusal::StaleKey)?;
            grant.admits(remote, local.bytes().len() as u64)?;
            match local {
                Local::Put(source) if is_last => {
                    Ok(self.peer_process.ok_or(Errno::SRCH)?.land(source, remote.address)?)
                }
                Local::Put(source) => self.write(source, remote.address),
                Local::Get(destination) => self.read(destination, remote.address),
            }
        })
    }

    /// Whether the peer's first frame is waiting. Once in a long while a later one looks like it.
    pub(super) fn is_unheard(&self) -> bool {
        self.next_frame.load(Relaxed) == 0 && self.theirs.ring.has(0) && !self.ended.load(Relaxed)
    }

    /// Whether the peer is copying to or from our memory under `key`, or under any.
    pub(super) fn is_touching(&self, key: Option<Key>) -> bool {
        let id = self.theirs.touching.load(SeqCst);
        key.map_or(id != 0, |key| id == key.id) && !self.ended.load(Acquire)
    }
}

impl Tripwire for Channel {
    #[inline(always)]
    fn is_tripped(&self) -> bool {
        self.theirs.ring.has(self.next_frame.load(Relaxed))
            || self.ours.flags.refused.load(Relaxed) != 0
    }
}
