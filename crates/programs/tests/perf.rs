//! `photon-perf` under `photon-run`. Its figures are checked for their form, never their size.

#[expect(dead_code, reason = "the launcher's own tests use the rest")]
mod launcher_support;

use std::process::Command;

use launcher_support::{LAUNCHER, Outcome, run};

fn perf(size: &str, transport: &str, arguments: &[&str]) -> Outcome {
    let mut command = Command::new(LAUNCHER);
    command
        .args(["-n", size, env!("CARGO_BIN_EXE_photon-perf"), "--seconds=0.001"])
        .args(arguments);
    run(command.env("PHOTON_TRANSPORT", transport))
}

#[test]
fn each_operation_and_size_gets_a_row_of_consistent_figures() {
    let operations = ["put", "get", "atomic", "send", "rendezvous"];
    for (transport, memory) in [("shm", "--pool"), ("tcp", "--window=3")] {
        let outcome = perf(
            "3",
            transport,
            &["--csv", "--sizes=1000,20K", memory, "--operations", &operations.join(",")],
        );
        let mut lines = outcome.expect(0, "").stdout.lines();
        assert_eq!(
            lines.next(),
            Some("transport,operation,bytes,latency_us,MB_per_s,messages_per_s")
        );
        for (operation, bytes) in
            operations.into_iter().flat_map(|each| [(each, 1000), (each, 20480)])
        {
            let figures = lines
                .next()
                .unwrap()
                .strip_prefix(&format!("{transport},{operation},{bytes},"))
                .unwrap();
            let figures =
                Vec::from_iter(figures.split(',').map(|figure| figure.parse::<f64>().unwrap()));
            assert!(
                figures[0] > 0.0 && (figures[1] - figures[2] * f64::from(bytes) / 1e6).abs() < 0.1
            );
        }
        assert_eq!(lines.next(), None);
    }
}

#[test]
fn a_job_without_the_peer_is_told_how_to_start_one() {
    perf("1", "shm", &[]).expect(1, "photon-run -n 2 photon-perf");
    perf("2", "shm", &["--sizes=0"]).expect(2, "--sizes \"0\" is not valid");
}
