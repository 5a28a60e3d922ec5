//! What this project's own programs and libraries need beyond the safe interface.
//!
//! Nothing here is promised to be safe or stable.

/// The C interface.
pub mod abi {
    pub use crate::abi::*;
}

/// Meeting the other ranks, with no job.
pub mod bootstrap {
    pub use crate::bootstrap::{Exchange, Method, agree, leave_launcher, open};
}

/// What the fuzzers call.
#[cfg(fuzzing)]
pub mod fuzzing {
    pub use crate::fuzzing::*;
}

/// Asking a running process how things stand.
pub mod inspection {
    pub use crate::rma::{INSPECTION_SOCKET, PAGE_LEN};
    pub use crate::sys::datagram::DatagramSocket;
}

/// What the library's log prints.
pub mod log {
    pub use crate::log::{Level, enabled};
}

/// What a launcher needs of sockets.
pub mod tcp {
    pub use crate::sys::fd::explain;
    pub use crate::sys::listener::Reservation;
}

pub use crate::error::{Context, SetupError};
pub use crate::settings::{Settings, TransportKind, VARIABLES, Variable};
pub use crate::sys::bytes::Destination;
pub use crate::sys::heap::Heap;
pub use crate::sys::quota::Quota;
pub use crate::sys::random::bytes as random_bytes;
pub use crate::transport::{Finding, Obstacle, survey};

/// The most ranks that a job may have.
pub const MOST_RANKS: u32 = crate::MOST_RANKS;

/// The version of the protocol between ranks.
pub const WIRE_VERSION: u16 = crate::WIRE_VERSION;
