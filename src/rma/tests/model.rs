//! Random operations in both directions, compared with doing each at once and in order.

use fastrand::Rng;

use super::channel::{Abilities, FRAME_LEN};
use super::pieces::Scattered;
use super::{Completion, End, Memory, Pair, Recorder, leaked};
use crate::error::{Fault, Refusal};
use crate::memory::{Key, Remote};
use crate::numeric::{Element, Operator};
use crate::rma::{Access, AtomicOp, Data, Message, Operation, Piece, Pieces, Status};
use crate::sys::bytes::Destination;
use crate::testing::seeded;
use crate::transport::adapter::mock::STALE_KEY;
use crate::transport::{Local, Reach};

const OPERATIONS: usize = if cfg!(miri) { 16 } else { 48 };
const LONGEST: usize = 5 * FRAME_LEN;
const ADD: AtomicOp = AtomicOp::Combine(Element::U64, Operator::Sum);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Kind {
    Message,
    StablePut,
    TransientPut,
    Get,
    PutPieces,
    GetPieces,
    Add,
    FetchAdd,
    Flush,
}

/// An operation that has been posted.
#[derive(Debug)]
struct Posted {
    kind: Kind,
    offset: usize,
    /// How many bytes of the target's memory it spans.
    len: usize,
    data: Vec<u8>,
    scattered: Scattered,
    has_stale_key: bool,
    message: Option<Vec<u8>>,
    /// Our end of it.
    local: Destination<'static>,
    is_withdrawn: bool,
}

/// Mostly near a multiple of the frame length.
fn length(random: &mut Rng) -> usize {
    match random.u8(..3) {
        0 => random.usize(1..=16),
        1 => FRAME_LEN * random.usize(1..=3) + random.usize(..=18) - 9,
        _ => random.usize(1..=LONGEST),
    }
}

fn bytes(random: &mut Rng, len: usize) -> Vec<u8> {
    let mut bytes = vec![0; len];
    random.fill(&mut bytes);
    bytes
}

impl Posted {
    fn new(random: &mut Rng) -> Self {
        use Kind::*;
        let kinds = [
            Message,
            StablePut,
            StablePut,
            TransientPut,
            Get,
            PutPieces,
            GetPieces,
            Add,
            FetchAdd,
            Flush,
        ];
        let kind = random.choice(kinds).unwrap();
        let unit = if matches!(kind, Add | FetchAdd) { 8 } else { 1 };
        let scattered = Scattered::new(random);
        let [local_len, len] = match kind {
            FetchAdd => [8; 2],
            PutPieces | GetPieces => scattered.extents(),
            _ => [length(random).next_multiple_of(unit); 2],
        };
        let offset = match random.u8(..16) {
            0 => Memory::LEN - len + unit,
            _ => random.usize(..=Memory::LEN - len) / unit * unit,
        };
        let has_message = kind == Message
            || (matches!(kind, StablePut | TransientPut | PutPieces | Add) && random.bool());
        let body_len = if random.bool() { 0 } else { length(random) };
        Self {
            kind,
            offset,
            len,
            data: bytes(random, local_len),
            scattered,
            has_stale_key: random.u8(..16) == 0,
            message: has_message.then(|| bytes(random, body_len)),
            local: leaked(local_len),
            is_withdrawn: false,
        }
    }

    fn post(&self, number: usize, end: &mut End) {
        // An adapter may place part of a put that overruns its memory, so it is given none such.
        // Several pieces are approved first.
        let (map, has_pieces) =
            (self.scattered.map(), matches!(self.kind, Kind::PutPieces | Kind::GetPieces));
        let overruns = self.refusal().is_some() && !(has_pieces && map.remote.count() > 1);
        let stale = if number.is_multiple_of(2) { STALE_KEY } else { Key::UNPINNED };
        let key = match Memory::keys() {
            _ if self.has_stale_key => Key { id: 3, token: 0 }.with_adapter_key(stale),
            keys => keys[usize::from(overruns || number % 5 == 4)],
        };
        let at = Remote { key, ..Memory::remote(self.offset) };
        let (mut data, mut body) = (self.data.clone(), self.message.clone());
        let transient = Data::Transient(data[..].into());
        let pieces;
        let access = match self.kind {
            Kind::Message => Access::None,
            Kind::StablePut => {
                self.local.copy_from(data[..].into());
                Access::Put(Data::Stable(self.local.as_source()), at)
            }
            Kind::TransientPut => Access::Put(transient, at),
            Kind::Get => Access::Get(self.local, at),
            Kind::PutPieces => {
                self.local.copy_from(data[..].into());
                pieces = Pieces::new(map, Local::Put(self.local.as_source()), at);
                Access::Pieces(&pieces)
            }
            Kind::GetPieces => {
                pieces = Pieces::new(map, Local::Get(self.local), at);
                Access::Pieces(&pieces)
            }
            Kind::Add => Access::Atomic(ADD, transient, at),
            Kind::FetchAdd => Access::Fetch(ADD, transient, at, self.local),
            Kind::Flush => Access::Flush,
        };
        let message = body.as_deref().map(|body| Message {
            kind: number as u8,
            word: number as u64,
            body: Data::Transient(body.into()),
            is_flushed: true,
            is_overdue: false,
        });
        end.post(number, Operation { access, message });
        data.iter_mut().chain(body.iter_mut().flatten()).for_each(|byte| *byte = !*byte);
    }

    fn refusal(&self) -> Option<Refusal> {
        match self.kind {
            Kind::Message | Kind::Flush => None,
            _ if self.has_stale_key => Some(Refusal::StaleKey),
            _ => (self.offset + self.len > Memory::LEN).then_some(Refusal::OutOfRange),
        }
    }

    fn is_packed(&self) -> bool {
        self.kind == Kind::TransientPut && self.message.is_some()
    }

    fn takes_effect(&self) -> bool {
        !self.is_withdrawn && self.refusal().is_none()
    }

    /// The target's memory after each of its pieces, if it puts such.
    fn apply_pieces(&self, before: &[u8]) -> Vec<Vec<u8>> {
        let is_put = self.kind == Kind::PutPieces && self.takes_effect();
        let mut memory = before.to_vec();
        let pieces = self.scattered.pieces.iter().filter(|_| is_put);
        Vec::from_iter(pieces.map(|&Piece { local, remote, size }| {
            let data = &self.data[local as usize..][..size as usize];
            memory[self.offset + remote as usize..][..data.len()].copy_from_slice(data);
            memory.clone()
        }))
    }

    /// What it leaves in our buffer, if it reads this `memory`.
    fn read(&self, memory: &[u8]) -> Option<Vec<u8>> {
        let (source, mut ours) = (&memory[self.offset..], vec![0; self.data.len()]);
        match self.kind {
            Kind::Get | Kind::FetchAdd if self.takes_effect() => ours = source[..self.len].to_vec(),
            Kind::GetPieces => {
                for piece in self.scattered.pieces.iter().filter(|_| self.takes_effect()) {
                    let data = &source[piece.remote as usize..][..piece.size as usize];
                    ours[piece.local as usize..][..data.len()].copy_from_slice(data);
                }
            }
            _ => return None,
        }
        Some(ours)
    }

    /// The target's memory afterwards.
    fn apply(&self, before: &[u8]) -> Vec<u8> {
        let mut memory = before.to_vec();
        let target = &mut memory[self.offset..];
        match self.kind {
            _ if !self.takes_effect() => {}
            Kind::StablePut | Kind::TransientPut => {
                target[..self.data.len()].copy_from_slice(&self.data);
            }
            Kind::Add | Kind::FetchAdd => {
                for (word, add) in target.as_chunks_mut().0.iter_mut().zip(self.data.as_chunks().0)
                {
                    let sum = u64::from_ne_bytes(*word).wrapping_add(u64::from_ne_bytes(*add));
                    *word = sum.to_ne_bytes();
                }
            }
            Kind::PutPieces => return self.apply_pieces(before).pop().unwrap(),
            Kind::Message | Kind::Get | Kind::GetPieces | Kind::Flush => {}
        }
        memory
    }
}

/// Checks what one end has `posted` against what both ends have seen.
fn check(posted: &[Posted], initiator: &Recorder, target: &Recorder, was_cut: bool) {
    // The memory before each operation, and after the last.
    let mut states = vec![vec![0; Memory::LEN]];
    posted.iter().for_each(|it| states.push(it.apply(&states[states.len() - 1])));
    let partial =
        Vec::from_iter(posted.iter().zip(&states).map(|(it, state)| it.apply_pieces(state)));
    // Later operations may have landed too, wholly or in part.
    let shows = |number: usize, memory: &[u8]| {
        let later = || states[number + 1..].iter().chain(partial[number + 1..].iter().flatten());
        later().any(|state| state == memory)
            || (0..Memory::LEN).all(|at| later().any(|state| state[at] == memory[at]))
    };
    // A packed put that goes directly completes only once it has landed, or has been refused.
    let is_early = |number: usize, it: &Posted| {
        let has_succeeded = |end: &Completion| end.number == number && end.outcome.is_ok();
        it.is_packed() && initiator.completions.iter().any(has_succeeded)
    };
    let losses_among = |posted: &[Posted]| {
        let packed = posted.iter().enumerate().filter(|(number, it)| is_early(*number, it));
        Vec::from_iter(packed.filter_map(|(_, it)| it.refusal()))
    };

    let mut ended = Vec::from_iter(initiator.completions.iter().map(|it| it.number));
    ended.extend((0..posted.len()).filter(|&number| posted[number].is_withdrawn));
    ended.sort_unstable();
    assert_eq!(ended, Vec::from_iter(0..posted.len()), "each must end exactly once");

    for completion in &initiator.completions {
        let (number, it) = (completion.number, &posted[completion.number]);
        if was_cut && completion.outcome == Err(Fault::Died) {
            continue;
        }
        let refusal = it.refusal().filter(|_| !is_early(number, it));
        assert_eq!(completion.outcome.err(), refusal.map(Fault::from), "{number}: {it:?}");
        if let Some(expected) = it.read(&states[number]) {
            assert_eq!(it.local.as_source().to_vec(), expected, "{number} read the wrong bytes");
        }
        if refusal.is_some() || it.is_packed() || it.kind == Kind::Message {
            continue;
        }
        assert!(shows(number, &completion.memory), "{number} completed before it landed: {it:?}");
        if it.kind == Kind::Flush {
            let losses = losses_among(&posted[..number]).len();
            assert!(completion.losses >= losses, "flush {number} overtook a refusal");
        }
    }

    let with_effect = (0_u64..).zip(posted).filter(|(_, it)| it.takes_effect());
    let sent = Vec::from_iter(with_effect.filter_map(|(n, it)| Some((n, it.message.as_ref()?))));
    let delivered = Vec::from_iter(target.deliveries.iter().map(|it| (it.word, &it.body)));
    assert_eq!(delivered, sent[..if was_cut { delivered.len() } else { sent.len() }]);
    for delivery in &target.deliveries {
        let number = delivery.word as usize;
        assert!(shows(number, &delivery.memory), "message {number} overtook an access");
    }
    if !was_cut {
        assert_eq!(initiator.losses, losses_among(posted));
        assert_eq!(target.ours.read(), states[posted.len()]);
    }
}

fn withdraw(number: usize, posted: &mut Posted, End { link, recorder }: &mut End) {
    for position in link.unstarted(number as u32).unwrap() {
        assert_eq!(link.withdraw(position).token.0, number);
        posted.is_withdrawn = true;
    }
    link.send_queued(recorder, false);
}

fn run(connect: &impl Fn(&mut Rng) -> Pair, seed: u64) {
    let mut random = Rng::with_seed(seed);
    let (mut pair, mut posted) = (connect(&mut random), [Vec::new(), Vec::new()]);
    // In some runs the queues are mostly empty, and in others mostly full.
    let steps_per_post = random.choice([1, 4, 16]).unwrap();
    let failures = random.choice([0, 1, 8]).unwrap();
    for _ in 0..OPERATIONS {
        let side = usize::from(random.u8(..3) == 0);
        let (number, operation) = (posted[side].len(), Posted::new(&mut random));
        operation.post(number, &mut pair.ends[side]);
        posted[side].push(operation);
        for _ in 0..random.usize(..=2 * steps_per_post) {
            let side = random.usize(..2);
            let (end, posted) = (&mut pair.ends[side], &mut posted[side]);
            match random.u8(..32) {
                0 => end.recorder.is_out_of_memory = random.u8(..3) == 0,
                1 => end.recorder.takes_words ^= true,
                2 => end.link.apply_arrivals(&end.recorder),
                3 if !posted.is_empty() => {
                    let number = random.usize(posted.len().saturating_sub(8)..posted.len());
                    withdraw(number, &mut posted[number], end);
                }
                4 if end.link.can_resume() && random.u8(..8) < failures => _ = end.link.suspend(),
                5 => _ = pair.recover(random.u8(..16) == 0),
                4..16 => _ = end.poll(random.bool()),
                _ => _ = pair.wire.step(side),
            }
        }
    }
    let is_cut = random.u8(..4) == 0;
    for end in &mut pair.ends {
        end.recorder.is_out_of_memory = false;
        if is_cut {
            end.disconnect(Fault::Died);
        }
    }
    if !is_cut {
        pair.run_until_quiet();
    }
    for (side, End { link, recorder }) in pair.ends.iter().enumerate() {
        check(&posted[side], recorder, &pair.ends[1 - side].recorder, is_cut);
        assert!(!link.status().intersects(Status::BUSY | Status::UNFINISHED));
    }
}

/// Runs the model with many seeds, each over a pair of links that `connect` makes.
pub fn run_many(connect: impl Fn(&mut Rng) -> Pair + std::panic::RefUnwindSafe) {
    for seed in 0..seeded(if cfg!(miri) { 2 } else { 200 }).cases.into() {
        let outcome = std::panic::catch_unwind(|| run(&connect, seed));
        assert!(outcome.is_ok(), "the seed was {seed}");
    }
}

fn simulate(change: fn(&mut Abilities)) {
    run_many(|random| {
        let depth = random.choice([1, 2, 4, 64]).unwrap();
        let mut abilities = Abilities { depth, ..Abilities::FRAMES };
        abilities.capabilities.window = random.choice([2, 3, 8, 1 << 14]).unwrap();
        abilities.capabilities.fills_frames = random.bool();
        abilities.capabilities.shortest_unpacked_piece = 8;
        abilities.capabilities.shortest_direct_piece = 4;
        change(&mut abilities);
        Pair::new(abilities, random.u64(..))
    });
}

#[test]
fn over_frames() {
    simulate(|_| {});
}

#[test]
fn over_long_frames_that_arrive_in_pieces() {
    simulate(|Abilities { capabilities, .. }| {
        (capabilities.copied_len, capabilities.in_place_len) = (3 * FRAME_LEN, 4 * FRAME_LEN);
    });
}

#[test]
fn with_side_acknowledgements() {
    simulate(|it| it.capabilities.has_side_acknowledgements = true);
}

#[test]
fn with_direct_transfers_that_frames_stay_behind() {
    simulate(|it| (it.reach, it.capabilities.orders_frames_after_writes) = (Reach::Direct, true));
}

#[test]
fn with_direct_transfers_that_frames_may_overtake() {
    simulate(|it| it.reach = Reach::Direct);
}

#[test]
fn with_short_frames_and_direct_pieces_over_a_channel_that_is_replaced() {
    simulate(|it| (it.reach, it.capabilities.is_replaceable) = (Reach::Direct, true));
}

#[test]
fn with_direct_transfers_that_may_be_declined() {
    simulate(|it| {
        (it.reach, it.declines) = (Reach::Direct, true);
        it.capabilities.has_side_acknowledgements = true;
    });
}

#[test]
fn with_a_mapping_that_may_fail() {
    simulate(|it| {
        (it.reach, it.declines) = (Reach::Mapped, true);
        it.capabilities.has_side_acknowledgements = true;
    });
}
