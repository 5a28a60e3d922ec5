//! Opening the adapter that the settings, the config and the host's devices come to.

use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use rdma_sys::ibv_srq_init_attr;

use super::VerbsAdapter;
use super::choice::{self, Port};
use super::completions::Completions;
use super::device::{self, Context};
use super::domain::Domain;
use super::library::{Blank, Manager, Owned, Verbs};
use super::manager::Call;
use super::queue_pair::RETRIES;
use crate::error::{OsError, PinFailure, SetupError};
use crate::log;
use crate::settings::{Preferences, Settings};
use crate::sys::interfaces::{self, Interface};
use crate::transport::rdma::{DEEPEST_QUEUE, LONGEST_FRAME, Opened, USUAL_RECEIVES};

/// About what a device pins for each entry of a queue.
pub(super) const BYTES_PER_ENTRY: usize = 256;

const MOST_RECEIVE_QUEUES: usize = 8;
const MOST_COMPLETION_QUEUES: usize = 16;

/// Opens the best port that is allowed.
pub fn open(settings: &Settings, preferences: &Preferences) -> Result<Opened, SetupError> {
    let wishes = &preferences.verbs;
    let (contexts, ports) = Verbs::load().and_then(device::survey).map_err(SetupError)?;
    let demanded = settings.verbs_device.as_deref();
    let mut ports =
        choice::rank_ports(&ports, demanded, &wishes.devices.read()).map_err(SetupError)?;
    // A port that cannot hold a frame is no use, and none is known to exist.
    ports.retain(|port| port.longest_message as usize >= LONGEST_FRAME);
    let best =
        *ports.first().ok_or_else(|| SetupError::new("the port's largest message is too short"))?;

    let host = interfaces::list().unwrap_or_default();
    let interface = wishes.interface.read();
    let is_named = |each: &&Interface| each.name == interface;
    let named = Vec::from_iter(host.iter().filter(is_named).map(|each| each.net.addr()));
    let choose_gid =
        |port| choice::choose_gid(port, settings.verbs_gid_index, &named).map_err(SetupError);
    let (mut port, mut managed, mut caveat) = (best, None, None);
    // The manager chooses the GID itself.
    if wishes.use_manager && settings.verbs_gid_index.is_none() {
        let own = choose_gid(best).map(|gid| gid.address.to_canonical());
        let others = Vec::from_iter(own.into_iter().chain(host.iter().map(|each| each.net.addr())));
        match find_managed_port(&ports, &named, &others) {
            Ok((found, manager, address)) => (port, managed) = (found, Some((manager, address))),
            Err(why) => caveat = Some(format!("connecting without rdma_cm: {why}")),
        }
    }
    let gid = choose_gid(port)?;
    log!(Info, "verbs uses {port} with GID {} ({})", gid.index, gid.address);

    let context = contexts.into_iter().find(|context| context.name == port.device);
    let context = context.expect("a usable port has an open device");
    let limits = context.limits;
    let receives = USUAL_RECEIVES * wishes.receive_queues.clamp(1, MOST_RECEIVE_QUEUES);
    let receives = receives.min(limits.shared_receive_queue).min(limits.completion_queue);
    let depth = DEEPEST_QUEUE.min(limits.send_queue).min(limits.completion_queue).max(1);
    let spread = wishes.completion_queues.clamp(1, MOST_COMPLETION_QUEUES);
    let make = |context: Context| {
        let domain = Domain::new(context)?;
        let completions = Completions::new(domain.clone(), receives, depth, spread)?;
        Ok(VerbsAdapter {
            stopped: Mutex::default(),
            receives: shared_receive_queue(&domain, receives)?,
            completions,
            domain,
            // Whoever names a GID means it to be used.
            port: Port {
                needs_route_header: port.needs_route_header || settings.verbs_gid_index.is_some(),
                ..port.clone()
            },
            gid,
            managed,
            depth,
            timeout: settings.timeout,
            ack_timeout: ack_timeout(settings.timeout),
        })
    };
    let adapter =
        make(context).map_err(|cause| match as_pin_failure(cause, receives * BYTES_PER_ENTRY) {
            Some(failure) => SetupError::new(failure),
            None => SetupError(format!("cannot make the queues of {port}: {cause}")),
        })?;
    Ok(Opened { adapter: Arc::new(adapter), receives, pins: true, caveat })
}

/// Queues are pinned too, and the limit on that shows only as a lack of memory.
pub(super) fn as_pin_failure(cause: OsError, len: usize) -> Option<PinFailure> {
    matches!(cause.0, libc::ENOMEM | libc::EPERM).then_some(PinFailure { len: len as u64, cause })
}

/// The port that has one of the `named` addresses, or else the best that has one of the `others`.
fn find_managed_port<'a>(
    ports: &[&'a Port],
    named: &[IpAddr],
    others: &[IpAddr],
) -> Result<(&'a Port, &'static Manager, IpAddr), String> {
    let manager = Manager::load()?;
    let locate = |&address: &IpAddr| {
        let name = Call::bind(manager, address, Duration::ZERO).ok()?.port_name()?;
        Some((ports.iter().position(|port| port.is_named(&name))?, address))
    };
    let best_of = |addresses: &[IpAddr]| {
        let usable = addresses.iter().filter(|address| !address.is_loopback());
        usable.filter_map(locate).min_by_key(|&(position, address)| (position, address.is_ipv6()))
    };
    let found = best_of(named).or_else(|| best_of(others));
    found
        .map(|(position, address)| (ports[position], manager, address))
        .ok_or("no RDMA port has an IP address".into())
}

fn shared_receive_queue(
    domain: &Domain,
    entries: usize,
) -> Result<Owned<rdma_sys::ibv_srq>, OsError> {
    let (verbs, mut wanted) = (domain.context.verbs, ibv_srq_init_attr::blank());
    (wanted.attr.max_wr, wanted.attr.max_sge) = (entries as u32, 1);
    // SAFETY: the adapter keeps the domain for as long as the queue.
    unsafe {
        Owned::new((verbs.ibv_create_srq)(domain.as_ptr(), &mut wanted), verbs.ibv_destroy_srq)
    }
}

/// The exponent for which a packet waits 4.096 µs times two to that power: about a second, or less
/// if all the retries would then outlast `timeout`.
fn ack_timeout(timeout: Duration) -> u8 {
    let units = timeout.as_nanos() / 4096 / (u128::from(RETRIES) + 1);
    units.checked_ilog2().unwrap_or(0).clamp(14, 18) as u8
}
