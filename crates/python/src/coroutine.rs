//! What the coroutines of `photon_rdma._asyncio` need from this side.

use std::os::fd::{BorrowedFd, IntoRawFd, RawFd};

use pyo3::prelude::*;

/// The module whose functions make the coroutines.
pub fn coroutines(py: Python<'_>) -> PyResult<Bound<'_, PyModule>> {
    py.import("photon_rdma._asyncio")
}

/// A copy of `fd` for an event loop, which the caller must close. The original may then be closed
/// at any time, without the loop being left to watch a number that has come to mean another file.
pub fn duplicate(fd: BorrowedFd<'_>) -> PyResult<RawFd> {
    Ok(fd.try_clone_to_owned()?.into_raw_fd())
}
