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

/// Puts back, when dropped, each disposition that has changed since it was made.
pub struct Dispositions(Vec<(libc::c_int, libc::sigaction)>);

impl Dispositions {
    /// Notes them all.
    pub fn save() -> Self {
        Self(
            (1..=libc::SIGRTMAX())
                .filter_map(|signal| Some((signal, disposition(signal)?)))
                .collect(),
        )
    }
}

impl Drop for Dispositions {
    fn drop(&mut self) {
        let essence = |action: &libc::sigaction| (action.sa_sigaction, action.sa_flags);
        for (signal, before) in &self.0 {
            // Setting one that has not changed could discard a pending signal.
            if disposition(*signal).is_some_and(|now| essence(&now) != essence(before)) {
                // SAFETY: the action is one that the process had.
                unsafe { libc::sigaction(*signal, before, ptr::null_mut()) };
            }
        }
    }
}

fn disposition(signal: libc::c_int) -> Option<libc::sigaction> {
    // SAFETY: a zeroed action is valid, and the call only writes it.
    unsafe {
        let mut action = mem::zeroed();
        (libc::sigaction(signal, ptr::null(), &mut action) == 0).then_some(action)
    }
}
