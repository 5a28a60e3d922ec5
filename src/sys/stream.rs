//! The TCP connections of a running job, and of endpoints. No call blocks, and the child of a `fork` keeps none.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::time::{Duration, Instant};
use std::{io, mem, ptr};

use arrayvec::ArrayVec;
use rustix::event::{PollFd, PollFlags};
use rustix::io::Errno;
use rustix::net::{self, RecvFlags, SendFlags, Shutdown, sockopt};

use super::bytes::{Destination, Source};
use super::fd::Fd;
use super::tcp::{FLAGS, is_lost_connection, socket, wait_for_any};

/// The most ranges that one call sends.
pub const MOST_PARTS: usize = 32;

/// A socket that others connect to.
pub struct Listener(Fd);

impl Listener {
    /// Listens on a free port of `host`. The wildcard of IPv6 takes IPv4 too.
    pub fn bind(host: IpAddr) -> io::Result<Self> {
        Self::bind_port(host, 0)
    }

    /// [`bind`](Self::bind) for a `port` that is 0, free or lately closed.
    pub fn bind_port(host: IpAddr, port: u16) -> io::Result<Self> {
        let socket = Fd::open(|| socket(host))?;
        if host == Ipv6Addr::UNSPECIFIED {
            sockopt::set_ipv6_v6only(&socket, false)?;
        }
        // Before a free port is chosen, this would let the kernel pick one that is in use.
        sockopt::set_socket_reuseaddr(&socket, port != 0)?;
        net::bind(&socket, &SocketAddr::new(host, port))?;
        sockopt::set_socket_reuseaddr(&socket, true)?;
        net::listen(&socket, i32::MAX)?;
        Ok(Self(socket))
    }

    /// Listens on a free port of every address, in each family that the host has.
    pub fn bind_all() -> io::Result<Self> {
        Self::bind(Ipv6Addr::UNSPECIFIED.into())
            .or_else(|_| Self::bind(Ipv4Addr::UNSPECIFIED.into()))
    }

    /// The port that it has.
    pub fn port(&self) -> io::Result<u16> {
        Ok(SocketAddr::try_from(net::getsockname(&self.0)?)?.port())
    }

    /// The next connection, or `WouldBlock`.
    pub fn accept(&self) -> io::Result<Stream> {
        let lost_is_none = |error| if is_lost_connection(error) { Errno::AGAIN } else { error };
        Fd::open(|| net::accept_with(&self.0, FLAGS).map_err(lost_is_none)).map(Stream::new)
    }
}

/// One end of a connection.
pub struct Stream(Fd);

impl Stream {
    fn new(socket: Fd) -> Self {
        // Failure costs only speed, and a broken connection shows at its first use.
        let _ = sockopt::set_tcp_nodelay(&socket, true);
        Self(socket)
    }

    /// Two ends that need no network.
    #[cfg(any(test, fuzzing))]
    pub fn pair() -> [Self; 2] {
        let ends = net::socketpair(net::AddressFamily::UNIX, net::SocketType::STREAM, FLAGS, None);
        <[_; 2]>::from(ends.unwrap()).map(|end| Self(Fd::open(|| Ok(end)).unwrap()))
    }

    /// Starts connecting to `target`, from `source` if one is given. Once the socket is writable,
    /// [`check_connected`](Self::check_connected) has the outcome.
    pub fn dial(source: Option<IpAddr>, target: SocketAddr) -> io::Result<Self> {
        let stream = Self::new(Fd::open(|| socket(target.ip()))?);
        if let Some(source) = source {
            // Otherwise the port is lost to every other destination.
            stream.hint(libc::IPPROTO_IP, libc::IP_BIND_ADDRESS_NO_PORT, 1);
            net::bind(&stream, &SocketAddr::new(source, 0))?;
        }
        match net::connect(&stream, &target) {
            Ok(()) | Err(Errno::INPROGRESS | Errno::INTR) => Ok(stream),
            Err(error) => Err(error.into()),
        }
    }

    /// The outcome of [`dial`](Self::dial).
    pub fn check_connected(&self) -> io::Result<()> {
        sockopt::socket_error(self)??;
        // With nobody listening on a local port, TCP can connect a socket to itself.
        if Some(net::getsockname(self)?) == net::getpeername(self)? {
            return Err(Errno::CONNREFUSED.into());
        }
        Ok(())
    }

    /// [`check_connected`](Self::check_connected) for a socket that may not be writable yet.
    pub fn has_connected(&self) -> io::Result<bool> {
        let is_ready = wait_for_any(&mut [PollFd::new(self, PollFlags::OUT)], Instant::now())?;
        if is_ready { self.check_connected().map(|()| true) } else { Ok(false) }
    }

    /// The addresses of this end and of the other.
    pub fn hosts(&self) -> io::Result<(IpAddr, IpAddr)> {
        let host = |address| SocketAddr::try_from(address).map(|it| it.ip().to_canonical());
        Ok((host(net::getsockname(self)?)?, host(net::getpeername(self)?.ok_or(Errno::NOTCONN)?)?))
    }

    /// The address and port of the other end.
    pub fn peer(&self) -> io::Result<SocketAddr> {
        let peer = SocketAddr::try_from(net::getpeername(self)?.ok_or(Errno::NOTCONN)?)?;
        Ok(SocketAddr::new(peer.ip().to_canonical(), peer.port()))
    }

    /// Has the kernel send something whenever the connection has been idle for `interval`, so that
    /// no firewall forgets it.
    pub fn keep_alive(&self, interval: Duration) -> io::Result<()> {
        sockopt::set_tcp_keepidle(self, interval)?;
        sockopt::set_tcp_keepintvl(self, interval)?;
        Ok(sockopt::set_socket_keepalive(self, true)?)
    }

    /// Has the kernel end the connection once the other host has been silent for about `timeout`,
    /// or for 2 s if that is longer. The connection must carry too little to fill its window.
    pub fn watch_for_silence(&self, timeout: Duration) -> io::Result<()> {
        const LONGEST_INTERVAL: u64 = i16::MAX as u64;
        let interval = Duration::from_secs((timeout.as_secs() / 6).clamp(1, LONGEST_INTERVAL));
        // The kernel looks only when a probe is due, so it may be an interval late.
        let patience = timeout.saturating_sub(interval).max(interval).as_millis();
        sockopt::set_tcp_user_timeout(self, patience.min(i32::MAX as u128) as u32)?;
        self.keep_alive(interval)
    }

    /// Undoes [`watch_for_silence`](Self::watch_for_silence) but for its probes, for a connection
    /// whose window may stay full. [`is_silent`](Self::is_silent) then judges.
    pub fn only_probe(&self) -> io::Result<()> {
        Ok(sockopt::set_tcp_user_timeout(self, 0)?)
    }

    /// Whether the other host has been asked again and again, and not answered for `timeout`.
    pub fn is_silent(&self, timeout: Duration) -> bool {
        // SAFETY: all zeroes is valid, and the call writes no more than it is told.
        let info = unsafe {
            let mut info: libc::tcp_info = mem::zeroed();
            let (into, mut len) = ((&raw mut info).cast(), size_of_val(&info) as libc::socklen_t);
            libc::getsockopt(
                self.as_fd().as_raw_fd(),
                libc::IPPROTO_TCP,
                libc::TCP_INFO,
                into,
                &mut len,
            );
            info
        };
        (info.tcpi_probes > 1 || info.tcpi_retransmits > 1)
            && Duration::from_millis(info.tcpi_last_ack_recv.into()) > timeout
    }

    /// Has the kernel take no more while so many `bytes` have yet to leave. That does not limit
    /// what is in flight.
    pub fn limit_unsent(&self, bytes: libc::c_int) {
        self.hint(libc::IPPROTO_TCP, libc::TCP_NOTSENT_LOWAT, bytes);
    }

    /// Sets an option that we can do without.
    fn hint(&self, level: libc::c_int, option: libc::c_int, value: libc::c_int) {
        let (socket, len) = (self.as_fd().as_raw_fd(), size_of_val(&value) as libc::socklen_t);
        // SAFETY: the value is as long as the call is told.
        unsafe { libc::setsockopt(socket, level, option, (&raw const value).cast(), len) };
    }

    /// Sends as many of `bytes` as there is room for.
    pub fn send(&self, bytes: &[u8]) -> io::Result<usize> {
        Ok(net::send(self, bytes, SendFlags::NOSIGNAL)?)
    }

    /// Receives at least one byte. The end of the connection is `UnexpectedEof`.
    pub fn receive(&self, buffer: &mut [u8]) -> io::Result<usize> {
        match net::recv(self, buffer, RecvFlags::empty())? {
            (0, _) => Err(io::ErrorKind::UnexpectedEof.into()),
            (len, _) => Ok(len),
        }
    }

    /// [`send`](Self::send) for up to [`MOST_PARTS`] ranges, in one call.
    #[inline(never)]
    pub fn send_parts(&self, parts: &mut dyn Iterator<Item = Source<'_>>) -> io::Result<usize> {
        let mut vectors = ArrayVec::<_, MOST_PARTS>::new();
        parts.for_each(|part| vectors.push(vector(part)));
        let (socket, flags) = (self.as_fd().as_raw_fd(), libc::MSG_NOSIGNAL);
        // SAFETY: the kernel only reads the ranges, and checks that it can.
        count(unsafe {
            match vectors[..] {
                [only] => libc::send(socket, only.iov_base, only.iov_len, flags),
                _ => libc::sendmsg(socket, &message(&mut vectors), flags),
            }
        })
    }

    /// [`receive`](Self::receive) into two ranges.
    pub fn receive_parts(&self, parts: &[Destination<'_>; 2]) -> io::Result<usize> {
        let mut vectors = parts.map(|part| vector(part.as_source()));
        // SAFETY: the ranges may be written, and the kernel checks that it can.
        match count(unsafe {
            libc::recvmsg(self.as_fd().as_raw_fd(), &mut message(&mut vectors), 0)
        })? {
            0 => Err(io::ErrorKind::UnexpectedEof.into()),
            len => Ok(len),
        }
    }

    /// How many of the bytes sent the other host has yet to acknowledge.
    pub fn unacknowledged(&self) -> io::Result<u64> {
        let mut bytes: libc::c_int = 0;
        // SAFETY: the request stores one `int`.
        let result = unsafe { libc::ioctl(self.as_fd().as_raw_fd(), libc::TIOCOUTQ, &mut bytes) };
        count(result as isize)?;
        Ok(bytes as u64)
    }

    /// Sends the acknowledgement that the kernel may be holding back.
    pub fn acknowledge_now(&self) {
        // Failure costs only time.
        let _ = sockopt::set_tcp_quickack(self, true);
    }

    /// Ends the connection for both sides, whoever else holds this socket.
    pub fn hang_up(&self) {
        // It fails only if the connection has ended already.
        let _ = net::shutdown(self, Shutdown::Both);
    }
}

fn vector(bytes: Source<'_>) -> libc::iovec {
    libc::iovec {
        iov_base: ptr::with_exposed_provenance_mut(bytes.address()),
        iov_len: bytes.len(),
    }
}

fn message(vectors: &mut [libc::iovec]) -> libc::msghdr {
    // SAFETY: all zeroes is a message with no address and no control data.
    let mut message: libc::msghdr = unsafe { mem::zeroed() };
    (message.msg_iov, message.msg_iovlen) = (vectors.as_mut_ptr(), vectors.len() as _);
    message
}

fn count(result: isize) -> io::Result<usize> {
    result.try_into().map_err(|_| io::Error::last_os_error())
}

impl AsFd for Listener {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

impl AsFd for Stream {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}
