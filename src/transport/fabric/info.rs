//! Asking libfabric what it has, and reading its answers.

use std::ffi::{CStr, CString, c_char, c_int};
use std::net::{IpAddr, SocketAddr};
use std::ptr::{self, NonNull};
use std::{fmt, iter, slice};

use super::abi::*;
use super::library::{Code, Functions, check};
use crate::sys::interfaces;

/// opx says that its queues hold `SIZE_MAX`.
const LARGEST_QUEUE: usize = 1 << 16;

/// The part of a query that differs between providers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Hints {
    pub capabilities: u64,
    /// The `FI_ORDER_` bits that are needed.
    pub order: u64,
    /// The `FI_MR_` bits that are accepted.
    pub registration: c_int,
    pub threading: c_int,
}

impl Hints {
    /// Those that find every provider that can carry channels.
    pub const ANY: Self = Self {
        capabilities: FI_MSG | FI_RMA,
        order: 0,
        registration: FI_MR_LOCAL
            | FI_MR_VIRT_ADDR
            | FI_MR_ALLOCATED
            | FI_MR_PROV_KEY
            | FI_MR_ENDPOINT,
        threading: FI_THREAD_SAFE,
    };
}

/// What a provider says of one of its domains.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct ProviderInfo {
    /// With any layer above it, as in `verbs;ofi_rxm`.
    pub provider: String,
    pub fabric: String,
    pub domain: String,
    pub address: Option<IpAddr>,
    pub capabilities: u64,
    /// The `FI_MR_` bits.
    pub registration: c_int,
    pub key_size: usize,
    pub longest_inject: usize,
    pub longest_message: usize,
    /// No write overtakes a write if neither is longer than this.
    pub longest_ordered: usize,
    /// Nor does a read.
    pub orders_reads: bool,
    pub transmits: usize,
    pub receives: usize,
}

impl ProviderInfo {
    pub fn needs(&self, registration: c_int) -> bool {
        self.registration & registration != 0
    }

    /// # Safety
    /// `info` must be one that the library gave.
    unsafe fn read(info: &fi_info) -> Self {
        // SAFETY: such an info has all its attributes, and each pointer in them is null or valid.
        unsafe {
            let text = |text: *mut c_char| match text.is_null() {
                true => String::new(),
                false => CStr::from_ptr(text).to_string_lossy().into_owned(),
            };
            let (transmit, endpoint, domain) = (&*info.tx_attr, &*info.ep_attr, &*info.domain_attr);
            let is_ip = (FI_SOCKADDR..=FI_SOCKADDR_IN6).contains(&info.addr_format);
            let address = (is_ip && !info.src_addr.is_null())
                .then(|| slice::from_raw_parts(info.src_addr.cast(), info.src_addrlen));
            // The sizes are those from which order is no longer kept.
            let within = |order: u64, size: usize| match transmit.msg_order & order {
                0 => 0,
                _ => size.saturating_sub(1),
            };
            let writes = within(FI_ORDER_WAW | FI_ORDER_RMA_WAW, endpoint.max_order_waw_size);
            let reads = within(FI_ORDER_RAW | FI_ORDER_RMA_RAW, endpoint.max_order_raw_size);
            Self {
                provider: text((*info.fabric_attr).prov_name),
                fabric: text((*info.fabric_attr).name),
                domain: text(domain.name),
                capabilities: info.caps,
                address: address.and_then(socket_address).map(|address| address.ip()),
                registration: match domain.mr_mode & FI_MR_BASIC {
                    0 => domain.mr_mode,
                    _ => domain.mr_mode | FI_MR_VIRT_ADDR | FI_MR_ALLOCATED | FI_MR_PROV_KEY,
                },
                key_size: domain.mr_key_size,
                longest_inject: transmit.inject_size,
                longest_message: endpoint.max_msg_size,
                longest_ordered: if reads > 0 { writes.min(reads) } else { writes },
                orders_reads: reads > 0,
                transmits: transmit.size.min(LARGEST_QUEUE),
                receives: (*info.rx_attr).size.min(LARGEST_QUEUE),
            }
        }
    }

    /// Whether `other` is the same domain, perhaps with other attributes.
    pub fn is_domain_of(&self, other: &Self) -> bool {
        (&self.provider, &self.fabric, &self.domain, self.address)
            == (&other.provider, &other.fabric, &other.domain, other.address)
    }

    /// Whether it reaches the same peers as `other`, in the same way.
    pub fn is_on_fabric_of(&self, other: &Self) -> bool {
        (&self.provider, &self.fabric) == (&other.provider, &other.fabric)
    }

    /// Whether its address is one of the interface with this name.
    pub fn is_on(&self, interface: &str, host: &[interfaces::Interface]) -> bool {
        host.iter().any(|each| each.name == interface && Some(each.net.addr()) == self.address)
    }
}

impl fmt::Display for ProviderInfo {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "{} on {}", self.protocol(), self.domain)?;
        self.address.map_or(Ok(()), |address| write!(out, " ({address})"))
    }
}

/// Reads a `sockaddr_in` or a `sockaddr_in6`.
pub fn socket_address(bytes: &[u8]) -> Option<SocketAddr> {
    let (&[family @ .., high, low], rest) = bytes.split_first_chunk::<4>()?;
    let address = match c_int::from(u16::from_ne_bytes(family)) {
        libc::AF_INET => IpAddr::from(*rest.first_chunk::<4>()?),
        libc::AF_INET6 => IpAddr::from(*rest.get(4..)?.first_chunk::<16>()?),
        _ => return None,
    };
    Some(SocketAddr::new(address, u16::from_be_bytes([high, low])))
}

/// Has an endpoint that is opened with `info` listen on `port`.
///
/// # Safety
/// `info` must be the library's, and its offer must have an IP address.
pub unsafe fn set_source_port(info: NonNull<fi_info>, port: u16) {
    // SAFETY: the caller's condition. Both families have the port at the same offset.
    unsafe { (*info.as_ref().src_addr.cast::<libc::sockaddr_in>()).sin_port = port.to_be() };
}

/// A list of `fi_info`, in the library's order of preference.
pub struct Infos<'a> {
    first: *mut fi_info,
    functions: &'a Functions,
}

impl<'a> Infos<'a> {
    /// The endpoints that can carry channels and meet these hints, of one `provider` or of all.
    pub fn query(
        functions: &'a Functions,
        provider: Option<&str>,
        Hints { capabilities, order, registration, threading }: Hints,
    ) -> Result<Self, Code> {
        let provider = provider.map(CString::new).transpose().map_err(|_| Code(FI_ENODATA))?;
        let mut found = Self { first: ptr::null_mut(), functions };
        // SAFETY: given nothing to copy, the library makes a zeroed info with all its attributes.
        // It frees the provider's name with that.
        let result = unsafe {
            let hints = Self { first: (functions.fi_dupinfo)(ptr::null()), functions };
            let info = hints.first.as_mut().ok_or(Code(libc::ENOMEM))?;
            info.caps = capabilities;
            info.mode = FI_CONTEXT | FI_CONTEXT2;
            (*info.ep_attr).r#type = FI_EP_RDM;
            (*info.tx_attr).op_flags = FI_DELIVERY_COMPLETE;
            (*info.tx_attr).msg_order = order;
            (*info.rx_attr).msg_order = order;
            let domain = &mut *info.domain_attr;
            (domain.threading, domain.resource_mgmt) = (threading, FI_RM_ENABLED);
            domain.mr_mode = registration;
            if let Some(provider) = provider {
                (*info.fabric_attr).prov_name = libc::strdup(provider.as_ptr());
            }
            let version = functions.interface();
            (functions.fi_getinfo)(version, ptr::null(), ptr::null(), 0, info, &mut found.first)
        };
        match check(result) {
            Ok(_) | Err(Code(FI_ENODATA)) => Ok(found),
            Err(code) => Err(code),
        }
    }

    /// Each offer, with the info that it was read from. That lives as long as the list.
    pub fn iter(&self) -> impl Iterator<Item = (ProviderInfo, NonNull<fi_info>)> {
        // SAFETY: the list is the library's, and whole.
        let next = |info: &NonNull<fi_info>| NonNull::new(unsafe { info.as_ref() }.next);
        // SAFETY: as above.
        iter::successors(NonNull::new(self.first), next)
            .map(|info| (unsafe { ProviderInfo::read(info.as_ref()) }, info))
    }
}

impl Drop for Infos<'_> {
    fn drop(&mut self) {
        if !self.first.is_null() {
            // SAFETY: the list is the library's, and is not used again.
            unsafe { (self.functions.fi_freeinfo)(self.first) };
        }
    }
}
