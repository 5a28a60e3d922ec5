//! The one error type of the Rust interface.

use std::fmt::{self, Display};

use crate::error::{self, Fault, SetupError};
use crate::{Rank, endpoint};

/// The result of a call.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why a call or an operation failed. It displays as a sentence that names the cause.
#[derive(Clone, PartialEq, Eq)]
pub struct Error {
    kind: ErrorKind,
    message: String,
    operation: Option<(Rank, u64)>,
}

/// What a program can tell apart among errors.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum ErrorKind {
    /// An argument is wrong. Nothing was done.
    InvalidInput,
    /// A job, a listener or a connection could not be set up.
    Setup,
    /// The time ran out.
    TimedOut,
    /// The listener or the connection has been closed, or the peer has left, died or is out of reach.
    Disconnected,
    /// The peer would not allow the access: its memory is no longer lent, or not with that right.
    Refused,
    /// The transfer was cancelled before it had ended.
    Cancelled,
    /// Too many operations are live. Take some events, or drop some transfers, and try again.
    Busy,
    /// There is no memory, or it cannot be pinned.
    OutOfMemory,
    /// Something that had been accepted for a peer may not have reached it.
    Undelivered,
    /// The process is exiting, or is a `fork` of the one that made the object.
    Unavailable,
    /// A wait was ended through [`interruptible`](crate::interruptible).
    Interrupted,
    /// Anything else.
    Other,
}

impl Error {
    pub(super) fn new(kind: ErrorKind, message: impl Display) -> Self {
        Self { kind, message: message.to_string(), operation: None }
    }

    pub(super) fn invalid(message: impl Display) -> Self {
        Self::new(ErrorKind::InvalidInput, message)
    }

    pub(super) fn of_operation(peer: Rank, id: u64, fault: Fault) -> Self {
        Self { operation: Some((peer, id)), ..Self::of_job(error::Error::Peer { peer, fault }) }
    }

    // These are functions, since a `From` would make the library's own errors part of the interface.

    pub(super) fn of_setup(error: SetupError) -> Self {
        Self::new(ErrorKind::Setup, error)
    }

    pub(super) fn of_job(error: error::Error) -> Self {
        use error::Error::*;
        let kind = match error {
            NotInitialized => return Self::exiting(),
            NoSuchRank { .. } | Overflow { .. } | Pieces(_) | Atomic(_) => ErrorKind::InvalidInput,
            Misaligned { .. } => ErrorKind::InvalidInput,
            WordTimedOut => ErrorKind::TimedOut,
            AllocationFailed { .. } => ErrorKind::OutOfMemory,
            Invalid { .. } => ErrorKind::InvalidInput,
            TooManyRequests { .. } => ErrorKind::Busy,
            RegistryFull | Pin(_) | OutOfMemory | NoPoolMemory { .. } => ErrorKind::OutOfMemory,
            Peer { fault, .. } | CollectiveFailed(fault) => match fault {
                Fault::Refused(_) => ErrorKind::Refused,
                Fault::Exhausted | Fault::Pin(_) => ErrorKind::OutOfMemory,
                Fault::Mismatch(_) | Fault::Internal => ErrorKind::Other,
                _ => ErrorKind::Disconnected,
            },
            Alone => ErrorKind::Disconnected,
            Interrupted => ErrorKind::Interrupted,
            _ => ErrorKind::Other,
        };
        Self::new(kind, error)
    }

    pub(super) fn of_endpoint(error: endpoint::Error) -> Self {
        use endpoint::Error::*;
        let kind = match error {
            Argument(error) => return Self::of_job(error),
            Setup(_) => ErrorKind::Setup,
            Pin(_) => ErrorKind::OutOfMemory,
            TimedOut(_) | Unreached(_) => ErrorKind::TimedOut,
            Closed(_) | Ended(_) => ErrorKind::Disconnected,
            Undelivered { .. } => ErrorKind::Undelivered,
            Refused(_) => ErrorKind::Refused,
            Cancelled => ErrorKind::Cancelled,
            TooManyTransfers => ErrorKind::Busy,
            NoSuch(_) | TooLong { .. } | PastTheEnd { .. } | Protected => ErrorKind::InvalidInput,
            Beyond32Bits | BeyondRights => ErrorKind::InvalidInput,
        };
        Self::new(kind, error)
    }

    pub(super) fn exiting() -> Self {
        Self::new(ErrorKind::Unavailable, "the process is exiting")
    }

    /// What sort of error it is.
    pub fn kind(&self) -> ErrorKind {
        self.kind
    }

    /// The peer and the local id of the put or get that failed, if this error came from
    /// [`Job::probe`](crate::Job::probe) or [`Job::wait`](crate::Job::wait) in place of its event.
    /// The id is 0 if there was none, or if the operation had completed here already.
    pub fn operation(&self) -> Option<(Rank, u64)> {
        self.operation
    }
}

impl Display for Error {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str(&self.message)
    }
}

/// This is what a `main` that returns the error prints, so it reads as a sentence too.
impl fmt::Debug for Error {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "{} ({:?})", self.message, self.kind)
    }
}

impl std::error::Error for Error {}

/// `len` zeroed bytes, or an error where `vec!` would abort.
pub(super) fn zeroed(len: usize) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    bytes.try_reserve_exact(len).map_err(|_| {
        Error::new(ErrorKind::OutOfMemory, format_args!("there is no memory for {len} bytes"))
    })?;
    bytes.resize(len, 0);
    Ok(bytes)
}
