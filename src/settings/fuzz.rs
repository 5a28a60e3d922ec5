//! See [`crate::fuzzing`].

use std::ffi::OsString;
use std::os::unix::ffi::OsStringExt;
use std::time::Instant;

use super::{PREFIX, Settings, VARIABLES, ours, unknown_names};
use crate::fuzzing::Input;

const WORDS: [&str; 16] = [
    "", ",", " ", "shm", "TCP", "self", "1", "-", "1e400", "nan", ":", "[::1]", "/", "10.0.0.0",
    ".", "é",
];

fn text(input: &mut Input<'_>) -> Vec<u8> {
    let words = (0..input.byte() % 6).map(|_| input.choose(&WORDS));
    let words = String::from_iter(words).into_bytes();
    if input.byte() < 192 { words } else { [&words, input.piece()].concat() }
}

pub fn variables(mut input: Input<'_>) {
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
