//! What the module knows of its process: which thread handles signals, and what a `fork` must mend.

use std::collections::BTreeMap;
use std::ptr;
use std::sync::Mutex;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use pyo3::prelude::*;

use crate::slot::lock;

static MAIN_THREAD: AtomicUsize = AtomicUsize::new(0);

/// The length of each allocated region, by its address.
static ALLOCATIONS: Mutex<BTreeMap<usize, usize>> = Mutex::new(BTreeMap::new());

pub fn initialize(py: Python<'_>) -> PyResult<()> {
    let main_thread = py.import("threading")?.call_method0("main_thread")?;
    MAIN_THREAD.store(main_thread.getattr("ident")?.extract()?, Relaxed);
    // SAFETY: the handler makes only system calls, and Python never unloads a module.
    match unsafe { libc::pthread_atfork(None, None, Some(in_child)) } {
        0 => Ok(()),
        code => Err(std::io::Error::from_raw_os_error(code).into()),
    }
}

fn this_thread() -> usize {
    // SAFETY: it has no conditions.
    unsafe { libc::pthread_self() as usize }
}

/// Whether Python runs its signal handlers on this thread.
pub fn is_main_thread() -> bool {
    MAIN_THREAD.load(Relaxed) == this_thread()
}

/// Notes memory that the child of a `fork` does not inherit, though Python objects may point to it.
pub fn add_allocation(py: Python<'_>, address: usize, len: usize) {
    lock(py, &ALLOCATIONS).insert(address, len);
}

pub fn remove_allocation(py: Python<'_>, address: usize) {
    lock(py, &ALLOCATIONS).remove(&address);
}

/// Maps zeroes where the allocated regions were, before anything else can take their addresses.
/// An array over one then neither crashes the child nor shows another object's memory.
extern "C" fn in_child() {
    MAIN_THREAD.store(this_thread(), Relaxed);
    // It is locked only if the fork was not Python's, and such a child runs no Python code.
    let Ok(allocations) = ALLOCATIONS.try_lock() else { return };
    for (&address, &len) in allocations.iter() {
        let access = libc::PROT_READ | libc::PROT_WRITE;
        let flags = libc::MAP_PRIVATE
            | libc::MAP_ANONYMOUS
            | libc::MAP_NORESERVE
            | libc::MAP_FIXED_NOREPLACE;
        // SAFETY: it replaces no mapping.
        unsafe { libc::mmap(ptr::without_provenance_mut(address), len, access, flags, -1, 0) };
    }
}
