//! Memory that is lent to the peer of one endpoint.

use photon::RemoteWindow;
use pyo3::prelude::*;
use pyo3::types::{PyBytes, PyTuple};

use crate::buffer::{Export, Readable};
use crate::endpoint::Endpoint;
use crate::error::{OrRaise, invalid};
use crate::slot::Slot;

/// Names memory that one endpoint has lent to its peer.
///
/// The owner gets one from `Endpoint.lend`, and sends `bytes(window)`. The peer gets its own from
/// `Window.from_bytes`.
#[pyclass(frozen, module = "photon_rdma")]
pub struct Window {
    pub descriptor: RemoteWindow,
    /// At the owner: the endpoint that has the loan, and its number there.
    pub loan: Option<(Py<Endpoint>, u64)>,
}

#[pymethods]
impl Window {
    /// Undoes `bytes(window)`.
    #[staticmethod]
    fn from_bytes(py: Python<'_>, data: Readable) -> PyResult<Self> {
        Ok(Self {
            descriptor: RemoteWindow::from_bytes(data.to_descriptor(py, "a window")?),
            loan: None,
        })
    }

    fn __bytes__<'py>(&self, py: Python<'py>) -> Bound<'py, PyBytes> {
        PyBytes::new(py, &self.descriptor.to_bytes())
    }

    /// How many bytes it has. It is None from 4 GiB - 1 on, which the descriptor cannot express.
    #[getter]
    fn size(&self) -> Option<u64> {
        self.descriptor.len()
    }

    /// Takes the memory back, and lets go of the object that has it. No byte of it is touched
    /// afterwards, and an access that is under way fails. A second call does nothing.
    fn revoke(&self, py: Python<'_>) -> PyResult<()> {
        let loan = self.loan.as_ref();
        let (endpoint, number) =
            loan.ok_or_else(|| invalid(py, "only the window that lend gave can be revoked"))?;
        endpoint.get().end_loan(py, *number);
        Ok(())
    }

    fn __enter__(this: Py<Self>) -> Py<Self> {
        this
    }

    #[pyo3(signature = (*_exception))]
    fn __exit__(&self, py: Python<'_>, _exception: &Bound<'_, PyTuple>) -> PyResult<()> {
        self.revoke(py)
    }

    fn __eq__(&self, other: &Self) -> bool {
        self.descriptor == other.descriptor
    }

    fn __hash__(&self, py: Python<'_>) -> PyResult<isize> {
        self.__bytes__(py).hash()
    }

    fn __repr__(&self) -> String {
        match self.size() {
            Some(size) => format!("<photon_rdma.Window of {size} bytes>"),
            None => "<photon_rdma.Window of 4 GiB or more>".into(),
        }
    }
}

/// A buffer that is registered once, for a server that lends it, or parts of it, to many clients.
/// Each `Endpoint.lend` of it then costs the same at any size, and pins nothing.
#[pyclass(frozen, module = "photon_rdma")]
pub struct SharedBuffer(Slot<photon::Buffer>);

impl SharedBuffer {
    pub fn open(&self, py: Python<'_>) -> PyResult<photon::Buffer> {
        let buffer =
            self.0.get(py).ok_or_else(|| invalid(py, "the shared buffer has been released"))?;
        Ok(photon::Buffer::clone(&buffer))
    }
}

#[pymethods]
impl SharedBuffer {
    #[new]
    fn new(py: Python<'_>, buffer: &Bound<'_, PyAny>) -> PyResult<Self> {
        let buffer = Export::of(buffer)?.into_buffer(py, true)?;
        py.detach(|| buffer.register()).or_raise(py)?;
        Ok(Self(Slot::new(buffer)))
    }

    /// Allows no more loans. The object is let go of when the last of its windows is revoked.
    fn release(&self, py: Python<'_>) {
        self.0.take(py);
    }

    fn __enter__(this: Py<Self>) -> Py<Self> {
        this
    }

    #[pyo3(signature = (*_exception))]
    fn __exit__(&self, py: Python<'_>, _exception: &Bound<'_, PyTuple>) {
        self.release(py);
    }
}
