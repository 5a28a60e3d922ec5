//! How a peer that changes a word through a mapping learns that the owner is asleep on it.

use crate::sys::sync::Ordering::SeqCst;
use crate::sys::sync::{AtomicU64, fence};

/// One bit for each awaited word, chosen by its address. Words share bits, which costs only a
/// needless waking. So does a bit that is left when its wait ends.
#[repr(transparent)]
pub struct AwaitedWords(AtomicU64);

#[inline(always)]
fn bit_of(address: u64) -> u64 {
    1 << (address / 8 % 64)
}

impl AwaitedWords {
    /// The owner then reads the word once more, and may sleep.
    pub fn add(&self, address: u64) {
        self.0.fetch_or(bit_of(address), SeqCst);
        // With the atomic before `take`: either the peer sees the bit, or the owner sees the change.
        fence(SeqCst);
    }

    /// Whether any of the `len` bytes at `address` may be awaited. If so, they no longer are.
    #[inline(always)]
    pub fn take(&self, address: u64, len: usize) -> bool {
        let awaited = self.0.load(SeqCst);
        awaited != 0 && self.take_from(awaited, address, len)
    }

    #[cold]
    #[inline(never)]
    fn take_from(&self, awaited: u64, address: u64, len: usize) -> bool {
        let changed = if address % 8 + len as u64 <= 8 { bit_of(address) } else { u64::MAX };
        awaited & changed != 0 && self.0.fetch_and(!changed, SeqCst) & changed != 0
    }
}

#[cfg(all(test, not(loom)))]
mod tests {
    use super::*;

    #[test]
    fn only_the_first_change_to_an_awaited_word_is_told_to_wake() {
        let words = AwaitedWords(AtomicU64::new(0));
        words.add(0x1004);
        assert!(!words.take(0x1008, 8));
        assert!(words.take(0x1004, 4));
        assert!(!words.take(0x1004, 4));
        words.add(0x1008);
        assert!(words.take(0x1004, 8));
    }
}
