//! Where whoever polls the adapter leaves one link's events.
//!
//! Nothing here allocates under the lock, so that an allocator's hook may poll.

use std::collections::VecDeque;
use std::mem;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use super::adapter::{DEEPEST_QUEUE, QueueId};
use crate::Rank;
use crate::error::Fault;
use crate::memory::Pin;
use crate::sys::lock::Lock;
use crate::transport::Tripwire;

/// A receive buffer with a frame in it.
#[derive(Clone, Copy)]
pub struct Arrival {
    pub index: u16,
    pub len: u16,
}

/// A link's events.
pub struct Mail {
    /// There is room for every receive buffer.
    pub arrivals: VecDeque<Arrival>,
    /// A bit for each slot whose work has succeeded.
    pub done: u128,
    /// The pending loan has taken effect.
    pub lent: bool,
    pub failure: Option<Fault>,
}

impl Mail {
    pub fn with_room_for(buffers: usize) -> Self {
        Self { arrivals: VecDeque::with_capacity(buffers), done: 0, lent: false, failure: None }
    }

    pub fn fail(&mut self, fault: Fault) {
        self.failure.get_or_insert(fault);
    }
}

/// Admits frames to one link: a random half above the id of its queue.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Ticket(pub u64);

impl Ticket {
    pub fn queue(self) -> QueueId {
        QueueId(self.0 as u32)
    }
}

struct Tenancy {
    ticket: Option<Ticket>,
    generation: u32,
    mail: Mail,
    /// The pin that the work in each slot is using. Unregistering waits for these, so they are
    /// released by whoever polls the adapter, without the link's help.
    pins: Box<[Option<Arc<Pin>>]>,
}

/// One peer's. A link that fails its trial makes way for another.
pub struct Mailbox {
    has_mail: AtomicBool,
    tenancy: Lock<Tenancy>,
}

impl Mailbox {
    pub fn new(buffers: usize) -> Self {
        let (mail, pins) = (Mail::with_room_for(buffers), vec![None; DEEPEST_QUEUE].into());
        let tenancy = Tenancy { ticket: None, generation: 0, mail, pins };
        Self { has_mail: AtomicBool::new(false), tenancy: Lock::new(tenancy) }
    }

    /// Lets the box to a new link, unless another has it.
    pub fn open(&self, peer: Rank, random: u32) -> Option<Ticket> {
        let tenancy = &mut *self.tenancy.lock();
        tenancy.generation += 1;
        let id = QueueId::new(peer, tenancy.generation);
        let ticket = Ticket(u64::from(random) << u32::BITS | u64::from(id.0));
        tenancy.ticket.is_none().then(|| *tenancy.ticket.insert(ticket))
    }

    /// Ends the tenancy, and adds the last of the mail to `taken`. The queue must have stopped.
    pub fn close(&self, taken: &mut Mail) {
        for slot in 0..DEEPEST_QUEUE {
            let _dropped_after_unlocking = self.tenancy.lock().pins[slot].take();
        }
        self.tenancy.lock().ticket = None;
        self.collect(taken);
    }

    /// Keeps `pin` until the work in `slot`, which is signalled and not yet posted, is done.
    pub fn keep_pin(&self, slot: u8, pin: Arc<Pin>) {
        self.tenancy.lock().pins[usize::from(slot)] = Some(pin);
    }

    /// Notes that the work in a `slot` is done, if the tenant has that `queue`. Says whether so.
    pub fn deliver_done(&self, queue: QueueId, slot: u8) -> bool {
        let mut tenancy = self.tenancy.lock();
        if tenancy.ticket.is_none_or(|ticket| ticket.queue() != queue) {
            return false;
        }
        tenancy.mail.done |= 1 << slot;
        self.has_mail.store(true, Relaxed);
        let _dropped_after_unlocking = tenancy.pins[usize::from(slot)].take();
        drop(tenancy);
        true
    }

    /// Has `write` add to the mail, if the box has a tenant and it `is_addressee`. Says whether so.
    pub fn deliver(
        &self,
        is_addressee: impl FnOnce(Ticket) -> bool,
        write: impl FnOnce(&mut Mail),
    ) -> bool {
        let tenancy = &mut *self.tenancy.lock();
        let delivered = tenancy.ticket.is_some_and(is_addressee);
        if delivered {
            write(&mut tenancy.mail);
            self.has_mail.store(true, Relaxed);
        }
        delivered
    }

    /// Adds the mail to `taken`.
    pub fn collect(&self, taken: &mut Mail) {
        let mail = &mut self.tenancy.lock().mail;
        self.has_mail.store(false, Relaxed);
        taken.arrivals.extend(mail.arrivals.drain(..));
        taken.done |= mem::take(&mut mail.done);
        taken.lent |= mem::take(&mut mail.lent);
        taken.failure = taken.failure.or(mail.failure.take());
    }
}

impl Tripwire for Mailbox {
    fn is_tripped(&self) -> bool {
        self.has_mail.load(Relaxed)
    }
}
