//! What a client can ask a link to do.

use smallvec::SmallVec;

use super::AtomicOp;
use crate::error::Fault;
use crate::memory::Remote;
use crate::sys::bytes::{Destination, Source};
use crate::transport::Local;

/// Bytes to send, and for how long they are valid.
pub enum Data<'a> {
    /// Only during the call. They are copied if they must wait.
    Transient(Source<'a>),
    /// Until the operation has completed.
    Stable(Source<'static>),
    /// They belong to the operation.
    Owned(SmallVec<[u8; 16]>),
}

impl Data<'_> {
    /// No bytes.
    pub const EMPTY: Self = Self::Transient(Source::EMPTY);

    /// The bytes.
    #[inline(always)]
    pub fn bytes(&self) -> Source<'_> {
        match self {
            Self::Transient(bytes) => *bytes,
            Self::Stable(bytes) => *bytes,
            Self::Owned(bytes) => bytes[..].into(),
        }
    }

    /// The same bytes, in a form that can wait.
    #[inline]
    pub fn into_owned(self) -> Result<Data<'static>, Fault> {
        Ok(match self {
            Self::Transient(bytes) if bytes.len() <= 16 => {
                let mut copy = SmallVec::from_buf_and_len([0; 16], bytes.len());
                Destination::from(&mut copy[..]).copy_from(bytes);
                Data::Owned(copy)
            }
            Self::Transient(bytes) => {
                Data::Owned(bytes.try_to_vec().ok_or(Fault::Exhausted)?.into())
            }
            Self::Stable(bytes) => Data::Stable(bytes),
            Self::Owned(bytes) => Data::Owned(bytes),
        })
    }
}

/// Something for the peer's client. Its meaning is that client's business.
pub struct Message<'a> {
    /// What sort of message it is.
    pub kind: u8,
    /// Enough for most messages, and the cheapest part to carry.
    pub word: u64,
    /// The rest, of any length.
    pub body: Data<'a>,
    /// Whether a flush waits for its arrival. A client's own housekeeping need not be waited for.
    pub is_flushed: bool,
}

/// What an operation does before its message goes. None has a length of 0.
pub enum Access<'a> {
    /// Nothing.
    None,
    /// Writes to the peer's memory. Only data that is not [`Data::Stable`] may have no key, and is
    /// then checked by its address.
    Put(Data<'a>, Remote),
    /// Reads from the peer's memory. It has no message.
    Get(Destination<'static>, Remote),
    /// Changes elements of the peer's memory.
    Atomic(AtomicOp, Data<'a>, Remote),
    /// Changes one 64-bit word, and stores what it held. It has no message.
    Fetch(AtomicOp, Data<'a>, Remote, Destination<'static>),
    /// Waits until all earlier operations have landed, and any refusal has been reported.
    Flush,
    /// Tells the peer that nothing will follow, and that our end will be an orderly one.
    Goodbye,
}

/// An access, a message, or both.
///
/// Operations take effect in the order of their posting: a put lands after earlier puts, a get sees
/// them, and a message is delivered only once every earlier access has ended. A message is not
/// delivered if its own access fails.
///
/// An access completes once it has landed. A message alone completes once the channel has its own
/// copy, and so does a *packed* put: one that has a message, and whose data is not stable. If the
/// target then refuses that put, [`Handler::lost`](super::Handler::lost) hears of it.
pub struct Operation<'a> {
    /// It comes first.
    pub access: Access<'a>,
    /// It follows the access.
    pub message: Option<Message<'a>>,
}

impl<'a> From<Access<'a>> for Operation<'a> {
    #[inline(always)]
    fn from(access: Access<'a>) -> Self {
        Self { access, message: None }
    }
}

impl<'a> From<Message<'a>> for Operation<'a> {
    #[inline(always)]
    fn from(message: Message<'a>) -> Self {
        Self { access: Access::None, message: Some(message) }
    }
}

impl Access<'_> {
    /// A put or a get of memory that stays valid until it has completed.
    #[inline(always)]
    pub fn transfer(local: Local, remote: Remote) -> Self {
        match local {
            Local::Put(source) => Self::Put(Data::Stable(source), remote),
            Local::Get(destination) => Self::Get(destination, remote),
        }
    }

    /// The opposite of [`transfer`](Self::transfer).
    #[inline(always)]
    pub(super) fn as_transfer(&self) -> Option<(Local, Remote)> {
        match *self {
            Self::Put(Data::Stable(source), remote) => Some((Local::Put(source), remote)),
            Self::Get(destination, remote) => Some((Local::Get(destination), remote)),
            _ => None,
        }
    }

    /// The peer's memory that it uses, and how many bytes of that.
    #[inline(always)]
    pub(super) fn target(&self) -> Option<(Remote, usize)> {
        match self {
            Self::Put(data, remote) | Self::Atomic(_, data, remote) => {
                Some((*remote, data.bytes().len()))
            }
            Self::Get(into, remote) | Self::Fetch(_, _, remote, into) => {
                Some((*remote, into.len()))
            }
            Self::None | Self::Flush | Self::Goodbye => None,
        }
    }
}

impl Operation<'_> {
    /// Whether it is a packed put.
    #[inline(always)]
    pub(super) fn is_packed(&self) -> bool {
        matches!(self.access, Access::Put(Data::Transient(_) | Data::Owned(_), _))
            && self.message.is_some()
    }

    /// How many bytes it moves, in all.
    pub fn len(&self) -> usize {
        self.access.target().map_or(0, |(_, len)| len)
            + self.message.as_ref().map_or(0, |it| it.body.bytes().len())
    }

    /// The same operation, in a form that can wait.
    pub fn into_owned(self) -> Result<Operation<'static>, Fault> {
        let access = match self.access {
            Access::None => Access::None,
            Access::Put(data, to) => Access::Put(data.into_owned()?, to),
            Access::Get(into, from) => Access::Get(into, from),
            Access::Atomic(op, operands, at) => Access::Atomic(op, operands.into_owned()?, at),
            Access::Fetch(op, operands, at, into) => {
                Access::Fetch(op, operands.into_owned()?, at, into)
            }
            Access::Flush => Access::Flush,
            Access::Goodbye => Access::Goodbye,
        };
        let own = |Message { kind, word, body, is_flushed }| {
            Ok::<_, Fault>(Message { kind, word, body: body.into_owned()?, is_flushed })
        };
        Ok(Operation { access, message: self.message.map(own).transpose()? })
    }
}
