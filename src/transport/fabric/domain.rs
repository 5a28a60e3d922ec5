//! A provider's domain, and the memory regions in it.

use std::ptr::{self, NonNull};
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use super::abi::*;
use super::info::ProviderInfo;
use super::library::{Code, Functions, Owned, call, check};
use crate::error::{OsError, PinFailure};
use crate::memory::{Extent, Pin, Rights};
use crate::sys::mapping::Mapping;
use crate::sys::stack::on_large_stack;
use crate::sys::{protection, random};

/// Makes a new region usable, for a provider whose regions belong to an endpoint.
pub type Bind<'a> = &'a dyn Fn(&Owned<fid_mr>) -> Result<(), Code>;

/// How often a key that is taken is replaced by the next.
const KEY_TRIES: usize = 64;

pub struct Domain {
    /// Declared first, so that it is closed before its fabric.
    pub raw: Owned<fid_domain>,
    pub fabric: Owned<fid_fabric>,
    pub offer: ProviderInfo,
    /// Where we choose the keys, they count up from a secret: anybody may reach the provider.
    next_key: AtomicU64,
}

impl Domain {
    /// # Safety
    /// `info` must be the library's, and the one that `offer` was read from.
    pub unsafe fn open(
        functions: &Functions,
        offer: ProviderInfo,
        info: NonNull<fi_info>,
    ) -> Result<Arc<Self>, Code> {
        let next_key = random::bytes().map(u64::from_ne_bytes).map_err(|_| Code(libc::EIO))?.into();
        let (info, none) = (info.as_ptr(), ptr::null_mut());
        // SAFETY: the caller's condition, and each call makes an object.
        unsafe {
            let fabric =
                Owned::new(|made| check((functions.fi_fabric)((*info).fabric_attr, made, none)))?;
            let raw = Owned::new(|made| call!(fabric, ops, domain(info, made, none)))?;
            Ok(Arc::new(Self { raw, fabric, offer, next_key }))
        }
    }

    /// Whether peers name a place in a region by its offset rather than its address.
    pub fn counts_from_zero(&self) -> bool {
        !self.offer.needs(FI_MR_VIRT_ADDR)
    }

    pub fn largest_key(&self) -> u64 {
        match self.offer.key_size {
            size @ 1..8 => (1 << (8 * size)) - 1,
            _ => u64::MAX,
        }
    }

    /// A pin's `local_key` is the provider's descriptor.
    pub fn pin(
        self: &Arc<Self>,
        extent: Extent,
        rights: Rights,
        bind: Bind<'_>,
    ) -> Result<Pin, PinFailure> {
        let failure = |Code(code)| {
            let cause = OsError(if code < FI_EOTHER { code } else { libc::EIO });
            PinFailure { len: extent.size(), cause }
        };
        // A provider that copies with the processor takes any range, and crashes later.
        let allows = if rights.write { protection::is_writable } else { protection::is_readable };
        let is_ours_alone = !rights.remote && !self.offer.needs(FI_MR_LOCAL);
        if !protection::at_both_ends(extent.start as usize, extent.size() as usize, allows) {
            return Err(failure(Code(libc::EFAULT)));
        } else if is_ours_alone {
            return Ok(Pin { local_key: 0, remote_key: 0, rights, region: Box::new(()) });
        }
        let region = on_large_stack(|| {
            let region = self.register(extent, rights)?;
            if self.offer.needs(FI_MR_ENDPOINT) {
                bind(&region)?;
            }
            Ok(region)
        });
        let region = region.map_err(failure)?;
        // SAFETY: the region is open.
        let (descriptor, remote_key) =
            unsafe { ((*region.as_ptr()).mem_desc, (*region.as_ptr()).key) };
        let local_key = descriptor.expose_provenance() as u64;
        Ok(Pin { local_key, remote_key, rights, region: Box::new((region, self.clone())) })
    }

    fn register(&self, extent: Extent, rights: Rights) -> Result<Owned<fid_mr>, Code> {
        let when = |wanted: bool, flags: u64| if wanted { flags } else { 0 };
        let access = FI_SEND
            | FI_WRITE
            | when(rights.write, FI_RECV | FI_READ)
            | when(rights.remote, FI_REMOTE_READ)
            | when(rights.remote && rights.write, FI_REMOTE_WRITE);
        let start = ptr::with_exposed_provenance_mut(extent.start as usize);
        let (len, none) = (extent.size() as usize, ptr::null_mut());
        let attempt = |_| {
            let key = self.next_key.fetch_add(1, Relaxed) & self.largest_key();
            // SAFETY: the call makes an object, whose pin keeps the domain open.
            unsafe {
                Owned::new(|made| {
                    call!(self.raw, mr, reg(start, len, access, 0, key, 0, made, none))
                })
            }
        };
        let mut attempts = (0..KEY_TRIES).map(attempt);
        attempts
            .find(|result| !matches!(result, Err(Code(FI_ENOKEY))))
            .unwrap_or(Err(Code(FI_ENOKEY)))
    }

    /// Whether a key covers just its own range, and ends with its pin. A provider that caches its
    /// regions gives the same key for a range within another, and keeps both open.
    pub fn has_exact_keys(self: &Arc<Self>, bind: Bind<'_>) -> bool {
        let Ok(memory) = Mapping::private(2) else { return false };
        let start = memory.address() as u64;
        let rights = Rights { write: true, remote: true };
        let pins = [2, 1].map(|len| self.pin(Extent { start, end: start + len }, rights, bind));
        matches!(&pins, [Ok(whole), Ok(part)] if whole.remote_key != part.remote_key)
    }
}
