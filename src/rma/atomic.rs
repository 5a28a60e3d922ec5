//! What an atomic does to its target.
//!
//! A processor makes each change, never an adapter, so that they are atomic with each other whichever
//! way they came: the initiator's if it has the memory mapped, and otherwise the target's.

use std::sync::atomic::Ordering::{AcqRel, Acquire};

use crate::numeric::{Element, Operator};
use crate::sys::atomic;
use crate::sys::bytes::{Destination, Source};

const WORD: usize = size_of::<u64>();

/// What an atomic does with its operands.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum AtomicOp {
    /// Combines each into an element of the target.
    Combine(Element, Operator),
    /// Replaces one 64-bit word with the second operand, if it equals the first.
    CompareAndSwap,
}

impl AtomicOp {
    /// The byte that names it in a frame.
    pub(super) fn code(self) -> u8 {
        match self {
            Self::Combine(element, operator) => (operator as u8) << 4 | element as u8,
            Self::CompareAndSwap => 0,
        }
    }

    pub(super) fn from_code(code: u8) -> Option<Self> {
        match code {
            0 => Some(Self::CompareAndSwap),
            _ => Some(Self::Combine(
                Element::from_repr((code & 15).into())?,
                Operator::from_repr((code >> 4).into())?,
            )),
        }
    }

    /// How many bytes at `address` it changes, given so many bytes of `operands`, or else what it needs.
    #[inline]
    pub fn target_len(self, address: u64, operands: usize) -> Result<usize, &'static str> {
        let (size, len) = match self {
            Self::Combine(Element::I64 | Element::U64, _) => (WORD, operands),
            Self::Combine(element, operator)
                if element.can_be_atomic() && element.combiner(operator).is_some() =>
            {
                (element.size(), operands)
            }
            Self::CompareAndSwap if operands == 2 * WORD => (WORD, WORD),
            _ => return Err("needs real elements of at most 8 bytes"),
        };
        // Sizes are powers of two, and a division would cost as much as the atomic.
        if len & (size - 1) != 0 {
            Err("needs a whole number of elements")
        } else if address & (size as u64 - 1) != 0 {
            Err("needs a remote address that is aligned for its type")
        } else {
            Ok(len)
        }
    }

    /// Gives what the last element held before. [`target_len`](Self::target_len) must have passed.
    #[inline(always)]
    pub(super) fn apply(self, operands: Source<'_>, target: Destination<'_>) -> u64 {
        match (self, operands.read()) {
            (Self::Combine(Element::I64 | Element::U64, Operator::Sum), Some(addend)) => {
                atomic::word(&target).fetch_add(addend, AcqRel)
            }
            (Self::Combine(element, operator), _) => combine(element, operator, operands, target),
            (Self::CompareAndSwap, _) => {
                let [expected, desired] = operands.read().expect("it was checked");
                let (Ok(before) | Err(before)) =
                    atomic::word(&target).compare_exchange(expected, desired, AcqRel, Acquire);
                before
            }
        }
    }
}

fn combine(
    element: Element,
    operator: Operator,
    operands: Source<'_>,
    target: Destination<'_>,
) -> u64 {
    let operand = |offset, size| {
        let mut bytes = [0; WORD];
        Destination::from(&mut bytes[..size]).copy_from(operands.part(offset, size));
        bytes
    };
    let (size, combine) = (element.size(), element.combiner(operator).expect("it was checked"));
    (0..target.len()).step_by(size).fold(0, |_, offset| {
        let operand = operand(offset, size);
        atomic::update(target.part(offset, size), |element| combine(element, &operand[..size]))
    })
}
