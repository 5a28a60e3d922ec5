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
#[derive(Debug)]
pub struct Completion(Form);

#[derive(Debug)]
enum Form {
    Plain(u64),
    /// It failed with its peer. A million may at once, when there is no memory for a [`Rare`] each.
    Disconnected(u64),
    Rare(Box<Rare>),
}

impl Default for Completion {
    #[inline(always)]
    fn default() -> Self {
        Self(Form::Plain(0))
    }
}

#[derive(Debug, Default)]
struct Rare {
    value: u64,
    /// The bytes of an id by pointer, padded: programs read an aligned word whatever the length.
    words: Box<[u64]>,
    len: usize,
    fault: Option<Fault>,
}

impl From<Id<'_>> for Completion {
    #[inline(always)]
    fn from(id: Id<'_>) -> Self {
        match id {
            Id::Value(value) => Self(Form::Plain(value)),
            Id::Bytes(bytes) => Self::copy_of(bytes),
        }
    }
}

impl Completion {
    #[cold]
    fn copy_of(bytes: Source<'_>) -> Self {
        let mut words = vec![0_u64; bytes.len().div_ceil(size_of::<u64>())].into_boxed_slice();
        Destination::from(&mut words.as_mut_bytes()[..bytes.len()]).copy_from(bytes);
        Self(Form::Rare(Box::new(Rare { words, len: bytes.len(), ..Rare::default() })))
    }

    /// The same id, for an operation that failed.
    pub(super) fn failed(self, fault: Fault) -> Self {
        let mut rare = match self.0 {
            Form::Plain(value) | Form::Disconnected(value) => {
                Box::new(Rare { value, ..Rare::default() })
            }
            Form::Rare(rare) => rare,
        };
        rare.fault = Some(fault);
        Self(Form::Rare(rare))
    }

    /// [`failed`](Self::failed) with the `fault` that ended the connection. It allocates nothing,
    /// and must be [explained](Self::explained) before it is reported.
    pub(super) fn disconnected(self, fault: Fault) -> Self {
        if let Form::Plain(value) = self.0 {
            Self(Form::Disconnected(value))
        } else {
            self.failed(fault)
        }
    }

    #[inline(always)]
    pub(super) fn explained(self, fault: impl FnOnce() -> Option<Fault>) -> Self {
        match self.0 {
            Form::Disconnected(_) => self.failed(fault().unwrap_or(Fault::Internal)),
            _ => self,
        }
    }

    /// The id, if it is by value and its operation succeeded. Such a one owns nothing.
    #[inline(always)]
    pub fn as_plain(&self) -> Option<u64> {
        if let Form::Plain(value) = self.0 { Some(value) } else { None }
    }

    /// The id, if it is by value and its operation succeeded; otherwise the whole.
    #[inline(always)]
    pub fn into_plain(self) -> Result<u64, Self> {
        self.as_plain().ok_or(self)
    }

    /// The id. Its bytes stay where they are when this is moved.
    pub fn id(&self) -> Id<'_> {
        match &self.0 {
            Form::Plain(value) | Form::Disconnected(value) => Id::Value(*value),
            Form::Rare(rare) if rare.len == 0 => Id::Value(rare.value),
            Form::Rare(rare) => Id::Bytes(rare.words.as_bytes()[..rare.len].into()),
        }
    }

    /// Why the operation failed, if it did.
    pub fn fault(&self) -> Option<Fault> {
        if let Form::Rare(rare) = &self.0 { rare.fault } else { None }
    }
}
