//! Everything that can go wrong, each in a sentence that names the cause.

use std::fmt::{self, Display};
use std::io;

use rustix::process::{Resource, getrlimit};

use crate::Rank;

/// Why start-up failed. Start-up may allocate, so this is free text.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{0}")]
pub struct SetupError(pub String);

impl SetupError {
    /// An error that reads as `text`.
    pub fn new(text: impl Display) -> Self {
        Self(text.to_string())
    }
}

/// Says what was being attempted when a start-up step failed.
pub trait Context<T> {
    /// Turns the error into "cannot `attempt`: cause".
    fn cannot(self, attempt: impl Display) -> Result<T, SetupError>;
}

impl<T, E: Display> Context<T> for Result<T, E> {
    fn cannot(self, attempt: impl Display) -> Result<T, SetupError> {
        self.map_err(|cause| SetupError(format!("cannot {attempt}: {cause}")))
    }
}

/// Why a transfer failed, or why a peer is out of reach.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Fault {
    /// The target would not allow the access.
    #[error(transparent)]
    Refused(#[from] Refusal),
    /// The peer ended in an orderly way.
    #[error("it has left the job")]
    Left,
    /// The peer ended without a word.
    #[error("its process has died or dropped the connection")]
    Died,
    /// The peer had ended before anything connected to it.
    #[error("it no longer accepts connections: it has left the job or died")]
    Absent,
    /// The peer could not complete the transfer that a FIN speaks of.
    #[error("its transfer on the posted buffer failed")]
    TransferFailed,
    /// The peer sent something that no healthy rank would.
    #[error("it broke the protocol: {0}")]
    Protocol(&'static str),
    /// We could not set the connection up.
    #[error("cannot connect: {0}")]
    Connect(OsError),
    /// The peer could not set the connection up.
    #[error("it could not accept our connection: {0}")]
    Declined(OsError),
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
    #[error("rank {0} has joined another kind of collective, or with another count or type")]
    Mismatch(Rank),
    /// The library has a defect.
    #[error("the progress thread has failed")]
    Internal,
}

impl Fault {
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
    /// The adapter cannot use the local range.
    #[error(
        "the local range cannot be pinned: it is unmapped, protected against this access, or \
         over the locked-memory limit (ulimit -l)"
    )]
    Unpinnable,
}

impl Refusal {
    /// The refusal that a peer reported as `code`.
    pub fn from_code(code: u8) -> Option<Self> {
        [Self::StaleKey, Self::OutOfRange, Self::Protected]
            .into_iter()
            .find(|&refusal| refusal as u8 == code)
    }
}

/// An `errno` value.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct OsError(pub i32);

impl From<io::Error> for OsError {
    fn from(error: io::Error) -> Self {
        Self(error.raw_os_error().unwrap_or(match error.kind() {
            io::ErrorKind::OutOfMemory => libc::ENOMEM,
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
            _ => self.cause.fmt(f),
        }
    }
}

/// Why a call failed. It owns nothing, so failing never allocates.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[expect(missing_docs, reason = "each message is the documentation")]
pub enum Error {
    #[error("the library is not initialized: call photon_init first")]
    NotInitialized,
    #[error("{0} must not be NULL")]
    Null(&'static str),
    #[error("there is no rank {rank} in this job of {size}")]
    NoSuchRank { rank: i32, size: u32 },
    #[error("{value:#x} is not valid for {what}")]
    Invalid { what: &'static str, value: i32 },
    #[error("{len} bytes at {address:#x} run past the end of the address space")]
    Overflow { address: u64, len: u64 },
    #[error("{what} is not all mapped: {len} bytes at {address:#x}")]
    Unmapped { what: &'static str, address: u64, len: u64 },
    #[error("no registration contains the {len} bytes at {address:#x}")]
    Unregistered { address: u64, len: u64 },
    #[error("{len} bytes at offset {offset} do not fit the offered buffer of {offered}")]
    Overrun { offset: u64, len: u64, offered: u64 },
    #[error("a completion id of {len} bytes exceeds the limit of {limit} (cap.max_cid_size)")]
    IdTooLong { len: u32, limit: u32 },
    #[error("{limit} requests to rank {peer} are live already (cap.max_rd): complete some first")]
    TooManyRequests { peer: Rank, limit: u32 },
    #[error("there is no room for another registration: memory is spent, or there are 16777216")]
    RegistryFull,
    #[error(transparent)]
    Pin(#[from] PinFailure),
    #[error("there is no memory to queue the operation")]
    OutOfMemory,
    #[error("request {request:#x} {problem}")]
    Request { request: u64, problem: &'static str },
    #[error("request {request:#x} has {progress}, and cannot be withdrawn")]
    TooLate { request: u64, progress: &'static str },
    #[error("no offer is waiting in that ledger")]
    EmptyLedger,
    #[error("an operation with rank {peer} failed: {fault}")]
    Peer { peer: Rank, fault: Fault },
    #[error("every other rank has left the job or died, so the wait cannot end")]
    Alone,
    #[error("an atomic operation {0}")]
    Atomic(&'static str),
    #[error("{0}")]
    Collective(&'static str),
    #[error("{0}")]
    CollectiveFailed(Fault),
    #[error("the address with prefix {prefix:#x} and proc_id {proc_id} is not that of a rank")]
    NotARank { prefix: u64, proc_id: u64 },
    #[error("the message has {size} bytes, and the buffer has room for {room}")]
    MessageTooLong { size: u64, room: u64 },
    #[error("there is no memory for {size} bytes of the pool")]
    NoPoolMemory { size: u64 },
    #[error("the buffer at {address:#x} is not from the pool, or has been freed already")]
    NotFromPool { address: u64 },
    #[error("there is no I/O forwarder")]
    NoForwarder,
    #[error("the call was made from inside another, by a signal handler or a hook")]
    Reentered,
    #[error("the library has a defect: it panicked")]
    Panicked,
}
