//! The client against a mock launcher.

use std::collections::HashMap;
use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpListener;
use std::os::unix::net::UnixStream;
use std::sync::{Arc, Barrier};
use std::thread;

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use super::*;
use crate::bootstrap::Exchange;
use crate::bootstrap::pmi::meeting::Meeting;
use crate::bootstrap::pmi::{Client as _, Store as _};
use crate::settings::Settings;
use crate::sys::fd::Fd;
use crate::sys::interfaces::{Filter, Selector};
use crate::sys::lock::Lock;
use crate::testing::pattern;

const PATIENT: Duration = Duration::from_secs(20);

/// A launcher that is as strict as the strictest, and writes a few bytes at a time.
struct Launcher {
    size: u32,
    value_room: usize,
    /// A command, and what is sent in place of its reply. Nothing at all means hanging up.
    quirk: Option<(&'static str, String)>,
    store: Lock<HashMap<String, String>>,
    barrier: Barrier,
    /// The lines from each connection.
    heard: Lock<Vec<Vec<String>>>,
}

impl Launcher {
    fn new(size: u32, value_room: usize, quirk: Option<(&'static str, String)>) -> Arc<Self> {
        let barrier = Barrier::new(if quirk.is_some() { 1 } else { size as usize });
        let (store, heard) = Default::default();
        Arc::new(Self { size, value_room, quirk, store, barrier, heard })
    }

    fn inherited(self: &Arc<Self>, rank: Rank) -> Address {
        let (ours, theirs) = UnixStream::pair().unwrap();
        let launcher = self.clone();
        thread::spawn(move || launcher.serve(theirs));
        let socket = Fd::open(|| Ok(ours.into())).unwrap();
        Address::Inherited { socket, place: Place { rank, size: self.size } }
    }

    fn port(self: &Arc<Self>, id: u32) -> Address {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let (server, launcher) = (listener.local_addr().unwrap().to_string(), self.clone());
        thread::spawn(move || {
            let (stream, _) = listener.accept().unwrap();
            stream.set_nodelay(true).unwrap();
            launcher.serve(stream);
        });
        Address::Port { server, id }
    }

    fn serve(&self, stream: impl Read + Write) {
        let (mut stream, mut line) = (BufReader::new(stream), String::new());
        let connection = {
            let mut heard = self.heard.lock();
            heard.push(Vec::new());
            heard.len() - 1
        };
        while stream.read_line(&mut line).is_ok_and(|len| (1..1024).contains(&len)) {
            let words: HashMap<_, _> =
                line.split_whitespace().filter_map(|word| word.split_once('=')).collect();
            self.heard.lock()[connection].push(line.clone());
            let reply = match &self.quirk {
                Some((command, reply)) if *command == words["cmd"] => reply.clone(),
                _ => format!("cmd={}\n", self.answer(&words)),
            };
            let mut parts = reply.as_bytes().chunks(7);
            if reply.is_empty() || parts.any(|part| stream.get_mut().write_all(part).is_err()) {
                return;
            }
            line.clear();
        }
    }

    fn answer(&self, words: &HashMap<&str, &str>) -> String {
        let name = "n".repeat(LONGEST_NAME);
        assert!(words.get("kvsname").is_none_or(|given| *given == name));
        match words["cmd"] {
            "initack" => format!(
                "initack\ncmd=set size={}\ncmd=set rank={}\ncmd=set debug=0",
                self.size, words["pmiid"]
            ),
            "init" => "response_to_init pmi_version=1 pmi_subversion=1 rc=0".into(),
            "get_maxes" => format!("maxes keylen_max=64 vallen_max={}", self.value_room),
            "get_my_kvsname" => format!("my_kvsname rc=0 kvsname={name}"),
            "put" => {
                assert!(words["value"].len() < self.value_room);
                let old = self.store.lock().insert(words["key"].into(), words["value"].into());
                assert_eq!(old, None);
                "put_result rc=0 msg=success".into()
            }
            "barrier_in" => {
                self.barrier.wait();
                "barrier_out".into()
            }
            "get" => format!("get_result rc=0 value={}", self.store.lock()[words["key"]]),
            "finalize" => "finalize_ack".into(),
            other => panic!("no such command: {other}"),
        }
    }
}

fn run_job(value_room: usize, address: fn(&Arc<Launcher>, Rank) -> Address) {
    let launcher = Launcher::new(3, value_room, None);
    thread::scope(|scope| {
        for rank in 0..3 {
            let address = address(&launcher, rank);
            scope.spawn(move || {
                let mut client = Client::connect(address, PATIENT).unwrap();
                assert_eq!(client.place(), Place { rank, size: 3 });
                for len in [0, 1, 27, 28, 700] {
                    let of = |rank| pattern(len + rank as usize, len);
                    let name = format!("round{len}");
                    client.publish(&name, Some(&of(rank)), PATIENT).unwrap();
                    assert_eq!(client.read(&name, 0..3, PATIENT), Ok((0..3).map(of).collect()));
                }
                client.finalize();
            });
        }
    });
    assert!(launcher.heard.lock().iter().all(|lines| lines.last().unwrap() == "cmd=finalize\n"));
}

#[test]
fn values_are_cut_to_the_launchers_limit() {
    run_job(64, Launcher::inherited);
}

#[test]
fn lines_stay_short_whatever_the_limit_on_values() {
    run_job(1 << 20, Launcher::inherited);
}

#[test]
fn a_launcher_on_a_port_gives_the_place() {
    run_job(1024, Launcher::port);
}

/// Has `size` ranks meet and gather, each with the settings that it gets. It gives the most requests
/// and the most bytes that any has sent the launcher, and whether they had a secret of their own.
fn meet(size: u32, settings_of: fn(Rank) -> Settings) -> (usize, usize, bool) {
    let launcher = Launcher::new(size, 1024, None);
    let start = |rank: Rank| {
        let address = launcher.inherited(rank);
        thread::spawn(move || {
            let client = Client::connect(address, PATIENT).unwrap();
            let mut meeting = Meeting::open(client, "start".into(), &settings_of(rank)).unwrap();
            for _ in 0..3 {
                let all = meeting.allgather(&rank.to_le_bytes()).unwrap();
                assert!(all.as_chunks().0.iter().copied().eq((0..size).map(u32::to_le_bytes)));
            }
            !meeting.secret().is_empty()
        })
    };
    let ranks = Vec::from_iter((0..size).map(start));
    let secrets = Vec::from_iter(ranks.into_iter().map(|rank| rank.join().unwrap()));
    assert!(secrets.iter().all(|&has_one| has_one == secrets[0]));
    let heard = launcher.heard.lock();
    let most = |measure: fn(&Vec<String>) -> usize| heard.iter().map(measure).max().unwrap();
    (most(Vec::len), most(|lines| lines.concat().len()), secrets[0])
}

fn on_loopback(_: Rank) -> Settings {
    Settings { tcp_interfaces: Filter(vec![Selector::Name("lo".into())]), ..Settings::default() }
}

#[test]
fn a_rank_asks_no_more_of_the_launcher_in_a_large_job_than_in_a_small_one() {
    // All the ranks and their launcher share this process's descriptors.
    let limit = getrlimit(Resource::Nofile);
    setrlimit(Resource::Nofile, Rlimit { current: limit.maximum, ..limit }).unwrap();
    let small = meet(16, on_loopback);
    assert!(matches!(small, (5, ..600, true)), "{small:?}");
    assert_eq!(meet(1024, on_loopback), small);
}

#[test]
fn the_store_serves_if_the_root_cannot_listen() {
    let nowhere = |_| Settings {
        tcp_interfaces: Filter(vec![Selector::Name("absent0".into())]),
        ..Settings::default()
    };
    assert!(matches!(meet(3, nowhere), (20, _, false)));
}

/// The error of rank 0 of 2, whose launcher answers `command` with `reply`.
fn error_after(command: &'static str, reply: &str, timeout: Duration) -> String {
    let launcher = Launcher::new(2, 1024, Some((command, reply.into())));
    let mut client = Client::connect(launcher.port(0), PATIENT).map_err(|error| error.0);
    let gather = |client: &mut Client| {
        let published = client.publish("round", Some(&[1, 2]), timeout);
        published.and_then(|()| client.read("round", 1..2, timeout)).unwrap_err().0
    };
    client.as_mut().map_or_else(|error| error.clone(), gather)
}

#[test]
fn each_bad_reply_is_a_short_error_that_says_what_was_wrong() {
    let place =
        |size, rank| format!("cmd=initack\ncmd=set size={size}\ncmd=set rank={rank}\ncmd=set\n");
    let long_name = format!("cmd=my_kvsname kvsname={}\n", "n".repeat(900));
    for (command, reply, words) in [
        ("initack", &*place(2, 2), "rank 2 of 2"),
        ("initack", &place(2_000_000_000, 0), "rank 0 of 2000000000"),
        ("initack", &place(2, -1), "no valid rank"),
        ("init", "", "has closed"),
        ("init", "\n", "does not answer with response_to_init"),
        ("init", "\x1b[2J\0\n", r#""\u{1b}[2J\0""#),
        ("init", &"x".repeat(100_000), "has no end"),
        ("init", "cmd=response_to_init rc=-1\n", "reports a failure"),
        ("get_maxes", "cmd=maxes keylen_max=64\n", "no valid vallen_max"),
        ("get_maxes", "cmd=maxes keylen_max=64 vallen_max=2\n", "allows too little"),
        ("get_maxes", "cmd=maxes keylen_max=8 vallen_max=1024\n", "allows too little"),
        ("get_my_kvsname", "cmd=my_kvsname kvsname=\n", "unusable name"),
        ("get_my_kvsname", &long_name, "unusable name"),
        ("put", "cmd=put_result rc=-1 msg=out_of_memory\n", "out_of_memory"),
        ("barrier_in", "cmd=finalize_ack\n", "does not answer with barrier_out"),
        ("get", "cmd=get_result rc=-1 msg=not_found value=0102\n", "not_found"),
        ("get", "cmd=get_result rc=0\n", "no valid value"),
        ("get", "cmd=get_result rc=0 value=01\n", "wrong value for round-1-0"),
        ("get", "cmd=get_result rc=0 value=02000000010203\n", "wrong value"),
        ("get", "cmd=get_result rc=0 value=01é\n", "wrong value"),
    ] {
        let error = error_after(command, reply, PATIENT);
        assert!(error.contains(words) && error.len() < 200, "{command}, {words}: {error}");
    }
}

#[test]
fn a_reply_that_stops_halfway_times_out() {
    let error = error_after("barrier_in", "cmd=barrier_o", Duration::from_millis(500));
    assert!(error.contains("no barrier_out within 0.5 s (PHOTON_TIMEOUT)"), "{error}");
}

#[test]
fn a_port_that_refuses_is_named() {
    let closed = crate::sys::listener::Reservation::new([127, 0, 0, 1].into()).unwrap();
    let address = Address::Port { server: closed.address().to_string(), id: 0 };
    let error = Client::connect(address, PATIENT).err().unwrap().0;
    assert!(error.contains(&format!("PMI_PORT={}", closed.address())), "{error}");
}
