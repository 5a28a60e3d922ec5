//! Switchboards in one process, stepped by hand.

use std::cell::RefCell;
use std::ffi::CStr;
use std::io::{Read, Write};
use std::net::{SocketAddr, TcpListener, TcpStream};

use super::message::Message;
use super::*;
use crate::secret::Secret;
use crate::settings::TransportKind;
use crate::sys::interfaces::Filter;
use crate::testing::Arena;
use crate::transport::Transports;
use crate::transport::rdma::mock::{Mock, USUAL};
use crate::transport::rdma::{Opened, Rdma};
use crate::transport::shm::Shm;

const TIMEOUT: Duration = Duration::from_secs(60);

#[derive(Default)]
struct Calls(RefCell<Vec<Result<&'static CStr, Fault>>>);

impl Subscriber for Calls {
    fn connected(&self, _: Rank, link: AnyLink, _: &'static CStr) {
        self.0.borrow_mut().push(Ok(link.name()));
    }

    fn disconnected(&self, _: Rank, fault: Fault) {
        self.0.borrow_mut().push(Err(fault));
    }
}

struct Office {
    board: Switchboard,
    calls: Calls,
    adapter: Mock,
}

/// How two ranks see each other.
#[derive(Clone, Copy, Debug)]
enum Distance {
    /// They have shared memory first.
    Near,
    /// Only TCP and the adapter join them.
    Far,
}

impl Distance {
    fn of_seed(seed: u64) -> Self {
        if seed.is_multiple_of(2) { Self::Near } else { Self::Far }
    }

    fn transport(self) -> &'static CStr {
        if let Self::Near = self { c"shm" } else { c"verbs" }
    }
}

impl Office {
    fn pair(secrets: [&str; 2], distance: Distance) -> [Self; 2] {
        Self::pair_in_order(secrets, distance, [TransportKind::Shm, TransportKind::Verbs])
    }

    fn pair_in_order(
        secrets: [&str; 2],
        distance: Distance,
        kinds: [TransportKind; 2],
    ) -> [Self; 2] {
        let network = Network::of_this_host(&Filter::default()).unwrap();
        let porches =
            [(); 2].map(|()| Porch::open(&network, Callers::Local, kinds.into_iter()).unwrap());
        let addresses = porches.each_ref().map(|Porch { address, .. }| match distance {
            Distance::Near => *address,
            Distance::Far => address.behind(&Vec::from_iter(address.doors())),
        });
        let mut ranks = (0..).zip(secrets).zip(Mock::pair(USUAL, 1));
        porches.map(|porch| {
            let ((rank, secret), adapter) = ranks.next().unwrap();
            let (mut transports, registry) = (Transports::default(), Arena::new(0).registry);
            for kind in kinds {
                match kind {
                    TransportKind::Shm => {
                        transports.add_shm(Arc::new(Shm::new(rank, 2, registry).unwrap()))
                    }
                    _ => {
                        let adapter = Arc::new(adapter.clone());
                        let opened = Opened { adapter, receives: 4, pins: true, caveat: None };
                        transports.add(Arc::new(Rdma::new(opened, (2, registry), TIMEOUT).unwrap()))
                    }
                }
            }
            let me = Identity {
                rank,
                secret: Secret::new(secret.as_bytes()),
                addresses: addresses.into(),
                network: network.clone(),
                timeout: TIMEOUT,
                transports: Arc::new(transports),
            };
            let board = Switchboard::new(me, porch, Arc::new(Poller::new().unwrap())).unwrap();
            Self { board, calls: Calls::default(), adapter }
        })
    }

    fn dial(&mut self) {
        self.board.connect(1 - self.board.me.rank, &self.calls);
    }

    /// Says whether there was anything to do, or will be within a second.
    fn step(&mut self) -> bool {
        let now = Instant::now();
        let mut busy = self.board.next_due().is_some_and(|due| due < now + Duration::from_secs(1));
        self.board.attend(now + RESUME_AFTER, &self.calls);
        let poller = self.board.poller.clone();
        let handle = |token| {
            busy = true;
            self.board.handle(token, &self.calls);
        };
        poller.wait(Some(Duration::ZERO), handle).unwrap();
        busy
    }

    fn address(&self) -> Address {
        self.board.me.addresses[self.board.me.rank as usize]
    }

    fn door(&self) -> SocketAddr {
        self.address().doors().next().unwrap()
    }

    fn intruder(&self) -> unix::Socket {
        unix::Socket::connect(&self.address().socket_name()).unwrap()
    }
}

fn settle(offices: &mut [Office]) {
    let deadline = Instant::now() + TIMEOUT;
    while offices.iter_mut().fold(false, |busy, office| office.step() | busy) {
        assert!(Instant::now() < deadline, "the switchboards never come to rest");
    }
}

#[test]
fn two_ranks_that_dial_at_any_moments_get_one_link() {
    for seed in 0..200 {
        let mut random = fastrand::Rng::with_seed(seed);
        let distance = Distance::of_seed(seed);
        let mut offices = Office::pair(["ours"; 2], distance);
        for _ in 0..12 {
            let office = &mut offices[random.usize(..2)];
            if random.u8(..3) == 0 { office.dial() } else { _ = office.step() }
        }
        offices[0].dial();
        settle(&mut offices);
        for office in &offices {
            assert_eq!(office.calls.0.take(), [Ok(distance.transport())], "seed {seed}");
            assert_eq!(office.board.lines.len(), 1, "seed {seed}");
        }
    }
}

#[test]
fn a_death_at_any_point_of_a_handshake_is_reported_once() {
    for seed in 0..200 {
        let mut random = fastrand::Rng::with_seed(seed);
        let mut offices = Vec::from(Office::pair(["ours"; 2], Distance::of_seed(seed)));
        random.shuffle(&mut offices);
        offices[..random.usize(1..=2)].iter_mut().for_each(Office::dial);
        (0..random.u8(..20)).for_each(|_| _ = offices[random.usize(..2)].step());
        offices.pop();
        settle(&mut offices);
        let calls = offices[0].calls.0.take();
        assert!(matches!(calls[..], [Err(_)] | [Ok(_), Err(_)]), "seed {seed}: {calls:?}");
        assert!(offices[0].board.lines.is_empty());
    }
}

#[test]
fn a_listener_without_the_secret_is_not_believed() {
    let mut offices = Office::pair(["ours", "theirs"], Distance::Near);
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
    let mut offices = Office::pair(["ours"; 2], Distance::Near);
    let hello = Message::Hello { from: 0, nonce: Default::default() }.encode();
    let guess =
        Message::Offer { proof: Default::default(), kind: TransportKind::Shm, half: &[0] }.encode();
    let scripts: [&[&[u8]]; 4] = [&[b"junk"], &[&guess], &[&hello, &guess], &[&hello, &hello]];
    for script in scripts {
        let intruder = offices[1].intruder();
        script.iter().for_each(|message| intruder.send(message, &[]).unwrap());
        settle(&mut offices);
        assert!(offices[1].board.lines.is_empty() && offices[1].board.contacts.is_empty());
    }

    // A rank that is slow to greet is pushed out by the silent ones, and dials again.
    offices[0].dial();
    let silent: Vec<_> = (0..MOST_STRANGERS + 5).map(|_| offices[1].intruder()).collect();
    settle(&mut offices[1..]);
    assert_eq!(offices[1].board.lines.len(), MOST_STRANGERS);
    settle(&mut offices);
    assert_eq!(offices.map(|office| office.calls.0.take()), [[Ok(c"shm")]; 2]);
    drop(silent);
}

#[test]
fn junk_an_oversized_length_and_silence_are_dropped_from_a_tcp_port() {
    let mut offices = Office::pair(["ours"; 2], Distance::Far);
    for bytes in [&b"\x04\0junk"[..], b"\xff\xff", b"\0\0", b"\x20\0half", b""] {
        let mut intruder = TcpStream::connect(offices[1].door()).unwrap();
        intruder.write_all(bytes).unwrap();
        settle(&mut offices);
        let Office { board, calls, .. } = &mut offices[1];
        assert_eq!(board.lines.len(), usize::from(matches!(bytes, [] | [0x20, ..])));
        board.attend(Instant::now() + STRANGERS_STAY, calls);
        assert!(board.lines.is_empty() && board.contacts.is_empty());
        assert!(matches!(intruder.read(&mut [0]), Ok(0) | Err(_)));
    }
}

#[test]
fn the_route_that_leads_to_the_peer_is_found_among_those_that_do_not() {
    let mut offices = Vec::from(Office::pair(["ours"; 2], Distance::Far));
    offices.extend(Office::pair(["another job's"; 2], Distance::Far));
    let silent = TcpListener::bind("127.0.0.1:0").unwrap();
    let closed = crate::sys::tcp::Reservation::new(offices[0].door().ip()).unwrap();
    let wrong =
        [silent.local_addr().unwrap(), offices[3].door(), offices[0].door(), closed.address()];
    let doors = [&wrong[..], &[offices[1].door()]].concat();
    offices[0].board.me.addresses[1] = offices[1].address().behind(&doors);
    offices[0].dial();
    settle(&mut offices);
    let calls = Vec::from_iter(offices.iter().map(|office| office.calls.0.take()));
    assert_eq!(calls, [vec![Ok(c"verbs")], vec![Ok(c"verbs")], vec![], vec![]]);
    assert_eq!(offices[0].board.lines.len(), 1);
}

#[test]
fn a_transport_that_fails_at_any_step_gives_way_to_the_next_or_fails_both_ends() {
    let kinds = [TransportKind::Verbs, TransportKind::Shm];
    for (side, step) in (0..2).flat_map(|side| (0..Mock::SETUP_STEPS).map(move |step| (side, step)))
    {
        for distance in [Distance::Near, Distance::Far] {
            let mut offices = Office::pair_in_order(["ours"; 2], distance, kinds);
            offices[side].adapter.fail_at_step(step);
            offices[0].dial();
            settle(&mut offices);
            offices[1].dial();
            settle(&mut offices);
            let calls = offices.map(|office| office.calls.0.take());
            let context = format!("side {side}, step {step}, {distance:?}: {calls:?}");
            match distance {
                Distance::Near => assert_eq!(calls, [[Ok(c"shm")]; 2], "{context}"),
                Distance::Far => {
                    assert!(calls.iter().all(|it| matches!(it[..], [Err(_)])), "{context}")
                }
            }
        }
    }
}

#[test]
fn another_wire_version_is_named() {
    let mut greeting = Message::Ready.encode();
    greeting[6] ^= 0x80;
    assert_eq!(Message::decode(&greeting), Err("it speaks another version of the wire protocol"));
}
