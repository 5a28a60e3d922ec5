//! A rank whose one peer sends anything.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::sync::Arc;
use std::time::Duration;

use super::frames::{PART, Victim, frame};
use super::input::Input;
use crate::Rank;
use crate::bootstrap::{Exchange, Place};
use crate::error::SetupError;
use crate::job::{Communicator, Id, Ids, Intent, Job, Ledger, Pattern, Queues, Share, Wanted};
use crate::memory::{Extent, Key, Registry, Remote};
use crate::numeric::{Element, Operator};
use crate::rma::{Client, PieceMap, Stride};
use crate::settings::TransportKind;
use crate::sys::fd::Fd;
use crate::testing::ranks;
use crate::transport::in_memory::Pipe;
use crate::transport::shm::IsolatedShm;
use crate::transport::{AnyChannel, Connecting, Local, Setup, Transport};

const PEER: Rank = 1;

/// Makes rank 0 believe in a rank 1 that is just like it.
struct Mirror;

impl Exchange for Mirror {
    fn place(&self) -> Place {
        Place { rank: 0, size: 2 }
    }

    fn allgather(&mut self, mine: &[u8]) -> Result<Vec<u8>, SetupError> {
        Ok(mine.repeat(2))
    }
}

/// Makes one of the program's calls. Any of them may fail.
fn call(input: &mut Input<'_>, job: &Job, victim: Victim, remote: Remote) {
    let (len, ledger) =
        (input.choose(&[8, 33, PART]), input.choose(&[Ledger::Send, Ledger::Receive]));
    let (ours, output) = (victim.writable().part(0, len), victim.output().part(0, len));
    let ids = Ids { local: Some(Id::Value(1)), remote: Some(Id::Value(2)) };
    match input.byte() % 10 {
        0 => _ = job.put_with_completion(PEER, (ours.as_source(), true), remote, ids),
        1 => _ = job.get_with_completion(PEER, (output, true), remote, ids),
        2 => _ = job.post_buffer(PEER, ledger, ours.as_source(), 1),
        3 => _ = job.send_message(PEER, ours.as_source()),
        4 => _ = job.post_flush(None),
        5 => _ = job.peek_message(None).map(|it| job.receive(it.request, output)),
        6 => {
            if let Ok(Some(handle)) = job.take_offer(PEER, Wanted { ledger, tag: -1, size: None }) {
                let local = input.choose(&[Local::Get(ours), Local::Put(ours.as_source())]);
                let _ = job.post_transfer(handle, PEER, local, 1, 0);
                let _ = job.send_fin(handle, PEER, true);
            }
        }
        7 => {
            let share = Share {
                pattern: input.choose(&[Pattern::Allreduce, Pattern::Scan]),
                is_blocking: false,
                len: 8,
                input: Some(ours.part(0, 8).as_source()),
                output: Some(output.part(0, 8)),
                element: Some(Element::U64),
                operator: Some(Operator::Sum),
            };
            let request = job.intend_collective(Intent::new(Communicator(0), 0, None));
            let _ = request.map(|request| job.join_collective(request, |_, _| Ok(share)));
        }
        8 => {
            let backwards = Stride { count: 2, local: 4 - len as i64, remote: 8 };
            let map = PieceMap::strided(4, [backwards].into_iter()).unwrap();
            let local = input.choose(&[Local::Get(ours), Local::Put(ours.as_source())]);
            let _ = job.post_pieces(PEER, map, (local, Some(Key::NONE)), remote, ids);
        }
        _ => _ = job.probe(None, Queues { local: true, remote: true }),
    }
}

/// Sends frames through `far` to a rank that has `near`. `meddle` is called before each poll.
fn attack(mut input: Input<'_>, [near, mut far]: [AnyChannel; 2], meddle: impl Fn(&mut Input<'_>)) {
    thread_local! {
        static REGISTRY: &'static Registry = Box::leak(Box::new(Registry::empty()));
    }
    let (registry, victim) = (REGISTRY.with(|it| *it), Victim::new());
    let job = ranks::join(&mut Mirror, TransportKind::Tcp, registry);
    // Without its thread, the rank does the same in each run.
    job.worker().stop();
    let address = victim.writable().as_source().address() as u64;
    let extent = Extent::new(address, PART as u64).unwrap();
    // SAFETY: the memory is leaked, and only ever copied.
    unsafe { registry.register(extent) }.unwrap();
    let remote = Remote { address, key: registry.lookup(extent).unwrap().key() };
    let places = [remote, remote, Remote { address: address - 16, ..remote }];
    assert!(job.worker().lock(PEER).attach(near));
    while !input.is_spent() && job.worker().lock(PEER).failure().is_none() {
        if input.byte() % 4 == 3 {
            call(&mut input, &job, victim, remote);
            continue;
        }
        let (header, body) = frame(&mut input, &places);
        far.send(header, body[..body.len().min(far.capabilities().frame_len)].into());
        meddle(&mut input);
        job.worker().lock(PEER).poll();
        job.poll();
    }
    drop(job);
    registry.clear(None);
    registry.detach();
    victim.check_guards();
}

/// The frames and messages of a job.
pub fn job_frames(bytes: &[u8]) {
    attack(Input(bytes), Pipe::pair(1 << 10, 8).map(AnyChannel::new), |_| {});
}

fn half_of_a_ring_pair(dialed: bool) -> Box<dyn Connecting> {
    let setup = Setup {
        peer: PEER,
        signal: Arc::default(),
        poll_set: None,
        dialed,
        path: 0,
        process: None,
        local_address: None,
        trial: Duration::ZERO,
        data_socket: None,
        has_control_socket: true,
        wake_peer: std::sync::Arc::new(|| {}),
    };
    Arc::new(IsolatedShm).prepare(setup).unwrap()
}

/// The bytes of the shared memory that an untrusted peer writes: its cursors, cells and bodies.
pub fn shm_ring(bytes: &[u8]) {
    let mut halves = [false, true].map(half_of_a_ring_pair);
    let files = halves.each_ref().map(|it| it.describe().1[0].try_clone_to_owned().unwrap());
    for (half, theirs) in halves.iter_mut().zip(files.iter().rev()) {
        let descriptor = Fd::open(|| rustix::io::dup(theirs)).unwrap();
        half.join(&[0], [descriptor].into_iter().collect()).unwrap();
    }
    let channels = halves.map(|mut it| it.complete().unwrap().unwrap());
    // The peer has the files of both directions, and can write to either.
    let files = files.map(File::from);
    attack(Input(bytes), channels, |input| {
        for _ in 0..input.byte() % 3 {
            let line = u64::from(input.byte() % 32) * 128;
            let offset =
                line + u64::from(input.choose(&[0, 1, 2, 3, 4, 5, 6, 7, 8, 16, 24, 32_u8]));
            let (file, len) = (&files[usize::from(input.byte() < 224)], input.byte() % 9);
            file.write_all_at(input.take(len.into()), offset).unwrap();
        }
    });
}
