//! Why a call on an endpoint or a listener failed.

use std::io;
use std::net::SocketAddr;

use super::messages::Amount;
use super::transfers::MOST_TRANSFERS;
use crate::error::{self, Fault, OsError, PinFailure, Refusal, SetupError};

/// Why a call on an endpoint or a listener failed.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    Argument(#[from] error::Error),
    #[error(transparent)]
    Setup(#[from] SetupError),
    #[error(transparent)]
    Pin(#[from] PinFailure),
    #[error("the time ran out while waiting for {0}")]
    TimedOut(&'static str),
    #[error("{0}")]
    Unreached(SetupError),
    #[error("the {0} has been closed")]
    Closed(&'static str),
    #[error("the connection has ended: {}", explain_end(.0))]
    Ended(Fault),
    #[error("up to {amount} for {peer} were not delivered: {}", explain_loss(.fault))]
    Undelivered { peer: SocketAddr, amount: Amount, fault: Fault },
    #[error("that is no open {0}")]
    NoSuch(&'static str),
    #[error(
        "a message of {size} bytes exceeds the limit of {limit} (max_message_size, at either end)"
    )]
    TooLong { size: usize, limit: u32 },
    #[error("{size} bytes at {at} do not fit a {what} of {length}")]
    PastTheEnd { size: u64, at: u64, what: &'static str, length: u64 },
    #[error(
        "the size or the offset is negative or too large: this call reaches fewer than 4 GiB, and \
         photon_window_register64 and the calls with pieces reach more"
    )]
    Beyond32Bits,
    #[error("a window cannot have a right that its region lacks")]
    BeyondRights,
    #[error("the transfer was cancelled")]
    Cancelled,
    #[error("this endpoint has {MOST_TRANSFERS} transfers already: wait for some of them first")]
    TooManyTransfers,
    #[error("the access was refused: {}", explain_refusal(*.0))]
    Refused(Refusal),
    #[error("the range is unmapped, or protected against the rights that it is to be lent with")]
    Protected,
}

impl Error {
    /// That of a wait for a transfer which is still under way.
    pub const TRANSFER_TIMED_OUT: Self = Self::TimedOut("the transfer to end");
}

impl From<io::Error> for Error {
    fn from(error: io::Error) -> Self {
        SetupError::new(OsError::from(error)).into()
    }
}

fn explain_end(fault: &Fault) -> &dyn std::fmt::Display {
    match fault {
        Fault::Left => &"the peer has closed it",
        Fault::Died => &"the peer has died or dropped it",
        Fault::Silent => &"the peer has stopped answering (timeout_ms)",
        Fault::Exhausted => &"there is no memory for the peer's message",
        Fault::Refused(_) => &"memory was revoked or unmapped while it was being sent",
        other => other,
    }
}

fn explain_loss(fault: &Fault) -> &dyn std::fmt::Display {
    match fault {
        Fault::Silent => &"the peer has taken nothing for the timeout (timeout_ms, PHOTON_TIMEOUT)",
        other => explain_end(other),
    }
}

fn explain_refusal(refusal: Refusal) -> &'static str {
    match refusal {
        Refusal::StaleKey => "the window was revoked, or never lent to this endpoint",
        Refusal::OutOfRange => "the range is outside the window",
        Refusal::Protected => "the window lacks that right, or the memory is protected",
        Refusal::Unpinnable => "the local range cannot be pinned",
        Refusal::Closing => "the peer is closing the connection",
    }
}
