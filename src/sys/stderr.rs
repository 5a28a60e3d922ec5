//! Standard error, with no lock, no buffer and no `SIGPIPE`.

use rustix::io::Errno;

use super::signals::AllBlocked;

/// Writes `bytes` if that is possible.
pub fn write(bytes: &[u8]) {
    let blocked = AllBlocked::enter();
    if rustix::io::write(rustix::stdio::stderr(), bytes) == Err(Errno::PIPE) {
        blocked.discard(libc::SIGPIPE);
    }
}
