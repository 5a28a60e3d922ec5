//! The calls that block. Each spins briefly, then yields, and then sleeps.

use std::cell::RefCell;
use std::ffi::CStr;
use std::time::{Duration, Instant};
use std::{mem, thread};

use super::Runtime;
use super::awaited::Awaited;
use crate::error::Error;
use crate::log::{STUCK, Stuck};
use crate::protocol::{Class, Event, Ledger, Outlook, Queues, RequestId, Share, Ticket, Wanted};
use crate::sys::sync::GRACE;
use crate::{Rank, log};

const SPIN: Duration = Duration::from_micros(50);
const YIELD: Duration = Duration::from_micros(500);
const POLLS_PER_CLOCK_READING: u32 = 16;

/// A sleeper looks at its condition this often, for those that also depend on the time.
const LONGEST_SLEEP: Duration = Duration::from_secs(1);

impl Runtime {
    /// Repeats `attempt` until it gives a value or `timeout` has passed. It is told whether the
    /// wait is about to sleep.
    pub(super) fn poll_until<T>(
        &self,
        timeout: Option<Duration>,
        awaited: &dyn Fn() -> Awaited,
        mut attempt: impl FnMut(bool) -> Option<T>,
    ) -> Option<T> {
        let mut stuck = Stuck::default();
        let mut attempt = |is_drowsy| {
            let outcome = attempt(is_drowsy);
            if outcome.is_none() && is_drowsy && stuck.is_due() {
                self.explain(awaited());
            }
            outcome
        };
        let (mut started, mut idle_since, mut reviewed) = (None, None, None);
        let mut polls = 0_u32;
        loop {
            self.attend();
            if self.engine.progress() {
                idle_since = None;
            }
            if let Some(value) = attempt(false) {
                return Some(value);
            }
            polls = polls.wrapping_add(1);
            let hurried = self.crowded || timeout.is_some();
            if !hurried && !polls.is_multiple_of(POLLS_PER_CLOCK_READING) {
                continue;
            }
            let now = Instant::now();
            let started = *started.get_or_insert(now);
            // Other traffic may keep the wait awake, and it must still look into its own case.
            if now - *reviewed.get_or_insert(now) > LONGEST_SLEEP / 8 {
                reviewed = Some(now);
                if let Some(value) = attempt(true) {
                    return Some(value);
                }
            }
            if timeout.is_some_and(|timeout| now - started >= timeout) {
                return None;
            }
            match now - *idle_since.get_or_insert(now) {
                idle if idle < SPIN && !self.crowded => {}
                idle if idle < YIELD => thread::yield_now(),
                _ => match self.sleep(started, timeout, &mut attempt) {
                    Some(value) => return Some(value),
                    None => idle_since = None,
                },
            }
        }
    }

    /// Sleeps until something happens, the time is up, or `attempt` succeeds.
    #[cold]
    fn sleep<T>(
        &self,
        started: Instant,
        timeout: Option<Duration>,
        attempt: &mut dyn FnMut(bool) -> Option<T>,
    ) -> Option<T> {
        let station = self.engine.host();
        let drowsy = station.sleepers.join();
        station.hand_over();
        // The first sleep is short, because a waker's fence is a light one.
        let mut nap = GRACE;
        loop {
            let waited = started.elapsed();
            if let Some(value) = attempt(true) {
                return Some(value);
            }
            let left = timeout.map_or(Some(nap), |timeout| timeout.checked_sub(waited))?;
            if drowsy.sleep(nap.min(left)) {
                return None;
            }
            nap = LONGEST_SLEEP;
        }
    }

    /// [`poll_until`](Self::poll_until) for a call that `photon_finalize` may cut short.
    fn wait_within<T>(
        &self,
        timeout: Option<Duration>,
        awaited: &dyn Fn() -> Awaited,
        mut attempt: impl FnMut(bool) -> Result<Option<T>, Error>,
    ) -> Result<Option<T>, Error> {
        let evicted = || self.engine.host().is_evicting().then_some(Err(Error::NotInitialized));
        self.poll_until(timeout, awaited, |is_drowsy| {
            attempt(is_drowsy).transpose().or_else(evicted)
        })
        .transpose()
    }

    fn wait_for<T>(
        &self,
        awaited: &dyn Fn() -> Awaited,
        attempt: impl FnMut(bool) -> Result<Option<T>, Error>,
    ) -> Result<T, Error> {
        Ok(self.wait_within(None, awaited, attempt)?.expect("only a time-out gives nothing"))
    }

    /// Connects to `peer`, and names the transport.
    pub fn wait_transport(&self, peer: Rank) -> Result<&'static CStr, Error> {
        self.engine.reopen(peer);
        self.wait_for(&|| Awaited::Connection(peer), |_| self.engine.transport_to(peer))
    }

    /// Waits until all that was posted to `peer`, or to any rank, has landed.
    pub fn flush(&self, peer: Option<Rank>) -> Result<(), Error> {
        let flush = RefCell::new(self.engine.begin_flush(peer)?);
        self.wait_for(&|| Awaited::Flush(flush.borrow().awaited_peer()), |_| {
            Ok(self.engine.has_flush_ended(&mut flush.borrow_mut())?.then_some(()))
        })
    }

    /// Makes a `post` with completion. Unless it `has_local_id`, the program has nothing to pace
    /// itself by, so at `cap.max_rd` this waits if the transport alone can make room.
    #[inline(always)]
    pub fn post_paced(
        &self,
        has_local_id: bool,
        post: impl Fn() -> Result<(), Error>,
    ) -> Result<(), Error> {
        loop {
            match post() {
                Err(Error::TooManyRequests { peer, .. })
                    if !has_local_id && self.wait_for_room(peer)? => {}
                outcome => return outcome,
            }
        }
    }

    /// Says whether room came.
    #[cold]
    fn wait_for_room(&self, peer: Rank) -> Result<bool, Error> {
        self.wait_for(&|| Awaited::Room(peer), |_| {
            Ok(match self.engine.outlook(peer) {
                Outlook::Room => Some(true),
                Outlook::Draining => None,
                Outlook::Full => Some(false),
            })
        })
    }

    /// Waits for a request to end, and releases it.
    pub fn wait_request(&self, id: RequestId) -> Result<(), Error> {
        let awaited = || Awaited::Request(id, self.engine.class_of(id));
        self.wait_for(&awaited, |_| Ok(self.engine.reap(id)?.then_some(())))?;
        self.check_output_was_written()
    }

    /// Once another thread has begun to exit, a request or a collective ends without its result.
    #[inline]
    fn check_output_was_written(&self) -> Result<(), Error> {
        if self.engine.host().is_leaving() { Err(Error::NotInitialized) } else { Ok(()) }
    }

    /// Joins a collective as the engine does, and waits for the end of one that blocks.
    #[inline]
    pub fn join_collective<'a>(
        &self,
        id: RequestId,
        share: impl FnOnce(u32, (usize, usize)) -> Result<Share<'a>, Error>,
    ) -> Result<(), Error> {
        let share = |kind, place| {
            share(kind, place).inspect(|share| {
                if share.is_blocking {
                    self.attend();
                }
            })
        };
        let ticket = self.engine.join_collective(id, !self.crowded, share)?;
        ticket.map_or(Ok(()), |ticket| self.wait_collective(ticket))
    }

    #[inline(never)]
    fn wait_collective(&self, ticket: Ticket) -> Result<(), Error> {
        let awaited = || Awaited::Collective(self.engine.awaited_member(ticket));
        let ended = self
            .wait_for(&awaited, |_| Ok(self.engine.has_collective_ended(ticket)?.then_some(())));
        ended.inspect_err(|_| self.engine.abandon_collective(ticket))?;
        self.check_output_was_written()
    }

    /// Waits for any request of `class` to end, and releases it. It may have failed.
    pub fn wait_any(&self, class: Class) -> Result<(RequestId, Result<(), Error>), Error> {
        self.wait_for(&|| Awaited::AnyRequest(class), |_| Ok(self.engine.reap_any(class)))
    }

    /// Waits for a matching offer from `peer`, and gives a handle to it.
    pub fn wait_offer(&self, peer: Rank, wanted: Wanted) -> Result<RequestId, Error> {
        self.engine.reopen(peer);
        self.wait_for(&|| Awaited::Offer(peer, wanted), |_| self.engine.take_offer(peer, wanted))
    }

    /// Waits for a send request with `tag`, and names its sender.
    pub fn wait_send_request(&self, tag: i32) -> Result<Rank, Error> {
        let mut is_new = true;
        self.wait_for(&|| Awaited::SendRequest(tag), |is_drowsy| {
            // In this order, the last words of the last rank to go are not missed.
            let senders_left = match is_drowsy {
                true => self.engine.check_not_alone(mem::take(&mut is_new)),
                false => Ok(()),
            };
            self.engine
                .take_send_request(tag)
                .map_or(senders_left.map(|()| None), |it| Ok(Some(it)))
        })
    }

    /// A probe that waits, for ever if there is no `timeout`. It fails if no event can come.
    pub fn wait_event(
        &self,
        sender: Option<Rank>,
        queues: Queues,
        timeout: Option<Duration>,
    ) -> Result<Option<Event>, Error> {
        let mut is_new = true;
        self.wait_within(timeout, &|| Awaited::Event(sender, queues), |is_drowsy| {
            let senders_left = match sender {
                _ if !queues.remote => Ok(()),
                Some(peer) if is_new || is_drowsy => {
                    if mem::take(&mut is_new) {
                        self.engine.reopen(peer);
                    }
                    self.engine.transport_to(peer).map(drop)
                }
                None if timeout.is_none() && is_drowsy => {
                    self.engine.check_not_alone(mem::take(&mut is_new))
                }
                _ => Ok(()),
            };
            match self.engine.probe(sender, queues) {
                None if senders_left.is_err()
                    && queues.local
                    && self.engine.expects_local_event() =>
                {
                    Ok(None)
                }
                None => senders_left.map(|()| None),
                event => Ok(event),
            }
        })
    }

    /// Says what a wait that is stuck waits for.
    #[cold]
    pub(super) fn explain(&self, awaited: Awaited) {
        match awaited.peer().and_then(|peer| self.engine.standing(peer)) {
            Some(standing) => log!(Info, "{STUCK} {awaited}, which is {standing}"),
            None => log!(Info, "{STUCK} {awaited}"),
        }
        match awaited {
            Awaited::Offer(peer, wanted) => self.warn_of_mismatch(Some(peer), wanted),
            Awaited::SendRequest(tag) => {
                self.warn_of_mismatch(None, Wanted { ledger: Ledger::Send, tag, size: None });
            }
            Awaited::Event(_, Queues { local: true, .. }) => {
                if let member @ Some(_) = self.engine.any_awaited_member() {
                    self.explain(Awaited::Collective(member));
                }
            }
            _ => {}
        }
    }

    /// A wait that is stuck beside an offer that does not match is taken for a mistake.
    fn warn_of_mismatch(&self, peer: Option<Rank>, wanted: Wanted) {
        let Some((sender, offer)) = self.engine.peek_offer(peer, wanted.ledger) else { return };
        let size = wanted.size.map_or_else(|| "any size".into(), |size| format!("size {size}"));
        log!(
            Warn,
            "a wait for tag {} and {size} has been stuck for {} s beside an offer from rank {sender} \
             with tag {} and size {}",
            wanted.tag,
            Stuck::after().as_secs_f64(),
            offer.tag,
            offer.size
        );
    }
}
