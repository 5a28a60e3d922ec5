//! A protection domain, and the memory regions in it.
//!
//! A device may give a released region's key to the very next one, so that a peer's stale key would
//! work again for new memory at the same address. Each region that peers may use therefore has a
//! *generation*, which is added to the top bits of the addresses by which the device knows it. A
//! pin's keys hold the generation above the device's own 32 bits.

use std::ptr;
use std::sync::Arc;
use std::sync::atomic::AtomicU16;
use std::sync::atomic::Ordering::Relaxed;

use verbs_sys::*;

use super::device::Context;
use super::library::Owned;
use super::silent_failures::{CheckOnRelease, SilentFailures};
use crate::error::{OsError, PinFailure};
use crate::memory::{Extent, Pin, Rights};
use crate::settings::VerbsSettings;
use crate::sys::cancellation;
use crate::sys::checkers::valgrind;

/// The largest key that a pin can have.
pub const LARGEST_KEY: u64 = (1 << (u32::BITS + u16::BITS)) - 1;

/// The address by which the device knows `address`, in the pin that has this `key`.
pub fn device_address(address: u64, key: u64) -> u64 {
    address.wrapping_add(key >> u32::BITS << (u64::BITS - u16::BITS))
}

pub struct Domain {
    /// Declared first, so that it is dropped before its device.
    raw: Owned<ibv_pd>,
    pub context: Context,
    next_generation: AtomicU16,
    /// As in [`VerbsSettings`], but off where the device has no such paging.
    on_demand: Option<bool>,
    relaxed_ordering: bool,
    /// If the device needs that.
    pub silent_failures: Option<Arc<SilentFailures>>,
}

pub struct Region {
    /// Declared first, so that it is dropped before its domain.
    pub raw: Owned<ibv_mr>,
    local_key: u32,
    pub remote_key: u32,
    _domain: Arc<Domain>,
}

/// The bit of `flag` if it is `wanted`.
pub fn when(wanted: bool, flag: ibv_access_flags) -> u32 {
    if wanted { flag.0 } else { 0 }
}

impl Domain {
    pub fn new(context: Context, settings: &VerbsSettings) -> Result<Arc<Self>, OsError> {
        let verbs = context.verbs;
        // SAFETY: the device is open, and stays so while the domain exists.
        let raw =
            unsafe { Owned::new((verbs.ibv_alloc_pd)(context.as_ptr()), verbs.ibv_dealloc_pd) }?;
        let silent_failures = context.limits.may_fail_silently.then(SilentFailures::new);
        let silent_failures = silent_failures.transpose()?.map(Arc::new);
        Ok(Arc::new(Self {
            raw,
            on_demand: if context.limits.pages_on_demand {
                settings.on_demand
            } else {
                Some(false)
            },
            relaxed_ordering: settings.relaxed_ordering,
            context,
            next_generation: 1.into(),
            silent_failures,
        }))
    }

    pub fn as_ptr(&self) -> *mut ibv_pd {
        self.raw.as_ptr()
    }

    pub fn pin(self: &Arc<Self>, extent: Extent, rights: Rights) -> Result<Pin, PinFailure> {
        // Over iWARP, the answer to a read is a write by the peer.
        let is_written_by_peers = rights.write && (rights.remote || self.context.limits.is_iwarp);
        let access = when(rights.write, ibv_access_flags::IBV_ACCESS_LOCAL_WRITE)
            | when(rights.remote, ibv_access_flags::IBV_ACCESS_REMOTE_READ)
            | when(is_written_by_peers, ibv_access_flags::IBV_ACCESS_REMOTE_WRITE)
            | when(self.relaxed_ordering, ibv_access_flags::IBV_ACCESS_RELAXED_ORDERING);
        let register = |on_demand| {
            let limits = &self.context.limits;
            let can_move =
                if on_demand { limits.can_move_paged_regions } else { limits.can_move_regions };
            let generation = match rights.remote && can_move {
                true => u64::from(self.next_generation.fetch_add(1, Relaxed)) << u32::BITS,
                false => 0,
            };
            let paging = when(on_demand, ibv_access_flags::IBV_ACCESS_ON_DEMAND);
            let start = device_address(extent.start, generation);
            self.register_at(extent, start, access | paging).map(|region| (region, generation))
        };
        let (region, generation) = match if rights.remote { self.on_demand } else { Some(false) } {
            Some(true) => register(true).or_else(|_| register(false)),
            None => register(false).or_else(|failure| match failure.cause.0 {
                libc::ENOMEM | libc::EPERM => register(true).or(Err(failure)),
                _ => Err(failure),
            }),
            Some(false) => register(false),
        }?;
        let [local_key, remote_key] =
            [region.local_key, region.remote_key].map(|key| generation | u64::from(key));
        let check = self.silent_failures.clone().filter(|_| rights.remote).map(CheckOnRelease);
        Ok(Pin { local_key, remote_key, rights, region: Box::new((region, check)) })
    }

    /// Makes a region with these `ibv_access_flags`.
    pub fn register(self: &Arc<Self>, extent: Extent, access: u32) -> Result<Region, PinFailure> {
        self.register_at(extent, extent.start, access)
    }

    /// Makes one whose first byte the device knows by `address`.
    fn register_at(
        self: &Arc<Self>,
        extent: Extent,
        address: u64,
        access: u32,
    ) -> Result<Region, PinFailure> {
        let _uncancelled = cancellation::Disabled::enter();
        let (verbs, len) = (self.context.verbs, extent.size());
        let start = ptr::with_exposed_provenance_mut(extent.start as usize);
        // SAFETY: the kernel checks the range, and the region keeps the domain alive.
        unsafe {
            let region =
                (verbs.ibv_reg_mr_iova2)(self.as_ptr(), start, len as usize, address, access);
            let region = Owned::new(region, verbs.ibv_dereg_mr)
                .map_err(|cause| PinFailure { len, cause })?;
            // Valgrind does not see the device write.
            valgrind::mark_initialized(extent.start as usize, len as usize);
            let ibv_mr { lkey, rkey, .. } = *region.as_ptr();
            Ok(Region { raw: region, local_key: lkey, remote_key: rkey, _domain: self.clone() })
        }
    }
}
