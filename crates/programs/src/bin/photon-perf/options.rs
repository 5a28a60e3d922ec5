//! The command line.

use std::iter;
use std::time::Duration;

use crate::workload::Operation;

pub const HELP: &str = include_str!("help.txt");

/// Each rank has two buffers of the largest size.
const LARGEST: usize = 1 << 30;

#[derive(Debug, PartialEq)]
pub struct Options {
    pub operations: Vec<Operation>,
    pub sizes: Vec<usize>,
    pub peer: Option<usize>,
    pub window: usize,
    pub time: Duration,
    pub pool: bool,
    pub csv: bool,
}

#[derive(Debug, PartialEq)]
pub enum Request {
    Help,
    Version,
    Measure(Options),
}

fn size(text: &str) -> Option<usize> {
    let text = text.trim().to_ascii_uppercase();
    let unit = ["K", "M", "G"]
        .iter()
        .zip(1..)
        .find_map(|(unit, power)| Some((text.strip_suffix(unit)?, power)));
    let (digits, power) = unit.unwrap_or((&text, 0));
    digits
        .parse::<usize>()
        .ok()?
        .checked_mul(1 << (10 * power))
        .filter(|size| (1..=LARGEST).contains(size))
}

fn sizes(list: &str) -> Option<Vec<usize>> {
    let expand = |item: &str| {
        let (low, high) = item.split_once(':').unwrap_or((item, item));
        let (low, high) = size(low).zip(size(high)).filter(|(low, high)| low <= high)?;
        Some(
            iter::successors(Some(low), |size| Some(2 * size))
                .take_while(move |&size| size <= high),
        )
    };
    Some(list.split(',').map(expand).collect::<Option<Vec<_>>>()?.into_iter().flatten().collect())
}

pub fn parse(mut words: impl Iterator<Item = String>) -> Result<Request, String> {
    let mut options = Options {
        operations: vec![Operation::Put, Operation::Get],
        sizes: sizes("8:4M").expect("the default is valid"),
        peer: None,
        window: 64,
        time: Duration::from_millis(100),
        pool: false,
        csv: false,
    };
    while let Some(word) = words.next() {
        let (name, attached) =
            word.split_once('=').map_or((&*word, None), |(name, value)| (name, Some(value)));
        let mut set = |expected: &str, store: &mut dyn FnMut(&str) -> Option<()>| {
            let value = attached
                .map(String::from)
                .or_else(|| words.next())
                .ok_or(format!("{name} needs a value"))?;
            store(&value).ok_or(format!("{name} {value:?} is not valid: expected {expected}"))
        };
        match name {
            "-h" | "--help" => return Ok(Request::Help),
            "-V" | "--version" => return Ok(Request::Version),
            "--pool" => options.pool = true,
            "--csv" => options.csv = true,
            "--operations" => set("some of put, get, atomic, send and rendezvous", &mut |list| {
                list.split(',')
                    .map(Operation::named)
                    .collect::<Option<_>>()
                    .map(|all| options.operations = all)
            })?,
            "--sizes" => set("lengths from 1 to 1G, as in 8,1000,4K:1M", &mut |list| {
                sizes(list).map(|all| options.sizes = all)
            })?,
            "--peer" => set("a rank above 0", &mut |text| {
                text.parse().ok().filter(|&rank| rank > 0).map(|rank| options.peer = Some(rank))
            })?,
            "--window" => set("a number from 1 to 65536", &mut |text| {
                text.parse()
                    .ok()
                    .filter(|count| (1..=65536).contains(count))
                    .map(|count| options.window = count)
            })?,
            "--seconds" => set("a number above 0, up to 3600", &mut |text| {
                let seconds =
                    text.parse().ok().filter(|&seconds| seconds > 0.0 && seconds <= 3600.0);
                seconds.map(|seconds| options.time = Duration::from_secs_f64(seconds))
            })?,
            _ => return Err(format!("unknown argument {word:?}; --help lists the options")),
        }
    }
    Ok(Request::Measure(options))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sizes_take_units_and_ranges() {
        assert_eq!(sizes("1, 3k,5:20,1M:1m"), Some(vec![1, 3072, 5, 10, 20, 1 << 20]));
        for bad in ["", "0", "2G", "8:4", "1.5K", "-1", "99999999999999999999", "1:2:4"] {
            assert_eq!(sizes(bad), None, "{bad}");
        }
    }

    #[test]
    fn a_bad_value_is_named_with_its_option() {
        let error = |words: &[&str]| parse(words.iter().map(ToString::to_string)).unwrap_err();
        assert!(
            error(&["--operations=put,pigeon"])
                .starts_with("--operations \"put,pigeon\" is not valid")
        );
        assert_eq!(error(&["--csv", "--window"]), "--window needs a value");
    }
}
