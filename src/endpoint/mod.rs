//! Client and server endpoints, which need no job and need not trust each other.
//!
//! A [`Context`] is a client of [`rma`](crate::rma), and each [`Endpoint`] is one of its peers. What
//! is added here is listening and connecting by name, messages with credits, and windows.

#![forbid(unsafe_code)]

mod access;
mod calls;
mod closing;
mod connect;
mod context;
mod error;
pub mod exit;
mod inspection;
mod listener;
mod messages;
mod options;
mod readiness;
mod registration;
mod report;
mod session;
mod terms;
#[cfg(test)]
mod tests;
mod transfers;
mod window;

pub use self::access::Request;
pub use self::calls::Endpoint;
pub use self::context::Context;
pub use self::error::Error;
pub use self::listener::Listener;
pub use self::options::{Logger, Options};
pub use self::readiness::Interest;
pub use self::registration::Registration;
pub use self::transfers::TransferId;
pub use self::window::{ByteOrder, Window};

type Connection = crate::rma::Connection<session::Session>;
