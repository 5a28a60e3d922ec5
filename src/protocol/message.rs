//! What ranks say to each other in their ledgers.
//!
//! A change here needs a new [`WIRE_VERSION`](crate::WIRE_VERSION).

use zerocopy::IntoBytes;
use zerocopy::little_endian::U64;

use super::id::Id;
use super::inbox::{Breakdown, Inquiry, Label, Notice};
use super::room::{Charge, Lane};
use crate::error::{Fault, Refusal};
use crate::memory::{Key, Remote};
use crate::sys::bytes::{Destination, Source};
use crate::transport::Record;

/// The meaning of a record that is not a remote id.
#[derive(Clone, Copy)]
pub enum Message<'a> {
    /// The sender's request `serial` offers a buffer, or asks for one.
    Offer { serial: u32, tag: i32, terms: Terms<'a> },
    /// Ends the receiver's request `serial`.
    Fin { serial: u32, succeeded: bool },
    /// This many more of the receiver's events have been probed.
    Credit(u32),
    /// The sender has events to send and no credit.
    Starved,
    /// The receiver may use so many bytes of a lane, counted from the start.
    Room { lane: Lane, total: u64 },
    /// The sender has `used` so much of a lane, and has no room for its next so many `bytes`.
    NeedRoom { lane: Lane, used: u64, bytes: u64 },
    /// The sender is about to leave in an orderly way. At least so many of the receiver's events
    /// have arrived, besides those whose credits it has returned.
    Farewell { unpaid: u64 },
    /// The next bytes of a parcel of this length.
    Chunk { total: u64, bytes: Source<'a> },
    /// Labels a parcel as a message.
    Letter(Source<'a>),
    /// Labels a parcel as the sender's next contribution to a communicator's collectives.
    Contribution { label: Label, bytes: Source<'a> },
    /// A communicator has failed, or one of its collectives is late.
    Notice(Notice),
    /// The sender is leaving, and has joined so many of a communicator's collectives.
    Joined { group: u64, count: u64 },
    /// An [`Order`](super::atomics::Order), and then the operands unless they are a parcel.
    Atomic { id: u64, body: Source<'a> },
    /// What the receiver's oldest unanswered atomic found.
    Answer(Result<u64, Refusal>),
}

/// What an offer offers.
#[derive(Clone, Copy)]
pub enum Terms<'a> {
    /// A buffer of this size to put into.
    Receive(Remote, u64),
    /// A buffer of this size to get from.
    Send(Remote, u64),
    /// The data of a short send.
    Eager(Source<'a>),
    /// Nothing: the sender has this much to send, and would like a buffer.
    Notice(u64),
}

mod kind {
    pub const ID_VALUE: u8 = crate::transport::Record::QUICK;
    pub const ID_BYTES: u8 = 1;
    pub const RECEIVE: u8 = 2;
    pub const SEND: u8 = 3;
    pub const EAGER: u8 = 4;
    pub const NOTICE: u8 = 5;
    pub const FIN: u8 = 6;
    pub const CREDIT: u8 = 7;
    pub const STARVED: u8 = 8;
    pub const FAREWELL: u8 = 9;
    pub const CHUNK: u8 = 10;
    pub const LETTER: u8 = 11;
    pub const CONTRIBUTION: u8 = 12;
    pub const BREAKDOWN: u8 = 13;
    pub const ATOMIC: u8 = 14;
    pub const ANSWER: u8 = 15;
    pub const REFUSAL: u8 = 16;
    pub const ROOM: u8 = 17;
    pub const NEED_ROOM: u8 = 18;
    pub const INQUIRY: u8 = 19;
    pub const JOINED: u8 = 20;
}

/// Room for the body of a record whose message does not point to one.
pub type Scratch = [U64; 4];

#[inline]
fn pair(high: u32, low: u32) -> u64 {
    u64::from(high) << 32 | u64::from(low)
}

fn numbers<const N: usize>(body: Source<'_>) -> Result<[u64; N], Fault> {
    let mut numbers = [U64::ZERO; N];
    if body.len() != size_of_val(&numbers) {
        return Err(Fault::Protocol("a record has the wrong length"));
    }
    Destination::from(numbers.as_mut_bytes()).copy_from(body);
    Ok(numbers.map(U64::get))
}

impl<'a> Id<'a> {
    /// The record that reports this as a remote id.
    #[inline]
    pub(super) fn record(self) -> Record<'a> {
        match self {
            Self::Value(word) => Record::quick(word),
            Self::Bytes(body) => Record { kind: kind::ID_BYTES, word: 0, body },
        }
    }

    /// The remote id that `record` reports, if it reports one.
    #[inline]
    pub(super) fn of_record(record: &Record<'a>) -> Option<Self> {
        match record.kind {
            kind::ID_VALUE => Some(Self::Value(record.word)),
            kind::ID_BYTES if !record.body.is_empty() => Some(Self::Bytes(record.body)),
            _ => None,
        }
    }
}

impl<'a> Message<'a> {
    /// Whether `record` costs its sender a credit.
    #[inline]
    pub fn needs_credit(record: Record<'_>) -> bool {
        matches!(record.kind, kind::ID_VALUE | kind::ID_BYTES | kind::NOTICE | kind::LETTER)
    }

    /// The room that an id, a message or an offer needs, with a parcel of this length ahead of it.
    #[inline]
    pub fn charge(Record { kind, body, .. }: Record<'_>, parcel_len: usize) -> Charge {
        match kind {
            kind::ID_VALUE => Charge::ID_BY_VALUE,
            kind::ID_BYTES => Charge::id_by_pointer(body.len()),
            kind::NOTICE => Charge::SEND_REQUEST,
            kind::LETTER => Charge::message(parcel_len + body.len()),
            kind::EAGER => Charge::offer(body.len()),
            _ => Charge::offer(0),
        }
    }

    #[inline]
    pub fn encode(self, scratch: &'a mut Scratch) -> Record<'a> {
        let mut written = |numbers: &[u64]| {
            scratch.iter_mut().zip(numbers).for_each(|(slot, &number)| slot.set(number));
            size_of_val(numbers)
        };
        let buffer = |at: Remote, size| [size, at.address, at.key.id, at.key.token];
        let (kind, word, len) = match self {
            Self::Offer { serial, tag, terms } => {
                let word = pair(tag.cast_unsigned(), serial);
                match terms {
                    Terms::Receive(at, size) => (kind::RECEIVE, word, written(&buffer(at, size))),
                    Terms::Send(at, size) => (kind::SEND, word, written(&buffer(at, size))),
                    Terms::Eager(body) => return Record { kind: kind::EAGER, word, body },
                    Terms::Notice(size) => (kind::NOTICE, word, written(&[size])),
                }
            }
            Self::Fin { serial, succeeded } => (kind::FIN, pair(succeeded.into(), serial), 0),
            Self::Credit(count) => (kind::CREDIT, count.into(), 0),
            Self::Starved => (kind::STARVED, 0, 0),
            Self::Room { lane, total } => (kind::ROOM, lane as u64, written(&[total])),
            Self::NeedRoom { lane, used, bytes } => {
                (kind::NEED_ROOM, lane as u64, written(&[used, bytes]))
            }
            Self::Farewell { unpaid } => (kind::FAREWELL, unpaid, 0),
            Self::Chunk { total, bytes } => {
                return Record { kind: kind::CHUNK, word: total, body: bytes };
            }
            Self::Letter(body) => return Record { kind: kind::LETTER, word: 0, body },
            Self::Contribution { label, bytes } => {
                return Record { kind: kind::CONTRIBUTION, word: label.0, body: bytes };
            }
            Self::Notice(Notice::Breakdown(Breakdown { group, from, culprit, is_mismatch })) => {
                (kind::BREAKDOWN, group, written(&[from, culprit.into(), is_mismatch.into()]))
            }
            Self::Notice(Notice::Inquiry(Inquiry { group, number, signature, received })) => {
                (kind::INQUIRY, group, written(&[number, signature, received]))
            }
            Self::Joined { group, count } => (kind::JOINED, group, written(&[count])),
            Self::Atomic { id, body } => return Record { kind: kind::ATOMIC, word: id, body },
            Self::Answer(Ok(value)) => (kind::ANSWER, value, 0),
            Self::Answer(Err(refusal)) => (kind::REFUSAL, refusal as u64, 0),
        };
        Record { kind, word, body: scratch.as_bytes()[..len].into() }
    }

    #[inline]
    pub fn decode(Record { kind, word, body }: Record<'a>) -> Result<Self, Fault> {
        let (high, low) = ((word >> 32) as u32, word as u32);
        let offer = |terms| Self::Offer { serial: low, tag: high.cast_signed(), terms };
        let buffer = |terms: fn(Remote, u64) -> Terms<'a>| {
            let [size, address, id, token] = numbers(body)?;
            Ok::<_, Fault>(offer(terms(Remote { address, key: Key { id, token } }, size)))
        };
        let lane = || Lane::ALL.get(low as usize).ok_or(Fault::Protocol("there is no such lane"));
        Ok(match kind {
            kind::RECEIVE => buffer(Terms::Receive)?,
            kind::SEND => buffer(Terms::Send)?,
            kind::EAGER => offer(Terms::Eager(body)),
            kind::NOTICE => offer(Terms::Notice(numbers::<1>(body)?[0])),
            kind::FIN => Self::Fin { serial: low, succeeded: high != 0 },
            kind::CREDIT => Self::Credit(low),
            kind::STARVED => Self::Starved,
            kind::ROOM => Self::Room { lane: *lane()?, total: numbers::<1>(body)?[0] },
            kind::NEED_ROOM => {
                let [used, bytes] = numbers(body)?;
                Self::NeedRoom { lane: *lane()?, used, bytes }
            }
            kind::FAREWELL => Self::Farewell { unpaid: word },
            kind::CHUNK => Self::Chunk { total: word, bytes: body },
            kind::LETTER => Self::Letter(body),
            kind::CONTRIBUTION => Self::Contribution { label: Label(word), bytes: body },
            kind::BREAKDOWN => {
                let [from, culprit, is_mismatch] = numbers(body)?;
                let (culprit, is_mismatch) = (culprit as u32, is_mismatch != 0);
                Self::Notice(Notice::Breakdown(Breakdown {
                    group: word,
                    from,
                    culprit,
                    is_mismatch,
                }))
            }
            kind::INQUIRY => {
                let [number, signature, received] = numbers(body)?;
                Self::Notice(Notice::Inquiry(Inquiry { group: word, number, signature, received }))
            }
            kind::JOINED => Self::Joined { group: word, count: numbers::<1>(body)?[0] },
            kind::ATOMIC => Self::Atomic { id: word, body },
            kind::ANSWER => Self::Answer(Ok(word)),
            kind::REFUSAL => {
                Self::Answer(Err(Refusal::from_code(low as u8)
                    .ok_or(Fault::Protocol("a refusal has no reason"))?))
            }
            _ => return Err(Fault::Protocol("a record is of an unknown kind")),
        })
    }
}
