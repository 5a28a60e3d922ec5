//! `photon-info`, alone and under `photon-run`.

#[expect(dead_code, reason = "the launcher's own tests use the rest")]
mod launcher_support;

use std::process::Command;

use launcher_support::{LAUNCHER, Outcome, job, run};
use photon::internals::VARIABLES;
use serde_json::{Value, json};

const INFO: &str = env!("CARGO_BIN_EXE_photon-info");

fn info(arguments: &[&str], settings: &[(&str, &str)]) -> Outcome {
    run(Command::new(INFO).args(arguments).env_clear().envs(settings.iter().copied()))
}

fn check(size: &str, transport: &str, arguments: &[&str]) -> Outcome {
    let mut command = Command::new(LAUNCHER);
    command.args(["-n", size, INFO, "--check"]).args(arguments);
    run(command.env("PHOTON_TRANSPORT", transport))
}

fn parse(outcome: &Outcome) -> Value {
    serde_json::from_str(&outcome.stdout).unwrap()
}

fn named<'a>(list: &'a Value, name: &str) -> &'a Value {
    list.as_array().unwrap().iter().find(|entry| entry["name"] == name).unwrap()
}

#[test]
fn every_setting_is_shown_but_never_the_secret() {
    for arguments in [&[][..], &["--json"]] {
        let outcome = info(arguments, &[("PHOTON_SECRET", "sesame"), ("PHOTON_TIMEOUT", "12.5")]);
        let text = &outcome.expect(0, "").stdout;
        assert!(
            VARIABLES.iter().all(|each| text.contains(each.name) && text.contains(each.default))
        );
        assert!(text.contains("12.5") && text.contains("(hidden)") && !text.contains("sesame"));
    }
}

#[test]
fn an_unusable_transport_comes_with_a_cause_and_a_remedy() {
    let settings = [("PHOTON_TRANSPORT", "tcp")];
    let (document, text) = (parse(&info(&["--json"], &settings)), info(&[], &settings).stdout);
    assert_eq!(named(&document["transports"], "tcp")["usable"], true);
    let shm = named(&document["transports"], "shm");
    assert_eq!(shm["usable"], false);
    for part in ["why", "remedy"] {
        assert!(text.contains(shm[part].as_str().unwrap()), "{text}");
    }
}

#[test]
fn a_bad_setting_fails_and_is_named() {
    let settings = [("PHOTON_TIMEOUT", "soon")];
    let document = parse(info(&["--json"], &settings).expect(1, "PHOTON_TIMEOUT"));
    assert_eq!(named(&document["settings"], "PHOTON_TIMEOUT")["value"], "soon");
    assert!(document["error"].as_str().unwrap().contains("PHOTON_TIMEOUT"));
    info(&["--check"], &settings).expect(1, "PHOTON_TIMEOUT");
    info(&["--chek"], &[]).expect(2, "--chek");
}

#[test]
fn a_check_gives_the_path_of_each_pair() {
    for path in ["shm", "tcp"] {
        let document = parse(check("3", path, &["--json"]).expect(0, ""));
        let pair = |ranks| json!({ "ranks": ranks, "path": path, "error": null });
        assert_eq!(document["pairs"], json!([[0, 1], [1, 2], [2, 0]].map(pair)));
        assert_eq!(document["ok"], true);
        let speed = &document["speeds"][0];
        assert_eq!((&speed["ranks"], &speed["path"]), (&json!([0, 1]), &json!(path)));
        for figure in ["latency_us", "put_mb_per_s", "get_mb_per_s"] {
            assert!(speed[figure].as_f64().is_some_and(|it| it > 0.0), "{speed}");
        }
        assert_eq!(document["settings"]["PHOTON_SECRET"], "(hidden)");
    }
}

#[test]
fn pairs_of_one_job_may_have_different_paths() {
    let script =
        format!("[ $PHOTON_RANK = 2 ] && export PHOTON_TRANSPORT=tcp; exec {INFO} --check");
    let outcome = run(job(3, &script).env("PHOTON_TRANSPORT", "shm,tcp"));
    assert!(outcome.expect(0, "").stdout.contains(": shm to 1; tcp to 2\n"), "{outcome:?}");
}

#[test]
fn a_large_job_is_sampled_and_summed_up() {
    let outcome = check("33", "shm", &[]);
    assert!(outcome.expect(0, "").stdout.contains("  shm: 165 pairs\n"), "{outcome:?}");
}

#[test]
fn a_check_without_a_launcher_says_so() {
    assert!(info(&["--check"], &[]).expect(0, "").stdout.contains("Use a launcher"));
}

#[test]
fn a_pair_that_cannot_connect_fails_the_check() {
    // With the fewest descriptors that let it start, rank 1 has too few for a connection.
    let attempt = |limit| {
        let script =
            format!("[ $PHOTON_RANK = 1 ] && ulimit -n {limit}; exec {INFO} --check --json");
        run(job(2, &script).env("PHOTON_TRANSPORT", "shm").env("PHOTON_TIMEOUT", "3"))
    };
    let outcome = (8..64).map(attempt).find(|outcome| !outcome.stdout.is_empty()).unwrap();
    let document = parse(outcome.expect(1, ""));
    assert_eq!((&document["ok"], &document["pairs"][0]["path"]), (&json!(false), &Value::Null));
    assert!(document["pairs"][0]["error"].is_string(), "{document}");
}
