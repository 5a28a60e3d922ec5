//! A rank of a job.

// Python passes most of these by keyword.
#![allow(clippy::too_many_arguments)]

use std::os::fd::{AsRawFd, RawFd};
use std::sync::Arc;

use photon::{Comparison, ErrorKind, Piece, Update};
use pyo3::prelude::*;
use pyo3::types::{IntoPyDict, PyBytes, PyDict, PyTuple};

use crate::access::{Direction, Layout, Strides, ids, transfer};
use crate::arguments::{Int, Pieces, Seconds, int};
use crate::buffer::{Export, Readable, to_bytes};
use crate::coroutine::{coroutines, duplicate};
use crate::error::{OrRaise, raise};
use crate::event::Event;
use crate::rank::Rank;
use crate::region::{HeldRegion, Region, RemoteRegion};
use crate::wait::on_helper_thread;
use crate::word::{Named, WordType, choose, with_words};

/// Joins the job that photon-run, mpirun, srun or the PHOTON_* variables describe. With none of
/// them, the job has this one rank. Every rank must call it.
#[pyfunction]
pub fn init(py: Python<'_>) -> PyResult<Job> {
    let job = on_helper_thread(py, photon::Job::init)?.or_raise(py)?;
    Ok(Job { rank: job.rank(), size: job.size(), shared: Arc::new(Rank::new(job)) })
}

/// This process's place among ranks that start together and trust each other. `init` makes one.
///
/// Any number of threads may use it. Offsets and sizes are in bytes.
#[pyclass(frozen, weakref, module = "photon_rdma")]
pub struct Job {
    shared: Arc<Rank>,
    /// This rank, from 0.
    #[pyo3(get)]
    rank: u32,
    /// The number of ranks.
    #[pyo3(get)]
    size: u32,
}

fn wrap_all(all: Vec<photon::RemoteRegion>) -> Vec<RemoteRegion> {
    all.into_iter().map(RemoteRegion).collect()
}

#[pymethods]
impl Job {
    /// The transport to `peer`: "self", "shm", "verbs", "fabric" or "tcp". It connects if need be.
    fn transport(&self, py: Python<'_>, peer: Int<u32>) -> PyResult<&'static str> {
        self.shared.call(py, |job| job.transport(peer.0))
    }

    /// What has passed between this rank and `peer`, and what is waiting, by name.
    fn counters<'py>(&self, py: Python<'py>, peer: Int<u32>) -> PyResult<Bound<'py, PyDict>> {
        self.shared.call(py, |job| job.counters(peer.0))?.by_name().into_py_dict(py)
    }

    /// Makes a region of `size` zeroed bytes. Ranks on this host map it, and so reach it with a
    /// plain copy.
    fn allocate(&self, py: Python<'_>, size: Int<usize>) -> PyResult<Region> {
        let region = self.shared.call(py, |job| job.allocate(size.0))?;
        Ok(HeldRegion::allocated(py, &self.shared, region).into())
    }

    /// Has every rank `allocate`, and gives this rank's region and the descriptors of all, by rank.
    /// It is collective.
    fn allocate_all(
        &self,
        py: Python<'_>,
        size: Int<usize>,
    ) -> PyResult<(Region, Vec<RemoteRegion>)> {
        let (region, all) = self.shared.call(py, |job| job.allocate_all(size.0))?;
        Ok((HeldRegion::allocated(py, &self.shared, region).into(), wrap_all(all)))
    }

    /// Makes a region of the memory of `buffer`, which is kept alive, and cannot be resized or
    /// closed, until the region is released. A read-only one can only be the source of puts.
    fn register(&self, py: Python<'_>, buffer: &Bound<'_, PyAny>) -> PyResult<Region> {
        let buffer = Export::of(buffer)?.into_buffer(py, true)?;
        HeldRegion::register(py, &self.shared, buffer).map(Region::from)
    }

    /// Gives the descriptor of the region that each rank has passed, by rank. It is collective.
    fn exchange(&self, py: Python<'_>, region: &Region) -> PyResult<Vec<RemoteRegion>> {
        let region = region.open_writable(py)?;
        self.shared.call(py, |job| job.exchange(&region)).map(wrap_all)
    }

    /// Gives each rank's `data`, by rank. It is collective, and all must give as many bytes.
    fn allgather<'py>(
        &self,
        py: Python<'py>,
        data: Readable,
    ) -> PyResult<Vec<Bound<'py, PyBytes>>> {
        let ours = data.to_vec(py)?;
        let all = self.shared.call(py, |job| job.allgather(&ours))?;
        (0..self.size as usize)
            .map(|rank| to_bytes(py, &all[rank * ours.len()..][..ours.len()]))
            .collect()
    }

    /// Waits until every rank has called it, and all that they had posted before has landed.
    fn barrier(&self, py: Python<'_>) -> PyResult<()> {
        self.shared.call(py, photon::Job::barrier).map(|()| self.shared.release_retired(py))
    }

    /// Copies `size` bytes at `local_offset` of `source`, or all the rest, to `offset` of `target`.
    /// With `pieces`, it copies those instead: rows of (local, remote, size).
    ///
    /// If `source` is a Region this returns at once, and the local event or a flush shows the end.
    /// With any other buffer it ends with a flush. Each id that is given causes an event at its end.
    #[pyo3(signature = (target, source, pieces=None, *, offset=0, local_offset=0, size=None, local_id=None, remote_id=None))]
    fn put(
        &self,
        target: &RemoteRegion,
        source: &Bound<'_, PyAny>,
        pieces: Option<Pieces>,
        #[pyo3(from_py_with = int)] offset: u64,
        #[pyo3(from_py_with = int)] local_offset: usize,
        size: Option<Int<usize>>,
        local_id: Option<Int<u64>>,
        remote_id: Option<Int<u64>>,
    ) -> PyResult<()> {
        let layout = Layout::plain(source.py(), pieces, (local_offset, offset, size))?;
        transfer(&self.shared, Direction::Put, target, source, layout, ids(local_id, remote_id))
    }

    /// Fills `into` from `source`. It is otherwise like `put`.
    #[pyo3(signature = (source, into, pieces=None, *, offset=0, local_offset=0, size=None, local_id=None, remote_id=None))]
    fn get(
        &self,
        source: &RemoteRegion,
        into: &Bound<'_, PyAny>,
        pieces: Option<Pieces>,
        #[pyo3(from_py_with = int)] offset: u64,
        #[pyo3(from_py_with = int)] local_offset: usize,
        size: Option<Int<usize>>,
        local_id: Option<Int<u64>>,
        remote_id: Option<Int<u64>>,
    ) -> PyResult<()> {
        let layout = Layout::plain(into.py(), pieces, (local_offset, offset, size))?;
        transfer(&self.shared, Direction::Get, source, into, layout, ids(local_id, remote_id))
    }

    /// A `put` of evenly spaced blocks of `block` bytes. `strides` has a row of (count, local,
    /// remote) for each dimension, the innermost first. A stride may be negative.
    #[pyo3(signature = (target, source, block, strides, *, offset=0, local_offset=0, local_id=None, remote_id=None))]
    fn put_strided(
        &self,
        target: &RemoteRegion,
        source: &Bound<'_, PyAny>,
        block: Int<u64>,
        strides: Strides,
        #[pyo3(from_py_with = int)] offset: u64,
        #[pyo3(from_py_with = int)] local_offset: u64,
        local_id: Option<Int<u64>>,
        remote_id: Option<Int<u64>>,
    ) -> PyResult<()> {
        let layout = Layout::Strided(
            Piece { local: local_offset, remote: offset, size: block.0 },
            strides.0,
        );
        transfer(&self.shared, Direction::Put, target, source, layout, ids(local_id, remote_id))
    }

    /// The `get` that is like `put_strided`.
    #[pyo3(signature = (source, into, block, strides, *, offset=0, local_offset=0, local_id=None, remote_id=None))]
    fn get_strided(
        &self,
        source: &RemoteRegion,
        into: &Bound<'_, PyAny>,
        block: Int<u64>,
        strides: Strides,
        #[pyo3(from_py_with = int)] offset: u64,
        #[pyo3(from_py_with = int)] local_offset: u64,
        local_id: Option<Int<u64>>,
        remote_id: Option<Int<u64>>,
    ) -> PyResult<()> {
        let layout = Layout::Strided(
            Piece { local: local_offset, remote: offset, size: block.0 },
            strides.0,
        );
        transfer(&self.shared, Direction::Get, source, into, layout, ids(local_id, remote_id))
    }

    /// Gives `peer` a remote event with `id`, once the earlier puts to it have landed.
    fn notify(&self, py: Python<'_>, peer: Int<u32>, id: Int<u64>) -> PyResult<()> {
        self.shared.call(py, |job| job.notify(peer.0, id.0))
    }

    /// Waits until the earlier puts, gets and atomics to `peer`, or to every rank, have ended. It
    /// raises the failure of any of them that has not been reported yet.
    #[pyo3(signature = (peer=None))]
    fn flush(&self, py: Python<'_>, peer: Option<Int<u32>>) -> PyResult<()> {
        self.shared
            .call(py, |job| peer.map_or_else(|| job.flush_all(), |peer| job.flush(peer.0)))?;
        self.shared.release_retired(py);
        Ok(())
    }

    /// Starts changing the aligned word at `offset` of `target` by `update`: "add", "min", "max",
    /// "and", "or", "xor" or "swap". A flush or a barrier shows that it has landed.
    #[pyo3(signature = (target, offset, update, operand, *, dtype="int64"))]
    fn atomic_update(
        &self,
        py: Python<'_>,
        target: &RemoteRegion,
        offset: Int<u64>,
        update: Named<Update>,
        operand: &Bound<'_, PyAny>,
        dtype: &str,
    ) -> PyResult<()> {
        with_words!(choose(py, dtype)?, |operand| self
            .shared
            .call(py, |job| job.atomic_update(&target.0, offset.0, update.0, operand)))
    }

    /// An `atomic_update` that waits, and gives what the word held before.
    #[pyo3(signature = (target, offset, update, operand, *, dtype="int64"))]
    fn atomic_fetch(
        &self,
        py: Python<'_>,
        target: &RemoteRegion,
        offset: Int<u64>,
        update: Named<Update>,
        operand: &Bound<'_, PyAny>,
        dtype: &str,
    ) -> PyResult<i128> {
        with_words!(choose(py, dtype)?, |operand| self.shared.call(py, |job| job
            .atomic_fetch(&target.0, offset.0, update.0, operand)
            .map(i128::from)))
    }

    /// Replaces the word with `desired` if it is `expected`, and gives what it held before.
    #[pyo3(signature = (target, offset, expected, desired, *, dtype="int64"))]
    fn atomic_compare_swap(
        &self,
        py: Python<'_>,
        target: &RemoteRegion,
        offset: Int<u64>,
        expected: &Bound<'_, PyAny>,
        desired: &Bound<'_, PyAny>,
        dtype: &str,
    ) -> PyResult<i128> {
        with_words!(choose(py, dtype)?, |expected, desired| self.shared.call(py, |job| job
            .atomic_compare_swap(&target.0, offset.0, expected, desired)
            .map(i128::from)))
    }

    /// An `atomic_compare_swap` that neither waits nor fetches, like `atomic_update`.
    #[pyo3(signature = (target, offset, expected, desired, *, dtype="int64"))]
    fn atomic_compare_update(
        &self,
        py: Python<'_>,
        target: &RemoteRegion,
        offset: Int<u64>,
        expected: &Bound<'_, PyAny>,
        desired: &Bound<'_, PyAny>,
        dtype: &str,
    ) -> PyResult<()> {
        with_words!(choose(py, dtype)?, |expected, desired| self
            .shared
            .call(py, |job| job.atomic_compare_update(&target.0, offset.0, expected, desired)))
    }

    /// Waits until the aligned word at `offset` of `region` compares so with `value`, and gives it.
    /// `comparison` is "==", "!=", "<", "<=", ">" or ">=", with the word on its left.
    #[pyo3(signature = (region, offset, comparison, value, *, dtype="int64", timeout=None))]
    fn wait_until(
        &self,
        py: Python<'_>,
        region: &Region,
        offset: Int<usize>,
        comparison: Named<Comparison>,
        value: &Bound<'_, PyAny>,
        dtype: &str,
        timeout: Option<Seconds>,
    ) -> PyResult<i128> {
        let (region, timeout) = (region.open(py)?, timeout.map(|it| it.0));
        with_words!(choose(py, dtype)?, |value| self.shared.call(py, |job| job
            .wait_until(&region, offset.0, comparison.0, value, timeout)
            .map(i128::from)))
    }

    /// Takes an event if there is one, without waiting. An operation that has failed raises its error
    /// in place of its event.
    fn probe(&self, py: Python<'_>) -> PyResult<Option<Event>> {
        Ok(self.shared.call(py, photon::Job::probe)?.map(Event::from))
    }

    /// A `probe` that sleeps until there is an event. With no `timeout`, it fails if there were other
    /// ranks and all have gone.
    #[pyo3(signature = (timeout=None))]
    fn wait_event(&self, py: Python<'_>, timeout: Option<Seconds>) -> PyResult<Event> {
        let event = self.shared.call(py, |job| match timeout {
            Some(Seconds(timeout)) => job.wait_timeout(timeout),
            None => job.wait().map(Some),
        })?;
        event.map(Event::from).ok_or_else(|| {
            raise(py, ErrorKind::TimedOut, "the time ran out while waiting for an event")
        })
    }

    /// `wait_event` as a coroutine. If it is cancelled, no event is lost.
    fn await_event<'py>(this: &Bound<'py, Self>) -> PyResult<Bound<'py, PyAny>> {
        coroutines(this.py())?.call_method1("await_event", (this,))
    }

    /// A wait with no timeout, which is ended as soon as it has looked whether any rank is left.
    fn _probe_or_fail_if_alone(&self, py: Python<'_>) -> PyResult<Option<Event>> {
        self.shared.call(py, |job| match photon::interruptible(|| true, || job.wait()) {
            Err(error) if error.kind() == ErrorKind::Interrupted => Ok(None),
            outcome => outcome.map(|event| Some(event.into())),
        })
    }

    /// A descriptor that becomes readable when `probe` has something to give, and stays so until it
    /// gives None. Do not read or close it.
    fn fileno(&self, py: Python<'_>) -> PyResult<RawFd> {
        self.shared.call(py, |job| Ok(job.completion_fd()?.as_raw_fd()))
    }

    fn _duplicate_fd(&self, py: Python<'_>) -> PyResult<RawFd> {
        self.shared.call(py, |job| job.completion_fd().map(duplicate))?
    }

    /// Sends what was posted, and leaves the job. It is not collective. Calls that are waiting fail,
    /// and so do later ones. The rank's regions become ordinary memory. A second call does nothing.
    fn finalize(&self, py: Python<'_>) -> PyResult<()> {
        self.shared.finalize(py)
    }

    fn __enter__(this: Py<Self>) -> Py<Self> {
        this
    }

    #[pyo3(signature = (*_exception))]
    fn __exit__(&self, py: Python<'_>, _exception: &Bound<'_, PyTuple>) -> PyResult<()> {
        self.finalize(py)
    }

    fn __repr__(&self) -> String {
        format!("<photon_rdma.Job: rank {} of {}>", self.rank, self.size)
    }
}
