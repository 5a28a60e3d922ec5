//! Why a transfer or a connection failed.

use std::fmt::{self, Display};
use std::io;

use rustix::process::{Resource, getrlimit};

use super::PathFailure;
use crate::Rank;

/// Why a transfer failed, or why a peer is out of reach.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Fault {
    /// The target would not allow the access.
    #[error(transparent)]
    Refused(#[from] Refusal),
    /// The peer ended in an orderly way.
    #[error("it has left the job")]
    Left,
    /// The peer's connection closed without notice.
    #[error("its process has died or dropped the connection")]
    Died,
    /// The peer, which is on this host, had ended before anything connected to it.
    #[error("it no longer accepts connections: it has left the job or died")]
    Absent,
    /// The peer's FIN reports that its transfer failed.
    #[error("its transfer on the posted buffer failed")]
    TransferFailed,
    /// The peer sent something that no healthy rank would.
    #[error("it broke the protocol: {0}")]
    Protocol(&'static str),
    /// The other end failed the handshake.
    #[error(transparent)]
    Handshake(#[from] HandshakeFailure),
    /// We could not set the connection up.
    #[error("cannot connect: {0}")]
    Connect(OsError),
    /// The peer could not set the connection up.
    #[error("it could not accept our connection: {0}")]
    Declined(OsError),
    /// The network does not lead to the peer, which may well be running.
    #[error("cannot reach it at {0}")]
    Path(#[from] PathFailure),
    /// The peer has given the connection up, and is still running.
    #[error("it has given the connection up, and its own error says why")]
    Dropped,
    /// The host sends nothing, not even the kernel's answers.
    #[error("its host has stopped answering (PHOTON_TIMEOUT)")]
    Silent,
    /// The two ranks have no transport in common.
    #[error("no transport that both ranks allow can reach it")]
    NoPath,
    /// The adapter has ended the connection, or could not make it.
    #[error("the adapter reports: {0}")]
    Adapter(&'static str),
    /// The connection's own memory could not be pinned.
    #[error(transparent)]
    Pin(#[from] PinFailure),
    /// We have no memory for what the peer has sent, or is to be sent.
    #[error("this rank has no memory left for what it must keep")]
    Exhausted,
    /// A member of a collective cannot do its part.
    #[error("the collective needs rank {0}, which has gone or has failed in it")]
    Member(Rank),
    /// A member of a collective has other arguments.
    #[error(
        "rank {0} has joined another kind of collective, or with another count, type, operation or \
         root"
    )]
    Mismatch(Rank),
    /// The library has a defect.
    #[error("the progress thread has failed")]
    Internal,
}

// Many results on the fast paths contain a `Fault`, so it must stay small.
static_assertions::const_assert!(size_of::<Fault>() <= 24);

impl Fault {
    /// Whether one end lacked something that the system may soon have again.
    pub fn is_shortage(self) -> bool {
        matches!(self, Self::Connect(error) | Self::Declined(error) if error.is_shortage())
    }

    /// Whether a port at either end is down, and so may come up.
    pub fn is_link_down(self) -> bool {
        matches!(
            self,
            Self::Connect(OsError(libc::ENETDOWN)) | Self::Declined(OsError(libc::ENETDOWN))
        )
    }

    /// Whether the peer is out of reach for good. After any other fault, the next post to it
    /// connects afresh.
    pub fn is_final(self) -> bool {
        matches!(self, Self::Left | Self::Died | Self::Absent | Self::Protocol(_) | Self::Internal)
    }

    /// What to tell the peer, if it was this end that could not connect.
    pub fn as_our_error(self) -> Option<OsError> {
        match self {
            Self::Connect(error) => Some(error),
            Self::Pin(failure) => Some(failure.cause),
            Self::NoPath | Self::Adapter(_) => Some(OsError(libc::EHOSTUNREACH)),
            _ => None,
        }
    }
}

impl Fault {
    /// What an error of an established TCP connection says of the peer.
    pub fn of_stream(error: io::Error) -> Self {
        use io::ErrorKind::{
            ConnectionRefused, HostUnreachable, NetworkDown, NetworkUnreachable, PermissionDenied,
            TimedOut,
        };
        match error.kind() {
            TimedOut | HostUnreachable | NetworkUnreachable | NetworkDown => Self::Silent,
            // Once its time is up, the kernel gives the last error that the network reported.
            ConnectionRefused | PermissionDenied => Self::Silent,
            _ if error.raw_os_error() == Some(libc::EFAULT) => Refusal::Protected.into(),
            _ => error.into(),
        }
    }
}

impl From<io::Error> for Fault {
    /// A closed socket means that the peer has gone; any other error is our own.
    fn from(error: io::Error) -> Self {
        use io::ErrorKind::{BrokenPipe, ConnectionReset, UnexpectedEof};
        match error.kind() {
            BrokenPipe | ConnectionReset | UnexpectedEof => Self::Died,
            _ => Self::Connect(error.into()),
        }
    }
}

/// Why two ends did not accept each other.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum HandshakeFailure {
    #[error("it does not speak Photon's protocol")]
    NotPhoton,
    #[error(
        "it speaks version {}.{} of the protocol, and this library {}.{}: use one release of the \
         library at both ends",
        .theirs[0], .theirs[1], .ours[0], .ours[1]
    )]
    Version { theirs: [u16; 2], ours: [u16; 2] },
    #[error("it asks for a secret, and the options have none")]
    WantsSecret,
    #[error("it has no secret, so it cannot prove ours")]
    HasNoSecret,
    #[error("its secret is not ours")]
    WrongSecret,
}

/// Why an access to memory was not allowed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[repr(u8)]
pub enum Refusal {
    /// The key names no live registration.
    #[error("the remote key is wrong, or its registration was released")]
    StaleKey = 1,
    /// The range is not within the registration.
    #[error("the remote range is outside its registration")]
    OutOfRange,
    /// The pages do not allow the access.
    #[error("the memory is unmapped or protected against this access")]
    Protected,
    /// The adapter cannot use the local range, so the transfer must go in frames.
    #[error("the local range cannot be pinned")]
    Unpinnable,
    /// The owner has begun to close its endpoint, and its goodbye is on the way.
    #[error("it is closing the connection")]
    Closing,
}

impl Refusal {
    /// The refusal that a peer reported as `code`.
    pub fn from_code(code: u8) -> Option<Self> {
        [Self::StaleKey, Self::OutOfRange, Self::Protected, Self::Closing]
            .into_iter()
            .find(|&refusal| refusal as u8 == code)
    }
}

/// An `errno` value.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct OsError(pub i32);

impl OsError {
    /// Whether descriptors, memory, threads or ports have run out.
    pub fn is_shortage(self) -> bool {
        use libc::{EADDRINUSE, EAGAIN, EMFILE, ENFILE, ENOBUFS, ENOMEM, ENOSPC};
        matches!(self.0, EMFILE | ENFILE | ENOMEM | ENOBUFS | ENOSPC | EAGAIN | EADDRINUSE)
    }
}

impl From<io::Error> for OsError {
    fn from(error: io::Error) -> Self {
        Self::from(&error)
    }
}

impl From<&io::Error> for OsError {
    fn from(error: &io::Error) -> Self {
        Self(error.raw_os_error().unwrap_or(match error.kind() {
            io::ErrorKind::OutOfMemory => libc::ENOMEM,
            io::ErrorKind::TimedOut => libc::ETIMEDOUT,
            _ => libc::EIO,
        }))
    }
}

impl Display for OsError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        io::Error::from_raw_os_error(self.0).fmt(f)?;
        match self.0 {
            libc::EMFILE => f.write_str("; raise the descriptor limit (ulimit -n)"),
            libc::ENOMEM => f.write_str("; check the memory limit (ulimit -v)"),
            libc::EADDRNOTAVAIL => f.write_str("; this host lacks the address, or a free port"),
            libc::EFBIG => f.write_str("; raise the file size limit (ulimit -f)"),
            _ => Ok(()),
        }
    }
}

/// Why an adapter would not take some memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub struct PinFailure {
    /// How many bytes were wanted.
    pub len: u64,
    /// What the system said.
    pub cause: OsError,
}

impl Display for PinFailure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "cannot pin {} bytes for the adapter: ", self.len)?;
        match (self.cause.0, getrlimit(Resource::Memlock).current) {
            (libc::ENOMEM | libc::EPERM, Some(limit)) => write!(
                f,
                "with what is pinned already, that exceeds the locked-memory limit of {limit} \
                 bytes; raise it (ulimit -l)"
            ),
            (libc::EFAULT, _) => f.write_str("the range is not all mapped and readable"),
            (libc::EROFS, _) => f.write_str("its provider pins no read-only memory"),
            _ => self.cause.fmt(f),
        }
    }
}
