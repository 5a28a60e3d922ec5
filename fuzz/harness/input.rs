//! Turning a fuzzer's bytes into choices.

/// Makes choices from bytes, and from zeroes once those are spent. Most choices are plausible ones,
/// so that the checks behind the first are reached.
pub struct Input<'a>(pub &'a [u8]);

impl<'a> Input<'a> {
    pub fn is_spent(&self) -> bool {
        self.0.is_empty()
    }

    pub fn take(&mut self, len: usize) -> &'a [u8] {
        let taken;
        (taken, self.0) = self.0.split_at(len.min(self.0.len()));
        taken
    }

    pub fn byte(&mut self) -> u8 {
        self.take(1).first().copied().unwrap_or(0)
    }

    pub fn choose<T: Copy>(&mut self, options: &[T]) -> T {
        options[usize::from(self.byte()) % options.len()]
    }

    /// Up to 255 bytes.
    pub fn piece(&mut self) -> &'a [u8] {
        let len = self.byte();
        self.take(len.into())
    }

    /// Small, near the top, or anything.
    pub fn number(&mut self) -> u64 {
        match self.byte() {
            small @ ..240 => small.into(),
            top @ ..248 => u64::MAX - u64::from(top - 240),
            _ => self.take(8).iter().fold(0, |all, &byte| all << 8 | u64::from(byte)),
        }
    }

    /// `bytes`, now and then with one changed.
    pub fn spoil(&mut self, mut bytes: Vec<u8>) -> Vec<u8> {
        if self.byte() >= 224 && !bytes.is_empty() {
            let at = usize::from(self.byte()) % bytes.len();
            bytes[at] = self.byte();
        }
        bytes
    }
}
