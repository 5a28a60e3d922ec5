//! Connections that carry a stream of bytes: TCP, or a Unix socket where a host has no network.
//!
//! No call is a cancellation point or blocks, and the child of a `fork`
//! keeps none of the sockets.

use std::net::{IpAddr, SocketAddr};
use std::os::fd::{AsFd, AsRawFd};
use std::time::{Duration, Instant};
use std::{io, mem, ptr};

use arrayvec::ArrayVec;
use libc::c_long;
use rustix::event::{PollFd, PollFlags};
use rustix::io::Errno;
use rustix::net::{
    self, AddressFamily, RecvFlags, SendFlags, Shutdown, SocketAddrUnix, SocketFlags, SocketType,
    sockopt,
};

use super::blocking::wait_for_any;
use super::bytes::{Destination, Source};
use super::checkers::valgrind;
use super::fd::{Fd, forward_as_fd};
use super::interfaces::is_link_local;
use super::resolve::canonical;

/// The most ranges that one call sends.
pub const MOST_PARTS: usize = 32;

/// A null pointer or no flags, as an argument of a system call.
const NONE: c_long = 0;

/// Segments of this length fit every path that IPv6 may use.
const SAFE_SEGMENT: libc::c_int = 1200;

/// The option that bounds the time between retransmissions, since Linux 6.15.
const TCP_RTO_MAX_MS: libc::c_int = 44;

/// What a connection will carry.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Traffic {
    /// Messages about the job. They go in short packets, so that they still arrive where a wrong
    /// MTU loses the long ones.
    Control,
    /// The program's data.
    Bulk,
}

pub(super) const FLAGS: SocketFlags = SocketFlags::CLOEXEC.union(SocketFlags::NONBLOCK);

/// A socket of the same family as `address`.
pub(super) fn tcp_socket(address: IpAddr) -> io::Result<Fd> {
    let family = if address.is_ipv4() { AddressFamily::INET } else { AddressFamily::INET6 };
    Fd::open(|| net::socket_with(family, SocketType::STREAM, FLAGS, None))
}

pub(super) fn unix_socket() -> io::Result<Fd> {
    Fd::open(|| net::socket_with(AddressFamily::UNIX, SocketType::STREAM, FLAGS, None))
}

/// One end of a connection.
pub struct Stream(Fd);

impl Stream {
    pub(super) fn new(socket: Fd) -> Self {
        // Failure costs only speed, and a broken connection shows at its first use.
        let _ = sockopt::set_tcp_nodelay(&socket, true);
        Self(socket)
    }

    /// Two connected Unix sockets.
    #[cfg(any(test, fuzzing))]
    pub fn pair() -> [Self; 2] {
        let ends = net::socketpair(AddressFamily::UNIX, SocketType::STREAM, FLAGS, None).unwrap();
        <[_; 2]>::from(ends).map(|end| Self(Fd::open(|| Ok(end)).unwrap()))
    }

    /// Connects to the abstract Unix socket `name`.
    pub fn connect_unix(name: &str) -> io::Result<Self> {
        let socket = unix_socket()?;
        net::connect(&socket, &SocketAddrUnix::new_abstract_name(name.as_bytes())?)?;
        Ok(Self(socket))
    }

    /// Starts connecting to `target`, from `source` if one is given. Once the socket is writable,
    /// [`check_connected`](Self::check_connected) has the outcome.
    pub fn dial(source: Option<IpAddr>, target: SocketAddr, traffic: Traffic) -> io::Result<Self> {
        let stream = Self::new(tcp_socket(target.ip())?);
        // The kernel may give this socket the very port that a listener is about to bind, which
        // must still succeed.
        stream.hint(libc::SOL_SOCKET, libc::SO_REUSEADDR, 1);
        stream.keep_icmp_errors(target, true);
        if traffic == Traffic::Control {
            stream.hint(libc::IPPROTO_TCP, libc::TCP_MAXSEG, SAFE_SEGMENT);
        }
        // The scope of a link-local target decides the source already.
        if let Some(source) = source.filter(|_| !is_link_local(target.ip())) {
            // Without this, `bind` would reserve a local port that no other connection could share.
            stream.hint(libc::IPPROTO_IP, libc::IP_BIND_ADDRESS_NO_PORT, 1);
            net::bind(&stream, &SocketAddr::new(source, 0))?;
        }
        match net::connect(&stream, &target) {
            Ok(()) | Err(Errno::INPROGRESS | Errno::INTR) => Ok(stream),
            Err(error) => Err(error.into()),
        }
    }

    /// The outcome of [`dial`](Self::dial). A firewall's rejection is `EACCES` where it can be told
    /// from the refusal of a host on which nothing listens.
    pub fn check_connected(&self) -> io::Result<()> {
        match sockopt::socket_error(self)? {
            // A host refuses with a reset, and most firewalls with an ICMP message.
            Err(Errno::CONNREFUSED) if net::recv(self, &mut [0], RecvFlags::ERRQUEUE).is_ok() => {
                return Err(Errno::ACCESS.into());
            }
            outcome => outcome?,
        }
        // The connection may have been reset since, which reading it will show.
        let Ok((ours, theirs)) = self.ends() else { return Ok(()) };
        // With nobody listening on a local port, TCP can connect a socket to itself.
        if ours == theirs {
            return Err(Errno::CONNREFUSED.into());
        }
        // Once connected, a passing ICMP error must not end the connection.
        self.keep_icmp_errors(theirs, false);
        Ok(())
    }

    fn keep_icmp_errors(&self, target: SocketAddr, keep: bool) {
        match target {
            SocketAddr::V4(_) => self.hint(libc::IPPROTO_IP, libc::IP_RECVERR, keep.into()),
            SocketAddr::V6(_) => self.hint(libc::IPPROTO_IPV6, libc::IPV6_RECVERR, keep.into()),
        }
    }

    /// [`check_connected`](Self::check_connected) for a socket that may not be writable yet.
    pub fn has_connected(&self) -> io::Result<bool> {
        let is_ready = wait_for_any(&mut [PollFd::new(self, PollFlags::OUT)], Instant::now())?;
        if is_ready { self.check_connected().map(|()| true) } else { Ok(false) }
    }

    /// The addresses and ports of this end and of the other.
    pub fn ends(&self) -> io::Result<(SocketAddr, SocketAddr)> {
        Ok((canonical(net::getsockname(self)?.try_into()?), self.peer()?))
    }

    /// The addresses of this end and of the other.
    pub fn hosts(&self) -> io::Result<(IpAddr, IpAddr)> {
        self.ends().map(|(ours, theirs)| (ours.ip(), theirs.ip()))
    }

    /// The address and port of the other end.
    pub fn peer(&self) -> io::Result<SocketAddr> {
        Ok(canonical(net::getpeername(self)?.ok_or(Errno::NOTCONN)?.try_into()?))
    }

    /// Has the kernel repeat a lost packet several times within `timeout`. Left alone it doubles
    /// its pauses, and may not notice in time that an outage is over.
    pub fn resend_often(&self, timeout: Duration) {
        let longest_pause = (timeout / 8).as_millis().clamp(1000, 120_000);
        self.hint(libc::IPPROTO_TCP, TCP_RTO_MAX_MS, longest_pause as libc::c_int);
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
        self.resend_often(timeout);
        self.keep_alive(interval)
    }

    /// Undoes [`watch_for_silence`](Self::watch_for_silence) but for its probes, for a connection
    /// whose window may stay full. The caller then uses [`is_silent`](Self::is_silent) to detect a
    /// silent host.
    pub fn only_probe(&self) -> io::Result<()> {
        Ok(sockopt::set_tcp_user_timeout(self, 0)?)
    }

    /// Whether the other host has left several probes or retransmissions unanswered, and has
    /// acknowledged nothing for `timeout`.
    pub fn is_silent(&self, timeout: Duration) -> bool {
        let (info, _) = self.info();
        (info.tcpi_probes > 1 || info.tcpi_retransmits > 1)
            && Duration::from_millis(info.tcpi_last_ack_recv.into()) > timeout
    }

    /// Whether the kernel has sent a keepalive probe that has yet to be answered.
    pub fn awaits_keepalive(&self) -> bool {
        self.info().0.tcpi_probes > 0
    }

    /// How many bytes the other host has acknowledged.
    pub fn delivered(&self) -> u64 {
        self.info().0.tcpi_bytes_acked
    }

    /// If the network is losing what we send, how many bytes it has delivered so far. A peer that
    /// only does not read is not such a case.
    pub fn stalled_at(&self) -> Option<u64> {
        let (info, len) = self.info();
        // Linux tells the peer's window since 5.4.
        let is_window_full =
            len > mem::offset_of!(libc::tcp_info, tcpi_snd_wnd) && info.tcpi_snd_wnd == 0;
        let is_losing = (info.tcpi_retransmits > 0 && !is_window_full) || info.tcpi_probes > 1;
        is_losing.then_some(info.tcpi_bytes_acked)
    }

    /// Whether a packet is being lost again and again that is longer than some paths can carry.
    pub fn is_losing_long_packets(&self) -> bool {
        let (info, safe) = (self.info().0, SAFE_SEGMENT as u32);
        info.tcpi_retransmits > 1
            && info.tcpi_snd_mss > safe
            && self.unacknowledged().is_ok_and(|bytes| bytes > safe.into())
    }

    /// What the kernel says of the connection, and how many bytes of that it has filled in.
    fn info(&self) -> (libc::tcp_info, usize) {
        let socket = self.as_fd().as_raw_fd();
        // SAFETY: all zeroes is valid, and the call writes no more than it is told.
        unsafe {
            let mut info: libc::tcp_info = mem::zeroed();
            let (into, mut len) = ((&raw mut info).cast(), size_of_val(&info) as libc::socklen_t);
            libc::getsockopt(socket, libc::IPPROTO_TCP, libc::TCP_INFO, into, &mut len);
            (info, len as usize)
        }
    }

    /// Has closing the socket discard what it has yet to deliver. The kernel would otherwise go on
    /// trying, and might deliver it long after it was reported as failed.
    pub fn discard_on_close(&self) {
        // It fails only for a descriptor that is no socket.
        let _ = sockopt::set_socket_linger(self, Some(Duration::ZERO));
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
        parts.for_each(|part| vectors.push(iovec(part)));
        // The C library's own `send` and `sendmsg` are cancellation points.
        let (socket, flags) = (self.number(), c_long::from(libc::MSG_NOSIGNAL));
        // SAFETY: the kernel only reads the ranges, and checks that it can.
        let send = || unsafe {
            match vectors[..] {
                [libc::iovec { iov_base, iov_len }] => {
                    libc::syscall(libc::SYS_sendto, socket, iov_base, iov_len, flags, NONE, NONE)
                }
                _ => libc::syscall(libc::SYS_sendmsg, socket, &message(&mut vectors), flags),
            }
        };
        // The program may send a struct whose padding it has never written.
        count(valgrind::unreported(send))
    }

    fn number(&self) -> c_long {
        self.as_fd().as_raw_fd().into()
    }

    /// [`receive`](Self::receive) into up to [`MOST_PARTS`] ranges: the `parts`, and then the `rest`.
    #[inline(never)]
    pub fn receive_parts(&self, parts: &[Destination<'_>], rest: &mut [u8]) -> io::Result<usize> {
        let mut vectors = ArrayVec::<_, MOST_PARTS>::new();
        parts.iter().for_each(|part| vectors.push(iovec(part.as_source())));
        vectors.push(iovec(Destination::from(rest).as_source()));
        // SAFETY: the ranges may be written, and the kernel checks that it can.
        match count(unsafe {
            libc::syscall(libc::SYS_recvmsg, self.number(), &mut message(&mut vectors), NONE)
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
        count(result.into())?;
        // A Unix socket counts what is unread, but all of that is safe with the other end already.
        let is_unix = || sockopt::socket_domain(self) == Ok(AddressFamily::UNIX);
        Ok(if bytes > 0 && is_unix() { 0 } else { bytes as u64 })
    }

    /// Ends the connection for both sides, whoever else holds this socket.
    pub fn hang_up(&self) {
        // It fails only if the connection has ended already.
        let _ = net::shutdown(self, Shutdown::Both);
    }
}

/// `bytes` as a system call takes them.
pub fn iovec(bytes: Source<'_>) -> libc::iovec {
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

fn count(result: c_long) -> io::Result<usize> {
    result.try_into().map_err(|_| io::Error::last_os_error())
}

impl From<Stream> for Fd {
    fn from(stream: Stream) -> Self {
        stream.0
    }
}

forward_as_fd!(Stream, 0);
