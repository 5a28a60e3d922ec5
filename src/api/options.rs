//! What a program may ask of a listener or an endpoint.

use std::fmt;
use std::time::Duration;

use super::{Error, Result};
use crate::endpoint::Options;
use crate::secret::Secret;

/// The options of a [`Listener`](crate::Listener) or an [`Endpoint`](crate::Endpoint).
///
/// No number may be 0, and a secret may not be empty. The call that takes the options checks that.
///
/// ```
/// let options = photon::EndpointOptions::new().secret(b"sesame").max_message_size(4096);
/// # assert!(photon::Listener::bind("127.0.0.1", 0, &options).is_ok());
/// ```
#[derive(Clone, Default)]
#[must_use]
pub struct EndpointOptions {
    options: Options,
    has_empty_secret: bool,
}

impl EndpointOptions {
    /// The defaults.
    pub fn new() -> Self {
        Self::default()
    }

    /// How many messages may wait here for the network. The default is 16.
    pub fn send_depth(mut self, messages: u32) -> Self {
        self.options.send_depth = messages;
        self
    }

    /// How many messages may wait here to be received. The default is 16.
    pub fn receive_depth(mut self, messages: u32) -> Self {
        self.options.receive_depth = messages;
        self
    }

    /// The longest message, either way. The lower of the two ends' limits holds. The default is 1 MiB.
    pub fn max_message_size(mut self, bytes: u32) -> Self {
        self.options.largest_message = bytes;
        self
    }

    /// How many reads of windows may be under way, either way. The default is 16.
    pub fn max_reads(mut self, reads: u8) -> Self {
        self.options.reads = reads;
        self
    }

    /// How long the peer may be silent when it owes an answer, up to 49 days. The default is
    /// `PHOTON_TIMEOUT`.
    pub fn timeout(mut self, timeout: Duration) -> Self {
        self.options.timeout = Some(timeout.min(Duration::from_millis(u32::MAX.into())));
        self
    }

    /// What both ends must know. It is proved and never sent. By default anybody may connect.
    pub fn secret(mut self, secret: &[u8]) -> Self {
        (self.options.secret, self.has_empty_secret) =
            (Some(Secret::new(secret)), secret.is_empty());
        self
    }

    pub(super) fn checked(&self) -> Result<Options> {
        let options = &self.options;
        let faults = [
            (options.send_depth == 0, "send_depth must not be 0"),
            (options.receive_depth == 0, "receive_depth must not be 0"),
            (options.largest_message == 0, "max_message_size must not be 0"),
            (options.reads == 0, "max_reads must not be 0"),
            (options.timeout.is_some_and(|it| it.as_millis() == 0), "timeout must be 1 ms or more"),
            (self.has_empty_secret, "secret must not be empty"),
        ];
        match faults.into_iter().find(|&(is_so, _)| is_so) {
            Some((_, fault)) => Err(Error::invalid(format_args!("the option {fault}"))),
            None => Ok(options.clone()),
        }
    }
}

impl fmt::Debug for EndpointOptions {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.debug_struct("EndpointOptions")
            .field("send_depth", &self.options.send_depth)
            .field("receive_depth", &self.options.receive_depth)
            .field("max_message_size", &self.options.largest_message)
            .field("max_reads", &self.options.reads)
            .field("timeout", &self.options.timeout)
            .finish_non_exhaustive()
    }
}
