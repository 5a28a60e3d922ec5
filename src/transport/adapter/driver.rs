//! The traits that the verbs and libfabric drivers implement, and the types that they exchange.

use std::any::Any;
use std::fmt::Display;
use std::os::fd::BorrowedFd;
use std::sync::Arc;

use crate::error::{Fault, OsError, PinFailure};
use crate::memory::{Extent, MemoryWindow, Permission, Pinner, Remote};
use crate::settings::TransportKind;
use crate::sys::bytes::{Destination, Source};
use crate::transport::{Device, WakePeer};
use crate::{MOST_RANKS, PeerId};

/// The most work that a queue is ever given at once.
pub const DEEPEST_QUEUE: usize = 128;

/// The fault of a queue whose packets have gone unanswered.
pub const UNANSWERED: Fault = Fault::Adapter(
    "transport retry counter exceeded: the peer's port does not answer; check that both ports are \
     up and on one fabric, and that every switch between them allows their MTU",
);

/// The fault of work that was posted to a queue which has failed. It may be reported ahead of the
/// cause.
pub const FLUSHED: Fault =
    Fault::Adapter("the queue pair has failed, as it does when it refuses an access of the peer's");

/// Identifies one queue by its peer and a generation, so that late completions of an earlier queue
/// to that peer are recognised.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct QueueId(pub u32);

impl QueueId {
    pub(super) fn new(peer: PeerId, generation: u32) -> Self {
        Self(generation.wrapping_mul(MOST_RANKS) | peer)
    }

    /// The peer that the queue leads to.
    pub fn peer(self) -> PeerId {
        self.0 % MOST_RANKS
    }
}

/// A place in a peer's pinned memory.
#[derive(Clone, Copy, Debug)]
pub struct Target {
    /// The address in the peer's process.
    pub address: u64,
    /// The [`remote_key`](crate::memory::Pin::remote_key) of the peer's pin.
    pub key: u64,
}

impl From<Remote> for Target {
    fn from(Remote { address, key }: Remote) -> Self {
        Self { address, key: key.adapter_key() }
    }
}

/// What a piece of work does with its bytes.
#[derive(Clone, Copy, Debug)]
pub enum Action {
    /// Delivers them into one of the peer's receive buffers.
    Send,
    /// Copies them to the peer.
    Write(Target),
    /// Fills them from the peer.
    Read(Target),
}

/// One work request for a [`Queue`].
#[derive(Clone, Copy, Debug)]
pub struct Work {
    /// Below [`DEEPEST_QUEUE`], and different for all the work that a queue has at one time.
    pub slot: u8,
    /// What it does.
    pub action: Action,
    /// Only an inline write to a queue that keeps its work in order may have none.
    pub bytes: Source<'static>,
    /// The key of the pin around the bytes, or `None` if they are to go inline.
    pub key: Option<u64>,
    /// A write with this also takes one of the peer's receive buffers, and is reported there as
    /// [`Event::Notified`].
    pub immediate: Option<u32>,
    /// Whether its success must be reported. Failure always is. Where work is not
    /// [in order](Capacity::in_order), all is signalled but inline sends, which are done once
    /// taken.
    pub signalled: bool,
}

/// A buffer for a peer's send.
#[derive(Clone, Copy, Debug)]
pub struct Receive {
    /// Comes back in [`Event::Received`] or [`Event::Arrived`].
    pub index: u16,
    /// Where the adapter puts the frame.
    pub bytes: Destination<'static>,
    /// The key of the pin around it.
    pub key: u64,
}

/// What an adapter reports.
#[derive(Clone, Copy, Debug)]
pub enum Event {
    /// A shared receive buffer has come back with this many bytes, which are none if it failed.
    Received {
        /// As it was posted.
        index: u16,
        /// At most its length.
        len: usize,
    },
    /// The next of a queue's own receive buffers, which has this index, holds so many bytes.
    Arrived(QueueId, u16, u16),
    /// A write has landed, with this immediate data. It has taken the next of the queue's own
    /// receive buffers, and left that untouched.
    Notified(QueueId, u32),
    /// The work in this slot of a queue has succeeded.
    Done(QueueId, u8),
    /// A queue's pending [`MemoryWindow`] has taken effect.
    Bound(QueueId),
    /// A queue has failed.
    Failed(QueueId, Fault),
    /// The adapter has failed, and every queue with it.
    Broken(Fault),
}

/// What one queue can take.
#[derive(Clone, Copy, Debug)]
pub struct Capacity {
    /// The most work that may be posted and not known to be done. From 1 to [`DEEPEST_QUEUE`].
    pub depth: usize,
    /// The longest send or write that needs no pin.
    pub longest_inline: usize,
    /// The longest write or read.
    pub longest_transfer: usize,
    /// A peer's key that is larger than this is wrong.
    pub largest_key: u64,
    /// Whether it behaves as a reliable queue pair: work takes effect and ends in order, except
    /// that it may overtake a read; a failure stops all that follows; and a send is done only once
    /// it is in the peer's buffer. Otherwise, a write or read is done only once it has landed, and
    /// nothing else is assumed.
    pub in_order: bool,
    /// Where work is not in order, a write still does not overtake a write if neither is longer
    /// than this.
    pub longest_ordered: usize,
    /// Nor does such a read.
    pub orders_reads: bool,
    /// A write may have [immediate data](Work::immediate).
    pub has_immediates: bool,
    /// The peer's keys are [windows](Queue::bind_window), which may allow writing but not reading.
    pub has_windows: bool,
    /// The peer's keys mean something to the adapters. Otherwise only frames are sent.
    pub is_direct: bool,
}

impl Capacity {
    /// Whether a write of `len` bytes needs no pin.
    pub(super) fn may_write_inline(&self, len: usize) -> bool {
        self.in_order && len <= self.longest_inline
    }
}

/// One rank's use of a device, for all its peers.
pub trait Adapter: Pinner {
    /// The transport that it makes.
    fn kind(&self) -> TransportKind;

    /// The device.
    fn device(&self) -> Device;

    /// Whether all peers' sends land in the same buffers. Otherwise each queue has its own, and
    /// must keep its work [in order](Capacity::in_order).
    fn shares_receives(&self) -> bool;

    /// Makes a queue, of which the end that `dialed` is the active one. It posts its `own` receive
    /// buffers as soon as it can.
    ///
    /// # Safety
    /// Those must stay valid until the queue is dropped, and each must be used by nothing else
    /// until it comes back in [`Event::Arrived`].
    unsafe fn open_queue(
        self: Arc<Self>,
        id: QueueId,
        dialed: bool,
        own: &[Receive],
    ) -> Result<Box<dyn Queue>, Fault>;

    /// Posts a few shared receive buffers, in order, and
    /// returns how many the adapter took.
    ///
    /// # Safety
    /// Each buffer must stay valid, and be used by nothing else, until it comes back in
    /// [`Event::Received`], or until the adapter has been stopped and the buffer's pin dropped.
    unsafe fn post_receives(&self, _: &[Receive]) -> usize {
        0
    }

    /// Reports a batch of events, and says whether there may be more. One thread at a time polls.
    fn poll(&self, report: &mut dyn FnMut(Event)) -> bool;

    /// Requests a notification: the next completion makes [`event_fd`](Self::event_fd) readable.
    fn arm(&self);

    /// The descriptor to sleep on. It becomes readable at a completion after [`arm`](Self::arm),
    /// and at an asynchronous event of the device.
    fn event_fd(&self) -> BorrowedFd<'_>;

    /// Acknowledges the notifications, and reports the device's asynchronous events.
    fn clear_event_fd(&self, report: &mut dyn FnMut(Event));

    /// Ends its use of all buffers, if dropping their pins would not. It is of no more use.
    fn stop(&self) {}
}

/// An adapter's connection to one peer. It displays as the path that it takes.
pub trait Queue: Send + Display {
    /// What the peer needs to know.
    fn describe(&self) -> &[u8];

    /// Starts connecting to the queue that the peer described.
    fn join(&mut self, theirs: &[u8]) -> Result<(), Fault>;

    /// Goes on connecting, and gives the capacity once work may be posted.
    fn connect(&mut self) -> Result<Option<Capacity>, Fault>;

    /// Posts `batch` in order, with one doorbell, and returns how many requests the adapter took.
    ///
    /// # Safety
    /// The bytes of each request must stay valid, and those of a read writable, until its
    /// completion is reported. If the queue is dropped before that, it must have been
    /// [cancelled](Self::cancel), or [hold](Self::hold) the bytes, or they must stay valid until
    /// the adapter has stopped.
    unsafe fn post(&mut self, batch: &[Work]) -> Result<usize, Fault>;

    /// Posts again the oldest `count` of its own receive buffers that have come back.
    ///
    /// # Safety
    /// So many must have come back, and nothing else may use them until they do so again.
    unsafe fn repost_receives(&mut self, _count: usize) -> Result<(), Fault> {
        Ok(())
    }

    /// Returns only once no read or write that was posted can touch its memory again. The queue is
    /// then of no more use. It may `poll` the adapter meanwhile.
    ///
    /// An error means that this took closing the adapter, so that every other queue has failed too.
    fn cancel(&mut self, poll: &dyn Fn()) -> Result<(), Fault>;

    /// Shares the channel's own `buffers`, for a queue whose work may outlive it.
    fn hold(&mut self, buffers: Arc<dyn Any + Send + Sync>) {
        let _ = buffers;
    }

    /// Lets the peer use `extent`, which is not empty. The adapter must have been opened for this
    /// queue alone, and no other window may be pending.
    fn bind_window(
        &mut self,
        extent: Extent,
        permission: Permission,
    ) -> Result<MemoryWindow, PinFailure> {
        let _ = permission;
        Err(PinFailure { len: extent.size(), cause: OsError(libc::EOPNOTSUPP) })
    }

    /// Gives it a way to make the peer poll, for an adapter that cannot wake a sleeping one. Each
    /// call of `wake_peer` is a system call.
    fn set_waker(&mut self, wake_peer: WakePeer) {
        let _ = wake_peer;
    }

    /// The path has carried a frame each way.
    fn proven(&mut self) {}
}
