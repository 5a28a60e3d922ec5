//! Finding symbols in libraries: those that the process has loaded, and those that it may lack.

use std::ffi::{CStr, CString, OsStr, c_int, c_void};
use std::mem::ManuallyDrop;
use std::os::unix::ffi::OsStrExt;
use std::ptr::NonNull;

use libloading::os::unix;

use super::signal_handlers::Dispositions;

/// A set of libraries in which to look for symbols. They stay loaded while it lives.
pub struct Scope(unix::Library);

impl Scope {
    /// Every scope in the process: the global one, then each library with its dependencies.
    ///
    /// The global scope comes first because a variable that the program has copied by relocation
    /// lives there, and the original in its library is dead. The others reach what was loaded with
    /// `RTLD_LOCAL`.
    pub fn all() -> impl Iterator<Item = Self> {
        let libraries = loaded_libraries().into_iter();
        let libraries = libraries.filter_map(|path| Self::of_loaded(Some(&path)));
        Self::global().into_iter().chain(libraries)
    }

    /// The program, and the libraries whose symbols are open to all.
    pub fn global() -> Option<Self> {
        Self::of_loaded(None)
    }

    fn of_loaded(path: Option<&CStr>) -> Option<Self> {
        // SAFETY: with `RTLD_NOLOAD`, no library's code is run.
        unsafe { Self::open(path, libc::RTLD_LAZY | libc::RTLD_NOLOAD) }.ok()
    }

    /// # Safety
    /// The library's initializers must be safe to run.
    unsafe fn open(path: Option<&CStr>, flags: c_int) -> Result<Self, libloading::Error> {
        let path = path.map(|path| OsStr::from_bytes(path.to_bytes()));
        // SAFETY: the caller's condition.
        unsafe { unix::Library::open(path, flags) }.map(Self)
    }

    /// The address of the symbol `name`.
    pub fn address(&self, name: &CStr) -> Option<NonNull<c_void>> {
        // SAFETY: the symbol is only taken as an address.
        NonNull::new(unsafe { self.function(name) }?)
    }

    /// The function `name`.
    ///
    /// # Safety
    ///
    /// `F` must be that function's pointer type, and must not be called once the scope is dropped.
    pub unsafe fn function<F: Copy>(&self, name: &CStr) -> Option<F> {
        // SAFETY: the caller's condition.
        unsafe { self.0.get::<F>(name.to_bytes_with_nul()) }.ok().map(|symbol| *symbol)
    }
}

/// A library that was loaded on demand. It is never unloaded, since it may have left threads and
/// handlers behind.
pub struct Library {
    name: String,
    own: ManuallyDrop<Scope>,
    may_be_preempted: bool,
}

impl Library {
    /// Loads the library with this file name or path. The error is the loader's.
    pub fn load(name: &CStr) -> Result<Self, String> {
        Self::open(name, libc::RTLD_LOCAL)
    }

    /// [`load`](Self::load) for a library whose plugins expect to find its symbols.
    pub fn load_for_plugins(name: &CStr) -> Result<Self, String> {
        Self::open(name, libc::RTLD_GLOBAL)
    }

    fn open(name: &CStr, scope: libc::c_int) -> Result<Self, String> {
        let _restored = Dispositions::save();
        // Lazy binding would need more stack than our callers have.
        // SAFETY: it is one of the system's network libraries, or one that the user has named.
        let own = unsafe { Scope::open(Some(name), libc::RTLD_NOW | scope) };
        let own = ManuallyDrop::new(own.map_err(|error| error.to_string())?);
        Ok(Self { name: name.to_string_lossy().into_owned(), own, may_be_preempted: true })
    }

    /// The same, but its own functions are used even if the process has others of their names.
    pub fn exclusive(self) -> Self {
        Self { may_be_preempted: false, ..self }
    }

    /// The function `name`. As in linking, one that is preloaded takes its place, which tracing
    /// tools depend on.
    ///
    /// # Safety
    ///
    /// `F` must be that function's pointer type.
    pub unsafe fn function<F: Copy>(&self, name: &CStr) -> Result<F, String> {
        // SAFETY: the caller vouches for the type, and neither library is ever unloaded.
        let find = |scope: &Scope| unsafe { scope.function(name) };
        let missing = || format!("{} has no function {}", self.name, name.to_string_lossy());
        let own = find(&self.own).ok_or_else(missing)?;
        let global = Scope::global().filter(|_| self.may_be_preempted);
        Ok(global.as_ref().and_then(find).unwrap_or(own))
    }
}

/// Declares a struct of C functions, each with the name of its symbol, and `find`, which fills it
/// from a [`Library`].
macro_rules! functions {
    ($(#[$doc:meta])* struct $table:ident { $(fn $name:ident($($argument:ty),*) $(-> $result:ty)?;)* }) => {
        $(#[$doc])*
        pub struct $table {
            $(pub $name: unsafe extern "C" fn($($argument),*) $(-> $result)?,)*
        }

        impl $table {
            /// # Safety
            /// The library's functions must have the declared types.
            unsafe fn find(library: &$crate::sys::dl::Library) -> Result<Self, String> {
                let symbol = |name: &str| std::ffi::CString::new(name).expect("an identifier");
                // SAFETY: the caller's condition.
                unsafe { Ok(Self { $($name: library.function(&symbol(stringify!($name)))?,)* }) }
            }
        }
    };
}
pub(crate) use functions;

/// The path of the program or library that contains `address`.
pub(super) fn library_at(address: usize) -> Option<CString> {
    // SAFETY: a zeroed record is valid, and the call only writes it. Its name is null or a C
    // string.
    unsafe {
        let mut info: libc::Dl_info = std::mem::zeroed();
        libc::dladdr(std::ptr::without_provenance(address), &mut info);
        (!info.dli_fname.is_null()).then(|| CStr::from_ptr(info.dli_fname).to_owned())
    }
}

/// The paths of the libraries in the process.
pub(super) fn loaded_libraries() -> Vec<CString> {
    unsafe extern "C" fn note(
        info: *mut libc::dl_phdr_info,
        _: usize,
        paths: *mut c_void,
    ) -> c_int {
        // SAFETY: the loader passes a valid record, and the vector that it was given below.
        let (path, paths) = unsafe { ((*info).dlpi_name, &mut *paths.cast::<Vec<CString>>()) };
        if !path.is_null() {
            // SAFETY: the record's name is a C string.
            paths.push(unsafe { CStr::from_ptr(path) }.to_owned());
        }
        0
    }

    let mut paths = Vec::<CString>::new();
    // SAFETY: `note` gets the vector that it expects, which outlives the call.
    unsafe { libc::dl_iterate_phdr(Some(note), (&raw mut paths).cast()) };
    // The program itself has no name here.
    paths.retain(|path| !path.is_empty());
    paths
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_library_outside_the_global_scope_is_searched() {
        let name = c"ns_initparse";
        let has_it = || Scope::all().map(|scope| scope.address(name).is_some());
        // SAFETY: loads a part of the C runtime.
        let loaded = unsafe { libc::dlopen(c"libresolv.so.2".as_ptr(), libc::RTLD_LAZY) };
        assert!(!loaded.is_null());
        assert_eq!(has_it().next(), Some(false));
        assert!(has_it().any(|found| found));
    }

    #[test]
    fn a_failed_search_leaves_no_error_behind() {
        let global = Scope::all().next().unwrap();
        assert!(global.address(c"no such symbol").is_none());
        // SAFETY: only reads this thread's last error.
        assert!(unsafe { libc::dlerror() }.is_null());
    }
}
