//! `photon-info`: says what the library would do on this host, and checks a job's connections.

mod check;
mod details;
mod host;
mod job;
mod placement;
mod plan;
mod report;
mod speed;

use std::ffi::OsString;
use std::fmt::Display;
use std::io::{self, ErrorKind, Write};
use std::process::ExitCode;

use photon::internals::{Context, SetupError};

use host::Host;

const VERSION: &str = env!("CARGO_PKG_VERSION");

const BAD_USAGE: u8 = 2;

const HELP: &str = include_str!("help.txt");

/// Something to tell a person or a script.
trait Document: Display {
    fn to_json(&self) -> serde_json::Value;
}

#[derive(Clone, Copy)]
enum Format {
    Text,
    Json,
}

impl Format {
    fn print(self, document: &impl Document) -> Result<(), SetupError> {
        match self {
            Self::Text => print(&document.to_string()),
            Self::Json => print(&format!("{:#}\n", document.to_json())),
        }
    }
}

enum Request {
    Help,
    Version,
    Describe(Format),
    Check(Format),
}

fn parse(words: impl Iterator<Item = OsString>) -> Result<Request, String> {
    let (mut check, mut format) = (false, Format::Text);
    for word in words {
        match &*word.to_string_lossy() {
            "-h" | "--help" => return Ok(Request::Help),
            "-V" | "--version" => return Ok(Request::Version),
            "--check" => check = true,
            "--json" => format = Format::Json,
            other => return Err(format!("unknown argument {other:?}; --help lists the options")),
        }
    }
    Ok(if check { Request::Check(format) } else { Request::Describe(format) })
}

fn main() -> ExitCode {
    let outcome = match parse(std::env::args_os().skip(1)) {
        Ok(Request::Help) => print(HELP).map(|()| ExitCode::SUCCESS),
        Ok(Request::Version) => {
            print(&format!("photon-info {VERSION}\n")).map(|()| ExitCode::SUCCESS)
        }
        Ok(Request::Describe(format)) => describe(format),
        Ok(Request::Check(format)) => check::run(format),
        Err(mistake) => return complain(&mistake, BAD_USAGE.into()),
    };
    outcome.unwrap_or_else(|error| complain(&error.0, ExitCode::FAILURE))
}

fn describe(format: Format) -> Result<ExitCode, SetupError> {
    let host = Host::survey();
    format.print(&host)?;
    host.validity.map(|()| ExitCode::SUCCESS)
}

fn print(text: &str) -> Result<(), SetupError> {
    match io::stdout().write_all(text.as_bytes()) {
        // The reader, `head` perhaps, has all that it wants.
        Err(error) if error.kind() == ErrorKind::BrokenPipe => Ok(()),
        written => written.cannot("write to standard output"),
    }
}

fn complain(reason: &str, status: ExitCode) -> ExitCode {
    // There is nowhere left to report a failure to write this.
    let _ = io::stderr().write_all(format!("photon-info: {reason}\n").as_bytes());
    status
}
