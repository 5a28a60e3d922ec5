//! Waiting without the GIL, in ways that Ctrl-C can end.
//!
//! Python runs signal handlers only on the main thread, and only when that asks. A wait there asks
//! every [`PERIOD`], and ends if a handler raises an exception.

use std::cell::Cell;
use std::ops::Deref;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::thread;
use std::time::{Duration, Instant};

use photon::ErrorKind;
use pyo3::prelude::*;

use crate::error::raise;
use crate::process::is_main_thread;

const PERIOD: Duration = Duration::from_millis(50);

thread_local! {
    static IS_IN_SIGNAL_HANDLER: Cell<bool> = const { Cell::new(false) };
}

/// Whether this thread runs a signal handler from inside an [`interruptible`] call.
pub fn is_in_signal_handler() -> bool {
    IS_IN_SIGNAL_HANDLER.get()
}

/// Makes a call of a job's. The outer error is a signal handler's.
pub fn interruptible<T: Send>(py: Python<'_>, call: impl FnOnce() -> T + Send) -> PyResult<T> {
    if !is_main_thread() {
        return Ok(py.detach(call));
    }
    py.detach(|| {
        let (raised, checked) = (Cell::new(None), Cell::new(None));
        let should_stop = || {
            // Taking the GIL can cost milliseconds, which a short wait is spared.
            let now = Instant::now();
            let last = checked.get().unwrap_or(now);
            let is_due = now - last >= PERIOD / 2;
            checked.set(Some(if is_due { now } else { last }));
            is_due && run_signal_handlers().map_err(|error| raised.set(Some(error))).is_err()
        };
        let outcome = photon::interruptible(should_stop, call);
        raised.take().map_or(Ok(outcome), Err)
    })
}

fn run_signal_handlers() -> PyResult<()> {
    let was_inside = IS_IN_SIGNAL_HANDLER.replace(true);
    let outcome = Python::try_attach(|py| py.check_signals());
    IS_IN_SIGNAL_HANDLER.set(was_inside);
    outcome.unwrap_or(Ok(()))
}

/// Makes a call that changes nothing when its time runs out, as several with short timeouts. The
/// outer error is a signal handler's.
pub fn in_slices<T: Send>(
    py: Python<'_>,
    timeout: Option<Duration>,
    call: impl Fn(Option<Duration>) -> photon::Result<T> + Sync,
) -> PyResult<photon::Result<T>> {
    if !is_main_thread() {
        return Ok(py.detach(|| call(timeout)));
    }
    let started = Instant::now();
    loop {
        let left = timeout.map_or(Duration::MAX, |it| it.saturating_sub(started.elapsed()));
        match py.detach(|| call(Some(left.min(PERIOD)))) {
            Err(error) if error.kind() == ErrorKind::TimedOut && left > PERIOD => {
                py.check_signals()?
            }
            outcome => return Ok(outcome),
        }
    }
}

/// Makes a call that cannot be cut short, on a thread of its own. If a signal handler ends the
/// wait, the call carries on there, and its result is dropped.
pub fn on_helper_thread<T: Send + 'static>(
    py: Python<'_>,
    call: impl FnOnce() -> T + Send + 'static,
) -> PyResult<T> {
    if !is_main_thread() {
        return Ok(py.detach(call));
    }
    let (call_sender, calls) = mpsc::channel::<Box<dyn FnOnce() -> T + Send>>();
    let (result_sender, mut results) = mpsc::channel();
    let helper = thread::Builder::new().name("photon-call".into()).spawn(move || {
        let _ = calls.recv().map(|call| result_sender.send(call()));
    });
    // With no thread to be had, it is better to make the call than to answer signals.
    let Ok(helper) = helper else { return Ok(py.detach(call)) };
    let _ = call_sender.send(Box::new(call));
    loop {
        let receiver = &mut results;
        match py.detach(move || receiver.recv_timeout(PERIOD)) {
            Ok(outcome) => {
                let _ = py.detach(|| helper.join());
                return Ok(outcome);
            }
            Err(RecvTimeoutError::Timeout) => py.check_signals()?,
            Err(RecvTimeoutError::Disconnected) => {
                return Err(raise(py, ErrorKind::Other, "the library has a defect: it panicked"));
            }
        }
    }
}

/// Holds a value whose drop may wait for a peer, and releases the GIL for that.
pub struct DropsDetached<T: Send>(Option<T>);

impl<T: Send> DropsDetached<T> {
    pub fn new(value: T) -> Self {
        Self(Some(value))
    }

    pub fn into_inner(mut self) -> T {
        self.0.take().expect("only this and the drop take it")
    }
}

impl<T: Send> Deref for DropsDetached<T> {
    type Target = T;

    fn deref(&self) -> &T {
        self.0.as_ref().expect("it has not been dropped")
    }
}

impl<T: Send> Drop for DropsDetached<T> {
    fn drop(&mut self) {
        if self.0.is_some() {
            // If the interpreter has gone, there is no GIL, and the value goes with the field.
            Python::try_attach(|py| py.detach(|| self.0 = None));
        }
    }
}
