//! Memory that windows and posted transfers share, and that lives as long as any of them.

use std::fmt;
use std::ops::RangeBounds;
use std::ptr::NonNull;
use std::sync::{Arc, OnceLock};

use super::memory::Memory;
use super::{Error, Result};
use crate::endpoint::Registration;
use crate::memory::Permission;
use crate::sys::bytes::Destination;

/// What keeps the bytes valid. Moving a `Box` would assert that nothing points into it.
struct Owner(NonNull<dyn Send>);

// SAFETY: it is a box of something that is `Send`.
unsafe impl Send for Owner {}
// SAFETY: a shared reference gives no access to it.
unsafe impl Sync for Owner {}

impl Drop for Owner {
    fn drop(&mut self) {
        // SAFETY: it came from a box, and nothing uses its bytes any more.
        drop(unsafe { Box::from_raw(self.0.as_ptr()) });
    }
}

/// All the bytes of one owner.
struct Allocation {
    memory: Memory,
    is_writable: bool,
    registration: OnceLock<Arc<Registration>>,
    _owner: Owner,
}

/// Memory that peers and transfers may use at any time. It is made from anything that owns bytes,
/// such as a `Vec<u8>`.
///
/// A clone or a [slice](Self::slice) shares the bytes. So it gives no reference to them:
/// [`read`](Self::read) and [`write`](Self::write) copy. The owner is dropped with the last buffer,
/// [`Window`](crate::Window) or [`Transfer`](crate::Transfer) that has it, by the thread that drops that.
#[derive(Clone)]
pub struct Buffer {
    allocation: Arc<Allocation>,
    memory: Memory,
}

impl<T: AsMut<[u8]> + Send + 'static> From<T> for Buffer {
    fn from(owner: T) -> Self {
        let mut boxed = NonNull::from(Box::leak(Box::new(owner)));
        let owner = Owner(boxed);
        // SAFETY: the owner is not touched again until it is dropped, after the last user of its bytes.
        let memory = unsafe { Memory::of(boxed.as_mut().as_mut()) };
        Self::new(memory, true, owner)
    }
}

impl Buffer {
    fn new(memory: Memory, is_writable: bool, _owner: Owner) -> Self {
        let allocation = Allocation { memory, is_writable, registration: OnceLock::new(), _owner };
        Self { allocation: Arc::new(allocation), memory }
    }

    /// A buffer of memory that Rust does not own, such as a mapped file or an array of another
    /// language. Unless it `is_writable`, every use that would write it is an error.
    ///
    /// # Safety
    /// Until `owner` is dropped, the `len` bytes at `start` must stay readable, and writable if so
    /// stated. No Rust reference to them may be used meanwhile, but for shared ones to a buffer that is
    /// not writable. `start` may be null if `len` is 0.
    pub unsafe fn from_raw_parts(
        start: *mut u8,
        len: usize,
        is_writable: bool,
        owner: impl Send + 'static,
    ) -> Self {
        // SAFETY: the caller's condition, and nothing writes the bytes unless they are writable.
        let memory = unsafe { Memory::new(start.expose_provenance(), len) };
        Self::new(memory, is_writable, Owner(NonNull::from(Box::leak(Box::new(owner)))))
    }

    /// The bytes in `range`, as a buffer that shares them.
    pub fn slice(&self, range: impl RangeBounds<usize>) -> Result<Self> {
        Ok(Self { allocation: self.allocation.clone(), memory: self.memory.slice(range)? })
    }

    /// Registers all the memory of its owner once, for a buffer that many clients are to be lent.
    ///
    /// [Lending](crate::Endpoint::lend) any part of that memory then costs the same at any size, and
    /// pins nothing. Over verbs such a window is served by this process's thread, and not by the
    /// adapter.
    pub fn register(&self) -> Result<()> {
        let Allocation { memory, is_writable, registration, .. } = &*self.allocation;
        if registration.get().is_none() {
            // SAFETY: the bytes are reached only through windows, each of which keeps the owner.
            let bytes = unsafe { memory.part(..) }?;
            let made = Registration::new(bytes, Permission { read: true, write: *is_writable });
            // If another thread has been quicker, its registration is as good.
            let _ = registration.set(Arc::new(made.map_err(Error::of_endpoint)?));
        }
        Ok(())
    }

    /// The registration that it is part of, if there is one, and its offset in that.
    pub(super) fn registration(&self) -> Option<(&Arc<Registration>, usize)> {
        let offset = self.memory.address() - self.allocation.memory.address();
        self.allocation.registration.get().map(|registration| (registration, offset))
    }

    /// How many bytes it has.
    pub fn len(&self) -> usize {
        self.memory.len()
    }

    /// Whether it has none.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// Whether it may be written. Only one [from raw parts](Self::from_raw_parts) may not.
    pub fn is_writable(&self) -> bool {
        self.allocation.is_writable
    }

    /// Fills `into` with the bytes from `offset` on.
    ///
    /// Bytes that are being written meanwhile come out as a mixture of old and new.
    pub fn read(&self, offset: usize, into: &mut [u8]) -> Result<()> {
        self.memory.read(offset, into)
    }

    /// Copies `from` to the bytes from `offset` on.
    pub fn write(&self, offset: usize, from: &[u8]) -> Result<()> {
        self.check_use(true).and_then(|()| self.memory.write(offset, from))
    }

    /// Its bytes, for a use that may write them if it `is_writing`.
    ///
    /// # Safety
    /// The use must end before the last clone of this buffer is dropped.
    pub(super) unsafe fn bytes(&self, is_writing: bool) -> Result<Destination<'static>> {
        // SAFETY: the caller's condition.
        self.check_use(is_writing).and_then(|()| unsafe { self.memory.part(..) })
    }

    fn check_use(&self, is_writing: bool) -> Result<()> {
        match is_writing && !self.is_writable() {
            true => Err(Error::invalid("the buffer is read-only")),
            false => Ok(()),
        }
    }
}

impl fmt::Debug for Buffer {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.debug_struct("Buffer").field("len", &self.len()).finish_non_exhaustive()
    }
}
