//! `photon_rdma._native`, the extension module of the Python package. `docs/python.md` is the guide.
//!
//! Like the C interface, it checks, converts and calls. The comments of what Python sees are its
//! docstrings, and `python/photon_rdma/_native.pyi` has its types.

mod access;
mod arguments;
mod buffer;
mod coroutine;
mod endpoint;
mod error;
mod event;
mod job;
mod listener;
mod process;
mod rank;
mod region;
mod slot;
mod transfer;
mod wait;
mod window;
mod word;

use photon::internals::Heap;
use pyo3::prelude::*;

#[global_allocator]
static HEAP: Heap = Heap;

/// The classes and functions that photon_rdma exports.
#[pymodule(gil_used = true)]
mod _native {
    use pyo3::prelude::*;

    #[pymodule_export]
    use crate::{
        endpoint::Endpoint,
        event::Event,
        job::{Job, init},
        listener::{Listener, aconnect, connect, listen},
        region::{Region, RemoteRegion},
        transfer::Transfer,
        window::{SharedBuffer, Window},
    };

    #[pymodule_export]
    const HAS_VERBS: bool = cfg!(feature = "verbs");

    #[pymodule_export]
    const VERSION: &str = env!("CARGO_PKG_VERSION");

    #[pymodule_init]
    fn initialize(py: Python<'_>) -> PyResult<()> {
        crate::process::initialize(py)
    }
}
