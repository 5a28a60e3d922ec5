//! Several ports as one transport.
//!
//! A rank has a *rail* for each port. The first is its *home*, which pins every registration and
//! whose keys programs pass around. A channel has a *lane* on one or more rails: the *main* lane
//! carries all frames and short transfers, and long transfers are striped over all.

mod channel;
mod connecting;
mod lane;
#[cfg(test)]
mod mock;
mod stripes;

use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU8};
use std::time::Duration;

use self::connecting::ConnectingRails;
use self::lane::RailMemory;
use super::adapter::{AdapterTransport, Opened};
use super::{Attention, Connecting, Device, Setup, Transport};
use crate::PeerId;
use crate::error::{Fault, OsError, PinFailure, SetupError};
use crate::memory::{Extent, Pin, Pinner, Registry, Rights};
use crate::settings::{Settings, TransportKind};
use crate::sys::poller::Poller;

/// The most rails that a rank opens.
pub const MOST_RAILS: usize = 16;

const MOST_LANES: usize = Settings::MOST_RAILS;

/// A shorter stripe saves less than the round trip that its id must then wait for.
pub const SHORTEST_STRIPE: usize = 128 << 10;

/// Where a port stands among those of its host.
#[derive(Clone, Copy, Debug)]
pub struct Place {
    /// Its position in the order of their names. Where a port reaches only some of a peer's, the
    /// one in the same position is likely to be among those.
    pub position: u8,
    /// Transfers are striped only over ports of one speed.
    pub speed: u32,
}

/// One port.
struct Rail {
    transport: Arc<AdapterTransport>,
    memory: Arc<dyn RailMemory>,
    place: Place,
    /// It has had a lane, and so needs polling.
    is_used: AtomicBool,
    /// How many lanes in a row have failed to connect on it, and how many have been spared that.
    misses: AtomicU8,
    skips: AtomicU8,
}

impl Rail {
    /// A rail whose lanes get their keys from `memory`.
    fn new(transport: Arc<AdapterTransport>, memory: Arc<dyn RailMemory>, place: Place) -> Self {
        Self { transport, memory, place, is_used: false.into(), misses: 0.into(), skips: 0.into() }
    }
}

/// All the rails of a rank.
pub struct Rails {
    /// The best first.
    rails: Vec<Rail>,
    lanes: usize,
    shortest_stripe: usize,
    /// The most rails that this rank, or any peer so far, has.
    widest: AtomicU8,
    /// Watches them all, if there are several.
    event_fd: Option<Poller>,
}

impl Rails {
    /// A transport over these `ports`, the best first, for so many `peers`. A channel has up to so
    /// many `lanes`.
    pub fn open(
        ports: Vec<(Opened, Place)>,
        lanes: usize,
        peers: u32,
        registry: &'static Registry,
    ) -> Result<Self, SetupError> {
        let rail = |(number, (opened, place))| {
            let transport = AdapterTransport::new(opened, peers, Some(registry));
            let transport = Arc::new(transport.map_err(SetupError::new)?.on_rail(number));
            Ok(Rail::new(transport.clone(), transport, place))
        };
        let rails = ports.into_iter().enumerate().map(rail).collect::<Result<_, SetupError>>()?;
        Self::new(rails, lanes, SHORTEST_STRIPE).map_err(SetupError::new)
    }

    /// There must be from 1 to [`MOST_RAILS`], whose positions count from 0.
    fn new(rails: Vec<Rail>, lanes: usize, shortest_stripe: usize) -> Result<Self, OsError> {
        let event_fd = (rails.len() > 1).then(Poller::new).transpose()?;
        if let Some(poller) = &event_fd {
            let descriptors = rails.iter().map(|rail| rail.transport.event_fd());
            for (number, descriptor) in (0..).zip(descriptors) {
                descriptor.iter().try_for_each(|it| poller.add(it, number))?;
            }
        }
        let (widest, lanes) = (AtomicU8::new(rails.len() as u8), lanes.clamp(1, MOST_LANES));
        Ok(Self { rails, lanes, shortest_stripe, widest, event_fd })
    }

    fn home(&self) -> &AdapterTransport {
        &self.rails[0].transport
    }

    #[inline]
    fn in_use(&self) -> impl Iterator<Item = &AdapterTransport> {
        self.rails.iter().filter(|rail| rail.is_used.load(Relaxed)).map(|rail| &*rail.transport)
    }
}

impl Pinner for Rails {
    fn pin(&self, extent: Extent, rights: Rights) -> Result<Pin, PinFailure> {
        Ok(self.home().pin(extent, rights)?.shared_by_rails(extent, self.rails.len()))
    }

    fn release_finished(&self) {
        self.in_use().for_each(Pinner::release_finished);
    }
}

impl Transport for Rails {
    fn kind(&self) -> TransportKind {
        self.home().kind()
    }

    fn device(&self) -> Device {
        self.home().device()
    }

    fn paths(&self) -> u8 {
        connecting::paths_among(self.widest.load(Relaxed))
    }

    fn prepare(self: Arc<Self>, setup: Setup) -> Result<Box<dyn Connecting>, Fault> {
        Ok(Box::new(ConnectingRails::new(self, setup)?))
    }

    fn poll(&self, ready: &mut dyn FnMut(PeerId)) -> bool {
        self.in_use().fold(false, |any, rail| rail.poll(ready) | any)
    }

    fn catch_up(&self) {
        self.in_use().for_each(Transport::catch_up);
    }

    fn try_catch_up(&self) -> bool {
        self.in_use().all(Transport::try_catch_up)
    }

    fn set_attention(&self, attention: Attention) {
        self.in_use().for_each(|rail| rail.set_attention(attention));
    }

    fn event_fd(&self) -> Option<BorrowedFd<'_>> {
        self.event_fd.as_ref().map(AsFd::as_fd).or_else(|| self.home().event_fd())
    }

    fn clear_event_fd(&self) {
        // A rail that is polled by a timer must hear of the others' wake-ups, or it would take them
        // for a peer's and look more often.
        self.in_use().for_each(Transport::clear_event_fd);
        let clear = |number: u64| self.rails[number as usize].transport.clear_event_fd();
        match &self.event_fd {
            Some(poller) => _ = poller.wait(Some(Duration::ZERO), clear),
            None if self.in_use().next().is_none() => clear(0),
            None => {}
        }
    }

    fn halt(&self) {
        self.rails.iter().for_each(|rail| rail.transport.halt());
    }
}
