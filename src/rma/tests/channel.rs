//! A simulated channel, which can have any of the abilities of the real ones.
//!
//! Nothing moves until the test calls [`Wire::step`], so each run can be repeated from its seed.

use std::collections::VecDeque;
use std::sync::Arc;

use fastrand::Rng;
use parking_lot::Mutex;

use super::{Memory, Wire};
use crate::error::{Fault, Refusal};
use crate::memory::{Key, Remote, Right};
use crate::sys::bytes::{Destination, Source};
use crate::transport::{
    AnyChannel, Capabilities, Channel, Frame, Header, LAST_WORD, Local, Reach, TransferEnd,
    next_piece,
};

pub const FRAME_LEN: usize = 32;

/// What a simulated channel can do.
#[derive(Clone, Copy)]
pub struct Abilities {
    pub capabilities: Capabilities,
    /// How many frames, and how many direct transfers, it has room for.
    pub depth: usize,
    pub reach: Reach,
    /// It now and then hands a direct transfer or a mapped access back.
    pub declines: bool,
}

impl Abilities {
    pub const FRAMES: Self = Self {
        capabilities: Capabilities::frames_only(c"simulated", FRAME_LEN),
        depth: 4,
        reach: Reach::Frames,
        declines: false,
    };
}

enum Body {
    Copied(Vec<u8>),
    /// It is read only when it leaves, so a completion that comes too early shows.
    InPlace(Source<'static>),
}

/// What one end has sent.
#[derive(Default)]
struct Direction {
    /// Each with the count of the transfers that were posted before it.
    unsent: VecDeque<(Header, Body, u64)>,
    arrived: VecDeque<(Header, Vec<u8>)>,
    frames_sent: u64,
    frames_taken: u64,
    /// With the count of the frames that were sent before it.
    side_acknowledgement: Option<(u16, u64)>,
    transfers: VecDeque<(Local, Remote)>,
    transfers_posted: u64,
    ends: VecDeque<TransferEnd>,
}

/// Both directions, by the index of their sender.
pub struct Network {
    abilities: Abilities,
    memories: [Memory; 2],
    directions: [Direction; 2],
    random: Rng,
}

impl Network {
    pub fn new(abilities: Abilities, memories: [Memory; 2], seed: u64) -> Arc<Mutex<Self>> {
        let (directions, random) = (Default::default(), Rng::with_seed(seed));
        Arc::new(Mutex::new(Self { abilities, memories, directions, random }))
    }

    fn move_frame(&mut self, side: usize) -> bool {
        let ours = &mut self.directions[side];
        let landed = ours.transfers_posted - ours.transfers.len() as u64;
        let is_ordered = self.abilities.capabilities.orders_frames_after_writes;
        let next = ours.unsent.pop_front_if(|(.., ahead)| !is_ordered || *ahead <= landed);
        let Some((header, body, _)) = next else { return false };
        ours.arrived.push_back(match body {
            Body::Copied(bytes) => (header, bytes),
            Body::InPlace(bytes) => (header, bytes.to_vec()),
        });
        true
    }

    fn move_transfer(&mut self, side: usize) -> bool {
        let ours = &mut self.directions[side];
        let is_declined = |end: &TransferEnd| matches!(end, TransferEnd::Declined(_));
        if ours.ends.iter().any(is_declined) {
            return false;
        }
        let Some((local, remote)) = ours.transfers.pop_front() else { return false };
        let len = local.bytes().len();
        let end = self.memories[1 - side].at(remote, len).map(|there| {
            let declines = self.abilities.declines && self.random.u8(..4) == 0;
            let done =
                if declines { self.random.usize(..=len.saturating_sub(LAST_WORD)) } else { len };
            match local.part(0, done) {
                Local::Put(source) => there.part(0, done).copy_from(source),
                Local::Get(into) => into.copy_from(there.part(0, done).as_source()),
            }
            if declines { TransferEnd::Declined(done) } else { TransferEnd::Landed }
        });
        ours.ends.push_back(end.unwrap_or_else(TransferEnd::Refused));
        true
    }
}

impl Wire for Arc<Mutex<Network>> {
    fn step(&self, side: usize) -> bool {
        let network = &mut *self.lock();
        let is_frame_first = network.random.bool();
        (is_frame_first && network.move_frame(side))
            || network.move_transfer(side)
            || network.move_frame(side)
    }

    fn take_signal(&self, side: usize) -> bool {
        let directions = &self.lock().directions;
        !(directions[1 - side].arrived.is_empty() && directions[side].ends.is_empty())
    }

    fn reconnect(&self) -> [AnyChannel; 2] {
        self.lock().directions = Default::default();
        [0, 1].map(|side| AnyChannel::new(Simulated::new(self, side)))
    }
}

/// One end of a [`Network`].
pub struct Simulated {
    network: Arc<Mutex<Network>>,
    abilities: Abilities,
    side: usize,
    /// A copy of the oldest frame that has arrived, and the range of its current piece.
    current: Option<(Header, Vec<u8>)>,
    offset: usize,
    piece: Option<usize>,
}

impl Simulated {
    pub fn new(network: &Arc<Mutex<Network>>, side: usize) -> Self {
        let abilities = network.lock().abilities;
        Self { network: network.clone(), abilities, side, current: None, offset: 0, piece: None }
    }

    fn enqueue(&mut self, header: Header, body: Body) -> bool {
        let ours = &mut self.network.lock().directions[self.side];
        let has_room = ours.unsent.len() + ours.arrived.len() < self.abilities.depth;
        if has_room {
            ours.unsent.push_back((header, body, ours.transfers_posted));
            ours.frames_sent += 1;
        }
        has_room
    }
}

impl Drop for Simulated {
    /// Nothing that it was given moves any more.
    fn drop(&mut self) {
        let ours = &mut self.network.lock().directions[self.side];
        ours.transfers.clear();
        ours.unsent.clear();
    }
}

impl Channel for Simulated {
    fn capabilities(&self) -> Capabilities {
        self.abilities.capabilities
    }

    fn send(&mut self, header: Header, body: Source<'_>) -> bool {
        assert!(body.len() <= self.capabilities().copied_len);
        self.enqueue(header, Body::Copied(body.to_vec()))
    }

    fn send_in_place(&mut self, header: Header, body: Source<'static>) -> bool {
        assert!(body.len() <= self.capabilities().in_place_len);
        self.enqueue(header, Body::InPlace(body))
    }

    fn send_filled(&mut self, header: Header, len: usize, fill: &dyn Fn(Destination<'_>)) -> bool {
        let mut body = vec![0; len];
        fill((&mut body[..]).into());
        self.send(header, body[..].into())
    }

    fn send_parts(&mut self, header: Header, parts: &[Source<'_>]) -> bool {
        self.send(header, Vec::from_iter(parts.iter().flat_map(|it| it.to_vec()))[..].into())
    }

    fn frames_in_use(&self) -> u64 {
        let unsent = &self.network.lock().directions[self.side].unsent;
        unsent.iter().skip_while(|(_, body, _)| matches!(body, Body::Copied(_))).count() as u64
    }

    fn receive(&mut self) -> Result<Option<Frame<'_>>, Fault> {
        let network = &mut *self.network.lock();
        if self.current.is_none() {
            self.current = network.directions[1 - self.side].arrived.front().cloned();
        }
        let Some((header, body)) = &self.current else { return Ok(None) };
        let (offset, rest) = (self.offset, body.len() - self.offset);
        let len = *self.piece.get_or_insert_with(|| match body.len() {
            len if len <= self.abilities.capabilities.frame_len => rest,
            _ => next_piece(rest, network.random.usize(LAST_WORD..2 * FRAME_LEN)),
        });
        let body = body[offset..][..len].into();
        Ok(Some(Frame { header: *header, body, offset, missing: rest - len }))
    }

    fn advance(&mut self) {
        self.offset += self.piece.take().expect("a frame has been received");
        if self.current.take_if(|(_, body)| body.len() == self.offset).is_some() {
            let theirs = &mut self.network.lock().directions[1 - self.side];
            theirs.arrived.pop_front();
            theirs.frames_taken += 1;
            self.offset = 0;
        }
    }

    fn receive_in_place(&mut self, into: &[Destination<'_>]) -> Result<usize, Refusal> {
        let (_, body) = self.current.as_ref().expect("a frame has more to come");
        let total =
            self.network.lock().random.usize(..=into.iter().map(|it| it.len()).sum::<usize>());
        let end = self.offset + total;
        for part in into {
            let len = part.len().min(end - self.offset);
            part.part(0, len).copy_from(body[self.offset..][..len].into());
            self.offset += len;
        }
        Ok(total)
    }

    fn look_ahead(&mut self, visit: &mut dyn FnMut(Frame<'_>) -> bool) {
        let arrived = &self.network.lock().directions[1 - self.side].arrived;
        // A frame that has been shown whole must not be received in pieces.
        let frame_len = self.abilities.capabilities.frame_len;
        let mut whole = arrived.iter().take_while(|(_, body)| body.len() <= frame_len);
        whole.all(|(header, body)| visit(Frame::whole(*header, body[..].into())));
    }

    fn expects_more(&self) -> bool {
        false
    }

    fn release(&mut self, acknowledged: u16, _: bool) {
        if self.capabilities().has_side_acknowledgements {
            let ours = &mut self.network.lock().directions[self.side];
            ours.side_acknowledgement = Some((acknowledged, ours.frames_sent));
        }
    }

    fn acknowledged(&mut self) -> Option<u16> {
        let theirs = &self.network.lock().directions[1 - self.side];
        let (count, frames_before) = theirs.side_acknowledgement?;
        (frames_before <= theirs.frames_taken).then_some(count)
    }

    fn take_word_waiter(&mut self, _: u64, _: usize) -> bool {
        self.capabilities().has_side_acknowledgements
    }

    fn reach(&self, _: Key) -> Reach {
        self.abilities.reach
    }

    fn with_mapped(
        &mut self,
        remote: Remote,
        len: usize,
        _: Right,
        act: &mut dyn FnMut(Destination<'_>),
    ) -> Result<bool, Refusal> {
        let network = &mut *self.network.lock();
        let there = network.memories[1 - self.side].at(remote, len)?;
        let is_mapped = !self.abilities.declines || network.random.u8(..4) > 0;
        is_mapped.then(|| act(there));
        Ok(is_mapped)
    }

    fn post_transfer(&mut self, local: Local, remote: Remote, _: bool) -> Result<bool, Refusal> {
        let network = &mut *self.network.lock();
        if self.capabilities().orders_frames_after_writes {
            // A frame may follow at once, so this is the last moment to refuse.
            network.memories[1 - self.side].at(remote, local.bytes().len())?;
        }
        let ours = &mut network.directions[self.side];
        let has_room = ours.transfers.len() + ours.ends.len() < self.abilities.depth;
        if has_room {
            ours.transfers.push_back((local, remote));
            ours.transfers_posted += 1;
        }
        Ok(has_room)
    }

    fn next_transfer_end(&mut self) -> Option<TransferEnd> {
        let ours = &mut self.network.lock().directions[self.side];
        let end = ours.ends.pop_front()?;
        if let TransferEnd::Declined(_) = end {
            ours.transfers.clear();
        }
        Some(end)
    }
}
