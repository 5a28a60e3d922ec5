//! One end of a connection: messages, lending, and reading and writing the peer's windows.

use std::collections::{HashMap, VecDeque};
use std::mem;
use std::os::fd::{AsRawFd, RawFd};
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};

use photon::{Buffer, ErrorKind, Interest, Piece, RemoteWindow, Rights};
use pyo3::prelude::*;
use pyo3::types::{IntoPyDict, PyBytes, PyDict, PyTuple};

use crate::arguments::{Int, Pieces, Seconds, int, span};
use crate::buffer::{Export, Readable, Writable, to_bytes};
use crate::coroutine::{coroutines, duplicate};
use crate::error::{OrRaise, invalid, raise};
use crate::slot::{Slot, lock};
use crate::transfer::{Progress, Transfer};
use crate::wait::{DropsDetached, in_slices, on_helper_thread};
use crate::window::{SharedBuffer, Window};

type Post =
    fn(&photon::Endpoint, &RemoteWindow, &Buffer, &[Piece]) -> photon::Result<photon::Transfer>;

/// One end of a connection to a process that need not be trusted. It carries messages, and the
/// peer can reach no memory but what it is lent. `connect` and `Listener.accept` make one.
///
/// Any number of threads and tasks may use it.
#[pyclass(frozen, weakref, module = "photon_rdma")]
pub struct Endpoint {
    inner: Slot<DropsDetached<photon::Endpoint>>,
    /// They are kept here, so that a loan does not end when its Python object is dropped.
    loans: Mutex<HashMap<u64, photon::Window>>,
    next_loan: AtomicU64,
    /// The posted transfers that may not have ended, oldest first. They are kept for the same reason.
    transfers: Mutex<VecDeque<Arc<Progress>>>,
    /// What carries the connection: "shm", "verbs", "fabric" or "tcp".
    #[pyo3(get)]
    transport: &'static str,
    /// The longest message that both ends allow.
    #[pyo3(get)]
    max_message_size: usize,
}

impl Endpoint {
    pub fn new(inner: photon::Endpoint) -> Self {
        Self {
            transport: inner.transport(),
            max_message_size: inner.max_message_size(),
            inner: Slot::new(DropsDetached::new(inner)),
            loans: Mutex::default(),
            next_loan: AtomicU64::new(0),
            transfers: Mutex::default(),
        }
    }

    fn open(&self, py: Python<'_>) -> PyResult<Arc<DropsDetached<photon::Endpoint>>> {
        self.inner
            .get(py)
            .ok_or_else(|| raise(py, ErrorKind::Disconnected, "the endpoint has been closed"))
    }

    pub fn end_loan(&self, py: Python<'_>, number: u64) {
        let window = lock(py, &self.loans).remove(&number);
        py.detach(|| drop(window));
    }

    fn start(
        &self,
        py: Python<'_>,
        post: Post,
        window: &Window,
        buffer: Buffer,
        (pieces, offset): (Option<Pieces>, u64),
    ) -> PyResult<Progress> {
        let whole = [Piece { local: 0, remote: offset, size: buffer.len() as u64 }];
        let pieces = match &pieces {
            Some(_) if offset != 0 => return Err(invalid(py, "give either pieces or an offset")),
            Some(Pieces(pieces)) => pieces.as_slice(),
            None => &whole,
        };
        let (inner, window) = (self.open(py)?, window.descriptor);
        py.detach(|| post(&inner, &window, &buffer, pieces)).or_raise(py).map(Progress::new)
    }

    /// Gives a transfer its Python object, and lets go of the oldest ones if they have ended.
    fn keep(this: Bound<'_, Self>, progress: Progress) -> Transfer {
        let (py, transfers, progress) = (this.py(), &this.get().transfers, Arc::new(progress));
        let oldest = || lock(py, transfers).front().cloned();
        while let Some(ended) = oldest().filter(|it| it.poll(py).is_some()) {
            lock(py, transfers).pop_front_if(|front| Arc::ptr_eq(front, &ended));
        }
        lock(py, transfers).push_back(progress.clone());
        Transfer { endpoint: this.unbind(), progress }
    }
}

/// Waits for a transfer that must not outlast its call.
fn finish(py: Python<'_>, progress: Progress, timeout: Option<Seconds>) -> PyResult<()> {
    progress.wait(py, timeout.map(|it| it.0)).inspect_err(|_| progress.cancel(py))
}

#[pymethods]
impl Endpoint {
    /// Sends a copy of `message`, which may be empty. It waits while the peer has no room. If the
    /// time runs out, nothing has been sent.
    #[pyo3(signature = (message, timeout=None))]
    fn send(&self, py: Python<'_>, message: Readable, timeout: Option<Seconds>) -> PyResult<()> {
        let inner = self.open(py)?;
        in_slices(py, timeout.map(|it| it.0), |slice| inner.send_buffer(&message.0, slice))?
            .or_raise(py)
    }

    /// Waits for the next message. Those that have arrived can be received after the peer has gone.
    #[pyo3(signature = (timeout=None))]
    fn recv<'py>(
        &self,
        py: Python<'py>,
        timeout: Option<Seconds>,
    ) -> PyResult<Bound<'py, PyBytes>> {
        let inner = self.open(py)?;
        let message =
            in_slices(py, timeout.map(|it| it.0), |slice| inner.receive(slice))?.or_raise(py)?;
        to_bytes(py, &message)
    }

    /// Lends `size` bytes at `offset` of `buffer`, or all the rest, to the peer and to nobody else.
    ///
    /// The object is kept alive, and cannot be resized or closed, until the window is revoked or
    /// the endpoint closed. It may be lent to any number of endpoints.
    #[pyo3(signature = (buffer, *, read=true, write=false, offset=0, size=None))]
    fn lend(
        this: Bound<'_, Self>,
        buffer: &Bound<'_, PyAny>,
        read: bool,
        write: bool,
        #[pyo3(from_py_with = int)] offset: usize,
        size: Option<Int<usize>>,
    ) -> PyResult<Window> {
        let (py, endpoint) = (this.py(), this.get());
        let rights = match (read, write) {
            (true, false) => Rights::Read,
            (false, true) => Rights::Write,
            (true, true) => Rights::ReadWrite,
            (false, false) => {
                return Err(invalid(py, "a window needs read=True, write=True or both"));
            }
        };
        let whole = match buffer.cast::<SharedBuffer>() {
            Ok(shared) => shared.get().open(py)?,
            Err(_) => Export::of(buffer)?.into_buffer(py, write)?,
        };
        let buffer = whole.slice(span(offset, size.map(|it| it.0), whole.len())).or_raise(py)?;
        let inner = endpoint.open(py)?;
        let window = py.detach(|| inner.lend(buffer, rights)).or_raise(py)?;
        let (descriptor, number) = (window.descriptor(), endpoint.next_loan.fetch_add(1, Relaxed));
        lock(py, &endpoint.loans).insert(number, window);
        Ok(Window { descriptor, loan: Some((this.unbind(), number)) })
    }

    /// Fills `into` from the peer's `window`, from its byte `offset` on. With `pieces`, it copies
    /// only those: rows of (local, remote, size), in bytes.
    ///
    /// If the time runs out, or a signal ends the wait, the read is cancelled.
    #[pyo3(signature = (window, into, pieces=None, *, offset=0, timeout=None))]
    fn read(
        &self,
        py: Python<'_>,
        window: &Window,
        into: Writable,
        pieces: Option<Pieces>,
        #[pyo3(from_py_with = int)] offset: u64,
        timeout: Option<Seconds>,
    ) -> PyResult<()> {
        finish(
            py,
            self.start(py, photon::Endpoint::post_read, window, into.0, (pieces, offset))?,
            timeout,
        )
    }

    /// Copies `source` into the peer's `window`, and returns once the bytes are there. It is
    /// otherwise like `read`.
    #[pyo3(signature = (window, source, pieces=None, *, offset=0, timeout=None))]
    fn write(
        &self,
        py: Python<'_>,
        window: &Window,
        source: Readable,
        pieces: Option<Pieces>,
        #[pyo3(from_py_with = int)] offset: u64,
        timeout: Option<Seconds>,
    ) -> PyResult<()> {
        finish(
            py,
            self.start(py, photon::Endpoint::post_write, window, source.0, (pieces, offset))?,
            timeout,
        )
    }

    /// Starts a `read`, and returns at once.
    #[pyo3(signature = (window, into, pieces=None, *, offset=0))]
    fn post_read(
        this: Bound<'_, Self>,
        window: &Window,
        into: Writable,
        pieces: Option<Pieces>,
        #[pyo3(from_py_with = int)] offset: u64,
    ) -> PyResult<Transfer> {
        let progress = this.get().start(
            this.py(),
            photon::Endpoint::post_read,
            window,
            into.0,
            (pieces, offset),
        )?;
        Ok(Self::keep(this, progress))
    }

    /// Starts a `write`, and returns at once.
    #[pyo3(signature = (window, source, pieces=None, *, offset=0))]
    fn post_write(
        this: Bound<'_, Self>,
        window: &Window,
        source: Readable,
        pieces: Option<Pieces>,
        #[pyo3(from_py_with = int)] offset: u64,
    ) -> PyResult<Transfer> {
        let progress = this.get().start(
            this.py(),
            photon::Endpoint::post_write,
            window,
            source.0,
            (pieces, offset),
        )?;
        Ok(Self::keep(this, progress))
    }

    /// `send` as a coroutine. If it is cancelled, nothing has been sent.
    fn asend<'py>(this: &Bound<'py, Self>, message: Py<PyAny>) -> PyResult<Bound<'py, PyAny>> {
        coroutines(this.py())?.call_method1("asend", (this, message))
    }

    /// `recv` as a coroutine. If it is cancelled, no message is lost.
    fn arecv<'py>(this: &Bound<'py, Self>) -> PyResult<Bound<'py, PyAny>> {
        coroutines(this.py())?.call_method1("arecv", (this,))
    }

    /// `read` as a coroutine. Once it has been cancelled, `into` is not touched again.
    #[pyo3(signature = (window, into, pieces=None, *, offset=0))]
    fn aread<'py>(
        this: &Bound<'py, Self>,
        window: Py<Window>,
        into: Py<PyAny>,
        pieces: Option<Py<PyAny>>,
        #[pyo3(from_py_with = int)] offset: u64,
    ) -> PyResult<Bound<'py, PyAny>> {
        coroutines(this.py())?.call_method1("aread", (this, window, into, pieces, offset))
    }

    /// `write` as a coroutine. Once it has been cancelled, `source` is not touched again.
    #[pyo3(signature = (window, source, pieces=None, *, offset=0))]
    fn awrite<'py>(
        this: &Bound<'py, Self>,
        window: Py<Window>,
        source: Py<PyAny>,
        pieces: Option<Py<PyAny>>,
        #[pyo3(from_py_with = int)] offset: u64,
    ) -> PyResult<Bound<'py, PyAny>> {
        coroutines(this.py())?.call_method1("awrite", (this, window, source, pieces, offset))
    }

    /// Waits until the connection has ended, for any reason. Messages may still be waiting.
    #[pyo3(signature = (timeout=None))]
    fn wait_disconnect(&self, py: Python<'_>, timeout: Option<Seconds>) -> PyResult<()> {
        let inner = self.open(py)?;
        in_slices(py, timeout.map(|it| it.0), |slice| inner.wait_disconnect(slice))?.or_raise(py)
    }

    /// What has passed through it, and what is waiting, by name.
    fn counters<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyDict>> {
        let inner = self.open(py)?;
        py.detach(|| inner.counters()).or_raise(py)?.by_name().into_py_dict(py)
    }

    /// A descriptor that is readable while `recv` would not wait. Do not read or close it.
    fn fileno(&self, py: Python<'_>) -> PyResult<RawFd> {
        Ok(self.open(py)?.fd(Interest::RECEIVE).or_raise(py)?.as_raw_fd())
    }

    fn _duplicate_fd(&self, py: Python<'_>, interest: &str) -> PyResult<RawFd> {
        let interest = match interest {
            "recv" => Interest::RECEIVE,
            "send" => Interest::SEND,
            _ => Interest::TRANSFER,
        };
        duplicate(self.open(py)?.fd(interest).or_raise(py)?)
    }

    /// Polls once, and says whether its operations moved. None does once it is closed.
    fn _progress(&self, py: Python<'_>) -> bool {
        self.open(py).is_ok_and(|inner| py.detach(|| inner.progress()).unwrap_or(false))
    }

    /// Ends a run of `_progress`.
    fn _hand_over(&self, py: Python<'_>) {
        _ = self.open(py).map(|inner| py.detach(|| inner.hand_over()));
    }

    /// Notes the end of each posted transfer that has ended.
    fn _poll_transfers(&self, py: Python<'_>) {
        let transfers = lock(py, &self.transfers).clone();
        transfers.iter().for_each(|it| _ = it.poll(py));
        lock(py, &self.transfers).retain(|it| it.outcome(py).is_none());
    }

    /// Delivers what was sent, ends the connection and revokes its windows. Calls that are waiting
    /// fail, and so do later ones. A second `close` is harmless.
    ///
    /// It raises UndeliveredError if messages were lost. It is no error that the peer has gone.
    fn close(&self, py: Python<'_>) -> PyResult<()> {
        let closed = match self.inner.take(py) {
            Some(inner) => on_helper_thread(py, move || inner.close()),
            None => Ok(Ok(())),
        };
        // The buffers are let go even if a signal has ended the wait.
        let loans = mem::take(&mut *lock(py, &self.loans));
        drop(loans);
        self._poll_transfers(py);
        match closed? {
            // The child of a fork has nothing to close.
            Err(error) if error.kind() == ErrorKind::Unavailable => Ok(()),
            closed => closed.or_raise(py),
        }
    }

    /// `close` as a coroutine.
    fn aclose<'py>(this: &Bound<'py, Self>) -> PyResult<Bound<'py, PyAny>> {
        coroutines(this.py())?.call_method1("aclose", (this,))
    }

    fn __enter__(this: Py<Self>) -> Py<Self> {
        this
    }

    #[pyo3(signature = (*_exception))]
    fn __exit__(&self, py: Python<'_>, _exception: &Bound<'_, PyTuple>) -> PyResult<()> {
        self.close(py)
    }

    fn __aenter__<'py>(this: &Bound<'py, Self>) -> PyResult<Bound<'py, PyAny>> {
        coroutines(this.py())?.call_method1("aenter", (this,))
    }

    #[pyo3(signature = (*_exception))]
    fn __aexit__<'py>(
        this: &Bound<'py, Self>,
        _exception: &Bound<'_, PyTuple>,
    ) -> PyResult<Bound<'py, PyAny>> {
        Self::aclose(this)
    }

    fn __repr__(&self) -> String {
        format!("<photon_rdma.Endpoint over {}>", self.transport)
    }
}
