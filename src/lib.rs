//! A drop-in replacement for the Photon RDMA library.
//!
//! The product is the C interface in `include/`. The Rust items are public for the project's own
//! programs, tests and benchmarks, and may change in any release. `docs/architecture.md` explains
//! the layers, which depend on each other in one direction only.

pub mod abi;
mod api;
pub mod bootstrap;
pub mod endpoint;
pub mod error;
mod fifo;
pub mod job;
pub mod log;
pub mod memory;
pub mod numeric;
pub mod peer_set;
pub mod rma;
pub mod secret;
pub mod settings;
pub mod sys;
pub mod transport;
pub mod wireup;

#[cfg(any(test, fuzzing))]
#[cfg_attr(fuzzing, allow(dead_code))]
mod testing;

pub use self::api::{
    Endpoint, EndpointOptions, Error, ErrorKind, Event, Ids, Job, Listener, Region, RemoteRegion,
    RemoteWindow, Result, Rights, Window,
};

/// A process's number within its job, from 0.
pub type Rank = u32;

/// Names one of a worker's peers. In a job it is the rank.
pub type PeerId = u32;

/// The most ranks that a job may have.
pub const MOST_RANKS: u32 = 1 << 20;

/// The version of everything that ranks say to each other. All ranks of a job must have the same.
pub const WIRE_VERSION: u16 = 8;
