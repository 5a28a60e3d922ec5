//! A check, set by the program for one thread, that can end that thread's long waits.

use std::cell::Cell;
use std::mem;
use std::time::Duration;

/// How long a thread that has a check sleeps before it asks again.
const PERIOD: Duration = Duration::from_millis(50);

type Check<'a> = &'a dyn Fn() -> bool;

thread_local! {
    static CHECK: Cell<Option<Check<'static>>> = const { Cell::new(None) };
}

/// Puts a thread's earlier check back, also after a panic.
struct Restore(Option<Check<'static>>);

impl Drop for Restore {
    fn drop(&mut self) {
        CHECK.set(self.0);
    }
}

/// Makes `check` this thread's while `body` runs.
pub fn with_check<T>(check: Check<'_>, body: impl FnOnce() -> T) -> T {
    // SAFETY: only this module sees the reference, and `Restore` removes it before this returns.
    let check = unsafe { mem::transmute::<Check<'_>, Check<'static>>(check) };
    let _restore = Restore(CHECK.replace(Some(check)));
    body()
}

/// Asks this thread's check, if it has one. No lock may be held, since the check may call the
/// library. The waits of such a call do not ask it again.
pub fn is_requested() -> bool {
    let taken = Restore(CHECK.take());
    taken.0.is_some_and(|check| check())
}

/// Whether this thread has a check.
#[inline]
fn is_possible() -> bool {
    CHECK.get().is_some()
}

/// The longest that this thread may sleep before it asks its check.
pub fn longest_sleep() -> Duration {
    if is_possible() { PERIOD } else { Duration::MAX }
}
