//! Changing the environment while other threads may be reading it.
//!
//! `setenv` may free the list under another thread's `getenv`. These functions swap in a copy
//! instead, and never free that.

use std::ffi::{CStr, CString, c_char};
use std::ptr;
use std::sync::atomic::AtomicPtr;
use std::sync::atomic::Ordering::{AcqRel, Acquire};

use super::checkers::leaks::keep_reachable;

/// A `NAME=value`.
type Entry = *const c_char;

unsafe extern "C" {
    static environ: AtomicPtr<Entry>;
}

/// The C library's list, and a copy of its entries.
fn current() -> (*mut Entry, Vec<Entry>) {
    // SAFETY: it is the C library's pointer to a list of strings that ends in null, or else null.
    let list = unsafe { environ.load(Acquire) };
    // SAFETY: as above, and no entry is read after the null.
    let entry_at = |index| (!list.is_null()).then(|| unsafe { list.add(index).read() });
    (list, (0..).map_while(|index| entry_at(index).filter(|entry| !entry.is_null())).collect())
}

/// Puts the list `new` in place of `old`, unless another thread has just replaced that.
///
/// # Safety
/// `new` must be a list of C strings that ends in null, and is not freed while it is in use.
unsafe fn swap(old: *mut Entry, new: *mut Entry) {
    // SAFETY: the caller's condition.
    let _ = unsafe { environ.compare_exchange(old, new, AcqRel, Acquire) };
}

fn lasting_list(entries: impl IntoIterator<Item = Entry>) -> *mut Entry {
    let list = Vec::from_iter(entries.into_iter().chain([ptr::null()])).leak().as_mut_ptr();
    keep_reachable(list);
    list
}

/// Runs `call` with the `defaults`, each a `NAME=value`, at the end of the environment, where any
/// value of the user's hides them.
pub fn with_defaults<T>(defaults: &[&'static CStr], call: impl FnOnce() -> T) -> T {
    let added = Vec::from_iter(defaults.iter().map(|entry| entry.as_ptr()));
    let (before, mut entries) = current();
    entries.extend(&added);
    let longer = lasting_list(entries.iter().copied());
    // SAFETY: the list is never freed, and its entries are static or the environment's own.
    unsafe { swap(before, longer) };
    let outcome = call();
    let (list, now) = current();
    let restored = if list == longer && now == entries {
        before
    } else {
        // What the program or the callee has changed meanwhile stays.
        lasting_list(now.into_iter().filter(|entry| !added.contains(entry)))
    };
    // SAFETY: the list is a lasting one, or else the C library's own, which it has had no cause to
    // free, since the environment is unchanged.
    unsafe { swap(list, restored) };
    outcome
}

/// Gives the variable `name` this `value`, for the processes that are started from now on.
pub fn set(name: &str, value: &str) {
    let prefix = format!("{name}=");
    let Ok(entry) = CString::new(format!("{prefix}{value}")) else { return };
    let entry = entry.into_raw();
    keep_reachable(entry);
    let (list, mut entries) = current();
    // SAFETY: each entry is a C string.
    entries.retain(|&it| !unsafe { CStr::from_ptr(it) }.to_bytes().starts_with(prefix.as_bytes()));
    // SAFETY: neither the list nor the new entry is ever freed.
    unsafe { swap(list, lasting_list(entries.into_iter().chain([entry.cast_const()]))) };
}

#[cfg(test)]
mod tests {
    use std::env::var_os;

    use super::*;

    #[test]
    fn a_default_lasts_for_the_call_and_yields_to_the_users_value() {
        let during = with_defaults(&[c"UNHEARD_OF=1"], || var_os("UNHEARD_OF"));
        assert_eq!((during, var_os("UNHEARD_OF")), (Some("1".into()), None));
        assert_eq!(with_defaults(&[c"PATH=none"], || var_os("PATH")), var_os("PATH"));

        set("SET_MEANWHILE", "before");
        with_defaults(&[c"UNHEARD_OF=1"], || set("SET_MEANWHILE", "after"));
        assert_eq!((var_os("SET_MEANWHILE"), var_os("UNHEARD_OF")), (Some("after".into()), None));
    }
}
