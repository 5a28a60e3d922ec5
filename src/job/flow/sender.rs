//! The sender's side: spending credits and room, and holding events back when there is none.

use super::{Charge, INITIAL_ROOM, Lane};
use crate::error::{Error, Fault};
use crate::job::message::{self, Message, Outbox};
use crate::job::session::Continuation;
use crate::rma::{Access, Credits, Link, Operation, Queue, Queued, Token};

/// What the events that are held back wait for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Shortage {
    /// The peer holds as many as `cap.max_rd` allows.
    Credit,
    /// The peer holds as many bytes as it may, or is short of memory.
    Room,
}

struct Held {
    then: Continuation,
    /// It is the remote id of an access that has yet to end.
    is_blocked: bool,
}

impl Token for Held {
    fn request(&self) -> Option<u32> {
        self.then.request()
    }
}

pub struct Sender {
    credits: Credits,
    /// How many events are held back, in all the lanes.
    held_count: usize,
    /// How many unprobed events the peer will hold.
    limit: u32,
    /// For each [`Lane`].
    held: Box<[Queue<Held>; 3]>,
    room: [Credits; 3],
}

impl Sender {
    pub fn new(limit: u32) -> Self {
        let (credits, room) = (Credits::new(limit.into()), [Credits::new(INITIAL_ROOM); 3]);
        Self { credits, held_count: 0, limit, held: Default::default(), room }
    }

    /// Begins afresh, for a new connection.
    pub fn reset(&mut self) {
        (self.credits, self.room) =
            (Credits::new(self.limit.into()), [Credits::new(INITIAL_ROOM); 3]);
    }

    #[inline(always)]
    pub fn held_count(&self) -> usize {
        self.held_count
    }

    /// What the peer has been told that the held events wait for.
    pub fn shortage(&self) -> Option<Shortage> {
        let room = self.room.iter().any(Credits::has_asked).then_some(Shortage::Room);
        let is_starved = self.credits.has_asked() && self.credits.available() == 0;
        room.or(is_starved.then_some(Shortage::Credit)).filter(|_| self.held_count > 0)
    }

    /// What the first event that is held in a `lane` lacks, if the peer is the cause.
    pub fn shortage_of(&self, lane: Lane) -> Option<Shortage> {
        let lacks_credit = lane.needs_credit() && self.credits.available() == 0;
        let room = self.room[lane as usize].has_asked().then_some(Shortage::Room);
        lacks_credit.then_some(Shortage::Credit).or(room)
    }

    /// The events that are held in a `lane`, oldest first, each with whether its access has yet to end.
    pub fn held(&self, lane: Lane) -> impl Iterator<Item = (&Continuation, bool)> {
        self.held[lane as usize].iter().map(|event| (&event.token.then, event.token.is_blocked))
    }

    /// Whether an id by value may go now.
    #[inline(always)]
    pub fn has_credit(&self) -> bool {
        self.held_count == 0 && self.credits.available() > 0
    }

    /// Takes the credit and the room for an event that goes now, if it would overtake none.
    #[inline(always)]
    pub fn try_spend(&mut self, Charge { lane, bytes }: Charge) -> bool {
        let is_allowed = (self.held_count == 0 || self.held[lane as usize].is_empty())
            && (!lane.needs_credit() || self.credits.available() > 0)
            && (bytes == 0 || self.room[lane as usize].available() >= bytes);
        if is_allowed {
            self.spend(Charge { lane, bytes });
        }
        is_allowed
    }

    #[inline(always)]
    pub fn spend(&mut self, Charge { lane, bytes }: Charge) {
        self.credits.spend(lane.needs_credit().into());
        self.room[lane as usize].spend(bytes);
    }

    /// Takes back the credit of an event that will never arrive. Its room is made good when we
    /// next ask for more.
    pub fn refund(&mut self, lane: Lane) {
        self.credits.refund(lane.needs_credit().into());
    }

    /// The peer has probed `count` events.
    pub fn grant(&mut self, count: u64) {
        self.credits.grant(count);
    }

    /// The peer has room for so many bytes of a lane, counted from the start.
    pub fn grant_room(&mut self, lane: Lane, total: u64) {
        self.room[lane as usize].grant_total(total);
    }

    /// Has the events that wait for room ask for it again.
    pub fn forget_requests(&mut self) {
        self.room.iter_mut().for_each(Credits::forget_request);
    }

    /// Keeps an event until there is credit and room, and gives its position. One that comes
    /// `after` an access also waits to be [unblocked](Self::unblock) at the end of that.
    pub fn hold(
        &mut self,
        event: Message<'_>,
        then: Continuation,
        after: Option<Access<'_>>,
    ) -> Result<u64, Error> {
        let held = &mut self.held[event.charge().lane as usize];
        let mut operation =
            held.reserve(1).and_then(|()| event.to_operation()).map_err(|_| Error::OutOfMemory)?;
        if after.is_some_and(|access| !matches!(access, Access::None)) {
            operation.mark_overdue();
        }
        self.held_count += 1;
        Ok(held.push(Queued { operation, token: Held { then, is_blocked: after.is_some() } }))
    }

    /// The data of the remote id at this `position` has landed.
    pub fn unblock(&mut self, position: u64) {
        self.held[Lane::Ids as usize].at(position).token.is_blocked = false;
    }

    /// Takes a held event out.
    pub fn withdraw(&mut self, lane: Lane, position: u64) -> Continuation {
        let held = &mut self.held[lane as usize];
        if position == held.start() {
            self.room[lane as usize].forget_request();
        }
        self.held_count -= 1;
        held.withdraw(position).token.then
    }

    /// Where the event of a `request` is, if it is held. No request has more than one.
    pub fn find(&mut self, request: u32) -> Result<Option<(Lane, u64)>, Fault> {
        for lane in Lane::ALL {
            if let Some(position) = self.held[lane as usize].positions_of(request)?.next() {
                return Ok(Some((lane, position)));
            }
        }
        Ok(None)
    }

    /// Gives `link` the events that may go now. A rank that `is_leaving` does not wait for credit,
    /// which only the peer's program can return.
    pub fn release(
        &mut self,
        link: &mut Link<Continuation>,
        outbox: &mut Outbox,
        is_leaving: bool,
    ) {
        for lane in Lane::ALL {
            // Without memory an event can wait for the link's backlog to shorten.
            while let Some(first) = self.held[lane as usize].front()
                && !first.token.is_blocked
                && link.reserve(1).is_ok()
            {
                let (charge, room) =
                    (charge_of(&first.operation.get()), &mut self.room[lane as usize]);
                if lane.needs_credit() && self.credits.available() == 0 && !is_leaving {
                    if self.credits.ask() {
                        outbox.push(Message::NeedCredit);
                    }
                    break;
                }
                if room.available() < charge.bytes {
                    if room.ask() {
                        outbox.push(Message::NeedRoom {
                            lane,
                            used: room.spent(),
                            bytes: charge.bytes,
                        });
                    }
                    break;
                }
                self.spend(charge);
                link.push(self.pop(lane).expect("it was there a moment ago"));
            }
        }
    }

    /// Takes the oldest event of a lane out.
    pub fn pop(&mut self, lane: Lane) -> Option<Queued<Continuation>> {
        let (_, Queued { operation, token }) = self.held[lane as usize].pop()?;
        self.held_count -= 1;
        Some(Queued { operation, token: token.then })
    }

    /// The bytes of the events that are held back.
    pub fn held_bytes(&self) -> usize {
        self.held.iter().flat_map(Queue::iter).map(|event| event.operation.get().len()).sum()
    }

    /// A number that goes up whenever a held event goes.
    pub fn released(&self) -> u64 {
        self.held.iter().map(Queue::start).sum()
    }

    /// Gives back the memory of a past burst.
    pub fn trim(&mut self, keep: usize) {
        self.held.iter_mut().for_each(|held| held.trim(keep));
    }
}

fn charge_of(event: &Operation<'_>) -> Charge {
    let message = event.message.as_ref().expect("an event is a message");
    message::charge_of(message.kind, message.body.bytes().len())
}
