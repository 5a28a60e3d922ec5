//! Reading the options of an endpoint, from a program of any release.

use std::ffi::{c_char, c_int, c_void};
use std::sync::Arc;
use std::time::Duration;
use std::{fmt, ptr};

use super::arguments::lend;
use super::types::*;
use crate::endpoint::{Error, Logger, Options};
use crate::error::{self, SetupError};
use crate::log::{Level, Line};
use crate::secret::Secret;
use crate::sys::cancellation;

const KNOWN: usize = size_of::<photon_endpoint_options_t>();

/// No release's struct will be larger, and no secret need be.
const LARGEST: usize = 4096;

/// # Safety
/// `options` must be null, or as large as it says, with a secret that is so too. Its callback must
/// be callable from any thread.
pub unsafe fn read_options(options: *const photon_endpoint_options_t) -> Result<Options, Error> {
    let usual = Options::default();
    if options.is_null() {
        return Ok(usual);
    }
    // SAFETY: the caller's condition.
    let given = unsafe {
        let size = match options.cast::<u32>().read_unaligned() as usize {
            0 => KNOWN,
            size @ KNOWN..=LARGEST => size,
            size => return Err(invalid("the options' size", size as u64)),
        };
        let later =
            lend(options.expose_provenance() + KNOWN, (size - KNOWN) as u64, "the options")?;
        if later.to_vec().iter().any(|&byte| byte != 0) {
            return Err(SetupError::new("the options use a member that this release lacks").into());
        }
        options.read_unaligned()
    };
    let secret = match (given.secret.is_null(), given.secret_size as usize) {
        (true, 0) => None,
        // A secret of no size must not pass for none.
        (_, 1..=LARGEST) => {
            // SAFETY: the caller's condition.
            let bytes =
                unsafe { lend(given.secret.expose_provenance(), given.secret_size, "the secret") }?;
            Some(Secret::new(&bytes.to_vec()))
        }
        _ => return Err(invalid("secret_size", given.secret_size)),
    };
    let or = |given, usual| if given == 0 { usual } else { given };
    let reads = or(given.max_reads, usual.reads.into());
    Ok(Options {
        send_depth: or(given.send_depth, usual.send_depth),
        receive_depth: or(given.receive_depth, usual.receive_depth),
        largest_message: or(given.max_message_size, usual.largest_message),
        reads: reads.try_into().map_err(|_| invalid("max_reads", reads.into()))?,
        timeout: (given.timeout_ms > 0).then(|| Duration::from_millis(given.timeout_ms.into())),
        secret,
        // SAFETY: the caller's condition.
        logger: given.log.map_or(usual.logger, |log| unsafe { logger_of(log, given.log_context) }),
    })
}

fn invalid(what: &'static str, value: u64) -> Error {
    match value.try_into() {
        Ok(value) => error::Error::Invalid { what, value }.into(),
        Err(_) => SetupError(format!("{what} is too large: {value}")).into(),
    }
}

/// # Safety
/// `log` must be callable with `context` from any thread, whenever the logger is used.
unsafe fn logger_of(
    log: unsafe extern "C" fn(*mut c_void, c_int, *const c_char),
    context: *mut c_void,
) -> Logger {
    let context = context.expose_provenance();
    Logger(Some(Arc::new(move |level: Level, message: fmt::Arguments<'_>| {
        let level = match level {
            Level::Off | Level::Error => PHOTON_LOG_ERROR,
            Level::Warn => PHOTON_LOG_WARN,
            Level::Info | Level::Debug => PHOTON_LOG_INFO,
        };
        let mut line = Line::new();
        line.append(message);
        let text = line.terminated_by('\0').as_ptr().cast();
        let _uncancelled = cancellation::Disabled::enter();
        // SAFETY: the condition above, and the text is a C string.
        unsafe { log(ptr::with_exposed_provenance_mut(context), level, text) };
    })))
}
