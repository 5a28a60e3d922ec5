//! The client against a mock launcher.

use std::collections::HashMap;
use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpListener;
use std::os::unix::net::UnixStream;
use std::sync::{Arc, Barrier};
use std::thread;

use super::*;
use crate::bootstrap::pmi::Client as _;
use crate::sys::fd::Fd;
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
    heard: Lock<Vec<String>>,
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
        while stream.read_line(&mut line).is_ok_and(|len| (1..1024).contains(&len)) {
            let words: HashMap<_, _> =
                line.split_whitespace().filter_map(|word| word.split_once('=')).collect();
            self.heard.lock().push(words["cmd"].into());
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
                for len in [0, 1, 31, 32, 700] {
                    let of = |rank| pattern(len + rank as usize, len);
                    let all = client.allgather(&format!("round{len}"), &of(rank), PATIENT);
                    assert_eq!(all, Ok((0..3).flat_map(of).collect()));
                }
                client.finalize();
            });
        }
    });
    assert_eq!(launcher.heard.lock().iter().filter(|&command| command == "finalize").count(), 3);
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

/// The error of rank 0 of 2, whose launcher answers `command` with `reply`.
fn error_after(command: &'static str, reply: &str, timeout: Duration) -> String {
    let launcher = Launcher::new(2, 1024, Some((command, reply.into())));
    let mut client = Client::connect(launcher.port(0), PATIENT).map_err(|error| error.0);
    let gather = |client: &mut Client| client.allgather("round", &[1, 2], timeout).unwrap_err().0;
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
        ("get", "cmd=get_result rc=0 value=010203\n", "wrong value"),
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
