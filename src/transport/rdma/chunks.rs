//! The initiator's side of a [relayed](super::relay) transfer: cutting it into chunks.

use super::Rdma;
use super::adapter::{Addressing, Capacity};
use super::bounce::{self, BounceBuffer, LONGEST_CHUNK};
use super::frame::Flags;
use super::message::next_piece;
use super::relay::Order;
use crate::error::PinFailure;
use crate::memory::Remote;
use crate::sys::bytes::Destination;
use crate::transport::{Local, OwnedRecord, Record};

/// The most bytes of bounce buffers that the transfers to one peer may have at once.
const MOST_IN_FLIGHT: usize = 8 * LONGEST_CHUNK;

/// A transfer that has chunks still to be ordered.
pub struct Relayed {
    /// What is left of our end, and where that goes or comes from.
    local: Local,
    remote: Remote,
    pub record: Option<OwnedRecord>,
}

/// A part of a transfer that the peer has been ordered to move.
pub struct Chunk {
    buffer: BounceBuffer,
    /// Where the data of a get belongs.
    destination: Option<Destination<'static>>,
    pub is_last: bool,
}

/// What the message for a chunk must say.
pub struct ChunkOrder {
    pub kind: Flags,
    pub remote: Remote,
    pub order: Order,
}

impl Relayed {
    pub fn new(local: Local, remote: Remote, record: Option<Record<'_>>) -> Self {
        Self { local, remote, record: record.map(OwnedRecord::from) }
    }

    pub fn is_put(&self) -> bool {
        matches!(self.local, Local::Put(_))
    }

    /// Cuts the next chunk off, unless too many bytes are `in_flight` for that.
    pub fn next_chunk(
        &mut self,
        in_flight: usize,
        capacity: &Capacity,
        hub: &Rdma,
    ) -> Result<Option<(Chunk, ChunkOrder)>, PinFailure> {
        let rest = self.local.bytes().len();
        let len = next_piece(rest, LONGEST_CHUNK.min(capacity.longest_transfer));
        if in_flight + bounce::size_for(len) > MOST_IN_FLIGHT {
            return Ok(None);
        }
        let buffer = hub.bounce_buffer(len)?;
        let (kind, destination) = match self.local.part(0, len) {
            Local::Put(source) => {
                buffer.bytes().copy_from(source);
                (Flags::PUT, None)
            }
            Local::Get(destination) => (Flags::GET, Some(destination)),
        };
        let is_by_offset = capacity.relay == Some(Addressing::Offset);
        let address = if is_by_offset { 0 } else { buffer.bytes().as_source().address() as u64 };
        let order = Order {
            address: address.into(),
            key: buffer.memory().remote_key().into(),
            len: (len as u64).into(),
            rest: (rest as u64).into(),
        };
        let order = ChunkOrder { kind, remote: self.remote, order };
        self.local = self.local.part(len, rest - len);
        self.remote.address = self.remote.address.wrapping_add(len as u64);
        Ok(Some((Chunk { buffer, destination, is_last: len == rest }, order)))
    }
}

impl Chunk {
    /// The size of its bounce buffer.
    pub fn size(&self) -> usize {
        self.buffer.memory().whole().len()
    }

    /// The peer has done with it. A get's data is copied out if the transfer `has_succeeded` so far.
    pub fn finish(self, has_succeeded: bool) {
        if let Some(destination) = self.destination.filter(|_| has_succeeded) {
            destination.land(self.buffer.bytes().as_source());
        }
        self.buffer.recycle();
    }
}
