//! Turning frames into work: a send of their own, a share in a [bundle](super::bundle), or the
//! [immediate data](super::immediate) of a write.

use std::mem;

use zerocopy::{Immutable, IntoBytes};

use super::Address;
use super::bundle::Bundle;
use super::completion_queue::ChannelKey;
use super::holding::Holding;
use super::immediate::Previous;
use super::send_queue::SendQueue;
use crate::error::Fault;
use crate::sys::bytes::Source;
use crate::transport::{Header, WireHeader};

/// Gives each send the [`Address`] that it needs, if any.
struct Addressing {
    their_key: Option<ChannelKey>,
    sent: u32,
}

impl Addressing {
    #[inline(always)]
    fn stage(
        &mut self,
        queue: &mut SendQueue,
        (prefix, body): (impl IntoBytes + Immutable, Source<'_>),
        frames: u32,
    ) {
        #[derive(IntoBytes, Immutable)]
        #[repr(C, packed)]
        struct Addressed<P>(Address, P);
        let next = self.sent.wrapping_add(1);
        let number = mem::replace(&mut self.sent, next).into();
        match self.their_key {
            Some(key) => {
                let address = Address { channel_key: key.0.into(), number };
                queue.stage_send(&Addressed(address, prefix), body, frames);
            }
            None => queue.stage_send(&prefix, body, frames),
        }
    }
}

/// A bundle starts only if the queue has room for it. The channel must post it before it stages
/// anything else, which keeps both that room and the order.
pub struct FrameSender {
    addressing: Addressing,
    previous: Previous,
    bundle: Bundle,
    holding: Holding,
}

impl FrameSender {
    /// One whose sends carry `their_key`, if they land in shared buffers.
    pub fn new(their_key: Option<ChannelKey>) -> Self {
        let (previous, bundle, holding) = Default::default();
        Self { addressing: Addressing { their_key, sent: 0 }, previous, bundle, holding }
    }

    /// How many frames its bundle has.
    #[inline(always)]
    pub fn bundled(&self) -> u32 {
        self.bundle.frames()
    }

    /// Adds a frame to the bundle, if there is one that can take it, and says whether so.
    #[inline(always)]
    pub fn join_bundle(&mut self, header: Header, body: Source<'_>) -> bool {
        let has_joined = self.bundled() > 0 && self.bundle.add(header, body);
        if has_joined {
            self.previous = header.into();
        }
        has_joined
    }

    /// Stages a frame with no body as immediate data, if it can be, and says whether so.
    #[inline(always)]
    pub fn stage_immediate(&mut self, queue: &mut SendQueue, header: Header) -> bool {
        let is_staged = queue.stage_immediate(|| self.previous.abbreviate(header));
        if is_staged {
            self.previous = header.into();
        }
        is_staged
    }

    /// Starts a send with a frame. The queue must have room, and its adapter has had so many `polls`.
    #[inline(always)]
    pub fn start_send(
        &mut self,
        queue: &mut SendQueue,
        (header, body): (&Header, Source<'_>),
        polls: u32,
    ) {
        self.previous = (*header).into();
        let expects_more =
            if queue.has_staged() { queue.ends_with_send() } else { self.holding.is_wanted(polls) };
        if !(expects_more && self.start_bundle(header, body)) {
            self.addressing.stage(queue, (WireHeader::from(*header), body), 1);
        }
    }

    #[inline(never)]
    fn start_bundle(&mut self, header: &Header, body: Source<'_>) -> bool {
        self.bundle.add(*header, body)
    }

    /// Whether the bundle is being held back for more frames.
    #[inline(always)]
    pub fn is_holding(&self) -> bool {
        self.holding.is_holding()
    }

    /// Ends a post of the program's, and says whether the bundle is now held back.
    #[inline(always)]
    pub fn end_post(&mut self, queue: &SendQueue, polls: u32) -> bool {
        match self.bundled() > 0 && !queue.has_staged() && self.holding.is_wanted(polls) {
            true => self.holding.hold(),
            false => self.holding.note_post(polls),
        }
        self.is_holding()
    }

    /// Posts the bundle, which must have frames.
    #[inline(never)]
    pub fn post_bundle(&mut self, queue: &mut SendQueue) -> Result<bool, Fault> {
        let frames = self.bundled();
        self.holding.release(frames, || {
            self.addressing.stage(queue, ((), self.bundle.take()), frames);
            queue.post()
        })
    }
}
