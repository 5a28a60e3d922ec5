//! Choosing ports from the settings, the config and the host's devices, and opening them.

use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use super::VerbsAdapter;
use super::choice::{self, Gid, Medium, Port};
use super::completions::Completions;
use super::device::{self, Context};
use super::domain::Domain;
use super::library::{Manager, Verbs, check};
use super::queue_pair::RETRIES;
use super::rdma_cm::CmConnection;
use crate::error::{OsError, PinFailure, SetupError};
use crate::log;
use crate::settings::{Preferences, Settings};
use crate::sys::interfaces;
use crate::transport::Locality;
use crate::transport::adapter::{self, DEEPEST_QUEUE, Opened, USUAL_BUFFER};
use crate::transport::rails::{MOST_RAILS, Place};

/// About what a device pins for each entry of a queue.
pub(super) const BYTES_PER_ENTRY: usize = 256;

const MOST_COMPLETION_QUEUES: usize = 16;

/// What adapters are opened for.
struct Plan {
    /// The most to open.
    ports: usize,
    /// The preferred devices, joined by `+`.
    devices: String,
    /// The preferred IP addresses.
    named: Vec<IpAddr>,
    use_manager: bool,
    locality: Locality,
    /// Chooses among a device's interrupts.
    turn: usize,
    receives: usize,
    depth: usize,
    spread: usize,
    reads: u8,
    binds_windows: bool,
}

/// A port, and how its connections are to be made.
struct Candidate<'a> {
    port: &'a Port,
    gid: Gid,
    /// The connection manager and the port's IP address, or why it has none, if that is to be used.
    managed: Option<Result<(&'static Manager, IpAddr), String>>,
}

/// Opens the ports that are allowed for a job, the best first.
pub fn open(
    settings: &Settings,
    preferences: &Preferences,
    locality: &Locality,
) -> Result<Vec<(Opened, Place)>, SetupError> {
    let preferred = &preferences.verbs;
    let (host, interface) = (interfaces::list().unwrap_or_default(), preferred.interface.read());
    let named = host.iter().filter(|each| each.name == interface).map(|each| each.net.addr());
    let plan = Plan {
        ports: MOST_RAILS,
        devices: preferred.devices.read(),
        named: named.collect(),
        use_manager: preferred.use_manager,
        locality: locality.clone(),
        turn: locality.local_rank(),
        receives: DEEPEST_QUEUE,
        depth: DEEPEST_QUEUE,
        spread: preferred.completion_queues.clamp(1, MOST_COMPLETION_QUEUES),
        reads: u8::MAX,
        binds_windows: false,
    };
    open_as_planned(settings, &plan).map_err(SetupError)
}

/// Opens a port for one peer, which may have so many `reads` under way. The port that has the
/// address `near` is preferred.
pub fn open_dedicated(settings: &Settings, near: IpAddr, reads: u8) -> Result<Opened, SetupError> {
    let plan = Plan {
        ports: 1,
        devices: String::new(),
        named: vec![near],
        use_manager: true,
        locality: Locality::alone(),
        turn: std::process::id() as usize,
        receives: DEEPEST_QUEUE / 2,
        depth: 32,
        spread: 1,
        reads,
        binds_windows: true,
    };
    Ok(open_as_planned(settings, &plan).map_err(SetupError)?.remove(0).0)
}

/// Says why no port can be opened, without making any queue.
pub fn has_usable_port(settings: &Settings) -> Result<(), SetupError> {
    let (_, ports) = Verbs::load().and_then(device::survey).map_err(SetupError)?;
    choice::rank_ports(&ports, &settings.verbs, "", &Locality::alone())
        .map(drop)
        .map_err(SetupError)
}

/// Opens at least one, or else says why the best could not be opened.
fn open_as_planned(settings: &Settings, plan: &Plan) -> Result<Vec<(Opened, Place)>, String> {
    let verbs = Verbs::load()?;
    let (mut contexts, ports) = device::survey(verbs)?;
    let ports = choice::rank_ports(&ports, &settings.verbs, &plan.devices, &plan.locality)?;
    prepare_for_fork(verbs);
    let (mut opened, mut failure) = (Vec::new(), None);
    for candidate in candidates(&ports, settings, plan) {
        let attempt = candidate.and_then(|candidate| {
            let is_its_device = |context: &Context| context.name == candidate.port.device;
            // Each port of one device needs a context, and so events, of its own.
            if !contexts.iter().any(is_its_device) {
                contexts = device::survey(verbs)?.0;
            }
            let index = contexts.iter().position(is_its_device).ok_or("the device has gone")?;
            Ok((candidate.port, open_port(candidate, contexts.swap_remove(index), settings, plan)?))
        });
        match attempt {
            Ok(port) => opened.push(port),
            Err(why) => {
                log!(Info, "verbs passes a port over: {why}");
                failure.get_or_insert(why);
            }
        }
        if opened.len() == plan.ports {
            break;
        }
    }
    let name = |port: &Port| (port.device.clone(), port.number);
    let place = |port: &Port| Place {
        position: opened.iter().filter(|(other, _)| name(other) < name(port)).count() as u8,
        speed: port.speed,
    };
    let placed = opened.iter().map(|(port, opened)| (opened.clone(), place(port))).collect();
    failure.filter(|_| opened.is_empty()).map_or(Ok(placed), Err)
}

/// The `ports` in their order, except that if the manager is to be used, one that has a named
/// address comes first, and those that have none last.
fn candidates<'a>(
    ports: &[&'a Port],
    settings: &Settings,
    plan: &Plan,
) -> Vec<Result<Candidate<'a>, String>> {
    // The manager chooses the GID itself.
    let prefers_manager = plan.use_manager && settings.verbs.gid_index.is_none();
    let wants_manager = |port: &Port| prefers_manager || port.medium == Medium::Iwarp;
    let located = ports.iter().any(|port| wants_manager(port)).then(|| locate_addresses(settings));
    let candidate = |&port: &&'a Port| {
        // A port that cannot hold a frame is no use, and none is known to exist.
        if (port.longest_message as usize) < USUAL_BUFFER {
            return Err(format!("the largest message of {port} is too short"));
        }
        let gid = choice::choose_gid(port, settings.verbs.gid_index, &plan.named)?;
        let managed = located.clone().filter(|_| wants_manager(port)).map(|located| {
            let (manager, all) = located?;
            let own = all.into_iter().filter(|(name, _)| port.is_named(name)).map(|it| it.1);
            let best = own.min_by_key(|it| {
                (!plan.named.contains(it), it.is_ipv6(), *it != gid.address.to_canonical())
            });
            let within = settings.verbs.partition.map_or("", |_| " in the partition");
            Ok((manager, best.ok_or(format!("{port} has no IP address{within}"))?))
        });
        match managed {
            Some(Err(why)) if port.medium == Medium::Iwarp => {
                Err(format!("iWARP needs rdma_cm: {why}"))
            }
            _ => Ok(Candidate { port, gid, managed }),
        }
    };
    let mut all = Vec::from_iter(ports.iter().map(candidate));
    all.sort_by_key(|candidate| match candidate {
        Ok(Candidate { managed: Some(Ok((_, address))), .. }) if prefers_manager => {
            u8::from(!plan.named.contains(address))
        }
        _ => 2,
    });
    all
}

/// A `device:port`, and an IP address of its own.
type PortAddress = (String, IpAddr);

/// The manager, and those of the host's addresses that belong to a port. The manager
/// takes the partition from the address, so those outside a demanded one are left out.
fn locate_addresses(settings: &Settings) -> Result<(&'static Manager, Vec<PortAddress>), String> {
    let (manager, partition) = (Manager::load()?, settings.verbs.partition);
    let locate = |address: IpAddr| {
        let end = CmConnection::bind(manager, address, Duration::ZERO).ok()?;
        let is_member = partition.is_none_or(|key| end.is_in_partition(key));
        Some((end.port_name().filter(|_| is_member)?, address))
    };
    let host = interfaces::list().unwrap_or_default().into_iter().map(|each| each.net.addr());
    Ok((manager, host.filter(|address| !address.is_loopback()).filter_map(locate).collect()))
}

fn open_port(
    Candidate { port, mut gid, managed }: Candidate<'_>,
    mut context: Context,
    settings: &Settings,
    plan: &Plan,
) -> Result<Opened, String> {
    let caveat = managed.clone().and_then(Result::err);
    let (managed, binds_windows) = (managed.and_then(Result::ok), plan.binds_windows);
    if let Some((_, address)) = managed.filter(|_| port.medium == Medium::Iwarp) {
        gid.address = interfaces::as_ipv6(address);
    }
    context.take_vector(plan.turn);
    let limits = &mut context.limits;
    (limits.reads_in, limits.reads_out) =
        (limits.reads_in.min(plan.reads), limits.reads_out.min(plan.reads));
    let deepest = limits.queue.min(limits.completion_queue / 2);
    let receives = plan.receives.min(deepest);
    let make = |context: Context| {
        let domain = Domain::new(context, &settings.verbs)?;
        Ok(VerbsAdapter {
            completions: Completions::new(domain.clone(), plan.spread)?,
            domain,
            // A GID is used only in a global route header, so naming one asks for that header.
            port: Port {
                needs_route_header: port.needs_route_header || settings.verbs.gid_index.is_some(),
                ..port.clone()
            },
            gid,
            settings: settings.verbs.clone(),
            managed,
            depth: plan.depth.min(deepest).max(1 + usize::from(binds_windows)),
            binds_windows,
            timeout: settings.timeout,
            ack_timeout: ack_timeout(settings.timeout),
        })
    };
    let adapter =
        make(context).map_err(|cause| match as_pin_failure(cause, receives * BYTES_PER_ENTRY) {
            Some(failure) => failure.to_string(),
            None => format!("cannot make the queues of {port}: {cause}"),
        })?;
    log!(Info, "verbs uses {port} with GID {} ({})", gid.index, gid.address);
    Ok(Opened {
        adapter: Arc::new(adapter),
        receives,
        buffer_size: USUAL_BUFFER,
        pins: !binds_windows,
        caveat: caveat.map(|why| format!("connecting without rdma_cm: {why}")),
    })
}

/// Has libibverbs keep pinned pages from the child of a `fork`, if the kernel does not copy them.
fn prepare_for_fork(verbs: &Verbs) {
    if !adapter::does_fork_copy_pinned_pages()
        // SAFETY: it has no conditions.
        && let Err(error) = check(unsafe { (verbs.ibv_fork_init)() })
    {
        log!(Info, "another library has pinned memory without making it safe to fork: {error}");
    }
}

/// Queues are pinned too, and the limit on that shows only as a lack of memory.
pub(super) fn as_pin_failure(cause: OsError, len: usize) -> Option<PinFailure> {
    matches!(cause.0, libc::ENOMEM | libc::EPERM).then_some(PinFailure { len: len as u64, cause })
}

/// The exponent for which a packet waits 4.096 µs times two to that power: about a second, or less
/// if all the retries would then outlast `timeout`.
fn ack_timeout(timeout: Duration) -> u8 {
    let units = timeout.as_nanos() / 4096 / (u128::from(RETRIES) + 1);
    units.checked_ilog2().unwrap_or(0).clamp(14, 18) as u8
}
