//! The transport between ranks on one host.
//!
//! Each pair in use shares two rings. Records and short transfers go through them, and are applied
//! by the target. Long transfers are copied once, by the kernel, with both ends taking chunks.
//! Where the system refuses that, everything goes through the rings.

mod channel;
mod claims;
mod contest;
mod crossover;
mod direct;
mod doorbell;
#[cfg(any(test, fuzzing))]
pub(crate) mod fuzz;
mod incoming;
mod layout;
mod link;
#[cfg(all(test, loom))]
mod loom_models;
mod outbox;
mod outgoing;
mod pacing;
mod ring;
#[cfg(test)]
mod tests;
mod window;

use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicU32, fence};
use std::time::Instant;

use rustix::io::Errno;

pub use self::channel::Channel;
use self::layout::{Board, Side};
pub use self::link::ShmLink;
use super::{AnyLink, Attention, Device, HalfLink, Introduction, Transport};
use crate::error::Fault;
use crate::log::{STUCK, Stuck};
use crate::memory::{Exposure, Extent, Key, Registry};
use crate::rank_set::LocalRanks;
use crate::settings::TransportKind;
use crate::sys::checkers::valgrind;
use crate::sys::cross_memory::{self, Landmark, Process};
use crate::sys::lock::{Lock, wait_until};
use crate::sys::mapping::MemoryFile;
use crate::sys::poller::Bell;
use crate::sys::shared::Shared;
use crate::sys::unix::Descriptors;
use crate::{Rank, log};

/// One rank's end of the transport.
pub struct Shm {
    rank: Rank,
    size: u32,
    registry: &'static Registry,
    board: Shared<Board>,
    board_file: MemoryFile,
    _landmark: Landmark,
    pool_file: Arc<MemoryFile>,
    bell: Bell,
    sleeps: AtomicU32,
    /// The latest to each peer.
    channels: Box<[Lock<Option<Arc<Channel>>>]>,
    /// The peers that have a channel.
    joined: LocalRanks,
}

impl Shm {
    /// The transport for `rank` of `size`. It must be attached to `registry` before it is used.
    pub fn new(rank: Rank, size: u32, registry: &'static Registry) -> io::Result<Self> {
        let (board, board_file) = Shared::<Board>::create(c"photon-board")?;
        let landmark = Landmark::new()?;
        board.landmark.store(landmark.address(), Release);
        Ok(Self {
            rank,
            size,
            registry,
            board,
            board_file,
            _landmark: landmark,
            pool_file: Arc::new(MemoryFile::create(c"photon-pool")?),
            bell: Bell::new()?,
            sleeps: AtomicU32::new(0),
            channels: (0..size).map(|_| Lock::new(None)).collect(),
            joined: LocalRanks::new(size),
        })
    }

    /// The file that the pool's memory must be part of for peers to map it.
    pub fn pool_file(&self) -> Arc<MemoryFile> {
        self.pool_file.clone()
    }

    /// Tells peers whether the application is polling.
    pub fn set_attended(&self, attended: bool) {
        // Every sender reads this line, so it is left alone unless it changes.
        if self.board.attended.load(Relaxed) != u32::from(attended) {
            self.board.attended.store(attended.into(), Relaxed);
        }
    }

    /// Whether the channel to `peer` passes `test`. An allocator's hook may ask, so this takes no
    /// reference that could turn out to be the last.
    fn channel_is(&self, peer: Rank, test: impl FnOnce(&Channel) -> bool) -> bool {
        self.channels[peer as usize].lock().as_deref().is_some_and(test)
    }

    #[cold]
    fn take_callers(&self, news: &mut dyn FnMut(Rank)) {
        self.board.doorbell.callers(self.size).drain(news);
    }
}

impl Transport for Shm {
    fn kind(&self) -> TransportKind {
        TransportKind::Shm
    }

    fn device(&self) -> Device {
        Device::local(self.kind().c_name())
    }

    fn prepare(self: Arc<Self>, with: Introduction) -> Result<Box<dyn HalfLink>, Fault> {
        let (side, file) = Shared::create(c"photon-ring")?;
        let shut_out = [with.process.is_some_and(cross_memory::is_refused).into()];
        Ok(Box::new(Half { shm: self, with, side: Some(side), file, shut_out, link: None }))
    }

    #[inline(always)]
    fn poll(&self, news: &mut dyn FnMut(Rank)) {
        if self.board.doorbell.has_callers() {
            self.take_callers(news);
        }
    }

    fn has_unheard_peer(&self) -> bool {
        self.joined.iter().any(|peer| self.channel_is(peer, Channel::is_unheard))
    }

    fn set_attention(&self, attention: Attention) {
        self.set_attended(attention == Attention::Application);
        match attention {
            Attention::Asleep => self.board.doorbell.arm(self.sleeps.fetch_add(2, Relaxed) | 1),
            Attention::Application | Attention::Background => self.board.doorbell.disarm(),
        }
    }

    fn alarm(&self) -> BorrowedFd<'_> {
        self.bell.as_fd()
    }

    fn silence_alarm(&self) {
        self.bell.silence();
    }
}

impl Exposure for Shm {
    fn expose(&self, key: Key, extent: Extent, in_pool: Option<u64>) {
        if let Some((grant, place)) = self.board.grant(key).zip(self.board.place_in_pool(key)) {
            // Valgrind would not see what peers write through a mapping.
            let in_pool = in_pool.filter(|_| !valgrind::is_running());
            // Releases the revocation of the slot's last grant to `Window`.
            place.store(in_pool.map_or(0, |offset| offset + 1), Release);
            grant.issue(key, extent);
        }
    }

    fn withdraw(&self, key: Key) {
        if let Some(grant) = self.board.grant(key) {
            grant.revoke();
        }
    }

    fn drain(&self, key: Option<Key>, deadline: Option<Instant>) -> bool {
        // With the fence after a peer joins: one that is missed here sees the grant revoked.
        fence(SeqCst);
        let is_late = || deadline.is_some_and(|deadline| Instant::now() > deadline);
        self.joined.iter().fold(true, |drained, peer| {
            let mut stuck = Stuck::default();
            let is_touching = || self.channel_is(peer, |channel| channel.is_touching(key));
            wait_until(|| {
                let is_over = !is_touching() || is_late();
                if !is_over && stuck.is_due() {
                    log!(
                        Info,
                        "{STUCK} rank {peer} to end a copy to or from memory that is being released"
                    );
                }
                is_over
            });
            drained && (deadline.is_none() || !is_touching())
        })
    }
}

struct Half {
    shm: Arc<Shm>,
    with: Introduction,
    /// The link takes it.
    side: Option<Shared<Side>>,
    file: MemoryFile,
    /// Whether the system keeps us out of the peer's memory, which the peer may be able to change.
    shut_out: [u8; 1],
    link: Option<AnyLink>,
}

impl HalfLink for Half {
    fn describe(&self) -> (&[u8], Vec<BorrowedFd<'_>>) {
        (
            &self.shut_out,
            vec![
                self.shm.board_file.as_fd(),
                self.shm.bell.as_fd(),
                self.file.as_fd(),
                self.shm.pool_file.as_fd(),
            ],
        )
    }

    fn join(&mut self, theirs: &[u8], descriptors: Descriptors) -> Result<(), Fault> {
        self.link = Some(self.map(theirs, descriptors)?);
        Ok(())
    }

    fn complete(&mut self) -> Result<Option<AnyLink>, Fault> {
        Ok(self.link.take())
    }
}

impl Half {
    fn map(&mut self, theirs: &[u8], descriptors: Descriptors) -> io::Result<AnyLink> {
        let (shm, with) = (self.shm.clone(), self.with);
        let mut descriptors = descriptors.into_iter();
        let mut next = || descriptors.next().ok_or(Errno::PROTO);
        let peer_board: Shared<Board> = Shared::map(&next()?.into())?;
        let landmark = peer_board.landmark.load(Acquire);
        let channel = Arc::new(Channel {
            peer_board,
            peer_bell: Some(next()?.into()).into(),
            theirs: Shared::map(&next()?.into())?,
            peer_pool: Some(next()?.into()).into(),
            ours: self.side.take().ok_or(Errno::ISCONN)?,
            peer: with.peer,
            peer_process: with.process.map(|id| Process { id, landmark }),
            own_rank: shm.rank,
            job_size: shm.size,
            next_frame: 0.into(),
            ended: false.into(),
        });
        if let ([1], Some(process)) = (theirs, with.process) {
            crate::sys::yama::admit(process);
        }
        // The link of an earlier channel has ended. That is freed after the lock is released.
        let earlier = shm.channels[with.peer as usize].lock().replace(channel.clone());
        drop(earlier);
        shm.joined.insert(with.peer);
        Ok(AnyLink::Shm(Box::new(ShmLink::new(shm, channel))))
    }
}
