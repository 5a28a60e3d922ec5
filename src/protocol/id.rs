//! Completion ids.

use zerocopy::IntoBytes;

use crate::sys::bytes::{Destination, Source};

/// An id as a caller gives it.
#[derive(Clone, Copy, Debug)]
pub enum Id<'a> {
    /// By value.
    Value(u64),
    /// By pointer.
    Bytes(Source<'a>),
}

/// An id that the library keeps.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum CompletionId {
    /// By value.
    Value(u64),
    /// By pointer. Programs read a whole aligned word there whatever the length.
    Bytes {
        /// The bytes, padded with zeroes.
        words: Box<[u64]>,
        /// How many there are.
        len: u32,
    },
}

impl From<Id<'_>> for CompletionId {
    #[inline]
    fn from(id: Id<'_>) -> Self {
        match id {
            Id::Value(value) => Self::Value(value),
            Id::Bytes(bytes) => Self::copy_of(bytes),
        }
    }
}

impl CompletionId {
    fn copy_of(bytes: Source<'_>) -> Self {
        let mut words = vec![0_u64; bytes.len().div_ceil(size_of::<u64>())].into_boxed_slice();
        Destination::from(&mut words.as_mut_bytes()[..bytes.len()]).copy_from(bytes);
        Self::Bytes { words, len: bytes.len() as u32 }
    }

    /// The id.
    pub fn borrow(&self) -> Id<'_> {
        match self {
            Self::Value(value) => Id::Value(*value),
            Self::Bytes { words, len } => Id::Bytes(words.as_bytes()[..*len as usize].into()),
        }
    }
}
