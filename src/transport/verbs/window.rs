//! Lending a range to the peer of one queue pair.

use std::ffi::c_int;
use std::sync::Arc;

use verbs_sys::{
    ibv_access_flags as Access, ibv_mw, ibv_mw_bind_info, ibv_mw_type, ibv_send_wr, ibv_wr_opcode,
};

use super::domain::{Domain, Region, when};
use super::library::{Blank, Owned};
use super::queue_pair::QueuePair;
use super::silent_failures::CheckOnRelease;
use crate::error::PinFailure;
use crate::memory::{Extent, MemoryWindow, Permission};

/// The most that mlx5 binds a window to.
const LONGEST_WINDOW: u64 = 1 << 31;

/// Lends through a window if one can be had, and otherwise through a region of its own. The region
/// is the same range either way, so its bounds hold where a device ignores the window's.
///
/// `serial` is the low byte of the latest window's key.
pub fn lend(
    domain: &Arc<Domain>,
    queue: &mut QueuePair,
    (extent, permission): (Extent, Permission),
    serial: &mut u8,
) -> Result<MemoryWindow, PinFailure> {
    let local = when(permission.write, Access::IBV_ACCESS_LOCAL_WRITE);
    let remote = when(permission.read, Access::IBV_ACCESS_REMOTE_READ)
        | when(permission.write, Access::IBV_ACCESS_REMOTE_WRITE);
    let check = domain.silent_failures.clone().map(CheckOnRelease);
    // Linux lets a region take windows only if its pages are writable.
    let bindable = || domain.register(extent, local | Access::IBV_ACCESS_MW_BIND.0).ok();
    let window = (extent.size() <= LONGEST_WINDOW).then(|| allocate(domain)).flatten();
    let Some((window, region)) = window.and_then(|window| Some((window, bindable()?))) else {
        let region = domain.register(extent, local | remote)?;
        return Ok(MemoryWindow {
            key: region.remote_key,
            is_pending: false,
            hold: Box::new((region, check)),
        });
    };
    // SAFETY: the window is live.
    let key = vary(unsafe { (*window.as_ptr()).rkey }, serial);
    let mut request = ibv_send_wr { opcode: ibv_wr_opcode::IBV_WR_BIND_MW, ..Blank::blank() };
    let bind_info = ibv_mw_bind_info {
        mr: region.raw.as_ptr(),
        addr: extent.start,
        length: extent.size(),
        mw_access_flags: remote,
    };
    request.set_binding(window.as_ptr(), key, bind_info);
    // SAFETY: the window and the region are live, and in the queue pair's domain.
    unsafe { queue.post_bind(request) }
        .map_err(|cause| PinFailure { len: extent.size(), cause })?;
    // A region cannot be released while a window is bound to it.
    let in_order_of_release: (Owned<ibv_mw>, Region, _) = (window, region, check);
    Ok(MemoryWindow { key, is_pending: true, hold: Box::new(in_order_of_release) })
}

/// The low byte of a window's key is ours to choose, but for the one that it came with. Devices
/// soon reuse the other bytes, so varying this one keeps a revoked key invalid for at least 127
/// more windows.
fn vary(key: u32, serial: &mut u8) -> u32 {
    *serial = serial.wrapping_add(if serial.wrapping_add(1) == key as u8 { 2 } else { 1 });
    key & !0xff | u32::from(*serial)
}

fn allocate(domain: &Domain) -> Option<Owned<ibv_mw>> {
    unsafe extern "C" fn release(window: *mut ibv_mw) -> c_int {
        // SAFETY: it is called once, for a live window.
        unsafe { verbs_sys::ibv_dealloc_mw(window) }
    }
    domain.context.limits.has_windows.then_some(())?;
    // SAFETY: the domain is live, and the caller keeps it so for as long as the window.
    unsafe {
        let window = verbs_sys::ibv_alloc_mw(domain.as_ptr(), ibv_mw_type::IBV_MW_TYPE_2);
        Owned::new(window, release).ok()
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;

    #[test]
    fn a_window_that_is_used_again_has_a_new_key_whatever_it_comes_with() {
        for step in 0..=255 {
            let (mut serial, mut keys) = (250, BTreeSet::new());
            for first in (0..128).map(|loan| 0x1200 | (251 + loan * step) & 0xff) {
                let key = vary(first, &mut serial);
                assert!(key != first && key >> 8 == 0x12 && keys.insert(key));
            }
        }
    }
}
