//! What is said on a data socket. A change here needs a new [`WIRE_VERSION`](crate::WIRE_VERSION).
//!
//! A frame is a header, then the body of its record if it has one, and then its data.
//!
//! Data that is sent from where it lies may become unreadable after its header has gone, as when it
//! is unregistered. Zeroes then stand in for the rest. So such data is followed by a *trailer*: one
//! byte, which is 0 or the code of a refusal.

use zerocopy::little_endian::{U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout, Unaligned};

use crate::error::{Fault, Refusal};
use crate::memory::{Key, Remote};
use crate::transport::{LONGEST_RECORD, Record};

/// What a frame asks of its reader.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    /// Write the data, if there is any, and then deliver the record, if there is one.
    Put,
    /// The same, and answer with a verdict.
    AwaitedPut,
    /// Answer with `len` bytes of memory, or with a verdict.
    Get,
    /// The data of the reader's oldest unanswered operation, which is a get.
    Data,
    /// So many of its oldest unanswered operations, by the word, have ended as the code says.
    Verdict,
    /// So many puts that it does not await, by the word, were refused as the code says.
    Lost,
    /// The writer waits for the kernel's acknowledgement, which should not be delayed.
    Hurry,
}

const HAS_RECORD: u8 = 1;
const HAS_TRAILER: u8 = 2;

#[derive(Clone, Copy, Default, FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
#[repr(C)]
pub struct Header {
    kind: u8,
    flags: u8,
    record_kind: u8,
    /// That of a refusal, or 0.
    code: u8,
    body_len: U32,
    pub len: U64,
    pub word: U64,
    address: U64,
    key: [U64; 2],
}

impl Header {
    #[inline]
    pub fn new(kind: Kind) -> Self {
        Self { kind: kind as u8, ..Self::default() }
    }

    #[inline]
    pub fn about(self, len: usize, Remote { address, key }: Remote) -> Self {
        Self {
            len: (len as u64).into(),
            address: address.into(),
            key: [key.id.into(), key.token.into()],
            ..self
        }
    }

    #[inline]
    pub fn with_record(self, record: Option<Record<'_>>) -> Self {
        record.map_or(self, |Record { kind, word, body }| Self {
            flags: self.flags | HAS_RECORD,
            record_kind: kind,
            word: word.into(),
            body_len: (body.len() as u32).into(),
            ..self
        })
    }

    pub fn with_trailer(self) -> Self {
        Self { flags: self.flags | HAS_TRAILER, ..self }
    }

    #[inline]
    pub fn trailer_len(&self) -> usize {
        usize::from(self.flags & HAS_TRAILER != 0)
    }

    pub fn with_verdict(self, verdict: Result<(), Refusal>, count: u64) -> Self {
        Self { code: verdict.err().map_or(0, |refusal| refusal as u8), word: count.into(), ..self }
    }

    pub fn remote(&self) -> Remote {
        let [id, token] = self.key.map(U64::get);
        Remote { address: self.address.get(), key: Key { id, token } }
    }

    pub fn record<'a>(&self, body: &'a [u8]) -> Option<Record<'a>> {
        (self.flags & HAS_RECORD != 0).then(|| Record {
            kind: self.record_kind,
            word: self.word.get(),
            body: body.into(),
        })
    }

    pub fn verdict(&self) -> Result<(), Refusal> {
        verdict_of(self.code)
    }
}

/// What the code in a header or a trailer says. One that is unknown is no success.
#[inline]
pub fn verdict_of(code: u8) -> Result<(), Refusal> {
    if code == 0 { Ok(()) } else { Err(Refusal::from_code(code).unwrap_or(Refusal::Protected)) }
}

/// The part of a frame that comes before its data.
#[derive(Clone, Copy)]
pub struct Head<'a> {
    pub kind: Kind,
    pub header: &'a Header,
    pub body: &'a [u8],
}

impl<'a> Head<'a> {
    /// The head at the start of `bytes` and what follows it, unless some of it is still to come.
    #[inline]
    pub fn parse(bytes: &'a [u8]) -> Result<Option<(Self, &'a [u8])>, Fault> {
        use Kind::*;
        let Ok((header, rest)) = Header::ref_from_prefix(bytes) else { return Ok(None) };
        let kinds = [Put, AwaitedPut, Get, Data, Verdict, Lost, Hurry];
        let kind = *kinds
            .get(usize::from(header.kind))
            .ok_or(Fault::Protocol("a frame is of an unknown kind"))?;
        let body_len = header.body_len.get() as usize;
        if body_len > LONGEST_RECORD {
            return Err(Fault::Protocol("a record is too long"));
        }
        Ok(rest.split_at_checked(body_len).map(|(body, rest)| (Self { kind, header, body }, rest)))
    }

    /// How many bytes of data follow.
    #[inline]
    pub fn data_len(&self) -> u64 {
        if matches!(self.kind, Kind::Put | Kind::AwaitedPut | Kind::Data) {
            self.header.len.get()
        } else {
            0
        }
    }
}
