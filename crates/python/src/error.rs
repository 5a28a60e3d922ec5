//! The library's errors as the exceptions of `photon_rdma.errors`.

use std::fmt::Display;

use photon::ErrorKind;
use pyo3::prelude::*;

/// An exception for an error of this `kind`.
pub fn raise(py: Python<'_>, kind: ErrorKind, message: impl Display) -> PyErr {
    let class = match kind {
        ErrorKind::InvalidInput => "InvalidInputError",
        ErrorKind::Setup => "SetupError",
        ErrorKind::TimedOut => "TimedOutError",
        ErrorKind::Disconnected => "DisconnectedError",
        ErrorKind::Refused => "RefusedError",
        ErrorKind::Busy => "BusyError",
        ErrorKind::OutOfMemory => "OutOfMemoryError",
        ErrorKind::Undelivered => "UndeliveredError",
        ErrorKind::Cancelled => "TransferCancelledError",
        ErrorKind::Unavailable => "UnavailableError",
        _ => "Error",
    };
    let errors = py.import("photon_rdma.errors");
    let exception = errors.and_then(|it| it.call_method1(class, (message.to_string(),)));
    exception.map_or_else(|failure| failure, PyErr::from_value)
}

pub fn invalid(py: Python<'_>, message: impl Display) -> PyErr {
    raise(py, ErrorKind::InvalidInput, message)
}

/// Turns the library's result into Python's.
pub trait OrRaise<T> {
    fn or_raise(self, py: Python<'_>) -> PyResult<T>;
}

impl<T> OrRaise<T> for photon::Result<T> {
    fn or_raise(self, py: Python<'_>) -> PyResult<T> {
        self.or_else(|error| {
            let exception = raise(py, error.kind(), &error);
            if let Some((peer, id)) = error.operation() {
                exception.value(py).setattr("peer", peer)?;
                exception.value(py).setattr("id", id)?;
            }
            Err(exception)
        })
    }
}
