//! Choosing a port from the settings, the config and the host's devices, and opening it.

use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use super::VerbsAdapter;
use super::choice::{self, Port};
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

/// About what a device pins for each entry of a queue.
pub(super) const BYTES_PER_ENTRY: usize = 256;

const MOST_COMPLETION_QUEUES: usize = 16;

/// What an adapter is opened for.
struct Plan {
    /// The preferred devices, joined by `+`.
    devices: String,
    /// The preferred IP addresses.
    named: Vec<IpAddr>,
    use_manager: bool,
    locality: Locality,
    /// Chooses among the device's interrupts.
    turn: usize,
    receives: usize,
    depth: usize,
    spread: usize,
    reads: u8,
    binds_windows: bool,
}

/// Opens the best port that is allowed, for a job.
pub fn open(
    settings: &Settings,
    preferences: &Preferences,
    locality: &Locality,
) -> Result<Opened, SetupError> {
    let preferred = &preferences.verbs;
    let (host, interface) = (interfaces::list().unwrap_or_default(), preferred.interface.read());
    let named = host.iter().filter(|each| each.name == interface).map(|each| each.net.addr());
    let plan = Plan {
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
    open_as_planned(settings, plan)
}

/// Opens a port for one peer, which may have so many `reads` under way. The port that has the
/// address `near` is preferred.
pub fn open_dedicated(settings: &Settings, near: IpAddr, reads: u8) -> Result<Opened, SetupError> {
    let plan = Plan {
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
    open_as_planned(settings, plan)
}

/// Says why no port can be opened, without making any queue.
pub fn has_usable_port(settings: &Settings) -> Result<(), SetupError> {
    let (_, ports) = Verbs::load().and_then(device::survey).map_err(SetupError)?;
    choice::rank_ports(&ports, &settings.verbs, "", &Locality::alone())
        .map(drop)
        .map_err(SetupError)
}

fn open_as_planned(settings: &Settings, plan: Plan) -> Result<Opened, SetupError> {
    let Plan { named, spread, binds_windows, .. } = plan;
    let (contexts, ports) = Verbs::load().and_then(device::survey).map_err(SetupError)?;
    let ports = choice::rank_ports(&ports, &settings.verbs, &plan.devices, &plan.locality);
    let mut ports = ports.map_err(SetupError)?;
    // A port that cannot hold a frame is no use, and none is known to exist.
    ports.retain(|port| port.longest_message as usize >= USUAL_BUFFER);
    let best =
        *ports.first().ok_or_else(|| SetupError::new("the port's largest message is too short"))?;

    let host = interfaces::list().unwrap_or_default();
    let choose_gid =
        |port| choice::choose_gid(port, settings.verbs.gid_index, &named).map_err(SetupError);
    let (mut port, mut managed, mut caveat) = (best, None, None);
    // The manager chooses the GID itself.
    if plan.use_manager && settings.verbs.gid_index.is_none() {
        let own = choose_gid(best).map(|gid| gid.address.to_canonical());
        let others = Vec::from_iter(own.into_iter().chain(host.iter().map(|each| each.net.addr())));
        match find_managed_port(&ports, settings.verbs.partition, &named, &others) {
            Ok((found, manager, address)) => (port, managed) = (found, Some((manager, address))),
            Err(why) => caveat = Some(format!("connecting without rdma_cm: {why}")),
        }
    }
    let gid = choose_gid(port)?;
    log!(Info, "verbs uses {port} with GID {} ({})", gid.index, gid.address);

    let context = contexts.into_iter().find(|context| context.name == port.device);
    let mut context = context.expect("a usable port has an open device");
    prepare_for_fork(context.verbs);
    context.take_vector(plan.turn);
    let limits = &mut context.limits;
    (limits.reads_in, limits.reads_out) =
        (limits.reads_in.min(plan.reads), limits.reads_out.min(plan.reads));
    let receives = plan.receives.min(limits.queue).min(limits.completion_queue / 2);
    let depth = plan
        .depth
        .min(limits.queue)
        .min(limits.completion_queue / 2)
        .max(1 + usize::from(binds_windows));
    let make = |context: Context| {
        let domain = Domain::new(context, &settings.verbs)?;
        let completions = Completions::new(domain.clone(), spread)?;
        Ok(VerbsAdapter {
            completions,
            domain,
            // A GID is used only in a global route header, so naming one asks for that header.
            port: Port {
                needs_route_header: port.needs_route_header || settings.verbs.gid_index.is_some(),
                ..port.clone()
            },
            gid,
            settings: settings.verbs.clone(),
            managed,
            depth,
            binds_windows,
            timeout: settings.timeout,
            ack_timeout: ack_timeout(settings.timeout),
        })
    };
    let adapter =
        make(context).map_err(|cause| match as_pin_failure(cause, receives * BYTES_PER_ENTRY) {
            Some(failure) => SetupError::new(failure),
            None => SetupError(format!("cannot make the queues of {port}: {cause}")),
        })?;
    Ok(Opened {
        adapter: Arc::new(adapter),
        receives,
        buffer_size: USUAL_BUFFER,
        pins: !binds_windows,
        caveat,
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

/// The port that has one of the `named` addresses, or else the best that has one of the `others`.
/// The manager takes the partition from the address, so that must be in the demanded `partition`.
fn find_managed_port<'a>(
    ports: &[&'a Port],
    partition: Option<u16>,
    named: &[IpAddr],
    others: &[IpAddr],
) -> Result<(&'a Port, &'static Manager, IpAddr), String> {
    let manager = Manager::load()?;
    let locate = |&address: &IpAddr| {
        let end = CmConnection::bind(manager, address, Duration::ZERO).ok()?;
        let is_member = partition.is_none_or(|key| end.is_in_partition(key));
        let name = end.port_name().filter(|_| is_member)?;
        Some((ports.iter().position(|port| port.is_named(&name))?, address))
    };
    let best_of = |addresses: &[IpAddr]| {
        let usable = addresses.iter().filter(|address| !address.is_loopback());
        usable.filter_map(locate).min_by_key(|&(position, address)| (position, address.is_ipv6()))
    };
    let found = best_of(named).or_else(|| best_of(others));
    found.map(|(position, address)| (ports[position], manager, address)).ok_or_else(|| {
        let within = partition.map_or("", |_| " in the partition");
        format!("no RDMA port has an IP address{within}")
    })
}

/// The exponent for which a packet waits 4.096 µs times two to that power: about a second, or less
/// if all the retries would then outlast `timeout`.
fn ack_timeout(timeout: Duration) -> u8 {
    let units = timeout.as_nanos() / 4096 / (u128::from(RETRIES) + 1);
    units.checked_ilog2().unwrap_or(0).clamp(14, 18) as u8
}
