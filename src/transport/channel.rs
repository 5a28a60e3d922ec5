//! What a transport must implement for each peer, and what it may.

use std::ffi::CStr;
use std::time::Duration;

use zerocopy::little_endian::{U16, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout, Unaligned};

use crate::error::{Fault, PinFailure, Refusal};
use crate::memory::{Extent, Key, MemoryWindow, Permission, Remote, Right, accessible};
use crate::sys::bytes::{Destination, Source};

/// The length of the end of a put, which must land after all the rest.
pub const LAST_WORD: usize = size_of::<u64>();

/// The most ranges that a body is [sent from](Channel::send_parts), or
/// [received into](Channel::receive_in_place), at once.
pub const MOST_BODY_PARTS: usize = crate::sys::stream::MOST_PARTS - 1;

/// What a peer has done that asks for a [pull](Channel::pull) where there are none.
pub const NO_PULLS: Fault = Fault::Protocol("it asks us to read its memory");

/// How many of the `rest` of a transfer's bytes go in its next piece, which holds at `most` so
/// many. The last word is never divided between two pieces.
#[inline(always)]
pub fn next_piece(rest: usize, most: usize) -> usize {
    if rest <= most { rest } else { most.min(rest - LAST_WORD) }
}

/// The fixed part of a frame. A channel carries it without reading it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Header {
    /// Below [`FIRST_OWN_TAG`](Self::FIRST_OWN_TAG).
    pub tag: u16,
    /// The low bits of how many frames the sender has taken from the receiver.
    pub acknowledged: u16,
    /// Their meaning depends on the tag.
    pub words: [u64; 3],
}

impl Header {
    /// A channel may mark frames of its own with this tag, and with the one above it.
    pub const FIRST_OWN_TAG: u16 = u16::MAX - 1;
}

/// A [`Header`] as it crosses a network.
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
#[repr(C)]
pub struct WireHeader(U16, U16, [U64; 3]);

impl From<Header> for WireHeader {
    #[inline]
    fn from(Header { tag, acknowledged, words }: Header) -> Self {
        Self(tag.into(), acknowledged.into(), words.map(U64::new))
    }
}

impl From<WireHeader> for Header {
    #[inline]
    fn from(WireHeader(tag, acknowledged, words): WireHeader) -> Self {
        Self { tag: tag.get(), acknowledged: acknowledged.get(), words: words.map(U64::get) }
    }
}

/// A frame that has arrived, or a piece of one.
///
/// Only a body that is longer than [`Capabilities::frame_len`] may come in pieces. The last piece
/// then has at least the last word.
#[derive(Clone, Copy)]
pub struct Frame<'a> {
    /// The same in every piece.
    pub header: Header,
    /// The peer may be able to change these bytes at any time.
    pub body: Source<'a>,
    /// How many bytes of the body came before this piece.
    pub offset: usize,
    /// How many are still to come after it.
    pub missing: usize,
}

impl<'a> Frame<'a> {
    /// A frame that is in one piece.
    #[inline(always)]
    pub fn whole(header: Header, body: Source<'a>) -> Self {
        Self { header, body, offset: 0, missing: 0 }
    }
}

/// What a channel can do, and the sizes that suit it.
#[derive(Clone, Copy, Debug)]
pub struct Capabilities {
    /// The name that `photon_peer_transport` gives.
    pub name: &'static CStr,
    /// The longest body that is sure to arrive in one piece.
    pub frame_len: usize,
    /// The longest body that [`Channel::send`] takes.
    pub copied_len: usize,
    /// The longest body that [`Channel::send_in_place`] takes.
    pub in_place_len: usize,
    /// The receiver can copy one frame out while the sender copies the next in, so it pays to cut
    /// a transfer into fragments that are not shorter than this.
    pub overlap_len: Option<usize>,
    /// In how many [styles](Channel::set_copy_style) it can copy a body.
    pub copy_styles: u8,
    /// The style for a stream of pieces that is far longer than its buffers.
    pub long_stream_style: u8,
    /// It has [`Channel::send_filled`].
    pub fills_frames: bool,
    /// Scattered pieces of this length are quicker [sent](Channel::send_parts) and
    /// [received](Channel::receive_in_place) where they lie than packed.
    pub shortest_unpacked_piece: usize,
    /// Scattered pieces of this length are quicker as a direct transfer each than in frames.
    pub shortest_direct_piece: usize,
    /// The most frames that may be unacknowledged.
    pub window: u16,
    /// Acknowledgements come through [`Channel::acknowledged`], and need no frames.
    pub has_side_acknowledgements: bool,
    /// A frame that is sent after a direct write arrives after its data, or not at all.
    pub orders_frames_after_writes: bool,
    /// The longest write that [`Channel::post_copied_write`] takes.
    pub copied_write_len: usize,
    /// It can fail while both ends live, and wire-up will then make another.
    pub is_replaceable: bool,
    /// [`Channel::receive`] and [`Channel::advance`] may call the allocator.
    pub allocates_to_receive: bool,
    /// An adapter carries its work out, with no help from our processor.
    pub is_offloaded: bool,
    /// The peer is this very worker, so that mapping is always quicker than a frame.
    pub is_loopback: bool,
}

impl Capabilities {
    /// The largest window that the 16 bits of [`Header::acknowledged`] allow.
    pub const LARGEST_WINDOW: u16 = 1 << 14;

    /// Those of a channel that carries frames of up to `frame_len` bytes, and does nothing else.
    pub const fn frames_only(name: &'static CStr, frame_len: usize) -> Self {
        Self {
            name,
            frame_len,
            copied_len: frame_len,
            in_place_len: frame_len,
            overlap_len: None,
            copy_styles: 1,
            long_stream_style: 0,
            fills_frames: false,
            shortest_unpacked_piece: usize::MAX,
            shortest_direct_piece: usize::MAX,
            window: Self::LARGEST_WINDOW,
            has_side_acknowledgements: false,
            orders_frames_after_writes: false,
            copied_write_len: 0,
            is_replaceable: false,
            allocates_to_receive: false,
            is_offloaded: false,
            is_loopback: false,
        }
    }
}

/// The most direct way in which a channel reaches some memory of the peer's.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Reach {
    /// Only by frames, which the peer's processor applies.
    Frames,
    /// By [`Channel::post_transfer`].
    Direct,
    /// By [`Channel::with_mapped`].
    Mapped,
}

/// What a direct transfer costs at present, compared with frames.
#[derive(Clone, Copy, Debug, Default)]
pub struct Costs {
    /// It takes a system call, where a frame does not.
    pub has_direct_setup: bool,
    /// The peer's application is polling, so it would apply a frame at once.
    pub is_peer_polling: bool,
    /// The peer can [pull](Channel::pull) from our memory.
    pub can_peer_pull: bool,
}

/// Our end of a transfer. The application keeps it valid until the transfer is reported.
#[derive(Clone, Copy, Debug)]
pub enum Local {
    /// The source of a put.
    Put(Source<'static>),
    /// The destination of a get.
    Get(Destination<'static>),
}

impl Local {
    /// The bytes, whichever way they go.
    #[inline(always)]
    pub fn bytes(self) -> Source<'static> {
        match self {
            Self::Put(source) => source,
            Self::Get(destination) => destination.as_source(),
        }
    }

    /// Fails unless the processor can make this use of every page. The kernel and adapters check
    /// for themselves.
    #[inline(always)]
    pub fn check_pages(self) -> Result<(), Refusal> {
        match self {
            Self::Put(source) => accessible::check_read(source),
            Self::Get(destination) => accessible::check_write(destination),
        }
    }

    /// The `len` bytes from `offset` on.
    #[inline]
    pub fn part(self, offset: usize, len: usize) -> Self {
        match self {
            Self::Put(source) => Self::Put(source.part(offset, len)),
            Self::Get(destination) => Self::Get(destination.part(offset, len)),
        }
    }
}

/// How a direct transfer has ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum TransferEnd {
    /// All its bytes have landed.
    Landed,
    /// The access was not allowed.
    Refused(Refusal),
    /// So many bytes have landed, and the rest must go by frames. The channel has forgotten the
    /// transfers that were posted after this one, none of which had begun.
    Declined(usize),
}

/// One end of a connection. One thread at a time uses it, and no method waits for the peer.
///
/// The first four methods are all that a transport needs. Once a channel has been dropped, it
/// touches none of the application's memory. A method that adapters implement must also be passed on
/// by the channel of [`rails`](super::rails).
pub trait Channel: Send {
    /// They never change.
    fn capabilities(&self) -> Capabilities;

    /// Takes a copy of a frame, and says whether there was room for it. It need not leave before
    /// the next [`flush`](Self::flush).
    fn send(&mut self, header: Header, body: Source<'_>) -> bool;

    /// The next frame, again and again until [`advance`](Self::advance). An error ends the
    /// connection, and comes only after all the frames that did arrive.
    ///
    /// It may give nothing although more has arrived, to let other peers have their turn. The
    /// signal or [`is_busy`](Self::is_busy) then shows that.
    fn receive(&mut self) -> Result<Option<Frame<'_>>, Fault>;

    /// Moves past what [`receive`](Self::receive) gave.
    fn advance(&mut self);

    // Polling

    /// Begins a poll: does a bounded amount of the channel's own work, and says whether there was
    /// any. `is_signalled` says whether the signal had been raised.
    fn progress(&mut self, _is_signalled: bool) -> bool {
        false
    }

    /// Whether it has unfinished work, and so wants polling whatever its signal says.
    fn is_busy(&self) -> bool {
        false
    }

    /// Says whether somebody keeps looking at the signal. While nobody does, as at first, an
    /// arrival must also show in [`Transport::poll`](super::Transport::poll) or the poll set. One
    /// that races with a change may show only in the signal, which is looked at again after
    /// [`GRACE`](crate::sys::sync::GRACE).
    fn set_watched(&mut self, _watched: bool) {}

    /// The addresses of the two ends, for a message, if they are not those of a socket.
    fn path(&self) -> Option<String> {
        None
    }

    // Sending

    /// [`send`](Self::send) for a body that stays valid until the peer has acknowledged the frame.
    fn send_in_place(&mut self, header: Header, body: Source<'static>) -> bool {
        self.send(header, body)
    }

    /// [`send`](Self::send) for a body of `len` bytes, which `fill` writes straight into the frame.
    fn send_filled(&mut self, _: Header, _len: usize, _fill: &dyn Fn(Destination<'_>)) -> bool {
        false
    }

    /// [`send`](Self::send) for a long body that lies in up to [`MOST_BODY_PARTS`] places.
    fn send_parts(&mut self, _: Header, _: &[Source<'_>]) -> bool {
        false
    }

    /// Chooses how it copies bodies from now on. The styles differ only in speed, and it takes a
    /// trial to tell which is quickest.
    fn set_copy_style(&mut self, _style: u8) {}

    /// How many of the latest frames it has yet to finish reading in place.
    fn frames_in_use(&self) -> u64 {
        0
    }

    /// Starts what it has been given on its way. If it `may_batch`, it may instead hold that back
    /// until the next poll, in the hope of more. Says whether that has left it [busy](Self::is_busy).
    fn flush(&mut self, _may_batch: bool) -> bool {
        self.is_busy()
    }

    /// How many of the latest frames an adapter's channel is holding back. Programs expect an adapter
    /// to have what they have seen complete, so these are flushed before any is reported.
    fn held_frames(&self) -> u32 {
        0
    }

    /// At most how many of the latest frames would be lost if this process ended now. Asking makes
    /// the channel find out, if it can.
    fn undelivered(&mut self) -> u64 {
        0
    }

    // Receiving

    /// Ends a batch of frames, and lets the peer reuse their room. A channel with side
    /// acknowledgements also passes the count on, and wakes the peer if that `is_awaited`.
    fn release(&mut self, _acknowledged: u16, _is_awaited: bool) {}

    /// The count that the peer last gave to [`release`](Self::release), unless a frame that it had
    /// sent before is still unread.
    fn acknowledged(&mut self) -> Option<u16> {
        None
    }

    /// Whether it is worth looking for another frame before the latest has been reported.
    fn expects_more(&self) -> bool {
        true
    }

    /// Receives missing bytes of the current frame straight `into` their places, of which there are
    /// at most [`MOST_BODY_PARTS`], and says how many.
    fn receive_in_place(&mut self, _into: &[Destination<'_>]) -> Result<usize, Refusal> {
        Ok(0)
    }

    /// Reads the source of the current frame's put from an `address` of the peer's, and says whether
    /// it is all `into` its place. If not, it is asked again at a later poll. With no bytes to read,
    /// it gives up what it has begun of that put.
    fn pull(
        &mut self,
        _into: Destination<'_>,
        _address: u64,
    ) -> Result<Result<bool, Refusal>, Fault> {
        Err(NO_PULLS)
    }

    /// Shows `visit` the whole frames that have arrived, until it gives false, and takes none of
    /// them. An allocator's hook may call this, so it must not allocate.
    fn look_ahead(&mut self, _visit: &mut dyn FnMut(Frame<'_>) -> bool) {}

    // Access to the peer's memory without its help

    /// Fails if it is known already that the peer would refuse an access of `len` bytes. Otherwise it
    /// gives a range around them of which the same can be said.
    fn check(&self, _address: u64, _: Key, _len: usize) -> Result<Extent, Refusal> {
        Ok(Extent::ALL)
    }

    /// How it can reach the memory of a key.
    fn reach(&self, _: Key) -> Reach {
        Reach::Frames
    }

    /// What a direct transfer costs.
    fn costs(&mut self) -> Costs {
        Costs::default()
    }

    /// For how long our processor has done direct transfers with hardly a pause, up to now.
    fn time_in_direct_burst(&self) -> Duration {
        Duration::ZERO
    }

    /// Has `act` use `len` bytes of mapped memory in place. Says whether it did: mapping can fail,
    /// after which [`reach`](Self::reach) gives another way.
    fn with_mapped(
        &mut self,
        _: Remote,
        _len: usize,
        _: Right,
        _act: &mut dyn FnMut(Destination<'_>),
    ) -> Result<bool, Refusal> {
        Ok(false)
    }

    /// [`with_mapped`](Self::with_mapped) for a caller that uses only parts of the range. If that is
    /// this process's own memory, the caller checks the pages of those.
    fn with_mapped_extent(
        &mut self,
        remote: Remote,
        len: usize,
        act: &mut dyn FnMut(Destination<'_>),
    ) -> Result<bool, Refusal> {
        self.with_mapped(remote, len, Right::Update, act)
    }

    /// An atomic has just changed `len` bytes at `address` through a mapping. Says whether a thread of
    /// the peer's may be asleep until they change. If so the caller must wake it, and no other is told.
    fn take_word_waiter(&mut self, _address: u64, _len: usize) -> bool {
        false
    }

    /// Starts a direct transfer, and says whether there was room for it.
    ///
    /// Transfers take effect and end in order. The last word of a put lands last, except that if a
    /// frame `is_announcing` a put, its bytes may land in any order, and before those of earlier puts
    /// to other places.
    fn post_transfer(
        &mut self,
        _: Local,
        _: Remote,
        _is_announcing: bool,
    ) -> Result<bool, Refusal> {
        Ok(false)
    }

    /// Whether the puts that are posted from now on end only once their data is in the peer's
    /// memory. Otherwise one may end when the peer's adapter has it, which is enough for all that
    /// follows through the same adapter.
    fn set_confirms_puts(&mut self, _: bool) {}

    /// [`post_transfer`](Self::post_transfer) for a put that a frame announces, and whose bytes are
    /// valid only during this call.
    fn post_copied_write(&mut self, _: Source<'_>, _: Remote) -> bool {
        false
    }

    /// Writes to the peer's memory with our own processor, in no set order, and says whether it could.
    fn write_now(&mut self, _: Source<'_>, _: Remote) -> Result<bool, Refusal> {
        Ok(false)
    }

    /// Takes the end of the oldest direct transfer, if it has ended.
    fn next_transfer_end(&mut self) -> Option<TransferEnd> {
        None
    }

    /// Has the direct gets that are under way write as little more as possible, and still end.
    fn abandon_gets(&mut self) {}

    /// Lets this one peer reach `extent` directly, if the device can confine a key to it. The key
    /// works once the channel is no longer [binding](Self::is_binding), and no other may be made
    /// until then.
    fn bind_window(
        &mut self,
        _: Extent,
        _: Permission,
    ) -> Option<Result<MemoryWindow, PinFailure>> {
        None
    }

    /// On a channel that binds windows, only keys with this id are for its adapter. Until this is
    /// called, none is.
    fn set_window_generation(&mut self, _id: u64) {}

    /// Whether the latest window has yet to take effect.
    fn is_binding(&self) -> bool {
        false
    }
}
