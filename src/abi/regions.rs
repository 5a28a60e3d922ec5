//! Memory that is registered once, and lent to many endpoints.

use std::ffi::{c_int, c_void};
use std::ptr;

use super::arguments::{Out, address_of, lend_mut};
use super::boundary::Call;
use super::handles::{
    ENDPOINTS, REGIONS, open_endpoints, photonEndpoint, photonRegion, run_logged,
};
use super::types::*;
use super::windows::read_rights;
use crate::api::process::inside_call;
use crate::endpoint::{Logger, Registration};

/// Registers `size` bytes once, so that windows of them can be lent to any number of endpoints.
///
/// `rights` is the most that such a window may have. No peer reaches any of the memory until it is
/// lent. It must stay mapped until the region is deregistered.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn photon_region_register(
    addr: *mut c_void,
    size: u64,
    rights: c_int,
    out: *mut photonRegion,
) -> c_int {
    // SAFETY: the caller's pointers are null or sound, and the bytes are written only with that right.
    let register = || unsafe {
        let out = Out::required(out, "the handle's pointer")?;
        out.set(ptr::null_mut());
        let bytes = lend_mut(address_of(addr), size, "the range")?;
        out.set(REGIONS.add(Registration::new(bytes, read_rights(rights)?)?));
        Ok(())
    };
    inside_call(|| run_logged(Call("photon_region_register"), &Logger::default(), register))
}

/// Lends `size` bytes of a region, from its byte `at` on, to this endpoint's peer and to nobody else.
///
/// It pins nothing, and costs the same at any size. Over verbs the window is served by this process's
/// thread, and not by the adapter. It is otherwise like one from `photon_window_register64`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn photon_window_lend(
    ep: photonEndpoint,
    region: photonRegion,
    at: u64,
    size: u64,
    rights: c_int,
    out: *mut photon_window_t,
) -> c_int {
    ENDPOINTS.run(Call("photon_window_lend"), ep, |endpoint| {
        // SAFETY: the caller's pointer is null or writable.
        let out = unsafe { Out::required(out, "the window's pointer") }?;
        out.set(
            endpoint.lend_from(&REGIONS.get(region)?, (at, size), read_rights(rights)?)?.into(),
        );
        Ok(())
    })
}

/// Takes back every window of a region, from all endpoints, and frees the handle. No byte of it is
/// read or written again.
#[unsafe(no_mangle)]
pub extern "C" fn photon_region_deregister(region: photonRegion) -> c_int {
    REGIONS.retire(Call("photon_region_deregister"), region, |registration| {
        registration.withdraw(open_endpoints);
        Ok(())
    })
}
