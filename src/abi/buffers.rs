//! Registering memory, and reading keys.

use std::ffi::{c_int, c_void};
use std::ptr;

use static_assertions::assert_eq_size;

use super::arguments::{Out, address_of};
use super::boundary::Call;
use super::process::{JOB, REGISTRY};
use super::types::*;
use crate::error::Error;
use crate::job::RequestId;
use crate::memory::{Extent, KeyRecord};
use crate::sys::gate;
use crate::sys::thread;

assert_eq_size!(KeyRecord, photon_buffer_priv_t);

fn extent_of(buffer: *mut c_void, size: u64) -> Result<Extent, Error> {
    Extent::new(address_of(buffer) as u64, size)
}

/// Lets peers read and write the `size` bytes at `buffer`.
///
/// A range within an earlier registration shares its key, unless the job pins its memory. It may
/// be called before `photon_init`, and from an allocator's hook.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn photon_register_buffer(buffer: *mut c_void, size: u64) -> c_int {
    Call("photon_register_buffer").run(|| {
        if buffer.is_null() && size > 0 {
            return Err(Error::Null("a buffer that is not empty"));
        }
        // SAFETY: the caller gives the range to its peers.
        unsafe { REGISTRY.register(extent_of(buffer, size)?) }
    })
}

/// Undoes a registration of exactly this range, or else the smallest that contains it.
///
/// Once the last registration under a key is undone, no peer touches its memory.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn photon_unregister_buffer(buffer: *mut c_void, size: u64) -> c_int {
    Call("photon_unregister_buffer").run(|| {
        // The allocator's hook may have been reached from code that holds a peer's lock.
        let from_outside = !gate::is_inside() && !thread::is_ours();
        if from_outside && let Some(job) = JOB.enter() {
            job.apply_arrivals();
        }
        let undone =
            extent_of(buffer, size).and_then(|extent| REGISTRY.unregister(extent, from_outside));
        undone.map_err(|error| if JOB.is_open() { error } else { Error::NotInitialized })
    })
}

/// Points `*ret_priv` at the key of a registration that contains the range.
///
/// The key stays readable for the life of the process. If there is none, it stores NULL and
/// returns `PHOTON_ERROR`, and prints nothing.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn photon_get_buffer_private(
    buffer: *mut c_void,
    size: u64,
    ret_priv: *mut *const photon_buffer_priv_t,
) -> c_int {
    Call("photon_get_buffer_private").run(|| {
        // SAFETY: the caller's pointer is null or writable.
        let out = unsafe { Out::required(ret_priv, "the key's pointer") };
        out.iter().for_each(|out| out.set(ptr::null()));
        if !JOB.is_open() {
            return Err(Error::NotInitialized);
        }
        out?.set(ptr::from_ref(REGISTRY.lookup(extent_of(buffer, size)?)?).cast());
        Ok(())
    })
}

/// Copies the address, size and key of the buffer behind a handle to `*ret_buf`, if not NULL.
///
/// It works until the handle's transfer has been seen complete. An eager send has a size, but its
/// address and key are 0.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn photon_get_buffer_remote(
    request: photon_rid,
    ret_buf: photonBuffer,
) -> c_int {
    Call("photon_get_buffer_remote").in_job(|job| {
        let (at, size) = job.offered_buffer(RequestId(request))?;
        // SAFETY: the caller's pointer is null or writable.
        if let Some(out) = unsafe { Out::optional(ret_buf) } {
            out.set(photon_buffer_t::new(at, size));
        }
        Ok(())
    })
}
