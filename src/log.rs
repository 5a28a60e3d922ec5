//! Messages on standard error, written without allocating so that any call may log.

use std::fmt::{self, Write};
use std::sync::atomic::{AtomicU8, AtomicU32, Ordering::Relaxed};
use std::time::{Duration, Instant};

use arrayvec::ArrayString;

use crate::{Rank, sys};

/// How much the library says. Each level includes those before it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, strum::EnumString)]
#[strum(ascii_case_insensitive)]
pub enum Level {
    /// Nothing.
    Off,
    /// Calls that failed.
    Error,
    /// Things that work, but probably not as intended.
    #[default]
    #[strum(serialize = "warn", serialize = "warning")]
    Warn,
    /// The choices that the library made.
    Info,
    /// Detail for those who work on the library.
    Debug,
}

const NO_RANK: Rank = Rank::MAX;
static LEVEL: AtomicU8 = AtomicU8::new(Level::Warn as u8);
static RANK: AtomicU32 = AtomicU32::new(NO_RANK);

/// Sets the most detailed level that is printed.
pub fn set_level(level: Level) {
    LEVEL.store(level as u8, Relaxed);
}

/// Sets the rank that every later line names.
pub fn set_rank(rank: Rank) {
    RANK.store(rank, Relaxed);
}

/// Whether messages of `level` are printed.
pub fn enabled(level: Level) -> bool {
    level as u8 <= LEVEL.load(Relaxed)
}

/// Prints one line in one write, so that the lines of several ranks do not mix.
#[cold]
#[inline(never)]
pub fn write(level: Level, message: fmt::Arguments<'_>) {
    let label = match level {
        Level::Off | Level::Error => "error",
        Level::Warn => "warning",
        Level::Info => "info",
        Level::Debug => "debug",
    };
    let mut line = Line::new();
    match RANK.load(Relaxed) {
        NO_RANK => line.append(format_args!("photon: {label}: {message}")),
        rank => line.append(format_args!("photon[{rank}]: {label}: {message}")),
    }
    sys::stderr::write(line.terminated_by('\n').as_bytes());
}

/// The first words of the message about a wait that is [`Stuck`].
pub const STUCK: StuckPhrase = StuckPhrase;

/// See [`STUCK`].
pub struct StuckPhrase;

impl fmt::Display for StuckPhrase {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "a call has waited {} s for", Stuck::after().as_secs_f64())
    }
}

static STUCK_AFTER_MS: AtomicU32 = AtomicU32::new(Stuck::AFTER.as_millis() as u32);

/// Tells when a wait has gone on for long enough to be explained.
#[derive(Default)]
pub struct Stuck {
    since: Option<Instant>,
    is_explained: bool,
}

impl Stuck {
    /// A wait is taken to be stuck after this long at the most.
    pub const AFTER: Duration = Duration::from_secs(10);

    /// Takes waits to be stuck sooner, if the `timeout` is shorter than that.
    pub fn set_timeout(timeout: Duration) {
        STUCK_AFTER_MS.store(timeout.min(Self::AFTER).as_millis() as u32, Relaxed);
    }

    /// How long a wait lasts before it is taken to be stuck.
    pub fn after() -> Duration {
        Duration::from_millis(STUCK_AFTER_MS.load(Relaxed).into())
    }

    /// Returns true once, when [`after`](Self::after) has passed since the first call.
    pub fn is_due(&mut self) -> bool {
        self.since.get_or_insert_with(Instant::now).elapsed() >= Self::after()
            && !std::mem::replace(&mut self.is_explained, true)
    }
}

/// Text of bounded length that is cut short where it does not fit.
#[derive(Default)]
pub struct Line(ArrayString<512>);

impl Line {
    /// An empty line.
    pub const fn new() -> Self {
        Self(ArrayString::new_const())
    }

    /// Empties the line.
    pub fn clear(&mut self) {
        self.0.clear();
    }

    /// Adds as much of `text` as fits.
    pub fn append(&mut self, text: fmt::Arguments<'_>) {
        // An error only means that the line is full.
        let _ = self.write_fmt(text);
    }

    /// The text with an ASCII terminator, for which there is always room.
    pub fn terminated_by(&mut self, end: char) -> &str {
        if !self.0.ends_with(end) {
            self.0.push(end);
        }
        &self.0
    }
}

impl Write for Line {
    fn write_str(&mut self, text: &str) -> fmt::Result {
        for character in text.chars() {
            if character.len_utf8() >= self.0.remaining_capacity() {
                return Err(fmt::Error);
            }
            self.0.push(character);
        }
        Ok(())
    }
}

/// Prints a line if its level is enabled: `log!(Warn, "format", ...)`.
macro_rules! log {
    ($level:ident, $($format:tt)+) => {
        if $crate::log::enabled($crate::log::Level::$level) {
            $crate::log::write($crate::log::Level::$level, format_args!($($format)+));
        }
    };
}
pub(crate) use log;

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_long_line_is_cut_at_a_character_and_still_terminated() {
        let mut line = Line::new();
        line.append(format_args!("{}", "é".repeat(1000)));
        assert_eq!(line.terminated_by('\n'), "é".repeat(255) + "\n");
    }
}
