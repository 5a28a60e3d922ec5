//! Settings for another library that takes them only from the environment.

use std::ffi::{CStr, c_char};
use std::ptr;
use std::sync::atomic::AtomicPtr;
use std::sync::atomic::Ordering::{AcqRel, Acquire};

unsafe extern "C" {
    static environ: AtomicPtr<*const c_char>;
}

/// Runs `call` with `entry`, a `NAME=value`, at the end of the environment, where any value of the
/// user's hides it.
///
/// `setenv` may free the list under another thread's `getenv`. This swaps in a copy instead, and
/// never frees that.
pub fn with_default<T>(entry: &'static CStr, call: impl FnOnce() -> T) -> T {
    // SAFETY: it is the C library's pointer to a list of strings that ends in null, or else null.
    let (list, before) = unsafe { (&environ, environ.load(Acquire)) };
    // SAFETY: as above, and no entry is read after the null.
    let entry_at = |index| (!before.is_null()).then(|| unsafe { before.add(index).read() });
    let entries = (0..).map_while(|index| entry_at(index).filter(|entry| !entry.is_null()));
    let made = Vec::from_iter(entries.chain([entry.as_ptr(), ptr::null()]));
    let longer = made.clone().leak().as_mut_ptr();
    let _ = list.compare_exchange(before, longer, AcqRel, Acquire);
    let outcome = call();
    // If the program has changed its environment meanwhile, that stays.
    // SAFETY: the copy is never freed, and is as long as the original.
    if made.iter().zip(0..).all(|(&entry, index)| unsafe { longer.add(index).read() } == entry) {
        let _ = list.compare_exchange(longer, before, AcqRel, Acquire);
    }
    outcome
}

#[cfg(test)]
mod tests {
    use std::env::var_os;

    use super::*;

    #[test]
    fn a_default_lasts_for_the_call_and_yields_to_the_users_value() {
        let during = with_default(c"UNHEARD_OF=1", || var_os("UNHEARD_OF"));
        assert_eq!((during, var_os("UNHEARD_OF")), (Some("1".into()), None));
        assert_eq!(with_default(c"PATH=none", || var_os("PATH")), var_os("PATH"));
    }
}
