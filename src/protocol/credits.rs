//! Bounds the unprobed events that one rank holds from another.
//!
//! Each remote id, send request or message costs its sender a credit, which comes back once the event is
//! probed. Without credit only the event waits: its data goes ahead, so that nothing else that is
//! queued, a FIN least of all, is held up behind it.

use std::collections::{TryReserveError, VecDeque};

use super::message::Message;
use super::pipeline::{Pipeline, Queued, Then};

struct Held {
    /// `None` if its data failed.
    event: Option<Queued>,
    /// Its data has yet to land.
    blocked: bool,
}

/// The sender's side.
pub struct Allowance {
    /// How many unprobed events the peer will hold.
    limit: u64,
    /// How many credits have ever been received or refunded, and how many spent.
    issued: u64,
    spent: u64,
    held: VecDeque<Held>,
    /// The ticket of the first held event.
    first_ticket: u64,
    said_starved: bool,
}

impl Allowance {
    pub fn new(credits: u32) -> Self {
        Self {
            limit: credits.into(),
            issued: credits.into(),
            spent: 0,
            held: VecDeque::new(),
            first_ticket: 0,
            said_starved: false,
        }
    }

    #[inline]
    pub fn holds_any(&self) -> bool {
        !self.held.is_empty()
    }

    #[inline]
    pub fn has_credit(&self) -> bool {
        self.spent < self.issued
    }

    #[inline]
    pub fn use_credit(&mut self) {
        self.spent += 1;
    }

    /// How many credits have ever been spent.
    #[inline]
    pub fn spent(&self) -> u64 {
        self.spent
    }

    /// Whether every event has arrived, if the peer has so many whose credits it has not returned.
    pub fn have_all_arrived(&self, unpaid: u64) -> bool {
        self.spent + self.limit <= self.issued.saturating_add(unpaid)
    }

    /// Begins afresh, for a new connection.
    pub fn reset(&mut self) {
        (self.issued, self.said_starved) = (self.spent + self.limit, false);
    }

    /// Takes a credit for an event that goes now, if it would overtake none.
    #[inline]
    pub fn spend(&mut self) -> bool {
        let allowed = self.has_credit() && !self.holds_any();
        self.spent += u64::from(allowed);
        allowed
    }

    /// Takes back the credit of an event that will never arrive.
    pub fn refund(&mut self) {
        self.issued += 1;
    }

    /// The peer has probed `count` events.
    pub fn grant(&mut self, count: u32) {
        self.issued = self.issued.saturating_add(count.into());
        self.said_starved = false;
    }

    /// Makes room to [`hold`](Self::hold) one more.
    #[inline]
    pub fn reserve(&mut self) -> Result<(), TryReserveError> {
        self.reserve_for(1)
    }

    /// Makes room for so many more.
    #[inline]
    pub fn reserve_for(&mut self, count: usize) -> Result<(), TryReserveError> {
        self.held.try_reserve(count)
    }

    /// The ticket that the next held event will have.
    pub fn next_ticket(&self) -> u64 {
        self.first_ticket + self.held.len() as u64
    }

    /// Keeps an event until there is credit, and if `blocked` until its data has landed too.
    pub fn hold(&mut self, event: Queued, blocked: bool) {
        self.held.push_back(Held { event: Some(event), blocked });
    }

    /// The data of an event has landed, or else the event is withdrawn and its `Then` returned.
    pub fn unblock(&mut self, ticket: u64, landed: bool) -> Option<Then> {
        let held = &mut self.held[(ticket - self.first_ticket) as usize];
        held.blocked = false;
        held.event.take_if(|_| !landed).map(|event| event.then)
    }

    /// Undoes the latest [`hold`](Self::hold).
    pub fn withdraw_latest(&mut self) {
        self.held.pop_back();
    }

    /// How many held events belong to the request `serial`.
    pub fn count_unstarted(&self, serial: u32) -> usize {
        self.held
            .iter()
            .flat_map(|held| &held.event)
            .filter(|event| event.is_unstarted_part_of(serial))
            .count()
    }

    /// Drops those.
    pub fn withdraw(&mut self, serial: u32) {
        self.held
            .iter_mut()
            .for_each(|held| _ = held.event.take_if(|event| event.is_unstarted_part_of(serial)));
    }

    /// Queues the events that may go now.
    pub fn release(&mut self, pipeline: &mut Pipeline) {
        while let Some(first) = self.held.front_mut().filter(|held| !held.blocked) {
            // It can wait for the queue to shorten.
            if pipeline.reserve(1, 0).is_err() {
                return;
            }
            if let Some(event) = first.event.take_if(|_| self.spent < self.issued) {
                self.spent += 1;
                pipeline.push(event);
            } else if first.event.is_some() {
                if !std::mem::replace(&mut self.said_starved, true) {
                    pipeline.say(Message::Starved);
                }
                return;
            }
            self.held.pop_front();
            self.first_ticket += 1;
        }
    }

    /// Gives up every held event.
    pub fn abandon(&mut self) -> impl Iterator<Item = Then> + use<> {
        std::mem::take(&mut self.held).into_iter().filter_map(|held| Some(held.event?.then))
    }
}

/// The receiver's side. Credits go back in batches, or at once to a sender that waits for them.
pub struct Debt {
    /// Below zero while events from an earlier connection are still held: they earn no credit.
    owed: i64,
    /// With `owed`, how many events have ever been probed.
    paid: i64,
    batch: i64,
    sender_starved: bool,
}

impl Debt {
    pub fn new(limit: u32) -> Self {
        Self { owed: 0, paid: 0, batch: limit.div_ceil(2).into(), sender_starved: false }
    }

    /// An event has been probed. Says whether it is time to [`pay`](Self::pay).
    #[inline]
    pub fn probed(&mut self) -> bool {
        self.owed += 1;
        self.owed >= self.batch || self.sender_starved
    }

    /// Whether one more event can be probed before it is time to pay.
    #[inline(always)]
    pub fn can_defer(&self) -> bool {
        self.owed + 1 < self.batch && !self.sender_starved
    }

    /// How many events have ever been probed.
    pub fn total(&self) -> u64 {
        (self.paid + self.owed).cast_unsigned()
    }

    /// How many of the sender's credits have not gone back, if so many events are `held`.
    pub fn unpaid(&self, held: usize) -> u64 {
        (self.owed + held as i64).max(0).cast_unsigned()
    }

    /// Begins afresh for a new connection, with so many events of the old one still `held`.
    pub fn reset(&mut self, held: usize) {
        self.paid += self.owed + held as i64;
        (self.owed, self.sender_starved) = (-(held as i64), false);
    }

    pub fn sender_is_starved(&mut self, pipeline: &mut Pipeline) {
        self.sender_starved = true;
        self.pay(pipeline);
    }

    pub fn pay(&mut self, pipeline: &mut Pipeline) {
        if self.owed > 0 {
            pipeline.say(Message::Credit(self.owed as u32));
            self.paid += self.owed;
            (self.owed, self.sender_starved) = (0, false);
        }
    }
}
