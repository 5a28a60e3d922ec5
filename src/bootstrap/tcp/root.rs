//! Rank 0's side: admitting the members, then relaying each round.

use std::collections::{BTreeMap, BTreeSet};
use std::io::{self, ErrorKind};
use std::net::IpAddr;
use std::os::fd::{AsFd, BorrowedFd};
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags};

use super::connection::Connection;
use super::listener::{Arrival, RootListener};
use super::wire::{self, Header};
use super::{Job, within};
use crate::Rank;
use crate::bootstrap::Place;
use crate::error::{Context, SetupError};
use crate::sys::{blocking, fd};

/// How long a failed root stays to tell latecomers why, which spares them the whole time-out.
const LINGER_AFTER_FAILURE: Duration = Duration::from_secs(2);

/// How many ranks a message names before it only counts.
const MOST_NAMED: usize = 8;

/// The exchange as rank 0 has it: a connection to each other rank.
pub struct Root {
    size: u32,
    timeout: Duration,
    members: BTreeMap<Rank, Connection>,
}

impl Root {
    /// Waits until every other rank has joined.
    pub fn assemble(job: &Job<'_>) -> Result<Self, SetupError> {
        let mut root =
            Self { size: job.place.size, timeout: job.timeout, members: BTreeMap::new() };
        let deadline = Instant::now() + job.timeout;
        let mut listener = RootListener::open(job, deadline)?;
        let mut waiting = Vec::new();
        if let Err(error) = root.admit_all(&mut listener, &mut waiting, deadline) {
            root.report_failure_to_all(&error, listener, waiting, deadline);
            return Err(error);
        }
        drop(listener);
        let started = root.broadcast(&[]);
        started.inspect_err(|error| root.send_failure_to_members(error))?;
        Ok(root)
    }

    /// The address at which a member on another host has reached us.
    pub fn local_address(&self) -> Option<IpAddr> {
        self.members.values().find_map(Connection::local_address)
    }

    /// Collects a block from each member, and sends all the blocks to all.
    pub fn allgather(&mut self, mine: &[u8]) -> Result<Vec<u8>, SetupError> {
        let all = self.gather(mine);
        let all = all.and_then(|all| self.broadcast(&all).map(|()| all));
        all.inspect_err(|error| self.send_failure_to_members(error))
    }

    /// On failure, `waiting` holds the arrivals that were not admitted.
    fn admit_all(
        &mut self,
        listener: &mut RootListener,
        waiting: &mut Vec<Arrival>,
        deadline: Instant,
    ) -> Result<(), SetupError> {
        while self.members.len() + 1 < self.size as usize {
            if Instant::now() >= deadline {
                let count = self.size as usize - 1 - self.members.len();
                let absent = (1..self.size).filter(|rank| !self.members.contains_key(rank));
                return Err(SetupError(format!(
                    "{} did not join {}; {}",
                    name_ranks(absent, count),
                    within(self.timeout),
                    listener.diagnosis()
                )));
            }
            // A member has nothing to say yet, so input from one is the end of its connection.
            if let Some(&rank) =
                self.wait(Some(listener.poller()), listener.next_due(deadline))?.first()
            {
                return Err(left(rank));
            }
            *waiting = listener
                .serve()
                .map_err(fd::explain)
                .cannot(format_args!("accept a connection from each of {} ranks", self.size - 1))?;
            while let Some(next) = waiting.last() {
                self.check_rank_is_free(next.place)?;
                self.members.extend(waiting.pop().map(|next| (next.place.rank, next.connection)));
            }
        }
        Ok(())
    }

    fn check_rank_is_free(&self, Place { rank, size }: Place) -> Result<(), SetupError> {
        if size != self.size || rank >= size {
            Err(SetupError(format!(
                "rank {rank} expects a job of {size} ranks, and rank 0 one of {}",
                self.size
            )))
        } else if rank == 0 || self.members.contains_key(&rank) {
            Err(SetupError(format!("two processes claim to be rank {rank}")))
        } else {
            Ok(())
        }
    }

    fn gather(&mut self, mine: &[u8]) -> Result<Vec<u8>, SetupError> {
        let deadline = Instant::now() + self.timeout;
        let mut blocks = BTreeMap::from([(0, mine.to_vec())]);
        let mut past_header = BTreeSet::new();
        while blocks.len() < self.size as usize {
            let ready = self.wait(None, deadline)?;
            if ready.is_empty() {
                let late = (1..self.size).filter(|rank| !blocks.contains_key(rank));
                let late = name_ranks(late, self.size as usize - blocks.len());
                let within = within(self.timeout);
                return Err(SetupError(format!("{late} did not answer {within}")));
            }
            for rank in ready {
                // A member sends nothing after its block, so more input means that it has left.
                let connection =
                    self.members.get_mut(&rank).filter(|_| !blocks.contains_key(&rank));
                let connection = connection.ok_or_else(|| left(rank))?;
                if !past_header.contains(&rank) {
                    let Some(header) =
                        connection.try_receive::<Header>().map_err(|_| left(rank))?
                    else {
                        continue;
                    };
                    if header != Header::data(mine.len()) {
                        return Err(SetupError(format!("rank {rank} is out of step with rank 0")));
                    }
                    past_header.insert(rank);
                }
                let block = connection.try_receive_bytes(mine.len()).map_err(|_| left(rank))?;
                blocks.extend(block.map(|block| (rank, block)));
            }
        }
        Ok(blocks.into_values().flatten().collect())
    }

    fn broadcast(&mut self, body: &[u8]) -> Result<(), SetupError> {
        let deadline = Instant::now() + self.timeout;
        let frame = wire::data_frame(body);
        let send = |(&rank, connection): (&Rank, &Connection)| {
            Some((rank, connection.send(&frame, deadline).err()?))
        };
        let Some((rank, error)) = self.members.iter().find_map(send) else {
            return Ok(());
        };
        // That member may have received half a frame, so no failure frame can be sent to it.
        self.members.remove(&rank);
        Err(match error.kind() {
            ErrorKind::TimedOut => {
                SetupError(format!("rank {rank} did not read {}", within(self.timeout)))
            }
            _ => left(rank),
        })
    }

    /// Waits for input from a member or on the `listener`, and gives the members that have some.
    fn wait<'a>(
        &'a self,
        listener: Option<BorrowedFd<'a>>,
        deadline: Instant,
    ) -> Result<Vec<Rank>, SetupError> {
        let sockets = self.members.values().map(AsFd::as_fd).chain(listener);
        let watch = |socket| PollFd::from_borrowed_fd(socket, PollFlags::IN);
        let mut sockets: Vec<_> = sockets.map(watch).collect();
        blocking::wait_for_any(&mut sockets, deadline).cannot("wait for the other ranks")?;
        let members = self.members.keys().zip(sockets);
        let ready = members.filter(|(_, socket)| !socket.revents().is_empty());
        Ok(ready.map(|(&rank, _)| rank).collect())
    }

    fn send_failure_to_members(&mut self, error: &SetupError) {
        for connection in std::mem::take(&mut self.members).into_values() {
            let _ = send_failure(connection, error);
        }
    }

    /// Tells the members why the job has failed, and also the ranks that come soon after.
    fn report_failure_to_all(
        mut self,
        error: &SetupError,
        mut listener: RootListener,
        mut waiting: Vec<Arrival>,
        deadline: Instant,
    ) {
        let deadline = deadline.min(Instant::now() + LINGER_AFTER_FAILURE);
        let mut told = self.members.len();
        self.send_failure_to_members(error);
        loop {
            for arrival in waiting {
                let _ = send_failure(arrival.connection, error);
                told += 1;
            }
            if told + 1 >= self.size as usize || Instant::now() >= deadline {
                return;
            }
            let waited = self.wait(Some(listener.poller()), listener.next_due(deadline));
            let (Ok(_), Ok(arrivals)) = (waited, listener.serve()) else {
                return;
            };
            waiting = arrivals;
        }
    }
}

/// Tells a rank why the job has failed, if that takes no waiting, and hangs up.
fn send_failure(connection: Connection, error: &SetupError) -> io::Result<()> {
    connection.send(&wire::failure_frame(&error.0), Instant::now())
}

fn left(rank: Rank) -> SetupError {
    SetupError(format!("rank {rank} left during start-up"))
}

/// Names the first few of `count` ranks.
fn name_ranks(ranks: impl Iterator<Item = Rank>, count: usize) -> String {
    let named: Vec<_> = ranks.take(MOST_NAMED).map(|rank| rank.to_string()).collect();
    let named = named.join(", ");
    match count {
        1 => format!("rank {named}"),
        ..=MOST_NAMED => format!("ranks {named}"),
        _ => format!("ranks {named} and {} more", count - MOST_NAMED),
    }
}
