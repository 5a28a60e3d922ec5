//! What every entry point does: stops panics, finds the job, and turns errors into codes.

use std::cell::RefCell;
use std::ffi::{c_char, c_int};
use std::fmt::Display;
use std::panic::{self, AssertUnwindSafe};
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;

use super::process::JOB;
use super::types::{PHOTON_ERROR, PHOTON_ERROR_NOINIT, PHOTON_ERROR_TIMEOUT, PHOTON_OK};
use crate::error::Error;
use crate::job::Job;
use crate::log;
use crate::log::{Level, Line};
use crate::sys::checkers::sanitizers::InsideLibrary;

/// A thread's last failure. It has no destructor, whose registration would call `malloc`.
struct LastError {
    /// Put into words only on demand: some calls fail on programs' hot paths.
    unworded: Option<(&'static str, Error)>,
    text: Line,
}

thread_local! {
    static LAST_ERROR: RefCell<LastError> =
        const { RefCell::new(LastError { unworded: None, text: Line::new() }) };
}

/// A program that ignores errors must not flood its log with them.
const MOST_PRINTED: u32 = 20;

/// An entry point, by its C name.
#[derive(Clone, Copy)]
pub struct Call(pub &'static str);

impl Call {
    /// Runs `body`, and gives Photon's usual code for its result.
    #[inline(always)]
    pub fn run(self, body: impl FnOnce() -> Result<(), Error>) -> c_int {
        self.run_with_codes(|_| None, body)
    }

    /// [`run`](Self::run) for a call that needs the library to be initialized.
    #[inline(always)]
    pub fn in_job(self, body: impl FnOnce(&Job) -> Result<(), Error>) -> c_int {
        self.run(
            #[inline(always)]
            || with_job(body),
        )
    }

    /// [`run`](Self::run) for a call that has a code of its own for some errors.
    #[inline(always)]
    pub fn run_with_codes(
        self,
        special: fn(&Error) -> Option<c_int>,
        body: impl FnOnce() -> Result<(), Error>,
    ) -> c_int {
        self.stop_panics(
            #[inline(always)]
            || self.code_of(body(), special),
        )
    }

    /// The outer half of [`run`](Self::run), for a `body` that is too long to be inlined into it.
    #[inline(always)]
    pub fn stop_panics(self, body: impl FnOnce() -> c_int) -> c_int {
        let _inside = InsideLibrary::enter();
        panic::catch_unwind(AssertUnwindSafe(body))
            .unwrap_or_else(|_| self.code_for(Error::Panicked, |_| None))
    }

    /// The inner half.
    #[inline(always)]
    pub fn code_of(self, result: Result<(), Error>, special: fn(&Error) -> Option<c_int>) -> c_int {
        match result {
            Ok(()) => {
                #[cfg(test)]
                crate::testing::panic_point(crate::testing::Layer::Abi);
                PHOTON_OK
            }
            Err(error) => self.code_for(error, special),
        }
    }

    #[cold]
    #[inline(never)]
    fn code_for(self, error: Error, special: fn(&Error) -> Option<c_int>) -> c_int {
        self.note(error);
        match error {
            Error::NotInitialized => PHOTON_ERROR_NOINIT,
            Error::WordTimedOut => PHOTON_ERROR_TIMEOUT,
            _ => special(&error).unwrap_or(PHOTON_ERROR),
        }
    }

    #[cold]
    fn note(self, error: Error) {
        LAST_ERROR.with(|last| {
            last.try_borrow_mut().map(|mut last| last.unworded = Some((self.0, error))).ok()
        });
        let routine = match error {
            // Programs ask by trying, or retry until there is room.
            Error::EmptyLedger | Error::TooManyRequests { .. } | Error::TooLate { .. } => true,
            Error::WordTimedOut => true,
            Error::Unregistered { .. } => self.0 == "photon_get_buffer_private",
            Error::Peer { .. } => self.0 == "photon_peer_status",
            // The program is exiting, and its other threads cannot know.
            Error::NotInitialized => JOB.is_sealed(),
            _ => false,
        };
        if !routine {
            self.print(&error);
        }
    }

    /// Fails with an error that has only words.
    pub fn fail(self, error: &dyn Display) -> c_int {
        self.remember(error);
        self.print(error);
        PHOTON_ERROR
    }

    /// Keeps such an error for `photon_last_error`.
    pub fn remember(self, error: &dyn Display) {
        LAST_ERROR.with_borrow_mut(|last| last.word(self.0, error));
    }

    /// Programs written for the original know nothing of `photon_last_error`.
    pub fn print(self, error: &dyn Display) {
        static PRINTED: AtomicU32 = AtomicU32::new(0);
        let verbose = log::enabled(Level::Info);
        if verbose || PRINTED.load(Relaxed) < MOST_PRINTED {
            log!(Error, "{}: {error}", self.0);
            if !verbose && PRINTED.fetch_add(1, Relaxed) + 1 == MOST_PRINTED {
                log!(Error, "further errors are printed only with PHOTON_LOG=info");
            }
        }
    }
}

impl LastError {
    fn word(&mut self, call: &str, error: &dyn Display) {
        self.unworded = None;
        self.text.clear();
        self.text.append(format_args!("{call}: {error}"));
    }
}

/// Keeps `photon_finalize` waiting while `body` runs.
#[inline(always)]
pub fn with_job<T>(body: impl FnOnce(&Job) -> Result<T, Error>) -> Result<T, Error> {
    body(&*JOB.enter().ok_or(Error::NotInitialized)?)
}

/// This thread's last failure as a C string, which is empty if there was none.
pub fn last_error() -> *const c_char {
    LAST_ERROR.with(|last| {
        let Ok(mut last) = last.try_borrow_mut() else { return c"".as_ptr() };
        if let Some((call, error)) = last.unworded {
            last.word(call, &error);
        }
        last.text.terminated_by('\0').as_ptr().cast()
    })
}
