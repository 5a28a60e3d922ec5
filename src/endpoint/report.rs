//! What an endpoint says of its own accord: waits that last too long, and how it ended.

use std::fmt::Arguments;
use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use super::connection::Ending;
use super::messages::Blocked;
use super::outbox::Amount;
use super::{Error, Logger};
use crate::error::Fault;
use crate::log::Level;
use crate::settings::TransportKind;

/// Something that has lasted for the timeout.
#[derive(Clone, Copy)]
pub enum Overdue {
    /// These messages, and so many reads and writes, have not moved.
    Operations(Amount, usize),
    /// There is no memory for a message that has arrived.
    Memory,
    /// A send has not been accepted.
    Send(Blocked),
    /// No message has come.
    Receive,
}

/// Words an endpoint's reports. No lock may be held while it does.
#[derive(Clone)]
pub struct Reporter {
    pub logger: Logger,
    pub host: Option<IpAddr>,
    pub peer: SocketAddr,
    pub transport: TransportKind,
    pub timeout: Duration,
}

const BAD_PATH: &str = "its host or a link is down, or the path drops packets (a firewall, or \
                        MTUs that differ)";

impl Reporter {
    pub fn say(&self, level: Level, message: Arguments<'_>) {
        self.logger.say(level, format_args!("{}: {message}", self.peer));
    }

    /// Our end of the path, and what carries it.
    fn route(&self) -> String {
        let host = self.host.map(|host| format!("from {host} ")).unwrap_or_default();
        format!("{host}over {}", self.transport)
    }

    pub fn overdue(&self, what: Overdue) {
        let seconds = self.timeout.as_secs_f64();
        let send = |why: &str| {
            self.say(Level::Warn, format_args!("a send has waited {seconds} s, because {why}"));
        };
        match what {
            Overdue::Operations(messages, transfers) => self.say(
                Level::Warn,
                format_args!(
                    "{messages} and {transfers} window calls {} have not moved for {seconds} s: \
                     the peer is stopped, or short of memory (PHOTON_MAX_UNRECEIVED), or \
                     {BAD_PATH}",
                    self.route()
                ),
            ),
            Overdue::Memory => self.say(
                Level::Warn,
                format_args!(
                    "its messages have waited {seconds} s for memory here: receive them sooner, \
                     lower PHOTON_MAX_UNRECEIVED, or raise the memory limit (ulimit -v)"
                ),
            ),
            Overdue::Send(Blocked::UnreceivedBytes) => {
                send("the peer holds as many unreceived bytes as its PHOTON_MAX_UNRECEIVED allows")
            }
            Overdue::Send(Blocked::ReceiveDepth) => {
                send("the peer holds as many unreceived messages as its receive_depth allows")
            }
            Overdue::Send(Blocked::Memory) => send(
                "there is no memory for its copy: lower send_depth or PHOTON_MAX_UNRECEIVED, or \
                 raise the memory limit (ulimit -v)",
            ),
            // If the messages ahead of it do not move either, that is reported.
            Overdue::Send(Blocked::SendDepth) => {
                self.say(Level::Info, format_args!("a send has waited {seconds} s for the link"));
            }
            Overdue::Receive => self.say(
                Level::Info,
                format_args!("a receive has waited {seconds} s for the peer to send"),
            ),
        }
    }

    pub fn ended(&self, ending: Ending) {
        let why = Error::Ended(ending.fault);
        match (ending.fault, self.loss(ending)) {
            (Fault::Silent, Some(loss)) => self.logger.say(
                Level::Warn,
                format_args!("{loss}; {}, it is stopped, or {BAD_PATH}", self.route()),
            ),
            (_, Some(loss)) => self.logger.say(Level::Warn, format_args!("{loss}")),
            (Fault::Left, None) if ending.is_by_close => {
                self.say(Level::Info, format_args!("{}", Error::Closed("endpoint")));
            }
            (Fault::Left | Fault::Died, None) => self.say(Level::Info, format_args!("{why}")),
            (Fault::Silent, None) if ending.is_stall_reported => {
                self.say(Level::Info, format_args!("{why}"));
            }
            (Fault::Silent, None) => self.say(
                Level::Warn,
                format_args!("{why}; {}, it is stopped, or {BAD_PATH}", self.route()),
            ),
            (_, None) => self.say(Level::Warn, format_args!("{why}")),
        }
    }

    /// What was lost, if anything. A peer that has closed its end wanted no more.
    pub fn loss(&self, Ending { fault, undelivered, .. }: Ending) -> Option<Error> {
        (undelivered.messages > 0 && fault != Fault::Left).then_some(Error::Undelivered {
            peer: self.peer,
            amount: undelivered,
            fault,
        })
    }
}
