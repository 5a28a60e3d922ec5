//! Borrowing the memory of an object that has the buffer protocol.

use std::ffi::CStr;
use std::mem::MaybeUninit;
use std::ptr::NonNull;

use pyo3::prelude::*;
use pyo3::types::PyBytes;
use pyo3::{Borrowed, ffi};

use crate::arguments::with_room;
use crate::error::{OrRaise, invalid};

/// An object's promise to keep its memory where it is. While this exists the object lives, and
/// refuses to be resized or closed.
///
/// PyO3's own type would turn away the exporters that give no shape or strides, such as ctypes.
pub struct Export(NonNull<ffi::Py_buffer>);

// SAFETY: the view is only read until it is released, which attaches to the interpreter first.
unsafe impl Send for Export {}

impl Export {
    pub fn of(object: &Bound<'_, PyAny>) -> PyResult<Self> {
        let mut view = Box::new(MaybeUninit::<ffi::Py_buffer>::uninit());
        // SAFETY: the thread is attached, and there is room for a view, which will not move.
        match unsafe {
            ffi::PyObject_GetBuffer(object.as_ptr(), view.as_mut_ptr(), ffi::PyBUF_FULL_RO)
        } {
            0 => Ok(Self(NonNull::from(Box::leak(view)).cast())),
            _ => Err(PyErr::fetch(object.py())),
        }
    }

    pub fn view(&self) -> &ffi::Py_buffer {
        // SAFETY: the exporter has filled it, and it is ours until the drop.
        unsafe { self.0.as_ref() }
    }

    /// The type of its items, in the notation of the `struct` module.
    pub fn format(&self) -> &[u8] {
        // SAFETY: a format is null or a string that lasts as long as the view.
        NonNull::new(self.view().format)
            .map_or(b"B", |it| unsafe { CStr::from_ptr(it.as_ptr()) }.to_bytes())
    }

    /// The length of its last dimension, if it has several.
    pub fn row_len(&self) -> Option<isize> {
        let ffi::Py_buffer { ndim, shape, .. } = *self.view();
        // SAFETY: a shape has a length for each dimension.
        (ndim > 1 && !shape.is_null()).then(|| unsafe { *shape.add(ndim as usize - 1) })
    }

    pub fn is_contiguous(&self) -> bool {
        // SAFETY: the view is valid, and is only read.
        unsafe { ffi::PyBuffer_IsContiguous(self.view(), b'C' as _) != 0 }
    }

    /// Whether its items hold pointers to Python objects. The names of fields are between colons.
    fn has_objects(&self) -> bool {
        self.format().split(|&byte| byte == b':').step_by(2).any(|types| types.contains(&b'O'))
    }

    /// Its bytes, which only peers that `may_write` can change, and only if the object allows it.
    pub fn into_buffer(self, py: Python<'_>, may_write: bool) -> PyResult<photon::Buffer> {
        if !self.is_contiguous() {
            return Err(invalid(
                py,
                "the buffer is not C-contiguous: pass a contiguous copy, or the whole array with pieces",
            ));
        }
        if self.has_objects() {
            return Err(invalid(
                py,
                "the buffer holds Python objects, which cannot be copied as bytes",
            ));
        }
        let ffi::Py_buffer { buf, len, readonly, .. } = *self.view();
        // SAFETY: a contiguous view has so many bytes until it is released, and Rust never refers
        // to them.
        Ok(unsafe {
            photon::Buffer::from_raw_parts(
                buf.cast(),
                len as usize,
                may_write && readonly == 0,
                self,
            )
        })
    }
}

impl Drop for Export {
    fn drop(&mut self) {
        // Once the interpreter is shutting down, the object is kept until the process ends.
        // SAFETY: the thread is attached, and the view came from a box and is not used again.
        Python::try_attach(|_| unsafe {
            ffi::PyBuffer_Release(self.0.as_ptr());
            drop(Box::from_raw(self.0.as_ptr()));
        });
    }
}

/// An argument whose bytes are only read.
pub struct Readable(pub photon::Buffer);

impl FromPyObject<'_, '_> for Readable {
    type Error = PyErr;

    fn extract(object: Borrowed<'_, '_, PyAny>) -> PyResult<Self> {
        Export::of(&object)?.into_buffer(object.py(), false).map(Self)
    }
}

impl Readable {
    /// A copy of its bytes.
    pub fn to_vec(&self, py: Python<'_>) -> PyResult<Vec<u8>> {
        let mut bytes = with_room(py, self.0.len())?;
        bytes.resize(self.0.len(), 0);
        self.0.read(0, &mut bytes).or_raise(py).map(|()| bytes)
    }

    /// Its bytes, which must be as many as the descriptor of `what` has.
    pub fn to_descriptor<const LEN: usize>(
        &self,
        py: Python<'_>,
        what: &str,
    ) -> PyResult<[u8; LEN]> {
        let (mut bytes, len) = ([0; LEN], self.0.len());
        if len != LEN {
            return Err(invalid(
                py,
                format_args!("the descriptor of {what} has {LEN} bytes, not {len}"),
            ));
        }
        self.0.read(0, &mut bytes).or_raise(py).map(|()| bytes)
    }
}

/// An argument whose bytes are written.
pub struct Writable(pub photon::Buffer);

impl FromPyObject<'_, '_> for Writable {
    type Error = PyErr;

    fn extract(object: Borrowed<'_, '_, PyAny>) -> PyResult<Self> {
        let buffer = Export::of(&object)?.into_buffer(object.py(), true)?;
        match buffer.is_writable() {
            true => Ok(Self(buffer)),
            false => {
                Err(invalid(object.py(), "the buffer is read-only, and so cannot be written to"))
            }
        }
    }
}

/// A copy of `bytes`, or a `MemoryError` where `PyBytes::new` would panic.
pub fn to_bytes<'py>(py: Python<'py>, bytes: &[u8]) -> PyResult<Bound<'py, PyBytes>> {
    PyBytes::new_with(py, bytes.len(), |copy| {
        copy.copy_from_slice(bytes);
        Ok(())
    })
}
