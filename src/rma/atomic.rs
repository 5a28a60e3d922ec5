//! What an atomic does to its target.
//!
//! A processor makes each change, never an adapter, so that they are atomic with each other whichever
//! way they came: the initiator's if it has the memory mapped, and otherwise the target's.

use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicI32, AtomicI64, AtomicU32, AtomicU64};

use crate::numeric::{Element, Operator};
use crate::sys::atomic;
use crate::sys::bytes::{Destination, Source};

/// In a frame, these take the place of an [`Operator`]'s number.
const SWAP: u8 = 9;
const COMPARE_AND_SWAP: u8 = 10;

/// What an atomic does with its operands.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum AtomicOp {
    /// Combines each into an element of the target.
    Combine(Element, Operator),
    /// Replaces an element of the target with each.
    Swap(Element),
    /// Replaces one [word](Element::is_word) with the second operand, if it equals the first.
    CompareAndSwap(Element),
}

impl AtomicOp {
    /// The type of its operands and of its target.
    #[inline(always)]
    pub fn element(self) -> Element {
        let (Self::Combine(element, _) | Self::Swap(element) | Self::CompareAndSwap(element)) =
            self;
        element
    }

    /// The byte that names it in a frame.
    pub(super) fn code(self) -> u8 {
        let operation = match self {
            Self::Combine(_, operator) => operator as u8,
            Self::Swap(_) => SWAP,
            Self::CompareAndSwap(_) => COMPARE_AND_SWAP,
        };
        operation << 4 | self.element() as u8
    }

    pub(super) fn from_code(code: u8) -> Option<Self> {
        let element = Element::from_repr((code & 15).into())?;
        match code >> 4 {
            SWAP => Some(Self::Swap(element)),
            COMPARE_AND_SWAP => Some(Self::CompareAndSwap(element)),
            other => Some(Self::Combine(element, Operator::from_repr(other.into())?)),
        }
    }

    /// How many bytes of operands it takes for each byte that it changes.
    #[inline(always)]
    pub(super) fn arity(self) -> usize {
        if let Self::CompareAndSwap(_) = self { 2 } else { 1 }
    }

    /// How many bytes at `address` it changes, given so many bytes of `operands`, or else what it needs.
    #[inline(always)]
    pub fn target_len(self, address: u64, operands: usize) -> Result<usize, &'static str> {
        let (element, size) = (self.element(), self.element().size());
        match self {
            Self::CompareAndSwap(_) if !element.is_word() || operands != 2 * size => {
                Err("that compares needs one integer of 32 or 64 bits")
            }
            _ if !element.can_be_atomic() => Err("needs real elements of at most 8 bytes"),
            Self::Combine(_, operator)
                if !element.is_word() && element.combiner(operator).is_none() =>
            {
                Err("that is bitwise needs integers")
            }
            // Sizes are powers of two, and a division would cost as much as the atomic.
            _ if operands & (size - 1) != 0 => Err("needs a whole number of elements"),
            _ if address & (size as u64 - 1) != 0 => {
                Err("needs a remote address that is aligned for its type")
            }
            _ => Ok(operands / self.arity()),
        }
    }

    /// Gives what the last element held before. [`target_len`](Self::target_len) must have passed.
    ///
    /// Each change is sequentially consistent, so that a look for a thread that waits for it can
    /// follow with no fence.
    #[inline(always)]
    pub(super) fn apply(self, operands: Source<'_>, target: Destination<'_>) -> u64 {
        match target.len() == self.element().size() {
            true => self.apply_to_one(operands, target),
            false => self.apply_to_each(operands, target),
        }
    }

    #[inline(never)]
    fn apply_to_each(self, operands: Source<'_>, target: Destination<'_>) -> u64 {
        let size = self.element().size();
        (0..target.len()).step_by(size).fold(0, |_, offset| {
            self.apply_to_one(operands.part(offset, size), target.part(offset, size))
        })
    }

    /// Where this is inlined and its result is unused, the bitwise ones are a single instruction too.
    #[inline(always)]
    fn apply_to_one(self, operands: Source<'_>, target: Destination<'_>) -> u64 {
        macro_rules! apply_as {
            ($atomic:ty, $unsigned:ty) => {{
                let word = atomic::view::<$atomic>(&target);
                let operand = || operands.read().expect("it was checked");
                let before = match self {
                    Self::Combine(_, Operator::Sum) => word.fetch_add(operand(), SeqCst),
                    Self::Combine(_, Operator::Min) => word.fetch_min(operand(), SeqCst),
                    Self::Combine(_, Operator::Max) => word.fetch_max(operand(), SeqCst),
                    Self::Combine(_, Operator::And) => word.fetch_and(operand(), SeqCst),
                    Self::Combine(_, Operator::Or) => word.fetch_or(operand(), SeqCst),
                    Self::Combine(_, Operator::Xor) => word.fetch_xor(operand(), SeqCst),
                    Self::Combine(_, Operator::Product) => {
                        return self.apply_by_retrying(operands, target);
                    }
                    Self::Swap(_) => word.swap(operand(), SeqCst),
                    Self::CompareAndSwap(_) => {
                        let [expected, desired] = operands.read().expect("it was checked");
                        let (Ok(before) | Err(before)) =
                            word.compare_exchange(expected, desired, SeqCst, SeqCst);
                        before
                    }
                };
                u64::from(<$unsigned>::from_ne_bytes(before.to_ne_bytes()))
            }};
        }
        match self.element() {
            Element::I32 => apply_as!(AtomicI32, u32),
            Element::U32 => apply_as!(AtomicU32, u32),
            Element::I64 => apply_as!(AtomicI64, u64),
            Element::U64 => apply_as!(AtomicU64, u64),
            _ => self.apply_by_retrying(operands, target),
        }
    }

    /// Changes one element by a loop of compare-and-swap.
    #[inline(never)]
    fn apply_by_retrying(self, operand: Source<'_>, target: Destination<'_>) -> u64 {
        let bytes = &mut [0; size_of::<u64>()][..target.len()];
        Destination::from(&mut *bytes).copy_from(operand);
        let change = match self {
            Self::Combine(element, operator) => element.combiner(operator).expect("it was checked"),
            Self::Swap(_) => <[u8]>::copy_from_slice,
            Self::CompareAndSwap(_) => unreachable!("it is only for words"),
        };
        atomic::update(target, |element| change(element, bytes))
    }
}

/// Stores the `value` that an atomic has fetched, in the 4 or 8 bytes of its word.
#[inline(always)]
pub(super) fn store_fetched(into: Destination<'_>, value: u64) {
    match into.len() {
        4 => into.copy_from((value as u32).to_ne_bytes()[..].into()),
        _ => into.copy_from(value.to_ne_bytes()[..].into()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_code_names_one_operation_which_is_refused_or_can_be_applied() {
        for (code, op) in (0..=u8::MAX).filter_map(|it| Some((it, AtomicOp::from_code(it)?))) {
            assert_eq!(op.code(), code);
            for operands in 1..=16 {
                let Ok(len) = op.target_len(0, operands) else { continue };
                let mut words = [0_u64; 2];
                let target = Destination::from(zerocopy::IntoBytes::as_mut_bytes(&mut words[..]));
                assert_eq!(op.apply([1; 16][..operands].into(), target.part(0, len)), 0);
            }
        }
    }
}
