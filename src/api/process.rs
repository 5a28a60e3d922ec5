//! What a process has one of, whether its calls come from Rust or from C, and what `exit` and
//! `fork` do to the objects of the Rust interface. `abi::process` installs the hooks.

use std::cell::Cell;
use std::mem::{self, ManuallyDrop};
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicU64, compiler_fence};
use std::sync::{Arc, Weak};
use std::{io, thread};

use super::rank::RankState;
use super::{Error, ErrorKind, Result};
use crate::endpoint::{Context, Endpoint, exit};
use crate::memory::Registry;
use crate::sys::lock::{self, Lock};
use crate::{log, rma};

/// Held while a job starts, and while that of the C interface ends.
pub static LIFECYCLE: Lock<()> = Lock::new(());

static CONTEXT: Lock<Weak<Context>> = Lock::new(Weak::new());

/// What the program has open through the Rust interface, even if it has forgotten the handle.
pub(super) static RANKS: OpenSet<RankState> = OpenSet(Lock::new(Vec::new()));
pub(super) static ENDPOINTS: OpenSet<Endpoint> = OpenSet(Lock::new(Vec::new()));

static SPARE_REGISTRIES: Lock<Vec<&'static Registry>> = Lock::new(Vec::new());

/// How many forks lie between this process and the one that loaded the library.
static FORKS: AtomicU64 = AtomicU64::new(0);

thread_local! {
    /// How many calls this thread is in, apart from those on the job of the C interface.
    static CALLS: Cell<u32> = const { Cell::new(0) };
}

/// The objects that `exit` must close, in the order of their addresses.
pub(super) struct OpenSet<T>(Lock<Vec<Arc<T>>>);

impl<T> OpenSet<T> {
    pub fn add(&self, object: &Arc<T>) {
        let mut open = self.0.lock();
        let position = open.partition_point(|other| Arc::as_ptr(other) < Arc::as_ptr(object));
        open.insert(position, object.clone());
    }

    pub fn remove(&self, object: &Arc<T>) {
        let mut open = self.0.lock();
        if let Ok(position) = open.binary_search_by_key(&Arc::as_ptr(object), Arc::as_ptr) {
            open.remove(position);
        }
    }
}

/// The use of a registry with nothing in it. Transports refer to a registry for ever, so it is
/// handed to the next job in place of being freed.
pub(super) struct RegistryLease(pub &'static Registry);

impl RegistryLease {
    pub fn take() -> Self {
        let spare = SPARE_REGISTRIES.lock().pop();
        Self(spare.unwrap_or_else(|| Box::leak(Box::new(Registry::empty()))))
    }
}

impl Drop for RegistryLease {
    fn drop(&mut self) {
        SPARE_REGISTRIES.lock().push(self.0);
    }
}

/// A reference to something that the child of a `fork` must neither use nor drop, since the child
/// lacks its threads, descriptors and shared mappings.
pub(super) struct ProcessLocal<T> {
    value: ManuallyDrop<Arc<T>>,
    forks: u64,
}

impl<T> ProcessLocal<T> {
    pub fn new(value: Arc<T>) -> Self {
        Self { value: ManuallyDrop::new(value), forks: FORKS.load(Relaxed) }
    }

    #[inline]
    pub fn get(&self) -> Result<&Arc<T>> {
        let forked = || Error::new(ErrorKind::Unavailable, "it belongs to the parent of this fork");
        (self.forks == FORKS.load(Relaxed)).then_some(&*self.value).ok_or_else(forked)
    }

    /// Runs a call on it.
    #[inline]
    pub fn call<R>(&self, call: impl FnOnce(&Arc<T>) -> Result<R>) -> Result<R> {
        let value = self.get()?;
        inside_call(|| call(value)).inspect_err(|_| exit::hold_other_thread())
    }
}

impl<T> Drop for ProcessLocal<T> {
    fn drop(&mut self) {
        if self.forks == FORKS.load(Relaxed) {
            // SAFETY: the value is not used again.
            inside_call(|| unsafe { ManuallyDrop::drop(&mut self.value) });
        }
    }
}

/// What the open listeners and endpoints share. It is made for the first, and ends with the last.
pub fn context() -> io::Result<Arc<Context>> {
    let mut shared = CONTEXT.lock();
    let context = shared.upgrade().map_or_else(|| Context::new().map(Arc::new), Ok)?;
    *shared = Arc::downgrade(&context);
    Ok(context)
}

/// Runs a call that may take locks which [`close_at_exit`] needs.
#[inline]
pub fn inside_call<T>(call: impl FnOnce() -> T) -> T {
    struct Inside(bool);
    impl Drop for Inside {
        #[inline]
        fn drop(&mut self) {
            rma::set_began_unwinding(self.0);
            count_calls(-1);
        }
    }
    count_calls(1);
    let _inside = Inside(rma::set_began_unwinding(thread::panicking()));
    call()
}

/// The fences are for a signal handler on this thread.
#[inline]
fn count_calls(step: i32) {
    compiler_fence(SeqCst);
    CALLS.set(CALLS.get().wrapping_add_signed(step));
    compiler_fence(SeqCst);
}

/// Delivers what the jobs and endpoints of the Rust interface have sent, and what the `others`
/// have, while `meanwhile` runs.
pub fn close_at_exit(others: impl FnOnce() -> Vec<Arc<Endpoint>>, meanwhile: impl FnOnce()) {
    let context = || CONTEXT.try_lock().and_then(|context| context.upgrade());
    // A signal handler that exits from inside a call may have interrupted a lock's holder.
    if CALLS.get() > 0 && !rma::is_between_polls() {
        let ranks = RANKS.0.try_lock();
        let unsettled = ranks.iter().flat_map(|all| all.iter()).filter(|it| !it.job.settle());
        let has_settled = ManuallyDrop::new(context()).as_ref().is_none_or(|it| it.settle());
        if unsettled.count() > 0 || !has_settled {
            log!(Error, "messages may be lost: a signal handler exits from inside a call");
        }
        return meanwhile();
    }
    let endpoints = || [others(), ENDPOINTS.0.lock().clone()].concat();
    exit::run(endpoints, || {
        let ranks = RANKS.0.lock().clone();
        ranks.iter().for_each(|rank| rank.leave_at_exit());
        // Other threads are still running, so nothing is taken apart.
        mem::forget(ranks);
        meanwhile();
    });
    ManuallyDrop::new(context()).iter().for_each(|context| context.halt());
}

/// Forgets the parent's objects.
///
/// # Safety
/// This must be the only thread.
pub unsafe fn abandon_after_fork() {
    FORKS.fetch_add(1, Relaxed);
    // SAFETY: the caller's condition.
    unsafe {
        lock::replace_after_fork(&LIFECYCLE, ());
        lock::replace_after_fork(&CONTEXT, Weak::new());
        lock::replace_after_fork(&RANKS.0, Vec::new());
        lock::replace_after_fork(&ENDPOINTS.0, Vec::new());
        lock::replace_after_fork(&SPARE_REGISTRIES, Vec::new());
    }
}
