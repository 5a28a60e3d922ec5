//! Threads of the library's own.

use std::io;
use std::thread::{self, Builder, JoinHandle};

use super::signals::AllBlocked;

/// Starts a thread that takes no signals.
pub fn spawn(name: &str, body: impl FnOnce() + Send + 'static) -> io::Result<JoinHandle<()>> {
    let _inherited = AllBlocked::enter();
    Builder::new().name(name.into()).spawn(body)
}

/// Waits for a thread to end, unless a callback on that very thread is asking.
pub fn join_unless_current(other: JoinHandle<()>) {
    if other.thread().id() != thread::current().id() {
        // A panic there has been printed already.
        let _ = other.join();
    }
}
