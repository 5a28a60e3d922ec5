//! Switchboards in one process, stepped by hand.

use std::cell::RefCell;

use super::message::Message;
use super::*;
use crate::secret::Secret;
use crate::testing::Arena;
use crate::transport::shm::Shm;

#[derive(Default)]
struct Calls(RefCell<Vec<Result<Rank, Fault>>>);

impl Subscriber for Calls {
    fn connected(&self, peer: Rank, _: AnyLink) {
        self.0.borrow_mut().push(Ok(peer));
    }

    fn disconnected(&self, _: Rank, fault: Fault) {
        self.0.borrow_mut().push(Err(fault));
    }
}

struct Office {
    board: Switchboard,
    calls: Calls,
}

impl Office {
    fn pair(secrets: [&str; 2]) -> [Self; 2] {
        let porches = [(); 2].map(|()| Porch::open().unwrap());
        let addresses = porches.each_ref().map(|porch| porch.address);
        let mut ranks = (0..).zip(secrets);
        porches.map(|porch| {
            let (rank, secret) = ranks.next().unwrap();
            let transport = Arc::new(Shm::new(rank, 2, Arena::new(0).registry).unwrap());
            let me = Identity { rank, size: 2, secret: Secret::new(secret.as_bytes()), transport };
            let poller = Arc::new(Poller::new().unwrap());
            let board = Switchboard::new(me, porch, addresses.into(), poller).unwrap();
            Self { board, calls: Calls::default() }
        })
    }

    fn dial(&mut self) {
        self.board.connect(1 - self.board.me.rank, &self.calls);
    }

    /// Says whether there was anything to do.
    fn step(&mut self) -> bool {
        let mut busy = self.board.next_retry().is_some();
        self.board.retry(Instant::now() + RETRY_AFTER, &self.calls);
        let poller = self.board.poller.clone();
        let handle = |token| {
            busy = true;
            self.board.handle(token, &self.calls);
        };
        poller.wait(Some(Duration::ZERO), handle).unwrap();
        busy
    }

    fn intruder(&self) -> Socket {
        Socket::connect(&socket_name(&self.board.addresses[self.board.me.rank as usize])).unwrap()
    }
}

fn settle(offices: &mut [Office]) {
    let rounds = (0..10_000).take_while(|_| offices.iter_mut().any(Office::step)).count();
    assert!(rounds < 10_000, "the switchboards never come to rest");
}

#[test]
fn two_ranks_that_dial_at_any_moments_get_one_link() {
    for seed in 0..200 {
        let mut random = fastrand::Rng::with_seed(seed);
        let mut offices = Office::pair(["ours"; 2]);
        for _ in 0..12 {
            let office = &mut offices[random.usize(..2)];
            if random.u8(..3) == 0 { office.dial() } else { _ = office.step() }
        }
        offices[0].dial();
        settle(&mut offices);
        for (office, peer) in offices.iter().zip([1, 0]) {
            assert_eq!(office.calls.0.take(), [Ok(peer)], "seed {seed}");
            assert_eq!(office.board.lines.len(), 1, "seed {seed}");
        }
    }
}

#[test]
fn a_death_at_any_point_of_a_handshake_is_reported_once() {
    for seed in 0..200 {
        let mut random = fastrand::Rng::with_seed(seed);
        let mut offices = Vec::from(Office::pair(["ours"; 2]));
        random.shuffle(&mut offices);
        offices[..random.usize(1..=2)].iter_mut().for_each(Office::dial);
        (0..random.u8(..14)).for_each(|_| _ = offices[random.usize(..2)].step());
        offices.pop();
        settle(&mut offices);
        let calls = offices[0].calls.0.take();
        assert!(matches!(calls[..], [Err(_)] | [Ok(_), Err(_)]), "seed {seed}: {calls:?}");
        assert!(offices[0].board.lines.is_empty());
    }
}

#[test]
fn a_listener_without_the_secret_is_not_believed() {
    let mut offices = Office::pair(["ours", "theirs"]);
    offices[0].dial();
    settle(&mut offices);
    assert_eq!(
        offices[0].calls.0.take(),
        [Err(Fault::Protocol("it does not know the job's secret"))]
    );
    assert_eq!(offices[1].calls.0.take(), []);
}

#[test]
fn strangers_get_nothing_and_keep_nobody_out() {
    let mut offices = Office::pair(["ours"; 2]);
    let hello = Message::Hello { from: 0, nonce: Default::default() }.encode();
    let guess = Message::Offer { proof: Default::default(), half: &[0] }.encode();
    let scripts: [&[&[u8]]; 4] = [&[b"junk"], &[&guess], &[&hello, &guess], &[&hello, &hello]];
    for script in scripts {
        let intruder = offices[1].intruder();
        script.iter().for_each(|message| intruder.send(message, &[]).unwrap());
        settle(&mut offices);
        assert!(offices[1].board.lines.is_empty() && offices[1].board.contacts.is_empty());
    }

    // A rank that is slow to greet is pushed out by the silent ones, and dials again.
    offices[0].dial();
    let silent: Vec<Socket> = (0..MOST_STRANGERS + 5).map(|_| offices[1].intruder()).collect();
    settle(&mut offices[1..]);
    assert_eq!(offices[1].board.lines.len(), MOST_STRANGERS);
    settle(&mut offices);
    assert_eq!(offices.map(|office| office.calls.0.take()), [[Ok(1)], [Ok(0)]]);
    drop(silent);
}

#[test]
fn another_wire_version_is_named() {
    let mut greeting = Message::Ready.encode();
    greeting[6] ^= 0x80;
    assert_eq!(Message::decode(&greeting), Err("it speaks another version of the wire protocol"));
}
