//! Bounds the unprobed events that one rank holds from another.
//!
//! Each remote id, send request or message costs its sender a credit, which comes back once the
//! event is probed. Most of them, and offers, need [room](super::room) too. Without either only the
//! event waits: its data goes ahead, so that nothing else that is queued, a FIN least of all, is
//! held up behind it.

use std::mem;

use super::message::Message;
use super::pipeline::Pipeline;
use super::queue::{Queue, Queued, Then};
use super::room::{Lane, Quota};
use crate::error::Error;
use crate::transport::Record;

/// What the events that are held back wait for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Shortage {
    /// The peer holds as many as `cap.max_rd` allows.
    Credit,
    /// The peer holds as many bytes as it may, or is short of memory.
    Room,
}

/// The sender's side.
pub struct Allowance {
    /// How many unprobed events the peer will hold.
    limit: u64,
    /// How many credits have ever been received or refunded, and how many spent.
    issued: u64,
    spent: u64,
    /// How many events are held back, in all the lanes.
    held_count: usize,
    said_starved: bool,
    /// This rank is leaving, and sends its events whether or not there is credit.
    is_waived: bool,
    /// For each [`Lane`].
    held: [Queue; 3],
    quotas: [Quota; 3],
}

impl Allowance {
    pub fn new(credits: u32) -> Self {
        Self {
            limit: credits.into(),
            issued: credits.into(),
            spent: 0,
            held_count: 0,
            said_starved: false,
            is_waived: false,
            held: Default::default(),
            quotas: Default::default(),
        }
    }

    #[inline]
    pub fn holds_any(&self) -> bool {
        self.held_count > 0
    }

    /// What the peer has been told that the held events wait for.
    pub fn shortage(&self) -> Option<Shortage> {
        match () {
            () if !self.holds_any() => None,
            () if self.quotas.iter().any(Quota::has_asked) => Some(Shortage::Room),
            () => (!self.has_credit() && !self.is_waived).then_some(Shortage::Credit),
        }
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

    /// How many events the peer has not said that it has probed.
    pub fn unreturned(&self) -> u64 {
        (self.spent + self.limit).saturating_sub(self.issued)
    }

    pub fn waive_credits(&mut self) {
        self.is_waived = true;
    }

    /// Has the events that wait for room ask for it again.
    pub fn forget_requests(&mut self) {
        self.quotas.iter_mut().for_each(Quota::forget_request);
    }

    /// Begins afresh, for a new connection.
    pub fn reset(&mut self) {
        (self.issued, self.said_starved) = (self.spent + self.limit, false);
        self.quotas = Default::default();
    }

    /// Takes the credit and the room for a `record` that goes now, if it would overtake none.
    #[inline]
    pub fn spend(&mut self, record: Record<'_>) -> bool {
        let charge = Message::charge(record, 0);
        let (lane, credits) = (charge.lane as usize, u64::from(Message::needs_credit(record)));
        let allowed = self.held[lane].is_empty()
            && (credits == 0 || self.has_credit())
            && self.quotas[lane].try_use(charge.bytes);
        self.spent += if allowed { credits } else { 0 };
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

    /// The peer has room for so many bytes of a lane, counted from the start.
    pub fn grant_room(&mut self, lane: Lane, total: u64) {
        self.quotas[lane as usize].grant(total);
    }

    /// Makes sure that so many more can be [held](Self::hold) in a lane.
    #[inline]
    pub fn reserve(&mut self, lane: Lane, count: usize) -> Result<(), Error> {
        self.held[lane as usize].try_reserve(count).map_err(|_| Error::OutOfMemory)
    }

    /// Keeps an event until there is credit and room, and until it is no longer blocked. Gives the
    /// ticket by which to [`unblock`](Self::unblock) it.
    pub fn hold(&mut self, lane: Lane, event: Queued) -> u64 {
        self.held_count += 1;
        self.held[lane as usize].push(event);
        self.held[lane as usize].end() - 1
    }

    /// The data of a remote id has landed, or else the id is withdrawn and its `Then` returned.
    pub fn unblock(&mut self, ticket: u64, landed: bool) -> Option<Then> {
        let id = self.held[Lane::Ids as usize].at(ticket);
        id.is_blocked = false;
        (!landed).then(|| id.withdraw().then)
    }

    /// How many held events belong to the request `serial`.
    pub fn count_unstarted(&mut self, serial: u32) -> Result<usize, Error> {
        self.held.iter_mut().map(|held| Ok(held.unstarted(serial)?.count())).sum()
    }

    /// Drops those.
    pub fn withdraw(&mut self, serial: u32) -> Result<(), Error> {
        for (held, quota) in self.held.iter_mut().zip(&mut self.quotas) {
            held.unstarted(serial)?.for_each(|event| drop(event.withdraw()));
            if held.front().is_some_and(Queued::is_withdrawn) {
                quota.forget_request();
            }
            while held.pop_latest_if(Queued::is_withdrawn).is_some() {
                self.held_count -= 1;
            }
        }
        Ok(())
    }

    /// Queues the events that may go now.
    #[inline]
    pub fn release(&mut self, pipeline: &mut Pipeline) {
        if self.holds_any() {
            Lane::ALL.into_iter().for_each(|lane| self.release_lane(lane, pipeline));
        }
    }

    fn release_lane(&mut self, lane: Lane, pipeline: &mut Pipeline) {
        let (held, quota) = (&mut self.held[lane as usize], &mut self.quotas[lane as usize]);
        // Without memory it can wait for the pipeline to shorten.
        while let Some(first) = held.front().filter(|first| !first.is_blocked)
            && pipeline.reserve(1, 0).is_ok()
        {
            if let Some(record) = first.record.as_ref().map(|record| record.borrow()) {
                let credits = u64::from(Message::needs_credit(record));
                if credits > 0 && self.spent >= self.issued && !self.is_waived {
                    if !mem::replace(&mut self.said_starved, true) {
                        pipeline.say(Message::Starved);
                    }
                    return;
                }
                let charge = Message::charge(record, first.parcel_len());
                if !quota.try_use(charge.bytes) {
                    return quota.ask(charge, pipeline);
                }
                self.spent += credits;
            }
            self.held_count -= 1;
            held.pop()
                .filter(|event| !event.is_withdrawn())
                .into_iter()
                .for_each(|it| pipeline.push(it));
        }
    }

    /// The events that are held back.
    pub fn held(&self) -> impl Iterator<Item = &Queued> {
        self.held.iter().flat_map(Queue::iter)
    }

    /// A number that goes up whenever one of them goes.
    pub fn released(&self) -> u64 {
        self.held.iter().map(Queue::start).sum()
    }

    /// Gives up one held event.
    pub fn abandon(&mut self) -> Option<Then> {
        let event = self.held.iter_mut().find_map(Queue::pop)?;
        self.held_count -= 1;
        Some(event.then)
    }

    /// Gives back the memory of a past burst.
    pub fn trim(&mut self, keep: usize) {
        self.held.iter_mut().for_each(|held| held.trim(keep));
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
