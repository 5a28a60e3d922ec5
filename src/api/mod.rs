//! The safe Rust interface, which the crate's root re-exports.
//!
//! Like `abi`, it checks, converts and calls. It also keeps the promises that C leaves to the
//! program: that memory outlives every access to it, and that nothing else refers to it meanwhile.

mod atomics;
mod buffer;
mod endpoint;
mod error;
mod interrupt;
mod job;
mod memory;
mod options;
mod pieces;
pub(crate) mod process;
mod rank;
mod region;
mod transfer;
mod window;
pub(crate) mod world;

pub use self::atomics::{Comparison, Update, Word};
pub use self::buffer::Buffer;
pub use self::endpoint::{Endpoint, Listener};
pub use self::error::{Error, ErrorKind, Result};
pub use self::interrupt::interruptible;
pub use self::job::{Event, Ids, Job};
pub use self::options::EndpointOptions;
pub use self::region::{Region, RemoteRegion};
pub use self::transfer::Transfer;
pub use self::window::{RemoteWindow, Rights, Window};
pub use crate::endpoint::Interest;

use std::time::Duration;

static_assertions::assert_impl_all!((Job, Region, Listener, Endpoint, Window, Error): Send, Sync);
static_assertions::assert_impl_all!((Buffer, Transfer): Send, Sync);

/// Makes tests of the guide's programs.
#[cfg(doctest)]
#[doc = include_str!("../../docs/rust.md")]
struct Guide;

/// Shortens a timeout that is too long to add to the present time.
fn bounded(timeout: Option<Duration>) -> Option<Duration> {
    const CENTURY: Duration = Duration::from_secs(100 * 365 * 24 * 60 * 60);
    timeout.map(|timeout| timeout.min(CENTURY))
}
