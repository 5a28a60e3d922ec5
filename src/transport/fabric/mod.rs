//! Any network that libfabric drives: an [`Adapter`] with one reliable-datagram endpoint.

mod abi;
mod choice;
mod contexts;
mod domain;
mod endpoint;
mod info;
mod library;
mod offset_key;
mod providers;
mod queue;
mod setup;
mod wait_object;
mod wake;

use std::any::Any;
use std::ffi::CString;
use std::mem;
use std::net::Ipv6Addr;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use arrayvec::ArrayVec;

use self::domain::Domain;
use self::endpoint::{Endpoint, POLL_BATCH};
use self::queue::PeerQueue;
pub use self::setup::{is_demanded, open, precedes_verbs, survey};
use self::wait_object::{WaitObject, WaitState};
use self::wake::WakeBudget;
use super::Device;
use super::adapter::{Adapter, Event, Queue, QueueId, Receive};
use crate::error::{Fault, PinFailure};
use crate::memory::{Extent, Pin, Pinner, Rights};
use crate::settings::TransportKind;
use crate::sys::interfaces;
use crate::sys::lock::{Lock, Mutex, note_missed_lock};
use crate::sys::stack::Stack;

const STOPPED: Fault = Fault::Adapter("the endpoint is closed");

/// How often `fi_trywait` is tried, with a poll in between, before a timer is used instead.
const TRIES_AT_SLEEP: usize = 3;

struct Fabric {
    /// The provider allocates under this lock. So an allocator's hook, which may poll, never waits
    /// for it.
    state: Lock<State>,
    /// Receive buffers that the next poll will post. There is room for all.
    returned: Mutex<Vec<Receive>>,
    /// Whether `returned` may have any, so that an idle poll need not lock it.
    has_returned: AtomicBool,
    domain: Arc<Domain>,
    wait_object: WaitObject,
    /// The endpoint's address, from `fi_getname`.
    name: Vec<u8>,
    /// How much work one peer may have with the provider.
    depth: usize,
    /// The provider can be trusted with the keys of registrations.
    pins: bool,
    /// The provider has nothing to sleep on, so peers must wake us.
    needs_waking: bool,
}

struct State {
    /// It is `None` once the adapter has been stopped.
    endpoint: Option<Endpoint>,
    poll_state: PollState,
    stack: Stack,
    /// The buffers of channels that ended with work outstanding.
    orphans: Vec<Arc<dyn Any + Send + Sync>>,
}

/// What polling keeps besides the endpoint.
struct PollState {
    /// Receive buffers that are yet to be posted. There is room for all.
    idle: Vec<Receive>,
    wait_state: WaitState,
    wake_budget: WakeBudget,
    queues: usize,
    /// The provider has had no room for something, and will not say when it has.
    was_refused: bool,
}

impl State {
    #[inline]
    fn with_endpoint<T>(
        &mut self,
        call: impl FnOnce(&mut Endpoint, &mut PollState) -> T,
    ) -> Option<T> {
        self.endpoint
            .as_mut()
            .map(|endpoint| self.stack.run(|| call(endpoint, &mut self.poll_state)))
    }
}

impl Fabric {
    /// Runs `call` where it may use the provider, unless the endpoint is closed.
    #[inline]
    fn with_endpoint<T>(&self, call: impl FnOnce(&mut Endpoint, &mut PollState) -> T) -> Option<T> {
        self.state.lock().with_endpoint(call)
    }

    /// Posts the receive buffers that have come back, as far as the endpoint wants them. Says
    /// whether the provider took all that it was given.
    #[inline]
    fn post_returned_receives(&self, endpoint: &mut Endpoint, idle: &mut Vec<Receive>) -> bool {
        let has_any = self.has_returned.load(Relaxed) || !idle.is_empty();
        !(has_any && endpoint.wants_receives()) || self.post_idle_receives(endpoint, idle)
    }

    #[inline(never)]
    fn post_idle_receives(&self, endpoint: &mut Endpoint, idle: &mut Vec<Receive>) -> bool {
        if self.has_returned.load(Relaxed) {
            let mut returned = self.returned.lock();
            self.has_returned.store(false, Relaxed);
            idle.append(&mut returned);
        }
        while let Some(receive) = idle.pop_if(|_| endpoint.wants_receives()) {
            // SAFETY: the caller of `post_receives` has vouched for the buffer.
            let posted = unsafe { endpoint.post_receive(&receive) };
            if posted != Ok(true) {
                idle.push(receive);
                endpoint.events.extend(posted.err().map(Event::Broken));
                return false;
            }
        }
        true
    }
}

impl Pinner for Fabric {
    fn pin(&self, extent: Extent, rights: Rights) -> Result<Pin, PinFailure> {
        self.domain.pin(extent, rights)
    }
}

impl Adapter for Fabric {
    fn kind(&self) -> TransportKind {
        TransportKind::Fabric
    }

    fn device(&self) -> Device {
        let offer = &self.domain.offer;
        // The name of an endpoint with no IP address begins with the nearest thing to a GID.
        let mut start = [0; 16];
        start.iter_mut().zip(&self.name).for_each(|(to, &from)| *to = from);
        let gid = offer.address.map_or(Ipv6Addr::from(start), interfaces::as_ipv6);
        Device {
            name: CString::new(&*offer.domain).unwrap_or_default(),
            ipv4: gid.to_ipv4_mapped(),
            gid,
        }
    }

    fn shares_receives(&self) -> bool {
        true
    }

    unsafe fn open_queue(
        self: Arc<Self>,
        id: QueueId,
        _: bool,
        _: &[Receive],
    ) -> Result<Box<dyn Queue>, Fault> {
        Ok(Box::new(PeerQueue::new(self, id)))
    }

    unsafe fn post_receives(&self, receives: &[Receive]) -> usize {
        let mut returned = self.returned.lock();
        returned.extend(receives);
        self.has_returned.store(true, Relaxed);
        receives.len()
    }

    fn poll(&self, report: &mut dyn FnMut(Event)) -> bool {
        let Some(mut state) = self.state.try_lock() else {
            note_missed_lock();
            return false;
        };
        let may_have_more = state.with_endpoint(|endpoint, poll_state| {
            poll_state.was_refused |= !self.post_returned_receives(endpoint, &mut poll_state.idle);
            !endpoint.events.is_empty() || endpoint.read_completions()
        });
        let State { endpoint: Some(Endpoint { events, .. }), poll_state, .. } = &mut *state else {
            return false;
        };
        let may_have_more = may_have_more == Some(true);
        // Most polls find no event or one, which is spared the batch.
        let Some(first) = events.pop_front() else { return may_have_more };
        poll_state.wait_state.had_activity = true;
        let mut rest = ArrayVec::<_, { POLL_BATCH - 1 }>::new();
        while let Some(event) = events.pop_front_if(|_| !rest.is_full()) {
            rest.push(event);
        }
        drop(state);
        report(first);
        rest.iter().copied().for_each(report);
        may_have_more && !matches!(rest.last().unwrap_or(&first), Event::Broken(_))
    }

    fn arm(&self) {
        self.with_endpoint(|endpoint, poll_state| {
            let is_refused = mem::take(&mut poll_state.was_refused)
                | !self.post_returned_receives(endpoint, &mut poll_state.idle);
            let may_sleep = endpoint.wait_descriptor().is_some()
                && (0..TRIES_AT_SLEEP).any(|tries| {
                    if tries > 0 {
                        endpoint.read_completions();
                    }
                    endpoint.may_sleep()
                });
            // Not every provider wakes us for all that its own work needs.
            let needs_polling = !may_sleep || is_refused || endpoint.contexts.has_work();
            let pause = match endpoint.events.is_empty() {
                true => needs_polling
                    .then(|| poll_state.wait_state.back_off(endpoint.contexts.has_work())),
                false => Some(Duration::ZERO),
            };
            // Nothing is expected until the progress thread itself has made a queue.
            let pause = pause.filter(|_| poll_state.queues > 0);
            let descriptor = endpoint.wait_descriptor().filter(|_| may_sleep);
            self.wait_object.arm(&mut poll_state.wait_state, descriptor, pause);
        });
    }

    fn event_fd(&self) -> BorrowedFd<'_> {
        self.wait_object.as_fd()
    }

    fn clear_event_fd(&self, _: &mut dyn FnMut(Event)) {
        let State { endpoint, poll_state, .. } = &mut *self.state.lock();
        self.wait_object.disarm(
            &mut poll_state.wait_state,
            endpoint.as_ref().and_then(Endpoint::wait_descriptor),
        );
    }

    fn stop(&self) {
        self.clear_event_fd(&mut |_| ());
        let mut state = self.state.lock();
        // rxm cannot be closed with an arrival that it has yet to see.
        state.with_endpoint(|endpoint, _| {
            (0..POLL_BATCH).take_while(|_| endpoint.read_completions()).count()
        });
        state.endpoint = None;
        state.orphans.clear();
    }
}
