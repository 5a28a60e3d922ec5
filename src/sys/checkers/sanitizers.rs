//! The sanitizers that the program may have been built with. The library is not.

use std::ffi::{c_char, c_int};
use std::{mem, ptr};

type Ignore = unsafe extern "C" fn(file: *const c_char, line: c_int);
type OnObject = unsafe extern "C" fn(object: *const u8);

/// Declares a table of functions that are `None` unless the program has them. Only assembly can
/// make such weak references in stable Rust, and `dlsym` would allocate.
macro_rules! weak_functions {
    ($($name:ident: $type:ty = $symbol:literal,)*) => {
        #[repr(C)]
        struct Functions {
            $($name: Option<$type>,)*
        }

        std::arch::global_asm!(
            ".pushsection .data.rel.ro.photon_sanitizers, \"aw\"",
            ".balign 8",
            ".globl photon_sanitizers",
            ".hidden photon_sanitizers",
            "photon_sanitizers:",
            $(concat!(".weak ", $symbol), concat!(".dc.a ", $symbol),)*
            ".popsection",
        );

        unsafe extern "C" {
            #[link_name = "photon_sanitizers"]
            safe static FUNCTIONS: Functions;
        }
    };
}

weak_functions! {
    acquire: OnObject = "__tsan_acquire",
    release: OnObject = "__tsan_release",
    begin_ignoring: Ignore = "AnnotateIgnoreWritesBegin",
    end_ignoring: Ignore = "AnnotateIgnoreWritesEnd",
    ignore_leak: OnObject = "__lsan_ignore_object",
}

/// Whether the program has ThreadSanitizer.
#[inline(always)]
pub fn checks_threads() -> bool {
    FUNCTIONS.acquire.is_some()
}

/// Whether the program has LeakSanitizer, which is part of AddressSanitizer too.
#[inline(always)]
pub fn checks_leaks() -> bool {
    FUNCTIONS.ignore_leak.is_some()
}

/// Marks a stretch of the library's code for ThreadSanitizer.
///
/// ThreadSanitizer sees the library's calls to `memcpy` and `malloc`, but not the atomic operations
/// that order them. So it is told to ignore them, and that each stretch comes after those that
/// began earlier.
pub struct InsideLibrary(());

/// Only its address matters.
static ORDER: u8 = 0;

impl InsideLibrary {
    /// Begins a stretch, which ends when this is dropped.
    #[inline(always)]
    pub fn enter() -> Self {
        if checks_threads() {
            cross(FUNCTIONS.begin_ignoring);
        }
        Self(())
    }
}

impl Drop for InsideLibrary {
    #[inline(always)]
    fn drop(&mut self) {
        if checks_threads() {
            cross(FUNCTIONS.end_ignoring);
        }
    }
}

/// Runs a callback of the program's, which ThreadSanitizer checks as usual.
#[inline(always)]
pub fn in_program<T>(callback: impl FnOnce() -> T) -> T {
    drop(InsideLibrary(()));
    let outcome = callback();
    mem::forget(InsideLibrary::enter());
    outcome
}

#[cold]
#[inline(never)]
fn cross(change: Option<Ignore>) {
    if let (Some(acquire), Some(release), Some(change)) =
        (FUNCTIONS.acquire, FUNCTIONS.release, change)
    {
        // SAFETY: these are their signatures, and none of them reads through its pointer.
        unsafe {
            acquire(&raw const ORDER);
            release(&raw const ORDER);
            change(ptr::null(), 0);
        }
    }
}

/// Has LeakSanitizer count the block at `address` as reachable. Unlike Valgrind, it does not look
/// for pointers in our own mappings.
pub fn ignore_leak(address: usize) {
    if let Some(ignore) = FUNCTIONS.ignore_leak {
        // SAFETY: it only looks the address up.
        unsafe { ignore(ptr::without_provenance(address)) };
    }
}
