//! `photon-info --pid`. It inspects this process, or ranks that are this program started again.

#[expect(dead_code, reason = "the launcher's own tests use the rest")]
mod launcher_support;

use std::io::{self, ErrorKind, Write};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixDatagram};
use std::os::unix::process::CommandExt;
use std::process::{self, Command};
use std::time::Duration;
use std::{env, fs, ptr, thread};

use launcher_support::{LAUNCHER, Outcome, Running, eventually, run, state};
use photon::internals::abi;
use photon::internals::inspection::INSPECTION_SOCKET;
use photon::{Endpoint, EndpointOptions, Event, Ids, Job, Listener};
use rustix::process::{Pid, Signal, Uid, geteuid, kill_process};
use serde_json::{Value, json};

const ANOTHER_USER: u32 = 54321;

fn inspect(pid: &str, arguments: &[&str]) -> Outcome {
    run(Command::new(env!("CARGO_BIN_EXE_photon-info")).args(["--pid", pid]).args(arguments))
}

fn report_of(pid: &str) -> Value {
    let text = &inspect(pid, &["--json"]).expect(0, "").stdout.clone();
    serde_json::from_str::<Value>(text).unwrap()["reports"][0].take()
}

#[track_caller]
fn await_words(pid: &str, words: &str) {
    eventually(words, || inspect(pid, &[]).expect(0, "").stdout.contains(words));
}

/// Starts this program for one `test`, with a `variable` set, and waits until it says that it is ready.
fn start_again(test: &str, variable: &str) -> Running {
    let mut command = Command::new(env::current_exe().unwrap());
    command.args(["--exact", test, "--nocapture"]);
    let process = Running::start(command.env(variable, "1").env("PHOTON_TRANSPORT", "tcp"));
    process.await_output("is ready", 1);
    process
}

/// Two ranks over TCP, so that a stopped one holds the other's operations up.
struct Pair {
    job: Running,
    pids: [String; 2],
}

impl Pair {
    const GETS: u64 = 40;

    /// Once [released](Self::release), rank 0 posts gets and waits for them. Rank 1 waits for it.
    fn start() -> Self {
        let mut command = Command::new(LAUNCHER);
        command.args(["-n", "2"]).arg(env::current_exe().unwrap());
        command.args(["--exact", "a_rank_counts_what_it_has_put", "--nocapture"]);
        let job = Running::start(command.env("PHOTON_TRANSPORT", "tcp"));
        let output = job.await_output(" is ready", 2);
        let pids = [0, 1].map(|rank| {
            let rest = output.split_once(&format!("rank {rank} in process ")).unwrap().1;
            rest.split(' ').next().unwrap().to_owned()
        });
        Self { job, pids }
    }

    fn play(job: &Job) -> photon::Result<()> {
        let region = job.allocate(1000)?;
        let regions = job.exchange(&region)?;
        println!("rank {} in process {} is ready", job.rank(), process::id());
        if job.rank() == 1 {
            assert_eq!(job.wait()?, Event::Remote { peer: 0, id: 9 });
            return job.barrier();
        }
        io::stdin().read_line(&mut String::new()).unwrap();
        (0..Self::GETS).try_for_each(|id| job.get(&region, .., &regions[1], 0, Ids::local(id)))?;
        (0..Self::GETS).try_for_each(|_| job.wait().map(drop))?;
        job.notify(1, 9).and_then(|()| job.barrier())
    }

    fn release(&mut self) {
        self.job.type_in("\n");
    }

    fn signal(&self, rank: usize, signal: Signal) {
        kill_process(Pid::from_raw(self.pids[rank].parse().unwrap()).unwrap(), signal).unwrap();
    }

    /// The inspection socket of a rank.
    fn address_of(&self, rank: usize) -> SocketAddr {
        let files = fs::read_dir(format!("/proc/{}/fd", self.pids[rank])).unwrap();
        let files = Vec::from_iter(files.flat_map(|entry| fs::read_link(entry?.path())));
        let sockets = fs::read_to_string("/proc/net/unix").unwrap();
        let name =
            sockets.lines().filter_map(|line| line.rsplit_once(" @")).find(|(rest, name)| {
                let inode = rest.rsplit(' ').next().unwrap();
                name.starts_with(INSPECTION_SOCKET)
                    && files.contains(&format!("socket:[{inode}]").into())
            });
        SocketAddr::from_abstract_name(name.unwrap().1).unwrap()
    }
}

fn caller(name: &str) -> UnixDatagram {
    let address = SocketAddr::from_abstract_name(format!("photon-test-{name}-{}", process::id()));
    let socket = UnixDatagram::bind_addr(&address.unwrap()).unwrap();
    socket.set_write_timeout(Some(Duration::from_secs(20))).unwrap();
    socket
}

/// Says that a test is skipped, which in CI is a failure.
fn skip(test: &str, reason: &str) {
    assert!(env::var_os("CI").is_none(), "CI may not skip {test}, but {reason}");
    // The harness would hide what `eprintln!` prints in a test that passes.
    let _ = writeln!(io::stderr(), "skipped {test}: {reason}");
}

/// Under the launcher, this is a rank of a [`Pair`] instead.
#[test]
fn a_rank_counts_what_it_has_put() -> photon::Result<()> {
    let job = Job::init()?;
    if job.size() == 2 {
        return Pair::play(&job);
    }
    let region = job.allocate(100)?;
    job.put(&region, ..30, &region.descriptor(), 50, Ids::local(1))?;
    let counters = job.counters(0)?;
    assert_eq!((counters.transport(), counters.posted, counters.live), (Some("self"), 1, 1));
    assert_eq!((counters.sent.total(), counters.received.total()), (30, 0));
    assert!(job.counters(1).is_err());

    let report = report_of(&process::id().to_string());
    let by_name = counters.by_name().map(|(name, count)| (name.to_owned(), count.into()));
    assert_eq!(report["title"], "rank 0 of 1");
    assert_eq!(report["peers"][0]["counters"], Value::Object(by_name.collect()));
    assert_eq!(report["peers"][0]["waiting"][0]["for"], "this program to probe");
    Ok(())
}

#[test]
fn a_stopped_rank_is_refused_and_its_peer_shows_what_waits_for_it() {
    let mut pair = Pair::start();
    let [first, second] = pair.pids.clone();
    await_words(&second, "s) waits for a local or a remote id from any rank");
    assert_eq!(report_of(&first)["waiting"], json!([]), "its earlier waits have ended");

    pair.signal(1, Signal::STOP);
    eventually("rank 1 to stop", || state(&second) == Some('T'));
    inspect(&second, &[]).expect(1, "is stopped");
    pair.release();
    await_words(&first, "  rank 1, over tcp; nothing has moved for");
    let report = report_of(&first);
    let peer = &report["peers"][0];
    let oldest =
        json!({ "what": "a get of 1000 bytes (local id 0)", "for": "the peer to send the data" });
    assert_eq!((&report["title"], &peer["waiting"][0]), (&json!("rank 0 of 2"), &oldest));
    let listed = peer["waiting"].as_array().unwrap().len() as u64;
    assert_eq!(peer["unlisted"], Pair::GETS - listed);
    assert_eq!(peer["counters"]["in_flight"], Pair::GETS);

    pair.signal(1, Signal::CONT);
    pair.job.finish().expect(0, "");
}

#[test]
fn both_ends_of_an_unanswered_offer_are_shown() {
    if env::var_os("OFFERS").is_none() {
        let rank = start_again("both_ends_of_an_unanswered_offer_are_shown", "OFFERS");
        for words in [
            "(request 0x1, tag 7, 64 bytes) waits for the peer's FIN",
            "the oldest offer in the receive ledger (tag 7, 64 bytes) waits for a matching wait",
            "s) waits for a receive buffer with tag 8 from rank 0",
        ] {
            await_words(&rank.pid(), words);
        }
        return;
    }
    let (bytes, mut request) = (vec![0_u8; 64].leak().as_mut_ptr().cast(), 0);
    // SAFETY: each pointer is null where that is allowed, or else sound for ever.
    unsafe {
        assert_eq!(abi::photon_init(ptr::null_mut()), 0);
        assert_eq!(abi::photon_register_buffer(bytes, 64), 0);
        assert_eq!(abi::photon_post_recv_buffer_rdma(0, bytes, 64, 7, &mut request), 0);
        println!("is ready");
        abi::photon_wait_recv_buffer_rdma(0, 64, 8, &mut request);
    }
}

#[test]
fn callers_that_send_nonsense_or_never_read_hold_nothing_up() {
    let mut pair = Pair::start();
    let (address, deaf) = (pair.address_of(1), caller("deaf"));
    for question in [&[][..], &[0; 3], &[0; 5], &[0; 60_000], &[0xff; 4], &[0; 4]].repeat(50) {
        deaf.send_to_addr(question, &address).unwrap();
    }
    UnixDatagram::unbound().unwrap().send_to_addr(&[0; 4], &address).unwrap();
    assert_eq!(report_of(&pair.pids[1])["title"], "rank 1 of 2");
    pair.release();
    assert_eq!(pair.job.finish().expect(0, "").stderr, "");
}

#[test]
fn another_user_gets_no_answer() {
    if !geteuid().is_root() {
        return skip("another_user_gets_no_answer", "only root can become another user");
    }
    let pair = Pair::start();
    let (address, stranger, owner) = (pair.address_of(1), caller("stranger"), caller("owner"));
    thread::scope(|scope| {
        scope.spawn(|| {
            rustix::thread::set_thread_uid(Uid::from_raw(ANOTHER_USER)).unwrap();
            stranger.send_to_addr(&[0; 4], &address).unwrap();
        });
    });
    // Questions are taken in order, so the stranger's has been once this one is answered.
    owner.set_read_timeout(Some(Duration::from_secs(20))).unwrap();
    owner.send_to_addr(&[0; 4], &address).unwrap();
    assert!(owner.recv(&mut [0; 64]).unwrap() > 0);
    stranger.set_nonblocking(true).unwrap();
    assert_eq!(stranger.recv(&mut [0; 64]).unwrap_err().kind(), ErrorKind::WouldBlock);

    let foreign = Running::start(Command::new("/bin/cat").uid(ANOTHER_USER));
    inspect(&foreign.pid(), &[]).expect(1, "belongs to another user (54321)");
}

#[test]
fn what_is_no_rank_is_named() {
    let plain = Running::start(&mut Command::new("cat"));
    inspect(&plain.pid(), &[]).expect(1, "is no Photon rank");
    inspect(&i32::MAX.to_string(), &[]).expect(1, "does not exist");
    for bad in ["0", "-1", "soon", "99999999999"] {
        inspect(bad, &[]).expect(2, "--pid needs the number of a process");
    }
    inspect(&plain.pid(), &["--check"]).expect(2, "cannot be used together");
}

/// Their lines take several pages.
#[test]
fn every_open_endpoint_is_shown() -> photon::Result<()> {
    const PAIRS: usize = 60;
    if env::var_os("SERVES").is_none() {
        let server = start_again("every_open_endpoint_is_shown", "SERVES");
        let untaken = |peer: &Value| peer["counters"]["untaken"].as_u64().unwrap();
        eventually("each message to arrive", || {
            let report = report_of(&server.pid());
            let peers = report["peers"].as_array().unwrap();
            assert_eq!((&report["title"], peers.len()), (&json!("endpoints"), 2 * PAIRS));
            peers.iter().map(untaken).sum::<u64>() == PAIRS as u64
        });
        return Ok(());
    }
    let options = EndpointOptions::new();
    let listener = Listener::bind("127.0.0.1", 0, &options)?;
    let connect = |_| {
        let client = Endpoint::connect("127.0.0.1", listener.port(), &options, None)?;
        client.send(b"hello", None)?;
        assert_eq!(client.counters()?.sent.framed, 5);
        Ok((client, listener.accept(None)?))
    };
    let mut pairs = (0..=PAIRS).map(connect).collect::<photon::Result<Vec<_>>>()?;
    pairs.pop();
    println!("is ready");
    io::stdin().read_line(&mut String::new()).unwrap();
    Ok(())
}
