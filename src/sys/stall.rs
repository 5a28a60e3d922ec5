//! Noticing that the network has lost everything that a TCP connection sent for some time.

use std::time::{Duration, Instant};

use super::stream::Stream;
use crate::error::PathCause;

/// Remembers, from one look at a connection to the next, since when it has been stuck.
#[derive(Default)]
pub struct StallWatch(Option<(u64, Instant)>);

impl StallWatch {
    /// The likely cause, once `socket` has been found stuck at the same byte for `timeout`. It should
    /// be asked several times in that time. A peer that is stopped or slow does not count.
    pub fn check(&mut self, socket: &Stream, timeout: Duration, now: Instant) -> Option<PathCause> {
        self.0 = socket.stalled_at().map(|position| {
            self.0.filter(|&(earlier, _)| earlier == position).unwrap_or((position, now))
        });
        self.0.filter(|&(_, since)| now - since >= timeout)?;
        Some(if socket.is_losing_long_packets() {
            PathCause::BlackHole
        } else {
            PathCause::NoAnswer
        })
    }
}
