//! Starting a job: every rank succeeds, or every rank fails and says why.

use std::sync::Arc;
use std::time::Instant;

use zerocopy::little_endian::{U16, U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout, Unaligned};

use super::directory::Directory;
use super::{Job, Limits, fallback};
use crate::bootstrap::{Exchange, agree};
use crate::error::{Context, OsError, SetupError};
use crate::memory::Registry;
use crate::secret::{Nonce, Secret};
use crate::settings::{Preferences, Settings};
use crate::sys::host::{self, Processors};
use crate::sys::listener::Listener;
use crate::sys::poller::Doorbell;
use crate::sys::quota::Quota;
use crate::sys::{heap, random, retry};
use crate::transport::{Locality, Placement, Selection, SocketNeed};
use crate::wireup::{Address, Callers, Network, PortChoice, RankSockets};
use crate::{MOST_RANKS, Rank, WIRE_VERSION, log, rma};

/// More than start-up needs at its height.
const BYTES_PER_RANK: usize = 1 << 10;

/// What each rank tells all the others before any opens a transport.
#[derive(FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
#[repr(C)]
struct RankInfo {
    /// Rank 0's goes into the job's secret.
    nonce: Nonce,
    event_limit: U32,
    boot_id: [u8; 16],
    network_namespace: U64,
    processors: Processors,
    quota: Quota,
    /// How many IP addresses it would offer to other hosts.
    host_count: U16,
}

impl RankInfo {
    fn new(limits: &Limits, network: &Network) -> Result<Self, OsError> {
        Ok(Self {
            nonce: random::bytes()?,
            event_limit: limits.requests.into(),
            boot_id: host::boot_id(),
            network_namespace: host::network_namespace().into(),
            processors: Processors::allowed(),
            quota: Quota::of_this_process(),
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
pub struct Config {
    /// The bounds that callers can observe.
    pub limits: Limits,
    /// What it would like of the network.
    pub preferences: Preferences,
}

impl Job {
    /// Starts this rank. Collective. `config` is an error if it or the settings were bad.
    pub fn start(
        exchange: &mut dyn Exchange,
        settings: &Settings,
        config: Result<Config, SetupError>,
        registry: &'static Registry,
    ) -> Result<Arc<Self>, SetupError> {
        let (rank, size) = (exchange.rank(), exchange.size());
        log::set_rank(rank);
        check_size(size)?;
        check_versions(exchange)?;
        let prepared = config.and_then(|config| {
            check_memory(size, BYTES_PER_RANK)?;
            // Without a descriptor, this host would seem to have no identity and no address.
            retry::wait_for_descriptors(settings.step_deadline(), 1)
                .map_err(OsError::from)
                .cannot("look at this host")?;
            let network = Network::of_this_host(&settings.tcp_interfaces)?;
            let network = network.in_job(size, exchange.local_address());
            Ok((
                RankInfo::new(&config.limits, &network).cannot("get random bytes")?,
                network,
                config,
            ))
        });
        let (info, network, Config { limits, preferences }) = agree(exchange, prepared)?;
        let ranks: Box<[RankInfo]> = gather(exchange, &info)?;

        let is_spread =
            size > 1 && ranks.iter().any(|each| !each.is_placed() || !each.is_beside(&info));
        let earlier = ranks[..rank as usize].iter().filter(|each| each.boot_id == info.boot_id);
        let placement = Placement {
            rank,
            size,
            is_spread,
            interface: network.choose(!is_spread).first().copied(),
            locality: &Locality::new(
                earlier.map(|each| each.processors).collect(),
                info.processors,
            ),
            deadline: settings.step_deadline(),
        };
        let opened = Selection::for_job(&placement, settings, &preferences, registry).and_then(
            |transports| {
                Ok((listen(&placement, &transports, &network, settings, &ranks)?, transports))
            },
        );
        let (RankSockets { listeners, address }, transports) = agree(exchange, opened)?;
        let addresses = gather_addresses(exchange, &address, &ranks)?;
        if is_spread {
            fallback::report(exchange, &transports)?;
        }

        // An exchange that may be overheard has a secret of its own, which it never sent.
        let secret = Secret::new(exchange.secret()).derive(&[b"job", &ranks[0].nonce]);
        let directory =
            Directory { rank, secret, addresses, network, transports, timeout: settings.timeout };
        let launched = check_reach(&directory, &ranks).and_then(|()| {
            if let Some(pinner) = directory.transports.pinner() {
                registry
                    .pin_with(pinner)
                    .cannot("keep the registrations made before photon_init")?;
            }
            let launched =
                launch(limits, directory, listeners, &ranks, registry, settings.step_deadline());
            launched.map_err(OsError::from).cannot("start the progress thread")
        });
        agree(exchange, launched.clone()).inspect_err(|_| {
            launched.iter().for_each(|job| job.worker.stop());
            registry.detach();
        })
    }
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
    ranks: &[RankInfo],
) -> Result<Box<[Address]>, SetupError> {
    let own_info = &ranks[exchange.rank() as usize];
    let is_near = |info: &RankInfo| info.is_placed() && info.is_beside(own_info);
    let counts = ranks.iter().map(|info| info.host_count.get());
    let most_hosts = if ranks.iter().all(is_near) { 1 } else { counts.max().unwrap_or(1) };
    let ours = ours.encode(most_hosts.into());
    let read = |(bytes, info): (&[u8], &RankInfo)| {
        let mut address = Address::decode(bytes).ok_or("one is too short")?;
        // Without `/proc`, a rank that offers nothing but loopback is here or out of reach anyway.
        address.is_near = is_near(info) || !(info.is_placed() || address.is_public());
        Ok::<_, &str>(address)
    };
    let all = exchange.allgather(&ours)?;
    let addresses = all.chunks(ours.len()).zip(ranks).map(read).collect::<Result<_, _>>();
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

fn listen(
    &Placement { rank, size, is_spread, deadline, .. }: &Placement<'_>,
    transports: &Selection,
    network: &Network,
    settings: &Settings,
    ranks: &[RankInfo],
) -> Result<RankSockets, SetupError> {
    let ours = &ranks[rank as usize];
    let neighbours = ranks.iter().filter(|info| info.is_beside(ours)).count();
    let has_room = settings.tcp_ports.allows_all()
        || settings.tcp_ports.candidates().take(neighbours).count() == neighbours;
    let port = PortChoice {
        allowed: &settings.tcp_ports,
        last_resort: settings.root.as_ref().map(|root| root.port),
        deadline: if has_room { deadline } else { Instant::now() },
    };
    let mut needs = transports.iter().map(|transport| transport.socket_need());
    let callers = match size {
        1 => Callers::None,
        _ if is_spread && needs.clone().any(|need| need != SocketNeed::Local) => Callers::Anywhere,
        _ if needs.next() == Some(SocketNeed::Data) => Callers::Local,
        _ => Callers::None,
    };
    RankSockets::open(network, callers, &port, transports.iter().map(|transport| transport.kind()))
}

/// Fails if it is known already that some rank will be out of reach.
fn check_reach(directory: &Directory, ranks: &[RankInfo]) -> Result<(), SetupError> {
    let (ours, transports, mut warned) =
        (&ranks[directory.rank as usize], &directory.transports, false);
    let all = (0 as Rank..).zip(ranks.iter().zip(&directory.addresses));
    for (rank, (info, address)) in all.filter(|&(rank, _)| rank != directory.rank) {
        let is_afar = info.is_placed() && ours.is_placed() && !info.is_beside(ours);
        let mut common = transports.iter().filter(|transport| address.has(transport.kind()));
        if !common.any(|transport| transport.socket_need() != SocketNeed::Local || !is_afar) {
            let place = if info.is_beside(ours) {
                ""
            } else {
                ", which is on another host or in another network namespace"
            };
            return Err(transports.explain(&format!("no transport reaches rank {rank}{place}")));
        }
        let problem = "has no address but loopback: see its interfaces and PHOTON_TCP_INTERFACE";
        match is_afar && !address.is_public() {
            true if info.network_namespace != ours.network_namespace => {
                return Err(SetupError(format!(
                    "rank {rank} is in another network namespace, and {problem}"
                )));
            }
            // A container may show a boot id of its own.
            true if directory.rank == 0 && !std::mem::replace(&mut warned, true) => {
                log!(Warn, "rank {rank} seems to be on another host, and {problem}");
            }
            _ => {}
        }
    }
    Ok(())
}

fn launch(
    limits: Limits,
    directory: Directory,
    listeners: Vec<Listener>,
    ranks: &[RankInfo],
    registry: &'static Registry,
    deadline: Instant,
) -> std::io::Result<Arc<Job>> {
    registry.attach(u64::from_ne_bytes(random::bytes()?), directory.transports.exposure());
    let ours = &ranks[directory.rank as usize];
    let neighbours = || ranks.iter().filter(|info| info.boot_id == ours.boot_id);
    let processors = neighbours().fold(Processors::NONE, |all, info| all.union(info.processors));
    let event_limits = || ranks.iter().map(|info| info.event_limit.get()).collect();
    let (mut job, placeholder) = retry::while_out_of_descriptors(deadline, || {
        Ok((Job::new(limits, event_limits(), directory.clone(), registry)?, Doorbell::new()?))
    })?;
    // Listening cannot be tried again, so this has kept the one descriptor that it needs.
    drop(placeholder);
    let sharers = neighbours().filter(|info| info.quota == ours.quota).count();
    job.worker.crowding = match ours.quota.processors().filter(|&quota| sharers as f64 > quota) {
        Some(quota) => {
            log!(Info, "waits sleep early: {sharers} ranks share a quota of {quota} processors");
            rma::Crowding::over_quota()
        }
        None => rma::Crowding::new(neighbours().count() > processors.count()),
    };
    rma::with_wireup(&job, |wireup, _| job.directory.listen(listeners, wireup))?;
    let job = Arc::new(job);
    rma::start_progress_thread(&job).map(|()| job)
}
