//! What the two ends tell each other as they greet, and what follows from that.

use std::sync::Arc;
use std::time::Duration;

use zerocopy::little_endian::{U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::Options;
use super::messages::Amount;
use crate::settings::Settings;
use crate::transport::{Selection, SocketNeed, Transport};
use crate::wireup::{self, Credentials, Plan, Role};

/// How long a path through an adapter gets to show that it works, if a socket would do too.
const TRIAL: Duration = Duration::from_secs(3);

/// What one end can take. A change here needs a new [`WIRE_VERSION`](crate::WIRE_VERSION).
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Introduction {
    receive_depth: U32,
    max_unreceived: U64,
    largest_message: U32,
    reads: u8,
    /// A bit for each kind of transport that it has.
    transports: u8,
    /// Of the Unix socket by which a client on the listener's host can reach it, or zeroes.
    unix_id: [u8; 12],
}

/// What two ends have agreed on.
#[derive(Clone, Copy, Debug, Default)]
pub struct Terms {
    pub send_depth: u32,
    /// What may wait here to be received. The last message may exceed the bytes.
    pub our_limit: Amount,
    /// The same at the peer.
    pub their_limit: Amount,
    pub largest_message: u32,
    pub reads: u8,
}

/// One end, before it has met the other.
pub struct Side {
    pub options: Options,
    pub timeout: Duration,
    pub transports: Selection,
    introduction: Introduction,
}

impl Introduction {
    fn limit(&self) -> Amount {
        Amount { messages: self.receive_depth.get().into(), bytes: self.max_unreceived.get() }
    }

    fn has(&self, transport: &Arc<dyn Transport>) -> bool {
        self.transports & 1 << transport.kind() as u8 != 0
    }
}

impl Side {
    pub fn new(
        options: Options,
        settings: &Settings,
        transports: Selection,
        unix_id: [u8; 12],
    ) -> Self {
        let introduction = Introduction {
            receive_depth: options.receive_depth.into(),
            max_unreceived: settings.max_unreceived.into(),
            largest_message: options.largest_message.into(),
            reads: options.reads,
            transports: transports.iter().fold(0, |all, it| all | 1 << it.kind() as u8),
            unix_id,
        };
        Self { options, timeout: settings.timeout, transports, introduction }
    }

    pub fn credentials(&self) -> Credentials {
        Credentials::new(self.options.secret.as_ref(), &[b"endpoint"], self.introduction.as_bytes())
    }

    /// What follows from the other end's `introduction`, if that makes sense. Connecting must be
    /// over when the time that is `left` has passed.
    pub fn meet(&self, introduction: &[u8], left: Duration) -> Option<(Terms, Plan)> {
        let (ours, theirs) = (self.introduction, Introduction::read_from_bytes(introduction).ok()?);
        let terms = Terms {
            send_depth: self.options.send_depth,
            our_limit: ours.limit(),
            their_limit: theirs.limit(),
            largest_message: ours.largest_message.get().min(theirs.largest_message.get()),
            reads: ours.reads.min(theirs.reads).max(1),
        };
        let transports =
            Vec::from_iter(self.transports.iter().filter(|it| theirs.has(it)).cloned());
        let has_fallback = transports.last().is_some_and(|it| it.socket_need() == SocketNeed::Data);
        let plan = Plan {
            transports,
            timeout: self.timeout,
            trial: if has_fallback { TRIAL.min(left / 2) } else { left },
            unix_name: if theirs.unix_id == [0; 12] {
                String::new()
            } else {
                wireup::unix_name(theirs.unix_id)
            },
            role: Role::Endpoint,
        };
        Some((terms, plan))
    }
}
