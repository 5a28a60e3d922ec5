//! The target's side of a relayed transfer.
//!
//! Not every adapter can be trusted with a key that is wrong, or released in the middle of a copy.
//! So such an adapter only moves chunks between the two ends' [bounce buffers](super::bounce). The
//! initiator sends an [`Order`] for each chunk. The target checks the key and copies, as for a
//! packed put, and reads or writes the initiator's buffer.

use zerocopy::little_endian::U64;
use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::Rdma;
use super::adapter::{Action, Target};
use super::bounce::{BounceBuffer, LONGEST_CHUNK};
use super::frame::{Flags, Frame};
use super::send_queue::SendQueue;
use crate::error::{Fault, Refusal};
use crate::sys::bytes::{Destination, Source};

/// The initiator's bounce buffer, as its adapter names it. It is the data of its message.
#[derive(Clone, Copy, Default, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Order {
    pub address: U64,
    pub key: U64,
    pub len: U64,
    /// The length of this chunk and all that follow it. The key must cover them all, so that a
    /// transfer that overruns changes nothing.
    pub rest: U64,
}

impl Order {
    fn parse(data: Source<'_>, longest: usize) -> Result<Self, Fault> {
        let mut order = Self::default();
        if data.len() == size_of::<Self>() {
            Destination::from(order.as_mut_bytes()).copy_from(data);
        }
        let is_sound = (1..=order.rest.get().min(longest as u64)).contains(&order.len.get());
        is_sound.then_some(order).ok_or(Fault::Protocol("it ordered a malformed transfer"))
    }
}

/// The chunk of the order that is being carried out.
struct Moving {
    buffer: BounceBuffer,
    /// The send queue's mark after its read or write.
    mark: u64,
}

/// Carries out one peer's orders, one at a time.
#[derive(Default)]
pub struct Relay {
    moving: Option<Moving>,
    awaits_room: bool,
}

impl Relay {
    /// Whether an order needs nothing but room in the send queue.
    pub fn awaits_room(&self) -> bool {
        self.awaits_room
    }

    /// Begins or goes on with the order in `frame`. It must be shown that frame again until it
    /// gives the outcome.
    pub fn carry_out(
        &mut self,
        frame: &Frame<'_>,
        hub: &Rdma,
        queue: &mut SendQueue,
    ) -> Result<Option<Result<(), Refusal>>, Fault> {
        let order = Order::parse(frame.data, LONGEST_CHUNK.min(queue.capacity.longest_transfer))?;
        let (ours, rest, len) = (frame.header.remote(), order.rest.get(), order.len.get() as usize);
        let open = || hub.registry.open(ours, rest).map(|access| access.first(len));
        let is_put = frame.header.has(Flags::PUT);
        if let Some(Moving { buffer, .. }) = self.moving.take_if(|it| queue.has_reached(it.mark)) {
            let land = || {
                open()?.destination()?.land(buffer.bytes().as_source());
                Ok(())
            };
            let outcome = if is_put { land() } else { Ok(()) };
            buffer.recycle();
            return Ok(Some(outcome));
        }
        self.awaits_room = self.moving.is_none() && !queue.has_room();
        if self.moving.is_some() || self.awaits_room {
            return Ok(None);
        }
        let buffer = hub.bounce_buffer(len)?;
        let fill = || open()?.source().map(|source| buffer.bytes().copy_from(source));
        if !is_put && let Err(refusal) = fill() {
            buffer.recycle();
            return Ok(Some(Err(refusal)));
        }
        let theirs = Target { address: order.address.get(), key: order.key.get() };
        let action = if is_put { Action::Read(theirs) } else { Action::Write(theirs) };
        // SAFETY: the buffer is recycled only once this work is done, and otherwise stays mapped
        // until the adapter has stopped.
        let bytes = unsafe { Source::new(buffer.bytes().as_source().address(), len) };
        let mark = queue.stage(action, bytes, Some(buffer.memory().key()));
        queue.signal();
        self.moving = Some(Moving { buffer, mark });
        Ok(None)
    }
}
