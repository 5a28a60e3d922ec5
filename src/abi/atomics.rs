//! Atomic updates of a peer's memory.

use std::ffi::c_int;

use super::arguments::{check_request_flags, element_of, lend_described, place};
use super::boundary::Call;
use super::types::*;
use crate::error::Error;
use crate::job::{Atomic, Id, Ids};
use crate::numeric::{Element, Operator};
use crate::rma::AtomicOp;

#[inline(always)]
pub(super) fn atomic_op_of(op: photon_atomic_op, element: Element) -> Result<AtomicOp, Error> {
    let operator = match op {
        PHOTON_ATOMIC_MIN => Operator::Min,
        PHOTON_ATOMIC_MAX => Operator::Max,
        PHOTON_ATOMIC_SUM => Operator::Sum,
        PHOTON_ATOMIC_AND => Operator::And,
        PHOTON_ATOMIC_OR => Operator::Or,
        PHOTON_ATOMIC_XOR => Operator::Xor,
        PHOTON_ATOMIC_SWAP => return Ok(AtomicOp::Swap(element)),
        _ => return Err(Error::Invalid { what: "the atomic operation", value: op }),
    };
    Ok(AtomicOp::Combine(element, operator))
}

/// Combines the `lbuf->size` bytes of elements at `lbuf` into those at `rbuf` on rank `proc`.
///
/// Each element is changed atomically. The type must be real and at most 8 bytes, and the remote
/// address aligned for it. The source needs no registration. `local` and `remote` are reported by
/// value once all are changed, under the same flags as those of a put.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn photon_atomic(
    proc: c_int,
    lbuf: photonBuffer,
    rbuf: photonBuffer,
    datatype: photon_datatype,
    op: photon_atomic_op,
    local: photon_rid,
    remote: photon_rid,
    flags: c_int,
) -> c_int {
    Call("photon_atomic").in_job(|job| {
        let peer = job.rank_of(proc)?;
        check_request_flags(flags)?;
        let op = atomic_op_of(op, element_of(datatype)?)?;
        // SAFETY: the caller's descriptors are null or readable, and it keeps the source until the
        // operation is reported.
        let (operands, target) = unsafe {
            let here = place(lbuf, "the local descriptor")?;
            let size = (&raw const (*lbuf).size).read_unaligned();
            (
                lend_described(here, size, "the local address")?,
                place(rbuf, "the remote descriptor")?,
            )
        };
        let unless = |flag, id| (flags & flag == 0).then_some(Id::Value(id));
        let ids = Ids {
            local: unless(PHOTON_REQ_PWC_NO_LCE, local),
            remote: unless(PHOTON_REQ_PWC_NO_RCE, remote),
        };
        job.atomic_with_completion(peer, Atomic { op, operands, target }, ids)
    })
}
