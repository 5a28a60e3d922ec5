//! What `photon-run` needs of the system and cannot have in safe Rust.

use std::os::fd::{AsFd, BorrowedFd, FromRawFd, OwnedFd};
use std::os::unix::process::CommandExt;
use std::process::Command;
use std::{io, mem, ptr};

use rustix::io::Errno;
use rustix::process::{self, Pid, Resource, Rlimit, Signal};

/// A signal that has been received.
pub struct Received {
    /// Which one.
    pub signal: Signal,
    /// Who sent it. For `SIGCHLD`, the first child to change since the last was received.
    pub sender: Option<Pid>,
}

/// Signals as input to be read, in place of their usual action.
pub struct Signals {
    queue: OwnedFd,
    mask_before: libc::sigset_t,
}

impl Signals {
    /// Diverts `signals` for good. Call it before starting any thread.
    pub fn divert(signals: impl IntoIterator<Item = Signal>) -> io::Result<Self> {
        // SAFETY: zeroed sets are valid, no handler is installed, and the descriptor is new.
        unsafe {
            let (mut set, mut mask_before) = (mem::zeroed(), mem::zeroed());
            libc::sigemptyset(&mut set);
            for signal in signals {
                libc::sigaddset(&mut set, signal.as_raw());
            }
            // If our parent left it ignored, the kernel would discard our children's statuses.
            libc::signal(libc::SIGCHLD, libc::SIG_DFL);
            libc::pthread_sigmask(libc::SIG_BLOCK, &set, &mut mask_before);
            let queue = match libc::signalfd(-1, &set, libc::SFD_CLOEXEC | libc::SFD_NONBLOCK) {
                -1 => return Err(io::Error::last_os_error()),
                queue => OwnedFd::from_raw_fd(queue),
            };
            Ok(Self { queue, mask_before })
        }
    }

    /// The next pending signal, without waiting.
    pub fn receive(&self) -> Option<Received> {
        let mut record = [0; size_of::<libc::signalfd_siginfo>()];
        rustix::io::read(&self.queue, &mut record).ok()?;
        // SAFETY: the record is all integers, so any bytes are valid.
        let record: libc::signalfd_siginfo = unsafe { mem::transmute(record) };
        Some(Received {
            signal: Signal::from_named_raw(record.ssi_signo.cast_signed())?,
            sender: Pid::from_raw(record.ssi_pid.cast_signed()),
        })
    }
}

impl AsFd for Signals {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.queue.as_fd()
    }
}

/// Makes `command` start in a session of its own, and be killed when the calling thread ends.
///
/// It gets the signal mask from before `signals` were diverted, and the limit `open_files`.
pub fn detach_and_tether(command: &mut Command, signals: &Signals, open_files: Rlimit) {
    let (parent, mask) = (process::getpid(), signals.mask_before);
    let prepare = move || {
        process::setsid()?;
        process::set_parent_process_death_signal(Some(Signal::KILL))?;
        // The parent may have died before that took effect.
        if process::getppid() != Some(parent) {
            return Err(Errno::SRCH.into());
        }
        process::setrlimit(Resource::Nofile, open_files)?;
        // SAFETY: the mask is a valid set.
        unsafe { libc::pthread_sigmask(libc::SIG_SETMASK, &mask, ptr::null_mut()) };
        Ok(())
    };
    // SAFETY: `prepare` makes only system calls: it neither allocates nor locks.
    unsafe { command.pre_exec(prepare) };
}

/// The process group of `pid`, unless that is in the caller's own session.
pub fn foreign_group(pid: Pid) -> Option<Pid> {
    let pid = pid.as_raw_pid();
    // SAFETY: these calls take and give plain numbers. Unlike rustix's, they allow for the 0 that
    // stands for an id outside our PID namespace.
    let (ours, theirs, group) = unsafe { (libc::getsid(0), libc::getsid(pid), libc::getpgid(pid)) };
    Pid::from_raw(group.max(0)).filter(|_| theirs != ours)
}
