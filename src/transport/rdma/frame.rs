//! What is in a send. A change here needs a new [`WIRE_VERSION`](crate::WIRE_VERSION).
//!
//! A *message* is the data of a packed put, a record, or both. It travels in frames, each a header,
//! the next part of the data, and then the next part of the record's body.

use bitflags::bitflags;
use zerocopy::little_endian::{U16, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use crate::error::Fault;
use crate::memory::{Key, Remote};
use crate::sys::bytes::{Destination, Source};

/// The size of each send and receive buffer.
pub const LONGEST_FRAME: usize = 2048;
pub const LONGEST_PAYLOAD: usize = LONGEST_FRAME - size_of::<Header>();

/// A message's frame waits while this many are unacknowledged, which bounds how many of the peer's
/// receive buffers one sender can fill. The peer acknowledges each half.
pub const WINDOW: u64 = 128;

bitflags! {
    #[derive(Clone, Copy, Default, PartialEq, Eq)]
    pub struct Flags: u8 {
        /// The message goes on in the next frame that has a payload. Unless this is an order, the word
        /// is the length of the rest of its data, this frame's included.
        const MORE = 1;
        /// A record ends here, with this kind and word.
        const RECORD = 1 << 1;
        /// The sender waits for the acknowledgement.
        const PROMPT = 1 << 2;
        /// The message whose last frame the word numbers was refused, for the reason in the kind.
        const VERDICT = 1 << 3;
        /// The data is an [`Order`](super::relay::Order) for the receiver to fetch a chunk of
        /// the sender's put.
        const PUT = 1 << 4;
        /// It is one to deliver a chunk of the sender's get.
        const GET = 1 << 5;
        /// The sender is leaving, and must be sent nothing more but what it is owed.
        const LAST = 1 << 6;
        const ORDER = Self::PUT.bits() | Self::GET.bits();
    }
}

#[derive(Clone, Copy, Default, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Header {
    /// What the receiver gave this link in the handshake. It says who is sending, and proves it.
    pub ticket: U64,
    /// The low bits of how many frames the sender had sent before.
    pub number: U16,
    /// The low bits of how many it has applied.
    pub acknowledged: U16,
    pub data_len: U16,
    pub flags: u8,
    pub kind: u8,
    pub word: U64,
    pub address: U64,
    pub key: [U64; 2],
}

impl Header {
    /// The header of `frame`, and its payload.
    pub fn split_off(frame: Source<'_>) -> Option<(Self, Source<'_>)> {
        let mut header = Self::default();
        let (bytes, payload) =
            (frame.len() >= size_of::<Self>()).then(|| frame.split(size_of::<Self>()))?;
        Destination::from(header.as_mut_bytes()).copy_from(bytes);
        Some((header, payload))
    }

    pub fn has(&self, flags: Flags) -> bool {
        Flags::from_bits_retain(self.flags).intersects(flags)
    }

    pub fn remote(&self) -> Remote {
        let [id, token] = self.key.map(U64::get);
        Remote { address: self.address.get(), key: Key { id, token } }
    }
}

/// A frame that has been checked to hold what its header says.
pub struct Frame<'a> {
    pub header: Header,
    pub data: Source<'a>,
    pub body: Source<'a>,
}

impl<'a> Frame<'a> {
    pub fn parse(bytes: Source<'a>) -> Result<Self, Fault> {
        let (header, payload) = Header::split_off(bytes)
            .filter(|(header, payload)| usize::from(header.data_len) <= payload.len())
            .ok_or(Fault::Protocol("a frame is shorter than its header says"))?;
        let (data, body) = payload.split(header.data_len.into());
        Ok(Self { header, data, body })
    }
}

/// The first count from `base` on that has these low bits.
pub fn widen(low_bits: U16, base: u64) -> u64 {
    base + u64::from(low_bits.get().wrapping_sub(base as u16))
}
