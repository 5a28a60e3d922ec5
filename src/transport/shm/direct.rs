//! Large transfers: one copy through the kernel, which an idle target shares.

use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes};

use super::channel::{Channel, Obstacle};
use super::claims::MOST_CHUNKS;
use crate::error::Fault;
use crate::memory::{Registry, Remote};
use crate::sys::bytes::{Destination, Source};
use crate::transport::Local;

/// The most that one step copies, so that other peers and threads get their turn.
const LARGEST_CHUNK: usize = 512 << 10;
const PAGE: usize = 4096;

/// The end of a put is kept out of the shared part and copied after it, because the target's
/// program may be watching the last word.
const TAIL: usize = 8;

/// How the shared part of a copy is cut up. It is the body of a help frame.
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Plan {
    len: u64,
    chunk: u32,
    job: u16,
    is_put: u16,
}

impl Plan {
    /// Shares out `local`, but for the tail of a put.
    pub fn new(job: u16, local: Local) -> Self {
        let is_put = matches!(local, Local::Put(_));
        let len = local.bytes().len() - if is_put { TAIL } else { 0 };
        let chunk = len.div_ceil(2).min(LARGEST_CHUNK).max(len.div_ceil(MOST_CHUNKS as usize));
        let chunk = chunk.next_multiple_of(PAGE) as u32;
        Self { len: len as u64, chunk, job, is_put: is_put.into() }
    }

    fn chunks(self) -> u32 {
        self.len.div_ceil(self.chunk.into()) as u32
    }

    fn offset(self, chunk: u32) -> u64 {
        self.len.min(u64::from(chunk) * u64::from(self.chunk))
    }

    fn span(self, chunk: u32) -> (u64, u64) {
        (self.offset(chunk), self.offset(chunk + 1) - self.offset(chunk))
    }

    /// Makes the chunks claimable. The help frame follows.
    pub fn open(self, channel: &Channel) {
        channel.ours.claims.open(self.job, self.chunks());
    }
}

/// The initiator's side of a copy.
#[derive(Clone, Copy)]
pub enum Direct {
    /// Taking chunks from the front.
    Sharing(Plan),
    /// Waiting for the helper, which has the chunks from `first` on. Even a failed copy must wait,
    /// because the helper is using the caller's buffer.
    Joining { plan: Plan, first: u32, obstacle: Option<Obstacle> },
    /// Copying the rest, from this offset.
    Alone(usize),
}

/// What one step of a copy came to.
pub enum Step {
    Waited,
    Moved,
    /// Only the tail of a put is left, from this offset. The target has just helped, so it is
    /// polling, and can take that from the ring sooner than a system call would copy it.
    TailLeft(usize),
    Ended(Result<(), Obstacle>),
}

impl Direct {
    /// Copies at most one chunk.
    pub fn step(&mut self, channel: &Channel, local: Local, remote: Remote) -> Step {
        let claims = &channel.ours.claims;
        let copy = |offset: usize, len: usize| {
            let remote = Remote { address: remote.address + offset as u64, ..remote };
            let is_last = offset + len == local.bytes().len();
            channel.copy_registered(local.part(offset, len), remote, is_last)
        };
        loop {
            match *self {
                Self::Sharing(plan) => {
                    let copied = claims.claim_front(plan.job).map(|chunk| {
                        let (offset, len) = plan.span(chunk);
                        copy(offset as usize, len as usize)
                    });
                    if let Some(Ok(())) = copied {
                        return Step::Moved;
                    }
                    let (first, obstacle) = (claims.close(plan.job), copied.and_then(Result::err));
                    *self = Self::Joining { plan, first, obstacle };
                }
                Self::Joining { plan, first, obstacle } => {
                    let done = match (claims.outcome(plan.chunks().saturating_sub(first)), obstacle)
                    {
                        (None, _) => return Step::Waited,
                        (Some(_), Some(obstacle)) => return Step::Ended(Err(obstacle)),
                        (Some(true), None) if plan.is_put != 0 && first < plan.chunks() => {
                            return Step::TailLeft(plan.len as usize);
                        }
                        (Some(true), None) => plan.len,
                        (Some(false), None) => plan.offset(first),
                    };
                    *self = Self::Alone(done as usize);
                }
                Self::Alone(offset) => {
                    let rest = local.bytes().len() - offset;
                    // The last word is never cut between two chunks.
                    let len = if rest < LARGEST_CHUNK + TAIL { rest } else { LARGEST_CHUNK };
                    let outcome = if len > 0 { copy(offset, len) } else { Ok(()) };
                    if outcome.is_err() || len == rest {
                        return Step::Ended(outcome);
                    }
                    *self = Self::Alone(offset + len);
                    return Step::Moved;
                }
            }
        }
    }
}

/// The target's side of a copy.
pub struct Help {
    plan: Plan,
    their_address: u64,
    our_address: u64,
    key: u64,
}

impl Help {
    /// Reads a help frame.
    pub fn parse(words: [u64; 3], body: Source<'_>) -> Result<Self, Fault> {
        let mut plan = Plan::new_zeroed();
        if body.len() != size_of::<Plan>() {
            return Err(Fault::Protocol("a request for help has the wrong length"));
        }
        Destination::from(plan.as_mut_bytes()).copy_from(body);
        let [their_address, our_address, key] = words;
        Ok(Self { plan, their_address, our_address, key })
    }

    /// Copies one chunk, if one is left. The initiator makes up for a failure.
    pub fn step(&self, channel: &Channel, registry: &Registry) -> Option<Result<(), Obstacle>> {
        let claims = &channel.theirs.claims;
        let outcome = self.copy(channel, registry, claims.claim_back(self.plan.job)?);
        claims.report(outcome.is_ok());
        channel.announce();
        Some(outcome)
    }

    fn copy(&self, channel: &Channel, registry: &Registry, chunk: u32) -> Result<(), Obstacle> {
        let (offset, len) = self.plan.span(chunk);
        let access = registry.access(self.key, self.our_address.wrapping_add(offset), len)?;
        let theirs = self.their_address.wrapping_add(offset);
        if self.plan.is_put != 0 {
            channel.read(access.unchecked(), theirs)
        } else {
            channel.write(access.unchecked().as_source(), theirs)
        }
    }
}
