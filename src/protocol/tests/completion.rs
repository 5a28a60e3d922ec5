//! Puts and gets with completion: bytes, order, exactly once, and the bounds.

use proptest::prelude::*;

use super::{ARENA, Job, PACKED, RANKS, Setting, settings};
use crate::Rank;
use crate::error::Error;
use crate::memory::{Key, Remote};
use crate::protocol::{Completion, Event, Id, Ids, Queues};
use crate::testing::{pattern, seeded};
use crate::transport::Local;

const LONGEST: usize = 64;
const MOST_STEPS: usize = ARENA / LONGEST / 2;

#[derive(Clone, Copy, Debug)]
struct Post {
    from: Rank,
    to: Rank,
    is_put: bool,
    len: usize,
    local_id: bool,
    remote_id: bool,
    by_pointer: bool,
    bad_key: bool,
}

#[derive(Clone, Debug)]
enum Step {
    Post(Post),
    Probe(Rank, Option<Rank>, bool),
    Background,
    Kill(Rank),
}

fn posts() -> impl Strategy<Value = Post> {
    let len = prop_oneof![Just(0), 1..=PACKED, PACKED..=LONGEST];
    (0..RANKS, 0..RANKS, len, any::<[bool; 4]>(), prop::bool::weighted(0.05)).prop_map(
        |(from, to, len, [is_put, local_id, remote_id, by_pointer], bad_key)| {
            let bad_key = bad_key && len > 0;
            Post { from, to, is_put, len, local_id, remote_id, by_pointer, bad_key }
        },
    )
}

fn steps() -> impl Strategy<Value = Vec<Step>> {
    let probe = (0..RANKS, prop::option::of(0..RANKS), any::<bool>());
    let step = prop_oneof![
        150 => posts().prop_map(Step::Post),
        120 => probe.prop_map(|(rank, sender, local)| Step::Probe(rank, sender, local)),
        120 => Just(Step::Background),
        1 => (0..RANKS).prop_map(Step::Kill),
    ];
    prop::collection::vec(step, 0..MOST_STEPS)
}

/// An accepted operation, and what has been reported of it.
struct Accepted {
    post: Post,
    /// Where its data goes, and what must be there.
    landing: (Rank, usize, Vec<u8>),
    local_seen: bool,
    remote_seen: bool,
    failed: bool,
}

struct Model {
    job: Job,
    /// An operation's id is its position here, plus one.
    accepted: Vec<Accepted>,
    anonymous_failures: [usize; RANKS as usize],
}

impl Accepted {
    fn is_between(&self, from: Rank, to: Rank) -> bool {
        (self.post.from, self.post.to) == (from, to)
    }

    fn is_good_put(&self) -> bool {
        self.post.is_put && !self.post.bad_key
    }

    /// It may complete locally before it lands.
    fn is_packed(&self) -> bool {
        self.post.is_put && self.post.remote_id && self.post.len <= PACKED
    }
}

impl Model {
    fn new(setting: Setting) -> Self {
        Self {
            job: Job::new(setting),
            accepted: Vec::new(),
            anonymous_failures: Default::default(),
        }
    }

    /// Each operation has a slot of its own at each end. A get reads that of the pair's last put.
    fn post(&mut self, post: Post) -> Result<(), Error> {
        let number = self.accepted.len();
        let (here, mut there) = (2 * number * LONGEST, (2 * number + 1) * LONGEST);
        let (ours, theirs) = (self.job.arena(post.from), self.job.arena(post.to));
        let mut data = pattern(number, post.len);
        let mut earlier = self.accepted.iter().rev();
        let (local, landing) = if post.is_put {
            ours.write(here, &data);
            (Local::Put(ours.part(here, post.len).as_source()), (post.to, there, data))
        } else {
            match earlier.find(|op| op.is_between(post.from, post.to) && op.is_good_put()) {
                Some(put) => (there, data) = (put.landing.1, put.landing.2.clone()),
                None => theirs.write(there, &data),
            }
            data.resize(post.len, 0);
            (Local::Get(ours.part(here, post.len)), (post.from, here, data))
        };
        let remote = theirs.remote(there);
        let key = if post.bad_key { Key { id: 1, token: 1 } } else { remote.key };
        let bytes = (number as u32 + 1).to_le_bytes();
        let id = if post.by_pointer {
            Id::Bytes(bytes[..].into())
        } else {
            Id::Value(number as u64 + 1)
        };
        let ids = Ids { local: post.local_id.then_some(id), remote: post.remote_id.then_some(id) };
        let engine = self.job.engine(post.from);
        let live = engine.remaining(Some(post.to));
        let (to, value) = (Remote { key, ..remote }, number as u64 + 1);
        let quickly =
            |data| engine.try_put(post.to, (data, true), to, post.local_id.then_some(value), value);
        let plain = post.remote_id && !post.by_pointer && post.len > 0;
        let posted = match local {
            Local::Put(data) if plain && quickly(data) => Ok(()),
            _ => engine.transfer_with_completion(post.to, (local, false), to, ids),
        };
        match posted {
            Ok(()) => assert!(live < engine.limits.requests.into()),
            Err(Error::TooManyRequests { limit, .. }) => assert!(live >= limit.into()),
            Err(Error::Peer { .. }) => assert!(post.bad_key || !self.job.is_alive(post.to)),
            Err(other) => panic!("{other}"),
        }
        let op = Accepted { post, landing, local_seen: false, remote_seen: false, failed: false };
        if posted.is_err() || op.is_packed() {
            ours.write(here, &[0; LONGEST]);
        }
        if posted.is_err() {
            theirs.write((2 * number + 1) * LONGEST, &[0; LONGEST]);
        }
        posted.map(|()| self.accepted.push(op))
    }

    fn number_of(&self, completion: &Completion) -> Option<usize> {
        let (value, by_pointer) = match completion.id() {
            Id::Value(value) => (value, false),
            Id::Bytes(bytes) => {
                (u32::from_le_bytes(bytes.to_vec().try_into().unwrap()).into(), true)
            }
        };
        let number = (value as usize).checked_sub(1)?;
        assert_eq!(self.accepted[number].post.by_pointer, by_pointer);
        Some(number)
    }

    fn has_landed(&self, op: &Accepted) -> bool {
        let (rank, offset, data) = &op.landing;
        self.job.arena(*rank).read(*offset, data.len()) == *data
    }

    /// Says whether there was an event.
    fn probe(&mut self, rank: Rank, sender: Option<Rank>, local: bool) -> bool {
        let engine = self.job.engine(rank);
        let quick = sender.is_none().then(|| engine.try_take(local)).flatten();
        let event = quick
            .map(|(peer, id)| Event { is_local: local, peer, completion: Id::Value(id).into() })
            .or_else(|| engine.probe(sender, Queues { local, remote: !local }));
        let Some(Event { is_local, peer, completion }) = event else { return false };
        assert_eq!(is_local, local);
        match (self.number_of(&completion), completion.fault()) {
            (Some(number), None) if !local => {
                assert!(sender.is_none_or(|sender| sender == peer));
                self.check_remote(peer, rank, number);
            }
            (Some(number), fault) => {
                let op = &self.accepted[number];
                assert!(local && op.is_between(rank, peer) && op.post.local_id && !op.local_seen);
                match fault {
                    None => assert!(op.is_packed() || (self.has_landed(op) && !op.post.bad_key)),
                    Some(_) => assert!(op.post.bad_key || !self.job.is_alive(peer)),
                }
                let op = &mut self.accepted[number];
                (op.local_seen, op.failed) = (true, fault.is_some());
            }
            (None, fault) => {
                assert!(local && fault.is_some());
                self.anonymous_failures[rank as usize] += usize::from(self.job.is_alive(peer));
            }
        }
        true
    }

    fn check_remote(&mut self, from: Rank, to: Rank, number: usize) {
        let op = &self.accepted[number];
        assert!(op.is_between(from, to) && op.post.remote_id && !op.remote_seen);
        assert!(!op.post.bad_key && self.has_landed(op));
        if op.post.is_put {
            let earlier = self.accepted[..number].iter();
            for put in earlier.filter(|put| put.is_between(from, to) && put.is_good_put()) {
                assert!(self.has_landed(put) && put.remote_seen == put.post.remote_id);
            }
        }
        self.accepted[number].remote_seen = true;
    }

    fn check_bounds(&self) {
        for (rank, peer) in (0..RANKS).flat_map(|rank| (0..RANKS).map(move |peer| (rank, peer))) {
            let engine = self.job.engine(rank);
            let held = engine.peer(peer).lock().books.remote_events.len();
            assert!(held <= engine.limits.requests as usize);
        }
    }

    fn drain(&mut self, local: bool) -> bool {
        self.job.settle();
        let mut events = 0;
        for rank in self.job.living() {
            while self.probe(rank, None, local) {
                events += 1;
            }
        }
        events > 0
    }

    fn finish(mut self) {
        while self.drain(true) | self.drain(false) {}
        self.job.assert_idle();
        let mut unnamed_failures = [0; RANKS as usize];
        for op in self.accepted.iter().filter(|op| self.job.is_alive(op.post.from)) {
            assert_eq!(op.local_seen, op.post.local_id);
            if self.job.is_alive(op.post.to) {
                assert_eq!(op.remote_seen, op.post.remote_id && !op.post.bad_key);
                assert!(op.post.bad_key || self.has_landed(op));
                unnamed_failures[op.post.from as usize] += (op.post.bad_key && !op.failed) as usize;
            }
        }
        if self.job.dead.is_none() {
            assert_eq!(self.anonymous_failures, unnamed_failures);
        }
    }
}

proptest! {
    #![proptest_config(seeded(300))]

    #[test]
    fn any_mix_keeps_the_promises(
        setting in settings(prop_oneof![1..5_u32, Just(1000)]),
        steps in steps(),
    ) {
        let mut model = Model::new(setting);
        for step in steps {
            match step {
                Step::Post(post) if model.job.is_alive(post.from) => _ = model.post(post),
                Step::Probe(rank, sender, local) if model.job.is_alive(rank) => {
                    model.probe(rank, sender, local);
                }
                Step::Kill(victim) => model.job.kill(victim),
                _ => model.job.background_step(),
            }
            model.check_bounds();
        }
        model.finish();
    }

    #[test]
    fn local_completion_needs_no_call_by_the_target(
        setting in settings(Just(1000)),
        posts in prop::collection::vec(posts(), 0..200),
    ) {
        let mut model = Model::new(setting);
        posts.into_iter().for_each(|post| _ = model.post(post));
        model.drain(true);
        prop_assert!(model.job.engines.iter().all(|engine| engine.remaining(None) == 0));
        model.finish();
    }

    /// The sender waits only at the bound: each probed event lets exactly one more through.
    #[test]
    fn the_bound_on_unprobed_events_is_exact(setting in settings(1..9_u32), post in posts()) {
        let post = Post { from: 0, to: 1, local_id: true, remote_id: true, bad_key: false, ..post };
        let mut model = Model::new(setting);
        for _ in 0..setting.max_rd[1] {
            model.post(post).unwrap();
            prop_assert!(model.drain(true));
        }
        for _ in 0..20 {
            model.post(post).unwrap();
            prop_assert!(!model.drain(true));
            prop_assert!(model.has_landed(model.accepted.last().unwrap()));
            prop_assert!(model.probe(1, None, false));
            prop_assert!(model.drain(true));
        }
        model.finish();
    }
}
