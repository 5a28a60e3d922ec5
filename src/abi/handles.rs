//! Listeners, endpoints and regions by their handles, and how calls on them end.
//!
//! A handle is a serial number, so one that is stale or forged is an error and not a crash.

#![expect(non_camel_case_types, reason = "these are the C names")]

use std::collections::BTreeMap;
use std::ffi::c_int;
use std::ptr;
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use super::boundary::Call;
use super::types::*;
use crate::api::process::inside_call;
use crate::endpoint::{Endpoint, Error, Listener, Logger, Registration, exit};
use crate::error::Fault;
use crate::log::Level;
use crate::sys::lock::{self, Lock};

/// What a listener's handle seems to point to.
pub enum photon_listener_t {}
/// A listener.
pub type photonListener = *mut photon_listener_t;

/// What an endpoint's handle seems to point to.
pub enum photon_endpoint_t {}
/// An endpoint.
pub type photonEndpoint = *mut photon_endpoint_t;

/// What a region's handle seems to point to.
pub enum photon_region_t {}
/// A region.
pub type photonRegion = *mut photon_region_t;

pub static LISTENERS: Table<Listener> = Table::new("listener", |it| it.logger().clone());
pub static ENDPOINTS: Table<Endpoint> = Table::new("endpoint", |it| it.logger().clone());
pub static REGIONS: Table<Registration> = Table::new("region", |_| Logger::default());

pub struct Table<T> {
    open: Lock<BTreeMap<usize, Arc<T>>>,
    kind: &'static str,
    logger: fn(&T) -> Logger,
}

impl<T> Table<T> {
    const fn new(kind: &'static str, logger: fn(&T) -> Logger) -> Self {
        Self { open: Lock::new(BTreeMap::new()), kind, logger }
    }

    fn with<R>(&self, act: impl FnOnce(&mut BTreeMap<usize, Arc<T>>) -> R) -> R {
        act(&mut self.open.lock())
    }

    pub fn add<H>(&self, object: T) -> *mut H {
        /// Handles look like aligned pointers, for programs that keep flags in the low bits.
        static NEXT: AtomicUsize = AtomicUsize::new(1 << 16);
        let (number, object) = (NEXT.fetch_add(16, Relaxed), Arc::new(object));
        self.with(|open| open.insert(number, object));
        ptr::without_provenance_mut(number)
    }

    pub fn get<H>(&self, handle: *mut H) -> Result<Arc<T>, Error> {
        self.with(|open| open.get(&handle.addr()).cloned()).ok_or(Error::NoSuch(self.kind))
    }

    /// Runs the body of a call on an open object.
    pub fn run<H>(
        &self,
        call: Call,
        handle: *mut H,
        body: impl FnOnce(&T) -> Result<(), Error>,
    ) -> c_int {
        inside_call(|| {
            let object = self.get(handle);
            let logger = object.as_deref().map(self.logger).unwrap_or_default();
            run_logged(call, &logger, || body(&*object?))
        })
    }

    /// [`run`](Self::run) for the last call on it. The handle is good until that has ended, so that
    /// another thread can still take a window back.
    pub fn retire<H>(
        &self,
        call: Call,
        handle: *mut H,
        body: impl FnOnce(&T) -> Result<(), Error>,
    ) -> c_int {
        self.run(call, handle, |object| {
            let outcome = body(object);
            self.with(|open| open.remove(&handle.addr()))
                .ok_or(Error::NoSuch(self.kind))
                .and(outcome)
        })
    }
}

/// The endpoints that have a handle.
pub fn open_endpoints() -> Vec<Arc<Endpoint>> {
    ENDPOINTS.with(|open| open.values().cloned().collect())
}

/// Forgets the parent's objects, whose thread and descriptors are not here.
///
/// # Safety
/// This must be the only thread.
pub unsafe fn abandon_after_fork() {
    // SAFETY: the caller's condition.
    unsafe {
        lock::replace_after_fork(&LISTENERS.open, BTreeMap::new());
        lock::replace_after_fork(&ENDPOINTS.open, BTreeMap::new());
        lock::replace_after_fork(&REGIONS.open, BTreeMap::new());
    }
}

/// Runs the body of a call whose failure goes to `logger`.
pub fn run_logged(call: Call, logger: &Logger, body: impl FnOnce() -> Result<(), Error>) -> c_int {
    let mut outcome = Ok(());
    let code = call.run(|| {
        outcome = body();
        Ok(())
    });
    let Err(error) = outcome else { return code };
    exit::hold_other_thread();
    call.remember(&error);
    match error {
        // Programs expect these three, and look at the code.
        Error::TimedOut(_) | Error::Unreached(_) => return PHOTON_ERROR_TIMEOUT,
        Error::Closed(_) | Error::Ended(_) => return PHOTON_ERROR_CLOSED,
        // The endpoint has logged these as it ended.
        Error::Undelivered { fault: Fault::Silent, .. } => return PHOTON_ERROR_TIMEOUT,
        Error::Undelivered { .. } => {}
        Error::Argument(crate::error::Error::MessageTooLong { .. }) => {}
        _ if logger.0.is_some() => logger.say(Level::Error, format_args!("{}: {error}", call.0)),
        _ => call.print(&error),
    }
    PHOTON_ERROR
}
