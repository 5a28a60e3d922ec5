//! Blocking on sockets until a deadline, for start-up. The sockets' own blocking mode is ignored.

use std::io::{self, ErrorKind};
use std::os::fd::AsFd;
use std::time::Instant;

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::Errno;
use rustix::net::{SendFlags, send};

/// Waits until `socket` is ready for `events`, or fails with [`ErrorKind::TimedOut`].
pub fn wait_for(socket: impl AsFd, events: PollFlags, deadline: Instant) -> io::Result<()> {
    if wait_for_any(&mut [PollFd::new(&socket, events)], deadline)? {
        Ok(())
    } else {
        Err(ErrorKind::TimedOut.into())
    }
}

/// Waits, through any signals, until one of `sockets` is ready. False if the deadline came first.
pub fn wait_for_any(sockets: &mut [PollFd<'_>], deadline: Instant) -> io::Result<bool> {
    loop {
        let left = deadline.saturating_duration_since(Instant::now());
        match poll(sockets, Timespec::try_from(left).ok().as_ref()) {
            Err(Errno::INTR) => {}
            ready => return Ok(ready? > 0),
        }
    }
}

/// Sends all of `bytes`, or fails with [`ErrorKind::TimedOut`].
pub fn send_all(socket: impl AsFd, mut bytes: &[u8], deadline: Instant) -> io::Result<()> {
    while !bytes.is_empty() {
        match send(&socket, bytes, SendFlags::NOSIGNAL | SendFlags::DONTWAIT) {
            Ok(sent) => bytes = &bytes[sent..],
            Err(Errno::AGAIN | Errno::INTR) => wait_for(&socket, PollFlags::OUT, deadline)?,
            Err(errno) => return Err(errno.into()),
        }
    }
    Ok(())
}
