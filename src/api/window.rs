//! Memory that is lent to the peer of one endpoint, and the descriptors that name it.

use std::fmt;
use std::ptr::NonNull;

use super::memory::{Memory, without_unwinding};
use super::process::ProcessLocal;
use super::{Error, Result};
use crate::endpoint::{self, ByteOrder, Endpoint};
use crate::memory::Permission;

/// What the peer may do with a [`Window`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Rights {
    /// Read it.
    Read,
    /// Write it.
    Write,
    /// Both.
    ReadWrite,
}

/// What has the bytes of a window. Moving a `Box` would assert that nothing points into it.
struct Owner(NonNull<dyn AsMut<[u8]> + Send>);

// SAFETY: it is a box of something that is `Send`.
unsafe impl Send for Owner {}
// SAFETY: a shared reference gives no access to it.
unsafe impl Sync for Owner {}

impl Drop for Owner {
    fn drop(&mut self) {
        // SAFETY: it came from a box, and its bytes are no longer lent.
        drop(unsafe { Box::from_raw(self.0.as_ptr()) });
    }
}

/// Memory that the peer of one [`Endpoint`](crate::Endpoint) may use.
///
/// [`Endpoint::lend`](crate::Endpoint::lend) makes one that owns its memory, and
/// [`Endpoint::with_window`](crate::Endpoint::with_window) one that borrows it. The peer may write at
/// any time, so a window gives no reference to its bytes: [`read`](Self::read) and
/// [`write`](Self::write) copy.
///
/// Dropping it takes it back. An access that is under way then fails, and over verbs the connection
/// ends with it. It may outlive its endpoint, and is then ordinary memory.
pub struct Window {
    endpoint: ProcessLocal<Endpoint>,
    descriptor: RemoteWindow,
    memory: Memory,
    owner: Option<Owner>,
}

impl Window {
    pub(super) fn owning(
        endpoint: &ProcessLocal<Endpoint>,
        owner: Box<dyn AsMut<[u8]> + Send>,
        rights: Rights,
    ) -> Result<Self> {
        let mut owner = Owner(Box::leak(owner).into());
        // SAFETY: the owner is not touched again until it is dropped, after the window's own `drop`.
        let mut window = unsafe { Self::borrowing(endpoint, owner.0.as_mut().as_mut(), rights) }?;
        window.owner = Some(owner);
        Ok(window)
    }

    /// # Safety
    /// Nothing else may use or free `bytes` until the window has been dropped.
    pub(super) unsafe fn borrowing(
        endpoint: &ProcessLocal<Endpoint>,
        bytes: &mut [u8],
        rights: Rights,
    ) -> Result<Self> {
        if u32::try_from(bytes.len()).is_err() {
            return Err(Error::of_endpoint(endpoint::Error::BeyondAnyWindow));
        }
        let permission =
            Permission { read: rights != Rights::Write, write: rights != Rights::Read };
        // SAFETY: the caller's condition.
        let memory = unsafe { Memory::of(bytes) };
        // SAFETY: `drop` takes the bytes back from the peer.
        let lent = unsafe { memory.part(..) }?;
        endpoint.call(|endpoint| {
            let name = without_unwinding(|| endpoint.lend(lent, permission));
            let descriptor = RemoteWindow(name.map_err(Error::of_endpoint)?);
            Ok(Self {
                endpoint: ProcessLocal::new(endpoint.clone()),
                descriptor,
                memory,
                owner: None,
            })
        })
    }

    /// How many bytes it has.
    pub fn len(&self) -> usize {
        self.memory.len()
    }

    /// Whether it has none.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// What the peer needs in order to use it.
    pub fn descriptor(&self) -> RemoteWindow {
        self.descriptor
    }

    /// Fills `into` with the bytes from `offset` on.
    ///
    /// Bytes that are being written meanwhile come out as a mixture of old and new.
    pub fn read(&self, offset: usize, into: &mut [u8]) -> Result<()> {
        self.endpoint.get().and_then(|_| self.memory.read(offset, into))
    }

    /// Copies `from` to the bytes from `offset` on, whatever the peer's rights are.
    pub fn write(&self, offset: usize, from: &[u8]) -> Result<()> {
        self.endpoint.get().and_then(|_| self.memory.write(offset, from))
    }
}

impl Drop for Window {
    fn drop(&mut self) {
        // Either step fails only if the peer cannot reach the bytes: after a `fork`, or a close.
        let _ = self.endpoint.call(|it| Ok(without_unwinding(|| it.revoke(self.descriptor.0))));
    }
}

impl fmt::Debug for Window {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.debug_struct("Window").field("len", &self.len()).finish_non_exhaustive()
    }
}

/// Names a [`Window`] of the peer's.
///
/// The peer checks every access, so one that is stale or made up reaches nothing that was not lent
/// to this endpoint.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct RemoteWindow(pub(super) endpoint::Window);

impl RemoteWindow {
    /// The length of [`to_bytes`](Self::to_bytes).
    pub const ENCODED_LEN: usize = 16;

    /// How many bytes the window has.
    pub fn len(&self) -> u64 {
        self.0.length.into()
    }

    /// Whether it has none.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// The form in which to send it, which is that of `PHOTON_WINDOW_LITTLE_ENDIAN` in C.
    pub fn to_bytes(&self) -> [u8; Self::ENCODED_LEN] {
        self.0.encode(ByteOrder::Little)
    }

    /// Undoes [`to_bytes`](Self::to_bytes).
    pub fn from_bytes(bytes: [u8; Self::ENCODED_LEN]) -> Self {
        Self(endpoint::Window::decode(bytes, ByteOrder::Little))
    }
}
