//! Reading the source of a put from the memory of the rank that has posted it.
//!
//! That is one system call. If the system refuses it, later frames may be in the ring already, so
//! the put cannot be sent again. Its sender then copies it through a buffer in its segment.

use std::cell::UnsafeCell;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicU32, AtomicU64, fence};

use crate::error::Refusal;
use crate::memory::accessible;
use crate::sys::bytes::{Destination, Source};
use crate::sys::sync::Isolated;

const BUFFER: usize = 32 << 10;

/// One end's part in the pulls of both. Only that end writes to it.
#[repr(C)]
pub struct Pulls {
    state: Isolated<State>,
    buffer: UnsafeCell<[u8; BUFFER]>,
}

#[repr(C)]
struct State {
    /// Nonzero if the system does not let this end read the other's memory.
    is_denied: AtomicU32,
    /// Nonzero once the sources of this end's puts may be used for something else.
    is_closed: AtomicU32,
    /// How many pieces this end has asked for, and where the latest is.
    asked: AtomicU32,
    len: AtomicU32,
    address: AtomicU64,
    /// How many of the other's requests it has answered, and whether the latest could not be read.
    answered: AtomicU32,
    has_failed: AtomicU32,
}

// SAFETY: the buffer is only copied through raw pointers, by the end whose turn it is.
unsafe impl Sync for Pulls {}

impl Pulls {
    /// Whether this end can pull by itself.
    #[inline(always)]
    pub fn is_allowed(&self) -> bool {
        self.state.is_denied.load(Relaxed) == 0
    }

    pub fn deny(&self) {
        self.state.is_denied.store(1, Relaxed);
    }

    /// Makes the other end discard whatever it reads from now on.
    pub fn close(&self) {
        self.state.is_closed.store(1, Relaxed);
        fence(SeqCst);
    }

    /// Whether what has been read of this end's memory so far was still the source of its put.
    pub fn was_open(&self) -> bool {
        fence(Acquire);
        self.state.is_closed.load(Relaxed) == 0
    }

    fn buffer(&self, len: usize) -> Destination<'_> {
        // SAFETY: the array lives as long as `self`, and nothing makes a reference to it.
        unsafe { Destination::new(self.buffer.get().expose_provenance(), BUFFER) }.part(0, len)
    }

    /// Whether the other end has asked for a piece that this one has yet to give.
    #[inline(always)]
    pub fn owes_piece_to(&self, theirs: &Self) -> bool {
        // Acquires the place of the piece, and the reading of the last.
        theirs.state.asked.load(Acquire) != self.state.answered.load(Relaxed)
    }

    /// Gives the piece that it [owes](Self::owes_piece_to).
    ///
    /// # Safety
    /// The other end must be trusted to ask only for the source of a put that has not ended.
    #[cold]
    pub unsafe fn give_piece_to(&self, theirs: &Self) {
        let (address, len) = (theirs.state.address.load(Relaxed), theirs.state.len.load(Relaxed));
        // SAFETY: the caller's condition.
        let piece = unsafe { Source::new(address as usize, BUFFER.min(len as usize)) };
        let copied =
            accessible::check_read(piece).map(|()| self.buffer(piece.len()).copy_from(piece));
        self.state.has_failed.store(copied.is_err().into(), Relaxed);
        self.state.answered.fetch_add(1, Release);
    }
}

/// How far a pull through the buffer has got.
#[derive(Default)]
pub struct BufferedPull {
    copied: usize,
    has_asked: bool,
}

impl BufferedPull {
    /// Takes the piece that has come and asks for the next, of the bytes at the peer's `address`.
    /// Says whether all are `into` their place, and calls `announce` after each request.
    #[cold]
    pub fn step(
        &mut self,
        (ours, theirs): (&Pulls, &Pulls),
        into: Destination<'_>,
        address: u64,
        announce: impl FnOnce(),
    ) -> Result<bool, Refusal> {
        // Acquires the piece.
        if theirs.state.answered.load(Acquire) != ours.state.asked.load(Relaxed) {
            return Ok(false);
        }
        if into.is_empty() {
            return Ok(true);
        }
        let next = |copied: usize| into.part(copied, BUFFER.min(into.len() - copied));
        if std::mem::take(&mut self.has_asked) {
            let place = next(self.copied);
            accessible::check_write(place)?;
            if theirs.state.has_failed.load(Relaxed) != 0 {
                return Err(Refusal::Protected);
            }
            place.copy_from(theirs.buffer(place.len()).as_source());
            self.copied += place.len();
        }
        if self.copied < into.len() {
            ours.state.address.store(address + self.copied as u64, Relaxed);
            ours.state.len.store(next(self.copied).len() as u32, Relaxed);
            ours.state.asked.fetch_add(1, Release);
            self.has_asked = true;
            announce();
        }
        Ok(!self.has_asked)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::pattern;

    #[test]
    fn a_pull_through_the_buffer_is_whole_and_is_given_up_only_once_answered() {
        // SAFETY: all zeroes is how each begins in shared memory.
        let [ours, theirs] = [(); 2].map(|()| unsafe { Box::<Pulls>::new_zeroed().assume_init() });
        let (source, mut target) = (pattern(1, 2 * BUFFER + 5), vec![0; 2 * BUFFER + 5]);
        let step = |pull: &mut BufferedPull, into: &mut [u8]| {
            pull.step(
                (&ours, &theirs),
                into.into(),
                source.as_ptr().expose_provenance() as u64,
                || (),
            )
        };
        // SAFETY: only `source` is asked for.
        let answer = || unsafe { theirs.give_piece_to(&ours) };

        let pull = &mut BufferedPull::default();
        assert_eq!((step(pull, &mut target), step(pull, &mut [])), (Ok(false), Ok(false)));
        answer();
        assert_eq!((step(pull, &mut []), theirs.owes_piece_to(&ours)), (Ok(true), false));

        let pull = &mut BufferedPull::default();
        while step(pull, &mut target) == Ok(false) {
            answer();
        }
        assert!(target == source);
    }
}
