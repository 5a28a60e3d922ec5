//! One-sided communication between processes, over shared memory, InfiniBand, RoCE, libfabric or TCP.
//!
//! - A [`Job`] is a set of ranks that start together. They put to and get from each other's
//!   [`Region`]s, and learn of that by [`Event`]s.
//! - An [`Endpoint`] connects two processes that start separately and need not trust each other. They
//!   send messages, and lend each other [`Window`]s.
//!
//! `docs/rust.md` is the guide. The crate also has the entry points of the C library, which is a
//! drop-in replacement for Photon 1.1, and `docs/architecture.md` explains the layers beneath both.

// Some code is reached only through `internals` or `verbs`. The workspace builds with both, and so
// finds what is dead.
#![cfg_attr(not(all(feature = "internals", feature = "verbs")), allow(dead_code, unused_imports))]

mod abi;
mod api;
mod bootstrap;
mod endpoint;
mod error;
mod fifo;
#[cfg(feature = "internals")]
#[doc(hidden)]
pub mod internals;
mod job;
mod log;
mod memory;
mod numeric;
mod peer_set;
mod rma;
mod secret;
mod settings;
mod sys;
mod transport;
mod wireup;

#[cfg(any(test, fuzzing))]
#[path = "../fuzz/harness/mod.rs"]
mod fuzzing;
#[cfg(any(test, fuzzing))]
#[cfg_attr(fuzzing, allow(dead_code))]
mod testing;

pub use self::api::{Buffer, Interest, Transfer};
pub use self::api::{
    Comparison, Endpoint, EndpointOptions, Error, ErrorKind, Event, Ids, Job, Listener, Region,
    RemoteRegion, RemoteWindow, Result, Rights, Update, Window, Word, interruptible,
};
use self::log::log;
pub use self::rma::{ByteCounts, Counters, MOST_DIMENSIONS, MOST_PIECES, Piece, Stride};

/// A process's number within its job, from 0.
pub type Rank = u32;

/// Names one of a worker's peers. In a job it is the rank.
type PeerId = u32;

/// The most ranks that a job may have.
const MOST_RANKS: u32 = 1 << 20;

/// The version of everything that ranks say to each other. All ranks of a job must have the same.
const WIRE_VERSION: u16 = 11;
