//! The transport between processes on one host.
//!
//! Each pair in use shares two rings of frames. The ranks of a job also use each other's memory:
//! they copy through the kernel, and map each other's pools. An endpoint's peer gets the rings and
//! nothing else.

mod awaited_words;
mod channel;
mod claims;
mod copy;
mod inbound;
mod lap;
mod layout;
#[cfg(all(test, loom))]
mod loom_models;
mod pacing;
mod peer_pool;
mod pull;
mod ring;
mod trusted;
mod wakeup;

use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicU32, fence};
use std::sync::{Arc, OnceLock};
use std::time::Instant;

use rustix::io::Errno;

use self::channel::Peer;
pub(super) use self::channel::ShmChannel;
use self::inbound::Attachment;
pub(super) use self::inbound::InboundSegment;
use self::layout::{Directory, Segment};
use self::peer_pool::PeerPool;
use self::trusted::TrustedPeer;
use super::{AnyChannel, Attention, Connecting, Device, Setup, Signal, SocketNeed, Transport};
use crate::error::Fault;
use crate::log::{STUCK, Stuck};
use crate::memory::{Exposure, Extent, Key, Registry};
use crate::peer_set::PeerSet;
use crate::settings::TransportKind;
use crate::sys::checkers::valgrind;
use crate::sys::cross_memory::{self, IdentityPage, Process};
use crate::sys::liveness::Liveness;
use crate::sys::lock::wait_until;
use crate::sys::mapping::MemoryFile;
use crate::sys::poller::Doorbell;
use crate::sys::shared::Shared;
use crate::sys::unix::Descriptors;
use crate::{PeerId, Rank, log};

/// The transport to the other ranks of a job.
pub struct Shm {
    rank: Rank,
    size: u32,
    registry: &'static Registry,
    directory: Shared<Directory>,
    directory_file: MemoryFile,
    _identity: IdentityPage,
    pool_file: Arc<MemoryFile>,
    doorbell: Doorbell,
    sleeps: AtomicU32,
    /// Through these it sees which key each peer is using.
    signals: Box<[OnceLock<Arc<Signal>>]>,
    /// The peers that have had a channel.
    joined: PeerSet,
}

impl Shm {
    /// Whether a peer has written to a ring that nobody is watching.
    #[inline(always)]
    pub fn has_ready_peers(&self) -> bool {
        !self.directory.ready.is_empty()
    }

    /// The transport for `rank` of `size`. It must be attached to `registry` before it is used.
    pub fn new(rank: Rank, size: u32, registry: &'static Registry) -> io::Result<Self> {
        let (directory, directory_file) = Shared::<Directory>::create(c"photon-directory")?;
        let identity = IdentityPage::new()?;
        directory.identity_page.store(identity.address(), Release);
        Ok(Self {
            rank,
            size,
            registry,
            directory,
            directory_file,
            _identity: identity,
            pool_file: Arc::new(MemoryFile::create(c"photon-pool")?),
            doorbell: Doorbell::new()?,
            sleeps: AtomicU32::new(0),
            signals: (0..size).map(|_| OnceLock::new()).collect(),
            joined: PeerSet::new(size),
        })
    }

    /// The file that the pool's memory must be part of for peers to map it.
    pub fn pool_file(&self) -> Arc<MemoryFile> {
        self.pool_file.clone()
    }

    /// What shows peers that this process is still the one that they have met.
    pub(super) fn liveness(&self) -> &Liveness {
        &self.directory.liveness
    }

    /// Tells peers whether the application is polling.
    pub(super) fn set_polling(&self, is_polling: bool) {
        // Every sender reads this line, so it is left alone unless it changes.
        if self.directory.is_polling.load(Relaxed) != u32::from(is_polling) {
            self.directory.is_polling.store(is_polling.into(), Relaxed);
        }
    }

    /// Asks to be woken by the next peer whose atomic changes the word at `address` through a mapping.
    pub(super) fn await_word(&self, address: u64) {
        self.directory.awaited_words.add(address);
    }

    /// Whether `peer` is using our memory under `key`, or under any.
    fn is_in_use_by(&self, peer: Rank, key: Option<Key>) -> bool {
        let segment = self.signals[peer as usize].get().and_then(|signal| signal.inbound.segment());
        let in_use = segment.map_or(0, |segment| segment.key_in_use.load(SeqCst));
        key.map_or(in_use != 0, |key| in_use == key.fingerprint())
    }

    /// Takes what a rank has passed besides its segment.
    fn trust(
        self: Arc<Self>,
        setup: &Setup,
        mut next: impl FnMut() -> io::Result<crate::sys::fd::Fd>,
    ) -> io::Result<TrustedPeer> {
        let directory: Shared<Directory> = Shared::map(&next()?.try_into()?)?;
        let identity_page = directory.identity_page.load(Acquire);
        let shared = (directory, next()?.into(), PeerPool::new(next()?.try_into()?));
        self.signals[setup.peer as usize].get_or_init(|| setup.signal.clone());
        self.joined.insert(setup.peer);
        let process = setup.process.map(|id| Process { id, identity_page });
        Ok(TrustedPeer::new(self, setup.peer, shared, process))
    }
}

impl Transport for Shm {
    fn kind(&self) -> TransportKind {
        TransportKind::Shm
    }

    fn device(&self) -> Device {
        Device::local(self.kind().c_name())
    }

    fn socket_need(&self) -> SocketNeed {
        SocketNeed::Local
    }

    fn prepare(self: Arc<Self>, setup: Setup) -> Result<Box<dyn Connecting>, Fault> {
        Ok(Box::new(ConnectingChannel::new(Some(self), setup)?))
    }

    #[inline(always)]
    fn poll(&self, ready: &mut dyn FnMut(PeerId)) -> bool {
        self.directory.ready.drain(self.size, ready);
        false
    }

    fn set_attention(&self, attention: Attention) {
        self.set_polling(attention == Attention::Application);
        match attention {
            Attention::Asleep => self.directory.ready.arm(self.sleeps.fetch_add(2, Relaxed) | 1),
            Attention::Application | Attention::Background => self.directory.ready.disarm(),
        }
    }

    fn event_fd(&self) -> Option<BorrowedFd<'_>> {
        Some(self.doorbell.as_fd())
    }

    fn clear_event_fd(&self) {
        self.doorbell.clear();
    }
}

impl Exposure for Shm {
    fn expose(&self, key: Key, extent: Extent, in_pool: Option<u64>) {
        if let Some((grant, place)) =
            self.directory.grant(key).zip(self.directory.place_in_pool(key))
        {
            // Valgrind would not see what peers write through a mapping.
            let in_pool = in_pool.filter(|_| !valgrind::is_running());
            // Releases the revocation of the slot's last grant to `PeerPool`.
            place.store(in_pool.map_or(0, |offset| offset + 1), Release);
            grant.issue(key, extent);
        }
    }

    fn withdraw(&self, key: Key) {
        if let Some(grant) = self.directory.grant(key) {
            grant.revoke();
        }
    }

    fn drain(&self, key: Option<Key>, deadline: Option<Instant>) -> bool {
        // With the fence after a peer joins: one that is missed here sees the grant revoked.
        fence(SeqCst);
        let is_late = || deadline.is_some_and(|deadline| Instant::now() > deadline);
        self.joined.iter().fold(true, |drained, peer| {
            let mut stuck = Stuck::default();
            wait_until(|| {
                let is_over = !self.is_in_use_by(peer, key) || is_late();
                if !is_over && stuck.is_due() {
                    log!(
                        Info,
                        "{STUCK} rank {peer} to end a copy to or from memory that is being released"
                    );
                }
                is_over
            });
            drained && (deadline.is_none() || !self.is_in_use_by(peer, key))
        })
    }
}

/// The transport to peers that are not trusted. They share nothing with each other.
pub struct IsolatedShm;

impl Transport for IsolatedShm {
    fn kind(&self) -> TransportKind {
        TransportKind::Shm
    }

    fn device(&self) -> Device {
        Device::local(self.kind().c_name())
    }

    fn socket_need(&self) -> SocketNeed {
        SocketNeed::Local
    }

    fn prepare(self: Arc<Self>, setup: Setup) -> Result<Box<dyn Connecting>, Fault> {
        Ok(Box::new(ConnectingChannel::new(None, setup)?))
    }
}

/// Our segment, before the peer's has come.
struct ConnectingChannel {
    /// Unless the peer is not trusted.
    job: Option<Arc<Shm>>,
    file: MemoryFile,
    /// Whether the system keeps us out of the peer's memory, which the peer may be able to change.
    is_shut_out: [u8; 1],
    /// The channel takes these.
    parts: Option<(Shared<Segment>, Setup)>,
    channel: Option<ShmChannel>,
}

impl ConnectingChannel {
    fn new(job: Option<Arc<Shm>>, setup: Setup) -> io::Result<Self> {
        let (segment, file) = Shared::create(c"photon-ring")?;
        let is_shut_out = job.is_some() && setup.process.is_some_and(cross_memory::is_refused);
        Ok(Self {
            job,
            file,
            is_shut_out: [is_shut_out.into()],
            parts: Some((segment, setup)),
            channel: None,
        })
    }
}

impl Connecting for ConnectingChannel {
    fn describe(&self) -> (&[u8], Vec<BorrowedFd<'_>>) {
        let of_job = self.job.iter().flat_map(|shm| {
            [shm.directory_file.as_fd(), shm.doorbell.as_fd(), shm.pool_file.as_fd()]
        });
        (&self.is_shut_out, [self.file.as_fd()].into_iter().chain(of_job).collect())
    }

    fn join(&mut self, theirs: &[u8], descriptors: Descriptors) -> Result<(), Fault> {
        let (ours, setup) = self.parts.take().ok_or(Fault::Protocol("it spoke out of turn"))?;
        let mut descriptors = descriptors.into_iter();
        let mut next = || descriptors.next().ok_or(io::Error::from(Errno::PROTO));
        let attachment = Attachment::new(setup.signal.clone(), &next()?.try_into()?)?;
        let peer = match self.job.clone() {
            Some(shm) => {
                if let ([1], Some(process)) = (theirs, setup.process) {
                    crate::sys::yama::admit(process);
                }
                Peer::Trusted(Box::new(shm.trust(&setup, next)?))
            }
            None => Peer::Isolated(setup.wake_peer),
        };
        self.channel = Some(ShmChannel::new(ours, attachment, peer));
        Ok(())
    }

    fn complete(&mut self) -> Result<Option<AnyChannel>, Fault> {
        Ok(self.channel.take().map(AnyChannel::shm))
    }
}
