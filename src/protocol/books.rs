//! Everything that is recorded about one peer, and how a link's reports change it.

use super::Limits;
use super::atomics::Order;
use super::credits::{Allowance, Debt};
use super::flush::Delivery;
use super::id::{Completion, Id};
use super::inbox::Inbox;
use super::message::Message;
use super::offers::{Label, Ledger, Offered, Offers, Wanted};
use super::pipeline::Pipeline;
use super::queue::{Queued, Then};
use super::requests::Requests;
use super::room::{Budget, Charge, Lane};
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
    pub budget: Budget,
    pub local_events: Fifo<Completion>,
    pub remote_events: Fifo<Completion>,
    /// Puts and gets with completion that have not ended.
    pub unfinished: u32,
    pub requests: Requests,
    pub offers: Offers,
    pub inbox: Inbox,
    /// Over this connection.
    pub contributions_sent: u64,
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
    pub fn new(limits: &Limits, peer_limit: u32, registry: &'static Registry) -> Self {
        Self {
            pipeline: Pipeline::default(),
            allowance: Allowance::new(peer_limit),
            debt: Debt::new(limits.requests),
            budget: Budget::new(limits.unreceived, limits.requests),
            delivery: Delivery::default(),
            local_events: Fifo::default(),
            remote_events: Fifo::default(),
            unfinished: 0,
            requests: Requests::default(),
            offers: Offers::default(),
            inbox: Inbox::default(),
            contributions_sent: 0,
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
        if heap::is_short() || ids.is_err() { Err(Error::OutOfMemory) } else { Ok(()) }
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
        self.allowance.reserve(Lane::Ids, self.unfinished as usize)
    }

    fn announce(&mut self, local: Option<Completion>, remote: Completion) {
        if self.allowance.reserve(Lane::Ids, 1).is_err() {
            return self.fail(Then::Report { local, spent: false }, Fault::Exhausted);
        }
        let report = Then::Report { local, spent: true };
        self.allowance.hold(Lane::Ids, Queued::record(remote.id().record(), report));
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
        let failed_before = self.failed;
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
        while let Some(then) = self.allowance.abandon() {
            self.fail(then, fault);
        }
        self.failed += self.requests.fail_posted(fault);
        self.delivery.confirmed = self.allowance.spent();
        self.contributions_sent = 0;
        self.inbox.end_connection();
        self.inbox.stirred = true;
    }

    /// Forgets what belonged to a connection that has failed, so that a new one can follow.
    pub fn reset(&mut self, fault: Fault) {
        // The peer has failed the requests behind these, and may be using the memory again.
        for ledger in [Ledger::Send, Ledger::Receive] {
            while let Some(found) = self.offers.find(Wanted { ledger, tag: -1, size: None }) {
                self.take_offer(ledger, found);
            }
        }
        self.requests.disconnect_handles(fault);
        self.allowance.reset();
        self.budget.reset();
        self.debt.reset(self.remote_events.len() + self.inbox.messages.len() + self.offers.len());
        self.pipeline.has_lost_something = false;
    }

    /// Takes the offer that a search has `found`, and frees its room.
    pub fn take_offer(&mut self, ledger: Ledger, found: u64) -> Option<(Label, Offered)> {
        let (label, offered) = self.offers.take(ledger, found)?;
        let len = if let Offered::Eager(data) = &offered { data.len() } else { 0 };
        self.budget.remove(Charge::offer(len));
        Some((label, offered))
    }

    /// Lets the peer send more, as far as there is room.
    pub fn grant_room(&mut self) {
        // A queue that doubles can need far more memory at once than its new entries take up.
        self.budget.grant(&mut self.pipeline, |lane, bytes| {
            let more = |len: usize, least: Charge| len.min((bytes / least.bytes) as usize);
            let (ids, messages) = (self.remote_events.len(), self.inbox.messages.len());
            let grown = match lane {
                Lane::Ids => {
                    self.remote_events.make_room_for(ids + more(ids, Charge::id_by_pointer(0)))
                }
                Lane::Messages => {
                    self.inbox.messages.try_reserve(more(messages, Charge::message(0)))
                }
                Lane::Offers => Ok(()),
            };
            grown.is_ok() && !heap::is_short()
        });
    }

    /// Counts something that has arrived and waits for the program.
    fn charge(&mut self, charge: Charge) {
        if self.budget.add(charge) {
            self.grant_room();
        }
    }

    /// Makes sure that a few small allocations will succeed.
    fn check_memory(&mut self) -> Result<(), Fault> {
        if heap::is_short() {
            self.budget.release_reserves();
        }
        if heap::is_nearly_spent() { Err(Fault::Exhausted) } else { Ok(()) }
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
            Message::Offer { serial, tag, terms } => {
                self.check_memory()?;
                self.offers.add(serial, tag, terms);
                self.charge(Message::charge(*record, 0));
            }
            Message::Room { lane, total } => self.allowance.grant_room(lane, total),
            Message::NeedRoom { lane, used, bytes } => {
                self.budget.note_need(Charge { lane, bytes }, used);
                self.grant_room();
            }
            Message::Fin { serial, succeeded } => self.requests.fin_arrived(serial, succeeded)?,
            Message::Credit(count) => self.allowance.grant(count),
            Message::Starved => self.debt.sender_is_starved(&mut self.pipeline),
            Message::Farewell { unpaid } => {
                self.said_farewell = true;
                if self.allowance.unreturned() <= unpaid {
                    self.delivery.confirmed = self.allowance.spent();
                }
            }
            Message::Chunk { total, bytes } => {
                self.inbox.add_chunk(total, bytes).or_else(|_| {
                    self.budget.release_reserves();
                    self.inbox.add_chunk(total, bytes)
                })?
            }
            Message::Letter(bytes) => {
                self.check_memory()?;
                let message = self.inbox.unwrap(bytes)?;
                let charge = Charge::message(message.len());
                self.inbox.add_message(message)?;
                self.charge(charge);
            }
            Message::Contribution { label, bytes } => {
                self.check_memory()?;
                let contribution = self.inbox.unwrap(bytes)?;
                self.inbox.add_contribution(label, contribution)?;
            }
            Message::Notice(notice) => self.inbox.add_notice(notice)?,
            Message::Joined { group, count } => self.inbox.note_joined(group, count)?,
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
        if let Id::Bytes(bytes) = id {
            self.check_memory()?;
            self.charge(Charge::id_by_pointer(bytes.len()));
        }
        self.remote_events.try_push(id.into()).map_err(|_| Fault::Exhausted)
    }

    /// Gives back the memory of a past burst.
    pub fn trim(&mut self) {
        const KEEP: usize = 256;
        self.pipeline.trim(KEEP);
        self.allowance.trim(KEEP);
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
