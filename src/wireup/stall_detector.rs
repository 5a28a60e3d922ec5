//! Noticing that the network has stopped carrying a channel over TCP.
//!
//! `TCP_USER_TIMEOUT` cannot be used for that: it also ends a connection whose window stays full,
//! as it does when the peer is only stopped.

use std::io;
use std::time::{Duration, Instant};

use super::message::Message;
use super::negotiation::{Negotiation, Role};
use crate::error::PathCause;
use crate::sys::stream::Stream;

/// Remembers a stall from one look at a data socket to the next.
#[derive(Default)]
pub struct StallDetector(Option<Stall>);

struct Stall {
    /// How many bytes the data socket had delivered when it got stuck.
    position: u64,
    since: Instant,
    /// How many the control socket had delivered when we sent a probe over it.
    probed_at: Option<u64>,
}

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
            let earlier = self.0.take().filter(|it| it.position == position);
            earlier.unwrap_or(Stall { position, since: now, probed_at: None })
        });
        let stall = self.0.as_mut().filter(|it| now - it.since >= timeout / 2)?;
        // Packets from the other host show nothing, since a path can fail in one direction. Only
        // its acknowledgement of a short probe shows that it hears us. A probe that was sent any
        // earlier could make the kernel end the control socket before the timeout.
        let stream = control.socket.stream();
        let delivered = stream.delivered();
        let Some(probed_at) = stall.probed_at else {
            // An unanswered keepalive will end the socket, and new data would put that off.
            if !stream.awaits_keepalive() {
                control.send_or_ignore(&Message::Doorbell);
                stall.probed_at = Some(delivered);
            }
            return None;
        };
        (now - stall.since >= timeout).then(|| match socket.is_losing_long_packets() {
            _ if delivered == probed_at => PathCause::Silent,
            true => PathCause::BlackHole,
            false => PathCause::NoAnswer,
        })
    }
}
