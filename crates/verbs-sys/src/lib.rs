//! The types of `<infiniband/verbs.h>` and `<rdma/rdma_cma.h>`, and the inline functions that the
//! verbs transport calls.
//!
//! The transport loads the other functions at run time, so nothing here needs rdma-core to link.
//! Each inline function calls the device's driver through the table in its `ibv_context`.

use std::ffi::c_int;
use std::mem::{self, offset_of};
use std::ptr;

pub use self::types::*;

#[allow(warnings, unsafe_op_in_unsafe_fn, clippy::all, clippy::undocumented_unsafe_blocks)]
mod types {
    include!(concat!(env!("OUT_DIR"), "/types.rs"));
}

/// Defines functions that pass their arguments on to an entry which every driver has.
macro_rules! driver_calls {
    ($($(#[$doc:meta])* fn $name:ident = $entry:ident($object:ident: $kind:ty $(, $argument:ident: $type:ty)*);)*) => {$(
        $(#[$doc])*
        ///
        /// # Safety
        /// The first argument must be a live object, and the others as the call's manual page says.
        #[inline]
        pub unsafe fn $name($object: $kind $(, $argument: $type)*) -> c_int {
            // SAFETY: the caller's condition. libibverbs fills the entries that a driver leaves out.
            unsafe { (*(*$object).context).ops.$entry.unwrap_unchecked()($object $(, $argument)*) }
        }
    )*};
}

driver_calls! {
    /// Takes up to `most` completions, and gives their number, or a negative one after a failure.
    fn ibv_poll_cq = poll_cq(queue: *mut ibv_cq, most: c_int, into: *mut ibv_wc);
    /// Asks for an event at the next completion.
    fn ibv_req_notify_cq = req_notify_cq(queue: *mut ibv_cq, solicited_only: c_int);
    /// Posts a list of work requests to a send queue.
    fn ibv_post_send = post_send(pair: *mut ibv_qp, first: *mut ibv_send_wr, refused: *mut *mut ibv_send_wr);
    /// Posts a list of buffers to a receive queue.
    fn ibv_post_recv = post_recv(pair: *mut ibv_qp, first: *mut ibv_recv_wr, refused: *mut *mut ibv_recv_wr);
}

/// Makes a memory window. It gives null if that fails, or if the driver has none.
///
/// # Safety
/// `domain` must be live.
pub unsafe fn ibv_alloc_mw(domain: *mut ibv_pd, kind: ibv_mw_type::Type) -> *mut ibv_mw {
    // SAFETY: the caller's condition.
    unsafe { (*(*domain).context).ops.alloc_mw.map_or(ptr::null_mut(), |make| make(domain, kind)) }
}

/// Destroys a memory window.
///
/// # Safety
/// `window` must be live, and is not afterwards.
pub unsafe fn ibv_dealloc_mw(window: *mut ibv_mw) -> c_int {
    // SAFETY: the caller's condition. A driver that can make a window can destroy it.
    unsafe { (*(*window).context).ops.dealloc_mw.unwrap_unchecked()(window) }
}

/// What on-demand paging the device has, as bits of `ibv_odp_transport_cap_bits`, for reliable
/// queue pairs.
///
/// # Safety
/// `context` must be open.
pub unsafe fn on_demand_operations(context: *mut ibv_context) -> u32 {
    const NEEDED: usize = size_of::<verbs_context>() - offset_of!(verbs_context, query_device_ex);
    // SAFETY: the caller's condition. An extended context ends a `verbs_context`, of which `sz`
    // bytes exist. The attributes have only integers.
    unsafe {
        let whole = context.wrapping_byte_sub(offset_of!(verbs_context, context));
        let (whole, mut all) = (whole.cast::<verbs_context>(), mem::zeroed::<ibv_device_attr_ex>());
        let is_known = (*context).abi_compat.addr() == usize::MAX
            && (*whole).sz >= NEEDED
            && (*whole).query_device_ex.is_some_and(|query| {
                query(context, ptr::null(), &mut all, size_of::<ibv_device_attr_ex>()) == 0
            });
        let general = u64::from(ibv_odp_general_caps::IBV_ODP_SUPPORT);
        match is_known && all.odp_caps.general_caps & general != 0 {
            true => all.odp_caps.per_transport_caps.rc_odp_caps,
            false => 0,
        }
    }
}

impl ibv_send_wr {
    /// Fills the part that `IBV_WR_BIND_MW` reads, which is in a union that has no name in C.
    pub fn set_binding(&mut self, window: *mut ibv_mw, key: u32, binding: ibv_mw_bind_info) {
        self.__bindgen_anon_2.bind_mw.mw = window;
        self.__bindgen_anon_2.bind_mw.rkey = key;
        self.__bindgen_anon_2.bind_mw.bind_info = binding;
    }
}
