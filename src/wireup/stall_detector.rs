//! Noticing that the network has stopped carrying a channel over TCP.
//!
//! `TCP_USER_TIMEOUT` cannot be used for that: it also ends a connection whose window stays full,
//! as it does when the peer is only stopped.

use std::io;
use std::time::{Duration, Instant};

use super::negotiation::{Negotiation, Role};
use crate::error::PathCause;
use crate::sys::stream::Stream;

/// Remembers, from one look at a data socket to the next, since when it has been stuck.
#[derive(Default)]
pub struct StallDetector(Option<(u64, Instant)>);

impl StallDetector {
    /// Turns the kernel's time-out off, and sets up keepalive probes.
    pub fn begin(socket: &Stream, role: Role, timeout: Duration) -> io::Result<()> {
        socket.only_probe()?;
        socket.resend_often(timeout);
        match role {
            // The keepalive probes that it has already will show a silent host.
            Role::Endpoint => Ok(()),
            // The control socket shows a silent host, so these probes only keep firewalls from
            // forgetting the connection.
            Role::Rank { .. } => {
                socket.keep_alive(timeout.clamp(Duration::from_secs(30), Duration::from_secs(3600)))
            }
        }
    }

    /// How often [`check`](Self::check) should be called.
    pub fn period(timeout: Duration) -> Duration {
        (timeout / 10).max(Duration::from_millis(50))
    }

    /// The likely cause, once the network has delivered nothing for the timeout.
    pub fn check(&mut self, control: &Negotiation, now: Instant) -> Option<PathCause> {
        let (socket, timeout) = (control.data_socket.as_ref()?, control.plan.timeout);
        if control.plan.role == Role::Endpoint {
            return socket.is_silent(timeout).then_some(PathCause::Silent);
        }
        self.0 = socket.stalled_at().map(|position| {
            self.0.filter(|&(earlier, _)| earlier == position).unwrap_or((position, now))
        });
        self.0.filter(|&(_, since)| now - since >= timeout)?;
        // The control socket is probed at least once a second if the timeout is that short.
        let is_host_silent =
            control.socket.stream().silent_for() >= timeout.max(Duration::from_millis(1500));
        Some(match socket.is_losing_long_packets() {
            _ if is_host_silent => PathCause::Silent,
            true => PathCause::BlackHole,
            false => PathCause::NoAnswer,
        })
    }
}
