//! Large transfers: one copy through the kernel, in chunks that a polling target shares.

use rustix::io::Errno;
use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::claims::{Claims, MOST_CHUNKS};
use crate::error::{Fault, Refusal};
use crate::memory::{Registry, Remote};
use crate::sys::bytes::Source;
use crate::sys::cross_memory::Process;
use crate::transport::{LAST_WORD, Local, next_piece};

/// The most that one step copies, so that other peers and threads get their turn.
const LARGEST_CHUNK: usize = 512 << 10;

/// Below this, a second system call costs more than sharing the copy saves.
const SHORTEST_SHARED: usize = 24 << 10;

/// A target that begins to poll during a copy is asked for help if this much is left.
const WORTH_ASKING_LATE: usize = 128 << 10;

const PAGE: usize = 4096;

/// Why a cross-memory copy did not happen.
#[derive(Clone, Copy)]
pub enum Obstacle {
    /// The access is wrong, by any route.
    Refused(Refusal),
    /// The system will not do such copies between these processes.
    Denied(Errno),
}

impl From<Refusal> for Obstacle {
    fn from(refusal: Refusal) -> Self {
        Self::Refused(refusal)
    }
}

impl From<Errno> for Obstacle {
    fn from(error: Errno) -> Self {
        if error == Errno::FAULT { Refusal::Protected.into() } else { Self::Denied(error) }
    }
}

/// How the shared part of a copy is cut up. It is the body of a request for help.
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Plan {
    /// Where the shared part starts and ends within the transfer.
    start: u64,
    end: u64,
    chunk: u32,
    job: u16,
    is_put: u16,
}

impl Plan {
    fn chunks(self) -> u32 {
        (self.end - self.start).div_ceil(self.chunk.into()) as u32
    }

    fn offset(self, chunk: u32) -> usize {
        self.end.min(self.start.saturating_add(u64::from(chunk) * u64::from(self.chunk))) as usize
    }

    fn span(self, chunk: u32) -> (usize, usize) {
        (self.offset(chunk), self.offset(chunk + 1) - self.offset(chunk))
    }
}

#[derive(Clone, Copy)]
enum Stage {
    /// Copying the rest, from this offset.
    Alone(usize),
    /// Taking chunks from the front, while the helper takes them from the back.
    Sharing(Plan),
    /// Waiting for the helper, which has the chunks from `first` on. Even a failed copy must wait,
    /// because the helper is using the caller's buffer.
    Joining { plan: Plan, first: u32, obstacle: Option<Obstacle> },
}

/// What one step of a copy came to.
pub enum Step {
    Waited,
    Moved,
    /// Only the last word of a put is left, from this offset. The target has just helped, so it is
    /// polling, and can take that from the ring sooner than a system call would copy it.
    TailLeft(usize),
    Ended(Result<(), Obstacle>),
}

/// The initiator's side of a copy.
pub struct Copy {
    local: Local,
    remote: Remote,
    stage: Stage,
    /// The rest is not wanted.
    is_abandoned: bool,
}

impl Copy {
    pub fn new(local: Local, remote: Remote) -> Self {
        Self { local, remote, stage: Stage::Alone(0), is_abandoned: false }
    }

    /// If the rest is worth sharing, makes its chunks claimable, and gives the request for help.
    ///
    /// The last word of a put is kept out, because the target's program may be watching it.
    pub fn plan(&self, job: u16, claims: &Claims) -> Option<([u64; 3], Plan)> {
        let (Stage::Alone(start), false) = (self.stage, self.is_abandoned) else { return None };
        let (bytes, is_put) = (self.local.bytes(), matches!(self.local, Local::Put(_)));
        if bytes.len() - start < if start == 0 { SHORTEST_SHARED } else { WORTH_ASKING_LATE } {
            return None;
        }
        let end = bytes.len() - if is_put { LAST_WORD } else { 0 };
        let len = end - start;
        let chunk = len.div_ceil(2).min(LARGEST_CHUNK).max(len.div_ceil(MOST_CHUNKS as usize));
        let chunk = chunk.next_multiple_of(PAGE) as u32;
        let plan = Plan { start: start as u64, end: end as u64, chunk, job, is_put: is_put.into() };
        claims.open(job, plan.chunks());
        Some(([bytes.address() as u64, self.remote.address, self.remote.key.fingerprint()], plan))
    }

    /// The request for help has been sent.
    pub fn share(&mut self, plan: Plan) {
        self.stage = Stage::Sharing(plan);
    }

    pub fn abandon_if_get(&mut self) {
        self.is_abandoned = matches!(self.local, Local::Get(_));
    }

    /// Has `copy` move at most one chunk, and tells it whether that ends the transfer.
    pub fn step(
        &mut self,
        claims: &Claims,
        copy: impl Fn(Local, Remote, bool) -> Result<(), Obstacle>,
    ) -> Step {
        let Self { local, remote, is_abandoned, .. } = *self;
        let total = local.bytes().len();
        let copy = |(offset, len)| {
            copy(local.part(offset, len), remote.offset(offset), offset + len == total)
        };
        loop {
            self.stage = match self.stage {
                Stage::Sharing(plan) => {
                    let chunk = (!is_abandoned).then(|| claims.claim_front(plan.job)).flatten();
                    match chunk.map(|chunk| copy(plan.span(chunk))) {
                        Some(Ok(())) => return Step::Moved,
                        ended => {
                            let (first, obstacle) =
                                (claims.close(plan.job), ended.and_then(Result::err));
                            Stage::Joining { plan, first, obstacle }
                        }
                    }
                }
                Stage::Joining { plan, first, obstacle } => {
                    match (claims.outcome(plan.chunks().saturating_sub(first)), obstacle) {
                        (None, _) => return Step::Waited,
                        (Some(_), Some(obstacle)) => return Step::Ended(Err(obstacle)),
                        (Some(true), None) if plan.is_put != 0 && first < plan.chunks() => {
                            return Step::TailLeft(plan.end as usize);
                        }
                        (Some(true), None) => Stage::Alone(plan.end as usize),
                        (Some(false), None) => Stage::Alone(plan.offset(first)),
                    }
                }
                Stage::Alone(offset) if offset == total || is_abandoned => {
                    return Step::Ended(Ok(()));
                }
                Stage::Alone(offset) => {
                    let len = next_piece(total - offset, LARGEST_CHUNK);
                    let outcome = copy((offset, len));
                    self.stage = Stage::Alone(offset + len);
                    let has_ended = outcome.is_err() || offset + len == total;
                    return if has_ended { Step::Ended(outcome) } else { Step::Moved };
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
    fingerprint: u64,
}

impl Help {
    /// Reads a request for help.
    pub fn parse(
        [their_address, our_address, fingerprint]: [u64; 3],
        body: Source<'_>,
    ) -> Result<Self, Fault> {
        let plan = body.read().ok_or(Fault::Protocol("a request for help has the wrong length"))?;
        Ok(Self { plan, their_address, our_address, fingerprint })
    }

    /// Copies one chunk, if one is left.
    pub fn step(
        &self,
        claims: &Claims,
        peer: Process,
        registry: &'static Registry,
    ) -> Option<Result<(), Obstacle>> {
        let (offset, len) = self.plan.span(claims.claim_back(self.plan.job)?);
        let [ours, theirs] =
            [self.our_address, self.their_address].map(|it| it.wrapping_add(offset as u64));
        let copy = || {
            let region = registry.open(self.fingerprint, ours, len as u64)?;
            Ok(match self.plan.is_put {
                0 => peer.write(region.unchecked(ours, len).as_source(), theirs),
                _ => peer.read(region.unchecked(ours, len), theirs),
            }?)
        };
        let outcome = copy();
        claims.report(outcome.is_ok());
        Some(outcome)
    }
}
