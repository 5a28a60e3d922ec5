//! Replacing a channel that has failed while both ends live.
//!
//! Each end drops its channel before it says so, and the offers begin only once both have. So
//! nothing of the old channel can land after anything of the new. They go on until the timeout,
//! since a port that is down may come back.

use std::time::{Duration, Instant};

use super::{Negotiation, Progress, Role, Stage};
use crate::error::Fault;
use crate::settings::TransportKind;
use crate::wireup::message::Message;
use crate::wireup::{Notice, Subscriber};

/// The time between two rounds of offers.
const PAUSE: Duration = Duration::from_millis(250);

pub struct Replacement {
    /// How many of our frames the peer has applied, once it has said so.
    pub their_applied: Option<u64>,
    deadline: Instant,
    /// Why the latest transport failed. That is worth a line only if none works in the end.
    pub last_notice: Option<Notice>,
}

impl Negotiation {
    /// Whether a channel is being replaced.
    pub fn is_replacing(&self) -> bool {
        self.replacement.is_some()
    }

    /// Whether the peer may still be speaking of a channel, when we are at this `stage`.
    pub(super) fn has_had_channel(&self, stage: &Stage) -> bool {
        matches!(stage, Stage::Finished) || self.is_replacing()
    }

    /// Begins to replace the channel, unless the peer has begun already.
    pub fn replace(&mut self, subscriber: &dyn Subscriber) -> Result<Progress, Fault> {
        if !self.is_finished() {
            return Ok(Progress::Continuing);
        }
        self.begin_replacement(None, subscriber)
    }

    pub(super) fn begin_replacement(
        &mut self,
        their_applied: Option<u64>,
        subscriber: &dyn Subscriber,
    ) -> Result<Progress, Fault> {
        if self.plan.role == Role::Endpoint {
            // Its program has been told what carries it.
            self.plan.transports.retain(|it| it.kind() == TransportKind::Verbs);
        }
        let deadline = Instant::now() + self.plan.timeout;
        self.replacement = Some(Replacement { their_applied, deadline, last_notice: None });
        self.suspend(subscriber)
    }

    /// Drops our end of the channel, and says so.
    pub(super) fn suspend(&mut self, subscriber: &dyn Subscriber) -> Result<Progress, Fault> {
        self.stage = Stage::Suspending;
        let Some(applied) = subscriber.suspend(self.peer) else { return Ok(Progress::Trying) };
        self.send(&Message::Replace(applied))?;
        self.offer_once_both_have_dropped(subscriber)
    }

    fn offer_once_both_have_dropped(
        &mut self,
        subscriber: &dyn Subscriber,
    ) -> Result<Progress, Fault> {
        if self.replacement.as_ref().is_some_and(|it| it.their_applied.is_none()) {
            self.stage = Stage::Suspended;
            return Ok(Progress::Continuing);
        }
        (self.stage, self.tried) = (Stage::AwaitingOffer, 0);
        if self.dialed { self.offer_next(None, subscriber) } else { Ok(Progress::Continuing) }
    }

    /// The peer has dropped its end with so many frames `applied`, while we were at `stage`.
    pub(super) fn follow_replacement(
        &mut self,
        stage: Stage,
        applied: u64,
        subscriber: &dyn Subscriber,
    ) -> Result<Progress, Fault> {
        match (stage, &mut self.replacement) {
            (Stage::Suspending, Some(replacement)) => {
                replacement.their_applied = Some(applied);
                self.suspend(subscriber)
            }
            (Stage::Suspended, Some(replacement)) => {
                replacement.their_applied = Some(applied);
                self.offer_once_both_have_dropped(subscriber)
            }
            // The dialer can use a channel a moment before the listener has it.
            (stage @ (Stage::Finished | Stage::Answered { is_ready: true, .. }), _)
                if self.may_replace =>
            {
                drop(stage);
                self.begin_replacement(Some(applied), subscriber)
            }
            _ => Err(Fault::Protocol("it spoke out of turn")),
        }
    }

    /// The dialer has offered every transport in vain. A first connection tries again only if a port
    /// is down.
    pub(super) fn pause_or_fail(&mut self, subscriber: &dyn Subscriber) -> Result<Progress, Fault> {
        let next = Instant::now() + PAUSE;
        let is_link_down = self.last_failure.is_some_and(Fault::is_link_down);
        let first = is_link_down.then(|| self.began + self.plan.timeout);
        let deadline = self.replacement.as_ref().map(|it| it.deadline).or(first);
        if self.plan.role != Role::Endpoint && deadline.is_some_and(|deadline| next < deadline) {
            self.stage = Stage::Pausing(next);
            return Ok(Progress::Trying);
        }
        Err(self.give_up(self.last_failure.unwrap_or(Fault::NoPath), subscriber))
    }

    /// The connection ends with `fault`, so says why the latest transport failed, if that was held back.
    pub(super) fn give_up(&mut self, fault: Fault, subscriber: &dyn Subscriber) -> Fault {
        let notice = self.replacement.as_mut().and_then(|it| it.last_notice.take());
        notice.into_iter().for_each(|notice| subscriber.notice(notice));
        fault
    }

    /// Starts another round of offers, if the pause that lasts `until` then is over.
    pub(super) fn end_pause(
        &mut self,
        until: Instant,
        subscriber: &dyn Subscriber,
    ) -> Result<Progress, Fault> {
        if Instant::now() < until {
            self.stage = Stage::Pausing(until);
            return Ok(Progress::Trying);
        }
        self.tried = 0;
        self.offer_next(None, subscriber)
    }
}
