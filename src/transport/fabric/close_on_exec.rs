//! Keeping a provider's descriptors from `exec`. Most open them with no thought of it.
//!
//! The application's own must be left alone, since it may mean a child to have them.

use std::fs;
use std::net::SocketAddr;
use std::os::fd::{BorrowedFd, RawFd};

use rustix::io::{FdFlags, fcntl_getfd, fcntl_setfd};
use rustix::net::{getpeername, getsockname};

/// Calls `visit` with each descriptor that a program would inherit.
fn visit_inheritable(mut visit: impl FnMut(RawFd, BorrowedFd<'_>)) {
    let entries = fs::read_dir("/proc/self/fd").into_iter().flatten().flatten();
    for number in entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok()) {
        // SAFETY: if another thread has closed it, the calls that are made on it only fail.
        let descriptor = unsafe { BorrowedFd::borrow_raw(number) };
        if fcntl_getfd(descriptor).is_ok_and(|flags| flags.is_empty()) {
            visit(number, descriptor);
        }
    }
}

fn withhold(descriptor: BorrowedFd<'_>) {
    let _ = fcntl_setfd(descriptor, FdFlags::CLOEXEC);
}

/// Withholds what `open` leaves open, but for pipes and files: other threads make those for
/// children.
pub fn withholding_new<T>(open: impl FnOnce() -> T) -> T {
    let mut before = Vec::new();
    visit_inheritable(|number, _| before.push(number));
    let opened = open();
    visit_inheritable(|number, descriptor| {
        let is_of_a_providers_kind = || {
            let target = fs::read_link(format!("/proc/self/fd/{number}")).unwrap_or_default();
            ["socket:", "anon_inode:", "/dev/"]
                .iter()
                .any(|kind| target.to_string_lossy().starts_with(kind))
        };
        if !before.contains(&number) && is_of_a_providers_kind() {
            withhold(descriptor);
        }
    });
    opened
}

/// Withholds the connections that were accepted at `ours`, or made to `theirs`.
pub fn withhold_connections(ours: SocketAddr, theirs: SocketAddr) {
    visit_inheritable(|_, socket| {
        let local = getsockname(socket).ok().and_then(|address| address.try_into().ok());
        let remote = getpeername(socket).ok().flatten().and_then(|address| address.try_into().ok());
        if local == Some(ours) || remote == Some(theirs) {
            withhold(socket);
        }
    });
}
