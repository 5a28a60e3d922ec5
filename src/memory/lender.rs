//! Memory that a peer may use, where our own processor does the copying.

use super::{Registry, Remote};
use crate::error::Refusal;
use crate::sys::bytes::{Destination, Source};

/// Checks a peer's accesses. The bytes cannot be taken back while `act` runs.
///
/// Their pages may be protected, so `act` either has the kernel copy them or first checks them
/// with [`accessible`](super::accessible).
pub trait Lender {
    /// Has `act` read the `len` bytes `at` a place.
    fn read<T>(
        &self,
        at: Remote,
        len: u64,
        act: impl FnOnce(Source<'_>) -> T,
    ) -> Result<T, Refusal>;

    /// Has `act` write them.
    fn write<T>(
        &self,
        at: Remote,
        len: u64,
        act: impl FnOnce(Destination<'_>) -> T,
    ) -> Result<T, Refusal>;
}

impl Lender for &Registry {
    #[inline]
    fn read<T>(
        &self,
        at: Remote,
        len: u64,
        act: impl FnOnce(Source<'_>) -> T,
    ) -> Result<T, Refusal> {
        Ok(act(self.open(at, len)?.unchecked().as_source()))
    }

    #[inline]
    fn write<T>(
        &self,
        at: Remote,
        len: u64,
        act: impl FnOnce(Destination<'_>) -> T,
    ) -> Result<T, Refusal> {
        Ok(act(self.open(at, len)?.unchecked()))
    }
}
