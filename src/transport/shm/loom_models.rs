//! The lock-free protocols under every interleaving and reordering that loom can produce.

use loom::sync::Arc;
use loom::sync::atomic::Ordering::{Acquire, Relaxed};
use loom::sync::atomic::{AtomicBool, AtomicU32};
use loom::thread;

use super::claims::Claims;
use super::ring::{INLINE, Reader, Ring, Writer};
use super::wakeup::{ReadyPeers, Watch};
use crate::sys::bytes::Source;
use crate::sys::sync::{IS_WEAKENED, store_in_order};

/// Two cells, and room for two long bodies before it wraps.
type Tiny = Ring<2, 512>;

const LONG: usize = Tiny::LONGEST_BODY;

fn explore(model: impl Fn() + Send + Sync + 'static) {
    let mut builder = loom::model::Builder::new();
    builder.preemption_bound = Some(3);
    builder.check(model);
}

fn write(writer: &mut Writer, ring: &Tiny, number: u8, len: usize) -> bool {
    let body = vec![number; len];
    writer.write(ring, number.into(), [number.into(); 3], len, |to| to.copy_from(body[..].into()))
}

/// Polls until `attempt` gives something.
fn eventually<T>(mut attempt: impl FnMut() -> Option<T>) -> T {
    loop {
        match attempt() {
            Some(value) => return value,
            None => thread::yield_now(),
        }
    }
}

#[test]
fn loom_frames_arrive_whole_and_their_room_is_reused_only_after_release() {
    const LENGTHS: [usize; 4] = [LONG, INLINE, LONG, LONG];
    explore(|| {
        let ring = Arc::new(Tiny::default());
        let writers = ring.clone();
        let writing = thread::spawn(move || {
            let mut writer = Writer::default();
            for (number, len) in (1..).zip(LENGTHS) {
                while !write(&mut writer, &writers, number, len) {
                    eventually(|| writer.reclaim(&writers).0.then_some(()));
                }
            }
        });
        let mut reader = Reader::default();
        for (number, len) in (1_u8..).zip(LENGTHS) {
            let frame = eventually(|| reader.peek(&ring).unwrap());
            assert_eq!((frame.tag, frame.words), (number.into(), [number.into(); 3]));
            assert_eq!(frame.body.to_vec(), vec![number; len]);
            reader.advance();
            reader.release(&ring, 0);
        }
        writing.join().unwrap();
    });
}

#[test]
#[should_panic(expected = "Causality violation")]
fn loom_a_weaker_publishing_store_is_caught() {
    IS_WEAKENED.set(true);
    explore(|| {
        let ring = Arc::new(Tiny::default());
        let writers = ring.clone();
        thread::spawn(move || write(&mut Writer::default(), &writers, 1, LONG));
        eventually(|| Reader::default().peek(&ring).unwrap());
    });
}

/// A long put and then a short one land, in the way that `Destination::land` stores them, while a
/// program watches the last word of each.
fn watch_two_puts() {
    explore(|| {
        let words = Arc::new([(); 3].map(|()| AtomicU32::new(0)));
        let targets = words.clone();
        thread::spawn(move || {
            let store = |index: usize| targets[index].store(1, Relaxed);
            store_in_order(|| store(0), || store(1));
            store_in_order(|| (), || store(2));
        });
        for last in [2, 1] {
            let is_there = |word: &AtomicU32| word.load(Relaxed) == 1;
            if words[last].load(Acquire) == 1 {
                assert!(words[..last].iter().all(is_there), "the last word came early");
            }
        }
    });
}

#[test]
fn loom_the_last_word_of_a_put_shows_that_put_and_the_earlier_ones() {
    watch_two_puts();
}

#[test]
#[should_panic(expected = "the last word came early")]
fn loom_landing_without_its_fence_is_caught() {
    IS_WEAKENED.set(true);
    watch_two_puts();
}

/// What a sleeper shares with its senders.
#[derive(Default)]
struct Sleeper {
    rings: [Tiny; 2],
    watches: [Watch; 2],
    ready: ReadyPeers<1>,
    doorbell: AtomicBool,
}

impl Sleeper {
    /// The thread says whether it took the ring to be watched, and so made no call.
    fn send(sleeper: &Arc<Self>, sender: usize) -> thread::JoinHandle<bool> {
        let sleeper = sleeper.clone();
        thread::spawn(move || {
            assert!(write(&mut Writer::default(), &sleeper.rings[sender], 1, 0));
            let seems_watched = sleeper.watches[sender].will_notice();
            if !seems_watched {
                sleeper.ready.insert(2, sender as u32, || _ = sleeper.doorbell.swap(true, Relaxed));
            }
            seems_watched
        })
    }

    /// Arms the doorbell and takes the last look before sleep. Gives the senders whose frames it sees.
    fn prepare_to_sleep(&self, number: u32, mut looked_at: Vec<usize>) -> Vec<usize> {
        self.ready.arm(number);
        self.ready.drain(2, &mut |peer| {
            assert!(self.rings[peer as usize].has(0), "a peer was ready before its frame");
            looked_at.push(peer as usize);
        });
        looked_at.retain(|&sender| self.rings[sender].has(0));
        looked_at
    }
}

#[test]
fn loom_a_rank_that_stops_watching_and_sleeps_misses_no_frame() {
    explore(|| {
        let sleeper = Arc::new(Sleeper::default());
        sleeper.watches[0].set(true);
        let sending = Sleeper::send(&sleeper, 0);
        sleeper.watches[0].set(false);
        let seen = sleeper.prepare_to_sleep(1, vec![0]);
        // A sender that saw the old flag has only a light fence, and so may be missed by the first
        // look. Its store arrives within the grace period, for which the join stands. A sender
        // that comes any later sees the new flag, and gets no help from the second look.
        let was_in_grace = sending.join().unwrap();
        let seen_later = was_in_grace && sleeper.rings[0].has(0);
        assert!(seen.contains(&0) || seen_later || sleeper.doorbell.load(Relaxed));
    });
}

#[test]
fn loom_a_late_caller_does_not_disarm_the_next_sleep() {
    explore(|| {
        let sleeper = Arc::new(Sleeper::default());
        sleeper.ready.arm(1);
        let sending = [0, 1].map(|sender| Sleeper::send(&sleeper, sender));
        // The rank wakes for some reason, and goes back to sleep.
        sleeper.doorbell.swap(false, Relaxed);
        let seen = sleeper.prepare_to_sleep(3, Vec::new());
        sending.into_iter().for_each(|sender| assert!(!sender.join().unwrap()));
        assert!(seen.len() == 2 || sleeper.doorbell.load(Relaxed));
    });
}

#[test]
fn loom_each_chunk_of_a_shared_copy_is_copied_once_and_seen_by_the_initiator() {
    const CHUNKS: u32 = 3;
    explore(|| {
        let shared =
            Arc::new((Claims::default(), [(); CHUNKS as usize].map(|()| AtomicU32::new(0))));
        let (claims, copies) = &*shared;
        claims.open(2, CHUNKS);
        let helpers = shared.clone();
        let helping = thread::spawn(move || {
            let (claims, copies) = &*helpers;
            assert_eq!(claims.claim_back(1), None, "that copy is over");
            while let Some(chunk) = claims.claim_back(2) {
                copies[chunk as usize].fetch_add(1, Relaxed);
                claims.report(true);
            }
        });
        while let Some(chunk) = claims.claim_front(2) {
            copies[chunk as usize].fetch_add(1, Relaxed);
        }
        let first = claims.close(2);
        assert!(eventually(|| claims.outcome(CHUNKS - first)));
        assert!(copies.iter().all(|copies| copies.load(Relaxed) == 1));
        helping.join().unwrap();
    });
}
