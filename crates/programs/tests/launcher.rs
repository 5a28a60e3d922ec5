//! `photon-run` as a user meets it. Every wait has a deadline.

mod launcher_support;

use std::collections::HashSet;
use std::net::TcpListener;
use std::process::Command;
use std::time::Duration;
use std::{env, thread};

use launcher_support::{LAUNCHER, Running, eventually, job, run, shell, state};
use photon::internals::Settings;
use photon::internals::bootstrap::{self, Method};
use rustix::process::Signal;

/// Keeps a script alive and quick to run its traps, with a child that only SIGKILL ends.
const IDLE: &str = "(trap '' INT TERM HUP QUIT USR1 USR2; echo ready; exec sleep 60) &
                    while kill -0 $!; do wait; done";

/// Long enough for a signal that was sent twice to show.
const SETTLE: Duration = Duration::from_millis(200);

fn launch(arguments: &[&str]) -> launcher_support::Outcome {
    run(Command::new(LAUNCHER).args(arguments))
}

/// The numbers in `text`, which are process ids.
fn pids(text: &str) -> Vec<&str> {
    let words = text.split_whitespace();
    words.filter(|word| word.parse::<u32>().is_ok()).collect()
}

#[test]
fn help_and_version_are_printed() {
    assert!(launch(&["--help"]).expect(0, "").stdout.starts_with("Usage: photon-run -n N"));
    let version = format!("photon-run {}\n", env!("CARGO_PKG_VERSION"));
    assert_eq!(launch(&["--version"]).expect(0, "").stdout, version);
}

#[test]
fn bad_usage_is_explained() {
    launch(&[]).expect(2, "no program");
    launch(&["true"]).expect(2, "give the number of ranks");
    launch(&["-n"]).expect(2, "-n needs");
    launch(&["-n", "0", "true"]).expect(2, "not \"0\"");
    launch(&["-n", "two", "true"]).expect(2, "not \"two\"");
    launch(&["--hosts", "a", "true"]).expect(2, "unknown option --hosts");
}

#[test]
fn the_program_s_arguments_are_its_own() {
    for options in [&["-n2"][..], &["-np", "2"], &["-n", "2", "--"]] {
        let outcome = launch(&[options, &["printf", "%s,%s\n", "--help", "a b"]].concat());
        assert_eq!(outcome.expect(0, "").stdout, "--help,a b\n".repeat(2));
    }
}

#[test]
fn a_program_that_cannot_run_is_reported_once() {
    let missing = launch(&["-n", "3", "/no/such/program"]);
    assert_eq!(missing.expect(127, "/no/such/program").stderr.lines().count(), 1);
    launch(&["-n", "3", "/dev/null"]).expect(126, "Permission denied");
}

#[test]
fn ranks_get_their_place_and_a_fresh_secret() {
    let outcome = run(&mut job(3, "echo $PHOTON_RANK/$PHOTON_SIZE"));
    assert_eq!(outcome.sorted_lines(), ["0/3", "1/3", "2/3"]);
    assert_eq!(outcome.expect(0, "").stderr, "");

    let both = [(); 2].map(|()| run(&mut job(2, "echo $PHOTON_SECRET")).stdout).concat();
    let secrets: HashSet<_> = both.lines().collect();
    assert!(secrets.len() == 2 && secrets.iter().all(|secret| secret.len() == 64));
}

#[test]
fn the_port_is_on_loopback_and_held_for_the_whole_job() {
    let mut launcher = Running::start(&mut job(1, "echo $PHOTON_ROOT; read line"));
    let root = launcher.await_output("\n", 1);
    assert!(root.starts_with("127.0.0.1:"));
    assert!(TcpListener::bind(root.trim()).is_err());
    launcher.type_in("\n");
    launcher.finish().expect(0, "");
}

#[test]
fn ranks_keep_the_user_s_cores_signals_limits_and_descriptors() {
    let outcome = run(&mut shell(
        r#"ulimit -Sn 50
           show() { "$@" grep -E 'Cpus_allowed:|SigBlk|open files' /proc/self/{status,limits}
                    "$@" ls /proc/self/fd; }
           alone=$(show env | sort -u) launched=$(show "$0" -n 40 | sort -u)
           diff <(echo "$alone") <(echo "$launched") >&2"#,
    ));
    assert_eq!(outcome.expect(0, "").stderr, "");
}

/// Runs as each rank of the jobs below, and by itself as a job of one.
#[test]
fn rank_program() {
    let (settings, outcome) = Settings::from_env();
    outcome.unwrap();
    for _ in 0..3 {
        let mut exchange = bootstrap::open(Method::Tcp, None, &settings).unwrap();
        let all = exchange.allgather(&exchange.rank().to_le_bytes()).unwrap();
        assert!(all.into_iter().eq((0..exchange.size()).flat_map(u32::to_le_bytes)));
    }
    println!("met the others");
}

fn rank_program_after(size: u32, preparation: &str) -> Command {
    let script = format!("{preparation}\nexec \"$0\" --exact rank_program --nocapture");
    let mut command = job(size, &script);
    command.arg(env::current_exe().unwrap());
    command
}

#[test]
fn a_large_job_starts_again_and_again() {
    let outcome = run(&mut rank_program_after(256, ""));
    assert_eq!(outcome.expect(0, "").stdout.matches("met the others").count(), 256);
}

#[test]
fn the_library_warns_of_an_unknown_variable_unless_silenced() {
    let misspelt = "export PHOTON_TIMOUT=1";
    run(&mut rank_program_after(1, misspelt)).expect(0, "the nearest is PHOTON_TIMEOUT");
    let silenced = run(rank_program_after(1, misspelt).env("PHOTON_LOG", "off"));
    assert_eq!(silenced.expect(0, "").stderr, "");
}

#[test]
fn a_descriptor_limit_is_named() {
    run(&mut rank_program_after(30, "ulimit -n 20")).expect(101, "limit of 20 open files");
    run(&mut shell(r#"ulimit -n 50; "$0" -n 40 true"#)).expect(125, "the limit is 50");
}

#[test]
fn lines_are_whole_and_none_is_lost() {
    // `head` writes blocks that end in mid-line, and the lines are longer than an atomic write.
    let script = r#"yes "$(printf '%5000s' | tr ' ' $PHOTON_RANK)" 2>&- | head -n 300"#;
    let outcome = run(&mut job(4, script));
    let expected = (0..4).flat_map(|rank| vec![rank.to_string().repeat(5000); 300]);
    assert!(outcome.expect(0, "").sorted_lines().into_iter().eq(expected));
}

#[test]
fn a_line_cut_by_a_full_buffer_waits_for_its_end() {
    let script = "case $PHOTON_RANK in
                  0) head -c 4096 /dev/zero; sleep 2; echo;;
                  1) sleep 1.5; echo other;; esac";
    let outcome = run(&mut job(2, script));
    assert_eq!(outcome.sorted_lines(), [&"\0".repeat(4096), "other"]);
}

#[test]
fn streams_stay_apart_and_unfinished_lines_arrive_unmixed() {
    let outcome = run(&mut job(2, "printf out; printf err >&2"));
    assert_eq!((&*outcome.stdout, &*outcome.stderr), ("out\nout", "err\nerr"));
}

#[test]
fn streams_that_share_a_file_keep_their_order() {
    let outcome = run(&mut shell(r#""$0" -n 1 sh -c 'printf a; printf b >&2; echo c' 2>&1"#));
    assert_eq!(outcome.stdout, "abc\n");
}

#[test]
fn a_prompt_shows_and_only_rank_0_gets_the_answer() {
    let script = r#"[ $PHOTON_RANK = 0 ] || exec cat; printf 'name? '; read name; echo "hi $name""#;
    let mut launcher = Running::start(&mut job(3, script));
    launcher.await_output("name? ", 1);
    launcher.type_in("Ada\n");
    assert_eq!(launcher.finish().expect(0, "").stdout, "name? hi Ada\n");
}

#[test]
fn on_a_terminal_ranks_have_one_too() {
    let script = r#"[ -t 1 ] && printf 'name? ' && read name && echo "hi $name""#;
    let mut launcher = Running::on_terminal(job(1, script));
    launcher.await_output("name? ", 1);
    launcher.type_in("Ada\n");
    assert_eq!(launcher.finish().expect(0, "").stdout, "name? Ada\r\nhi Ada\r\n");
}

#[test]
fn a_slow_reader_gets_everything() {
    let outcome = run(&mut shell(r#""$0" -n 2 seq 12000 | { sleep 1; wc -l; }"#));
    assert_eq!(outcome.stdout, "24000\n");
}

#[test]
fn a_reader_that_leaves_ends_the_job() {
    run(&mut shell(r#"set -o pipefail; "$0" -n 2 yes | head -n 1"#)).expect(141, "SIGPIPE");
}

#[test]
fn output_that_cannot_be_written_is_a_failure() {
    run(&mut shell(r#""$0" -n 1 echo lost >/dev/full"#)).expect(125, "No space left");
}

#[test]
fn a_stalled_reader_does_not_keep_a_terminated_job_alive() {
    let script = r#"exec 3>&1; exec "$0" -n 1 sh -c 'echo ready >&3; exec yes' > >(
                    trap '' TERM; while kill -0 $$; do sleep 0.1; done)"#;
    let launcher = Running::start(&mut shell(script));
    launcher.await_output("ready", 1);
    thread::sleep(SETTLE);
    launcher.signal(Signal::TERM);
    launcher.finish().expect(143, "");
}

#[test]
fn the_first_failure_is_the_result_and_the_last_line() {
    let script = "[ $PHOTON_RANK = 2 ] || exec sleep 60; printf oops >&2; exit 7";
    let expected = "oops\nphoton-run: rank 2 exited with status 7\n";
    assert_eq!(run(&mut job(4, script)).expect(7, "").stderr, expected);

    let script = "[ $PHOTON_RANK = 1 ] || exec sleep 60; kill -KILL $$";
    run(&mut job(2, script)).expect(137, "rank 1 was killed by signal: 9 (SIGKILL)");
}

#[test]
fn of_two_failures_seen_together_the_earlier_is_blamed() {
    let mut launcher = Running::start(&mut job(2, "echo $PHOTON_RANK: $$; exec sleep 60"));
    let output = launcher.await_output("\n", 2);
    launcher.while_stopped(|_| {
        for rank in ["1: ", "0: "] {
            let pid = output.lines().find_map(|line| line.strip_prefix(rank)).unwrap();
            run(&mut shell(&format!("kill {pid}"))).expect(0, "");
            eventually("the rank's death", || state(pid) == Some('Z'));
        }
    });
    launcher.finish().expect(143, "rank 1");
}

#[test]
fn a_rank_that_ends_well_leaves_the_others_running() {
    let outcome = run(&mut job(2, "[ $PHOTON_RANK = 0 ] || { sleep 1; echo late; }"));
    assert_eq!(outcome.expect(0, "").stdout, "late\n");
}

#[test]
fn after_a_failure_the_others_get_one_term_and_then_kill() {
    let script =
        format!("[ $PHOTON_RANK = 0 ] && read line && exit 3; trap 'echo term' TERM; {IDLE}");
    let mut launcher = Running::start(&mut job(3, &script));
    launcher.await_output("ready", 2);
    launcher.type_in("\n");
    assert_eq!(launcher.finish().expect(3, "rank 0").stdout.matches("term").count(), 2);
}

#[test]
fn each_signal_reaches_each_rank_once() {
    let signals = [
        ("INT", Signal::INT),
        ("TERM", Signal::TERM),
        ("HUP", Signal::HUP),
        ("QUIT", Signal::QUIT),
        ("USR1", Signal::USR1),
        ("USR2", Signal::USR2),
    ];
    let traps = signals.map(|(name, _)| format!("trap 'echo {name}' {name};")).concat();
    let launcher = Running::start(&mut job(2, &format!("{traps} trap exit USR2; {IDLE}")));
    launcher.await_output("ready", 2);
    let (&(_, last), others) = signals.split_last().unwrap();
    for &(name, signal) in others {
        launcher.signal(signal);
        launcher.await_output(name, 2);
    }
    thread::sleep(SETTLE);
    launcher.signal(last);
    let outcome = launcher.finish();
    for (name, _) in others {
        assert_eq!(outcome.stdout.matches(name).count(), 2, "{name}");
    }
}

#[test]
fn a_terminal_s_interrupt_reaches_each_rank_once() {
    let script = format!("trap 'echo caught' INT; trap 'exit 0' QUIT; {IDLE}");
    let mut launcher = Running::on_terminal(job(2, &script));
    launcher.await_output("ready", 2);
    // With the launcher stopped, a signal straight from the terminal cannot merge with its copy.
    launcher.while_stopped(|launcher| {
        launcher.type_in("\x03");
        thread::sleep(SETTLE);
    });
    launcher.await_output("caught", 2);
    thread::sleep(SETTLE);
    launcher.type_in("\x1c");
    assert_eq!(launcher.finish().expect(0, "").stdout.matches("caught").count(), 2);
}

#[test]
fn suspending_the_launcher_suspends_the_ranks() {
    let launcher = Running::start(&mut job(2, "echo $$; exec sleep 60"));
    let output = launcher.await_output("\n", 2) + &launcher.pid();
    for (signal, expected) in [(Signal::TSTP, 'T'), (Signal::CONT, 'S')] {
        launcher.signal(signal);
        eventually("all to follow", || {
            pids(&output).iter().all(|pid| state(pid) == Some(expected))
        });
    }
    launcher.signal(Signal::INT);
    launcher.finish().expect(130, "SIGINT");
}

#[test]
fn no_descendant_outlives_the_job() {
    let script = "trap '' TERM; sleep 60 & echo $!
                  setsid sh -c 'setsid sleep 60 & echo $!; wait' & echo $!";
    let outcome = run(&mut job(2, script));
    let descendants = pids(&outcome.expect(0, "").stdout);
    assert_eq!(descendants.len(), 6);
    assert!(descendants.iter().all(|pid| state(pid).is_none()));
}

#[test]
fn a_child_from_before_the_launcher_is_spared() {
    let outcome = run(&mut shell(r#"exec "$0" -n 1 echo kept > >(setsid sh -c 'sleep 1; cat')"#));
    assert_eq!(outcome.expect(0, "").stdout, "kept\n");
}

#[test]
fn no_rank_outlives_a_killed_launcher() {
    let launcher = Running::start(&mut job(3, "trap '' TERM HUP; echo $$; exec sleep 60"));
    let output = launcher.await_output("\n", 3);
    launcher.signal(Signal::KILL);
    let is_dead = |pid: &&str| matches!(state(pid), None | Some('Z'));
    eventually("the ranks' death", || pids(&output).iter().all(is_dead));
}

#[test]
fn an_inherited_disregard_for_children_loses_no_status() {
    run(&mut shell(r#"trap '' CHLD; exec "$0" -n 2 sh -c 'exit 9'"#)).expect(9, "status 9");
}
