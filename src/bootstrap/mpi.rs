//! `PHOTON_EXCH_MPI`: the allgather of whichever MPI the application has initialised.
//!
//! Nothing is linked. Implementations agree on their functions' names but not on what a handle
//! is, so the ABI is recognised before any handle is passed.

use std::ffi::{CStr, c_char, c_int, c_void};

use super::{Exchange, Place, confirm_place, gather_in_c};
use crate::error::SetupError;
use crate::log;
use crate::sys::dl::Scope;

/// The largest `MPI_MAX_LIBRARY_VERSION_STRING` is 8192. This leaves room for an unknown MPI's.
const VERSION_BYTES: usize = 32 * 1024;

/// How the members of the MPICH ABI family name themselves in the first line of their version.
const MPICH_FAMILY: [&str; 3] = ["MPICH", "MVAPICH", "Intel(R) MPI"];

type GetFlag = unsafe extern "C" fn(*mut c_int) -> c_int;
type GetAbiVersion = unsafe extern "C" fn(*mut c_int, *mut c_int) -> c_int;
type GetLibraryVersion = unsafe extern "C" fn(*mut c_char, *mut c_int) -> c_int;
type GetNumber<H> = unsafe extern "C" fn(H, *mut c_int) -> c_int;
type Allgather<H> = unsafe extern "C" fn(*mut c_void, c_int, H, *mut c_void, c_int, H, H) -> c_int;

pub(super) fn open(claimed: Option<Place>) -> Result<Box<dyn Exchange>, SetupError> {
    let mut exchange = world()?;
    confirm_place(&mut *exchange, claimed, "MPI_COMM_WORLD")?;
    Ok(exchange)
}

/// `MPI_COMM_WORLD`, if an MPI that we know is running. Not collective.
pub(super) fn world() -> Result<Box<dyn Exchange>, SetupError> {
    Library::running()?.into_exchange()
}

/// Whether an MPI may yet be started here that fails if PMIx is in use already.
pub(super) fn will_need_pmix_alone() -> bool {
    let unstarted = |library: &Library| library.flag(c"MPI_Initialized") == Some(false);
    let library = Scope::all().map(Library).find(unstarted);
    library.and_then(|library| library.version()).is_some_and(|version| needs_pmix_alone(&version))
}

fn needs_pmix_alone(version: &str) -> bool {
    let major = |rest: &str| rest.split('.').next()?.parse().ok();
    version.strip_prefix("Open MPI v").and_then(major) >= Some(5_u32)
}

/// An MPI in this process, and the calls that take no handle.
struct Library(Scope);

impl Library {
    /// The MPI that is between `MPI_Init` and `MPI_Finalize`.
    fn running() -> Result<Self, SetupError> {
        let mut problem = "finds no MPI library in this process: link the program to a shared \
                           MPI library, or use PHOTON_EXCH_TCP";
        for library in Scope::all().map(Self) {
            match (library.flag(c"MPI_Initialized"), library.flag(c"MPI_Finalized")) {
                (Some(true), Some(false)) => return Ok(library),
                (_, Some(true)) => problem = "cannot be used after MPI_Finalize",
                (Some(false), _) => problem = "needs MPI_Init to be called before photon_init",
                _ => {}
            }
        }
        Err(SetupError(format!("PHOTON_EXCH_MPI {problem}")))
    }

    fn flag(&self, name: &CStr) -> Option<bool> {
        let mut flag = 0;
        // SAFETY: both state queries have this type in every MPI, and may be called at any time.
        let code = unsafe { self.0.function::<GetFlag>(name)?(&mut flag) };
        (code == 0).then_some(flag != 0)
    }

    /// The first line of what the library says about itself.
    fn version(&self) -> Option<String> {
        let mut text = vec![0u8; VERSION_BYTES];
        // SAFETY: the standard gives this type, and the buffer is as long as any MPI asks.
        unsafe {
            let get: GetLibraryVersion = self.0.function(c"MPI_Get_library_version")?;
            get(text.as_mut_ptr().cast(), &mut 0);
        }
        let text = CStr::from_bytes_until_nul(&text).ok()?.to_string_lossy();
        let words: Vec<_> = text.lines().next()?.split_whitespace().collect();
        Some(words.join(" "))
    }

    /// The major version of the standard ABI. It is -1 in a library that has its own ABI.
    fn standard_abi(&self) -> Option<c_int> {
        let mut major = -1;
        // SAFETY: the standard gives this type.
        unsafe { self.0.function::<GetAbiVersion>(c"MPI_Abi_get_version")?(&mut major, &mut 0) };
        Some(major)
    }

    /// The name alone proves nothing, since a wrapper with another ABI may quote it. The family's
    /// `mpi.h` makes programs refer to `MPIR_Dup_fn`, so each true member exports that.
    fn has_mpich_abi(&self, version: &str) -> bool {
        MPICH_FAMILY.iter().any(|name| version.contains(name))
            && self.0.address(c"MPIR_Dup_fn").is_some()
    }

    fn open_mpi_handles(&self) -> Option<Handles<*mut c_void>> {
        Some(Handles {
            world: self.0.address(c"ompi_mpi_comm_world")?.as_ptr(),
            byte: self.0.address(c"ompi_mpi_byte")?.as_ptr(),
        })
    }

    fn into_exchange(self) -> Result<Box<dyn Exchange>, SetupError> {
        let version = self.version().unwrap_or_else(|| "unnamed".into());
        log!(Debug, "found this MPI: {version}");
        // SAFETY: each branch has recognised the ABI whose handles it passes.
        unsafe {
            if self.has_mpich_abi(&version) {
                World::open(self.0, MPICH_HANDLES)
            } else if self.standard_abi() == Some(1) {
                World::open(self.0, STANDARD_HANDLES)
            } else if let Some(handles) = self.open_mpi_handles() {
                World::open(self.0, handles)
            } else {
                Err(SetupError(format!(
                    "PHOTON_EXCH_MPI knows the ABIs of Open MPI, MPICH and the MPI 5 standard, \
                     but not that of this MPI ({version}): use PHOTON_EXCH_EXTERNAL with a \
                     callback that calls MPI_Allgather"
                )))
            }
        }
    }
}

/// `MPI_COMM_WORLD` and `MPI_BYTE`, in an ABI whose handles have the type `H`.
struct Handles<H> {
    world: H,
    byte: H,
}

const MPICH_HANDLES: Handles<c_int> = Handles { world: 0x4400_0000, byte: 0x4c00_010d };

const STANDARD_HANDLES: Handles<*mut c_void> = Handles {
    world: std::ptr::without_provenance_mut(0x101),
    byte: std::ptr::without_provenance_mut(0x247),
};

/// `MPI_COMM_WORLD` as an exchange.
struct World<H> {
    handles: Handles<H>,
    allgather: Allgather<H>,
    place: Place,
    _keeps_mpi_loaded: Scope,
}

impl<H: Copy + 'static> World<H> {
    /// # Safety
    ///
    /// `handles` must belong to the ABI of the running MPI in `scope`.
    unsafe fn open(scope: Scope, handles: Handles<H>) -> Result<Box<dyn Exchange>, SetupError> {
        let lacks = |name: &CStr| SetupError(format!("the MPI library lacks {name:?}"));
        let number = |name: &CStr| {
            let mut number = 0;
            // SAFETY: both queries have this type, given the caller's word on `H` and the handle.
            let code = unsafe {
                let get: GetNumber<H> = scope.function(name).ok_or_else(|| lacks(name))?;
                get(handles.world, &mut number)
            };
            check(name, code).map(|()| number.cast_unsigned())
        };
        let place = Place { rank: number(c"MPI_Comm_rank")?, size: number(c"MPI_Comm_size")? };
        // SAFETY: the standard gives this type, and the scope is kept beside the function.
        let allgather = unsafe { scope.function(ALLGATHER) }.ok_or_else(|| lacks(ALLGATHER))?;
        Ok(Box::new(Self { handles, allgather, place, _keeps_mpi_loaded: scope }))
    }
}

const ALLGATHER: &CStr = c"MPI_Allgather";

impl<H: Copy> Exchange for World<H> {
    fn place(&self) -> Place {
        self.place
    }

    fn allgather(&mut self, mine: &[u8]) -> Result<Vec<u8>, SetupError> {
        let Handles { world, byte } = self.handles;
        gather_in_c(mine, self.place.size, |send, receive, count| {
            // SAFETY: the handles are this MPI's, and the buffers fit the communicator's size.
            let code = unsafe { (self.allgather)(send, count, byte, receive, count, byte, world) };
            check(ALLGATHER, code)
        })
    }
}

fn check(function: &CStr, code: c_int) -> Result<(), SetupError> {
    match code {
        0 => Ok(()),
        _ => Err(SetupError(format!("{} returned {code}", function.to_string_lossy()))),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_process_without_mpi_is_told_so() {
        let error = open(None).err().unwrap().0;
        assert!(error.contains("no MPI library"), "{error}");
    }

    #[test]
    fn open_mpi_needs_pmix_alone_from_version_5() {
        let versions = ["Open MPI v5.0.11, package", "Open MPI v4.1.4", "MPICH Version: 5.0.0"];
        assert_eq!(versions.map(needs_pmix_alone), [true, false, false]);
    }
}
