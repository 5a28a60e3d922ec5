//! The original's clock, which its test programs declare for themselves.

use std::time::{SystemTime, UNIX_EPOCH};

use super::arguments::Out;

/// Stores the wall-clock time in seconds.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn photon_gettime_(seconds: *mut f64) {
    // SAFETY: the caller's pointer is null or writable.
    if let Some(seconds) = unsafe { Out::optional(seconds) } {
        seconds.set(SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default().as_secs_f64());
    }
}
