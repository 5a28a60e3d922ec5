//! What ranks say to each other.
//!
//! A change here needs a new [`WIRE_VERSION`](crate::WIRE_VERSION).

use std::collections::VecDeque;

use zerocopy::IntoBytes;
use zerocopy::little_endian::U64;

use super::collective::{Failure, Inquiry, Label, Notice};
use super::flow::{Charge, Lane};
use super::id::Id;
use crate::error::Fault;
use crate::memory::{Key, Remote};
use crate::rma::{self, Data, Operation, OwnedOperation};
use crate::sys::bytes::Source;

/// The meaning of an [`rma::Message`].
#[derive(Clone, Copy)]
pub enum Message<'a> {
    /// The remote id of a put, a get or an atomic.
    Id(Id<'a>),
    /// The sender's request `serial` offers a buffer, or asks for one.
    Offer { serial: u32, tag: i32, terms: Terms<'a> },
    /// Ends the receiver's request `serial`.
    Fin { serial: u32, succeeded: bool },
    /// What `photon_send` sends. Its caller keeps the bytes until the request completes.
    TwoSided(Source<'static>),
    /// This many more of the receiver's events have been probed.
    Credit(u64),
    /// The sender has events to send and no credit.
    NeedCredit,
    /// The receiver may use so many bytes of a lane, counted from the start.
    Room { lane: Lane, total: u64 },
    /// The sender has `used` so much of a lane, and has no room for its next so many `bytes`.
    NeedRoom { lane: Lane, used: u64, bytes: u64 },
    /// The sender's next contribution to a communicator's collectives.
    Contribution { label: Label, bytes: Source<'a> },
    /// A communicator has failed, or one of its collectives is late.
    Notice(Notice),
    /// The sender is leaving, and has joined so many of a communicator's collectives.
    Joined { group: u64, count: u64 },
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
    SendRequest(u64),
}

pub const ID_BY_VALUE: u8 = 0;
const ID_BY_POINTER: u8 = 1;
const SEND_REQUEST: u8 = 2;
const TWO_SIDED: u8 = 3;
const RECEIVE_BUFFER: u8 = 4;
const SEND_BUFFER: u8 = 5;
const EAGER: u8 = 6;
const FIN: u8 = 7;
const CREDIT: u8 = 8;
const NEED_CREDIT: u8 = 9;
const ROOM: u8 = 10;
const NEED_ROOM: u8 = 11;
const CONTRIBUTION: u8 = 12;
const FAILURE: u8 = 13;
const INQUIRY: u8 = 14;
const JOINED: u8 = 15;

/// Room for a body that a message does not point to.
pub type Scratch = [U64; 4];

/// What an id, an offer or a two-sided message is charged, by its `kind` and its body's length.
#[inline(always)]
pub fn charge_of(kind: u8, len: usize) -> Charge {
    match kind {
        ID_BY_VALUE => Charge::ID_BY_VALUE,
        ID_BY_POINTER => Charge::id_by_pointer(len),
        SEND_REQUEST => Charge::SEND_REQUEST,
        TWO_SIDED => Charge::message(len),
        EAGER => Charge::offer(len),
        _ => Charge::offer(0),
    }
}

#[inline(always)]
fn pair(high: u32, low: u32) -> u64 {
    u64::from(high) << 32 | u64::from(low)
}

fn numbers<const N: usize>(body: Source<'_>) -> Result<[u64; N], Fault> {
    let numbers = body.read::<[U64; N]>().ok_or(Fault::Protocol("a message has the wrong length"));
    Ok(numbers?.map(U64::get))
}

impl<'a> Message<'a> {
    /// See [`charge_of`].
    #[inline(always)]
    pub fn charge(self) -> Charge {
        let scratch = &mut Scratch::default();
        let message = self.encode(scratch);
        charge_of(message.kind, message.body.bytes().len())
    }

    #[inline(always)]
    pub fn encode(self, scratch: &'a mut Scratch) -> rma::Message<'a> {
        let mut body = |numbers: &[u64]| {
            scratch.iter_mut().zip(numbers).for_each(|(slot, &number)| slot.set(number));
            size_of_val(numbers)
        };
        // Only what completes here before it has arrived needs a flush to wait for it.
        let message = |kind, word, body| rma::Message {
            kind,
            word,
            body,
            is_flushed: kind <= TWO_SIDED,
            is_overdue: false,
        };
        let buffer = |at: Remote, size| [size, at.address, at.key.id, at.key.token];
        let (kind, word, len) = match self {
            Self::Id(Id::Value(value)) => return message(ID_BY_VALUE, value, Data::EMPTY),
            Self::Id(Id::Bytes(bytes)) => return message(ID_BY_POINTER, 0, Data::Transient(bytes)),
            Self::TwoSided(bytes) => return message(TWO_SIDED, 0, Data::Stable(bytes)),
            Self::Contribution { label, bytes } => {
                return message(CONTRIBUTION, label.0, Data::Transient(bytes));
            }
            Self::Offer { serial, tag, terms } => {
                let word = pair(tag.cast_unsigned(), serial);
                match terms {
                    Terms::Receive(at, size) => (RECEIVE_BUFFER, word, body(&buffer(at, size))),
                    Terms::Send(at, size) => (SEND_BUFFER, word, body(&buffer(at, size))),
                    Terms::Eager(bytes) => return message(EAGER, word, Data::Transient(bytes)),
                    Terms::SendRequest(size) => (SEND_REQUEST, word, body(&[size])),
                }
            }
            Self::Fin { serial, succeeded } => (FIN, pair(succeeded.into(), serial), 0),
            Self::Credit(count) => (CREDIT, count, 0),
            Self::NeedCredit => (NEED_CREDIT, 0, 0),
            Self::Room { lane, total } => (ROOM, lane as u64, body(&[total])),
            Self::NeedRoom { lane, used, bytes } => (NEED_ROOM, lane as u64, body(&[used, bytes])),
            Self::Notice(Notice::Failure(Failure { group, from, culprit, is_mismatch })) => {
                (FAILURE, group, body(&[from, culprit.into(), is_mismatch.into()]))
            }
            Self::Notice(Notice::Inquiry(Inquiry { group, number, signature, received })) => {
                (INQUIRY, group, body(&[number, signature, received]))
            }
            Self::Joined { group, count } => (JOINED, group, body(&[count])),
        };
        message(kind, word, Data::Transient(scratch.as_bytes()[..len].into()))
    }

    /// The operation that sends it, in a form that can wait.
    pub fn to_operation(self) -> Result<OwnedOperation, Fault> {
        Operation::from(self.encode(&mut Scratch::default())).into_owned()
    }

    /// The opposite of [`encode`](Self::encode), but that a two-sided message gets no bytes.
    #[inline]
    pub fn decode(kind: u8, word: u64, body: Source<'a>) -> Result<Self, Fault> {
        let (high, low) = ((word >> 32) as u32, word as u32);
        let offer = |terms| Self::Offer { serial: low, tag: high.cast_signed(), terms };
        let buffer = |terms: fn(Remote, u64) -> Terms<'a>| {
            let [size, address, id, token] = numbers(body)?;
            Ok::<_, Fault>(offer(terms(Remote { address, key: Key { id, token } }, size)))
        };
        let lane = || Lane::ALL.get(low as usize).ok_or(Fault::Protocol("there is no such lane"));
        Ok(match kind {
            ID_BY_VALUE => Self::Id(Id::Value(word)),
            ID_BY_POINTER if !body.is_empty() => Self::Id(Id::Bytes(body)),
            RECEIVE_BUFFER => buffer(Terms::Receive)?,
            SEND_BUFFER => buffer(Terms::Send)?,
            EAGER => offer(Terms::Eager(body)),
            SEND_REQUEST => offer(Terms::SendRequest(numbers::<1>(body)?[0])),
            FIN => Self::Fin { serial: low, succeeded: high != 0 },
            TWO_SIDED => Self::TwoSided(Source::EMPTY),
            CREDIT => Self::Credit(word),
            NEED_CREDIT => Self::NeedCredit,
            ROOM => Self::Room { lane: *lane()?, total: numbers::<1>(body)?[0] },
            NEED_ROOM => {
                let [used, bytes] = numbers(body)?;
                Self::NeedRoom { lane: *lane()?, used, bytes }
            }
            CONTRIBUTION => Self::Contribution { label: Label(word), bytes: body },
            FAILURE => {
                let [from, culprit, is_mismatch] = numbers(body)?;
                let (culprit, is_mismatch) = (culprit as u32, is_mismatch != 0);
                Self::Notice(Notice::Failure(Failure { group: word, from, culprit, is_mismatch }))
            }
            INQUIRY => {
                let [number, signature, received] = numbers(body)?;
                Self::Notice(Notice::Inquiry(Inquiry { group: word, number, signature, received }))
            }
            JOINED => Self::Joined { group: word, count: numbers::<1>(body)?[0] },
            _ => return Err(Fault::Protocol("a message is of an unknown kind")),
        })
    }
}

/// FINs and flow control, which become due while the link cannot be posted to.
#[derive(Default)]
pub struct Outbox {
    messages: VecDeque<Message<'static>>,
    /// It has messages, or some event that was held back may be able to go.
    pub is_due: bool,
}

impl Outbox {
    /// Makes sure that so many FINs can be pushed, whatever memory is left by then.
    pub fn reserve(&mut self, fins: usize) -> Result<(), Fault> {
        const FOR_FLOW_CONTROL: usize = 8;
        self.messages.try_reserve(fins + FOR_FLOW_CONTROL).map_err(|_| Fault::Exhausted)
    }

    pub fn push(&mut self, message: Message<'static>) {
        self.messages.push_back(message);
        self.is_due = true;
    }

    /// Takes the oldest message.
    pub fn pop(&mut self) -> Option<Message<'static>> {
        self.messages.pop_front()
    }

    /// Undoes a [`pop`](Self::pop).
    pub fn put_back(&mut self, message: Message<'static>) {
        self.messages.push_front(message);
        self.is_due = true;
    }
}
