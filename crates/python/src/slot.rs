//! State that Python's threads share.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use pyo3::prelude::*;

/// Locks one of this module's mutexes.
///
/// A holder must keep the GIL, so it may neither call Python nor drop a buffer. Nobody then waits
/// for the mutex, and `os.fork` never finds it locked.
pub fn lock<'a, T>(_: Python<'_>, mutex: &'a Mutex<T>) -> MutexGuard<'a, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Holds a value until it is closed. A call takes a reference of its own, so that another thread
/// cannot free the value under it.
pub struct Slot<T>(Mutex<Option<Arc<T>>>);

impl<T> Slot<T> {
    pub fn new(value: T) -> Self {
        Self(Mutex::new(Some(Arc::new(value))))
    }

    pub fn get(&self, py: Python<'_>) -> Option<Arc<T>> {
        lock(py, &self.0).clone()
    }

    pub fn take(&self, py: Python<'_>) -> Option<Arc<T>> {
        lock(py, &self.0).take()
    }

    /// Undoes a [`take`](Self::take).
    pub fn put_back(&self, py: Python<'_>, value: Arc<T>) {
        *lock(py, &self.0) = Some(value);
    }
}
