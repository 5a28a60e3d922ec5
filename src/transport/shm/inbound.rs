//! The peer's segment, mapped where threads that hold no lock can look at it.

use std::io;
use std::ops::Deref;
use std::ptr::NonNull;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicU32};
use std::sync::{Arc, OnceLock};

use super::layout::Segment;
use crate::sys::mapping::MemoryFile;
use crate::sys::shared::Shared;
use crate::transport::Signal;

/// Part of a [`Signal`]. Its mapping can never be removed, because any thread may be reading it. So
/// it shows each channel's segment in turn, and zeroes in between.
#[derive(Default)]
pub struct InboundSegment {
    mapping: OnceLock<Shared<Segment>>,
    /// The number of the next frame that the channel will read.
    next_frame: AtomicU32,
    is_attached: AtomicBool,
}

impl InboundSegment {
    /// Whether the next frame has been written.
    #[inline(always)]
    pub fn has_frame(&self) -> bool {
        self.segment().is_some_and(|segment| segment.ring.has(self.next_frame.load(Relaxed) as u16))
    }

    /// Whether a channel is using it.
    #[inline]
    pub fn is_attached(&self) -> bool {
        self.is_attached.load(Relaxed)
    }

    #[inline(always)]
    pub(super) fn segment(&self) -> Option<&Segment> {
        self.mapping.get().map(Deref::deref)
    }
}

/// A channel's use of its signal's [`InboundSegment`].
pub(super) struct Attachment {
    signal: Arc<Signal>,
    /// Saves going through the signal for each frame.
    segment: NonNull<Segment>,
}

// SAFETY: it is only a shared reference to a `Segment`, which threads may share.
unsafe impl Send for Attachment {}

impl Attachment {
    /// Maps the segment in `file`.
    pub fn new(signal: Arc<Signal>, file: &MemoryFile) -> io::Result<Self> {
        let inbound = &signal.inbound;
        if inbound.is_attached.swap(true, Acquire) {
            return Err(io::Error::from_raw_os_error(libc::EISCONN));
        }
        let mapped = match inbound.mapping.get() {
            Some(mapping) => mapping.replace(file).map(|()| mapping),
            None => Shared::map(file).map(|mapping| inbound.mapping.get_or_init(|| mapping)),
        };
        let mapping = mapped.inspect_err(|_| inbound.is_attached.store(false, Release))?;
        Ok(Self { segment: NonNull::from(&**mapping), signal })
    }

    /// Has the signal look for the frame with this `number`.
    #[inline(always)]
    pub fn await_frame(&self, number: u16) {
        self.signal.inbound.next_frame.store(number.into(), Relaxed);
    }
}

impl Deref for Attachment {
    type Target = Segment;

    #[inline(always)]
    fn deref(&self) -> &Segment {
        // SAFETY: the signal keeps the mapping, and we keep the signal.
        unsafe { self.segment.as_ref() }
    }
}

impl Drop for Attachment {
    fn drop(&mut self) {
        let inbound = &self.signal.inbound;
        // SAFETY: only the holder of the attachment writes to the segment.
        inbound.mapping.get().into_iter().for_each(|mapping| unsafe { mapping.blank_out() });
        self.await_frame(0);
        inbound.is_attached.store(false, Release);
    }
}
