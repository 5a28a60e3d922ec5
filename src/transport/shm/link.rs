//! One end of a connection over shared memory.

use std::ffi::CStr;
use std::sync::Arc;

use super::Shm;
use super::channel::Channel;
use super::incoming::Incoming;
use super::outgoing::Outgoing;
use crate::error::{Fault, Refusal};
use crate::memory::Remote;
use crate::settings::TransportKind;
use crate::sys::bytes::{Destination, Source};
use crate::transport::{Admission, AnyTripwire, Link, Operation, Record, Sink};

/// The two directions of a pair's rings, as one rank uses them.
#[repr(align(128))]
pub struct ShmLink {
    shm: Arc<Shm>,
    channel: Arc<Channel>,
    outgoing: Outgoing,
    incoming: Incoming,
}

impl ShmLink {
    /// The longest put that shares a cell with its header.
    pub const SHORT: usize = super::ring::INLINE;

    pub(super) fn new(shm: Arc<Shm>, channel: Arc<Channel>) -> Self {
        Self { shm, channel, outgoing: Outgoing::default(), incoming: Incoming::default() }
    }

    /// Writes a packed put of up to [`SHORT`](Self::SHORT) bytes with a quick record, or does
    /// nothing for any reason. [`announce`](Self::announce) must follow.
    #[inline(always)]
    pub fn try_write_short(&mut self, data: Source<'_>, to: Remote, word: u64) -> bool {
        self.outgoing.try_write_short(&self.channel, data, to, word)
    }

    /// Writes a record of up to [`SHORT`](Self::SHORT) bytes, or does nothing for any reason.
    #[inline(always)]
    pub fn try_send(&mut self, record: Record<'_>) -> bool {
        self.outgoing.try_send(&self.channel, record)
    }

    /// Has `read` take the body of the next record, if that has this `kind` and `word`. It may do
    /// nothing for any reason.
    #[inline(always)]
    pub fn try_receive_record<T>(
        &mut self,
        kind: u8,
        word: u64,
        read: impl FnOnce(Source<'_>) -> T,
    ) -> Option<T> {
        self.outgoing.prepare_answer(&self.channel, 0);
        let value = self.incoming.try_receive_record(&self.channel, (kind, word), read)?;
        self.note_arrival();
        Some(value)
    }

    /// Makes sure that the peer notices what was written.
    #[inline(always)]
    pub fn announce(&self) {
        self.channel.announce();
    }

    /// Tells a conversation from a stream, which each half treats differently.
    #[inline(always)]
    fn note_arrival(&mut self) {
        if self.outgoing.end_burst() {
            self.incoming.pacing.end_run();
        }
    }
}

impl Link for ShmLink {
    fn submit(&mut self, operation: &Operation<'_>) -> Result<Admission, Refusal> {
        self.outgoing.submit(&self.channel, operation)
    }

    #[inline(always)]
    fn try_put(&mut self, data: Source<'static>, to: Remote, word: u64, packed: bool) -> Admission {
        self.outgoing.try_put(&self.channel, data, to, word, packed)
    }

    #[inline(always)]
    fn try_receive(&mut self) -> Option<u64> {
        let on_short_frame = |len| self.outgoing.prepare_answer(&self.channel, len);
        let word = self.incoming.try_receive(&self.channel, self.shm.registry, on_short_frame)?;
        self.note_arrival();
        Some(word)
    }

    fn maps(&self, remote: Remote) -> bool {
        self.outgoing.window.may_show(&self.channel, remote)
    }

    fn try_mapped(
        &mut self,
        remote: Remote,
        len: usize,
        act: &mut dyn FnMut(Destination<'_>),
    ) -> Result<(), Refusal> {
        self.outgoing.try_mapped(&self.channel, remote, len, act)
    }

    #[inline(always)]
    fn poll(&mut self, sink: &mut dyn Sink) -> Result<bool, Fault> {
        let sent = self.outgoing.poll(&self.channel, sink)?;
        let received = self.incoming.poll(&self.channel, &self.shm, sink)?;
        if received {
            self.note_arrival();
        }
        Ok(sent || received)
    }

    fn apply_arrivals(&mut self) {
        self.incoming.apply_ahead(&self.channel, self.shm.registry);
    }

    #[inline(always)]
    fn is_busy(&self) -> bool {
        self.outgoing.is_busy() || self.incoming.is_busy()
    }

    fn set_watched(&mut self, watched: bool) {
        self.channel.ours.flags.watch.set(watched);
        if !watched {
            self.outgoing.rest(&self.channel);
        }
    }

    fn tripwire(&self) -> Option<AnyTripwire> {
        Some(AnyTripwire::Shm(self.channel.clone()))
    }

    fn name(&self) -> &'static CStr {
        TransportKind::Shm.c_name()
    }
}

impl Drop for ShmLink {
    fn drop(&mut self) {
        // SAFETY: this is the link.
        unsafe { self.channel.end() };
    }
}
