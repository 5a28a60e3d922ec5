//! A channel on one rail, and the keys by which that rail knows the peer's registrations.
//!
//! A program's key has room for only the home rail's. For any other, the lane asks the owner when
//! the key is first used, and the owner then pins the registration on that rail too.

use std::cell::Cell;
use std::sync::Arc;

use rustc_hash::FxHashMap;

use crate::error::Fault;
use crate::memory::{Extent, Key, RecentPins, Remote};
use crate::sys::bytes::Source;
use crate::transport::adapter::AdapterTransport;
use crate::transport::{AnyChannel, Header, Local};

/// Marks the frames of a lane's own. Their `acknowledged` says which of these two they are.
const OWN_TAG: u16 = u16::MAX;
/// Its first word is a key's fingerprint.
const QUESTION: u16 = 0;
/// Its words are those of a [`RailKey`].
const ANSWER: u16 = 1;

/// One question and one answer may be under way in each direction.
pub const OWN_FRAMES: u16 = 2;

/// Nothing says when a key has been released, so all are forgotten once there are so many.
const MOST_KEYS: usize = 4096;

/// How one rail knows a registration.
#[derive(Clone, Copy)]
pub struct RailKey {
    /// The adapter's key.
    pub key: u64,
    /// The whole registration.
    pub extent: Extent,
}

/// This rank's registrations, on one rail.
pub trait RailMemory: Send + Sync {
    /// Lets peers use the one whose key has this `fingerprint`, if it exists and can be pinned.
    fn expose(&self, fingerprint: u64) -> Option<RailKey>;

    /// Whether our end of a transfer is in one that is pinned, or now has been.
    fn has_pinned(&self, local: Local, recent: &mut RecentPins) -> bool;
}

impl RailMemory for AdapterTransport {
    fn expose(&self, fingerprint: u64) -> Option<RailKey> {
        let (pin, extent) = self.pin_of(fingerprint)?;
        Some(RailKey { key: pin.remote_key, extent })
    }

    fn has_pinned(&self, local: Local, recent: &mut RecentPins) -> bool {
        let extent = Extent::new(local.bytes().address() as u64, local.bytes().len() as u64);
        extent.is_ok_and(|it| {
            self.registered_pin(it, matches!(local, Local::Get(_)), recent).is_some()
        })
    }
}

pub struct Lane {
    pub channel: AnyChannel,
    memory: Arc<dyn RailMemory>,
    recent_pins: RecentPins,
    /// Whether each end is on its rank's home rail.
    pub is_home: bool,
    pub is_peer_home: bool,
    /// The peer's answers, by fingerprint.
    keys: FxHashMap<u64, Option<RailKey>>,
    /// What to ask for next, and what has been asked for.
    wanted: Cell<Option<u64>>,
    asked: Option<u64>,
    answer: Option<Header>,
}

impl Lane {
    pub fn new(
        channel: AnyChannel,
        memory: Arc<dyn RailMemory>,
        [is_home, is_peer_home]: [bool; 2],
    ) -> Self {
        let (recent_pins, keys, wanted, asked, answer) = Default::default();
        Self { channel, memory, recent_pins, is_home, is_peer_home, keys, wanted, asked, answer }
    }

    /// See [`RailMemory::has_pinned`].
    pub fn has_pinned(&mut self, local: Local) -> bool {
        self.memory.has_pinned(local, &mut self.recent_pins)
    }

    /// Stops using the rail.
    pub fn close(&mut self) {
        *self = Self::new(AnyChannel::disconnected(), self.memory.clone(), [false; 2]);
    }

    /// How the rail knows `key`. If that has yet to be asked, the next [`speak`](Self::speak) does.
    pub fn key(&self, key: Key) -> Option<RailKey> {
        let known = self.keys.get(&key.fingerprint());
        if known.is_none() && self.asked.is_none() {
            self.wanted.set(Some(key.fingerprint()));
        }
        *known?
    }

    /// `remote` under the rail's key, if that is known and covers `len` bytes there.
    pub fn translate(&self, remote: Remote, len: usize) -> Option<Remote> {
        let RailKey { key, extent } = self.key(remote.key)?;
        let is_covered =
            Extent::new(remote.address, len as u64).is_ok_and(|it| extent.contains(it));
        is_covered.then(|| Remote { key: remote.key.with_adapter_key(key), ..remote })
    }

    /// Sends the question and the answer that are due, if there is room.
    pub fn speak(&mut self) {
        let mut send = |header| {
            let is_sent = self.channel.send(header, Source::EMPTY);
            self.channel.flush(false);
            is_sent
        };
        self.answer.take_if(|answer| send(*answer));
        let question = |&mut key: &mut u64| send(own_frame(QUESTION, [key, 0, 0]));
        if self.asked.is_none() {
            self.asked = self.wanted.get_mut().take_if(question);
        }
    }

    /// Takes its own frames, as far as the next that is not one.
    pub fn listen(&mut self) -> Result<(), Fault> {
        while let Some(header) = self.channel.receive()?.map(|frame| frame.header)
            && is_own(header)
        {
            self.channel.advance();
            self.channel.release(0, false);
            let [first, start, end] = header.words;
            if header.acknowledged == QUESTION {
                let words = |RailKey { key, extent }| [key, extent.start, extent.end];
                let words = self.memory.expose(first).map_or([Key::UNPINNED, 0, 0], words);
                self.answer = Some(own_frame(ANSWER, words));
                self.speak();
            } else if let Some(asked) = self.asked.take() {
                if self.keys.len() >= MOST_KEYS || self.keys.try_reserve(1).is_err() {
                    self.keys.clear();
                }
                let key = RailKey { key: first, extent: Extent { start, end } };
                self.keys.insert(asked, (first != Key::UNPINNED).then_some(key));
            }
        }
        Ok(())
    }
}

pub fn is_own(header: Header) -> bool {
    header.tag == OWN_TAG
}

fn own_frame(kind: u16, words: [u64; 3]) -> Header {
    Header { tag: OWN_TAG, acknowledged: kind, words }
}
