//! Flow control: what bounds the events that one rank holds from another until its program asks.
//!
//! There are two bounds. Each remote id, send request or message costs a *credit*, which comes back
//! once the event is probed. Each event that takes up memory also needs *room*, in bytes, which the
//! receiver grants as long as it holds less than `PHOTON_MAX_UNRECEIVED` and can get the memory.
//!
//! Without either, only the event waits. Its data goes ahead, so that no FIN or flush is held up.

mod receiver;
mod sender;

pub use self::receiver::Receiver;
pub use self::sender::{Sender, Shortage};

/// The room that each lane has before any is granted. It is small enough for the heap's reserve.
const INITIAL_ROOM: u64 = 128 << 10;

/// Each lane keeps its own order and waits on its own, so that a full one holds up no other.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Lane {
    /// Remote ids and send requests.
    Ids,
    Messages,
    /// Offers of buffers, and eager sends.
    Offers,
}

impl Lane {
    pub const ALL: [Self; 3] = [Self::Ids, Self::Messages, Self::Offers];

    /// Whether its events cost credits.
    #[inline(always)]
    pub fn needs_credit(self) -> bool {
        self != Self::Offers
    }
}

/// The memory that an event takes up at its receiver, bookkeeping included.
#[derive(Clone, Copy)]
pub struct Charge {
    pub lane: Lane,
    pub bytes: u64,
}

impl Charge {
    /// These are bounded by their number alone, which keeps the commonest put short.
    pub const ID_BY_VALUE: Self = Self { lane: Lane::Ids, bytes: 0 };
    pub const SEND_REQUEST: Self = Self { lane: Lane::Ids, ..Self::offer(0) };

    pub const fn id_by_pointer(len: usize) -> Self {
        Self { lane: Lane::Ids, bytes: 128 + len as u64 }
    }

    pub const fn message(len: usize) -> Self {
        Self { lane: Lane::Messages, bytes: 96 + len as u64 }
    }

    /// An offer that carries so many bytes of data.
    pub const fn offer(len: usize) -> Self {
        Self { lane: Lane::Offers, bytes: 256 + len as u64 }
    }
}
