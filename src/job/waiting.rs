//! The calls that block.

use std::cell::RefCell;
use std::ffi::CStr;
use std::mem;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use super::collective::{CollectiveId, Communicator, Intent, Pattern};
use super::flush::Flush;
use super::session::{Continuation, OTHER_EVENTS};
use super::{Awaited, Class, Event, Job, Ledger, Queues, RequestId, Share, Wanted};
use crate::error::Error;
use crate::log::{STUCK, Stuck};
use crate::numeric::Element;
use crate::rma::Status;
use crate::sys::bytes::{Destination, Source};
use crate::sys::interruption;
use crate::{Rank, log, rma};

impl Job {
    /// [`rma::poll_until`], which shows `photon-info` what is `awaited`, and the log if that takes long.
    pub(super) fn poll_until<T>(
        &self,
        timeout: Option<Duration>,
        awaited: &dyn Fn() -> Awaited,
        attempt: impl FnMut(bool) -> Option<T>,
    ) -> Option<T> {
        self.poll_until_every((timeout, rma::LONGEST_SLEEP), awaited, attempt)
    }

    /// The same for [`rma::poll_until_every`].
    fn poll_until_every<T>(
        &self,
        times: (Option<Duration>, Duration),
        awaited: &dyn Fn() -> Awaited,
        mut attempt: impl FnMut(bool) -> Option<T>,
    ) -> Option<T> {
        let (mut stuck, mut call) = (Stuck::default(), self.blocked_calls.prepare());
        rma::poll_until_every(self, &self.worker.wakeup().waiters, times, |is_slow| {
            let outcome = attempt(is_slow);
            if outcome.is_none() && is_slow {
                call.update(awaited());
                if stuck.is_due() {
                    self.explain(awaited());
                }
            }
            outcome
        })
    }

    /// Makes the calls that are blocked, and any that would block, fail.
    pub fn interrupt_waits(&self) {
        self.is_interrupted.store(true, SeqCst);
        self.worker.wakeup().waiters.wake_regardless();
    }

    /// [`poll_until_every`](Self::poll_until_every) for a call that may be interrupted, by
    /// [`interrupt_waits`](Self::interrupt_waits) or by its thread's [check](interruption).
    pub(super) fn wait_every<T>(
        &self,
        times: (Option<Duration>, Duration),
        awaited: &dyn Fn() -> Awaited,
        mut attempt: impl FnMut(bool) -> Result<Option<T>, Error>,
    ) -> Result<Option<T>, Error> {
        let interrupted = || self.is_interrupted.load(SeqCst).then_some(Err(Error::NotInitialized));
        self.poll_until_every(times, awaited, |is_slow| {
            let stopped =
                || (is_slow && interruption::is_requested()).then_some(Err(Error::Interrupted));
            attempt(is_slow).transpose().or_else(interrupted).or_else(stopped)
        })
        .transpose()
    }

    fn wait_for<T>(
        &self,
        awaited: &dyn Fn() -> Awaited,
        attempt: impl FnMut(bool) -> Result<Option<T>, Error>,
    ) -> Result<T, Error> {
        let outcome = self.wait_every((None, rma::LONGEST_SLEEP), awaited, attempt)?;
        Ok(outcome.expect("only a time-out gives nothing"))
    }

    /// Connects to `peer`, and names the transport.
    pub fn wait_transport(&self, peer: Rank) -> Result<&'static CStr, Error> {
        self.reopen(peer);
        self.wait_for(&|| Awaited::Connection(peer), |_| self.transport_to(peer))
    }

    /// Waits until all that was posted to `peer`, or to any rank, has landed.
    pub fn flush(&self, peer: Option<Rank>) -> Result<(), Error> {
        let flush = RefCell::new(self.begin_flush(peer)?);
        self.wait_for(&|| Awaited::Flush(flush.borrow().awaited_peer()), |_| {
            Ok(self.has_flush_ended(&mut flush.borrow_mut())?.then_some(()))
        })
    }

    /// Waits until what was posted to `peer` has ended, well or badly, and so has given its buffers
    /// up. It reports nothing, and cannot be interrupted.
    pub fn wait_until_ended(&self, peer: Rank) {
        let mut has_ended = self.watch_posted(peer);
        self.poll_until(None, &|| Awaited::Flush(Some(peer)), |_| has_ended());
    }

    /// [`wait_until_ended`](Self::wait_until_ended) that can be interrupted.
    pub fn try_wait_until_ended(&self, peer: Rank) -> Result<(), Error> {
        let mut has_ended = self.watch_posted(peer);
        self.wait_for(&|| Awaited::Flush(Some(peer)), |_| Ok(has_ended()))
    }

    /// Makes an attempt that succeeds once what has been posted to `peer` so far has ended.
    fn watch_posted(&self, peer: Rank) -> impl FnMut() -> Option<()> {
        let (mut flush, mut is_posted) = (Flush::default(), false);
        move || {
            if self.worker.lock(peer).link.tokens().next().is_none() {
                return Some(());
            }
            // Other threads may keep the link busy, so a flush marks the end of what counts.
            is_posted = is_posted || self.add_to_flush(&mut flush, [peer].into_iter()).is_ok();
            is_posted.then(|| self.flush_outcome(&mut flush)).flatten().map(drop)
        }
    }

    /// Makes a `post` with completion. Unless it `has_local_id`, the program has nothing to pace
    /// itself by, so at `cap.max_rd` this waits if the transport alone can make room.
    pub(super) fn post_paced(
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

    /// Says whether room came. It does not if only a probe, here or at the peer, could make some.
    #[cold]
    fn wait_for_room(&self, peer: Rank) -> Result<bool, Error> {
        self.wait_for(&|| Awaited::Room(peer), |_| {
            let rma::Connection { link, session, .. } = &*self.worker.lock(peer);
            let frees_its_place = |then: &Continuation| match then {
                Continuation::Report { local, .. } => local.is_none(),
                // Its id is next, and may be one that reports nothing here.
                Continuation::Unblock(_) => session.sender.shortage().is_none(),
                _ => false,
            };
            let has_room = session.live() < session.limit;
            Ok((has_room || !link.tokens().any(frees_its_place)).then_some(has_room))
        })
    }

    /// Waits for a request to end, and releases it.
    pub fn wait_request(&self, id: RequestId) -> Result<(), Error> {
        let awaited = || Awaited::Request(id, self.class_of(id));
        if !self.reap(id)? {
            self.wait_for(&awaited, |is_slow| {
                Ok(((is_slow || self.has_other_events(id.peer())) && self.reap(id)?).then_some(()))
            })?;
        }
        self.check_output_was_written()
    }

    /// Once another thread has begun to exit, a request or a collective ends without its result.
    #[inline]
    fn check_output_was_written(&self) -> Result<(), Error> {
        if self.is_leaving() { Err(Error::NotInitialized) } else { Ok(()) }
    }

    /// Joins a collective and waits for the end of one that blocks.
    #[inline]
    pub fn join_collective<'a>(
        &self,
        id: RequestId,
        share: impl FnOnce(u32, (usize, usize)) -> Result<Share<'a>, Error>,
    ) -> Result<(), Error> {
        let share = |kind, place| {
            share(kind, place).inspect(|share| {
                if share.is_blocking {
                    self.worker.note_polling();
                }
            })
        };
        let collective = self.start_collective(id, share)?;
        collective.map_or(Ok(()), |collective| self.wait_collective(collective))
    }

    /// Joins a barrier of all ranks, or a collective of theirs on the bytes in an input and an output
    /// `buffers`, and waits for its end.
    pub fn join_world(
        &self,
        pattern: Pattern,
        buffers: Option<(Source<'_>, Destination<'static>)>,
    ) -> Result<(), Error> {
        let (input, output) = buffers.unzip();
        let (len, element) = (input.map_or(0, Source::len), input.map(|_| Element::U8));
        let share =
            Share { pattern, is_blocking: true, len, input, output, element, operator: None };
        let request = self.intend_collective(Intent::new(Communicator(0), 0, None))?;
        // The request is left only if the collective never began.
        self.join_collective(request, |_, _| Ok(share))
            .inspect_err(|_| _ = self.cancel_collective(request))
    }

    #[inline(never)]
    fn wait_collective(&self, collective: CollectiveId) -> Result<(), Error> {
        let awaited = || Awaited::Collective(self.awaited_member(collective));
        let ended =
            self.wait_for(&awaited, |_| Ok(self.has_collective_ended(collective)?.then_some(())));
        ended.inspect_err(|_| self.abandon_collective(collective))?;
        self.check_output_was_written()
    }

    /// Waits for any request of `class` to end, and releases it. It may have failed.
    pub fn wait_any(&self, class: Class) -> Result<(RequestId, Result<(), Error>), Error> {
        self.wait_for(&|| Awaited::AnyRequest(class), |_| Ok(self.reap_any(class)))
    }

    /// Waits for a matching offer from `peer`, and gives a handle to it.
    pub fn wait_offer(&self, peer: Rank, wanted: Wanted) -> Result<RequestId, Error> {
        // Most often the offer has come already.
        if self.has_other_events(peer)
            && let Ok(Some(handle)) = self.take_offer(peer, wanted)
        {
            return Ok(handle);
        }
        self.reopen(peer);
        let mut is_new = true;
        self.wait_for(&|| Awaited::Offer(peer, wanted), |is_slow| {
            match mem::take(&mut is_new) || is_slow || self.has_other_events(peer) {
                true => self.take_offer(peer, wanted),
                false => Ok(None),
            }
        })
    }

    /// Whether `peer` has offers, messages, or requests that have ended. It takes no lock.
    #[inline]
    fn has_other_events(&self, peer: Rank) -> bool {
        self.worker.known_peer(peer).is_none_or(|it| it.status().intersects(OTHER_EVENTS))
    }

    /// Waits for a send request with `tag`, and names its sender.
    pub fn wait_send_request(&self, tag: i32) -> Result<Rank, Error> {
        let mut is_new = true;
        self.wait_for(&|| Awaited::SendRequest(tag), |is_slow| {
            // In this order, the last words of the last rank to go are not missed.
            let senders_left = match is_slow {
                true => self.check_not_alone(mem::take(&mut is_new)),
                false => Ok(()),
            };
            self.take_send_request(tag).map_or(senders_left.map(|()| None), |it| Ok(Some(it)))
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
        let awaited = || Awaited::Event(sender, queues);
        let event = self.wait_every((timeout, rma::LONGEST_SLEEP), &awaited, |is_slow| {
            let senders_left = match sender {
                _ if !queues.remote => Ok(()),
                Some(peer) if is_new || is_slow => {
                    if mem::take(&mut is_new) {
                        self.reopen(peer);
                    }
                    self.transport_to(peer).map(drop)
                }
                None if timeout.is_none() && is_slow => {
                    self.check_not_alone(mem::take(&mut is_new))
                }
                _ => Ok(()),
            };
            match self.probe(sender, queues) {
                None if senders_left.is_err() && queues.local && self.expects_local_event() => {
                    Ok(None)
                }
                None => senders_left.map(|()| None),
                event => Ok(event),
            }
        });
        if !matches!(event, Ok(Some(_))) {
            self.worker.refresh_status_fd(Status::empty());
        }
        event
    }

    /// Says what a wait that is stuck waits for.
    #[cold]
    pub(super) fn explain(&self, awaited: Awaited) {
        match awaited.peer().and_then(|peer| self.report_on(peer)) {
            Some(report) => log!(Info, "{STUCK} {awaited}, which is {report}"),
            None => log!(Info, "{STUCK} {awaited}"),
        }
        match awaited {
            Awaited::Offer(peer, wanted) => self.warn_of_mismatch(Some(peer), wanted),
            Awaited::SendRequest(tag) => {
                self.warn_of_mismatch(None, Wanted { ledger: Ledger::Send, tag, size: None });
            }
            Awaited::Event(_, Queues { local: true, .. }) => {
                if let member @ Some(_) = self.any_awaited_member() {
                    self.explain(Awaited::Collective(member));
                }
            }
            _ => {}
        }
    }

    /// A wait that is stuck beside an offer that does not match is taken for a mistake.
    fn warn_of_mismatch(&self, peer: Option<Rank>, wanted: Wanted) {
        let Some((sender, offer)) = self.peek_offer(peer, wanted.ledger) else { return };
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
