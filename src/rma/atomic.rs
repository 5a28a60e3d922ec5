//! What an atomic does to its target.
//!
//! A processor makes each change, never an adapter, so that they are atomic with each other whichever
//! way they came: the initiator's if it has the memory mapped, and otherwise the target's.

use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicI32, AtomicI64, AtomicU32, AtomicU64};

use zerocopy::IntoBytes;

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
    #[inline(never)]
    pub(super) fn apply(self, operands: Source<'_>, target: Destination<'_>) -> u64 {
        let (size, step) = (self.element().size(), self.element().size() * self.arity());
        let (mut previous, mut operands, mut target) = (0, operands, target);
        while !target.is_empty() {
            let ((own, others), element) = (operands.split(step), target.part(0, size));
            previous = match WordOp::from_bytes(self, own) {
                Some(op) => op.apply(element),
                None => self.apply_by_retrying(own, element),
            };
            (operands, target) = (others, target.part(size, target.len() - size));
        }
        previous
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

/// An atomic on one [word](Element::is_word) that is an instruction of the processor's, with its
/// operands by value.
#[derive(Clone, Copy)]
pub struct WordOp {
    op: AtomicOp,
    /// Only as many count as it takes, and only as many of their bits as the word has.
    operands: [u64; 2],
}

impl WordOp {
    /// `op` with these `operands`, unless that is not such an atomic.
    #[inline(always)]
    pub fn new(op: AtomicOp, operands: [u64; 2]) -> Option<Self> {
        let is_product = matches!(op, AtomicOp::Combine(_, Operator::Product));
        (op.element().is_word() && !is_product).then_some(Self { op, operands })
    }

    /// [`new`](Self::new) for `operands` in memory, which must be those for exactly one word.
    #[inline(always)]
    pub fn from_bytes(op: AtomicOp, operands: Source<'_>) -> Option<Self> {
        let values = match (op.element().size(), op.arity()) {
            (4, 1) => [operands.read::<u32>()?.into(), 0],
            (4, _) => operands.read::<[u32; 2]>()?.map(u64::from),
            (_, 1) => [operands.read()?, 0],
            _ => operands.read()?,
        };
        Self::new(op, values)
    }

    /// The opposite of [`from_bytes`](Self::from_bytes), which keeps the operands in `buffer`.
    #[inline(always)]
    pub fn to_bytes(self, buffer: &mut [u64; 2]) -> (AtomicOp, Source<'_>) {
        *buffer = match self.size() {
            4 => [zerocopy::transmute!(self.operands.map(|it| it as u32)), 0],
            _ => self.operands,
        };
        (self.op, Source::from(buffer.as_bytes()).part(0, self.size() * self.op.arity()))
    }

    /// The size of its word, in bytes.
    #[inline(always)]
    pub fn size(self) -> usize {
        if matches!(self.op.element(), Element::I32 | Element::U32) { 4 } else { 8 }
    }

    /// Whether it was to replace its word, and by what it has `found` has left that as it was.
    #[inline(always)]
    pub fn has_missed(self, found: u64) -> bool {
        let is_first_operand = (found ^ self.operands[0]) << (64 - 8 * self.size()) == 0;
        match self.op {
            AtomicOp::CompareAndSwap(_) => !is_first_operand,
            AtomicOp::Swap(_) => is_first_operand,
            AtomicOp::Combine(..) => false,
        }
    }

    /// Changes the aligned `word`, and gives what it held. Where this is inlined and that is unused,
    /// the bitwise operations need no loop.
    ///
    /// The change is sequentially consistent, so that a look for a thread that waits for it can
    /// follow with no fence.
    #[inline(always)]
    pub(super) fn apply(self, word: Destination<'_>) -> u64 {
        macro_rules! apply_as {
            ($atomic:ty, $unsigned:ty) => {{
                let word = atomic::view::<$atomic>(&word);
                let (first, second) = (self.operands[0] as _, self.operands[1] as _);
                let before = match self.op {
                    AtomicOp::Combine(_, Operator::Sum) => word.fetch_add(first, SeqCst),
                    AtomicOp::Combine(_, Operator::Min) => word.fetch_min(first, SeqCst),
                    AtomicOp::Combine(_, Operator::Max) => word.fetch_max(first, SeqCst),
                    AtomicOp::Combine(_, Operator::And) => word.fetch_and(first, SeqCst),
                    AtomicOp::Combine(_, Operator::Or) => word.fetch_or(first, SeqCst),
                    AtomicOp::Combine(_, Operator::Xor) => word.fetch_xor(first, SeqCst),
                    AtomicOp::Combine(_, Operator::Product) => unreachable!("`new` refuses it"),
                    AtomicOp::Swap(_) => word.swap(first, SeqCst),
                    AtomicOp::CompareAndSwap(_) => {
                        let (Ok(before) | Err(before)) =
                            word.compare_exchange(first, second, SeqCst, SeqCst);
                        before
                    }
                };
                u64::from(<$unsigned>::from_ne_bytes(before.to_ne_bytes()))
            }};
        }
        match self.op.element() {
            Element::I32 => apply_as!(AtomicI32, u32),
            Element::U32 => apply_as!(AtomicU32, u32),
            Element::I64 => apply_as!(AtomicI64, u64),
            _ => apply_as!(AtomicU64, u64),
        }
    }
}

/// Stores the `value` that an atomic has fetched, in the 4 or 8 bytes of its word.
#[inline(always)]
pub fn store_fetched(into: Destination<'_>, value: u64) {
    match into.len() {
        4 => into.copy_from((value as u32).to_ne_bytes()[..].into()),
        _ => into.part(0, 8).copy_from(value.to_ne_bytes()[..].into()),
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
                let target = Destination::from(words.as_mut_bytes());
                assert_eq!(op.apply([1; 16][..operands].into(), target.part(0, len)), 0);
            }
        }
    }
}
