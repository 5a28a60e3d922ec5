//! A rank of a job: puts, gets, events and collectives.

use std::fmt;
use std::ops::RangeBounds;
use std::os::fd::BorrowedFd;
use std::sync::Arc;
use std::time::Duration;

use super::process::{ProcessLocal, inside_call};
use super::rank::RankState;
use super::{Buffer, Error, Region, RemoteRegion, Result, bounded, world};
use crate::job::{self, Awaited, Id, Pattern, Queues};
use crate::memory::Remote;
use crate::sys::bytes::{Destination, Source};
use crate::{Counters, Rank, log};

const BOTH_QUEUES: Queues = Queues { local: true, remote: true };

/// This process's place among ranks that start together and trust each other.
///
/// Any number of threads may use it. Dropping it [finalizes](Self::finalize) it. If the process
/// exits first, as by [`std::process::exit`], what was posted is still delivered.
pub struct Job {
    state: ProcessLocal<RankState>,
    rank: Rank,
    size: u32,
}

/// The events that a put or a get is to cause.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Ids {
    /// The id of an [`Event::Local`] on this rank.
    pub local: Option<u64>,
    /// The id of an [`Event::Remote`] on the peer.
    pub remote: Option<u64>,
}

impl Ids {
    /// No event at either end. [`Job::flush`] tells when the operation has ended.
    pub const NONE: Self = Self { local: None, remote: None };

    /// An event on this rank alone.
    pub const fn local(id: u64) -> Self {
        Self { local: Some(id), remote: None }
    }

    /// An event on the peer alone.
    pub const fn remote(id: u64) -> Self {
        Self { local: None, remote: Some(id) }
    }

    /// An event at each end.
    pub const fn both(local: u64, remote: u64) -> Self {
        Self { local: Some(local), remote: Some(remote) }
    }

    #[inline]
    pub(super) fn convert(self) -> job::Ids<'static> {
        job::Ids { local: self.local.map(Id::Value), remote: self.remote.map(Id::Value) }
    }
}

/// The end of a put or a get that was given [`Ids`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Event {
    /// One of this rank's has ended: a put's source may be changed, or a get's data is here.
    Local {
        /// The rank that it was posted to.
        peer: Rank,
        /// Its local id.
        id: u64,
    },
    /// One of a peer's has ended: a put's data is here, or a get has read its source.
    Remote {
        /// The rank that posted it.
        peer: Rank,
        /// Its remote id. Of one that a rank written in C gave by pointer, the first 8 bytes.
        id: u64,
    },
}

impl Event {
    #[inline]
    fn convert(job::Event { is_local, peer, completion }: job::Event) -> Result<Self> {
        let id = match completion.id() {
            Id::Value(id) => id,
            Id::Bytes(bytes) => {
                let (mut word, len) = ([0; 8], bytes.len().min(8));
                Destination::from(&mut word[..len]).copy_from(bytes.part(0, len));
                u64::from_ne_bytes(word)
            }
        };
        match completion.fault() {
            Some(fault) => Err(Error::of_operation(peer, id, fault)),
            None if is_local => Ok(Self::Local { peer, id }),
            None => Ok(Self::Remote { peer, id }),
        }
    }
}

impl Job {
    /// Joins the job that `photon-run`, `mpirun`, `srun` or the `PHOTON_*` variables describe. With
    /// none of them, the job has this one rank.
    ///
    /// Every rank must call it. Once they have met, it succeeds on all or on none.
    pub fn init() -> Result<Self> {
        let state = inside_call(RankState::start).map_err(Error::of_setup)?;
        Ok(Self { rank: state.job.rank(), size: state.job.size(), state: ProcessLocal::new(state) })
    }

    /// This rank, from 0.
    pub fn rank(&self) -> Rank {
        self.rank
    }

    /// The number of ranks.
    pub fn size(&self) -> u32 {
        self.size
    }

    #[inline]
    pub(super) fn call<T>(&self, call: impl FnOnce(&Arc<RankState>) -> Result<T>) -> Result<T> {
        self.state.call(|state| if state.has_left() { Err(Error::exiting()) } else { call(state) })
    }

    /// [`call`](Self::call) for one that is aimed at `peer`.
    #[inline]
    pub(super) fn call_on<T>(
        &self,
        peer: Rank,
        call: impl FnOnce(&Arc<RankState>) -> Result<T>,
    ) -> Result<T> {
        if peer >= self.size {
            let size = self.size;
            return Err(Error::invalid(format_args!(
                "there is no rank {peer} in this job of {size}"
            )));
        }
        self.call(call)
    }

    /// The name of the transport to `peer`: `self`, `shm`, `verbs`, `fabric` or `tcp`. It connects if
    /// need be.
    pub fn transport(&self, peer: Rank) -> Result<&'static str> {
        let name = self.call_on(peer, |it| it.job.wait_transport(peer).map_err(Error::of_job))?;
        Ok(name.to_str().unwrap_or_default())
    }

    /// What has passed between this rank and `peer`, and what is waiting. It does not connect.
    pub fn counters(&self, peer: Rank) -> Result<Counters> {
        self.call_on(peer, |it| Ok(it.job.counters(peer)))
    }

    /// Makes a region of `len` zeroed bytes, which starts on a page. Ranks on this host map it, and
    /// so reach it with a plain copy.
    pub fn allocate(&self, len: usize) -> Result<Region> {
        self.call(|state| Region::allocate(state, len))
    }

    /// Has every rank [`allocate`](Self::allocate), and gives this rank's region with the
    /// descriptors of all, by rank. It is collective. If one rank has no memory, all fail.
    pub fn allocate_all(&self, len: usize) -> Result<(Region, Vec<RemoteRegion>)> {
        self.call(|state| Region::allocate_all(state, len))
    }

    /// Makes a region of a [`Buffer`], or of something like a `Vec<u8>` that makes one, and keeps
    /// that for as long as anything may use it.
    ///
    /// No peer can reach a buffer that is read-only, so its region serves only as the source of puts.
    ///
    /// ```
    /// # use photon::{Buffer, Ids};
    /// # let job = photon::Job::init()?;
    /// // SAFETY: the text is static, and is never written.
    /// let text = job.register(unsafe { Buffer::from_raw_parts(b"ab".as_ptr().cast_mut(), 2, false, ()) })?;
    /// let copy = job.register(vec![0; 2])?;
    /// job.put(&text, .., &copy.descriptor(), 0, Ids::NONE)?;
    /// job.flush_all()?;
    /// let mut bytes = [0; 2];
    /// copy.read(0, &mut bytes)?;
    /// assert_eq!(&bytes, b"ab");
    /// assert!(job.get(&text, .., &copy.descriptor(), 0, Ids::NONE).is_err());
    /// assert!(text.write(0, b"c").is_err());
    /// # Ok::<(), photon::Error>(())
    /// ```
    pub fn register(&self, buffer: impl Into<Buffer>) -> Result<Region> {
        let buffer = buffer.into();
        self.call(|state| Region::register(state, buffer.clone()))
    }

    /// Makes a region of `bytes` while `scope` runs.
    ///
    /// Before it returns, also by a panic, it waits as dropping a [`Region`] does, so nothing touches
    /// the bytes afterwards. It does not wait for what peers have yet to post: end `scope` with a
    /// [`barrier`](Self::barrier), or with their events, for that.
    ///
    /// ```
    /// # let job = photon::Job::init()?;
    /// let mut bytes = [0; 4];
    /// job.with_region(&mut bytes, |region| region.write(1, b"ab"))??;
    /// assert_eq!(&bytes, b"\0ab\0");
    /// # Ok::<(), photon::Error>(())
    /// ```
    ///
    /// The bytes cannot be used meanwhile:
    ///
    /// ```compile_fail,E0502
    /// # let job = photon::Job::init().unwrap();
    /// let mut bytes = [0; 4];
    /// job.with_region(&mut bytes, |_| bytes.to_vec());
    /// ```
    ///
    /// The region cannot leave the scope:
    ///
    /// ```compile_fail,E0521
    /// # let job = photon::Job::init().unwrap();
    /// let mut kept = None;
    /// job.with_region(&mut [0; 4], |region| kept = Some(region));
    /// ```
    ///
    /// Nor can it be forgotten, or its job be finalized:
    ///
    /// ```compile_fail,E0507
    /// # let job = photon::Job::init().unwrap();
    /// job.with_region(&mut [0; 4], |region| std::mem::forget(*region));
    /// ```
    ///
    /// ```compile_fail,E0505
    /// # let job = photon::Job::init().unwrap();
    /// job.with_region(&mut [0; 4], |_| job.finalize());
    /// ```
    pub fn with_region<T>(&self, bytes: &mut [u8], scope: impl FnOnce(&Region) -> T) -> Result<T> {
        // SAFETY: `scope` has only a shared reference, so the region is dropped in this call.
        let region = self.call(|state| unsafe { Region::borrow(state, bytes) })?;
        Ok(scope(&region))
    }

    /// Starts copying the bytes in `range` of `from` to those at `offset` of `to`.
    ///
    /// What cannot go now is queued. The source is read at any time until the local event, or until
    /// a flush has returned. A later failure comes from a probe, a wait or a flush.
    pub fn put(
        &self,
        from: &Region,
        range: impl RangeBounds<usize>,
        to: &RemoteRegion,
        offset: u64,
        ids: Ids,
    ) -> Result<()> {
        let peer = to.rank();
        self.call_on(peer, |state| {
            // SAFETY: the bytes are posted to that peer here.
            let data = unsafe { from.end_of_transfer(state, peer, range) }?.as_source();
            put(&state.job, peer, data, to.place_of(offset, data.len())?, ids)
        })
    }

    /// Starts filling the bytes in `range` of `into` from those at `offset` of `from`.
    ///
    /// They are there at the local event, or when a flush has returned.
    pub fn get(
        &self,
        into: &Region,
        range: impl RangeBounds<usize>,
        from: &RemoteRegion,
        offset: u64,
        ids: Ids,
    ) -> Result<()> {
        let peer = from.rank();
        self.call_on(peer, |state| {
            into.check_writable()?;
            // SAFETY: the bytes are posted to that peer here.
            let into = unsafe { into.end_of_transfer(state, peer, range) }?;
            let (job, from) = (&state.job, from.place_of(offset, into.len())?);
            job.get_with_completion(peer, (into, true), from, ids.convert()).map_err(Error::of_job)
        })
    }

    /// Gives `peer` an [`Event::Remote`] with `id`, once the earlier puts to it have landed.
    pub fn notify(&self, peer: Rank, id: u64) -> Result<()> {
        self.call_on(peer, |it| put(&it.job, peer, Source::EMPTY, Remote::NOWHERE, Ids::remote(id)))
    }

    /// Takes an event if there is one, without waiting. Local ones come first.
    ///
    /// A put or a get that failed gives an error in its place. See [`Error::operation`].
    pub fn probe(&self) -> Result<Option<Event>> {
        self.call(|state| {
            let event = state.job.probe(None, BOTH_QUEUES);
            if event.is_none() {
                state.job.found_nothing(|| Awaited::Event(None, BOTH_QUEUES));
            }
            event.map(Event::convert).transpose()
        })
    }

    /// A descriptor for `poll`, `epoll` or an event loop, which is readable while
    /// [`probe`](Self::probe) has something to give. It stays so until a probe finds nothing, or a
    /// timed wait runs out.
    ///
    /// Each call gives the same one. Do not read from it.
    pub fn completion_fd(&self) -> Result<BorrowedFd<'_>> {
        let state = self.state.get()?;
        self.call(|_| state.job.completion_fd().map_err(Error::of_job))
    }

    /// [`probe`](Self::probe) that sleeps until there is an event. It fails if none can come, because
    /// there were other ranks and all have gone.
    pub fn wait(&self) -> Result<Event> {
        Ok(self.wait_within(None)?.expect("only a timeout gives nothing"))
    }

    /// [`probe`](Self::probe) that sleeps until there is an event, for at most `timeout`.
    pub fn wait_timeout(&self, timeout: Duration) -> Result<Option<Event>> {
        self.wait_within(bounded(Some(timeout)))
    }

    fn wait_within(&self, timeout: Option<Duration>) -> Result<Option<Event>> {
        self.call(|state| {
            let event = state.job.wait_event(None, BOTH_QUEUES, timeout).map_err(Error::of_job)?;
            event.map(Event::convert).transpose()
        })
    }

    /// Waits until the earlier puts to `peer` have landed, and the earlier gets from it have ended.
    /// It needs no call of the peer's.
    ///
    /// It fails if one of them did, unless a probe, a wait or another flush has reported that.
    pub fn flush(&self, peer: Rank) -> Result<()> {
        self.call_on(peer, |state| state.job.flush(Some(peer)).map_err(Error::of_job))
    }

    /// [`flush`](Self::flush) for every rank.
    pub fn flush_all(&self) -> Result<()> {
        self.call(|state| state.job.flush(None).map_err(Error::of_job))
    }

    /// Waits until every rank has called it, and all that they had posted before has landed.
    ///
    /// Like the other collectives, the ranks must call it in one order.
    pub fn barrier(&self) -> Result<()> {
        self.call(|state| state.job.join_world(Pattern::Barrier, None).map_err(Error::of_job))
    }

    /// Gives every rank's bytes, one after another in rank order. It is collective, and all must give
    /// the same number of bytes.
    pub fn allgather(&self, ours: &[u8]) -> Result<Vec<u8>> {
        self.call(|state| world::allgather(&state.job, ours).map_err(Error::of_job))
    }

    /// Gives the descriptor of the region that each rank has passed, by rank. It is collective.
    pub fn exchange(&self, ours: &Region) -> Result<Vec<RemoteRegion>> {
        let all = self.allgather(&ours.descriptor().to_bytes())?;
        Ok(all.as_chunks().0.iter().copied().map(RemoteRegion::from_bytes).collect())
    }

    /// Leaves the job. It is not collective, and the rank's regions can no longer be reached.
    ///
    /// It first sends what was posted. If a peer takes nothing for `PHOTON_TIMEOUT`, it leaves all
    /// the same, and the error says how much was left for whom. A drop can only log that.
    pub fn finalize(self) -> Result<()> {
        self.state.call(RankState::finalize)
    }
}

#[inline]
fn put(job: &job::Job, peer: Rank, data: Source<'static>, to: Remote, ids: Ids) -> Result<()> {
    job.put_with_completion(peer, (data, true), to, ids.convert()).map_err(Error::of_job)
}

/// `bytes`, as the place for a result.
///
/// # Safety
/// They must not be used or freed until whatever is given them has ended.
pub(super) unsafe fn output(bytes: &mut [u8]) -> Destination<'static> {
    // SAFETY: the caller's condition.
    unsafe { Destination::new(bytes.as_mut_ptr().expose_provenance(), bytes.len()) }
}

impl Drop for Job {
    fn drop(&mut self) {
        if let Ok(state) = self.state.get()
            && let Err(error) = inside_call(|| state.finalize())
        {
            log!(Error, "on leaving the job, {error}");
        }
    }
}

impl fmt::Debug for Job {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.debug_struct("Job").field("rank", &self.rank).field("size", &self.size).finish()
    }
}
