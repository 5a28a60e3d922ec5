//! A descriptor that becomes readable after a while.

use std::io;
use std::time::Duration;

use rustix::time::{
    Itimerspec, TimerfdClockId, TimerfdFlags, TimerfdTimerFlags, Timespec, timerfd_create,
    timerfd_settime,
};

use super::fd::{Fd, forward_as_fd};

/// It is readable from when it runs out until it is set again.
pub struct Timer(Fd);

impl Timer {
    /// One that is not running.
    pub fn new() -> io::Result<Self> {
        Fd::open(|| timerfd_create(TimerfdClockId::Monotonic, TimerfdFlags::CLOEXEC)).map(Self)
    }

    /// Makes it run out after `delay`, or never.
    pub fn set(&self, delay: Option<Duration>) {
        // To the kernel, no time at all means never.
        let delay = delay.and_then(|delay| delay.max(Duration::from_nanos(1)).try_into().ok());
        let time =
            Itimerspec { it_interval: Timespec::default(), it_value: delay.unwrap_or_default() };
        // It fails only for a time that is malformed.
        let _ = timerfd_settime(&self.0, TimerfdTimerFlags::empty(), &time);
    }
}

forward_as_fd!(Timer, 0);
