//! `photon-run`: starts the ranks of a job on this host and sees them to their end.
//!
//! Each rank has a session of its own, so a signal from the terminal, or to the launcher's process
//! group, reaches it once, through us. The main thread supervises and never writes while ranks
//! run; a second thread relays their output, so a stalled reader cannot delay a signal.

#![deny(unsafe_code)]

mod arguments;
mod family;
mod output;
mod relay;
mod start;
mod supervisor;
#[expect(unsafe_code, reason = "it blocks signals, and prepares the ranks between fork and exec")]
mod system;
mod wait;

use std::io::{self, Write};
use std::process::ExitCode;

use crate::system::Signals;
use photon::internals::{Context, SetupError};

use arguments::{Job, Request};
use family::Family;
use relay::Relay;
use start::Starter;
use supervisor::Supervisor;

/// Why the launcher does not exit with 0.
struct Failure {
    status: u8,
    reason: String,
}

impl Failure {
    const BAD_USAGE: u8 = 2;
    const LAUNCHER_FAILED: u8 = 125;
    const CANNOT_EXECUTE: u8 = 126;
    const NOT_FOUND: u8 = 127;
    /// As in a shell, a signal's number is added to this.
    const SIGNALLED: u8 = 128;

    fn line(&self) -> String {
        format!("photon-run: {}\n", self.reason)
    }
}

impl From<SetupError> for Failure {
    fn from(error: SetupError) -> Self {
        Self { status: Self::LAUNCHER_FAILED, reason: error.0 }
    }
}

fn main() -> ExitCode {
    let status = match arguments::parse(std::env::args_os().skip(1)) {
        Ok(Request::Help) => print(arguments::HELP),
        Ok(Request::Version) => print(concat!("photon-run ", env!("CARGO_PKG_VERSION"), "\n")),
        Ok(Request::Run(job)) => run(&job),
        Err(mistake) => Err(Failure {
            status: Failure::BAD_USAGE,
            reason: format!("{mistake}\n{}", arguments::USAGE_HINT),
        }),
    };
    ExitCode::from(status.unwrap_or_else(|failure| {
        // There is nowhere left to report a failure to write this.
        let _ = io::stderr().write_all(failure.line().as_bytes());
        failure.status
    }))
}

fn print(text: &str) -> Result<u8, Failure> {
    let written = io::stdout().write_all(text.as_bytes());
    written.cannot("write to standard output")?;
    Ok(0)
}

/// Gives the exit status, or a failure that is still to be reported.
fn run(job: &Job) -> Result<u8, Failure> {
    let signals = Signals::divert(supervisor::signals()).cannot("receive signals")?;
    let mut family = Family::new().cannot("adopt the ranks' descendants")?;
    let mut relay = Relay::new();
    let starter = Starter::new(job, &signals, relay.channels_per_rank())?;

    let started = (0..job.size).try_for_each(|rank| {
        family.add_rank(starter.start(rank, &mut relay)?, rank);
        Ok(())
    });
    let relay = relay.spawn().cannot("relay the ranks' output")?;

    let mut supervisor = Supervisor::new(family, &signals, started.err());
    supervisor.see_the_job_out();
    supervisor.finish(relay)
}
