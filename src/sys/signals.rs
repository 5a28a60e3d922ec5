//! Keeping the library out of the application's signal handling.

use std::{mem, ptr};

use super::cancellation;

/// Blocks every signal in this thread until dropped. Threads started meanwhile inherit that.
pub struct AllBlocked(libc::sigset_t);

impl AllBlocked {
    /// Blocks the signals.
    pub fn enter() -> Self {
        // SAFETY: a zeroed `sigset_t` is valid, and both calls only use the sets given.
        unsafe {
            let (mut all, mut before) = (mem::zeroed(), mem::zeroed());
            libc::sigfillset(&mut all);
            libc::pthread_sigmask(libc::SIG_SETMASK, &all, &mut before);
            Self(before)
        }
    }

    /// Takes a pending `signal` without running its handler.
    pub fn discard(&self, signal: libc::c_int) {
        let _uncancelled = cancellation::Disabled::enter();
        // SAFETY: zeroed sets and times are valid, and the null information pointer is allowed.
        unsafe {
            let mut only = mem::zeroed();
            libc::sigemptyset(&mut only);
            libc::sigaddset(&mut only, signal);
            libc::sigtimedwait(&only, ptr::null_mut(), &mem::zeroed());
        }
    }
}

impl Drop for AllBlocked {
    fn drop(&mut self) {
        // SAFETY: restores the set that `enter` saved.
        unsafe { libc::pthread_sigmask(libc::SIG_SETMASK, &self.0, ptr::null_mut()) };
    }
}
