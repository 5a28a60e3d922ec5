//! Marking the descriptors that another library has opened as close-on-exec.
//!
//! libfabric's providers and libpmix do not, so a program that a rank executes would inherit them.
//! The application's own must be left alone, since it may mean a child to have them.

use std::fs;
use std::net::SocketAddr;
use std::os::fd::RawFd;
use std::path::PathBuf;

use rustix::io::{FdFlags, fcntl_getfd, fcntl_setfd};
use rustix::net::{getpeername, getsockname};

use super::fd::by_number;

/// A descriptor that an executed program would inherit.
#[derive(PartialEq, Eq)]
pub struct Inheritable {
    number: RawFd,
    /// What `/proc` says that it refers to.
    pub target: PathBuf,
}

impl Inheritable {
    /// All those of this process. There are none where `/proc` is missing.
    pub fn list() -> Vec<Self> {
        let describe = |entry: fs::DirEntry| {
            let number = entry.file_name().to_str()?.parse().ok()?;
            fcntl_getfd(by_number(number)).ok().filter(FdFlags::is_empty)?;
            Some(Self { number, target: fs::read_link(entry.path()).ok()? })
        };
        fs::read_dir("/proc/self/fd").into_iter().flatten().flatten().filter_map(describe).collect()
    }

    /// Its own address, if it is an IP socket.
    pub fn local_address(&self) -> Option<SocketAddr> {
        getsockname(by_number(self.number)).ok()?.try_into().ok()
    }

    /// The other end's address, if it is a connected IP socket.
    pub fn peer_address(&self) -> Option<SocketAddr> {
        getpeername(by_number(self.number)).ok()??.try_into().ok()
    }
}

/// Marks each inheritable descriptor that is not among those from `before`, and `is_the_librarys`.
pub fn mark(before: &[Inheritable], is_the_librarys: impl Fn(&Inheritable) -> bool) {
    let new = Inheritable::list().into_iter().filter(|each| !before.contains(each));
    for each in new.filter(is_the_librarys) {
        // It fails only if the descriptor has been closed.
        let _ = fcntl_setfd(by_number(each.number), FdFlags::CLOEXEC);
    }
}
