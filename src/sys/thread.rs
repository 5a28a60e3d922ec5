//! Threads of the library's own, and what is done when any thread ends.
//!
//! glibc aborts the process if it has no memory to register the destructor of a thread-local. So no
//! thread-local here has one, and these threads are not the standard library's, which do.

use std::ffi::{CStr, c_int, c_void};
use std::hint::black_box;
use std::mem::MaybeUninit;
use std::panic::{self, AssertUnwindSafe};
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, OnceLock};
use std::time::Duration;
use std::{io, ptr};

use libc::{pthread_attr_t, pthread_key_t, pthread_t};
use rustix::thread::{NanosleepRelativeResult, Timespec, nanosleep};

use super::cancellation;
use super::checkers::sanitizers::{self, InsideLibrary};
use super::checkers::{leaks, valgrind};
use super::dl::Scope;
use super::lock::wait_until;
use super::signals::AllBlocked;

const STACK: usize = 2 << 20;

/// How many [`InUse`] there are.
static IN_USE: AtomicUsize = AtomicUsize::new(0);

/// Shared by a thread and its handle, so it lasts until both are gone.
struct InUse(());

impl InUse {
    fn new() -> Arc<Self> {
        IN_USE.fetch_add(1, Relaxed);
        Arc::new(Self(()))
    }
}

impl Drop for InUse {
    fn drop(&mut self) {
        IN_USE.fetch_sub(1, Relaxed);
    }
}

#[used]
#[cfg_attr(not(miri), unsafe(link_section = ".fini_array"))]
static AT_EXIT: extern "C" fn() = at_exit;

/// What a job or an endpoint that is still open uses is no leak.
extern "C" fn at_exit() {
    if IN_USE.load(Relaxed) != 0 {
        leaks::reveal();
    }
}

/// A thread that has been started. Dropping this lets it run on.
pub struct Thread {
    id: pthread_t,
    /// Whether the C library has been told that it need not keep the thread for us.
    is_detached: bool,
    in_use: Arc<InUse>,
}

fn checked(code: c_int) -> io::Result<()> {
    if code == 0 { Ok(()) } else { Err(io::Error::from_raw_os_error(code)) }
}

/// What glibc takes out of each stack, most of it for the program's thread-locals.
fn stack_overhead(attributes: *const pthread_attr_t) -> usize {
    type Query = unsafe extern "C" fn(*const pthread_attr_t) -> usize;
    // SAFETY: that is its signature, and the attributes are initialized.
    let ask = |scope: Scope| unsafe {
        Some(scope.function::<Query>(c"__pthread_get_minstack")?(attributes))
    };
    // Asking takes the loader's lock, which a thread of ours must not wait for.
    static KNOWN: AtomicUsize = AtomicUsize::new(0);
    if KNOWN.load(Relaxed) == 0 {
        KNOWN.store(Scope::global().and_then(ask).unwrap_or(libc::PTHREAD_STACK_MIN), Relaxed);
    }
    KNOWN.load(Relaxed)
}

thread_local! {
    static IS_OURS: std::cell::Cell<bool> = const { std::cell::Cell::new(false) };
}

/// Whether the library has started this thread.
pub fn is_ours() -> bool {
    IS_OURS.get()
}

/// Whether this thread has given its processor up while it could have run, since it last asked.
pub fn has_been_displaced() -> bool {
    thread_local! {
        static SWITCHES: std::cell::Cell<libc::c_long> = const { std::cell::Cell::new(0) };
    }
    let mut usage = MaybeUninit::<libc::rusage>::zeroed();
    // SAFETY: the call fills the structure in, and zeroes are a valid one if it fails.
    let switches = unsafe {
        libc::getrusage(libc::RUSAGE_THREAD, usage.as_mut_ptr());
        usage.assume_init().ru_nivcsw
    };
    SWITCHES.replace(switches) != switches
}

/// Starts a thread that takes no signals.
pub fn spawn<F: FnOnce() + Send + 'static>(name: &'static CStr, body: F) -> io::Result<Thread> {
    extern "C" fn run<F: FnOnce()>(start: *mut c_void) -> *mut c_void {
        let _inside = InsideLibrary::enter();
        // SAFETY: `spawn` has given this box up.
        let (name, _in_use, body) =
            *unsafe { Box::from_raw(start.cast::<(&CStr, Arc<InUse>, F)>()) };
        IS_OURS.set(true);
        let _ = rustix::thread::set_name(name);
        let table = valgrind::thread_table();
        black_box(&table);
        // A panic has been printed already.
        let _ = panic::catch_unwind(AssertUnwindSafe(body));
        black_box(&table);
        ptr::null_mut()
    }

    let _inherited = AllBlocked::enter();
    // ThreadSanitizer reports a thread that has ended and was never joined, as that of an endpoint
    // has if the peer has left and the program exits without closing it.
    let (is_detached, in_use) = (sanitizers::checks_threads(), InUse::new());
    let (mut attributes, mut id) = (MaybeUninit::uninit(), MaybeUninit::uninit());
    let attributes = attributes.as_mut_ptr();
    // SAFETY: the attributes are used between their start and their end. The box is the new
    // thread's if there is one, and then so is the id.
    unsafe {
        checked(libc::pthread_attr_init(attributes))?;
        // If the size is refused, the default stands.
        libc::pthread_attr_setstacksize(attributes, STACK + stack_overhead(attributes));
        if is_detached {
            libc::pthread_attr_setdetachstate(attributes, libc::PTHREAD_CREATE_DETACHED);
        }
        let start = Box::into_raw(Box::new((name, in_use.clone(), body)));
        let code = libc::pthread_create(id.as_mut_ptr(), attributes, run::<F>, start.cast());
        libc::pthread_attr_destroy(attributes);
        checked(code).inspect_err(|_| drop(Box::from_raw(start)))?;
        Ok(Thread { id: id.assume_init(), is_detached, in_use })
    }
}

impl Thread {
    /// Waits for it to end, unless a callback on that very thread is asking.
    pub fn join(mut self) {
        let _uncancelled = cancellation::Disabled::enter();
        // SAFETY: these only compare two numbers.
        if unsafe { libc::pthread_equal(self.id, libc::pthread_self()) } != 0 {
            return;
        }
        if self.is_detached {
            wait_until(|| Arc::get_mut(&mut self.in_use).is_some());
        } else {
            // SAFETY: it is neither joined nor detached.
            unsafe { libc::pthread_join(self.id, ptr::null_mut()) };
            self.is_detached = true;
        }
    }
}

impl Drop for Thread {
    fn drop(&mut self) {
        if !self.is_detached {
            // SAFETY: it is neither joined nor detached.
            unsafe { libc::pthread_detach(self.id) };
        }
    }
}

/// Sleeps for `time`, through any signals. Unlike the standard library's, it is no cancellation
/// point.
pub fn sleep(time: Duration) {
    let mut left = Timespec::try_from(time).unwrap_or(Timespec { tv_sec: i64::MAX, tv_nsec: 0 });
    while let NanosleepRelativeResult::Interrupted(rest) = nanosleep(&left) {
        left = rest;
    }
}

/// Something for a thread to do as it ends.
pub struct AtExit {
    action: fn(),
    key: OnceLock<Option<pthread_key_t>>,
}

impl AtExit {
    /// No thread does the `action` until it has asked to.
    pub const fn new(action: fn()) -> Self {
        Self { action, key: OnceLock::new() }
    }

    /// Has this thread do it. Where there is no memory or key for that, it is not done.
    pub fn arm(&'static self) {
        unsafe extern "C" fn act(this: *mut c_void) {
            let _inside = InsideLibrary::enter();
            // SAFETY: it is the value that `arm` set.
            (unsafe { &*this.cast::<AtExit>() }.action)();
        }

        let key = self.key.get_or_init(|| {
            let mut key = 0;
            // SAFETY: `key` is writable, and `act` is never unloaded.
            (unsafe { libc::pthread_key_create(&mut key, Some(act)) } == 0).then_some(key)
        });
        if let Some(key) = *key {
            // SAFETY: the key exists.
            unsafe { libc::pthread_setspecific(key, ptr::from_ref(self).cast()) };
        }
    }
}

/// How long this thread has run.
pub fn processor_time() -> Duration {
    rustix::time::clock_gettime(rustix::time::ClockId::ThreadCPUTime).try_into().unwrap_or_default()
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::AtomicU32;

    use super::*;

    #[test]
    fn only_a_thread_that_has_asked_acts_at_its_exit_and_only_once() {
        static EXITS: AtomicU32 = AtomicU32::new(0);
        static COUNT: AtExit = AtExit::new(|| _ = EXITS.fetch_add(1, Relaxed));
        for (times, exits) in [(0, 0), (2, 1), (1, 2)] {
            spawn(c"test", move || (0..times).for_each(|_| COUNT.arm())).unwrap().join();
            assert_eq!(EXITS.load(Relaxed), exits);
        }
    }
}
