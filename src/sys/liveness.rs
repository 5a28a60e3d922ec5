//! A word in shared memory that shows whether its process is still the one that set it.
//!
//! It is a robust futex: the kernel marks it when the thread that holds it ends, which is before
//! the process's id can be reused or its memory replaced by `exec`.

use std::ptr;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicU32, AtomicUsize};

/// The bits of a robust futex that name its holder. The kernel clears them.
const HOLDER: u32 = 0x3fff_ffff;

/// All zeroes is one that nobody holds.
#[repr(transparent)]
pub struct Liveness(AtomicU32);

/// The kernel's `robust_list_head`, and then its one entry.
#[repr(C)]
struct RobustList {
    first: AtomicUsize,
    offset_of_word: AtomicUsize,
    pending: usize,
    entry: AtomicUsize,
}

thread_local! {
    /// It has no destructor, so it lasts until the kernel has seen the thread end.
    static LIST: RobustList = const {
        RobustList { first: AtomicUsize::new(0), offset_of_word: AtomicUsize::new(0), pending: 0, entry: AtomicUsize::new(0) }
    };
}

impl Liveness {
    /// Has this thread hold it while `body` runs, if the system allows that. The thread must be one
    /// of the library's, since it loses the C library's own list of robust mutexes.
    pub fn hold_during(&self, body: &mut dyn FnMut()) {
        struct Release<'a>(&'a Liveness, &'a RobustList);
        impl Drop for Release<'_> {
            fn drop(&mut self) {
                self.0.0.store(!HOLDER, SeqCst);
                self.1.first.store(ptr::from_ref(self.1).expose_provenance(), Relaxed);
            }
        }
        LIST.with(|list| {
            let (head, entry) = (ptr::from_ref(list), ptr::from_ref(&list.entry));
            list.first.store(entry.expose_provenance(), Relaxed);
            list.entry.store(head.expose_provenance(), Relaxed);
            list.offset_of_word
                .store(ptr::from_ref(self).addr().wrapping_sub(entry.addr()), Relaxed);
            let _release = Release(self, list);
            // SAFETY: the list is well formed, and is emptied before the word can go away.
            if unsafe { libc::syscall(libc::SYS_set_robust_list, head, 3 * size_of::<usize>()) }
                == 0
            {
                self.0.store(
                    rustix::thread::gettid().as_raw_nonzero().get().cast_unsigned(),
                    Relaxed,
                );
            }
            body();
        });
    }

    /// Whether a thread holds it, and has not ended.
    #[inline]
    pub fn is_held(&self) -> bool {
        self.0.load(Relaxed) & HOLDER != 0
    }

    /// Whether a thread has held it, and no longer does.
    #[inline]
    pub fn has_ended(&self) -> bool {
        self.0.load(Relaxed) > HOLDER
    }
}

#[cfg(all(test, not(miri)))]
mod tests {
    use std::thread;

    use super::*;
    use crate::sys::lock::wait_until;

    #[test]
    fn it_is_held_until_its_thread_returns_or_is_ended() {
        static WORD: Liveness = Liveness(AtomicU32::new(0));
        thread::spawn(|| WORD.hold_during(&mut || assert!(WORD.is_held()))).join().unwrap();
        assert!(!WORD.is_held() && WORD.has_ended());
        WORD.0.store(0, Relaxed);
        thread::spawn(|| {
            // SAFETY: nothing on this thread's stack is shared.
            WORD.hold_during(&mut || _ = unsafe { libc::syscall(libc::SYS_exit, 0) });
        });
        wait_until(|| WORD.has_ended());
        assert!(!WORD.is_held());
    }
}
