//! What the tag and the words of a frame mean. A change here needs a new
//! [`WIRE_VERSION`](crate::WIRE_VERSION).
//!
//! An operation takes one frame, or several of which all but the last have [`MORE`]. If the target
//! refuses one of them, it ignores the rest, and reports that for the last.

use crate::error::Refusal;
use crate::memory::Remote;

/// A frame's kind and flags in the low byte, and a code in the high one.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Tag(pub u16);

/// What a frame asks of its receiver. Frames that touch memory have its address and the key's
/// fingerprint as their last two words.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Kind {
    /// Write the body. With [`MORE`] the first word is the length of the rest, this body included,
    /// so that a put that overruns its registration changes nothing.
    Put,
    /// Deliver a message of the kind in the code. The words are its own word, and its whole length.
    Message,
    /// Reply with as many bytes of memory as the first word says.
    Get,
    /// Apply the [`AtomicOp`](crate::rma::AtomicOp) in the code, with the body as its operands. The
    /// first word is as for a put.
    Atomic,
    /// The next data for the receiver's oldest unanswered get, or the value that its fetch has found,
    /// or else the refusal in the code.
    Reply,
    /// Nothing but the header's acknowledgement. If the code is a refusal, it is for the operation
    /// that ended with as many frames as the first word says.
    Ack,
    /// The sender is leaving, and must be sent nothing more but acknowledgements.
    Goodbye,
    /// A whole put, whose body only says where its [source](super::pull::PullSource) is.
    Pull,
    /// Entries of the [`Layout`](crate::rma::pieces::Layout) of a transfer of pieces, for the
    /// [`Purpose`] in the code. The first word is its block, and the address that of its extent.
    Layout,
    /// The stream of the put whose layout came last, from the offset in the second word on. With no
    /// body, it ends that layout or that stream early.
    Scatter,
    /// Any other bits, which no peer should send.
    Unknown,
}

/// Why a layout is sent.
#[derive(Clone, Copy, PartialEq, Eq, strum::FromRepr)]
#[repr(u8)]
pub enum Purpose {
    /// Its stream follows.
    Put,
    /// The receiver is to reply with its stream.
    Get,
    /// The receiver is only to reply whether it allows the pieces to be written.
    ApprovePut,
    /// The same for reading.
    ApproveGet,
}

impl Purpose {
    pub fn is_get(self) -> bool {
        matches!(self, Self::Get | Self::ApproveGet)
    }
}

/// The bits of a tag that hold its kind.
const KIND: u16 = 0xf;

/// More frames of the same operation, or of the same reply, follow.
pub const MORE: u16 = 1 << 4;
/// The sender waits for the acknowledgement.
pub const AWAITED: u16 = 1 << 5;
/// The put is followed by a message with no body, of the kind in the code, with the first word.
pub const WITH_MESSAGE: u16 = 1 << 6;
/// The atomic wants a reply.
pub const FETCH: u16 = 1 << 7;

impl Tag {
    #[inline(always)]
    pub const fn new(kind: Kind, code: u8) -> Self {
        Self(kind as u16 | (code as u16) << 8)
    }

    /// The same with `flag`, if that is `wanted`.
    #[inline(always)]
    pub const fn with(self, flag: u16, wanted: bool) -> Self {
        Self(if wanted { self.0 | flag } else { self.0 })
    }

    /// That of a put which a message of this `kind` follows.
    #[inline(always)]
    pub const fn with_message(self, kind: u8) -> Self {
        Self(self.0 | WITH_MESSAGE | (kind as u16) << 8)
    }

    #[inline(always)]
    pub fn has(self, flag: u16) -> bool {
        self.0 & flag != 0
    }

    #[inline(always)]
    pub fn is(self, kind: Kind) -> bool {
        self.0 & KIND == kind as u16
    }

    /// Whether its frame belongs to a get, of one range or of pieces.
    pub fn is_of_get(self) -> bool {
        self.is(Kind::Get) || (self.is(Kind::Layout) && self.code() == Purpose::Get as u8)
    }

    #[inline(always)]
    pub fn kind(self) -> Kind {
        use Kind::*;
        let known = [Put, Message, Get, Atomic, Reply, Ack, Goodbye, Pull, Layout, Scatter];
        known.get(usize::from(self.0 & KIND)).copied().unwrap_or(Unknown)
    }

    #[inline(always)]
    pub fn code(self) -> u8 {
        (self.0 >> 8) as u8
    }

    /// The refusal in the code. One that is unknown is no success.
    pub fn refusal(self) -> Option<Refusal> {
        (self.code() != 0).then(|| Refusal::from_code(self.code()).unwrap_or(Refusal::Protected))
    }
}

/// The words of a frame that touches memory `at` a place.
#[inline(always)]
pub fn words_for(first: u64, at: Remote) -> [u64; 3] {
    [first, at.address, at.key.fingerprint()]
}
