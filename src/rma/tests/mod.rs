//! Two links over a simulated channel, stepped by hand.

#[cfg(not(miri))]
mod adapter;
mod channel;
mod examples;
#[cfg(not(miri))]
mod fast_link;
mod model;
mod pieces;
#[cfg(not(miri))]
mod rails;

use zerocopy::IntoBytes;

use self::channel::{Abilities, Network, Simulated};
use super::{Handler, Link, Operation, Received, Status, Token};
use crate::error::{Fault, Refusal};
use crate::memory::{Key, Region, Remote, Right};
use crate::sys::bytes::Destination;
use crate::transport::{AnyChannel, Capabilities};

/// Aligned bytes that live for ever, as those of a transfer must seem to.
fn leaked(len: usize) -> Destination<'static> {
    Destination::from(vec![0_u64; len.div_ceil(8)].leak().as_mut_bytes()).part(0, len)
}

/// What one end lets its peer use.
#[derive(Clone, Copy)]
struct Memory(Destination<'static>);

impl Memory {
    const LEN: usize = 256;
    const START: u64 = 0x1000;

    fn pair() -> [Self; 2] {
        [(); 2].map(|()| Self(leaked(Self::LEN)))
    }

    /// An adapter can use the first. The second always goes by frames there.
    fn keys() -> [Key; 2] {
        [1, Key::UNPINNED].map(|adapter_key| Key { id: 1, token: 0 }.with_adapter_key(adapter_key))
    }

    fn remote(offset: usize) -> Remote {
        Remote { address: Self::START + offset as u64, key: Self::keys()[0] }
    }

    fn open(self, fingerprint: u64, address: u64, len: u64) -> Result<Region, Refusal> {
        let region = Region::window(Self::START, self.0);
        match region.contains(address, len) {
            _ if !Self::keys().map(Key::fingerprint).contains(&fingerprint) => {
                Err(Refusal::StaleKey)
            }
            false => Err(Refusal::OutOfRange),
            true => Ok(region),
        }
    }

    fn at(self, remote: Remote, len: usize) -> Result<Destination<'static>, Refusal> {
        self.open(remote.key.fingerprint(), remote.address, len as u64)?;
        Ok(self.0.part((remote.address - Self::START) as usize, len))
    }

    fn read(self) -> Vec<u8> {
        self.0.as_source().to_vec()
    }
}

/// An operation's number. Each is a request of its own.
struct Number(usize);

impl Token for Number {
    fn request(&self) -> Option<u32> {
        Some(self.0 as u32)
    }
}

struct Delivery {
    word: u64,
    body: Vec<u8>,
    /// The receiver's memory at that moment.
    memory: Vec<u8>,
}

struct Completion {
    number: usize,
    outcome: Result<(), Fault>,
    /// The target's memory at that moment.
    memory: Vec<u8>,
    /// How many losses had been reported by then.
    losses: usize,
}

/// Notes all that a link reports.
struct Recorder {
    ours: Memory,
    theirs: Memory,
    is_out_of_memory: bool,
    takes_words: bool,
    deliveries: Vec<Delivery>,
    completions: Vec<Completion>,
    losses: Vec<Refusal>,
}

impl Recorder {
    fn check_memory(&self) -> Result<(), Fault> {
        if self.is_out_of_memory { Err(Fault::Exhausted) } else { Ok(()) }
    }

    fn outcomes(&self) -> Vec<(usize, Result<(), Fault>)> {
        self.completions.iter().map(|it| (it.number, it.outcome)).collect()
    }
}

impl Handler for Recorder {
    type Token = Number;

    fn open(&self, fingerprint: u64, address: u64, len: u64, _: Right) -> Result<Region, Refusal> {
        self.ours.open(fingerprint, address, len)
    }

    fn allocate(&mut self, _: u8, len: u64) -> Result<Vec<u8>, Fault> {
        self.check_memory().map(|()| Vec::with_capacity(len as usize))
    }

    fn received(&mut self, Received { kind, word, body }: Received<'_>) -> Result<(), Fault> {
        self.check_memory()?;
        assert_eq!(kind, word as u8, "every test takes the kind from the word");
        let body = body.into_payload()?.to_vec();
        self.deliveries.push(Delivery { word, body, memory: self.ours.read() });
        Ok(())
    }

    fn has_room_for_word(&self, _: u8) -> bool {
        self.takes_words && !self.is_out_of_memory
    }

    fn received_word(&mut self, word: u64) {
        self.deliveries.push(Delivery { word, body: Vec::new(), memory: self.ours.read() });
    }

    fn completed(&mut self, Number(number): Number, outcome: Result<(), Fault>) {
        let (memory, losses) = (self.theirs.read(), self.losses.len());
        self.completions.push(Completion { number, outcome, memory, losses });
    }

    fn lost(&mut self, refusal: Refusal) {
        self.losses.push(refusal);
    }
}

struct End {
    link: Link<Number>,
    recorder: Recorder,
}

impl End {
    /// A post that fails at once is noted like any other failure.
    fn post<'a>(&mut self, number: usize, operation: impl Into<Operation<'a>>) {
        if let Err(fault) = self.link.post(operation.into(), Number(number), &mut self.recorder) {
            self.recorder.completed(Number(number), Err(fault));
        }
    }

    fn poll(&mut self, has_enough: bool) -> bool {
        self.link.poll(true, &mut self.recorder, |_| has_enough).unwrap_or_else(|fault| {
            assert!(matches!(fault, Fault::Adapter(_)) && self.link.can_resume(), "{fault}");
            assert!(self.link.suspend());
            true
        })
    }

    fn disconnect(&mut self, fault: Fault) {
        self.link.disconnect(fault, &mut self.recorder);
    }
}

/// What lies between two channels.
trait Wire {
    /// Moves one thing that `side` has sent, and says whether there was any.
    fn step(&self, side: usize) -> bool;

    /// Whether the signal of `side` has been raised.
    fn take_signal(&self, side: usize) -> bool;

    /// New channels, for a wire whose channels can be replaced.
    fn reconnect(&self) -> [AnyChannel; 2] {
        unreachable!("its channels never fail")
    }
}

struct Pair {
    ends: [End; 2],
    wire: Box<dyn Wire>,
}

impl Pair {
    fn new(abilities: Abilities, seed: u64) -> Self {
        let memories = Memory::pair();
        let network = Network::new(abilities, memories, seed);
        let channels = [0, 1].map(|side| AnyChannel::new(Simulated::new(&network, side)));
        Self::over(Box::new(network), channels, memories)
    }

    fn over(wire: Box<dyn Wire>, channels: [AnyChannel; 2], memories: [Memory; 2]) -> Self {
        let mut channels = channels.into_iter();
        let ends = [0, 1].map(|side| {
            let (ours, theirs) = (memories[side], memories[1 - side]);
            let (is_out_of_memory, takes_words, deliveries, completions, losses) =
                Default::default();
            let recorder = Recorder {
                ours,
                theirs,
                is_out_of_memory,
                takes_words,
                deliveries,
                completions,
                losses,
            };
            let mut link = Link::default();
            link.connect(channels.next().unwrap());
            End { link, recorder }
        });
        Self { ends, wire }
    }

    /// Resumes both links if either is suspended, and says whether so. The new channel may have
    /// `only_frames`, as TCP does.
    fn recover(&mut self, only_frames: bool) -> bool {
        if !self.ends.iter().any(|end| end.link.is_suspended()) {
            return false;
        }
        if !self.ends.iter_mut().all(|end| end.link.suspend()) {
            return true;
        }
        let channels = if only_frames {
            let capabilities = Capabilities::frames_only(c"simulated", 4096);
            let memories = self.ends.each_ref().map(|end| end.recorder.ours);
            let network =
                Network::new(Abilities { capabilities, ..Abilities::FRAMES }, memories, 0);
            self.wire = Box::new(network.clone());
            [0, 1].map(|side| AnyChannel::new(Simulated::new(&network, side)))
        } else {
            self.wire.reconnect()
        };
        let applied = [1, 0].map(|side| self.ends[side].link.frames_applied());
        for ((end, channel), applied) in self.ends.iter_mut().zip(channels).zip(applied) {
            end.link.resume(channel, applied, &mut end.recorder).unwrap();
        }
        true
    }

    /// Steps until nothing moves. As in a worker, a link is polled only if it is busy or signalled.
    fn run_until_quiet(&mut self) {
        // A poll may hand work to an adapter without counting that as movement.
        let mut had_moved = true;
        for _ in 0..100_000 {
            let mut has_moved = self.recover(false);
            for (side, end) in self.ends.iter_mut().enumerate() {
                has_moved |= self.wire.step(side);
                let is_signalled = self.wire.take_signal(side);
                if is_signalled || end.link.status().contains(Status::BUSY) {
                    has_moved |= end.poll(false);
                }
            }
            if !(has_moved || had_moved) {
                return;
            }
            had_moved = has_moved;
        }
        panic!("the links never come to rest");
    }
}
