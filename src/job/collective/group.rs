//! A communicator, and the collectives that are under way on it.

use std::collections::{BTreeSet, VecDeque};
use std::sync::Arc;

use sha2::{Digest, Sha256};
use zerocopy::IntoBytes;

use super::inbox::Label;
use super::plan::Pattern;
use super::run::Run;
use crate::Rank;
use crate::error::Fault;

/// In a broadcast or a reduction some members never wait, and the others must keep what they send.
/// So a barrier is added after this many bytes, each collective counting as at least `LEAST_LEAD`.
const LONGEST_LEAD: usize = 16 << 20;
const LEAST_LEAD: usize = 16 << 10;

/// The ranks of a communicator, by position.
pub enum Members {
    World(u32),
    Listed(Arc<[Rank]>),
}

impl Members {
    pub fn len(&self) -> usize {
        match self {
            Self::World(size) => *size as usize,
            Self::Listed(ranks) => ranks.len(),
        }
    }

    #[inline]
    pub fn rank_at(&self, position: usize) -> Rank {
        match self {
            Self::World(_) => position as Rank,
            Self::Listed(ranks) => ranks[position],
        }
    }

    pub fn iter(&self) -> impl Iterator<Item = Rank> {
        (0..self.len()).map(|position| self.rank_at(position))
    }
}

/// Its collectives run one at a time, in the order of joining. So the contributions of one member
/// come in the order that they are needed, and are found by the communicator's tag alone.
pub struct Group {
    pub members: Members,
    /// The same on every member, since it is a digest of the list.
    pub tag: u64,
    /// Ours, if we are a member.
    pub position: Option<usize>,
    pub runs: VecDeque<Box<Run>>,
    /// How many collectives have ended.
    pub ended: u64,
    /// The first that has failed, and why. So do all after it.
    pub failure: Option<(u64, Fault)>,
    /// The members that have been told of that.
    pub warned: BTreeSet<usize>,
    lead: usize,
}

impl Group {
    pub fn new(members: Members, rank: Rank) -> Self {
        let (tag, position) = match &members {
            Members::World(_) => (0, Some(rank as usize)),
            Members::Listed(ranks) => {
                let digest = Sha256::digest(ranks.as_bytes());
                let tag = u64::from_le_bytes(*digest.first_chunk().expect("a digest is long"));
                let tag = tag & !Label::NUMBER;
                (tag, ranks.iter().position(|&each| each == rank))
            }
        };
        Self {
            members,
            tag,
            position,
            runs: VecDeque::new(),
            ended: 0,
            failure: None,
            warned: BTreeSet::new(),
            lead: 0,
        }
    }

    /// How many of its collectives this rank has joined.
    #[inline]
    pub fn joined(&self) -> u64 {
        self.ended + self.runs.len() as u64
    }

    /// The rank that its oldest unfinished collective waits for.
    pub fn awaited_member(&self) -> Option<Rank> {
        let run = self.runs.front()?;
        run.flush.awaited_peer().or(run.partner().map(|position| self.members.rank_at(position)))
    }

    /// Counts a collective of `len` bytes a member, and says whether it must end in a barrier.
    #[inline]
    pub fn needs_barrier(&mut self, pattern: Pattern, len: usize) -> bool {
        self.lead = self.lead.saturating_add(len.max(LEAST_LEAD));
        let is_due = self.lead >= LONGEST_LEAD;
        if is_due || pattern.synchronizes() {
            self.lead = 0;
        }
        is_due && !pattern.synchronizes()
    }

    /// Why the collective with this number has failed, or will.
    #[inline]
    pub fn fault_of(&self, number: u64) -> Option<Fault> {
        self.failure.filter(|&(from, _)| from <= number).map(|(_, fault)| fault)
    }

    /// Fails the collectives from `number` on, but for those that have ended.
    pub fn fail_from(&mut self, number: u64, fault: Fault) {
        let number = number.max(self.ended);
        if self.fault_of(number).is_none() {
            self.failure = Some((number, fault));
            self.warned.clear();
        }
    }
}
