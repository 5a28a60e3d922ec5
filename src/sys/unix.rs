//! Unix sockets that keep message boundaries, pass descriptors and never block.
//!
//! Their names are abstract: they are in no file system, and vanish with the process.

use std::io::{self, IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};

use arrayvec::ArrayVec;
use rustix::io::Errno;
use rustix::net::{
    self, AddressFamily, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, ReturnFlags,
    SendAncillaryBuffer, SendAncillaryMessage, SendFlags, Shutdown, SocketAddrUnix, SocketFlags,
    SocketType,
};
use rustix::process::Pid;

use super::fd::{self, Fd};

const MOST_DESCRIPTORS: usize = 4;
const CONTROL_SPACE: usize = rustix::cmsg_space!(ScmRights(MOST_DESCRIPTORS));
const FLAGS: SocketFlags = SocketFlags::CLOEXEC.union(SocketFlags::NONBLOCK);

/// The descriptors that came with one message.
pub type Descriptors = ArrayVec<Fd, MOST_DESCRIPTORS>;

fn new_socket() -> io::Result<Fd> {
    Fd::open(|| net::socket_with(AddressFamily::UNIX, SocketType::SEQPACKET, FLAGS, None))
}

/// A socket that others connect to.
pub struct Listener(Fd);

impl Listener {
    /// Listens under `name`.
    pub fn bind(name: &[u8]) -> io::Result<Self> {
        let socket = new_socket()?;
        net::bind(&socket, &SocketAddrUnix::new_abstract_name(name)?)?;
        net::listen(&socket, i32::MAX)?;
        Ok(Self(socket))
    }

    /// The next connection, or `WouldBlock`.
    pub fn accept(&self) -> io::Result<Socket> {
        Fd::open(|| net::accept_with(&self.0, FLAGS)).map(Socket)
    }
}

/// One end of a connection.
pub struct Socket(Fd);

impl Socket {
    /// Two ends that need no network.
    #[cfg(any(test, fuzzing))]
    pub fn pair() -> [Self; 2] {
        let ends =
            net::socketpair(net::AddressFamily::UNIX, net::SocketType::SEQPACKET, FLAGS, None);
        <[_; 2]>::from(ends.unwrap()).map(|end| Self(Fd::open(|| Ok(end)).unwrap()))
    }

    /// Connects to `name`. `WouldBlock` means that the listener's queue is full.
    pub fn connect(name: &[u8]) -> io::Result<Self> {
        let socket = new_socket()?;
        net::connect(&socket, &SocketAddrUnix::new_abstract_name(name)?)?;
        Ok(Self(socket))
    }

    /// Sends one message.
    pub fn send(&self, message: &[u8], descriptors: &[BorrowedFd<'_>]) -> io::Result<()> {
        let mut space = [MaybeUninit::uninit(); CONTROL_SPACE];
        let mut control = SendAncillaryBuffer::new(&mut space);
        assert!(
            descriptors.is_empty() || control.push(SendAncillaryMessage::ScmRights(descriptors))
        );
        net::sendmsg(&self.0, &[IoSlice::new(message)], &mut control, SendFlags::NOSIGNAL)?;
        Ok(())
    }

    /// Receives one message, cut to fit `buffer`. The end of the connection is `UnexpectedEof`.
    pub fn receive<'a>(&self, buffer: &'a mut [u8]) -> io::Result<(&'a [u8], Descriptors)> {
        let mut space = [MaybeUninit::uninit(); CONTROL_SPACE];
        let mut control = RecvAncillaryBuffer::new(&mut space);
        // Declared first, because dropping a descriptor takes the lock.
        let mut descriptors = Descriptors::new();
        let _reserved = fd::StandardReserved::enter();
        let mut open = fd::OPEN.lock();
        let parts = &mut [IoSliceMut::new(buffer)];
        let received = net::recvmsg(&self.0, parts, &mut control, RecvFlags::CMSG_CLOEXEC)?;
        for message in control.drain() {
            if let RecvAncillaryMessage::ScmRights(rights) = message {
                for descriptor in rights.take(descriptors.remaining_capacity()) {
                    descriptors.push(open.adopt(descriptor)?);
                }
            }
        }
        drop(open);
        if received.flags.contains(ReturnFlags::CTRUNC) {
            return Err(Errno::MFILE.into());
        }
        match received.bytes {
            0 => Err(io::ErrorKind::UnexpectedEof.into()),
            len => Ok((&buffer[..len], descriptors)),
        }
    }

    /// Ends the connection for both sides, whoever else holds this socket.
    pub fn hang_up(&self) {
        // It fails only if the connection has ended already.
        let _ = net::shutdown(&self.0, Shutdown::Both);
    }

    /// The process at the other end, unless it is hidden in another PID namespace.
    pub fn peer_process(&self) -> Option<Pid> {
        let mut peer = libc::ucred { pid: 0, uid: 0, gid: 0 };
        let mut size = size_of_val(&peer) as libc::socklen_t;
        let (socket, into) = (self.as_fd().as_raw_fd(), (&raw mut peer).cast());
        // SAFETY: `into` has room for `size` bytes. A failure leaves the number 0.
        unsafe { libc::getsockopt(socket, libc::SOL_SOCKET, libc::SO_PEERCRED, into, &mut size) };
        Pid::from_raw(peer.pid)
    }
}

impl AsFd for Listener {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

impl AsFd for Socket {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}
