//! Room for calls into other libraries, which need more stack than our callers have.

use corosensei::stack::DefaultStack;

use super::cancellation;
use super::lock::Mutex;

/// Only the pages that are touched cost anything.
const SIZE: usize = 1 << 20;

static STACKS: [Mutex<Stack>; 16] = [const { Mutex::new(Stack::new()) }; 16];

/// A large stack with a guard page, which is made on first use.
#[derive(Default)]
pub struct Stack(Option<DefaultStack>);

impl Stack {
    /// One that has no memory yet.
    pub const fn new() -> Self {
        Self(None)
    }

    /// Runs `call` on it, with cancellation disabled. That does not call `malloc`.
    #[inline]
    pub fn run<T>(&mut self, call: impl FnOnce() -> T) -> T {
        let _uncancelled = cancellation::Disabled::enter();
        if self.0.is_none() {
            self.0 = DefaultStack::new(SIZE).ok();
        }
        match &mut self.0 {
            Some(stack) => corosensei::on_stack(stack, call),
            // Most threads have room of their own.
            None => call(),
        }
    }
}

/// Runs `call` on a large stack with a guard page, with cancellation disabled. It never waits,
/// and does not call `malloc`.
#[inline]
pub fn on_large_stack<T>(call: impl FnOnce() -> T) -> T {
    STACKS.iter().find_map(Mutex::try_lock).as_deref_mut().unwrap_or(&mut Stack::new()).run(call)
}

/// The addresses that the frames near the caller's may take up: its callers', and its callees'.
#[inline(always)]
pub fn nearby_frames() -> std::ops::Range<u64> {
    let marker = 0_u8;
    let here = std::hint::black_box(&raw const marker).addr() as u64;
    here.saturating_sub(64 << 10)..here + (8 << 10)
}

#[cfg(test)]
mod tests {
    use std::hint::black_box;

    use super::*;

    #[inline(never)]
    fn use_much_stack() -> usize {
        black_box(&mut [1_u8; 200_000]).len()
    }

    fn nest(depth: usize) -> usize {
        on_large_stack(|| if depth == 0 { use_much_stack() } else { nest(depth - 1) })
    }

    #[test]
    fn a_small_thread_makes_deep_calls_even_when_every_kept_stack_is_taken() {
        let small = std::thread::Builder::new().stack_size(32 << 10);
        let lens = small.spawn(|| [0, STACKS.len() + 1].map(nest)).unwrap().join().unwrap();
        assert_eq!(lens, [200_000; 2]);
    }
}
