//! TCP sockets that never block and are closed on `exec`.

use std::io::{self, ErrorKind};
use std::net::{IpAddr, SocketAddr, TcpListener, TcpStream};
use std::os::fd::{AsFd, OwnedFd};
use std::time::Instant;

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::Errno;
use rustix::net::{self, AddressFamily, SocketFlags, SocketType, sockopt};
use rustix::process::{Resource, getrlimit};

pub(super) const FLAGS: SocketFlags = SocketFlags::CLOEXEC.union(SocketFlags::NONBLOCK);

/// Holds a port without listening on it, so that only [`listen`], by the same user, can have it.
pub struct Reservation {
    address: SocketAddr,
    _socket: OwnedFd,
}

impl Reservation {
    /// Reserves a free port of `host`.
    pub fn new(host: IpAddr) -> io::Result<Self> {
        let socket = socket(host)?;
        // Sharing is allowed only after binding, or the kernel might pick a port already shared.
        net::bind(&socket, &SocketAddr::new(host, 0))?;
        sockopt::set_socket_reuseport(&socket, true)?;
        Ok(Self { address: net::getsockname(&socket)?.try_into()?, _socket: socket })
    }

    /// The address and port held.
    pub fn address(&self) -> SocketAddr {
        self.address
    }
}

/// Listens on `address`, whose port may be free, lately closed or under a [`Reservation`].
pub fn listen(address: SocketAddr) -> io::Result<TcpListener> {
    let attempt = |share_port| {
        let socket = socket(address.ip())?;
        sockopt::set_socket_reuseaddr(&socket, true)?;
        sockopt::set_socket_reuseport(&socket, share_port)?;
        net::bind(&socket, &address)?;
        // The kernel cuts this to the longest queue that it allows.
        net::listen(&socket, i32::MAX)?;
        Ok(socket)
    };
    // A listener that always shared would let two jobs that name one port split its callers.
    let socket = match attempt(false) {
        Err(Errno::ADDRINUSE) => attempt(true),
        other => other,
    };
    Ok(socket?.into())
}

/// The next connection that waits on `listener`, if there is one.
pub fn accept(listener: &TcpListener) -> io::Result<Option<TcpStream>> {
    match net::accept_with(listener, FLAGS) {
        Ok(socket) => Ok(Some(without_delay(socket))),
        Err(errno) if errno == Errno::AGAIN || is_lost_connection(errno) => Ok(None),
        Err(errno) => Err(errno.into()),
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

/// Connects to `target`, from `source` if one is given.
pub fn connect(
    source: Option<IpAddr>,
    target: SocketAddr,
    deadline: Instant,
) -> io::Result<TcpStream> {
    let socket = socket(target.ip())?;
    // Our local port may be the very one that a listener is about to ask for.
    sockopt::set_socket_reuseaddr(&socket, true)?;
    if let Some(source) = source {
        net::bind(&socket, &SocketAddr::new(source, 0))?;
    }
    match net::connect(&socket, &target) {
        Err(Errno::INPROGRESS | Errno::INTR) => {
            wait_for(&socket, PollFlags::OUT, deadline)?;
            sockopt::socket_error(&socket)??;
        }
        outcome => outcome?,
    }
    let stream = without_delay(socket);
    // With nobody listening on a local port, TCP can connect a socket to itself.
    if stream.local_addr()? == stream.peer_addr()? {
        return Err(Errno::CONNREFUSED.into());
    }
    Ok(stream)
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

fn without_delay(socket: OwnedFd) -> TcpStream {
    // Failure costs only speed, and a broken connection shows at its first use.
    let _ = sockopt::set_tcp_nodelay(&socket, true);
    socket.into()
}

#[cfg(test)]
mod tests {
    use std::net::Ipv4Addr;
    use std::time::Duration;

    use rustix::io::{FdFlags, fcntl_getfd};

    use super::*;

    const LOOPBACK: IpAddr = IpAddr::V4(Ipv4Addr::LOCALHOST);

    #[test]
    fn a_reserved_port_is_ours_alone_before_and_after_each_use() {
        let reservation = Reservation::new(LOOPBACK).unwrap();
        let address = reservation.address();
        for _ in 0..3 {
            let stolen = TcpListener::bind(address);
            assert_eq!(stolen.unwrap_err().kind(), ErrorKind::AddrInUse);

            let deadline = Instant::now() + Duration::from_secs(10);
            let listener = listen(address).unwrap();
            let caller = connect(None, address, deadline).unwrap();
            wait_for(&listener, PollFlags::IN, deadline).unwrap();
            let callee = accept(&listener).unwrap().unwrap();
            for socket in [listener.as_fd(), caller.as_fd(), callee.as_fd()] {
                assert_eq!(fcntl_getfd(socket), Ok(FdFlags::CLOEXEC));
            }
        }
    }

    #[test]
    fn two_listeners_cannot_share_an_unreserved_port() {
        let first = listen((LOOPBACK, 0).into()).unwrap();
        let second = listen(first.local_addr().unwrap());
        assert_eq!(second.unwrap_err().kind(), ErrorKind::AddrInUse);
    }
}
