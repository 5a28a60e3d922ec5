//! Memory that the application, a peer or a device may change at any time.
//!
//! Rust references to such memory would be unsound, so it is only ever copied through these.

use std::cell::Cell;
use std::ffi::{CStr, c_char};
use std::marker::PhantomData;
use std::ptr;

use zerocopy::{FromBytes, IntoBytes};

use super::sync::{prefetch_for_writing, store_in_order};

const WORD: usize = size_of::<u64>();
const LINE: usize = 64;

/// Bytes that may be read for the lifetime `'a`.
#[derive(Clone, Copy, Debug)]
pub struct Source<'a> {
    address: usize,
    len: usize,
    valid: PhantomData<&'a [u8]>,
}

/// Bytes that may be written for the lifetime `'a`.
///
/// Like a `&[Cell<u8>]`, it can be copied but stays on its thread, so its copies cannot race.
#[derive(Clone, Copy, Debug)]
pub struct Destination<'a>(Source<'a>, PhantomData<&'a Cell<u8>>);

// SAFETY: one that is queued for another thread comes from `Destination::new`, whose caller has
// given the bytes up to the library.
unsafe impl Send for Destination<'static> {}
// SAFETY: a shared reference allows no more than a copy does, and that can be sent.
unsafe impl Sync for Destination<'static> {}

impl<'a> Source<'a> {
    /// No bytes.
    pub const EMPTY: Self = Self { address: 1, len: 0, valid: PhantomData };

    /// The `len` bytes at `address`.
    ///
    /// # Safety
    /// They must be readable whenever this value, or one made from it, is used.
    #[inline]
    pub unsafe fn new(address: usize, len: usize) -> Self {
        Self { address, len, valid: PhantomData }
    }

    /// Where the bytes start.
    #[inline]
    pub fn address(self) -> usize {
        self.address
    }

    /// How many bytes there are.
    #[inline]
    pub fn len(self) -> usize {
        self.len
    }

    /// Whether there are none.
    #[inline]
    pub fn is_empty(self) -> bool {
        self.len == 0
    }

    /// The `len` bytes from `offset` on. Panics if they are not all within these.
    #[inline]
    pub fn part(self, offset: usize, len: usize) -> Self {
        assert!(offset <= self.len && len <= self.len - offset);
        Self { address: self.address + offset, len, valid: PhantomData }
    }

    /// The bytes before `at`, and the rest.
    #[inline]
    pub fn split(self, at: usize) -> (Self, Self) {
        (self.part(0, at), self.part(at, self.len - at))
    }

    /// A copy of the bytes as a `T`, if there are exactly as many as that takes.
    #[inline]
    pub fn read<T: FromBytes + IntoBytes>(self) -> Option<T> {
        (self.len == size_of::<T>()).then(|| {
            let mut value = T::new_zeroed();
            Destination::from(value.as_mut_bytes()).copy_from(self);
            value
        })
    }

    /// A copy of the first bytes as a `T`, and the rest, if there are enough.
    #[inline(always)]
    pub fn split_value<T: FromBytes + IntoBytes>(self) -> Option<(T, Self)> {
        let (first, rest) = (self.len >= size_of::<T>()).then(|| self.split(size_of::<T>()))?;
        Some((first.read()?, rest))
    }

    /// A private copy.
    pub fn to_vec(self) -> Vec<u8> {
        let mut copy = Vec::with_capacity(self.len);
        self.append_to(&mut copy);
        copy
    }

    /// A private copy, unless there is no memory for it.
    pub fn try_to_vec(self) -> Option<Vec<u8>> {
        let mut copy = Vec::new();
        copy.try_reserve_exact(self.len).ok()?;
        self.append_to(&mut copy);
        Some(copy)
    }

    /// Adds a copy to the end of `bytes`.
    #[inline(always)]
    pub fn append_to(self, bytes: &mut Vec<u8>) {
        bytes.reserve(self.len);
        let end = bytes.spare_capacity_mut().as_mut_ptr().expose_provenance();
        // SAFETY: the vector has that much room, and the copy fills it.
        unsafe {
            Destination::new(end, self.len).copy_from(self);
            bytes.set_len(bytes.len() + self.len);
        }
    }
}

impl Destination<'static> {
    /// Up to 8 bytes that nobody reads, for a result that is no longer wanted.
    pub fn sink(len: usize) -> Self {
        static SINK: std::sync::atomic::AtomicU64 = std::sync::atomic::AtomicU64::new(0);
        // SAFETY: it lives for ever, and is only ever written.
        unsafe { Self::new(SINK.as_ptr().expose_provenance(), size_of::<u64>()) }.part(0, len)
    }
}

impl<'a> Destination<'a> {
    /// The `len` bytes at `address`.
    ///
    /// # Safety
    /// They must be writable, with no Rust reference to them, whenever this value or one made
    /// from it is used.
    #[inline]
    pub unsafe fn new(address: usize, len: usize) -> Self {
        Self(Source { address, len, valid: PhantomData }, PhantomData)
    }

    /// The same bytes, for reading.
    #[inline]
    pub fn as_source(self) -> Source<'a> {
        self.0
    }

    /// How many bytes there are.
    #[inline]
    pub fn len(self) -> usize {
        self.0.len
    }

    /// Whether there are none.
    #[inline]
    pub fn is_empty(self) -> bool {
        self.0.is_empty()
    }

    /// The `len` bytes from `offset` on. Panics if they are not all within these.
    #[inline]
    pub fn part(self, offset: usize, len: usize) -> Self {
        Self(self.0.part(offset, len), PhantomData)
    }

    /// Fills these bytes from as many others, which may overlap them.
    #[inline(always)]
    pub fn copy_from(self, source: Source<'_>) {
        assert!(self.len() == source.len);
        let from = ptr::with_exposed_provenance::<u8>(source.address);
        let to = ptr::with_exposed_provenance_mut::<u8>(self.0.address);
        // SAFETY: the constructors vouch for both ranges, and their lengths are equal.
        unsafe {
            // For short lengths, a call would cost more than the copy.
            match source.len {
                len @ 8..=16 => copy_ends::<u64>(from, to, len),
                0 => {}
                1 => to.write(from.read()),
                len @ 2..4 => copy_ends::<u16>(from, to, len),
                len @ 4..8 => copy_ends::<u32>(from, to, len),
                len @ 17..=32 => copy_ends::<u128>(from, to, len),
                len @ 33..=64 => copy_ends::<[u128; 2]>(from, to, len),
                len @ 65..=96 => copy_ends::<[u128; 3]>(from, to, len),
                len => ptr::copy(from, to, len),
            }
        }
    }

    /// Like [`copy_from`](Self::copy_from) for separate ranges, but past the caches where the
    /// processor can. A reader far away gets the bytes sooner from memory than from our cache.
    pub fn stream_from(self, source: Source<'_>) {
        Self::stream_each([(self, source)]);
    }

    /// [`stream_from`](Self::stream_from) for several `copies`, which then share one fence. That waits
    /// for the cache misses of a destination's ends, unless they are aligned.
    #[inline]
    pub fn stream_each<'b>(copies: impl IntoIterator<Item = (Self, Source<'b>)>) {
        copies.into_iter().for_each(|(to, from)| to.stream_unfenced(from));
        // SAFETY: every such processor has it. It puts those stores in order with later ones.
        #[cfg(target_arch = "x86_64")]
        unsafe {
            std::arch::x86_64::_mm_sfence()
        };
    }

    fn stream_unfenced(self, source: Source<'_>) {
        #[cfg(target_arch = "x86_64")]
        if self.len() == source.len && source.len >= LINE {
            use std::arch::x86_64::{__m128i, _mm_stream_si128};
            let (head, aligned) = source.split(self.0.address.wrapping_neg() % LINE);
            let (lines, rest) = aligned.split(aligned.len - aligned.len % LINE);
            self.part(0, head.len).copy_from(head);
            let from = ptr::with_exposed_provenance::<[__m128i; 4]>(lines.address);
            let to = ptr::with_exposed_provenance_mut::<__m128i>(self.0.address + head.len);
            // SAFETY: the constructors vouch for both ranges, and `to` is aligned. The caller fences.
            unsafe {
                for line in 0..lines.len / LINE {
                    for (index, part) in (4 * line..).zip(from.add(line).read_unaligned()) {
                        _mm_stream_si128(to.add(index), part);
                    }
                }
            }
            return self.part(head.len + lines.len, rest.len).copy_from(rest);
        }
        self.copy_from(source);
    }

    /// Hints that these bytes are about to be written.
    #[inline]
    pub fn prefetch(self) {
        (0..self.len()).step_by(LINE).for_each(|at| prefetch_for_writing(self.0.address + at));
    }

    /// Like [`copy_from`](Self::copy_from), but whoever sees the last word of these bytes also sees
    /// the rest, and all that this thread stored before.
    ///
    /// RDMA programs watch the end of a buffer to learn that all of it has arrived.
    #[inline(always)]
    pub fn land(self, source: Source<'_>) {
        if source.len <= WORD {
            return store_in_order(|| (), || self.copy_from(source));
        }
        // The ranges may overlap when a rank puts to itself, so the last word is read first.
        let (most, last) = source.split(source.len - WORD);
        let mut word = [0; WORD];
        Destination::from(&mut word[..]).copy_from(last);
        store_in_order(
            || self.part(0, most.len).copy_from(most),
            || self.part(most.len, WORD).copy_from(word[..].into()),
        );
    }
}

/// A C string of the application's that is read only if it is needed: programs leave unset the
/// settings of a network that they do not use.
#[derive(Clone, Copy, Debug, Default)]
pub struct LazyText(usize);

impl LazyText {
    /// # Safety
    /// `text` must be null or a C string whenever this is read.
    pub unsafe fn new(text: *const c_char) -> Self {
        Self(text.expose_provenance())
    }

    /// The text, which is empty for a null pointer.
    pub fn read(self) -> String {
        let text = if self.0 == 0 { c"".as_ptr() } else { ptr::with_exposed_provenance(self.0) };
        // SAFETY: the condition of `new`.
        unsafe { CStr::from_ptr(text) }.to_string_lossy().into_owned()
    }
}

/// Copies the first and the last `T` of `len` bytes.
///
/// # Safety
/// Both ranges must be valid, and at least as long as a `T`, which must consist of integers.
#[inline(always)]
unsafe fn copy_ends<T>(from: *const u8, to: *mut u8, len: usize) {
    let last = len - size_of::<T>();
    // SAFETY: the caller's condition.
    unsafe {
        let ends = (from.cast::<T>().read_unaligned(), from.add(last).cast::<T>().read_unaligned());
        to.cast::<T>().write_unaligned(ends.0);
        to.add(last).cast::<T>().write_unaligned(ends.1);
    }
}

impl<'a> From<&'a [u8]> for Source<'a> {
    #[inline]
    fn from(bytes: &'a [u8]) -> Self {
        Self { address: bytes.as_ptr().expose_provenance(), len: bytes.len(), valid: PhantomData }
    }
}

impl<'a> From<&'a mut [u8]> for Destination<'a> {
    #[inline]
    fn from(bytes: &'a mut [u8]) -> Self {
        let address = bytes.as_mut_ptr().expose_provenance();
        Self(Source { address, len: bytes.len(), valid: PhantomData }, PhantomData)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::pattern;

    #[test]
    fn landing_gives_the_source_as_it_was_even_if_the_ranges_overlap() {
        for (len, from, to) in (0..40).flat_map(|len| [(len, 0, 3), (len, 3, 0), (len, 0, 50)]) {
            let (mut bytes, mut expected) = (pattern(len, 100), pattern(len, 100));
            let all = Destination::from(&mut bytes[..]);
            all.part(to, len).land(all.part(from, len).as_source());
            expected.copy_within(from..from + len, to);
            assert_eq!(bytes, expected);
        }
    }

    #[test]
    fn a_streamed_copy_fills_just_its_range_at_any_length_and_alignment() {
        for (offset, len) in
            [0, 1, 16].into_iter().flat_map(|it| (0..200).map(move |len| (it, len)))
        {
            let (mut room, data) = (vec![0; 400], pattern(len, len + 1));
            let start = room.as_ptr().align_offset(LINE) + offset;
            Destination::from(&mut room[start..][..len]).stream_from(data[1..].into());
            assert_eq!(room, [&vec![0; start], &data[1..], &vec![0; 400 - start - len]].concat());
        }
    }
}
