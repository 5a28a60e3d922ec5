//! One end of a connection through an adapter.

use std::ffi::CStr;
use std::mem;
use std::sync::Arc;

use super::frame::{Flags, Frame};
use super::incoming::Incoming;
use super::mailbox::Ticket;
use super::outgoing::Outgoing;
use super::relay::Relay;
use super::send_queue::SendQueue;
use super::{Event, Lease, Rdma, UNANSWERED};
use crate::error::{Fault, PinFailure, Refusal};
use crate::log;
use crate::memory::{Extent, Loan, Permission};
use crate::sys::bytes::Source;
use crate::transport::{
    Admission, AnyTripwire, Link, Operation, Record, Sink, Transport, Tripwire,
};

pub struct RdmaLink {
    outgoing: Outgoing,
    incoming: Incoming,
    relay: Relay,
    /// Declared after the queue, which must stop before the pins of its work are let go.
    lease: Lease,
    /// The engine has polled it.
    heard: bool,
}

/// The sink of a link on trial, which has nothing to report.
struct Nobody;

impl Sink for Nobody {
    fn received(&mut self, _: &Record<'_>) -> Result<(), Fault> {
        Err(Fault::Protocol("it sent a record before the link was made"))
    }

    fn finished(&mut self, _: Result<(), Refusal>) {}

    fn lost(&mut self, _: Refusal) {}
}

/// The parts of a link that the peer's frames act on.
struct Reader<'a> {
    outgoing: &'a mut Outgoing,
    incoming: &'a mut Incoming,
    relay: &'a mut Relay,
    hub: &'a Rdma,
    sink: &'a mut dyn Sink,
}

impl Reader<'_> {
    /// Takes the next frame, unless it must wait for a relayed transfer. Says whether it did.
    fn take(&mut self, frame: &Frame<'_>) -> Result<bool, Fault> {
        // A record must not be seen before the gets ahead of it have ended.
        if !frame.header.has(Flags::GET) && self.relay.oldest_delivery().is_some() {
            return Ok(false);
        }
        self.outgoing.hear(&frame.header, self.sink)?;
        // The frame may use the memory that a get, which it has just acknowledged, is to fill.
        self.outgoing.report(self.sink);
        let Self { relay, incoming, hub, .. } = self;
        let queue = &mut self.outgoing.queue;
        if frame.header.has(Flags::GET) {
            let outcome = relay.deliver(frame, incoming.owed.applied(), hub, queue)?;
            let Some(outcome) = outcome else { return Ok(false) };
            incoming.owed.limit = relay.oldest_delivery();
            incoming.note(outcome);
        } else if frame.header.has(Flags::PUT) {
            let outcome = relay.land(frame, incoming.refusal(), hub, queue)?;
            let Some(outcome) = outcome else { return Ok(false) };
            incoming.note(outcome);
        }
        self.incoming.take(frame, self.hub.registry, self.sink).map(|()| true)
    }

    fn take_new(&mut self, bytes: Source<'_>) -> Result<(), Fault> {
        let frame = Frame::parse(bytes)?;
        if self.incoming.is_next(&frame, bytes)? {
            match self.take(&frame)? {
                true => self.take_kept()?,
                false => self.incoming.put_off(bytes.to_vec()),
            }
        } else if frame.header.has(Flags::PUT) {
            self.relay.fetch(&frame, self.hub, &mut self.outgoing.queue)?;
        }
        Ok(())
    }

    fn take_kept(&mut self) -> Result<(), Fault> {
        while let Some(kept) = self.incoming.next_kept() {
            if !self.take(&Frame::parse(Source::from(&kept[..]))?)? {
                self.incoming.put_off(kept);
                break;
            }
        }
        Ok(())
    }
}

impl RdmaLink {
    /// `ticket` is what the peer gave us.
    pub fn new(lease: Lease, queue: SendQueue, ticket: Ticket) -> Self {
        let outgoing = Outgoing::new(queue, ticket);
        Self {
            outgoing,
            incoming: Incoming::default(),
            relay: Relay::default(),
            lease,
            heard: false,
        }
    }

    pub fn path(&self) -> String {
        self.outgoing.queue.path()
    }

    pub fn mark_proven(&mut self) {
        self.outgoing.queue.mark_proven();
    }

    pub fn lend(&mut self, extent: Extent, permission: Permission) -> Result<Loan, PinFailure> {
        self.outgoing.queue.lend(extent, permission)
    }

    /// Sends an empty frame, which fails if the queue has failed without a word.
    pub fn test_queue(&mut self) {
        self.outgoing.doubt();
        self.flush();
    }

    /// Whether a poll would find anything of the adapter's.
    pub fn has_mail(&self) -> bool {
        self.lease.mailbox.is_tripped() || self.lease.mail.failure.is_some()
    }

    /// Says, once, that a poll has found the pending loan in effect.
    pub fn take_lent(&mut self) -> bool {
        mem::take(&mut self.lease.mail.lent)
    }

    /// Says whether the path is known to work. The end that `dialed` sends a frame to find out, and
    /// the other answers that frame and takes none after it.
    pub fn try_path(&mut self, dialed: bool) -> Result<bool, Fault> {
        self.lease.catch_up();
        if dialed {
            self.outgoing.flush();
            self.take_mail(usize::MAX, &mut Nobody)?;
            return Ok(self.outgoing.was_answered());
        }
        self.take_mail(usize::from(!self.incoming.has_begun()), &mut Nobody)?;
        Ok(self.incoming.has_begun() && self.outgoing.queue.has_reached(1))
    }

    /// Stages and posts what may go now, and says whether that was anything. A failure waits in
    /// the mail, behind what the peer had sent.
    fn send(&mut self) -> bool {
        if self.lease.mail.failure.is_some() {
            return false;
        }
        let mut moved = false;
        loop {
            let staged = self.outgoing.stage(&mut self.incoming.owed, &self.lease);
            let was_full = !self.outgoing.queue.has_room();
            match staged.and_then(|has_more| Ok((has_more, self.outgoing.queue.post()?))) {
                Ok((true, _)) => moved = true,
                // Work that is done once taken makes room, and no event will say so.
                Ok((_, true)) if was_full && self.outgoing.queue.has_room() => moved = true,
                Ok((_, took)) => return moved || took,
                Err(fault) => {
                    self.lease.mail.fail(fault);
                    return true;
                }
            }
        }
    }

    /// Acts on the collected mail, with at `most` so many frames. Says whether anything moved.
    fn take_mail(&mut self, most: usize, sink: &mut dyn Sink) -> Result<bool, Fault> {
        let done = mem::take(&mut self.lease.mail.done);
        self.outgoing.queue.retire(done);
        self.relay.retire(&self.outgoing.queue);
        self.incoming.owed.limit = self.relay.oldest_delivery();
        let count = self.lease.mail.arrivals.len().min(most);
        let Self { outgoing, incoming, relay, lease, .. } = self;
        let mut reader = Reader { outgoing, incoming, relay, hub: &lease.hub, sink };
        let taken = reader
            .take_kept()
            .and_then(|()| lease.frames().take(count).try_for_each(|bytes| reader.take_new(bytes)));
        lease.give_back(count);
        outgoing.report(sink);
        taken?;
        match self.lease.mail.failure {
            Some(fault) => Err(fault),
            None => Ok(self.send() || done != 0 || count > 0),
        }
    }
}

/// The link's operations are about to be reported as failed, and the application may then reuse
/// their memory.
impl Drop for RdmaLink {
    fn drop(&mut self) {
        let hub = &self.lease.hub;
        if self.outgoing.has_direct_transfers()
            && let Err(fault) = self.outgoing.queue.cancel(&|| hub.catch_up())
        {
            hub.sort(Event::Broken(fault));
        }
    }
}

impl Link for RdmaLink {
    fn submit(&mut self, operation: &Operation<'_>) -> Result<Admission, Refusal> {
        let admission =
            self.outgoing.accept(operation, &mut self.incoming.owed, &self.lease.hub)?;
        if admission != Admission::Full || self.outgoing.queue.has_staged() {
            self.send();
        }
        Ok(admission)
    }

    fn poll(&mut self, sink: &mut dyn Sink) -> Result<bool, Fault> {
        if !mem::replace(&mut self.heard, true) {
            self.lease.mark_heard();
        }
        self.lease.collect();
        if self.lease.mail.failure.is_some() {
            self.lease.catch_up();
        }
        self.take_mail(usize::MAX, sink).inspect_err(|&fault| {
            // A fault has no room for the addresses, which are what shows a wrong route.
            if fault == UNANSWERED {
                let peer = self.lease.ticket.queue().peer();
                log!(Warn, "nothing reaches rank {peer} {}: {fault}", self.path());
            }
        })
    }

    fn apply_arrivals(&mut self) {
        self.lease.collect();
        self.incoming.copy_ahead(self.lease.frames(), self.lease.hub.registry);
        self.lease.remind();
    }

    fn flush(&mut self) -> bool {
        let flushed = self.outgoing.flush();
        self.send();
        flushed
    }

    fn part(&mut self) {
        self.outgoing.part();
    }

    fn is_busy(&self) -> bool {
        let mail = &self.lease.mail;
        self.outgoing.queue.has_staged()
            || mail.failure.is_some()
            || !mail.arrivals.is_empty()
            || self.relay.awaits_room()
    }

    fn set_watched(&mut self, _: bool) {}

    fn tripwire(&self) -> Option<AnyTripwire> {
        Some(AnyTripwire::Other(Arc::clone(&self.lease.mailbox) as _))
    }

    fn name(&self) -> &'static CStr {
        self.lease.hub.adapter.kind().c_name()
    }
}
