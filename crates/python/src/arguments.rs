//! Checking and converting the numbers, times and lists that Python passes.

use std::ops::Range;
use std::time::Duration;

use photon::{ErrorKind, MOST_PIECES, Piece};
use pyo3::Borrowed;
use pyo3::exceptions::{PyOverflowError, PyTypeError};
use pyo3::prelude::*;
use pyo3::types::PyTuple;

use crate::buffer::{Export, Readable};
use crate::error::{invalid, raise};

/// An empty vector with room for `len` items, or an error where `Vec` would abort.
pub fn with_room<T>(py: Python<'_>, len: usize) -> PyResult<Vec<T>> {
    let mut items = Vec::new();
    items.try_reserve_exact(len).map(|()| items).map_err(|_| no_memory(py))
}

fn no_memory(py: Python<'_>) -> PyErr {
    raise(py, ErrorKind::OutOfMemory, "there is no memory to copy the argument")
}

/// An integer, which is refused like any other bad input if `T` cannot hold it.
#[derive(Clone, Copy)]
pub struct Int<T>(pub T);

impl<'a, 'py, T: FromPyObject<'a, 'py, Error = PyErr>> FromPyObject<'a, 'py> for Int<T> {
    type Error = PyErr;

    fn extract(object: Borrowed<'a, 'py, PyAny>) -> PyResult<Self> {
        let (py, name) = (object.py(), std::any::type_name::<T>());
        T::extract(object).map(Self).map_err(|error| {
            if !error.is_instance_of::<PyOverflowError>(py) {
                return error;
            }
            let sort = if name.starts_with('u') { "an unsigned" } else { "a signed" };
            let bits = 8 * size_of::<T>();
            invalid(py, format_args!("{} does not fit {sort} integer of {bits} bits", *object))
        })
    }
}

/// [`Int`] for a parameter with a default, which `help` shows only if it is a plain literal.
pub fn int<T>(object: &Bound<'_, PyAny>) -> PyResult<T>
where
    T: for<'a, 'py> FromPyObject<'a, 'py, Error = PyErr>,
{
    object.extract().map(|Int(value)| value)
}

/// The `size` bytes from `start` on, or with no size the rest of a buffer of `len`. Whether they fit
/// is left for the library to check.
pub fn span(start: usize, size: Option<usize>, len: usize) -> Range<usize> {
    start..size.map_or(len.max(start), |size| start.saturating_add(size))
}

/// A time, which Python gives in seconds.
#[derive(Clone, Copy)]
pub struct Seconds(pub Duration);

impl FromPyObject<'_, '_> for Seconds {
    type Error = PyErr;

    fn extract(object: Borrowed<'_, '_, PyAny>) -> PyResult<Self> {
        match object.extract::<f64>()? {
            seconds @ 0.0.. => {
                Ok(Self(Duration::try_from_secs_f64(seconds).unwrap_or(Duration::MAX)))
            }
            other => {
                Err(invalid(object.py(), format_args!("a timeout must be 0 or more, not {other}")))
            }
        }
    }
}

/// The three items of `row`, whose `names` are for the error if it has another number.
pub fn triple<'py>(row: &Bound<'py, PyAny>, names: &str) -> PyResult<[Bound<'py, PyAny>; 3]> {
    let items = match row.cast::<PyTuple>() {
        Ok(tuple) => tuple.extract().map(|(a, b, c)| [a, b, c]),
        Err(_) => row.extract(),
    };
    items.map_err(|cause| {
        let error = PyTypeError::new_err(format!("each row must have three integers: ({names})"));
        error.set_cause(row.py(), Some(cause));
        error
    })
}

/// Rows of (local, remote, size).
pub struct Pieces(pub Vec<Piece>);

impl FromPyObject<'_, '_> for Pieces {
    type Error = PyErr;

    fn extract(object: Borrowed<'_, '_, PyAny>) -> PyResult<Self> {
        match Export::of(&object) {
            Ok(table) if is_table_of_words(&table) => Self::from_table(object.py(), table),
            _ => Self::from_rows(&object),
        }
    }
}

/// Whether it has 64-bit integers in this machine's order, either flat or in rows of three.
fn is_table_of_words(table: &Export) -> bool {
    let view = table.view();
    matches!(table.format(), [b'q' | b'Q' | b'l' | b'L'] | [b'@' | b'=', b'q' | b'Q' | b'l' | b'L'])
        && view.itemsize == 8
        && (view.ndim == 1 || (view.ndim == 2 && table.row_len() == Some(3)))
        && table.is_contiguous()
}

impl Pieces {
    fn from_table(py: Python<'_>, table: Export) -> PyResult<Self> {
        let (len, is_signed) =
            (table.view().len as usize, table.format().iter().any(u8::is_ascii_lowercase));
        if !len.is_multiple_of(size_of::<Piece>()) {
            return Err(invalid(py, "a flat array of pieces must have three integers for each"));
        }
        check_count(py, len / size_of::<Piece>())?;
        let bytes = Readable(table.into_buffer(py, false)?).to_vec(py)?;
        let rows = bytes.as_chunks().0.as_chunks::<3>().0;
        let mut pieces = with_room(py, rows.len())?;
        for row in rows {
            let [local, remote, size] = row.map(u64::from_ne_bytes);
            if is_signed && (local | remote | size).cast_signed() < 0 {
                return Err(invalid(
                    py,
                    format_args!("piece {} has a negative number", pieces.len()),
                ));
            }
            pieces.push(Piece { local, remote, size });
        }
        Ok(Self(pieces))
    }

    fn from_rows(rows: &Bound<'_, PyAny>) -> PyResult<Self> {
        let mut pieces = Vec::<Piece>::new();
        for row in rows.try_iter()? {
            check_count(rows.py(), pieces.len() + 1)?;
            pieces.try_reserve(1).map_err(|_| no_memory(rows.py()))?;
            let [local, remote, size] =
                triple(&row?, "local, remote, size")?.map(|it| it.extract::<Int<u64>>());
            pieces.push(Piece { local: local?.0, remote: remote?.0, size: size?.0 });
        }
        Ok(Self(pieces))
    }
}

fn check_count(py: Python<'_>, count: usize) -> PyResult<()> {
    if count > MOST_PIECES {
        return Err(invalid(
            py,
            format_args!("one operation may have at most {MOST_PIECES} pieces"),
        ));
    }
    Ok(())
}
