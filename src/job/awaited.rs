//! What a call is waiting for, in words.

use std::fmt::{self, Display};

use super::{Class, Ledger, Queues, RequestId, Wanted};
use crate::Rank;

/// What a call waits or polls for.
#[derive(Clone, Copy)]
pub enum Awaited {
    Connection(Rank),
    Request(RequestId, Option<Class>),
    AnyRequest(Class),
    Offer(Rank, Wanted),
    AnyOffer(Option<Rank>),
    Message(Option<Rank>),
    SendRequest(i32),
    Event(Option<Rank>, Queues),
    /// With the rank whose contribution is next, if that is known.
    Collective(Option<Rank>),
    /// Room for a post that has no local id.
    Room(Rank),
    /// With a rank that has yet to confirm it.
    Flush(Option<Rank>),
    /// A change to the word at this address.
    Word(u64),
    /// The end of what was accepted, before this rank leaves.
    Departure(Option<Rank>),
}

impl Awaited {
    /// The rank that could end the wait, if it is any one.
    pub fn peer(self) -> Option<Rank> {
        match self {
            Self::Connection(peer) | Self::Room(peer) | Self::Offer(peer, _) => Some(peer),
            Self::Request(id, _) => Some(id.other_end()),
            Self::Event(peer, _) | Self::Collective(peer) => peer,
            Self::AnyOffer(peer) | Self::Message(peer) => peer,
            Self::Flush(peer) | Self::Departure(peer) => peer,
            Self::AnyRequest(_) | Self::SendRequest(_) | Self::Word(_) => None,
        }
    }
}

impl Display for Awaited {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        match *self {
            Self::Connection(_) => out.write_str("a connection"),
            Self::Request(id, Some(Class::Posted)) => write!(out, "the FIN of request {:#x}", id.0),
            Self::Request(id, _) => write!(out, "the end of request {:#x}", id.0),
            Self::AnyRequest(Class::Posted) => out.write_str("the FIN of any posted buffer"),
            Self::AnyRequest(Class::Transfer) => out.write_str("the end of any transfer"),
            Self::Offer(_, Wanted { ledger, tag, size }) => {
                let sort = if ledger == Ledger::Send { "send" } else { "receive" };
                write!(out, "a {sort} buffer with tag {tag}")?;
                size.iter().try_for_each(|size| write!(out, " and size {size}"))
            }
            Self::AnyOffer(_) => out.write_str("an offer"),
            Self::Message(_) => out.write_str("a message"),
            Self::SendRequest(tag) => write!(out, "a send request with tag {tag}"),
            Self::Event(_, Queues { remote: false, .. }) => out.write_str("a local id"),
            Self::Event(_, Queues { local: false, .. }) => out.write_str("a remote id"),
            Self::Event(..) => out.write_str("a local or a remote id"),
            Self::Collective(_) => out.write_str("a contribution to a collective"),
            Self::Room(_) => out.write_str("the end of earlier operations (cap.max_rd)"),
            Self::Word(address) => write!(out, "a change to the word at {address:#x}"),
            Self::Flush(_) => out.write_str("the confirmation of a flush"),
            Self::Departure(_) => out.write_str("the end of its operations, so that it can leave,"),
        }?;
        match self.peer() {
            Some(peer) => write!(out, " from rank {peer}"),
            None => out.write_str(" from any rank"),
        }
    }
}
