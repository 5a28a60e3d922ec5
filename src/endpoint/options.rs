//! What a program and its environment ask of an endpoint.

use std::fmt;
use std::sync::{Arc, Once};
use std::time::Duration;

use super::exit;
use crate::error::SetupError;
use crate::log;
use crate::log::Level;
use crate::secret::Secret;
use crate::settings::Settings;

/// What a program asks of an endpoint.
#[derive(Clone)]
pub struct Options {
    /// The messages that may wait here for the network.
    pub send_depth: u32,
    /// The messages that may wait here for their reader.
    pub receive_depth: u32,
    /// The longest message, either way.
    pub largest_message: u32,
    /// The window reads that may be under way, either way.
    pub reads: u8,
    /// How long the peer may be silent when it owes an answer, if not as the environment says.
    pub timeout: Option<Duration>,
    /// What both ends must know.
    pub secret: Option<Secret>,
    /// Where messages go.
    pub logger: Logger,
}

impl Default for Options {
    fn default() -> Self {
        Self {
            send_depth: 16,
            receive_depth: 16,
            largest_message: 1 << 20,
            reads: 16,
            timeout: None,
            secret: None,
            logger: Logger::default(),
        }
    }
}

impl Options {
    /// The environment's settings, with our timeout.
    pub(super) fn settings(&self) -> Result<Settings, SetupError> {
        static WARNED: Once = Once::new();
        WARNED.call_once(|| drop(Settings::from_env()));
        let (mut settings, valid) = Settings::from_env_quietly();
        settings.timeout = self.timeout.unwrap_or(settings.timeout);
        valid.map(|()| settings)
    }
}

type Callback = dyn Fn(Level, fmt::Arguments<'_>) + Send + Sync;

/// The program's callback, or else the library's log.
#[derive(Clone, Default)]
pub struct Logger(pub Option<Arc<Callback>>);

impl Logger {
    /// Says something. No lock may be held.
    ///
    /// Once the process is exiting, the callback's context may have been destroyed.
    pub fn say(&self, level: Level, message: fmt::Arguments<'_>) {
        match self.0.as_ref().filter(|_| !exit::has_begun()) {
            Some(callback) => callback(level, message),
            None if log::enabled(level) => log::write(level, message),
            None => {}
        }
    }
}
