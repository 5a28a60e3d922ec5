//! libfabric, loaded at run time, and ownership of what it makes.

use std::ffi::{CStr, CString, c_char, c_int};
use std::path::Path;
use std::ptr::{self, NonNull};

use super::abi::*;
use crate::sys::dl::{Library, functions};
pub use crate::sys::signal_handlers::with_signals_kept;
use crate::sys::stack::on_large_stack;

const OLDEST: u32 = 1 << 16 | 9;

/// The interface that is asked for if the library has it. With an older one, efa leaves the RDMA of
/// some devices unused.
const PREFERRED_INTERFACE: u32 = 1 << 16 | 18;
const NEWEST_MAJOR: u32 = 2;

functions! {
    /// The functions that are not inline. Each is the default version of its symbol, so the library
    /// must make every `fi_info` itself.
    struct Functions {
        fn fi_version() -> u32;
        fn fi_getinfo(u32, *const c_char, *const c_char, u64, *const fi_info, *mut *mut fi_info)
            -> c_int;
        fn fi_dupinfo(*const fi_info) -> *mut fi_info;
        fn fi_freeinfo(*mut fi_info);
        fn fi_fabric(*mut fi_fabric_attr, *mut *mut fid_fabric, Any) -> c_int;
        fn fi_strerror(c_int) -> *const c_char;
    }
}

/// Why there is no libfabric to use.
#[derive(Debug, thiserror::Error)]
pub enum Unavailable {
    #[error("cannot load libfabric: {0}")]
    Library(String),
    #[error("libfabric lacks a symbol: {0}")]
    Symbol(String),
    #[error("{0} is version {1}.{2} of libfabric, and only 1.9 to 2.x can be used")]
    Version(String, u32, u32),
}

pub const LIBRARY_REMEDY: &str =
    "install libfabric 1.9 to 2.x, or name one in PHOTON_FABRIC_LIBRARY";

impl Functions {
    /// Loads the library at `path`, or else the system's.
    pub fn load(path: Option<&Path>) -> Result<Self, Unavailable> {
        let name = path.unwrap_or("libfabric.so.1".as_ref());
        let library =
            Library::load(&CString::new(name.as_os_str().as_encoded_bytes()).unwrap_or_default())
                .map_err(Unavailable::Library)?;
        // An MPI may have brought another into the process.
        let library = if path.is_some() { library.exclusive() } else { library };
        // SAFETY: the table has the types of every version's headers.
        let functions = unsafe { Self::find(&library) }.map_err(Unavailable::Symbol)?;
        // SAFETY: it has no conditions.
        let version = unsafe { (functions.fi_version)() };
        if version < OLDEST || version >> 16 > NEWEST_MAJOR {
            return Err(Unavailable::Version(
                name.display().to_string(),
                version >> 16,
                version & 0xffff,
            ));
        }
        Ok(functions)
    }

    pub fn interface(&self) -> u32 {
        // SAFETY: it has no conditions.
        unsafe { (self.fi_version)() }.min(PREFERRED_INTERFACE)
    }

    pub fn explain(&self, Code(code): Code) -> &'static str {
        // SAFETY: the call takes any code. Its text for one that it does not know may be temporary.
        let text = unsafe { CStr::from_ptr((self.fi_strerror)(code)) }.to_str();
        text.ok().filter(|text| !text.starts_with("Unknown")).unwrap_or("an unknown error")
    }
}

/// An `errno`, or one of libfabric's own codes above those.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Code(pub c_int);

/// The result of a call, which is a count or a negated code.
#[inline]
pub fn check(result: impl TryInto<isize>) -> Result<usize, Code> {
    let result = result.try_into().unwrap_or(isize::MIN);
    usize::try_from(result).map_err(|_| Code(result.unsigned_abs() as c_int))
}

/// Calls a function in one of an object's tables, with the object as its first argument.
macro_rules! call {
    ($object:expr, $($table:ident).+, $function:ident($($argument:expr),*)) => {{
        let object = $object.as_ptr();
        let function = (*(*object).$($table).+).$function;
        $crate::transport::fabric::library::check(function(object.cast(), $($argument),*))
    }};
}
pub(super) use call;

/// One of the `fid_` objects, which is closed when this is dropped. Whatever it was made from or
/// bound to must be dropped later.
pub struct Owned<T>(NonNull<T>);

// SAFETY: any thread may use any object. A provider that does not lock for itself is called only
// under the adapter's lock.
unsafe impl<T> Send for Owned<T> {}
// SAFETY: as above.
unsafe impl<T> Sync for Owned<T> {}

impl<T> Owned<T> {
    /// The object that `make` writes.
    ///
    /// # Safety
    /// If `make` succeeds, that must be an open object that nothing else owns.
    pub unsafe fn new(make: impl FnOnce(*mut *mut T) -> Result<usize, Code>) -> Result<Self, Code> {
        let mut object = ptr::null_mut();
        make(&mut object)?;
        NonNull::new(object).map(Self).ok_or(Code(FI_EOTHER))
    }

    pub fn as_ptr(&self) -> *mut T {
        self.0.as_ptr()
    }

    pub fn fid(&self) -> *mut fid {
        self.as_ptr().cast()
    }
}

impl<T> Drop for Owned<T> {
    fn drop(&mut self) {
        // SAFETY: the condition of `new`. After a failure the object is leaked.
        let closed = on_large_stack(|| unsafe { ((*(*self.fid()).ops).close)(self.fid()) });
        if let Err(Code(code)) = check(closed) {
            crate::log!(Info, "the provider keeps an object open, with error {code}");
        }
    }
}
