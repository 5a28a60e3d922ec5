//! Choosing the rails of a channel's lanes, and connecting those.
//!
//! Wire-up tries one *path* after another. The first pairs the two ranks' best rails, whose keys
//! need no fetching. The next pair the rails in each position, for networks whose rails are apart.
//! These get only a short trial, so the last is the first again, with the whole trial.

use std::os::fd::BorrowedFd;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use zerocopy::little_endian::U16;
use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::channel::RailsChannel;
use super::lane::Lane;
use super::{MOST_RAILS, Rail, Rails};
use crate::error::Fault;
use crate::log;
use crate::sys::unix::Descriptors;
use crate::transport::{AnyChannel, Connecting, Setup, Transport};

const SHORT_TRIAL: Duration = Duration::from_secs(2);

/// Once the main lane works, the others get this long, and twice what that one took.
const GRACE: Duration = Duration::from_millis(100);

/// A rail that has failed so often in a row as a further lane is tried only now and then, because
/// each failure delays a connection.
const MOST_MISSES: u8 = 3;
const RETRY_EVERY: u8 = 32;

const MALFORMED: Fault = Fault::Protocol("its list of rails is malformed");

/// The start of a description. A change here needs a new [`WIRE_VERSION`](crate::WIRE_VERSION).
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Summary {
    /// The most rails that the sender knows any rank to have. The greater of the two ends' gives the
    /// number of paths.
    widest: u8,
    /// Which of those the dialer is trying.
    path: u8,
    /// The position of the rails to begin with, or [`BEST`].
    position: u8,
}

const BEST: u8 = u8::MAX;

/// What precedes each lane's own description.
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct LaneSummary {
    is_home: u8,
    len: U16,
}

/// The number of paths between ranks that have up to so many `rails`.
pub fn paths_among(rails: u8) -> u8 {
    if rails == 1 { 1 } else { rails + 2 }
}

struct Attempt {
    rail: usize,
    connecting: Box<dyn Connecting>,
    is_peer_home: bool,
    outcome: Option<Result<AnyChannel, Fault>>,
}

pub struct ConnectingRails {
    transport: Arc<Rails>,
    setup: Setup,
    /// The main lane is the first.
    attempts: Vec<Attempt>,
    description: Vec<u8>,
    has_next: bool,
    /// That of the first lane which could not join the peer's.
    failed_path: Option<String>,
    joined_at: Instant,
    /// Until when the further lanes are waited for.
    deadline: Option<Instant>,
}

impl ConnectingRails {
    pub fn new(transport: Arc<Rails>, setup: Setup) -> Result<Self, Fault> {
        let widest = transport.widest.load(Relaxed);
        let is_last = setup.path + 1 >= paths_among(widest);
        let position = match setup.path {
            path if path == 0 || is_last => BEST,
            path => (transport.rails[0].place.position + path - 1) % widest,
        };
        let (attempts, description, failed_path, deadline) = Default::default();
        let joined_at = Instant::now();
        let mut this = Self {
            transport,
            setup,
            attempts,
            description,
            has_next: !is_last,
            failed_path,
            joined_at,
            deadline,
        };
        // The listener learns from the offer which rails to use.
        if this.setup.dialed {
            this.open_lanes(position, None)?;
        }
        Ok(this)
    }

    /// Opens lanes on the first rails that can have one, from that in this `position` on. The
    /// listener joins each to one of those that were `offered`.
    fn open_lanes(&mut self, position: u8, offered: Option<&[Offered<'_>]>) -> Result<(), Fault> {
        let transport = self.transport.clone();
        let (rails, mut failure) = (&transport.rails, None);
        let mut order = Vec::from_iter(0..rails.len());
        if position != BEST {
            order.sort_by_key(|&number| rails[number].place.position);
            order.rotate_left(usize::from(position) % rails.len());
        }
        let wanted = offered.map_or(usize::MAX, <[_]>::len).min(transport.lanes);
        for number in order {
            let suits = |main: &Attempt| rails[number].may_stripe_beside(&rails[main.rail]);
            if self.attempts.len() < wanted && self.attempts.first().is_none_or(suits) {
                match self.open_lane(number, offered.map(|all| all[self.attempts.len()])) {
                    Ok(attempt) => self.attempts.push(attempt),
                    Err(fault) => _ = failure.get_or_insert(fault),
                }
            }
        }
        let (widest, path) = (transport.widest.load(Relaxed), self.setup.path);
        self.description = Summary { widest, path, position }.as_bytes().to_vec();
        for Attempt { rail, connecting, .. } in &self.attempts {
            let (own, _) = connecting.describe();
            let summary =
                LaneSummary { is_home: (*rail == 0).into(), len: U16::new(own.len() as u16) };
            self.description.extend([summary.as_bytes(), own].concat());
        }
        failure.filter(|_| self.attempts.is_empty()).map_or(Ok(()), Err)
    }

    fn open_lane(&mut self, rail: usize, offered: Option<Offered<'_>>) -> Result<Attempt, Fault> {
        let Rail { transport, is_used, .. } = &self.transport.rails[rail];
        is_used.store(true, Relaxed);
        let setup = Setup {
            signal: self.setup.signal.clone(),
            poll_set: None,
            data_socket: None,
            wake_peer: self.setup.wake_peer.clone(),
            ..self.setup
        };
        let connecting = transport.clone().prepare(setup)?;
        let mut attempt = Attempt { rail, connecting, is_peer_home: false, outcome: None };
        let joined = offered.into_iter().try_for_each(|theirs| attempt.join(theirs));
        if joined.is_err() && self.failed_path.is_none() {
            self.failed_path = attempt.connecting.path();
        }
        joined.map(|()| attempt)
    }

    fn finish(&mut self) -> AnyChannel {
        let mut lanes = Vec::new();
        for Attempt { rail, connecting, is_peer_home, outcome } in self.attempts.drain(..) {
            let Rail { memory, misses, transport, .. } = &self.transport.rails[rail];
            match outcome.unwrap_or(Err(Fault::Adapter("it has not connected in time"))) {
                Ok(channel) => {
                    misses.store(0, Relaxed);
                    lanes.push(Lane::new(channel, memory.clone(), [rail == 0, is_peer_home]));
                }
                Err(why) => {
                    misses.store(MOST_MISSES.min(misses.load(Relaxed) + 1), Relaxed);
                    let (name, peer) = (transport.device().name, self.setup.peer);
                    let (name, path) =
                        (name.to_string_lossy(), connecting.path().unwrap_or_default());
                    log!(Info, "{name} is no rail to rank {peer} {path}: {why}");
                }
            }
        }
        RailsChannel::over(lanes, self.transport.shortest_stripe)
    }
}

impl Rail {
    /// Whether to try a further lane on it.
    fn may_stripe_beside(&self, main: &Self) -> bool {
        self.place.speed == main.place.speed
            && (self.misses.load(Relaxed) < MOST_MISSES
                || self.skips.fetch_add(1, Relaxed) % RETRY_EVERY == RETRY_EVERY - 1)
    }
}

/// Whether a lane of the peer's is on its home rail, and its description.
type Offered<'a> = (bool, &'a [u8]);

fn parse(bytes: &[u8]) -> Option<(Summary, Vec<Offered<'_>>)> {
    let (summary, mut rest) = Summary::read_from_prefix(bytes).ok()?;
    let mut lanes = Vec::new();
    while !rest.is_empty() {
        let (lane, tail) = LaneSummary::read_from_prefix(rest).ok()?;
        let own;
        (own, rest) = tail.split_at_checked(lane.len.get().into())?;
        lanes.push((lane.is_home != 0, own));
    }
    (!lanes.is_empty() && usize::from(summary.widest) <= MOST_RAILS).then_some((summary, lanes))
}

impl Attempt {
    fn join(&mut self, (is_home, description): Offered<'_>) -> Result<(), Fault> {
        self.is_peer_home = is_home;
        self.connecting.join(description, Descriptors::default())
    }
}

impl Connecting for ConnectingRails {
    fn describe(&self) -> (&[u8], Vec<BorrowedFd<'_>>) {
        (&self.description, Vec::new())
    }

    fn join(&mut self, theirs: &[u8], _: Descriptors) -> Result<(), Fault> {
        let (summary, lanes) = parse(theirs).ok_or(MALFORMED)?;
        let widest = self.transport.widest.fetch_max(summary.widest, Relaxed).max(summary.widest);
        let path = if self.setup.dialed { self.setup.path } else { summary.path };
        (self.has_next, self.joined_at) = (path < paths_among(widest) - 1, Instant::now());
        if !self.setup.dialed {
            return self.open_lanes(summary.position, Some(&lanes));
        }
        if self.has_next {
            self.attempts.iter_mut().for_each(|it| it.connecting.limit_trial(SHORT_TRIAL));
        }
        self.attempts.truncate(lanes.len());
        self.attempts[0].join(lanes[0])?;
        for (attempt, lane) in self.attempts.iter_mut().zip(lanes).skip(1) {
            attempt.outcome = attempt.join(lane).err().map(Err);
        }
        Ok(())
    }

    fn complete(&mut self) -> Result<Option<AnyChannel>, Fault> {
        for attempt in self.attempts.iter_mut().filter(|it| it.outcome.is_none()) {
            attempt.outcome = attempt.connecting.complete().transpose();
        }
        match self.attempts[0].outcome {
            Some(Ok(_)) => {}
            Some(Err(fault)) => return Err(fault),
            None => return Ok(None),
        }
        let now = Instant::now();
        let deadline = *self.deadline.get_or_insert(now + 2 * (now - self.joined_at) + GRACE);
        let is_over = now > deadline || self.attempts.iter().all(|it| it.outcome.is_some());
        Ok(is_over.then(|| self.finish()))
    }

    fn has_next_path(&self) -> bool {
        self.has_next
    }

    fn path(&self) -> Option<String> {
        self.attempts.first().map_or(self.failed_path.clone(), |it| it.connecting.path())
    }
}
