//! Two ends of a real link in one process, stepped in a seeded order.

use proptest::prelude::*;

use super::*;
use crate::error::{Fault, Refusal};
use crate::memory::Remote;
use crate::sys::bytes::Source;
use crate::testing::{Arena, pattern, seeded};
use crate::transport::{Admission, Operation, Sink};
use crate::transport::{LONGEST_PACKED, LONGEST_RECORD, Local, Record};

const ARENA: usize = 3 << 20;

#[derive(Default)]
struct Reports {
    records: Vec<(u64, Vec<u8>)>,
    finished: Vec<Result<(), Refusal>>,
    lost: Vec<Refusal>,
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

struct End {
    arena: Arena,
    shm: Arc<Shm>,
    link: AnyLink,
    reports: Reports,
}

impl End {
    /// Two ends, of which those that are `visible` allow cross-memory copies.
    fn pair(visible: [bool; 2]) -> [Self; 2] {
        thread_local! {
            static ARENAS: [Arena; 2] = [(); 2].map(|()| Arena::new(ARENA));
        }
        let [(mut dialer, first), (mut listener, second)] = [0, 1].map(|rank| {
            let arena = ARENAS.with(|arenas| arenas[rank]);
            arena.reset();
            let shm = Arc::new(Shm::new(rank as Rank, 2, arena.registry).unwrap());
            arena.registry.attach(0, Some(shm.clone()));
            let process = visible[1 - rank].then(rustix::process::getpid);
            let with = Introduction { peer: 1 - rank as Rank, process, dialed: rank == 0 };
            (shm.clone().prepare(with).unwrap(), (arena, shm))
        });
        let join = |ours: &mut dyn HalfLink, theirs: &dyn HalfLink, (arena, shm)| {
            let (half, descriptors) = theirs.describe();
            let copy = |fd| Fd::open(|| rustix::io::fcntl_dupfd_cloexec(fd, 0)).unwrap();
            ours.join(half, descriptors.into_iter().map(copy).collect()).unwrap();
            let link = ours.complete().unwrap().unwrap();
            Self { arena, shm, link, reports: Reports::default() }
        };
        let second = join(&mut *listener, &*dialer, second);
        [join(&mut *dialer, &*listener, first), second]
    }

    fn poll(&mut self) -> bool {
        self.link.poll(&mut self.reports).unwrap()
    }
}

fn settle([ours, theirs]: &mut [End; 2]) {
    while ours.poll() | theirs.poll() | ours.poll() | theirs.poll() {}
    assert!(!ours.link.is_busy() && !theirs.link.is_busy());
}

#[derive(Clone, Copy, Debug)]
enum Shape {
    Record,
    Packed,
    Put,
    Get,
}

fn operations() -> impl Strategy<Value = Vec<(Shape, usize, usize, Option<usize>)>> {
    let shape = prop::sample::select(&[Shape::Record, Shape::Packed, Shape::Put, Shape::Get][..]);
    let len =
        (0..21_u32, 0..3_usize).prop_map(|(power, nearby)| ((1 << power) + nearby - 1).max(1));
    let body = prop::option::of(prop_oneof![0..40_usize, Just(LONGEST_RECORD)]);
    prop::collection::vec((shape, len, 0..100_usize, body), 1..12)
}

proptest! {
    #![proptest_config(seeded(96))]

    /// All the operations overlap at the target, so any that overtakes another shows.
    #[test]
    fn operations_take_effect_in_order_by_every_route(
        visible in any::<[bool; 2]>(),
        operations in operations(),
        seed in any::<u64>(),
    ) {
        let mut ends = End::pair(visible);
        let mut random = fastrand::Rng::with_seed(seed);
        let (ours, theirs) = (ends[0].arena, ends[1].arena);
        let (mut target, mut local) = (vec![0; ARENA], pattern(1, 4093).repeat(ARENA / 4093));
        ours.write(0, &local);
        let (mut records, mut started, mut used) = (Vec::new(), 0, 0);
        for (word, (shape, len, at, body)) in (0..).zip(operations) {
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
            loop {
                let attention = random.choice([Attention::Application, Attention::Background]);
                ends[1].shm.set_attention(attention.unwrap());
                match ends[0].link.submit(&operation).unwrap() {
                    Admission::Full => _ = ends[random.usize(..2)].poll(),
                    admission => break started += usize::from(admission == Admission::Started),
                }
            }
        }
        settle(&mut ends);
        prop_assert_eq!(&ends[0].reports.finished, &vec![Ok(()); started]);
        prop_assert!(ends[1].reports.records == records);
        prop_assert!(theirs.read(0, ARENA) == target && ours.read(0, local.len()) == local);
    }
}

#[test]
fn a_stream_is_taken_in_order_around_a_put_that_is_refused() {
    const PUTS: usize = 3000;
    const REFUSED: usize = 1000;
    let mut ends = End::pair([true; 2]);
    let (ours, theirs) = (ends[0].arena, ends[1].arena);
    let mut expected = pattern(1, 8 * PUTS);
    ours.write(0, &expected);
    for number in 0..PUTS {
        let data = ours.part(8 * number, 8).as_source();
        let to = if number == REFUSED { Remote::NOWHERE } else { theirs.remote(8 * number) };
        let put = Operation::Packed { data, to, record: Some(Record::quick(number as u64)) };
        while ends[0].link.submit(&put) == Ok(Admission::Full) {
            ends.iter_mut().for_each(|end| _ = end.poll());
        }
    }
    settle(&mut ends);
    let delivered = ends[1].reports.records.iter().map(|&(word, _)| word as usize);
    assert!(delivered.eq((0..PUTS).filter(|&number| number != REFUSED)));
    assert_eq!(ends[0].reports.lost, [Refusal::OutOfRange]);
    expected[8 * REFUSED..][..8].fill(0);
    assert_eq!(theirs.read(0, 8 * PUTS), expected);
}

#[test]
fn frames_that_meet_a_released_registration_fail_alone_and_change_nothing() {
    let mut ends = End::pair([false; 2]);
    let (ours, theirs) = (ends[0].arena, ends[1].arena);
    ours.write(0, &pattern(1, 50_000));
    let (remote, data) = (theirs.remote(0), ours.part(0, 8000));
    let record = |word| Some(Record { kind: 0, word, body: Source::EMPTY });
    for operation in [
        Operation::Packed { data: data.part(0, 8).as_source(), to: remote, record: record(1) },
        Operation::Transfer { local: Local::Put(data.as_source()), remote, record: record(2) },
        Operation::Transfer { local: Local::Get(data), remote, record: None },
        Operation::Send(record(3).unwrap()),
    ] {
        assert_ne!(ends[0].link.submit(&operation), Ok(Admission::Full));
    }
    theirs.registry.unregister(theirs.extent(), true).unwrap();
    settle(&mut ends);
    assert_eq!(ends[0].reports.lost, [Refusal::StaleKey]);
    assert_eq!(ends[0].reports.finished, [Err(Refusal::StaleKey); 2]);
    assert_eq!(ends[1].reports.records, [(3, Vec::new())]);
    assert_eq!(theirs.read(0, 8000), [0; 8000]);
    assert_eq!(ours.read(0, 50_000), pattern(1, 50_000));
}

#[test]
fn a_key_beyond_the_board_is_checked_by_the_target() {
    let mut ends = End::pair([true; 2]);
    let (ours, theirs) = (ends[0].arena, ends[1].arena);
    let byte = |offset: usize| Extent::new(theirs.extent().start + offset as u64, 1).unwrap();
    let (first, len) = (layout::PUBLISHED_SLOTS, 200_000);
    let last = Extent::new(byte(first).start, len as u64).unwrap();
    theirs.registry.unregister(theirs.extent(), true).unwrap();
    for extent in (0..first).map(byte).chain([last]) {
        // SAFETY: each is part of the arena.
        unsafe { theirs.registry.register(extent) }.unwrap();
    }
    let remote = Remote { address: last.start, key: theirs.registry.lookup(last).unwrap().key() };
    for (len, outcome) in [(len + 1, Err(Refusal::OutOfRange)), (len, Ok(()))] {
        assert_eq!(theirs.read(first, len), vec![0; len]);
        ours.write(0, &pattern(1, len));
        let local = Local::Put(ours.part(0, len).as_source());
        let admission = ends[0].link.submit(&Operation::Transfer { local, remote, record: None });
        assert_eq!(admission, Ok(Admission::Started));
        settle(&mut ends);
        assert_eq!(ends[0].reports.finished.pop(), Some(outcome));
    }
    assert_eq!(theirs.read(first, len), pattern(1, len));
}
