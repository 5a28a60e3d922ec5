//! Completion ids.

use zerocopy::IntoBytes;

use crate::error::Fault;
use crate::sys::bytes::{Destination, Source};

/// An id as a caller gives it.
#[derive(Clone, Copy, Debug)]
pub enum Id<'a> {
    /// By value.
    Value(u64),
    /// By pointer.
    Bytes(Source<'a>),
}

/// An id that is to be reported, and the failure that goes with it, if any.
///
/// It is two words, so that it moves in registers. Whatever is rare is out of line.
#[derive(Debug, Default)]
pub struct Completion {
    value: u64,
    rare: Option<Box<Rare>>,
}

#[derive(Debug, Default)]
struct Rare {
    /// The bytes of an id by pointer, padded: programs read an aligned word whatever the length.
    words: Box<[u64]>,
    len: usize,
    fault: Option<Fault>,
}

impl From<Id<'_>> for Completion {
    #[inline(always)]
    fn from(id: Id<'_>) -> Self {
        match id {
            Id::Value(value) => Self { value, rare: None },
            Id::Bytes(bytes) => Self::copy_of(bytes),
        }
    }
}

impl Completion {
    #[cold]
    fn copy_of(bytes: Source<'_>) -> Self {
        let mut words = vec![0_u64; bytes.len().div_ceil(size_of::<u64>())].into_boxed_slice();
        Destination::from(&mut words.as_mut_bytes()[..bytes.len()]).copy_from(bytes);
        Self { value: 0, rare: Some(Box::new(Rare { words, len: bytes.len(), fault: None })) }
    }

    /// The same id, for an operation that failed.
    pub(super) fn failed(mut self, fault: Fault) -> Self {
        self.rare.get_or_insert_default().fault = Some(fault);
        self
    }

    /// The id, if it is by value and its operation succeeded. Such a one owns nothing.
    #[inline(always)]
    pub fn as_plain(&self) -> Option<u64> {
        self.rare.is_none().then_some(self.value)
    }

    /// The id, if it is by value and its operation succeeded; otherwise the whole.
    #[inline(always)]
    pub fn into_plain(self) -> Result<u64, Self> {
        if self.rare.is_none() { Ok(self.value) } else { Err(self) }
    }

    /// The id. Its bytes stay where they are when this is moved.
    pub fn id(&self) -> Id<'_> {
        match &self.rare {
            Some(rare) if rare.len > 0 => Id::Bytes(rare.words.as_bytes()[..rare.len].into()),
            _ => Id::Value(self.value),
        }
    }

    /// Why the operation failed, if it did.
    pub fn fault(&self) -> Option<Fault> {
        self.rare.as_ref()?.fault
    }
}
