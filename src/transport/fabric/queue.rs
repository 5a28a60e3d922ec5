//! One peer's share of the endpoint.

use std::any::Any;
use std::fmt::{self, Display};
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::endpoint::{Endpoint, LONGEST_NAME};
use super::info::socket_address;
use super::wake::{Waker, coarse_now};
use super::{Fabric, STOPPED};
use crate::error::Fault;
use crate::sys::close_on_exec;
use crate::sys::lock::wait_until;
use crate::transport::WakePeer;
use crate::transport::adapter::{Action, Adapter, Capacity, Queue, QueueId, Work};

/// How long the provider gets to end the direct transfers of a channel that has ended. Some never
/// do for a peer that has died, and the endpoint must then be closed.
const LONGEST_DRAIN: Duration = Duration::from_secs(3);

const CLOSED_TO_CANCEL: Fault = Fault::Adapter(
    "the endpoint had to be closed, because the provider would not end a lost peer's transfers",
);

/// The flags in a description: the rank pins its registrations, and it must be woken.
const PINS: u8 = 1;
const NEEDS_WAKING: u8 = 2;

pub struct PeerQueue {
    fabric: Arc<Fabric>,
    id: QueueId,
    /// Our flags, the provider's name, a zero, and the endpoint's name.
    description: Vec<u8>,
    peer: Option<Peer>,
    waker: Option<Waker>,
    buffers: Option<Arc<dyn Any + Send + Sync>>,
}

struct Peer {
    name: Vec<u8>,
    handle: u64,
    flags: u8,
}

impl PeerQueue {
    pub fn new(fabric: Arc<Fabric>, id: QueueId) -> Self {
        let provider = fabric.domain.offer.protocol().as_bytes();
        let flags = (u8::from(fabric.pins) * PINS) | (u8::from(fabric.needs_waking) * NEEDS_WAKING);
        let description = [&[flags], provider, &[0], &fabric.name].concat();
        fabric.state.lock().poll_state.queues += 1;
        Self { fabric, id, description, peer: None, waker: None, buffers: None }
    }

    /// Wakes the peer for the work that has been `posted`, if it needs that.
    fn wake_for(&mut self, posted: &[Work]) {
        let has_send = posted.iter().any(|work| matches!(work.action, Action::Send));
        if let Some(waker) = self.waker.as_mut().filter(|_| has_send)
            && let now = coarse_now()
            && waker.note_send(now)
            && self.fabric.state.lock().poll_state.wake_budget.spend(now)
        {
            (waker.wake)();
        }
    }
}

impl Queue for PeerQueue {
    fn describe(&self) -> &[u8] {
        &self.description
    }

    fn join(&mut self, theirs: &[u8]) -> Result<(), Fault> {
        let malformed = Fault::Protocol("its half of the link is malformed");
        let (&flags, rest) = theirs.split_first().ok_or(malformed)?;
        let (provider, name) =
            rest.split_at(rest.iter().position(|&byte| byte == 0).ok_or(malformed)?);
        let name = Some(&name[1..]).filter(|name| name.len() <= LONGEST_NAME).ok_or(malformed)?;
        if provider != self.fabric.domain.offer.protocol().as_bytes() {
            return Err(Fault::Adapter(
                "the peer uses another provider; set PHOTON_FABRIC_PROVIDER",
            ));
        }
        // Only a rank pins, and it has no other queue to this peer.
        let is_connected = self.fabric.pins && self.fabric.domain.offer.core() == "verbs";
        let insert =
            if is_connected { Endpoint::insert_address_afresh } else { Endpoint::insert_address };
        let handle =
            self.fabric.with_endpoint(|endpoint, _| insert(endpoint, name)).ok_or(STOPPED)??;
        self.peer = Some(Peer { name: name.into(), handle, flags });
        Ok(())
    }

    fn connect(&mut self) -> Result<Option<Capacity>, Fault> {
        let (fabric, offer) = (&*self.fabric, &self.fabric.domain.offer);
        Ok(self.peer.as_ref().map(|peer| Capacity {
            depth: fabric.depth,
            longest_inline: offer.longest_inject,
            // Some providers count in 32 bits whatever they say.
            longest_transfer: offer.longest_message.min(1 << 30),
            largest_key: fabric.domain.largest_key(),
            in_order: false,
            longest_ordered: offer.longest_ordered,
            orders_reads: offer.orders_reads,
            has_immediates: false,
            has_windows: false,
            is_direct: fabric.pins && peer.flags & PINS != 0,
        }))
    }

    unsafe fn post(&mut self, batch: &[Work]) -> Result<usize, Fault> {
        let Some(peer) = &self.peer else { return Ok(0) };
        let posted = self.fabric.with_endpoint(|endpoint, poll_state| {
            let mut taken = 0;
            for work in batch {
                // SAFETY: the caller's condition.
                if !unsafe { endpoint.post(self.id, peer.handle, work) }? {
                    break;
                }
                taken += 1;
            }
            poll_state.wait_state.had_activity |= taken > 0;
            poll_state.was_refused |= taken < batch.len();
            let needs_polling = taken < batch.len() || endpoint.contexts.has_work();
            self.fabric.wait_object.poll_soon(&mut poll_state.wait_state, needs_polling);
            Ok(taken)
        });
        posted.ok_or(STOPPED)?.inspect(|&taken| self.wake_for(&batch[..taken]))
    }

    fn cancel(&mut self, poll: &dyn Fn()) -> Result<(), Fault> {
        let (fabric, began) = (&*self.fabric, Instant::now());
        let has_transfers = || {
            fabric.with_endpoint(|endpoint, _| endpoint.contexts.has_transfer_of(self.id))
                == Some(true)
        };
        wait_until(|| {
            poll();
            !has_transfers() || began.elapsed() > LONGEST_DRAIN
        });
        if has_transfers() {
            fabric.stop();
            return Err(CLOSED_TO_CANCEL);
        }
        Ok(())
    }

    fn hold(&mut self, buffers: Arc<dyn Any + Send + Sync>) {
        self.buffers = Some(buffers);
    }

    fn set_waker(&mut self, wake: WakePeer) {
        let is_needed = self.peer.as_ref().is_some_and(|peer| peer.flags & NEEDS_WAKING != 0);
        self.waker = is_needed.then(|| Waker { wake, last_send: coarse_now() });
    }

    fn proven(&mut self) {
        let theirs = self.peer.as_ref().and_then(|peer| socket_address(&peer.name));
        let ours = self.fabric.domain.offer.address.and(socket_address(&self.fabric.name));
        if let Some((ours, theirs)) = ours.zip(theirs) {
            // The provider has opened sockets of its own for this peer.
            close_on_exec::mark(&[], |it| {
                it.local_address() == Some(ours) || it.peer_address() == Some(theirs)
            });
        }
    }
}

impl Display for PeerQueue {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "through {}", self.fabric.domain.offer)?;
        let theirs = self.peer.as_ref().and_then(|peer| socket_address(&peer.name));
        theirs.map_or(Ok(()), |address| write!(out, " at {address}"))
    }
}

/// Posted work cannot be cancelled on an endpoint that other peers still need. So this leaves the
/// buffers of any sends with the endpoint. The address stays too: removing one with work
/// outstanding is undefined.
impl Drop for PeerQueue {
    fn drop(&mut self) {
        let fabric = &*self.fabric;
        let has_work = fabric.with_endpoint(|endpoint, poll_state| {
            // Cancelling may have read other channels' completions, and the provider's descriptor
            // will not wake the progress thread for those.
            poll_state.wait_state.had_activity = true;
            fabric.wait_object.poll_soon(&mut poll_state.wait_state, true);
            endpoint.contexts.abandon(self.id)
        });
        let mut state = fabric.state.lock();
        state.poll_state.queues -= 1;
        state.orphans.extend(self.buffers.take_if(|_| has_work == Some(true)));
    }
}
