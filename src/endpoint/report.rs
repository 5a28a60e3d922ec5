//! What an endpoint says of its own accord: waits that last too long, and how it ended.

use std::collections::VecDeque;
use std::ffi::CStr;
use std::fmt::Arguments;
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::messages::{Amount, Blocked};
use super::terms::Side;
use super::{Error, Logger};
use crate::error::Fault;
use crate::log::Level;
use crate::rma::Wakeup;
use crate::sys::lock::{Mutex, ReentrantLock};
use crate::wireup::Authenticated;

const BAD_PATH: &str = "its host or a link is down, or the path drops packets (a firewall, or \
                        MTUs that differ)";

/// Lines for the program's callbacks, which may call the library and so must not run under a lock.
pub struct LogQueue {
    lines: Mutex<VecDeque<(Logger, Level, String)>>,
    /// Held while a callback runs, so that a close can wait for that.
    delivering: ReentrantLock<()>,
    wakeup: Arc<Wakeup>,
}

impl LogQueue {
    pub fn new(wakeup: Arc<Wakeup>) -> Self {
        Self { lines: Mutex::default(), delivering: ReentrantLock::new(()), wakeup }
    }

    /// Has `logger` say something, now or soon.
    pub fn say(&self, logger: &Logger, level: Level, message: Arguments<'_>) {
        if logger.0.is_none() {
            return logger.say(level, message);
        }
        self.lines.lock().push_back((logger.clone(), level, message.to_string()));
        self.wakeup.interrupt();
    }

    /// Runs the callbacks for the lines so far. No lock may be held.
    pub fn deliver(&self) {
        let next = || self.lines.lock().pop_front();
        let _delivering = self.delivering.lock();
        while let Some((logger, level, line)) = next() {
            logger.say(level, format_args!("{line}"));
        }
    }

    /// Makes sure that `logger` has been given all its lines so far.
    pub fn deliver_for(&self, logger: &Logger) {
        if logger.0.is_some() {
            self.deliver();
        }
    }
}

/// A condition that is reported once, when it has lasted too long.
#[derive(Default)]
pub struct Stall {
    since: Option<Instant>,
    is_reported: bool,
}

impl Stall {
    /// The condition holds. True once, when it has for `timeout`.
    pub fn is_due(&mut self, timeout: Duration) -> bool {
        self.since.get_or_insert_with(Instant::now).elapsed() >= timeout
            && !std::mem::replace(&mut self.is_reported, true)
    }
}

/// How a connection has ended.
#[derive(Clone, Copy)]
pub struct Ending {
    pub fault: Fault,
    /// The messages that were accepted, and may not have arrived.
    pub undelivered: Amount,
    /// Whether this end had begun to close.
    pub is_by_close: bool,
    /// Whether it has been said that nothing moves.
    pub is_stall_reported: bool,
}

/// Words one endpoint's reports.
#[derive(Default)]
pub struct Reporter {
    pub logger: Logger,
    pub timeout: Duration,
    /// What carries the connection, once it is made.
    pub transport: Option<&'static CStr>,
    host: Option<IpAddr>,
    peer: Option<SocketAddr>,
    queue: Option<Arc<LogQueue>>,
}

impl Reporter {
    pub fn new(
        side: &Side,
        Authenticated { socket, .. }: &Authenticated,
        queue: Arc<LogQueue>,
    ) -> Self {
        // A socket that the peer has already reset has no addresses.
        let host = socket.stream().hosts().ok().map(|(ours, _)| ours);
        let (logger, peer) = (side.options.logger.clone(), socket.peer());
        Self { logger, timeout: side.timeout, transport: None, host, peer, queue: Some(queue) }
    }

    pub fn peer(&self) -> SocketAddr {
        self.peer.unwrap_or((Ipv4Addr::UNSPECIFIED, 0).into())
    }

    fn write(&self, level: Level, line: Arguments<'_>) {
        self.queue.iter().for_each(|queue| queue.say(&self.logger, level, line));
    }

    pub fn say(&self, level: Level, message: Arguments<'_>) {
        self.write(level, format_args!("{}: {message}", self.peer()));
    }

    /// Our end of the path, and what carries it.
    fn route(&self) -> String {
        let host = self.host.map(|host| format!("from {host} ")).unwrap_or_default();
        format!("{host}over {}", self.transport.unwrap_or_default().to_string_lossy())
    }

    pub fn connected(&mut self, transport: &'static CStr) {
        let (name, earlier) = (transport.to_string_lossy(), self.transport.replace(transport));
        let again =
            earlier.map_or("", |_| " again, after a refused access or a failure of the path");
        self.say(Level::Info, format_args!("connected over {name}{again}"));
    }

    /// Anybody can cause this, so it is no warning.
    pub fn turned_away(&self, fault: Fault) {
        let why: &dyn std::fmt::Display = if fault == Fault::Died { &"it hung up" } else { &fault };
        self.say(Level::Info, format_args!("turned away: {why}"));
    }

    /// These `messages`, and so many reads and writes, have not moved for the timeout.
    pub fn stalled(&self, messages: Amount, transfers: usize) {
        let (route, seconds) = (self.route(), self.timeout.as_secs_f64());
        self.say(Level::Warn, format_args!(
            "{messages} and {transfers} window calls {route} have not moved for {seconds} s: the peer \
             is stopped, or short of memory (PHOTON_MAX_UNRECEIVED), or {BAD_PATH}"
        ));
    }

    pub fn no_memory(&self) {
        let seconds = self.timeout.as_secs_f64();
        self.say(
            Level::Warn,
            format_args!(
                "its messages have waited {seconds} s for memory here: receive them sooner, lower \
             PHOTON_MAX_UNRECEIVED, or raise the memory limit (ulimit -v)"
            ),
        );
    }

    pub fn blocked_send(&self, blocked: Blocked) {
        let seconds = self.timeout.as_secs_f64();
        let why = match blocked {
            Blocked::UnreceivedBytes => {
                "the peer holds as many unreceived bytes as its PHOTON_MAX_UNRECEIVED allows"
            }
            Blocked::ReceiveDepth => {
                "the peer holds as many unreceived messages as its receive_depth allows"
            }
            Blocked::Memory => {
                "there is no memory for its copy: lower send_depth or PHOTON_MAX_UNRECEIVED, or raise \
                 the memory limit (ulimit -v)"
            }
            // If the messages ahead of it do not move either, that is reported.
            Blocked::SendDepth => {
                return self
                    .say(Level::Info, format_args!("a send has waited {seconds} s for the link"));
            }
        };
        self.say(Level::Warn, format_args!("a send has waited {seconds} s, because {why}"));
    }

    pub fn empty_receive(&self) {
        let seconds = self.timeout.as_secs_f64();
        self.say(
            Level::Info,
            format_args!("a receive has waited {seconds} s for the peer to send"),
        );
    }

    pub fn ended(&self, ending: Ending) {
        let (why, route) = (Error::Ended(ending.fault), self.route());
        match (ending.fault, self.loss(ending)) {
            (Fault::Silent, Some(loss)) => self
                .write(Level::Warn, format_args!("{loss}; {route}, it is stopped, or {BAD_PATH}")),
            (_, Some(loss)) => self.write(Level::Warn, format_args!("{loss}")),
            (Fault::Left, None) if ending.is_by_close => {
                self.say(Level::Info, format_args!("{}", Error::Closed("endpoint")))
            }
            (Fault::Left | Fault::Died, None) => self.say(Level::Info, format_args!("{why}")),
            (Fault::Silent, None) if ending.is_stall_reported => {
                self.say(Level::Info, format_args!("{why}"))
            }
            (Fault::Silent, None) => {
                self.say(Level::Warn, format_args!("{why}; {route}, it is stopped, or {BAD_PATH}"))
            }
            (_, None) => self.say(Level::Warn, format_args!("{why}")),
        }
    }

    /// What was lost, if anything. A peer that has closed its end wanted no more.
    pub fn loss(&self, Ending { fault, undelivered: amount, .. }: Ending) -> Option<Error> {
        (amount.messages > 0 && fault != Fault::Left).then_some(Error::Undelivered {
            peer: self.peer(),
            amount,
            fault,
        })
    }
}
