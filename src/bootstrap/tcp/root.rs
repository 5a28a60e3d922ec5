//! Rank 0's side: giving each member a parent, then answering each round.

use std::net::IpAddr;
use std::time::{Duration, Instant};

use super::children::{ChildId, Children};
use super::layout::{Layout, Parent};
use super::listener::RankListener;
use super::wire::{self, Failure, Frame, Kind};
use super::{Job, within};
use crate::Rank;
use crate::bootstrap::Place;
use crate::error::{Context, SetupError};
use crate::sys::fd;

/// How long a failed root stays to tell latecomers why, which spares them the whole time-out.
const LINGER_AFTER_FAILURE: Duration = Duration::from_secs(2);

/// How many ranks a message names before it only counts.
const MOST_NAMED: usize = 8;

/// While so many callers have yet to make their offer, further ones wait in the kernel's queue.
const MOST_SILENT: usize = 32;

/// The exchange as rank 0 has it.
pub struct Root {
    size: u32,
    timeout: Duration,
    pub children: Children,
    /// Each rank's parent, once it has called.
    parents: Vec<Option<Rank>>,
    local_address: Option<IpAddr>,
}

/// The blocks of one round.
struct Round {
    length: usize,
    all: Vec<u8>,
    has_arrived: Vec<bool>,
    missing: usize,
}

impl Round {
    fn new(size: u32, mine: &[u8]) -> Self {
        let size = size as usize;
        let has_arrived = (0..size).map(|rank| rank == 0).collect();
        Self { length: mine.len(), all: mine.repeat(size), has_arrived, missing: size - 1 }
    }

    fn add(&mut self, Frame { kind, rank, body }: Frame) -> Result<(), Failure> {
        let is_expected = kind == Some(Kind::Block) && body.len() == self.length;
        match self.has_arrived.get_mut(rank as usize) {
            Some(has_arrived @ false) if is_expected => *has_arrived = true,
            _ => return Err(format!("rank {rank} is out of step with rank 0").into()),
        }
        self.all[rank as usize * self.length..][..self.length].copy_from_slice(&body);
        self.missing -= 1;
        Ok(())
    }
}

impl Root {
    /// Waits until every other rank has joined, or `deadline`.
    pub fn assemble(
        job: &Job<'_>,
        mut listener: RankListener,
        deadline: Instant,
    ) -> Result<Self, SetupError> {
        let (size, timeout) = (job.place.size, job.settings.timeout);
        let parents = (0..size).map(|rank| (rank == 0).then_some(0)).collect();
        let mut root =
            Self { size, timeout, children: Children::default(), parents, local_address: None };
        let mut round = Round::new(size, &[]);
        if let Err(failure) = root.admit_all(job, &mut listener, &mut round, deadline) {
            root.tell_latecomers(&failure, listener, &round, deadline);
            return Err(failure.into());
        }
        drop(listener);
        root.children.drop_silent();
        root.answer(Ok(round)).map(|_| root)
    }

    /// The address at which a member on another host has reached us.
    pub fn local_address(&self) -> Option<IpAddr> {
        self.local_address
    }

    /// Collects a block from each member, and sends all the blocks to all.
    pub fn allgather(&mut self, mine: &[u8]) -> Result<Vec<u8>, SetupError> {
        let round = self.gather(mine);
        self.answer(round)
    }

    fn answer(&mut self, round: Result<Round, Failure>) -> Result<Vec<u8>, SetupError> {
        let sent = round.and_then(|Round { all, .. }| {
            self.children
                .broadcast(&wire::encode(Kind::Result, 0, &all), self.timeout)
                .map(|()| all)
        });
        Ok(sent.inspect_err(|failure| self.children.dismiss(&failure.encode(0)))?)
    }

    fn admit_all(
        &mut self,
        job: &Job<'_>,
        listener: &mut RankListener,
        round: &mut Round,
        deadline: Instant,
    ) -> Result<(), Failure> {
        let mut layout = Layout::new();
        while round.missing > 0 {
            if Instant::now() >= deadline {
                let (late, within) = (self.name_late(round), job.within_time_to_join());
                return Err(
                    format!("{late} did not join {within}; {}", listener.diagnosis()).into()
                );
            }
            for (id, frame) in
                self.children.receive([listener.poller()], listener.next_due(deadline))?
            {
                match frame.kind {
                    Some(Kind::Offer | Kind::Return) => self.assign(id, &frame, &mut layout)?,
                    _ => round.add(frame)?,
                }
            }
            let silent = self.children.iter().filter(|child| !child.has_spoken).count();
            listener.set_paused(silent >= MOST_SILENT);
            let arrivals = listener.serve().map_err(fd::explain);
            let arrivals = arrivals.cannot("accept the connections of the other ranks")?;
            let is_foreign = |place: &Place| place.size != self.size || place.rank >= place.size;
            let foreign = arrivals.iter().map(|arrival| arrival.place).find(is_foreign);
            for arrival in arrivals {
                self.local_address = self.local_address.or(arrival.connection.local_address());
                self.children.add(arrival.connection);
            }
            if let Some(Place { rank, size }) = foreign {
                let ours = self.size;
                return Err(format!(
                    "rank {rank} expects a job of {size} ranks, and rank 0 one of {ours}"
                )
                .into());
            }
        }
        Ok(())
    }

    /// Tells a caller which rank is its parent, and hangs up unless that is this one.
    fn assign(&mut self, id: ChildId, frame: &Frame, layout: &mut Layout) -> Result<(), Failure> {
        let Some(caller) = self.children.get(id) else { return Ok(()) };
        let (rank, known) = (caller.rank, &mut self.parents[caller.rank as usize]);
        if *known == Some(0) || (known.is_some() && frame.kind == Some(Kind::Offer)) {
            return Err(format!("two processes claim to be rank {rank}").into());
        }
        let Parent { rank: parent, depth, address } = layout.place(rank, &frame.body);
        *known = Some(parent);
        let answer = wire::encode(Kind::Assignment, parent, &[&[depth][..], &address].concat());
        // A caller that does not get this is missed later.
        let _ = caller.send(&answer, Instant::now() + self.timeout);
        if parent != 0 {
            self.children.remove(id);
        }
        Ok(())
    }

    fn gather(&mut self, mine: &[u8]) -> Result<Round, Failure> {
        let (mut round, deadline) = (Round::new(self.size, mine), Instant::now() + self.timeout);
        while round.missing > 0 {
            let frames = self.children.receive(None, deadline)?;
            if frames.is_empty() && Instant::now() >= deadline {
                let (late, within) = (self.name_late(&round), within(self.timeout));
                return Err(format!("{late} did not answer {within}").into());
            }
            frames.into_iter().try_for_each(|(_, frame)| round.add(frame))?;
        }
        Ok(round)
    }

    /// Names the first few ranks whose blocks are missing. A parent sends its own block before it
    /// passes any on, so the ranks below a late one are not to blame.
    fn name_late(&self, Round { has_arrived, .. }: &Round) -> String {
        let is_late = |&rank: &usize| {
            !has_arrived[rank]
                && self.parents[rank].is_none_or(|parent| has_arrived[parent as usize])
        };
        let late = (0..has_arrived.len()).filter(is_late);
        let named = Vec::from_iter(late.clone().take(MOST_NAMED).map(|rank| rank.to_string()));
        let named = named.join(", ");
        match late.count() {
            1 => format!("rank {named}"),
            ..=MOST_NAMED => format!("ranks {named}"),
            count => format!("ranks {named} and {} more", count - MOST_NAMED),
        }
    }

    /// Tells the members why the job has failed, and also the ranks that come soon after.
    fn tell_latecomers(
        mut self,
        failure: &Failure,
        mut listener: RankListener,
        round: &Round,
        deadline: Instant,
    ) {
        let deadline = deadline.min(Instant::now() + LINGER_AFTER_FAILURE);
        let (frame, mut untold) = (failure.encode(0), round.missing);
        let has_joined = |rank: Rank| round.has_arrived.get(rank as usize) == Some(&true);
        listener.set_paused(false);
        loop {
            let told = self.children.iter().filter(|child| !has_joined(child.rank)).count();
            untold = untold.saturating_sub(told);
            self.children.dismiss(&frame);
            if untold == 0 || Instant::now() >= deadline {
                return;
            }
            let waited = self.children.receive([listener.poller()], listener.next_due(deadline));
            let (Ok(_), Ok(arrivals)) = (waited, listener.serve()) else { return };
            arrivals.into_iter().for_each(|arrival| self.children.add(arrival.connection));
        }
    }
}
