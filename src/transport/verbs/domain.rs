//! A protection domain, and the memory regions in it.

use std::ptr;
use std::sync::Arc;

use rdma_sys::*;

use super::device::Context;
use super::library::Owned;
use crate::error::{OsError, PinFailure};
use crate::memory::{Extent, Pin, Rights};

pub struct Domain {
    /// Declared first, so that it is dropped before its device.
    raw: Owned<ibv_pd>,
    pub context: Context,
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
    pub fn new(context: Context) -> Result<Arc<Self>, OsError> {
        let verbs = context.verbs;
        // SAFETY: the device is open, and stays so while the domain exists.
        let raw =
            unsafe { Owned::new((verbs.ibv_alloc_pd)(context.as_ptr()), verbs.ibv_dealloc_pd) }?;
        Ok(Arc::new(Self { raw, context }))
    }

    pub fn as_ptr(&self) -> *mut ibv_pd {
        self.raw.as_ptr()
    }

    pub fn pin(self: &Arc<Self>, extent: Extent, rights: Rights) -> Result<Pin, PinFailure> {
        let access = when(rights.write, ibv_access_flags::IBV_ACCESS_LOCAL_WRITE)
            | when(rights.remote, ibv_access_flags::IBV_ACCESS_REMOTE_READ)
            | when(rights.remote && rights.write, ibv_access_flags::IBV_ACCESS_REMOTE_WRITE);
        let region = Box::new(self.register(extent, access)?);
        let (local_key, remote_key) = (region.local_key.into(), region.remote_key.into());
        Ok(Pin { local_key, remote_key, rights, region })
    }

    /// Makes a region with these `ibv_access_flags`.
    pub fn register(self: &Arc<Self>, extent: Extent, access: u32) -> Result<Region, PinFailure> {
        let (verbs, len) = (self.context.verbs, extent.size());
        let start = ptr::with_exposed_provenance_mut(extent.start as usize);
        // SAFETY: the kernel checks the range, and the region keeps the domain alive.
        unsafe {
            let region = (verbs.ibv_reg_mr)(self.as_ptr(), start, len as usize, access);
            let region = Owned::new(region, verbs.ibv_dereg_mr)
                .map_err(|cause| PinFailure { len, cause })?;
            let ibv_mr { lkey, rkey, .. } = *region.as_ptr();
            Ok(Region { raw: region, local_key: lkey, remote_key: rkey, _domain: self.clone() })
        }
    }
}
