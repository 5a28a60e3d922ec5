//! Starting a job: every rank succeeds, or every rank fails and says why.

use std::sync::Arc;

use parking_lot::Mutex;
use zerocopy::little_endian::{U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout, Unaligned};

use super::{Runtime, Station, driver};
use crate::bootstrap::{Exchange, agree};
use crate::error::{Context, OsError, SetupError};
use crate::memory::Registry;
use crate::protocol::{Engine, Limits};
use crate::secret::{Nonce, Secret};
use crate::settings::{Settings, TransportKind};
use crate::sys::host::{self, Processors};
use crate::sys::poller::{Bell, Poller};
use crate::sys::random;
use crate::transport::control::{Address, Identity, Porch, Switchboard};
use crate::transport::shm::Shm;
use crate::{MOST_RANKS, WIRE_VERSION, log};

/// What each rank tells all the others.
#[derive(FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
#[repr(C)]
struct Card {
    address: Address,
    /// Rank 0's goes into the job's secret.
    nonce: Nonce,
    event_limit: U32,
    boot_id: [u8; 16],
    network_namespace: U64,
    processors: Processors,
}

impl Card {
    /// False only where we know: without `/proc`, the handshake will tell.
    fn may_share_memory_with(&self, other: &Self) -> bool {
        let place = |card: &Self| (card.boot_id, card.network_namespace.get());
        [self, other].iter().any(|card| card.network_namespace == 0) || place(self) == place(other)
    }
}

/// Starts this rank. Collective. `limits` is an error if its config or settings were bad.
pub fn start(
    exchange: &mut dyn Exchange,
    settings: &Settings,
    limits: Result<Limits, SetupError>,
    registry: &'static Registry,
) -> Result<Arc<Runtime>, SetupError> {
    log::set_rank(exchange.rank());
    check_versions(exchange)?;
    let prepared = limits.and_then(|limits| {
        check_transports(settings, exchange.size())?;
        let (porch, card) = make_card(&limits).cannot("open a control socket")?;
        Ok((limits, porch, card))
    });
    let (limits, porch, card) = agree(exchange, prepared)?;
    let cards = exchange.allgather(card.as_bytes())?;
    let cards = <[Card]>::ref_from_bytes(&cards).cannot("read the other ranks' details")?;
    let launched = check_reach(cards, &card).and_then(|()| {
        let launched = launch(exchange, settings, limits, registry, porch, cards);
        launched.map_err(OsError::from).cannot("start the shared-memory transport")
    });
    agree(exchange, launched.clone()).inspect_err(|_| {
        launched.iter().for_each(|runtime| runtime.stop_driver());
        registry.detach();
    })
}

/// The one exchange whose form never changes.
fn check_versions(exchange: &mut dyn Exchange) -> Result<(), SetupError> {
    let ours = u64::from(WIRE_VERSION).to_le_bytes();
    let all = exchange.allgather(&ours)?;
    match all.as_chunks().0.iter().enumerate().find(|&(_, theirs)| *theirs != ours) {
        None => Ok(()),
        Some((rank, &theirs)) => Err(SetupError(format!(
            "rank {rank} speaks version {} of the wire protocol and this rank version \
             {WIRE_VERSION}: use one release of the library for the whole job",
            u64::from_le_bytes(theirs)
        ))),
    }
}

fn check_transports(settings: &Settings, size: u32) -> Result<(), SetupError> {
    if size > MOST_RANKS {
        return Err(SetupError(format!("a job may have {MOST_RANKS} ranks, not {size}")));
    }
    match &settings.transports {
        Some(allowed)
            if !allowed.contains(&TransportKind::Shm) && (size > 1 || !allowed.is_empty()) =>
        {
            Err(SetupError::new(
                "PHOTON_TRANSPORT does not allow shm, this library's one transport",
            ))
        }
        _ => Ok(()),
    }
}

fn make_card(limits: &Limits) -> Result<(Porch, Card), OsError> {
    let porch = Porch::open()?;
    let card = Card {
        address: porch.address,
        nonce: random::bytes()?,
        event_limit: limits.requests.into(),
        boot_id: host::boot_id(),
        network_namespace: host::network_namespace().into(),
        processors: Processors::allowed(),
    };
    Ok((porch, card))
}

fn check_reach(cards: &[Card], ours: &Card) -> Result<(), SetupError> {
    match cards.iter().position(|card| !ours.may_share_memory_with(card)) {
        None => Ok(()),
        Some(rank) => Err(SetupError(format!(
            "rank {rank} is on another host or in another network namespace, which shm, this \
             library's one transport, cannot reach"
        ))),
    }
}

fn launch(
    exchange: &dyn Exchange,
    settings: &Settings,
    limits: Limits,
    registry: &'static Registry,
    porch: Porch,
    cards: &[Card],
) -> std::io::Result<Arc<Runtime>> {
    let (rank, size) = (exchange.rank(), exchange.size());
    // An exchange that may be overheard has a secret of its own, which it never sent.
    let secret = Secret::new(&Secret::new(exchange.secret()).prove(&[b"job", &cards[0].nonce]));
    let shm = Arc::new(Shm::new(rank, size, registry)?);
    registry.attach(u64::from_ne_bytes(random::bytes()?), shm.clone());

    let poller = Arc::new(Poller::new()?);
    let me = Identity { rank, size, secret, transport: shm.clone() };
    let addresses = cards.iter().map(|card| card.address).collect();
    let switchboard = Switchboard::new(me, porch, addresses, poller.clone())?;

    let event_limits = cards.iter().map(|card| card.event_limit.get()).collect();
    let processors = cards.iter().fold(Processors::NONE, |all, card| all.union(card.processors));
    let runtime = Arc::new(Runtime {
        engine: Engine::new(rank, limits, event_limits, registry, Station::new(shm, Bell::new()?)),
        registry,
        timeout: settings.timeout,
        crowded: cards.len() > processors.count(),
        driver: Mutex::new(None),
    });
    *runtime.driver.lock() = Some(driver::spawn(runtime.clone(), poller, switchboard)?);
    Ok(runtime)
}
