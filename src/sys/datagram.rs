//! Abstract Unix sockets for datagrams, of which the kernel names each one's sender.

use std::io;
use std::mem;
use std::os::fd::{AsFd, AsRawFd};
use std::os::unix::fs::MetadataExt;

use rustix::net::{self, AddressFamily, SendFlags, SocketAddrUnix, SocketType, sockopt};
use rustix::process::{Pid, geteuid, test_kill_process};

use super::fd::{Fd, forward_as_fd};
use super::stream::FLAGS;

/// The user that the kernel names for any whom our user namespace does not know.
const OVERFLOW_USER: libc::uid_t = 65534;

/// The inode of the first user namespace, which knows every user.
const FIRST_USER_NAMESPACE: u64 = 0xefff_fffd;

/// No call on it blocks.
pub struct DatagramSocket(Fd);

/// Who has sent a datagram.
pub struct Sender {
    /// It is `None` if the process is hidden in another PID namespace.
    pub process: Option<Pid>,
    /// The abstract name of its socket, which is empty if it has none.
    pub name: Vec<u8>,
    user: libc::uid_t,
}

/// Room for the credentials and no more, so that the kernel drops any descriptors.
#[repr(C)]
struct Control {
    header: libc::cmsghdr,
    credentials: libc::ucred,
}

impl DatagramSocket {
    /// A socket with this abstract `name`, which ends with it.
    pub fn bind(name: &str) -> io::Result<Self> {
        let socket =
            Fd::open(|| net::socket_with(AddressFamily::UNIX, SocketType::DGRAM, FLAGS, None))?;
        sockopt::set_socket_passcred(&socket, true)?;
        net::bind(&socket, &SocketAddrUnix::new_abstract_name(name.as_bytes())?)?;
        Ok(Self(socket))
    }

    /// Sends `bytes` to the socket with this abstract `name`.
    pub fn send_to(&self, name: &[u8], bytes: &[u8]) -> io::Result<()> {
        net::sendto(self, bytes, SendFlags::NOSIGNAL, &SocketAddrUnix::new_abstract_name(name)?)?;
        Ok(())
    }

    /// Takes the next datagram, as much of it as fits in `buffer`, and gives that length.
    pub fn receive(&self, buffer: &mut [u8]) -> io::Result<(usize, Sender)> {
        // rustix cannot represent the process number 0, which the kernel gives for a hidden one.
        // SAFETY: all zeroes is valid for each of these C structures.
        let (mut address, mut control, mut message): (libc::sockaddr_un, Control, libc::msghdr) =
            unsafe { mem::zeroed() };
        let mut data = libc::iovec { iov_base: buffer.as_mut_ptr().cast(), iov_len: buffer.len() };
        (message.msg_iov, message.msg_iovlen) = (&raw mut data, 1);
        message.msg_name = (&raw mut address).cast();
        message.msg_namelen = size_of_val(&address) as _;
        message.msg_control = (&raw mut control).cast();
        message.msg_controllen = size_of_val(&control) as _;
        // SAFETY: each pointer in the message has as much room as the message says.
        let len = unsafe { libc::recvmsg(self.as_fd().as_raw_fd(), &mut message, 0) };
        let len = usize::try_from(len).map_err(|_| io::Error::last_os_error())?;

        let Control { header, credentials: libc::ucred { pid, uid, .. } } = control;
        if (header.cmsg_level, header.cmsg_type) != (libc::SOL_SOCKET, libc::SCM_CREDENTIALS) {
            return Err(io::ErrorKind::InvalidData.into());
        }
        let path_len =
            (message.msg_namelen as usize).saturating_sub(size_of::<libc::sa_family_t>());
        let path = address.sun_path.iter().take(path_len).map(|byte| byte.to_ne_bytes()[0]);
        let name = Vec::from_iter(path).strip_prefix(b"\0").unwrap_or_default().to_vec();
        Ok((len, Sender { process: Pid::from_raw(pid), name, user: uid }))
    }
}

forward_as_fd!(DatagramSocket, 0);

impl Sender {
    /// Whether it is known to be the user that this process runs as.
    pub fn is_our_user(&self) -> bool {
        let knows_every_user = || {
            std::fs::metadata("/proc/self/ns/user").is_ok_and(|it| it.ino() == FIRST_USER_NAMESPACE)
        };
        self.user == geteuid().as_raw() && (self.user != OVERFLOW_USER || knows_every_user())
    }

    /// Whether its process is known to have ended. Anybody may then have taken its socket's name.
    pub fn has_ended(&self) -> bool {
        self.process.is_some_and(|it| test_kill_process(it) == Err(rustix::io::Errno::SRCH))
    }
}
