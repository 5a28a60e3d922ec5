//! What a link can say of itself: how much it has moved, and what its operations wait for.

use std::fmt::{self, Display};

use super::Link;
use super::pending::Wait;
use super::pieces::Progress;
use super::send::Stage;
use crate::rma::{Access, ByteCounts, Counters, Operation, Token};

/// What a link has moved, over all its connections.
#[derive(Clone, Copy, Default)]
pub struct Traffic {
    pub sent: ByteCounts,
    pub received: ByteCounts,
    /// The frames of the connections that have ended. The present one counts its own.
    earlier_frames_sent: u64,
    earlier_frames_received: u64,
}

impl Traffic {
    /// The counts of the direction in which `access` moves its data.
    #[inline(always)]
    pub fn of(&mut self, access: Access<'_>) -> &mut ByteCounts {
        self.towards(matches!(access, Access::Get(..)))
    }

    /// Those of the direction of a transfer that `is_get`, or else is a put.
    #[inline(always)]
    pub fn towards(&mut self, is_get: bool) -> &mut ByteCounts {
        if is_get { &mut self.received } else { &mut self.sent }
    }
}

/// An operation that has not completed.
pub struct Unfinished<'a, T> {
    /// What its client has attached to it.
    pub token: &'a T,
    /// What it does.
    pub kind: Kind,
    /// What it waits for.
    pub awaited: &'static str,
}

/// The sort of an operation, and how many bytes it has left to move if the link still knows.
#[derive(Clone, Copy)]
pub struct Kind(&'static str, usize);

impl Kind {
    /// That of an operation which has yet to be sent.
    pub fn of(operation: Operation<'_>) -> Self {
        let name = match operation.access {
            Access::None => "a message",
            Access::Put(..) => "a put",
            Access::Get(..) => "a get",
            Access::Pieces(pieces) if pieces.is_get() => "a scattered get",
            Access::Pieces(_) => "a scattered put",
            Access::Atomic(..) | Access::Fetch(..) => "an atomic",
            Access::Flush => "a flush",
            Access::Goodbye => "a goodbye",
        };
        Self(name, operation.len())
    }
}

impl Display for Kind {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        match *self {
            Self(name, 0) => out.write_str(name),
            Self(name, len) => write!(out, "{name} of {len} bytes"),
        }
    }
}

const EARLIER_OPERATIONS: &str = "the operations ahead of it";
const NEW_CHANNEL: &str = "the connection to be made again";

impl<T: Token> Link<T> {
    /// The counters that it keeps itself. The rest are 0.
    pub fn counters(&self) -> Counters {
        let Traffic { sent, received, earlier_frames_sent, earlier_frames_received } = self.traffic;
        Counters {
            transport: self.transport(),
            queued: (self.backlog.len() + self.replay.len()) as u64,
            in_flight: (self.pending.len() + self.transfers.len()) as u64,
            frames_sent: earlier_frames_sent + self.sequence.sent,
            frames_received: earlier_frames_received + self.sequence.applied,
            sent,
            received,
            ..Counters::default()
        }
    }

    /// What the next connection starts from.
    pub(super) fn traffic_so_far(&self) -> Traffic {
        let Counters { frames_sent, frames_received, .. } = self.counters();
        Traffic {
            earlier_frames_sent: frames_sent,
            earlier_frames_received: frames_received,
            ..self.traffic
        }
    }

    /// How many operations have not completed.
    pub fn unfinished_count(&self) -> usize {
        self.transfers.len() + self.pending.len() + self.replay.len() + self.backlog.len()
    }

    /// The operations that have not completed, oldest first: at `most` so many of each queue.
    pub fn unfinished(&self, most: usize) -> impl Iterator<Item = Unfinished<'_, T>> {
        let transfers = self.transfers.posted.iter().take(most).map(|transfer| {
            let awaited = match transfer.landed {
                None => "the end of its direct transfer",
                Some(_) => "room to send its id",
            };
            (&transfer.queued.token, Kind::of(transfer.queued.operation.get()), awaited)
        });
        let pending = self.pending.waits().take(most).map(|(token, wait)| {
            let (kind, awaited) = describe_wait(wait);
            (token, kind, awaited)
        });
        let replay = self.replay.tokens().take(most);
        let replay = replay.map(|token| (token, Kind("an operation", 0), "room to be sent again"));
        let obstacles = [self.obstacle()].into_iter().chain(std::iter::repeat(EARLIER_OPERATIONS));
        let backlog = self.backlog.iter().take(most).zip(obstacles);
        let backlog =
            backlog.map(|(it, awaited)| (&it.token, Kind::of(it.operation.get()), awaited));
        transfers.chain(pending).chain(replay).chain(backlog).map(|(token, kind, awaited)| {
            Unfinished {
                token,
                kind,
                awaited: if self.is_suspended { NEW_CHANNEL } else { awaited },
            }
        })
    }

    /// What the first operation in the backlog waits for.
    fn obstacle(&self) -> &'static str {
        use Progress::{AwaitingApproval, Checking, Describing, Direct, Sending};
        let is_behind =
            self.replay.len() > 0 || self.pending.gets > 0 || self.transfers.holds_frames_back;
        match self.stage {
            _ if !self.is_connected() => "a connection",
            _ if self.target.has_left => "the end of the peer's process, which has left the job",
            _ if is_behind => EARLIER_OPERATIONS,
            Some(Stage::Pieces(Checking { .. })) => "its pages to be checked",
            Some(Stage::Pieces(AwaitingApproval)) => "the peer to check its pieces",
            None
            | Some(Stage::Frames { .. } | Stage::Pull { .. } | Stage::Message { .. })
            | Some(Stage::Pieces(Describing { .. } | Sending { .. })) => {
                "room in the connection, which the peer makes by taking earlier frames"
            }
            _ if self.has_unapplied_frames() => {
                "the peer to apply earlier frames, which it must not overtake"
            }
            Some(Stage::Pieces(Direct { .. })) => "the end of its direct transfers",
            _ => "room for another transfer",
        }
    }
}

fn describe_wait(wait: Wait) -> (Kind, &'static str) {
    match wait {
        Wait::Acknowledgement => (Kind("a put or an atomic", 0), "the peer to apply it"),
        Wait::Flush(_) => (Kind("a flush", 0), "the peer to confirm what came before it"),
        Wait::Data(rest) => (Kind("a get", rest.len()), "the peer to send the data"),
        Wait::Stream(_) => (Kind("a scattered get", 0), "the peer to send the data"),
        Wait::Value(_) => (Kind("an atomic", 0), "the peer to send the previous value"),
        Wait::Nothing => (Kind("a get or an atomic", 0), EARLIER_OPERATIONS),
    }
}
