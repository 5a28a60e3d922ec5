//! A channel of any transport.
//!
//! A short message over shared memory costs so little that an indirect call, and the inlining that
//! it prevents, would be a large part of it. So that transport is known by name here, and nowhere
//! above.

use std::ops::{Deref, DerefMut};

use super::shm::ShmChannel;
use super::{Capabilities, Channel, Costs, Frame, Header, Reach};
use crate::error::{Fault, Refusal};
use crate::memory::{Extent, Key, Remote, Right};
use crate::sys::bytes::{Destination, Source};
use crate::sys::sync::rarely;

/// Owns a [`Channel`]. The methods that every message uses bypass the vtable where they can.
pub struct AnyChannel(Inner);

enum Inner {
    Shm(Box<ShmChannel>),
    Other(Box<dyn Channel>),
}

/// Stands in while there is no connection.
struct Disconnected;

impl Channel for Disconnected {
    fn capabilities(&self) -> Capabilities {
        Capabilities { window: 0, ..Capabilities::frames_only(c"", 0) }
    }

    fn send(&mut self, _: Header, _: Source<'_>) -> bool {
        false
    }

    fn receive(&mut self) -> Result<Option<Frame<'_>>, Fault> {
        Ok(None)
    }

    fn advance(&mut self) {}

    fn undelivered(&mut self) -> u64 {
        u64::MAX
    }
}

impl AnyChannel {
    /// Takes charge of `channel`.
    pub fn new(channel: impl Channel + 'static) -> Self {
        Self(Inner::Other(Box::new(channel)))
    }

    pub(super) fn shm(channel: ShmChannel) -> Self {
        Self(Inner::Shm(Box::new(channel)))
    }

    /// One that takes nothing and gives nothing.
    pub fn disconnected() -> Self {
        Self::new(Disconnected)
    }
}

macro_rules! forward {
    ($(fn $name:ident($($argument:ident: $type:ty),*) $(-> $result:ty)?;)*) => {$(
        #[doc = concat!("See [`Channel::", stringify!($name), "`].")]
        #[inline(always)]
        pub fn $name(&mut self, $($argument: $type),*) $(-> $result)? {
            match &mut self.0 {
                Inner::Shm(channel) => channel.$name($($argument),*),
                Inner::Other(channel) => channel.$name($($argument),*),
            }
        }
    )*};
}

impl AnyChannel {
    forward! {
        fn send_in_place(header: Header, body: Source<'static>) -> bool;
        fn flush(may_batch: bool) -> bool;
        fn progress(is_signalled: bool) -> bool;
        fn receive() -> Result<Option<Frame<'_>>, Fault>;
        fn advance();
        fn release(acknowledged: u16, is_awaited: bool);
        fn acknowledged() -> Option<u16>;
        fn expects_more() -> bool;
        fn frames_in_use() -> u64;
        fn held_frames() -> u32;
        fn check(address: u64, key: Key, len: usize) -> Result<Extent, Refusal>;
        fn reach(key: Key) -> Reach;
        fn costs() -> Costs;
        fn set_copy_style(style: u8);
        fn is_busy() -> bool;
        fn take_word_waiter(address: u64, len: usize) -> bool;
    }

    /// See [`Channel::send`].
    #[inline(always)]
    pub fn send(&mut self, header: Header, body: Source<'_>) -> bool {
        // The vtable takes a header by its address. This keeps ours in registers.
        #[inline(never)]
        fn send(
            channel: &mut dyn Channel,
            tag: u16,
            acknowledged: u16,
            words: (u64, u64),
            last: u64,
            body: Source<'_>,
        ) -> bool {
            channel.send(Header { tag, acknowledged, words: [words.0, words.1, last] }, body)
        }
        let Header { tag, acknowledged, words: [first, second, last] } = header;
        match &mut self.0 {
            Inner::Shm(channel) => channel.send(header, body),
            Inner::Other(channel) => {
                send(rarely(&mut **channel), tag, acknowledged, (first, second), last, body)
            }
        }
    }

    /// See [`Channel::with_mapped`].
    #[expect(clippy::redundant_closure, reason = "`act` alone gets a shim that is not inlined")]
    #[inline(always)]
    pub fn with_mapped(
        &mut self,
        remote: Remote,
        len: usize,
        right: Right,
        act: impl Fn(Destination<'_>),
    ) -> Result<bool, Refusal> {
        match &mut self.0 {
            Inner::Shm(channel) => channel.with_pool(
                remote,
                len,
                #[inline(always)]
                move |there| act(there),
            ),
            // The vtable takes it by its address. Moving it here keeps it in registers above.
            Inner::Other(channel) => channel.with_mapped(remote, len, right, &mut { act }),
        }
    }
}

impl Deref for AnyChannel {
    type Target = dyn Channel;

    fn deref(&self) -> &Self::Target {
        match &self.0 {
            Inner::Shm(channel) => &**channel,
            Inner::Other(channel) => &**channel,
        }
    }
}

impl DerefMut for AnyChannel {
    fn deref_mut(&mut self) -> &mut Self::Target {
        match &mut self.0 {
            Inner::Shm(channel) => &mut **channel,
            Inner::Other(channel) => &mut **channel,
        }
    }
}
