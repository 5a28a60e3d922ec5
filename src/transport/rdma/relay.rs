//! Transfers that their target carries out.
//!
//! Not every adapter can be trusted with a key that is wrong, or released in the middle of a copy.
//! So the initiator pins its own end for that one transfer and sends an [`Order`]. The target
//! checks the key as for a packed put, and keeps the registration open while it reads or writes.

use std::sync::Arc;

use zerocopy::little_endian::U64;
use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::Rdma;
use super::adapter::{Action, Target};
use super::frame::{Flags, Frame};
use super::send_queue::SendQueue;
use crate::error::{Fault, Refusal};
use crate::memory::{Access, Extent, Pin, Rights};
use crate::sys::bytes::{Destination, Source};

/// The initiator's end of a transfer, as its adapter names it. It is the data of its message.
#[derive(Clone, Copy, Default, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Order {
    pub address: U64,
    pub key: U64,
    pub len: U64,
}

impl Order {
    fn parse(data: Source<'_>) -> Result<Self, Fault> {
        let mut order = Self::default();
        if data.len() == size_of::<Self>() {
            Destination::from(order.as_mut_bytes()).copy_from(data);
        }
        let is_sound = order.len > 0 && Extent::new(order.address.get(), order.len.get()).is_ok();
        is_sound.then_some(order).ok_or(Fault::Protocol("it ordered a malformed transfer"))
    }
}

/// An order that is being carried out.
struct Errand {
    action: fn(Target) -> Action,
    /// What is still to be staged of either end.
    ours: Source<'static>,
    theirs: Target,
    /// The send queue's mark after the latest piece.
    mark: u64,
    pin: Arc<Pin>,
    _access: Access<'static>,
}

impl Errand {
    fn begin(frame: &Frame<'_>, order: Order, hub: &Rdma) -> Result<Self, Refusal> {
        let write = frame.header.has(Flags::PUT);
        let access = hub.registry.open(frame.header.remote(), order.len.get())?;
        let ours = if write { access.destination()?.as_source() } else { access.source()? };
        // SAFETY: the errand keeps the access, and outlives its work in the send queue.
        let ours = unsafe { Source::new(ours.address(), ours.len()) };
        let pin = hub.pin(ours, Rights { write, remote: false }).map_err(|_| Refusal::Protected)?;
        let theirs = Target { address: order.address.get(), key: order.key.get() };
        let action = if write { Action::Read } else { Action::Write };
        Ok(Self { action, ours, theirs, mark: 0, pin, _access: access })
    }

    /// Says whether all has landed. One piece moves at a time, so that the last lands last.
    fn advance(&mut self, queue: &mut SendQueue) -> bool {
        if !self.ours.is_empty() && queue.has_reached(self.mark) && queue.has_room() {
            let (piece, rest) =
                self.ours.split(self.ours.len().min(queue.capacity.longest_transfer));
            self.mark = queue.stage((self.action)(self.theirs), piece, Some(self.pin.local_key));
            queue.signal();
            self.theirs.address += piece.len() as u64;
            self.ours = rest;
        }
        self.ours.is_empty() && queue.has_reached(self.mark)
    }
}

/// Carries out one peer's orders, one at a time.
#[derive(Default)]
pub struct Relay(Option<Errand>);

impl Relay {
    /// Whether an order has a piece to stage, and needs nothing for that but room.
    pub fn awaits_room(&self, queue: &SendQueue) -> bool {
        self.0.as_ref().is_some_and(|errand| queue.has_reached(errand.mark))
    }

    /// Begins or goes on with the order in `frame`. It must be shown that frame again until it
    /// gives the outcome.
    pub fn carry_out(
        &mut self,
        frame: &Frame<'_>,
        hub: &Rdma,
        queue: &mut SendQueue,
    ) -> Result<Option<Result<(), Refusal>>, Fault> {
        if self.0.is_none() {
            match Errand::begin(frame, Order::parse(frame.data)?, hub) {
                Ok(errand) => self.0 = Some(errand),
                Err(refusal) => return Ok(Some(Err(refusal))),
            }
        }
        Ok(self.0.take_if(|errand| errand.advance(queue)).map(|_| Ok(())))
    }
}
