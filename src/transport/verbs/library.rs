//! libibverbs and librdmacm, loaded at run time, and ownership of what they make.

use std::ffi::{CStr, c_char, c_int, c_uint, c_void};
use std::ptr::NonNull;
use std::sync::OnceLock;
use std::{io, mem};

use verbs_sys::*;

use crate::error::OsError;
use crate::sys::cancellation;
use crate::sys::dl::{Library, functions};

/// `struct ibv_gid_entry`, which older headers lack.
#[derive(Clone, Copy, Default)]
#[repr(C, align(8))]
pub struct GidEntry {
    pub gid: [u8; 16],
    pub index: u32,
    pub port: u32,
    pub kind: u32,
    interface: u32,
}

/// `struct ibv_async_event`, with room for the kinds that a newer kernel may send.
#[repr(C)]
pub struct AsyncEvent {
    pub element: *mut c_void,
    pub kind: c_uint,
}

functions! {
    /// The functions of libibverbs that are not inline.
    struct Verbs {
        fn ibv_get_device_list(*mut c_int) -> *mut *mut ibv_device;
        fn ibv_free_device_list(*mut *mut ibv_device);
        fn ibv_open_device(*mut ibv_device) -> *mut ibv_context;
        fn ibv_close_device(*mut ibv_context) -> c_int;
        fn ibv_query_device(*mut ibv_context, *mut ibv_device_attr) -> c_int;
        fn ibv_query_port(*mut ibv_context, u8, *mut ibv_port_attr) -> c_int;
        fn ibv_query_gid(*mut ibv_context, u8, c_int, *mut ibv_gid) -> c_int;
        fn ibv_query_pkey(*mut ibv_context, u8, c_int, *mut u16) -> c_int;
        fn ibv_alloc_pd(*mut ibv_context) -> *mut ibv_pd;
        fn ibv_dealloc_pd(*mut ibv_pd) -> c_int;
        fn ibv_reg_mr_iova2(*mut ibv_pd, *mut c_void, usize, u64, c_uint) -> *mut ibv_mr;
        fn ibv_fork_init() -> c_int;
        fn ibv_dereg_mr(*mut ibv_mr) -> c_int;
        fn ibv_create_comp_channel(*mut ibv_context) -> *mut ibv_comp_channel;
        fn ibv_destroy_comp_channel(*mut ibv_comp_channel) -> c_int;
        fn ibv_create_cq(*mut ibv_context, c_int, *mut c_void, *mut ibv_comp_channel, c_int) -> *mut ibv_cq;
        fn ibv_destroy_cq(*mut ibv_cq) -> c_int;
        fn ibv_get_cq_event(*mut ibv_comp_channel, *mut *mut ibv_cq, *mut *mut c_void) -> c_int;
        fn ibv_ack_cq_events(*mut ibv_cq, c_uint);
        fn ibv_create_qp(*mut ibv_pd, *mut ibv_qp_init_attr) -> *mut ibv_qp;
        fn ibv_modify_qp(*mut ibv_qp, *mut ibv_qp_attr, c_int) -> c_int;
        fn ibv_query_qp(*mut ibv_qp, *mut ibv_qp_attr, c_int, *mut ibv_qp_init_attr) -> c_int;
        fn ibv_destroy_qp(*mut ibv_qp) -> c_int;
        fn ibv_get_async_event(*mut ibv_context, *mut AsyncEvent) -> c_int;
        fn ibv_ack_async_event(*mut AsyncEvent);
        fn ibv_wc_status_str(c_uint) -> *const c_char;
        fn ibv_event_type_str(c_uint) -> *const c_char;
    }
}

functions! {
    /// What libibverbs has had since rdma-core 32.
    struct RecentVerbs {
        fn _ibv_query_gid_table(*mut ibv_context, *mut GidEntry, usize, u32, usize) -> isize;
    }
}

functions! {
    /// The functions of librdmacm.
    struct Manager {
        fn rdma_create_event_channel() -> *mut rdma_event_channel;
        fn rdma_destroy_event_channel(*mut rdma_event_channel);
        fn rdma_create_id(*mut rdma_event_channel, *mut *mut rdma_cm_id, *mut c_void, c_uint) -> c_int;
        fn rdma_destroy_id(*mut rdma_cm_id) -> c_int;
        fn rdma_bind_addr(*mut rdma_cm_id, *const c_void) -> c_int;
        fn rdma_set_option(*mut rdma_cm_id, c_int, c_int, *const c_void, usize) -> c_int;
        fn rdma_listen(*mut rdma_cm_id, c_int) -> c_int;
        fn rdma_get_src_port(*mut rdma_cm_id) -> u16;
        fn rdma_resolve_addr(*mut rdma_cm_id, *const c_void, *const c_void, c_int) -> c_int;
        fn rdma_resolve_route(*mut rdma_cm_id, c_int) -> c_int;
        fn rdma_init_qp_attr(*mut rdma_cm_id, *mut ibv_qp_attr, *mut c_int) -> c_int;
        fn rdma_connect(*mut rdma_cm_id, *mut rdma_conn_param) -> c_int;
        fn rdma_accept(*mut rdma_cm_id, *mut rdma_conn_param) -> c_int;
        fn rdma_establish(*mut rdma_cm_id) -> c_int;
        fn rdma_get_cm_event(*mut rdma_event_channel, *mut *mut rdma_cm_event) -> c_int;
        fn rdma_ack_cm_event(*mut rdma_cm_event) -> c_int;
        fn rdma_event_str(c_uint) -> *const c_char;
    }
}

/// Loads `name` and fills a table, the first time that it can.
fn load<T>(
    table: &'static OnceLock<T>,
    name: &CStr,
    find: unsafe fn(&Library) -> Result<T, String>,
) -> Result<&'static T, String> {
    if let Some(table) = table.get() {
        return Ok(table);
    }
    let library = Library::load(name).map_err(|error| format!("{error}; install rdma-core"))?;
    // SAFETY: the tables above have the types of rdma-core's headers for these sonames.
    let found = unsafe { find(&library) }?;
    Ok(table.get_or_init(|| found))
}

impl Verbs {
    pub fn load() -> Result<&'static Self, String> {
        static TABLE: OnceLock<Verbs> = OnceLock::new();
        load(&TABLE, c"libibverbs.so.1", Self::find)
    }
}

impl RecentVerbs {
    pub fn load() -> Option<&'static Self> {
        static TABLE: OnceLock<RecentVerbs> = OnceLock::new();
        load(&TABLE, c"libibverbs.so.1", Self::find).ok()
    }
}

impl Manager {
    pub fn load() -> Result<&'static Self, String> {
        static TABLE: OnceLock<Manager> = OnceLock::new();
        load(&TABLE, c"librdmacm.so.1", Self::find)
    }
}

/// An object of one of the libraries, which is destroyed when this is dropped. Whatever it was made
/// from must be dropped later.
pub struct Owned<T, R = c_int> {
    object: NonNull<T>,
    destroy: unsafe extern "C" fn(*mut T) -> R,
}

// SAFETY: both libraries let any thread use any of their objects.
unsafe impl<T, R> Send for Owned<T, R> {}
// SAFETY: as above.
unsafe impl<T, R> Sync for Owned<T, R> {}

impl<T, R> Owned<T, R> {
    /// Takes what a call has just made, or else the `errno` that it left.
    ///
    /// # Safety
    /// `object` must be null, or a live object that `destroy` destroys and nothing else owns.
    pub unsafe fn new(
        object: *mut T,
        destroy: unsafe extern "C" fn(*mut T) -> R,
    ) -> Result<Self, OsError> {
        NonNull::new(object).map(|object| Self { object, destroy }).ok_or_else(last_error)
    }

    pub fn as_ptr(&self) -> *mut T {
        self.object.as_ptr()
    }
}

impl<T, R> Drop for Owned<T, R> {
    fn drop(&mut self) {
        let _uncancelled = cancellation::Disabled::enter();
        // SAFETY: the condition of `new`. After a failure the object is leaked, which is harmless.
        unsafe { (self.destroy)(self.as_ptr()) };
    }
}

pub fn last_error() -> OsError {
    io::Error::last_os_error().into()
}

/// The result of a call, which is 0, an `errno`, or -1 with the cause in `errno`.
pub fn check(result: c_int) -> Result<(), OsError> {
    match result {
        0 => Ok(()),
        -1 => Err(last_error()),
        code => Err(OsError(code.abs())),
    }
}

/// The text that one of the libraries has for a code.
///
/// # Safety
/// `name` must give a C string that lasts for ever, for any code.
pub unsafe fn text_of(
    name: unsafe extern "C" fn(c_uint) -> *const c_char,
    code: c_uint,
) -> &'static str {
    // SAFETY: the caller's condition.
    unsafe { CStr::from_ptr(name(code)) }.to_str().unwrap_or("an unknown error")
}

/// A struct of the libraries' that is valid when it is all zeroes.
///
/// # Safety
/// That must be so.
pub unsafe trait Blank: Sized {
    fn blank() -> Self {
        // SAFETY: the trait's condition.
        unsafe { mem::zeroed() }
    }
}

macro_rules! blank {
    ($($name:ty),*) => {
        // SAFETY: it has only integers, raw pointers, and arrays and unions of them.
        $(unsafe impl Blank for $name {})*
    };
}

blank!(AsyncEvent, ibv_device_attr, ibv_gid, ibv_port_attr, ibv_qp_attr, ibv_qp_init_attr);
blank!(ibv_recv_wr, ibv_send_wr, ibv_sge, rdma_conn_param);
