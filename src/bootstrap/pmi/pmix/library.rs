//! libpmix, loaded at run time: the few calls and types that are the same from version 2 on.

use std::ffi::{CStr, c_char, c_int};
use std::ptr::{self, NonNull};
use std::slice;

use crate::Rank;
use crate::sys::dl::{Library, functions};

const NAME: &CStr = c"libpmix.so.2";

const SUCCESS: c_int = 0;
const ERR_TYPE_MISMATCH: c_int = -18;
const BOOL: u16 = 1;
const UINT32: u16 = 14;
const BYTE_OBJECT: u16 = 27;
const GLOBAL: u8 = 3;
const RANK_WILDCARD: Rank = Rank::MAX - 1;
const JOB_SIZE: &str = "pmix.job.size";
const COLLECT_DATA: &str = "pmix.collect";

/// `pmix_key_t`.
type Key = [u8; 512];

/// `pmix_proc_t`.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Process {
    namespace: [u8; 256],
    pub rank: Rank,
}

/// `pmix_byte_object_t`.
#[derive(Clone, Copy)]
#[repr(C)]
struct Bytes {
    start: *mut u8,
    len: usize,
}

#[repr(C)]
union Data {
    flag: bool,
    uint32: u32,
    bytes: Bytes,
    /// As large as the largest member, `pmix_envar_t`.
    room: [usize; 3],
}

/// `pmix_value_t`.
#[repr(C)]
pub struct Value {
    kind: u16,
    data: Data,
}

/// `pmix_info_t`.
#[repr(C)]
pub struct Info {
    key: Key,
    flags: u32,
    value: Value,
}

functions! {
    #[expect(non_snake_case, reason = "the members are named after their symbols")]
    struct Functions {
        fn PMIx_Init(*mut Process, *mut Info, usize) -> c_int;
        fn PMIx_Finalize(*const Info, usize) -> c_int;
        fn PMIx_Put(u8, *const Key, *mut Value) -> c_int;
        fn PMIx_Commit() -> c_int;
        fn PMIx_Fence(*const Process, usize, *const Info, usize) -> c_int;
        fn PMIx_Get(*const Process, *const Key, *const Info, usize, *mut *mut Value) -> c_int;
        fn PMIx_Error_string(c_int) -> *const c_char;
    }
}

/// A call that failed, and its status.
pub struct Failure(&'static str, c_int);

fn check(call: &'static str, status: c_int) -> Result<(), Failure> {
    if status == SUCCESS { Ok(()) } else { Err(Failure(call, status)) }
}

fn key(name: &str) -> Key {
    let mut key = [0; size_of::<Key>()];
    key[..size_of::<Key>() - 1][..name.len()].copy_from_slice(name.as_bytes());
    key
}

/// The library. Its calls may block for ever, and fail cleanly before [`init`](Self::init).
pub struct Pmix(Functions);

impl Pmix {
    /// The error is the loader's.
    pub fn load() -> Result<Self, String> {
        // The plugins of PMIx 3.1 and older are not linked against it.
        // SAFETY: the types are those of pmix.h.
        unsafe { Functions::find(&Library::load_for_plugins(NAME)?) }.map(Self)
    }

    /// Connects to the launcher, or shares the connection that the process has. It starts threads.
    pub fn init(&self) -> Result<Process, Failure> {
        let mut me = Process { namespace: [0; 256], rank: 0 };
        // SAFETY: there is room for the answer, and no directives.
        check("PMIx_Init", unsafe { (self.0.PMIx_Init)(&mut me, ptr::null_mut(), 0) })?;
        Ok(me)
    }

    /// Undoes one `init`.
    pub fn finalize(&self) {
        // SAFETY: there are no directives.
        unsafe { (self.0.PMIx_Finalize)(ptr::null(), 0) };
    }

    /// Hands `bytes` to the launcher.
    pub fn put(&self, name: &str, bytes: &[u8]) -> Result<(), Failure> {
        let bytes = Bytes { start: bytes.as_ptr().cast_mut(), len: bytes.len() };
        let mut value = Value { kind: BYTE_OBJECT, data: Data { bytes } };
        // SAFETY: the value is only copied.
        unsafe {
            check("PMIx_Put", (self.0.PMIx_Put)(GLOBAL, &key(name), &mut value))?;
            check("PMIx_Commit", (self.0.PMIx_Commit)())
        }
    }

    /// Waits for every rank, and brings what they have put to this host.
    pub fn fence(&self) -> Result<(), Failure> {
        let yes = Value { kind: BOOL, data: Data { flag: true } };
        let collect = Info { key: key(COLLECT_DATA), flags: 0, value: yes };
        // SAFETY: the directive is only read. A fence that names no process is among the whole job.
        check("PMIx_Fence", unsafe { (self.0.PMIx_Fence)(ptr::null(), 0, &collect, 1) })
    }

    /// The number of ranks in the job of `me`.
    pub fn job_size(&self, me: Process) -> Result<u32, Failure> {
        let answer = self.get(me.sibling(RANK_WILDCARD), JOB_SIZE, UINT32)?;
        // SAFETY: `get` has checked which member this is.
        Ok(unsafe { answer.0.as_ref().data.uint32 })
    }

    /// What `owner` has put under `name`.
    pub fn bytes(&self, owner: Process, name: &str) -> Result<Vec<u8>, Failure> {
        let answer = self.get(owner, name, BYTE_OBJECT)?;
        // SAFETY: `get` has checked which member this is, and its bytes live as long as the answer.
        unsafe {
            let Bytes { start, len } = answer.0.as_ref().data.bytes;
            Ok(if start.is_null() { Vec::new() } else { slice::from_raw_parts(start, len).into() })
        }
    }

    fn get(&self, owner: Process, name: &str, kind: u16) -> Result<Answer, Failure> {
        let mut value = ptr::null_mut();
        // SAFETY: there is room for the answer, and no directives.
        let status = unsafe { (self.0.PMIx_Get)(&owner, &key(name), ptr::null(), 0, &mut value) };
        check("PMIx_Get", status)?;
        let answer = NonNull::new(value).map(Answer);
        // SAFETY: a successful call gives a value.
        let answer = answer.filter(|answer| unsafe { answer.0.as_ref() }.kind == kind);
        answer.ok_or(Failure("PMIx_Get", ERR_TYPE_MISMATCH))
    }

    /// The failure in the library's words.
    pub fn explain(&self, &Failure(call, status): &Failure) -> String {
        // SAFETY: it gives a static C string for any number.
        let words = unsafe { CStr::from_ptr((self.0.PMIx_Error_string)(status)) };
        format!("{call} failed with {} ({status})", words.to_string_lossy())
    }
}

impl Process {
    /// Another rank of the same job.
    pub fn sibling(self, rank: Rank) -> Self {
        Self { rank, ..self }
    }
}

/// A value that the library has allocated.
struct Answer(NonNull<Value>);

impl Drop for Answer {
    /// Before version 4.2 there is only a macro for this, which comes to the same.
    fn drop(&mut self) {
        // SAFETY: the value and its bytes came from `malloc`, and are ours.
        unsafe {
            if self.0.as_ref().kind == BYTE_OBJECT {
                libc::free(self.0.as_ref().data.bytes.start.cast());
            }
            libc::free(self.0.as_ptr().cast());
        }
    }
}

#[cfg(test)]
mod tests {
    use std::fmt::Write;
    use std::mem::offset_of;

    use super::*;

    #[test]
    fn the_layouts_and_constants_are_those_of_the_installed_header() {
        let facts = [
            ("sizeof(pmix_key_t)", size_of::<Key>() as i64),
            ("sizeof(pmix_proc_t)", size_of::<Process>() as i64),
            ("offsetof(pmix_proc_t, rank)", offset_of!(Process, rank) as i64),
            ("offsetof(pmix_byte_object_t, size)", offset_of!(Bytes, len) as i64),
            ("sizeof(pmix_value_t)", size_of::<Value>() as i64),
            ("offsetof(pmix_value_t, data)", offset_of!(Value, data) as i64),
            ("sizeof(pmix_info_t)", size_of::<Info>() as i64),
            ("offsetof(pmix_info_t, flags)", offset_of!(Info, flags) as i64),
            ("offsetof(pmix_info_t, value)", offset_of!(Info, value) as i64),
            ("sizeof(pmix_data_type_t)", size_of_val(&BOOL) as i64),
            ("sizeof(pmix_scope_t)", size_of_val(&GLOBAL) as i64),
            ("PMIX_SUCCESS", SUCCESS.into()),
            ("PMIX_ERR_TYPE_MISMATCH", ERR_TYPE_MISMATCH.into()),
            ("PMIX_BOOL", BOOL.into()),
            ("PMIX_UINT32", UINT32.into()),
            ("PMIX_BYTE_OBJECT", BYTE_OBJECT.into()),
            ("PMIX_GLOBAL", GLOBAL.into()),
            ("PMIX_RANK_WILDCARD", RANK_WILDCARD.into()),
            (&format!("__builtin_strcmp(PMIX_JOB_SIZE, {JOB_SIZE:?})"), 0),
            (&format!("__builtin_strcmp(PMIX_COLLECT_DATA, {COLLECT_DATA:?})"), 0),
        ];
        let mut source = String::from("#include <stddef.h>\n#include <pmix.h>\n");
        for (expression, value) in facts {
            writeln!(source, "_Static_assert(({expression}) == {value}, \"\");").unwrap();
        }
        let pmix =
            pkg_config::Config::new().cargo_metadata(false).env_metadata(false).probe("pmix");
        crate::testing::assert_compiles_as_c(&source, &pmix.unwrap().include_paths);
    }
}
