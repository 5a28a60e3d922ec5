//! One peer's lock, and what can be seen of the peer without it.

use std::cell::Cell;
use std::ops::{Deref, DerefMut};
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::thread;

use super::{Connection, Session, Status, Wakeup, Worker};
use crate::PeerId;
use crate::sys::biased_lock::{BiasedGuard, BiasedLock};
use crate::sys::wait_queue::WaitQueue;
use crate::transport::Signal;

/// One peer of a [`Worker`].
#[repr(C, align(128))]
pub struct Peer<S: Session> {
    /// The two parts of [`Session::summary`], as of the last time that the lock was released.
    summary: AtomicU64,
    pub(super) signal: Arc<Signal>,
    /// The threads that sleep until something happens with this peer.
    pub waiters: WaitQueue,
    pub(super) connection: BiasedLock<Connection<S>>,
}

impl<S: Session> Peer<S> {
    pub(super) fn new(peer: PeerId, session: S, wakeup: Arc<Wakeup>) -> Box<Self> {
        let signal = Arc::<Signal>::default();
        // With the memory allocated first, fewer copies of it are made on the caller's small stack.
        Box::write(
            Box::new_uninit(),
            Self {
                summary: AtomicU64::new(0),
                signal: signal.clone(),
                waiters: WaitQueue::default(),
                connection: BiasedLock::new(Connection::new(peer, session, signal, wakeup)),
            },
        )
    }

    /// The status of its link and of its session.
    #[inline(always)]
    pub fn status(&self) -> Status {
        Status::from_bits_retain(self.summary.load(Acquire) as u8)
    }

    /// How many operations its program has yet to be told the end of.
    #[inline(always)]
    pub fn live(&self) -> u32 {
        (self.summary.load(Acquire) >> u32::BITS) as u32
    }

    /// See [`Signal`].
    #[inline(always)]
    pub fn signal(&self) -> &Signal {
        &self.signal
    }

    /// Whether polling it may achieve something.
    #[inline(always)]
    pub fn is_due(&self) -> bool {
        self.status().contains(Status::BUSY) || self.signal.is_ready()
    }
}

/// What a brief use of a connection has done to its summary.
#[derive(Clone, Copy)]
pub struct Change {
    /// The bits of the status that it has set.
    pub set: Status,
    /// Those that it has cleared.
    pub cleared: Status,
    /// How many more operations are live.
    pub live: i32,
}

impl<S: Session> Worker<S> {
    /// Has `act` use the connection of `peer`, for the few steps that every message takes. It either
    /// does nothing, or says just what it has changed, which saves working the summary out afresh.
    /// If it adds work or events, and the channel is not [watched](Connection::keep_watched), it must
    /// [say so](Self::activate_briefly).
    #[inline(always)]
    pub fn try_briefly<T>(
        &self,
        peer: &Peer<S>,
        act: impl FnOnce(&mut Connection<S>) -> Option<(T, Change)>,
    ) -> Option<T> {
        self.use_briefly(peer, peer.connection.lock(), act)
    }

    /// [`try_briefly`](Self::try_briefly), unless another thread has the lock.
    #[inline(always)]
    pub fn try_briefly_if_free<T>(
        &self,
        peer: &Peer<S>,
        act: impl FnOnce(&mut Connection<S>) -> Option<(T, Change)>,
    ) -> Option<T> {
        self.use_briefly(peer, peer.connection.try_lock()?, act)
    }

    #[inline(always)]
    fn use_briefly<T>(
        &self,
        peer: &Peer<S>,
        mut guard: BiasedGuard<'_, Connection<S>>,
        act: impl FnOnce(&mut Connection<S>) -> Option<(T, Change)>,
    ) -> Option<T> {
        let poisoner = Poisoner(peer);
        let outcome = act(&mut guard);
        std::mem::forget(poisoner);
        let (value, Change { set, cleared, live }) = outcome?;
        let summary = peer.summary.load(Relaxed).wrapping_add_signed(i64::from(live) << u32::BITS);
        peer.summary.store(summary & !u64::from(cleared.bits()) | u64::from(set.bits()), Release);
        drop(guard);
        if !set.is_empty() {
            self.wakeup().wake_waiters(set);
        }
        if set.contains(Status::UNFINISHED) {
            self.wakeup().need_review();
        }
        Some(value)
    }
}

/// It is dropped only by a panic under a peer's lock, and has the next poll end the connection.
struct Poisoner<'a, S: Session>(&'a Peer<S>);

impl<S: Session> Drop for Poisoner<'_, S> {
    fn drop(&mut self) {
        self.0.signal.poison();
    }
}

/// A peer's [`Connection`], locked. When it is dropped, the rest of the process learns what has changed.
pub struct Locked<'a, S: Session> {
    connection: BiasedGuard<'a, Connection<S>>,
    /// Declared after the guard, so that nobody is woken only to find the lock held.
    notifier: Notifier<'a, S>,
}

struct Notifier<'a, S: Session> {
    worker: &'a Worker<S>,
    peer: &'a Peer<S>,
    /// The new status, if something has changed.
    change: Option<Status>,
}

impl<'a, S: Session> Locked<'a, S> {
    #[inline(always)]
    pub(super) fn new(
        worker: &'a Worker<S>,
        peer: &'a Peer<S>,
        connection: BiasedGuard<'a, Connection<S>>,
    ) -> Self {
        Self { connection, notifier: Notifier { worker, peer, change: None } }
    }
}

impl<S: Session> Deref for Locked<'_, S> {
    type Target = Connection<S>;

    #[inline(always)]
    fn deref(&self) -> &Connection<S> {
        &self.connection
    }
}

impl<S: Session> DerefMut for Locked<'_, S> {
    #[inline(always)]
    fn deref_mut(&mut self) -> &mut Connection<S> {
        &mut self.connection
    }
}

thread_local! {
    static BEGAN_UNWINDING: Cell<bool> = const { Cell::new(false) };
}

/// Says whether this thread's call began during a panic, as one from a program's destructor may,
/// and gives the earlier answer. Such a panic has interrupted no holder of a peer's lock.
#[inline]
pub fn set_began_unwinding(is_so: bool) -> bool {
    BEGAN_UNWINDING.replace(is_so)
}

impl<S: Session> Drop for Locked<'_, S> {
    #[inline(always)]
    fn drop(&mut self) {
        let (connection, Notifier { worker, peer, change }) =
            (&mut *self.connection, &mut self.notifier);
        connection.session.before_unlock();
        let (mut status, live) = connection.session.summary();
        status |= connection.link.status();
        if thread::panicking() && !BEGAN_UNWINDING.get() {
            drop(Poisoner(peer));
            connection.has_changed = true;
            status |= Status::BUSY;
        }
        if std::mem::take(&mut connection.has_changed) {
            connection.activity.idle_rounds = 0;
            if !connection.activity.is_watched {
                worker.activate(connection);
            }
            *change = Some(status);
        }
        // Releases finished transfers to a thread that sees the count of live operations fall.
        peer.summary.store(u64::from(live) << u32::BITS | u64::from(status.bits()), Release);
    }
}

impl<S: Session> Drop for Notifier<'_, S> {
    #[inline(always)]
    fn drop(&mut self) {
        let Some(status) = self.change else { return };
        let wakeup = self.worker.wakeup();
        wakeup.wake_waiters(status);
        self.peer.waiters.wake();
        if status.intersects(Status::BUSY | Status::UNFINISHED) {
            if status.contains(Status::BUSY) {
                wakeup.need_polling();
            }
            if status.contains(Status::UNFINISHED) {
                wakeup.need_review();
            }
        }
    }
}
