//! Memory that the ranks of a job may read and write, and the descriptors that name it.

use std::ops::RangeBounds;
use std::sync::Arc;
use std::{fmt, mem, ptr};

use rustc_hash::FxHashSet;
use zerocopy::little_endian::{U32, U64};
use zerocopy::{FromBytes, IntoBytes};

use super::memory::{Memory, check_fit, without_unwinding};
use super::process::ProcessLocal;
use super::rank::RankState;
use super::{Buffer, Error, Result, world};
use crate::Rank;
use crate::memory::{Extent, Key, Remote};
use crate::sys::bytes::{Destination, Source};
use crate::sys::lock::Lock;

/// Memory of this rank's that every rank of the job may read and write.
///
/// [`Job::allocate`](crate::Job::allocate) makes one that owns its memory,
/// [`Job::register`](crate::Job::register) one that shares a [`Buffer`]'s, and
/// [`Job::with_region`](crate::Job::with_region) one that borrows it. Peers may write at any time, so
/// a region gives no reference to its bytes: [`read`](Self::read) and [`write`](Self::write) copy.
///
/// Dropping it waits for this rank's puts and gets that use it, and for the peers' accesses that
/// have begun. Later ones are refused. It may outlive its job, and is then ordinary memory.
pub struct Region {
    state: ProcessLocal<RankState>,
    memory: Memory,
    descriptor: RemoteRegion,
    backing: Backing,
    is_revoked: bool,
    /// The ranks that it has been put to or got from.
    peers: Lock<FxHashSet<Rank>>,
}

/// Whose memory a region has.
enum Backing {
    Pool,
    Borrowed,
    Buffer(Buffer),
}

impl Region {
    pub(super) fn allocate(state: &Arc<RankState>, len: usize) -> Result<Self> {
        let place = state.job.pool.allocate_separate(len as u64).map_err(Error::of_job)?;
        // SAFETY: it has just been allocated.
        Ok(unsafe { Self::of_pool(state, place, len) })
    }

    pub(super) fn allocate_all(
        state: &Arc<RankState>,
        len: usize,
    ) -> Result<(Self, Vec<RemoteRegion>)> {
        let all = world::allocate_all(&state.job, Ok(len as u64)).map_err(Error::of_job)?;
        let all = (0..).zip(all).map(|(rank, (place, len))| RemoteRegion { rank, place, len });
        let all = Vec::from_iter(all);
        // SAFETY: this rank's has just been allocated.
        Ok((unsafe { Self::of_pool(state, all[state.job.rank() as usize].place, len) }, all))
    }

    /// # Safety
    /// `place` must be a separate allocation of `len` bytes from the pool, with no other owner.
    unsafe fn of_pool(state: &Arc<RankState>, place: Remote, len: usize) -> Self {
        // SAFETY: the pool keeps the memory until `drop` frees it, or else for as long as `state`.
        let memory = unsafe { Memory::new(place.address as usize, len) };
        Self::new(state, memory, place.key, Backing::Pool)
    }

    /// # Safety
    /// The region must be dropped before the borrow of `bytes` ends, and before the job is finalized.
    pub(super) unsafe fn borrow(state: &Arc<RankState>, bytes: &mut [u8]) -> Result<Self> {
        // SAFETY: the caller's condition.
        let memory = unsafe { Memory::of(bytes) };
        // An empty range could take the key of the registration beside it.
        let key = if memory.len() == 0 {
            Key::NONE
        } else {
            let (registry, extent) = (state.registry.0, extent_of(&memory));
            // SAFETY: `drop` ends the registration, and until then the bytes are only copied.
            unsafe { registry.register(extent) }.map_err(Error::of_job)?;
            without_unwinding(|| registry.lookup(extent).expect("it was just registered").key())
        };
        Ok(Self::new(state, memory, key, Backing::Borrowed))
    }

    pub(super) fn register(state: &Arc<RankState>, buffer: Buffer) -> Result<Self> {
        // SAFETY: `drop` lets go of the buffer only once nothing uses its bytes.
        let bytes = unsafe { buffer.bytes(false) }?.as_source();
        // SAFETY: the same, and they are written only if the buffer allows that.
        let memory = unsafe { Memory::new(bytes.address(), bytes.len()) };
        // Peers may write whatever is registered, and the source of a put need not be.
        let key = if buffer.is_empty() || !buffer.is_writable() {
            Key::NONE
        } else {
            // SAFETY: `drop` ends the registration, and a buffer's bytes are only ever copied.
            let key = unsafe { state.registry.0.register_own(extent_of(&memory), None) };
            key.map_err(Error::of_job)?
        };
        Ok(Self::new(state, memory, key, Backing::Buffer(buffer)))
    }

    fn new(state: &Arc<RankState>, memory: Memory, key: Key, backing: Backing) -> Self {
        let place = Remote { address: memory.address() as u64, key };
        let descriptor = RemoteRegion { rank: state.job.rank(), place, len: memory.len() as u64 };
        let state = ProcessLocal::new(state.clone());
        Self { state, memory, descriptor, backing, is_revoked: false, peers: Lock::default() }
    }

    /// How many bytes it has.
    pub fn len(&self) -> usize {
        self.memory.len()
    }

    /// Whether it has none.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// Whether it may be written. Only one of a read-only [`Buffer`] may not.
    pub fn is_writable(&self) -> bool {
        !matches!(&self.backing, Backing::Buffer(buffer) if !buffer.is_writable())
    }

    /// Its first byte, for code that can allow for the peers' accesses, such as another language's.
    ///
    /// The pointer is valid until the region is dropped. The child of a `fork` lacks the memory of
    /// one that was allocated.
    pub fn as_ptr(&self) -> *mut u8 {
        ptr::with_exposed_provenance_mut(self.memory.address())
    }

    pub(super) fn check_writable(&self) -> Result<()> {
        if self.is_writable() { Ok(()) } else { Err(Error::invalid("the region is read-only")) }
    }

    /// What a rank needs in order to use it. See [`Job::exchange`](crate::Job::exchange).
    pub fn descriptor(&self) -> RemoteRegion {
        self.descriptor
    }

    /// Fills `into` with the bytes from `offset` on.
    ///
    /// Bytes that are being written meanwhile come out as a mixture of old and new.
    pub fn read(&self, offset: usize, into: &mut [u8]) -> Result<()> {
        self.state.get().and_then(|_| self.memory.read(offset, into))
    }

    /// Copies `from` to the bytes from `offset` on.
    pub fn write(&self, offset: usize, from: &[u8]) -> Result<()> {
        self.state.get().and(self.check_writable()).and_then(|()| self.memory.write(offset, from))
    }

    /// Ends the peers' access as a drop would, after the same waits, but keeps the memory until the
    /// drop. It is for a region whose [pointer](Self::as_ptr) may still be in use.
    pub fn revoke(&mut self) {
        self.run_release(|state| {
            if !state.has_left() {
                self.end_access(state);
            }
        });
        self.is_revoked = true;
    }

    /// The bytes in `range`, as this end of a transfer that `state` is about to post to `peer`.
    ///
    /// # Safety
    /// They must be used for nothing else, and be posted while this region is still borrowed.
    pub(super) unsafe fn end_of_transfer(
        &self,
        state: &Arc<RankState>,
        peer: Rank,
        range: impl RangeBounds<usize>,
    ) -> Result<Destination<'static>> {
        self.check_belongs_to(state)?;
        self.peers.lock().insert(peer);
        // SAFETY: `drop` waits for what has been posted to these peers.
        unsafe { self.memory.part(range) }
    }

    /// The `len` bytes at `offset`, for a call of `state` that only reads them.
    pub(super) fn source(
        &self,
        state: &Arc<RankState>,
        offset: usize,
        len: usize,
    ) -> Result<Source<'_>> {
        self.check_belongs_to(state)?;
        check_fit(offset as u64, len, self.len() as u64)?;
        // SAFETY: the bytes are within the region, which the result borrows.
        Ok(unsafe { Source::new(self.memory.address() + offset, len) })
    }

    fn check_belongs_to(&self, state: &Arc<RankState>) -> Result<()> {
        match Arc::ptr_eq(self.state.get()?, state) {
            true => Ok(()),
            false => Err(Error::invalid("the region belongs to another job")),
        }
    }

    pub(super) fn wait_unused(&mut self, state: &Arc<RankState>) -> Result<()> {
        self.check_belongs_to(state)?;
        let peers = self.peers.get_mut();
        let ended = peers.iter().try_for_each(|&peer| state.job.try_wait_until_ended(peer));
        ended.map(|()| peers.clear()).map_err(Error::of_job)
    }

    fn release(&self, state: &RankState) {
        // A link that could not be drained may still use the memory. The pool's then goes with the
        // job, and a buffer is kept for ever.
        match &self.backing {
            Backing::Pool if state.has_left() => return,
            Backing::Buffer(_) if state.has_left_cleanly() => return,
            Backing::Buffer(buffer) if state.has_left() => return mem::forget(buffer.clone()),
            _ => {}
        }
        self.end_access(state);
        if let Backing::Pool = self.backing {
            state.job.pool.free(self.descriptor.place, || ()).expect("only this frees it");
        }
    }

    /// Waits for this rank's transfers that use it, and ends its registration if it still has one.
    fn end_access(&self, state: &RankState) {
        let (job, registry, place) = (&state.job, state.registry.0, self.descriptor.place);
        self.peers.lock().iter().for_each(|&peer| job.wait_until_ended(peer));
        job.apply_arrivals();
        let ended = match self.backing {
            _ if self.is_revoked || place.key == Key::NONE => Ok(()),
            Backing::Pool => job.pool.revoke(place),
            Backing::Borrowed => registry.unregister(extent_of(&self.memory), true),
            Backing::Buffer(_) => registry.unregister_key(place.key, extent_of(&self.memory)),
        };
        ended.expect("only this ends the registration");
    }

    /// Runs `release`, but never during a finalize.
    fn run_release(&self, release: impl FnOnce(&RankState)) {
        // It fails only in the child of a `fork`, where nothing else has the memory.
        let _ = self.state.call(|state| {
            without_unwinding(|| state.releasing(|| release(state)));
            Ok(())
        });
    }
}

fn extent_of(memory: &Memory) -> Extent {
    let start = memory.address() as u64;
    Extent { start, end: start + memory.len() as u64 }
}

impl Drop for Region {
    fn drop(&mut self) {
        self.run_release(|state| self.release(state));
    }
}

impl fmt::Debug for Region {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.debug_struct("Region").field("len", &self.len()).finish_non_exhaustive()
    }
}

/// Names a [`Region`] of some rank of the job.
///
/// It keeps nothing alive. The owner checks every access, so a descriptor that is stale or made up
/// reaches nothing but regions, and an access outside them is [refused](crate::ErrorKind::Refused).
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct RemoteRegion {
    rank: Rank,
    place: Remote,
    len: u64,
}

#[derive(FromBytes, IntoBytes)]
#[repr(C)]
struct Wire {
    address: U64,
    len: U64,
    key: [U64; 2],
    rank: U32,
}

impl RemoteRegion {
    /// The length of [`to_bytes`](Self::to_bytes).
    pub const ENCODED_LEN: usize = size_of::<Wire>();

    /// The rank that has the region.
    pub fn rank(&self) -> Rank {
        self.rank
    }

    /// How many bytes the region has.
    pub fn len(&self) -> u64 {
        self.len
    }

    /// Whether it has none.
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// The form in which to send it to another rank.
    pub fn to_bytes(&self) -> [u8; Self::ENCODED_LEN] {
        let Self { rank, place: Remote { address, key }, len } = *self;
        let key = [key.id.into(), key.token.into()];
        zerocopy::transmute!(Wire {
            address: address.into(),
            len: len.into(),
            key,
            rank: rank.into()
        })
    }

    /// Undoes [`to_bytes`](Self::to_bytes).
    pub fn from_bytes(bytes: [u8; Self::ENCODED_LEN]) -> Self {
        let Wire { address, len, key: [id, token], rank } = zerocopy::transmute!(bytes);
        let key = Key { id: id.get(), token: token.get() };
        Self { rank: rank.get(), place: Remote { address: address.get(), key }, len: len.get() }
    }

    /// The place of `len` bytes at `offset`, if it has them.
    pub(super) fn place_of(&self, offset: u64, len: usize) -> Result<Remote> {
        check_fit(offset, len, self.len).map(|()| self.place.offset(offset as usize))
    }
}
