//! Keeping the libraries that we load from taking over the program's signal handlers.

use std::ffi::{CStr, CString, c_int};
use std::{mem, ptr};

use super::dl::{library_at, loaded_libraries};
use super::environment::with_defaults;
use super::lock::Mutex;
use super::signals::AllBlocked;
use super::stack::on_large_stack;

/// What stops the libraries that are known to set handlers from doing so.
const NO_HANDLERS: &[&CStr] = &[
    c"IPATH_NO_BACKTRACE=1", // PSM
    c"HFI_NO_BACKTRACE=1",   // The first releases of PSM2
    c"UCX_HANDLE_ERRORS=none",
    c"UCX_DEBUG_SIGNO=0",
];

/// Parts of the names of network libraries, which an MPI may have loaded before we use them.
const NETWORK_LIBRARIES: [&str; 5] = ["libfabric", "-fi.so", "libinfinipath", "libpsm", "libucs"];

/// The libraries that have appeared while [`Dispositions`] were saved.
static LOADED_BY_US: Mutex<Vec<CString>> = Mutex::new(Vec::new());

/// Runs a `call` that loads or opens another library. Threads that it starts take no signals, and
/// it leaves no handler behind.
pub fn with_signals_kept<T>(call: impl FnOnce() -> T) -> T {
    let _inherited = AllBlocked::enter();
    on_large_stack(|| {
        with_defaults(NO_HANDLERS, || {
            let _restored = Dispositions::save();
            call()
        })
    })
}

/// Puts back, when dropped, each disposition that another library has changed since it was made.
/// A handler that a thread of the program's has set meanwhile stays.
pub struct Dispositions {
    actions: Vec<(c_int, libc::sigaction)>,
    libraries: Vec<CString>,
}

impl Dispositions {
    /// Notes them all.
    pub fn save() -> Self {
        let libraries = loaded_libraries();
        let with_action = |signal| Some((signal, disposition(signal)?));
        Self { actions: (1..=libc::SIGRTMAX()).filter_map(with_action).collect(), libraries }
    }
}

impl Drop for Dispositions {
    fn drop(&mut self) {
        let new = loaded_libraries().into_iter().filter(|path| !self.libraries.contains(path));
        LOADED_BY_US.lock().extend(new);
        for (signal, before) in &self.actions {
            let Some(now) = disposition(*signal) else { continue };
            // Setting one that has not changed could discard a pending signal.
            if (now.sa_sigaction, now.sa_flags) != (before.sa_sigaction, before.sa_flags)
                && !is_the_programs(now.sa_sigaction)
            {
                // SAFETY: the action is one that the process had.
                unsafe { libc::sigaction(*signal, before, ptr::null_mut()) };
            }
        }
    }
}

fn is_the_programs(handler: libc::sighandler_t) -> bool {
    let is_foreign = |path: CString| {
        let name = path.to_string_lossy();
        let file = name.rsplit('/').next().unwrap_or_default();
        NETWORK_LIBRARIES.iter().any(|part| file.contains(part))
            || LOADED_BY_US.lock().contains(&path)
    };
    ![libc::SIG_DFL, libc::SIG_IGN].contains(&handler)
        && !library_at(handler).is_some_and(is_foreign)
}

fn disposition(signal: c_int) -> Option<libc::sigaction> {
    // SAFETY: a zeroed action is valid, and the call only writes it.
    unsafe {
        let mut action = mem::zeroed();
        (libc::sigaction(signal, ptr::null(), &mut action) == 0).then_some(action)
    }
}
