//! Atomics that give back what they found.

use std::ffi::c_int;

use super::arguments::{Out, lend_output, place};
use super::boundary::Call;
use super::types::*;
use crate::numeric::{Element, Operator};
use crate::rma::{AtomicOp, WordOp};

/// # Safety
/// As for the two entry points that call it.
unsafe fn fetch(
    call: Call,
    (proc, rbuf): (c_int, photonBuffer),
    (op, operands): (AtomicOp, [u64; 2]),
    previous: *mut u64,
    request: *mut photon_rid,
) -> c_int {
    // SAFETY: the caller's pointers are null or sound, and it keeps `previous` until the end.
    call.in_job(|job| unsafe {
        let out = Out::required(request, "the request's pointer")?;
        out.set(0);
        let previous =
            lend_output(previous.expose_provenance(), 8, "the previous value's pointer")?;
        let op = WordOp::new(op, operands).expect("both are operations on a word");
        let target = place(rbuf, "the remote descriptor")?;
        out.set(job.fetch(job.rank_of(proc)?, op, target, previous)?.0);
        Ok(())
    })
}

/// Atomically adds `addend` to the aligned 64-bit word at `rbuf` on rank `proc`.
///
/// Once `photon_test` or `photon_wait` finds the request complete, `*previous` has what the word
/// held before. It is atomic with every other atomic on that word, from any rank.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn photon_fetch_add(
    proc: c_int,
    rbuf: photonBuffer,
    addend: u64,
    previous: *mut u64,
    request: *mut photon_rid,
) -> c_int {
    let add = (AtomicOp::Combine(Element::U64, Operator::Sum), [addend, 0]);
    // SAFETY: the caller's arguments are as documented.
    unsafe { fetch(Call("photon_fetch_add"), (proc, rbuf), add, previous, request) }
}

/// Like `photon_fetch_add`, but replaces the word with `desired` if it equals `expected`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn photon_compare_swap(
    proc: c_int,
    rbuf: photonBuffer,
    expected: u64,
    desired: u64,
    previous: *mut u64,
    request: *mut photon_rid,
) -> c_int {
    let swap = (AtomicOp::CompareAndSwap(Element::U64), [expected, desired]);
    // SAFETY: the caller's arguments are as documented.
    unsafe { fetch(Call("photon_compare_swap"), (proc, rbuf), swap, previous, request) }
}
