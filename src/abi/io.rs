//! The I/O forwarder's calls. The original could not be built with one either.

use std::ffi::{c_char, c_int, c_void};

use super::boundary::Call;
use crate::error::Error;

/// Returns `PHOTON_ERROR`: there is no I/O forwarder.
#[unsafe(no_mangle)]
pub extern "C" fn photon_io_init(
    file: *mut c_char,
    amode: c_int,
    view: *mut c_void,
    niter: c_int,
) -> c_int {
    let _ = (file, amode, view, niter);
    Call("photon_io_init").run(|| Err(Error::NoForwarder))
}

/// Returns `PHOTON_ERROR`: there is no I/O forwarder.
#[unsafe(no_mangle)]
pub extern "C" fn photon_io_finalize() -> c_int {
    Call("photon_io_finalize").run(|| Err(Error::NoForwarder))
}

/// Does nothing: there is no I/O forwarder.
#[unsafe(no_mangle)]
pub extern "C" fn photon_io_print_info(io: *mut c_void) {
    let _ = io;
}
