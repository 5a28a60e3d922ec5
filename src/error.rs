//! Everything that can go wrong, each in a sentence that names the cause.

use std::fmt::Display;

/// Why start-up failed. Start-up may allocate, so this is free text.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{0}")]
pub struct SetupError(pub String);

impl SetupError {
    /// An error that reads as `text`.
    pub fn new(text: impl Display) -> Self {
        Self(text.to_string())
    }
}

/// Says what was being attempted when a start-up step failed.
pub trait Context<T> {
    /// Turns the error into "cannot `attempt`: cause".
    fn cannot(self, attempt: impl Display) -> Result<T, SetupError>;
}

impl<T, E: Display> Context<T> for Result<T, E> {
    fn cannot(self, attempt: impl Display) -> Result<T, SetupError> {
        self.map_err(|cause| SetupError(format!("cannot {attempt}: {cause}")))
    }
}
