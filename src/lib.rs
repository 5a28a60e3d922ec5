//! A drop-in replacement for the Photon RDMA library.
//!
//! The product is the C interface in `include/`. The Rust items are public for the project's own
//! programs, tests and benchmarks, and may change in any release. `docs/architecture.md` explains
//! the layers, which depend on each other in one direction only.

pub mod abi;
pub mod bootstrap;
pub mod error;
pub mod log;
pub mod secret;
pub mod settings;
pub mod sys;

/// A process's number within its job, from 0.
pub type Rank = u32;
