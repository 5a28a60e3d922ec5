//! Starting one rank, with its environment and its standard streams.

use std::io;
use std::net::Ipv4Addr;
use std::process::{Command, Stdio};

use crate::system::{Signals, detach_and_tether};
use photon::Rank;
use photon::internals::{Context, SetupError, random_bytes, tcp};
use rustix::io::Errno;
use rustix::process::{Pid, Resource, Rlimit, getrlimit, setrlimit};

use crate::Failure;
use crate::arguments::Job;
use crate::relay::Relay;

/// The descriptors that the launcher needs besides those for the ranks' output.
const OWN_DESCRIPTORS: u64 = 16;

/// What all the ranks have in common. It must outlive them, since it holds their port.
pub struct Starter<'a> {
    job: &'a Job,
    signals: &'a Signals,
    port: tcp::Reservation,
    secret: String,
    users_open_files: Rlimit,
}

impl<'a> Starter<'a> {
    /// Gets what the job needs, or says why it cannot run before any rank has started.
    pub fn new(
        job: &'a Job,
        signals: &'a Signals,
        channels_per_rank: u64,
    ) -> Result<Self, SetupError> {
        let users_open_files = raise_open_files(job.size, channels_per_rank)?;
        let port = tcp::Reservation::new(Ipv4Addr::LOCALHOST.into());
        let secret = random_bytes::<32>().cannot("make the job's secret")?;
        Ok(Self {
            job,
            signals,
            port: port.cannot("reserve a port on 127.0.0.1")?,
            secret: secret.map(|byte| format!("{byte:02x}")).concat(),
            users_open_files,
        })
    }

    /// Starts `rank`, whose output goes to `relay`.
    pub fn start(&self, rank: Rank, relay: &mut Relay) -> Result<Pid, Failure> {
        let streams = relay.connect().map_err(tcp::explain);
        let (stdout, stderr) = streams.cannot(format_args!("start rank {rank}"))?;
        let mut command = Command::new(&self.job.program);
        command
            .args(&self.job.arguments)
            .env("PHOTON_RANK", rank.to_string())
            .env("PHOTON_SIZE", self.job.size.to_string())
            .env("PHOTON_ROOT", self.port.address().to_string())
            .env("PHOTON_SECRET", &self.secret)
            .stdin(if rank == 0 { Stdio::inherit() } else { Stdio::null() })
            .stdout(stdout)
            .stderr(stderr);
        detach_and_tether(&mut command, self.signals, self.users_open_files);
        match command.spawn() {
            Ok(child) => Ok(Pid::from_child(&child)),
            Err(error) => Err(self.explain(rank, error)),
        }
    }

    fn explain(&self, rank: Rank, error: io::Error) -> Failure {
        let status = match Errno::from_io_error(&error) {
            Some(Errno::NOENT) => Failure::NOT_FOUND,
            Some(Errno::AGAIN | Errno::NOMEM | Errno::MFILE | Errno::NFILE) => {
                Failure::LAUNCHER_FAILED
            }
            _ => Failure::CANNOT_EXECUTE,
        };
        let (program, cause) = (&self.job.program, tcp::explain(error));
        let reason = format!("cannot run {program:?} as rank {rank}: {cause}");
        Failure { status, reason }
    }
}

/// Lifts our own limit as far as it goes, and gives the limit that the user had set.
fn raise_open_files(size: u32, channels_per_rank: u64) -> Result<Rlimit, SetupError> {
    let users = getrlimit(Resource::Nofile);
    let needed = u64::from(size) * channels_per_rank + OWN_DESCRIPTORS;
    if let Some(limit) = users.maximum.filter(|&limit| limit < needed) {
        return Err(SetupError(format!(
            "{size} ranks need {needed} open files, but the limit is {limit} (ulimit -Hn)"
        )));
    }
    let current = users.maximum;
    // If this is refused, the limit is named should it ever be reached.
    let _ = setrlimit(Resource::Nofile, Rlimit { current, ..users });
    Ok(users)
}
