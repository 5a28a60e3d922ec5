//! What only a Unix socket can do: pass descriptors, and name the process at its other end.

use std::io::{self, IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};

use arrayvec::ArrayVec;
use rustix::io::Errno;
use rustix::net::{
    self, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, ReturnFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags,
};
use rustix::process::Pid;

use super::fd::{self, Fd};
use super::stream::Stream;

const MOST_DESCRIPTORS: usize = 4;
const CONTROL_SPACE: usize = rustix::cmsg_space!(ScmRights(MOST_DESCRIPTORS));

/// The descriptors that came with one message.
pub type Descriptors = ArrayVec<Fd, MOST_DESCRIPTORS>;

impl Stream {
    /// [`send`](Self::send) that also passes `descriptors`, if there are any.
    pub fn send_with(&self, bytes: &[u8], descriptors: &[BorrowedFd<'_>]) -> io::Result<usize> {
        let mut space = [MaybeUninit::uninit(); CONTROL_SPACE];
        let mut control = SendAncillaryBuffer::new(&mut space);
        assert!(
            descriptors.is_empty() || control.push(SendAncillaryMessage::ScmRights(descriptors))
        );
        Ok(net::sendmsg(self, &[IoSlice::new(bytes)], &mut control, SendFlags::NOSIGNAL)?)
    }

    /// [`receive`](Self::receive) that also takes descriptors, as many as there is room for.
    pub fn receive_with(
        &self,
        buffer: &mut [u8],
        descriptors: &mut Descriptors,
    ) -> io::Result<usize> {
        let mut space = [MaybeUninit::uninit(); CONTROL_SPACE];
        let mut control = RecvAncillaryBuffer::new(&mut space);
        let _reserved = fd::StandardReserved::enter();
        let mut open = fd::OPEN.lock();
        let parts = &mut [IoSliceMut::new(buffer)];
        let received = net::recvmsg(self, parts, &mut control, RecvFlags::CMSG_CLOEXEC)?;
        for message in control.drain() {
            if let RecvAncillaryMessage::ScmRights(rights) = message {
                for descriptor in rights.take(descriptors.remaining_capacity()) {
                    descriptors.push(open.adopt(descriptor)?);
                }
            }
        }
        match received.bytes {
            _ if received.flags.contains(ReturnFlags::CTRUNC) => Err(Errno::MFILE.into()),
            0 => Err(io::ErrorKind::UnexpectedEof.into()),
            len => Ok(len),
        }
    }

    /// The process at the other end, unless it is hidden in another PID namespace.
    pub fn peer_process(&self) -> Option<Pid> {
        // rustix cannot represent the number 0, which the kernel gives for a hidden process.
        let mut peer = libc::ucred { pid: 0, uid: 0, gid: 0 };
        let mut size = size_of_val(&peer) as libc::socklen_t;
        let (socket, into) = (self.as_fd().as_raw_fd(), (&raw mut peer).cast());
        // SAFETY: `into` has room for `size` bytes. A failure leaves the number 0.
        unsafe { libc::getsockopt(socket, libc::SOL_SOCKET, libc::SO_PEERCRED, into, &mut size) };
        Pid::from_raw(peer.pid)
    }
}
