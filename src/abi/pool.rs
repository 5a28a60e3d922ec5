//! The pool of registered memory.

use std::ffi::c_int;

use super::arguments::{Out, place};
use super::boundary::Call;
use super::types::*;
use crate::memory::POOL_CLASSES;

/// Fills `*out` with `size` bytes that are registered and 64-byte aligned, and with their key.
///
/// Ranks on this host map the memory, so that their access to it is a plain copy. It lasts until it
/// is freed, or until `photon_finalize`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn photon_pool_alloc(size: u64, out: photonBuffer) -> c_int {
    Call("photon_pool_alloc").in_job(|job| {
        // SAFETY: the caller's pointer is null or writable.
        let out = unsafe { Out::required(out, "the descriptor") }?;
        out.set(photon_buffer_t::new(job.pool.allocate(size)?, size));
        Ok(())
    })
}

/// Gives back what `photon_pool_alloc` gave, or this rank's part of `photon_pool_alloc_all`.
///
/// Freeing anything else, or freeing twice, is an error.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn photon_pool_free(buffer: photonBuffer) -> c_int {
    Call("photon_pool_free").in_job(|job| {
        // SAFETY: the caller's descriptor is null or readable.
        let at = unsafe { place(buffer, "the descriptor") }?;
        job.pool.free(at, || job.apply_arrivals())
    })
}

/// Fills `*out` with the pool's counts.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn photon_pool_stats(out: *mut photon_pool_stats_t) -> c_int {
    Call("photon_pool_stats").in_job(|job| {
        let (classes, separate) = job.pool.counts();
        // SAFETY: the caller's pointer is null or writable.
        unsafe { Out::required(out, "the statistics' pointer") }?.set(photon_pool_stats_t {
            chunk_size: POOL_CLASSES.map(|(size, _)| size as u64),
            capacity: POOL_CLASSES.map(|(_, count)| count as u64),
            registered: classes.map(|class| class.registered),
            in_use: classes.map(|class| class.in_use),
            allocations: classes.map(|class| class.allocations),
            separate_in_use: separate.in_use,
            separate_bytes: separate.bytes,
            separate_allocations: separate.allocations,
        });
        Ok(())
    })
}
