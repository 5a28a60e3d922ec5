//! All that a rank keeps for one peer, and how the link's reports change it.

use std::collections::VecDeque;
use std::ffi::CStr;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use super::collective::Inbox;
use super::flow::{Charge, Lane, Receiver, Sender};
use super::flush::{Failures, Waiter};
use super::id::{Completion, Id};
use super::leaving::Leftover;
use super::message::{self, Message, Outbox};
use super::offers::{Ledger, Offers, Wanted};
use super::report::Counts;
use super::requests::Requests;
use super::{Limits, Shared};
use crate::error::{Error, Fault, Refusal};
use crate::fifo::Fifo;
use crate::memory::{Region, Registry, Right};
use crate::rma::{self, Counters, Handler, Link, Payload, Received, Status, Token};
use crate::sys::heap;
use crate::{Rank, log};

/// The bits of a peer's status that say what its session has for the program.
pub const LOCAL_EVENTS: Status = Status::from_bits_retain(1 << 3);
pub const REMOTE_EVENTS: Status = Status::from_bits_retain(1 << 4);
pub const OFFERS: Status = Status::from_bits_retain(1 << 5);
pub const MESSAGES: Status = Status::from_bits_retain(1 << 6);
pub const ENDED_REQUESTS: Status = Status::from_bits_retain(1 << 7);
pub const OTHER_EVENTS: Status = OFFERS.union(MESSAGES).union(ENDED_REQUESTS);

/// What is to happen when an operation ends.
pub enum Continuation {
    Nothing,
    /// Nothing either. It is the offer of the request with this serial number.
    Offered(u32),
    /// A put, get or atomic with completion is over.
    Report {
        local: Option<Completion>,
        has_spent_credit: bool,
    },
    /// The access has ended whose remote id is held at this position.
    Unblock(u64),
    /// One transfer of the request with this serial number is over.
    Request(u32),
    Flush(Waiter),
}

impl Token for Continuation {
    fn request(&self) -> Option<u32> {
        if let Self::Offered(serial) | Self::Request(serial) = *self { Some(serial) } else { None }
    }

    fn is_reported(&self) -> bool {
        !matches!(self, Self::Report { local: None, has_spent_credit: false })
    }
}

/// Its bulky parts are boxed, since it may be made on a stack of a few kibibytes.
pub struct Session {
    pub local_events: Fifo<Completion>,
    pub remote_events: Fifo<Completion>,
    /// Puts, gets and atomics with completion that have not ended.
    pub unfinished: u32,
    /// The most requests that may be live.
    pub limit: u32,
    pub outbox: Outbox,
    pub sender: Sender,
    pub receiver: Receiver,
    pub failures: Failures,
    pub requests: Requests,
    pub offers: Offers,
    /// The two-sided messages that have arrived.
    pub messages: VecDeque<Payload>,
    /// How many of those have been received, and the length of the latest.
    pub received: (u64, u64),
    pub collectives: Box<Inbox>,
    pub counts: Counts,
    /// The keys that our ends of the latest transfers were found under, newest first.
    pub recent_keys: [u64; 4],
    /// Why the channel is by the transport that it is.
    pub reason: &'static CStr,
    /// Why the latest connection that ended did so.
    pub last_end: Option<Fault>,
    /// What was left over when a connection last failed without the peer having ended, and why.
    pub abandoned: Option<(Fault, Leftover)>,
    pub rank: Rank,
    pub registry: &'static Registry,
    pub(super) shared: Arc<Shared>,
}

impl Session {
    /// The session with `rank`, which holds up to `peer_limit` unprobed events of ours.
    pub(super) fn new(
        rank: Rank,
        limits: &Limits,
        peer_limit: u32,
        registry: &'static Registry,
        shared: Arc<Shared>,
    ) -> Self {
        Self {
            local_events: Fifo::default(),
            remote_events: Fifo::default(),
            unfinished: 0,
            limit: limits.requests,
            outbox: Outbox::default(),
            sender: Sender::new(peer_limit),
            receiver: Receiver::new(limits.requests, limits.unreceived),
            failures: Failures::default(),
            requests: Requests::default(),
            offers: Offers::default(),
            messages: VecDeque::new(),
            received: (0, 0),
            collectives: Box::default(),
            counts: Counts::default(),
            recent_keys: [0; 4],
            reason: c"the peer is this rank itself",
            last_end: None,
            abandoned: None,
            rank,
            registry,
            shared,
        }
    }

    /// The number of live requests of every kind.
    #[inline(always)]
    pub fn live(&self) -> u32 {
        self.unfinished + self.local_events.len() as u32 + self.requests.live()
    }

    /// How many of the peer's ids, offers and messages wait for the program.
    pub fn untaken(&self) -> usize {
        self.remote_events.len() + self.offers.len() + self.messages.len()
    }

    /// Whether one more request is allowed, and needs no memory, with so many `live`.
    #[inline(always)]
    pub fn has_room_for_request(&self, live: u32) -> bool {
        live < self.limit && (live as usize) < self.local_events.capacity()
    }

    /// Counts on there being one more live request, if that is allowed.
    #[inline(always)]
    pub fn admit(&mut self) -> Result<(), Error> {
        if self.live() >= self.limit {
            return Err(Error::TooManyRequests { peer: self.rank, limit: self.limit });
        }
        self.make_room_for_event().map(|()| self.counts.posted += 1)
    }

    /// Makes sure that one more request can report its end, whatever memory is left by then.
    #[inline(always)]
    fn make_room_for_event(&mut self) -> Result<(), Error> {
        let room = self.local_events.make_room_for(self.live() as usize + 1);
        if room.is_err() || heap::is_short() { Err(Error::OutOfMemory) } else { Ok(()) }
    }

    /// Does what was to follow an operation that has succeeded.
    #[inline(always)]
    pub fn succeed(&mut self, then: Continuation) {
        #[cfg(test)]
        crate::testing::panic_point(crate::testing::Layer::Job);
        match then {
            Continuation::Report { local, .. } => {
                self.unfinished -= 1;
                if let Some(id) = local {
                    self.local_events.push_into_room(id);
                }
            }
            Continuation::Nothing | Continuation::Offered(_) => {}
            Continuation::Unblock(position) => {
                self.sender.unblock(position);
                self.outbox.is_due = true;
            }
            Continuation::Request(serial) => {
                self.requests.end_transfer(serial, Ok(()), &mut self.outbox)
            }
            Continuation::Flush(waiter) => self.end_flush(waiter, Ok(())),
        }
    }

    /// Does what was to follow an operation that has failed.
    #[cold]
    pub fn fail(&mut self, then: Continuation, fault: Fault) {
        if let Continuation::Report { has_spent_credit: true, .. } = then {
            self.sender.refund(Lane::Ids);
        }
        self.outbox.is_due = true;
        self.fail_unsent(then, fault);
    }

    /// [`fail`](Self::fail) for one that has yet to spend any credit.
    fn fail_unsent(&mut self, then: Continuation, fault: Fault) {
        match then {
            Continuation::Nothing | Continuation::Offered(_) => {}
            Continuation::Report { local, .. } => {
                self.unfinished -= 1;
                self.report_failure(local.unwrap_or_default(), fault);
            }
            Continuation::Unblock(position) => {
                let of_id = self.sender.withdraw(Lane::Ids, position);
                self.fail_unsent(of_id, fault);
            }
            Continuation::Request(serial) => {
                self.counts.failed += 1;
                self.requests.end_transfer(serial, Err(fault), &mut self.outbox);
            }
            Continuation::Flush(waiter) => self.end_flush(waiter, Err(fault)),
        }
    }

    fn report_failure(&mut self, id: Completion, fault: Fault) {
        self.counts.failed += 1;
        self.failures.error_event_queued(fault);
        let has_ended = self.last_end == Some(fault);
        self.local_events.push_into_room(if has_ended {
            id.disconnected(fault)
        } else {
            id.failed(fault)
        });
    }

    /// Tells the program, by an error event with no id, that something which completed here has
    /// failed, or may have.
    fn report_loss(&mut self, fault: Fault) {
        match self.make_room_for_event() {
            Ok(()) => self.report_failure(Completion::default(), fault),
            Err(_) => self.failures.note_loss(fault),
        }
    }

    /// Counts an event that has arrived and waits for the program.
    fn note_arrival(&mut self, charge: Charge) {
        if self.receiver.add(charge) {
            self.grant();
        }
    }

    /// The program has taken an event.
    pub fn note_taken(&mut self, charge: Charge) {
        self.counts.taken += 1;
        if self.receiver.remove(charge) {
            self.grant();
        }
    }

    /// Lets the peer send more, as far as there is room.
    #[inline(never)]
    fn grant(&mut self) {
        // A queue that doubles can need far more memory at once than its new entries take up.
        self.receiver.grant(&mut self.outbox, |lane, bytes| {
            let more = |len: usize, least: Charge| len.min((bytes / least.bytes) as usize);
            let (ids, messages) = (self.remote_events.len(), self.messages.len());
            let grown = match lane {
                Lane::Ids => {
                    self.remote_events.make_room_for(ids + more(ids, Charge::id_by_pointer(0)))
                }
                Lane::Messages => self.messages.try_reserve(more(messages, Charge::message(0))),
                Lane::Offers => Ok(()),
            };
            grown.is_ok() && !heap::is_short()
        });
    }

    /// Makes sure that a few small allocations will succeed.
    fn check_memory(&mut self) -> Result<(), Fault> {
        if heap::is_short() {
            self.receiver.release_reserves();
        }
        if heap::is_nearly_spent() { Err(Fault::Exhausted) } else { Ok(()) }
    }

    /// Forgets what belonged to a connection that has failed, so that a new one can follow.
    fn forget_offers(&mut self, fault: Fault) {
        // The peer has failed the requests behind these, and may be using the memory again.
        for ledger in [Ledger::Send, Ledger::Receive] {
            while let Some(found) = self.offers.find(Wanted { ledger, tag: -1, size: None }) {
                let (_, offered) = self.offers.take(ledger, found).expect("it was just found");
                self.receiver.remove(offered.charge());
            }
        }
        self.requests.disconnect_handles(fault);
    }
}

impl Handler for Session {
    type Token = Continuation;

    #[inline(always)]
    fn open(&self, fingerprint: u64, address: u64, len: u64, _: Right) -> Result<Region, Refusal> {
        self.registry.open(fingerprint, address, len)
    }

    fn allocate(&mut self, _: u8, len: u64) -> Result<Vec<u8>, Fault> {
        self.check_memory()?;
        let mut buffer = Vec::new();
        let reserved = buffer.try_reserve_exact(len as usize).or_else(|_| {
            self.receiver.release_reserves();
            buffer.try_reserve_exact(len as usize)
        });
        reserved.map(|()| buffer).map_err(|_| Fault::Exhausted)
    }

    fn received(&mut self, Received { kind, word, body }: Received<'_>) -> Result<(), Fault> {
        let charge = message::charge_of(kind, body.bytes().len());
        match Message::decode(kind, word, body.bytes())? {
            Message::Id(id) => {
                let len = self.remote_events.len();
                self.remote_events.make_room_for(len + 1).map_err(|_| Fault::Exhausted)?;
                self.check_memory()?;
                self.remote_events.push_into_room(id.into());
                self.note_arrival(charge);
            }
            Message::Offer { serial, tag, terms } => {
                self.check_memory()?;
                self.offers.add(serial, tag, terms);
                self.note_arrival(charge);
            }
            Message::TwoSided(_) => {
                self.check_memory()?;
                self.messages.try_reserve(1).map_err(|_| Fault::Exhausted)?;
                self.messages.push_back(body.into_payload()?);
                self.note_arrival(charge);
            }
            Message::Fin { serial, succeeded } => self.requests.fin_arrived(serial, succeeded)?,
            Message::Credit(count) => {
                self.sender.grant(count);
                self.outbox.is_due = true;
            }
            Message::Room { lane, total } => {
                self.sender.grant_room(lane, total);
                self.outbox.is_due = true;
            }
            Message::NeedCredit => {
                self.receiver.credits.hurry();
                self.grant();
            }
            Message::NeedRoom { lane, used, bytes } => {
                self.receiver.note_need(Charge { lane, bytes }, used);
                self.grant();
            }
            Message::Contribution { label, .. } => {
                self.check_memory()?;
                self.collectives.add_contribution(label, body)?;
                self.shared.stimulus.raise();
            }
            Message::Notice(notice) => {
                self.collectives.add_notice(notice)?;
                self.shared.stimulus.raise_for_notice(self.rank);
            }
            Message::Joined { group, count } => self.collectives.note_joined(group, count)?,
        }
        Ok(())
    }

    #[inline(always)]
    fn has_room_for_word(&self, kind: u8) -> bool {
        kind == message::ID_BY_VALUE && self.remote_events.len() < self.remote_events.capacity()
    }

    #[inline(always)]
    fn received_word(&mut self, word: u64) {
        self.remote_events.push_into_room(Id::Value(word).into());
    }

    #[inline(always)]
    fn completed(&mut self, then: Continuation, outcome: Result<(), Fault>) {
        match outcome {
            Ok(()) => self.succeed(then),
            Err(fault) => self.fail(then, fault),
        }
    }

    fn lost(&mut self, refusal: Refusal) {
        self.sender.refund(Lane::Ids);
        self.outbox.is_due = true;
        self.report_loss(refusal.into());
    }
}

impl rma::Session for Session {
    #[inline(always)]
    fn has_due(&self) -> bool {
        self.outbox.is_due
    }

    fn push_due(&mut self, link: &mut Link<Continuation>) -> bool {
        self.outbox.is_due = false;
        if self.sender.held_count() > 0 {
            self.sender.release(link, &mut self.outbox, self.shared.is_leaving.load(Relaxed));
        }
        while let Some(message) = self.outbox.pop() {
            let scratch = &mut message::Scratch::default();
            if link.post(message.encode(scratch).into(), Continuation::Nothing, self).is_err() {
                self.outbox.put_back(message);
                return false;
            }
        }
        true
    }

    /// What the peer had sent stays, and everything that needs the peer fails.
    fn disconnect(&mut self, link: &mut Link<Continuation>, fault: Fault) -> bool {
        log!(Info, "rank {} is out of reach: {fault}", self.rank);
        let may_have_lost = link.unconfirmed() > 0;
        let is_lost = fault.is_final();
        let has_ended = matches!(fault, Fault::Left | Fault::Died | Fault::Absent);
        let leftover = Some(Leftover::of(link, self)).filter(|it| it.is_anything() && !has_ended);
        (self.abandoned, self.last_end) = (leftover.map(|it| (fault, it)), Some(fault));

        let failed_before = self.counts.failed;
        link.disconnect(fault, self);
        for lane in Lane::ALL {
            while let Some(event) = self.sender.pop(lane) {
                self.fail_unsent(event.token, fault);
            }
        }
        self.counts.failed += self.requests.fail_posted(fault);
        // A rank that is leaving will not hear of it from a probe or a wait.
        let is_unheard = leftover.is_some() && self.shared.is_leaving.load(Relaxed);
        if is_unheard || (may_have_lost && is_lost && self.counts.failed == failed_before) {
            self.failures.note_loss(fault);
        }
        if !is_lost {
            // Later operations may succeed, and would then hide the gap.
            if may_have_lost {
                self.report_loss(fault);
            }
            self.forget_offers(fault);
        }
        self.sender.reset();
        self.receiver.reset(self.untaken());
        self.outbox = Outbox::default();
        self.collectives.disconnect();
        self.shared.stimulus.raise();
        is_lost
    }

    /// Our operations then fail once the peer's process has gone, and not a moment before.
    fn ends_at_goodbye(&self) -> bool {
        false
    }

    #[inline(always)]
    fn summary(&self) -> (Status, u32) {
        let when = |holds: bool, flag| if holds { flag } else { Status::empty() };
        let status = when(!self.local_events.is_empty(), LOCAL_EVENTS)
            | when(!self.remote_events.is_empty(), REMOTE_EVENTS)
            | when(self.offers.len() > 0, OFFERS)
            | when(!self.messages.is_empty(), MESSAGES)
            | when(self.requests.ended_count() > 0, ENDED_REQUESTS)
            | when(self.sender.held_count() > 0, Status::UNFINISHED)
            | when(self.failures.unreported().is_some(), Status::UNCONFIRMED);
        (status, self.live())
    }

    /// Other traffic does not count while events are held back, since it brings those no nearer to
    /// going.
    fn advances(&self, of_link: u64) -> u64 {
        self.sender.released() + if self.sender.shortage().is_some() { 0 } else { of_link }
    }

    fn complete_counters(&self, of_link: Counters) -> Counters {
        let Counts { posted, failed, taken } = self.counts;
        let (live, untaken) = (self.live().into(), self.untaken() as u64);
        let queued = of_link.queued + self.sender.held_count() as u64;
        Counters { posted, failed, live, queued, taken, untaken, ..of_link }
    }

    fn trim(&mut self, keep: usize) {
        self.local_events.shrink_to(keep.max(self.live() as usize));
        self.remote_events.shrink_to(keep);
        self.messages.shrink_to(keep);
        self.sender.trim(keep);
        self.collectives.trim(keep);
        if self.requests.trim(keep) {
            self.outbox = Outbox::default();
        }
    }
}
