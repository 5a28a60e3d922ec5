//! What the users of TCP sockets share: holding a port, waiting for sockets, and wording errors.

use std::io::{self, ErrorKind};
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::os::fd::{AsFd, OwnedFd};
use std::time::Instant;

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::Errno;
use rustix::net::{self, AddressFamily, SocketFlags, SocketType, sockopt};
use rustix::process::{Resource, getrlimit};

use super::fd::Fd;

pub(super) const FLAGS: SocketFlags = SocketFlags::CLOEXEC.union(SocketFlags::NONBLOCK);

/// Holds a port without listening on it, so that only
/// [`Listener::bind_reserved`](super::stream::Listener::bind_reserved), by the same user, can have it.
pub struct Reservation {
    address: SocketAddr,
    _socket: Fd,
}

impl Reservation {
    /// Reserves a free port of `host`.
    pub fn new(host: IpAddr) -> io::Result<Self> {
        let socket = Fd::open(|| socket(host))?;
        match net::bind(&socket, &SocketAddr::new(host, 0)) {
            // Loopback is down. The port still names the Unix socket that stands in for it.
            Err(Errno::ADDRNOTAVAIL) if host == Ipv4Addr::LOCALHOST => {
                net::bind(&socket, &SocketAddr::from((Ipv4Addr::UNSPECIFIED, 0)))?;
            }
            bound => bound?,
        }
        // Sharing is allowed only after binding, or the kernel might pick a port already shared.
        sockopt::set_socket_reuseport(&socket, true)?;
        let port = SocketAddr::try_from(net::getsockname(&socket)?)?.port();
        Ok(Self { address: SocketAddr::new(host, port), _socket: socket })
    }

    /// The address and port held.
    pub fn address(&self) -> SocketAddr {
        self.address
    }
}

/// Linux's `accept` reports the network errors of a connection that is already lost.
pub(super) fn is_lost_connection(error: Errno) -> bool {
    matches!(
        error,
        Errno::INTR
            | Errno::CONNABORTED
            | Errno::PROTO
            | Errno::NOPROTOOPT
            | Errno::NONET
            | Errno::OPNOTSUPP
            | Errno::NETDOWN
            | Errno::NETUNREACH
            | Errno::HOSTDOWN
            | Errno::HOSTUNREACH
    )
}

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

/// Whether `error` says that no more descriptors can be opened.
pub fn is_descriptor_limit(error: &io::Error) -> bool {
    matches!(Errno::from_io_error(error), Some(Errno::MFILE | Errno::NFILE))
}

/// `error` in words, with the limit and its value if the process is out of descriptors.
pub fn explain(error: io::Error) -> String {
    match (Errno::from_io_error(&error), getrlimit(Resource::Nofile).current) {
        (Some(Errno::MFILE), Some(limit)) => {
            format!("the limit of {limit} open files (ulimit -n) is reached")
        }
        _ => error.to_string(),
    }
}

pub(super) fn socket(address: IpAddr) -> rustix::io::Result<OwnedFd> {
    let family = match address {
        IpAddr::V4(_) => AddressFamily::INET,
        IpAddr::V6(_) => AddressFamily::INET6,
    };
    net::socket_with(family, SocketType::STREAM, FLAGS, None)
}

#[cfg(test)]
mod tests {
    use std::net::TcpListener;
    use std::time::Duration;

    use rustix::io::{FdFlags, fcntl_getfd};

    use super::*;
    use crate::sys::stream::{Listener, Stream, Traffic};

    const LOOPBACK: IpAddr = IpAddr::V4(Ipv4Addr::LOCALHOST);

    #[test]
    fn a_reserved_port_is_ours_alone_before_and_after_each_use() {
        let reservation = Reservation::new(LOOPBACK).unwrap();
        let address = reservation.address();
        for _ in 0..3 {
            let stolen = TcpListener::bind(address);
            assert_eq!(stolen.unwrap_err().kind(), ErrorKind::AddrInUse);

            let deadline = Instant::now() + Duration::from_secs(10);
            let listener = Listener::bind_reserved(address).unwrap();
            let caller = Stream::dial(None, address, Traffic::Bulk).unwrap();
            wait_for(&listener, PollFlags::IN, deadline).unwrap();
            let (callee, _) = listener.accept().unwrap();
            for socket in [listener.as_fd(), caller.as_fd(), callee.as_fd()] {
                assert_eq!(fcntl_getfd(socket), Ok(FdFlags::CLOEXEC));
            }
        }
    }

    #[test]
    fn two_listeners_cannot_share_an_unreserved_port() {
        let first = Listener::bind_reserved((LOOPBACK, 0).into()).unwrap();
        let second = Listener::bind_reserved(first.address().unwrap());
        assert_eq!(second.err().unwrap().kind(), ErrorKind::AddrInUse);
    }
}
