//! Waiting until a word of this rank's memory meets a condition.

use std::mem;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::time::Duration;

use super::{Awaited, Job};
use crate::error::Error;
use crate::numeric::Element;
use crate::rma::Status;
use crate::sys::atomic;
use crate::sys::bytes::Source;
use crate::sys::sync::light_fence;

/// How long a waiter sleeps between looks for a change that wakes nobody, such as an adapter's write.
/// The promise is a millisecond, and the kernel's timers run late.
const PERIOD: Duration = Duration::from_micros(800);

/// How a word must compare with a value, for a wait to end. The word is on the left.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Comparison {
    /// `==`
    Equal,
    /// `!=`
    NotEqual,
    /// `<`
    Less,
    /// `<=`
    LessOrEqual,
    /// `>`
    Greater,
    /// `>=`
    GreaterOrEqual,
}

/// What a word is waited for to meet.
#[derive(Clone, Copy)]
pub struct Condition {
    /// The type of the [word](Element::is_word).
    pub element: Element,
    /// How it must compare.
    pub comparison: Comparison,
    /// With what. Only as many bits count as the word has.
    pub value: u64,
}

impl Condition {
    fn is_met_by(self, word: u64) -> bool {
        let order = match self.element {
            Element::I32 => (word as i32).cmp(&(self.value as i32)),
            Element::U32 => (word as u32).cmp(&(self.value as u32)),
            Element::I64 => word.cast_signed().cmp(&self.value.cast_signed()),
            _ => word.cmp(&self.value),
        };
        match self.comparison {
            Comparison::Equal => order.is_eq(),
            Comparison::NotEqual => order.is_ne(),
            Comparison::Less => order.is_lt(),
            Comparison::LessOrEqual => order.is_le(),
            Comparison::Greater => order.is_gt(),
            Comparison::GreaterOrEqual => order.is_ge(),
        }
    }
}

impl Job {
    /// Waits until `word` meets the `condition`, and gives the value that did. With no `timeout`, it
    /// fails once all other ranks have gone.
    pub fn wait_for_word(
        &self,
        word: Source<'_>,
        condition: Condition,
        timeout: Option<Duration>,
    ) -> Result<u64, Error> {
        let address = word.address() as u64;
        if !word.address().is_multiple_of(word.len()) {
            return Err(Error::Misaligned { address });
        }
        let look = || Some(atomic::load(word)).filter(|&value| condition.is_met_by(value));
        if let Some(value) = look() {
            return Ok(value);
        }
        let mut is_new = true;
        self.word_waiters.fetch_add(1, SeqCst);
        let outcome = self.wait_every((timeout, PERIOD), &|| Awaited::Word(address), |is_slow| {
            if is_slow {
                self.worker.await_word(address);
            }
            // In this order, the last change by the last rank to go is not missed.
            let writers_left = match is_slow && timeout.is_none() {
                true => self.check_not_alone(mem::take(&mut is_new)),
                false => Ok(()),
            };
            look().map_or(writers_left.map(|()| None), |value| Ok(Some(value)))
        });
        self.word_waiters.fetch_sub(1, Relaxed);
        outcome?.ok_or(Error::WordTimedOut)
    }

    /// This thread has changed the rank's memory by a short path, which wakes nobody by itself.
    #[inline(always)]
    pub(super) fn wake_word_waiters(&self) {
        light_fence();
        if self.word_waiters.load(Relaxed) > 0 {
            self.worker.wakeup().wake_waiters(Status::empty());
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::numeric::Operator;
    use crate::rma::{AtomicOp, WordOp};
    use crate::settings::TransportKind;
    use crate::testing::ranks::{self, DEADLINE};

    /// A real wait would hide a lost waking by its next look, so this sleeps as one does, but for longer.
    #[test]
    fn an_atomic_through_a_mapping_wakes_a_sleeper_on_its_word() {
        let all = ranks::start(2, TransportKind::Shm);
        let owner = &all[0].0;
        let target = owner.pool.allocate_separate(8).unwrap();
        let add = WordOp::new(AtomicOp::Combine(Element::U64, Operator::Sum), [1, 0]).unwrap();
        owner.word_waiters.store(1, SeqCst);
        for (initiator, _) in &all {
            // Connecting wakes sleepers too, but not in every round.
            for _ in 0..50 {
                let waiter = owner.worker.wakeup().waiters.join();
                owner.worker.await_word(target.address);
                initiator.update(0, add, target).unwrap();
                assert!(waiter.sleep(DEADLINE), "from rank {}", initiator.rank());
            }
        }
        all.iter().for_each(|(job, _)| assert!(job.finalize().is_ok()));
    }
}
