//! Switchboards in one process, stepped by hand.

use std::cell::RefCell;
use std::ffi::CStr;
use std::io::{Read, Write};
use std::net::{IpAddr, Ipv4Addr, SocketAddr, TcpListener, TcpStream};

use super::message::Message;
use super::*;
use crate::secret::Secret;
use crate::settings::TransportKind;
use crate::sys::interfaces::Filter;
use crate::sys::ports::Ports;
use crate::testing::Arena;
use crate::transport::Transports;
use crate::transport::rdma::mock::{Mock, USUAL};
use crate::transport::rdma::{Opened, Rdma};
use crate::transport::shm::Shm;

const TIMEOUT: Duration = Duration::from_secs(60);
const LOOPBACK: IpAddr = IpAddr::V4(Ipv4Addr::LOCALHOST);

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
        let port =
            PortChoice { allowed: &Ports::default(), last_resort: None, deadline: Instant::now() };
        let porches = [(); 2]
            .map(|()| Porch::open(&network, Callers::Local, &port, kinds.into_iter()).unwrap());
        let addresses = porches.each_ref().map(|Porch { address, .. }| match distance {
            Distance::Near => {
                let mut near = address.clone();
                near.is_near = true;
                near
            }
            Distance::Far => address.behind(&[LOOPBACK]),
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
                addresses: addresses.clone().into(),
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

    fn address(&self) -> &Address {
        &self.board.me.addresses[self.board.me.rank as usize]
    }

    fn door(&self) -> SocketAddr {
        self.address().targets().next().unwrap()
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
        offices[0].dial();
        settle(&mut offices);
        let calls = offices[0].calls.0.take();
        assert!(matches!(calls[..], [Err(_)] | [Ok(_), Err(_)]), "seed {seed}: {calls:?}");
        assert!(offices[0].board.lines.is_empty());
    }
}

#[test]
fn a_pair_connects_afresh_after_either_end_hangs_up_and_nobody_is_called_dead() {
    for seed in 0..100 {
        let mut random = fastrand::Rng::with_seed(seed);
        let mut offices = Office::pair(["ours"; 2], Distance::Near);
        offices[0].dial();
        settle(&mut offices);
        let (first, second) = (random.usize(..2), random.usize(..2));
        offices[first].board.hang_up(1 - first as Rank);
        (0..random.u8(..3)).for_each(|_| _ = offices[random.usize(..2)].step());
        offices[first].dial();
        offices[second].dial();
        settle(&mut offices);
        let linked = Ok(c"shm");
        assert_eq!(offices[first].calls.0.take(), [linked, linked], "seed {seed}");
        let other = offices[1 - first].calls.0.take();
        assert_eq!(other, [linked, Err(Fault::Dropped), linked], "seed {seed}");
    }
}

#[test]
fn a_new_call_replaces_a_line_whose_end_was_never_heard() {
    let mut offices = Office::pair(["ours"; 2], Distance::Near);
    offices[1].dial();
    settle(&mut offices);
    let board = &mut offices[1].board;
    let token = board.take_linked_line(0).unwrap();
    let _still_open = board.take(token);
    offices[1].dial();
    settle(&mut offices);
    assert_eq!(offices[0].calls.0.take(), [Ok(c"shm"), Err(Fault::Dropped), Ok(c"shm")]);
    assert_eq!(offices[0].board.lines.len(), 1);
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
    let proof = Default::default();
    let guess = Message::Offer { proof, kind: TransportKind::Shm, serial: 0, half: &[0] }.encode();
    let data = Message::Data { from: 0, proof }.encode();
    let scripts: [&[&[u8]]; 5] =
        [&[b"junk"], &[&guess], &[&data], &[&hello, &guess], &[&hello, &hello]];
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
    // All of a rank's addresses have one port. The other job gets this one on another address.
    let at = |host| SocketAddr::from(([127, 0, 0, host], offices[1].door().port()));
    let (silent, other_job, closed) = (at(2), at(3), at(4));
    let _silent = TcpListener::bind(silent).unwrap();
    let board = &mut offices[3].board;
    board.listeners[1] = Listener::Tcp(crate::sys::stream::Listener::bind(other_job).unwrap());
    board.poller.add(&board.listeners[1], FIRST_TOKEN + 1).unwrap();
    let hosts = [silent.ip(), other_job.ip(), closed.ip(), LOOPBACK];
    offices[0].board.me.addresses[1] = offices[1].address().behind(&hosts);
    offices[0].board.me.network = Network::default();
    offices[0].dial();
    settle(&mut offices);
    let calls = Vec::from_iter(offices.iter().map(|office| office.calls.0.take()));
    assert_eq!(calls, [vec![Ok(c"verbs")], vec![Ok(c"verbs")], vec![], vec![]]);
    assert_eq!(offices[0].board.lines.len(), 1);
}

#[test]
fn a_transport_that_fails_at_any_step_gives_way_to_the_next_or_fails_the_dial() {
    let kinds = [TransportKind::Verbs, TransportKind::Shm];
    for (side, step) in (0..2).flat_map(|side| (0..Mock::SETUP_STEPS).map(move |step| (side, step)))
    {
        for distance in [Distance::Near, Distance::Far] {
            let mut offices = Office::pair_in_order(["ours"; 2], distance, kinds);
            offices[side].adapter.fail_at_step(step);
            offices[0].dial();
            settle(&mut offices);
            let calls = offices.map(|office| office.calls.0.take());
            let context = format!("side {side}, step {step}, {distance:?}: {calls:?}");
            match distance {
                Distance::Near => assert_eq!(calls, [[Ok(c"shm")]; 2], "{context}"),
                Distance::Far => {
                    assert!(matches!((&*calls[0], &*calls[1]), ([Err(_)], [])), "{context}")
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
