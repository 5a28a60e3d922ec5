//! What comes as text: a launcher's replies, and the environment.

use std::ffi::OsString;
use std::io::Write;
use std::net::Shutdown;
use std::os::unix::ffi::OsStringExt;
use std::os::unix::net::UnixStream;
use std::time::{Duration, Instant};

use super::input::Input;
use crate::bootstrap::Place;
use crate::bootstrap::pmi::{Store as _, pmi1};
use crate::settings::{PREFIX, Settings, VARIABLES, ours, unknown_names};
use crate::sys::fd::Fd;

/// What a PMI-1 launcher answers. Each reply is the right one, that with something after it, or anything.
pub fn pmi_replies(bytes: &[u8]) {
    let mut input = Input(bytes);
    let (ours, mut launcher) = UnixStream::pair().unwrap();
    let limits =
        format!("maxes keylen_max={} vallen_max={}", 41 ^ input.number(), 9 ^ input.number());
    let script = [
        "response_to_init",
        &limits,
        "my_kvsname kvsname=job",
        "put_result rc=0",
        "put_result rc=0",
        "barrier_out",
        "get_result value=02000000",
        "get_result value=0a0b",
    ];
    for reply in script {
        let right = input.spoil(format!("cmd={reply}").into_bytes());
        let line = match input.byte() {
            ..128 => right,
            128..224 => [&right, input.piece()].concat(),
            _ => input.piece().repeat(input.byte().into()),
        };
        launcher.write_all(&[&line[..line.len().min(8192)], b"\n"].concat()).unwrap();
    }
    launcher.shutdown(Shutdown::Write).unwrap();
    let (socket, timeout) = (Fd::open(|| Ok(ours.into())).unwrap(), Duration::from_secs(10));
    let address = pmi1::Address::Inherited { socket, place: Place { rank: 0, size: 2 } };
    let gathered = pmi1::Client::connect(address, timeout).and_then(|mut it| {
        it.publish("a", Some(&[1, 2]), timeout).and_then(|()| it.read("a", 1..2, timeout))
    });
    match gathered {
        Ok(all) => assert!(all.len() == 1),
        Err(error) => assert!(error.0.contains("launcher") && error.0.len() < 1500, "{error}"),
    }
}

const WORDS: [&str; 16] = [
    "", ",", " ", "shm", "TCP", "self", "1", "-", "1e400", "nan", ":", "[::1]", "/", "10.0.0.0",
    ".", "é",
];

fn text(input: &mut Input<'_>) -> Vec<u8> {
    let words = (0..input.byte() % 6).map(|_| input.choose(&WORDS));
    let words = String::from_iter(words).into_bytes();
    if input.byte() < 192 { words } else { [&words, input.piece()].concat() }
}

/// The `PHOTON_*` variables.
pub fn settings(bytes: &[u8]) {
    let mut input = Input(bytes);
    let mut variables = Vec::new();
    while !input.is_spent() {
        let known = VARIABLES.get(usize::from(input.byte() % 16)).map(|it| it.name.into());
        let name = known.unwrap_or_else(|| [PREFIX.into(), text(&mut input)].concat());
        variables.push((OsString::from_vec(name), OsString::from_vec(text(&mut input))));
    }
    let environment = ours(variables.into_iter());
    let (settings, outcome) = Settings::read(&environment);
    assert!(Instant::now().checked_add(settings.timeout).is_some());
    assert!(outcome.err().is_none_or(|error| error.0.starts_with(PREFIX)));
    assert!(unknown_names(&environment).all(|warning| warning.contains("nearest is PHOTON_")));
}
