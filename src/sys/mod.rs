//! Thin safe wrappers over the operating system.

pub mod atomic;
pub mod bytes;
pub mod cross_memory;
pub mod dl;
pub mod environment;
pub mod fd;
pub mod gate;
pub mod host;
pub mod interfaces;
pub mod launch;
pub mod lock;
pub mod mapping;
pub mod pages;
pub mod poller;
pub mod protection;
pub mod random;
mod seat;
pub mod shared;
pub mod signals;
pub mod sleepers;
pub mod stack;
pub mod stderr;
pub mod stream;
pub mod sync;
pub mod tcp;
pub mod timer;
pub mod unix;
