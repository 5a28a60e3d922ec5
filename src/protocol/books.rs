//! Everything that is recorded about one peer, and how a link's reports change it.

use super::atomics::Order;
use super::credits::{Allowance, Debt};
use super::flush::Delivery;
use super::id::{Completion, Id};
use super::inbox::Inbox;
use super::message::Message;
use super::offers::{Ledger, Offers, Wanted};
use super::pipeline::{Pipeline, Queued, Then};
use super::requests::Requests;
use crate::error::{Error, Fault, Refusal};
use crate::fifo::Fifo;
use crate::memory::Registry;
use crate::sys::bytes::Source;
use crate::sys::heap;
use crate::transport::{Record, Sink};

pub struct Books {
    pub pipeline: Pipeline,
    pub allowance: Allowance,
    pub debt: Debt,
    pub delivery: Delivery,
    pub local_events: Fifo<Completion>,
    pub remote_events: Fifo<Completion>,
    /// Puts and gets with completion that have not ended.
    pub unfinished: u32,
    pub requests: Requests,
    pub offers: Offers,
    pub inbox: Inbox,
    pub said_farewell: bool,
    /// Why the latest connection that ended did so.
    pub end: Option<Fault>,
    /// Counts for the log: the requests ever made, those that are handles, and the failures.
    pub posted: u64,
    pub offers_taken: u64,
    pub failed: u64,
    /// For the peer's atomics.
    registry: &'static Registry,
}

impl Books {
    pub fn new(own_limit: u32, peer_limit: u32, registry: &'static Registry) -> Self {
        Self {
            pipeline: Pipeline::default(),
            allowance: Allowance::new(peer_limit),
            debt: Debt::new(own_limit),
            delivery: Delivery::default(),
            local_events: Fifo::default(),
            remote_events: Fifo::default(),
            unfinished: 0,
            requests: Requests::default(),
            offers: Offers::default(),
            inbox: Inbox::default(),
            said_farewell: false,
            end: None,
            posted: 0,
            offers_taken: 0,
            failed: 0,
            registry,
        }
    }

    /// The number of live requests of every kind.
    #[inline]
    pub fn live(&self) -> u32 {
        self.unfinished + self.local_events.len() as u32 + self.requests.live()
    }

    /// Makes sure that one more request can run to its end, whatever memory is left by then.
    #[inline]
    pub fn make_room_for_request(&mut self) -> Result<(), Error> {
        let ids = self.local_events.make_room_for(self.live() as usize + 1);
        // Many peers never hold an event back.
        let held = if self.allowance.holds_any() { self.allowance.reserve() } else { Ok(()) };
        if heap::is_short() || ids.and(held).is_err() { Err(Error::OutOfMemory) } else { Ok(()) }
    }

    /// Does what was to follow an operation that succeeded.
    #[inline(always)]
    pub fn succeed(&mut self, then: Then) {
        match then {
            Then::Report { local, .. } => {
                self.unfinished -= 1;
                if let Some(id) = local {
                    self.local_events.push(id);
                }
            }
            Then::Nothing | Then::Offered(_) => {}
            Then::Announce { local, remote } => self.announce(local, remote),
            Then::Unblock(ticket) => drop(self.allowance.unblock(ticket, true)),
            Then::Request(serial) => self.requests.end_transfer(serial, Ok(()), &mut self.pipeline),
            Then::Flush { spent, waiter } => self.end_flush(spent, waiter, Ok(())),
        }
    }

    #[inline(always)]
    pub fn start_quick_put(&mut self, local: Option<u64>) {
        self.unfinished += 1;
        self.pipeline
            .start(Then::Report { local: local.map(|id| Id::Value(id).into()), spent: true });
    }

    /// Makes sure that the ids of all gets can be held once their data has come.
    pub fn make_room_to_announce(&mut self) -> Result<(), Error> {
        self.allowance.reserve_for(self.unfinished as usize).map_err(|_| Error::OutOfMemory)
    }

    fn announce(&mut self, local: Option<Completion>, remote: Completion) {
        if self.allowance.reserve().is_err() {
            return self.fail(Then::Report { local, spent: false }, Fault::Exhausted);
        }
        let report = Then::Report { local, spent: true };
        self.allowance.hold(Queued::record(remote.id().record(), report), false);
    }

    /// Does what was to follow an operation that failed.
    #[cold]
    pub fn fail(&mut self, then: Then, fault: Fault) {
        let local = match then {
            Then::Nothing | Then::Offered(_) => return,
            Then::Report { local, spent } => {
                if spent {
                    self.allowance.refund();
                }
                local
            }
            Then::Flush { spent, waiter } => return self.end_flush(spent, waiter, Err(fault)),
            Then::Announce { local, .. } => local,
            Then::Unblock(ticket) => match self.allowance.unblock(ticket, false) {
                Some(Then::Report { local, .. }) => local,
                _ => unreachable!("only the id of a put waits for its data"),
            },
            Then::Request(serial) => {
                self.failed += 1;
                return self.requests.end_transfer(serial, Err(fault), &mut self.pipeline);
            }
        };
        self.unfinished -= 1;
        self.report_failure(local, fault);
    }

    #[inline]
    pub fn conclude(&mut self, then: Then, outcome: Result<(), Refusal>) {
        match outcome {
            Ok(()) => self.succeed(then),
            Err(refusal) => self.fail(then, refusal.into()),
        }
    }

    /// Fails everything that needs the peer. What it had sent stays.
    pub fn fail_all(&mut self, fault: Fault) {
        self.end = Some(fault);
        let (may_have_lost, failed_before) = (self.unconfirmed() > 0, self.failed);
        if may_have_lost && fault.is_final() {
            self.delivery.note_loss(fault);
        }
        while let Some(then) = self.pipeline.abandon() {
            match then {
                // The peer's farewell has said that all before it arrived.
                Then::Flush { spent, .. }
                    if spent <= self.delivery.confirmed
                        && fault == Fault::Left
                        && self.failed == failed_before =>
                {
                    self.succeed(then);
                }
                _ => self.fail(then, fault),
            }
        }
        for then in self.allowance.abandon() {
            self.fail(then, fault);
        }
        self.failed += self.requests.fail_posted(fault);
        self.delivery.confirmed = self.allowance.spent();
        self.inbox.drop_chunks();
        self.inbox.stirred = true;
    }

    /// Forgets what belonged to a connection that has failed, so that a new one can follow.
    pub fn reset(&mut self, fault: Fault) {
        // The peer has failed the requests behind these, and may be using the memory again.
        for ledger in [Ledger::Send, Ledger::Receive] {
            while let Some(found) = self.offers.find(Wanted { ledger, tag: -1, size: None }) {
                self.offers.take(ledger, found);
            }
        }
        self.requests.disconnect_handles(fault);
        self.allowance.reset();
        self.debt.reset(self.remote_events.len() + self.inbox.messages.len() + self.offers.len());
        self.pipeline.has_lost_something = false;
    }

    /// Tells the program, by an error event with no id, that something which completed here has
    /// failed, or may have.
    pub fn report_loss(&mut self, fault: Fault) {
        match self.make_room_for_request() {
            Ok(()) => self.report_failure(None, fault),
            Err(_) => self.delivery.note_loss(fault),
        }
    }

    #[inline(never)]
    fn act_on(&mut self, record: &Record<'_>) -> Result<(), Fault> {
        match Message::decode(*record)? {
            Message::Offer { .. } | Message::Letter(_) | Message::Contribution { .. }
                if heap::is_short() =>
            {
                return Err(Fault::Exhausted);
            }
            Message::Offer { serial, tag, terms } => self.offers.add(serial, tag, terms),
            Message::Fin { serial, succeeded } => self.requests.fin_arrived(serial, succeeded)?,
            Message::Credit(count) => self.allowance.grant(count),
            Message::Starved => self.debt.sender_is_starved(&mut self.pipeline),
            Message::Farewell { unpaid } => {
                self.said_farewell = true;
                if self.allowance.have_all_arrived(unpaid) {
                    self.delivery.confirmed = self.allowance.spent();
                }
            }
            Message::Chunk { total, bytes } => self.inbox.add_chunk(total, bytes)?,
            Message::Letter(bytes) => {
                let message = self.inbox.unwrap(bytes)?;
                self.inbox.add_message(message)?;
            }
            Message::Contribution { label, bytes } => {
                let contribution = self.inbox.unwrap(bytes)?;
                self.inbox.add_contribution(label, contribution)?;
            }
            Message::Breakdown(breakdown) => self.inbox.add_breakdown(breakdown)?,
            Message::Atomic { id, body } => self.carry_out_atomic(id, body)?,
            Message::Answer(answer) => {
                let then = self.pipeline.finish_atomic(answer.ok());
                self.conclude(
                    then.ok_or(Fault::Protocol("it answers no atomic"))?,
                    answer.map(drop),
                );
            }
        }
        Ok(())
    }

    fn carry_out_atomic(&mut self, id: u64, body: Source<'_>) -> Result<(), Fault> {
        let (order, operands) = Order::split_off(body)?;
        let operands = self.inbox.unwrap(operands)?;
        let (atomic, len) = order.atomic(operands[..].into())?;
        let answer = atomic.carry_out(len, self.registry);
        if answer.is_ok() && order.has_id() {
            self.keep_remote_id(Id::Value(id))?;
        }
        self.pipeline.answer(answer);
        Ok(())
    }

    fn report_failure(&mut self, id: Option<Completion>, fault: Fault) {
        let id = id.unwrap_or_default();
        self.failed += 1;
        self.delivery.error_event_queued(fault);
        self.local_events.push(if self.end == Some(fault) {
            id.stranded(fault)
        } else {
            id.failed(fault)
        });
    }

    #[inline(always)]
    fn keep_remote_id(&mut self, id: Id<'_>) -> Result<(), Fault> {
        if matches!(id, Id::Bytes(_)) && heap::is_short() {
            return Err(Fault::Exhausted);
        }
        self.remote_events.try_push(id.into()).map_err(|_| Fault::Exhausted)
    }

    /// Gives back the memory of a past burst.
    pub fn trim(&mut self) {
        const KEEP: usize = 256;
        self.pipeline.trim(KEEP);
        self.local_events.shrink_to(KEEP.max(self.live() as usize));
        self.remote_events.shrink_to(KEEP);
        self.requests.trim(KEEP);
        self.inbox.trim(KEEP);
    }
}

impl Sink for Books {
    #[inline(always)]
    fn received(&mut self, record: &Record<'_>) -> Result<(), Fault> {
        let Some(id) = Id::of_record(record) else { return self.act_on(record) };
        self.keep_remote_id(id)
    }

    fn finished(&mut self, outcome: Result<(), Refusal>) {
        let then = self.pipeline.finish().expect("a link ends only what it has started");
        self.conclude(then, outcome);
    }

    fn lost(&mut self, refusal: Refusal) {
        self.allowance.refund();
        self.report_loss(refusal.into());
    }
}
