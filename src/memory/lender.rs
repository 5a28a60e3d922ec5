//! Memory that a peer may use, where our own processor does the copying.

use super::{Registry, Remote};
use crate::error::Refusal;
use crate::sys::bytes::{Destination, Source};

/// Checks a peer's accesses. The bytes cannot be taken back while `act` runs.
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
        self.open(at, len)?.source().map(act)
    }

    #[inline]
    fn write<T>(
        &self,
        at: Remote,
        len: u64,
        act: impl FnOnce(Destination<'_>) -> T,
    ) -> Result<T, Refusal> {
        self.open(at, len)?.destination().map(act)
    }
}
