//! The C interface: its types and its entry points.
//!
//! An entry point checks its arguments, converts them, calls the job and maps the error. The
//! doc comments of the entry points go into the headers.

#![expect(clippy::missing_safety_doc, reason = "the headers state what each pointer must be")]

mod arguments;
mod atomics;
mod boundary;
mod buffers;
mod clock;
mod collectives;
mod completion;
mod config;
mod device;
mod direct;
mod endpoint_options;
mod endpoints;
mod ext;
mod fetch;
mod handles;
mod io;
mod lifecycle;
mod messages;
mod pieces;
mod pool;
mod probe;
mod process;
mod regions;
mod rendezvous;
mod requests;
mod share;
#[cfg(test)]
mod tests;
mod transfers;
pub mod types;
mod windows;
mod words;
mod world;

pub use atomics::*;
pub use buffers::*;
pub use clock::*;
pub use collectives::*;
pub use completion::*;
pub use device::*;
pub use direct::*;
pub use endpoints::*;
pub use ext::*;
pub use fetch::*;
pub use io::*;
pub use lifecycle::*;
pub use messages::*;
pub use pieces::*;
pub use pool::*;
pub use regions::*;
pub use rendezvous::*;
pub use requests::*;
pub use transfers::*;
pub use windows::*;
pub use words::*;
pub use world::*;
