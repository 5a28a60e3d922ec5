//! A provider's domain, and the memory regions in it.

use std::ptr::{self, NonNull};
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use super::abi::*;
use super::info::ProviderInfo;
use super::library::{Code, Functions, Owned, call, check};
use super::offset_key::OffsetKey;
use crate::error::{OsError, PinFailure};
use crate::memory::{Extent, Pin, Rights};
use crate::sys::lock::Mutex;
use crate::sys::mapping::Mapping;
use crate::sys::pages::{PageVec, Pages};
use crate::sys::stack::on_large_stack;
use crate::sys::{protection, random};

/// How often a key that is taken is replaced by the next.
const KEY_TRIES: usize = 64;

pub struct Domain {
    /// Declared first, so that it is closed before its fabric.
    pub raw: Owned<fid_domain>,
    pub fabric: Owned<fid_fabric>,
    pub offer: ProviderInfo,
    /// Where we choose the keys, they count up from a secret: anybody may reach the provider.
    next_key: AtomicU64,
    bound: Mutex<BoundRegions>,
}

/// The regions of a provider that binds them to the endpoint. It refuses to close that while any is
/// open, and their pins may last longer.
struct BoundRegions {
    endpoint: Option<NonNull<fid>>,
    regions: PageVec<Option<Owned<fid_mr>>>,
}

// SAFETY: as for `Owned`.
unsafe impl Send for BoundRegions {}

/// Closes the bound region with this index when it is dropped, if that is still open.
struct BoundRegion(Arc<Domain>, usize);

impl Drop for BoundRegion {
    fn drop(&mut self) {
        if let Some(region) = self.0.bound.lock().regions.get_mut(self.1) {
            *region = None;
        }
    }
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
            let bound =
                Mutex::new(BoundRegions { endpoint: None, regions: PageVec::new_in(Pages) });
            Ok(Arc::new(Self { raw, fabric, offer, next_key, bound }))
        }
    }

    /// Has new regions bound to `endpoint`, if the provider needs that.
    ///
    /// # Safety
    /// It must stay open until [`close_bound_regions`](Self::close_bound_regions).
    pub unsafe fn bind_regions_to(&self, endpoint: *mut fid) {
        self.bound.lock().endpoint = NonNull::new(endpoint);
    }

    pub fn close_bound_regions(&self) {
        let mut bound = self.bound.lock();
        bound.endpoint = None;
        bound.regions.clear();
    }

    /// Whether peers name a place in a region by its offset rather than its address.
    fn counts_from_zero(&self) -> bool {
        !self.offer.needs(FI_MR_VIRT_ADDR)
    }

    fn largest_provider_key(&self) -> u64 {
        match self.offer.key_size {
            size @ 1..8 => (1 << (8 * size)) - 1,
            _ => u64::MAX,
        }
    }

    /// The largest `remote_key` of a pin.
    pub fn largest_key(&self) -> u64 {
        if self.counts_from_zero() { u64::MAX } else { self.largest_provider_key() }
    }

    /// How the provider names `len` bytes at a peer's `address`, in its pin with this `key`.
    pub fn locate(&self, address: u64, key: u64, len: usize) -> fi_rma_iov {
        if !self.counts_from_zero() {
            return fi_rma_iov { addr: address, len, key };
        }
        let (key, largest) = (OffsetKey(key), self.largest_provider_key());
        fi_rma_iov { addr: key.offset_of(address), len, key: key.for_provider(largest) }
    }

    /// A pin's `local_key` is the provider's descriptor.
    pub fn pin(self: &Arc<Self>, extent: Extent, rights: Rights) -> Result<Pin, PinFailure> {
        let failure = |Code(code)| {
            let cause = OsError(if code < FI_EOTHER { code } else { libc::EIO });
            PinFailure { len: extent.size(), cause }
        };
        // A provider that copies with the processor takes any range, and crashes later.
        let allows = if rights.write { protection::is_writable } else { protection::is_readable };
        if !protection::at_both_ends(extent.start as usize, extent.size() as usize, allows) {
            return Err(failure(Code(libc::EFAULT)));
        } else if !rights.remote && !self.offer.wants_local_regions() {
            return Ok(Pin { local_key: 0, remote_key: 0, rights, region: Box::new(()) });
        }
        // The pages are readable, but an older efa and the cache of verbs pin only for writing.
        let explain = |code| match code {
            Code(libc::EFAULT) if !rights.write => Code(libc::EROFS),
            other => other,
        };
        let (region, offset_key) =
            on_large_stack(|| self.register(extent, rights)).map_err(explain).map_err(failure)?;
        let raw = region.as_ptr();
        let read_keys = || {
            // SAFETY: it is called while the region is open.
            let (descriptor, key) = unsafe { ((*raw).mem_desc, (*raw).key) };
            (descriptor.expose_provenance() as u64, offset_key.map_or(key, |it| it.0))
        };
        let ((local_key, remote_key), region) = if self.offer.needs(FI_MR_ENDPOINT) {
            let (keys, index) = on_large_stack(|| self.bind(region, read_keys)).map_err(failure)?;
            (keys, Box::new(BoundRegion(self.clone(), index)) as _)
        } else {
            (read_keys(), Box::new((region, self.clone())) as _)
        };
        Ok(Pin { local_key, remote_key, rights, region })
    }

    fn register(
        &self,
        extent: Extent,
        rights: Rights,
    ) -> Result<(Owned<fid_mr>, Option<OffsetKey>), Code> {
        let when = |wanted: bool, flags: u64| if wanted { flags } else { 0 };
        let access = FI_SEND
            | FI_WRITE
            | when(rights.write, FI_RECV | FI_READ)
            | when(rights.remote, FI_REMOTE_READ)
            | when(rights.remote && rights.write, FI_REMOTE_WRITE);
        let (flags, largest) = (self.offer.region_flags(), self.largest_provider_key());
        let start = ptr::with_exposed_provenance_mut(extent.start as usize);
        let (len, none) = (extent.size() as usize, ptr::null_mut());
        let attempt = |_| {
            let serial = self.next_key.fetch_add(1, Relaxed);
            let offset_key = (rights.remote && self.counts_from_zero())
                .then(|| OffsetKey::new(extent.start, serial).ok_or(Code(libc::EOVERFLOW)))
                .transpose()?;
            let key = offset_key.map_or(serial & largest, |it| it.for_provider(largest));
            // SAFETY: the call makes an object, whose pin keeps the domain open.
            let region = unsafe {
                Owned::new(|made| {
                    call!(self.raw, mr, reg(start, len, access, 0, key, flags, made, none))
                })
            }?;
            Ok((region, offset_key))
        };
        let mut attempts = (0..KEY_TRIES).map(attempt);
        attempts
            .find(|result| !matches!(result, Err(Code(FI_ENOKEY))))
            .unwrap_or(Err(Code(FI_ENOKEY)))
    }

    /// Binds and enables `region`. Gives what `inspect` finds then, and the region's index.
    fn bind<T>(
        &self,
        region: Owned<fid_mr>,
        inspect: impl FnOnce() -> T,
    ) -> Result<(T, usize), Code> {
        let BoundRegions { endpoint, regions } = &mut *self.bound.lock();
        // A region that fails is closed under the lock too, since it may be bound by then.
        let (region, endpoint) = (region, endpoint.ok_or(Code(libc::ESHUTDOWN))?);
        regions.try_reserve(1).map_err(|_| Code(libc::ENOMEM))?;
        // SAFETY: both are open.
        unsafe {
            call!(region, fid.ops, bind(endpoint.as_ptr(), 0))?;
            call!(region, fid.ops, control(FI_ENABLE, ptr::null_mut()))?;
        }
        let index = regions.iter().position(Option::is_none).unwrap_or(regions.len());
        regions.resize_with(regions.len().max(index + 1), || None);
        regions[index] = Some(region);
        Ok((inspect(), index))
    }

    /// Whether a key covers just its own range, and ends with its pin. A provider that caches its
    /// regions gives the same key for a range within another, and keeps both open.
    pub fn has_exact_keys(self: &Arc<Self>) -> bool {
        if self.counts_from_zero() {
            // A key that the provider chose would leave no room for the region's start.
            return !self.offer.needs(FI_MR_PROV_KEY);
        }
        let Ok(memory) = Mapping::private(2) else { return false };
        let start = memory.address() as u64;
        let rights = Rights { write: true, remote: true };
        let pins = [2, 1].map(|len| self.pin(Extent { start, end: start + len }, rights));
        matches!(&pins, [Ok(whole), Ok(part)] if whole.remote_key != part.remote_key)
    }
}
