//! The queue of the fast paths.
//!
//! Every message passes through a few of these. With a capacity that is a power of two, and growth
//! out of line, a push or a pop is half the instructions of `VecDeque`'s.

use std::collections::TryReserveError;
use std::mem;

/// A first-in, first-out queue.
#[derive(Default)]
pub struct Fifo<T> {
    slots: Box<[T]>,
    /// The number of pops, and of pushes, since the slots were last laid out.
    head: usize,
    tail: usize,
}

impl<T: Default> Fifo<T> {
    /// How many values it can hold without allocating.
    #[inline(always)]
    pub fn capacity(&self) -> usize {
        self.slots.len()
    }

    /// Makes that at least `capacity`.
    #[inline(always)]
    pub fn make_room_for(&mut self, capacity: usize) -> Result<(), TryReserveError> {
        if capacity > self.capacity() {
            self.resize(capacity.max(8).next_power_of_two())
        } else {
            Ok(())
        }
    }

    #[inline(always)]
    pub fn len(&self) -> usize {
        self.tail - self.head
    }

    #[inline(always)]
    pub fn is_empty(&self) -> bool {
        self.head == self.tail
    }

    /// Adds a value to a queue that has the capacity.
    #[inline(always)]
    pub fn push_into_room(&mut self, value: T) {
        // A vacant slot holds a default, which owns nothing.
        mem::forget(mem::replace(&mut self.slots[self.tail & (self.slots.len() - 1)], value));
        self.tail += 1;
    }

    #[inline(always)]
    pub fn pop(&mut self) -> Option<T> {
        if self.is_empty() {
            return None;
        }
        let value = mem::take(self.slots.get_mut(self.head & (self.slots.len() - 1))?);
        self.head += 1;
        Some(value)
    }

    /// The first value, which [`skip`](Self::skip) then pops.
    #[inline(always)]
    pub fn front(&self) -> Option<&T> {
        if self.is_empty() {
            None
        } else {
            self.slots.get(self.head & self.slots.len().wrapping_sub(1))
        }
    }

    /// Pops a first value that owns nothing, and so can stand for a default.
    #[inline(always)]
    pub fn skip(&mut self) {
        self.head += 1;
    }

    /// Gives back the room beyond `keep` that is not in use.
    pub fn shrink_to(&mut self, keep: usize) {
        let capacity = keep.max(self.len()).next_power_of_two();
        if capacity < self.slots.len() {
            // Failure costs only the room.
            let _ = self.resize(capacity);
        }
    }

    #[cold]
    fn resize(&mut self, capacity: usize) -> Result<(), TryReserveError> {
        let (len, mut slots) = (self.len(), Vec::new());
        slots.try_reserve_exact(capacity)?;
        slots.resize_with(capacity, || self.pop().unwrap_or_default());
        *self = Self { slots: slots.into(), head: 0, tail: len };
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use std::collections::VecDeque;

    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(crate::testing::seeded(256))]

        #[test]
        fn it_agrees_with_a_deque(steps in prop::collection::vec(0..10_u8, 0..300)) {
            let (mut fifo, mut model) = (Fifo::default(), VecDeque::new());
            for (number, step) in steps.into_iter().enumerate() {
                match step {
                    0 => fifo.shrink_to(2),
                    1..5 => prop_assert_eq!(fifo.pop(), model.pop_front()),
                    _ => {
                        fifo.make_room_for(fifo.len() + 1).unwrap();
                        fifo.push_into_room(number);
                        model.push_back(number);
                    }
                }
                prop_assert_eq!(fifo.len(), model.len());
            }
            prop_assert!(std::iter::from_fn(|| fifo.pop()).eq(model));
        }
    }
}
