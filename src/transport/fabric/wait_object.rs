//! What the progress thread sleeps on: the provider's descriptor where that will do, and otherwise
//! a timer that slows down as the endpoint stays quiet.

use std::io;
use std::mem;
use std::os::fd::BorrowedFd;
use std::time::{Duration, Instant};

use crate::sys::fd::forward_as_fd;
use crate::sys::poller::Poller;
use crate::sys::timer::Timer;

const SHORTEST_PAUSE: Duration = Duration::from_micros(50);
const LONGEST_PAUSE: Duration = Duration::from_millis(25);

/// A pause is this many times shorter than the quiet before it, and so adds little to a wait.
const QUIET_PER_PAUSE: u32 = 4;
const QUIET_PER_PAUSE_AT_WORK: u32 = 256;

/// When work is posted, a timer that is set for longer than this is shortened.
const LONGEST_PAUSE_AFTER_POST: Duration = Duration::from_millis(1);

pub struct WaitObject {
    all: Poller,
    timer: Timer,
}

/// How a [`WaitObject`] is armed.
pub struct WaitState {
    is_armed: bool,
    /// The provider's descriptor is in the set. It is removed while the application polls, or it
    /// would wake the progress thread for nothing.
    is_listening: bool,
    pause: Option<Duration>,
    /// Something has happened since the wait object was last armed.
    pub had_activity: bool,
    quiet_since: Instant,
}

impl WaitState {
    pub fn new() -> Self {
        Self {
            is_armed: false,
            is_listening: false,
            pause: None,
            had_activity: false,
            quiet_since: Instant::now(),
        }
    }

    /// How long to sleep before polling, for a provider that will not say when. One that
    /// `has_work` of ours may be moving it only when polled, with no event to show for it.
    pub fn back_off(&self, has_work: bool) -> Duration {
        let quiet = if self.had_activity { Duration::ZERO } else { self.quiet_since.elapsed() };
        // Something else has ended the last sleep. It may have been a peer, whose frame is to come.
        let longest = if self.is_armed { LONGEST_PAUSE_AFTER_POST } else { LONGEST_PAUSE };
        let per_pause = if has_work { QUIET_PER_PAUSE_AT_WORK } else { QUIET_PER_PAUSE };
        (quiet / per_pause).clamp(SHORTEST_PAUSE, longest)
    }
}

impl WaitObject {
    pub fn new() -> io::Result<Self> {
        let (all, timer) = (Poller::new()?, Timer::new()?);
        all.add(&timer, 0)?;
        Ok(Self { all, timer })
    }

    /// Makes it readable when `descriptor` is, and also after `pause`.
    pub fn arm(
        &self,
        wait_state: &mut WaitState,
        descriptor: Option<BorrowedFd<'_>>,
        mut pause: Option<Duration>,
    ) {
        if let Some(descriptor) = descriptor.filter(|_| !wait_state.is_listening) {
            wait_state.is_listening = self.all.add(descriptor, 0).is_ok();
            pause = pause.or((!wait_state.is_listening).then(|| wait_state.back_off(false)));
        }
        if mem::take(&mut wait_state.had_activity) {
            wait_state.quiet_since = Instant::now();
        }
        wait_state.is_armed = true;
        self.set_timer(wait_state, pause);
    }

    /// Makes sure of a poll soon, for work that came after the wait object was armed. If that is
    /// only work that was refused again, a timer that is running will do.
    #[inline]
    pub fn poll_soon(&self, wait_state: &mut WaitState, needs_polling: bool) {
        let is_late = wait_state.pause.map_or(needs_polling, |pause| {
            wait_state.had_activity && pause > LONGEST_PAUSE_AFTER_POST
        });
        if wait_state.is_armed && is_late {
            self.set_timer(wait_state, Some(SHORTEST_PAUSE));
        }
    }

    pub fn disarm(&self, wait_state: &mut WaitState, descriptor: Option<BorrowedFd<'_>>) {
        if let Some(descriptor) = descriptor.filter(|_| mem::take(&mut wait_state.is_listening)) {
            self.all.remove(descriptor);
        }
        wait_state.is_armed = false;
        self.set_timer(wait_state, None);
    }

    fn set_timer(&self, wait_state: &mut WaitState, pause: Option<Duration>) {
        if mem::replace(&mut wait_state.pause, pause).or(pause).is_some() {
            self.timer.set(pause);
        }
    }
}

forward_as_fd!(WaitObject, all);
