//! Channels within one process: that of a worker to itself, and pairs for tests.
//!
//! They are the least that a transport can be, and a model for writing a new one.

use std::collections::VecDeque;

use super::{Capabilities, Channel, Frame, Header, Reach};
use crate::error::{Fault, Refusal};
use crate::memory::{Key, Registry, Remote, Right};
use crate::sys::bytes::{Destination, Source};
use crate::sys::sync::prefetch;

/// Reaches this process's own memory in place, and keeps frames until it is polled.
pub struct Loopback {
    registry: &'static Registry,
    frames: VecDeque<(Header, Vec<u8>)>,
}

impl Loopback {
    /// The most frames that wait. Further operations wait in the link, which can refuse them.
    const DEPTH: usize = 16;

    /// A channel to the memory in `registry`.
    pub fn new(registry: &'static Registry) -> Self {
        Self { registry, frames: VecDeque::new() }
    }
}

impl Channel for Loopback {
    fn capabilities(&self) -> Capabilities {
        Capabilities { is_loopback: true, ..Capabilities::frames_only(c"self", 16 << 10) }
    }

    fn send(&mut self, header: Header, body: Source<'_>) -> bool {
        let has_room = self.frames.len() < Self::DEPTH;
        self.frames.extend(has_room.then(|| (header, body.to_vec())));
        has_room
    }

    fn receive(&mut self) -> Result<Option<Frame<'_>>, Fault> {
        Ok(self.frames.front().map(|(header, body)| Frame::whole(*header, body[..].into())))
    }

    fn advance(&mut self) {
        self.frames.pop_front();
    }

    fn is_busy(&self) -> bool {
        !self.frames.is_empty()
    }

    fn reach(&self, _: Key) -> Reach {
        Reach::Mapped
    }

    fn with_mapped(
        &mut self,
        Remote { address, key }: Remote,
        len: usize,
        right: Right,
        act: &mut dyn FnMut(Destination<'_>),
    ) -> Result<bool, Refusal> {
        // Opening is an atomic instruction, which would hold this cache miss back.
        prefetch(address as usize);
        let region = self.registry.open(key.fingerprint(), address, len as u64)?;
        match right {
            Right::Read => {
                region.source(address, len).map(|_| act(region.unchecked(address, len)))?
            }
            Right::Write | Right::Update => region.destination(address, len).map(act)?,
        }
        Ok(true)
    }

    fn with_mapped_extent(
        &mut self,
        Remote { address, key }: Remote,
        len: usize,
        act: &mut dyn FnMut(Destination<'_>),
    ) -> Result<bool, Refusal> {
        act(self.registry.open(key.fingerprint(), address, len as u64)?.unchecked(address, len));
        Ok(true)
    }
}

/// One end of a pair. Nothing wakes a sleeping peer, so both must keep polling.
#[cfg(any(test, fuzzing))]
pub struct Pipe {
    capabilities: Capabilities,
    outgoing: std::sync::mpsc::SyncSender<(Header, Vec<u8>)>,
    incoming: std::sync::mpsc::Receiver<(Header, Vec<u8>)>,
    current: Option<(Header, Vec<u8>)>,
}

#[cfg(any(test, fuzzing))]
impl Pipe {
    /// Two ends that each hold up to `depth` frames of up to `frame_len` bytes.
    pub fn pair(frame_len: usize, depth: usize) -> [Self; 2] {
        let capabilities = Capabilities::frames_only(c"memory", frame_len);
        let [there, back] = [(); 2].map(|()| std::sync::mpsc::sync_channel(depth));
        let end = |outgoing, incoming| Self { capabilities, outgoing, incoming, current: None };
        [end(there.0, back.1), end(back.0, there.1)]
    }
}

#[cfg(any(test, fuzzing))]
impl Channel for Pipe {
    fn capabilities(&self) -> Capabilities {
        self.capabilities
    }

    fn send(&mut self, header: Header, body: Source<'_>) -> bool {
        let is_sent = self.outgoing.try_send((header, body.to_vec())).is_ok();
        #[cfg(test)]
        crate::testing::panic_point(crate::testing::Layer::Transport);
        is_sent
    }

    fn receive(&mut self) -> Result<Option<Frame<'_>>, Fault> {
        if self.current.is_none() {
            self.current = match self.incoming.try_recv() {
                Err(std::sync::mpsc::TryRecvError::Disconnected) => return Err(Fault::Died),
                received => received.ok(),
            };
        }
        Ok(self.current.as_ref().map(|(header, body)| Frame::whole(*header, body[..].into())))
    }

    fn advance(&mut self) {
        self.current = None;
    }

    fn is_busy(&self) -> bool {
        true
    }
}
