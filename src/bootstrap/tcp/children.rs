//! A rank's connections to its children in the tree.

use std::collections::BTreeMap;
use std::io::ErrorKind;
use std::os::fd::{AsFd, BorrowedFd};
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags};

use super::connection::Connection;
use super::wire::{Failure, Frame};
use super::within;
use crate::Rank;
use crate::error::Context;
use crate::sys::blocking;

/// Names a connection. A rank does not, since two callers may claim the same one.
pub type ChildId = u64;

/// The ranks that have called this one, and have been kept.
#[derive(Default)]
pub struct Children {
    connections: BTreeMap<ChildId, Connection>,
    next_id: ChildId,
}

impl Children {
    pub fn add(&mut self, connection: Connection) {
        self.connections.insert(self.next_id, connection);
        self.next_id += 1;
    }

    pub fn get(&self, id: ChildId) -> Option<&Connection> {
        self.connections.get(&id)
    }

    pub fn remove(&mut self, id: ChildId) {
        self.connections.remove(&id);
    }

    pub fn iter(&self) -> impl ExactSizeIterator<Item = &Connection> {
        self.connections.values()
    }

    /// Drops the callers that have sent nothing. Once all ranks have joined, those are not ranks.
    pub fn drop_silent(&mut self) {
        self.connections.retain(|_, connection| connection.has_spoken);
    }

    /// Waits for input from a child or on one of the `others`, and gives the children's frames.
    pub fn receive<'a>(
        &mut self,
        others: impl IntoIterator<Item = BorrowedFd<'a>>,
        deadline: Instant,
    ) -> Result<Vec<(ChildId, Frame)>, Failure> {
        let watch = |socket| PollFd::from_borrowed_fd(socket, PollFlags::IN);
        let mut sockets = Vec::from_iter(self.iter().map(AsFd::as_fd).map(watch));
        for other in others {
            sockets.push(watch(other));
        }
        blocking::wait_for_any(&mut sockets, deadline).cannot("wait for the other ranks")?;
        let ready = self.connections.keys().zip(sockets).filter(|(_, it)| !it.revents().is_empty());
        let mut frames = Vec::new();
        for id in Vec::from_iter(ready.map(|(&id, _)| id)) {
            while let Some(connection) = self.connections.get_mut(&id) {
                match connection.try_receive() {
                    Ok(Some(frame)) => frames.push((id, frame.checked()?)),
                    Ok(None) => break,
                    Err(_) if connection.has_spoken => return Err(left(connection.rank)),
                    Err(_) => self.remove(id),
                }
            }
        }
        Ok(frames)
    }

    /// Sends `frame` to each child. One that fails does not keep it from the others.
    pub fn broadcast(&mut self, frame: &[u8], timeout: Duration) -> Result<(), Failure> {
        let (deadline, mut outcome) = (Instant::now() + timeout, Ok(()));
        // A child that may have received half a frame cannot be sent another.
        self.connections.retain(|_, connection| {
            let Err(error) = connection.send(frame, deadline) else { return true };
            if outcome.is_ok() {
                outcome = Err(match error.kind() {
                    ErrorKind::TimedOut => {
                        format!("rank {} did not read {}", connection.rank, within(timeout)).into()
                    }
                    _ => left(connection.rank),
                });
            }
            false
        });
        outcome
    }

    /// Sends each child a last `frame`, if that takes no waiting, and hangs up.
    pub fn dismiss(&mut self, frame: &[u8]) {
        let _ = self.broadcast(frame, Duration::ZERO);
        self.connections.clear();
    }
}

fn left(rank: Rank) -> Failure {
    format!("rank {rank} left during start-up").into()
}
