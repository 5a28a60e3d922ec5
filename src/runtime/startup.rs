//! Starting a job: every rank succeeds, or every rank fails and says why.

use std::sync::Arc;
use std::time::Instant;

use zerocopy::little_endian::{U16, U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout, Unaligned};

use super::selection::{Selection, Situation};
use super::{Runtime, Station, driver};
use crate::bootstrap::{Exchange, agree};
use crate::error::{Context, OsError, SetupError};
use crate::memory::{Pool, Registry};
use crate::protocol::{Engine, Limits};
use crate::secret::{Nonce, Secret};
use crate::settings::{Preferences, Settings, TransportKind};
use crate::sys::host::{self, Processors};
use crate::sys::lock::Lock;
use crate::sys::poller::{Bell, Poller};
use crate::sys::{heap, random};
use crate::transport::Device;
use crate::transport::control::{Address, Identity, Network, Porch, PortChoice, Switchboard};
use crate::{MOST_RANKS, WIRE_VERSION, log};

/// More than start-up needs at its height.
const BYTES_PER_RANK: usize = 1 << 10;

/// What each rank tells all the others before any opens a transport.
#[derive(FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
#[repr(C)]
struct Card {
    /// Rank 0's goes into the job's secret.
    nonce: Nonce,
    event_limit: U32,
    boot_id: [u8; 16],
    network_namespace: U64,
    processors: Processors,
    /// How many IP addresses it would offer to other hosts.
    host_count: U16,
}

impl Card {
    fn new(limits: &Limits, network: &Network) -> Result<Self, OsError> {
        Ok(Self {
            nonce: random::bytes()?,
            event_limit: limits.requests.into(),
            boot_id: host::boot_id(),
            network_namespace: host::network_namespace().into(),
            processors: Processors::allowed(),
            host_count: (network.choose(false).len() as u16).into(),
        })
    }

    /// Without `/proc` it is not known where a rank is.
    fn is_placed(&self) -> bool {
        self.network_namespace != 0
    }

    fn is_beside(&self, other: &Self) -> bool {
        (self.boot_id, self.network_namespace) == (other.boot_id, other.network_namespace)
    }
}

/// What the program's config comes to.
pub struct Wishes {
    /// The bounds that callers can observe.
    pub limits: Limits,
    /// What it would like of the network.
    pub preferences: Preferences,
}

/// What a rank has once it can be called.
struct Opened {
    selection: Selection,
    porch: Porch,
}

/// Starts this rank. Collective. `wishes` is an error if its config or settings were bad.
pub fn start(
    exchange: &mut dyn Exchange,
    settings: &Settings,
    wishes: Result<Wishes, SetupError>,
    registry: &'static Registry,
) -> Result<Arc<Runtime>, SetupError> {
    let (rank, size) = (exchange.rank(), exchange.size());
    log::set_rank(rank);
    check_size(size)?;
    check_versions(exchange)?;
    let prepared = wishes.and_then(|wishes| {
        check_memory(size, BYTES_PER_RANK)?;
        let network = Network::of_this_host(&settings.tcp_interfaces)?;
        let network = network.in_job(size, exchange.local_address());
        Ok((Card::new(&wishes.limits, &network).cannot("get random bytes")?, network, wishes))
    });
    let (card, network, Wishes { limits, preferences }) = agree(exchange, prepared)?;
    let cards: Box<[Card]> = gather(exchange, &card)?;

    let is_spread =
        size > 1 && cards.iter().any(|each| !each.is_placed() || !each.is_beside(&card));
    let situation = Situation {
        rank,
        size,
        is_spread,
        settings,
        preferences: &preferences,
        network: &network,
        registry,
    };
    let opened = agree(exchange, open(&situation, &cards))?;
    let addresses = gather_addresses(exchange, &opened.porch.address, &cards)?;

    // An exchange that may be overheard has a secret of its own, which it never sent.
    let secret = Secret::new(&Secret::new(exchange.secret()).prove(&[b"job", &cards[0].nonce]));
    let launched = check_reach(&situation, &opened.selection, &cards, &addresses).and_then(|()| {
        if let Some(pinner) = opened.selection.pinner.clone() {
            registry.pin_with(pinner).cannot("keep the registrations made before photon_init")?;
        }
        let launched = launch(&situation, limits, opened, &cards, addresses, secret);
        launched.map_err(OsError::from).cannot("start the progress thread")
    });
    agree(exchange, launched.clone()).inspect_err(|_| {
        launched.iter().for_each(|runtime| runtime.stop_driver());
        registry.detach();
    })
}

/// Fails if a job of `size` cannot even make the exchange that would tell the others so.
pub fn check_size(size: u32) -> Result<(), SetupError> {
    if size > MOST_RANKS {
        return Err(SetupError(format!("a job may have {MOST_RANKS} ranks, not {size}")));
    }
    check_memory(size, BYTES_PER_RANK / 16)
}

fn check_memory(size: u32, bytes_per_rank: usize) -> Result<(), SetupError> {
    let problem = || SetupError(format!("there is no memory to start a job of {size} ranks"));
    heap::has_room_for(size as usize * bytes_per_rank + (1 << 20)).then_some(()).ok_or_else(problem)
}

fn gather<T: FromBytes + IntoBytes + Immutable + KnownLayout>(
    exchange: &mut dyn Exchange,
    ours: &T,
) -> Result<Box<[T]>, SetupError> {
    let all = exchange.allgather(ours.as_bytes())?;
    let read = |bytes| T::read_from_bytes(bytes).cannot("read the other ranks' details");
    all.chunks(size_of::<T>()).map(read).collect()
}

fn gather_addresses(
    exchange: &mut dyn Exchange,
    ours: &Address,
    cards: &[Card],
) -> Result<Box<[Address]>, SetupError> {
    let own_card = &cards[exchange.rank() as usize];
    let is_near = |card: &Card| card.is_placed() && card.is_beside(own_card);
    let counts = cards.iter().map(|card| card.host_count.get());
    let most_hosts = if cards.iter().all(is_near) { 1 } else { counts.max().unwrap_or(1) };
    let ours = ours.encode(most_hosts.into());
    let read = |(bytes, card): (&[u8], &Card)| {
        let mut address = Address::decode(bytes).ok_or("one is too short")?;
        // Without `/proc`, a rank that offers nothing but loopback is here or out of reach anyway.
        address.is_near = is_near(card) || !(card.is_placed() || address.is_public());
        Ok::<_, &str>(address)
    };
    let all = exchange.allgather(&ours)?;
    let addresses = all.chunks(ours.len()).zip(cards).map(read).collect::<Result<_, _>>();
    addresses.cannot("read the other ranks' addresses")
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

fn open(situation: &Situation<'_>, cards: &[Card]) -> Result<Opened, SetupError> {
    let (selection, settings) = (situation.select()?, situation.settings);
    let ours = &cards[situation.rank as usize];
    let neighbours = cards.iter().filter(|card| card.is_beside(ours)).count();
    let has_room = settings.tcp_ports.allows_all()
        || settings.tcp_ports.candidates().take(neighbours).count() == neighbours;
    // The other ranks wait for the timeout, and must still hear why this one has failed.
    let patience = settings.timeout.mul_f64(if has_room { 0.9 } else { 0.0 });
    let port = PortChoice {
        allowed: &settings.tcp_ports,
        last_resort: settings.root.as_ref().map(|root| root.port),
        deadline: Instant::now() + patience,
    };
    let callers = situation.callers(&selection);
    let porch = Porch::open(situation.network, callers, &port, selection.kinds())?;
    Ok(Opened { selection, porch })
}

/// Fails if it is known already that some rank will be out of reach.
fn check_reach(
    situation: &Situation<'_>,
    selection: &Selection,
    cards: &[Card],
    addresses: &[Address],
) -> Result<(), SetupError> {
    let (ours, mut warned) = (&cards[situation.rank as usize], false);
    let others = (0..).zip(cards.iter().zip(addresses)).filter(|&(rank, _)| rank != situation.rank);
    for (rank, (card, address)) in others {
        let is_afar = card.is_placed() && ours.is_placed() && !card.is_beside(ours);
        let reaches = |kind| address.has(kind) && (kind != TransportKind::Shm || !is_afar);
        if !selection.kinds().any(reaches) {
            let place = if card.is_beside(ours) {
                ""
            } else {
                ", which is on another host or in another network namespace"
            };
            return Err(selection.explain(&format!("no transport reaches rank {rank}{place}")));
        }
        let problem = "has no address but loopback: see its interfaces and PHOTON_TCP_INTERFACE";
        match is_afar && !address.is_public() {
            true if card.network_namespace != ours.network_namespace => {
                return Err(SetupError(format!(
                    "rank {rank} is in another network namespace, and {problem}"
                )));
            }
            // A container may show a boot id of its own.
            true if situation.rank == 0 && !std::mem::replace(&mut warned, true) => {
                log!(Warn, "rank {rank} seems to be on another host, and {problem}");
            }
            _ => {}
        }
    }
    Ok(())
}

fn launch(
    &Situation { rank, settings, network, registry, .. }: &Situation<'_>,
    limits: Limits,
    Opened { selection, porch }: Opened,
    cards: &[Card],
    addresses: Box<[Address]>,
    secret: Secret,
) -> std::io::Result<Arc<Runtime>> {
    let transports = Arc::new(selection.transports);
    let exposure = transports.shm().map(|shm| shm.clone() as _);
    registry.attach(u64::from_ne_bytes(random::bytes()?), exposure);

    let (poller, timeout) = (Arc::new(Poller::new()?), settings.timeout);
    let me = Identity {
        rank,
        secret,
        addresses,
        network: network.clone(),
        timeout,
        transports: transports.clone(),
    };
    let switchboard = Switchboard::new(me, porch, poller.clone())?;

    let ours = &cards[rank as usize];
    let neighbours = || cards.iter().filter(|card| card.boot_id == ours.boot_id);
    let processors = neighbours().fold(Processors::NONE, |all, card| all.union(card.processors));
    let is_spread = cards.iter().any(|card| !card.is_beside(ours));
    let outward = transports.iter().find(|each| !is_spread || each.kind() != TransportKind::Shm);
    let event_limits = cards.iter().map(|card| card.event_limit.get()).collect();
    let runtime = Arc::new(Runtime {
        pool: Pool::new(registry, transports.shm().map(|shm| shm.pool_file())),
        device: outward.map_or_else(|| Device::local(c"self"), |transport| transport.device()),
        engine: Engine::new(
            rank,
            limits,
            event_limits,
            registry,
            Station::new(transports, Bell::new()?),
        ),
        registry,
        timeout,
        crowded: neighbours().count() > processors.count(),
        driver: Lock::new(None),
        polling: Lock::default(),
    });
    *runtime.driver.lock() = Some(driver::spawn(runtime.clone(), poller, switchboard)?);
    Ok(runtime)
}
