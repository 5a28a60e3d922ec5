//! Keeping what libpmix opens from the programs that a rank executes.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::os::fd::{BorrowedFd, RawFd};
use std::path::PathBuf;
use std::{env, fs};

use rustix::io::{FdFlags, fcntl_setfd};
use rustix::net::getpeername;

/// Descriptors, and what each refers to.
pub type Open = BTreeMap<RawFd, PathBuf>;

/// Those of this process. There are none where `/proc` does not say.
pub fn open() -> Open {
    let describe = |entry: fs::DirEntry| {
        Some((entry.file_name().to_str()?.parse().ok()?, fs::read_link(entry.path()).ok()?))
    };
    fs::read_dir("/proc/self/fd").into_iter().flatten().flatten().filter_map(describe).collect()
}

/// Marks the descriptors that are new since `before` and lead to the server or to its files. Any
/// other new one may be the work of another thread of the program's.
pub fn close_on_exec(before: &Open) {
    let directory = env::var_os("PMIX_SERVER_TMPDIR").and_then(|path| fs::canonicalize(path).ok());
    let servers: Vec<SocketAddr> = env::vars_os()
        .filter(|(name, _)| name.as_encoded_bytes().starts_with(b"PMIX_SERVER_URI"))
        .filter_map(|(_, uri)| uri.to_str()?.rsplit_once("://")?.1.parse().ok())
        .collect();
    for (number, target) in open().into_iter().filter(|(fd, to)| before.get(fd) != Some(to)) {
        // SAFETY: the calls below are harmless even if the number has just been closed.
        let fd = unsafe { BorrowedFd::borrow_raw(number) };
        let peer = getpeername(fd).ok().flatten().and_then(|peer| peer.try_into().ok());
        if peer.is_some_and(|peer| servers.contains(&peer))
            || directory.as_ref().is_some_and(|directory| target.starts_with(directory))
        {
            // It fails only if the descriptor has been closed.
            let _ = fcntl_setfd(fd, FdFlags::CLOEXEC);
        }
    }
}
