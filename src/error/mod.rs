//! Everything that can go wrong, each in a sentence that names the cause.

mod fault;
mod path;
mod pieces;

use std::fmt::Display;

pub use self::fault::{Fault, HandshakeFailure, OsError, PinFailure, Refusal};
pub use self::path::{PathCause, PathFailure};
pub use self::pieces::BadPieces;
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

/// Why a call failed. It owns nothing, so failing never allocates.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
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
    #[error("{what} is not all mapped, or is protected: {len} bytes at {address:#x}")]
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
    #[error(transparent)]
    Pieces(#[from] BadPieces),
    #[error("the wait was interrupted")]
    Interrupted,
    #[error("an atomic operation {0}")]
    Atomic(&'static str),
    #[error("{value:#x} does not fit in a word of 32 bits")]
    TooWide { value: u64 },
    #[error("the word at {address:#x} is not aligned for its type")]
    Misaligned { address: u64 },
    #[error("the word did not meet the condition in time")]
    WordTimedOut,
    #[error("the descriptor cannot be made: {0}")]
    NoDescriptor(OsError),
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
    #[error("rank {rank} could not allocate its part, so no rank has one")]
    AllocationFailed { rank: Rank },
    #[error("the buffer at {address:#x} is not from the pool, or has been freed already")]
    NotFromPool { address: u64 },
    #[error("there is no I/O forwarder")]
    NoForwarder,
    #[error("the call was made from inside another, by a signal handler or a hook")]
    Reentered,
    #[error("the library has a defect: it panicked")]
    Panicked,
}
