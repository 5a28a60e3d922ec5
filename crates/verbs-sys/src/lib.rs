//! The types of `<infiniband/verbs.h>` and `<rdma/rdma_cma.h>`, and the inline functions that the
//! verbs transport calls.
//!
//! The transport loads the other functions at run time, so nothing here needs rdma-core to link.
//! Each inline function calls the device's driver through the table in its `ibv_context`.

use std::ffi::c_int;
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

impl ibv_send_wr {
    /// Fills the part that `IBV_WR_BIND_MW` reads, which is in a union that has no name in C.
    pub fn set_binding(&mut self, window: *mut ibv_mw, key: u32, binding: ibv_mw_bind_info) {
        self.__bindgen_anon_2.bind_mw.mw = window;
        self.__bindgen_anon_2.bind_mw.rkey = key;
        self.__bindgen_anon_2.bind_mw.bind_info = binding;
    }
}
