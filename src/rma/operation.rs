//! What a client can ask a link to do.

use std::sync::Arc;

use smallvec::SmallVec;

use super::{AtomicOp, Pieces};
use crate::error::Fault;
use crate::memory::Remote;
use crate::sys::bytes::{Destination, Source};
use crate::transport::Local;

/// Bytes to send, and for how long they are valid.
#[derive(Clone, Copy)]
pub enum Data<'a> {
    /// Only during the call. They are copied if they must wait.
    Transient(Source<'a>),
    /// Until the operation has completed.
    Stable(Source<'static>),
}

impl<'a> Data<'a> {
    /// No bytes.
    pub const EMPTY: Self = Self::Transient(Source::EMPTY);

    /// The bytes.
    #[inline(always)]
    pub fn bytes(self) -> Source<'a> {
        match self {
            Self::Transient(bytes) | Self::Stable(bytes) => bytes,
        }
    }

    /// The `len` bytes from `offset` on.
    #[inline(always)]
    pub(super) fn part(self, offset: usize, len: usize) -> Self {
        match self {
            Self::Transient(bytes) => Self::Transient(bytes.part(offset, len)),
            Self::Stable(bytes) => Self::Stable(bytes.part(offset, len)),
        }
    }
}

/// Something for the peer's client. Its meaning is that client's business.
#[derive(Clone, Copy)]
pub struct Message<'a> {
    /// What sort of message it is.
    pub kind: u8,
    /// Enough for most messages, and the cheapest part to carry.
    pub word: u64,
    /// The rest, of any length.
    pub body: Data<'a>,
    /// Whether a flush waits for its arrival. A client's own housekeeping need not be waited for.
    pub is_flushed: bool,
    /// It tells of an access that has ended, and so need not wait for those that are under way.
    pub is_overdue: bool,
}

/// What an operation does before its message goes. None has a length of 0.
#[derive(Clone, Copy)]
pub enum Access<'a> {
    /// Nothing.
    None,
    /// Writes to the peer's memory. Only data that is not [`Data::Stable`] may have no key, and is
    /// then checked by its address. Such a put must be announced, by its own message or a later one.
    Put(Data<'a>, Remote),
    /// Reads from the peer's memory. It has no message.
    Get(Destination<'static>, Remote),
    /// Writes or reads scattered pieces of it. A get has no message.
    Pieces(&'a Arc<Pieces>),
    /// Changes elements of the peer's memory.
    Atomic(AtomicOp, Data<'a>, Remote),
    /// Changes one word of 32 or 64 bits, and stores what it held. It has no message.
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
/// copy, and so may a *packed* put: one that has a message, and whose data is not stable. If the
/// target then refuses that put, [`Handler::lost`](super::Handler::lost) hears of it.
#[derive(Clone, Copy)]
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
    pub(super) fn as_transfer(self) -> Option<(Local, Remote)> {
        match self {
            Self::Put(Data::Stable(source), remote) => Some((Local::Put(source), remote)),
            Self::Get(destination, remote) => Some((Local::Get(destination), remote)),
            _ => None,
        }
    }

    /// Where the peer's memory that it uses starts, and how many bytes it moves.
    #[inline(always)]
    pub(super) fn target(self) -> Option<(Remote, usize)> {
        match self {
            Self::Put(data, remote) => Some((remote, data.bytes().len())),
            Self::Atomic(op, data, remote) => Some((remote, data.bytes().len() / op.arity())),
            Self::Get(into, remote) | Self::Fetch(_, _, remote, into) => Some((remote, into.len())),
            Self::Pieces(pieces) => Some((pieces.remote, pieces.map.len())),
            Self::None | Self::Flush | Self::Goodbye => None,
        }
    }
}

impl<'a> Operation<'a> {
    /// Whether it is a packed put.
    #[inline(always)]
    pub(super) fn is_packed(self) -> bool {
        matches!(self.access, Access::Put(Data::Transient(_), _)) && self.message.is_some()
    }

    /// How many bytes it moves, in all.
    pub fn len(&self) -> usize {
        self.access.target().map_or(0, |(_, len)| len)
            + self.message.map_or(0, |it| it.body.bytes().len())
    }

    /// The same operation, with the transient bytes of its access and of its message replaced.
    /// Pieces are left out.
    #[inline(always)]
    fn with_transient<'b>(
        self,
        mut replace: impl FnMut(Source<'a>, bool) -> Source<'b>,
    ) -> Operation<'b> {
        let mut data = |data, is_body| match data {
            Data::Transient(bytes) => Data::Transient(replace(bytes, is_body)),
            Data::Stable(bytes) => Data::Stable(bytes),
        };
        let access = match self.access {
            Access::None | Access::Pieces(_) => Access::None,
            Access::Put(bytes, to) => Access::Put(data(bytes, false), to),
            Access::Get(into, from) => Access::Get(into, from),
            Access::Atomic(op, operands, at) => Access::Atomic(op, data(operands, false), at),
            Access::Fetch(op, operands, at, into) => {
                Access::Fetch(op, data(operands, false), at, into)
            }
            Access::Flush => Access::Flush,
            Access::Goodbye => Access::Goodbye,
        };
        let message = self.message.map(|Message { kind, word, body, is_flushed, is_overdue }| {
            Message { kind, word, body: data(body, true), is_flushed, is_overdue }
        });
        Operation { access, message }
    }

    /// The same operation, in a form that can wait.
    #[inline(always)]
    pub fn into_owned(self) -> Result<OwnedOperation, Fault> {
        let mut parts = [Source::EMPTY; 2];
        let operation = self.with_transient(|bytes, is_body| {
            parts[usize::from(is_body)] = bytes;
            Source::EMPTY
        });
        let is_empty = parts.iter().all(|part| part.is_empty());
        let copied = if is_empty { SmallVec::new() } else { join(parts)? };
        let pieces = if let Access::Pieces(it) = self.access { Some(it.clone()) } else { None };
        Ok(OwnedOperation { operation, copied, body_at: parts[0].len(), pieces })
    }
}

/// A copy of two `parts`, one after the other.
#[inline(never)]
fn join(parts @ [first, second]: [Source<'_>; 2]) -> Result<SmallVec<[u8; INLINE]>, Fault> {
    let len = first.len() + second.len();
    if len <= INLINE {
        let mut copied = SmallVec::from_buf_and_len([0; INLINE], len);
        Destination::from(&mut copied[..first.len()]).copy_from(first);
        Destination::from(&mut copied[first.len()..]).copy_from(second);
        return Ok(copied);
    }
    let mut copied = Vec::new();
    copied.try_reserve_exact(len).map_err(|_| Fault::Exhausted)?;
    parts.iter().for_each(|part| part.append_to(&mut copied));
    Ok(copied.into())
}

/// So many transient bytes wait without an allocation.
const INLINE: usize = 16;

/// An [`Operation`] with its own copy of its transient bytes.
pub struct OwnedOperation {
    /// It has none in their place.
    operation: Operation<'static>,
    /// Those of the access, and from `body_at` on those of the message.
    copied: SmallVec<[u8; INLINE]>,
    body_at: usize,
    /// They take the place of the access.
    pieces: Option<Arc<Pieces>>,
}

impl OwnedOperation {
    /// Sets [`Message::is_overdue`].
    pub fn mark_overdue(&mut self) {
        self.operation.message.iter_mut().for_each(|message| message.is_overdue = true);
    }

    /// Has a fetch leave its destination alone.
    pub fn discard_value(&mut self) {
        if let Access::Fetch(_, _, _, into) = &mut self.operation.access {
            *into = Destination::sink(into.len());
        }
    }

    /// The operation.
    #[inline(always)]
    pub fn get(&self) -> Operation<'_> {
        match self.copied.is_empty() && self.pieces.is_none() {
            true => self.operation,
            false => self.with_copies(),
        }
    }

    #[inline(never)]
    fn with_copies(&self) -> Operation<'_> {
        let (of_access, of_message) = self.copied.split_at(self.body_at);
        let Operation { access, message } = self
            .operation
            .with_transient(|_, is_body| if is_body { of_message } else { of_access }.into());
        Operation { access: self.pieces.as_ref().map_or(access, Access::Pieces), message }
    }
}
