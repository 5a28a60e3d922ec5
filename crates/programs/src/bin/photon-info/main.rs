//! `photon-info`: says what the library would do on this host, checks a job's connections, and
//! inspects a running rank.

mod check;
mod details;
mod host;
mod inspection;
mod job;
mod placement;
mod plan;
mod process;
mod report;
mod speed;

use std::ffi::OsString;
use std::fmt::Display;
use std::io::{self, ErrorKind, Write};
use std::process::ExitCode;

use photon::internals::{Context, SetupError};
use rustix::process::Pid;

use host::Host;
use inspection::Inspection;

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
    Inspect(Pid, Format),
}

fn parse(mut words: impl Iterator<Item = OsString>) -> Result<Request, String> {
    let (mut check, mut process, mut format) = (false, None, Format::Text);
    while let Some(word) = words.next() {
        match &*word.to_string_lossy() {
            "-h" | "--help" => return Ok(Request::Help),
            "-V" | "--version" => return Ok(Request::Version),
            "--check" => check = true,
            "--json" => format = Format::Json,
            "--pid" => {
                let id = words.next().ok_or("--pid needs the number of a process")?;
                process = Some(parse_process(&id.to_string_lossy())?);
            }
            other if other.starts_with("--pid=") => {
                process = Some(parse_process(&other["--pid=".len()..])?);
            }
            other => return Err(format!("unknown argument {other:?}; --help lists the options")),
        }
    }
    match (check, process) {
        (false, None) => Ok(Request::Describe(format)),
        (true, None) => Ok(Request::Check(format)),
        (false, Some(process)) => Ok(Request::Inspect(process, format)),
        (true, Some(_)) => Err("--check and --pid cannot be used together".into()),
    }
}

fn parse_process(id: &str) -> Result<Pid, String> {
    let number = id.parse().ok().filter(|&number| number > 0);
    number.and_then(Pid::from_raw).ok_or(format!("--pid needs the number of a process, not {id:?}"))
}

fn main() -> ExitCode {
    let outcome = match parse(std::env::args_os().skip(1)) {
        Ok(Request::Help) => print(HELP).map(|()| ExitCode::SUCCESS),
        Ok(Request::Version) => {
            print(&format!("photon-info {VERSION}\n")).map(|()| ExitCode::SUCCESS)
        }
        Ok(Request::Describe(format)) => describe(format),
        Ok(Request::Check(format)) => check::run(format),
        Ok(Request::Inspect(process, format)) => {
            Inspection::of(process).and_then(|it| format.print(&it)).map(|()| ExitCode::SUCCESS)
        }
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
