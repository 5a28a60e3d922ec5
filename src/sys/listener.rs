//! Listening sockets, and reserving a port for one.

use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};

use rustix::io::Errno;
use rustix::net::{self, Shutdown, SocketAddrUnix, sockopt};

use super::fd::{Fd, forward_as_fd};
use super::resolve::canonical;
use super::stream::{FLAGS, Stream, tcp_socket, unix_socket};

/// A socket that others connect to.
pub struct Listener(Fd);

impl Listener {
    /// Listens on `address`, whose port may be 0, free or lately closed. The wildcard of IPv6 takes
    /// IPv4 too, and works on a host that has only that.
    pub fn bind(address: SocketAddr) -> io::Result<Self> {
        Self::bind_either_family(address, false)
    }

    /// [`bind`](Self::bind) for a port that may also be under a
    /// [`Reservation`].
    pub fn bind_reserved(address: SocketAddr) -> io::Result<Self> {
        // `SO_REUSEPORT` is only the second try. If it were always set, two jobs that name the same
        // port would both succeed, and each get some of the connections.
        match Self::bind(address) {
            Err(error) if error.kind() == io::ErrorKind::AddrInUse => {
                Self::bind_either_family(address, true)
            }
            bound => bound,
        }
    }

    /// Listens on the abstract Unix socket `name`.
    pub fn bind_unix(name: &str) -> io::Result<Self> {
        let socket = unix_socket()?;
        net::bind(&socket, &SocketAddrUnix::new_abstract_name(name.as_bytes())?)?;
        Self::listen(socket)
    }

    fn bind_either_family(address: SocketAddr, shares_port: bool) -> io::Result<Self> {
        let attempt = |address: SocketAddr| {
            let socket = tcp_socket(address.ip())?;
            if address.ip() == Ipv6Addr::UNSPECIFIED {
                sockopt::set_ipv6_v6only(&socket, false)?;
            }
            // Before a free port is chosen, this would let the kernel pick one that is in use.
            sockopt::set_socket_reuseaddr(&socket, address.port() != 0)?;
            sockopt::set_socket_reuseport(&socket, shares_port)?;
            net::bind(&socket, &address)?;
            sockopt::set_socket_reuseaddr(&socket, true)?;
            Self::listen(socket)
        };
        attempt(address).or_else(|error| match address.ip() == Ipv6Addr::UNSPECIFIED {
            true if error.kind() != io::ErrorKind::AddrInUse => {
                attempt((Ipv4Addr::UNSPECIFIED, address.port()).into())
            }
            _ => Err(error),
        })
    }

    fn listen(socket: Fd) -> io::Result<Self> {
        // The kernel cuts this to the longest queue that it allows.
        net::listen(&socket, i32::MAX)?;
        Ok(Self(socket))
    }

    /// The address and port that it has.
    pub fn address(&self) -> io::Result<SocketAddr> {
        Ok(net::getsockname(&self.0)?.try_into()?)
    }

    /// Refuses further callers, even if the child of a `fork` still holds the socket.
    pub fn stop(&self) {
        let _ = net::shutdown(self, Shutdown::Both);
    }

    /// The next connection with its caller's address, which a Unix socket lacks, or `WouldBlock`.
    pub fn accept(&self) -> io::Result<(Stream, Option<SocketAddr>)> {
        let mut caller = None;
        let socket = Fd::open(|| match net::acceptfrom_with(&self.0, FLAGS) {
            Ok((socket, address)) => {
                caller = address.and_then(|address| address.try_into().ok());
                Ok(socket)
            }
            Err(error) => Err(if is_lost_connection(error) { Errno::AGAIN } else { error }),
        })?;
        Ok((Stream::new(socket), caller.map(canonical)))
    }
}

forward_as_fd!(Listener, 0);

/// Holds a port without listening on it, so that only
/// [`Listener::bind_reserved`], by the same user, can have it.
pub struct Reservation {
    address: SocketAddr,
    _socket: Fd,
}

impl Reservation {
    /// Reserves a free port of `host`.
    pub fn new(host: IpAddr) -> io::Result<Self> {
        let socket = tcp_socket(host)?;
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
fn is_lost_connection(error: Errno) -> bool {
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

#[cfg(test)]
mod tests {
    use std::io::ErrorKind;
    use std::net::TcpListener;
    use std::os::fd::AsFd;
    use std::time::{Duration, Instant};

    use rustix::event::PollFlags;
    use rustix::io::{FdFlags, fcntl_getfd};

    use super::*;
    use crate::sys::blocking::wait_for;
    use crate::sys::stream::Traffic;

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
