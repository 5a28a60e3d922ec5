//! Choosing a provider from the settings, the config and the host's devices, and opening it.

use std::ptr::NonNull;
use std::sync::Arc;

use rustix::io::Errno;

use super::abi::fi_info;
use super::choice::{self, Criteria};
use super::domain::Domain;
use super::endpoint::Endpoint;
use super::info::{Hints, Infos, ProviderInfo, set_source_port};
use super::library::{Code, Functions, LIBRARY_REMEDY, with_signals_kept};
use super::providers::{self, SHARED_RECEIVES};
use super::wait_object::{WaitObject, WaitState};
use super::{Fabric, PollState, State};
use crate::error::{OsError, SetupError};
use crate::log;
use crate::settings::{Preferences, Settings, TransportKind};
use crate::sys::close_on_exec::{self, Inheritable};
use crate::sys::interfaces::{self, Interface};
use crate::sys::lock::{Lock, Mutex};
use crate::sys::stack::Stack;
use crate::sys::{environment, ports};
use crate::transport::adapter::{DEEPEST_QUEUE, Opened, USUAL_BUFFER, USUAL_RECEIVES};
use crate::transport::rails::Place;
use crate::transport::{Finding, Locality};

/// One peer may use this fraction of the provider's transmit queue, so a few stopped peers cannot
/// hold up the rest.
const SHARES: usize = 16;

/// Where all data goes in frames, these are as large as the packets of most providers.
const LARGE_BUFFER: usize = 8 << 10;

const NO_PROVIDER: &str = "no provider has a reliable-datagram endpoint with RMA";

/// Opens the best provider that is allowed, for `size` peers that may be spread over hosts. Its
/// keys work for any peer, so transfers are direct only if the peers `are_trusted`. If they are
/// direct, further domains of its fabric follow the first, as rails.
pub fn open(
    settings: &Settings,
    preferences: &Preferences,
    (size, is_spread): (u32, bool),
    are_trusted: bool,
    locality: &Locality,
) -> Result<Vec<(Opened, Place)>, SetupError> {
    let (preferred, interface) =
        (preferences.fabric.provider.read(), preferences.fabric.interface.read());
    let host = interfaces::list().unwrap_or_default();
    let criteria = Criteria {
        is_spread,
        are_trusted,
        interface: &interface,
        ..criteria(settings, &host, locality)
    };
    let named =
        settings.fabric_provider.as_deref().or(Some(&*preferred).filter(|name| !name.is_empty()));
    let precedes_verbs =
        cfg!(feature = "verbs") && are_trusted && named.is_none() && precedes_verbs(settings);
    let criteria = Criteria { precedes_verbs, ..criteria };
    let may_find_one =
        criteria.allows_software || named.is_some() || settings.fabric_library.is_some();
    if !may_find_one && !choice::host_has_an_adapter() {
        return Err(SetupError::new("this host has no adapter for a hardware provider"));
    }
    let open = || {
        let functions = Functions::load(settings.fabric_library.as_deref());
        let functions = Arc::new(functions.map_err(|why| format!("{why}; {LIBRARY_REMEDY}"))?);
        let Some(name) = named else { return open_best(&functions, None, &criteria, size) };
        match open_best(&functions, named, &Criteria { allows_software: true, ..criteria }, size) {
            Err(why) if settings.fabric_provider.is_some() => {
                Err(format!("PHOTON_FABRIC_PROVIDER is {name}: {why}"))
            }
            Err(why) => {
                let failure = format!("the config's fi.provider is {name}: {why}");
                let mut rails =
                    open_best(&functions, None, &criteria, size).map_err(|_| &failure)?;
                rails[0].0.caveat = Some(format!("using another provider, because {failure}"));
                Ok(rails)
            }
            opened => opened,
        }
    };
    let before = Inheritable::list();
    // The user's own values win.
    let opened =
        environment::with_defaults(&providers::environment(size), || with_signals_kept(open));
    // New pipes and files are left alone: other threads make those for their children.
    close_on_exec::mark(&before, |new| {
        let target = new.target.to_string_lossy();
        ["socket:", "anon_inode:", "/dev/"].iter().any(|kind| target.starts_with(kind))
    });
    opened.map_err(SetupError)
}

/// Whether to try this transport before `verbs`, where nothing says which is wanted.
pub fn precedes_verbs(settings: &Settings) -> bool {
    settings.transports.is_none()
        && !settings.verbs.names_a_path()
        && choice::host_has_a_native_adapter()
}

/// Whether a failure of [`open`] must fail start-up: the environment names a provider, or a library
/// that cannot be loaded.
pub fn is_demanded(settings: &Settings) -> bool {
    let fails_to_load = |path| with_signals_kept(|| Functions::load(Some(path))).is_err();
    settings.fabric_provider.is_some()
        || settings.fabric_library.as_deref().is_some_and(fails_to_load)
}

/// What the environment alone asks for.
fn criteria<'a>(
    settings: &'a Settings,
    host: &'a [Interface],
    locality: &'a Locality,
) -> Criteria<'a> {
    let allows_software = settings.transports.is_some() || settings.fabric_provider.is_some();
    Criteria {
        allows_software,
        precedes_verbs: false,
        is_spread: false,
        are_trusted: true,
        rails: settings.rails,
        interface: "",
        filter: &settings.tcp_interfaces,
        host,
        locality,
        ports: &settings.tcp_ports,
        root_port: settings.root.as_ref().map(|root| root.port),
    }
}

/// Opens the best offer that will open, and its further rails. The error is about the best of all.
fn open_best(
    functions: &Arc<Functions>,
    provider: Option<&str>,
    criteria: &Criteria<'_>,
    size: u32,
) -> Result<Vec<(Opened, Place)>, String> {
    let infos = Infos::query(functions, provider, Hints::ANY);
    let infos = infos.map_err(|code| format!("fi_getinfo fails: {}", functions.explain(code)))?;
    let mut offers = Vec::from_iter(infos.iter());
    criteria.sort(&mut offers);
    let mut first_failure = None;
    for (position, &(ref offer, info)) in offers.iter().enumerate() {
        let opened = match criteria.obstacle(offer) {
            Some((why, remedy)) => Err(format!("{why}; {remedy}")),
            // SAFETY: the list is still there.
            None => match unsafe { open_domain(functions, offer, info, size, criteria) } {
                // Another address might have a free port, but the other ranks would not use it.
                Err(Code(libc::EADDRINUSE)) => {
                    let why = criteria.ports.explain(Errno::ADDRINUSE.into());
                    return Err(format!("{offer}: {why}"));
                }
                opened => opened.map_err(|code| functions.explain(code).into()),
            },
        };
        match opened {
            Ok(home) => {
                let rest = &offers[position..];
                // SAFETY: the list is still there.
                return Ok(unsafe { add_rails(home, rest, functions, size, criteria) });
            }
            Err(why) => _ = first_failure.get_or_insert(format!("{offer}: {why}")),
        }
    }
    Err(first_failure.unwrap_or(NO_PROVIDER.into()))
}

/// The `home` rail, which is the first of these `offers`, and the next domains that can serve
/// beside it.
///
/// # Safety
/// As for [`open_domain`], for each offer.
unsafe fn add_rails(
    home: Opened,
    offers: &[(ProviderInfo, NonNull<fi_info>)],
    functions: &Arc<Functions>,
    size: u32,
    criteria: &Criteria<'_>,
) -> Vec<(Opened, Place)> {
    let (first, wanted) = (&offers[0].0, if home.pins { criteria.rails } else { 1 });
    let mut rails = vec![(home, &first.domain)];
    for (offer, info) in offers {
        let is_new = rails.iter().all(|(_, domain)| **domain != offer.domain);
        if rails.len() < wanted && is_new && offer.is_on_fabric_of(first) {
            // SAFETY: the caller's condition.
            match unsafe { open_domain(functions, offer, *info, size, criteria) } {
                Ok(opened) => rails.extend(opened.pins.then_some((opened, &offer.domain))),
                Err(code) => log!(Info, "{offer} is no rail: {}", functions.explain(code)),
            }
        }
    }
    let position = |domain| rails.iter().filter(|(_, other)| other < domain).count() as u8;
    // Providers need not say how fast a link is, and those of one fabric are alike.
    let place = |domain| Place { position: position(domain), speed: 0 };
    rails.iter().map(|(opened, domain)| (opened.clone(), place(domain))).collect()
}

/// Opens the domain of `offer`, with the attributes that suit its provider best.
///
/// # Safety
/// `info` must be the library's, and the one that `offer` was read from.
unsafe fn open_domain(
    functions: &Arc<Functions>,
    offer: &ProviderInfo,
    info: NonNull<fi_info>,
    size: u32,
    criteria: &Criteria<'_>,
) -> Result<Opened, Code> {
    let refined = offer.refinements(criteria.are_trusted).into_iter().find_map(|hints| {
        let infos = Infos::query(functions, Some(&offer.provider), hints).ok()?;
        let found = infos.iter().find(|(other, _)| other.is_domain_of(offer))?;
        Some((found, infos))
    });
    let (offer, info) = refined.as_ref().map_or((offer.clone(), info), |(found, _)| found.clone());
    let may_pin = criteria.are_trusted && offer.enforces_keys();
    let receives =
        offer.receives.clamp(1, if may_pin { USUAL_RECEIVES } else { USUAL_RECEIVES / 2 });
    let posted = offer.most_posted_receives().clamp(1, receives);
    let depth = (offer.usable_transmits() / SHARES.min(size as usize)).clamp(1, DEEPEST_QUEUE);
    // SAFETY: the caller's condition, or else the info is in the list above.
    let (domain, endpoint) = unsafe {
        let domain = Domain::open(functions, offer, info)?;
        let open = || Endpoint::open(functions.clone(), domain.clone(), info, (size, posted));
        let open = || open_on_allowed_port(&domain.offer, info, criteria, open);
        let safer = (domain.offer.provider == "verbs;ofi_rxm")
            .then(|| environment::with_defaults(&[SHARED_RECEIVES], open));
        (domain.clone(), safer.and_then(Result::ok).map_or_else(open, Ok)?)
    };
    let pins = may_pin && !endpoint.emulates_rdma() && domain.has_exact_keys();
    let buffer_size =
        if pins { USUAL_BUFFER } else { LARGE_BUFFER.min(domain.offer.longest_message) };
    let (name, needs_waking) = (endpoint.name()?, endpoint.wait_descriptor().is_none());
    let wait_object = WaitObject::new().map_err(|error| Code(OsError::from(error).0))?;
    log!(
        Info,
        "fabric uses {}, and transfers are {}",
        domain.offer,
        if pins { "direct" } else { "sent in frames" }
    );
    let poll_state = PollState {
        idle: Vec::with_capacity(receives),
        wait_state: WaitState::new(),
        wake_budget: Default::default(),
        queues: 0,
        was_refused: false,
    };
    let state = Lock::new(State {
        endpoint: Some(endpoint),
        poll_state,
        stack: Stack::new(),
        orphans: Vec::new(),
    });
    let returned = Mutex::new(Vec::with_capacity(receives));
    let adapter = Arc::new(Fabric {
        state,
        returned,
        has_returned: false.into(),
        domain,
        wait_object,
        name,
        depth,
        pins,
        needs_waking,
    });
    Ok(Opened { adapter, receives, buffer_size, pins, caveat: None })
}

/// Has `open` make the endpoint, on a port of `PHOTON_TCP_PORTS` if the provider listens on one.
///
/// # Safety
/// `info` must be the library's, and the one that `offer` was read from.
unsafe fn open_on_allowed_port(
    offer: &ProviderInfo,
    info: NonNull<fi_info>,
    criteria: &Criteria<'_>,
    open: impl Fn() -> Result<Endpoint, Code>,
) -> Result<Endpoint, Code> {
    let Some(host) = offer.tcp_address().filter(|_| !criteria.ports.allows_all()) else {
        return open();
    };
    let is_taken = |port| ports::is_unavailable((host, port).into());
    for port in criteria.ports.in_order(criteria.root_port).filter(|&port| !is_taken(port)) {
        // SAFETY: the caller's condition, and the offer has an IP address.
        unsafe { set_source_port(info, port) };
        match open() {
            // Another rank was quicker. Providers differ in the error that they give for that.
            Err(_) if is_taken(port) => {}
            opened => return opened,
        }
    }
    Err(Code(libc::EADDRINUSE))
}

/// Each provider's domains, in libfabric's order.
pub fn survey(settings: &Settings) -> Vec<Finding> {
    let whole = Finding::usable(TransportKind::Fabric, None);
    let host = interfaces::list().unwrap_or_default();
    let locality = Locality::alone();
    let criteria = criteria(settings, &host, &locality);
    let provider = settings.fabric_provider.as_deref();
    let offers = with_signals_kept(|| {
        let functions = Functions::load(settings.fabric_library.as_deref());
        let functions = functions.map_err(|why| (why.to_string(), LIBRARY_REMEDY))?;
        let infos = Infos::query(&functions, provider, Hints::ANY);
        let offers = Vec::from_iter(infos.iter().flat_map(Infos::iter).map(|(offer, _)| offer));
        let remedy = "see what fi_info lists, and check PHOTON_FABRIC_PROVIDER and FI_PROVIDER";
        if offers.is_empty() { Err((NO_PROVIDER.into(), remedy)) } else { Ok(offers) }
    });
    let mut findings = Vec::new();
    for offer in offers.iter().flatten() {
        let finding = Finding::usable(TransportKind::Fabric, Some(offer.to_string()));
        let finding = match criteria.obstacle(offer) {
            Some((why, remedy)) => finding.but(why, remedy),
            None => finding,
        };
        // A provider lists a domain once for each set of limits.
        if !findings.contains(&finding) {
            findings.push(finding);
        }
    }
    offers.map_or_else(|(why, remedy)| vec![whole.but(why, remedy)], |_| findings)
}
