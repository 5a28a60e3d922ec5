//! Atomics on one integer of 32 or 64 bits, with their operands by value, and waiting for one.

use std::ffi::{c_int, c_void};

use super::arguments::{Out, address_of, lend, lend_output, place, read_timeout};
use super::atomics::atomic_op_of;
use super::boundary::Call;
use super::types::*;
use crate::Rank;
use crate::error::Error;
use crate::job::{Comparison, Condition, Job};
use crate::memory::Remote;
use crate::numeric::Element;
use crate::rma::{AtomicOp, WordOp};

/// Runs `body` with the type of a word. It is inlined once for each type, and so has nothing left to
/// ask about sizes and signs.
#[inline(always)]
fn with_word_type<T>(
    datatype: photon_datatype,
    body: impl Fn(Element) -> Result<T, Error>,
) -> Result<T, Error> {
    let what = "the type of a word, which is an integer of 32 or 64 bits";
    match datatype {
        PHOTON_INT32 => body(Element::I32),
        PHOTON_UINT32 => body(Element::U32),
        PHOTON_INT64 => body(Element::I64),
        PHOTON_UINT64 => body(Element::U64),
        _ => Err(Error::Invalid { what, value: datatype }),
    }
}

/// Fails unless `value` fits in an `element`. C may have widened it from a signed or an unsigned type.
#[inline(always)]
fn check_width(value: u64, element: Element) -> Result<u64, Error> {
    let fits_in_32_bits =
        u32::try_from(value).is_ok() || i32::try_from(value.cast_signed()).is_ok();
    match element {
        Element::I32 | Element::U32 if !fits_in_32_bits => Err(Error::TooWide { value }),
        _ => Ok(value),
    }
}

#[inline(always)]
fn word_op_of(op: AtomicOp, [first, second]: [u64; 2]) -> Result<WordOp, Error> {
    let operands = [check_width(first, op.element())?, check_width(second, op.element())?];
    Ok(WordOp::new(op, operands).expect("C can name only such operations on a word"))
}

/// The place at `offset` from a descriptor's address.
///
/// # Safety
/// `descriptor` must be null or readable.
#[inline(always)]
unsafe fn place_at(descriptor: photonBuffer, offset: u64) -> Result<Remote, Error> {
    // SAFETY: the caller's condition.
    let Remote { address, key } = unsafe { place(descriptor, "the remote descriptor") }?;
    let address = address.checked_add(offset).ok_or(Error::Overflow { address, len: offset })?;
    Ok(Remote { address, key })
}

/// Posts an atomic that fetches, and waits for it unless the caller wants its `request`.
///
/// # Safety
/// `previous` must be null, or writable for one element until the atomic has ended.
#[inline(always)]
unsafe fn fetch(
    job: &Job,
    (peer, target): (Rank, Remote),
    op: WordOp,
    previous: *mut c_void,
    request: Option<Out<photon_rid>>,
) -> Result<(), Error> {
    let what = "the previous value's pointer";
    // SAFETY: the caller's condition.
    let into = unsafe { lend_output(address_of(previous), op.size() as u64, what) }?;
    match request {
        Some(request) => job.fetch(peer, op, target, into).map(|id| request.set(id.0)),
        None => job.fetch_and_wait(peer, op, target, into),
    }
}

/// Atomically combines `operand` into the word at byte `offset` from the address of `rbuf`, on rank
/// `proc`. It does not wait, and reports no id.
///
/// `datatype` is `PHOTON_INT32`, `PHOTON_UINT32`, `PHOTON_INT64` or `PHOTON_UINT64`. The word must be
/// aligned for it and within the registration, and the operand must fit in it. A flush or a barrier
/// shows that the update has landed. If it fails later, a flush or a probe reports that.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn photon_atomic_update(
    proc: c_int,
    rbuf: photonBuffer,
    offset: u64,
    datatype: photon_datatype,
    op: photon_atomic_op,
    operand: u64,
) -> c_int {
    Call("photon_atomic_update").in_job(
        #[inline(always)]
        |job| {
            // SAFETY: the caller's descriptor is null or readable.
            let (peer, target) = (job.rank_of(proc)?, unsafe { place_at(rbuf, offset) }?);
            with_word_type(
                datatype,
                #[inline(always)]
                |element| {
                    job.update(peer, word_op_of(atomic_op_of(op, element)?, [operand, 0])?, target)
                },
            )
        },
    )
}

/// `photon_atomic_update` that stores what the word held before in `*previous`, which has that type.
///
/// If `request` is NULL it waits for that. Otherwise the value is there once `photon_test` or
/// `photon_wait` finds the request complete. To read a word atomically, use `PHOTON_ATOMIC_OR` with 0.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn photon_atomic_fetch(
    proc: c_int,
    rbuf: photonBuffer,
    offset: u64,
    datatype: photon_datatype,
    op: photon_atomic_op,
    operand: u64,
    previous: *mut c_void,
    request: *mut photon_rid,
) -> c_int {
    // SAFETY: the caller's pointers are null or sound, and it keeps `previous` until the end.
    Call("photon_atomic_fetch").in_job(
        #[inline(always)]
        |job| unsafe {
            let request = Out::optional(request).inspect(|request| request.set(0));
            let at = (job.rank_of(proc)?, place_at(rbuf, offset)?);
            with_word_type(
                datatype,
                #[inline(always)]
                |element| {
                    let op = word_op_of(atomic_op_of(op, element)?, [operand, 0])?;
                    fetch(job, at, op, previous, request)
                },
            )
        },
    )
}

/// Like `photon_atomic_fetch`, but replaces the word with `desired` if it equals `expected`.
///
/// If `previous` and `request` are both NULL it fetches nothing, like `photon_atomic_update`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn photon_atomic_compare_swap(
    proc: c_int,
    rbuf: photonBuffer,
    offset: u64,
    datatype: photon_datatype,
    expected: u64,
    desired: u64,
    previous: *mut c_void,
    request: *mut photon_rid,
) -> c_int {
    // SAFETY: the caller's pointers are null or sound, and it keeps `previous` until the end.
    Call("photon_atomic_compare_swap").in_job(
        #[inline(always)]
        |job| unsafe {
            let request = Out::optional(request).inspect(|request| request.set(0));
            let (peer, target) = (job.rank_of(proc)?, place_at(rbuf, offset)?);
            with_word_type(
                datatype,
                #[inline(always)]
                |element| {
                    let op = word_op_of(AtomicOp::CompareAndSwap(element), [expected, desired])?;
                    match previous.is_null() && request.is_none() {
                        true => job.update(peer, op, target),
                        false => fetch(job, (peer, target), op, previous, request),
                    }
                },
            )
        },
    )
}

/// Waits, asleep if need be, until this rank's aligned `word` compares so with `value`. The types are
/// those of `photon_atomic_update`. What landed before that change of the word is then visible.
///
/// It wakes at once for an atomic and for a put with a remote id, and looks at least once a
/// millisecond for any other change. After `timeout_ms` it gives `PHOTON_ERROR_TIMEOUT`. -1 waits for
/// ever, but gives `PHOTON_ERROR` if there were other ranks and all are gone.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn photon_wait_until(
    word: *const c_void,
    datatype: photon_datatype,
    comparison: photon_comparison,
    value: u64,
    timeout_ms: c_int,
) -> c_int {
    Call("photon_wait_until").in_job(|job| {
        let element = with_word_type(datatype, Ok)?;
        let comparison = match comparison {
            PHOTON_CMP_EQ => Comparison::Equal,
            PHOTON_CMP_NE => Comparison::NotEqual,
            PHOTON_CMP_LT => Comparison::Less,
            PHOTON_CMP_LE => Comparison::LessOrEqual,
            PHOTON_CMP_GT => Comparison::Greater,
            PHOTON_CMP_GE => Comparison::GreaterOrEqual,
            _ => return Err(Error::Invalid { what: "the comparison", value: comparison }),
        };
        let (size, value) = (element.size(), check_width(value, element)?);
        // SAFETY: the caller's word is null or readable during the call.
        let word = unsafe { lend(word.expose_provenance(), size as u64, "the word") }?;
        let condition = Condition { element, comparison, value };
        job.wait_for_word(word, condition, read_timeout(timeout_ms)?).map(drop)
    })
}
