//! The C interface: its types and its entry points.
//!
//! An entry point checks its arguments, converts them, calls the runtime and maps the error. The
//! doc comments of the entry points go into the headers.

#![expect(clippy::missing_safety_doc, reason = "the headers state what each pointer must be")]

mod arguments;
mod boundary;
mod buffers;
mod clock;
mod completion;
mod config;
mod device;
mod direct;
mod ext;
mod io;
mod lifecycle;
mod probe;
mod process;
mod quick;
mod rendezvous;
mod requests;
pub mod types;

pub use buffers::*;
pub use clock::*;
pub use completion::*;
pub use device::*;
pub use direct::*;
pub use ext::*;
pub use io::*;
pub use lifecycle::*;
pub use rendezvous::*;
pub use requests::*;
