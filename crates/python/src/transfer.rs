//! A read or a write of a window that goes on after its call.

use std::mem;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use pyo3::prelude::*;

use crate::arguments::Seconds;
use crate::coroutine::coroutines;
use crate::endpoint::Endpoint;
use crate::error::OrRaise;
use crate::slot::lock;
use crate::wait::in_slices;

enum State {
    /// With what is to be called at its end.
    Running(Arc<photon::Transfer>, Vec<Py<PyAny>>),
    Ended(photon::Result<()>),
}

/// A transfer, as its endpoint and its Python object share it. Whichever first sees it end lets go
/// of the buffer, and wakes the tasks that await it.
pub struct Progress(Mutex<State>);

impl Progress {
    pub fn new(transfer: photon::Transfer) -> Self {
        Self(Mutex::new(State::Running(Arc::new(transfer), Vec::new())))
    }

    fn running(&self, py: Python<'_>) -> Option<Arc<photon::Transfer>> {
        match &*lock(py, &self.0) {
            State::Running(transfer, _) => Some(transfer.clone()),
            State::Ended(_) => None,
        }
    }

    /// The outcome, if it has been seen to end.
    pub fn outcome(&self, py: Python<'_>) -> Option<photon::Result<()>> {
        match &*lock(py, &self.0) {
            State::Running(..) => None,
            State::Ended(outcome) => Some(outcome.clone()),
        }
    }

    /// Looks whether it has ended, and gives the outcome if so.
    pub fn poll(&self, py: Python<'_>) -> Option<photon::Result<()>> {
        if let Some(transfer) = self.running(py) {
            match py.detach(move || transfer.test()) {
                Ok(false) => {}
                outcome => self.end(py, outcome.map(drop)),
            }
        }
        self.outcome(py)
    }

    fn end(&self, py: Python<'_>, outcome: photon::Result<()>) {
        let earlier = mem::replace(&mut *lock(py, &self.0), State::Ended(outcome));
        if let State::Running(transfer, callbacks) = earlier {
            drop(transfer);
            for error in callbacks.into_iter().filter_map(|callback| callback.call0(py).err()) {
                error.write_unraisable(py, None);
            }
        }
    }

    pub fn wait(&self, py: Python<'_>, timeout: Option<Duration>) -> PyResult<()> {
        let Some(transfer) = self.running(py) else {
            return self.outcome(py).unwrap_or(Ok(())).or_raise(py);
        };
        let waited = in_slices(py, timeout, move |slice| transfer.wait(slice))?;
        self.poll(py).unwrap_or(waited).or_raise(py)
    }

    pub fn cancel(&self, py: Python<'_>) {
        if let Some(transfer) = self.running(py) {
            py.detach(move || transfer.cancel());
            self.poll(py);
        }
    }
}

/// A read or a write that has been posted. It can be awaited, and cancelling that await cancels it.
///
/// It carries on if this object is dropped. Its buffer is kept until it is seen to have ended.
#[pyclass(frozen, module = "photon_rdma")]
pub struct Transfer {
    #[pyo3(get, name = "_endpoint")]
    pub endpoint: Py<Endpoint>,
    pub progress: Arc<Progress>,
}

#[pymethods]
impl Transfer {
    /// Says whether it has ended, without waiting. If it has failed, this raises the error.
    fn test(&self, py: Python<'_>) -> PyResult<bool> {
        Ok(self.progress.poll(py).transpose().or_raise(py)?.is_some())
    }

    /// Waits for its end. If the time runs out, or a signal ends the wait, it carries on.
    #[pyo3(signature = (timeout=None))]
    fn wait(&self, py: Python<'_>, timeout: Option<Seconds>) -> PyResult<()> {
        self.progress.wait(py, timeout.map(|it| it.0))
    }

    /// Stops it, unless it has ended. The buffer is not touched afterwards, and the connection
    /// carries on. It may have been done in part.
    fn cancel(&self, py: Python<'_>) {
        self.progress.cancel(py);
    }

    /// Has `callback` called at its end, which may be now, on the thread that sees that.
    fn _call_at_end(&self, py: Python<'_>, callback: Py<PyAny>) -> PyResult<()> {
        if let State::Running(_, callbacks) = &mut *lock(py, &self.progress.0) {
            callbacks.push(callback);
            return Ok(());
        }
        callback.call0(py).map(drop)
    }

    fn __await__<'py>(this: &Bound<'py, Self>) -> PyResult<Bound<'py, PyAny>> {
        coroutines(this.py())?.call_method1("finish", (this,))?.call_method0("__await__")
    }
}
