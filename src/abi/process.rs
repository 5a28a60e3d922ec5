//! The library's one instance in a process, and what `exit` and `fork` do to it.

use std::{mem, panic};

use super::handles;
use crate::job::Job;
use crate::memory::Registry;
use crate::sys::checkers::leaks;
use crate::sys::checkers::sanitizers::InsideLibrary;
use crate::sys::gate::{self, Gate};
use crate::sys::{cancellation, fd};
use crate::{api, bootstrap, endpoint, rma};

/// Open between `photon_init` and `photon_finalize`.
pub static JOB: Gate<Job> = Gate::closed();

/// Outlives any job: programs register before init, and read key records after release.
pub static REGISTRY: Registry = Registry::empty();

#[used]
#[cfg_attr(not(miri), unsafe(link_section = ".init_array"))]
static AT_LOAD: extern "C" fn() = at_load;

/// A destructor runs after the program's own `atexit` handlers, which may still call us. The
/// priority puts it after the program's own destructors too, when the library is linked statically.
#[used]
#[cfg_attr(not(miri), unsafe(link_section = ".fini_array.00100"))]
static AT_EXIT: extern "C" fn() = at_exit;

extern "C" fn at_load() {
    // SAFETY: the handlers are called as their conditions require, and are never unloaded.
    unsafe { libc::pthread_atfork(Some(before_fork), Some(in_parent), Some(in_child)) };
}

/// Programs exit without `photon_finalize`. Other threads may still be running, so nothing is
/// taken apart.
extern "C" fn at_exit() {
    let _guards = (cancellation::Disabled::enter(), InsideLibrary::enter());
    let leave_job = || drop(panic::catch_unwind(super::lifecycle::leave_at_exit));
    let _ = panic::catch_unwind(|| api::process::close_at_exit(handles::open_endpoints, leave_job));
    // A launcher may end the process as soon as it has left.
    if !gate::is_inside() || rma::is_between_polls() {
        let _ = panic::catch_unwind(bootstrap::leave_launcher);
    }
}

unsafe extern "C" fn before_fork() {
    mem::forget(fd::OPEN.lock());
}

unsafe extern "C" fn in_parent() {
    // SAFETY: `before_fork` took the lock on this thread.
    unsafe { fd::OPEN.force_unlock() };
}

/// The child is no rank. It has no progress thread and none of the shared mappings, so the
/// parent's job is forgotten rather than dropped.
unsafe extern "C" fn in_child() {
    JOB.abandon();
    endpoint::exit::reset_after_fork();
    // SAFETY: this is the only thread, and everything that owned a descriptor is forgotten.
    unsafe {
        leaks::reveal_after_fork();
        api::process::abandon_after_fork();
        fd::OPEN.raw().reset_after_fork();
        fd::OPEN.lock().close_all();
        REGISTRY.after_fork();
        handles::abandon_after_fork();
    }
}
