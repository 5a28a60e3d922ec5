//! Atomics on one word of a region, and waiting for a word.

use std::time::Duration;

use super::job::output;
use super::memory::without_unwinding;
use super::{Error, Job, Region, RemoteRegion, Result, bounded};
pub use crate::job::Comparison;
use crate::job::Condition;
use crate::numeric::{Element, Operator};
use crate::rma::{AtomicOp, WordOp};

/// A type that atomics work on: `i32`, `u32`, `i64` or `u64`.
///
/// A literal with no suffix is an `i32`, so write `1_u64` for a word of 64 bits.
pub trait Word: sealed::Word {}

mod sealed {
    use zerocopy::{FromBytes, IntoBytes};

    pub trait Word: Copy + FromBytes + IntoBytes {
        const IS_SIGNED: bool;

        fn to_bits(self) -> u64;
        fn from_bits(bits: u64) -> Self;
    }
}

macro_rules! words {
    ($($integer:ty),*) => {$(
        impl Word for $integer {}

        impl sealed::Word for $integer {
            const IS_SIGNED: bool = Self::MIN != 0;

            fn to_bits(self) -> u64 {
                self as u64
            }

            fn from_bits(bits: u64) -> Self {
                bits as Self
            }
        }
    )*};
}

words!(i32, u32, i64, u64);

fn element_of<W: Word>() -> Element {
    match (size_of::<W>(), W::IS_SIGNED) {
        (4, true) => Element::I32,
        (4, false) => Element::U32,
        (_, true) => Element::I64,
        (_, false) => Element::U64,
    }
}

/// What an atomic makes of a word and its operand.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Update {
    /// Their sum, which wraps around.
    Add,
    /// The lesser, by the sign of their type.
    Min,
    /// The greater.
    Max,
    /// Their bitwise and.
    And,
    /// Their bitwise or. With 0, this reads the word.
    Or,
    /// Their bitwise exclusive or.
    Xor,
    /// The operand.
    Swap,
}

impl Update {
    #[inline]
    fn on<W: Word>(self) -> AtomicOp {
        let operator = match self {
            Self::Add => Operator::Sum,
            Self::Min => Operator::Min,
            Self::Max => Operator::Max,
            Self::And => Operator::And,
            Self::Or => Operator::Or,
            Self::Xor => Operator::Xor,
            Self::Swap => return AtomicOp::Swap(element_of::<W>()),
        };
        AtomicOp::Combine(element_of::<W>(), operator)
    }
}

impl Job {
    /// Starts changing the aligned word at `offset` of `target`. This is atomic with every other atomic
    /// on that word, from any rank, and is ordered with the puts and gets to its rank.
    ///
    /// A flush or a barrier shows that it has landed. A later failure comes from a flush or a probe.
    #[inline]
    pub fn atomic_update<W: Word>(
        &self,
        target: &RemoteRegion,
        offset: u64,
        update: Update,
        operand: W,
    ) -> Result<()> {
        self.post_atomic(target, offset, update.on::<W>(), [operand; 2])
    }

    /// [`atomic_update`](Self::atomic_update) that waits, and gives what the word held before.
    ///
    /// ```
    /// # use photon::{Job, Update};
    /// # let job = Job::init()?;
    /// let (_region, all) = job.allocate_all(4)?;
    /// job.atomic_update(&all[0], 0, Update::Min, -5_i32)?;
    /// assert_eq!(job.atomic_fetch(&all[0], 0, Update::Add, 1_i32)?, -5);
    /// # Ok::<(), photon::Error>(())
    /// ```
    #[inline]
    pub fn atomic_fetch<W: Word>(
        &self,
        target: &RemoteRegion,
        offset: u64,
        update: Update,
        operand: W,
    ) -> Result<W> {
        self.fetch(target, offset, update.on::<W>(), [operand; 2])
    }

    /// Like [`atomic_fetch`](Self::atomic_fetch), but replaces the word with `desired` if it is
    /// `expected`.
    #[inline]
    pub fn atomic_compare_swap<W: Word>(
        &self,
        target: &RemoteRegion,
        offset: u64,
        expected: W,
        desired: W,
    ) -> Result<W> {
        self.fetch(target, offset, AtomicOp::CompareAndSwap(element_of::<W>()), [expected, desired])
    }

    /// [`atomic_compare_swap`](Self::atomic_compare_swap) that neither waits nor fetches, like
    /// [`atomic_update`](Self::atomic_update).
    #[inline]
    pub fn atomic_compare_update<W: Word>(
        &self,
        target: &RemoteRegion,
        offset: u64,
        expected: W,
        desired: W,
    ) -> Result<()> {
        let op = AtomicOp::CompareAndSwap(element_of::<W>());
        self.post_atomic(target, offset, op, [expected, desired])
    }

    /// [`atomic_fetch`](Self::atomic_fetch) that adds to a `u64`.
    pub fn fetch_add(&self, target: &RemoteRegion, offset: u64, addend: u64) -> Result<u64> {
        self.atomic_fetch(target, offset, Update::Add, addend)
    }

    /// [`atomic_compare_swap`](Self::atomic_compare_swap) on a `u64`.
    pub fn compare_swap(
        &self,
        target: &RemoteRegion,
        offset: u64,
        expected: u64,
        desired: u64,
    ) -> Result<u64> {
        self.atomic_compare_swap(target, offset, expected, desired)
    }

    /// Waits, asleep if need be, until the aligned word at `offset` of `region` compares so with
    /// `value`, and gives it. What landed before that change of the word can then be read.
    ///
    /// It wakes at once for an atomic and for a put with a remote id, and looks at least once a
    /// millisecond for any other change. With no `timeout`, it fails if there were other ranks and
    /// all have gone.
    pub fn wait_until<W: Word>(
        &self,
        region: &Region,
        offset: usize,
        comparison: Comparison,
        value: W,
        timeout: Option<Duration>,
    ) -> Result<W> {
        let condition =
            Condition { element: element_of::<W>(), comparison, value: value.to_bits() };
        self.call(|state| {
            let word = region.source(state, offset, size_of::<W>())?;
            let met = state.job.wait_for_word(word, condition, bounded(timeout));
            met.map(W::from_bits).map_err(Error::of_job)
        })
    }

    #[inline]
    fn post_atomic<W: Word>(
        &self,
        at: &RemoteRegion,
        offset: u64,
        op: AtomicOp,
        operands: [W; 2],
    ) -> Result<()> {
        let (peer, target) = (at.rank(), at.place_of(offset, size_of::<W>())?);
        let op = word_op_of(op, operands);
        self.call_on(peer, |state| state.job.update(peer, op, target).map_err(Error::of_job))
    }

    #[inline]
    fn fetch<W: Word>(
        &self,
        at: &RemoteRegion,
        offset: u64,
        op: AtomicOp,
        operands: [W; 2],
    ) -> Result<W> {
        let (peer, target) = (at.rank(), at.place_of(offset, size_of::<W>())?);
        let op = word_op_of(op, operands);
        let mut previous = W::new_zeroed();
        self.call_on(peer, |state| {
            // SAFETY: it is not touched once the call has returned, and a panic cannot leave that.
            let output = unsafe { output(previous.as_mut_bytes()) };
            without_unwinding(|| state.job.fetch_and_wait(peer, op, target, output))
                .map_err(Error::of_job)
        })?;
        Ok(previous)
    }
}

#[inline]
fn word_op_of<W: Word>(op: AtomicOp, operands: [W; 2]) -> WordOp {
    WordOp::new(op, operands.map(W::to_bits)).expect("each update is an operation on a word")
}
