//! Keeping `pthread_cancel` from acting inside the library, where its unwinding would abort.
//!
//! The C library's wrappers for `read`, `close`, `nanosleep` and the like are cancellation points.
//! Code that runs often makes raw system calls instead, which costs nothing. Cancellation is
//! disabled around everything else: start-up, other libraries, and the program's callbacks.

use std::ffi::c_int;
use std::marker::PhantomData;

const PTHREAD_CANCEL_DISABLE: c_int = 1;

unsafe extern "C" {
    safe fn pthread_setcancelstate(state: c_int, before: &mut c_int) -> c_int;
}

/// Keeps a request to cancel this thread pending until it is dropped. It costs two atomic
/// operations.
pub struct Disabled {
    before: c_int,
    on_this_thread: PhantomData<*const ()>,
}

impl Disabled {
    /// Disables cancellation.
    #[inline]
    pub fn enter() -> Self {
        let mut before = 0;
        pthread_setcancelstate(PTHREAD_CANCEL_DISABLE, &mut before);
        Self { before, on_this_thread: PhantomData }
    }
}

impl Drop for Disabled {
    #[inline]
    fn drop(&mut self) {
        pthread_setcancelstate(self.before, &mut 0);
    }
}
