//! Memory that is lent to the peer of one endpoint, and the descriptors that name it.

use std::fmt;

use super::memory::without_unwinding;
use super::process::ProcessLocal;
use super::{Buffer, Error, Result};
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

/// Memory that the peer of one [`Endpoint`](crate::Endpoint) may use.
///
/// [`Endpoint::lend`](crate::Endpoint::lend) makes one that keeps its [`Buffer`], and
/// [`Endpoint::with_window`](crate::Endpoint::with_window) one that borrows it. The peer may write at
/// any time, so a window gives no reference to its bytes: [`read`](Self::read) and
/// [`write`](Self::write) copy.
///
/// Dropping it takes it back. An access that is under way then fails. It may
/// outlive its endpoint, and is then ordinary memory.
pub struct Window {
    endpoint: ProcessLocal<Endpoint>,
    descriptor: RemoteWindow,
    buffer: Buffer,
}

impl Window {
    pub(super) fn new(
        endpoint: &ProcessLocal<Endpoint>,
        buffer: Buffer,
        rights: Rights,
    ) -> Result<Self> {
        let permission =
            Permission { read: rights != Rights::Write, write: rights != Rights::Read };
        // SAFETY: `drop` takes the bytes back from the peer before it drops the buffer.
        let bytes = unsafe { buffer.bytes(permission.write) }?;
        let lend = |endpoint: &Endpoint| match buffer.registration() {
            Some((whole, at)) => {
                endpoint.lend_from(whole, (at as u64, bytes.len() as u64), permission)
            }
            None => endpoint.lend(bytes, permission),
        };
        let (endpoint, name) = endpoint.call(|endpoint| {
            let name = without_unwinding(|| lend(endpoint)).map_err(Error::of_endpoint)?;
            Ok((ProcessLocal::new(endpoint.clone()), name))
        })?;
        Ok(Self { endpoint, descriptor: RemoteWindow(name), buffer })
    }

    /// How many bytes it has.
    pub fn len(&self) -> usize {
        self.buffer.len()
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
        self.endpoint.get().and_then(|_| self.buffer.read(offset, into))
    }

    /// Copies `from` to the bytes from `offset` on, whatever the peer's rights are.
    pub fn write(&self, offset: usize, from: &[u8]) -> Result<()> {
        self.endpoint.get().and_then(|_| self.buffer.write(offset, from))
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

    /// How many bytes the window has. From 4 GiB − 1 on, only its owner knows.
    pub fn len(&self) -> Option<u64> {
        self.0.known_len()
    }

    /// Whether it has none.
    pub fn is_empty(&self) -> bool {
        self.len() == Some(0)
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
