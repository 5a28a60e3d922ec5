//! The progress thread, which makes operations finish while the application is elsewhere.
//!
//! While the application polls, the thread stands by and only does housekeeping. When it stops,
//! the thread does its work, and then dozes until a peer or a call rings a bell.

use std::cell::Cell;
use std::ffi::CStr;
use std::io;
use std::panic::{self, AssertUnwindSafe};
use std::sync::Arc;
use std::thread;
use std::time::{Duration, Instant};

use super::Runtime;
use super::stalls::Stalls;
use super::station::{Errand, Station};
use crate::error::Fault;
use crate::protocol::Engine;
use crate::sys::poller::Poller;
use crate::sys::sync::GRACE;
use crate::sys::thread::Thread;
use crate::transport::control::{FIRST_TOKEN, Subscriber, Switchboard};
use crate::transport::{AnyLink, Attention};
use crate::{Rank, log, sys};

const OWN_BELL: u64 = 0;
/// Each transport has a token from here on.
const FIRST_ALARM: u64 = 1;

/// How long the thread looks for more of a stream before it dozes. It never yields instead: that
/// could give the processor away for a whole time slice while no bell can wake it.
const LINGER: Duration = Duration::from_micros(30);

/// How long a thread that has just woken gives the application to show that it is polling.
const PROBATION: Duration = Duration::from_micros(20);

/// How often the thread looks at what is outstanding, unless the time-out is short.
const LONGEST_REVIEW_PERIOD: Duration = Duration::from_secs(1);

impl Subscriber for Engine<Station> {
    fn connected(&self, peer: Rank, link: AnyLink, reason: &'static CStr) {
        self.note_reason(peer, reason);
        self.attach(peer, link);
    }

    fn disconnected(&self, peer: Rank, fault: Fault) {
        // What the peer sent before it went may still be in a device's queue.
        self.host().transports.iter().for_each(|transport| transport.catch_up());
        self.detach(peer, fault);
    }
}

thread_local! {
    static IS_DRIVER: Cell<bool> = const { Cell::new(false) };
}

/// Whether this is the progress thread.
pub fn is_progress_thread() -> bool {
    IS_DRIVER.get()
}

/// Starts the thread. It takes no signals.
pub fn spawn(
    runtime: Arc<Runtime>,
    poller: Arc<Poller>,
    switchboard: Switchboard,
) -> io::Result<Thread> {
    let station = runtime.engine.host();
    poller.add(&station.bell, OWN_BELL)?;
    for (token, transport) in (FIRST_ALARM..).zip(station.transports.iter()) {
        poller.add(transport.alarm(), token)?;
    }
    sys::thread::spawn(c"photon", move || {
        IS_DRIVER.set(true);
        let (engine, crowded) = (&runtime.engine, runtime.crowded);
        let mut driver = Driver {
            engine,
            crowded,
            timeout: runtime.timeout,
            poller,
            switchboard,
            tended: Instant::now(),
            stalls: Stalls::default(),
            next_review: None,
        };
        let outcome = panic::catch_unwind(AssertUnwindSafe(|| driver.run()));
        if let Ok(Err(error)) = &outcome {
            log!(Error, "the progress thread cannot wait for events: {error}");
        }
        if !matches!(outcome, Ok(Ok(()))) {
            engine.fail_everything(Fault::Internal);
        }
    })
}

struct Driver<'a> {
    engine: &'a Engine<Station>,
    crowded: bool,
    timeout: Duration,
    poller: Arc<Poller>,
    switchboard: Switchboard,
    /// When the engine was last tended, or its links unwatched.
    tended: Instant,
    stalls: Stalls,
    /// When to look again at what is outstanding, if anything is.
    next_review: Option<Instant>,
}

impl Driver<'_> {
    fn run(&mut self) -> io::Result<()> {
        let station = self.engine.host();
        while !station.is_stopping() {
            station.set_dozing(false);
            // A long post or poll does our work too, and we would only hinder it.
            if station.take_attended() || self.engine.is_being_driven() {
                self.stand_by()?;
            } else if self.work()? {
                self.doze()?;
            }
        }
        Ok(())
    }

    fn stand_by(&mut self) -> io::Result<()> {
        let station = self.engine.host();
        station.transports.set_attention(Attention::Application);
        match self.wait(Some(GRACE))? {
            true if station.sleepers.has_any() => _ = self.engine.progress(),
            true => self.put_on_probation(),
            false => {}
        }
        self.tend_if_due();
        Ok(())
    }

    /// Polls for as long as that achieves something. Says whether it is time to doze.
    fn work(&mut self) -> io::Result<bool> {
        let station = self.engine.host();
        station.transports.set_attention(Attention::Background);
        let (mut moves, mut moved_at) = (0_u64, Instant::now());
        while !station.is_attended() && !station.is_stopping() {
            if self.engine.progress() {
                (moves, moved_at) = (moves + 1, Instant::now());
            } else if self.crowded || moves < 2 || moved_at.elapsed() > LINGER {
                return Ok(true);
            }
            if self.tend_if_due() {
                self.wait(Some(Duration::ZERO))?;
            }
        }
        Ok(false)
    }

    /// Asks to be woken for any news, and sleeps if two looks find none.
    fn doze(&mut self) -> io::Result<()> {
        let station = self.engine.host();
        station.set_dozing(true);
        self.engine.unwatch_all();
        station.transports.set_attention(Attention::Asleep);
        self.tended = Instant::now();
        if self.engine.progress_thoroughly() {
            return self.wait(Some(Duration::ZERO)).map(drop);
        }
        // A sender that saw its link still watched has published its news by the end of this.
        while let Some(grace) = GRACE.checked_sub(self.tended.elapsed()) {
            if self.wait(Some(grace))? {
                return Ok(());
            }
        }
        if station.is_attended() || self.engine.progress_thoroughly() || self.engine.tend() {
            return Ok(());
        }
        self.wait(None)?;
        if station.is_attended() {
            self.put_on_probation();
        }
        Ok(())
    }

    /// A poll at some time during a sleep says little about the present. If the application shares
    /// our processor, it can only show that it is still polling while we keep off it.
    fn put_on_probation(&self) {
        self.engine.host().take_attended();
        self.engine.progress();
        thread::sleep(PROBATION);
    }

    fn tend_if_due(&mut self) -> bool {
        let due = self.tended.elapsed() >= GRACE;
        if due {
            self.engine.tend();
            self.tended = Instant::now();
        }
        due
    }

    /// Looks now and then at whatever waits for a peer, and warns of what does not move.
    fn review_if_due(&mut self) {
        let (engine, station) = (self.engine, self.engine.host());
        if self.next_review.take_if(|at| *at <= Instant::now()).is_some() {
            station.review(|| {
                self.stalls.update(engine);
                // A rank that is leaving reports the same as an error.
                if !station.is_leaving() {
                    self.stalls.report(engine, self.timeout);
                }
                engine.remind_peers() || !self.stalls.is_empty()
            });
        }
        if self.next_review.is_none() && station.expects_progress() {
            self.next_review = Some(Instant::now() + LONGEST_REVIEW_PERIOD.min(self.timeout / 8));
        }
    }

    /// Sleeps for at most `timeout`, sees to the bells and sockets, and says whether any was ready.
    fn wait(&mut self, timeout: Option<Duration>) -> io::Result<bool> {
        self.review_if_due();
        let Self { engine, switchboard, poller, next_review, .. } = self;
        let (engine, station) = (*engine, engine.host());
        let due = switchboard.next_due();
        let until_due = due
            .into_iter()
            .chain(*next_review)
            .min()
            .map(|at| at.saturating_duration_since(Instant::now()));
        let mut any = false;
        poller.wait(timeout.into_iter().chain(until_due).min(), |token| {
            any = true;
            match token {
                OWN_BELL => {
                    station.bell.silence();
                    run_errands(engine, switchboard);
                }
                FIRST_ALARM..FIRST_TOKEN => {
                    let transport = station.transports.iter().nth((token - FIRST_ALARM) as usize);
                    transport.expect("each alarm has its transport").silence_alarm();
                }
                socket => {
                    // A hang-up for an old link must not hit the connection that replaces it.
                    run_errands(engine, switchboard);
                    switchboard.handle(socket, engine);
                }
            }
        })?;
        if let Some(now) = due.map(|_| Instant::now()).filter(|&now| Some(now) >= due) {
            switchboard.attend(now, engine);
            any = true;
        }
        Ok(any)
    }
}

fn run_errands(engine: &Engine<Station>, switchboard: &mut Switchboard) {
    for errand in engine.host().take_errands() {
        match errand {
            Errand::Connect(peer) => switchboard.connect(peer, engine),
            Errand::HangUp(peer) => switchboard.hang_up(peer),
        }
    }
}
