//! Where the environment says that a PMI-1 launcher is.

use std::env;
use std::io::{self, ErrorKind};
use std::net::ToSocketAddrs;
use std::os::fd::{BorrowedFd, RawFd};
use std::str::FromStr;
use std::time::Instant;

use rustix::io::{FdFlags, fcntl_dupfd_cloexec, fcntl_setfd};
use rustix::net::{SocketType, sockopt};

use super::relay;
use crate::bootstrap::Place;
use crate::bootstrap::pmi::check_place;
use crate::error::{Context, SetupError};
use crate::sys::fd::Fd;
use crate::sys::stream::{Stream, Traffic};
use crate::sys::{blocking, fd};

/// The two ways to a launcher.
pub enum Address {
    /// A connection that the process has inherited.
    Inherited { socket: Fd, place: Place },
    /// A `host:port` to call, and the number by which the launcher knows this process.
    Port { server: String, id: u32 },
}

/// Whether the environment names either.
pub fn is_offered() -> bool {
    variable("PMI_FD").or_else(|| variable("PMI_PORT")).is_some()
}

impl Address {
    /// Reads the environment, and sends nothing to the launcher yet.
    pub fn from_env() -> Result<Self, SetupError> {
        match (variable("PMI_FD"), variable("PMI_PORT")) {
            (None, Some(server)) => Ok(Self::Port { server, id: number("PMI_ID")? }),
            _ => {
                let place = check_place(number("PMI_RANK")?, number("PMI_SIZE")?)?;
                let inherited = number("PMI_FD")?;
                let socket = share(inherited)?;
                if is_slurm() {
                    relay::install(inherited, &socket).cannot("keep PMI_FD usable for MPI")?;
                }
                Ok(Self::Inherited { socket, place })
            }
        }
    }
}

/// Whether Slurm itself is the launcher. Under an `mpiexec` inside an allocation, `SLURM_STEP_ID`
/// is set too, but `PMI_JOBID` is not.
fn is_slurm() -> bool {
    variable("SLURM_STEP_ID").and(variable("PMI_JOBID")).is_some()
}

fn variable(name: &str) -> Option<String> {
    env::var(name).ok().filter(|value| !value.is_empty())
}

fn number<T: FromStr>(name: &str) -> Result<T, SetupError> {
    let text = variable(name).ok_or_else(|| format!("the launcher has not set {name}"));
    let parse = |text: String| text.parse().map_err(|_| format!("{name}={text:?} is not valid"));
    text.and_then(parse).map_err(SetupError)
}

/// Our own descriptor for the inherited socket. The original stays open for an MPI that starts
/// later, and that may close it.
fn share(number: RawFd) -> Result<Fd, SetupError> {
    let stale = || {
        SetupError(format!(
            "PMI_FD={number} is not a connection to the launcher: MPI_Finalize has closed it, or \
             this process only inherited the variable from a rank"
        ))
    };
    // An inherited descriptor has no close-on-exec flag. One that has it only reuses the number.
    // SAFETY: this only asks about a number, which need not be open.
    if unsafe { libc::fcntl(number, libc::F_GETFD) } != 0 {
        return Err(stale());
    }
    // SAFETY: it is open, and the launcher gave it to whatever speaks PMI in this process.
    let inherited = unsafe { BorrowedFd::borrow_raw(number) };
    if sockopt::socket_type(inherited) != Ok(SocketType::STREAM) {
        return Err(stale());
    }
    Fd::open(|| {
        fcntl_setfd(inherited, FdFlags::CLOEXEC)?;
        fcntl_dupfd_cloexec(inherited, 3)
    })
    .map_err(fd::explain)
    .cannot("use PMI_FD")
}

/// Connects to the first of `server`'s addresses that answers.
pub fn dial(server: &str, deadline: Instant) -> io::Result<Fd> {
    let mut failure = ErrorKind::AddrNotAvailable.into();
    for address in server.to_socket_addrs()? {
        let connected = Stream::dial(None, address, Traffic::Control).and_then(|stream| {
            blocking::wait_for(&stream, rustix::event::PollFlags::OUT, deadline)?;
            stream.check_connected().map(|()| stream)
        });
        match connected {
            Ok(stream) => return Ok(stream.into()),
            Err(error) => failure = error,
        }
    }
    Err(failure)
}
