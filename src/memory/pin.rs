//! Pages that an adapter may use.

use std::any::Any;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use super::Extent;
use crate::error::PinFailure;
use crate::log;
use crate::sys::protection;

/// What an adapter may do to pinned pages, besides reading them for this rank.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Rights {
    /// It may write to them.
    pub write: bool,
    /// It may act for peers.
    pub remote: bool,
}

/// A range that is registered with an adapter, which verbs calls a memory region. Once it is
/// dropped, the adapter no longer touches the range.
pub struct Pin {
    /// The key for this rank's own work requests (the lkey).
    pub local_key: u64,
    /// The key for a peer's work requests (the rkey).
    pub remote_key: u64,
    /// What it was pinned for.
    pub rights: Rights,
    /// Unpins when dropped.
    pub region: Box<dyn Any + Send + Sync>,
}

/// What the one peer that a range is lent to may do with it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Permission {
    /// It may read.
    pub read: bool,
    /// It may write.
    pub write: bool,
}

/// One peer's use of a range through an adapter. Once it is dropped, no byte is touched again.
pub struct MemoryWindow {
    /// The key for the peer's work requests.
    pub key: u32,
    /// The adapter has yet to report that the key works.
    pub is_pending: bool,
    /// Revokes when dropped.
    #[expect(dead_code, reason = "it is only dropped")]
    pub hold: Box<dyn Any + Send + Sync>,
}

/// A transport whose adapter must be told of memory before it can use it.
pub trait Pinner: Send + Sync {
    /// Pins `extent`, which is not empty. It may allocate.
    fn pin(&self, extent: Extent, rights: Rights) -> Result<Pin, PinFailure>;

    /// Takes in the adapter's completions, which releases the pins of the transfers that have
    /// ended. It never waits for a lock, so an allocator's hook may call it.
    fn release_finished(&self) {}
}

/// Pins a registration, for reading alone if none of its pages allows more. One that cannot be
/// pinned is reached by frames.
pub(super) fn for_peers(pinner: &dyn Pinner, extent: Extent) -> Option<Arc<Pin>> {
    let pinned = pinner.pin(extent, Rights { write: true, remote: true }).or_else(|failure| {
        match failure.cause.0 {
            // The adapter would refuse each put to a writable page, and end the connection.
            libc::EFAULT | libc::EACCES | libc::EPERM
                if !protection::is_any_writable(extent.start as usize, extent.size() as usize) =>
            {
                pinner.pin(extent, Rights { write: false, remote: true })
            }
            _ => Err(failure),
        }
    });
    pinned.map_err(warn_of_copying).ok().map(Arc::new)
}

/// Says, once in a process, that some memory is copied because of this `failure`.
pub fn warn_of_copying(failure: PinFailure) {
    static HAS_WARNED: AtomicBool = AtomicBool::new(false);
    if failure.cause.0 == libc::EROFS {
        // Its user could do nothing about that.
        log!(Debug, "{failure}, so it is copied");
    } else if !HAS_WARNED.swap(true, Relaxed) {
        log!(Warn, "{failure}. Such memory is copied by both ends' processors, which is slower.");
    }
}
