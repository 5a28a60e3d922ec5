//! Making connections: `listen`, `connect` and their options.

use std::os::fd::{AsRawFd, RawFd};
use std::sync::Arc;

use photon::{EndpointOptions, ErrorKind};
use pyo3::exceptions::PyTypeError;
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyTuple};

use crate::arguments::{Int, Seconds};
use crate::buffer::Readable;
use crate::coroutine::{coroutines, duplicate};
use crate::endpoint::Endpoint;
use crate::error::{OrRaise, raise};
use crate::slot::Slot;
use crate::wait::{DropsDetached, in_slices, on_helper_thread};

fn parse_options(keywords: Option<&Bound<'_, PyDict>>) -> PyResult<EndpointOptions> {
    let mut options = EndpointOptions::new();
    for (name, value) in keywords.into_iter().flatten() {
        options = match name.extract::<&str>()? {
            "secret" | "peer_timeout" if value.is_none() => options,
            "secret" => options.secret(&value.extract::<Readable>()?.to_vec(value.py())?),
            "peer_timeout" => options.timeout(value.extract::<Seconds>()?.0),
            "send_depth" => options.send_depth(value.extract::<Int<_>>()?.0),
            "receive_depth" => options.receive_depth(value.extract::<Int<_>>()?.0),
            "max_message_size" => options.max_message_size(value.extract::<Int<_>>()?.0),
            "max_reads" => options.max_reads(value.extract::<Int<_>>()?.0),
            other => return Err(PyTypeError::new_err(format!("there is no option {other:?}"))),
        };
    }
    Ok(options)
}

/// Listens on `port` of `host`, which is a name or an address. Port 0 picks a free one, and an
/// empty host means every address. Clients can connect from now on.
#[pyfunction]
#[pyo3(signature = (host, port, **options))]
pub fn listen(
    py: Python<'_>,
    host: String,
    port: Int<u16>,
    options: Option<&Bound<'_, PyDict>>,
) -> PyResult<Listener> {
    let options = parse_options(options)?;
    let inner = on_helper_thread(py, move || photon::Listener::bind(&host, port.0, &options))?
        .or_raise(py)?;
    Ok(Listener { port: inner.port(), inner: Slot::new(DropsDetached::new(inner)) })
}

/// Connects to the listener on `port` of `host`. It fails at once if nothing listens there.
#[pyfunction]
#[pyo3(signature = (host, port, timeout=None, **options))]
pub fn connect(
    py: Python<'_>,
    host: String,
    port: Int<u16>,
    timeout: Option<Seconds>,
    options: Option<&Bound<'_, PyDict>>,
) -> PyResult<Endpoint> {
    let (options, timeout) = (parse_options(options)?, timeout.map(|it| it.0));
    let connect = move || photon::Endpoint::connect(&host, port.0, &options, timeout);
    on_helper_thread(py, connect)?.or_raise(py).map(Endpoint::new)
}

/// `connect` as a coroutine.
#[pyfunction]
#[pyo3(signature = (host, port, timeout=None, **options))]
pub fn aconnect<'py>(
    py: Python<'py>,
    host: Py<PyAny>,
    port: Py<PyAny>,
    timeout: Option<Py<PyAny>>,
    options: Option<Py<PyDict>>,
) -> PyResult<Bound<'py, PyAny>> {
    coroutines(py)?.call_method1("aconnect", (host, port, timeout, options))
}

/// A port that clients connect to. `listen` makes one.
#[pyclass(frozen, weakref, module = "photon_rdma")]
pub struct Listener {
    inner: Slot<DropsDetached<photon::Listener>>,
    /// The port that it has.
    #[pyo3(get)]
    port: u16,
}

impl Listener {
    fn open(&self, py: Python<'_>) -> PyResult<Arc<DropsDetached<photon::Listener>>> {
        self.inner
            .get(py)
            .ok_or_else(|| raise(py, ErrorKind::Disconnected, "the listener has been closed"))
    }
}

#[pymethods]
impl Listener {
    /// Waits for the next client. Its endpoint may outlive the listener.
    #[pyo3(signature = (timeout=None))]
    fn accept(&self, py: Python<'_>, timeout: Option<Seconds>) -> PyResult<Endpoint> {
        let inner = self.open(py)?;
        in_slices(py, timeout.map(|it| it.0), |slice| inner.accept(slice))?
            .or_raise(py)
            .map(Endpoint::new)
    }

    /// `accept` as a coroutine.
    fn aaccept<'py>(this: &Bound<'py, Self>) -> PyResult<Bound<'py, PyAny>> {
        coroutines(this.py())?.call_method1("aaccept", (this,))
    }

    /// A descriptor that is readable while a client is waiting. Do not read or close it.
    fn fileno(&self, py: Python<'_>) -> PyResult<RawFd> {
        Ok(self.open(py)?.fd().or_raise(py)?.as_raw_fd())
    }

    fn _duplicate_fd(&self, py: Python<'_>) -> PyResult<RawFd> {
        duplicate(self.open(py)?.fd().or_raise(py)?)
    }

    /// Gives the port up, and closes the connections that were never accepted. Calls that are
    /// waiting fail.
    fn close(&self, py: Python<'_>) {
        if let Some(inner) = self.inner.take(py) {
            py.detach(|| inner.close());
        }
    }

    fn __enter__(this: Py<Self>) -> Py<Self> {
        this
    }

    #[pyo3(signature = (*_exception))]
    fn __exit__(&self, py: Python<'_>, _exception: &Bound<'_, PyTuple>) {
        self.close(py);
    }

    fn __repr__(&self) -> String {
        format!("<photon_rdma.Listener on port {}>", self.port)
    }
}
