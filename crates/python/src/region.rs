//! Memory that the ranks of a job may read and write, and the descriptors that name it.

use std::ffi::c_int;
use std::ops::Deref;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use pyo3::exceptions::PyBufferError;
use pyo3::ffi;
use pyo3::prelude::*;
use pyo3::types::{PyBytes, PyTuple};

use crate::buffer::Readable;
use crate::error::invalid;
use crate::process;
use crate::rank::Rank;
use crate::slot::Slot;

/// How long the drop of a region waits for the transfers that use it.
const PATIENCE: Duration = Duration::from_millis(100);

/// A region, as its Python object, the views of it and the calls that use it share it.
pub struct HeldRegion {
    rank: Arc<Rank>,
    region: Option<photon::Region>,
    is_allocated: bool,
}

impl HeldRegion {
    pub fn allocated(py: Python<'_>, rank: &Arc<Rank>, region: photon::Region) -> Self {
        process::add_allocation(py, region.as_ptr().addr(), region.len());
        Self { rank: rank.clone(), region: Some(region), is_allocated: true }
    }

    pub fn register(py: Python<'_>, rank: &Arc<Rank>, buffer: photon::Buffer) -> PyResult<Self> {
        let region = rank.call(py, |job| job.register(buffer))?;
        Ok(Self { rank: rank.clone(), region: Some(region), is_allocated: false })
    }
}

impl Deref for HeldRegion {
    type Target = photon::Region;

    fn deref(&self) -> &photon::Region {
        self.region.as_ref().expect("it has not been dropped")
    }
}

impl Drop for HeldRegion {
    fn drop(&mut self) {
        let Some(region) = self.region.take() else { return };
        Python::try_attach(|py| {
            if self.is_allocated {
                process::remove_allocation(py, region.as_ptr().addr());
            }
            self.rank.release(py, region, PATIENCE);
        });
    }
}

/// Memory of this rank's that every rank of the job may read and write. `Job.allocate`,
/// `Job.allocate_all` and `Job.register` make one.
///
/// It has the buffer protocol, so `memoryview(region)` and `numpy.frombuffer(region)` show its bytes.
/// It is released when the last reference to it, or to such a view, is dropped.
#[pyclass(frozen, module = "photon_rdma")]
pub struct Region {
    shared: Slot<HeldRegion>,
    len: usize,
    /// A consumer may use the pointer after releasing its view, for as long as it keeps this object.
    /// `numpy.ndarray(buffer=...)` does.
    has_exported: AtomicBool,
    /// The memory of a region that was released after an export.
    revoked: OnceLock<Arc<HeldRegion>>,
}

impl From<HeldRegion> for Region {
    fn from(shared: HeldRegion) -> Self {
        Self {
            len: shared.len(),
            shared: Slot::new(shared),
            has_exported: AtomicBool::new(false),
            revoked: OnceLock::new(),
        }
    }
}

impl Region {
    pub fn open(&self, py: Python<'_>) -> PyResult<Arc<HeldRegion>> {
        self.shared.get(py).ok_or_else(|| invalid(py, "the region has been released"))
    }

    /// [`open`](Self::open) for a use that may change its bytes.
    pub fn open_writable(&self, py: Python<'_>) -> PyResult<Arc<HeldRegion>> {
        let shared = Some(self.open(py)?).filter(|it| it.is_writable());
        shared.ok_or_else(|| {
            invalid(py, "the region is read-only, and so can only be the source of a put")
        })
    }
}

#[pymethods]
impl Region {
    /// What a rank needs in order to use it.
    #[getter]
    fn descriptor(&self, py: Python<'_>) -> PyResult<RemoteRegion> {
        Ok(RemoteRegion(self.open_writable(py)?.descriptor()))
    }

    /// Waits for this rank's transfers that use it, refuses the peers any further access, and lets
    /// go of the memory. It raises BufferError while a view of it exists. A second call does nothing.
    ///
    /// If there has ever been a view, the memory is kept until this object is dropped, since an array
    /// may still point to it.
    fn release(&self, py: Python<'_>) -> PyResult<()> {
        let Some(mut shared) = self.shared.take(py) else { return Ok(()) };
        let must_keep = self.has_exported.load(Relaxed);
        let released = match Arc::get_mut(&mut shared) {
            Some(HeldRegion { rank, region: Some(region), .. }) => match must_keep {
                true => rank.revoke(py, region),
                false => rank.wait_unused(py, region),
            },
            _ => Err(PyBufferError::new_err(
                "the region cannot be released while a view of it exists, or a call is using it",
            )),
        };
        match released {
            Err(_) => self.shared.put_back(py, shared),
            Ok(()) if must_keep => _ = self.revoked.set(shared),
            Ok(()) => drop(shared),
        }
        released
    }

    unsafe fn __getbuffer__(
        this: Bound<'_, Self>,
        view: *mut ffi::Py_buffer,
        flags: c_int,
    ) -> PyResult<()> {
        let shared = this.get().open(this.py())?;
        let (start, len, is_read_only) =
            (shared.as_ptr(), shared.len() as isize, !shared.is_writable());
        // SAFETY: Python has given a view to fill, and the reference that is stored in it keeps the
        // bytes until `__releasebuffer__`.
        unsafe {
            if ffi::PyBuffer_FillInfo(
                view,
                this.as_ptr(),
                start.cast(),
                len,
                is_read_only.into(),
                flags,
            ) != 0
            {
                return Err(PyErr::fetch(this.py()));
            }
            (*view).internal = Arc::into_raw(shared).cast_mut().cast();
        }
        this.get().has_exported.store(true, Relaxed);
        Ok(())
    }

    unsafe fn __releasebuffer__(&self, view: *mut ffi::Py_buffer) {
        // SAFETY: `__getbuffer__` stored that reference, and a view is released once.
        drop(unsafe { Arc::from_raw((*view).internal.cast::<HeldRegion>()) });
    }

    fn __len__(&self) -> usize {
        self.len
    }

    fn __enter__(this: Py<Self>) -> Py<Self> {
        this
    }

    #[pyo3(signature = (*_exception))]
    fn __exit__(&self, py: Python<'_>, _exception: &Bound<'_, PyTuple>) -> PyResult<()> {
        self.release(py)
    }

    fn __repr__(&self) -> String {
        format!("<photon_rdma.Region of {} bytes>", self.len)
    }
}

/// Names a region of some rank. It keeps nothing alive, and its owner checks every access.
///
/// `bytes(remote)` is the form in which to send it to another rank.
#[pyclass(frozen, eq, module = "photon_rdma")]
#[derive(PartialEq)]
pub struct RemoteRegion(pub photon::RemoteRegion);

#[pymethods]
impl RemoteRegion {
    /// Undoes `bytes(remote)`.
    #[staticmethod]
    fn from_bytes(py: Python<'_>, data: Readable) -> PyResult<Self> {
        Ok(Self(photon::RemoteRegion::from_bytes(data.to_descriptor(py, "a region")?)))
    }

    fn __bytes__<'py>(&self, py: Python<'py>) -> Bound<'py, PyBytes> {
        PyBytes::new(py, &self.0.to_bytes())
    }

    /// The rank that has the region.
    #[getter]
    fn rank(&self) -> u32 {
        self.0.rank()
    }

    /// How many bytes the region has.
    #[getter]
    fn size(&self) -> u64 {
        self.0.len()
    }

    fn __hash__(&self, py: Python<'_>) -> PyResult<isize> {
        self.__bytes__(py).hash()
    }

    fn __repr__(&self) -> String {
        format!("<photon_rdma.RemoteRegion of {} bytes on rank {}>", self.size(), self.rank())
    }
}
