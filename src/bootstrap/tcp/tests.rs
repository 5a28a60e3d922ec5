//! Jobs whose ranks are threads. `PHOTON_TIMEOUT` is each test's deadline.

use std::io::{Read, Write};
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr, TcpListener, TcpStream};
use std::os::unix::thread::JoinHandleExt;
use std::thread::{self, JoinHandle};
use std::time::Instant;

use super::*;
use crate::Rank;
use crate::WIRE_VERSION;
use crate::settings::{Hidden, HostAndPort};
use crate::sys::interfaces::{Filter, Selector};
use crate::sys::listener::Reservation;

const TIMEOUT: Duration = Duration::from_secs(30);
const PROMPTLY: Duration = Duration::from_secs(10);

type Running = JoinHandle<Result<(), SetupError>>;

struct Rig {
    port: Reservation,
    settings: Settings,
    size: u32,
    since: Instant,
}

impl Rig {
    fn new(size: u32) -> Self {
        Self::on(Reservation::new(Ipv4Addr::LOCALHOST.into()).unwrap(), size)
    }

    fn on(port: Reservation, size: u32) -> Self {
        let settings = Settings {
            root: Some(root_at(port.address())),
            secret: Some(Hidden("sesame".into())),
            timeout: TIMEOUT,
            ..Settings::default()
        };
        let since = Instant::now();
        Self { port, settings, size, since }
    }

    fn start_with(
        &self,
        rank: Rank,
        body: impl FnOnce(&mut dyn Exchange) -> Result<(), SetupError> + Send + 'static,
    ) -> Running {
        let (settings, size) = (self.settings.clone(), self.size);
        thread::spawn(move || body(&mut *open(Some(Place { rank, size }), &settings)?))
    }

    fn start(&self, rank: Rank) -> Running {
        self.start_with(rank, |exchange| check_rounds(exchange, &[0, 1, 100]))
    }

    fn start_all(&self) -> Vec<Running> {
        (0..self.size).rev().map(|rank| self.start(rank)).collect()
    }

    /// A bare connection to the root, once it listens.
    fn call(&self) -> TcpStream {
        loop {
            if let Ok(stream) = TcpStream::connect(self.port.address()) {
                stream.set_read_timeout(Some(PROMPTLY)).unwrap();
                return stream;
            }
            assert!(self.since.elapsed() < PROMPTLY, "the root never listened");
            thread::sleep(Duration::from_millis(1));
        }
    }

    fn succeed(&self, ranks: impl IntoIterator<Item = Running>) {
        for rank in ranks {
            rank.join().unwrap().unwrap();
        }
        assert!(self.since.elapsed() < PROMPTLY);
    }

    fn fail(&self, ranks: impl IntoIterator<Item = Running>, words: &str) {
        for rank in ranks {
            let error = rank.join().unwrap().unwrap_err().0;
            assert!(error.contains(words), "{error}");
        }
        assert!(self.since.elapsed() < PROMPTLY);
    }

    /// Points the ranks at an impostor who sends `script` to its first caller.
    fn impersonate_root(&mut self, script: Vec<u8>) {
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).unwrap();
        self.settings.root = Some(root_at(listener.local_addr().unwrap()));
        thread::spawn(move || {
            let (mut stream, _) = listener.accept().unwrap();
            stream.write_all(&script).unwrap();
            let mut heard = Vec::new();
            let _ = stream.read_to_end(&mut heard);
        });
    }
}

fn root_at(address: SocketAddr) -> HostAndPort {
    HostAndPort { host: address.ip().to_string(), port: address.port() }
}

fn check_rounds(exchange: &mut dyn Exchange, lengths: &[usize]) -> Result<(), SetupError> {
    for &length in lengths {
        let block = |rank| (0..length).map(move |at| (at % 251 + 7 * rank as usize) as u8);
        let all = exchange.allgather(&block(exchange.rank()).collect::<Vec<_>>())?;
        assert!(all.into_iter().eq((0..exchange.size()).flat_map(block)));
    }
    Ok(())
}

/// What a release with this wire `version` says first.
fn preamble(version: u16) -> Vec<u8> {
    [b"photon\0e\x03\0", &version.to_le_bytes()[..]].concat()
}

#[test]
fn without_a_launcher_a_process_is_a_job_of_one() {
    let mut exchange = open(None, &Settings::default()).unwrap();
    assert_eq!((exchange.rank(), exchange.size()), (0, 1));
    check_rounds(&mut *exchange, &[3]).unwrap();
}

#[test]
fn what_is_missing_or_impossible_is_named() {
    let error = |claimed, settings: &Settings| open(claimed, settings).err().unwrap().0;
    let second = Some(Place { rank: 1, size: 2 });
    assert!(error(second, &Settings::default()).contains("needs PHOTON_ROOT"));

    let mut rig = Rig::new(2);
    assert!(error(None, &rig.settings).contains("both PHOTON_RANK and PHOTON_SIZE"));
    (rig.settings.rank, rig.settings.size) = (Some(2), Some(2));
    assert!(error(None, &rig.settings).contains("rank 2 in a job of 2"));
    rig.settings.secret = None;
    assert!(error(second, &rig.settings).contains("needs PHOTON_SECRET"));
}

#[test]
fn the_config_s_place_wins_over_the_environment_s() {
    let mut rig = Rig::new(1);
    (rig.settings.rank, rig.settings.size) = (Some(2), Some(3));
    let alone = Place { rank: 0, size: 1 };
    assert_eq!(find_place(None, &rig.settings), Ok(Place { rank: 2, size: 3 }));
    assert_eq!(find_place(Some(alone), &rig.settings), Ok(alone));
    assert_eq!(open(Some(alone), &rig.settings).unwrap().secret(), b"sesame");
}

#[test]
fn a_large_job_starts_quickly() {
    let rig = Rig::new(256);
    rig.succeed(rig.start_all());
}

#[test]
fn blocks_may_be_larger_than_a_socket_s_buffers() {
    let rig = Rig::new(2);
    rig.succeed([0, 1].map(|rank| rig.start_with(rank, |it| check_rounds(it, &[5 << 20]))));
}

#[test]
fn the_root_may_be_a_name_or_an_ipv6_address() {
    let mut rig = Rig::new(3);
    rig.settings.root =
        Some(HostAndPort { host: "localhost".into(), port: rig.port.address().port() });
    rig.succeed(rig.start_all());
    // Containers often have no IPv6.
    if let Ok(port) = Reservation::new(Ipv6Addr::LOCALHOST.into()) {
        let rig = Rig::on(port, 3);
        rig.succeed(rig.start_all());
    }
}

#[test]
fn skewed_ranks_can_start_again_and_again_on_one_port() {
    let rig = Rig::new(4);
    rig.succeed([0, 1, 2, 3].map(|rank| {
        let settings = rig.settings.clone();
        thread::spawn(move || {
            (0..40).try_for_each(|round| {
                let mut exchange = open(Some(Place { rank, size: 4 }), &settings)?;
                check_rounds(&mut *exchange, &[8])?;
                thread::sleep(Duration::from_millis(if round % 4 == rank { 5 } else { 0 }));
                Ok(())
            })
        })
    }));
}

#[test]
fn strangers_are_dropped_and_hold_up_nobody() {
    let rig = Rig::new(2);
    let root = rig.start(0);
    let mut silent: Vec<_> = (0..100).map(|_| rig.call()).collect();
    drop(rig.call());
    let mut unfinished = rig.call();
    unfinished.write_all(&preamble(WIRE_VERSION)).unwrap();
    let mut junk = rig.call();
    junk.write_all(b"GET / HTTP/1").unwrap();
    for dropped in [&mut junk, &mut silent[0]] {
        dropped.read_to_end(&mut Vec::new()).unwrap();
    }
    rig.succeed([rig.start(1), root]);
}

#[test]
fn a_wrong_secret_fails_its_owner_and_not_the_job() {
    let mut rig = Rig::new(2);
    let root = rig.start(0);
    let right = rig.settings.secret.replace(Hidden("barley".into()));
    rig.fail([rig.start(1)], "has another PHOTON_SECRET");
    rig.settings.secret = right;
    rig.succeed([rig.start(1), root]);
}

#[test]
fn a_member_believes_no_impostor() {
    // Each message has its length and its kind in front.
    let (challenge, welcome) = ([&[17, 0, 0][..], &[1; 16]], [&[33, 0, 2][..], &[1; 32]]);
    let false_proof = [preamble(WIRE_VERSION), challenge.concat(), welcome.concat()].concat();
    for (script, words) in [
        (false_proof, "has another PHOTON_SECRET"),
        (preamble(WIRE_VERSION + 1), "speaks version"),
        (b"220 mail is ready".to_vec(), "does not speak"),
    ] {
        let mut rig = Rig::new(2);
        rig.impersonate_root(script);
        rig.fail([rig.start(1)], words);
    }
}

#[test]
fn every_rank_hears_who_is_missing() {
    let mut rig = Rig::new(4);
    rig.settings.timeout = Duration::from_secs(1);
    let early = rig.start(2);
    thread::sleep(Duration::from_millis(100));
    rig.fail([early, rig.start(0)], "ranks 1, 3 did not join within 1 s");
}

#[test]
fn a_time_out_mentions_a_caller_of_another_version() {
    let mut rig = Rig::new(20);
    rig.settings.timeout = Duration::from_secs(1);
    let root = rig.start(0);
    let mut caller = rig.call();
    caller.write_all(&preamble(WIRE_VERSION + 1)).unwrap();
    let error = root.join().unwrap().unwrap_err().0;
    assert!(error.contains("8 and 11 more") && error.contains("speaks version"), "{error}");
}

#[test]
fn a_missing_root_is_named() {
    let mut rig = Rig::new(2);
    rig.settings.timeout = Duration::from_millis(200);
    rig.fail([rig.start(1)], "cannot reach rank 0 at PHOTON_ROOT=127.0.0.1");
}

#[test]
fn a_rank_that_leaves_fails_the_others_at_once() {
    for leaver in [0, 2] {
        let rig = Rig::new(3);
        let gone = rig.start_with(leaver, |_| Ok(()));
        let others = [rig.start(1), rig.start(2 - leaver)];
        rig.fail(others, &format!("rank {leaver} left during start-up"));
        rig.succeed([gone]);
    }
}

#[test]
fn a_rank_that_leaves_before_all_have_joined_fails_even_the_latecomers() {
    let mut rig = Rig::new(3);
    let root = rig.start(0);
    drop(rig.call());
    rig.settings.timeout = Duration::from_millis(500);
    rig.fail([rig.start(1)], "rank 0 did not answer");
    rig.settings.timeout = TIMEOUT;
    thread::sleep(Duration::from_millis(100));
    rig.fail([rig.start(2), root], "rank 1 left during start-up");
}

#[test]
fn a_rank_that_stalls_is_named() {
    let mut rig = Rig::new(3);
    rig.settings.timeout = Duration::from_secs(1);
    let (release, hold) = std::sync::mpsc::channel::<()>();
    let stalled = rig.start_with(1, move |_| hold.recv().map_err(SetupError::new));
    rig.fail([rig.start(0), rig.start(2)], "rank 1 did not answer within 1 s");
    release.send(()).unwrap();
    rig.succeed([stalled]);
}

/// The first ranks to call become the root's children, and the very first a parent. It gives the
/// `odd` rank's thread, and the others'.
fn start_tree(
    rig: &Rig,
    odd: Rank,
    body: impl FnOnce(&mut dyn Exchange) -> Result<(), SetupError> + Send + 'static,
) -> (Running, Vec<Running>) {
    let (mut body, mut ranks) = (Some(body), Vec::new());
    for rank in 0..rig.size {
        ranks.push(match body.take_if(|_| rank == odd) {
            Some(body) => rig.start_with(rank, body),
            None => rig.start(rank),
        });
        if rank == 0 {
            drop(rig.call());
        } else if rank == 1 || rank == layout::FAN_OUT {
            thread::sleep(Duration::from_millis(100));
        }
    }
    (ranks.remove(odd as usize), ranks)
}

#[test]
fn a_parent_or_a_leaf_that_leaves_is_named_everywhere() {
    for leaver in [1, 39] {
        let rig = Rig::new(40);
        let (gone, others) = start_tree(&rig, leaver, |_| Ok(()));
        rig.fail(others, &format!("rank {leaver} left during start-up"));
        rig.succeed([gone]);
    }
}

#[test]
fn a_parent_or_a_leaf_that_stalls_is_named_alone() {
    for sleeper in [1, 39] {
        let mut rig = Rig::new(40);
        rig.settings.timeout = Duration::from_secs(2);
        let (release, hold) = std::sync::mpsc::channel::<()>();
        let (stalled, others) =
            start_tree(&rig, sleeper, move |_| hold.recv().map_err(SetupError::new));
        rig.fail(others, &format!("rank {sleeper} did not answer within 2 s"));
        release.send(()).unwrap();
        rig.succeed([stalled]);
    }
}

#[test]
fn every_rank_of_a_tree_hears_who_is_missing() {
    let mut rig = Rig::new(40);
    rig.settings.timeout = Duration::from_secs(2);
    let ranks = Vec::from_iter((0..40).filter(|&rank| rank != 7).map(|rank| rig.start(rank)));
    rig.fail(ranks, "rank 7 did not join within 2 s");
}

#[test]
fn ranks_that_disagree_all_fail() {
    let rig = Rig::new(3);
    rig.fail([0, 1, 1].map(|rank| rig.start(rank)), "two processes claim to be rank 1");

    let mut rig = Rig::new(2);
    let root = rig.start(0);
    rig.size = 3;
    rig.fail([rig.start(1), root], "rank 1 expects a job of 3 ranks");

    let rig = Rig::new(2);
    let longer = rig.start_with(1, |exchange| check_rounds(exchange, &[9]));
    rig.fail([rig.start(0), longer], "rank 1 is out of step");
}

#[test]
fn a_port_in_use_is_named() {
    let taken = TcpListener::bind(SocketAddr::from((Ipv4Addr::LOCALHOST, 0))).unwrap();
    let mut rig = Rig::new(2);
    rig.settings.root = Some(root_at(taken.local_addr().unwrap()));
    rig.fail([rig.start(0)], "cannot listen on PHOTON_ROOT=127.0.0.1");
}

#[test]
fn the_choice_of_interface_binds_both_sides() {
    let mut rig = Rig::new(2);
    rig.settings.tcp_interfaces = Filter(vec![Selector::Name("lo".into())]);
    rig.succeed(rig.start_all());
    rig.settings.tcp_interfaces = Filter(vec![Selector::Name("absent0".into())]);
    rig.fail(rig.start_all(), "PHOTON_TCP_INTERFACE=absent0");
}

#[test]
fn signals_interrupt_nothing() {
    extern "C" fn ignore(_: libc::c_int) {}
    // SAFETY: the handler does nothing, and no other test uses this signal.
    unsafe { libc::signal(libc::SIGURG, ignore as *const () as libc::sighandler_t) };
    let rig = Rig::new(3);
    let early = [rig.start(0), rig.start(1)];
    for rank in early.iter().cycle().take(100) {
        // SAFETY: the thread has not been joined, so its id is still valid.
        unsafe { libc::pthread_kill(rank.as_pthread_t(), libc::SIGURG) };
        thread::sleep(Duration::from_millis(1));
    }
    rig.succeed(early.into_iter().chain([rig.start(2)]));
}
