//! Atomic changes to a peer's memory.
//!
//! A processor makes each one, never an adapter, so that they are atomic with each other whichever
//! way they came: the initiator's if it has the memory mapped, and otherwise the target's.

use zerocopy::little_endian::U64;
use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::id::Id;
use super::message::Message;
use super::peer::PeerState;
use super::queue::{Answer, Chunks, Queued, Then};
use super::requests::{Class, Request, RequestId};
use super::room::Lane;
use super::{Engine, Host};
use crate::Rank;
use crate::error::{Error, Fault, Refusal};
use crate::memory::{Key, Registry, Remote};
use crate::numeric::{Element, Operator};
use crate::sys::atomic;
use crate::sys::bytes::{Destination, Source};
use crate::transport::Link;

/// Operands up to this length travel in the record of their order.
const LONGEST_INLINE: usize = 128;

const WORD: usize = size_of::<u64>();

/// What an atomic does with its operands.
#[derive(Clone, Copy, Debug)]
pub enum Change {
    /// Combines each into an element of the target.
    Combine(Element, Operator),
    /// Replaces one 64-bit word with the second operand, if it equals the first.
    CompareAndSwap,
}

impl Change {
    /// The size of each element of the target and of them all, if these operands make sense.
    fn shape(self, address: u64, operands: usize) -> Result<(usize, usize), &'static str> {
        let (size, len) = match self {
            Self::Combine(element, operator)
                if element.can_be_atomic() && element.combiner(operator).is_some() =>
            {
                (element.size(), operands)
            }
            Self::CompareAndSwap if operands == 2 * WORD => (WORD, WORD),
            _ => return Err("needs real elements of at most 8 bytes"),
        };
        match () {
            () if !len.is_multiple_of(size) => Err("needs a whole number of elements"),
            () if !address.is_multiple_of(size as u64) => {
                Err("needs a remote address that is aligned for its type")
            }
            () => Ok((size, len)),
        }
    }

    /// Gives what the last element held before. The shape must have been checked.
    fn apply(self, operands: Source<'_>, target: Destination<'_>) -> u64 {
        let operand = |offset, size| {
            let mut bytes = [0; WORD];
            Destination::from(&mut bytes[..size]).copy_from(operands.part(offset, size));
            bytes
        };
        let Self::Combine(element, operator) = self else {
            let (expected, desired) = (operand(0, WORD), operand(WORD, WORD));
            return atomic::update(target, |word| {
                if *word == expected {
                    word.copy_from_slice(&desired);
                }
            });
        };
        let (size, combine) = (element.size(), element.combiner(operator).expect("it was checked"));
        (0..target.len()).step_by(size).fold(0, |_, offset| {
            let operand = operand(offset, size);
            atomic::update(target.part(offset, size), |element| combine(element, &operand[..size]))
        })
    }
}

/// The start of an atomic's record. A change here needs a new [`WIRE_VERSION`](crate::WIRE_VERSION).
#[derive(Default, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Order {
    address: U64,
    key: [U64; 2],
    element: u8,
    /// 0 stands for compare-and-swap.
    operator: u8,
    /// Whether the record's word is a remote id.
    has_id: u8,
}

impl Order {
    fn new(change: Change, Remote { address, key }: Remote, has_id: bool) -> Self {
        let (element, operator) = match change {
            Change::Combine(element, operator) => (element as u8, operator as u8),
            Change::CompareAndSwap => (0, 0),
        };
        Self {
            address: address.into(),
            key: [key.id.into(), key.token.into()],
            element,
            operator,
            has_id: has_id.into(),
        }
    }

    /// The order at the start of a record's body, and the rest.
    pub fn split_off(body: Source<'_>) -> Result<(Self, Source<'_>), Fault> {
        let mut order = Self::default();
        if body.len() < size_of::<Self>() {
            return Err(Fault::Protocol("an atomic's record is too short"));
        }
        let (bytes, rest) = body.split(size_of::<Self>());
        Destination::from(order.as_mut_bytes()).copy_from(bytes);
        Ok((order, rest))
    }

    pub fn has_id(&self) -> bool {
        self.has_id != 0
    }

    /// The atomic that it orders, and the length of its target.
    pub fn atomic<'a>(&self, operands: Source<'a>) -> Result<(Atomic<'a>, usize), Fault> {
        let malformed = Fault::Protocol("an atomic is malformed");
        let change = match (
            Element::from_code(self.element.into()),
            Operator::from_code(self.operator.into()),
        ) {
            (Some(element), Some(operator)) => Change::Combine(element, operator),
            _ if self.operator == 0 => Change::CompareAndSwap,
            _ => return Err(malformed),
        };
        let [id, token] = self.key.map(U64::get);
        let target = Remote { address: self.address.get(), key: Key { id, token } };
        let (_, len) = change.shape(target.address, operands.len()).map_err(|_| malformed)?;
        Ok((Atomic { change, operands, target }, len))
    }
}

/// One atomic, as a caller asks for it.
#[derive(Clone, Copy)]
pub struct Atomic<'a> {
    /// What it does.
    pub change: Change,
    /// They need no registration.
    pub operands: Source<'a>,
    /// Where it does it.
    pub target: Remote,
}

impl Atomic<'_> {
    /// Does it for a peer. Like the next two, it gives the last element's previous value.
    pub(super) fn carry_out(&self, len: usize, registry: &Registry) -> Result<u64, Refusal> {
        Ok(self.change.apply(self.operands, registry.open(self.target, len as u64)?.destination()?))
    }

    /// Does it now, if `link` can. The link must map the target.
    pub(super) fn try_mapped(
        &self,
        len: usize,
        link: &mut dyn Link,
    ) -> Result<Option<u64>, Refusal> {
        let mut previous = None;
        let mut apply =
            |target: Destination<'_>| previous = Some(self.change.apply(self.operands, target));
        link.try_mapped(self.target, len, &mut apply).map(|()| previous)
    }

    /// Does it now, if the target is mapped and nothing is ahead.
    fn try_directly(&self, state: &mut PeerState, len: usize) -> Result<Option<u64>, Error> {
        let is_first = state.books.pipeline.is_empty();
        let link = state.link().filter(|link| is_first && link.maps(self.target));
        let previous = link.map_or(Ok(None), |link| self.try_mapped(len, link));
        state.activity.in_place = matches!(previous, Ok(Some(_)));
        previous.map_err(|refusal| state.error(refusal))
    }

    /// The operation that asks the target to do it, and then to report `id`. `chunks` are the
    /// operands, if they do not fit in the record.
    fn order(&self, id: Option<u64>, chunks: Option<Chunks>, then: Then) -> Queued {
        let mut body = Order::new(self.change, self.target, id.is_some()).as_bytes().to_vec();
        if chunks.is_none() {
            self.operands.append_to(&mut body);
        }
        let message = Message::Atomic { id: id.unwrap_or(0), body: body[..].into() };
        let queued = Queued::record(message.encode(&mut Default::default()), then)
            .awaiting(Answer::Awaited(None));
        chunks.into_iter().fold(queued, Queued::after)
    }
}

impl<H: Host> Engine<H> {
    fn check_atomic(&self, peer: Rank, atomic: &Atomic<'_>) -> Result<usize, Error> {
        self.check_key(peer, atomic.target)?;
        let shape = atomic.change.shape(atomic.target.address, atomic.operands.len());
        shape.map(|(_, len)| len).map_err(Error::Atomic)
    }

    /// Posts an atomic that is not empty, with ids as for a put. As with a put, short operands
    /// are copied during the call.
    pub fn atomic_with_completion(
        &self,
        peer: Rank,
        atomic: Atomic<'static>,
        (local, remote): (Option<u64>, Option<u64>),
    ) -> Result<(), Error> {
        let len = self.check_atomic(peer, &atomic)?;
        let chunks = match len {
            ..=LONGEST_INLINE => None,
            _ if len <= self.limits.packed_len => Some(Chunks::copy_of(atomic.operands)?),
            _ => Some(Chunks::Borrowed(atomic.operands)),
        };
        let report = |spent| Then::Report { local: local.map(|id| Id::Value(id).into()), spent };
        let state = &mut *self.lock(peer);
        state.reopen()?;
        state.transport(&self.host)?;
        state.admit()?;
        state.books.pipeline.reserve(1, 0)?;
        if remote.is_some() {
            state.books.allowance.reserve(Lane::Ids, 1)?;
        }
        let is_done = atomic.try_directly(state, len)?.is_some();
        let books = &mut state.books;
        books.unfinished += 1;
        match remote.map(|id| Id::Value(id).record()) {
            Some(id) if is_done => {
                _ = books.allowance.hold(Lane::Ids, Queued::record(id, report(true)))
            }
            None if is_done => books.succeed(report(false)),
            Some(id) if !books.allowance.spend(id) => {
                let id = Queued::record(id, report(true)).blocked();
                let ticket = books.allowance.hold(Lane::Ids, id);
                books.pipeline.push(atomic.order(None, chunks, Then::Unblock(ticket)));
            }
            _ => books.pipeline.push(atomic.order(remote, chunks, report(remote.is_some()))),
        }
        state.follow_up();
        Ok(())
    }

    /// Posts an atomic on one 64-bit word. When its request completes, `previous` has what the
    /// word held before.
    pub fn fetch(
        &self,
        peer: Rank,
        atomic: Atomic<'_>,
        previous: Destination<'static>,
    ) -> Result<RequestId, Error> {
        let len = self.check_atomic(peer, &atomic)?;
        self.issue(peer, Request::awaiting(Class::Transfer, 0, len as u64), |state, serial| {
            state.transport(&self.host)?;
            state.books.pipeline.reserve(1, 0)?;
            match atomic.try_directly(state, len)? {
                Some(value) => {
                    previous.copy_from(value.to_ne_bytes()[..].into());
                    state.books.succeed(Then::Request(serial));
                }
                None => {
                    let order = atomic.order(None, None, Then::Request(serial));
                    state.books.pipeline.push(order.awaiting(Answer::Awaited(Some(previous))));
                }
            }
            state.follow_up();
            Ok(())
        })
    }
}
