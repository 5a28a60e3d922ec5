//! Memory that is open for a peer's access.

use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::{Release, SeqCst};

use super::{Extent, accessible};
use crate::error::Refusal;
use crate::sys::bytes::{Destination, Source};

/// What a peer wants to do with some memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Right {
    /// Read it.
    Read,
    /// Write it.
    Write,
    /// Both, as an atomic does.
    Update,
}

/// Counts as one user of a registration, which unregistering waits for.
pub(super) struct User(&'static AtomicU32);

impl User {
    #[inline(always)]
    pub(super) fn enter(users: &'static AtomicU32) -> Self {
        users.fetch_add(1, SeqCst);
        Self(users)
    }
}

impl Drop for User {
    #[inline(always)]
    fn drop(&mut self) {
        // Makes our copies visible to the thread that waits in `Registry::unregister`.
        self.0.fetch_sub(1, Release);
    }
}

/// A registration or a window, which stays valid while this exists.
///
/// Its holder must not allocate: an allocator's hook could unregister the range, and would then
/// wait for that very holder.
pub struct Region {
    /// Its addresses as peers name them.
    extent: Extent,
    bytes: Destination<'static>,
    _user: Option<User>,
}

impl Region {
    /// # Safety
    /// `extent` must be registered memory, whose registration `user` holds.
    #[inline(always)]
    pub(super) unsafe fn registered(extent: Extent, user: User) -> Self {
        // SAFETY: the caller's condition.
        let bytes = unsafe { Destination::new(extent.start as usize, extent.size() as usize) };
        Self { extent, bytes, _user: Some(user) }
    }

    /// An endpoint's window: `bytes`, whose first byte peers address as `start`.
    pub fn window(start: u64, bytes: Destination<'static>) -> Self {
        Self { extent: Extent { start, end: start + bytes.len() as u64 }, bytes, _user: None }
    }

    /// Whether it has `len` bytes at `address`.
    #[inline(always)]
    pub fn contains(&self, address: u64, len: u64) -> bool {
        let Extent { start, end } = self.extent;
        start <= address && address <= end && len <= end - address
    }

    /// The `len` bytes at `address`, whatever their pages allow. Only the kernel may copy those.
    #[inline(always)]
    pub fn unchecked(&self, address: u64, len: usize) -> Destination<'_> {
        self.bytes.part(address.wrapping_sub(self.extent.start) as usize, len)
    }

    /// The `len` bytes at `address`, if their pages can be read.
    #[inline(always)]
    pub fn source(&self, address: u64, len: usize) -> Result<Source<'_>, Refusal> {
        let bytes = self.unchecked(address, len).as_source();
        accessible::check_read(bytes).map(|()| bytes)
    }

    /// The `len` bytes at `address`, if their pages can be written.
    #[inline(always)]
    pub fn destination(&self, address: u64, len: usize) -> Result<Destination<'_>, Refusal> {
        let bytes = self.unchecked(address, len);
        accessible::check_write(bytes).map(|()| bytes)
    }
}
