//! The Rust interface to jobs. Each test starts itself again as the ranks of a job.

use std::panic::{self, AssertUnwindSafe};
use std::process::{self, Command};
use std::time::Duration;
use std::{env, mem, thread};

use photon::{Comparison, ErrorKind, Event, Ids, Job, Piece, Region, RemoteRegion, Stride, Update};
use rustix::event::{PollFd, PollFlags, Timespec, poll};

/// More than a transport takes at once, so that a transfer is still under way when its post returns.
const LONG: usize = 8 << 20;

/// Runs `body` on each of `ranks` ranks, over shm and then over tcp.
fn on_ranks(ranks: u32, test: &str, body: fn(Job) -> photon::Result<()>) {
    const DONE: &str = "this rank has begun the test";
    if env::var_os("PHOTON_RANK").is_some() {
        println!("{DONE}");
        return Job::init().and_then(body).unwrap();
    }
    for transport in ["shm", "tcp"] {
        let output = Command::new("timeout")
            .args([
                "--kill-after=5",
                "60",
                env!("CARGO_BIN_EXE_photon-run"),
                "-n",
                &ranks.to_string(),
            ])
            .arg(env::current_exe().unwrap())
            .args(["--exact", test, "--nocapture"])
            .env("PHOTON_TRANSPORT", transport)
            .output()
            .unwrap();
        let errors = String::from_utf8_lossy(&output.stderr);
        assert!(output.status.success(), "over {transport}, {}: {errors}", output.status);
        assert_eq!(String::from_utf8_lossy(&output.stdout).matches(DONE).count(), ranks as usize);
    }
}

macro_rules! tests {
    ($($name:ident on $ranks:literal,)*) => {
        mod run {
            $(#[test]
            fn $name() {
                super::on_ranks($ranks, concat!("run::", stringify!($name)), super::$name);
            })*
        }
    };
}

tests! {
    puts_and_gets_report_their_ids on 3,
    pieces_move_as_one_operation_or_not_at_all on 2,
    atomics_from_many_threads_lose_nothing on 3,
    words_have_their_own_width_and_sign on 2,
    the_descriptor_is_readable_while_a_probe_has_an_event on 2,
    bad_arguments_are_errors on 1,
    a_source_may_be_dropped_under_its_put on 2,
    a_scope_waits_for_its_get_even_in_a_panic on 2,
    stale_and_forged_descriptors_are_refused on 2,
    a_region_outlives_its_job_and_is_no_use_in_the_next on 2,
    exit_delivers_what_was_posted on 2,
    a_forked_child_gets_errors_and_harms_nothing on 2,
}

fn pattern(len: usize, seed: u32) -> Vec<u8> {
    let period = Vec::from_iter((0..251).map(|index| (index + seed) as u8));
    let mut bytes = period.repeat(len.div_ceil(period.len()));
    bytes.truncate(len);
    bytes
}

fn filled(job: &Job, bytes: &[u8]) -> photon::Result<Region> {
    let region = job.allocate(bytes.len())?;
    region.write(0, bytes).map(|()| region)
}

fn contents(region: &Region) -> Vec<u8> {
    let mut bytes = vec![0; region.len()];
    region.read(0, &mut bytes).unwrap();
    bytes
}

fn kind<T>(result: photon::Result<T>) -> Option<ErrorKind> {
    result.err().map(|error| error.kind())
}

fn pieces_move_as_one_operation_or_not_at_all(job: Job) -> photon::Result<()> {
    let (source, target, back) = (filled(&job, b"abcdef")?, job.allocate(6)?, job.allocate(6)?);
    let (peer, piece) = (1 - job.rank(), |local, remote, size| Piece { local, remote, size });
    let there = job.exchange(&target)?[peer as usize];
    let backwards = [Stride { count: 3, local: 2, remote: -2 }];
    for refused in [
        job.put_pieces(&source, &there, &[piece(0, 0, 6), piece(0, 6, 1)], Ids::remote(1)),
        job.get_pieces(&back, &there, &[piece(u64::MAX, 0, 2)], Ids::local(1)),
        job.put_strided(&source, &there, piece(0, 3, 2), &backwards, Ids::remote(1)),
        job.get_strided(&back, &there, piece(1, 4, 2), &backwards, Ids::local(1)),
    ] {
        assert_eq!(kind(refused), Some(ErrorKind::InvalidInput));
    }
    job.barrier()?;
    assert_eq!((job.probe()?, contents(&target)), (None, vec![0; 6]));
    job.barrier()?;

    job.put_strided(&source, &there, piece(0, 4, 2), &backwards, Ids::NONE)?;
    job.put_pieces(&source, &there, &[piece(0, 2, 2), piece(5, 3, 1)], Ids::remote(2))?;
    assert_eq!((job.wait()?, contents(&target)), (Event::Remote { peer, id: 2 }, b"efafab".into()));
    job.get_strided(&back, &there, piece(0, 4, 2), &backwards, Ids::NONE)?;
    job.get_pieces(&back, &there, &[piece(5, 0, 1), piece(99, 99, 0)], Ids::local(3))?;
    assert_eq!((job.wait()?, contents(&back)), (Event::Local { peer, id: 3 }, b"abafee".into()));
    job.barrier()
}

fn puts_and_gets_report_their_ids(job: Job) -> photon::Result<()> {
    let (next, previous) = ((job.rank() + 1) % 3, (job.rank() + 2) % 3);
    assert_eq!(job.allgather(&[job.rank() as u8, 9])?, [0, 9, 1, 9, 2, 9]);
    assert_eq!(job.transport(next)?, env::var("PHOTON_TRANSPORT").unwrap());
    let expect_both = |local, remote| {
        let events = [job.wait()?, job.wait()?];
        assert!(events.contains(&Event::Local { peer: next, id: local }), "{events:?}");
        assert!(events.contains(&Event::Remote { peer: previous, id: remote }), "{events:?}");
        job.barrier()
    };
    for len in [0, 1, 129, 100_000] {
        let (source, target) = (filled(&job, &pattern(len, job.rank()))?, job.allocate(len + 1)?);
        let there = job.exchange(&target)?[next as usize];
        job.put(&source, .., &there, 1, Ids::both(1, 2))?;
        expect_both(1, 2)?;
        assert!(contents(&target) == [&[0], &pattern(len, previous)[..]].concat());

        let back = job.allocate(len)?;
        job.get(&back, .., &there, 1, Ids::both(3, 4))?;
        expect_both(3, 4)?;
        assert!(contents(&back) == contents(&source));
    }
    assert_eq!((job.probe()?, job.wait_timeout(Duration::from_millis(1))?), (None, None));
    job.barrier()?;
    job.notify(next, 5)?;
    assert_eq!(job.wait_timeout(Duration::MAX)?, Some(Event::Remote { peer: previous, id: 5 }));
    job.barrier()?;
    job.finalize()
}

fn atomics_from_many_threads_lose_nothing(job: Job) -> photon::Result<()> {
    let words = job.allocate(16)?;
    let first = job.exchange(&words)?[0];
    thread::scope(|scope| {
        for _ in 0..2 {
            scope.spawn(|| {
                (0..50).for_each(|_| assert!(job.fetch_add(&first, 0, 1).unwrap() < 300))
            });
        }
    });
    let has_won = job.compare_swap(&first, 8, 0, u64::from(job.rank()) + 1)? == 0;
    assert_eq!(job.allgather(&[has_won.into()])?.iter().sum::<u8>(), 1);
    assert_eq!(job.fetch_add(&first, 0, 0)?, 300);
    job.barrier()
}

fn words_have_their_own_width_and_sign(job: Job) -> photon::Result<()> {
    let too_much = if job.rank() == 0 { usize::MAX } else { 8 };
    assert_eq!(kind(job.allocate_all(too_much)), Some(ErrorKind::OutOfMemory));
    let (own, all) = job.allocate_all(16)?;
    let other = &all[1 - job.rank() as usize];
    job.atomic_update(other, 0, Update::Max, -1_i32)?;
    job.atomic_update(other, 4, Update::Max, u32::MAX)?;
    assert_eq!(job.atomic_fetch(other, 0, Update::Add, -3_i32)?, 0);
    assert_eq!(job.atomic_fetch(other, 4, Update::And, 12_u32)?, u32::MAX);
    assert_eq!(job.atomic_fetch(other, 4, Update::Xor, 6_u32)?, 12);
    assert_eq!(job.atomic_fetch(other, 4, Update::Or, 3_u32)?, 10);
    assert_eq!(job.atomic_fetch(other, 4, Update::Swap, 1_u32)?, 11);
    assert_eq!(job.atomic_compare_swap(other, 0, -3_i32, 5)?, -3);
    job.atomic_compare_update(other, 4, 1_u32, 7)?;
    job.atomic_update(other, 8, Update::Min, i64::MIN)?;

    assert_eq!(job.wait_until(&own, 8, Comparison::Less, 0_i64, None)?, i64::MIN);
    assert_eq!(contents(&own)[..8], [5_u32.to_ne_bytes(), 7_u32.to_ne_bytes()].concat());
    let wait_at =
        |at| kind(job.wait_until(&own, at, Comparison::Less, 1_u64, Some(Duration::ZERO)));
    assert_eq!(wait_at(8), Some(ErrorKind::TimedOut));
    assert_eq!([4, 16].map(wait_at), [Some(ErrorKind::InvalidInput); 2]);
    assert_eq!(
        kind(job.atomic_update(other, 2, Update::Add, 1_u32)),
        Some(ErrorKind::InvalidInput)
    );
    job.barrier()
}

fn the_descriptor_is_readable_while_a_probe_has_an_event(job: Job) -> photon::Result<()> {
    let (fd, peer) = (job.completion_fd()?, 1 - job.rank());
    let at_once = Timespec { tv_sec: 0, tv_nsec: 0 };
    let is_readable = |timeout| poll(&mut [PollFd::new(&fd, PollFlags::IN)], timeout) == Ok(1);
    for id in 0..20 {
        // The descriptor may be raised a moment after its event was taken.
        while is_readable(Some(&at_once)) {
            assert_eq!(job.probe()?, None);
        }
        job.barrier()?;
        job.notify(peer, id)?;
        assert!(is_readable(None));
        assert_eq!(job.wait()?, Event::Remote { peer, id });
    }
    job.barrier()
}

fn bad_arguments_are_errors(job: Job) -> photon::Result<()> {
    let (region, small) = (job.allocate(16)?, job.allocate(8)?);
    let (own, (three, four)) = (small.descriptor(), (3, 4));
    let outcomes = [
        region.read(9, &mut [0; 8]),
        region.write(usize::MAX, &[0; 2]),
        job.put(&region, .., &own, 0, Ids::NONE),
        job.put(&region, 16..17, &own, 0, Ids::NONE),
        job.put(&region, four..three, &own, 0, Ids::NONE),
        job.get(&region, ..=usize::MAX, &own, 0, Ids::NONE),
        job.get(&region, ..8, &own, u64::MAX, Ids::NONE),
        job.fetch_add(&region.descriptor(), 4, 1).map(drop),
        job.fetch_add(&own, 8, 1).map(drop),
        job.notify(1, 0),
        job.flush(u32::MAX),
    ];
    assert_eq!(outcomes.map(kind), [Some(ErrorKind::InvalidInput); 11]);
    assert_eq!(kind(job.allocate(usize::MAX)), Some(ErrorKind::OutOfMemory));
    assert_eq!(job.probe()?, None);
    job.with_region(&mut [], |empty| job.put(empty, .., &empty.descriptor(), 0, Ids::NONE))?
}

fn a_source_may_be_dropped_under_its_put(job: Job) -> photon::Result<()> {
    let target = job.allocate(LONG)?;
    let there = job.exchange(&target)?[1 - job.rank() as usize];
    job.put(&filled(&job, &pattern(LONG, 1))?, .., &there, 0, Ids::NONE)?;
    job.barrier()?;
    assert!(contents(&target) == pattern(LONG, 1));
    job.barrier()?;

    let mut bytes = pattern(LONG, 2);
    job.with_region(&mut bytes, |source| job.put(source, .., &there, 0, Ids::NONE))??;
    bytes.fill(0);
    job.barrier()?;
    assert!(contents(&target) == pattern(LONG, 2));
    Ok(())
}

fn a_scope_waits_for_its_get_even_in_a_panic(job: Job) -> photon::Result<()> {
    let source = filled(&job, &pattern(LONG, 3))?;
    let there = job.exchange(&source)?[1 - job.rank() as usize];
    let mut bytes = vec![0; LONG];
    let outcome = panic::catch_unwind(AssertUnwindSafe(|| {
        job.with_region(&mut bytes, |into| {
            job.get(into, .., &there, 0, Ids::NONE).unwrap();
            panic::resume_unwind(Box::new(()))
        })
    }));
    assert_eq!(bytes.last(), pattern(LONG, 3).last());
    assert!(outcome.is_err() && bytes == pattern(LONG, 3));
    job.barrier()
}

fn stale_and_forged_descriptors_are_refused(job: Job) -> photon::Result<()> {
    let (peer, mut borrowed, private) = (1 - job.rank(), [7; 1024], vec![7_u8; 1024]);
    let (source, live) = (filled(&job, &[1; 1024])?, job.allocate(1024)?);
    let ended = job.with_region(&mut borrowed, |region| job.exchange(region))??[peer as usize];
    let dropped = job.exchange(&job.allocate(1024)?)?[peer as usize];
    let successor = job.allocate(1024)?;
    // A real key with the address of memory that was never lent, and that address with no key.
    let mut forged = live.descriptor().to_bytes();
    forged[..8].copy_from_slice(&(private.as_ptr().expose_provenance() as u64).to_le_bytes());
    let mut forged: [u8; RemoteRegion::ENCODED_LEN] =
        job.allgather(&forged)?.as_chunks().0[peer as usize];
    let moved = RemoteRegion::from_bytes(forged);
    forged[16..32].fill(0);

    for target in [ended, dropped, moved, RemoteRegion::from_bytes(forged)] {
        for len in [8, 1024] {
            let put = job.put(&source, ..len, &target, 0, Ids::remote(1));
            let outcome = put.and_then(|()| job.flush(peer));
            assert_eq!(kind(outcome), Some(ErrorKind::Refused), "{len} bytes to {target:?}");
            while job.probe() != Ok(None) {}
        }
        assert_eq!(kind(job.fetch_add(&target, 0, 1)), Some(ErrorKind::Refused));
    }
    // Over shm the refusal may be known during the post.
    match job.get(&source, .., &dropped, 0, Ids::local(6)) {
        Ok(()) => assert_eq!(job.wait().unwrap_err().operation(), Some((peer, 6))),
        Err(error) => assert_eq!(error.kind(), ErrorKind::Refused),
    }
    job.barrier()?;
    assert!(borrowed == [7; 1024] && private == [7; 1024] && contents(&successor) == [0; 1024]);
    Ok(())
}

fn a_region_outlives_its_job_and_is_no_use_in_the_next(first: Job) -> photon::Result<()> {
    let old = filled(&first, b"outlives")?;
    first.barrier()?;
    drop(first);
    assert_eq!(contents(&old), b"outlives");

    let job = Job::init()?;
    let new = job.allocate(8)?;
    let put = job.put(&old, .., &new.descriptor(), 0, Ids::NONE);
    assert_eq!(kind(put), Some(ErrorKind::InvalidInput));
    assert_eq!(kind(job.fetch_add(&old.descriptor(), 0, 1)), Some(ErrorKind::Refused));
    drop(old);
    assert_eq!(job.fetch_add(&new.descriptor(), 0, 1)?, 0);
    job.barrier()
}

fn exit_delivers_what_was_posted(job: Job) -> photon::Result<()> {
    let region = filled(&job, &pattern(LONG, job.rank()))?;
    let there = job.exchange(&region)?[1];
    if job.rank() == 0 {
        job.put(&region, .., &there, 0, Ids::remote(8))?;
        mem::forget(job);
        process::exit(0);
    }
    assert_eq!(job.wait()?, Event::Remote { peer: 0, id: 8 });
    assert!(contents(&region) == pattern(LONG, 0));
    assert_eq!(kind(job.wait()), Some(ErrorKind::Disconnected));
    Ok(())
}

fn a_forked_child_gets_errors_and_harms_nothing(job: Job) -> photon::Result<()> {
    let region = job.allocate(8)?;
    let there = job.exchange(&region)?[1 - job.rank() as usize];
    let mut status = -1;
    // SAFETY: the child takes no lock but the allocator's, which the C library resets.
    unsafe {
        let child = libc::fork();
        if child == 0 {
            let kinds = [job.barrier(), region.read(0, &mut [0; 8])].map(kind);
            drop((job, region));
            libc::_exit((kinds != [Some(ErrorKind::Unavailable); 2]).into());
        }
        libc::waitpid(child, &mut status, 0);
    }
    assert_eq!((status, job.fetch_add(&there, 0, 5)?), (0, 0));
    job.barrier()?;
    assert_eq!(contents(&region), 5_u64.to_ne_bytes());
    Ok(())
}
