//! Sleeping until a descriptor is readable, and the doorbell that wakes such a sleeper.

use std::io;
use std::mem::MaybeUninit;
use std::os::fd::AsFd;
use std::time::Duration;

use rustix::event::epoll::{self, CreateFlags, Event, EventData, EventFlags};
use rustix::event::{EventfdFlags, Timespec, eventfd};
use rustix::io::Errno;

use super::checkers::valgrind;
use super::fd::{Fd, forward_as_fd};

const DAY: Duration = Duration::from_secs(24 * 60 * 60);

/// A set of descriptors to wait on, each known by a token.
pub struct Poller(Fd);

impl Poller {
    /// An empty set.
    pub fn new() -> io::Result<Self> {
        Fd::open(|| epoll::create(CreateFlags::CLOEXEC)).map(Self)
    }

    /// Reports `token` whenever `source` is readable or has ended.
    pub fn add(&self, source: impl AsFd, token: u64) -> io::Result<()> {
        Ok(epoll::add(&self.0, source, EventData::new_u64(token), EventFlags::IN)?)
    }

    /// Changes whether `token` is reported when `source` is writable too.
    pub fn want_writable(&self, source: impl AsFd, token: u64, wanted: bool) -> io::Result<()> {
        let events = if wanted { EventFlags::IN | EventFlags::OUT } else { EventFlags::IN };
        Ok(epoll::modify(&self.0, source, EventData::new_u64(token), events)?)
    }

    /// Reports nothing of `source` until the next [`want_writable`](Self::want_writable).
    pub fn mute(&self, source: impl AsFd, token: u64) -> io::Result<()> {
        Ok(epoll::modify(&self.0, source, EventData::new_u64(token), EventFlags::empty())?)
    }

    /// Stops reporting `source`.
    pub fn remove(&self, source: impl AsFd) {
        // It fails only for a descriptor that is not in the set.
        let _ = epoll::delete(&self.0, source);
    }

    /// Waits, for ever if there is no `timeout` and else for a day at most, and calls `ready` with
    /// the tokens to report.
    pub fn wait(&self, timeout: Option<Duration>, ready: impl FnMut(u64)) -> io::Result<()> {
        let mut events = [MaybeUninit::<Event>::uninit(); 64];
        // A wait of weeks would take a call that kernels before 5.11 lack.
        let timeout = timeout.and_then(|timeout| Timespec::try_from(timeout.min(DAY)).ok());
        // rustix leaves the register of an unused argument as it is, which Valgrind may report.
        match valgrind::unreported(|| epoll::wait(&self.0, &mut events, timeout.as_ref())) {
            Ok((events, _)) => events.iter().map(|event| event.data.u64()).for_each(ready),
            Err(Errno::INTR) => {}
            Err(error) => return Err(error.into()),
        }
        Ok(())
    }
}

// It is readable while it has something to report.
forward_as_fd!(Poller, 0);

/// An eventfd, which is readable from when it is rung until it is cleared.
#[derive(Debug)]
pub struct Doorbell(Fd);

impl Doorbell {
    /// One that is not readable yet.
    pub fn new() -> io::Result<Self> {
        Fd::open(|| eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)).map(Self)
    }

    /// Makes the doorbell readable.
    #[cold]
    pub fn ring(&self) {
        // It fails only if the counter is full, and the doorbell is then readable already.
        let _ = rustix::io::write(&self.0, &1_u64.to_ne_bytes());
    }

    /// Undoes every ring so far.
    pub fn clear(&self) {
        // It fails only if the doorbell is clear already.
        let _ = rustix::io::read(&self.0, &mut [0; 8]);
    }
}

/// Another process's doorbell.
impl From<Fd> for Doorbell {
    fn from(fd: Fd) -> Self {
        Self(fd)
    }
}

forward_as_fd!(Doorbell, 0);
