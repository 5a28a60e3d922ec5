//! Room for calls into other libraries, which need more stack than our callers have.

use corosensei::stack::DefaultStack;

use super::lock::Lock;

/// Only the pages that are touched cost anything.
const SIZE: usize = 1 << 20;

/// They are made on first use, and kept.
static STACKS: [Lock<Option<DefaultStack>>; 16] = [const { Lock::new(None) }; 16];

/// Runs `call` on a large stack with a guard page. It never waits, and does not call `malloc`.
#[inline]
pub fn on_large_stack<T>(call: impl FnOnce() -> T) -> T {
    let (mut kept, mut passing) = (STACKS.iter().find_map(Lock::try_lock), None);
    let stack = kept.as_deref_mut().unwrap_or(&mut passing);
    if stack.is_none() {
        *stack = DefaultStack::new(SIZE).ok();
    }
    match stack {
        Some(stack) => corosensei::on_stack(stack, call),
        // Most threads have room of their own.
        None => call(),
    }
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
