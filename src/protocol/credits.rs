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
    credits: u64,
    held: VecDeque<Held>,
    /// The ticket of the first held event.
    first_ticket: u64,
    said_starved: bool,
}

impl Allowance {
    pub fn new(credits: u32) -> Self {
        Self {
            credits: credits.into(),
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
        self.credits > 0
    }

    #[inline]
    pub fn use_credit(&mut self) {
        self.credits -= 1;
    }

    /// Takes a credit for an event that goes now, if it would overtake none.
    #[inline]
    pub fn spend(&mut self) -> bool {
        let allowed = self.has_credit() && !self.holds_any();
        self.credits -= u64::from(allowed);
        allowed
    }

    /// Takes back the credit of an event that will never arrive.
    pub fn refund(&mut self) {
        self.credits += 1;
    }

    /// The peer has probed `count` events.
    pub fn grant(&mut self, count: u32) {
        self.credits = self.credits.saturating_add(count.into());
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
            if let Some(event) = first.event.take_if(|_| self.credits > 0) {
                self.credits -= 1;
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
    owed: u32,
    paid: u64,
    batch: u32,
    sender_starved: bool,
}

impl Debt {
    pub fn new(limit: u32) -> Self {
        Self { owed: 0, paid: 0, batch: limit.div_ceil(2), sender_starved: false }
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
        self.paid + u64::from(self.owed)
    }

    pub fn sender_is_starved(&mut self, pipeline: &mut Pipeline) {
        self.sender_starved = true;
        self.pay(pipeline);
    }

    pub fn pay(&mut self, pipeline: &mut Pipeline) {
        if self.owed > 0 {
            pipeline.say(Message::Credit(self.owed));
            self.paid += u64::from(self.owed);
            (self.owed, self.sender_starved) = (0, false);
        }
    }
}
