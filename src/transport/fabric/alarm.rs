//! What the progress thread sleeps on: the provider's descriptor where that will do, and otherwise
//! a timer that slows down as the endpoint stays quiet.

use std::io;
use std::mem;
use std::os::fd::{AsFd, BorrowedFd};
use std::time::{Duration, Instant};

use crate::sys::poller::Poller;
use crate::sys::timer::Timer;

const SHORTEST_PAUSE: Duration = Duration::from_micros(50);
const LONGEST_PAUSE: Duration = Duration::from_millis(25);

/// A pause is this many times shorter than the quiet before it, and so adds little to a wait.
const QUIET_PER_PAUSE: u32 = 4;
const QUIET_PER_PAUSE_AT_WORK: u32 = 256;

/// A timer that is set for longer than this is brought forward by new work.
const BRISK: Duration = Duration::from_millis(1);

pub struct Alarm {
    all: Poller,
    timer: Timer,
}

/// How the alarm is set.
pub struct Setting {
    is_armed: bool,
    /// The provider's descriptor is in the set. While the application polls, it would only make
    /// noise.
    is_listening: bool,
    pause: Option<Duration>,
    /// Something has happened since the alarm was last armed.
    pub is_stirred: bool,
    quiet_since: Instant,
}

impl Setting {
    pub fn new() -> Self {
        Self {
            is_armed: false,
            is_listening: false,
            pause: None,
            is_stirred: false,
            quiet_since: Instant::now(),
        }
    }

    /// How long to sleep before polling, for a provider that will not say when. One that
    /// `has_work` of ours may be moving it only when polled, with no event to show for it.
    pub fn back_off(&self, has_work: bool) -> Duration {
        let quiet = if self.is_stirred { Duration::ZERO } else { self.quiet_since.elapsed() };
        let per_pause = if has_work { QUIET_PER_PAUSE_AT_WORK } else { QUIET_PER_PAUSE };
        (quiet / per_pause).clamp(SHORTEST_PAUSE, LONGEST_PAUSE)
    }
}

impl Alarm {
    pub fn new() -> io::Result<Self> {
        let (all, timer) = (Poller::new()?, Timer::new()?);
        all.add(&timer, 0)?;
        Ok(Self { all, timer })
    }

    /// Rings when `descriptor` is readable, and after `pause`.
    pub fn arm(
        &self,
        setting: &mut Setting,
        descriptor: Option<BorrowedFd<'_>>,
        mut pause: Option<Duration>,
    ) {
        if let Some(descriptor) = descriptor.filter(|_| !setting.is_listening) {
            setting.is_listening = self.all.add(descriptor, 0).is_ok();
            pause = pause.or((!setting.is_listening).then(|| setting.back_off(false)));
        }
        if mem::take(&mut setting.is_stirred) {
            setting.quiet_since = Instant::now();
        }
        setting.is_armed = true;
        self.set_timer(setting, pause);
    }

    /// Makes sure of a poll soon, for work that came after the alarm was armed. If that is only
    /// work that was refused again, a timer that is running will do.
    #[inline]
    pub fn hasten(&self, setting: &mut Setting, needs_polling: bool) {
        let is_late =
            setting.pause.map_or(needs_polling, |pause| setting.is_stirred && pause > BRISK);
        if setting.is_armed && is_late {
            self.set_timer(setting, Some(SHORTEST_PAUSE));
        }
    }

    pub fn silence(&self, setting: &mut Setting, descriptor: Option<BorrowedFd<'_>>) {
        if let Some(descriptor) = descriptor.filter(|_| mem::take(&mut setting.is_listening)) {
            self.all.remove(descriptor);
        }
        setting.is_armed = false;
        self.set_timer(setting, None);
    }

    fn set_timer(&self, setting: &mut Setting, pause: Option<Duration>) {
        if mem::replace(&mut setting.pause, pause).or(pause).is_some() {
            self.timer.set(pause);
        }
    }
}

impl AsFd for Alarm {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.all.as_fd()
    }
}
