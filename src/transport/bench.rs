//! A test bench for links: both ends in one process, stepped in a seeded order.

use std::sync::Arc;

use proptest::prelude::*;

use super::{
    Admission, AnyLink, Attention, HalfLink, Introduction, LONGEST_PACKED, LONGEST_RECORD, Local,
    Operation, Record, Sink, Transport,
};
use crate::error::{Fault, Refusal};
use crate::memory::Remote;
use crate::sys::fd::Fd;
use crate::testing::{Arena, pattern};

pub const ARENA: usize = 3 << 20;

/// More polls than any test needs.
const FOR_EVER: usize = 10_000_000;

#[derive(Default)]
pub struct Reports {
    pub records: Vec<(u64, Vec<u8>)>,
    pub finished: Vec<Result<(), Refusal>>,
    pub lost: Vec<Refusal>,
}

impl Sink for Reports {
    fn received(&mut self, record: &Record<'_>) -> Result<(), Fault> {
        self.records.push((record.word, record.body.to_vec()));
        Ok(())
    }

    fn finished(&mut self, outcome: Result<(), Refusal>) {
        self.finished.push(outcome);
    }

    fn lost(&mut self, refusal: Refusal) {
        self.lost.push(refusal);
    }
}

pub struct End {
    pub arena: Arena,
    pub transport: Arc<dyn Transport>,
    pub link: AnyLink,
    pub reports: Reports,
}

impl End {
    pub fn try_poll(&mut self) -> Result<bool, Fault> {
        self.transport.poll(&mut |_| ());
        self.link.poll(&mut self.reports)
    }

    pub fn poll(&mut self) -> bool {
        self.try_poll().unwrap()
    }
}

/// This thread's memory for two ends, zeroed and registered afresh.
pub fn arenas() -> [Arena; 2] {
    thread_local! {
        static ARENAS: [Arena; 2] = [(); 2].map(|()| Arena::new(ARENA));
    }
    ARENAS.with(|arenas| arenas.map(|arena| (arena.reset(), arena).1))
}

/// Links rank 0, which dials, to rank 1. Those that are `visible` are known by their process id.
pub fn connect(
    ranks: [(Arena, Arc<dyn Transport>); 2],
    visible: [bool; 2],
) -> Result<[End; 2], Fault> {
    let prepare = |rank: usize| {
        let process = visible[1 - rank].then(rustix::process::getpid);
        ranks[rank].1.clone().prepare(Introduction {
            peer: 1 - rank as u32,
            process,
            dialed: rank == 0,
            hosts: None,
            proofs: [[1; 32], [2; 32]],
        })
    };
    let join = |ours: &mut dyn HalfLink, theirs: &dyn HalfLink| {
        let (half, descriptors) = theirs.describe();
        let copy = |fd| Fd::open(|| rustix::io::fcntl_dupfd_cloexec(fd, 0)).unwrap();
        ours.join(half, descriptors.into_iter().map(copy).collect())
    };
    let (mut dialer, mut listener) = (prepare(0)?, prepare(1)?);
    join(&mut *listener, &*dialer)?;
    join(&mut *dialer, &*listener)?;
    let mut links = [None, None];
    while links.iter().any(Option::is_none) {
        for (link, half) in links.iter_mut().zip([&mut dialer, &mut listener]) {
            if link.is_none() {
                *link = half.complete()?;
            }
        }
    }
    let mut links = links.into_iter().flatten();
    Ok(ranks.map(|(arena, transport)| End {
        arena,
        transport,
        link: links.next().unwrap(),
        reports: Reports::default(),
    }))
}

/// Polls both ends until `done`, and until neither has anything more to do.
pub fn settle(ends: &mut [End; 2], done: impl Fn(&[End; 2]) -> bool) {
    for _ in 0..FOR_EVER {
        let [ours, theirs] = ends;
        let moved = ours.poll() | theirs.poll() | ours.poll() | theirs.poll();
        if !moved && done(ends) && !ends.iter().any(|end| end.link.is_busy()) {
            return;
        }
    }
    panic!("the link never comes to rest");
}

/// Has the first end take `operation`, polling either while there is no room.
pub fn submit(
    ends: &mut [End; 2],
    operation: &Operation<'_>,
    random: &mut fastrand::Rng,
) -> Admission {
    for _ in 0..FOR_EVER {
        let attention = random.choice([Attention::Application, Attention::Background]);
        ends[1].transport.set_attention(attention.unwrap());
        match ends[0].link.submit(operation).unwrap() {
            Admission::Full => _ = ends[random.usize(..2)].poll(),
            admission => return admission,
        }
    }
    panic!("the link never has room");
}

#[derive(Clone, Copy, Debug)]
pub enum Shape {
    Record,
    Packed,
    Put,
    Get,
}

/// Each operation's shape, length, offset at the target, and the length of its record if it has one.
pub type Script = Vec<(Shape, usize, usize, Option<usize>)>;

pub fn scripts() -> impl Strategy<Value = Script> {
    let shape = prop::sample::select(&[Shape::Record, Shape::Packed, Shape::Put, Shape::Get][..]);
    let len =
        (0..21_u32, 0..3_usize).prop_map(|(power, nearby)| ((1 << power) + nearby - 1).max(1));
    let body = prop::option::of(prop_oneof![0..40_usize, Just(LONGEST_RECORD)]);
    prop::collection::vec((shape, len, 0..100_usize, body), 1..12)
}

/// Runs `script` from the first end. All its operations overlap at the target, so any that
/// overtakes another shows.
pub fn check_order(mut ends: [End; 2], script: Script, seed: u64) -> Result<(), TestCaseError> {
    let mut random = fastrand::Rng::with_seed(seed);
    let (ours, theirs) = (ends[0].arena, ends[1].arena);
    let (mut target, mut local) = (vec![0; ARENA], pattern(1, 4093).repeat(ARENA / 4093));
    ours.write(0, &local);
    let (mut records, mut started, mut used) = (Vec::new(), 0, 0);
    for (word, (shape, len, at, body)) in (0..).zip(script) {
        let len = if let Shape::Packed = shape { len.min(LONGEST_PACKED) } else { len };
        if used + len > local.len() {
            break;
        }
        let body = body.map(|len| pattern(len, len));
        let record = body.as_ref().map(|body| Record { kind: 9, word, body: body[..].into() });
        let (bytes, remote) = (ours.part(used, len), theirs.remote(at));
        let (operation, record) = match (shape, record) {
            (Shape::Record, Some(record)) => (Operation::Send(record), Some(record)),
            (Shape::Get | Shape::Record, _) => {
                local[used..][..len].copy_from_slice(&target[at..][..len]);
                (Operation::Transfer { local: Local::Get(bytes), remote, record: None }, None)
            }
            (Shape::Packed | Shape::Put, _) => {
                target[at..][..len].copy_from_slice(&local[used..][..len]);
                let data = bytes.as_source();
                let packed = Operation::Packed { data, to: remote, record };
                let put = Operation::Transfer { local: Local::Put(data), remote, record };
                (if let Shape::Put = shape { put } else { packed }, record)
            }
        };
        records.extend(record.map(|record| (word, record.body.to_vec())));
        used += len;
        started += usize::from(submit(&mut ends, &operation, &mut random) == Admission::Started);
    }
    settle(&mut ends, |[ours, theirs]| {
        ours.reports.finished.len() >= started && theirs.reports.records.len() >= records.len()
    });
    prop_assert_eq!(&ends[0].reports.finished, &vec![Ok(()); started]);
    prop_assert!(ends[1].reports.records == records);
    prop_assert!(theirs.read(0, ARENA) == target && ours.read(0, local.len()) == local);
    Ok(())
}

/// Sends a stream of short puts, of which one has nowhere to go.
pub fn check_stream_around_a_refusal(mut ends: [End; 2]) {
    const PUTS: usize = 70_000;
    const REFUSED: usize = 1000;
    let (ours, theirs) = (ends[0].arena, ends[1].arena);
    let (mut expected, mut random) = (pattern(1, 8 * PUTS), fastrand::Rng::with_seed(1));
    ours.write(0, &expected);
    for number in 0..PUTS {
        let data = ours.part(8 * number, 8).as_source();
        let to = if number == REFUSED { Remote::NOWHERE } else { theirs.remote(8 * number) };
        let record = Some(Record::quick(number as u64));
        submit(&mut ends, &Operation::Packed { data, to, record }, &mut random);
    }
    settle(&mut ends, |ends| ends[1].reports.records.len() >= PUTS - 1);
    let delivered = ends[1].reports.records.iter().map(|&(word, _)| word as usize);
    assert!(delivered.eq((0..PUTS).filter(|&number| number != REFUSED)));
    assert_eq!(ends[0].reports.lost, [Refusal::OutOfRange]);
    expected[8 * REFUSED..][..8].fill(0);
    assert!(theirs.read(0, 8 * PUTS) == expected);
}
