//! Standard error, with no lock, no buffer and no `SIGPIPE`.
//!
//! Once standard error is closed, its number goes to whatever the program opens next. A message
//! must not end up in that file or socket.

use std::os::fd::BorrowedFd;
use std::sync::OnceLock;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use rustix::fs::fstat;
use rustix::io::{Errno, FdFlags, fcntl_getfd};
use rustix::stdio::{stderr, stdout};
use rustix::termios::isatty;

use super::signals::AllBlocked;

/// A device and an inode.
type File = (u64, u64);

/// What standard error was when the library was loaded.
static ORIGINAL: OnceLock<File> = OnceLock::new();
static WAS_CLOSED: AtomicBool = AtomicBool::new(false);

#[used]
#[cfg_attr(not(miri), unsafe(link_section = ".init_array"))]
static AT_LOAD: extern "C" fn() = at_load;

extern "C" fn at_load() {
    match file_of(stderr()) {
        Some(file) => _ = ORIGINAL.set(file),
        None => note_closed(),
    }
}

/// Records that descriptor 2 has been found closed.
pub(super) fn note_closed() {
    WAS_CLOSED.store(true, Relaxed);
}

fn file_of(descriptor: BorrowedFd<'_>) -> Option<File> {
    fstat(descriptor).ok().map(|status| (status.st_dev as _, status.st_ino as _))
}

/// Whether descriptor 2 is meant for messages.
#[inline(never)]
fn is_standard_error() -> bool {
    let Some(file) = file_of(stderr()) else {
        note_closed();
        return false;
    };
    if ORIGINAL.get() == Some(&file) {
        return true;
    }
    // It is another file now. A deliberate redirection with `dup2` or `freopen` has no
    // close-on-exec flag, unlike most files that only took over the number.
    fcntl_getfd(stderr()) == Ok(FdFlags::empty())
        && (!WAS_CLOSED.load(Relaxed) || isatty(stderr()) || file_of(stdout()) == Some(file))
}

/// Writes `bytes` if that is possible.
pub fn write(bytes: &[u8]) {
    if is_standard_error() {
        let blocked = AllBlocked::enter();
        if rustix::io::write(stderr(), bytes) == Err(Errno::PIPE) {
            blocked.discard(libc::SIGPIPE);
        }
    }
}
