//! Client and server endpoints, which need no job and need not trust each other.
//!
//! A connection starts on a TCP socket. If both ends have an RDMA device and the path works, a
//! verbs link then carries it and the socket only tells of its end; otherwise the socket carries it.
//! Either way the link is the one that a job would use.

#![forbid(unsafe_code)]

mod backlog;
mod calls;
mod carrier;
mod connection;
mod deadline;
mod devices;
mod dial;
mod error;
pub mod exit;
#[cfg(any(test, fuzzing))]
pub(crate) mod fuzz;
mod greeting;
mod inbox;
mod listener;
mod lobby;
mod messages;
mod options;
mod outbox;
mod over_tcp;
mod over_verbs;
mod report;
mod setup;
mod shifts;
mod stall;
mod window;

pub use self::calls::Endpoint;
pub use self::dial::connect;
pub use self::error::Error;
pub use self::listener::Listener;
pub use self::options::{Logger, Options};
pub use self::outbox::Amount;
pub use self::window::{ByteOrder, Window};
