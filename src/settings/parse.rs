//! Parsers for each kind of value. All take trimmed text.

use std::fmt::Display;
use std::net::SocketAddr;
use std::num::NonZeroU16;
use std::ops::RangeInclusive;
use std::str::FromStr;
use std::time::Duration;

use super::TransportKind;
use crate::log::Level;
use crate::sys::interfaces::{Filter, Selector};

/// A value, or the words that complete "expected ...".
pub type Parsed<T> = Result<T, String>;

/// Ten years: as good as for ever, and far from overflowing an `Instant`.
pub const LONGEST_TIME: Duration = Duration::from_secs(10 * 365 * 24 * 60 * 60);

/// Any text, as it stands.
pub fn text<T: From<String>>(text: &str) -> Parsed<T> {
    Ok(text.to_owned().into())
}

/// A whole number in `range`.
pub fn number<T: FromStr + PartialOrd + Display>(
    text: &str,
    range: RangeInclusive<T>,
) -> Parsed<T> {
    let number = text.parse().ok().filter(|number| range.contains(number));
    number.ok_or_else(|| format!("a whole number from {} to {}", range.start(), range.end()))
}

/// A positive number of seconds, cut to [`LONGEST_TIME`].
pub fn seconds(text: &str) -> Parsed<Duration> {
    match text.parse::<f64>() {
        Ok(seconds) if seconds > 0.0 => {
            Ok(Duration::from_secs_f64(seconds.min(LONGEST_TIME.as_secs_f64())))
        }
        _ => Err("a number of seconds above 0".into()),
    }
}

/// A number of bytes, at `least` so many. `K`, `M` and `G` are powers of 1024.
pub fn size(text: &str, least: u64) -> Parsed<u64> {
    let size = parse_size::Config::new().with_binary().parse_size(text).ok();
    let expected = || format!("a size of at least {}M, as in 512M or 2GiB", least >> 20);
    size.filter(|&size| size >= least).ok_or_else(expected)
}

/// The name of a log level.
pub fn level(text: &str) -> Parsed<Level> {
    match text.to_ascii_lowercase().as_str() {
        "off" => Ok(Level::Off),
        "error" => Ok(Level::Error),
        "warn" | "warning" => Ok(Level::Warn),
        "info" => Ok(Level::Info),
        "debug" => Ok(Level::Debug),
        _ => Err("off, error, warn, info or debug".into()),
    }
}

/// A list of transports, without repeats and without `self`.
pub fn transports(text: &str) -> Parsed<Vec<TransportKind>> {
    let expected = "a comma-separated list of shm, verbs, fabric, tcp or self";
    let mut kinds = Vec::new();
    for name in items(text).ok_or(expected)? {
        if name.eq_ignore_ascii_case("self") {
            continue;
        }
        let is_named = |kind: &TransportKind| name.eq_ignore_ascii_case(&kind.to_string());
        let kind = TransportKind::ALL.into_iter().find(is_named);
        let kind = kind.ok_or(expected)?;
        if !kinds.contains(&kind) {
            kinds.push(kind);
        }
    }
    Ok(kinds)
}

/// A list of interface names and subnets.
pub fn interfaces(text: &str) -> Parsed<Filter> {
    items(text)
        .and_then(|items| items.into_iter().map(Selector::parse).collect())
        .map(Filter)
        .ok_or_else(|| {
            "a comma-separated list of interfaces or subnets, as in ib0,10.1.0.0/16".into()
        })
}

/// A host's name or address, and a port.
pub fn host_and_port(text: &str) -> Parsed<String> {
    let expected = "host:port, as in node1:7000 or [fd00::1]:7000";
    let (host, port) = text.rsplit_once(':').ok_or(expected)?;
    let host = host.trim();
    let port: NonZeroU16 = port.trim().parse().map_err(|_| expected)?;
    let tidy = format!("{host}:{port}");
    let fits_a_name = |c: char| c.is_ascii_alphanumeric() || "-._".contains(c);
    if tidy.parse::<SocketAddr>().is_ok() || (!host.is_empty() && host.chars().all(fits_a_name)) {
        Ok(tidy)
    } else {
        Err(expected.into())
    }
}

/// The items of a comma-separated list, if it has any.
fn items(text: &str) -> Option<Vec<&str>> {
    let items = text.split(',').map(str::trim);
    let items: Vec<_> = items.filter(|item| !item.is_empty()).collect();
    (!items.is_empty()).then_some(items)
}
