//! Putting a frame's data in its place as it arrives.

use std::sync::atomic::Ordering::Release;
use std::sync::atomic::fence;

use super::frame::{Head, verdict_of};
use crate::error::Refusal;
use crate::memory::{Lender, Remote, accessible};
use crate::sys::bytes::{Destination, Source};
use crate::sys::protection;

/// The kernel fills a buffer in no set order, so we copy this much of the end ourselves. It lands
/// whole and last, and only if all the rest has.
pub const LANDS_LAST: usize = 8;

/// Where the rest of a frame's data goes.
#[derive(Clone, Copy)]
pub enum Landing {
    Put(Remote),
    Get(Destination<'static>),
    /// It is copied at another time.
    Skipped,
    Nowhere(Refusal),
}

impl Landing {
    /// That of a get whose destination may no longer be written.
    pub const ABANDONED: Self = Self::Nowhere(Refusal::Protected);

    /// Lets `write` fill the start of the `left` bytes, and moves past as many as it says.
    #[inline]
    pub fn fill(
        &mut self,
        left: u64,
        memory: &impl Lender,
        write: impl FnOnce(Destination<'_>) -> Result<usize, Refusal>,
    ) -> Option<usize> {
        let written = match self {
            // All the rest is checked, so that a put that overruns changes nothing.
            Self::Put(to) => (memory.write(*to, left, write).and_then(|written| written))
                .inspect(|&len| to.address += len as u64),
            Self::Get(into) => {
                write(*into).inspect(|&len| *into = into.part(len, into.len() - len))
            }
            Self::Skipped | Self::Nowhere(_) => return None,
        };
        written.map_err(|refusal| *self = Self::Nowhere(refusal)).ok()
    }

    #[inline]
    fn copy(&mut self, left: u64, data: &[u8], memory: &impl Lender) {
        if data.is_empty() {
            return;
        }
        let is_get = matches!(self, Self::Get(_));
        self.fill(left, memory, |rest| {
            let part = rest.part(0, data.len());
            // A get's buffer need not be registered, so what was once known of it may be stale.
            match is_get {
                true if protection::allows(part.as_source().address(), part.len(), true) => {}
                true => return Err(Refusal::Protected),
                false => accessible::check_write(part)?,
            }
            // Whoever sees these bytes also sees those that the kernel has written before them.
            fence(Release);
            part.land(Source::from(data));
            Ok(data.len())
        });
    }
}

/// What is still to come of a frame after its head.
pub struct Payload {
    pub landing: Landing,
    /// The bytes of data.
    pub left: u64,
    trailer_len: usize,
}

impl Payload {
    #[inline]
    pub fn of(head: Head<'_>, landing: Landing) -> Self {
        Self { landing, left: head.data_len(), trailer_len: head.header.trailer_len() }
    }

    #[inline]
    pub fn is_all_in(&self, bytes: &[u8]) -> bool {
        bytes.len().checked_sub(self.trailer_len).is_some_and(|len| len as u64 >= self.left)
    }

    /// Takes what it can from the start of `bytes`, and gives the verdict if that ends the frame.
    #[inline]
    pub fn take(&mut self, bytes: &mut &[u8], memory: &impl Lender) -> Option<Result<(), Refusal>> {
        if !self.is_all_in(bytes) {
            let len = self.left.saturating_sub(LANDS_LAST as u64).min(bytes.len() as u64);
            let data;
            (data, *bytes) = bytes.split_at(len as usize);
            self.landing.copy(self.left, data, memory);
            self.left -= len;
            return None;
        }
        let (data, rest) = bytes.split_at(self.left as usize);
        let trailer;
        (trailer, *bytes) = rest.split_at(self.trailer_len);
        if let Some(Err(refusal)) = trailer.first().copied().map(verdict_of) {
            return Some(Err(refusal));
        }
        self.landing.copy(self.left, data, memory);
        Some(if let Landing::Nowhere(refusal) = self.landing { Err(refusal) } else { Ok(()) })
    }
}
