//! Parsers for each kind of value. All take trimmed text.

use std::fmt::Display;
use std::num::NonZeroU16;
use std::ops::RangeInclusive;
use std::str::FromStr;
use std::time::Duration;

use super::{DeviceList, HostAndPort, TransportKind};
use crate::log::Level;
use crate::sys::interfaces::{Filter, Selector};
use crate::sys::ports::Ports;
use crate::sys::resolve::Host;

/// A value, or the words that complete "expected ...".
pub type Parsed<T> = Result<T, String>;

/// Ten years: as good as for ever, and far from overflowing an `Instant`.
pub const LONGEST_TIME: Duration = Duration::from_secs(10 * 365 * 24 * 60 * 60);

/// `text` without the spaces around it, or the quotes that a file of variables may leave in.
pub fn unquoted(text: &str) -> &str {
    let text = text.trim();
    let within = |quote| text.strip_prefix(quote)?.strip_suffix(quote);
    within('"').or_else(|| within('\'')).map_or(text, str::trim)
}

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

/// A positive time, in seconds unless it has a unit, cut to [`LONGEST_TIME`].
pub fn seconds(text: &str) -> Parsed<Duration> {
    const UNITS: [(&[&str], f64); 4] = [
        (&["ms", "msec"], 0.001),
        (&["s", "sec", "secs", "second", "seconds"], 1.0),
        (&["m", "min", "mins", "minute", "minutes"], 60.0),
        (&["h", "hour", "hours"], 3600.0),
    ];
    let with_unit = || {
        let number = text.trim_end_matches(|c: char| c.is_ascii_alphabetic());
        let unit = text[number.len()..].to_ascii_lowercase();
        let (_, scale) = UNITS.iter().find(|(names, _)| names.contains(&&*unit))?;
        Some(number.trim().parse::<f64>().ok()? * scale)
    };
    match text.parse().ok().or_else(with_unit) {
        Some(seconds) if seconds > 0.0 => {
            Ok(Duration::from_secs_f64(seconds.min(LONGEST_TIME.as_secs_f64())))
        }
        _ => Err("a time above 0, as in 30, 90s, 5min or inf".into()),
    }
}

/// A number of bytes, at `least` so many. `K`, `M` and `G` are powers of 1024.
pub fn size(text: &str, least: u64) -> Parsed<u64> {
    let size = parse_size::Config::new().with_binary().parse_size(text).ok();
    let expected = || format!("a size of at least {}M, as in 512M or 2GiB", least >> 20);
    size.filter(|&size| size >= least).ok_or_else(expected)
}

/// Yes or no.
pub fn switch(text: &str) -> Parsed<bool> {
    match &*text.to_ascii_lowercase() {
        "yes" | "y" | "on" | "true" | "1" => Ok(true),
        "no" | "n" | "off" | "false" | "0" => Ok(false),
        _ => Err("yes or no".into()),
    }
}

/// The name of a log level.
pub fn level(text: &str) -> Parsed<Level> {
    text.parse().map_err(|_| "off, error, warn, info or debug".into())
}

/// A list of transports, without repeats and without `self`.
pub fn transports(text: &str) -> Parsed<Vec<TransportKind>> {
    let expected = "a comma-separated list of shm, verbs, fabric, tcp or self";
    let mut kinds = Vec::new();
    for name in items(text).ok_or(expected)? {
        if name.eq_ignore_ascii_case("self") {
            continue;
        }
        let kind = name.parse().map_err(|_| expected)?;
        if !kinds.contains(&kind) {
            kinds.push(kind);
        }
    }
    Ok(kinds)
}

/// A list of RDMA devices or ports, as UCX, NCCL or the config's `ib_dev` would have it.
pub fn devices(text: &str) -> Parsed<DeviceList> {
    let list = text.trim_start_matches(['^', '=']).replace('+', ",");
    let is_valid = |name: &&str| {
        let (device, port) = name.split_once(':').unwrap_or((name, "1"));
        !device.is_empty()
            && !device.trim().contains([' ', '^'])
            && port.trim().parse::<u8>().is_ok()
    };
    let names = items(&list).filter(|names| names.iter().all(is_valid));
    let names =
        names.ok_or("a comma-separated list of devices, as in mlx5_0,mlx5_1:2 or ^mlx5_2")?;
    let names = names.into_iter().map(String::from).collect();
    Ok(DeviceList { names, excludes: text.starts_with('^') })
}

/// A whole number up to `most`, in decimal or after `0x`.
pub fn header_field<T: TryFrom<u32> + PartialOrd + Display>(text: &str, most: T) -> Parsed<T> {
    let lower = text.to_ascii_lowercase();
    let number = lower.strip_prefix("0x").map_or(text.parse(), |hex| u32::from_str_radix(hex, 16));
    let number = number.ok().and_then(|number| T::try_from(number).ok());
    number.filter(|number| *number <= most).ok_or(format!("a whole number from 0 to {most}"))
}

/// A partition key, without its bit for membership.
pub fn partition(text: &str) -> Parsed<u16> {
    let key = header_field(text, u16::MAX).ok().map(|key| key & 0x7fff).filter(|&key| key != 0);
    key.ok_or_else(|| "a partition key, not its index, as in 0x8001".into())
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

/// A list of ports and ranges of ports. Firewalls and `sysctl` write a range in several ways.
pub fn ports(text: &str) -> Parsed<Ports> {
    let range = |item: &str| {
        let item = item.strip_suffix("/tcp").unwrap_or(item);
        let split = |separator| item.split_once(separator);
        let ends = ["-", "\u{2013}", ":", "..", " ", "\t"].into_iter().find_map(split);
        let (first, last) = ends.unwrap_or((item, item));
        Some(port(first)?..=port(last)?).filter(|range| !range.is_empty())
    };
    items(text).and_then(|items| items.into_iter().map(range).collect()).map(Ports).ok_or_else(
        || {
            "ports from 1 to 65535 or rising ranges of them, as in 7000-7100 or 7000,7010-7019"
                .into()
        },
    )
}

/// A host's name or address, and a port.
pub fn host_and_port(text: &str) -> Parsed<HostAndPort> {
    let read = || {
        let (host, number) = text.strip_prefix("tcp://").unwrap_or(text).rsplit_once(':')?;
        let host = host.trim();
        // Without brackets or a scope, the last group of an IPv6 address could be taken for a port.
        let is_ambiguous = host.contains(':') && !host.contains(['[', '%']);
        Host::parse(host).filter(|_| !is_ambiguous)?;
        Some(HostAndPort { host: host.into(), port: port(number)? })
    };
    read().ok_or_else(|| "host:port, as in node1:7000 or [fd00::1]:7000".into())
}

fn port(text: &str) -> Option<u16> {
    text.trim().parse().ok().map(NonZeroU16::get)
}

/// The items of a comma-separated list, if it has any.
fn items(text: &str) -> Option<Vec<&str>> {
    let items = text.split(',').map(str::trim);
    let items: Vec<_> = items.filter(|item| !item.is_empty()).collect();
    (!items.is_empty()).then_some(items)
}
